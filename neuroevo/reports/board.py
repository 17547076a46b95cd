"""What a run shows in TensorBoard. It sorts groups by name and opens the first two: fitness and images."""

import contextlib
import dataclasses
import functools
import inspect
import re
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
from tensorboardX import summary
from tensorboardX.proto.summary_pb2 import HistogramProto, Summary

from neuroevo.engine import scoring
from neuroevo.engine.experiment import Experiment
from neuroevo.engine.scoring import Score
from neuroevo.model import parameters
from neuroevo.model.parameters import Role
from neuroevo.model.policy import Policy
from neuroevo.problems.task import Episode, Task
from neuroevo.reports import pictures

TAGS = {
    "fitness_mean": "fitness/mean",
    "fitness_max": "fitness/max",
    "fitness_std": "fitness/std",
    "validation_score": "fitness/validation_score",
    "firing_rate": "network/firing_rate",
    "synaptic_operations": "network/synaptic_operations",
    "non_finite": "population/non_finite",
    **{name: f"throughput/{name}" for name in ("generations_per_second", "steps_per_second", "seconds", "evaluations")},
}
BAND = ("population/mean_minus_std", "population/mean_plus_std")
LAYOUT = {
    "fitness": {
        "mean, best and validation": ["Multiline", ["fitness/(mean|max|validation_score)$"]],
        "mean and spread": ["Margin", ["fitness/mean", *BAND]],
    },
    "layers": {name: ["Multiline", [rf"layer\d+/{name}$"]] for name in ("firing_rate", "silent", "saturated")},
}
RECORDED_STEPS = 2000  # of an episode, where the task's `record` takes a limit
MOST_STEPS, MOST_VALUES = 20_000, 2**26  # of a recording that cannot be cut short
GROUPS = {Role.WEIGHT: "weights", Role.BIAS: "weights", Role.TIME_CONSTANT: "time_constants"}  # or else "neurons"
BINS, SAMPLES = 30, 2**17  # of a histogram


@functools.cache
def _tag(name: str) -> str:
    return TAGS.get(name) or (name if re.match(r"(task|callback|layer\d+)/", name) else f"strategy/{name}")


def scalars(line: Mapping[str, Any]) -> list[Any]:
    """For each generation, from its line of metrics.jsonl."""
    values = {_tag(name): x for name, x in line.items() if x is not None and name != "generation"}
    if (mean := line["fitness_mean"]) is not None and (std := line["fitness_std"]) is not None:
        values |= {BAND[0]: mean - std, BAND[1]: mean + std}
    return [Summary.Value(tag=tag, simple_value=x) for tag, x in values.items()]


def opening(config: str) -> list[Any]:
    """As a run begins or resumes, with the text of its config.toml."""
    # Indented lines are code to Markdown, and unlike a fence no user's text can end them.
    text = "\n".join(f"    {line}" for line in config.splitlines())
    (shown,) = summary.text("config", text).value
    shown.tag = "config"
    return [shown, *summary.custom_scalars(LAYOUT).value]


def champion(experiment: Experiment, policy: Policy, validation: Score) -> list[Any]:
    """Now and then during a run, and at its end."""
    rows = parameters.table(policy.network, policy.inputs, policy.outputs)
    values = [value for name, row in rows.items() for value in _histogram(row, policy.params[name])]
    task, metrics, episode = experiment.task, validation.metrics, None
    if policy.labels and {"label", "prediction"} <= set(metrics):
        with _optional("confusion matrix"):
            truth, guess = (metrics[name].astype(int) for name in ("label", "prediction"))
            values.append(_image("confusion", pictures.confusion(truth, guess, policy.labels)))
    with _optional("spike raster or animation"):
        episode = _episode(experiment, policy) if task.record else None
        for i, recorded in enumerate(zip(episode.spikes, episode.voltage, strict=True) if episode else ()):
            threshold, name = policy.params.get(f"layer{i}.threshold"), f"layer{i}"
            values.append(_image(f"raster_{name}", pictures.raster(*recorded, threshold, policy.network.dt, name)))
    if (render := task.render) and episode and (states := episode.states) is not None:
        with _optional("animation from the task's render"):
            frames = pictures.frames(lambda t: render(jax.tree.map(lambda x: x[t], states)), int(episode.length))
            values.append(_image("episode", *frames))
    return values


def closing(settings: Mapping[str, Any], result: Mapping[str, Any]) -> list[Any]:
    """Once the champion is tested. `settings` are flat, under the names of their flags."""
    # Without the first part, a list of columns, TensorBoard shows the settings of all runs and not just of one.
    _, start, end = summary.hparams(dict(settings), {})
    final = {"fitness/test_score": result["test_score"], "network/test_firing_rate": result["test_firing_rate"]}
    return [
        *start.value,
        *end.value,
        *(Summary.Value(tag=k, simple_value=x) for k, x in final.items() if x is not None),
    ]


@contextlib.contextmanager
def _optional(panel: str) -> Iterator[None]:
    """These panels run users' code, and no picture is worth a run."""
    try:
        yield
    except Exception as error:
        reason = (str(error).strip().splitlines() or [""])[0][:300]
        warnings.warn(f"TensorBoard gets no {panel}. {type(error).__name__}: {reason}", stacklevel=1)


@functools.lru_cache(maxsize=4)
def _cut_short(task: Task) -> Task:
    if task.record is None or "limit" not in inspect.signature(task.record).parameters:
        return task
    return dataclasses.replace(task, record=functools.partial(task.record, limit=RECORDED_STEPS))


def _episode(experiment: Experiment, policy: Policy) -> Episode:
    """Always the same episode or example, so that a run's pictures differ by the champion alone."""
    task, backend, key = _cut_short(experiment.task), experiment.options.backend, jax.random.key(0)
    data = [task.data["validation"]] if task.data else []
    program = scoring._recorder(task, policy.network, backend)  # rollout's own, so that it is traced only once
    shapes = jax.eval_shape(program, scoring._operands(policy, task), key, *data)
    steps = shapes.spikes[0].shape[0] // policy.network.ticks
    if steps > MOST_STEPS or sum(x.size for x in jax.tree.leaves(shapes)) > MOST_VALUES:
        raise ValueError(f"an episode of {steps:,} steps is too large to record. Use ne.rollout on a shorter task.")
    return scoring.rollout(policy, task, key, backend=backend)


def _image(name: str, *frames: Any) -> Any:
    width, height = frames[0].size
    image = Summary.Image(height=height, width=width, colorspace=3, encoded_image_string=pictures.encode(*frames))
    return Summary.Value(tag=f"images/{name}", image=image)


def _histogram(parameter: parameters.Parameter, array: np.ndarray) -> list[Any]:
    x = array.ravel()
    x = (x[np.random.default_rng(0).integers(x.size, size=SAMPLES)] if x.size > SAMPLES else x).astype(float)
    x = x[np.isfinite(x) & ((x != 0) | (array.ndim == 1) | ~x.any())]  # a zero in a matrix is an absent synapse
    if not x.size:
        return []
    margin = 0.0 if np.ptp(x) else 0.01 * (abs(x[0]) or 1)
    counts, edges = np.histogram(x, BINS, (x.min() - margin, x.max() + margin))
    histogram = HistogramProto(
        min=edges[0], max=edges[-1], num=x.size, sum=x.sum(), sum_squares=x @ x, bucket_limit=edges[1:], bucket=counts
    )
    return [Summary.Value(tag=f"{GROUPS.get(parameter.role, 'neurons')}/{parameter.name}", histo=histogram)]
