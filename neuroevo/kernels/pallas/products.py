"""Matrix products inside a kernel, in full float32.

Matrix units multiply bfloat16, and a float32 is exactly the sum of three of those. Spikes need only one, so they
meet float32 weights in three passes and bfloat16 weights in one. Graded values take six and three. One bfloat16
also holds any int8, so integer weights take one pass, and their sums are exact.

A thin matrix may be stored as *lines*, `[its short side, rows or 1, its long side]`, and each row of the block can then
have its own. Products with lines are elementwise.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from neuroevo.kernels.cell import rounded
from neuroevo.kernels.layer import LowRank, Quantised
from neuroevo.kernels.pallas.blocks import Blocks, Window

Source = Callable[[Any], Array]  # the left operand: all of it given None, or the columns of a `pl.ds` slice
Product = Callable[[Source], Array]

HELD_LINES = 32  # of a matrix that all rows share, the most lines to hold on chip
HELD_OWN_LINES = 2  # and of one that each row has its own of


def product(weights: Any, blocks: Blocks, *, whole: bool = False) -> Product:
    """`source @ weights`. Call this before the time loop: it loads whatever stays on chip.

    With `whole`, it never asks for tiles of the source.
    """
    if isinstance(weights, LowRank):
        base, left = (product(factor, blocks, whole=whole) for factor in weights[:2])
        return _low_rank(base, left, product(weights.right, blocks, whole=True))
    if isinstance(weights, Quantised):
        return _quantised(product(weights.integers, blocks, whole=whole), weights.scale)
    if not _is_lines(weights):
        return _product(weights, blocks, whole)
    if not weights.column:
        combine = product_of_columns(weights, blocks)
        return lambda source: combine(columns(source(None).astype(jnp.float32), weights.axes[0].size))
    lines, shape = _lines(weights), (blocks.rows, blocks.side(weights.axes[0].size))

    def by_columns(source: Source) -> Array:
        values = source(None).astype(jnp.float32)
        first, *others = ((values * line).sum(1, keepdims=True) for line in lines())
        for index, column in enumerate(others, 1):
            first = jnp.where(jax.lax.broadcasted_iota(jnp.int32, shape, 1) == index, column, first)
        return first

    return by_columns


def product_of_columns(weights: Any, blocks: Blocks) -> Callable[[list[Array]], Array]:
    """`x @ weights`, for x as a list of columns and weights as lines. It sums nothing across threads."""
    if isinstance(weights, LowRank):
        base, left = (product_of_columns(factor, blocks) for factor in weights[:2])
        return _low_rank(base, left, product(weights.right, blocks, whole=True))
    if isinstance(weights, Quantised):
        return _quantised(product_of_columns(weights.integers, blocks), weights.scale)
    lines = _lines(weights)
    return lambda x: functools.reduce(operator.add, map(operator.mul, x, lines()))


def columns(values: Array, count: int) -> list[Array]:
    """The first columns of a value, each `[rows, 1]`. Registers cannot be sliced."""
    if values.shape[1] == 1:
        return [values]
    index = jax.lax.broadcasted_iota(jnp.int32, values.shape, 1)
    return [jnp.where(index == i, values, 0.0).sum(1, keepdims=True) for i in range(count)]


def is_integer(weights: Any) -> bool:
    return isinstance(weights.base if isinstance(weights, LowRank) else weights, Quantised)


def streams(weights: Any, blocks: Blocks) -> bool:
    """Whether `product` asks for tiles of its source. `weights` holds windows, or their like."""
    if isinstance(weights, LowRank):
        return streams(weights.base, blocks) or streams(weights.left, blocks)
    matrix: Any = weights.integers if isinstance(weights, Quantised) else weights
    return not _is_lines(matrix) and blocks.streams(*(a.block for a in matrix.axes[:: -1 if matrix.column else 1]))


def _low_rank(base: Callable[..., Array], left: Callable[..., Array], right: Product) -> Callable[..., Array]:
    return lambda operand: base(operand) + right(lambda _: left(operand))


def _quantised(whole_numbers: Callable[..., Array], scale: Any) -> Callable[..., Array]:
    factor = scale.read()
    return lambda operand: rounded(whole_numbers(operand) * factor)


def _is_lines(matrix: Window) -> bool:
    return len(matrix.axes) == 3


def _lines(matrix: Window) -> Callable[[], list[Array]]:
    """A few lines are loaded at once, and more on every use."""
    count = matrix.axes[0].size

    def read() -> list[Array]:
        return [matrix.read(index) for index in range(count)]

    if count > (HELD_LINES if matrix.shape[0] == 1 else HELD_OWN_LINES):
        return read
    held = read()
    return lambda: held


def _product(matrix: Window, blocks: Blocks, whole: bool) -> Product:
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
    integer = matrix.ref.dtype == jnp.int8
    if integer:
        weights = weights.astype(jnp.int32).astype(jnp.float32)
    if matrix.column or matrix.axes[0].block == 1:
        return lambda values: [values.astype(jnp.float32) * weights.astype(jnp.float32)]
    if not blocks.matrix_unit:
        return lambda values: [values.astype(jnp.float32)[:, :, None] * weights.astype(jnp.float32)[None]]
    parts = _split(weights.astype(jnp.bfloat16) if integer else weights)

    def passes(values: Array) -> list[Array]:
        if integer:  # they multiply nothing but 0 and 1
            values = values.astype(jnp.bfloat16)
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
