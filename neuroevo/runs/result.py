"""The parts of result.json and summary.json."""

import importlib.metadata
import platform
import statistics
from typing import Any

import jax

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
    }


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
