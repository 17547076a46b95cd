"""Event lists, and products that read only the weight rows of the events."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from llvmlite import ir

from neuroevo.kernels.events import packing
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
from neuroevo.kernels.events.packing import RAISED, SAFE_ROWS, UPPER, Packed
from neuroevo.kernels.layer import LowRank

WORD = 64  # neurons or inputs that one turn of a loop lists
BURST = 16  # a list is written up to this many entries at a time, so its buffer needs as many to spare
DENSE = 16  # up to this many analog inputs, reading every row is faster than listing some

Matrix = Any  # a Buffer, or a Packed or Changed of Buffers
Finish = Callable[[Value, Value], None]  # takes an offset into a product, and the vector there


class Changed(NamedTuple):
    """The plastic matrix `base + strength[:, None] * w`. Only the rows that are read are worked out."""

    base: Buffer
    strength: Buffer
    w: Buffer

    @property
    def shape(self) -> tuple[int, ...]:
        return self.base.shape


def read_row(code: Code, matrix: Matrix, row: Value, offset: Value, width: int) -> Value:
    """A vector of weights as floats. Of `Packed` ones it has the whole numbers."""
    if isinstance(matrix, Packed):
        return packing.read_row(code, matrix, row, offset, width)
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
    """One vector of a matrix's rows. Of `Packed` ones it has words, and so columns from each quarter."""

    matrix: Matrix
    offset: Value
    width: int
    finish: Finish


def _registers(matrix: Matrix) -> int:
    """That the sum of one piece takes."""
    return 2 if isinstance(matrix, Packed) else 1


def multiply(code: Code, events: Events, products: Sequence[tuple[Any, Finish]], tally: Buffer | None = None) -> None:
    """Multiplies the events by several matrices of any kind, in as few walks of the list as registers allow.

    Each event also adds one to its entry of `tally`.
    """
    registers = machine().accumulators
    loose: list[_Piece] = []  # what does not fill all registers, and so shares a walk
    plain = [_expand(code, w, finish, loose) if isinstance(w, LowRank) else (w, finish) for w, finish in products]

    def pieces(matrix: Matrix, finish: Finish, start: Value, size: int) -> list[_Piece]:
        return [_Piece(matrix, offset, width, finish) for offset, width in code.vectors(start, size)]

    looped = []
    for matrix, finish in plain:
        size = full = matrix.shape[1]
        if isinstance(matrix, Packed):  # the last words may lack some of their four columns
            size, full = min(size, matrix.quarter), max(0, size - 3 * matrix.quarter)
        block = registers // _registers(matrix) * machine().lanes
        stop = full // block * block
        loose += pieces(matrix, finish, stop, size - stop)
        looped += [(matrix, finish, stop, block)] if stop else []
    walks: list[list[_Piece]] = [[]] if loose or tally else []
    for piece in loose:
        if sum(_registers(each.matrix) for each in (*walks[-1], piece)) > registers:
            walks.append([])
        walks[-1].append(piece)
    for k, walk in enumerate(walks):
        _walk(code, events, walk, None if k else tally)
    for matrix, finish, stop, block in looped:
        with code.loop(stop, step=block) as start:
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
    whole = {k: piece for k, piece in enumerate(pieces) if isinstance(piece.matrix, Packed)}
    sums = [[] if k in whole else [code.variable(constant(0, piece.width))] for k, piece in enumerate(pieces)]

    def add_rows(start: Value, stop: Value) -> dict[int, list[Value]]:
        """Float sums go on from where they were. Whole ones begin anew, and are returned as `packing.quarters`."""
        rows = code.sub(index(stop), index(start))
        for k, piece in whole.items():
            sums[k] = [code.variable(x) for x in packing.first_sums(code, piece.width, rows)]
        with code.loop(stop, start=start) as position:
            _add_row(code, events, position, pieces, sums, tally)
        return {k: packing.quarters(code, code.load(sums[k][0]), code.load(sums[k][1])) for k in whole}

    if any(piece.matrix.shape[0] > SAFE_ROWS for piece in whole.values()):
        quarters, unit = _in_parts(code, index(events.count), whole, add_rows), F32(1)
    else:
        quarters, unit = add_rows(0, events.count), F32(1 / UPPER)
    # Before any store, so that each loads once.
    scales = {k: code.fmul(code.scalar(piece.matrix.scale), unit) for k, piece in whole.items()}
    for k, (matrix, offset, width, finish) in enumerate(pieces):
        if k not in whole:
            finish(offset, code.load(sums[k][0]))
        for quarter, total in enumerate(quarters.get(k, ())):
            start = code.plus(offset, quarter * matrix.quarter)
            columns = min(width, matrix.columns - start) if isinstance(start, int) else width
            if columns > 0:
                floats = code.sitofp(code.part(total, 0, columns), ir.VectorType(F32, columns))
                finish(start, code.fmul(floats, code.splat(scales[k], columns)))


def _in_parts(
    code: Code, count: Value, whole: dict[int, _Piece], add_rows: Callable[[Value, Value], dict[int, list[Value]]]
) -> dict[int, list[Value]]:
    """`add_rows(0, count)` over UPPER, for a list that may be too long for 16 bits. The first parts wait in memory."""
    lanes, zeros = machine().lanes, bytes(16 * machine().lanes * (max(whole) + 1))
    with code.goto_entry_block():
        room = code.alloca(I8, len(zeros))
    room.type, room.align = POINTER, 64
    so_far, done = code.variable(code.bitcast(code.table(zeros, align=64), POINTER)), code.variable(I64(0))

    def totals(start: Value, stop: Value) -> dict[int, list[Value]]:
        sums, before = add_rows(start, stop), Buffer(code.load(so_far), I32, ())
        for k, quarters in sums.items():
            for i, total in enumerate(quarters):
                earlier = code.read(before, (4 * k + i) * lanes, total.type.count)
                quarters[i] = code.add(code.ashr(total, constant(16, total.type.count, I32)), earlier)
        return sums

    with code.loop(code.sub(count, I64(SAFE_ROWS)), step=SAFE_ROWS) as start:
        code.store(code.plus(start, SAFE_ROWS), done)
        for k, quarters in totals(start, code.load(done)).items():
            for i, total in enumerate(quarters):
                code.write(Buffer(room, I32, ()), (4 * k + i) * lanes, total)
        code.store(room, so_far)
    return totals(code.load(done), count)


def _add_row(
    code: Code, events: Events, position: Value, pieces: Sequence[_Piece], sums: Sequence[Any], tally: Buffer | None
) -> None:
    """Adds the row of the event at this position in the list to each piece's sums."""
    row = position if events.indices is None else code.zext(code.scalar(events.indices, position), I64)
    value = None if events.values is None else code.scalar(events.values, row)
    if tally is not None:
        code.write(tally, row, code.fadd(code.scalar(tally, row), F32(1)))
    for (matrix, offset, width, _), totals in zip(pieces, sums, strict=True):
        if isinstance(matrix, Packed):
            words = code.read(code.row(matrix.words, row), offset, width)
            if events.indices is None:  # every row is read, whether it has a spike or not
                words = code.select(code.fcmp_unordered("!=", value, F32(0)), words, constant(RAISED, width, I32))
            for total, term in zip(totals, packing.terms(code, words), strict=True):
                code.store(code.add(code.load(total), term), total)
            continue
        weights, (total,) = read_row(code, matrix, row, offset, width), totals
        if value is None:
            code.store(code.fadd(code.load(total), weights), total)
        else:
            code.store(code.multiply_add(code.splat(value, width), weights, code.load(total)), total)
