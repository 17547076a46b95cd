"""Turns nested vmaps into the rows of a block and the axes of a grid.

Pallas's own rule makes every vmap a grid axis, which would give each example a matrix product of one row. Here an
axis along which the weights do not vary joins the rows instead.

A kernel takes and returns *folded* arrays. They begin with the grid axes G, of size 1 wherever an array is shared,
and have the rows B next to last:

    weights [*G, pre, post]    other parameters [*G, N]    state [*G, B, N]    x, drive [*G, T, H, B, width]
    length [*G, B or 1, 1]     trace [*G, T, B, O] and [*G, T, K, B, N]
    world [*G, B, W]           noise [*G, T, B, Z]
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import custom_vmap

from neuroevo.kernels.layer import Quantised

Kernel = Callable[[Any, Any, Any], Any]  # (weights, state, inputs) of a layer or of an episode, to its results


def lean(weights: Any) -> Any:
    """The weights, with one copy of each integer matrix, and its scale as a vector of one entry."""

    def leaf(value: Any) -> Any:
        if isinstance(value, Quantised):
            return value._replace(floats=None, scale=jnp.reshape(value.scale, 1))  # type: ignore[arg-type]
        return value

    return jax.tree.map(leaf, weights, is_leaf=lambda value: isinstance(value, Quantised))


def batched(kernel: Kernel, depth: int = 0) -> Kernel:
    """`kernel`, for arrays with `depth` leading batch axes, of size 1 where an array is shared."""

    @custom_vmap
    def call(weights: Any, state: Any, inputs: Any) -> Any:
        return _fold(kernel, depth, weights, state, inputs)

    @call.def_vmap
    def one_more(size: int, mapped: Any, *operands: Any) -> Any:
        operands = jax.tree.map(lambda array, varies: array if varies else array[None], operands, tuple(mapped))
        results = batched(kernel, depth + 1)(*operands)
        return results, jax.tree.map(lambda _: True, results)

    return call


def batch_shape(tree: Any, depth: int) -> tuple[int, ...]:
    return jnp.broadcast_shapes(*(leaf.shape[:depth] for leaf in jax.tree.leaves(tree)))


def _fold(kernel: Kernel, depth: int, weights: Any, state: Any, inputs: Any) -> Any:
    sizes, of_weights = batch_shape((weights, state, inputs), depth), batch_shape(weights, depth)
    grid = [axis for axis in range(depth) if of_weights[axis] != 1]
    rows = [axis for axis in range(depth) if of_weights[axis] == 1]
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

    length = inputs.length[..., None]
    ragged = any(length.shape[axis] != 1 for axis in rows)  # one length for all rows saves a mask on every tick
    length = with_rows(length) if ragged else without_rows(length)[..., None]
    inputs = jax.tree.map(with_rows, inputs._replace(length=None))._replace(length=length)
    return jax.tree.map(unfold, kernel(jax.tree.map(without_rows, weights), jax.tree.map(with_rows, state), inputs))
