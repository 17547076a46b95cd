"""The tag and the description of each scalar in TensorBoard."""

import re
from typing import NamedTuple

from neuroevo.problems.task import Task, is_data_set


class Scalar(NamedTuple):
    tag: str
    description: str  # it may name the units {fitness} and {score}


RATE = "in spikes per neuron per tick"
# By their names in metrics.jsonl, and then those that TensorBoard alone gets.
KNOWN = {
    "fitness_mean": Scalar("fitness/mean", "The population's mean fitness: {fitness}."),
    "fitness_max": Scalar("fitness/max", "The best candidate's fitness: {fitness}."),
    "fitness_std": Scalar("fitness/std", "The standard deviation of the candidates' fitness: {fitness}."),
    "validation_score": Scalar("fitness/validation_score", "The current network's validation score: {score}."),
    "level": Scalar("level/current", "The level of the curriculum, from 0 to 1. Fitness is measured at this level."),
    "level_score": Scalar("level/validation_score", "The validation score at the current level: {score}."),
    "firing_rate": Scalar("network/firing_rate", f"The population's firing rate over all layers, {RATE}."),
    "synaptic_operations": Scalar(
        "network/synaptic_operations", "Nonzero weights that a spike or an input meets, per step of validation."
    ),
    "synapses": Scalar("network/synapses", "The synapses that pruning has left."),
    "non_finite": Scalar("population/non_finite", "The number of candidates whose fitness is NaN or infinite."),
    "sigma": Scalar("strategy/sigma", "The size of mutations, in units of each parameter's scale."),
    "learning_rate": Scalar("strategy/learning_rate", "The step size, in units of each parameter's scale."),
    "gradient_norm": Scalar("strategy/gradient_norm", "The gradient's length before clipping, in the genome's units."),
    "slope": Scalar("strategy/slope", "The surrogate's slope. It rises over its setting while gradients explode."),
    "dropped": Scalar("strategy/dropped", "The share of batches that gave no finite update, from 0 to 1."),
    "task/episode_length": Scalar("task/episode_length", "The mean length of the population's episodes, in steps."),
    "generations_per_second": Scalar(
        "throughput/generations_per_second", "Generations per second, without validation."
    ),
    "steps_per_second": Scalar("throughput/steps_per_second", "Input steps per second, over all candidates."),
    "seconds": Scalar("throughput/seconds", "The run's wall time so far, in seconds."),
    "evaluations": Scalar("throughput/evaluations", "The number of candidates evaluated so far."),
    "mean_minus_std": Scalar("population/mean_minus_std", "The mean fitness less its deviation: {fitness}."),
    "mean_plus_std": Scalar("population/mean_plus_std", "The mean fitness plus its deviation: {fitness}."),
    # HParams opens on the tags that sort first, which these two do.
    "champion_test": Scalar("fitness/champion_test", "The champion's test score: {score}."),
    "champion_validation": Scalar("fitness/champion_validation", "The champion's validation score: {score}."),
    "test_score": Scalar("fitness/test_score", "The champion's test score: {score}."),
    "test_firing_rate": Scalar("network/test_firing_rate", f"The champion's firing rate in the test, {RATE}."),
}
# Metrics that keep their names as tags, by pattern.
GROUPS = {
    r"layer\d+/firing_rate": f"The population's firing rate in this layer, {RATE}.",
    r"layer\d+/silent": "The share of this layer's neurons that never fire, from 0 to 1.",
    r"layer\d+/saturated": "The share of this layer's neurons that fire in over 90% of ticks, from 0 to 1.",
    r"task/.*": "The population's mean of a metric of the task, in the task's units. {metric}",
    r"callback/.*": "Logged by the run's callback, in its units.",
}


def describe(name: str, task: Task) -> Scalar:
    """The scalar for a metric. No text of the user's enters its description, which TensorBoard reads as Markdown."""
    in_groups = (Scalar(name, text) for pattern, text in GROUPS.items() if re.fullmatch(pattern, name, re.DOTALL))
    other = Scalar(f"strategy/{name}", "A metric of the strategy, in its units.")
    tag, description = KNOWN.get(name) or next(in_groups, other)
    return Scalar(tag, description.format(**_units(task)).strip())


def _units(task: Task) -> dict[str, str]:
    if is_data_set(task):
        score = "accuracy, from 0 to 1" if task.decoding.labels else "R², which is 1 at best"
        return {"fitness": "minus the loss on a batch", "score": score, "metric": "It is measured on the batch."}
    if task.decoding.actions is not None:
        reward = "the return of an episode"
        return {"fitness": reward, "score": reward, "metric": "It is summed over each episode."}
    own = "what the task's `fitness` returns"
    return {"fitness": own, "score": "what the task's `score` returns" if task.score else own, "metric": ""}
