"""One contract for every file in strategies/ and every algorithm of evosax's."""

import json

import jax
import numpy as np
import pytest
from evosax import algorithms
from run_helpers import FIXTURES
from strategy_helpers import GENERATIONS, GENOME, SIGMA, START, TARGET, TINY, candidates, history, reaching, searcher

import neuroevo as ne
from neuroevo.base import devices, plugins, settings
from neuroevo.engine import catalog
from neuroevo.engine.programs import Program

FILES = [name for name in plugins.builtin("strategies") if name not in ("map_elites", "nsga2")]  # those need goals
# Compiling takes the time, so the quick suite leaves most of the registry to the slow one.
EVERY = FILES + [pytest.param(name, marks=pytest.mark.slow) for name in catalog.strategy_names()]
POPULATION, HORIZON = 32, 200
# How near a search must come to the optimum of a sphere, which is 1.5 away. A mutation is about 0.6 long.
NEAR = 0.075
NEAR_WITH_CONSTANT_NOISE = {
    **dict.fromkeys(["asebo", "esmc", "hillclimbing", "sv_cma_es"], 0.3),
    **dict.fromkeys(["simplega", "simulatedannealing"], 0.6),  # these also give up their best
}
STAY_AT_THE_START = ("randomsearch", "diffusionevolution")  # they only ever sample around it
STORED_STATES = json.loads((FIXTURES / "format1" / "states.json").read_text())


def state_layout(state):
    """A checkpoint stores a strategy's state under these names, with these shapes and types."""
    leaves = jax.tree_util.tree_leaves_with_path(state)
    return " ".join(
        sorted(f"{jax.tree_util.keystr(path)}:{x.dtype}{list(x.shape)}".replace(" ", "") for path, x in leaves)
    )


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

    if name in STORED_STATES:
        assert state_layout(first) == STORED_STATES[name], "stored checkpoints would no longer fit"

    end = run("sphere", sphere.state, range(GENERATIONS, HORIZON)).centre[-1]
    if name == "connectivity":  # the nearest weights among -1.5, 0 and 1.5
        np.testing.assert_array_equal(end, 1.5 * np.round(TARGET / 1.5))
    elif name not in STAY_AT_THE_START:
        assert np.linalg.norm(end - TARGET) < NEAR_WITH_CONSTANT_NOISE.get(name, NEAR)
    if "sigma" in known:
        np.testing.assert_allclose(tied.centre[0], START, atol=1e-5)
        assert SIGMA / 4 < sphere.spread[0] < SIGMA * 1.3  # gradientless descent has radii of up to sigma

    # Ties move no mean. A population may be resampled, which leaves its centre among its members.
    keeps_population = name.upper() in map(str.upper, algorithms.population_based_algorithms)
    np.testing.assert_allclose(tied.centre[-1], tied.centre[0], atol=3 * SIGMA if keeps_population else 1e-5)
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
    assert state_layout(state) == STORED_STATES[name]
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


@pytest.mark.parametrize("name", ["ars", *(pytest.param(x, marks=pytest.mark.slow) for x in ("cr_fm_nes", "lga"))])
def test_non_finite_fitness_is_counted_and_ranked_last(name):
    evolution = ne.evolution(reaching(broken=True), TINY, ne.strategy(name, population=18), backend="xla")
    _, info = history(evolution, 20)
    assert info["non_finite"][0] > 3
    assert info["non_finite"][-5:].mean() < 1
    assert info["fitness_mean"][-1] > info["fitness_mean"][0] + 0.1 and not info["diverged"].any()
    history(evolution, 1, seed=1)
    assert evolution._advance._cache_size() == 1
