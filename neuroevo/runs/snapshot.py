"""A run after a whole generation, and its way into a checkpoint and back."""

from collections.abc import Callable
from typing import NamedTuple

from neuroevo.engine.curriculum import Stage
from neuroevo.engine.experiment import Experiment
from neuroevo.engine.learner import LearnerState
from neuroevo.engine.scoring import Score
from neuroevo.formats import policy_file
from neuroevo.model.policy import Policy
from neuroevo.reports.logs import plain
from neuroevo.runs import champion as champions
from neuroevo.runs.champion import Champion
from neuroevo.runs.checkpoint import Checkpoint, Counters


class Snapshot(NamedTuple):
    """The loop replaces it in one go, so it can be saved whatever interrupts the next generation."""

    generation: int = 0
    evaluations: int = 0
    state: LearnerState = None
    champion: Champion | None = None  # None before the first validation, and in every process but the first
    stage: Stage = Stage()  # of the curriculum, for the next generation


def to_checkpoint(snapshot: Snapshot, seconds: float, logs: dict[str, int]) -> Checkpoint:
    """`logs` has the bytes of each event file that belong to it."""
    counters = Counters(snapshot.generation, seconds, snapshot.evaluations, stage=snapshot.stage, logs=logs)
    champion = snapshot.champion
    if champion is None:
        return Checkpoint(counters, snapshot.state, {})
    counters.champion_generation, counters.validation_score = champion.entry.generation, plain(champion.entry.value)
    counters.best_generation, counters.best_validation = champion.best_generation, plain(champion.best_value)
    return Checkpoint(counters, snapshot.state, policy_file.arrays_of(champion.entry.policy))


def stored_champion(saved: Checkpoint, experiment: Experiment, validate: Callable[[Policy], Score]) -> Champion:
    """Scored again, on the same episodes. If the task has changed in any way, its old scores mean nothing."""
    counters = saved.counters
    assert counters.champion_generation is not None
    policy = policy_file.from_arrays(experiment.network, experiment.task.decoding, saved.champion)
    entry = champions.enter(experiment, policy, counters.champion_generation, validate(policy))
    if counters.best_validation is None or plain(entry.value) != counters.validation_score:
        return Champion(entry, entry.value, counters.generation)
    return Champion(entry, counters.best_validation, counters.best_generation or counters.champion_generation)
