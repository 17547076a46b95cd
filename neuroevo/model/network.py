"""The settings of a network."""

# ruff: noqa: RUF009 (the defaults that are made by calls are immutable)
import dataclasses
import functools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import InitVar, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from neuroevo.base import plugins
from neuroevo.base.errors import UsageError, check_choice, check_count, check_number
from neuroevo.kernels.neurons import MODELS, Neuron
from neuroevo.kernels.rules import RULES, Rule
from neuroevo.model.chip import STAND_IN, Chip
from neuroevo.model.precision import PRECISIONS
from neuroevo.model.xylo import XYLO

NEURON_SETTINGS = ("tau", "threshold", "tau_synapse", "tau_adapt", "adaptation", "period")
PER_LAYER = ("neuron", "recurrence", "reset", *NEURON_SETTINGS, "density")
CODE = ("neuron", "chip", "plasticity")  # the settings that may be a user's code
PARTS = ("input", "recurrent", "readout")  # the kinds of matrix
MAX_NEURONS, MAX_LAYERS = 65_536, 32

Settings = Mapping[str, Any]


class LayerSettings(NamedTuple):
    """One hidden layer. `params` has the value that each of its neuron's parameters starts from."""

    size: int
    neuron: Neuron
    params: dict[str, float]
    recurrence: str
    density: float

    @property
    def time_constants(self) -> list[str]:
        """A neuron declares a time constant by a name that begins with "tau". The period of `rf` is one too."""
        resonates = any(self.neuron is models["rf"] for models in MODELS.values())
        return [name for name in self.params if name.startswith("tau") or (resonates and name == "period")]


def _each_layer(network: Settings) -> tuple[Settings, ...]:
    """For each layer, its "size" and its value of each setting in PER_LAYER, checked. It runs no file.

    A "neuron" is a record, a built-in one's name, or "file.py:name" with a full path.
    """
    count = len(network["hidden"])
    check_count("the number of layers in network.hidden", count, high=MAX_LAYERS)
    columns = {"size": network["hidden"]} | {name: _one_each(name, network[name], count) for name in PER_LAYER}
    return tuple(_checked_layer({name: values[index] for name, values in columns.items()}) for index in range(count))


def _one_each(name: str, value: object, count: int) -> tuple[object, ...]:
    values = value if isinstance(value, tuple) else (value,)
    if len(values) == 1:
        return values * count
    if len(values) != count:
        raise UsageError(
            f"network.{name} has {len(values)} values for {count} hidden layers. Give one value, or one for each layer."
        )
    return values


def _checked_layer(layer: dict[str, Any]) -> Settings:
    check_count("network.hidden", layer["size"], high=MAX_NEURONS)
    check_choice("network.recurrence", layer["recurrence"], ("full", "self", "none"))
    check_choice("network.reset", layer["reset"], MODELS)
    check_number("network.density", layer["density"], high=1, strict=True)
    for name in NEURON_SETTINGS:
        if layer[name] is not None:
            check_number(f"network.{name}", layer[name], strict=name != "adaptation")
    if plugins.is_file(layer["neuron"]):
        return layer | {"neuron": plugins.existing(layer["neuron"], "neuron")}
    if not isinstance(layer["neuron"], Neuron):
        check_choice("network.neuron", layer["neuron"], MODELS["zero"])
    return layer


def _load_layer(layer: Settings) -> LayerSettings:
    """One result of `each_layer`, with its neuron's record. It runs the file of a user's neuron."""
    neuron = layer["neuron"]
    if plugins.is_file(neuron):
        neuron = plugins.find(neuron, "neuron", lambda found: isinstance(found, Neuron))
    elif not isinstance(neuron, Neuron):
        neuron = MODELS[layer["reset"]][neuron]
    given = {name: float(layer[name]) for name in NEURON_SETTINGS if name in neuron.params and layer[name] is not None}
    return LayerSettings(layer["size"], neuron, dict(neuron.params) | given, layer["recurrence"], layer["density"])


CHIPS = {"xylo": XYLO}
MAX_TICKS, MAX_DELAY = 10_000, 255
NO_LEAK = 1e9  # ms: the time constant of a neuron that loses nothing


class _DefaultInt(int):
    """A default as an object of its own. Python shares small numbers and literal words, which would hide whether
    `dataclasses.replace(network, ticks=2)` was given the 2 or only passed the default on."""


class _DefaultStr(str):
    """See `_DefaultInt`."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Network:
    """An architecture. Settings from `neuron` to `density` take one value, or one for each hidden layer.

    Args:
        hidden: the size of each hidden layer.
        neuron: lif, alif, cuba, rf, relu, li, or your own as file.py:name.
        recurrence: full, self or none.
        reset: zero, subtract, or late, which subtracts after the next tick's decay.
        tau: membrane time constant in ms (10).
        threshold: firing threshold (1).
        tau_synapse: cuba's synaptic time constant in ms (5).
        tau_adapt: alif's adaptation time constant in ms (100).
        adaptation: how far a spike raises alif's threshold (0.1).
        period: of rf's oscillation, in ms (14).
        density: the share of input and recurrent synapses that exist.
        mask: an .npz file of boolean arrays, named like the weights, that says which synapses exist.
        ticks: network updates for each input step.
        dt: one tick in ms.
        tau_spread: each neuron's time constants start within this factor of their setting.
        readout_tau: the readout's time constant in ms; 0 for no memory.
        encoder: current, rate, latency, delta or count.
        max_delay: the longest axonal delay in ticks. One value, or one for the inputs and then one for each layer.
        input_scale: analog inputs are scaled by the deviation of each channel, or by a shared one, as for pixels.
        evolve: what evolves: weights, input, recurrent, bias, readout, tau, threshold, delay, layer0.tau, ...
        plasticity: the rule by which synapses change during an episode: hebb, stdp, modulated, or your own as
            file.py:name.
        plastic: the matrices that the rule changes: input, recurrent, readout, layer1.input, ...
        coefficients: the rule's coefficients evolve for each synapse, or are shared by a whole matrix.
        readout_post: what the rule sees of an output: its value, or as a choice whether it is the largest.
        gain: scales all weights into hidden layers.
        readout_gain: scales the readout's weights.
        precision: of the weights: float32, bfloat16, or int8, int7, ... int2 with one scale for each matrix.
        chip: compute as this chip does, within its limits: xylo, or your own as file.py:name.
    """

    hidden: Sequence[int] = (64,)
    neuron: str | Neuron | Sequence[str | Neuron] = _DefaultStr("lif")
    recurrence: str | Sequence[str] = _DefaultStr("full")
    reset: str | Sequence[str] = _DefaultStr("zero")
    tau: float | Sequence[float] | None = None
    threshold: float | Sequence[float] | None = None
    tau_synapse: float | Sequence[float] | None = None
    tau_adapt: float | Sequence[float] | None = None
    adaptation: float | Sequence[float] | None = None
    period: float | Sequence[float] | None = None
    density: float | Sequence[float] = 1.0
    mask: Path | Mapping[str, np.ndarray] | None = None
    ticks: int = _DefaultInt(2)
    dt: float = 1.0
    tau_spread: float = 1.0
    readout_tau: float = 2.0
    encoder: str = _DefaultStr("current")
    max_delay: int | Sequence[int] = _DefaultInt(0)
    input_scale: str = _DefaultStr("each")
    evolve: Sequence[str] = ("weights", "bias")
    plasticity: str | Rule | None = None
    plastic: Sequence[str] = ("readout",)
    coefficients: str = _DefaultStr("each")
    readout_post: str = _DefaultStr("value")
    gain: float = 1.0
    readout_gain: float = 1.0
    precision: str = _DefaultStr("float32")
    chip: str | Chip | None = None
    _original: InitVar["Network | None"] = None  # `dataclasses.replace` passes the network that it copies

    def __new__(cls, *unnamed: object, _original: "Network | None" = None, **values: Any) -> "Network":
        """Notes which settings were given. A starting policy or the task's tuning fills in the others."""
        if unnamed:
            raise TypeError("a Network takes its settings by name, as in Network(hidden=(64,)).")
        self, names = super().__new__(cls), set(values)
        if _original is not None:
            changed = {name for name in names if values[name] is not getattr(_original, name, None)}
            names = changed | set(given(_original))
        vars(self).update(_given=sorted(names), _original=self)
        return self

    def __post_init__(self, _original: "Network | None") -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if isinstance(value, np.ndarray | np.generic):
                value = value.tolist()
            if isinstance(value, list | tuple):
                value = tuple(item.item() if isinstance(item, np.generic) else item for item in value)
            elif field.name in ("hidden", "evolve", "plastic"):
                value = (value,)
            object.__setattr__(self, field.name, value)
        object.__setattr__(self, "mask", _own_mask(self.mask))
        if self.chip is not None:
            for name, value in (STAND_IN | {"precision": "int8"}).items():
                if isinstance(getattr(self, name), _DefaultStr):
                    object.__setattr__(self, name, value)
        hidden = _each_layer(as_dict(self))
        chip = None if self.chip is None else self._checked_chip(self.chip, hidden)
        check_count("network.ticks", self.ticks, high=MAX_TICKS)
        for name in ("dt", "gain", "readout_gain"):
            check_number(f"network.{name}", getattr(self, name), strict=True)
        check_number("network.tau_spread", self.tau_spread, low=1, high=1e6)
        check_number("network.readout_tau", self.readout_tau)
        check_choice("network.encoder", self.encoder, ("current", "rate", "latency", "delta", "count"))
        check_choice("network.input_scale", self.input_scale, ("each", "shared"))
        check_choice("network.precision", self.precision, PRECISIONS)
        if self.encoder == "latency" and self.ticks < 2:
            raise UsageError("a latency code needs several ticks a step. Raise network.ticks to 4 or more.")
        for longest in max_delays(self):
            check_count("network.max_delay", longest, low=0, high=MAX_DELAY)
        rule = self._checked_rule(hidden)
        code = (*(layer["neuron"] for layer in hidden), chip, rule)
        sources = tuple(plugins.locate(str(part))[0].read_bytes() for part in code if plugins.is_file(part))
        vars(self).update(_hidden=hidden, _chip=chip, _rule=rule, _code=(code, sources))

    def __getstate__(self) -> dict[str, Any]:
        """For pickle and copy: without the cached properties, which hold code that is loaded again."""
        cached = [name for name, value in vars(Network).items() if isinstance(value, functools.cached_property)]
        return {name: value for name, value in vars(self).items() if name not in cached}

    def __eq__(self, other: object) -> bool:
        return self._identity == other._identity if isinstance(other, Network) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._identity)

    @functools.cached_property
    def _identity(self) -> tuple[Hashable, ...]:
        """The settings, with masks and the files of neurons, chips and rules by their content."""
        values = as_dict(self) | dict.fromkeys(CODE, vars(self)["_code"])
        if isinstance(self.mask, Mapping):
            values["mask"] = frozenset((name, x.shape, np.packbits(x).tobytes()) for name, x in self.mask.items())
        return tuple(values.values())

    def _checked_chip(self, chip: str | Chip, hidden: Sequence[Mapping[str, Any]]) -> str | Chip:
        """A record, a built-in chip's name, or "file.py:name" with a full path. It runs no file."""
        for name, value in STAND_IN.items():
            if any(layer[name] != value for layer in hidden):
                raise UsageError(f"a chip has its own neuron, so network.{name} can only be {value}. Leave it out.")
        if any(max_delays(self)):
            raise UsageError("a chip's network has no delays. Set network.max_delay to 0.")
        if plugins.is_file(chip):
            return plugins.existing(str(chip), "chip")
        if not isinstance(chip, Chip):
            check_choice("network.chip", chip, CHIPS)
        return chip

    def _checked_rule(self, hidden: Sequence[Settings]) -> str | Rule | None:
        """Like `_checked_chip`. Masks are checked when they are read."""
        check_choice("network.coefficients", self.coefficients, ("each", "shared"))
        check_choice("network.readout_post", self.readout_post, ("value", "choice"))
        if self.plasticity == "none":
            object.__setattr__(self, "plasticity", None)
        if self.plasticity is None:
            return None
        if self.chip is not None:
            raise UsageError("a chip's synapses do not change. Leave out network.chip, or set network.plasticity none.")
        if self.precision != "float32":
            raise UsageError(
                f"weights that change cannot be rounded to {self.precision}. "
                "Set network.precision to float32, or network.plasticity to none."
            )
        for index, part in _plastic_matrices(self.plastic, hidden):
            if part != "readout" and hidden[index]["density"] < 1:
                raise UsageError(
                    f"plasticity would bring back the synapses that network.density leaves out of layer{index}.{part}. "
                    "Set network.plastic to readout, or the density to 1."
                )
        if plugins.is_file(self.plasticity):
            return plugins.existing(str(self.plasticity), "rule")
        if not isinstance(self.plasticity, Rule):
            check_choice("network.plasticity", self.plasticity, RULES)
        return self.plasticity

    @functools.cached_property
    def _loaded_rule(self) -> Rule | None:
        rule = vars(self)["_rule"]
        if plugins.is_file(rule):
            return plugins.find(rule, "rule", lambda found: isinstance(found, Rule))
        return RULES.get(rule, rule)

    @functools.cached_property
    def _loaded_chip(self) -> Chip | None:
        chip = vars(self)["_chip"]
        if plugins.is_file(chip):
            return plugins.find(chip, "chip", lambda found: isinstance(found, Chip))
        return CHIPS.get(chip, chip)

    @functools.cached_property
    def _layers(self) -> tuple[LayerSettings, ...]:
        return tuple(map(_load_layer, vars(self)["_hidden"]))


def _plastic_matrices(words: Sequence[str], hidden: Sequence[Settings]) -> dict[tuple[int, str], str]:
    names = {(i, "input"): f"layer{i}.input" for i in range(len(hidden))}
    names |= {(i, "recurrent"): f"layer{i}.recurrent" for i, x in enumerate(hidden) if x["recurrence"] == "full"}
    names[len(hidden) - 1, "readout"] = "readout.weight"
    for word in words:
        check_choice("matrix in network.plastic", word, [*PARTS, *names.values()])
    if "recurrent" in words and not any(part == "recurrent" for _, part in names):
        raise UsageError("network.plastic has recurrent, but no layer has a recurrent matrix. Set recurrence to full.")
    if not words:
        raise UsageError(f"network.plastic is empty. Name the matrices that change: {', '.join(PARTS)}.")
    return {place: name for place, name in names.items() if name in words or place[1] in words}


def _own_mask(mask: object) -> str | Path | dict[str, np.ndarray] | None:
    """Arrays are copied, so that a later change to the user's cannot change the record."""
    if mask is None or isinstance(mask, str | Path):
        return mask
    if not isinstance(mask, Mapping):
        raise UsageError("network.mask must be an .npz file or a dict of arrays, such as {'layer0.input': mask}.")
    return {name: np.asarray(array) != 0 for name, array in mask.items()}


def layers(network: Network) -> tuple[LayerSettings, ...]:
    """The hidden layers. The first call runs the file of a user's neuron."""
    return network._layers


def chip_of(network: Network) -> Chip | None:
    """The first call runs the file of a user's chip."""
    return network._loaded_chip


def rule_of(network: Network) -> Rule | None:
    """The first call runs the file of a user's rule."""
    return network._loaded_rule


def plastic_matrices(network: Network) -> dict[tuple[int, str], str]:
    """The name of each, by the layer whose kernel runs it and by its kind, which is one of PARTS."""
    return {} if network.plasticity is None else _plastic_matrices(network.plastic, vars(network)["_hidden"])


def max_delays(network: Network) -> tuple[int, ...]:
    """The longest delay of the inputs, and then of each hidden layer. Where it is 0, there are none."""
    longest = network.max_delay if isinstance(network.max_delay, Sequence) else (network.max_delay,)
    if len(longest) not in (1, len(network.hidden) + 1):
        raise UsageError(
            f"network.max_delay has {len(longest)} values. Give one, or {len(network.hidden) + 1}: "
            "one for the inputs and then one for each hidden layer."
        )
    return tuple(longest) * (len(network.hidden) + 1) if len(longest) == 1 else tuple(longest)


def given(network: Network) -> dict[str, Any]:
    """The settings that the user passed, to the constructor or to `dataclasses.replace`."""
    return {name: getattr(network, name) for name in vars(network)["_given"]}


def as_dict(network: Network) -> dict[str, Any]:
    """Every setting. Unlike `dataclasses.asdict`, it copies no neuron."""
    return {field.name: getattr(network, field.name) for field in dataclasses.fields(network)}
