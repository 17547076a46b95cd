"""What candidates share: the noise stream, their ranks, and the work on a batch that the cores divide."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import rankdata

import neuroevo as ne
from neuroevo import kernels
from neuroevo.base import devices
from neuroevo.base.hoisting import per_example
from neuroevo.base.noise import quick_normal
from neuroevo.kernels.events.taking import map_chunks
from neuroevo.search import mirrored


@pytest.fixture(scope="module")
def draws():
    """64 keys by 16,384 values."""
    keys = jax.random.split(jax.random.key(0), 64)
    return np.asarray(jax.jit(jax.vmap(lambda key: quick_normal(key, (2**14,))))(keys), float)


def test_quick_noise_is_nearly_standard_normal(draws):
    assert abs(draws.mean()) < 0.004 and abs(draws.var() - 1) < 0.005 and abs((draws**4).mean() - 3) < 0.08
    for level in (-3, -2, -1, -0.3, 0.3, 1, 2, 3):
        assert (draws < level).mean() == pytest.approx((1 + math.erf(level / math.sqrt(2))) / 2, abs=0.003)


def test_quick_noise_is_uncorrelated_between_keys_and_between_positions(draws):
    assert np.abs(np.corrcoef(draws) - np.eye(64)).max() < 5 / 128
    spectrum = np.abs(np.fft.rfft(draws)) ** 2
    by_lag = np.fft.irfft(spectrum.mean(0))[1:] / 2**14
    assert np.abs(by_lag).max() < 6 / 1024


def test_quick_noise_continues_its_stream_from_start():
    draw = jax.jit(lambda key: (quick_normal(key, (9,)), quick_normal(key, (2, 3), start=3)))
    whole, rest = draw(jax.random.key(1))
    np.testing.assert_array_equal(rest.ravel(), whole[3:])


@pytest.mark.parametrize("size", [6, mirrored.COMPARED_IN_PAIRS + 2])
def test_ranks_are_scipys_with_ties_shared_and_nan_last(size):
    losses = np.append(np.random.default_rng(0).integers(size // 2, size=size - 1), np.nan).astype(np.float32)
    expected = (rankdata(np.nan_to_num(losses, nan=np.inf)) - 1) / (size - 1) - 0.5
    np.testing.assert_allclose(jax.jit(mirrored._centred_ranks)(losses), expected, atol=1e-6)


def test_an_unknown_noise_is_refused():
    with pytest.raises(ne.UsageError, match=r"strategy.noise.*quick"):
        ne.strategy("open_es", noise="quik")


@pytest.mark.parametrize("examples", [1, 5])
def test_the_cores_divide_what_no_member_changes(examples):
    def with_device(x, factor):
        return jnp.stack([x * factor, jax.lax.axis_index(devices.AXIS).astype(jnp.float32)])

    def member(x, factor):
        over_examples = jax.vmap(lambda x, factor: per_example(with_device, x, factor), (0, None))
        return over_examples(x, jnp.float32(2)), over_examples(x, factor)

    x, factors, mesh = np.arange(1.0, examples + 1), np.array([3.0, 4.0]), devices.mesh(jax.devices()[:2])
    shared, own = jax.device_get(jax.jit(lambda *a: devices.spread(member, *a, mesh))(x, factors))
    np.testing.assert_array_equal(shared[..., 0], [2 * x] * 2)
    np.testing.assert_array_equal(shared[..., 1], [[0, 0, 0, 1, 1][:examples]] * 2)
    np.testing.assert_array_equal(own[..., 0], factors[:, None] * x)
    np.testing.assert_array_equal(own[..., 1], [[0] * examples, [1] * examples])


@pytest.mark.arm
def test_a_slow_core_takes_fewer_chunks_and_each_member_is_evaluated_once():
    def member(factor, x):
        device = jax.lax.axis_index(devices.AXIS)
        rounds = jnp.where((device == 0) & (x > 0), 300_000, 0)
        spent = jax.lax.fori_loop(0, rounds, lambda _, y: jnp.sin(y), x)
        return factor * x, jnp.where(spent > 99, jnp.nan, jnp.float32(device))

    x, mesh = np.arange(1, 46, dtype=np.float32), devices.mesh(jax.devices()[:2])
    mapped = jax.jit(lambda factor: devices.spread(member, factor, x, mesh, 2, map_chunks))
    for factor in (2, 3):  # the second call must not count on from the first
        values, where = jax.device_get(mapped(np.float32(factor)))
        np.testing.assert_array_equal(values, factor * x)
        assert set(where) <= {0, 1} and where.mean() > 0.7


def test_cores_with_one_chunk_each_get_all_results_in_order():
    x, mesh = np.arange(1, 8, dtype=np.float32), devices.mesh(jax.devices()[:2])
    found = jax.jit(lambda: devices.spread(lambda _, x: (x, jnp.stack([x, -x])), None, x, mesh, None, map_chunks))()
    np.testing.assert_array_equal(found[0], x)
    np.testing.assert_array_equal(found[1], np.c_[x, -x])


@pytest.mark.parametrize("count, cores", [(1, [0]), (5, [0, 0, 0, 1, 1])])
def test_the_cores_divide_a_map_only_where_they_run_alike(count, cores):
    def mapped(rows):
        (axis,) = jax.sharding.get_abstract_mesh().manual_axes
        return devices.divided_map(lambda row: (2 * row, jax.lax.axis_index(axis)), rows)

    rows, mesh = jnp.arange(3 * count).reshape(count, 3), devices.mesh(jax.devices()[:2])
    doubled, where = jax.jit(devices.alike(mapped, mesh))(rows)
    assert doubled.tolist() == (2 * rows).tolist() and where.tolist() == cores
    members = jnp.stack([rows, 10 * rows])
    doubled, where = jax.jit(lambda x: devices.spread(lambda _, rows: mapped(rows), None, x, mesh))(members)
    assert doubled.tolist() == (2 * members).tolist() and where.tolist() == [[0] * count, [1] * count]


def test_a_divided_projection_of_spikes_is_their_matrix_product():
    rng = np.random.default_rng(0)
    x, base, lefts = rng.random((3, 4, 1, 70)) < 0.2, rng.integers(9, size=(70, 5)), rng.integers(9, size=(6, 70, 2))

    def member(fixed, left):
        project = jax.vmap(lambda x, w: kernels.project("events", x, w.astype(jnp.float32)), (0, None))
        return project(*fixed), project(fixed[0], left)

    shared, own = jax.jit(lambda *a: devices.spread(member, *a, devices.mesh(jax.devices()[:2])))((x, base), lefts)
    np.testing.assert_array_equal(shared, [x @ base] * 6)
    np.testing.assert_array_equal(own, [x @ left for left in lefts])
