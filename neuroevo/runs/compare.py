"""Runs side by side: tables, learning curves, and a score against a cost or setting."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from neuroevo.base.errors import UsageError, unknown
from neuroevo.reports import console, plots, tables
from neuroevo.reports.tables import Column
from neuroevo.runs import folder
from neuroevo.runs import groups as grouping
from neuroevo.runs.groups import Group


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
    "parameters": Figure("parameters", "Parameters learnt"),
    "evaluations": Figure("evaluations", "Evaluations"),
}
OVERVIEW = ("validation_score", "test_score", "firing_rate", "seconds")
COSTS = ("footprint", "connection_sparsity", "activation_sparsity", "effective_acs", "effective_macs")
CURVES = {"fitness_mean": "Mean fitness of the population", "validation_score": "Validation score"}
AS_NUMBERS = {"network.hidden": "Hidden neurons", "network.precision": "Bits of a weight"}


class Comparison:
    """A row for each group of seeds under `folders`.

    Args:
        folders: runs, or folders with runs below them.
        labels: a name for each row, or for each of `folders`.
        columns: the figures and settings that tables show, in place of the usual ones.
        against: a figure or setting, to set `score` against.
        score: a figure.
    """

    def __init__(
        self,
        folders: Sequence[Path],
        *,
        labels: Sequence[str] = (),
        columns: Sequence[str] = (),
        against: str | None = None,
        score: str = "test_score",
    ) -> None:
        self.groups = grouping.group(folders)
        self.labels = _labels(self.groups, folders, labels) if labels else []
        results = [run.result or {} for g in self.groups for run in g.runs.values()]
        self.own = list(dict.fromkeys(f"task/{name}" for x in results for name in x.get("test_metrics", ())))
        self.figures = FIGURES | {name: Figure(name, name, True) for name in self.own}
        known = [*self.figures, *(name for g in self.groups for name in g.settings)]
        self.columns = [_known("figure or setting", name, known) for name in columns]
        self.against = against and _known("figure or setting", against, known)
        self.score = _known("figure", score, list(self.figures))
        self.marks = self._marks(self.against) if self.against else {}

    def text(self) -> str:
        """For a terminal: scores and settings, and below them the costs and the task's metrics."""
        first = [self._names(), self._seeds()]
        if self.columns:
            return tables.text([*first, *self._columns(self.columns), *self._front()])
        scores = self._columns([*OVERVIEW, *grouping.differing(self.groups)])
        costs = self._columns(self._present([*COSTS, "dense_operations", *self.own]))
        parts = [[*first, *scores, *self._front()], *[[first[0], *costs]] * bool(costs)]
        return "\n\n".join(map(tables.text, parts))

    def document(self) -> list[Column]:
        """For Markdown and LaTeX."""
        settings = [] if self.labels else grouping.telling(self.groups)
        usual = dict.fromkeys([self.score, *self._present(COSTS), *[self.against] * (self.against in self.figures)])
        chosen = self.columns or list(filter(None, usual))
        first = self._columns([name for name in settings if name not in chosen]) if settings else [self._names()]
        return [*first, self._seeds(), *self._columns(chosen, deviation=False), *self._front()]

    def spreadsheet(self) -> str:
        names, rows = grouping.differing(self.groups), []
        for i, g in enumerate(self.groups):
            row: dict[str, Any] = {"run": g.name, **{name: g.settings.get(name) for name in names}}
            row |= {"seeds": len(g.runs), "finished": sum(run.result is not None for run in g.runs.values())}
            scores = g.values("test_score")
            row |= {name: g.mean(name) for name in ("validation_score", "test_score")}
            row |= {"test_std": grouping.deviation(scores)} | {name: g.mean(name) for name in self.figures}
            row["test_low"], row["test_high"] = grouping.interval(scores) or (None, None)
            row |= {"label": self.labels[i]} if self.labels else {}
            rows.append(row | ({"pareto": i in self.marks and self.marks[i].on_front} if self.against else {}))
        return tables.spreadsheet([rows[0], *(row.values() for row in rows)])

    def plot(self, suffix: str) -> bytes:
        if not self.against:
            panels = {title: [curve(g, metric) for g in self.groups] for metric, title in CURVES.items()}
            seeds = [f" ({len(g.runs)} seeds)" * (len(g.runs) > 1) for g in self.groups]
            return plots.curves(panels, [a + b for a, b in zip(self._legend(), seeds, strict=True)], suffix)
        marks, x_title = list(self.marks.values()), self.against
        if isinstance(marks[0].x, str):
            marks.sort(key=lambda mark: folder.natural(str(mark.x)))
        else:
            x_title = self.figures[x_title].axis if x_title in self.figures else AS_NUMBERS.get(x_title, x_title)
        y_title = self.figures[self.score].axis + " (mean and 95% interval)" * any(mark.interval for mark in marks)
        return plots.scatter(marks, x_title, y_title, suffix)

    def _present(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if any(g.values(name) for g in self.groups)]

    def _names(self) -> Column:
        return Column("run", self.labels or [g.name for g in self.groups])

    def _legend(self) -> Sequence[str]:
        return self.labels or _described(self.groups)

    def _seeds(self) -> Column:
        return Column("seeds", [count_seeds([run.folder for run in g.runs.values()]) for g in self.groups], True)

    def _front(self) -> list[Column]:
        cells = ["yes" if i in self.marks and self.marks[i].on_front else "" for i in range(len(self.groups))]
        return [Column("Pareto front", cells)] if any(cells) else []

    def _columns(self, names: Sequence[str], deviation: bool = True) -> list[Column]:
        columns = []
        for name in names:
            if name not in self.figures:
                columns.append(Column(name, [str(g.settings.get(name, "-")) for g in self.groups]))
                continue
            values = [g.values(name) for g in self.groups]
            cells = [shown(name, each, deviation and name == "test_score") for each in values]
            columns.append(Column(self.figures[name].title, cells, True))
            if name == self.score and any(len(each) > 1 for each in values):
                columns.append(Column("95% interval", list(map(shown_interval, values)), True))
        return columns

    def _marks(self, against: str) -> dict[int, plots.Mark]:
        """By row. A row that lacks the score, or what it is set against, has none."""
        is_figure = against in self.figures
        found = [(g.mean(against) if is_figure else g.settings.get(against), g.mean(self.score)) for g in self.groups]
        points = {i: (x, y) for i, (x, y) in enumerate(found) if x is not None and y is not None}
        mend = "`neuroevo resume DIR` finishes a run, and gives the result of an older one its costs."
        if not points:
            raise UsageError(f"no run has both {self.score} and {against}. {mend}")
        if lacking := [g.name for i, g in enumerate(self.groups) if i not in points]:
            warnings.warn(f"left out, for lack of {self.score} or {against}: {lacking}. {mend}", stacklevel=1)
        numbers = {i: number for i, (x, _) in points.items() if (number := _as_number(against, x)) is not None}
        front = dict.fromkeys(points, False)
        if len(numbers) == len(points):  # words have no order, and so no front
            x_sign = -1 if is_figure and self.figures[against].higher_is_better else 1
            y_sign = 1 if self.figures[self.score].higher_is_better else -1
            oriented = [(x_sign * numbers[i], y_sign * y) for i, (_, y) in points.items()]
            front = dict(zip(points, grouping.pareto(oriented), strict=True))
        legend, marks = self._legend(), {}
        for i, (x, y) in points.items():
            g, position = self.groups[i], numbers[i] if len(numbers) == len(points) else str(x)
            each = [(run.figure(against) if is_figure else position, run.figure(self.score)) for run in g.runs.values()]
            seeds = [(x, y) for x, y in each if x is not None and y is not None]
            marks[i] = plots.Mark(legend[i], position, y, grouping.interval(g.values(self.score)), seeds, front[i])
        return marks


def _known(kind: str, name: str, known: Sequence[str]) -> str:
    spellings = (name, name.replace("-", "_"), name.removeprefix("test_"), f"task/{name}")
    for spelling in spellings:
        if spelling in known:
            return spelling
    raise unknown(kind, name, dict.fromkeys(known))


def _as_number(name: str, value: bool | float | str) -> float | None:
    if not isinstance(value, str):
        return None if isinstance(value, bool) else value
    if name == "network.precision":
        value = value.lstrip("abcdefghijklmnopqrstuvwxyz")
    try:
        return sum(map(float, value.split())) if name == "network.hidden" else float(value)
    except ValueError:
        return None


def _described(groups: Sequence[Group]) -> list[str]:
    """By the settings that tell them apart, or else by their folders."""
    names = grouping.telling(groups)
    texts = [", ".join(f"{name} = {g.settings[name]}" for name in names if name in g.settings) for g in groups]
    return texts if all(texts) else [g.name for g in groups]


def _labels(groups: Sequence[Group], folders: Sequence[Path], given: Sequence[str]) -> list[str]:
    if len(given) == len(groups):
        return list(given)
    if len(given) != len(folders):
        names = ", ".join(repr(g.name) for g in groups)
        raise UsageError(f"--labels has {len(given)}. Give one for each folder, or for each of the rows {names}.")
    places = [next(iter(g.runs.values())).folder for g in groups]
    owners = [next(i for i, home in enumerate(folders) if place.is_relative_to(home)) for place in places]
    if unused := [label for i, label in enumerate(given) if i not in owners]:
        raise UsageError(f"the runs of {unused[0]!r} share a row with earlier ones. Give a label for each row.")
    labels = []
    for i, owner in enumerate(owners):
        fellows = [g for g, other in zip(groups, owners, strict=True) if other == owner]
        detail = f": {_described(fellows)[owners[:i].count(owner)]}" if len(fellows) > 1 else ""
        labels.append(given[owner] + detail)
    return labels


def count_seeds(places: Sequence[Path]) -> str:
    open_ = [place for place in places if not (place / folder.RESULT).exists()]
    failed = sum(folder.read_failure(place) is not None for place in open_)
    notes = [f"{count} {word}" for count, word in ((failed, "failed"), (len(open_) - failed, "unfinished")) if count]
    return str(len(places)) + f" ({', '.join(notes)})" * bool(notes)


def shown(name: str, values: Sequence[float], deviation: bool = False) -> str:
    """The mean of a figure."""
    mean = grouping.mean(values)
    if mean is None:
        return "-"
    if name.endswith("_score"):
        spread = grouping.deviation(values) if deviation else None
        return console.number(mean) + ("" if spread is None else f" +- {float(f'{spread:.2g}'):g}")
    return f"{mean:,.0f}" if abs(mean) >= 100 else f"{mean:.3g}"


def shown_interval(values: Sequence[float]) -> str:
    bounds = grouping.interval(values)
    return " to ".join(map(console.number, bounds)) if bounds else "-"


def curve(group: Group, metric: str) -> plots.Curve:
    seen: dict[int, list[float]] = {}
    for run in group.runs.values():
        for line in run.history:
            if line.get(metric) is not None:
                seen.setdefault(line["generation"], []).append(line[metric])
    generations = sorted(seen)
    counts = np.array([len(seen[g]) for g in generations], int)
    values = np.array([x for g in generations for x in seen[g]], float)
    index = np.repeat(np.arange(len(counts)), counts)
    mean = np.bincount(index, values) / counts
    deviation = np.sqrt(np.bincount(index, (values - mean[index]) ** 2) / np.maximum(counts - 1, 1))
    return plots.Curve(np.array(generations), mean, deviation, counts)
