"""The one place where settings are merged. Each layer overrides those before it:

    defaults  <  the task's tuning  <  the starting policy's network  <  a config file  <  flags or arguments

The strategy's defaults follow the size of the network that these layers give.
A layer is laid out like a config file. In place of a section's table it may hold a name, a file or a record.
"""

import dataclasses
import functools
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from neuroevo.base import settings
from neuroevo.base.errors import UsageError
from neuroevo.base.settings import SECTIONS
from neuroevo.engine import backend_choice, catalog, curriculum, descent, firing, for_chip, warm_start
from neuroevo.engine.experiment import Experiment, Options, require_memory
from neuroevo.kernels.neurons import MODELS
from neuroevo.model import network as networks
from neuroevo.model.genome import Coding
from neuroevo.model.network import NEURON_SETTINGS, Network
from neuroevo.model.policy import Policy
from neuroevo.problems import scaling
from neuroevo.problems.task import Task
from neuroevo.problems.tuning import precision_for
from neuroevo.search.descent import Descent
from neuroevo.search.strategy import Strategy

Layer = Mapping[str, Any]
Table = dict[str, Any]  # the settings of one section

GENOME_COPIES = 6  # on each device, at the least: the state before and after, and a candidate


def resolve(*layers: Layer, tuned: bool = True) -> Experiment:
    """The experiment that the user's `layers` describe. Without `tuned`, the task's tuning plays no part."""
    given = merge(*layers)
    task = make_task(given["task"])
    tuning = _tuning(task, given["strategy"]) if tuned else _with_tables({})
    own_network = settings.check("network", Network, given["network"])

    options = {name: value for name, value in (tuning | given).items() if name not in SECTIONS}
    start = warm_start.read(options.pop("init", None), own_network)
    network = _network(task, tuning["network"], start, own_network)
    if start is not None and "firing_target" not in given:  # the policy keeps its own rate, as it does all else
        options["firing_target"] = None
    target_was_chosen = "firing_target" in options
    options.setdefault("firing_target", firing.default_target(network, spike_inputs=bool(task.decoding.spikes)))
    chosen = Options(**settings.check("", Options, options))
    chosen = dataclasses.replace(chosen, **curriculum.settle(task, chosen, given, fresh=start is None))
    if not firing.spiking_layers(network):
        chosen = dataclasses.replace(chosen, firing_target=None)

    for_chip.check(task, network, chosen)
    if start is not None:
        start = warm_start.fit(start, task, network)
    parameters = Coding(network, task.inputs, task.outputs).size
    require_memory(4 * GENOME_COPIES * parameters)
    scale = scaling.Scale(parameters, chosen.generations, task._hints if tuned else scaling.UNSCALED)
    strategy = _strategy(tuning["strategy"], given["strategy"], scale)
    if not target_was_chosen and not firing.suits(strategy):
        chosen = dataclasses.replace(chosen, firing_target=None)
    if isinstance(strategy, Descent) and task.simulator is not None:
        raise UsageError(f"this task gives no gradient: its simulator is no JAX function. {descent.EVOLVE_INSTEAD}")
    if network.chip is not None and isinstance(strategy, Descent):
        raise UsageError("a chip's whole numbers have no gradient. Train without it, then evolve on with --init.")
    backend = backend_choice.for_run(chosen.backend, task, network, strategy, start)
    return Experiment(task, network, strategy, dataclasses.replace(chosen, backend=backend), start)


def merge(*layers: Layer) -> Table:
    """The user's layers as one, which has every section."""
    return functools.reduce(_override, map(_with_tables, layers))


def make_task(section: Task | Table) -> Task:
    if isinstance(section, Task):
        return section
    values = dict(section)
    return catalog.task(values.pop("name"), **values)


def _tuning(task: Task, own: Strategy | Table) -> Table:
    """The task's tuning for the user's strategy. Gradient descent has no use for the step sizes of evolution."""
    tuning = _with_tables(task.defaults or {})
    names_one = isinstance(own, Strategy) or "name" in own
    if not _is_gradient(own if names_one else tuning["strategy"]):
        return tuning
    if _is_gradient(tuning["strategy"]):
        return merge(tuning, task.gradient_defaults or {}, {"strategy": tuning["strategy"]})
    return merge(tuning | {"strategy": catalog.GRADIENT}, task.gradient_defaults or {})


def _is_gradient(strategy: Strategy | Table) -> bool:
    return isinstance(strategy, Descent) if isinstance(strategy, Strategy) else strategy.get("name") == catalog.GRADIENT


def _with_tables(layer: Layer) -> Table:
    """The layer with a table for each section, but for a task or strategy that exists only as a Python object."""
    task, network, strategy = (layer.get(section) for section in SECTIONS)
    if isinstance(network, Network):
        network = networks.given(network)
    if isinstance(strategy, Strategy) and strategy._origin is not None:  # it is made again, with the task's tuning
        strategy = {"name": strategy._origin.name, **strategy._origin.given}
    if not isinstance(network, Mapping | None):
        raise UsageError(f"the network must be a ne.Network, but is a {type(network).__name__}.")
    tables = {"task": _table(task, Task), "network": dict(network or {}), "strategy": _table(strategy, Strategy)}
    return {**layer, **tables}


def _table(section: object, record: type) -> Any:
    if isinstance(section, record):
        return section
    if isinstance(section, str | Path):
        return {"name": section}
    if isinstance(section, Mapping | None):
        return dict(section or {})
    kind, found = record.__name__, type(section).__name__
    mend = "If it makes one, call it."
    if record is Task and hasattr(section, "reset") and hasattr(section, "step"):
        mend = "For a simulator, pass ne.simulator(env)."
    raise UsageError(f"the {kind.lower()} must be a ne.{kind}, but is a {found}. {mend}")


def _override(lower: Table, upper: Table) -> Table:
    merged = lower | upper
    for section in SECTIONS:
        below, above = lower[section], upper[section]
        if not (isinstance(below, dict) and isinstance(above, dict)):  # an object has no settings to merge
            merged[section] = above or below
            continue
        if section == "strategy" and _names_another(below, above):
            below = {name: value for name, value in below.items() if name == "population" and not _is_gradient(above)}
        merged[section] = below | above
    return merged


def _names_another(below: Table, above: Table) -> bool:
    """Whether `above` picks another strategy, to which the settings `below` mean nothing. A file may have moved."""
    old = str(below.get("name", catalog.DEFAULT_STRATEGY))
    return Path(str(above.get("name", old))).name != Path(old).name


def _network(task: Task, tuning: Table, start: Policy | None, own: Table) -> Network:
    if start is not None:
        base = warm_start.network_settings(start)
    elif _has_own_neuron(own):  # which has defaults of its own
        base = {name: value for name, value in tuning.items() if name not in NEURON_SETTINGS}
    else:
        base = tuning
    base = for_chip.adapted(base, own, task)
    network = Network(**settings.check("network", Network, base) | own)
    used: Table = {name: _neuron_setting(network, name) for name in NEURON_SETTINGS}
    for name in NEURON_SETTINGS:
        if own.get(name) is not None and used[name] is None:
            warnings.warn(f"network.{name} is not used: no neuron of this network has such a parameter.", stacklevel=1)
    if "precision" not in base | own and len(firing.spiking_layers(network)) == len(network.hidden):
        used["precision"] = precision_for(network, task.inputs, spike_inputs=bool(task.decoding.spikes))
    if "max_delay" in own:
        used["evolve"] = _evolving(network, asked="evolve" in own)
    return dataclasses.replace(network, **used)


def _evolving(network: Network, asked: bool) -> tuple[str, ...]:
    """`network.evolve` without any delays that `max_delay` has turned off, as an ablation or a chip does."""
    others = tuple(word for word in network.evolve if word.rpartition(".")[2] not in ("delay", "input_delay"))
    if any(networks.max_delays(network)) or _has_own_neuron({"neuron": network.neuron}) or not others:
        return tuple(network.evolve)  # a user's neuron may have a parameter of that name
    if asked and len(others) < len(network.evolve):
        warnings.warn("no delay evolves where network.max_delay is 0.", stacklevel=1)
    return others


def _has_own_neuron(network: Table) -> bool:
    neurons = network.get("neuron", ())
    return any(neuron not in MODELS["zero"] for neuron in (neurons if isinstance(neurons, tuple) else [neurons]))


def _neuron_setting(network: Network, name: str) -> float | tuple[float, ...] | None:
    """The value that the neurons really have, which may be their own default. None if none has such a parameter."""
    values = [layer.params.get(name) for layer in networks.layers(network)]
    used = [value for value in values if value is not None]
    if not used:
        return None
    if min(used) <= 0:  # a user's neuron may default to what the setting cannot say
        return getattr(network, name)
    if len(set(used)) == 1:
        return float(used[0])
    return tuple(float(used[0] if value is None else value) for value in values)


def _strategy(tuning: Strategy | Table, own: Strategy | Table, scale: scaling.Scale) -> Strategy:
    """A task's settings hold for the strategy that it names, or without a name for any strategy that has them.

    What neither the task nor the user has set follows the `scale`.
    """
    if isinstance(own, Strategy):
        return own
    if isinstance(tuning, Strategy):
        return _strategy({}, own, scale) if own else tuning
    tuning, own = dict(tuning), dict(own)
    tuned_for = tuning.pop("name", None)
    name = own.pop("name", tuned_for or scaling.strategy_for(scale))
    known = settings.describe(catalog.strategy_factory(name))
    if name != tuned_for:
        transferable = set(known) if tuned_for is None else set(known) & {"population"}
        tuning = {key: value for key, value in tuning.items() if key in transferable}
    horizon = {"horizon": scale.generations} if "horizon" in known else {}
    scaled = {} if name == catalog.GRADIENT else scaling.settings_for(str(name), scale)
    scaled = {key: value for key, value in scaled.items() if key in known}
    if "weight_decay" in scaled and not known["weight_decay"].default:  # a hint turns no decay on
        del scaled["weight_decay"]
    return catalog.strategy(name, **horizon | scaled | tuning | own)
