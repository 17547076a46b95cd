"""One op, a layer's whole time loop, on three back ends. `layer.py` is its contract."""

import functools
from typing import Any

import jax
from jax import Array

from neuroevo.base.errors import UsageError, check_choice
from neuroevo.kernels import xla
from neuroevo.kernels.layer import Inputs, Layer, Spec, State, Trace, Unsupported

BACKENDS = ("xla", "pallas", "events")


def run(backend: str, spec: Spec, layer: Layer, state: State, inputs: Inputs) -> tuple[State, Trace]:
    """Runs a layer. `backend` is a name in BACKENDS; "pallas:OPTIONS" sets that kernel's block shapes."""
    if backend == "xla":
        return xla.run(spec, layer, state, inputs)
    try:
        return _kernel(backend, spec, layer, state, inputs)
    except Unsupported as reason:
        raise UsageError(f"the {backend} back end cannot run this: {reason}. Use --backend xla.") from reason


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _kernel(backend: str, spec: Spec, layer: Layer, state: State, inputs: Inputs) -> tuple[State, Trace]:
    name, _, options = backend.partition(":")
    check_choice("back end", name if name == "pallas" else backend, BACKENDS)
    if name == "events":  # imported on use, so that neither kernel's dependencies can break the other
        from neuroevo.kernels import events

        return events.run(spec, layer, state, inputs)
    from neuroevo.kernels import pallas

    return pallas.run(spec, layer, state, inputs, options)


@_kernel.defjvp
def _kernel_jvp(backend: str, spec: Spec, primals: Any, tangents: Any) -> Any:
    return jax.jvp(functools.partial(xla.run, spec), primals, tangents)


def project(backend: str, x: Array, matrix: Array) -> Array:
    """`x @ matrix` for x `[T, H, I]`, outside the time loop, where candidates can share it."""
    if backend == "events" and x.dtype == bool:
        from neuroevo.kernels import events

        return events.project(x, matrix)
    return xla.project(x, matrix)
