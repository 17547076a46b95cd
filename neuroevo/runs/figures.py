"""The figures of a run that `compare` and a sweep's ranking show: their names, and the text of their cells."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from neuroevo.reports import console
from neuroevo.runs import folder, groups


class Figure(NamedTuple):
    title: str  # in a table
    axis: str  # in a plot
    higher_is_better: bool = False


FIGURES = {
    "validation_score": Figure("validation", "Validation score", True),
    "test_score": Figure("test score", "Test score", True),
    "firing_rate": Figure("firing rate", "Firing rate (spikes per neuron per tick)"),
    "synaptic_operations": Figure("synaptic operations", "Synaptic operations per step"),
    "seconds": Figure("seconds", "Seconds in generations"),
    "footprint": Figure("footprint (bytes)", "Footprint (bytes)"),
    "connection_sparsity": Figure("connection sparsity", "Connection sparsity", True),
    "activation_sparsity": Figure("activation sparsity", "Activation sparsity", True),
    "effective_acs": Figure("ACs", "Accumulates per step"),
    "effective_macs": Figure("MACs", "Multiply-accumulates per step"),
    "dense_operations": Figure("dense", "Dense operations per step"),
    "balanced_accuracy": Figure("balanced accuracy", "Balanced accuracy", True),
    "synapses": Figure("synapses", "Synapses"),
    "parameters": Figure("parameters", "Parameters learnt"),
    "evaluations": Figure("evaluations", "Evaluations"),
}


def mean_cell(name: str, values: Sequence[float], *, with_deviation: bool = False) -> str:
    """The mean over seeds of the figure `name`."""
    mean = groups.mean(values)
    if mean is None:
        return "-"
    if not name.endswith("_score"):
        return f"{mean:,.0f}" if abs(mean) >= 100 else f"{mean:.3g}"
    deviation = groups.deviation(values)
    if deviation is None or not with_deviation:
        return console.number(mean)
    two_digits = float(f"{deviation:.2g}")
    return f"{console.number(mean)} +- {two_digits:g}"


def interval_cell(values: Sequence[float]) -> str:
    bounds = groups.interval(values)
    return " to ".join(map(console.number, bounds)) if bounds else "-"


def seeds_cell(places: Sequence[Path]) -> str:
    """How many runs there are, and how many of them have no result."""
    without_result = [place for place in places if not (place / folder.RESULT).exists()]
    failed = sum(folder.read_failure(place) is not None for place in without_result)
    counts = {"failed": failed, "unfinished": len(without_result) - failed}
    notes = ", ".join(f"{count} {word}" for word, count in counts.items() if count)
    return f"{len(places)} ({notes})" if notes else str(len(places))
