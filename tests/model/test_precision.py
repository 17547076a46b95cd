"""Integer weights: the rounding, the sums in the kernels, and whole runs."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import neuroevo as ne
from neuroevo import kernels
from neuroevo.kernels.layer import LowRank, Quantised
from neuroevo.model import precision

WEIGHTS = ("layer0.input", "layer0.recurrent", "layer1.input", "layer1.recurrent", "readout.weight")


def assert_on_grid(weights, bits):
    steps = weights.astype(float) / np.abs(weights).max() * (2 ** (bits - 1) - 1)
    np.testing.assert_allclose(steps, np.round(steps), atol=1e-9)


@settings(max_examples=100)
@given(st.integers(2, 8), st.integers(0, 2**32 - 1), st.floats(-20, 20))
def test_rounding_goes_to_the_nearest_step_once_and_keeps_zeros(bits, seed, magnitude):
    rng = np.random.default_rng(seed)
    weights = (rng.normal(size=(9, 7)) * (rng.random((9, 7)) < 0.7) * 10**magnitude).astype(np.float32)
    rounded = precision.round_weights(weights, f"int{bits}")
    assert rounded.dtype == np.float32 and not rounded[weights == 0].any()
    assert_on_grid(rounded, bits)
    assert np.abs(rounded - weights).max() <= 0.5001 * np.abs(weights).max() / (2 ** (bits - 1) - 1)
    np.testing.assert_array_equal(precision.round_weights(rounded, f"int{bits}"), rounded)


@pytest.mark.parametrize("name", ["int8", "int3"])
def test_the_search_rounds_as_a_policy_does(name):
    matrices = np.random.default_rng(0).normal(size=(50, 20, 30)).astype(np.float32)
    matrices[0] = 0
    expected = np.stack([precision.round_weights(matrix, name) for matrix in matrices])
    quantise = jax.jit(jax.vmap(lambda w: precision.for_kernels(w, name, spikes=True)))
    for given_weights in (matrices, expected):
        integers, floats, scale, _ = jax.device_get(quantise(given_weights))
        np.testing.assert_array_equal(integers, floats)
        np.testing.assert_array_equal(floats * scale[:, None, None], expected)


@pytest.mark.parametrize("rows", [1, 3, 5, 10])
def test_the_largest_weight_sets_the_grid_in_whichever_row_it_lies(rows):
    matrices = 1 - 128 * np.eye(rows, dtype=np.float32)[:, :, None]
    found = jax.jit(jax.vmap(lambda w: precision.for_kernels(w, "int8", spikes=True).integers))(matrices)
    np.testing.assert_array_equal(found, matrices)


@pytest.mark.parametrize("rows, columns", [(256, 1), (700, 213)])
def test_sums_of_the_largest_integers_do_not_overflow(rows, columns):
    integers = np.where(np.arange(columns) % 2, -127, 127) * np.ones((rows, 1), np.int8)
    weights = Quantised(integers.astype(np.int8), integers.astype(np.float32), np.float32(0.5))
    x = np.arange(rows) < np.array([0, 1, 255, 256, 257, 259, 513, rows])[:, None, None]
    got = kernels.project("events", jnp.asarray(x), weights)
    np.testing.assert_array_equal(got, 0.5 * (x.astype(int) @ integers))


def random_policy(name="int8", inputs=300, scale=3.7, **settings):
    rng = np.random.default_rng(0)
    network = ne.Network(hidden=(70, 9), neuron=("cuba", "alif"), precision=name, **settings)
    shapes = dict(zip(WEIGHTS, [(inputs, 70), (70, 70), (70, 9), (9, 9), (9, 3)], strict=True))
    params = {name: rng.normal(size=shape) / np.sqrt(shape[0]) for name, shape in shapes.items()}
    return ne.Policy(network, params | {"layer0.bias": 0.1 * rng.normal(size=70), "layer1.bias": 0.1}, scale=scale)


def respond(policy, x, backend):
    output = jax.jit(jax.vmap(lambda net, x: net(x, record=True), (None, 0)))(policy.net(backend=backend), x)
    return output.readout, output.spikes, output.voltage


def test_xla_and_events_agree_in_every_bit(optimised):
    policy, x = random_policy(), np.random.default_rng(1).random((4, 200, 300)) < 0.05
    got, expected = respond(policy, x, "events"), respond(policy, x, "xla")
    assert all(0.02 < spikes.mean() < 0.5 for spikes in expected[1])
    jax.tree.map(np.testing.assert_array_equal, got, expected)


@pytest.mark.parametrize("spikes", [True, False])
def test_an_integer_network_is_the_float_network_with_its_rounded_weights(spikes):
    rng = np.random.default_rng(2)
    x = rng.random((1, 30, 6)) < 0.3 if spikes else rng.normal(size=(1, 30, 6))
    policy = random_policy("int4", inputs=6, scale=2.3 if spikes else np.logspace(-2, 1, 6))
    for name in WEIGHTS:
        assert_on_grid(policy.params[name], 4)
    floats = dataclasses.replace(policy, network=dataclasses.replace(policy.network, precision="float32"))
    got, expected = respond(policy, x, "events"), respond(floats, x, "xla")
    assert expected[1][1].any()
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), got, expected)


def test_a_policy_keeps_its_floats_by_default():
    weights = np.float32([[0.123456, 1.0]])
    policy = ne.Policy(
        ne.Network(hidden=(2,), recurrence="none"), {"layer0.input": weights, "readout.weight": weights.T}
    )
    np.testing.assert_array_equal(policy.params["layer0.input"], weights)


@pytest.mark.parametrize("size", [0.0, 1.0])
def test_gradients_pass_straight_through_the_rounding(size):
    rng = np.random.default_rng(3)
    x, weights, rows = rng.random((5, 1, 4)) < 0.5, size * rng.normal(size=(4, 3)), jnp.full(4, 2.0)

    def total(w):
        return kernels.project("events", x, precision.for_kernels(w, "int2", spikes=True, rows=rows)).sum()

    expected = 2.0 * x.sum((0, 1))[:, None] * np.ones(3)
    np.testing.assert_allclose(jax.jit(jax.grad(total))(weights.astype(np.float32)), expected, rtol=1e-6)


def test_only_the_shared_matrix_of_a_low_rank_candidate_is_rounded():
    base, left, right = jnp.array([[1.0, 0.4], [-0.7, 0.0]]), jnp.array([[0.3], [0.1]]), jnp.array([[0.2, 0.5]])
    weights = jax.jit(lambda *w: precision.for_kernels(LowRank(*w), "int2", spikes=True))(base, left, right)
    np.testing.assert_allclose(kernels.project("xla", jnp.eye(2), weights), jnp.round(base) + left @ right, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["low_rank_es", "ga"])
def test_an_integer_run_learns_and_stores_what_it_scored(strategy, tmp_path, optimised):
    rng = np.random.default_rng(4)
    y = np.arange(300) % 3
    x = rng.random((300, 20, 12)) < np.where(np.arange(12) % 3 == y[:, None, None], 0.3, 0.05)
    task, mask = ne.classification(train=(x, y)), rng.random((16, 16)) < 0.5
    network = ne.Network(hidden=(16,), precision="int4", mask={"layer0.recurrent": mask})
    run = ne.evolve(task, network, ne.strategy(strategy, population=32), generations=30, out=tmp_path / "run")
    policy = ne.load(tmp_path / "run").policy
    for name in ("layer0.input", "layer0.recurrent", "readout.weight"):
        assert_on_grid(policy.params[name], 4)
    assert not policy.params["layer0.recurrent"][~mask].any()
    assert ne.evaluate(policy, task) == run.result["test_score"] > 0.8
    jax.tree.map(np.testing.assert_array_equal, respond(policy, x, "events"), respond(policy, x, "xla"))
