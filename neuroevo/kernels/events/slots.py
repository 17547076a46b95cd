"""A small network's weights, copied into the form in which `narrow.Narrow` reads them.

Each neuron has one row for all that it feeds: its own layer, and then the next layer or the readout. Everything is
padded with zeros to whole vectors, and a row of zeros stands for "no neuron". A low-rank matrix is multiplied out.
Whole numbers stay whole, so that their sums are exact, and lie two to a word where a row has nothing else.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
from llvmlite import ir

from neuroevo.kernels.cell import Cell
from neuroevo.kernels.events.code import (
    I16,
    I32,
    I64,
    Block,
    Buffer,
    Code,
    Layout,
    Tree,
    Value,
    constant,
    copy,
    machine,
    repeat,
)
from neuroevo.kernels.events.packing import Packed
from neuroevo.kernels.events.sparse import Changed, read_row
from neuroevo.kernels.layer import LowRank

Matrix = Any  # any kind of weights, with Buffers for arrays


def padded(size: int) -> int:
    return -(-size // machine().lanes) * machine().lanes


class Outline(NamedTuple):
    """A network's shapes, as in `episode.Spec`."""

    cells: tuple[Cell, ...]
    sizes: tuple[int, ...]
    ticks: int
    outputs: int
    x: jax.ShapeDtypeStruct


class Form(NamedTuple):
    """Of one layer."""

    size: int
    fed: int  # neurons in the next layer, or outputs
    coefficients: int
    recurrence: str  # full, self or none
    whole: tuple[bool, bool]  # whether the recurrent and the onward weights are whole numbers

    @property
    def word(self) -> ir.IntType:
        """The type that holds a bit for each neuron. Its width is the place of the row of zeros."""
        return I32 if self.size <= 32 else I64

    @property
    def own_columns(self) -> int:
        return padded(self.size) if self.recurrence == "full" else 0

    @property
    def columns(self) -> int:
        return self.own_columns + padded(self.fed)

    @property
    def paired(self) -> bool:
        return self.whole[1] and (self.whole[0] or not self.own_columns)


def _is_whole(weights: Matrix) -> bool:
    return isinstance(weights, Packed)


def _is_low_rank(weights: Matrix) -> bool:
    return isinstance(weights, LowRank)


def _onward(layers: Tree, i: int) -> Matrix:
    return layers[i + 1].input if i + 1 < len(layers) else layers[i].readout.weight


def forms(spec: Outline, layers: Tree) -> list[Form]:
    """`layers` holds arrays or Buffers, with or without batch axes."""
    result = []
    for i, (layer, size, fed) in enumerate(zip(layers, spec.sizes, (*spec.sizes[1:], spec.outputs), strict=True)):
        if layer.recurrent is None:
            recurrence = "none"
        elif isinstance(layer.recurrent, LowRank | Packed) or len(layer.recurrent.shape) > len(layer.bias.shape):
            recurrence = "full"
        else:
            recurrence = "self"
        whole = _is_whole(layer.recurrent), _is_whole(_onward(layers, i))
        result.append(Form(size, fed, len(layer.coefficients), recurrence, whole))
    return result


def layout(spec: Outline, layers: Sequence[Form]) -> Layout:
    shapes: dict[Hashable, tuple[int, ...]] = {"input": (spec.x.shape[1], padded(spec.sizes[0])), "input scale": (1,)}
    shapes |= dict.fromkeys(("readout bias", "readout decay"), (padded(spec.outputs),))
    for i, form in enumerate(layers):
        shapes[i, "rows"] = (form.word.width + 1, padded(form.columns // 2) if form.paired else form.columns)
        shapes[i, "coefficients"] = (form.coefficients, padded(form.size))
        shapes[i, "bias"] = shapes[i, "diagonal"] = (padded(form.size),)
        shapes[i, "recurrent scale"] = shapes[i, "onward scale"] = (1,)
    return shapes


def _put(code: Code, row: Buffer, vectors: Sequence[Value], start: int = 0) -> None:
    for k, vector in enumerate(vectors):
        code.write(row, start + k * machine().lanes, vector)


def refresh(code: Code, slot: Block, layers: Tree, shapes: Sequence[Form]) -> None:
    """Copies the plastic matrices again."""
    places = [(layers[0].input, slot["input"], 0)]
    for i, (layer, form) in enumerate(zip(layers, shapes, strict=True)):
        places += [(layer.recurrent, slot[i, "rows"], 0), (_onward(layers, i), slot[i, "rows"], form.own_columns)]
    for weights, rows, start in places:
        if isinstance(weights, Changed):
            with code.loop(weights.shape[0]) as k:
                _put(code, code.row(rows, k), _row(code, weights, k), start)


def fill(code: Code, slot: Block, layers: Tree, shapes: Sequence[Form]) -> None:
    """Copies one candidate into a slot whose padding is zero."""

    def put_scale(name: Hashable, weights: Matrix) -> None:
        if _is_whole(weights):
            code.write(slot[name], 0, code.scalar(weights.scale))

    with code.loop(slot["input"].shape[0]) as k:
        _put(code, code.row(slot["input"], k), _row(code, layers[0].input, k))
    put_scale("input scale", layers[0].input)
    copy(code, layers[-1].readout.bias, slot["readout bias"], shapes[-1].fed)
    copy(code, layers[-1].readout.decay, slot["readout decay"], shapes[-1].fed)
    for i, (layer, form) in enumerate(zip(layers, shapes, strict=True)):
        for k, vector in enumerate(layer.coefficients):
            copy(code, vector, code.row(slot[i, "coefficients"], k), form.size)
        copy(code, layer.bias, slot[i, "bias"], form.size)
        if form.recurrence == "self":
            copy(code, layer.recurrent, slot[i, "diagonal"], form.size)
        put_scale((i, "recurrent scale"), layer.recurrent)
        put_scale((i, "onward scale"), _onward(layers, i))
        with code.loop(form.size) as neuron:
            vectors = _row(code, layer.recurrent, neuron) if form.own_columns else []
            vectors += _row(code, _onward(layers, i), neuron)
            _put(code, code.row(slot[i, "rows"], neuron), _pair(code, vectors) if form.paired else vectors)


def _row(code: Code, weights: Matrix, row: Value) -> list[Value]:
    """A row as whole float vectors. Of `Packed` weights it has the whole numbers."""
    lanes = machine().lanes
    if _is_low_rank(weights):
        vectors = _row(code, weights.base, row)
        if _is_whole(weights.base):
            vectors = [code.fmul(vector, code.splat(code.scalar(weights.base.scale), lanes)) for vector in vectors]
        sums = [code.variable(vector) for vector in vectors]
        with repeat(code, weights.left.shape[1]) as k:
            left = code.splat(code.scalar(code.row(weights.left, row), k), lanes)
            for total, right in zip(sums, _row(code, weights.right, k), strict=True):
                code.store(code.multiply_add(left, right, code.load(total)), total)
        return [code.load(total) for total in sums]
    vectors = []
    for offset, width in code.vectors(0, weights.shape[1]):
        vector = read_row(code, weights, row, offset, width)
        if width < lanes:
            places = ir.VectorType(I32, lanes)([min(k, width) for k in range(lanes)])
            vector = code.shuffle_vector(vector, constant(0, width), places)
        vectors.append(vector)
    return vectors


def _pair(code: Code, vectors: Sequence[Value]) -> list[Value]:
    """Each two vectors of whole numbers as the low and high halves of one."""
    lanes = machine().lanes
    whole = [*(code.fptosi(vector, ir.VectorType(I32, lanes)) for vector in vectors), constant(0, lanes, I32)]
    return [
        code.or_(code.and_(low, constant(0xFFFF, lanes, I32)), code.shl(high, constant(16, lanes, I32)))
        for low, high in zip(whole[::2], whole[1::2], strict=False)
    ]


def add(code: Code, form: Form, total: Value, vector: Value) -> Value:
    """The sum of two vectors from rows. 64 numbers of 8 bits cannot overflow half a word."""
    if not form.paired:
        return code.fadd(total, vector)
    halves = ir.VectorType(I16, 2 * machine().lanes)
    return code.bitcast(code.add(code.bitcast(total, halves), code.bitcast(vector, halves)), total.type)


def as_floats(code: Code, form: Form, sums: Sequence[Value]) -> list[Value]:
    """A sum of rows as a float vector for each of its columns' vectors."""
    if not form.paired:
        return list(sums)
    lanes, result = machine().lanes, []
    sixteen = constant(16, lanes, I32)
    for total in sums:
        pairs = code.bitcast(total, sixteen.type)
        result += [code.sitofp(code.ashr(x, sixteen), total.type) for x in (code.shl(pairs, sixteen), pairs)]
    return result[: form.columns // lanes]
