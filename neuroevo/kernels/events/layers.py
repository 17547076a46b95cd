"""The layer op on a CPU. In its code, the records of `layer.py` have a `Buffer` in place of each array."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array

from neuroevo.kernels.cell import Cell
from neuroevo.kernels.events import ffi, packing, plasticity, programs, projection, sequences, sparse
from neuroevo.kernels.events.code import F32, I32, I64, Buffer, Code, Value, aligned, constant, copy, machine
from neuroevo.kernels.events.ffi import Group
from neuroevo.kernels.events.programs import Coefficients
from neuroevo.kernels.events.slots import Outline
from neuroevo.kernels.layer import Inputs, Layer, Spec, State, Trace, extent

NARROW = 64  # neurons. In a wider layer, examples that took turns would push the weights out of the cache
HELPED = 10  # ticks. A shorter call is likely to be one step of a loop, and too brief for cores to help each other
FACTORS = 2  # up to this many analog inputs, such as a low-rank mutation's, stay in registers


def scratch_words(neurons: int, inputs: int, cell: Cell | None = None) -> int:
    """Room for the drive, the outputs, one event list with its length, and the activity that a rule needs."""
    return (3 if cell and cell.rule else 2) * aligned(neurons) + 1 + max(neurons, inputs) + sparse.BURST


class Example:
    """Emits the phases of a tick for one example. What passes from one phase to the next lies in memory."""

    def __init__(
        self, code: Code, spec: Spec, operands: Any, results: Any, scratch: Buffer, coefficients: Coefficients
    ) -> None:
        self.code, self.spec, self.coefficients = code, spec, coefficients
        (_, self.layer, self.inputs), (self.state, self.trace) = operands, results
        (self.size,), (self.steps, self.held) = self.layer.bias.shape, extent(self.inputs)
        self.activity = None  # the sum of each neuron's outputs in this step
        if self.layer.plastic is not None:
            self.layer = plasticity.present(self.layer, self.state)
            self.activity = Buffer(scratch.pointer, F32, (self.size,))
            scratch = scratch._replace(pointer=code.address(scratch, aligned(self.size)))
        self.drive, output = (Buffer(code.address(scratch, k * aligned(self.size)), F32, (self.size,)) for k in (0, 1))
        self.count, self.indices = (Buffer(code.address(scratch, 2 * aligned(self.size) + k), I32, ()) for k in (0, 1))
        self.output = None if spec.cell.binary else output
        self.diagonal = isinstance(self.layer.recurrent, Buffer) and len(self.layer.recurrent.shape) == 1
        # A few factors that serve one tick alone are cheaper to multiply as the neurons update than to store.
        x = self.inputs.x
        few = x is not None and x.element is F32 and x.shape[-1] <= FACTORS and isinstance(self.layer.input, Buffer)
        self.direct = few and self.held == spec.ticks
        self.products: list[tuple[Any, sparse.Finish]] = []
        if self.layer.recurrent is not None and not self.diagonal:
            self.products.append((self.layer.recurrent, lambda at, vector: code.write(self.state.feedback, at, vector)))
        if self.layer.readout is not None:
            self.products.append((self.layer.readout.weight, self._leak))
        length = code.sext(code.scalar(self.inputs.length), I64)
        self.length = code.intrinsic("smin", code.intrinsic("smax", length, I64(0)), I64(self.steps))

    def project(self, step: Value, tick: Value = 0) -> None:
        code = self.code

        def finish(offset: Value, vector: Value) -> None:
            code.write(self.drive, offset, self._complete(step, tick, offset, vector))

        if self.inputs.x is None:
            code.blocks(self.size, machine().lanes, lambda offset, width: finish(offset, constant(-0.0, width)))
        else:
            sparse.multiply(code, self._input_events(step, tick), [(self.layer.input, finish)])

    def _input_events(self, step: Value, tick: Value) -> sparse.Events:
        code = self.code
        if self.inputs.listed is None:
            return sparse.nonzero(code, code.row(self.inputs.x, step, tick), self.indices)
        return sparse.listed(code, self.inputs.listed, code.plus(code.mul(step, I64(self.held)), tick))

    def fire(self, step: Value, tick: Value) -> None:
        """Updates the neurons, and lists those that fired."""
        self.coefficients.use(lambda read: self._fire(step, tick, read))

    def _fire(self, step: Value, tick: Value, read: programs.Read) -> None:
        code, x = self.code, self.inputs.x
        count = code.variable(I64(0))
        factors = [code.scalar(code.row(x, step, tick), k) for k in range(x.shape[-1])] if self.direct else []

        def drive(offset: Value, width: int) -> Value:
            if not self.direct:
                return code.read(self.drive, offset, width)
            total = constant(0, width)
            for k, factor in enumerate(factors):
                weights = code.read(code.row(self.layer.input, k), offset, width)
                total = code.multiply_add(code.splat(factor, width), weights, total)
            return self._complete(step, tick, offset, total)

        def word(first: Value, width: int) -> None:
            fired = [self._neurons(step, tick, at, drive(at, n), read) for at, n in code.vectors(first, width)]
            if self.products:
                sparse.append(code, self.indices, count, fired, first)

        code.blocks(self.size, sparse.WORD, word)
        code.write(self.count, 0, code.trunc(code.load(count), I32))

    def deliver(self, step: Value, tick: Value) -> None:
        count = self.code.zext(self.code.scalar(self.count), I64)
        sparse.multiply(self.code, sparse.Events(count, self.indices, self.output), self.products, self.state.counts)

    def learn(self, step: Value) -> None:
        if self.activity is None:
            return
        code, activity, x = self.code, self.activity, self.inputs.x and self.code.row(self.inputs.x, step)

        def given(i: Value) -> Value:
            return code.scalar(x, i) if x.element is F32 else code.uitofp(code.scalar(x, i), F32)

        def to_mean(at: Value, width: int) -> None:
            code.write(activity, at, code.fmul(code.read(activity, at, width), constant(1 / self.spec.ticks, width)))

        code.blocks(self.size, machine().lanes, to_mean)
        plasticity.learn(code, self.spec.cell, self.layer, self.state, given, self.held, activity)

    def read_out(self, step: Value) -> None:
        if self.trace.readout is not None:
            row = self.code.row(self.trace.readout, step)
            copy(self.code, self.state.readout, row, row.shape[0])

    def _complete(self, step: Value, tick: Value, offset: Value, projected: Value) -> Value:
        code, width = self.code, projected.type.count
        if self.inputs.drive is not None:
            projected = code.fadd(projected, code.read(code.row(self.inputs.drive, step, tick), offset, width))
        return code.fadd(projected, code.read(self.layer.bias, offset, width))

    def _neurons(self, step: Value, tick: Value, offset: Value, current: Value, read: programs.Read) -> Value:
        code, state, width = self.code, self.state, current.type.count
        if state.feedback is not None:
            current = code.fadd(current, code.read(state.feedback, offset, width))
        arguments = read(self.layer.coefficients, offset, width) + [code.read(x, offset, width) for x in state.cell]
        *cell, out = programs.emit(code, self.spec.cell.jaxpr, [*arguments, current], width)
        fired = code.fcmp_unordered("!=", out, constant(0, width))
        writes = [*zip(state.cell, cell, strict=True), (self.output, out)]
        if not self.products:  # or else `deliver` counts, and touches only those that fired
            counts = code.read(state.counts, offset, width)
            writes.append((state.counts, code.select(fired, code.fadd(counts, constant(1, width)), counts)))
        if self.activity is not None:
            more = code.fadd(code.read(self.activity, offset, width), out)
            writes.append((self.activity, code.select(code.icmp_signed("==", tick, I64(0)), out, more)))
        if self.diagonal:
            writes.append((state.feedback, code.fmul(out, code.read(self.layer.recurrent, offset, width))))
        for buffer, value in ((self.trace.spikes, out), (self.trace.voltage, cell[0])):
            writes.append((buffer and code.row(buffer, step, tick), value))
        for buffer, value in writes:
            if buffer is not None:
                code.write(buffer, offset, value)
        return fired

    def _leak(self, offset: Value, vector: Value) -> None:
        code, (_, bias, decay), readout = self.code, self.layer.readout, self.state.readout
        decay, bias, old = (code.read(x, offset, vector.type.count) for x in (decay, bias, readout))
        new = code.fadd(vector, bias)
        if self.spec.cell.fuses:
            code.write(readout, offset, code.multiply_add(decay, old, new))
        else:
            code.write(readout, offset, code.fadd(code.fmul(decay, old), new))


class _Static(NamedTuple):
    spec: Spec
    traversal: ffi.Traversal
    scratch: int
    small: Outline | None


def _emit(code: Code, static: _Static, whole: ffi.Whole) -> None:
    if static.small is not None and sequences.pays(code, static.small, whole):
        sequences.emit(code, static.small, whole)
    else:
        coefficients = Coefficients(code, () if whole.counter is None else whole.operands[1].coefficients)
        with ffi.groups(code, whole, static.traversal, static.scratch) as group:
            _emit_group(code, static.spec, group, coefficients)


def _emit_group(code: Code, spec: Spec, group: Group, coefficients: Coefficients) -> None:
    def each(phase: Callable[..., None], step: Value, *tick: Value) -> None:
        with group() as buffers:
            example = Example(code, spec, *buffers, coefficients)
            with code.if_then(code.icmp_signed("<", step, example.length), likely=True):
                phase(example, step, *tick)

    longest = code.variable(I64(0))
    with group() as buffers:
        example = Example(code, spec, *buffers, coefficients)
        code.store(code.intrinsic("smax", code.load(longest), example.length), longest)
        with code.loop(example.steps, start=example.length) as step:
            for buffer in filter(None, example.trace):
                code.clear(code.row(buffer, step))
    with code.loop(code.load(longest)) as step:
        if example.held == 1 and not example.direct:
            each(Example.project, step)
        with code.loop(spec.ticks) as tick:
            if example.held > 1 and not example.direct:
                each(Example.project, step, tick)
            each(Example.fire, step, tick)
            each(Example.deliver, step, tick)
        each(Example.read_out, step)
        if spec.cell.rule is not None:
            each(Example.learn, step)


def check(cell: Cell) -> None:
    """Raises Unsupported if the neuron or rule has no scalar program, or no generated code runs here."""
    programs.program_of(cell.jaxpr)
    if cell.rule is not None:
        programs.program_of(cell.rule.jaxpr, "rule")
    ffi.check_installation()


def _floats(*shape: int) -> Array:
    """Stands for a result, of which only the shape is known."""
    return cast(Array, jax.ShapeDtypeStruct(shape, jnp.float32))


def prepare(inputs: Inputs) -> Inputs:
    """Lists a sequence's input spikes, which would otherwise take each candidate a quarter of its time."""
    x, undelayed = inputs.x, inputs.undelayed
    inputs = inputs._replace(undelayed=None)
    if x is None or len(x) < 2 or not projection.can_list(x):
        return inputs
    ffi.check_installation()
    if undelayed is not None and projection.can_list(undelayed.sent.T):
        return inputs._replace(listed=projection.list_delayed(undelayed, math.prod(x.shape[:2])))
    return inputs._replace(listed=projection.list_spikes(x))


def run(spec: Spec, layer: Layer, state: State, inputs: Inputs, options: str = "") -> tuple[State, Trace]:
    check(spec.cell)
    (size,), (steps, held) = layer.bias.shape, extent(inputs)
    inputs = inputs._replace(length=jnp.asarray(inputs.length, jnp.int32))
    if layer.plastic is not None and "input" in layer.plastic.matrices:  # the rule reads x itself
        inputs = inputs._replace(listed=None)
    if inputs.listed is not None:  # of x, only T and H are needed then
        inputs = inputs._replace(x=jnp.zeros((steps, held, 0), bool))
    trace = Trace(
        None if layer.readout is None else _floats(steps, layer.readout.bias.size),
        *(_floats(steps, spec.ticks, size) if wanted else None for wanted in (spec.spikes, spec.voltage)),
    )
    scratch = scratch_words(size, 0 if inputs.x is None else inputs.x.shape[-1], spec.cell)
    updated = len(jax.tree.leaves(state))
    layer = packing.operands(layer)
    operands = state, layer, inputs
    count = len(jax.tree.leaves(operands))
    skimmed = () if inputs.listed is None else (count - 2, count - 1)  # the list is mostly empty room
    traversal = ffi.Traversal(ffi.GROUP if size <= NARROW else 1, skimmed)
    small = sequences.outline(spec, layer, inputs)
    room = max(traversal.turns * aligned(scratch), 0 if small is None else sequences.scratch_words(small, layer))
    static, helped = _Static(spec, traversal, scratch, small), steps * spec.ticks >= HELPED
    return ffi.call(
        _emit, static, operands, (state, trace), scratch=room, updated=updated, grouped=False, helped=helped
    )
