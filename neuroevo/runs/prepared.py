"""An experiment made ready to run: checked, announced and compiled."""

import functools
from typing import NamedTuple

from neuroevo.cluster import collectives
from neuroevo.engine import evaluators
from neuroevo.engine.archive import Archivist
from neuroevo.engine.experiment import Experiment
from neuroevo.engine.learner import Learner
from neuroevo.engine.pruning import PruningLearner
from neuroevo.engine.scoring import Scorer, require_new_examples
from neuroevo.model import backends
from neuroevo.reports import console, terminal
from neuroevo.runs import config as configs

SAME_COMMAND = "Start the same command in every process."


class Prepared(NamedTuple):
    """Runs that differ in their seed alone share one."""

    experiment: Experiment
    learner: Learner
    scorer: Scorer
    archivist: Archivist | None


def checked(experiment: Experiment, *, runs_next: bool = True) -> Prepared:
    """Refuses all that can be refused without waiting for the compiler, which starts if the experiment `runs_next`."""
    collectives.require_same(configs.comparable(configs.describe(experiment)), SAME_COMMAND)
    learner, scorer = trace(experiment)
    if runs_next:
        learner.start_compiling()
    scorer.evaluator.check(experiment.options.goals)
    if not learner.counts_spikes:  # there is no rate to steer, and the config should say so
        experiment = experiment.with_options(firing_target=None)
    archivist = Archivist(experiment, scorer.evaluator, learner.population) if experiment.options.goals else None
    return Prepared(experiment, learner, scorer, archivist)


def compiled(ready: Prepared, quiet: bool) -> Prepared:
    experiment, learner, scorer, *_ = ready
    if not quiet and collectives.is_first():
        terminal.say(console.describe(experiment, learner))

    def compile_all() -> None:
        if collectives.is_first():  # no other process validates
            scorer.evaluator.start_compiling()
        learner.check_memory()

    collectives.everyone(compile_all)
    return ready


def trace(experiment: Experiment) -> tuple[Learner, Scorer]:
    """Calls the user's functions for a generation on shapes alone, so that a mistake shows before any long work."""
    task, network, options = experiment.task, experiment.network, experiment.options
    for split in ("test", "validation"):
        require_new_examples(task, split)
    evaluator = functools.partial(evaluators.for_task(task), task, network, faults=options.faults)
    scorer = Scorer(evaluator("xla" if backends.is_ordered(network) else options.backend))
    if options.prune_until is None:
        learner = Learner(experiment, evaluator(options.backend))
    else:
        learner = PruningLearner(experiment, evaluator(options.backend), scorer)
    return learner, scorer
