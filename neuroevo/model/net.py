"""The network that a task sees and calls, and how it is built from parameters in physical units."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from neuroevo import kernels
from neuroevo.base.errors import UsageError
from neuroevo.kernels import axons, cell, layer, rules, surrogate
from neuroevo.kernels.layer import Layer, LowRank, Plastic, Readout, Synapses, Weights
from neuroevo.model import chip as chips
from neuroevo.model import fit, lowering, precision
from neuroevo.model import inputs as front
from neuroevo.model.decoding import Decoding
from neuroevo.model.network import Network, chip_of, layers, max_delays, plastic_matrices, rule_of
from neuroevo.model.parameters import INPUT_DELAY, MODULATOR, MODULATOR_BIAS, formed, name_of, traced_rule

MANY_CHANNELS = 32  # from here on, it pays to share the projection of a single step


class Activity(NamedTuple):
    """What a network did. A free-form fitness returns it as its "activity" metric, with any leading axes."""

    counts: tuple[Array, ...]  # spikes of each layer, [N]
    steps: Array
    inputs: front.Moments
    input_events: Array  # for each row of the first layer's weights, how many spikes or analog values reached it


@jax.tree_util.register_static
@dataclass(frozen=True)
class Joined:
    """The sizes of the hidden layers, where a chip runs them and then the outputs as one layer."""

    sizes: tuple[int, ...]


def by_layer(joined: Joined | None, arrays: tuple[Array, ...]) -> tuple[Array, ...]:
    """From an array `[..., N]` for each layer that the kernels run, to one for each hidden layer."""
    if joined is None:
        return arrays
    return tuple(jnp.split(arrays[0], list(itertools.accumulate(joined.sizes)), -1)[:-1])


class NetState(NamedTuple):
    """What a net carries from step to step."""

    layers: tuple[layer.State, ...]
    encoder: front.EncoderState
    steps: Array
    inputs: front.Moments
    input_events: Array
    past: Array | None = None  # of the inputs' delay line
    joined: Joined | None = None

    @property
    def activity(self) -> Activity:
        counts = by_layer(self.joined, tuple(state.counts for state in self.layers))
        return Activity(counts, self.steps, self.inputs, self.input_events)


class Output(NamedTuple):
    """A net's response to a sequence. `spikes` and `voltage` are None unless they were recorded."""

    readout: Array  # [T, O]
    counts: tuple[Array, ...]  # for each layer, [N]
    activity: Activity
    spikes: tuple[Array, ...] | None  # for each layer, [T * ticks, N]
    voltage: tuple[Array, ...] | None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Net:
    """One network, as a pytree. Use `jax.vmap` for several examples or episodes."""

    # Users are handed this record, so the underscores hide its fields from them. The package itself reads them.
    _layers: tuple[Layer, ...]
    _spike_input: Weights | None  # in an integer network, the first layer's weights for an input that is boolean
    _shift: Array  # [inputs]; the net sees `(x - shift) * scale`
    _scale: Array
    _offset: Array | None  # [outputs], added to the readout
    _cells: tuple[cell.Cell, ...] = field(metadata={"static": True})  # one for each of `_layers`
    _ticks: int = field(metadata={"static": True})
    _encoder: str = field(metadata={"static": True})
    _backend: str = field(metadata={"static": True})
    # Set where a policy is scored on a task whose own decoding differs. The task then reads the net by this one.
    _decoding: Decoding | None = field(default=None, metadata={"static": True})
    _level: Array | None = None  # of a curriculum, at which the task is to judge this net. None is the full level
    _line: front.InputLine | None = None  # where the inputs have delays
    _joined: Joined | None = None  # on a chip

    def __call__(
        self, x: ArrayLike, *, length: ArrayLike | None = None, key: Array | None = None, record: bool = False
    ) -> Output:
        """Runs the sequence x `[T, inputs]` from rest. Steps from `length` on are padding, and read out zero."""
        return advance(self, self.reset(key), self._check(x, 2), length, record, shared=True)[1]

    def reset(self, key: Array | None = None) -> NetState:
        """The state at rest. `key` seeds the rate encoder."""
        size = self._shift.size
        states = tuple(map(layer.rest, self._cells, self._layers))
        encoder = front.encoder_state(self._encoder, size, key)
        events = jnp.zeros(front.encoded_channels(self._encoder, size), jnp.float32)
        past = None if self._line is None else self._line.rest()
        return NetState(states, encoder, jnp.float32(0), front.no_moments(size), events, past, self._joined)

    def step(self, state: NetState, x: ArrayLike, *, active: ArrayLike = True) -> tuple[NetState, Array]:
        """One step, from x `[inputs]` to a readout `[outputs]`. It is skipped, and costs nothing, unless `active`."""
        after, output = advance(self, state, self._check(x, 1)[None], active, False)
        if self._encoder == "delta":  # its level must not follow an input that no neuron has seen
            assert after.encoder is not None and state.encoder is not None
            after = after._replace(encoder=jnp.where(active, after.encoder, state.encoder))
        return after, output.readout[0]

    def encode(self, x: ArrayLike, *, key: Array | None = None) -> Array:
        """What the encoder gives in each tick of the sequence x `[T, inputs]`, as `[T * ticks, channels]`."""
        x = self._check(x, 2)
        start, valid = self.reset(key).encoder, jnp.ones(len(x), bool)
        sent = front.sense(self._encoder, self._ticks, self._shift, self._scale, start, x, valid).x
        return jnp.repeat(sent, self._ticks // sent.shape[1], 1).reshape(-1, sent.shape[2])

    def _check(self, x: ArrayLike, rank: int) -> Array:
        x = jnp.asarray(x)
        if x.ndim != rank or x.shape[-1] != self._shift.size or not x.size:
            call, shape = ("net(x)", f"[T, {self._shift.size}]") if rank == 2 else ("net.step", f"[{self._shift.size}]")
            raise UsageError(
                f"{call} takes an input of shape {shape}, but got {list(x.shape)}. "
                "Check the task's `inputs`, and use jax.vmap for a batch."
            )
        return x if x.dtype == bool else x.astype(jnp.float32)


def is_exact(net: Net) -> bool:
    """Whether no rounding is left to a compiler's choice, as in an integer network."""
    return not net._cells[0].fuses


def layers_for(net: Net, boolean: bool) -> tuple[Layer, ...]:
    """The layers, for a first input that is boolean or is not."""
    if not boolean or net._spike_input is None:
        return net._layers
    return net._layers[0]._replace(input=net._spike_input), *net._layers[1:]


def advance(
    net: Net, state: NetState, x: Array, length: ArrayLike | None, record: bool, *, shared: bool = False
) -> tuple[NetState, Output]:
    """Runs the first `length` steps of x `[T, inputs]`, float32 or boolean, from `state`.

    `shared` says that x is a whole example, which candidates are likely to share, and no step of a closed loop.
    """
    steps = len(x)
    # The minimum also turns lengths that `vmap` took from a NumPy array into JAX's, which the kernels' rules need.
    length = jnp.minimum(jnp.asarray(steps if length is None else length).astype(jnp.int32), steps)
    valid = jnp.arange(steps) < length
    if net._joined is not None:
        fit.check_input(net._encoder, x.dtype == bool)
    x, encoder, seen, events = front.sense(
        net._encoder, net._ticks, net._shift, net._scale, state.encoder, x, valid, is_exact(net)
    )
    past, undelayed = state.past, None
    if net._line is not None:
        undelayed = net._line.undelayed(past, x)
        past, x = net._line.run(past, x, jnp.clip(length, 0, steps))

    projects_ahead = steps > 1 or (shared and x.shape[-1] >= MANY_CHANNELS)
    states, traces = list[layer.State](), list[layer.Trace]()
    for index, (weights, before) in enumerate(zip(layers_for(net, x.dtype == bool), state.layers, strict=True)):
        before, drive = surrogate.truncated(before, net._cells[index], state.steps), None
        if index == 0 and projects_ahead and isinstance(weights.input, LowRank):
            # Outside the time loop the base's projection depends on no candidate, so it is computed once for all.
            base, left, right = weights.input
            drive, x = kernels.project(net._backend, x, base), kernels.project(net._backend, x, left)
            weights = weights._replace(input=right)
        spec = layer.Spec(net._cells[index], net._ticks, spikes=record or weights.readout is None, voltage=record)
        given = layer.Inputs(x, drive, length, undelayed=undelayed if index == 0 and drive is None else None)
        after, trace = kernels.run(net._backend, spec, weights, before, given)
        x = trace.spikes  # type: ignore[assignment]
        if record:
            trace = trace._replace(spikes=axons.as_fired(spec.cell, weights, after, x, length))
        states.append(axons.count_as_fired(spec.cell, before, after))
        traces.append(trace)

    steps_so_far = state.steps + valid.sum(dtype=jnp.float32)
    seen, events = front.merge(state.inputs, seen), state.input_events + events
    state = NetState(tuple(states), encoder, steps_so_far, seen, events, past, net._joined)
    spikes = voltage = None
    if record:
        spikes = _by_tick(net, [trace.spikes for trace in traces])
        voltage = _by_tick(net, [trace.voltage for trace in traces])
    readout = traces[-1].readout
    assert readout is not None
    if net._offset is not None:
        readout = jnp.where(valid[:, None], readout + net._offset, 0.0)
    return state, Output(readout, state.activity.counts, state.activity, spikes, voltage)


def _by_tick(net: Net, recorded: list[Array | None]) -> tuple[Array, ...]:
    """From the kernels' `[T, K, N]` to `[T * K, N]` for each hidden layer."""
    return by_layer(net._joined, tuple(x.reshape(-1, x.shape[-1]) for x in recorded if x is not None))


def differentiable(net: Net) -> Net:
    """The same net, with delay lines that a gradient can pass. They are slower, and have another state."""
    return replace(net, _cells=tuple(map(axons.unpacked, net._cells)))


def for_training(net: Net, slope: Array, truncation: int | None) -> Net:
    """The `differentiable` net, with this slope of the surrogate gradient, and cut after every `truncation` steps."""
    cells = tuple(surrogate.for_training(each, truncation) for each in differentiable(net)._cells)
    layers = tuple(x._replace(coefficients=(jnp.full_like(x.bias, slope), *x.coefficients)) for x in net._layers)
    return replace(net, _layers=layers, _cells=cells)


def cells_of(network: Network) -> tuple[cell.Cell, ...]:
    """What the kernels run for each layer."""
    if chip := chip_of(network):
        return (chips.traced(chip, network.dt),)
    cells = [cell.trace(settings.neuron, network.dt) for settings in layers(network)]
    if precision.is_integer(network.precision):
        cells = [traced.unfused for traced in cells]
    for index in {index for index, _ in plastic_matrices(network)}:
        cells[index] = replace(cells[index], rule=traced_rule(network), chooses=network.readout_post == "choice")
    return tuple(map(axons.delayed, cells, max_delays(network)[1:]))


def sizes_of(network: Network, outputs: int) -> tuple[int, ...]:
    """The size of each layer that the kernels run."""
    return tuple(network.hidden) if network.chip is None else (sum(network.hidden) + outputs,)


def build(
    network: Network, params: Mapping[str, ArrayLike | LowRank], shift: ArrayLike, scale: ArrayLike, *, backend: str
) -> Net:
    """A net from parameters in physical units. For a gradient with respect to them, see `differentiable`.

    Args:
        network: the architecture.
        params: all that the parameter table lists. "readout.offset" may be left out where it is zero.
        shift: `[inputs]`; the net sees `(x - shift) * scale`.
        scale: `[inputs]`.
        backend: a back end's name, and not "auto".
    """
    values = jax.tree.map(lambda x: jnp.asarray(x, jnp.float32), dict(params))
    shift, scale = jnp.asarray(shift, jnp.float32), jnp.asarray(scale, jnp.float32)
    cells = cells_of(network)
    spike_input = line = joined = None
    if chip := chip_of(network):
        built: tuple[Layer, ...] = (lowering.as_layer(chip, lowering.circuit(network, values, scale), network.dt),)
        joined = Joined(tuple(network.hidden))
    else:
        built, spike_input = _build_layers(network, cells, values, scale)
    built, spike_input = kernels.pack(backend, (built, spike_input))
    if longest := max_delays(network)[0]:
        line = front.InputLine(front.whole_ticks(values[INPUT_DELAY], longest), longest, network.ticks, network.encoder)
    return Net(
        _layers=built,
        _spike_input=spike_input,
        _shift=shift,
        _scale=scale,
        _offset=values.get("readout.offset"),
        _cells=cells,
        _ticks=network.ticks,
        _encoder=network.encoder,
        _backend=backend,
        _line=line,
        _joined=joined,
    )


def _build_layers(
    network: Network, cells: tuple[cell.Cell, ...], values: Mapping[str, Array], scale: Array
) -> tuple[tuple[Layer, ...], Weights | None]:
    """The layers, and in an integer network the first one's weights for an input that is boolean."""

    def matrix(name: str, *, spikes: bool, rows: Array | None = None) -> Weights:
        peak = values.get(name + precision.PEAK)
        weights = formed(values[name]) if name in plastic_matrices(network).values() else values[name]
        return precision.for_kernels(weights, network.precision, spikes=spikes, rows=rows, peak=peak)

    tau = values["readout.tau"]
    decay = jnp.where(tau > 0, jnp.exp(-network.dt / jnp.where(tau > 0, tau, 1.0)), 0.0)
    readout = Readout(matrix("readout.weight", spikes=cells[-1].binary), values["readout.bias"], decay)
    # The scale goes into the weights, so that spikes stay boolean.
    rows = scale if network.encoder == "current" else None
    first = matrix("layer0.input", spikes=False, rows=rows)
    built = []
    for i, (settings, longest) in enumerate(zip(layers(network), max_delays(network)[1:], strict=True)):
        own = {name: values[name_of(i, name)] for name in settings.params}
        if longest:
            own[axons.DELAY] = front.whole_ticks(values[name_of(i, axons.DELAY)], longest)
        built.append(
            Layer(
                matrix(f"layer{i}.input", spikes=cells[i - 1].binary) if i else first,
                None if settings.recurrence == "none" else matrix(f"layer{i}.recurrent", spikes=cells[i].binary),
                values[f"layer{i}.bias"],
                cells[i].coefficients(own, settings.size),
                readout if i == len(cells) - 1 else None,
                _plastic(network, i, cells[i], values, None if i else rows),
            )
        )
    if not precision.is_integer(network.precision):
        return tuple(built), None
    return tuple(built), matrix("layer0.input", spikes=True, rows=rows)


def _plastic(
    network: Network, index: int, own: cell.Cell, values: Mapping[str, Array], rows: Array | None
) -> Plastic | None:
    """What a layer's rule needs. `rows` is the normalisation that has gone into its input weights."""
    rule, matrices = rule_of(network), {}
    if rule is None or own.rule is None:
        return None
    for (at, part), name in plastic_matrices(network).items():
        if at == index:
            shape = formed(values[name]).shape
            scale = rows if part == "input" and rows is not None else jnp.ones(shape[0], jnp.float32)
            coefficients = rules.coefficients(own.rule, {key: values[f"{name}.{key}"] for key in rule.params}, shape)
            matrices[part] = Synapses(values[f"{name}.{rules.STRENGTH}"] * scale, scale, coefficients)
    if not rules.is_modulated(own.rule):
        return Plastic(matrices, None)
    return Plastic(matrices, (values[name_of(index, MODULATOR)], values[name_of(index, MODULATOR_BIAS)]))
