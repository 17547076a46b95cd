"""The parts of result.json and summary.json."""

import importlib.metadata
import platform
import statistics
from typing import Any

import jax
import numpy as np

from neuroevo.base.version import VERSION
from neuroevo.engine.scoring import Score
from neuroevo.reports.logs import plain

PACKAGES = ("jax", "jaxlib", "evosax", "numpy", "llvmlite")


def of_test(test: Score) -> dict[str, Any]:
    return {
        "test_score": plain(float(test)),
        "test_stderr": plain(test.stderr),
        "test_count": test.count,
        "test_balanced_accuracy": plain(test.balanced_accuracy),
        "test_firing_rate": plain(test.firing_rate),
        "synaptic_operations": plain(test.synaptic_operations),
        **{name: plain(value) for name, value in test.costs.items()},
        "test_steps": plain(test.steps),
        "test_metrics": _own_metrics(test),
    }


def _own_metrics(test: Score) -> dict[str, float | None]:
    """The mean of each of the task's metrics, without its NaNs. A classifier's labels are no quantities."""
    skipped = () if test.balanced_accuracy is None else ("label", "prediction")
    known = {name: values[~np.isnan(values)] for name, values in test.metrics.items() if name not in skipped}
    return {name: plain(values.mean(dtype=float)) if values.size else None for name, values in known.items()}


def of_machine() -> dict[str, Any]:
    versions = {"neuroevo": VERSION, "python": platform.python_version()}
    return {
        "processes": jax.process_count(),
        "devices": f"{jax.device_count()} x {jax.devices()[0].device_kind}",
        "versions": versions | {name: importlib.metadata.version(name) for name in PACKAGES},
    }


def of_seeds(seeds: list[int], scores: list[float | None]) -> dict[str, Any]:
    finite = [score for score in scores if score is not None]
    return {
        "seeds": seeds,
        "test_scores": scores,
        "test_mean": statistics.mean(finite) if finite else None,
        "test_std": statistics.stdev(finite) if len(finite) > 1 else None,
    }
