"""The code of a layer's time loop. The records of `layer.py` arrive with a `Buffer` in place of each array."""

from typing import Any

from neuroevo.kernels.events import sparse, update
from neuroevo.kernels.events.code import F32, I32, I64, Buffer, Code, Value, constant, machine
from neuroevo.kernels.layer import Spec, extent


def _aligned(size: int) -> int:
    return -(-size // 16) * 16


def scratch_words(neurons: int, inputs: int) -> int:
    """Room for the drive, the outputs and one event list."""
    return 2 * _aligned(neurons) + max(neurons, inputs) + sparse.BURST


def emit_layer(code: Code, spec: Spec, operands: Any, results: Any, scratch: Buffer) -> None:
    (_, layer, inputs), (state, trace) = operands, results
    (size,), (steps, held) = layer.bias.shape, extent(inputs)
    drive, output = (Buffer(code.address(scratch, k * _aligned(size)), F32, (size,)) for k in range(2))
    indices = Buffer(code.address(scratch, 2 * _aligned(size)), I32, ())
    diagonal = isinstance(layer.recurrent, Buffer) and len(layer.recurrent.shape) == 1

    def project(step: Value, tick: Value) -> None:
        def finish(offset: Value, vector: Value) -> None:
            width = vector.type.count
            if inputs.drive is not None:
                vector = code.fadd(vector, code.read(code.row(inputs.drive, step, tick), offset, width))
            code.write(drive, offset, code.fadd(vector, code.read(layer.bias, offset, width)))

        if inputs.x is None:
            code.blocks(size, machine().lanes, lambda offset, width: finish(offset, constant(-0.0, width)))
        else:
            events = sparse.nonzero(code, code.row(inputs.x, step, tick), indices)
            sparse.multiply(code, events, [(layer.input, finish)])

    def leak(offset: Value, vector: Value) -> None:
        width = vector.type.count
        decay, bias, old = (
            code.read(x, offset, width) for x in (layer.readout.decay, layer.readout.bias, state.readout)
        )
        code.write(state.readout, offset, code.multiply_add(decay, old, code.fadd(vector, bias)))

    products = []
    if layer.recurrent is not None and not diagonal:
        products.append((layer.recurrent, lambda offset, vector: code.write(state.feedback, offset, vector)))
    if layer.readout is not None:
        products.append((layer.readout.weight, leak))

    def neurons(step: Value, tick: Value, offset: Value, width: int) -> Value:
        """Updates one vector of neurons, and says which of them fired."""
        current = code.read(drive, offset, width)
        if state.feedback is not None:
            current = code.fadd(current, code.read(state.feedback, offset, width))
        arguments = [code.read(x, offset, width) for x in (*layer.coefficients, *state.cell)]
        *cell, out = update.emit(code, spec.cell.jaxpr, [*arguments, current], width)
        for buffer, value in zip((*state.cell, output), (*cell, out), strict=True):
            code.write(buffer, offset, value)
        if diagonal:
            code.write(state.feedback, offset, code.fmul(out, code.read(layer.recurrent, offset, width)))
        for buffer, value in ((trace.spikes, out), (trace.voltage, cell[0])):
            if buffer is not None:
                code.write(code.row(buffer, step, tick), offset, value)
        fired, counts = code.fcmp_unordered("!=", out, constant(0, width)), code.read(state.counts, offset, width)
        code.write(state.counts, offset, code.select(fired, code.fadd(counts, constant(1, width)), counts))
        return fired

    def advance(step: Value, tick: Value) -> None:
        count = code.variable(I64(0))

        def word(first: Value, width: int) -> None:
            fired = [neurons(step, tick, *vector) for vector in code.vectors(first, width)]
            if products:
                sparse.append(code, indices, count, code.mask(fired), first)

        code.blocks(size, sparse.WORD, word)
        sparse.multiply(code, sparse.Events(code.load(count), indices, output), products)

    length = code.sext(code.scalar(inputs.length), I64)
    length = code.intrinsic("smin", code.intrinsic("smax", length, I64(0)), I64(steps))
    with code.loop(length) as step:
        if held == 1:
            project(step, 0)
        with code.loop(spec.ticks) as tick:
            if held > 1:
                project(step, tick)
            advance(step, tick)
        if trace.readout is not None:
            row = code.row(trace.readout, step)
            code.blocks(row.shape[0], machine().lanes, lambda o, w: code.write(row, o, code.read(state.readout, o, w)))
    with code.loop(steps, start=length) as step:
        for buffer in trace:
            if buffer is not None:
                code.clear(code.row(buffer, step))


def emit_projection(code: Code, _: None, operands: Any, result: Buffer, scratch: Buffer) -> None:
    """result = x @ matrix, for one row x."""
    x, matrix = operands
    events = sparse.nonzero(code, x, scratch)
    sparse.multiply(code, events, [(matrix, lambda offset, vector: code.write(result, offset, vector))])
