"""Pruning, around any way of learning: many small cuts, with time to recover after each."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from neuroevo.base import devices
from neuroevo.base.errors import UsageError
from neuroevo.cluster import collectives
from neuroevo.engine.evaluators import KEYS_A_CALL, Evaluator
from neuroevo.engine.experiment import Experiment
from neuroevo.engine.generation import Diagnostics
from neuroevo.engine.learner import Learner, LearnerState
from neuroevo.engine.scoring import Scorer
from neuroevo.model import parameters, synapses
from neuroevo.model.parameters import Masks, Role
from neuroevo.model.policy import Policy
from neuroevo.model.synapses import Limits

CUTS = 30
FIRST = 0.25  # the generation of the first cut, as a share of the last one's


def final_limits(experiment: Experiment) -> Limits:
    """What the champion must keep. A share counts from the synapses that any density or mask leaves."""
    network, options, sizes = experiment.network, experiment.options, (experiment.task.inputs, experiment.task.outputs)
    rows = parameters.table(network, *sizes, parameters.read_masks(network, *sizes)).values()
    total = sum(row.size for row in rows if row.role is Role.WEIGHT)
    kept = math.floor((1 - options.prune) * total + 1e-6)
    if kept <= len(network.hidden):
        raise UsageError(
            f"--prune {options.prune:g} leaves {kept} of {total} synapses, and a path from an input to an output "
            f"takes {len(network.hidden) + 1}. Lower it."
        )
    return Limits(kept, options.fan_in or total, options.fan_out or total)


def is_finished(experiment: Experiment, policy: Policy) -> bool:
    """Whether the policy is as sparse as the run was asked to make it."""
    if experiment.options.prune_until is None:
        return True
    found = synapses.listed(policy)
    return final_limits(experiment).allow(found.extent(found.weight != 0))


def cuts_from(generation: int, last: int) -> list[int]:
    """The generations, from this one on, after which there is a cut."""
    generations = np.unique(np.ceil(np.linspace(FIRST * last, last, CUTS))).astype(int)
    return generations[generations >= generation].tolist()


def _towards(now: Limits, final: Limits, cuts: int) -> Limits:
    """The limits after the next of so many cuts, each of which takes the same share of what is left."""
    steps = (end * (max(start, end) / end) ** (1 - 1 / cuts) for start, end in zip(now, final, strict=True))
    return Limits(*map(round, steps))


def _kept(state: LearnerState) -> Masks:
    return {name: np.asarray(kept) for name, kept in state.frame.kept.items()}


def _count(state: LearnerState) -> int:
    return sum(int(np.count_nonzero(kept)) for kept in _kept(state).values())


class PruningLearner(Learner):
    """Cuts after some generations. A cut follows from the state and the seed, so a resume is exact."""

    def __init__(self, experiment: Experiment, evaluator: Evaluator, scorer: Scorer) -> None:
        super().__init__(experiment, evaluator)
        self._final, self._scorer = final_limits(experiment), scorer

    def init(self, seed: int) -> LearnerState:
        """The zeros of a starting policy are gone from the start, unless a matrix has nothing else."""
        state, start = super().init(seed), self.experiment.start
        if start is None:
            return state
        kept = _kept(state)
        used = {name: start.params[name] != 0 for name in kept}
        return self._with_kept(state, {name: kept[name] & x if x.any() else kept[name] for name, x in used.items()})

    def advance(
        self, state: LearnerState, seed: int, generations: range, levels: Sequence[float] | None = None
    ) -> tuple[LearnerState, list[Diagnostics]]:
        cuts = cuts_from(generations[0], self.experiment.options.prune_until or 0)
        if cuts:
            generations = generations[: cuts[0] + 1 - generations[0]]
        state, found = super().advance(state, seed, generations, levels)
        left = [_count(state)] * len(found)
        if generations[len(found) - 1] in cuts and not found[-1].diverged:
            state = self._cut(state, seed, len(cuts))
            left[-1] = _count(state)
        return state, [x._replace(metrics=x.metrics | {"synapses": n}) for x, n in zip(found, left, strict=True)]

    def _cut(self, state: LearnerState, seed: int, cuts_left: int) -> LearnerState:
        policy = self.policy(state)
        found = synapses.listed(policy)
        present = found.flatten(_kept(state))

        def choose() -> list[int]:
            power = synapses.power(policy, self._scorer(policy, "train", seed, KEYS_A_CALL)._tally)
            left = synapses.cut(found, present, power, _towards(found.extent(present), self._final, cuts_left))
            return np.flatnonzero(present & ~left).tolist()

        present[collectives.first(choose)] = False
        return self._with_kept(state, found.unflatten(present))

    def _with_kept(self, state: LearnerState, kept: Masks) -> LearnerState:
        placed: dict[str, Any] = devices.replicate(dict(kept), self.generation.mesh)
        return state._replace(frame=state.frame._replace(kept=placed))
