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
from neuroevo.model.network import chip_of, layers
from neuroevo.model.policy import Policy


def advance(source: Source, policy: Policy, net: Net, encoding: Encoding) -> Lines:
    """The statements of one step, which leave the readout in `state->readout`."""
    if net._line is not None:
        encoding = delayed(source, encoding, np.asarray(net._line.delays))
    once, each_tick, signal = list(encoding.once), list(encoding.each_tick), encoding.signal
    built = layers_for(net, signal.binary)
    for index, (cell, layer) in enumerate(zip(net._cells, built, strict=True)):
        name, size = f"layer{index}", layer.bias.size
        assert layer.input is not None
        weights = synapses.matrix(policy, f"{name}.input", layer.input)
        outputs = Signal(f"state->{name}_out", size, cell.binary)
        source.field(
            outputs.kind, f"{name}_out", (size,), f"the {'spikes' if cell.binary else 'outputs'} of the last tick"
        )
        if cell.accumulator is None:
            synapses.define(source, f"{name}_input", weights, signal, np.asarray(layer.bias))
            once.append(source.local("float", f"drive{index}", size))
            projection = f"{name}_input({signal.name}, drive{index});"
            if each_tick:
                each_tick.append(projection)
            else:  # the input is held through the step
                once.append(projection)
            _layer(source, policy, index, cell, layer, outputs)
            each_tick.append(f"{name}_tick(state, drive{index});")
        else:
            synapses.define_saturating(source, f"{name}_input", weights, signal, *cell.accumulator[1:])
            _saturating_layer(source, policy, cell, layer, signal, outputs)
            each_tick.append(f"{name}_tick(state, {signal.name});")
        signal = outputs
    assert built[-1].readout is not None
    _readout(source, policy, built[-1].readout, signal, net._cells[-1].fuses)
    return [*once, *text.loop("tick", policy.network.ticks, [*each_tick, "readout_tick(state);"])]


def _layer(source: Source, policy: Policy, index: int, cell: Cell, layer: Layer, outputs: Signal) -> None:
    name, size = f"layer{index}", outputs.size
    before, current = list[str](), "drive[i]"
    if layer.recurrent is not None:
        weights = synapses.matrix(policy, f"{name}.recurrent", layer.recurrent)
        if getattr(layer.recurrent, "ndim", 2) == 1:
            weight = weights.weight(source.table(f"{name}_self", weights.values)("i"))
            own = f"{outputs.name}[i]"
            current += f" + ({own} ? {weight} : 0.0f)" if cell.binary else f" + {own} * ({weight})"
        elif weights.values.any():
            synapses.define(source, f"{name}_recurrent", weights, outputs)
            before = [source.local("float", "feedback", size), f"{name}_recurrent({outputs.name}, feedback);"]
            current += " + feedback[i]"

    _neuron(source, policy, index, cell, layer)
    signature = f"static void {name}_tick({source.state} *state, const float *drive)"
    source.function(f"One tick of layer {index}.", signature, [*before, *_update(name, outputs, current)])


def _saturating_layer(source: Source, policy: Policy, cell: Cell, layer: Layer, x: Signal, outputs: Signal) -> None:
    """A chip's one layer, as in `kernels/ordered.py`."""
    assert cell.accumulator is not None and layer.recurrent is not None
    variable, low, high = cell.accumulator
    weights = synapses.matrix(policy, "layer0.recurrent", layer.recurrent)
    synapses.define_saturating(source, "layer0_recurrent", weights, outputs, low, high)
    total = _neuron(source, policy, 0, cell, layer)[variable]
    body = [
        f"layer0_input(x, {total});",
        f"layer0_recurrent({outputs.name}, {total});",
        *_update("layer0", outputs, "0.0f"),
    ]
    signature = f"static void layer0_tick({source.state} *state, const {x.kind} *x)"
    source.function("One tick of the chip: its hidden neurons, and then its outputs.", signature, body)


def _update(name: str, outputs: Signal, current: str) -> Lines:
    output = f"{name}_neuron(state, i, {current})"
    return text.loop("i", outputs.size, [f"{outputs.name}[i] = {f'!is_zero({output})' if outputs.binary else output};"])


def _neuron(source: Source, policy: Policy, index: int, cell: Cell, layer: Layer) -> list[str]:
    """Defines the update of one neuron, and gives the arrays of its state."""
    name, size = f"layer{index}", layer.bias.size
    try:
        program = scalar.translate(cell.jaxpr)[0]
    except Unsupported as reason:
        raise UsageError(
            f"layer {index} cannot become C: its neuron's step {reason}. Write it with elementwise arithmetic."
        ) from None

    model = chip_of(policy.network) or layers(policy.network)[index].neuron
    declared = sorted(model.state, key=lambda variable: variable != "v")
    notes = [f"the neurons' {text.quoted(variable)}" for variable in declared]
    spare = len(cell.rest) - len(declared)
    words = text.identifiers([*declared, *(f"axon{k}" for k in range(spare))])
    variables = [
        source.field("float", f"{name}_var_{word}", (size,), note, literal(rest))
        for word, note, rest in zip(words, notes + ["outputs on their way"] * spare, cell.rest, strict=True)
    ]
    read = {step.value for step in program.instructions if step.op == "input"}
    constants = [
        source.table(f"{name}_constant{k}", np.asarray(values))("i") if k in read else ""
        for k, values in enumerate(layer.coefficients)
    ]
    inputs = [*constants, *(f"{variable}[i]" for variable in variables), "current"]
    body, (*new, output) = expressions.statements(source, name, program, inputs, fuses=True)
    body += [f"{variable}[i] = flushed({value});" for variable, value in zip(variables, new, strict=True)]
    signature = f"static float {name}_neuron({source.state} *state, int i, float current)"
    source.function(
        f"Updates neuron i of layer {index}, and gives its output.", signature, [*body, f"return {output};"]
    )
    return variables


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
