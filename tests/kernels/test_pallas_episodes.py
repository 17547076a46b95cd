"""Whole episodes in one Pallas kernel, in both interpreters, against the step-by-step loop."""

import episode_cases as cases
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from pallas_cases import assert_same, every_operation, kernel_call

import neuroevo as ne
from neuroevo.kernels.layer import LowRank
from neuroevo.model.net import build

BOTH = "pallas:interpret=gpu", "pallas:interpret=tpu"
SMALL = ne.Network(hidden=(4,), ticks=1)


def fitness(task, network, params, backend):
    """Of all candidates, as a function. As under low_rank_es, they have the base of each low-rank matrix in common."""

    def one(own):
        own = {name: x._replace(base=params[name].base[0]) if isinstance(x, LowRank) else x for name, x in own.items()}
        net = build(network, own, np.full(task.inputs, 0.125), np.full(task.inputs, 2.0), backend=backend)
        return task.fitness(net, jax.random.key(7))

    return jax.jit(jax.vmap(one))


def assert_same_episodes(task, network, params, backends=BOTH):
    """Rounding may move a spike, and with it all that follows, so one candidate may differ."""
    assert task.why_stepwise(network, "pallas") is None
    expected = jax.device_get(fitness(task, network, params, "xla")(params))
    for backend in backends:
        got = jax.device_get(fitness(task, network, params, backend)(params))
        close = jax.tree.map(lambda a, b: np.isclose(a, b, 1e-3, 1e-3).reshape(len(a), -1).all(1), got, expected)
        assert np.all(jax.tree.leaves(close), 0).sum() >= len(got[0]) - 1, (backend, close)
        assert np.isfinite(got[0]).all()
    return expected


@pytest.mark.parametrize(
    ("name", "options", "precision", "low_rank"),
    [
        ("cartpole", {}, "float32", False),
        pytest.param("swingup", {"steps": 100}, "int8", True, marks=pytest.mark.slow),
    ],
)
def test_the_built_in_tasks(name, options, precision, low_rank):
    task, network = ne.task(name, **options), ne.Network(hidden=(32,), precision=precision)
    returns, metrics = assert_same_episodes(task, network, cases.population(task, network, low_rank=low_rank))
    assert np.ptp(returns) > 0 and metrics["activity"].counts[0].mean() > 1


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_random_environments(seed):
    task, network = cases.environment(seed), cases.network(seed)
    assert_same_episodes(task, network, cases.population(task, network, seed, low_rank=seed % 2))


@pytest.mark.slow
def test_inputs_that_change_with_every_tick_and_a_layer_of_one_neuron():
    task, network = ne.task("cartpole"), ne.Network(hidden=(12, 1), encoder="rate", ticks=3, precision="int8")
    assert_same_episodes(task, network, cases.population(task, network), ["pallas"])


def walk(steps, episodes=3):
    """A noisy walk on whole numbers, seen as spikes. It ends at a wall."""

    def see(place):
        return (place >> jnp.arange(4)) % 2 == 1

    def step(key, place, action):
        place += action - jax.random.randint(key, (), 0, 3)
        return place, see(place), place / 4, jnp.abs(place) > 5

    return ne.control(lambda key: (jnp.int32(1), see(1)), step, actions=ne.Discrete(3), steps=steps, episodes=episodes)


@pytest.mark.slow
def test_integer_networks_agree_in_every_bit_and_stop_when_all_episodes_have_ended():
    task, network = walk(10**9), ne.Network(hidden=(20, 9), recurrence=("full", "self"), precision="int8", ticks=2)
    params = cases.population(task, network)

    def results(backend):
        returns, metrics = fitness(task, network, params, backend)(params)
        return returns, metrics["activity"].steps, metrics["activity"].counts

    expected = results("xla")
    assert np.ptp(expected[1]) > 8
    for backend in ("pallas:interpret=gpu,resident=1", "pallas:interpret=tpu"):
        assert_same(results(backend), expected)


def test_the_kernel_itself_stops_when_all_episodes_have_ended():
    def step(key, left, action):
        return left - 1, left, 0.5, left == 1

    task = ne.control(lambda key: (jax.random.randint(key, (), 1, 30),) * 2, step, actions=ne.Discrete(2), steps=10**9)
    params = cases.population(task, SMALL)
    returns, metrics = fitness(task, SMALL, params, "pallas")(params)
    starts = jax.vmap(lambda key: jax.random.randint(jax.random.split(key, 3)[0], (), 1, 30))
    lengths = starts(jax.random.split(jax.random.key(7), 4))
    np.testing.assert_array_equal(metrics["activity"].steps[0], lengths)
    np.testing.assert_array_equal(returns, lengths.mean() / 2)


@pytest.mark.slow
def test_every_operation_of_a_program():
    task, keys = every_operation(), jax.random.split(jax.random.key(0), 64)
    params = jax.tree.map(lambda x: x[0], cases.population(task, SMALL))
    assert task.why_stepwise(SMALL, "pallas") is None

    def results(backend):
        def score(key):
            return task.score(build(SMALL, params, np.zeros(1), np.ones(1), backend=backend), key)[1]

        return jax.jit(jax.vmap(score))(keys)

    got, expected = results("pallas"), results("xla")
    np.testing.assert_allclose(got.pop("sine"), expected.pop("sine"), atol=1e-6)
    assert_same(got, expected)


def test_episodes_are_rows_and_low_rank_candidates_share_a_block():
    task, network = ne.task("cartpole", episodes=3), ne.Network(hidden=(8,))
    for low_rank, programs in ((False, cases.CANDIDATES), (True, 1)):
        params = cases.population(task, network, low_rank=low_rank)
        call = kernel_call(fitness(task, network, params, "pallas:interpret=gpu"), params)
        assert call.params["grid_mapping"].grid == (programs, 1, 1, 1)


def test_what_the_kernel_cannot_hold_runs_step_by_step_and_says_why():
    def step(key, x, action):
        return x, x, jnp.asarray(np.sqrt(np.arange(300, dtype="f")))[x + action], False

    task = ne.control(lambda key: (jnp.int32(3),) * 2, step, actions=ne.Discrete(2), steps=2)
    assert "table of 300 entries" in task.why_stepwise(SMALL, "pallas")
    assert "600 neurons" in task.why_stepwise(ne.Network(hidden=(600,)), "pallas")
