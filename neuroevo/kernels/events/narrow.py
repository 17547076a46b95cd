"""A small spiking network's part of a step in the episode kernel. All spikes of a layer are the bits of one word.

Each candidate's weights are first copied into a slot, which its episodes share. There each neuron has one row for all
that it feeds, padded to whole vectors, and after the last comes a row of zeros. A word with no bit left points at that
row, so rows are added in bursts of a fixed length, with few branches to mispredict.
"""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from neuroevo.kernels.episode import Spec
from neuroevo.kernels.events import lanes, update
from neuroevo.kernels.events.code import BIT, F32, I32, I64, Buffer, Code, Value, constant, machine
from neuroevo.kernels.events.lanes import Batch, Tree, carve, copy, each_bit, integers, repeat
from neuroevo.kernels.events.wide import Collect
from neuroevo.kernels.layer import Layer, LowRank, Quantised

MOST = 64  # neurons in a layer, inputs, and outputs
BURST = 4
UNROLLED = 12  # inputs, at most, that are multiplied without a loop


def _padded(size: int) -> int:
    return -(-size // machine().lanes) * machine().lanes


def _word(size: int) -> ir.IntType:
    return I32 if size <= 32 else I64


class _Shapes:
    """The sizes of a network whose arrays have `rank` batch axes, and the memory that it needs."""

    def __init__(self, spec: Spec, layers: Sequence[Layer], rank: int) -> None:
        self.outputs = spec.outputs
        self.fed = [*spec.sizes[1:], self.outputs]  # by each layer
        self.full = [
            x.recurrent is not None and (not _is_array(x.recurrent) or len(x.recurrent.shape) == rank + 2)  # type: ignore[union-attr]
            for x in layers
        ]
        held, inputs = spec.x.shape
        self.slot: dict = {"input": (inputs, _padded(spec.sizes[0])), "input scale": (1,)}
        self.slot |= dict.fromkeys(("bias", "decay"), (_padded(self.outputs),))
        self.lane: dict = {"slot": (2,), "readout": (_padded(self.outputs),)}
        for i, (cell, size, layer) in enumerate(zip(spec.cells, spec.sizes, layers, strict=True)):
            width, rows = _padded(size), _word(size).width + 1
            self.slot[i, "rows"] = (rows, width * self.full[i] + _padded(self.fed[i]))
            self.slot[i, "vectors"] = (len(layer.coefficients) + 2, width)  # then the bias, and a diagonal
            self.slot[i, "scales"] = (2,)  # of whole numbers: recurrent, and onward
            self.lane[i, "state"] = (len(cell.rest) + 1, width)  # then the feedback
            self.lane[i, "drive"] = (spec.ticks if i else held, width)
            self.lane[i, "spikes"], self.lane[i, "counts"] = (2,), (2 * rows,)


def _is_array(weights: Any) -> bool:
    return not isinstance(weights, LowRank | Quantised)


class Narrow:
    """Its methods are those of `Wide`."""

    def __init__(
        self, code: Code, spec: Spec, batch: Batch, layers: Tree, states: Tree, memory: Buffer, count: int
    ) -> None:
        self.code, self.spec, self.batch, self.layers, self.states, self.count = (
            code,
            spec,
            batch,
            layers,
            states,
            count,
        )
        self.shapes = _Shapes(spec, layers, len(batch.shape))
        self.own_memory = memory
        self.slot_memory = Buffer(code.address(memory, count * lanes.words(self.shapes.lane)), F32, ())
        code.clear(memory._replace(shape=(count * (lanes.words(self.shapes.lane) + lanes.words(self.shapes.slot)),)))
        self.candidate, self.newest = code.variable(I64(-1)), code.variable(I64(0))  # the last one copied, and its slot

    @staticmethod
    def fits(spec: Spec) -> bool:
        return all(cell.binary for cell in spec.cells) and max(*spec.sizes, spec.x.shape[1], spec.outputs) <= MOST

    @staticmethod
    def words(spec: Spec, layers: Sequence[Layer]) -> int:
        shapes = _Shapes(spec, layers, 0)
        return lanes.words(shapes.lane) + lanes.words(shapes.slot)

    def enter(self, lane: Value, episode: Value, others: Value) -> None:
        code, own = self.code, self._own(lane)
        candidate = code.udiv(episode, I64(self.batch.sharing))
        with code.if_then(code.icmp_signed("!=", candidate, code.load(self.candidate))):
            taken = code.variable(I64(0))
            with code.if_then(code.icmp_unsigned("!=", others, I64(0))), each_bit(code, others) as other:
                code.store(code.or_(code.load(taken), code.shl(I64(1), self._slot_of(self._own(other)))), taken)
            free = code.intrinsic("cttz", code.not_(code.load(taken)), BIT(1))
            self._fill(carve(code, self.slot_memory, self.shapes.slot, free), self.batch.pick(self.layers, episode))
            code.store(candidate, self.candidate)
            code.store(free, self.newest)
        code.write(integers(own["slot"], I64), 0, code.load(self.newest))
        for stored, held in self._state(own, self.batch.pick(self.states, episode)):
            copy(code, stored, held, stored.shape[0])

    def leave(self, lane: Value, episode: Value) -> None:
        code, own, states = self.code, self._own(lane), self.batch.pick(self.states, episode)
        for stored, held in self._state(own, states):
            copy(code, held, stored, stored.shape[0])
        for i, state in enumerate(states):
            counts = integers(own[i, "counts"], I64)
            with code.loop(self.spec.sizes[i]) as n:
                new = code.sitofp(code.scalar(counts, n), F32)
                code.write(state.counts, n, code.fadd(code.scalar(state.counts, n), new))
                code.write(counts, n, I64(0))

    def step(self, occupied: Value, x: Buffer, collect: Collect) -> None:
        # A lane's rows are added a whole round after it fired, when the branch on its spikes can be settled at once.
        code, ticks = self.code, self.spec.ticks
        for i, size in enumerate(self.spec.sizes):
            recurs, offsets = self.layers[i].recurrent is not None, range(0, _padded(size), machine().lanes)
            with each_bit(code, occupied) as lane:
                own, slot = self._memory(lane)
                if i == 0:
                    self._project(own, slot, x, lane)
                feedback = [code.read(self._feedback(own, i), at, machine().lanes) for at in offsets if recurs]
                self._fire(own, slot, i, 0, feedback)
            if ticks > 1:
                with repeat(code, ticks - 1) as tick, each_bit(code, occupied) as lane:
                    own, slot = self._memory(lane)
                    self._fire(own, slot, i, code.plus(tick, 1), self._deliver(own, slot, i, tick))
            with each_bit(code, occupied) as lane:
                own, slot = self._memory(lane)
                for at, vector in zip(offsets, self._deliver(own, slot, i, ticks - 1), strict=False):
                    code.write(self._feedback(own, i), at, vector)
                if i + 1 == len(self.spec.sizes):
                    collect(lane, own["readout"])

    def _own(self, lane: Value) -> dict:
        return carve(self.code, self.own_memory, self.shapes.lane, lane)

    def _slot_of(self, own: dict) -> Value:
        return self.code.scalar(integers(own["slot"], I64))

    def _memory(self, lane: Value) -> tuple[dict, dict]:
        own = self._own(lane)
        return own, carve(self.code, self.slot_memory, self.shapes.slot, self._slot_of(own))

    def _feedback(self, own: dict, i: int) -> Buffer:
        return self.code.row(own[i, "state"], len(self.spec.cells[i].rest))

    def _state(self, own: dict, states: Tree) -> list[tuple[Buffer, Buffer]]:
        """Each vector of an episode's state but the counts, with its place in the lane."""
        pairs = [(states[-1].readout, own["readout"])]
        for i, state in enumerate(states):
            vectors = enumerate((*state.cell, state.feedback))
            pairs += [(x, self.code.row(own[i, "state"], k)) for k, x in vectors if x is not None]
        return pairs

    def _onward(self, layers: Tree, i: int) -> Any:
        return layers[i + 1].input if i + 1 < len(layers) else layers[i].readout.weight

    def _fill(self, slot: dict, layers: Tree) -> None:
        code, readout = self.code, layers[-1].readout
        self._fill_matrix(layers[0].input, slot["input"], 0, slot["input scale"], 0)
        copy(code, readout.bias, slot["bias"], self.shapes.outputs)
        copy(code, readout.decay, slot["decay"], self.shapes.outputs)
        for i, (layer, size, full) in enumerate(zip(layers, self.spec.sizes, self.shapes.full, strict=True)):
            for k, vector in enumerate((*layer.coefficients, layer.bias, None if full else layer.recurrent)):
                if vector is not None:
                    copy(code, vector, code.row(slot[i, "vectors"], k), size)
            if full:
                self._fill_matrix(layer.recurrent, slot[i, "rows"], 0, slot[i, "scales"], 0)
            self._fill_matrix(self._onward(layers, i), slot[i, "rows"], _padded(size) * full, slot[i, "scales"], 1)

    def _fill_matrix(self, weights: Any, rows: Buffer, column: int, scales: Buffer, place: int) -> None:
        """Whole numbers stay whole, so that their sums are exact. A low-rank matrix is multiplied out."""
        code, base = self.code, weights.base if isinstance(weights, LowRank) else weights
        if isinstance(weights, Quantised):
            code.write(scales, place, code.scalar(weights.scale))
        with code.loop(base.shape[0]) as row:

            def entries(at: Value, width: int) -> None:
                if isinstance(base, Quantised):
                    vector = code.sitofp(code.read(code.row(base.integers, row), at, width), ir.VectorType(F32, width))
                else:
                    vector = code.read(code.row(base, row), at, width)
                if isinstance(weights, LowRank):
                    if isinstance(base, Quantised):
                        vector = code.fmul(vector, code.splat(code.scalar(base.scale), width))
                    total = code.variable(vector)
                    with repeat(code, weights.left.shape[1]) as k:
                        left = code.splat(code.scalar(code.row(weights.left, row), k), width)
                        right = code.read(code.row(weights.right, k), at, width)
                        code.store(code.multiply_add(left, right, code.load(total)), total)
                    vector = code.load(total)
                code.write(code.row(rows, row), code.plus(column, at), vector)

            code.blocks(base.shape[1], machine().lanes, entries)

    def _scaled(self, vector: Value, weights: Any, scales: Buffer, place: int) -> Value:
        if not isinstance(weights, Quantised):
            return vector
        return self.code.fmul(vector, self.code.splat(self.code.scalar(scales, place), machine().lanes))

    def _bias(self, slot: dict, i: int, at: int) -> Value:
        return self.code.read(self.code.row(slot[i, "vectors"], len(self.layers[i].coefficients)), at, machine().lanes)

    def _project(self, own: dict, slot: dict, x: Buffer, lane: Value) -> None:
        code, (held, inputs), width = self.code, self.spec.x.shape, machine().lanes
        offsets = range(0, _padded(self.spec.sizes[0]), width)
        with repeat(code, held) as tick:
            sums = [code.variable(constant(-0.0, width)) for _ in offsets]

            def add(k: Value) -> None:
                position = code.plus(k, tick * inputs if held == 1 else code.mul(tick, I64(inputs)))
                factor = code.splat(code.scalar(code.row(x, position), lane), width)
                for at, total in zip(offsets, sums, strict=True):
                    weights = code.read(code.row(slot["input"], k), at, width)
                    code.store(code.multiply_add(factor, weights, code.load(total)), total)

            if inputs <= UNROLLED:
                for k in range(inputs):
                    add(k)
            else:
                with code.loop(inputs) as k:
                    add(k)
            for at, total in zip(offsets, sums, strict=True):
                projected = self._scaled(code.load(total), self.layers[0].input, slot["input scale"], 0)
                code.write(code.row(own[0, "drive"], tick), at, code.fadd(projected, self._bias(slot, 0, at)))

    def _fire(self, own: dict, slot: dict, i: int, tick: Value, feedback: Sequence[Value]) -> None:
        """Updates a layer's neurons, and stores the word of their spikes."""
        code, cell, size, width = self.code, self.spec.cells[i], self.spec.sizes[i], machine().lanes
        coefficients = [code.row(slot[i, "vectors"], k) for k in range(len(self.layers[i].coefficients))]
        state = [code.row(own[i, "state"], k) for k in range(len(cell.rest))]
        fired = []
        for k, at in enumerate(range(0, _padded(size), width)):
            current = code.read(code.row(own[i, "drive"], tick), at, width)
            if feedback:
                current = code.fadd(current, feedback[k])
            arguments = [*(code.read(x, at, width) for x in (*coefficients, *state)), current]
            *new, output = update.emit(code, cell.jaxpr, arguments, width)
            for buffer, value in zip(state, new, strict=True):
                code.write(buffer, at, value)
            if feedback and not self.shapes.full[i]:
                diagonal = code.read(code.row(slot[i, "vectors"], len(coefficients) + 1), at, width)
                code.write(self._feedback(own, i), at, code.fmul(output, diagonal))
            fired.append(code.fcmp_unordered("!=", output, constant(0, width)))
        spikes = code.and_(code.mask(fired), I64(2**size - 1))  # the padding may fire too
        code.write(integers(own[i, "spikes"], I64), 0, spikes)

    def _deliver(self, own: dict, slot: dict, i: int, tick: Value) -> list[Value]:
        """Passes a layer's spikes on to the next layer or the readout, and gives its feedback."""
        code, width, layer = self.code, machine().lanes, self.layers[i]
        offsets = range(0, slot[i, "rows"].shape[1], width)
        sums: list[Value] = []
        for first in range(0, len(offsets), machine().accumulators):
            sums += self._walk(own, slot, i, offsets[first : first + machine().accumulators], count=first == 0)
        recurrent = _padded(self.spec.sizes[i]) // width
        for k, vector in enumerate(sums[recurrent * self.shapes.full[i] :]):
            vector, at = self._scaled(vector, self._onward(self.layers, i), slot[i, "scales"], 1), k * width
            if i + 1 < len(self.layers):
                code.write(code.row(own[i + 1, "drive"], tick), at, code.fadd(vector, self._bias(slot, i + 1, at)))
                continue
            bias, decay, old = (code.read(x, at, width) for x in (slot["bias"], slot["decay"], own["readout"]))
            new = code.fadd(vector, bias)
            fuses = self.spec.cells[i].fuses
            code.write(
                own["readout"],
                at,
                code.multiply_add(decay, old, new) if fuses else code.fadd(code.fmul(decay, old), new),
            )
        if self.shapes.full[i]:
            return [self._scaled(vector, layer.recurrent, slot[i, "scales"], 0) for vector in sums[:recurrent]]
        return [
            code.read(self._feedback(own, i), k * width, width) for k in range(recurrent) if layer.recurrent is not None
        ]

    def _walk(self, own: dict, slot: dict, i: int, offsets: Sequence[int], count: bool) -> list[Value]:
        """The sums of the rows of those that fired, in the columns from each offset on."""
        code, width, kind = self.code, machine().lanes, _word(self.spec.sizes[i])
        counts = integers(own[i, "counts"], I64)
        remaining = code.variable(code.trunc(code.scalar(integers(own[i, "spikes"], I64)), kind))
        sums = [code.variable(constant(0, width)) for _ in offsets]
        burst, end = code.append_basic_block(), code.append_basic_block()
        code.branch(burst)
        code.position_at_end(burst)
        word, totals = code.load(remaining), [code.load(total) for total in sums]
        for _ in range(BURST):
            neuron = code.zext(code.intrinsic("cttz", word, BIT(0)), I64)
            word = code.and_(word, code.sub(word, kind(1)))
            if count:
                code.write(counts, neuron, code.add(code.scalar(counts, neuron), I64(1)))
            row = code.row(slot[i, "rows"], neuron)
            totals = [code.fadd(total, code.read(row, at, width)) for at, total in zip(offsets, totals, strict=True)]
        for variable, value in zip((remaining, *sums), (word, *totals), strict=True):
            code.store(value, variable)
        code.cbranch(code.icmp_unsigned("!=", word, kind(0)), burst, end)
        code.position_at_end(end)
        return totals
