"""Finds how large the first actions of a new controller should be.

A pendulum must be pushed hard before anything is learnt, while a quadrotor crashes at once unless its actions are
small. The first mutants of a fresh network show which it is, for the price of a few generations.
"""

import weakref

import numpy as np

from neuroevo.engine import evaluators
from neuroevo.engine.experiment import Experiment
from neuroevo.engine.learner import Learner
from neuroevo.problems.task import Task

SHARES = (1.0, 0.3, 0.125, 0.07, 0.025)  # of the usual readout gain
GENERATIONS = 3  # for each share
ENOUGH = 1 / 3  # of the most that the best mutants gain over a network that does next to nothing

_found: weakref.WeakKeyDictionary[Task, float] = weakref.WeakKeyDictionary()


def share_for(trial: Experiment) -> float:
    """The largest share of the trial's readout gain at which the best mutants gain enough. Its strategy is open_es.

    The answer is kept, so the runs of a sweep on one task share it. It does not depend on a run's seed.
    """
    if trial.task not in _found:
        best, usual = _fitness_by_share(trial)
        gains = np.nan_to_num(best - usual[-1], nan=-np.inf)
        largest = int(np.argmax(gains >= ENOUGH * gains.max()))
        # Where large actions do harm, stay well clear of them: a step of the search goes further than a mutation.
        _found[trial.task] = SHARES[min(largest + 1, len(SHARES) - 1)] if largest else 1.0
    return _found[trial.task]


def _fitness_by_share(trial: Experiment) -> np.ndarray:
    """The highest and the mean fitness of a first generation, as `[2, shares]`."""
    task, options = trial.task, trial.options
    evaluator = evaluators.for_task(task)(task, trial.network, options.backend)
    learner = Learner(trial, evaluator)
    learner.check_memory()
    with evaluator.kept_ready(task):
        state = learner.init(0)

        def fitness(share: float, generation: int) -> list[float]:
            # A fresh readout is zero, so a mutant's outputs are in proportion to sigma.
            search = state.search._replace(evosax=state.search.evosax._replace(std=share * state.search.evosax.std))
            _, (found,) = learner.advance(state._replace(search=search), 0, range(generation, generation + 1))
            return [found.metrics["fitness_max"], found.metrics["fitness_mean"]]

        return np.mean([[fitness(share, i + 1) for share in SHARES] for i in range(GENERATIONS)], 0).T
