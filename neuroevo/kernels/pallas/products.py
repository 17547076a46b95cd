"""Matrix products inside a kernel, in full float32.

Matrix units multiply bfloat16, and a float32 is exactly the sum of three of those. Spikes need only one, so they
meet float32 weights in three passes and bfloat16 weights in one. Graded values take six and three.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from neuroevo.kernels.layer import LowRank
from neuroevo.kernels.pallas.blocks import Blocks
from neuroevo.kernels.pallas.windows import Window

Source = Callable[[Any], Array]  # the left operand: all of it given None, or the columns of a `pl.ds` slice
Product = Callable[[Source], Array]


def product(weights: Any, blocks: Blocks) -> Product:
    """`source @ weights`. Call this before the time loop: it loads whatever stays on chip."""
    if not isinstance(weights, LowRank):
        return _product(weights, blocks)
    base, left, right = (_product(factor, blocks, whole=index == 2) for index, factor in enumerate(weights))
    return lambda source: base(source) + right(lambda _: left(source))


def streams(weights: Any, blocks: Blocks) -> bool:
    """Whether `product` asks for tiles of its source. `weights` holds windows, or their like."""
    matrices: Any = weights[:2] if isinstance(weights, LowRank) else [weights]
    return any(blocks.streams(*(a.block for a in m.axes[:: -1 if m.column else 1])) for m in matrices)


def _product(matrix: Any, blocks: Blocks, *, whole: bool = False) -> Product:
    if whole or not streams(matrix, blocks):
        terms = _terms(matrix, blocks, None)
        return lambda source: _total(matrix, functools.reduce(operator.add, terms(source(None))))

    pre = matrix.axes[1 if matrix.column else 0]
    tiles = pl.cdiv(min(pre.size, pre.block), blocks.depth)
    sums: tuple[int, ...] = (blocks.rows, blocks.depth if matrix.column else matrix.shape[1])
    if not (matrix.column or blocks.matrix_unit):
        sums = (blocks.rows, blocks.depth, matrix.shape[1])

    def streamed(source: Source) -> Array:
        def add(index: Array, so_far: Array) -> Array:
            tile = pl.ds(pl.multiple_of(index * blocks.depth, blocks.depth), blocks.depth)
            return sum(_terms(matrix, blocks, tile)(source(tile)), so_far)

        return _total(matrix, jax.lax.fori_loop(0, tiles, add, jnp.zeros(sums, jnp.float32)))

    return streamed


def _terms(matrix: Window, blocks: Blocks, tile: Any) -> Callable[[Array], list[Array]]:
    """Loads a tile. Sums across threads are slow, so they are left to `_total`, which comes after the last tile."""
    weights = matrix.read(across=tile) if matrix.column else matrix.read(down=tile)
    if matrix.column or matrix.axes[0].block == 1:
        return lambda values: [values.astype(jnp.float32) * weights.astype(jnp.float32)]
    if not blocks.matrix_unit:
        return lambda values: [values.astype(jnp.float32)[:, :, None] * weights.astype(jnp.float32)[None]]
    parts = _split(weights)

    def passes(values: Array) -> list[Array]:
        pairs = [(i + j, a, b) for i, a in enumerate(_split(values)) for j, b in enumerate(parts) if i + j < 3]
        pairs.sort(key=lambda pair: -pair[0])  # the smallest first; those left out are below float32's resolution
        return [jnp.dot(a, b, precision="default", preferred_element_type=jnp.float32) for _, a, b in pairs]

    return passes


def _total(matrix: Window, terms: Array) -> Array:
    return terms.sum(1, keepdims=matrix.column) if matrix.column or terms.ndim == 3 else terms


def _split(value: Array) -> list[Array]:
    """bfloat16 parts that sum to `value`, the largest first."""
    parts = []
    for _ in range(0 if value.dtype == jnp.bfloat16 else 2):
        # A mask, because a compiler may drop a cast to bfloat16 and back as needless.
        bits = jax.lax.bitcast_convert_type(value, jnp.int32) & jnp.int32(-(2**16))
        parts.append(jax.lax.bitcast_convert_type(bits, jnp.float32))
        value = value - parts[-1]
    return [part.astype(jnp.bfloat16) for part in (*parts, value)]
