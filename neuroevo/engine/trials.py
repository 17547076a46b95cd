"""Short searches that find out what a control task needs, where no rule can tell it from the task's shape.

Each is the task's own default run with seed 0, so its answer is the same whatever else the user has chosen.
"""

import contextlib
from collections.abc import Iterator

import numpy as np

from neuroevo.engine import evaluators
from neuroevo.engine.experiment import Experiment
from neuroevo.engine.learner import Learner, LearnerState

SHARES = (1.0, 0.3, 0.125, 0.07, 0.025)  # of the usual readout gain
GENERATIONS = 3  # for each share
ENOUGH = 1 / 3  # of the most that the best mutants gain over a network that does next to nothing

LAP = 20  # generations. A race is decided by its last lap
CLEAR_LEAD = 0.1  # as a share of all that the leader has gained


def first_actions(trial: Experiment) -> float:
    """The largest readout gain at which the best mutants of a fresh network do well.

    A pendulum must be pushed hard before anything is learnt, while a quadrotor crashes at once unless its actions are
    small.
    """
    with _started(trial) as (learner, state):

        def fitness(share: float, generation: int) -> np.ndarray:
            # A fresh readout is zero, so a mutant's outputs are in proportion to open_es's sigma.
            search = state.search._replace(evosax=state.search.evosax._replace(std=share * state.search.evosax.std))
            return _advanced(learner, state._replace(search=search), range(generation, generation + 1))[1][0]

        best, usual = np.mean([[fitness(share, i + 1) for share in SHARES] for i in range(GENERATIONS)], 0).T
    gains = np.nan_to_num(best - usual[-1], nan=-np.inf)
    largest = int(np.argmax(gains >= ENOUGH * gains.max()))
    # Where large actions do harm, stay well clear of them: a step of the search goes further than a mutation.
    share = SHARES[min(largest + 1, len(SHARES) - 1)] if largest else 1.0
    return round(trial.network.readout_gain * share, 4)


def race(trial: Experiment, generations: int) -> np.ndarray:
    """The highest and the mean fitness of each generation, as `[generations, 2]`. It ends early if it `is_solved`."""
    curve = np.zeros((0, 2))
    with _started(trial) as (learner, state):
        while len(curve) < generations and not is_solved(curve):
            state, found = _advanced(learner, state, range(len(curve) + 1, min(len(curve) + LAP, generations) + 1))
            curve = np.vstack([curve, found])
    return curve


def is_solved(curve: np.ndarray) -> bool:
    """Whether nearly all candidates have come to one highest fitness, which no fresh episode has changed for a lap."""
    if len(curve) < LAP:
        return False
    best, usual = curve[-LAP:].T
    return bool(best.min() == best.max() and best[-1] - usual[-1] < 0.01 * (best[-1] - curve[0, 1]))


def has_learnt(curve: np.ndarray) -> bool:
    """Whether the last lap was better than the first by more than luck explains."""
    first, last = curve[:LAP, 1], curve[-LAP:, 1]
    return bool(last.mean() - first.mean() > 2 * np.sqrt((first.var() + last.var()) / LAP))


def leads(curve: np.ndarray, other: np.ndarray) -> bool:
    """Whether one race ended clearly ahead of another. Both saw the same episodes, so most of their luck cancels."""
    gaps = curve[-LAP:, 1] - other[: len(curve)][-LAP:, 1]
    gain = curve[-LAP:, 1].mean() - min(curve[0, 1], other[0, 1])
    return bool(gaps.mean() > max(CLEAR_LEAD * gain, 3 * gaps.std() / LAP**0.5))


@contextlib.contextmanager
def _started(trial: Experiment) -> Iterator[tuple[Learner, LearnerState]]:
    task = trial.task
    evaluator = evaluators.for_task(task)(task, trial.network, trial.options.backend)
    learner = Learner(trial, evaluator)
    learner.check_memory()
    with evaluator.kept_ready(task):
        yield learner, learner.init(0)


def _advanced(learner: Learner, state: LearnerState, generations: range) -> tuple[LearnerState, np.ndarray]:
    state, found = learner.advance(state, 0, generations)
    return state, np.array([[each.metrics["fitness_max"], each.metrics["fitness_mean"]] for each in found], float)
