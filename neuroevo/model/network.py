"""The settings of a network."""

# ruff: noqa: RUF009 (the defaults that are made by calls are immutable)

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import InitVar, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from neuroevo.base import plugins
from neuroevo.base.errors import UsageError, check_choice, check_count, check_number
from neuroevo.kernels.neurons import MODELS, Neuron

NEURON_SETTINGS = ("tau", "threshold", "tau_synapse", "tau_adapt", "adaptation")
MAX_NEURONS, MAX_LAYERS, MAX_TICKS = 65_536, 32, 10_000


class _DefaultInt(int):
    """A default as an object of its own. Python shares small numbers and literal words, which would hide whether
    `dataclasses.replace(network, ticks=2)` was given the 2 or only passed the default on."""


class _DefaultStr(str):
    """See `_DefaultInt`."""


class LayerSettings(NamedTuple):
    size: int
    neuron: Neuron
    params: dict[str, float]
    recurrence: str
    density: float


@dataclass(frozen=True, kw_only=True)
class Network:
    """An architecture. Settings from `neuron` to `density` take one value, or one for each hidden layer.

    Args:
        hidden: the size of each hidden layer.
        neuron: lif, alif, cuba, relu, or your own as file.py:name.
        recurrence: full, self or none.
        reset: zero or subtract.
        tau: membrane time constant in ms (10).
        threshold: firing threshold (1).
        tau_synapse: cuba's synaptic time constant in ms (5).
        tau_adapt: alif's adaptation time constant in ms (100).
        adaptation: how far a spike raises alif's threshold (0.1).
        density: the share of input and recurrent synapses that exist.
        mask: an .npz file of boolean arrays, named like the weights, that says which synapses exist.
        ticks: network updates for each input step.
        dt: one tick in ms.
        tau_spread: each neuron's time constants start within this factor of their setting.
        readout_tau: the readout's time constant in ms; 0 for no memory.
        encoder: current, rate, latency or delta.
        evolve: the parameters that evolve: weights, input, recurrent, bias, readout, tau, threshold, layer0.tau, ...
        gain: scales all weights into hidden layers.
        readout_gain: scales the readout's weights.
        precision: float32 or bfloat16, for weight matrices.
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
    density: float | Sequence[float] = 1.0
    mask: Path | Mapping[str, np.ndarray] | None = dataclasses.field(default=None, hash=False)
    ticks: int = _DefaultInt(2)
    dt: float = 1.0
    tau_spread: float = 1.0
    readout_tau: float = 2.0
    encoder: str = _DefaultStr("current")
    evolve: Sequence[str] = ("weights", "bias")
    gain: float = 1.0
    readout_gain: float = 1.0
    precision: str = _DefaultStr("float32")
    _original: InitVar["Network | None"] = None  # `dataclasses.replace` passes the network that it copies

    def __new__(cls, _original: "Network | None" = None, **values: Any) -> "Network":
        """Notes which settings were given. A starting policy or the task's tuning fills in the others."""
        self, names = super().__new__(cls), set(values)
        if _original is not None:
            names = {name for name in names if values[name] is not getattr(_original, name)} | set(given(_original))
        vars(self).update(_given=sorted(names), _original=self)
        return self

    def __post_init__(self, _original: "Network | None") -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if isinstance(value, list | tuple):
                object.__setattr__(self, field.name, tuple(value))
            elif field.name in ("hidden", "evolve"):
                object.__setattr__(self, field.name, (value,))
        check_count("the number of layers in network.hidden", len(self.hidden), high=MAX_LAYERS)
        check_count("network.ticks", self.ticks, high=MAX_TICKS)
        for name in ("dt", "gain", "readout_gain"):
            check_number(f"network.{name}", getattr(self, name), strict=True)
        check_number("network.tau_spread", self.tau_spread, low=1, high=1e6)
        check_number("network.readout_tau", self.readout_tau)
        check_choice("network.encoder", self.encoder, ("current", "rate", "latency", "delta"))
        check_choice("network.precision", self.precision, ("float32", "bfloat16"))
        if self.encoder == "latency" and self.ticks < 2:
            raise UsageError("a latency code needs several ticks a step. Raise network.ticks to 4 or more.")
        object.__setattr__(self, "_layers", tuple(self._layer(i) for i in range(len(self.hidden))))

    def _layer(self, index: int) -> LayerSettings:
        def pick(name: str) -> Any:
            value = getattr(self, name)
            if not isinstance(value, tuple):
                return value
            if len(value) not in (1, len(self.hidden)):
                raise UsageError(
                    f"network.{name} has {len(value)} values for {len(self.hidden)} hidden layers. "
                    "Give one value, or one for each layer."
                )
            return value[index % len(value)]

        check_count("network.hidden", self.hidden[index], high=MAX_NEURONS)
        check_choice("network.recurrence", pick("recurrence"), ("full", "self", "none"))
        check_choice("network.reset", pick("reset"), MODELS)
        check_number("network.density", pick("density"), high=1, strict=True)
        neuron = pick("neuron")
        if plugins.is_file(neuron):
            neuron = plugins.find(neuron, "neuron", lambda found: isinstance(found, Neuron))
        if not isinstance(neuron, Neuron):
            check_choice("network.neuron", neuron, MODELS["zero"])
            neuron = MODELS[pick("reset")][neuron]
        params = dict(neuron.params)
        for name in NEURON_SETTINGS:
            if pick(name) is not None:
                check_number(f"network.{name}", pick(name), strict=name != "adaptation")
                if name in params:
                    params[name] = float(pick(name))
        return LayerSettings(int(self.hidden[index]), neuron, params, pick("recurrence"), pick("density"))


def layers(network: Network) -> tuple[LayerSettings, ...]:
    return vars(network)["_layers"]


def given(network: Network) -> dict[str, Any]:
    """The settings that the user passed, to the constructor or to `dataclasses.replace`."""
    return {name: getattr(network, name) for name in vars(network)["_given"]}


def as_dict(network: Network) -> dict[str, Any]:
    """Every setting. Unlike `dataclasses.asdict`, it copies no neuron."""
    return {field.name: getattr(network, field.name) for field in dataclasses.fields(network)}


def parameter_shapes(network: Network, inputs: int, outputs: int) -> dict[str, tuple[int, ...]]:
    """Every parameter's name and shape. Matrices are [pre, post]."""
    shapes: dict[str, tuple[int, ...]] = {}
    width = inputs * (2 if network.encoder == "delta" else 1)
    for i, layer in enumerate(layers(network)):
        shapes[f"layer{i}.input"] = (width, layer.size)
        if layer.recurrence != "none":
            shapes[f"layer{i}.recurrent"] = (layer.size,) * (2 if layer.recurrence == "full" else 1)
        shapes |= {f"layer{i}.{name}": (layer.size,) for name in ("bias", *layer.params)}
        width = layer.size
    return (
        shapes | {"readout.weight": (width, outputs)} | {f"readout.{x}": (outputs,) for x in ("bias", "tau", "offset")}
    )
