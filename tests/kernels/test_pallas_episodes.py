"""Whole episodes in the interpreters of the TPU's kernel and Triton's, beyond what test_contract.py checks."""

import episode_cases as cases
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from pallas_cases import (
    INTERPRETERS,
    SMALL,
    assert_every_operation,
    assert_same,
    fitness,
    kernel_call,
    needs_triton,
    walk,
)

import neuroevo as ne

BOTH = [f"pallas:{options}" for options in INTERPRETERS]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_random_environments_on_a_tpu(seed):
    task, network = cases.environment(seed), cases.network(seed)
    cases.assert_same_episodes(task, network, cases.population(task, network, seed, seed % 2), "pallas:interpret=tpu")


@pytest.mark.slow
def test_integer_networks_agree_in_every_bit_and_stop_when_all_episodes_have_ended():
    task, network = walk(10**9), ne.Network(hidden=(20, 9), recurrence=("full", "self"), precision="int8", ticks=2)
    params = cases.population(task, network)

    def results(backend):
        returns, metrics = fitness(task, network, params, backend)(params)
        return returns, metrics["activity"].steps, metrics["activity"].counts

    expected = results("xla")
    assert np.ptp(expected[1]) > 8
    for backend in BOTH:
        assert_same(results(f"{backend},resident=1"), expected)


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
    assert_every_operation("pallas")


@needs_triton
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
