"""Where a run stands after a generation: its champion, whether it is over, and its way into a checkpoint and back.

The choice of champion sees validation scores alone, and nothing of how a policy was learnt.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from neuroevo.engine import pruning
from neuroevo.engine.archive import Archive
from neuroevo.engine.curriculum import Stage
from neuroevo.engine.experiment import Experiment, Options
from neuroevo.engine.learner import LearnerState
from neuroevo.engine.scoring import Score
from neuroevo.formats import policy_file
from neuroevo.model.policy import Policy
from neuroevo.problems.task import seen_on
from neuroevo.reports.logs import plain
from neuroevo.runs.checkpoint import Checkpoint, Counters

PATIENCE = 200  # generations without a better score, at the least, before a run has converged
TINY_GAIN = 0.002  # as a share of all that a run has gained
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
    best_quiet: float = -math.inf  # the best value of the entries that kept to a strict firing target
    records: tuple[tuple[int, float], ...] = ()  # the generation and value of each entry that was the best so far


class Snapshot(NamedTuple):
    """The loop replaces it in one go, so it can be saved whatever interrupts the next generation."""

    generation: int = 0
    evaluations: int = 0
    state: LearnerState | None = None
    champion: Champion | None = None  # None before the first validation, and in every process but the first
    stage: Stage = Stage()  # of the curriculum, for the next generation
    archive: Archive | None = None  # like `champion`, where the run has objectives or descriptors


def enter(experiment: Experiment, policy: Policy, generation: int, validation: Score) -> Entry:
    value = validation - experiment.options.spike_cost * (validation.firing_rate or 0.0)
    return Entry(policy, generation, validation, value, pruning.is_finished(experiment, policy))


def choose(experiment: Experiment, champion: Champion | None, entry: Entry) -> Champion:
    """The later entry wins unless an earlier one was better.

    On a data set it must have been better by a standard error: among many looks at a few examples, one is lucky.
    Where readouts are fitted, early networks are good and late ones may have learnt the training set by heart. There
    the later entry needs a better score, or a loss that is no higher.
    Under a strict firing target, a champion that fires well over it gives way to an entry that does not, unless an
    earlier such entry was better.
    Where a run prunes, only entries that are sparse enough compete. Until there is one, the latest stands in.
    """
    is_quiet = math.isfinite(entry.value) and not too_busy(experiment.options, entry)
    quiet_value = entry.value if is_quiet else -math.inf
    if champion is None or not champion.entry.sparse_enough:
        return Champion(entry, entry.value, entry.generation, quiet_value, _record(entry))
    if not entry.sparse_enough:
        return champion
    champion = champion._replace(best_quiet=max(champion.best_quiet, quiet_value))
    new = Champion(entry, entry.value, entry.generation, champion.best_quiet, champion.records + _record(entry))
    if not math.isfinite(champion.best_value):
        return new
    if not math.isfinite(entry.value):
        return champion
    gives_way = too_busy(experiment.options, champion.entry) and is_quiet and entry.value >= champion.best_quiet
    if entry.value > champion.best_value or gives_way:
        return new
    if experiment.options.fit_readout and _loss(entry) > _loss(champion.entry):
        return champion
    margin = 0.0 if experiment.task.data is None else entry.validation._margin
    if entry.value + margin + 1e-9 >= champion.best_value:
        return champion._replace(entry=entry)
    return champion


def _record(entry: Entry) -> tuple[tuple[int, float], ...]:
    return ((entry.generation, float(entry.value)),) if math.isfinite(entry.value) else ()


def last_progress(champion: Champion) -> int:
    """The first generation that came near the best value. Gains that are tiny beside the run's whole do not count."""
    if not champion.records:
        return champion.best_generation
    enough = champion.best_value - TINY_GAIN * abs(champion.best_value - champion.records[0][1])
    return next((generation for generation, value in champion.records if value >= enough), champion.best_generation)


def better_readout(own: Entry, fitted: Entry) -> Entry:
    """Of one network with two readouts, the fitted one, unless validation speaks for the other."""
    lead = own.value - fitted.value
    return own if lead > own.validation._margin or (lead > 0 and _loss(own) < _loss(fitted)) else fitted


def _loss(entry: Entry) -> float:
    return float(np.mean(entry.validation.metrics.get("loss", 0.0)))


def too_busy(options: Options, entry: Entry) -> bool:
    target, rate = options.firing_target, entry.validation.firing_rate
    return options.strict_firing and target is not None and rate is not None and rate > OVER_TARGET * target


def reason_to_stop(options: Options, snapshot: Snapshot, *, seconds: float, asked: bool) -> str | None:
    """The first rule that holds, by its name in result.json.

    Args:
        options: the run's.
        snapshot: after the latest generation.
        seconds: since this start or resume.
        asked: whether the callback has asked to stop.
    """
    generation, champion = snapshot.generation, snapshot.champion
    if champion and not champion.entry.sparse_enough:  # it only stands in, and can reach no target
        champion = None
    if champion and options.target is not None and champion.entry.value >= options.target:
        return "target"
    if generation >= options.generations:
        return "generations"
    if asked:
        return "callback"
    renewed = max(snapshot.stage.generation, snapshot.archive.generations.max(initial=0) if snapshot.archive else 0)
    progressed = max(champion.best_generation if champion else generation, renewed)
    stalled = options.patience and generation - progressed >= options.patience
    if stalled and options.validates(generation):
        return "patience"
    if options.stop_early and champion and options.validates(generation):
        progressed = max(last_progress(champion), renewed)
        if generation - progressed >= max(_patience(options, champion), progressed):
            return "converged"
    if options.minutes and generation and seconds >= 60 * options.minutes:
        return "minutes"
    return None


def _patience(options: Options, champion: Champion) -> int:
    """Where scores are noisy, a lucky one can stand for long while the search still gains, so it waits longer.

    That is not so where readouts are fitted: there early networks are good, and late ones learn the examples by heart.
    """
    is_noisy = champion.entry.validation.stderr and not options.fit_readout
    return max(PATIENCE, options.generations // 3) if is_noisy else PATIENCE


def to_checkpoint(snapshot: Snapshot, seconds: float, logs: dict[str, int]) -> Checkpoint:
    """`logs` has the bytes of each event file that belong to it."""
    assert snapshot.state is not None
    counters = Counters(snapshot.generation, seconds, snapshot.evaluations, stage=snapshot.stage, logs=logs)
    champion, archive = snapshot.champion, snapshot.archive.to_arrays() if snapshot.archive else {}
    if champion is None:
        return Checkpoint(counters, snapshot.state, {}, archive)
    counters.champion_generation, counters.validation_score = champion.entry.generation, plain(champion.entry.value)
    counters.best_generation, counters.best_validation = champion.best_generation, plain(champion.best_value)
    counters.best_quiet, counters.records = plain(champion.best_quiet), list(champion.records)
    return Checkpoint(counters, snapshot.state, policy_file.arrays_of(champion.entry.policy), archive)


def stored_champion(saved: Checkpoint, experiment: Experiment, validate: Callable[[Policy], Score]) -> Champion:
    """Scored again, on the same episodes. If the task has changed in any way, its old scores mean nothing."""
    counters = saved.counters
    assert counters.champion_generation is not None
    policy = policy_file.from_arrays(
        experiment.network, experiment.task.decoding, saved.champion, seen_on(experiment.task)
    )
    entry = enter(experiment, policy, counters.champion_generation, validate(policy))
    if counters.best_validation is None or plain(entry.value) != counters.validation_score:
        return Champion(entry, entry.value, counters.generation)
    best_quiet = -math.inf if counters.best_quiet is None else counters.best_quiet
    best_generation = entry.generation if counters.best_generation is None else counters.best_generation
    records = tuple((generation, value) for generation, value in counters.records)
    return Champion(entry, counters.best_validation, best_generation, best_quiet, records)
