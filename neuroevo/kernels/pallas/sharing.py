"""Makes candidates with low-rank weights rows of one block, so that one product with the base serves them all.

A candidate with three episodes fills three rows of a matrix unit, and five such candidates fill fifteen. What
differs between them is small: vectors and thin factors. Each row gets its own copy of those.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from neuroevo.kernels.layer import Layer, LowRank, Quantised, Weights

THIN = 8  # the longest that the short side of a row's own matrix may be


class PerRow(NamedTuple):
    """A parameter of which each row has its own."""

    values: Array  # [*G, B, N] or [*G, B, pre, post]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape


def run(kernel: Callable[..., Any], block_rows: int, weights: Any, state: Any, inputs: Any) -> Any:
    """Calls a kernel on folded arrays, with as many candidates in a block as `block_rows` has room for.

    `weights` is a layer or a tuple of layers. Candidates that have no base in common stay apart.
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
