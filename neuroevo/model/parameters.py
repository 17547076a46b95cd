"""The parameter table: for each parameter of a network its shape, its role, and the map from gene to value."""

import enum
import math
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from neuroevo.base.errors import UsageError, check_choice
from neuroevo.kernels import rules
from neuroevo.kernels.axons import DELAY
from neuroevo.kernels.cell import Cell
from neuroevo.kernels.layer import LowRank
from neuroevo.model.inputs import encoded_channels, spike_density, whole_ticks
from neuroevo.model.network import NO_LEAK, LayerSettings, Network, layers, max_delays, plastic_matrices, rule_of

Params = dict[str, Array | LowRank]  # by name, in physical units
Masks = Mapping[str, np.ndarray]  # by a matrix's name: which of its synapses exist

USUAL_RATE = 0.1  # the firing rate that weight scales expect of a layer
RECURRENT_GAIN, BIAS_GAIN = 0.3, 0.4  # against the input's
INPUT_DELAY = "layer0.input_delay"
MODULATOR, MODULATOR_BIAS = "modulator.weight", "modulator.bias"  # parts of a layer
LOG_STEP = 0.5  # one unit of a positive parameter's gene multiplies it by exp(LOG_STEP)


class Role(enum.Enum):
    """What a parameter does."""

    WEIGHT = "weight"  # synapses: a matrix [pre, post], or a vector where each neuron feeds only itself
    BIAS = "bias"
    TIME_CONSTANT = "time constant"
    NEURON = "neuron"  # any other parameter of a neuron, such as its threshold
    DELAY = "delay"  # whole ticks, by which all that an input or a neuron sends is late
    RULE = "rule"  # a plastic matrix's strength and coefficients, and what makes the modulator
    OFFSET = "offset"  # added to the readout. Calibration sets it, and it never evolves


class Map(enum.Enum):
    """How a gene becomes a value."""

    LINEAR = "default + scale * gene"
    POSITIVE = "default * exp(scale * gene)"
    BOUNDED = "tanh(scale * gene)"
    WHOLE = "the whole number from 0 to most that is nearest to most / 2 + scale * gene"


@dataclass(frozen=True)
class Parameter:
    """One row of the table.

    Attributes:
        layer: the index of its hidden layer, or None for the readout.
        part: what its layer calls it: "input", "recurrent", "weight", "bias", "tau", ...
        scale: how far one unit of its gene moves it.
        default: its value where a policy gives none. But for a whole number, that is its value at a gene of zero.
        groups: the words in `network.evolve` that select it, beside its name.
        synapses: how many entries exist, where a mask or a density leaves some out.
        most: the largest value of a whole number.
        source: for weights, the hidden layer whose output they take, or None for the network's input.
    """

    layer: int | None
    part: str
    role: Role
    shape: tuple[int, ...]
    scale: float
    default: float = 0.0
    map: Map = Map.LINEAR
    groups: tuple[str, ...] = ()
    synapses: int | None = None
    most: int = 0
    source: int | None = None

    @property
    def name(self) -> str:
        return name_of(self.layer, self.part)

    @property
    def size(self) -> int:
        """The number of its genes."""
        return math.prod(self.shape) if self.synapses is None else self.synapses

    def value(self, gene: Array) -> Array:
        if self.map is Map.WHOLE:
            return whole_ticks(self.most / 2 + self.scale * gene, self.most)
        if self.map is Map.BOUNDED:
            return jnp.tanh(self.scale * gene)
        if self.map is Map.POSITIVE:
            return self.default * jnp.exp(self.scale * gene)
        if self.default:
            return self.scale * gene + self.default
        return self.scale * gene

    def gene(self, value: Array) -> Array:
        """The inverse of `value`."""
        if self.map is Map.WHOLE:
            return (value - self.most / 2) / self.scale
        if self.map is Map.BOUNDED:
            return jnp.arctanh(jnp.clip(value, -0.9999, 0.9999)) / self.scale
        if self.map is Map.POSITIVE:
            return jnp.log(value / self.default) / self.scale
        return (value - self.default) / self.scale


def formed(values: ArrayLike | LowRank) -> Array:
    """As one float32 array, for what cannot be done to a matrix and its factors apart."""
    if not isinstance(values, LowRank):
        return jnp.asarray(values, jnp.float32)
    return jnp.asarray(values.base) + (values.left[:, :, None] * values.right).sum(1)


def name_of(layer: int | None, part: str) -> str:
    return f"readout.{part}" if layer is None else f"layer{layer}.{part}"


def table(network: Network, inputs: int, outputs: int, masks: Masks | None = None) -> dict[str, Parameter]:
    """Every parameter by name, from the first layer to the readout, and then those of any delays and plasticity.

    `masks`, from `read_masks`, bear on the `scale` and `synapses` of their matrices and on nothing else.
    """
    rows: list[Parameter] = []
    width, activity = encoded_channels(network.encoder, inputs), spike_density(network.encoder, network.ticks)
    for index, layer in enumerate(layers(network)):
        rows += _hidden(network, index, layer, width, activity, masks or {})
        width, activity = layer.size, USUAL_RATE
    rows += _readout(network, width, outputs, masks or {})
    rows += _delays(network, encoded_channels(network.encoder, inputs))
    rows += list(_plasticity(network, {row.name: row for row in rows}))
    return {row.name: row for row in rows}


def weight_rows(network: Network, inputs: int, outputs: int) -> list[Parameter]:
    """The rows of the table that are synapses."""
    return [row for row in table(network, inputs, outputs).values() if row.role is Role.WEIGHT]


def _hidden(
    network: Network, index: int, layer: LayerSettings, width: int, activity: float, masks: Masks
) -> Iterator[Parameter]:
    # The white-noise current that spreads a leaky membrane by one threshold.
    tau = layer.params.get("tau", 0)
    if tau >= NO_LEAK:  # its noise would never level off, and its weights could not move
        tau = 100 * network.dt
    leak = math.sqrt(-math.expm1(-2 * network.dt / tau)) if tau > 0 else 0.5
    current = network.gain * leak * (abs(layer.params.get("threshold", 1.0)) or 1.0)

    sources = {"input": index - 1 if index else None, "recurrent": index}

    def weights(part: str, shape: tuple[int, ...], current: float) -> Parameter:
        return Parameter(index, part, Role.WEIGHT, shape, current, groups=("weights", part), source=sources[part])

    yield _per_synapse(weights("input", (width, layer.size), current), activity, layer.density, masks)
    if layer.recurrence != "none":
        shape = (layer.size, layer.size) if layer.recurrence == "full" else (layer.size,)
        if "threshold" in layer.params:
            yield _per_synapse(weights("recurrent", shape, RECURRENT_GAIN * current), USUAL_RATE, layer.density, masks)
        else:  # with no spike to cap its output, a loop gain above 1 would overflow
            loop = _per_synapse(weights("recurrent", shape, 0.5), 1.0, layer.density, masks)
            yield replace(loop, map=Map.BOUNDED) if layer.recurrence == "self" else loop
    yield Parameter(index, "bias", Role.BIAS, (layer.size,), BIAS_GAIN * current, groups=("bias",))
    for part, default in layer.params.items():
        role = Role.TIME_CONSTANT if part in layer.time_constants else Role.NEURON
        yield _around(default, index, part, role, (layer.size,), (part,))


def _around(
    default: float, layer: int | None, part: str, role: Role, shape: tuple[int, ...], groups: tuple[str, ...]
) -> Parameter:
    """A parameter of a neuron or a rule, which stays positive if its default is."""
    if default > 0:
        return Parameter(layer, part, role, shape, LOG_STEP, default, Map.POSITIVE, groups)
    return Parameter(layer, part, role, shape, LOG_STEP * (-default or 1), default, Map.LINEAR, groups)


def _readout(network: Network, width: int, outputs: int, masks: Masks) -> Iterator[Parameter]:
    leak = -math.expm1(-network.dt / network.readout_tau) if network.readout_tau else 1
    current = network.readout_gain * leak
    groups, last = ("weights", "readout"), len(network.hidden) - 1
    weights = Parameter(None, "weight", Role.WEIGHT, (width, outputs), current, groups=groups, source=last)
    yield _per_synapse(weights, USUAL_RATE, 1.0, masks)
    yield Parameter(None, "bias", Role.BIAS, (outputs,), BIAS_GAIN * current, groups=("bias", "readout"))
    yield Parameter(None, "tau", Role.TIME_CONSTANT, (outputs,), LOG_STEP, network.readout_tau, Map.POSITIVE)
    yield Parameter(None, "offset", Role.OFFSET, (outputs,), 1.0)


def _delays(network: Network, channels: int) -> Iterator[Parameter]:
    def row(index: int, part: str, size: int, most: int) -> Parameter:
        deviation = (most + 1) / math.sqrt(12)  # of delays that are spread evenly
        return Parameter(index, part, Role.DELAY, (size,), deviation, map=Map.WHOLE, groups=(DELAY,), most=most)

    of_inputs, *of_layers = max_delays(network)
    if of_inputs:
        yield row(0, "input_delay", channels, of_inputs)
    for index, (layer, most) in enumerate(zip(layers(network), of_layers, strict=True)):
        if most and {DELAY, "input_delay"} & set(layer.params):
            raise UsageError("network.max_delay needs the names `delay` and `input_delay`. Rename the neuron's own.")
        if most:
            yield row(index, DELAY, layer.size, most)


def traced_rule(network: Network) -> Cell | None:
    rule = rule_of(network)
    return None if rule is None else rules.trace(rule, network.ticks * network.dt)


def _plasticity(network: Network, rows: Mapping[str, Parameter]) -> Iterator[Parameter]:
    """A rule's coefficients evolve with the weights that they change."""
    rule, traced, modulated = rule_of(network), traced_rule(network), dict[int, tuple[str, ...]]()
    for (index, _), name in plastic_matrices(network).items():
        assert rule is not None and traced is not None
        matrix = rows[name]
        groups = (*matrix.groups, "plasticity")
        for part, default in {rules.STRENGTH: matrix.scale, **rule.params}.items():
            is_shared = part in (rules.STRENGTH, *rule.shared) or network.coefficients == "shared"
            shape = (1,) if is_shared else matrix.shape
            yield _around(default, matrix.layer, f"{matrix.part}.{part}", Role.RULE, shape, groups)
        if rules.is_modulated(traced):
            modulated[index] = groups + modulated.get(index, ())
    for index, groups in modulated.items():
        size = network.hidden[index]
        yield Parameter(index, MODULATOR, Role.RULE, (size,), 0.5 / math.sqrt(size * USUAL_RATE), groups=groups)
        yield Parameter(index, MODULATOR_BIAS, Role.RULE, (1,), 0.5, groups=groups)


def _per_synapse(weights: Parameter, activity: float, density: float, masks: Masks) -> Parameter:
    """Shares `weights.scale`, the deviation of a neuron's current, among the synapses that reach the neuron.

    `activity` is the mean square of what each of them carries.
    """
    if weights.name in masks:
        weights = replace(weights, synapses=int(masks[weights.name].sum()))
    elif density < 1 and len(weights.shape) == 2:
        weights = replace(weights, synapses=max(1, round(density * weights.size)))
    fan_in = max(weights.size / weights.shape[-1], 1)
    return replace(weights, scale=weights.scale / math.sqrt(fan_in * activity))


def read_masks(network: Network, inputs: int, outputs: int) -> Masks:
    """`network.mask` as boolean arrays, checked against the shapes of the weights."""
    given = _read_file(network.mask) if isinstance(network.mask, str | Path) else network.mask or {}
    shapes = {row.name: row.shape for row in weight_rows(network, inputs, outputs) if len(row.shape) == 2}
    for name, mask in given.items():
        check_choice("weight in network.mask", name, shapes)
        if name in plastic_matrices(network).values():
            raise UsageError(f"plasticity would bring back what the mask of {name} leaves out. Change network.plastic.")
        if mask.shape != shapes[name]:
            raise UsageError(f"the mask of {name} must be [pre, post] = {list(shapes[name])}, not {list(mask.shape)}.")
    return given


def _read_file(path: str | Path) -> Masks:
    try:
        with np.load(path, allow_pickle=False) as file:
            return {name: array != 0 for name, array in file.items()}
    except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise UsageError(f"cannot read network.mask {path}: {error}. Save it with numpy.savez.") from None
