"""A step's ticks, through the hidden layers and the readout: the contract of `kernels/layer.py` in C.

A product with a matrix reads only the rows of the neurons that fired, in ascending order.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from neuroevo.base.errors import UsageError
from neuroevo.formats.c import expressions, plasticity
from neuroevo.formats.c.encoder import Encoding, delayed
from neuroevo.formats.c.source import Lines, Signal, Source, Table, block, identifiers, literal, loop, quoted, table
from neuroevo.kernels import scalar
from neuroevo.kernels.cell import Cell
from neuroevo.kernels.layer import Layer, Quantised, Unsupported, Weights
from neuroevo.model import precision
from neuroevo.model.net import Net, layers_for
from neuroevo.model.network import chip_of, layers
from neuroevo.model.policy import Policy

NAN = literal(np.nan)
WORTH_LISTING = 16  # bytes that a list of synapses must save, to pay for its longer code


def advance(source: Source, policy: Policy, net: Net, encoding: Encoding) -> Lines:
    """The statements of one step, which leave the readout in `state->readout`."""
    if net._line is not None:
        encoding = delayed(source, encoding, np.asarray(net._line.delays))
    once, each_tick, signal = list(encoding.once), list(encoding.each_tick), encoding.signal
    built, last = layers_for(net, signal.binary), list[str]()
    for index, (cell, layer) in enumerate(zip(net._cells, built, strict=True)):
        name, size = f"layer{index}", layer.bias.size
        assert layer.input is not None
        weights = _matrix(policy, f"{name}.input", layer.input, plasticity.change(source, index, layer, "input"))
        is_held = not each_tick
        outputs = Signal(f"state->{name}_out", size, cell.binary, cell.binary or bool(policy.network.chip))
        source.field(
            outputs.kind, f"{name}_out", (size,), f"the {'spikes' if cell.binary else 'outputs'} of the last tick"
        )
        if cell.accumulator is None:
            _product(source, f"{name}_input", weights, signal, np.asarray(layer.bias))
            once.append(source.local("float", f"drive{index}", size))
            projection = weights.call(f"{name}_input", signal.name, f"drive{index}")
            (once if is_held else each_tick).append(projection)
            _layer(source, policy, index, cell, layer, outputs)
            each_tick.append(f"{name}_tick(state, drive{index});")
        else:
            _saturating_product(source, f"{name}_input", weights, signal, *cell.accumulator[1:])
            _saturating_layer(source, policy, cell, layer, signal, outputs)
            each_tick.append(f"{name}_tick(state, {signal.name});")
        added = plasticity.learning(source, policy.network, index, cell, layer, signal, is_held, outputs)
        for lines, more in zip((once, each_tick, last), added, strict=True):
            lines += more
        signal = outputs
    _readout(source, policy, built[-1], signal, net._cells[-1].fuses)
    return [*once, *loop("tick", policy.network.ticks, [*each_tick, "readout_tick(state);"]), *last]


def _layer(source: Source, policy: Policy, index: int, cell: Cell, layer: Layer, outputs: Signal) -> None:
    name, size = f"layer{index}", outputs.size
    before, current, after = list[str](), "drive[i]", list[str]()
    if layer.recurrent is not None:
        change = plasticity.change(source, index, layer, "recurrent")
        weights = _matrix(policy, f"{name}.recurrent", layer.recurrent, change)
        if getattr(layer.recurrent, "ndim", 2) == 1:
            weight = weights.weight(source.table(f"{name}_self", weights.values)("i"))
            own = f"{outputs.name}[i]"
            current += f" + ({own} ? {weight} : 0.0f)" if cell.binary else f" + {own} * ({weight})"
        elif change:  # the last spikes of a step meet the weights that they were fired under
            _product(source, f"{name}_recurrent", weights, outputs)
            feedback = source.field("float", f"{name}_feedback", (size,), "the current that those outputs give")
            after = [weights.call(f"{name}_recurrent", outputs.name, feedback)]
            current += f" + {feedback}[i]"
        elif weights.values.any() or not outputs.finite:
            _product(source, f"{name}_recurrent", weights, outputs)
            before = [source.local("float", "feedback", size), f"{name}_recurrent({outputs.name}, feedback);"]
            current += " + feedback[i]"

    _neuron(source, policy, index, cell, layer, outputs)
    signature = f"static void {name}_tick({source.state} *state, const float *drive)"
    source.function(f"One tick of layer {index}.", signature, [*before, *_update(name, outputs, current), *after])


def _saturating_layer(source: Source, policy: Policy, cell: Cell, layer: Layer, x: Signal, outputs: Signal) -> None:
    """A chip's one layer, as in `kernels.xla.run_in_order`."""
    assert cell.accumulator is not None and layer.recurrent is not None
    variable, low, high = cell.accumulator
    weights = _matrix(policy, "layer0.recurrent", layer.recurrent)
    _saturating_product(source, "layer0_recurrent", weights, outputs, low, high)
    total = _neuron(source, policy, 0, cell, layer, outputs)[variable]
    body = [
        f"layer0_input(x, {total});",
        f"layer0_recurrent({outputs.name}, {total});",
        *_update("layer0", outputs, "0.0f"),
    ]
    signature = f"static void layer0_tick({source.state} *state, const {x.kind} *x)"
    source.function("One tick of the chip: its hidden neurons, and then its outputs.", signature, body)


def _update(name: str, outputs: Signal, current: str) -> Lines:
    output = f"{name}_neuron(state, i, {current})"
    return loop("i", outputs.size, [f"{outputs.name}[i] = {f'!is_zero({output})' if outputs.binary else output};"])


def _neuron(source: Source, policy: Policy, index: int, cell: Cell, layer: Layer, outputs: Signal) -> list[str]:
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
    notes = [f"the neurons' {quoted(variable)}" for variable in declared]
    spare = len(cell.rest) - len(declared)
    words = identifiers([*declared, *(f"axon{k}" for k in range(spare))])
    variables = [
        source.field("float", f"{name}_var_{word}", (size,), note, literal(rest))
        for word, note, rest in zip(words, notes + ["outputs on their way"] * spare, cell.rest, strict=True)
    ]
    read = {step.value for step in program.instructions if step.op == "input"}
    constants = [
        source.table(f"{name}_constant{k}", np.asarray(values))("i") if k in read else ""
        for k, values in enumerate(layer.coefficients)
    ]
    flushes = not outputs.finite  # a spike does not show so small a difference, and a graded output does
    inputs = [*constants, *(f"{variable}[i]" for variable in variables), "flushed(current)" if flushes else "current"]
    body, (*new, output) = expressions.statements(source, name, program, inputs, fuses=True, flushes=flushes)
    body += [f"{variable}[i] = flushed({value});" for variable, value in zip(variables, new, strict=True)]
    signature = f"static float {name}_neuron({source.state} *state, Index i, float current)"
    source.function(
        f"Updates neuron i of layer {index}, and gives its output.", signature, [*body, f"return {output};"]
    )
    return variables


def _readout(source: Source, policy: Policy, layer: Layer, spikes: Signal, fuses: bool) -> None:
    size, readout = policy.outputs, layer.readout
    assert readout is not None
    change = plasticity.change(source, len(policy.network.hidden) - 1, layer, "readout")
    weights = _matrix(policy, "readout.weight", readout.weight, change)
    _product(source, "readout_input", weights, spikes, np.asarray(readout.bias))
    level = source.field("float", "readout", (size,), "before its offset") + "[i]"
    decay = source.table("readout_decay", np.asarray(readout.decay))("i")
    leaked = f"fused({decay}, {level}, drive[i])" if fuses else f"flushed(flushed({decay} * {level}) + drive[i])"
    body = [source.local("float", "drive", size), weights.call("readout_input", spikes.name, "drive")]
    body += loop("i", size, [f"{level} = {leaked};"])
    source.function("One tick of the leaky readout.", f"static void readout_tick({source.state} *state)", body)


class Matrix(NamedTuple):
    """The weights `values * step * rows[:, None]`, multiplied in that order."""

    values: np.ndarray  # [pre, post]: whole numbers if there is a step, and else float32
    step: np.float32 | None = None
    rows: np.ndarray | None = None
    whole_sums: bool = False  # whether the step multiplies each sum, and not each weight
    change: tuple[str, str] | None = None  # see `plasticity.change`

    def call(self, name: str, x: str, y: str) -> str:
        """The statement that calls its `_product`."""
        return f"{name}({'state, ' if self.change else ''}{x}, {y});"

    def weight(self, value: str) -> str:
        """The C of a weight before its row's factor, from that of its stored value."""
        if self.change:
            return f"fused({', '.join(self.change)}, {value})"
        return value if self.step is None or self.whole_sums else f"(float){value} * {literal(self.step)}"


def _matrix(policy: Policy, name: str, weights: Weights, change: tuple[str, str] | None = None) -> Matrix:
    """The built net's `weights` for the parameter `name`. Where it holds an integer matrix as floats, this does not."""
    if isinstance(weights, Quantised):
        return Matrix(np.asarray(weights.integers), np.float32(weights.scale), whole_sums=True)
    floats = np.atleast_2d(np.asarray(weights, np.float32))
    if policy.network.chip is not None:
        return _shifted(floats)
    if precision.is_integer(policy.network.precision):
        whole, step = precision.grid(policy.params, name, policy.network.precision)
        whole = whole.reshape(floats.shape)
        if np.array_equal(whole * step, floats):
            return Matrix(whole, step)
        if len(whole) == policy.inputs and np.array_equal(whole * step * policy.scale[:, None], floats):
            return Matrix(whole, step, policy.scale)
    return Matrix(floats, change=change)


def _shifted(floats: np.ndarray) -> Matrix:
    """A chip's weights are small whole numbers times a power of two."""
    whole = floats.astype(np.int64)
    step = int(np.gcd.reduce(whole, axis=None))
    return Matrix(whole // step, np.float32(step)) if step and (whole == floats).all() else Matrix(floats)


def _saturating_product(source: Source, name: str, weights: Matrix, events: Signal, low: float, high: float) -> None:
    """Defines `name(x, y)`, which adds `x @ weights` to y one event at a time, and keeps each sum within the bounds."""

    def add(post: str, weight: str) -> str:
        return f"y[{post}] = clipped(y[{post}] + (float)x[pre] * ({weight}), {literal(low)}, {literal(high)});"

    body = _rows(source, name, weights, events, add) if weights.values.any() else []
    note = f"y += x W, saturating at each event. W has {np.count_nonzero(weights.values)} synapses."
    source.function(note, f"static void {name}(const {events.kind} *x, float *y)", body)


def _product(source: Source, name: str, weights: Matrix, events: Signal, bias: np.ndarray | None = None) -> None:
    """Defines `name(x, y)`, which sets y to `x @ weights + bias`."""
    pre, post = weights.values.shape
    synapses = pre * post if weights.change else np.count_nonzero(weights.values)
    result = "y[i]"
    if not synapses and events.finite:
        body, result = [], "0.0f"
    elif weights.whole_sums:
        largest = int(np.abs(weights.values.astype(np.int64)).sum(0).max())
        kind = "int16_t" if largest < 2**15 else "int32_t"
        body = [source.local(kind, "sum", post), *loop("i", post, ["sum[i] = 0;"])]
        body += _rows(source, name, weights, events, lambda post, weight: f"sum[{post}] += {weight};")
        assert weights.step is not None
        result = f"(float)sum[i] * {literal(weights.step)}"
    else:
        update = "y[{0}] += {1};" if events.binary else "y[{0}] = fused(x[pre], {1}, y[{0}]);"
        body = [*loop("i", post, ["y[i] = 0.0f;"]), *_rows(source, name, weights, events, update.format)]
    if bias is not None and bias.any():
        result += f" + {source.table(f'{name}_bias', bias)('i')}"
    if result != "y[i]":
        body += loop("i", post, [f"y[i] = {result};"])
    formula = "x W" if bias is None else "x W + bias"
    note = f"y = {formula}, where W is {pre} by {post} and has {synapses} synapses."
    state = f"const {source.state} *state, " if weights.change else ""
    source.function(note, f"static void {name}({state}const {events.kind} *x, float *y)", body)


def _rows(source: Source, name: str, weights: Matrix, events: Signal, add: Callable[[str, str], str]) -> Lines:
    """Adds the row of each event, from the whole matrix or from a list of its synapses, whichever is smaller."""
    values, (pre, post) = weights.values, weights.values.shape
    factor = "" if weights.rows is None else f" * {source.table(f'{name}_scale', weights.rows)('pre')}"
    whole = table(f"{name}_weights", values)
    listed = _listed(name, values) if whole.size and not weights.change else [whole]
    if sum(part.size for part in listed) + WORTH_LISTING <= whole.size:
        start, target, value = map(source.add, listed)
        body = [f"Index post = {target('k')};", add("post", weights.weight(value("k")) + factor)]
        row = loop("k", f"(Index){start('pre + 1')}", body, start=start("pre"))
        if not events.finite:  # as in the policy, infinity times a weight of zero is NaN
            absent = [f"if (k < (Index){start('pre + 1')} && {target('k')} == post) k++;", f"else y[post] = {NAN};"]
            row += block("if (!is_finite(x[pre]))", [f"Index k = {start('pre')};", *loop("post", post, absent)])
    else:
        value = source.add(whole)
        row = loop("post", post, [add("post", weights.weight(value(f"pre * {post} + post")) + factor)])
    silent = "!x[pre]" if events.binary else "is_zero(x[pre])"
    return loop("pre", pre, [f"if ({silent}) continue;", *row])


def _listed(name: str, values: np.ndarray) -> list[Table]:
    """Where each row's synapses start, and the target and weight of each."""
    return [
        table(f"{name}_starts", np.cumsum([0, *np.count_nonzero(values, axis=1)])),
        table(f"{name}_targets", np.nonzero(values)[1]),
        table(f"{name}_weights", values[values != 0]),
    ]
