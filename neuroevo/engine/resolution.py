"""From settings to an experiment. This is the one place where defaults are decided.

The user's layers of settings, such as a config file and then the flags, are merged first. The `RULES` then fill in the
rest, in their order. Each value keeps its `Source`, and gives way only to a higher one.
"""

import dataclasses
import enum
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np

from neuroevo.base import devices, settings
from neuroevo.base.errors import UsageError
from neuroevo.base.settings import SECTIONS
from neuroevo.engine import (
    backend_choice,
    catalog,
    curriculum,
    descent,
    evaluators,
    firing,
    for_archive,
    for_chip,
    readout,
    trials,
    warm_start,
)
from neuroevo.engine.experiment import Experiment, Options, require_memory
from neuroevo.engine.layers import Layer, Table, is_gradient, make_task, merge, tuning_of, with_tables
from neuroevo.kernels.neurons import MODELS
from neuroevo.model import network as networks
from neuroevo.model.actions import Discrete
from neuroevo.model.genome import Coding
from neuroevo.model.network import NEURON_SETTINGS, Network
from neuroevo.model.policy import Policy
from neuroevo.problems import defaults, supervised
from neuroevo.problems.defaults import REACTING, REMEMBERING
from neuroevo.problems.task import Task, data_set
from neuroevo.search.descent import Descent
from neuroevo.search.strategy import Strategy, takes_columns

GENOME_COPIES = 6  # on each device, at the least: the state before and after, and a candidate
TUNED_WITH = ("open_es", "low_rank_es")  # the strategies that suggestions are made for
AVERAGE = 0.05  # their `average`, which lets a run end well at any time
FEWEST_FOR_TRIAL, FEWEST_FOR_RACE = 100, 300  # generations. In a shorter run, these would take much of the time

Announce = Callable[[str], None]
_answers: weakref.WeakKeyDictionary[Task, dict[str, Table]] = weakref.WeakKeyDictionary()  # of trials


class Source(enum.IntEnum):
    """Where a value comes from, from the weakest to the strongest."""

    DEFAULT = 0  # a rule's suggestion
    TASK = 1  # the task's tuning
    POLICY = 2  # the starting policy, or what a chip makes of it or of the tuning
    USER = 3
    USED = 4  # what the other settings leave of it, such as no firing target where nothing spikes


class Section:
    """The settings of a run, its network or its strategy, each with its source."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self.values: Table = dict(given)
        self.sources = dict.fromkeys(given, Source.USER)

    def set(self, source: Source, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            if source >= self.source(name):
                self.values[name], self.sources[name] = value, source

    def source(self, name: str) -> Source:
        return self.sources.get(name, Source.DEFAULT)

    def only(self, *sources: Source) -> Table:
        return {name: value for name, value in self.values.items() if self.sources[name] in sources}


class Draft:
    """An experiment in the making.

    Attributes:
        tuning: the task's own layer of settings, for the strategy that the user has chosen.
        suggested: the layer that its kind of task suggests, once a rule has asked for it.
        record: the strategy, where it exists only as a Python object and so has no settings.
        tried: the network's settings that trials have found. They replace suggestions.
    """

    def __init__(self, given: Table, tuned: bool, tried: Table) -> None:
        self.task, self.tried = make_task(given["task"]), tried
        self.tuning = tuning_of(self.task, given["strategy"]) if tuned else with_tables({})
        self.tuned, self.suggested = tuned, with_tables({})
        self.record = given["strategy"] if isinstance(given["strategy"], Strategy) else None
        self.of_run = Section({name: value for name, value in given.items() if name not in SECTIONS})
        self.of_network = Section(settings.check("network", Network, given["network"]))
        self.of_strategy = Section({} if self.record else given["strategy"])
        self.start: Policy | None = None
        for rule in RULES:
            rule(self)

    def network(self) -> Network:
        return Network(**self.of_network.values)

    def options(self) -> Options:
        values = {name: value for name, value in self.of_run.values.items() if name != "init"}
        return Options(**settings.check("", Options, values))

    def option(self, name: str) -> Any:
        """One of the options, for a rule that comes before they all fit together."""
        return settings.check("", Options, {name: self.of_run.values.get(name, getattr(Options, name))})[name]

    def is_gradient(self) -> bool:
        own = self.record or self.of_strategy.values
        return is_gradient(own if self.record or "name" in self.of_strategy.values else self.tuning["strategy"])

    def strategy(self) -> Strategy:
        values = dict(self.of_strategy.values)
        return self.record or catalog.strategy(values.pop("name"), **values)


def resolve(*layers: Layer, tuned: bool = True, trying: Announce | None = lambda question: None) -> Experiment:
    """The experiment that the user's `layers` describe. Without `tuned`, the task's tuning plays no part.

    `trying` gets a line before each trial, and one after it. With None, there are none.
    """
    given = merge(*layers)
    draft = Draft(given, tuned, {})
    strategy = draft.strategy()  # a mistake in its settings must not wait for the trials
    if tried := trying and tuned and _by_trials(draft, trying):
        draft = Draft(given | {"task": draft.task}, tuned, tried)
        strategy = draft.strategy()
    task, network, options = draft.task, draft.network(), draft.options()
    for_chip.check(task, network, options)
    start = draft.start and warm_start.fit(draft.start, task, network)
    if isinstance(strategy, Descent):
        _require_gradient(task, network)
    backend = backend_choice.for_run(options.backend, task, network, strategy, start, options.faults)
    return Experiment(task, network, strategy, dataclasses.replace(options, backend=backend), start)


def _require_gradient(task: Task, network: Network) -> None:
    if reason := evaluators.for_task(task).why_no_gradient:
        raise UsageError(f"this task gives no gradient: {reason}. {descent.EVOLVE_INSTEAD}")
    if network.chip is not None:
        raise UsageError("a chip's whole numbers have no gradient. Train without it, then evolve on with --init.")


def _by_trials(draft: Draft, announce: Announce) -> Table:
    """What short searches find for a fresh controller, where nobody has decided it."""
    task, options, actions = draft.task, draft.options(), draft.task.decoding.actions
    decided = {*draft.of_network.only(Source.USER), *draft.tuning["network"]}
    if actions is None or draft.start is not None or draft.is_gradient() or draft.network().chip is not None:
        return {}

    def usual(network: Table) -> Experiment:
        plain = dict.fromkeys(("curriculum", "objectives", "descriptors"))
        machine = {"backend": options.backend, "chunk": options.chunk}
        return resolve({"task": task, "network": network, "strategy": "open_es"}, plain, machine, trying=None)

    def answer(question: str, trial: Callable[[], tuple[Table, str]]) -> Table:
        answers = _answers.setdefault(task, {})
        if question not in answers:
            announce(f"trying first {question}")
            answers[question], verdict = trial()
            announce(f"  {verdict}")
        return answers[question]

    def first_actions() -> Table:
        if isinstance(actions, Discrete) or "readout_gain" in draft.tuning["network"]:
            return {}
        return answer("how large the first actions should be", action_size)

    def action_size() -> tuple[Table, str]:
        gain = trials.first_actions(usual({}))
        return {"readout_gain": gain}, f"a readout_gain of {gain:g} suits them"

    def memory(gain: Table, length: int) -> tuple[Table, str]:
        quick = trials.race(usual(gain | REACTING), length)
        if trials.is_solved(quick):
            return REACTING, "the task is solved without it"
        slow = trials.race(usual(gain | REMEMBERING), length)
        if trials.leads(slow, quick):
            return REMEMBERING, "it does"
        if trials.has_learnt(quick) or trials.leads(quick, slow):
            return REACTING, "it does not"
        return REMEMBERING, "nothing is learnt without it, so it is taken"

    tried = first_actions() if "readout_gain" not in decided and options.generations >= FEWEST_FOR_TRIAL else {}
    has_time = options.generations >= FEWEST_FOR_RACE and (options.minutes or 1) >= 1 and task.simulator is None
    if not has_time or options.goals or decided & {*REMEMBERING, *NEURON_SETTINGS, "dt", "encoder", "plasticity"}:
        return tried
    gain, length = first_actions(), int(np.clip(options.generations // 10, 60, 200))
    return tried | answer(f"whether a long memory helps, for up to {length} generations", lambda: memory(gain, length))


# Rules


def from_the_task(draft: Draft) -> None:
    """Its tuning for the run."""
    draft.of_run.set(Source.TASK, {name: value for name, value in draft.tuning.items() if name not in SECTIONS})


def from_the_policy(draft: Draft) -> None:
    """A starting policy keeps its network and its own firing rate."""
    own = draft.of_network.only(Source.USER)
    draft.start = warm_start.read(draft.of_run.values.get("init"), own)
    if draft.start is not None:
        draft.task = supervised.adapted(draft.task, draft.start, "start")
        draft.of_run.set(Source.POLICY, {"firing_target": None})
        _set_network(draft, Source.POLICY, warm_start.network_settings(draft.start))


def readout_fit(draft: Draft) -> None:
    """A data set's readout is fitted where it may be: if it learns at all, and by the usual loss."""
    given, data = _given_network(draft), data_set(draft.task)
    prunes = any(draft.of_run.values.get(name) not in (None, 0, "none") for name in ("prune", "fan_in", "fan_out"))
    keeps_many = bool(draft.option("objectives") or draft.option("descriptors"))
    reason = readout.why_not(draft.task, given, prunes=prunes, keeps_many=keeps_many)
    learns = {"weights", "readout", "readout.weight"} & set(np.ravel(given.get("evolve", "weights")))
    draft.of_run.set(
        Source.DEFAULT, {"fit_readout": bool(draft.tuned and data and data.usual and learns and not reason)}
    )
    if reason and draft.option("fit_readout"):
        raise UsageError(f"the readout cannot be fitted: {reason}. Set fit_readout to false.")


def from_the_kind_of_task(draft: Draft) -> None:
    """What it suggests for the choices so far. A fresh network takes that, under the task's tuning."""
    if draft.tuned:
        fits = draft.option("fit_readout")
        chosen = defaults.Chosen(_given_network(draft), draft.is_gradient(), fits)
        draft.suggested = with_tables(draft.task._suggest(chosen))
        draft.of_run.set(Source.DEFAULT, {name: x for name, x in draft.suggested.items() if name not in SECTIONS})
    if draft.start is None:
        base = draft.suggested["network"] | draft.tried | draft.tuning["network"]
        if _has_own_neuron(draft.of_network.values.get("neuron", ())):  # which has defaults of its own
            base = {name: value for name, value in base.items() if name not in NEURON_SETTINGS}
        _set_network(draft, Source.TASK, base)


def _given_network(draft: Draft) -> Table:
    tuning = settings.check("network", Network, draft.tuning["network"]) if draft.start is None else {}
    return tuning | draft.of_network.values


def _set_network(draft: Draft, source: Source, base: Table) -> None:
    adapted = for_chip.adapted(base, draft.of_network.only(Source.USER), draft.task)
    draft.of_network.set(source, settings.check("network", Network, adapted))


def plasticity(draft: Draft) -> None:
    """What a rule changes and sees, unless someone has said so. A starting policy without a rule has no say."""
    section, task = draft.of_network, draft.task
    if "plasticity" not in section.values and section.source("plastic") == Source.USER:
        raise UsageError("network.plastic only says where a rule acts. Also give one, as in --network.plasticity hebb.")
    if draft.network().plasticity is None:
        return
    source = Source.POLICY if draft.start is not None and draft.start.network.plasticity is None else Source.DEFAULT
    section.set(source, defaults.for_plasticity(task.decoding.actions, is_data=task.data is not None))
    if task.calibrate is not None and "readout.weight" in networks.plastic_matrices(draft.network()).values():
        raise UsageError(
            "this task scales the readout after the network has run, which would change what a plastic one learns. "
            "Leave readout out of network.plastic, or make the task with calibrate=False."
        )
    if draft.options().prune_until is not None:
        raise UsageError("plasticity would bring back pruned synapses. Do not prune, or set network.plasticity none.")


def neuron_settings(draft: Draft) -> None:
    """Each has the value that the neurons really have, or none if no neuron has such a parameter."""
    network, own = draft.network(), draft.of_network.only(Source.USER)
    used = {name: _neuron_setting(network, name) for name in NEURON_SETTINGS}
    for name in NEURON_SETTINGS:
        if own.get(name) is not None and used[name] is None:
            warnings.warn(f"network.{name} is not used: no neuron of this network has such a parameter.", stacklevel=1)
    draft.of_network.set(Source.USED, used)


def precision(draft: Draft) -> None:
    """Whole numbers where they are faster, if every layer spikes. No accelerator has been seen to get them right."""
    network, task = draft.network(), draft.task
    devices.claim_cores()
    all_spike = len(firing.spiking_layers(network)) == len(network.hidden)
    if jax.default_backend() == "cpu" and all_spike and network.plasticity is None:
        chosen = defaults.precision_for(network, task.inputs, spike_inputs=bool(task.decoding.spikes))
        draft.of_network.set(Source.DEFAULT, {"precision": chosen})


def delays_that_evolve(draft: Draft) -> None:
    """None do where the user has turned delays off, as for an ablation or a chip."""
    network = draft.network()
    if draft.of_network.source("max_delay") != Source.USER or any(networks.max_delays(network)):
        return
    others = tuple(word for word in network.evolve if word.rpartition(".")[2] not in ("delay", "input_delay"))
    if _has_own_neuron(network.neuron) or not others:  # a user's neuron may have a parameter of that name
        return
    if draft.of_network.source("evolve") == Source.USER and len(others) < len(network.evolve):
        warnings.warn("no delay evolves where network.max_delay is 0.", stacklevel=1)
    draft.of_network.set(Source.USED, {"evolve": others})


def archive_settings(draft: Draft) -> None:
    """A run with objectives or descriptors is longer, and nothing else steers it towards one kind of network."""
    section, options = draft.of_run, draft.options()
    if not options.goals:
        return
    if draft.is_gradient():
        raise UsageError("gradient descent follows one loss. For objectives or descriptors, leave --strategy out.")
    if asked := [name for name in section.only(Source.USER) if name in for_archive.REPLACED and getattr(options, name)]:
        raise for_archive.refusal(asked[0])
    section.set(Source.USED, {"firing_target": None, "spike_cost": 0.0, "prune": 0.0, "fan_in": None, "fan_out": None})
    section.set(Source.DEFAULT, for_archive.suggested(draft.task, options))
    kind, length_source = "objectives" if options.objectives else "descriptors", section.source("generations")
    if length_source < section.source(kind):  # that length was meant for a plain run
        section.set(length_source, {"generations": for_archive.LONGER[kind] * options.generations})


def curriculum_settings(draft: Draft) -> None:
    own = draft.of_run.only(Source.USER)
    draft.of_run.set(Source.USED, curriculum.settle(draft.task, draft.options(), own, fresh=draft.start is None))


def strategy_settings(draft: Draft) -> None:
    """A task's settings hold for the strategy that it names, or without a name for any strategy that has them.

    The others follow the size of the network.
    """
    parameters = Coding(draft.network(), draft.task.inputs, draft.task.outputs).size
    require_memory(4 * GENOME_COPIES * parameters)
    for_archive.require_memory(draft.options(), parameters)
    section, tuning = draft.of_strategy, draft.tuning["strategy"]
    if isinstance(tuning, Strategy):
        draft.record, tuning = draft.record or (None if section.values else tuning), {}
    if draft.record:
        return
    # Low-rank noise costs a fraction of full noise where matrices are large.
    usual = "low_rank_es" if draft.tuned and parameters > 2 * defaults.LARGE else "open_es"
    section.set(Source.DEFAULT, {"name": tuning.get("name") or usual})
    name, generations = section.values["name"], draft.options().generations
    known, suggested = settings.describe(catalog.strategy_factory(name)), draft.suggested["strategy"]
    if name != tuning.get("name"):
        tuning = _among(tuning, set(known) & {"population"} if "name" in tuning else known)
    if name in TUNED_WITH and draft.tuned:
        learning_rate = suggested.get("learning_rate", known["learning_rate"].default)
        by_size = defaults.for_size(parameters, generations, learning_rate)
        suggested = {"average": AVERAGE} | suggested | by_size | _among(suggested, ["population"])
    elif name != catalog.GRADIENT:  # a suggestion turns no decay on
        decays = "weight_decay" in known and known["weight_decay"].default
        suggested = _among(suggested, ["population", "weight_decay"] if decays else ["population"])
    section.set(Source.DEFAULT, _among({"horizon": generations} | suggested, known))
    section.set(Source.TASK, tuning)


def archive_strategy(draft: Draft) -> None:
    """A strategy that asks for the columns is told the number of cells. Any other gets the horizon of one searcher."""
    section, options = draft.of_strategy, draft.options()
    if draft.record or not options.goals:
        return
    known = settings.describe(catalog.strategy_factory(section.values["name"]))
    section.set(Source.USED, _among({"cells": options.goals.cells}, known if options.descriptors else ()))
    if not takes_columns(draft.strategy()):
        section.set(Source.TASK, _among({"horizon": for_archive.horizon(options)}, known))
    if options.descriptors and draft.tuned and section.values["name"] in TUNED_WITH:
        section.set(Source.DEFAULT, for_archive.FAR)


def firing_target(draft: Draft) -> None:
    """By default only the strategies that it was tuned with get one. Some others learn much more slowly under it.

    It is strict, and so bears on the choice of champion, only where someone has asked for it.
    """
    network, section = draft.network(), draft.of_run
    was_asked = section.source("firing_target") > Source.DEFAULT and section.values["firing_target"] is not None
    suits = draft.is_gradient() or draft.of_strategy.values.get("name") in TUNED_WITH
    target = firing.default_target(network, spike_inputs=bool(draft.task.decoding.spikes)) if suits else None
    target = target and draft.suggested.get("firing_target", target)
    section.set(Source.DEFAULT, {"firing_target": target, "strict_firing": was_asked})
    if not firing.spiking_layers(network):
        section.set(Source.USED, {"firing_target": None})
    if draft.options().firing_target is None:
        section.set(Source.USED, {"strict_firing": False})


def early_stop(draft: Draft) -> None:
    """Where nobody has said how long a run is to be, and no schedule must reach its end."""
    options, is_open = draft.options(), draft.of_run.source("generations") == Source.DEFAULT
    is_scheduled = options.prune_until is not None or options.curriculum == "schedule" or draft.is_gradient()
    stops = draft.tuned and is_open and not (options.patience or is_scheduled or options.goals)
    draft.of_run.set(Source.DEFAULT, {"stop_early": stops})


RULES: list[Callable[[Draft], None]] = [
    from_the_task,
    from_the_policy,
    readout_fit,
    from_the_kind_of_task,
    plasticity,
    neuron_settings,
    precision,
    delays_that_evolve,
    archive_settings,
    curriculum_settings,
    strategy_settings,
    archive_strategy,
    firing_target,
    early_stop,
]


def _among(values: Mapping[str, Any], names: Iterable[str]) -> Table:
    return {name: value for name, value in values.items() if name in names}


def _has_own_neuron(neurons: Any) -> bool:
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
