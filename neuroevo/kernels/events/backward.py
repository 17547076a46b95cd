"""The layer op with a native backward pass, for gradient descent on a CPU.

XLA launches dozens of kernels for each tick of a backward pass, and with few neurons that is nearly all of its time.
This kernel takes one example at a time: it runs it again onto a tape, and then walks the tape backwards.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr

from neuroevo.kernels import surrogate, xla
from neuroevo.kernels.events import ffi, layers, packing, programs, sparse
from neuroevo.kernels.events.code import I32, I64, Buffer, Code, Layout, Value, carve, leaves, machine, typed, words
from neuroevo.kernels.events.ffi import Group, Traversal
from neuroevo.kernels.layer import Inputs, Layer, Quantised, Spec, State, Trace, Unsupported, Weights, extent

SHORTEST = 4  # ticks. With fewer, clearing and summing each example's own gradients costs more than it saves
WIDEST = 128  # recurrent neurons. With more, XLA's products over the whole batch are faster

Results = tuple[State, Trace]
Operands = tuple[Layer, State, Inputs]


def suits(spec: Spec, layer: Layer, inputs: Inputs) -> bool:
    """Whether this kernel can give the layer's gradient, and faster than XLA."""
    full = layer.recurrent is not None and len(layer.recurrent.shape) == 2  # type: ignore[union-attr]
    if layer.plastic is not None:
        return False
    if spec.voltage or extent(inputs)[0] * spec.ticks < SHORTEST or (full and layer.bias.size > WIDEST):
        return False
    try:
        programs.program_of(surrogate.pulled_back(spec.cell.jaxpr))
    except Unsupported:
        return False
    return True


def run(spec: Spec, layer: Layer, state: State, inputs: Inputs) -> Results:
    """The op of `layer.py`. XLA projects the inputs, so that their weights' gradient is one product for a batch."""
    drive = inputs.drive
    if inputs.x is not None and layer.input is not None:
        projected = xla.project(inputs.x, layer.input)
        drive = projected if drive is None else projected + drive
    return _run(spec, layer._replace(input=None), state, Inputs(None, drive, jnp.asarray(inputs.length, jnp.int32)))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _run(spec: Spec, layer: Layer, state: State, inputs: Inputs) -> Results:
    return layers.run(spec, layer, state, inputs)


def _forward(spec: Spec, *operands: Any) -> tuple[Results, Operands]:
    return layers.run(spec, *operands), operands


def _backward(spec: Spec, operands: Operands, cotangents: Results) -> Operands:
    (layer, state, inputs), (adjoint, trace) = operands, cotangents
    dense, pull = jax.vjp(_dense, layer)
    transposed = jax.tree.map(jnp.transpose, (dense.recurrent, dense.readout and dense.readout.weight))
    outputs = 0 if layer.readout is None else layer.readout.bias.size
    layout = _layout(spec, extent(inputs)[0], layer.bias.size, outputs)
    _, adjoint, gradient, drive = ffi.call(
        _emit,
        (spec, surrogate.pulled_back(spec.cell.jaxpr)),
        (state, adjoint, packing.operands(layer), inputs, transposed, trace),
        (state, adjoint, dense, inputs.drive),
        scratch=words(layout),
        updated=2 * len(jax.tree.leaves(state)),
        traversal=Traversal(turns=1),
        helped=True,
    )
    return pull(gradient)[0], adjoint, Inputs(None, drive, None)  # type: ignore[arg-type]


_run.defvjp(_forward, _backward)


def _dense(layer: Layer) -> Any:
    """The layer with plain float32 weights."""

    def plain(weights: Weights) -> Array:
        return weights.floats * weights.scale if isinstance(weights, Quantised) else jnp.asarray(weights, jnp.float32)

    return jax.tree.map(plain, layer, is_leaf=lambda leaf: isinstance(leaf, Quantised))


def _layout(spec: Spec, steps: int, size: int, outputs: int) -> Layout:
    return {
        "forward": (layers.scratch_words(size, 0),),
        "neurons": (steps, spec.ticks, len(spec.cell.rest) + 1, size),  # before each tick: the state, and the current
        "readouts": (steps, spec.ticks, max(outputs, 1)),  # before each tick
        **dict.fromkeys(("output", "output adjoint", "current adjoint"), (size,)),
    }


class _Buffers(NamedTuple):
    """Of one example. An adjoint is the gradient with respect to a value, as far as the walk has come."""

    layer: Any
    transposed: tuple[Buffer | None, Buffer | None]  # the recurrent weights and the readout's
    trace: Any  # its adjoint
    adjoint: Any  # of the state
    gradient: Any  # laid out like the layer
    drive: Buffer  # its adjoint
    memory: Any  # by the names of `_layout`


def _emit(code: Code, static: tuple[Spec, ClosedJaxpr], group: Group) -> None:
    spec, pulled_back = static
    with group() as ((_, _, layer, inputs, transposed, trace), (state, adjoint, gradient, drive), scratch):
        outputs = 0 if layer.readout is None else layer.readout.bias.shape[0]
        memory = carve(code, scratch, _layout(spec, extent(inputs)[0], layer.bias.shape[0], outputs))
        operands, results = (None, layer, inputs), (state, Trace(None, None, None))
        room, coefficients = typed(memory["forward"], I32), programs.Coefficients(code)
        example = layers.Example(code, replace(spec, spikes=False), operands, results, room, coefficients)
        _record(code, example, memory)

        buffers = _Buffers(layer, transposed, trace, adjoint, gradient, drive, memory)
        for buffer in leaves((gradient, drive)):
            code.clear(buffer)
        with code.loop(example.length) as steps_done:
            step = code.sub(code.sub(example.length, steps_done), I64(1))
            if trace.readout is not None:
                _assign(code, adjoint.readout, code.fadd, adjoint.readout, code.row(trace.readout, step))
            with code.loop(spec.ticks) as ticks_done:
                _tick(code, pulled_back, example, buffers, step, code.sub(I64(spec.ticks - 1), ticks_done))
            if spec.cell.truncation is not None:
                multiple = code.icmp_signed("==", code.srem(step, I64(spec.cell.truncation)), I64(0))
                with code.if_then(code.and_(multiple, code.icmp_signed(">", step, I64(0)))):
                    for buffer in filter(None, (*adjoint.cell, adjoint.feedback)):
                        code.clear(buffer)


def _record(code: Code, example: layers.Example, memory: Any) -> None:
    """The forward pass, which leaves on the tape all that each tick began with."""
    state = example.state
    with code.loop(example.length) as step, code.loop(example.spec.ticks) as tick:
        example.project(step, tick)
        tape = code.row(memory["neurons"], step, tick)
        for k, variable in enumerate(state.cell):
            _assign(code, code.row(tape, k), _same, variable)
        currents = [example.drive] if state.feedback is None else [example.drive, state.feedback]
        _assign(code, code.row(tape, len(state.cell)), lambda *x: functools.reduce(code.fadd, x), *currents)
        if state.readout is not None:
            _assign(code, code.row(memory["readouts"], step, tick), _same, state.readout)
        example.fire(step, tick)
        example.deliver(step, tick)


def _tick(
    code: Code, pulled_back: ClosedJaxpr, example: layers.Example, of: _Buffers, step: Value, tick: Value
) -> None:
    """Takes the adjoints from after a tick to before it, and adds the tick's share to each gradient."""
    layer, adjoint, gradient = of.layer, of.adjoint, of.gradient
    output, of_output, of_current = (of.memory[name] for name in ("output", "output adjoint", "current adjoint"))

    # Each matrix that the output meets: its transpose, the adjoint of the product, and its gradient.
    matrices = []
    if layer.recurrent is not None and not example.diagonal:
        matrices.append((of.transposed[0], adjoint.feedback, gradient.recurrent))
    if layer.readout is not None:
        matrices.append((of.transposed[1], adjoint.readout, gradient.readout.weight))

    def add_to_output(at: Value, vector: Value) -> None:
        code.write(of_output, at, code.fadd(code.read(of_output, at, vector.type.count), vector))

    _assign(code, of_output, _same, adjoint.counts)
    if of.trace.spikes is not None:
        _assign(code, of_output, code.fadd, of_output, code.row(of.trace.spikes, step, tick))
    if example.diagonal:
        _assign(code, of_output, code.multiply_add, layer.recurrent, adjoint.feedback, of_output)
    for transposed, of_product, _ in reversed(matrices):
        sparse.multiply(code, sparse.Events(of_product.shape[0], None, of_product), [(transposed, add_to_output)])

    tape = code.row(of.memory["neurons"], step, tick)
    sources = [*layer.coefficients, *(code.row(tape, k) for k in range(tape.shape[0])), *adjoint.cell, of_output]

    def neurons(at: Value, width: int) -> None:
        fired, *pulled, current = programs.emit(code, pulled_back, [code.read(x, at, width) for x in sources], width)
        count = len(layer.coefficients)
        sums = [*gradient.coefficients, gradient.bias, code.row(of.drive, step, tick)]
        for total, value in zip(sums, [*pulled[:count], current, current], strict=True):
            code.write(total, at, code.fadd(code.read(total, at, width), value))
        for buffer, value in zip([*adjoint.cell, output, of_current], [*pulled[count:], fired, current], strict=True):
            code.write(buffer, at, value)

    code.blocks(example.size, machine().lanes, neurons)
    if matrices:
        _add_outer(code, sparse.nonzero(code, output, example.indices), [matrix[1:] for matrix in matrices])
    if example.diagonal:
        _assign(code, gradient.recurrent, code.multiply_add, output, adjoint.feedback, gradient.recurrent)
    if adjoint.feedback is not None:
        _assign(code, adjoint.feedback, _same, of_current)
    if layer.readout is not None:
        (_, bias, decay), before = gradient.readout, code.row(of.memory["readouts"], step, tick)
        _assign(code, bias, code.fadd, bias, adjoint.readout)
        _assign(code, decay, code.multiply_add, before, adjoint.readout, decay)
        _assign(code, adjoint.readout, code.fmul, adjoint.readout, layer.readout.decay)


def _add_outer(code: Code, fired: sparse.Events, pairs: Sequence[tuple[Buffer, Buffer]]) -> None:
    """For each pair of a vector and a matrix, adds the vector times each neuron's output to that neuron's row."""
    assert fired.values is not None
    with code.loop(fired.count) as position:
        neuron = position if fired.indices is None else code.zext(code.scalar(fired.indices, position), I64)
        output = code.scalar(fired.values, neuron)
        for vector, matrix in pairs:
            row = code.row(matrix, neuron)
            _assign(code, row, lambda x, y: code.multiply_add(code.splat(output, x.type.count), x, y), vector, row)


def _same(vector: Value) -> Value:
    return vector


def _assign(code: Code, target: Buffer, function: Callable[..., Value], *sources: Buffer) -> None:
    """`target[:] = function(*sources)`, a few registers at a time."""

    def block(start: Value, size: int) -> None:
        for at, width in code.vectors(start, size):
            code.write(target, at, function(*(code.read(source, at, width) for source in sources)))

    code.blocks(target.shape[0], sparse.WORD, block)
