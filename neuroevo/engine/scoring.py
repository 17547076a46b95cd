"""Scores a policy on a task, and records single episodes."""

import math
from collections.abc import Mapping

import jax
import numpy as np
from jax import Array

from neuroevo.base.errors import UsageError, check_choice, check_count, check_number
from neuroevo.engine import evaluators
from neuroevo.engine.evaluators import Evaluator, KeyWords, Operands
from neuroevo.model import costs, matching, trimming
from neuroevo.model.costs import Tally
from neuroevo.model.faults import ALIVE, NO_FAULTS, Faults
from neuroevo.model.policy import Policy
from neuroevo.problems import baselines, supervised
from neuroevo.problems.levels import FULL
from neuroevo.problems.task import SPLITS, Episode, Task, data_set, has_levels, require_levels

STREAMS = {"train": 2**32 - 3, "validation": 2**32 - 2, "test": 2**32 - 1}  # generations take the low numbers


def stream(seed: int, index: int) -> KeyWords:
    """The words of a key. Index 0 starts a run, and generation g uses index g."""
    return np.array([seed, index], np.uint32)


class Score(float):
    """A mean score, as a number that also tells how it came about."""

    name: str | None = None  # of a data set's score: accuracy, balanced_accuracy or r2
    stderr: float | None  # None with a single value, or a single group
    count: int  # episodes or examples
    firing_rate: float | None  # spikes per neuron per tick; None if the task returns no activity
    synaptic_operations: float | None  # a step
    costs: Mapping[str, float | None]  # NeuroBench's figures, by their names in result.json
    steps: float | None  # of an episode or example, on average
    balanced_accuracy: float | None  # a classifier's mean recall, over the classes that occur
    metrics: Mapping[str, np.ndarray]  # the task's own, for each episode or example
    _tally: Tally | None
    # The error with no regard to groups. Policies are compared on the same groups, so their differences cancel.
    _margin: float = 0.0


class Scorer:
    """Scores policies of one architecture, compiling once."""

    def __init__(self, evaluator: Evaluator) -> None:
        self.evaluator, self.task = evaluator, evaluator.task

    def __call__(
        self, policy: Policy, split: str, seed: int, episodes: int, level: float = FULL, alive: np.ndarray | None = None
    ) -> Score:
        """The score over the split's examples if the task gives one for each, and else over `episodes` keys.

        `alive` has a float32 for each hidden neuron, which is 0 for one that is to be dead.
        """
        words, operands = stream(seed, STREAMS[split]), _operands(policy, self.task, level)
        if alive is not None:
            operands = ({**operands[0], ALIVE: alive}, *operands[1:])

        scored, by_example = self.evaluator.sample(operands, words, split, episodes)
        tally = scored.tally
        if tally is None and self.task.score is not None:
            tally = self.evaluator.tally_of_fitness(operands, words, split)

        scores, metrics = np.asarray(scored.scores), {name: np.asarray(x) for name, x in scored.metrics.items()}
        score = Score(scores.mean(dtype=float))
        varies = len(scores) > 1 and (by_example or self.task.data is None or np.ptp(scores) > 0)
        score.stderr = float(scores.std(ddof=1, dtype=float)) / math.sqrt(len(scores)) if varies else None
        score._margin = score.stderr or 0.0
        if (data := data_set(self.task)) and self.task.score is data.fields["score"]:
            score.name = data.score
        if data and by_example and (clusters := data.clusters[split]) is not None and len(clusters) == len(scores):
            # A few groups may agree by chance, and the examples of one are no better than independent ones.
            score.stderr = None if (error := _clustered_error(scores, clusters)) is None else max(error, score._margin)
        score.count, score.metrics, score.balanced_accuracy = len(scores), metrics, None
        if self.task.decoding.labels and {"label", "prediction"} <= set(metrics):
            labelled = metrics["label"] >= 0
            label, prediction = metrics["label"][labelled], metrics["prediction"][labelled]
            score.metrics = metrics | {"label": label, "prediction": prediction}
            score.balanced_accuracy = baselines.mean_recall(label.astype(int), prediction.astype(int))
        score._tally = tally
        score.firing_rate = None if tally is None else costs.firing_rate(policy, tally)
        score.synaptic_operations = None if tally is None else costs.synaptic_operations(policy, tally)
        score.costs = costs.measure(policy, tally)._asdict()
        score.steps = None if scored.tally is None else float(scored.tally.steps) / len(scores)
        return score


def _clustered_error(scores: np.ndarray, clusters: np.ndarray) -> float | None:
    """The standard error of the mean, where only whole clusters of the scores are independent of each other."""
    residuals = np.bincount(clusters, scores - scores.mean(dtype=float))
    count = len(residuals)
    return math.sqrt(count / (count - 1) * (residuals**2).sum()) / len(scores) if count > 1 else None


def _level(task: Task, level: float) -> np.float32 | None:
    check_number("level", level, high=FULL)
    if level != FULL:
        require_levels(task)
    return np.float32(level) if has_levels(task) else None


def _operands(policy: Policy, task: Task, level: float = FULL) -> Operands:
    decoding = matching.decoding_on(task.decoding, policy.decoding)
    shift = matching.shift_on(decoding, policy.decoding, policy.shift)
    if decoding == task.decoding:
        return policy.params, shift, policy.scale, _level(task, level)
    return policy.params, shift, policy.scale, _level(task, level), decoding


def _evaluator(policy: Policy, task: Task, backend: str, faults: Faults) -> Evaluator:
    kind = evaluators.for_task(task)
    return kind(task, policy.network, kind.choose_backend(backend, task, policy.network), faults)


def _fitted(policy: Policy, task: Task, *, to_score: bool) -> Task:
    """The task as the policy is to run on it."""
    if not isinstance(policy, Policy) or not isinstance(task, Task):
        raise UsageError("pass a policy and then a task, as in (run.policy, ne.task('cartpole')).")
    if to_score or policy.decoding != task.decoding:
        task = supervised.adapted(task, policy, "score")
    if (policy.inputs, policy.outputs) != (task.inputs, task.outputs):
        raise UsageError(
            f"the policy has {policy.inputs} inputs and {policy.outputs} outputs, but the task has {task.inputs} and "
            f"{task.outputs}. Use the task that it evolved on, or one of the same sizes."
        )
    return task


def require_new_examples(task: Task, split: str) -> None:
    """Refuses a held-out split in which every example is one that the policy learns from."""
    if (data := data_set(task)) and split in data.spent:
        raise UsageError(data.spent[split])


def evaluate(
    policy: Policy,
    task: Task,
    *,
    episodes: int = 1000,
    seed: int = 0,
    split: str = "test",
    backend: str = "auto",
    level: float = FULL,
    mismatch: float = 0.0,
    dead: float = 0.0,
) -> Score:
    """The task's score over `episodes` keys, or over the split's examples.

    What is scored is what `policy.step` or `policy.predict` gives: the policy's own bounds, pooling, labels and units.
    Examples that it was trained on, or in a test chosen on, do not count.
    A task with a curriculum is scored at `level`. With `mismatch` or `dead`, each episode or example runs on a faulty
    device of its own, as in a run with those settings.

    Returns:
        A float that also has `name`, `stderr`, `count`, `firing_rate`, `synaptic_operations`, `costs`, `steps`,
        `balanced_accuracy` and `metrics`.
    """
    task = _fitted(policy, task, to_score=True)
    check_count("episodes", episodes, high=10**7)
    check_count("seed", seed, low=0, high=2**32 - 1)
    check_choice("split", split, SPLITS)
    require_new_examples(task, split)
    return Scorer(_evaluator(policy, task, backend, Faults(mismatch, dead)))(policy, split, seed, episodes, level)


def without_each_neuron(
    policy: Policy, task: Task, *, episodes: int, seed: int, backend: str
) -> tuple[Score, np.ndarray]:
    """The validation score, and for each hidden neuron the score on the same episodes or examples when it is dead."""
    task = _fitted(policy, task, to_score=True)
    check_count("episodes", episodes, high=10**7)
    check_count("seed", seed, low=0, high=2**32 - 1)
    require_new_examples(task, "validation")
    scorer, needed = Scorer(_evaluator(policy, task, backend, NO_FAULTS)), np.concatenate(trimming.needed(policy))

    def without(neuron: int | None) -> Score:
        alive = np.float32(1) - (np.arange(len(needed)) == neuron)
        return scorer(policy, "validation", seed, episodes, alive=alive)

    with scorer.evaluator.kept_ready(task):
        intact = without(None)
        return intact, np.array([without(neuron) if counts else intact for neuron, counts in enumerate(needed)])


def rollout(
    policy: Policy,
    task: Task,
    key: Array | int = 0,
    *,
    backend: str = "auto",
    level: float = FULL,
    mismatch: float = 0.0,
    dead: float = 0.0,
) -> Episode:
    """One episode: `length`, `states`, `observations`, `actions`, `rewards`, and each layer's `spikes` and `voltage`.

    On a data set it is one validation example, with spikes and voltage alone.
    """
    return recorded(policy, task, key, backend, level=level, faults=Faults(mismatch, dead))


def recorded(
    policy: Policy,
    task: Task,
    key: Array | int,
    backend: str,
    *,
    level: float = FULL,
    limit: int | None = None,
    faults: Faults = NO_FAULTS,
) -> Episode:
    """`rollout`, cut at `limit` steps. A task that cannot be cut short is refused if its episodes are very large."""
    task = _fitted(policy, task, to_score=False)
    if not evaluators.has_episodes(task):
        raise UsageError("this task has no episodes to record. Call policy.net()(x, record=True) on an input instead.")
    key = jax.random.key(key) if isinstance(key, int | np.integer) else key
    return _evaluator(policy, task, backend, faults).record(_operands(policy, task, level), key, limit)
