"""The choice of champion. It sees validation scores alone, and nothing of how a policy was learnt."""

import math
from typing import NamedTuple

from neuroevo.engine import pruning
from neuroevo.engine.experiment import Experiment
from neuroevo.engine.scoring import Score
from neuroevo.model.policy import Policy

OVER_TARGET = 1.2  # a centre fires a little otherwise than its population, which is what the target steers


class Entry(NamedTuple):
    """A policy that was validated."""

    policy: Policy
    generation: int
    validation: Score
    value: float  # the validation score less the spike cost
    sparse_enough: bool = True  # whether it has lost all the synapses that the run is to prune


class Champion(NamedTuple):
    entry: Entry
    best_value: float  # of all entries. On a data set, the champion's own may be a little lower
    best_generation: int


def enter(experiment: Experiment, policy: Policy, generation: int, validation: Score) -> Entry:
    value = validation - experiment.options.spike_cost * (validation.firing_rate or 0.0)
    return Entry(policy, generation, validation, value, pruning.is_finished(experiment, policy))


def choose(experiment: Experiment, champion: Champion | None, entry: Entry) -> Champion:
    """The later entry wins unless an earlier one was better.

    On a data set it must have been better by a standard error: among many looks at a few examples, one is lucky.
    A champion that fires well over the firing target gives way to any entry that does not.
    Where a run prunes, only entries that are sparse enough compete. Until there is one, the latest stands in.
    """
    if champion is None or not champion.entry.sparse_enough:
        return Champion(entry, entry.value, entry.generation)
    if not entry.sparse_enough:
        return champion
    if not math.isfinite(champion.best_value):
        return Champion(entry, entry.value, entry.generation)
    if not math.isfinite(entry.value):
        return champion
    if entry.value > champion.best_value or (
        _too_busy(experiment, champion.entry) and not _too_busy(experiment, entry)
    ):
        return Champion(entry, entry.value, entry.generation)
    margin = 0.0 if experiment.task.data is None else entry.validation.stderr or 0.0
    if entry.value + margin + 1e-9 >= champion.best_value:
        return champion._replace(entry=entry)
    return champion


def _too_busy(experiment: Experiment, entry: Entry) -> bool:
    target, rate = experiment.options.firing_target, entry.validation.firing_rate
    return target is not None and rate is not None and rate > OVER_TARGET * target
