"""The CPU back end: native code, generated with LLVM, that reads only the weight rows of neurons that fired."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from neuroevo.kernels import xla
from neuroevo.kernels.cell import Cell
from neuroevo.kernels.events import ffi, loop, sparse, update
from neuroevo.kernels.events.batch import GROUP, Traversal
from neuroevo.kernels.layer import (
    Inputs,
    Layer,
    LowRank,
    Quantised,
    Spec,
    SpikeList,
    State,
    Trace,
    Unsupported,
    Weights,
    extent,
)
from neuroevo.kernels.outside import outside_transforms

PLATFORMS = ("cpu",)
INTERPRETS = False
NEEDS_TRIAL = False
NARROW = 64  # neurons. In a wider layer, examples that took turns would push the weights out of the cache


def check(cell: Cell) -> None:
    update.check(cell)
    _check_installation()


@functools.cache
def _check_installation() -> None:
    """Compiles, registers and calls a small kernel: only that shows whether jaxlib and the system accept our code."""
    ffi.check_abi()
    try:
        with outside_transforms():
            result = np.asarray(_project_row(np.array([True, False, True]), np.array([[1], [2], [4]], np.float32)))
    except (RuntimeError, OSError) as error:
        reason = str(error).partition("\n")[0][:200]
        raise Unsupported(f"JAX {jax.__version__} does not take its native code ({reason})") from error
    if result != 5:
        raise Unsupported(f"its native code gives wrong results under JAX {jax.__version__}")


def _floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def prepare(inputs: Inputs) -> Inputs:
    """Lists a sequence's input spikes, which would otherwise take each candidate a quarter of its time."""
    x = inputs.x
    if x is None or x.dtype != bool or len(x) < 2 or x.shape[-1] > 2**16 or not 0 < x.size < 2**31:
        return inputs
    _check_installation()
    rows = x.reshape(-1, x.shape[-1])
    starts = jax.ShapeDtypeStruct((len(rows) + 1,), jnp.int32)
    channels = jax.ShapeDtypeStruct((x.size + sparse.BURST,), jnp.uint16)
    return inputs._replace(listed=ffi.call(loop.emit_listing, None, rows, SpikeList(starts, channels), scratch=1))


def run(spec: Spec, layer: Layer, state: State, inputs: Inputs, options: str = "") -> tuple[State, Trace]:
    inputs = inputs._replace(length=jnp.asarray(inputs.length, jnp.int32))
    check(spec.cell)
    (size,), (steps, _) = layer.bias.shape, extent(inputs)
    trace = Trace(
        None if layer.readout is None else _floats(steps, layer.readout.bias.size),
        *(_floats(steps, spec.ticks, size) if wanted else None for wanted in (spec.spikes, spec.voltage)),
    )
    scratch = loop.scratch_words(size, 0 if inputs.x is None else inputs.x.shape[-1])
    updated = len(jax.tree.leaves(state))
    operands = state, sparse.operands(layer), inputs
    unread = () if inputs.listed is None else (inputs.x, *inputs.listed)
    skimmed = tuple(k for k, leaf in enumerate(jax.tree.leaves(operands)) if any(leaf is x for x in unread))
    traversal = Traversal(GROUP if size <= NARROW else 1, skimmed)
    return ffi.call(
        loop.emit_layer, spec, operands, (state, trace), scratch=scratch, updated=updated, traversal=traversal
    )


def project(x: Array, weights: Weights) -> Array:
    if x.dtype != bool or isinstance(weights, LowRank):
        return xla.project(x, weights)
    return _differentiable_project(x, weights)


def _project_row(x: ArrayLike, matrix: Array | Quantised) -> Array:
    rows, columns = matrix.shape
    operands = x, sparse.operands(matrix)
    return ffi.call(loop.emit_projection, None, operands, _floats(columns), scratch=rows + sparse.BURST)


def _project_rows(x: Array, matrix: Array | Quantised) -> Array:
    rows = jax.vmap(_project_row, (0, None))(x.reshape(-1, x.shape[-1]), matrix)
    return rows.reshape(*x.shape[:-1], rows.shape[-1])


_project = jax.custom_batching.custom_vmap(_project_rows)


@_project.def_vmap
def _project_batch(size: int, batched: list[Any], x: Array, matrix: Array | Quantised) -> tuple[Array, bool]:
    axes = jax.tree.map(lambda varies: 0 if varies else None, tuple(batched))
    if not any(jax.tree.leaves(batched[1])):
        return _project(x, matrix), True
    if batched[0] or isinstance(matrix, Quantised):
        return jax.vmap(_project_rows, axes)(x, matrix), True
    # Candidates that share x become columns of one matrix, so that its spikes are listed once for all.
    wide = _project(x, jnp.moveaxis(matrix, 0, 1).reshape(matrix.shape[1], -1))
    return jnp.moveaxis(wide.reshape(*x.shape[:-1], size, -1), -2, 0), True


_differentiable_project = jax.custom_jvp(_project)
_differentiable_project.defjvp(functools.partial(jax.jvp, xla.project))
