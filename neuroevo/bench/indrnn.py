"""The IndRNN recurrence, h = relu(x + u h), on 1,000 features: by hand, and through the layer op.

The op is internal. A public net would put an input matrix and a readout around it, which the recurrence has not.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from neuroevo import kernels
from neuroevo.base.errors import RunError
from neuroevo.bench import timing
from neuroevo.kernels import cell, layer
from neuroevo.kernels.neurons import MODELS

FEATURES, STEPS = 1000, 1000
CPU_UNROLL = 50  # for a CPU, all 1,000 steps take many minutes to compile


def methods() -> list[str]:
    """Two programs written by hand, then the op's back ends on the present device."""
    native = ["events"] if jax.default_backend() == "cpu" else []
    return ["scan", "unrolled", "xla", *native, *timing.block_shapes(FEATURES, 1, "self")]


def _scanned(unroll: int, x: Array, u: Array) -> Array:
    def step(h: Array, row: Array) -> tuple[Array, Array]:
        h = jax.nn.relu(row + u * h)
        return h, h

    return jax.lax.scan(step, jnp.zeros_like(u), x, unroll=unroll)[1]


def _through_op(backend: str, x: Array, u: Array) -> Array:
    relu = cell.trace(MODELS["zero"]["relu"], 1.0)
    weights = layer.Layer(None, u, jnp.zeros_like(u), (), None)
    inputs = layer.Inputs(None, x[:, None], jnp.int32(len(x)))
    _, trace = kernels.run(backend, layer.Spec(relu, 1, spikes=True), weights, layer.rest(relu, weights), inputs)
    assert trace.spikes is not None
    return trace.spikes[:, 0]


def compiled(method: str, steps: int, effort: timing.Effort) -> timing.Timer:
    """One of `methods()`, after its result is checked against NumPy's."""
    rng = np.random.default_rng(0)
    x, u = rng.normal(size=(steps, FEATURES)).astype(np.float32), rng.uniform(-0.9, 0.9, FEATURES).astype(np.float32)
    if method == "scan":
        function = functools.partial(_scanned, 1)
    elif method == "unrolled":
        unroll = min(steps, CPU_UNROLL) if jax.default_backend() == "cpu" else steps
        method, function = f"unrolled {unroll} steps", functools.partial(_scanned, unroll)
    else:
        function = functools.partial(_through_op, method)
    call = functools.partial(jax.jit(function), jnp.asarray(x), jnp.asarray(u))
    timer = timing.compiled(method, call, effort)

    expected = np.zeros((steps + 1, FEATURES))
    for step in range(steps):
        expected[step + 1] = np.maximum(x[step] + u * expected[step], 0)
    if not np.allclose(call(), expected[1:], atol=1e-4):
        raise RunError(f"{method} gives a wrong IndRNN sequence on this device. Use --backend xla.")
    return timer
