"""The episode op on a CPU. Several episodes advance together, one in each lane of a vector.

The environment's programs run across the lanes, and the network takes them in turn. When an episode ends its lane
takes up the next, so the time follows the steps that are really taken.
"""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, Protocol

import jax
import numpy as np
from jax import Array

from neuroevo.kernels import layer, scalar
from neuroevo.kernels.episode import Inputs, Spec, State
from neuroevo.kernels.events import ffi, helping, packing, programs
from neuroevo.kernels.events.code import (
    F32,
    I8,
    I32,
    I64,
    POINTER,
    SLACK,
    Buffer,
    Code,
    Layout,
    Tree,
    Value,
    carve,
    constant,
    copy,
    each_bit,
    leaves,
    machine,
    on_cache_line,
    repeat,
    typed,
    words,
)
from neuroevo.kernels.events.ffi import Batch
from neuroevo.kernels.events.layers import Example, scratch_words
from neuroevo.kernels.events.layers import check as check_cell
from neuroevo.kernels.events.narrow import Collect, Given, Lanes, Narrow
from neuroevo.kernels.events.slots import Outline
from neuroevo.kernels.layer import Layer, Unsupported
from neuroevo.kernels.scalar import Program

LONGEST = 4000  # instructions of a function for `prepare`. XLA is quicker to compile more
FEW = 256  # up to this many members run one by one, since scalar code is quicker to compile

Function = Callable[..., Sequence[Array]]


# Long vectors and dense matrices suit XLA's loops better than code that is written out number by number.
LIMITS = {"inputs": 64, "operations": 4000, "constants": 512}
CACHE_BYTES = 2**17  # of weights, that all lanes together may keep going through
BYTES_AN_INSTRUCTION = 512  # a tick with this much of weights takes a few times as long as a program's instruction


class Network(Protocol):
    """Emits the layers' part of the kernel. A mask has a bit for each lane."""

    def __init__(self, code: Code, spec: Outline, lanes: Lanes) -> None: ...

    @staticmethod
    def words(spec: Outline, layers: Tree, count: int) -> int:
        """The memory that it needs for this many lanes."""

    def enter(self, lane: Value, episode: Value, others: Value) -> None:
        """The lane takes up an episode. `others` is the mask of the other lanes that have one."""

    def leave(self, lane: Value, episode: Value) -> None:
        """The episode has ended, and its state has to be in the results."""

    def step(self, occupied: Value, x: Given, collect: Collect) -> None:
        """One step of each lane in the mask."""


def _wide_layout(spec: Outline) -> Layout:
    """Of the one lane at work, and each lane's episode. Between steps, all of an episode's state is in the results."""
    shapes: dict[Hashable, tuple[int, ...]] = {"x": (1, *spec.x.shape), "episodes": (2 * machine().lanes,)}
    for i, (inputs, size) in enumerate(zip((spec.x.shape[-1], *spec.sizes), spec.sizes, strict=False)):
        shapes[i, "scratch"] = (scratch_words(size, inputs, spec.cells[i]),)
        if i + 1 < len(spec.sizes):
            shapes[i, "spikes"] = (1, spec.ticks, size)
    return shapes


class Wide:
    """Any network: the layer op's own code, on the weights where they lie."""

    def __init__(self, code: Code, spec: Outline, lanes: Lanes) -> None:
        self.code, self.spec, self.lanes = code, spec, lanes
        self.memory = carve(code, lanes.memory, _wide_layout(spec))
        self.coefficients = [programs.Coefficients(code, weights.coefficients) for weights in lanes.layers]
        self.episodes = typed(self.memory["episodes"], I64)

    @staticmethod
    def words(spec: Outline, layers: Tree, count: int) -> int:
        return words(_wide_layout(spec))

    def enter(self, lane: Value, episode: Value, others: Value) -> None:
        self.code.write(self.episodes, lane, episode)

    def leave(self, lane: Value, episode: Value) -> None:
        pass

    def step(self, occupied: Value, x: Given, collect: Collect) -> None:
        code, spec, lanes, memory = self.code, self.spec, self.lanes, self.memory
        with each_bit(code, occupied) as lane:
            given = typed(memory["x"], I8 if spec.x.dtype == np.bool_ else F32)
            with repeat(code, math.prod(spec.x.shape)) as i:
                value = x(lane, i)
                code.write(given, i, code.fptoui(value, I8) if given.element is I8 else value)
            layers, states = lanes.batch.pick((lanes.layers, lanes.states), code.scalar(self.episodes, lane))
            for i, (cell, weights, state) in enumerate(zip(spec.cells, layers, states, strict=True)):
                scratch, spikes = typed(memory[i, "scratch"], I32), memory.get((i, "spikes"))
                inputs: Tree = given, None, scratch  # the last stands in for the length, which no phase uses
                trace: Tree = None, spikes, None
                operands, results = (state, weights, layer.Inputs(*inputs)), (state, layer.Trace(*trace))
                self._ticks(
                    Example(code, layer.Spec(cell, spec.ticks), operands, results, scratch, self.coefficients[i])
                )
                given = spikes or given
            collect(lane, states[-1].readout)

    def _ticks(self, example: Example) -> None:
        if example.held == 1 and not example.direct:
            example.project(0)
        with self.code.loop(self.spec.ticks) as tick:
            if example.held > 1 and not example.direct:
                example.project(0, tick)
            example.fire(0, tick)
            example.deliver(0, tick)
        example.learn(0)


class _Static(NamedTuple):
    spec: Spec
    outline: Outline
    network: type[Network]
    most: int  # lanes that there is memory for


def check(spec: Spec) -> None:
    for cell in spec.cells:
        check_cell(cell)
    sizes = {
        "inputs": spec.x.shape[1],
        "operations": len(spec.sense.instructions) + len(spec.act.instructions),
        "constants": sum(step.op == "constant" for step in spec.act.instructions),
    }
    for name, limit in LIMITS.items():
        if sizes[name] > limit:
            raise Unsupported(f"a step has {sizes[name]} {name}, and more than {limit} run faster as arrays")


def run(spec: Spec, layers: tuple[Layer, ...], state: State, inputs: Inputs, options: str = "") -> State:
    layers = packing.operands(layers)
    outline = Outline(spec.cells, spec.sizes, spec.ticks, spec.outputs, spec.x)
    static = _Static(spec, outline, Narrow if Narrow.fits(outline) else Wide, machine().lanes)
    scratch = SLACK + words(_layout(spec, static.most)) + static.network.words(outline, layers, static.most)
    return ffi.call(_emit, static, (state, layers, inputs), state, scratch=scratch, grouped=False, helped=True)


def _layout(spec: Spec, lanes: int) -> Layout:
    """Each row is one value, with a column for each lane."""
    given = len(spec.act.inputs) - len(spec.world)  # the readout, then the noise
    rows = {"world": len(spec.world), "x": math.prod(spec.x.shape), "given": given, "steps left": 1}
    return {name: (count, lanes) for name, count in rows.items()} | {"episode": (2 * lanes,), "noise": (2 * lanes,)}


def _lanes(spec: Spec, batch: Batch, layers: Tree, most: int) -> int:
    """As many as keep their weights in the cache, or more if the environment would take much of the time."""
    rank = len(batch.shape)
    own = sum(math.prod(x.shape[rank:]) * 4 for x in leaves(layers) if _varies(x, rank))
    cached = batch.sharing * (CACHE_BYTES // max(own, 1))
    needed = BYTES_AN_INSTRUCTION * len(spec.sense.instructions + spec.act.instructions) // max(spec.ticks * own, 1)
    lanes = max(1, min(most, batch.size, max(cached, needed, batch.sharing)))
    return 1 << (lanes - 1).bit_length()


def _varies(buffer: Buffer, rank: int) -> bool:
    return math.prod(buffer.shape[:rank]) > 1


def _emit(code: Code, static: _Static, whole: ffi.Whole) -> None:
    _Loop(code, static, whole).emit()


class _Loop:
    def __init__(self, code: Code, static: _Static, whole: ffi.Whole) -> None:
        self.code, self.spec = code, static.spec
        (self.before, self.layers, self.inputs), self.state = whole.operands, whole.results
        self.batch = Batch(code, whole, self.layers)
        self.lanes = _lanes(self.spec, self.batch, self.layers, static.most)
        layout = _layout(self.spec, self.lanes)
        scratch = on_cache_line(code, whole.scratch)._replace(shape=(words(layout),))
        code.clear(scratch)
        memory = carve(code, scratch, layout)
        self.x, self.given = memory["x"], memory["given"]
        self.world, self.steps_left = typed(memory["world"], I32), typed(memory["steps left"], I32)
        self.episodes, self.noise = typed(memory["episode"], I64), typed(memory["noise"], POINTER)
        rest = Buffer(code.address(scratch, words(layout)), F32, ())
        lanes = Lanes(self.lanes, self.batch, self.layers, self.state.layers, rest)
        self.network = static.network(code, static.outline, lanes)
        self.counter, self.occupied = whole.counter, code.variable(I64(0))  # the second is a mask
        # An item of work is some episodes, of one candidate if it has few. `waiting` is the next one of this item.
        self.item_size, self.waiting = min(self.batch.sharing, self.lanes), code.variable(I64(0))

    def emit(self) -> None:
        code = self.code
        ended = code.variable(I64(2**self.lanes - 1))
        refill, step, end = (code.append_basic_block() for _ in range(3))
        code.branch(refill)

        code.position_at_end(refill)
        with each_bit(code, code.load(ended)) as lane:
            self._replace(lane)
        occupied = code.load(self.occupied)
        code.cbranch(code.icmp_unsigned("!=", occupied, I64(0)), step, end)

        code.position_at_end(step)
        finished = code.and_(self._step(occupied), occupied)
        code.store(finished, ended)
        code.cbranch(code.icmp_unsigned("!=", finished, I64(0)), refill, step).set_weights([1, 50])
        code.position_at_end(end)

    def _replace(self, lane: Value) -> None:
        """Stores the lane's episode, if it has one, and takes up the next one that has steps to take."""
        code, bit = self.code, self.code.shl(I64(1), lane)
        occupied = code.load(self.occupied)
        others = code.and_(occupied, code.not_(bit))
        code.store(others, self.occupied)
        with code.if_then(code.icmp_unsigned("!=", occupied, others)):
            episode = code.scalar(self.episodes, lane)
            stored = self.batch.pick(self.state.world, episode)
            with code.loop(len(self.spec.world)) as i:
                code.write(stored, i, code.scalar(code.row(self.world, i), lane))
            self.network.leave(lane, episode)

        search, found, end = (code.append_basic_block() for _ in range(3))
        code.branch(search)
        code.position_at_end(search)
        with code.if_then(code.icmp_unsigned("==", code.urem(code.load(self.waiting), I64(self.item_size)), I64(0))):
            code.store(code.mul(helping.draw(code, self.counter), I64(self.item_size)), self.waiting)
        episode = code.load(self.waiting)
        with code.if_then(code.icmp_signed(">=", episode, I64(self.batch.size))):
            code.branch(end)
        code.store(code.add(episode, I64(1)), self.waiting)
        before, state, (noise, length) = self.batch.pick((self.before, self.state, self.inputs), episode)
        for source, target in zip(leaves(before), leaves(state), strict=True):  # candidates may share their start
            copy(code, source, target, math.prod(source.shape))
        world = state.world
        steps = code.scalar(length)
        if noise is not None:
            steps = code.intrinsic("smin", steps, I32(noise.shape[0]))
        alive = code.icmp_unsigned("!=", code.scalar(world), I32(0))
        code.cbranch(code.and_(alive, code.icmp_signed(">", steps, I32(0))), found, search)

        code.position_at_end(found)
        code.store(code.or_(others, bit), self.occupied)
        code.write(self.episodes, lane, episode)
        code.write(self.steps_left, lane, steps)
        if noise is not None:
            code.write(self.noise, lane, noise.pointer)
        with code.loop(len(self.spec.world)) as i:
            code.write(code.row(self.world, i), lane, code.scalar(world, i))
        self.network.enter(lane, episode, others)
        code.branch(end)
        code.position_at_end(end)

    def _step(self, occupied: Value) -> Value:
        """One step of all lanes. Gives a mask of those that have no more to take."""
        code, lanes = self.code, self.lanes
        self._perform(self.spec.sense)
        self.network.step(occupied, lambda lane, i: code.scalar(code.row(self.x, i), lane), self._collect)
        self._perform(self.spec.act)
        left = code.sub(code.read(self.steps_left, 0, lanes), constant(1, lanes, I32))
        code.write(self.steps_left, 0, left)
        last, dead = (
            code.icmp_signed("==", x, constant(0, lanes, I32)) for x in (left, code.read(self.world, 0, lanes))
        )
        return code.mask([code.or_(last, dead)])

    def _collect(self, lane: Value, readout: Buffer) -> None:
        """Puts a lane's readout and this step's noise where `act` reads them."""
        code, outputs = self.code, self.spec.outputs
        with repeat(code, outputs) as i:
            code.write(code.row(self.given, i), lane, code.scalar(readout, i))
        if self.inputs.noise is not None:
            size = self.inputs.noise.shape[-1]
            row = Buffer(code.scalar(self.noise, lane), I32, (size,))
            with repeat(code, size) as i:
                code.write(code.row(self.given, code.plus(outputs, i)), lane, code.scalar(row, i))
            code.write(self.noise, lane, code.address(row, size))

    def _perform(self, program: Program) -> None:
        """Runs a program on the world. Outputs beyond the world are x."""
        code, size, lanes = self.code, len(self.spec.world), self.lanes

        @functools.cache
        def read(i: int) -> Value:
            row = code.row(self.world, i) if i < size else code.row(typed(self.given, I32), i - size)
            return programs.from_word(code, code.read(row, 0, lanes), program.inputs[i])

        def write(i: int, value: Value) -> None:
            if i >= size:
                number = (
                    value if value.type.element == F32 else code.select(value, constant(1, lanes), constant(0, lanes))
                )
                code.write(code.row(self.x, i - size), 0, number)
            elif not program.keeps(i):
                read(i)  # the old value may still be needed
                code.write(code.row(self.world, i), 0, programs.to_word(code, value))

        programs.emit_program(code, program, read, lanes, write)


def prepare(function: Function, *like: jax.ShapeDtypeStruct) -> Function:
    """`function`, natively if it can be. It takes arrays like these, and gives vectors of int32.

    This is for what comes before an episode: its start, and its noise. XLA compiles each draw of random numbers as half
    a dozen kernels, which takes far longer than this does.
    """
    closed = jax.make_jaxpr(function)(*like)
    try:
        program, _ = scalar.translate(closed)
    except Unsupported:
        return function
    if len(program.instructions) > LONGEST:
        return function
    results = [jax.ShapeDtypeStruct(aval.shape, np.int32) for aval in closed.out_avals]
    emit, scratch = functools.partial(_emit_function, program), words(_function_layout(program, machine().lanes))

    def call(*arguments: Array) -> Sequence[Array]:
        operands = [x if x.dtype in (np.float32, np.int32) else scalar.pack(x) for x in arguments]
        return ffi.call(emit, None, operands, results, scratch=scratch, grouped=False)

    return call


def _function_layout(program: scalar.Program, lanes: int) -> Layout:
    return {"inputs": (len(program.inputs), lanes), "outputs": (len(program.outputs), lanes)}


def _emit_function(program: scalar.Program, code: Code, _: None, whole: ffi.Whole) -> None:
    batch = Batch(code, whole, ())
    lanes = machine().lanes if batch.size > FEW else 1
    if lanes == 1:  # a call takes microseconds, and optimising it a tenth of a second
        code.function.attributes.add("optnone")
    memory = carve(code, whole.scratch, _function_layout(program, lanes))
    inputs, outputs = typed(memory["inputs"], I32), typed(memory["outputs"], I32)

    def transfer(first: Value, arrays: Sequence[Buffer], table: Buffer) -> None:
        """Copies the members from `first` on to the columns of `inputs`, or from those of `outputs`."""
        with repeat(code, lanes) as lane:  # spare lanes repeat the last member
            start, member = 0, code.intrinsic("umin", code.plus(first, lane), I64(batch.size - 1))
            for array in batch.pick(arrays, member):
                with repeat(code, math.prod(array.shape)) as i:
                    row = code.row(table, code.plus(start, i))
                    if table is inputs:
                        code.write(row, lane, code.scalar(typed(array, I32), i))
                    else:
                        code.write(array, i, code.scalar(row, lane))
                start += math.prod(array.shape)

    def read(i: int) -> Value:
        return programs.from_word(code, code.read(code.row(inputs, i), 0, lanes), program.inputs[i])

    with code.loop(batch.size, step=lanes) as first:
        transfer(first, whole.operands, inputs)
        programs.emit_program(code, program, read, lanes, lambda i, value: code.write(code.row(outputs, i), 0, value))
        transfer(first, whole.results, outputs)
