"""How plastic synapses change at the end of a step, as in `layer.py`. The records hold Buffers in place of arrays."""

import functools
from collections.abc import Callable

from neuroevo.kernels.cell import Cell
from neuroevo.kernels.events import programs
from neuroevo.kernels.events.code import F32, I32, I64, Buffer, Code, Tree, Value, constant, machine
from neuroevo.kernels.events.sparse import Changed

VECTORS = 4  # of a row that are updated together, while their `post` stays in registers

Given = Callable[[Value], Value]  # from a place in a step's x `[H * I]` to the float there
Post = Callable[[Value, int], Value]  # from an offset and a width to the vector there


def present(layer: Tree, state: Tree) -> Tree:
    """The layer with the weights that it has in this state."""
    if layer.plastic is None:
        return layer
    changed = {
        part: Changed(layer.matrix(part), synapses.strength, state.synapses[part][0])
        for part, synapses in layer.plastic.matrices.items()
    }
    return layer.with_matrices(changed)


def learn(code: Code, cell: Cell, layer: Tree, state: Tree, x: Given, held: int, outputs: Buffer) -> None:
    """Updates `state.synapses`. The step's x has `held` rows, and `outputs` has each neuron's mean over its ticks."""
    (size,), (matrices, modulation) = layer.bias.shape, layer.plastic

    def of_input(row: Value) -> Value:
        synapses, total = matrices["input"], code.variable(x(row))
        with code.loop(held, start=1) as tick:
            place = code.add(code.mul(tick, I64(synapses.scale.shape[0])), row)
            code.store(code.fadd(code.load(total), x(place)), total)
        return code.fmul(code.fmul(code.load(total), F32(1 / held)), code.scalar(synapses.scale, row))

    modulator = code.splat(F32(0), 1)
    if modulation is not None:
        weights, bias = modulation
        total = code.variable(code.read(bias, 0, 1))
        with code.loop(size) as i:
            code.store(code.multiply_add(code.read(outputs, i, 1), code.read(weights, i, 1), code.load(total)), total)
        modulator = _clipped(code, code.load(total))
    for part, synapses in matrices.items():
        pre = of_input if part == "input" else functools.partial(code.scalar, outputs)
        post = _of_readout(code, cell, state.readout) if part == "readout" else functools.partial(code.read, outputs)
        _update(code, cell, synapses.coefficients, state.synapses[part], pre, post, modulator)


def _of_readout(code: Code, cell: Cell, readout: Buffer) -> Post:
    if not cell.chooses:
        return lambda at, width: _clipped(code, code.read(readout, at, width))
    largest = code.variable(code.scalar(readout))
    with code.loop(readout.shape[0], start=1) as i:
        old, new = code.load(largest), code.scalar(readout, i)
        code.store(code.select(code.fcmp_ordered(">", new, old), new, old), largest)

    def chosen(at: Value, width: int) -> Value:
        is_largest = code.fcmp_ordered("==", code.read(readout, at, width), code.splat(code.load(largest), width))
        return code.select(is_largest, constant(1, width), constant(0, width))

    return chosen


def _clipped(code: Code, vector: Value) -> Value:
    low, high = (constant(bound, vector.type.count) for bound in (-1, 1))
    vector = code.select(code.fcmp_ordered("<", vector, low), low, vector)
    return code.select(code.fcmp_ordered(">", vector, high), high, vector)


def _update(
    code: Code, cell: Cell, coefficients: Tree, variables: Tree, pre: Given, post: Post, modulator: Value
) -> None:
    assert cell.rule is not None
    program, (rows, columns) = programs.program_of(cell.rule.jaxpr, "rule"), variables[0].shape
    shared = {k: code.scalar(buffer) for k, buffer in enumerate(coefficients) if buffer.shape == (1, 1)}
    modulator = code.extract_element(modulator, I32(0))

    def some_columns(first: Value, count: int) -> None:
        vectors = [(at, width, post(at, width)) for at, width in code.vectors(first, count)]
        with code.loop(rows) as row:
            before = pre(row)
            for at, width, after in vectors:
                given = [
                    code.splat(shared[k], width) if k in shared else code.read(code.row(buffer, row), at, width)
                    for k, buffer in enumerate([*coefficients, *variables])
                ]
                given += [code.splat(before, width), after, code.splat(modulator, width)]
                results = programs.emit_program(code, program, given.__getitem__, width)
                for buffer, value in zip(variables, results, strict=True):
                    code.write(code.row(buffer, row), at, value)

    code.blocks(columns, VECTORS * machine().lanes, some_columns)
