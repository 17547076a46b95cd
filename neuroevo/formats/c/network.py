"""A step's ticks, through the hidden layers and the readout: the contract of `kernels/layer.py` in C."""

import numpy as np

from neuroevo.base.errors import UsageError
from neuroevo.formats.c import expressions, synapses, text
from neuroevo.formats.c.encoder import Encoding, delayed
from neuroevo.formats.c.source import Signal, Source
from neuroevo.formats.c.text import Lines, literal
from neuroevo.kernels import scalar
from neuroevo.kernels.cell import Cell
from neuroevo.kernels.layer import Layer, Readout, Unsupported
from neuroevo.model.net import Net, layers_for
from neuroevo.model.network import layers
from neuroevo.model.policy import Policy


def advance(source: Source, policy: Policy, net: Net, encoding: Encoding) -> Lines:
    """The statements of one step, which leave the readout in `state->readout`."""
    if net._line is not None:
        encoding = delayed(source, encoding, np.asarray(net._line.delays))
    once, each_tick, signal = list(encoding.once), list(encoding.each_tick), encoding.signal
    built = layers_for(net, signal.binary)
    for index, (cell, layer) in enumerate(zip(net._cells, built, strict=True)):
        name = f"layer{index}"
        assert layer.input is not None
        weights = synapses.matrix(policy, f"{name}.input", layer.input)
        synapses.define(source, f"{name}_input", weights, signal, np.asarray(layer.bias))
        once.append(source.local("float", f"drive{index}", layer.bias.size))
        (each_tick or once).append(f"{name}_input({signal.name}, drive{index});")  # a held input is projected once
        signal = _layer(source, policy, index, cell, layer)
        each_tick.append(f"{name}_tick(state, drive{index});")
    assert built[-1].readout is not None
    _readout(source, policy, built[-1].readout, signal, net._cells[-1].fuses)
    return [*once, *text.loop("tick", policy.network.ticks, [*each_tick, "readout_tick(state);"])]


def _layer(source: Source, policy: Policy, index: int, cell: Cell, layer: Layer) -> Signal:
    """Defines the layer's tick, and gives its outputs."""
    name, size = f"layer{index}", layer.bias.size
    outputs = Signal(f"state->{name}_out", size, cell.binary)
    source.field(outputs.kind, f"{name}_out", (size,), f"the {'spikes' if cell.binary else 'outputs'} of the last tick")
    before, current = list[str](), "drive[i]"
    if layer.recurrent is not None:
        weights = synapses.matrix(policy, f"{name}.recurrent", layer.recurrent)
        if len(np.shape(policy.params[f"{name}.recurrent"])) == 1:
            weight = weights.weight(source.table(f"{name}_self", weights.values)("i"))
            own = f"{outputs.name}[i]"
            current += f" + ({own} ? {weight} : 0.0f)" if cell.binary else f" + {own} * ({weight})"
        elif weights.values.any():
            synapses.define(source, f"{name}_recurrent", weights, outputs)
            before = [source.local("float", "feedback", size), f"{name}_recurrent({outputs.name}, feedback);"]
            current += " + feedback[i]"

    _neuron(source, policy, index, cell, layer)
    fired = f"!is_zero({name}_neuron(state, i, {current}))" if cell.binary else f"{name}_neuron(state, i, {current})"
    body = [*before, *text.loop("i", size, [f"{outputs.name}[i] = {fired};"])]
    source.function(
        f"One tick of layer {index}.", f"static void {name}_tick({source.state} *state, const float *drive)", body
    )
    return outputs


def _neuron(source: Source, policy: Policy, index: int, cell: Cell, layer: Layer) -> None:
    name, size = f"layer{index}", layer.bias.size
    try:
        program = scalar.translate(cell.jaxpr)[0]
    except Unsupported as reason:
        raise UsageError(
            f"layer {index} cannot become C: its neuron's step {reason}. Write it with elementwise arithmetic."
        ) from None

    declared = sorted(layers(policy.network)[index].neuron.state, key=lambda variable: variable != "v")
    notes = [f"the neurons' {text.quoted(variable)}" for variable in declared]
    spare = len(cell.rest) - len(declared)
    words = text.identifiers([*declared, *(f"axon{k}" for k in range(spare))])
    variables = [
        source.field("float", f"{name}_var_{word}", (size,), note, literal(rest)) + "[i]"
        for word, note, rest in zip(words, notes + ["outputs on their way"] * spare, cell.rest, strict=True)
    ]
    read = {step.value for step in program.instructions if step.op == "input"}
    constants = [
        source.table(f"{name}_constant{k}", np.asarray(values))("i") if k in read else ""
        for k, values in enumerate(layer.coefficients)
    ]
    inputs = [*constants, *variables, "current"]
    body, (*new, output) = expressions.statements(source, name, program, inputs, fuses=True)
    body += [f"{variable} = flushed({value});" for variable, value in zip(variables, new, strict=True)]
    signature = f"static float {name}_neuron({source.state} *state, int i, float current)"
    source.function(
        f"Updates neuron i of layer {index}, and gives its output.", signature, [*body, f"return {output};"]
    )


def _readout(source: Source, policy: Policy, readout: Readout, spikes: Signal, fuses: bool) -> None:
    size = policy.outputs
    weights = synapses.matrix(policy, "readout.weight", readout.weight)
    synapses.define(source, "readout_input", weights, spikes, np.asarray(readout.bias))
    level = source.field("float", "readout", (size,), "before its offset") + "[i]"
    decay = source.table("readout_decay", np.asarray(readout.decay))("i")
    leaked = f"flushed(fused({decay}, {level}, drive[i]))" if fuses else f"flushed({decay} * {level}) + drive[i]"
    body = [source.local("float", "drive", size), f"readout_input({spikes.name}, drive);"]
    body += text.loop("i", size, [f"{level} = {leaked};"])
    source.function("One tick of the leaky readout.", f"static void readout_tick({source.state} *state)", body)
