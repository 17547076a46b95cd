"""Pruning, around any learner whose state has a `Frame`: many small cuts, with time to recover after each."""

import dataclasses
import math

import numpy as np

from neuroevo.base.errors import UsageError
from neuroevo.cluster import collectives
from neuroevo.engine.experiment import Experiment
from neuroevo.engine.learner import Diagnostics, KeyWords, Learner, LearnerState
from neuroevo.engine.scoring import KEYS_A_CALL, Scorer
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


def cuts_left(generation: int, last: int) -> int:
    """With the one that follows this generation; 0 if none does."""
    generations = np.unique(np.ceil(np.linspace(FIRST * last, last, CUTS)))
    return int((generations >= generation).sum()) if generation in generations else 0


def _towards(now: Limits, final: Limits, cuts: int) -> Limits:
    """The limits after the next of so many cuts, each of which takes the same share of what is left."""
    steps = (end * (max(start, end) / end) ** (1 - 1 / cuts) for start, end in zip(now, final, strict=True))
    return Limits(*map(round, steps))


def _kept(state: LearnerState) -> Masks:
    return {name: np.asarray(kept) for name, kept in state.frame.kept.items()}


def around(learner: Learner, experiment: Experiment, scorer: Scorer) -> Learner:
    """The learner with cuts after some of its steps. They follow from the state and the key, so a resume is exact."""
    last = experiment.options.prune_until
    if last is None:
        return learner
    final = final_limits(experiment)

    def with_kept(state: LearnerState, kept: Masks) -> LearnerState:
        return state._replace(frame=state.frame._replace(kept=learner.restore(kept)))

    def cut(state: LearnerState, seed: int, cuts: int) -> LearnerState:
        policy = learner.policy(state)
        found = synapses.listed(policy)
        present = found.flatten(_kept(state))

        def choose() -> list[int]:
            power = synapses.power(policy, scorer(policy, "train", seed, KEYS_A_CALL)._tally)
            left = synapses.cut(found, present, power, _towards(found.extent(present), final, cuts))
            return np.flatnonzero(present & ~left).tolist()

        present[collectives.first(choose)] = False
        return with_kept(state, found.unflatten(present))

    def step(key: KeyWords, state: LearnerState, level: float | None) -> tuple[LearnerState, Diagnostics]:
        state, diagnostics = learner.step(key, state, level)
        seed, generation = map(int, key)
        cuts = cuts_left(generation, last)
        if cuts and not diagnostics.diverged:
            state = cut(state, seed, cuts)
        left = sum(int(np.count_nonzero(kept)) for kept in _kept(state).values())
        return state, diagnostics._replace(metrics=diagnostics.metrics | {"synapses": left})

    def init(key: KeyWords) -> LearnerState:
        """The zeros of a starting policy are gone from the start, unless a matrix has nothing else."""
        state = learner.init(key)
        if experiment.start is None:
            return state
        kept = _kept(state)
        used = {name: experiment.start.params[name] != 0 for name in kept}
        return with_kept(state, {name: kept[name] & x if x.any() else kept[name] for name, x in used.items()})

    return dataclasses.replace(learner, init=init, step=step)
