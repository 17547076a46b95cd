"""What a run shows in TensorBoard. It sorts groups by name and opens the first two: fitness and images.

tensorboardX is slow to import, so a run imports this module only after its first generation.
"""

import contextlib
import functools
import os
import re
import struct
import time
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from PIL.Image import Image
from tensorboardX import summary
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import HistogramProto, Summary, SummaryMetadata
from tensorboardX.record_writer import masked_crc32c

from neuroevo.base.errors import first_line
from neuroevo.engine.experiment import Experiment
from neuroevo.engine.scoring import Score
from neuroevo.model import lowering
from neuroevo.model.genome import Coding
from neuroevo.model.parameters import Parameter, Role
from neuroevo.model.policy import Policy
from neuroevo.problems.task import Task, is_data_set
from neuroevo.reports import episodes, pictures
from neuroevo.reports.logs import Logs

# Fitness and score never share a chart: on a data set, one is a loss and the other an accuracy.
LAYOUT = {
    "fitness": {
        "mean and best": ["Multiline", ["fitness/(mean|max)$"]],
        "mean and spread": ["Margin", ["fitness/mean", "population/mean_minus_std", "population/mean_plus_std"]],
        "validation score": ["Multiline", ["(fitness|level)/validation_score$", "fitness/champion_validation$"]],
    },
    "layers": {name: ["Multiline", [rf"layer\d+/{name}$"]] for name in ("firing_rate", "silent", "saturated")},
}
# `data_class: DATA_CLASS_SCALAR`, which tensorboardX's messages lack. Without it TensorBoard drops a description.
SCALAR_CLASS = b"\x20\x01"
RECORDED_STEPS = 2000  # of an episode, where the task's `record` takes a limit


class Board:
    """Writes a run's events, from the generation after `logs.generation` on.

    They go straight to the file, not through tensorboardX's queue, which loses its content when the process is killed.

    Args:
        logs: the run's, whose event files are not yet open.
        experiment: the run's.
        config: the text of its config.toml.
        settings: the same, flat, under the names of their flags.
    """

    def __init__(self, logs: Logs, experiment: Experiment, config: str, settings: Mapping[str, Any]) -> None:
        self.logs, self.experiment = logs, experiment
        self.tags: dict[str, str] = {}  # of the metrics that have been described
        self.has_histograms = False  # of the last generation
        coding = Coding(experiment.network, experiment.task.inputs, experiment.task.outputs)
        self.learnt = [coding.genes[name] for name in coding.evolving]

        begun, version = logs.generation, _record(file_version="brain.Event:2")
        shown = Summary(value=[text(config), *summary.custom_scalars(LAYOUT).value, *_row(settings)])
        logs.open_events(preface=version + _record(step=begun, summary=shown))
        # A TensorBoard that is open already has read what a resume has cut. This tells it to forget that.
        logs.events(version + _record(step=begun + 1, session_log=SessionLog(status=SessionLog.START)))

    def generation(self, line: Mapping[str, Any], centre: Policy | None, champion_score: float | None) -> None:
        """From its line of metrics.jsonl. `centre` is the current policy, and is read only where it was validated."""
        generation = line["generation"]
        numbers = {name: x for name, x in line.items() if name != "generation"}
        if (mean := line["fitness_mean"]) is not None and (std := line["fitness_std"]) is not None:
            numbers |= {"mean_minus_std": mean - std, "mean_plus_std": mean + std}
        due = generation == 1
        if "validation_score" in line:
            numbers["champion_validation"] = champion_score
            due |= are_due(generation // self.experiment.options.validate_every)
        shapes = of_policy(centre, self.learnt) if centre and due else []
        self._write(generation, [*self._scalars(numbers), *shapes])
        self.has_histograms = due

    def pictures(self, generation: int, policy: Policy, validation: Score) -> None:
        """Of the champion: now and then during a run, and at its end."""
        self._write(generation, champion(self.experiment, policy, validation))

    def close(self, result: Mapping[str, Any], centre: Policy) -> None:
        """Once the champion is tested, with the content of result.json."""
        numbers = {name: result[name] for name in ("test_score", "test_firing_rate")}
        numbers |= {"champion_test": result["test_score"], "champion_validation": result["validation_score"]}
        shapes = [] if self.has_histograms else of_policy(centre, self.learnt)
        _, _, success = summary.hparams({}, {})
        self._write(result["generations"], [*self._scalars(numbers), *shapes, *success.value])

    def _scalars(self, numbers: Mapping[str, float | None]) -> Iterator[Summary.Value]:
        for name, x in numbers.items():
            if x is None:
                continue
            if name in self.tags:
                yield Summary.Value(tag=self.tags[name], simple_value=x)
                continue
            self.tags[name], description = describe(name, self.experiment.task)
            metadata = SummaryMetadata(plugin_data={"plugin_name": "scalars"}, summary_description=description)
            metadata.MergeFromString(SCALAR_CLASS)
            yield Summary.Value(tag=self.tags[name], simple_value=x, metadata=metadata)

    def _write(self, generation: int, values: Iterable[Summary.Value]) -> None:
        self.logs.events(_record(step=generation, summary=Summary(value=values)))


def _record(**fields: Any) -> bytes:
    """An event, as a file holds it."""
    data = Event(wall_time=time.time(), **fields).SerializeToString()
    size = struct.pack("<Q", len(data))
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in (size, data))


def text(config: str) -> Summary.Value:
    # Indented lines are code to Markdown, and unlike a fence no user's text can end them.
    (shown,) = summary.text("config", "\n".join(f"    {line}" for line in config.splitlines())).value
    shown.tag = "config"
    return shown


def _row(settings: Mapping[str, Any]) -> Iterable[Summary.Value]:
    """For HParams, which opens on five settings: those that differ between runs, and then by name, capitals first."""
    named = dict(settings)
    named["Task"] = os.path.basename(named.pop("task"))
    # Without the first part, a list of columns, TensorBoard shows the settings of all runs and not just of one.
    _, start, _ = summary.hparams(named, {})
    return start.value


def champion(experiment: Experiment, policy: Policy, validation: Score) -> list[Summary.Value]:
    """Its confusion matrix, rasters and animation, as far as the task has them."""
    values = []
    task, metrics, episode = experiment.task, validation.metrics, None
    if policy.labels and {"label", "prediction"} <= set(metrics):
        with _optional("confusion matrix"):
            truth, guess = (metrics[name].astype(int) for name in ("label", "prediction"))
            values.append(_image("confusion", pictures.confusion(truth, guess, policy.labels)))
    with _optional("spike raster or animation"):
        if episodes.has_episodes(task):  # always the same one, so that a run's pictures differ by the champion alone
            episode = episodes.episode(policy, task, 0, experiment.options.backend, RECORDED_STEPS)
        for i, recorded in enumerate(zip(episode.spikes, episode.voltage, strict=True) if episode else ()):
            threshold, name = policy.params.get(f"layer{i}.threshold"), f"layer{i}"
            if policy.network.chip is not None:  # its voltages are whole numbers, in a unit for each neuron
                threshold = lowering.thresholds(policy.network, policy.params, policy.scale)[i]
            values.append(_image(f"raster_{name}", pictures.raster(*recorded, threshold, policy.network.dt, name)))
    if task.render and episode and episode.states is not None:
        with _optional("animation from the task's render"):
            frames = pictures.frames(functools.partial(episodes.frame, task, episode), int(episode.length))
            values.append(_image("episode", *frames))
    return values


@contextlib.contextmanager
def _optional(panel: str) -> Iterator[None]:
    """These panels run users' code, and no picture is worth a run."""
    try:
        yield
    except Exception as error:
        warnings.warn(f"TensorBoard gets no {panel}. {type(error).__name__}: {first_line(error)}", stacklevel=1)


def _image(name: str, *frames: Image) -> Summary.Value:
    width, height = frames[0].size
    image = Summary.Image(height=height, width=width, colorspace=3, encoded_image_string=pictures.encode(*frames))
    return Summary.Value(tag=f"images/{name}", image=image)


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


ROLES = {Role.WEIGHT: "weights", Role.BIAS: "weights", Role.TIME_CONSTANT: "time_constants"}  # or else "neurons"
BINS, SAMPLES = 30, 2**17
AT_EACH_PACE = 8  # histograms, before the gaps between them double


def are_due(validation: int) -> bool:
    """After the first 16 validations ever fewer get histograms, so a run of any length has a few dozen."""
    return validation % 2 ** (validation // (2 * AT_EACH_PACE)).bit_length() == 0


def of_policy(policy: Policy, parameters: Iterable[Parameter]) -> list[Summary.Value]:
    found = [(parameter, _histogram(policy.params[parameter.name])) for parameter in parameters]
    return [
        Summary.Value(tag=f"{ROLES.get(parameter.role, 'neurons')}/{parameter.name}", histo=histogram)
        for parameter, histogram in found
        if histogram is not None
    ]


def _histogram(array: np.ndarray) -> HistogramProto | None:
    x = array.ravel()
    x = (x[np.random.default_rng(0).integers(x.size, size=SAMPLES)] if x.size > SAMPLES else x).astype(float)
    x = x[np.isfinite(x) & ((x != 0) | (array.ndim == 1) | ~x.any())]  # a zero in a matrix is an absent synapse
    if not x.size:
        return None
    margin = 0.0 if np.ptp(x) else 0.01 * (abs(x[0]) or 1)
    counts, edges = np.histogram(x, BINS, (x.min() - margin, x.max() + margin))
    return HistogramProto(
        min=edges[0], max=edges[-1], num=x.size, sum=x.sum(), sum_squares=x @ x, bucket_limit=edges[1:], bucket=counts
    )
