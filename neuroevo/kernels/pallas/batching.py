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
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import custom_vmap

from neuroevo.kernels.layer import Layer, LowRank, Quantised, Weights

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


THIN = 8  # the longest that the short side of a row's own matrix may be


class PerRow(NamedTuple):
    """A parameter of which each row has its own."""

    values: Array  # [*G, B, N] or [*G, B, pre, post]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape


def share_blocks(kernel: Callable[..., Any], block_rows: int, weights: Any, state: Any, inputs: Any) -> Any:
    """Calls a kernel on folded arrays, with as many candidates in a block as `block_rows` has room for.

    Then one product with the base of low-rank weights serves them all. What differs between them is small, vectors and
    thin factors, and each row gets its own copy of those. Candidates that have no base in common stay apart.

    `weights` is a layer or a tuple of layers.
    """
    layers = [weights] if isinstance(weights, Layer) else weights
    depth, rows = layers[0].bias.ndim - 1, jax.tree.leaves(state)[0].shape[-2]
    grid = jnp.broadcast_shapes(*(leaf.shape[:depth] for leaf in jax.tree.leaves(weights)))
    candidates = math.prod(grid)
    together = min(block_rows // rows, candidates)
    if together < 2 or not _share_bases(layers, depth):
        return kernel(weights, state, inputs)
    groups = -(-candidates // together)

    def grouped(array: Array) -> Array:
        """[*G, ...] as [groups or 1, together, ...]. Zeros fill the last group."""
        rest = array.shape[depth:]
        if _is_shared(array, depth):
            return jnp.broadcast_to(array.reshape(rest), (1, together, *rest))
        array = jnp.broadcast_to(array, (*grid, *rest)).reshape(candidates, *rest)
        array = jnp.pad(array, [(0, groups * together - candidates)] + [(0, 0)] * len(rest))
        return array.reshape(groups, together, *rest)

    def parameter(array: Array) -> Array | PerRow:
        if _is_shared(array, depth):
            return array.reshape(1, *array.shape[depth:])
        return PerRow(jnp.repeat(grouped(array), rows, axis=1))

    def join(array: Array) -> Array:
        array = jnp.moveaxis(grouped(array), 1, -3)
        return array.reshape(*array.shape[:-3], together * rows, array.shape[-1])

    def part(array: Array) -> Array:
        array = jnp.moveaxis(array.reshape(*array.shape[:-2], together, rows, array.shape[-1]), -3, 1)
        rest = array.shape[2:]
        return array.reshape(groups * together, *rest)[:candidates].reshape(*grid, *rest)

    length = inputs.length
    if length.size == 1:
        length = length.reshape(1, 1, 1)
    else:
        length = join(jnp.broadcast_to(length, (*length.shape[:-2], rows, 1)))
    inputs = jax.tree.map(join, inputs._replace(length=None))._replace(length=length)
    return jax.tree.map(part, kernel(jax.tree.map(parameter, weights), jax.tree.map(join, state), inputs))


def _is_shared(array: Array, depth: int) -> bool:
    return math.prod(array.shape[:depth]) == 1


def _share_bases(layers: list[Layer], depth: int) -> bool:
    """Whether some weights are of low rank, and every matrix that differs between candidates is thin."""

    def fits(weights: Weights | None, short_side: int | None) -> bool:
        if isinstance(weights, LowRank):
            return fits(weights.base, None) and weights.left.shape[-1] <= THIN
        matrix = weights.integers if isinstance(weights, Quantised) else weights
        if matrix is None or matrix.ndim == depth + 1 or _is_shared(matrix, depth):
            return True
        return short_side is not None and matrix.shape[short_side] <= THIN

    matrices = [(layer.input, -2) for layer in layers] + [(layer.recurrent, None) for layer in layers]
    matrices += [(layer.readout.weight, -1) for layer in layers if layer.readout is not None]
    return any(isinstance(weights, LowRank) for weights, _ in matrices) and all(fits(*entry) for entry in matrices)
