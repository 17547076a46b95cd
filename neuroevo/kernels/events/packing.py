"""Whole-number weights as this back end reads them: four to a word, which it sums without widening each.

A row is cut into four quarters, and byte k of word j is column j of quarter k. Bytes 0 and 2 are raised by 128, so that
they borrow nothing from the byte above. Read as 16-bit numbers, a word is then two of `256 * high + low + 128`. One
register sums those as they are, and another sums `high`, which is a shift away. The two give the sum of `low`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from llvmlite import ir

from neuroevo.kernels.events.code import F32, I8, I16, I32, I64, Code, Value, constant
from neuroevo.kernels.layer import Quantised

RAISED = 0x00800080  # a word of four zeros
UPPER = 2**16  # a sum stays in the upper half of a word, which saves a shift
SAFE_ROWS = 256  # this many rows of 8 bits cannot overflow a sum of 16

Tree = TypeVar("Tree")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Packed:
    """`Quantised` weights, with only what a kernel reads."""

    words: Any  # [I, quarter] int32
    scale: Any
    columns: int = field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, int]:
        return self.words.shape[-2], self.columns

    @property
    def quarter(self) -> int:
        return self.words.shape[-1]


def _words(weights: Quantised) -> Array:
    if weights.packed is not None:
        return weights.packed
    whole = lax.convert_element_type(weights.integers.view(np.uint8), np.int32)
    words = np.int32(RAISED)
    for k, quarter in enumerate(jnp.split(jnp.pad(whole, ((0, 0), (0, -whole.shape[1] % 32))), 4, axis=1)):
        words = lax.bitwise_xor(words, lax.shift_left(quarter, np.int32(8 * k)))  # type: ignore[assignment]
    return words  # type: ignore[return-value]


def _each(change: Callable[[Quantised], Any], tree: Tree) -> Tree:
    def is_whole(leaf: object) -> bool:
        return isinstance(leaf, Quantised)

    return jax.tree.map(lambda leaf: change(leaf) if is_whole(leaf) else leaf, tree, is_leaf=is_whole)


def pack(tree: Tree) -> Tree:
    """Weights, or a tree that holds some, with `packed` filled in. Otherwise each call of a kernel packs them anew."""
    return _each(lambda weights: weights._replace(packed=_words(weights)), tree)


def operands(tree: Tree) -> Tree:
    """Weights, or a tree that holds some, as a kernel takes them."""
    return _each(lambda weights: Packed(_words(weights), weights.scale, weights.shape[1]), tree)


def read_row(code: Code, matrix: Packed, row: Value, offset: int, width: int) -> Value:
    """A vector of a short row's whole numbers, as floats."""
    quarter, columns = matrix.quarter, range(offset, offset + width)
    words = code.xor(code.read(code.row(matrix.words, row), 0, quarter), constant(RAISED, quarter, I32))
    whole = code.bitcast(words, ir.VectorType(I8, 4 * quarter))
    places = ir.VectorType(I32, width)([column % quarter * 4 + column // quarter for column in columns])
    return code.sitofp(code.shuffle_vector(whole, whole, places), ir.VectorType(F32, width))


def terms(code: Code, words: Value) -> list[Value]:
    """What a vector of words adds to each of the two sums."""
    pairs = code.bitcast(words, ir.VectorType(I16, 2 * words.type.count))
    return [pairs, code.ashr(pairs, constant(8, pairs.type.count, I16))]


def first_sums(code: Code, width: int, rows: Value) -> list[Value]:
    """What the two sums of this many rows begin with, for a vector of `width` words."""
    return [code.splat(code.trunc(code.mul(rows, I64(-128)), I16), 2 * width), constant(0, 2 * width, I16)]


def quarters(code: Code, pairs: Value, high: Value) -> list[Value]:
    """From the two sums of up to SAFE_ROWS rows, the sum of each quarter times UPPER, in 32 bits."""
    width = pairs.type.count // 2
    low = code.sub(pairs, code.shl(high, constant(8, 2 * width, I16)))
    both = [code.bitcast(x, ir.VectorType(I32, width)) for x in (low, high)]
    shift, mask = constant(16, width, I32), constant(-UPPER, width, I32)
    return [code.shl(x, shift) for x in both] + [code.and_(x, mask) for x in both]
