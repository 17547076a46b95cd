"""The parts of result.json."""

import importlib.metadata
import platform
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from neuroevo.base.errors import warn
from neuroevo.base.version import VERSION
from neuroevo.engine import curriculum
from neuroevo.engine.experiment import Options
from neuroevo.engine.scoring import Score
from neuroevo.model import trimming
from neuroevo.model.policy import Policy
from neuroevo.problems.levels import FULL
from neuroevo.problems.task import Task, data_set
from neuroevo.reports.logs import plain
from neuroevo.runs.champion import Snapshot, too_busy

PACKAGES = ("jax", "jaxlib", "evosax", "numpy", "llvmlite")


def of_test(test: Score) -> dict[str, Any]:
    return {
        "test_score": plain(float(test)),
        **({"score_name": test.name} if test.name else {}),
        "test_stderr": plain(test.stderr),
        "test_count": test.count,
        "test_balanced_accuracy": plain(test.balanced_accuracy),
        "test_firing_rate": plain(test.firing_rate),
        "synaptic_operations": plain(test.synaptic_operations),
        **{name: plain(value) for name, value in test.costs.items()},
        "test_steps": plain(test.steps),
        "test_metrics": _own_metrics(test),
    }


def of_baselines(task: Task) -> dict[str, float | None]:
    """What simple models score on a data set's test. They know no score of the user's own."""
    if (data := data_set(task)) is None or task.score is not data.fields["score"]:
        return {}
    return {f"test_{name}_score": plain(score) for name, score in data.baselines().items()}


def of_doing_nothing(task: Task, champion: Policy, test: Callable[[Policy], Score]) -> dict[str, float | None]:
    """A controller's score with its readout at zero. It shows whether anything was learnt.

    A simulator's episodes are too dear for that, and a chip or a rule may move outputs whatever the readout's weights.
    """
    network = champion.network
    if task.decoding.actions is None or any(x is not None for x in (task.simulator, network.chip, network.plasticity)):
        return {}
    silent = {f"readout.{part}": 0 * champion.params[f"readout.{part}"] for part in ("weight", "bias", "offset")}
    return {"test_idle_score": plain(float(test(replace(champion, params={**champion.params, **silent}))))}


def _own_metrics(test: Score) -> dict[str, float | None]:
    """The mean of each of the task's metrics, without its NaNs. A classifier's labels are no quantities."""
    skipped = () if test.balanced_accuracy is None else ("label", "prediction")
    known = {name: values[~np.isnan(values)] for name, values in test.metrics.items() if name not in skipped}
    return {name: plain(values.mean(dtype=float)) if values.size else None for name, values in known.items()}


def of_run(options: Options, last: Snapshot, parameters: int, stopped: str, seconds: float) -> dict[str, Any]:
    assert last.champion is not None
    entry, level = last.champion.entry, curriculum.level(options, last.stage)
    return {
        "validation_score": plain(entry.value),
        "validation_firing_rate": plain(entry.validation.firing_rate),
        "parameters": parameters,
        "synapses": trimming.synapses(entry.policy),
        "evaluations": last.evaluations,
        "generations": last.generation,
        "champion_generation": entry.generation,
        "stopped": stopped,
        "seed": options.seed,
        "seconds": seconds,
        "backend": options.backend,
        **({} if level is None else {"level": level}),
    }


def warn_if_unfinished(options: Options, last: Snapshot) -> None:
    """For a run that stopped before the end of its pruning or its curriculum, or over its firing target."""
    if last.champion and too_busy(options, last.champion.entry):
        rate = last.champion.entry.validation.firing_rate
        warn(f"the champion fires at {rate:.3g}, over the target of {options.firing_target:g}. Run more generations.")
    if last.champion and not last.champion.entry.sparse_enough:
        message = f"pruning ends in generation {options.prune_until}, so the champion is not yet as sparse"
        warn(f"{message} as was asked. Resume the run to finish it.")
    level = curriculum.level(options, last.stage)
    if level is not None and level < FULL:
        message = f"the curriculum ended at level {level:.3g}, but the champion is chosen and tested at 1."
        warn(message)


def of_machine() -> dict[str, Any]:
    versions = {"neuroevo": VERSION, "python": platform.python_version()}
    return {
        "processes": jax.process_count(),
        "devices": f"{jax.device_count()} x {jax.devices()[0].device_kind}",
        "versions": versions | {name: importlib.metadata.version(name) for name in PACKAGES},
    }
