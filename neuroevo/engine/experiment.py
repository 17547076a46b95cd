"""An experiment: every setting of a run, complete and frozen. `resolution.py` makes one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from neuroevo.base import devices
from neuroevo.base.errors import UsageError, check_count, check_number
from neuroevo.model.faults import Faults
from neuroevo.model.network import Network
from neuroevo.model.policy import Policy
from neuroevo.problems.task import Task
from neuroevo.search.goals import Goals
from neuroevo.search.strategy import Strategy

PRUNING_SHARE = 0.6  # of a run, by default. The rest is for recovery
Curriculum = Literal["schedule", "score"]


@dataclass(frozen=True, kw_only=True)
class Options:
    """The settings of a run that are neither its task's, its network's nor its strategy's.

    Args:
        generations: how many generations to run. By default this is a budget that follows the task's cost.
        stop_early: end when the validation score has stopped improving. By default, unless generations are given.
        fit_readout: on a data set, also validate each network with a readout that is fitted to all training examples.
        seed: all randomness follows from it.
        backend: auto, xla, pallas or events.
        objectives: find a Pareto front over these. Each is score, firing_rate, a cost or a metric of the task, with
            min: before it where less is better. NAME:WORST fixes where the hypervolume is measured from.
        descriptors: find the best network for each cell of a grid, with an axis for each NAME:LOW:HIGH:CELLS.
        spike_cost: subtracts this times the firing rate from fitness and validation, never from the test score.
        firing_target: steer the firing rate to stay under this many spikes per neuron per tick. By default it is down
            to 0.05 for wide layers on spike data, and none for strategies but open_es, low_rank_es and gradient.
        strict_firing: keep to the firing target even where that costs score, also in the choice of champion.
            By default this holds only for a firing target that you or the task have set.
        curriculum: for a task that takes a `level`, what raises it: schedule, score or none.
        curriculum_generations: by schedule, the level rises evenly over this many generations (half of all).
        curriculum_score: by score, the level rises whenever the validation score at that level reaches this.
        curriculum_steps: by score, this many rises lead to the full level (10).
        prune: the share of synapses that is gone by the end of the run.
        fan_in: prune until no neuron or output has more incoming synapses than this.
        fan_out: prune until no neuron or input has more outgoing synapses than this.
        prune_until: the generation of the last cut (at 60% of the run).
        mismatch: in each episode or example, multiply every weight and neuron parameter by exp(this * a normal number).
        dead: in each episode or example, this share of the hidden neurons never fires, on average.
        init: start from the policy of this run folder, policy.npz or .nir file. FILE.nir:TOOL names what wrote it.
        minutes: stop after this long.
        target: stop when the validation score reaches this.
        patience: stop after this many generations without a better validation score.
        validate_every: generations between validations.
        validation_episodes: episodes that choose the champion.
        test_episodes: episodes that test it.
        checkpoint_seconds: time between checkpoints.
        chunk: members of the population that a device evaluates at once (by default, what fits).
    """

    generations: int = 300
    stop_early: bool = False
    fit_readout: bool = False
    seed: int = 0
    backend: str = "auto"
    objectives: Sequence[str] | None = None
    descriptors: Sequence[str] | None = None
    spike_cost: float = 0.0
    firing_target: float | None = 0.1
    strict_firing: bool = False
    curriculum: Curriculum | None = None
    curriculum_generations: int | None = None
    curriculum_score: float | None = None
    curriculum_steps: int | None = None
    prune: float = 0.0
    fan_in: int | None = None
    fan_out: int | None = None
    prune_until: int | None = None
    mismatch: float = 0.0
    dead: float = 0.0
    init: Path | None = None
    minutes: float | None = None
    target: float | None = None
    patience: int | None = None
    validate_every: int = 10
    validation_episodes: int = 128
    test_episodes: int = 1000
    checkpoint_seconds: float = 30.0
    chunk: int | None = None

    def __post_init__(self) -> None:
        for name in ("generations", "validate_every"):
            check_count(name, getattr(self, name), high=10**9)
        for name in ("validation_episodes", "test_episodes"):
            check_count(name, getattr(self, name), high=10**7)
        check_count("seed", self.seed, low=0, high=2**32 - 1)
        check_number("spike_cost", self.spike_cost)
        check_number("checkpoint_seconds", self.checkpoint_seconds)
        if self.firing_target is not None:
            check_number("firing_target", self.firing_target, high=1, strict=True)
        if self.minutes is not None:
            check_number("minutes", self.minutes, strict=True)
        for name in ("target", "curriculum_score"):
            if getattr(self, name) is not None:
                check_number(name, getattr(self, name), low=float("-inf"))
        for name in ("curriculum_generations", "curriculum_steps"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name), high=10**9)
        for name in ("patience", "chunk", "fan_in", "fan_out", "prune_until"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))
        check_number("prune", self.prune, high=1)
        Faults(self.mismatch, self.dead)  # checks them
        object.__setattr__(self, "prune_until", self._last_cut())

    @property
    def faults(self) -> Faults:
        return Faults(self.mismatch, self.dead)

    @property
    def goals(self) -> Goals:
        return Goals.parse(self.objectives, self.descriptors)

    def validates(self, generation: int) -> bool:
        return generation % self.validate_every == 0

    def _last_cut(self) -> int | None:
        """None if nothing is pruned. It is stored with the run, which keeps it when it is made longer."""
        if not (self.prune or self.fan_in or self.fan_out):
            return None
        if (self.prune_until or 0) > self.generations:
            raise UsageError(
                f"pruning ends in generation {self.prune_until}, but the run in {self.generations}. "
                "Raise --generations, or in a new run lower --prune-until."
            )
        return self.prune_until or math.ceil(PRUNING_SHARE * self.generations)


@dataclass(frozen=True)
class Experiment:
    task: Task
    network: Network
    strategy: Strategy
    options: Options  # its back end is chosen, and never "auto"
    start: Policy | None  # the policy of `init`, with this network and the task's decoding

    def with_options(self, **changes: Any) -> "Experiment":
        return replace(self, options=replace(self.options, **changes))


def require_memory(each: int) -> None:
    """Refuses a run that needs more bytes on each device than there are."""
    mend = "Lower network.hidden, strategy.population or the task's batch, or use --strategy low_rank_es."
    devices.require_memory(each, "this run", mend)
