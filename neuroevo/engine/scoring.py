"""Scores a policy on a task, and records single episodes."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax import Array

from neuroevo.base import devices
from neuroevo.base.errors import UsageError, check_choice, check_count
from neuroevo.model import backends
from neuroevo.model.inputs import spike_density
from neuroevo.model.net import build
from neuroevo.model.network import Network, layers
from neuroevo.model.policy import Policy
from neuroevo.problems.task import SPLITS, Episode, Task, judge

KEYS_A_CALL = 128  # fixed, so that validation and test share one compiled program
STREAMS = {"train": 2**32 - 3, "validation": 2**32 - 2, "test": 2**32 - 1}  # generations take the low numbers


def stream(seed: int, index: int) -> np.ndarray:
    """The words of a key. Index 0 starts a run, and generation g uses index g."""
    return np.array([seed, index], np.uint32)


class Score(float):
    """A mean score, as a number that also tells how it came about."""

    stderr: float | None  # None with a single value
    count: int  # episodes or examples
    firing_rate: float | None  # spikes per neuron per tick; None if the task returns no activity
    synaptic_operations: float | None  # a step
    metrics: Mapping[str, np.ndarray]  # the task's own, for each episode or example


class Scorer:
    """Scores policies of one architecture, on this process's devices, compiling once."""

    def __init__(self, task: Task, network: Network, backend: str) -> None:
        self.task, self.network, self.backend = task, network, backend
        self.mesh = devices.mesh(devices.local())
        self.program = jax.jit(self._scores)
        self.data = functools.cache(lambda split: task.data and jax.device_put(task.data[split]))

    def _scores(self, words: Array, first: Array, weights: Any, data: Any) -> Any:
        def one(fixed: Any, key: Array) -> Any:
            weights, data = fixed
            score, metrics, activity = judge(
                self.task, build(self.network, *weights, backend=self.backend), key, data, final=True
            )
            if activity is None:
                return score, metrics, None
            seen = activity.inputs
            counts = tuple(c.reshape(-1, c.shape[-1]).sum(0) for c in activity.counts)
            used = jax.numpy.where(seen.spikes[..., None] > 0, seen.samples * seen.mean, seen.samples)
            return score, metrics, (activity.steps.sum(), used.reshape(-1, used.shape[-1]).sum(0), counts)

        key = jax.random.wrap_key_data(words)
        if self.task.data is not None and self.task.score is not None:
            whole = one((weights, data), key)
            if whole[0].ndim:  # a score for each example: the split is the sample, and one key is enough
                return {"examples": whole}
        keys = jax.vmap(functools.partial(jax.random.fold_in, key))(first + np.arange(KEYS_A_CALL))
        return {"keys": devices.spread(one, (weights, data), keys, self.mesh)}

    def check(self, weights: Any) -> None:
        """Traces the score on each split, so that a mistake in it shows before the run and not after."""
        for split in ("validation", "test") if self.task.data else ("test",):
            self.program.trace(stream(0, 0), 0, weights, self.task.data and self.task.data[split])

    def __call__(self, policy: Policy, split: str, seed: int, episodes: int) -> Score:
        def part(first: int) -> Any:
            weights = policy.params, policy.shift, policy.scale
            return jax.device_get(self.program(stream(seed, STREAMS[split]), first, weights, self.data(split)))

        first = part(0)
        by_example = "examples" in first
        if by_example:
            scores, metrics, activity = first["examples"]
        else:
            parts = [first, *map(part, range(KEYS_A_CALL, episodes, KEYS_A_CALL))]
            scores, metrics, activity = jax.tree.map(lambda *x: np.concatenate(x)[:episodes], *parts)["keys"]
            activity = jax.tree.map(lambda x: x.sum(0, dtype=float), activity)

        score = Score(scores.mean(dtype=float))
        varies = len(scores) > 1 and (by_example or self.task.data is None or np.ptp(scores) > 0)
        score.stderr = float(scores.std(ddof=1, dtype=float)) / math.sqrt(len(scores)) if varies else None
        score.count, score.metrics = len(scores), metrics
        score.firing_rate, score.synaptic_operations = (None, None) if activity is None else _effort(policy, *activity)
        return score


def _effort(policy: Policy, steps: float, inputs: np.ndarray, counts: tuple[np.ndarray, ...]) -> tuple[float, float]:
    """The firing rate, and the synaptic operations a step: one for each event and each nonzero weight that it meets."""
    network, steps = policy.network, max(float(steps), 1.0)

    def fan_out(name: str) -> np.ndarray:
        weights = policy.params[name]
        return np.count_nonzero(weights.reshape(len(weights), -1), axis=1)

    if network.encoder == "current":
        operations = float(inputs @ fan_out("layer0.input"))
    else:  # encoders keep no count, so theirs is the usual one
        operations = (
            steps * network.ticks * spike_density(network.encoder, network.ticks) * fan_out("layer0.input").sum()
        )
    for i, (layer, spikes) in enumerate(zip(layers(network), counts, strict=True)):
        targets = [f"layer{i + 1}.input" if i + 1 < len(counts) else "readout.weight"]
        targets += [f"layer{i}.recurrent"] * (layer.recurrence != "none")
        operations += sum(float(spikes @ fan_out(name)) for name in targets)
    return float(sum(c.sum() for c in counts)) / (steps * network.ticks * sum(network.hidden)), float(
        operations / steps
    )


def _check_fit(policy: Policy, task: Task) -> None:
    if not isinstance(policy, Policy) or not isinstance(task, Task):
        raise UsageError("pass a policy and then a task, as in (run.policy, ne.task('cartpole')).")
    if (policy.inputs, policy.outputs) != (task.inputs, task.outputs):
        raise UsageError(
            f"the policy has {policy.inputs} inputs and {policy.outputs} outputs, but the task has {task.inputs} and "
            f"{task.outputs}. Use the task that it evolved on, or one of the same sizes."
        )
    if policy.labels and task.decoding.labels and policy.labels != task.decoding.labels:
        raise UsageError(f"the policy knows the labels {policy.labels}, but the task has {task.decoding.labels}.")


def evaluate(
    policy: Policy, task: Task, *, episodes: int = 1000, seed: int = 0, split: str = "test", backend: str = "auto"
) -> Score:
    """The task's score over `episodes` keys, or over the split's examples. It is a float with more attributes:
    `stderr`, `count`, `firing_rate`, `synaptic_operations` and `metrics`."""
    _check_fit(policy, task)
    check_count("episodes", episodes, high=10**7)
    check_count("seed", seed, low=0, high=2**32 - 1)
    check_choice("split", split, SPLITS)
    backend = backends.choose(backend, policy.network, policy.inputs, policy.outputs)
    return Scorer(task, policy.network, backend)(policy, split, seed, episodes)


@functools.lru_cache(maxsize=4)
def _recorder(task: Task, network: Network, backend: str) -> Any:
    return jax.jit(lambda weights, *rest: task.record(build(network, *weights, backend=backend), *rest))  # type: ignore[misc]


def rollout(policy: Policy, task: Task, key: Array | int = 0, *, backend: str = "auto") -> Episode:
    """One episode: `length`, `states`, `observations`, `actions`, `rewards`, and each layer's `spikes` and `voltage`.

    On a data set it is one validation example, with spikes and voltage alone.
    """
    _check_fit(policy, task)
    if task.record is None:
        raise UsageError("this task has no episodes to record. Call policy.net()(x, record=True) on an input instead.")
    backend = backends.choose(backend, policy.network, policy.inputs, policy.outputs)
    rest = [jax.random.key(key) if isinstance(key, int) else key] + ([task.data["validation"]] if task.data else [])
    whole = _recorder(task, policy.network, backend)((policy.params, policy.shift, policy.scale), *rest)
    length, spikes, voltage, *steps = jax.device_get(whole)
    length = int(length)
    spikes, voltage = jax.tree.map(lambda x: x[: length * policy.network.ticks], (spikes, voltage))
    return Episode(length, spikes, voltage, *jax.tree.map(lambda x: x[:length], steps))  # type: ignore[arg-type]
