"""The CPU back end: native code, generated with LLVM, that reads only the weight rows of neurons that fired."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from neuroevo.kernels import xla
from neuroevo.kernels.events import ffi, loop, sparse, update
from neuroevo.kernels.layer import Inputs, Layer, LowRank, Spec, State, Trace, Unsupported, extent


def _floats(*shape: int) -> Any:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def _check_shapes(layer: Layer, state: State, inputs: Inputs, spec: Spec) -> None:
    """The generated code trusts shapes and types, so whatever disagrees stops here."""
    (n,), (steps, held) = layer.bias.shape, extent(inputs)
    expected: list[tuple[Any, tuple[int, ...]]] = [
        *((x, (n,)) for x in (*layer.coefficients, *state.cell, state.feedback, state.counts, layer.bias)),
        (inputs.drive, (steps, held, n)),
        (layer.recurrent, (n,) if getattr(layer.recurrent, "ndim", 2) == 1 else (n, n)),
    ]
    if inputs.x is not None:
        expected += [(inputs.x, (steps, held, inputs.x.shape[-1])), (layer.input, (inputs.x.shape[-1], n))]
    if layer.readout is not None:
        weight, *vectors = layer.readout
        expected += [(weight, (n, vectors[0].size)), *((x, (vectors[0].size,)) for x in (*vectors, state.readout))]
    for x, shape in expected:
        if isinstance(x, LowRank):
            rank = x.left.shape[-1]
            expected += [(x.base, shape), (x.left, (shape[0], rank)), (x.right, (rank, shape[1]))]
        elif x is not None:
            other = jnp.bool_ if x is inputs.x else jnp.bfloat16 if len(shape) == 2 else jnp.float32
            if x.shape != shape or x.dtype not in (jnp.float32, other):
                raise Unsupported(f"it needs float32{list(shape)} where it was given {x.dtype}{list(x.shape)}")
    if held not in (1, spec.ticks) or inputs.length.shape:
        raise Unsupported(f"it was given {held} inputs for {spec.ticks} ticks, and lengths {inputs.length.shape}")


def run(spec: Spec, layer: Layer, state: State, inputs: Inputs) -> tuple[State, Trace]:
    inputs = inputs._replace(length=jnp.asarray(inputs.length, jnp.int32))
    update.check(spec.cell)
    _check_shapes(layer, state, inputs, spec)
    (size,), (steps, _) = layer.bias.shape, extent(inputs)
    trace = Trace(
        None if layer.readout is None else _floats(steps, layer.readout.bias.size),
        *(_floats(steps, spec.ticks, size) if wanted else None for wanted in (spec.spikes, spec.voltage)),
    )
    scratch = loop.scratch_words(size, 0 if inputs.x is None else inputs.x.shape[-1])
    updated = len(jax.tree.leaves(state))
    return ffi.call(loop.emit_layer, spec, (state, layer, inputs), (state, trace), scratch=scratch, updated=updated)


@jax.custom_batching.custom_vmap
def _project(x: Array, matrix: Array) -> Array:
    return _project_rows(x, matrix)


def _project_rows(x: Array, matrix: Array) -> Array:
    def row(x: Array) -> Array:
        result, scratch = _floats(matrix.shape[1]), matrix.shape[0] + sparse.BURST
        return ffi.call(loop.emit_projection, None, (x, matrix), result, scratch=scratch)

    return jax.vmap(row)(x.reshape(-1, matrix.shape[0])).reshape(*x.shape[:-1], matrix.shape[1])


@_project.def_vmap
def _project_batch(size: int, batched: list[bool], x: Array, matrix: Array) -> tuple[Array, bool]:
    if not batched[1]:
        return _project(x, matrix), True
    if batched[0]:
        return jax.vmap(_project_rows)(x, matrix), True
    # Candidates that share x become columns of one matrix, so that its spikes are listed once for all.
    wide = _project(x, jnp.moveaxis(matrix, 0, 1).reshape(matrix.shape[1], -1))
    return jnp.moveaxis(wide.reshape(*x.shape[:-1], size, -1), -2, 0), True


project = jax.custom_jvp(_project)  # x @ matrix, for spikes x
project.defjvp(functools.partial(jax.jvp, xla.project))
