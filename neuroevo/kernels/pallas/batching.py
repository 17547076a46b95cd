"""Turns nested vmaps into the rows of a block and the axes of a grid.

Pallas's own rule makes every vmap a grid axis, which would give each example a matrix product of one row. Here an
axis along which the weights do not vary joins the rows instead.

A kernel takes and returns *folded* arrays. They begin with the grid axes G, of size 1 wherever an array is shared,
and have the rows B next to last:

    weights [*G, pre, post]    other parameters [*G, N]    state [*G, B, N]    x, drive [*G, T, H, B, width]
    length [*G, B or 1, 1]     trace [*G, T, B, O] and [*G, T, K, B, N]
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import custom_vmap

from neuroevo.kernels.layer import Inputs, Layer, State, Trace, extent

Kernel = Callable[[Layer, State, Inputs], tuple[State, Trace]]


def batched(kernel: Kernel, depth: int = 0) -> Kernel:
    """`kernel`, for arrays with `depth` leading batch axes, of size 1 where an array is shared."""

    @custom_vmap
    def call(layer: Layer, state: State, inputs: Inputs) -> tuple[State, Trace]:
        return _fold(kernel, depth, layer, state, inputs)

    @call.def_vmap
    def one_more(size: int, mapped: Any, *operands: Any) -> Any:
        operands = jax.tree.map(lambda array, varies: array if varies else array[None], operands, tuple(mapped))
        results = batched(kernel, depth + 1)(*operands)
        return results, jax.tree.map(lambda _: True, results)

    return call


def batch_shape(tree: Any, depth: int) -> tuple[int, ...]:
    return jnp.broadcast_shapes(*(leaf.shape[:depth] for leaf in jax.tree.leaves(tree)))


def _fold(kernel: Kernel, depth: int, layer: Layer, state: State, inputs: Inputs) -> tuple[State, Trace]:
    sizes, of_layer = batch_shape((layer, state, inputs), depth), batch_shape(layer, depth)
    grid = [axis for axis in range(depth) if of_layer[axis] != 1]
    rows = [axis for axis in range(depth) if of_layer[axis] == 1]
    row_shape = tuple(sizes[axis] for axis in rows)

    def without_rows(array: Array) -> Array:
        return jnp.squeeze(array, rows)

    def with_rows(array: Array) -> Array:
        array = array.transpose(*grid, *range(depth, array.ndim - 1), *rows, array.ndim - 1)
        lead, width = array.shape[: array.ndim - 1 - len(rows)], array.shape[-1]
        return jnp.broadcast_to(array, (*lead, *row_shape, width)).reshape(*lead, math.prod(row_shape), width)

    def unfold(array: Array) -> Array:
        array = array.reshape(*array.shape[:-2], *row_shape, array.shape[-1])
        order = [*grid, *range(depth, array.ndim - 1), *rows, array.ndim - 1]
        return jnp.moveaxis(array, range(array.ndim), order)

    length = jnp.clip(inputs.length, 0, extent(inputs)[0]).astype(jnp.int32)[..., None]
    ragged = any(length.shape[axis] != 1 for axis in rows)  # one length for all rows saves a mask on every tick
    x = inputs.x
    if x is not None:  # bfloat16 holds spikes exactly, and tells the kernel that it need not split them
        x = with_rows(x.astype(jnp.bfloat16 if x.dtype == bool else jnp.float32))
    drive = None if inputs.drive is None else with_rows(inputs.drive)
    folded = Inputs(x, drive, with_rows(length) if ragged else without_rows(length)[..., None])
    return jax.tree.map(unfold, kernel(jax.tree.map(without_rows, layer), jax.tree.map(with_rows, state), folded))
