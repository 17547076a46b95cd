"""The settings of each hidden layer, from those of a network, which may give one value for all layers."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from neuroevo.base import plugins
from neuroevo.base.errors import UsageError, check_choice, check_count, check_number
from neuroevo.kernels.neurons import MODELS, Neuron

NEURON_SETTINGS = ("tau", "threshold", "tau_synapse", "tau_adapt", "adaptation")
PER_LAYER = ("neuron", "recurrence", "reset", *NEURON_SETTINGS, "density")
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
        """A neuron declares a time constant by a name that begins with "tau"."""
        return [name for name in self.params if name.startswith("tau")]


def each_layer(network: Settings) -> tuple[Settings, ...]:
    """For each layer, its "size" and its value of each setting in PER_LAYER, checked. It runs no file.

    A "neuron" is a record, a built-in one's name, or "file.py:name" with a full path.
    """
    count = len(network["hidden"])
    check_count("the number of layers in network.hidden", count, high=MAX_LAYERS)
    columns = {"size": network["hidden"]} | {name: _one_each(name, network[name], count) for name in PER_LAYER}
    return tuple(_checked({name: values[index] for name, values in columns.items()}) for index in range(count))


def _one_each(name: str, value: object, count: int) -> tuple[object, ...]:
    values = value if isinstance(value, tuple) else (value,)
    if len(values) == 1:
        return values * count
    if len(values) != count:
        raise UsageError(
            f"network.{name} has {len(values)} values for {count} hidden layers. Give one value, or one for each layer."
        )
    return values


def _checked(layer: dict[str, Any]) -> Settings:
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


def load(layer: Settings) -> LayerSettings:
    """One result of `each_layer`, with its neuron's record. It runs the file of a user's neuron."""
    neuron = layer["neuron"]
    if plugins.is_file(neuron):
        neuron = plugins.find(neuron, "neuron", lambda found: isinstance(found, Neuron))
    elif not isinstance(neuron, Neuron):
        neuron = MODELS[layer["reset"]][neuron]
    given = {name: float(layer[name]) for name in NEURON_SETTINGS if name in neuron.params and layer[name] is not None}
    return LayerSettings(layer["size"], neuron, dict(neuron.params) | given, layer["recurrence"], layer["density"])
