"""One episode of a policy, of a size that pictures can be made from."""

import dataclasses
import functools
import inspect

import jax
import numpy as np

from neuroevo.base.errors import UsageError
from neuroevo.engine import scoring
from neuroevo.model.policy import Policy
from neuroevo.problems.task import Episode, Task

MOST_STEPS, MOST_VALUES = 20_000, 2**26  # of a recording that cannot be cut short


def has_episodes(task: Task) -> bool:
    return task.record is not None or task.simulator is not None


def episode(policy: Policy, task: Task, seed: int, backend: str, limit: int) -> Episode:
    """`ne.rollout`, cut at `limit` steps unless the task has a `record` that takes none."""
    if task.simulator is not None:
        simulator = dataclasses.replace(task.simulator, steps=min(task.simulator.steps, limit))
        task = dataclasses.replace(task, simulator=simulator)
    else:
        task = _cut_short(task, limit)
        shapes = scoring.rollout_shapes(policy, task, backend)
        steps = shapes.spikes[0].shape[0] // policy.network.ticks
        if steps > MOST_STEPS or sum(x.size for x in jax.tree.leaves(shapes)) > MOST_VALUES:
            raise UsageError(f"an episode of {steps:,} steps is too large to record. Give the task fewer steps.")
    return scoring.rollout(policy, task, seed, backend=backend)


@functools.lru_cache(maxsize=4)
def _cut_short(task: Task, limit: int) -> Task:
    if task.record is None or "limit" not in inspect.signature(task.record).parameters:
        return task
    return dataclasses.replace(task, record=functools.partial(task.record, limit=limit))


def frame(task: Task, recorded: Episode, step: int) -> np.ndarray:
    """The task's picture of the state before a step, as uint8 `[height, width, 3]`."""
    assert task.render is not None
    pixels = np.asarray(task.render(jax.tree.map(lambda x: x[step], recorded.states)))
    if pixels.dtype != np.uint8 or pixels.shape[2:] != (3,) or not pixels.size:
        raise UsageError(f"render must return uint8[height, width, 3], not {pixels.dtype}{list(pixels.shape)}.")
    return pixels
