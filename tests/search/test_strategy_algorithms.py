"""What single strategies add to the contract: their own updates, schedules, settings and refusals."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from evosax import algorithms
from strategy_helpers import GENOME, SIGMA, START, TARGET, TINY, candidates, flat, history, reaching

import neuroevo as ne
from neuroevo.base import devices, plugins
from neuroevo.engine import catalog
from neuroevo.search.evosax import separable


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
    assert {name.lower() for name in algorithms.algorithms} <= {
        *plugins.builtin("strategies"),
        *catalog.strategy_names(),
    }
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
