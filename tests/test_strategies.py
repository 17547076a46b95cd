"""One contract for every file in strategies/ and every algorithm of evosax's, then what each adds to it."""

import functools
import inspect
import math
import textwrap
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from evosax import algorithms
from released import recorded
from released.probes import GENOME, candidates, flat, state_layout

import neuroevo as ne
from neuroevo.base import devices, plugins, settings
from neuroevo.engine import catalog
from neuroevo.engine.programs import Program
from neuroevo.search.evosax import separable

FILES = list(plugins.builtin("strategies"))
# Compiling takes the time, so the quick suite leaves most of the registry to the slow one.
EVERY = FILES + [pytest.param(name, marks=pytest.mark.slow) for name in catalog.strategy_names()]
POPULATION, SIGMA, GENERATIONS = 32, 0.2, 40
START = np.concatenate([x.ravel() for x in GENOME.values()])
TARGET = START + np.float32([1, -1, 1, -1, 1, 1, -1, 1, -1]) / 2
HORIZON = 200
# How near a search must come to the optimum of a sphere, which is 1.5 away. A mutation is about 0.6 long.
NEAR = 0.075
NEAR_WITH_CONSTANT_NOISE = {
    **dict.fromkeys(["asebo", "esmc", "hillclimbing", "sv_cma_es"], 0.3),
    **dict.fromkeys(["simplega", "simulatedannealing"], 0.6),  # these also give up their best
}
STAY_AT_THE_START = ("randomsearch", "diffusionevolution")  # they only ever sample around it
TINY = ne.Network(hidden=(4,), ticks=1)


class Trace(NamedTuple):
    state: object
    spread: np.ndarray  # of the candidates, by generation
    centre: np.ndarray
    metrics: dict


def searcher(strategy, steepness=1):
    """`run(landscape)`, for a sphere, whole ties, and ties of all but a few that are worse or better."""

    @jax.jit
    def step(generation, state, landscape):
        ask_key, tell_key, luck = jax.random.split(jax.random.fold_in(jax.random.key(0), generation), 3)
        members, state = strategy.ask(ask_key, state)
        x = candidates(strategy, state, members)
        few = jax.random.uniform(luck, (len(x),)) < 0.1
        fitness = jnp.stack(
            [-steepness * ((x - TARGET[None]) ** 2).sum(1), jnp.full(len(x), 3.0), 3.0 - few, 3.0 + few]
        )
        state = strategy.tell(tell_key, state, members, fitness[landscape])
        return state, (x.std(0).mean(), flat(strategy.mean(state)), strategy.metrics(state) if strategy.metrics else {})

    first = jax.jit(strategy.init)(jax.random.key(1), GENOME)

    def run(landscape, state=first, generations=range(GENERATIONS)):
        rows = []
        for generation in generations:
            state, row = step(generation, state, ["sphere", "tied", "few worse", "few better"].index(landscape))
            rows.append(jax.device_get(row))
        return Trace(state, *jax.tree.map(lambda *x: np.array(x), *rows))

    return first, run, step


def error(trace):
    return ((trace.centre[-1] - TARGET) ** 2).sum()


@pytest.mark.parametrize("name", EVERY)
def test_contract(name):
    known = settings.describe(catalog.strategy_factory(name))
    given = {"population": POPULATION, "sigma": SIGMA, "horizon": HORIZON}
    strategy = ne.strategy(name, **{key: value for key, value in given.items() if key in known})
    first, run, step = searcher(strategy)
    assert all(setting.help for setting in known.values())
    assert not any("path" in key or key == "params" for key in known), "evosax would unpickle it"

    sphere, tied = run("sphere"), run("tied")
    assert jax.tree.structure(sphere.state) == jax.tree.structure(first)
    assert list(map(jax.typeof, jax.tree.leaves(sphere.state))) == list(map(jax.typeof, jax.tree.leaves(first)))
    assert step._cache_size() == 1
    if name in FILES:
        assert {"sigma", "learning_rate"} & set(known) <= set(sphere.metrics)

    if name in recorded("states"):
        assert state_layout(first) == recorded("states")[name], "released checkpoints would no longer fit"

    end = run("sphere", sphere.state, range(GENERATIONS, HORIZON)).centre[-1]
    if name == "connectivity":  # the nearest weights among -1.5, 0 and 1.5
        np.testing.assert_array_equal(end, 1.5 * np.round(TARGET / 1.5))
    elif name not in STAY_AT_THE_START:
        assert np.linalg.norm(end - TARGET) < NEAR_WITH_CONSTANT_NOISE.get(name, NEAR)
    if "sigma" in known:
        np.testing.assert_allclose(tied.centre[0], START, atol=1e-5)
        assert SIGMA / 4 < sphere.spread[0] < SIGMA * 1.3  # gradientless descent has radii of up to sigma

    # Ties move no mean. A population may be resampled, which leaves its centre among its members.
    bred = name.upper() in map(str.upper, algorithms.population_based_algorithms)
    np.testing.assert_allclose(tied.centre[-1], tied.centre[0], atol=3 * SIGMA if bred else 1e-5)
    for trace in (tied, run("few worse"), run("few better")):
        assert 0.1 < np.median(trace.spread[-5:]) / trace.spread[0] < 10
        assert np.isfinite(trace.centre).all()

    halfway = run("sphere", generations=range(GENERATIONS // 2)).state
    stored = jax.tree.unflatten(jax.tree.structure(first), [np.array(x) for x in jax.tree.leaves(halfway)])
    resumed = run("sphere", stored, range(GENERATIONS // 2, GENERATIONS))
    np.testing.assert_array_equal(resumed.centre[-1], sphere.centre[-1])


@pytest.mark.slow
@pytest.mark.parametrize("name", STAY_AT_THE_START)
def test_a_search_that_stays_at_the_start_finds_an_optimum_within_its_reach(name):
    own = {"horizon": HORIZON} if name == "diffusionevolution" else {}  # it samples by exp(fitness), so make that steep
    strategy = ne.strategy(name, population=256, sigma=0.5, **own)
    trace = searcher(strategy, steepness=20)[1]("sphere", generations=range(HORIZON))
    assert np.linalg.norm(trace.centre[-1] - TARGET) < 0.5


@pytest.mark.parametrize("name", [*FILES, "pso"])
def test_64_bit_mode_changes_no_type(name):
    def generation(key, fitness):
        members, state = strategy.ask(key, strategy.init(key, GENOME))
        state = strategy.tell(key, state, members, fitness)
        return state, candidates(strategy, state, members), strategy.mean(state)

    with jax.enable_x64(True):
        strategy = ne.strategy(name, population=POPULATION)
        traced = jax.jit(generation).trace(jax.random.key(0), np.zeros(POPULATION, np.float32))
        state, *genomes = traced.lower().out_info
    assert state_layout(state) == recorded("states")[name]
    assert {leaf.dtype for leaf in jax.tree.leaves(genomes)} == {np.dtype(np.float32)}


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.slow] * (x not in ("ars", "sep_cma_es"))) for x in FILES]
)
def test_another_sigma_or_step_size_needs_no_compilation(name):
    def compiled(value):
        known = settings.describe(catalog.strategy_factory(name))
        changed = [key for key in known if key.startswith(("sigma", "learning_rate"))]
        strategy = ne.strategy(name, population=POPULATION, **dict.fromkeys(changed, value))

        def generation(words, fitness):
            key = jax.random.wrap_key_data(words)
            members, state = strategy.ask(key, strategy.init(key, GENOME))
            return strategy.tell(key, state, members, fitness), candidates(strategy, state, members)

        program = Program(generation, devices.mesh(jax.devices()))
        return program.compile(np.zeros(2, np.uint32), np.zeros(POPULATION, np.float32)).result()

    assert compiled(0.3) is compiled(0.7)


@pytest.mark.parametrize("name", EVERY)
def test_a_population_is_exactly_as_large_as_asked_or_refused_with_a_mend(name):
    for population in (1, 33):
        try:
            strategy = ne.strategy(name, population=population)
        except ne.UsageError as refusal:
            assert "strategy.population" in str(refusal)
            if population > 1:
                ne.strategy(name, population=int(str(refusal).rpartition("Try ")[2].rstrip(".")))
            continue

        def everyone(key, strategy=strategy):
            members, state = strategy.ask(key, strategy.init(key, GENOME))
            return candidates(strategy, state, members)

        assert jax.eval_shape(everyone, jax.random.key(0)).shape == (33, START.size)


@pytest.mark.parametrize("name", ["pgpe", "ars", "snes"])
def test_updates_from_keys_equal_evosax_on_the_whole_population(name, monkeypatch):
    monkeypatch.setattr(separable, "CPU_BLOCK", 1)
    monkeypatch.setattr(separable, "NARROWEST", 2)  # several blocks on each device, and padding
    plain = {"sigma_decay": 1, "learning_rate_decay": 1, "weight_decay": 0}
    strategy = ne.strategy(name, population=8, sigma=SIGMA, learning_rate=0.5, **plain)
    own = {"optimizer": optax.sgd(0.5) if name == "snes" else optax.adam(0.5)}
    own |= {"std_schedule": optax.constant_schedule(SIGMA)} if name == "ars" else {}
    es = algorithms.algorithms[name.upper()](8, jnp.zeros(START.size), **own)
    params = jax.jit(lambda: es.default_params)().replace(std_init=SIGMA)

    mesh = devices.mesh(jax.devices())

    @functools.partial(jax.jit, out_shardings=jax.NamedSharding(mesh, jax.P()))
    def step(key, ours, theirs):
        keys, ours = strategy.ask(key, ours)
        x = candidates(strategy, ours, keys)
        losses = ((x - TARGET[None]) ** 2).sum(1)
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            ours = strategy.tell(key, ours, keys, -losses)
        return ours, es.tell(key, x, losses, theirs, params)[0]

    key = jax.random.key(0)
    ours, theirs = jax.device_get((jax.jit(strategy.init)(key, GENOME), es.init(key, START, params)))
    for generation in range(3):
        ours, theirs = jax.device_get(step(jax.random.key(generation), ours, theirs))
    assert np.abs(theirs.mean - START).max() > 0.05
    np.testing.assert_allclose(ours.evosax.mean, theirs.mean, atol=1e-4)
    np.testing.assert_allclose(ours.evosax.std, theirs.std, atol=1e-4)


def test_pairs_that_tie_do_not_move_the_mean():
    strategy = ne.strategy("snes", population=8)

    @jax.jit
    def moved(key):
        keys, state = strategy.ask(key, strategy.init(key, GENOME))
        return flat(strategy.mean(strategy.tell(key, state, keys, jnp.tile(jnp.arange(4.0), 2)))) - START

    np.testing.assert_allclose(moved(jax.random.key(0)), 0, atol=1e-6)


def test_schedules_and_weight_decay():
    given = {"sigma": 0.4, "sigma_decay": 0.5, "learning_rate": 0.1, "learning_rate_decay": 0.1, "horizon": 4}
    strategy = ne.strategy("pgpe", population=8, sigma_learning_rate=0, weight_decay=0.5, **given)
    keys = jax.random.split(jax.random.key(0), 4)
    state, tell, expected = jax.jit(strategy.init)(keys[0], GENOME), jax.jit(strategy.tell), START
    for generation in range(6):  # pairs tie, so there is no gradient
        state = tell(keys[0], state, keys, jnp.tile(jnp.arange(4.0), 2))
        expected = expected * (1 - 0.5 * ne.schedule(0.1, 0.1, 4)(generation))
    np.testing.assert_allclose(flat(strategy.mean(state)), expected, rtol=1e-5)
    assert jax.device_get(strategy.metrics(state)) == pytest.approx({"sigma": 0.2, "learning_rate": 0.01}, rel=1e-5)


@pytest.mark.slow
def test_sep_cma_es_learns_the_scales_of_an_ellipsoid():
    strategy, scales = ne.strategy("sep_cma_es", population=32, sigma_decay=1), jnp.repeat(jnp.array([1.0, 30.0]), 100)

    def step(state, key):
        members, state = strategy.ask(key, state)
        return strategy.tell(key, state, members, -((members[0] * scales[None]) ** 2).sum(1)), None

    keys = jax.random.split(jax.random.key(0), 200)
    variances = jax.lax.scan(step, strategy.init(keys[0], {"x": jnp.ones(200)}), keys)[0].evosax.C
    assert variances[:100].mean() > 1.5 * variances[100:].mean()  # evosax's rates are (200 + 2) / 3 times lower


def test_ga_keeps_its_elite():
    strategy = ne.strategy("ga", population=8, elite_ratio=0.25)

    @jax.jit
    def twice(key):
        members, state = strategy.ask(key, strategy.init(key, GENOME))
        before = candidates(strategy, state, members)
        members, state = strategy.ask(jax.random.fold_in(key, 1), strategy.tell(key, state, members, jnp.arange(8.0)))
        return before, candidates(strategy, state, members)

    before, after = jax.device_get(twice(jax.random.key(0)))
    np.testing.assert_allclose(after[:2], before[:5:-1], atol=1e-6)
    assert len(np.unique(after, axis=0)) == 8


@pytest.mark.parametrize("name", ["cma_es", "xnes", "diffusionevolution"])
def test_quadratic_memory_is_refused_before_it_is_allocated(name):
    genome = {"layer0.recurrent": jax.ShapeDtypeStruct((1000, 1000), jnp.float32)}
    with pytest.raises(ne.UsageError, match=r"1,000,000 parameters needs.*GB.*1,000,000 x 1,000,000.*sep_cma"):
        jax.eval_shape(ne.strategy(name, population=8).init, jax.random.key(0), genome)


def test_names_and_settings():
    assert {name.lower() for name in algorithms.algorithms} <= {*FILES, *catalog.strategy_names()}
    assert "sigma_learning_rate" in inspect.signature(catalog.strategy_factory("pgpe")).parameters  # the file wins
    with pytest.raises(ne.UsageError, match="Did you mean 'xnes'"):
        ne.strategy("xNES")
    with pytest.raises(ne.UsageError, match=r"Did you mean 'strategy\.inertia_coeff'"):
        ne.strategy("pso", inertia_coef=0.5)
    with pytest.raises(ne.UsageError, match="Try 130"):
        ne.strategy("sv_open_es", num_populations=5)
    with pytest.raises(ne.UsageError, match="takes no learning_rate"):
        ne.from_evosax(algorithms.PSO, learning_rate=0.1)
    guided = ne.strategy("guidedes", subspace_dims=3)  # of the constructor
    assert jax.eval_shape(guided.init, jax.random.key(0), GENOME).evosax.grad_subspace.shape == (START.size, 3)
    annealing = ne.strategy("simulatedannealing", temperature_init=7)  # of the Params
    assert annealing.init(jax.random.key(0), GENOME).evosax.temperature == 7


def reaching(broken=False):
    """A readout of 1 is best. If `broken`, candidates that read out below zero score NaN or infinity."""

    def fitness(net, key):
        y = net(jnp.linspace(-2, 2, 6).reshape(3, 2)).readout.mean()
        return jnp.where(broken & (y < 0), jnp.where(y < -0.02, jnp.inf, jnp.nan), -((y - 1) ** 2))

    return ne.Task(fitness, inputs=2, outputs=1)


def history(evolution, generations, seed=0):
    state, rows = evolution.init(jax.random.key(seed)), []
    for generation in range(generations):
        state, row = evolution.step(jax.random.key(generation), state)
        rows.append(jax.device_get(row))
    return state, jax.tree.map(lambda *x: np.array(x), *rows)


@pytest.mark.parametrize("name", ["ars", *(pytest.param(x, marks=pytest.mark.slow) for x in ("cr_fm_nes", "lga"))])
def test_non_finite_fitness_is_counted_and_ranked_last(name):
    evolution = ne.evolution(reaching(broken=True), TINY, ne.strategy(name, population=18), backend="xla")
    _, info = history(evolution, 20)
    assert info["non_finite"][0] > 3
    assert info["non_finite"][-5:].mean() < 1
    assert info["fitness_mean"][-1] > info["fitness_mean"][0] + 0.1 and not info["diverged"].any()
    history(evolution, 1, seed=1)
    assert evolution._advance._cache_size() == 1


def assert_one_bit_under_dales_law(params):
    for name in ("layer0.recurrent", "readout.weight"):
        excitatory, inhibitory = np.split(np.asarray(params[name]), 2)
        assert excitatory.min() >= 0 >= inhibitory.max()
    for name in ("layer0.input", "layer0.bias", "layer0.recurrent", "readout.weight", "readout.bias"):
        assert len(np.unique(np.abs(params[name])[params[name] != 0])) <= 1


@pytest.mark.slow
def test_connectivity_gives_one_bit_networks():
    evolution = ne.evolution(reaching(), TINY, ne.strategy("connectivity", population=33), backend="xla")
    state, info = history(evolution, 20)
    assert info["fitness_mean"][-1] > info["fitness_mean"][0] / 2
    assert_one_bit_under_dales_law(evolution.policy(state).params)


def test_connectivity_continues_from_its_own_networks_and_refuses_sparse_ones():
    strategy, key = ne.strategy("connectivity"), jax.random.key(0)
    fresh = jax.jit(strategy.init)(key, GENOME)
    again = jax.jit(strategy.init)(key, strategy.mean(fresh))
    np.testing.assert_array_equal(flat(strategy.mean(again)), flat(strategy.mean(fresh)))
    assert np.abs(flat(fresh.p) - 0.5).max() < 0.01 and np.abs(flat(again.p) - 0.5).min() > 0.4
    with pytest.raises(ne.UsageError, match=r"network\.density"):
        strategy.init(key, {"layer0.input": jnp.ones(5)})


@pytest.mark.slow
def test_connectivity_solves_cartpole(optimised):
    task = ne.task("cartpole")
    evolution = ne.evolution(task, strategy=ne.strategy("connectivity", horizon=60))
    policy = evolution.policy(history(evolution, 60)[0])
    assert ne.evaluate(policy, task, episodes=100) >= 475
    assert_one_bit_under_dales_law(policy.params)


FUNCTIONS = """
    import jax
    import neuroevo as ne

    def init(key, genome):
        return genome

    def ask(key, state):
        keys = dict(zip(state, jax.random.split(key, len(state))))
        return {k: x[None] + 0.2 * jax.random.normal(keys[k], (16, *x.shape)) for k, x in state.items()}, state

    def tell(key, state, population, fitness):
        return jax.tree.map(lambda x: x[fitness.argmax()], population)
"""
SUBCLASS = """
    from evosax.algorithms import SimpleES

    class Greedy(SimpleES):
        def __init__(self, population_size, solution, learning_rate: float = 0.0, **others):
            super().__init__(population_size, solution, **others)
            self.reach = learning_rate

        def _tell(self, key, population, fitness, state, params):
            return state.replace(mean=state.mean + self.reach * (fitness @ population - state.mean))
"""


@pytest.fixture
def written(tmp_path):
    def write(*parts):
        (tmp_path / "mine.py").write_text("\n".join(map(textwrap.dedent, parts)))
        return tmp_path / "mine.py"

    return write


@pytest.mark.parametrize(
    ("parts", "given"),
    [
        ([FUNCTIONS], {}),
        ([FUNCTIONS, "best = ne.Strategy(init, ask, tell, lambda state: state)"], {}),
        ([FUNCTIONS, "def make(n=1): return ne.Strategy(init, ask, tell, lambda state: state)"], {"n": 2}),
        ([SUBCLASS], {"learning_rate": 1, "population": 16}),
    ],
    ids=["functions", "record", "factory", "subclass"],
)
def test_a_users_file(written, parts, given):
    assert error(searcher(ne.strategy(written(*parts), **given))[1]("sphere")) < 0.5


def test_a_users_file_evolves_a_network(written):
    _, info = history(ne.evolution(reaching(), TINY, str(written(FUNCTIONS)), backend="xla"), 15)
    assert info["fitness_max"][-1] > -0.01 > info["fitness_max"][0]


def test_mistakes_in_a_users_file(written):
    with pytest.raises(ne.UsageError, match=r"defines no tell\(key, state, population, fitness\)"):
        ne.strategy(written(FUNCTIONS, "del tell"))
    with pytest.raises(ne.UsageError, match=r"Define mean\(state\)"):
        ne.strategy(written(FUNCTIONS)).mean((GENOME, 0))


def test_a_subclass_in_python_may_override_the_public_methods():
    class Bounded(algorithms.HillClimbing):
        @functools.partial(jax.jit, static_argnames="self")
        def ask(self, key, state, params):
            population, state = super().ask(key, state, params)
            return jnp.minimum(population, 1), state

    trace = searcher(ne.strategy(Bounded, population=16))[1]("sphere")
    assert math.isclose(trace.centre.max(), 1) and error(trace) < 0.6
