"""What the run loop drives. Any way to learn that fits this record gets logs, checkpoints and a champion."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from neuroevo.model.policy import Policy

Scalar = Any  # a JAX array inside a compiled step, and a Python number after it
KeyWords = np.ndarray  # a random key as uint32[2], from `scoring.stream`
LearnerState = Any  # a pytree of arrays. A checkpoint stores each under its path, so the paths must not change


class Diagnostics(NamedTuple):
    """What one step found.

    Attributes:
        metrics: scalars for the logs. They include "fitness_mean", "fitness_std" and, if known, "firing_rate".
        evaluations: how many networks were evaluated.
        steps: the mean number of input steps that each of them took, or None if the task does not say.
        tied: whether all had the same fitness, so that nothing could be learnt.
        diverged: whether the new state is not finite. Such a state is never saved.
    """

    metrics: dict[str, Scalar]
    evaluations: Scalar
    steps: Scalar | None
    tied: Scalar
    diverged: Scalar


@dataclass(frozen=True, kw_only=True)
class Learner:
    """A learner for one experiment. All of its functions are called in every process, in the same order.

    Attributes:
        start_compiling: begins the slow preparation, in the background.
        check_memory: waits for that, and refuses what cannot fit.
        init: the first state, from a key.
        step: one generation, at a level of the curriculum or with None. Its diagnostics are Python numbers.
        policy: the network that the learner would offer now.
        restore: a state from the NumPy arrays of a checkpoint.
        state_shapes: a state with a `ShapeDtypeStruct` for each array.
        parameters: how many numbers it learns.
        population: how many networks a step evaluates.
        counts_spikes: whether the task tells it the firing rate.
    """

    start_compiling: Callable[[], None]
    check_memory: Callable[[], None]
    init: Callable[[KeyWords], LearnerState]
    step: Callable[[KeyWords, LearnerState, float | None], tuple[LearnerState, Diagnostics]]
    policy: Callable[[LearnerState], Policy]
    restore: Callable[[LearnerState], LearnerState]
    state_shapes: LearnerState
    parameters: int
    population: int
    counts_spikes: bool
