"""The compiled programs of a run."""

import jax

from neuroevo.engine.experiment import Experiment, require_memory
from neuroevo.engine.scoring import Scorer


class Programs:
    """An experiment, checked and compiled. Runs that differ in their seed alone share one."""

    def __init__(self, experiment: Experiment) -> None:
        self.experiment, self.evolution = experiment, experiment.evolution()
        self.scorer = Scorer(experiment.task, experiment.network, experiment.options.backend)
        self.like = self.evolution._shapes()
        self.lowered = self.evolution._lower()
        params, (shift, scale) = jax.eval_shape(self.evolution._centre, *self.like[1:])
        self.scorer.check(jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), (params, shift, scale)))

    def compile(self) -> None:
        require_memory(self.evolution._compile(self.lowered))
