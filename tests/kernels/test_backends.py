"""What the back ends say of themselves, and what `auto` makes of it."""

import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import neuroevo as ne
from neuroevo import kernels
from neuroevo.kernels import cell, events
from neuroevo.kernels.events import ffi
from neuroevo.kernels.neurons import MODELS
from neuroevo.model import backends

NETWORK = ne.Network(hidden=(2,), recurrence="none", ticks=1)
PARAMS = {"layer0.input": [[0.9, 0.6]], "readout.weight": [[1.0], [2.0]]}


@pytest.fixture
def unchecked():
    """Forgets what is known of this installation, before and after the test."""
    caches = ffi.check_installation, ffi._generate, backends._say
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()


def test_auto_falls_back_if_jaxlib_refuses_the_version_of_the_kernel(monkeypatch, unchecked):
    monkeypatch.setattr(ffi, "API_VERSION", (0, 9999))
    # Another function, so that JAX does not find the program that it has compiled already.
    monkeypatch.setattr(ffi, "_emit_copy", lambda *x, emit=ffi._emit_copy: emit(*x))
    with pytest.warns(UserWarning, match=r"not events: JAX .* does not take its native code .*9999"):
        assert backends.choose("auto", NETWORK) == "xla"
    with pytest.raises(ne.UsageError, match=r"native code.*--backend xla"):
        ne.Policy(NETWORK, PARAMS).net(backend="events")(np.ones((3, 1)))


def test_the_installation_can_be_checked_while_tracing(unchecked):
    assert jax.jit(lambda: backends.choose("auto", NETWORK) == "events")()


def test_threads_can_compile_the_same_kernel_at_once():
    x, weights = np.arange(26).reshape(2, 1, 13) % 3 == 0, np.arange(13 * 7, dtype=np.float32).reshape(13, 7)
    together = threading.Barrier(4)

    def work(_):
        traced = jax.jit(lambda x, w: kernels.project("events", x, w)).trace(x, weights)
        together.wait()
        return traced.lower().compile()(x, weights)

    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(work, range(4)):
            np.testing.assert_array_equal(result, x @ weights)


@pytest.mark.parametrize("name", MODELS["zero"])
def test_events_takes_the_built_in_neurons_under_x64(name):
    with jax.enable_x64(True):
        events.check(cell.trace.__wrapped__(MODELS["zero"][name], 1.0))


def test_x64_does_not_change_a_nets_output():
    def readout(backend):
        policy = ne.Policy(ne.Network(hidden=(2,), recurrence="none", neuron="alif", dt=0.75), PARAMS)
        return jax.jit(lambda x: policy.net(backend=backend)(x).readout)(np.ones((9, 1)))

    with jax.enable_x64(True):
        wide = [readout("events"), readout("xla")]
    for got in wide:
        assert got.dtype == np.float32 and got.max() > 0
        np.testing.assert_allclose(got, readout("xla"), rtol=1e-6)
