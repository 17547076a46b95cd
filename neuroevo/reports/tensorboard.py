"""What a run shows in TensorBoard. It sorts groups by name and opens the first two: fitness and images.

tensorboardX is slow to import, so a run imports this module only after its first generation.
"""

import contextlib
import functools
import importlib.util
import io
import os
import re
import struct
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import PIL.Image
from PIL.Image import Image
from tensorboardX import summary
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import HistogramProto, Summary, SummaryMetadata
from tensorboardX.record_writer import masked_crc32c

from neuroevo.base.errors import first_line, warn
from neuroevo.engine import evaluators, scoring
from neuroevo.engine.experiment import Experiment
from neuroevo.engine.scoring import Score
from neuroevo.model import lowering
from neuroevo.model.genome import Coding
from neuroevo.model.parameters import Parameter, Role
from neuroevo.model.policy import Policy
from neuroevo.problems.task import Task, is_data_set
from neuroevo.reports import archive_plots, console, episodes, pictures, tables
from neuroevo.reports.logs import Logs
from neuroevo.reports.tables import Column
from neuroevo.search.goals import COSTS

# `data_class: DATA_CLASS_SCALAR`, which tensorboardX's messages lack. Without it TensorBoard drops a description.
SCALAR_CLASS = b"\x20\x01"
FILE_VERSION = "brain.Event:2"
RECORDED_STEPS = 2000  # of an episode, where the task's `record` takes a limit
MOST_TABULATED = 100  # classes in the confusion matrix as text
HISTOGRAMS = {Role.WEIGHT: "weights", Role.BIAS: "weights", Role.TIME_CONSTANT: "time_constants"}  # or else "neurons"
BINS, SAMPLES = 30, 2**17
AT_EACH_PACE = 8  # histograms, before the gaps between them double


class Scalar(NamedTuple):
    """Both may name the fields of `Units`."""

    tag: str
    description: str


class Units(NamedTuple):
    """Runs share a chart where they share a tag. So an accuracy or a loss has other tags than a return."""

    fitness: str
    score: str
    metric: str = ""
    score_name: str = "score"  # in a tag
    score_suffix: str = ""
    fitness_suffix: str = ""


RATE = "in spikes per neuron per tick"
# By their names in metrics.jsonl, and then those that TensorBoard alone gets.
SCALARS = {
    "fitness_mean": Scalar("fitness/mean{fitness_suffix}", "The population's mean fitness: {fitness}."),
    "fitness_max": Scalar("fitness/max{fitness_suffix}", "The best candidate's fitness: {fitness}."),
    "fitness_std": Scalar("fitness/std{fitness_suffix}", "The deviation of the candidates' fitness: {fitness}."),
    "validation_score": Scalar("fitness/validation_{score_name}", "The current network's validation score: {score}."),
    "hypervolume": Scalar("fitness/hypervolume", "The volume that the front dominates, by validation values."),
    "coverage": Scalar("fitness/coverage", "The share of the repertoire's cells with a validated member, from 0 to 1."),
    "qd_score": Scalar("fitness/qd_score", "The sum of the members' validation scores, from 0 or the lowest so far."),
    "members": Scalar("population/members", "The number of networks in the front or the repertoire."),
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
    "mean_minus_std": Scalar("population/mean_minus_std{fitness_suffix}", "Mean fitness less deviation: {fitness}."),
    "mean_plus_std": Scalar("population/mean_plus_std{fitness_suffix}", "Mean fitness plus deviation: {fitness}."),
    # HParams opens on the tags that sort first, which these two do.
    "champion_test": Scalar("fitness/champion_test{score_suffix}", "The champion's test score: {score}."),
    "champion_validation": Scalar("fitness/champion_validation{score_suffix}", "The champion's validation: {score}."),
}
# By their names in result.json.
RESULTS = {
    "test_score": Scalar("fitness/test_{score_name}", "The champion's test score: {score}."),
    "test_firing_rate": Scalar("network/test_firing_rate", f"The champion's firing rate in the test, {RATE}."),
    "test_stderr": Scalar("result/test_stderr{score_suffix}", "The standard error of the champion's test score."),
    "test_balanced_accuracy": Scalar("result/balanced_accuracy", "The champion's mean recall in the test."),
    "champion_generation": Scalar("result/champion_generation", "The generation that the champion is from."),
    "footprint": Scalar("result/footprint", "The champion's parameters and state, in bytes."),
    "connection_sparsity": Scalar("result/connection_sparsity", "The share of the champion's weights that are zero."),
    "activation_sparsity": Scalar("result/activation_sparsity", "The share of its neurons' outputs that are zero."),
    "effective_acs": Scalar("result/effective_acs", "The champion's accumulates per step of the test."),
    "effective_macs": Scalar("result/effective_macs", "The champion's multiply-accumulates per step of the test."),
    "dense_operations": Scalar("result/dense_operations", "The champion's operations per step, with all zeros."),
}
# Metrics that keep their names as tags, by pattern.
PATTERNS = {
    "|".join(COSTS): "The population's mean of this cost.",
    r"layer\d+/firing_rate": f"The population's firing rate in this layer, {RATE}.",
    r"layer\d+/silent": "The share of this layer's neurons that never fire, from 0 to 1.",
    r"layer\d+/saturated": "The share of this layer's neurons that fire in over 90% of ticks, from 0 to 1.",
    r"task/.*": "The population's mean of a metric of the task, in the task's units. {metric}",
    r"callback/.*": "Logged by the run's callback, in its units.",
}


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
        self.logs, self.experiment, self.config = logs, experiment, config
        # HParams opens on five settings: those that differ between runs, and then by name, capitals first.
        self.row = dict(settings)
        self.row["Task"] = os.path.basename(self.row.pop("task"))
        self.tags: dict[str, str] = {}  # of the metrics that have been described
        self.has_histograms = False  # of the last generation
        coding = Coding(experiment.network, experiment.task.inputs, experiment.task.outputs)
        self.learnt = [coding.genes[name] for name in coding.evolving]

        logs.open_events(self._preface())
        # A TensorBoard that is open already has read what a resume has cut. This tells it to forget that.
        forget = _record(step=logs.generation + 1, session_log=SessionLog(status=SessionLog.START))
        logs.events(_record(file_version=FILE_VERSION) + forget)

    def generation(self, line: Mapping[str, Any], centre: Policy | None, champion_score: float | None) -> None:
        """From its line of metrics.jsonl. `centre` is the current policy, and is read only where it was validated."""
        generation = line["generation"]
        numbers = {name: x for name, x in line.items() if name != "generation"}
        if (mean := line["fitness_mean"]) is not None and (std := line["fitness_std"]) is not None:
            numbers |= {"mean_minus_std": mean - std, "mean_plus_std": mean + std}
        due = generation == 1
        if "validation_score" in line:
            numbers["champion_validation"] = champion_score
            due |= histograms_are_due(generation // self.experiment.options.validate_every)
        shapes = histograms(centre, self.learnt) if centre and due else []
        self._write(generation, [*self._scalars(numbers), *shapes])
        self.has_histograms = due

    def pictures(self, generation: int, policy: Policy, validation: Score) -> None:
        """Of the champion: now and then during a run, and at its end."""
        self._write(generation, champion(self.experiment, policy, validation))

    def archive(self, generation: int, values: Mapping[str, np.ndarray]) -> None:
        """The front or the heat map, from the members' validation values."""
        if importlib.util.find_spec("matplotlib") is None:  # it comes with TensorBoard, in one extra
            return
        with _optional("picture of the archive"):
            runs = {"": [archive_plots.Drawn(values, None)]}
            content = archive_plots.draw(self.experiment.options.goals, runs, ".png")
            self._write(generation, [_image("archive", PIL.Image.open(io.BytesIO(content)).convert("RGB").reduce(2))])

    def close(self, result: Mapping[str, Any], last: Mapping[str, Any], centre: Policy) -> None:
        """Once the champion is tested, with the content of result.json, and what the `last` line has gained since."""
        numbers = {**last, **{name: result[name] for name in RESULTS}}
        numbers |= {"champion_test": result["test_score"], "champion_validation": result["validation_score"]}
        shapes = [] if self.has_histograms else histograms(centre, self.learnt)
        _, _, success = summary.hparams({}, {})
        told = verbatim("champion", f"{console.test(result)}\nfrom generation {result['champion_generation']}")
        self._write(result["generations"], [*self._scalars(numbers), *shapes, told, *success.value])
        if result["test_score"] is not None:  # as a metric it comes after five settings, off most screens
            self.row["Test score"] = result["test_score"]
            self.logs.write_preface(self._preface())

    def _preface(self) -> bytes:
        # Without the first part, a list of columns, HParams shows the settings of all runs and not just of one.
        _, row, _ = summary.hparams(self.row, {})
        layout = summary.custom_scalars(_layout(self.experiment.task))
        shown = Summary(value=[verbatim("config", self.config), *layout.value, *row.value])
        return _record(file_version=FILE_VERSION) + _record(step=self.logs.generation, summary=shown)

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


def _markdown(tag: str, source: str) -> Summary.Value:
    (shown,) = summary.text(tag, source).value
    shown.tag = tag
    return shown


def verbatim(tag: str, text: str) -> Summary.Value:
    # Indented lines are code to Markdown, and unlike a fence no user's text can end them.
    return _markdown(tag, "\n".join(f"    {line}" for line in text.splitlines()))


def describe(name: str, task: Task) -> Scalar:
    """The scalar for a metric. No text of the user's enters its description, which TensorBoard reads as Markdown."""
    units = _units(task)._asdict()
    if known := SCALARS.get(name) or RESULTS.get(name):
        return Scalar(*(text.format(**units) for text in known))
    for pattern, description in PATTERNS.items():
        if re.fullmatch(pattern, name, re.DOTALL):
            return Scalar(name, description.format(**units).strip())
    return Scalar(f"strategy/{name}", "A metric of the strategy, in its units.")


def _units(task: Task) -> Units:
    if is_data_set(task):
        name, score = (
            ("accuracy", "accuracy, from 0 to 1") if task.decoding.labels else ("r2", "R², which is 1 at best")
        )
        if task.decoding.balanced:
            name, score = "balanced_accuracy", "the mean of the classes' recalls, from 0 to 1"
        return Units("minus the loss on a batch", score, "It is measured on the batch.", name, f"_{name}", "_on_batch")
    if task.decoding.actions is not None:
        return Units("the return of an episode", "the return of an episode", "It is summed over each episode.")
    own = "what the task's `fitness` returns"
    return Units(own, "what the task's `score` returns" if task.score else own)


def _layout(task: Task) -> dict[str, Any]:
    """The charts of the tab Custom Scalars. Runs' charts are merged by their titles, so these name the units."""

    def tags(*names: str, end: str = "$") -> list[str]:
        return [describe(name, task).tag + end for name in names]

    units = _units(task)
    where = units.fitness_suffix.replace("_", " ")
    fitness = {
        f"mean and best{where}": ["Multiline", tags("fitness_mean", "fitness_max")],
        f"mean and spread{where}": ["Margin", tags("fitness_mean", "mean_minus_std", "mean_plus_std", end="")],
        f"validation {units.score_name}": ["Multiline", tags("validation_score", "level_score", "champion_validation")],
    }
    layers = {name: ["Multiline", [rf"layer\d+/{name}$"]] for name in ("firing_rate", "silent", "saturated")}
    return {"fitness": fitness, "layers": layers}


def champion(experiment: Experiment, policy: Policy, validation: Score) -> list[Summary.Value]:
    """Its confusion matrix, rasters and animation, as far as the task has them."""
    values = []
    task, metrics, episode = experiment.task, validation.metrics, None
    if policy.labels and {"label", "prediction"} <= set(metrics):
        with _optional("confusion matrix"):
            truth, guess = (metrics[name].astype(int) for name in ("label", "prediction"))
            values.append(_image("confusion", pictures.confusion(truth, guess, policy.labels)))
            if len(policy.labels) <= MOST_TABULATED:
                values.append(_confusion_table(truth, guess, policy.labels))
    with _optional("spike raster or animation"):
        if evaluators.has_episodes(task):  # always the same one, so that a run's pictures differ by the champion alone
            episode = scoring.recorded(policy, task, 0, experiment.options.backend, limit=RECORDED_STEPS)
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


def _confusion_table(truth: np.ndarray, guess: np.ndarray, labels: Sequence[Any]) -> Summary.Value:
    """The browser draws it, so it has whole names in any script."""
    counts, names = pictures.confusion_counts(truth, guess, len(labels)), list(map(str, labels))
    columns = [Column(name, list(map(str, column)), numeric=True) for name, column in zip(names, counts.T, strict=True)]
    return _markdown("confusion", tables.markdown([Column("true class, and taken for:", names), *columns]))


@contextlib.contextmanager
def _optional(panel: str) -> Iterator[None]:
    """These panels run users' code, and no picture is worth a run."""
    try:
        yield
    except Exception as error:
        warn(f"TensorBoard gets no {panel}. {type(error).__name__}: {first_line(error)}")


def _image(name: str, *frames: Image) -> Summary.Value:
    width, height = frames[0].size
    image = Summary.Image(height=height, width=width, colorspace=3, encoded_image_string=pictures.encode(*frames))
    return Summary.Value(tag=f"images/{name}", image=image)


def histograms_are_due(validation: int) -> bool:
    """After the first 16 validations ever fewer get histograms, so a run of any length has a few dozen."""
    return validation % 2 ** (validation // (2 * AT_EACH_PACE)).bit_length() == 0


def histograms(policy: Policy, parameters: Iterable[Parameter]) -> list[Summary.Value]:
    found = [(parameter, _histogram(policy.params[parameter.name])) for parameter in parameters]
    return [
        Summary.Value(tag=f"{HISTOGRAMS.get(parameter.role, 'neurons')}/{parameter.name}", histo=histogram)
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
