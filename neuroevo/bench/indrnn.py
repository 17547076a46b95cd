"""The IndRNN recurrence, h = relu(x + u h), on 1,000 steps of 1,000 features: by hand, and through the layer op."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from neuroevo import kernels
from neuroevo.base.errors import RunError
from neuroevo.bench import timing
from neuroevo.kernels import cell, layer, pallas
from neuroevo.kernels.neurons import MODELS

FEATURES = 1000
CPU_UNROLL = 50  # for a CPU, all 1,000 steps take many minutes to compile


def scanned(x: Array, u: Array, unroll: int = 1) -> Array:
    return jax.lax.scan(lambda h, row: (jax.nn.relu(row + u * h),) * 2, jnp.zeros_like(u), x, unroll=unroll)[1]


def through_op(backend: str, x: Array, u: Array) -> Any:
    relu = cell.trace(MODELS["zero"]["relu"], 1.0)
    weights = layer.Layer(None, u, jnp.zeros_like(u), (), None)
    inputs = layer.Inputs(None, x[:, None], jnp.int32(len(x)))
    return kernels.run(backend, layer.Spec(relu, 1, spikes=True), weights, layer.rest(relu, weights), inputs)[1].spikes


def rows(steps: int, repeats: int) -> Iterator[dict[str, Any]]:
    rng = np.random.default_rng(0)
    x, u = jnp.float32(rng.normal(size=(steps, FEATURES))), jnp.float32(rng.uniform(-0.9, 0.9, FEATURES))
    backends = ["xla", *(f"pallas:{blocks}".rstrip(":") for blocks in pallas.candidates(FEATURES, 1, "self"))]
    backends += ["events"] * (jax.default_backend() == "cpu")
    unroll = min(steps, CPU_UNROLL) if jax.default_backend() == "cpu" else steps
    methods: dict[str, Any] = {"scan": scanned, f"unrolled {unroll} steps": functools.partial(scanned, unroll=unroll)}
    methods |= {timing.label(backend): functools.partial(through_op, backend) for backend in backends}
    first = None
    for name, method in methods.items():
        measured = timing.measure(method, x, u, repeats=repeats)
        first = first or measured
        if not np.allclose(measured.result.reshape(x.shape), first.result, atol=1e-4):
            raise RunError(f"{name} gives another result than scan on this device. Use --backend xla.")
        yield {
            "workload": "indrnn",
            "backend": name,
            "seconds": measured.seconds,
            "speedup": first.seconds / measured.seconds,
            "compile_seconds": measured.compile_seconds,
        }
