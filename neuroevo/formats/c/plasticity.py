"""Plastic synapses in C: their state, and its update at the end of a step, as in `kernels/layer.py`."""

import numpy as np

from neuroevo.base.errors import UsageError
from neuroevo.formats.c import expressions
from neuroevo.formats.c.source import Lines, Signal, Source, identifiers, literal, loop, quoted
from neuroevo.kernels import rules, scalar
from neuroevo.kernels.cell import Cell
from neuroevo.kernels.layer import Layer, Synapses, Unsupported
from neuroevo.model.network import Network, rule_of


def change(source: Source, index: int, layer: Layer, part: str) -> tuple[str, str] | None:
    """For a plastic matrix, the C of the two factors of what is added to the weight from `pre` to `post`."""
    if layer.plastic is None or part not in layer.plastic.matrices:
        return None
    strength = source.table(f"layer{index}_{part}_strength", np.asarray(layer.plastic.matrices[part].strength))
    return strength("pre"), f"state->layer{index}_{part}_var_w[pre][post]"


def learning(
    source: Source, network: Network, index: int, cell: Cell, layer: Layer, x: Signal, is_held: bool, outputs: Signal
) -> tuple[Lines, Lines, Lines]:
    """What a layer's rule adds to a step: before its ticks, in each, and after them."""
    before, each_tick, after = list[str](), list[str](), list[str]()
    if layer.plastic is None or cell.rule is None:
        return before, each_tick, after

    def mean(name: str, signal: Signal, is_held: bool = False) -> str:
        before.append(source.local("float", name, signal.size))
        before.extend(loop("i", signal.size, [f"{name}[i] = {f'{signal.name}[i]' if is_held else '0.0f'};"]))
        if not is_held:
            each_tick.extend(loop("i", signal.size, [f"{name}[i] += {signal.name}[i];"]))
            after.extend(loop("i", signal.size, [f"{name}[i] = flushed({name}[i] * {literal(1 / network.ticks)});"]))
        return name

    activity, modulator = mean(f"activity{index}", outputs), "0.0f"
    if layer.plastic.modulator is not None:
        weights, bias = map(np.asarray, layer.plastic.modulator)
        weight, total = source.table(f"layer{index}_modulator", weights)("i"), f"modulator{index}"
        after += [f"float {total} = {literal(bias[0])};"]
        after += loop("i", outputs.size, [f"{total} = fused({activity}[i], {weight}, {total});"])
        modulator = f"clipped({total}, -1.0f, 1.0f)"
    for part, synapses in layer.plastic.matrices.items():
        name = f"layer{index}_{part}"
        _define(source, network, name, cell.rule, synapses, layer.matrix(part).shape)
        pre = mean(f"given{index}", x, is_held) if part == "input" else activity
        if part == "readout":
            after += _of_readout(source, cell, layer.matrix(part).shape[1])
        after.append(f"{name}_learn(state, {pre}, {'answer' if part == 'readout' else activity}, {modulator});")
    return before, each_tick, after


def _of_readout(source: Source, cell: Cell, size: int) -> Lines:
    """Fills the array `answer` with the readout as the rule sees it."""
    lines, level = [source.local("float", "answer", size)], "state->readout[i]"
    if not cell.chooses:
        return lines + loop("i", size, [f"answer[i] = clipped({level}, -1.0f, 1.0f);"])
    lines += ["float highest = state->readout[0];", *loop("i", size, [f"if ({level} > highest) highest = {level};"])]
    return lines + loop("i", size, [f"answer[i] = {level} == highest ? 1.0f : 0.0f;"])


def _define(
    source: Source, network: Network, name: str, traced: Cell, synapses: Synapses, shape: tuple[int, int]
) -> None:
    try:
        program = scalar.translate(traced.jaxpr)[0]
    except Unsupported as reason:
        raise UsageError(f"the rule cannot become C: its step {reason}. Use elementwise arithmetic.") from None
    rule = rule_of(network)
    assert rule is not None
    declared, (rows, columns) = rules.state_names(rule), shape
    variables = [
        source.field("float", f"{name}_var_{word}", shape, f"the synapses' {quoted(variable)}", literal(rest))
        + "[pre][post]"
        for word, variable, rest in zip(identifiers(declared), declared, traced.rest, strict=True)
    ]
    read = {step.value for step in program.instructions if step.op == "input"}
    constants = [
        source.table(f"{name}_rule{k}", np.asarray(values))(f"pre * {columns} + post") if k in read else ""
        for k, values in enumerate(synapses.coefficients)
    ]
    pre = "x[pre]"
    if len(constants) + len(variables) in read and (np.asarray(synapses.scale) != 1).any():
        pre = f"flushed(x[pre] * {source.table(f'{name}_pre_scale', np.asarray(synapses.scale))('pre')})"
    inputs = [*constants, *variables, pre, "y[post]", "modulator"]
    body, new = expressions.statements(source, f"{name}_rule", program, inputs, fuses=True, flushes=True)
    body += [f"{variable} = {value};" for variable, value in zip(variables, new, strict=True)]
    source.function(
        "Updates plastic synapses, from the mean activity before them (x) and after them (y) in this step.",
        f"static void {name}_learn({source.state} *state, const float *x, const float *y, float modulator)",
        loop("pre", rows, loop("post", columns, body)),
    )
