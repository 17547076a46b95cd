"""Scores a policy on a task, and records single episodes."""

import functools
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from neuroevo.base import devices
from neuroevo.base.errors import UsageError, check_choice, check_count, check_number
from neuroevo.engine.programs import Program, kernels_do_the_work
from neuroevo.model import backends, costs, matching, parameters
from neuroevo.model.costs import Tally
from neuroevo.model.decoding import Decoding
from neuroevo.model.net import Net, build
from neuroevo.model.network import Network
from neuroevo.model.policy import Policy
from neuroevo.problems import levels
from neuroevo.problems.levels import FULL
from neuroevo.problems.task import SPLITS, Data, Episode, Task, has_levels, judge, require_levels

# A policy as a program's argument: params, shift, scale, any level, and its decoding if that is not the task's.
Operands = tuple[Mapping[str, ArrayLike], ArrayLike, ArrayLike, ArrayLike | None, *tuple[Decoding, ...]]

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
    costs: Mapping[str, float | None]  # NeuroBench's figures, by their names in result.json
    steps: float | None  # of an episode or example, on average
    balanced_accuracy: float | None  # a classifier's mean recall, over the classes that occur
    metrics: Mapping[str, np.ndarray]  # the task's own, for each episode or example
    _tally: Tally | None


class Scored(NamedTuple):
    """For each example or key. The examples' tally is summed already."""

    scores: Array | np.ndarray
    metrics: Mapping[str, Array | np.ndarray]
    tally: Tally | None


class Scorer:
    """Scores policies of one architecture, on this process's devices, compiling once."""

    def __init__(self, task: Task, network: Network, backend: str) -> None:
        self.task, self.network, self.backend = task, network, backend
        self.mesh = devices.mesh(devices.local())
        quickly = kernels_do_the_work(task, network, backend)
        self.program = Program(self._scores, self.mesh, quickly=quickly)
        self.fitness_program = Program(self._fitness_tally, self.mesh, quickly=quickly)
        self.data = functools.cache(lambda split: task.data and devices.replicate(task.data[split], self.mesh))

    def __call__(self, policy: Policy, split: str, seed: int, episodes: int, level: float = FULL) -> Score:
        """The score over the split's examples if the task gives one for each, and else over `episodes` keys."""
        words, operands = stream(seed, STREAMS[split]), _operands(policy, self.task, level)

        scored, by_example = self._sample(words, operands, split, episodes)
        tally = scored.tally
        if tally is None and self.task.score is not None:
            tally = self._measure_fitness(words, operands, split)

        scores, metrics = np.asarray(scored.scores), {name: np.asarray(x) for name, x in scored.metrics.items()}
        score = Score(scores.mean(dtype=float))
        varies = len(scores) > 1 and (by_example or self.task.data is None or np.ptp(scores) > 0)
        score.stderr = float(scores.std(ddof=1, dtype=float)) / math.sqrt(len(scores)) if varies else None
        score.count, score.metrics, score.balanced_accuracy = len(scores), metrics, None
        if self.task.decoding.labels and {"label", "prediction"} <= set(metrics):
            labelled = metrics["label"] >= 0
            label, prediction = metrics["label"][labelled], metrics["prediction"][labelled]
            score.metrics = metrics | {"label": label, "prediction": prediction}
            score.balanced_accuracy = _mean_recall(label.astype(int), prediction.astype(int))
        score._tally = tally
        score.firing_rate = None if tally is None else costs.firing_rate(policy, tally)
        score.synaptic_operations = None if tally is None else costs.synaptic_operations(policy, tally)
        score.costs = costs.measure(policy, tally)._asdict()
        score.steps = None if scored.tally is None else float(scored.tally.steps) / len(scores)
        return score

    def _sample(self, words: np.ndarray, operands: Operands, split: str, episodes: int) -> tuple[Scored, bool]:
        """The scores with their tally summed, and whether they are of examples and not of keys."""
        if (simulator := self.task.simulator) is not None:
            played = simulator.sample(self.network, self.backend, *_for_workers(operands, self.task), words, episodes)
            activity = jax.tree.map(lambda x: x.astype(float), played.activity)
            return Scored(played.rewards, played.metrics, costs.tally(activity)), False

        def part(first: int) -> dict[str, Scored]:
            return jax.device_get(self.program(words, np.int32(first), operands, self.data(split)))

        first = part(0)
        if "examples" in first:
            return first["examples"], True
        parts = [first, *map(part, range(KEYS_A_CALL, episodes, KEYS_A_CALL))]
        scored = jax.tree.map(lambda *x: np.concatenate(x)[:episodes], *parts)["keys"]
        return scored._replace(tally=jax.tree.map(lambda x: x.sum(0, dtype=float), scored.tally)), False

    def check(self) -> None:
        """Traces the score on each split, so that a mistake in it shows before the run and not after."""
        if self.task.simulator is not None:  # it was tried when the task was made
            return
        for split in ("validation", "test"):
            self.program.trace(*self._shapes(split))

    def start_compiling(self) -> None:
        if self.task.simulator is None:
            self.program.compile(*self._shapes("validation"))

    def _shapes(self, split: str) -> tuple[np.ndarray, np.int32, Operands, Data]:
        """The program's arguments, for a policy that has the task's decoding."""
        rows = parameters.table(self.network, self.task.inputs, self.task.outputs)
        params = {name: np.broadcast_to(np.float32(0), row.shape) for name, row in rows.items()}
        vector = np.zeros(self.task.inputs, np.float32)
        operands = params, vector, vector, _level(self.task, FULL)
        return stream(0, 0), np.int32(0), operands, self.task.data and self.task.data[split]

    def _scores(self, words: Array, first: Array, operands: Operands, data: Data) -> dict[str, Scored]:
        one = functools.partial(self._one, final=True)
        if self.task.data is not None and self.task.score is not None:
            whole = devices.alike(one, self.mesh)((operands, data), jax.random.wrap_key_data(words))
            if whole.scores.ndim:  # a score for each example: the split is the sample, and one key is enough
                return {"examples": whole}
        return {"keys": devices.spread(one, (operands, data), _keys(words, first), self.mesh)}

    def _one(self, fixed: tuple[Operands, Data], key: Array, *, final: bool) -> Scored:
        operands, data = fixed
        score, metrics, activity = judge(self.task, _net(self.network, self.backend, operands), key, data, final=final)
        return Scored(score, metrics, None if activity is None else costs.tally(activity))

    def _fitness_tally(self, words: Array, operands: Operands, data: Data) -> Tally | None:
        one = functools.partial(self._one, final=False)
        tallies = devices.spread(one, (operands, data), _keys(words, 0), self.mesh).tally
        return jax.tree.map(lambda x: x.sum(0), tallies)

    def _measure_fitness(self, words: np.ndarray, operands: Operands, split: str) -> Tally | None:
        """What the net does in the task's fitness, for a score that returns no activity."""
        for name in (split, "train"):
            try:
                return jax.device_get(self.fitness_program(words, operands, self.data(name)))
            except (TypeError, ValueError, LookupError, AttributeError, AssertionError):
                continue  # a fitness has to suit the training split alone, and only in a run
        return None


def _keys(words: Array, first: Array | int) -> Array:
    key = jax.random.wrap_key_data(words)
    return jax.vmap(functools.partial(jax.random.fold_in, key))(first + np.arange(KEYS_A_CALL))


def _mean_recall(label: np.ndarray, prediction: np.ndarray) -> float:
    counts, correct = np.bincount(label), np.bincount(label, label == prediction)
    return float(np.mean(correct[counts > 0] / counts[counts > 0]))


def _level(task: Task, level: float) -> np.float32 | None:
    check_number("level", level, high=FULL)
    if level != FULL:
        require_levels(task)
    return np.float32(level) if has_levels(task) else None


def _operands(policy: Policy, task: Task, level: float = FULL) -> Operands:
    decoding = matching.decoding_on(task.decoding, policy.decoding)
    shift = matching.shift_on(task.decoding, policy.decoding, policy.shift)
    if decoding == task.decoding:
        return policy.params, shift, policy.scale, _level(task, level)
    return policy.params, shift, policy.scale, _level(task, level), decoding


def _for_workers(operands: Operands, task: Task) -> tuple[Decoding, Any]:
    """A policy's decoding, and its parameters, shift and scale."""
    params, shift, scale, _, *decoding = operands
    return decoding[0] if decoding else task.decoding, (dict(params), shift, scale)


def _backend(name: str, policy: Policy, task: Task) -> str:
    choose = backends.choose if task.simulator is None else task.simulator.backend
    return choose(name, policy.network, policy.inputs, policy.outputs)


def _net(network: Network, backend: str, operands: Operands) -> Net:
    params, shift, scale, level, *decoding = operands
    net = levels.at(build(network, params, shift, scale, backend=backend), level)
    return replace(net, _decoding=decoding[0]) if decoding else net


def _check_fit(policy: Policy, task: Task) -> None:
    if not isinstance(policy, Policy) or not isinstance(task, Task):
        raise UsageError("pass a policy and then a task, as in (run.policy, ne.task('cartpole')).")
    by_label = policy.labels and task.decoding.labels  # the task may then have fewer classes
    if policy.inputs != task.inputs or (policy.outputs != task.outputs and not by_label):
        raise UsageError(
            f"the policy has {policy.inputs} inputs and {policy.outputs} outputs, but the task has {task.inputs} and "
            f"{task.outputs}. Use the task that it evolved on, or one of the same sizes."
        )


def evaluate(
    policy: Policy,
    task: Task,
    *,
    episodes: int = 1000,
    seed: int = 0,
    split: str = "test",
    backend: str = "auto",
    level: float = FULL,
) -> Score:
    """The task's score over `episodes` keys, or over the split's examples.

    What is scored is what `policy.step` or `policy.predict` gives: the policy's own bounds, pooling, labels and units.
    A task with a curriculum is scored at `level`.

    Returns:
        A float that also has `stderr`, `count`, `firing_rate`, `synaptic_operations`, `costs`, `steps`,
        `balanced_accuracy` and `metrics`.
    """
    _check_fit(policy, task)
    check_count("episodes", episodes, high=10**7)
    check_count("seed", seed, low=0, high=2**32 - 1)
    check_choice("split", split, SPLITS)
    return Scorer(task, policy.network, _backend(backend, policy, task))(policy, split, seed, episodes, level)


@functools.lru_cache(maxsize=4)
def _recorder(task: Task, network: Network, backend: str) -> jax.stages.Wrapped:
    def record(operands: Operands, key: Array, *data: Data) -> Episode:
        assert task.record is not None
        net = _net(network, backend, operands)
        return levels.call(task.record, net, key, *data, level=net._level)

    return jax.jit(record)


def rollout_shapes(policy: Policy, task: Task, backend: str) -> Episode:
    """What `rollout` would allocate for a task with a `record`. The two share one trace."""
    data = [task.data["validation"]] if task.data else []
    record = _recorder(task, policy.network, _backend(backend, policy, task))
    return jax.eval_shape(record, _operands(policy, task), jax.random.key(0), *data)


def rollout(policy: Policy, task: Task, key: Array | int = 0, *, backend: str = "auto", level: float = FULL) -> Episode:
    """One episode: `length`, `states`, `observations`, `actions`, `rewards`, and each layer's `spikes` and `voltage`.

    On a data set it is one validation example, with spikes and voltage alone.
    """
    _check_fit(policy, task)
    if task.record is None and task.simulator is None:
        raise UsageError("this task has no episodes to record. Call policy.net()(x, record=True) on an input instead.")
    backend = _backend(backend, policy, task)
    key = jax.random.key(key) if isinstance(key, int | np.integer) else key
    if task.simulator is not None:
        words = np.asarray(jax.random.key_data(key))
        return task.simulator.rollout(
            policy.network, backend, *_for_workers(_operands(policy, task, level), task), words
        )
    data = [task.data["validation"]] if task.data else []
    whole = _recorder(task, policy.network, backend)(_operands(policy, task, level), key, *data)
    length, spikes, voltage, *steps = jax.device_get(whole)
    length = int(length)
    spikes, voltage = jax.tree.map(lambda x: x[: length * policy.network.ticks], (spikes, voltage))
    return Episode(length, spikes, voltage, *jax.tree.map(lambda x: x[:length], steps))  # type: ignore[arg-type]
