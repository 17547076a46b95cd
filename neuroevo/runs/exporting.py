"""A stored run as C: its champion, and inputs for the self-test."""

import contextlib
import warnings
from pathlib import Path

import jax
import numpy as np

from neuroevo.base.errors import UsageError
from neuroevo.engine.scoring import rollout
from neuroevo.formats import c, policy_file
from neuroevo.formats.c.footprint import Footprint
from neuroevo.formats.c.selftest import Recording
from neuroevo.model.batches import FilledSplit, Split
from neuroevo.model.policy import Policy
from neuroevo.problems.task import Task, is_data_set
from neuroevo.runs import config as configs
from neuroevo.runs import folder, stored

LONGEST_EPISODE = 1000  # steps of a self-test
DATA_STEPS = 100  # the fewest of a self-test: short examples and episodes follow one another


def export_c(place: Path, file: Path, *, self_test: bool, board: bool, neuron: str | None) -> Footprint:
    """`neuron` names the file of a user's neuron, if that has moved."""
    folder.require_run(place)
    c.check_name(file)
    policy = stored.champion(place, {"neuron": neuron} if neuron else {})
    spikes = policy_file.scaled_for_spikes(policy) if policy.decoding.spikes is None else policy.decoding.spikes
    recording = _recording(place, policy, spikes) if self_test or board else None
    return c.to_c(policy, file, self_test=recording, board=board, spikes=spikes)


def _recording(place: Path, policy: Policy, spikes: bool) -> Recording:
    try:
        return _from_task(place, policy)
    except UsageError as reason:
        warnings.warn(f"the self-test runs on random inputs, since {reason}", stacklevel=1)
    rng, shape = np.random.default_rng(0), (DATA_STEPS, policy.inputs)
    if spikes:
        return rng.random(shape) * policy.scale**2 < 1
    deviation = 1 / np.where(policy.scale == 0, 1, policy.scale)
    return np.add(policy.decoding.origin or 0.0, policy.shift + deviation * rng.normal(size=shape))


def _from_task(place: Path, policy: Policy) -> Recording:
    section = stored.config(place, {})["task"]
    if configs.made_in_python(section):
        raise UsageError("the task was built in Python. ne.to_c takes an episode of it.")
    task = stored.task(place, section)
    if is_data_set(task):
        return np.add(task.decoding.origin or 0.0, _examples(task.data["validation"], policy.inputs))
    with task.simulator.workers if task.simulator else contextlib.nullcontext():
        return _episodes(policy, task)


def _episodes(policy: Policy, task: Task) -> Recording:
    """The observations of the first episodes, one after the other."""
    episodes, steps = [], 0
    for seed in range(DATA_STEPS):
        episode = rollout(policy, task, seed) if task.record or task.simulator else None
        if episode is None or episode.observations is None:
            raise UsageError("the task records no observations. ne.to_c takes inputs of your own.")
        episodes.append(episode.observations)
        steps += int(episode.length)
        if steps >= DATA_STEPS:
            break
    return jax.tree.map(lambda *parts: np.concatenate(parts)[:LONGEST_EPISODE], *episodes)


def _examples(split: Split | FilledSplit, channels: int) -> np.ndarray:
    """The first examples, one after the other, as `[T, channels]`."""
    count = np.searchsorted(np.cumsum(split.lengths), DATA_STEPS) + 1
    x = np.concatenate([x[:length] for x, length in zip(split.x[:count], split.lengths, strict=False)])
    if x.dtype == np.uint8:
        x = np.unpackbits(x, axis=1, count=channels, bitorder="little")
    return x[:LONGEST_EPISODE]
