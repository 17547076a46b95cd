"""Event lists, and products that read only the weight rows of the events."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import jax
from llvmlite import ir

from neuroevo.kernels.events.code import (
    BIT,
    F32,
    I8,
    I16,
    I32,
    I64,
    POINTER,
    Buffer,
    Code,
    Value,
    constant,
    index,
    machine,
)
from neuroevo.kernels.layer import LowRank, Quantised

WORD = 64  # neurons or inputs that one turn of a loop lists
BURST = 16  # a list is written up to this many entries at a time, so its buffer needs as many to spare
DENSE = 16  # up to this many analog inputs, reading every row is faster than listing some
SAFE_ROWS = 256  # this many rows of 8 bits cannot overflow a sum of 16

Matrix = Any  # a Buffer, or a Quantised or Changed of Buffers
Finish = Callable[[Value, Value], None]  # takes an offset into a product, and the vector there
Tree = TypeVar("Tree")


def operands(tree: Tree) -> Tree:
    """Weights, or a tree that holds some, as a kernel takes them: without the float copy of `Quantised` ones."""

    def strip(leaf: Any) -> Any:
        return leaf._replace(floats=None) if isinstance(leaf, Quantised) else leaf  # type: ignore[arg-type]

    return jax.tree.map(strip, tree, is_leaf=lambda leaf: isinstance(leaf, Quantised))


class Changed(NamedTuple):
    """The plastic matrix `base + strength[:, None] * w`. Only the rows that are read are worked out."""

    base: Buffer
    strength: Buffer
    w: Buffer

    @property
    def shape(self) -> tuple[int, ...]:
        return self.base.shape


def read_row(code: Code, matrix: Buffer | Changed, row: Value, offset: Value, width: int) -> Value:
    """A vector of float weights."""
    if not isinstance(matrix, Changed):
        return code.read(code.row(matrix, row), offset, width)
    base, w = (read_row(code, each, row, offset, width) for each in (matrix.base, matrix.w))
    return code.multiply_add(code.splat(code.scalar(matrix.strength, row), width), w, base)


class Events(NamedTuple):
    count: Value
    indices: Buffer | None  # None: every row
    values: Buffer | None  # by row; None: all ones


def append(code: Code, indices: Buffer, count: Value, flags: Sequence[Value], first: Value) -> None:
    """Appends `first` plus the position of each set bit in `flags`, which are vectors of bits. `count` is a variable.

    A branch for each spike would be mispredicted. So a table gives the entries for eight bits, all eight are written,
    and the count says how many of them are real.
    """
    if machine().compresses and indices.element is I32:
        return _append_compressed(code, indices, count, flags, first)
    table, position, kind = _positions(code), code.load(count), indices.element
    offsets = code.splat(code.trunc(index(first), kind), 8)
    together = max(1, 8 // flags[0].type.count)
    for k in range(0, len(flags), together):
        vectors = flags[k : k + together]
        word = code.mask(vectors)
        for shift in range(0, sum(vector.type.count for vector in vectors), 8):
            byte = code.and_(code.lshr(word, I64(shift)), I64(255))
            entries = code.zext(code.read(code.row(table, byte), 0, 8), ir.VectorType(kind, 8))
            code.write(indices, position, code.add(entries, offsets))
            position = code.add(position, code.intrinsic("ctpop", byte))
            offsets = code.add(offsets, constant(8, 8, kind))
    code.store(position, count)


def _append_compressed(code: Code, indices: Buffer, count: Value, flags: Sequence[Value], first: Value) -> None:
    """AVX-512 moves the chosen ones of 16 entries to the front in one instruction, and needs no table."""
    word, position, kind = code.mask(flags), code.load(count), ir.VectorType(I32, BURST)
    start = code.splat(code.trunc(index(first), I32), BURST)
    for shift in range(0, sum(vector.type.count for vector in flags), BURST):
        bits = code.trunc(code.lshr(word, I64(shift)), I16)
        entries = code.add(start, kind(list(range(shift, shift + BURST))))
        chosen = code.bitcast(bits, ir.VectorType(BIT, BURST))
        code.write(indices, position, code.intrinsic("experimental.vector.compress", entries, chosen, entries))
        position = code.add(position, code.intrinsic("ctpop", code.zext(bits, I64)))
    code.store(position, count)


def _positions(code: Code) -> Buffer:
    """For each byte, the positions of its set bits, padded to eight."""
    rows = (bytes(k for k in range(8) if byte >> k & 1).ljust(8, b"\0") for byte in range(256))
    return Buffer(code.bitcast(code.table(b"".join(rows), align=64), POINTER), I8, (256, 8))


def nonzero(code: Code, x: Buffer, indices: Buffer) -> Events:
    """Lists the entries of the vector x that are not zero."""
    (size,), spikes = x.shape, x.element is I8
    if size <= DENSE and not spikes:
        return Events(size, None, x)
    count = code.variable(I64(0))

    def word(first: Value, width: int) -> None:
        if spikes:
            flags = [code.icmp_unsigned("!=", code.read(x, first, width), constant(0, width, I8))]
        else:
            flags = [code.fcmp_unordered("!=", code.read(x, *v), constant(0, v[1])) for v in code.vectors(first, width)]
        append(code, indices, count, flags, first)

    code.blocks(size, WORD, word)
    return Events(code.load(count), indices, None if spikes else x)


def listed(code: Code, spikes: Any, row: Value) -> Events:
    """One row of a SpikeList of Buffers."""
    starts, channels = spikes
    start, stop = (code.zext(code.scalar(starts, code.plus(row, k)), I64) for k in (0, 1))
    return Events(code.sub(stop, start), channels._replace(pointer=code.address(channels, start)), None)


class _Piece(NamedTuple):
    """One register's worth of columns."""

    matrix: Matrix
    offset: Value
    width: int
    finish: Finish


def _lanes(matrix: Matrix) -> int:
    """The columns that one register sums. Whole numbers are summed in 16 bits, so it holds twice as many."""
    return machine().lanes * (2 if isinstance(matrix, Quantised) else 1)


def multiply(code: Code, events: Events, products: Sequence[tuple[Any, Finish]], tally: Buffer | None = None) -> None:
    """Multiplies the events by several matrices of any kind, in as few walks of the list as registers allow.

    Each event also adds one to its entry of `tally`.
    """
    registers = machine().accumulators
    loose: list[_Piece] = []  # what does not fill all registers, and so shares a walk
    plain = [_expand(code, w, finish, loose) if isinstance(w, LowRank) else (w, finish) for w, finish in products]

    def pieces(matrix: Matrix, finish: Finish, start: Value, size: int) -> list[_Piece]:
        return [_Piece(matrix, offset, width, finish) for offset, width in code.vectors(start, size, _lanes(matrix))]

    for matrix, finish in plain:
        columns = matrix.shape[1]
        rest = columns % (registers * _lanes(matrix))
        loose += pieces(matrix, finish, columns - rest, rest)
    for first in range(0, max(len(loose), tally is not None), registers):
        _walk(code, events, loose[first : first + registers], None if first else tally)
    for matrix, finish in plain:
        columns, block = matrix.shape[1], registers * _lanes(matrix)
        if columns >= block:
            with code.loop(columns // block * block, step=block) as start:
                _walk(code, events, pieces(matrix, finish, start, block))


def _expand(code: Code, weights: Any, finish: Finish, factors: list[_Piece]) -> tuple[Matrix, Finish]:
    """Queues `events @ left` ahead of the base, and adds its product with `right` to each of the base's vectors."""
    base, left, right = weights
    sums: list[Value] = []

    def keep(_: Value, vector: Value) -> None:
        sums.extend(code.extract_element(vector, I32(k)) for k in range(vector.type.count))

    def add(offset: Value, vector: Value) -> None:
        width = vector.type.count
        for k, factor in enumerate(sums):
            vector = code.multiply_add(code.splat(factor, width), code.read(code.row(right, k), offset, width), vector)
        finish(offset, vector)

    factors.extend(_Piece(left, offset, width, keep) for offset, width in code.vectors(0, left.shape[1]))
    return base, add


def _walk(code: Code, events: Events, pieces: Sequence[_Piece], tally: Buffer | None = None) -> None:
    """Sums each piece over the events, and hands the sums to its `finish` in float32."""
    sums = [code.variable(constant(0, p.width, I16 if isinstance(p.matrix, Quantised) else F32)) for p in pieces]
    whole = [k for k, piece in enumerate(pieces) if isinstance(piece.matrix, Quantised)]
    if whole and pieces[whole[0]].matrix.shape[0] > SAFE_ROWS:
        wide = {k: code.variable(constant(0, pieces[k].width, I32)) for k in whole}
        with code.loop(events.count, step=SAFE_ROWS) as first:
            stop = code.intrinsic("smin", code.plus(first, SAFE_ROWS), index(events.count))
            with code.loop(stop, start=first) as position:
                _add_row(code, events, position, pieces, sums, tally)
            for k, total in wide.items():
                code.store(code.add(code.load(total), _widen(code, code.load(sums[k]), I32)), total)
                code.store(constant(0, pieces[k].width, I16), sums[k])
        sums = [wide.get(k, total) for k, total in enumerate(sums)]
    else:
        with code.loop(events.count) as position:
            _add_row(code, events, position, pieces, sums, tally)
    scales = {k: code.scalar(pieces[k].matrix.scale) for k in whole}  # before any store, so that each loads once
    for k, ((matrix, offset, width, finish), total) in enumerate(zip(pieces, sums, strict=True)):
        if not isinstance(matrix, Quantised):
            finish(offset, code.load(total))
            continue
        for start, lanes in code.vectors(0, width):
            part = code.sitofp(code.part(code.load(total), start, lanes), ir.VectorType(F32, lanes))
            finish(code.plus(offset, start), code.fmul(part, code.splat(scales[k], lanes)))


def _widen(code: Code, vector: Value, element: ir.IntType) -> Value:
    return code.sext(vector, ir.VectorType(element, vector.type.count))


def _add_row(
    code: Code, events: Events, position: Value, pieces: Sequence[_Piece], sums: Sequence[Value], tally: Buffer | None
) -> None:
    """Adds the row of the event at this position in the list to each piece's sum."""
    row = position if events.indices is None else code.zext(code.scalar(events.indices, position), I64)
    value = None if events.values is None else code.scalar(events.values, row)
    if tally is not None:
        code.write(tally, row, code.fadd(code.scalar(tally, row), F32(1)))
    for (matrix, offset, width, _), total in zip(pieces, sums, strict=True):
        if isinstance(matrix, Quantised):
            weights = _widen(code, code.read(code.row(cast(Buffer, matrix.integers), row), offset, width), I16)
            if events.indices is None:  # every row is read, whether it has a spike or not
                weights = code.select(code.fcmp_unordered("!=", value, F32(0)), weights, constant(0, width, I16))
            code.store(code.add(code.load(total), weights), total)
            continue
        weights = read_row(code, matrix, row, offset, width)
        if value is None:
            code.store(code.fadd(code.load(total), weights), total)
        else:
            code.store(code.multiply_add(code.splat(value, width), weights, code.load(total)), total)
