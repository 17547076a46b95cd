"""A step of a small spiking network, for several episodes or examples that take turns, each in a lane."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from llvmlite import ir

from neuroevo.kernels.events import plasticity, programs, slots
from neuroevo.kernels.events.code import (
    BIT,
    F32,
    I32,
    I64,
    Block,
    Buffer,
    Code,
    Layout,
    Tree,
    Value,
    carve,
    constant,
    copy,
    each_bit,
    index,
    machine,
    repeat,
    typed,
    words,
)
from neuroevo.kernels.events.ffi import Batch
from neuroevo.kernels.events.packing import Packed
from neuroevo.kernels.events.slots import Outline, padded

Given = Callable[[Value, Value], Value]  # from a lane and a place in its x `[H * I]` to the float there
Collect = Callable[[Value, Buffer], None]  # takes a lane and its readout


class Lanes(NamedTuple):
    """What a network's code is given."""

    width: int  # the number of lanes
    batch: Batch
    layers: Tree  # of all episodes
    states: Tree
    memory: Buffer  # the network's own


MOST = 64  # neurons in a layer, and outputs
BURST = 4
UNROLLED = 12  # up to this many inputs are multiplied without a loop


class _Memory(NamedTuple):
    lane: Block
    slot: Block


def _is_plastic(spec: Outline) -> bool:
    return any(cell.rule is not None for cell in spec.cells)


def _lane_layout(spec: Outline) -> Layout:
    """Of one lane."""
    shapes: dict[Hashable, tuple[int, ...]] = {"slot": (2,), "readout": (padded(spec.outputs),)}
    for i, (cell, size) in enumerate(zip(spec.cells, spec.sizes, strict=True)):
        shapes[i, "cell"] = (len(cell.rest), padded(size))
        shapes[i, "drive"] = (spec.ticks if i else spec.x.shape[0], padded(size))
        shapes[i, "feedback"] = shapes[i, "counts"] = (padded(size),)
        shapes[i, "spikes"] = (2,)
        if _is_plastic(spec):  # the counts when the step began, and what has been added since
            shapes |= {"episode": (2,), (i, "counted"): (padded(size),), (i, "activity"): (padded(size),)}
    return shapes


def _offsets(size: int) -> range:
    return range(0, size, machine().lanes)


class Narrow:
    """A small spiking network, in which all spikes of a layer are the bits of one word.

    Each candidate's weights are first copied into a slot (see `slots.py`), which its episodes share. A word with no bit
    left points at the slot's row of zeros, so rows are added in bursts of a fixed length, with few branches to predict.

    An episode of a plastic network has a slot of its own, which is brought up to date after each step.
    """

    def __init__(self, code: Code, spec: Outline, lanes: Lanes) -> None:
        self.code, self.spec, self.lanes, self.width = code, spec, lanes, machine().lanes
        self.forms = slots.forms(spec, lanes.layers)
        self.lane_layout, self.slot_layout = _lane_layout(spec), slots.layout(spec, self.forms)
        self.slots = Buffer(code.address(lanes.memory, lanes.width * words(self.lane_layout)), F32, ())
        code.clear(lanes.memory._replace(shape=(self.words(spec, lanes.layers, lanes.width),)))
        self.coefficients = [programs.Coefficients(code, layer.coefficients) for layer in lanes.layers]
        self.candidate, self.newest = code.variable(I64(-1)), code.variable(I64(0))  # the last one copied, and its slot

    @staticmethod
    def fits(spec: Outline) -> bool:
        return all(cell.binary for cell in spec.cells) and max(*spec.sizes, spec.outputs) <= MOST

    @staticmethod
    def words(spec: Outline, layers: Tree, count: int) -> int:
        return count * (words(_lane_layout(spec)) + words(slots.layout(spec, slots.forms(spec, layers))))

    def enter(self, lane: Value, episode: Value, others: Value) -> None:
        code, batch, own = self.code, self.lanes.batch, self._lane(lane)
        candidate = episode if _is_plastic(self.spec) else code.udiv(episode, I64(batch.sharing))
        with code.if_then(code.icmp_signed("!=", candidate, code.load(self.candidate))):
            taken = code.variable(I64(0))
            with code.if_then(code.icmp_unsigned("!=", others, I64(0))), each_bit(code, others) as other:
                place = code.scalar(typed(self._lane(other)["slot"], I64))
                code.store(code.or_(code.load(taken), code.shl(I64(1), place)), taken)
            free = code.intrinsic("cttz", code.not_(code.load(taken)), BIT(1))
            slot = carve(code, self.slots, self.slot_layout, free)
            slots.fill(code, slot, self._weights(episode), self.forms)
            code.store(candidate, self.candidate)
            code.store(free, self.newest)
        code.write(typed(own["slot"], I64), 0, code.load(self.newest))
        for stored, held in self._state(own, batch.pick(self.lanes.states, episode)):
            copy(code, stored, held, stored.shape[0])
        if _is_plastic(self.spec):
            code.write(typed(own["episode"], I64), 0, episode)
            for i in range(len(self.forms)):
                code.clear(own[i, "counted"])

    def leave(self, lane: Value, episode: Value) -> None:
        code, own, states = self.code, self._lane(lane), self.lanes.batch.pick(self.lanes.states, episode)
        for stored, held in self._state(own, states):
            copy(code, held, stored, stored.shape[0])
        for i, state in enumerate(states):
            counts = typed(own[i, "counts"], I32)
            for at, width in code.vectors(0, self.spec.sizes[i]):
                new = code.uitofp(code.read(counts, at, width), ir.VectorType(F32, width))
                code.write(state.counts, at, code.fadd(code.read(state.counts, at, width), new))
                code.write(counts, at, constant(0, width, I32))

    def step(self, occupied: Value, x: Given, collect: Collect) -> None:
        code = self.code
        for i, form in enumerate(self.forms):
            self.coefficients[i].use(functools.partial(self._ticks, occupied, x, i))
            with each_bit(code, occupied) as lane:
                memory = self._memory(lane)
                feedback = self._deliver(memory, i, self.spec.ticks - 1)
                for offset, vector in zip(_offsets(form.own_columns), feedback, strict=False):
                    code.write(memory.lane[i, "feedback"], offset, vector)
                if i + 1 == len(self.forms):
                    collect(lane, memory.lane["readout"])
        if _is_plastic(self.spec):
            with each_bit(code, occupied) as lane:
                self._learn(self._memory(lane), functools.partial(x, lane))

    def _weights(self, episode: Value) -> Tree:
        layers = self.lanes.batch.pick(self.lanes.layers, episode)
        if _is_plastic(self.spec):
            layers = tuple(map(plasticity.present, layers, self.lanes.batch.pick(self.lanes.states, episode)))
        return layers

    def _learn(self, memory: _Memory, x: plasticity.Given) -> None:
        """Updates the synapses, whose state stays with the episode's, and then the slot."""
        code, lane, held = self.code, memory.lane, self.spec.x.shape[0]
        episode, readout = (
            code.scalar(typed(lane["episode"], I64)),
            lane["readout"]._replace(shape=(self.spec.outputs,)),
        )
        layers, states = self.lanes.batch.pick((self.lanes.layers, self.lanes.states), episode)
        for i, (cell, layer, state) in enumerate(zip(self.spec.cells, layers, states, strict=True)):
            activity, each_tick = lane[i, "activity"], constant(1 / self.spec.ticks, self.width)
            for offset in _offsets(self.spec.sizes[i]):
                now, before = (self._read(typed(lane[i, name], I32), offset) for name in ("counts", "counted"))
                code.write(lane[i, "counted"], offset, now)
                code.write(activity, offset, code.fmul(code.sitofp(code.sub(now, before), each_tick.type), each_tick))
            if layer.plastic is not None:
                plasticity.learn(code, cell, layer, state._replace(readout=readout), x, held, activity)
            x, held = functools.partial(code.scalar, activity), 1
        slots.refresh(code, memory.slot, self._weights(episode), self.forms)

    def _ticks(self, occupied: Value, x: Given, i: int, read: programs.Read) -> None:
        """A layer's step, up to the delivery of its last spikes."""
        # A lane's rows are added a whole round after it fired, when the branch on its spikes can be settled at once.
        code, ticks = self.code, self.spec.ticks
        with each_bit(code, occupied) as lane:
            memory = self._memory(lane)
            if i == 0:
                self._project(memory, x, lane)
            self._fire(memory, i, 0, self._stored_feedback(memory, i), read)
        if ticks > 1:
            with repeat(code, ticks - 1) as tick, each_bit(code, occupied) as lane:
                memory = self._memory(lane)
                self._fire(memory, i, code.plus(tick, 1), self._deliver(memory, i, tick), read)

    def _lane(self, lane: Value) -> Block:
        return carve(self.code, self.lanes.memory, self.lane_layout, lane)

    def _memory(self, lane: Value) -> _Memory:
        own = self._lane(lane)
        return _Memory(own, carve(self.code, self.slots, self.slot_layout, self.code.scalar(typed(own["slot"], I64))))

    def _state(self, own: Block, states: Tree) -> list[tuple[Buffer, Buffer]]:
        """Each vector of an episode's state but the counts, with its place in the lane."""
        pairs = [(states[-1].readout, own["readout"])]
        for i, state in enumerate(states):
            pairs += [(vector, self.code.row(own[i, "cell"], k)) for k, vector in enumerate(state.cell)]
            if state.feedback is not None:
                pairs.append((state.feedback, own[i, "feedback"]))
        return pairs

    def _read(self, buffer: Buffer, offset: int) -> Value:
        return self.code.read(buffer, offset, self.width)

    def _scaled(self, vectors: Sequence[Value], whole: bool, scale: Buffer) -> Sequence[Value]:
        if not whole:
            return vectors
        factor = self.code.splat(self.code.scalar(scale), self.width)
        return [self.code.fmul(vector, factor) for vector in vectors]

    def _stored_feedback(self, memory: _Memory, i: int) -> Sequence[Value]:
        if self.forms[i].recurrence == "none":
            return []
        return [self._read(memory.lane[i, "feedback"], offset) for offset in _offsets(self.spec.sizes[i])]

    def _set_drive(self, memory: _Memory, i: int, tick: Value, projected: Sequence[Value]) -> None:
        drive = self.code.row(memory.lane[i, "drive"], tick)
        for offset, vector in zip(_offsets(self.spec.sizes[i]), projected, strict=True):
            self.code.write(drive, offset, self.code.fadd(vector, self._read(memory.slot[i, "bias"], offset)))

    def _project(self, memory: _Memory, x: Given, lane: Value) -> None:
        code, (held, inputs), offsets = self.code, self.spec.x.shape, _offsets(self.spec.sizes[0])
        with repeat(code, held) as tick:
            sums = [code.variable(constant(-0.0, self.width)) for _ in offsets]

            def add(k: Value) -> None:
                factor = code.splat(x(lane, code.plus(code.mul(index(tick), I64(inputs)), k)), self.width)
                row = code.row(memory.slot["input"], k)
                for offset, total in zip(offsets, sums, strict=True):
                    code.store(code.multiply_add(factor, self._read(row, offset), code.load(total)), total)

            if inputs <= UNROLLED:
                for k in range(inputs):
                    add(k)
            else:
                with code.loop(inputs) as k:
                    add(k)
            whole = isinstance(self.lanes.layers[0].input, Packed)
            projected = self._scaled([code.load(total) for total in sums], whole, memory.slot["input scale"])
            self._set_drive(memory, 0, tick, projected)

    def _fire(self, memory: _Memory, i: int, tick: Value, feedback: Sequence[Value], read: programs.Read) -> None:
        """Updates a layer's neurons, counts their spikes, and stores the word of them."""
        code, cell, form, (lane, slot) = self.code, self.spec.cells[i], self.forms[i], memory
        coefficients = [code.row(slot[i, "coefficients"], k) for k in range(form.coefficients)]
        state = [code.row(lane[i, "cell"], k) for k in range(len(cell.rest))]
        drive, counts, fired = code.row(lane[i, "drive"], tick), typed(lane[i, "counts"], I32), []
        for k, offset in enumerate(_offsets(form.size)):
            current = self._read(drive, offset)
            if feedback:
                current = code.fadd(current, feedback[k])
            arguments = [*read(coefficients, offset, self.width), *(self._read(x, offset) for x in state), current]
            *new, output = programs.emit(code, cell.jaxpr, arguments, self.width)
            for buffer, value in zip(state, new, strict=True):
                code.write(buffer, offset, value)
            if form.recurrence == "self":
                code.write(lane[i, "feedback"], offset, code.fmul(output, self._read(slot[i, "diagonal"], offset)))
            fired.append(code.fcmp_unordered("!=", output, constant(0, self.width)))
            code.write(counts, offset, code.add(self._read(counts, offset), programs.to_word(code, fired[-1])))
        spikes = code.and_(code.mask(fired), I64(2**form.size - 1))  # the padding may fire too
        code.write(typed(lane[i, "spikes"], I64), 0, spikes)

    def _deliver(self, memory: _Memory, i: int, tick: Value) -> Sequence[Value]:
        """Passes a layer's spikes on to the next layer or the readout, and gives its feedback."""
        form, slot, registers = self.forms[i], memory.slot, machine().accumulators
        offsets, sums = _offsets(slot[i, "rows"].shape[1]), []
        for first in range(0, len(offsets), registers):
            sums += self._walk(memory, i, offsets[first : first + registers])
        sums, own = slots.as_floats(self.code, form, sums), form.own_columns // self.width
        onward = self._scaled(sums[own:], form.whole[1], slot[i, "onward scale"])
        if i + 1 < len(self.forms):
            self._set_drive(memory, i + 1, tick, onward)
        else:
            self._leak(memory, onward)
        if not own:
            return self._stored_feedback(memory, i)
        return self._scaled(sums[:own], form.whole[0], slot[i, "recurrent scale"])

    def _leak(self, memory: _Memory, projected: Sequence[Value]) -> None:
        code, readout = self.code, memory.lane["readout"]
        for offset, vector in zip(_offsets(self.spec.outputs), projected, strict=True):
            new = code.fadd(vector, self._read(memory.slot["readout bias"], offset))
            decay, old = self._read(memory.slot["readout decay"], offset), self._read(readout, offset)
            if self.spec.cells[-1].fuses:
                code.write(readout, offset, code.multiply_add(decay, old, new))
            else:
                code.write(readout, offset, code.fadd(code.fmul(decay, old), new))

    def _walk(self, memory: _Memory, i: int, offsets: Sequence[int]) -> list[Value]:
        """The sum of the rows of those that fired: a vector from each offset on."""
        code, form = self.code, self.forms[i]
        remaining = code.variable(code.trunc(code.scalar(typed(memory.lane[i, "spikes"], I64)), form.word))
        sums = [code.variable(constant(0, self.width)) for _ in offsets]
        burst, end = code.append_basic_block(), code.append_basic_block()
        code.branch(burst)
        code.position_at_end(burst)
        word, totals = code.load(remaining), [code.load(total) for total in sums]
        for _ in range(BURST):
            row = code.row(memory.slot[i, "rows"], code.zext(code.intrinsic("cttz", word, BIT(0)), I64))
            word = code.and_(word, code.sub(word, form.word(1)))
            totals = [slots.add(code, form, x, self._read(row, at)) for at, x in zip(offsets, totals, strict=True)]
        for variable, value in zip((remaining, *sums), (word, *totals), strict=True):
            code.store(value, variable)
        code.cbranch(code.icmp_unsigned("!=", word, form.word(0)), burst, end)
        code.position_at_end(end)
        return totals
