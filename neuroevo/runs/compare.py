"""Runs side by side: tables, learning curves, and a score against a cost or setting."""

import itertools
import os
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from neuroevo.base.errors import UsageError, check_choice, unknown, warn
from neuroevo.formats import files
from neuroevo.reports import archive_plots, notebook, plots, tables, terminal
from neuroevo.reports.tables import Column
from neuroevo.runs import folder, members
from neuroevo.runs import groups as grouping
from neuroevo.runs.groups import FIGURES, Figure, Group
from neuroevo.search import goals, pareto

if TYPE_CHECKING:
    import pandas

Item = TypeVar("Item")
OVERVIEW = ("validation_score", "test_score", "firing_rate", "seconds")
OF_ARCHIVES = ("members", "test_hypervolume", "test_coverage", "test_qd_score")
COSTS = ("footprint", "connection_sparsity", "activation_sparsity", "effective_acs", "effective_macs")
CURVES = {"fitness_mean": "Mean fitness of the population", "validation_score": "Validation score"}
AS_NUMBERS = {"network.hidden": "Hidden neurons", "network.precision": "Bits of a weight"}
# For figures, and for settings that stand for a cost: 1 where more is better or cheaper, and -1 where less is.
DIRECTIONS = {
    **goals.COSTS,
    **dict.fromkeys(("validation_score", "test_score", "balanced_accuracy", *OF_ARCHIVES, "prune", "spike_cost"), 1),
    **dict.fromkeys(("seconds", "parameters", "evaluations", "generations", "strategy.population"), -1),
    **dict.fromkeys(("firing_target", "fan_in", "fan_out"), -1),
    **{f"network.{name}": -1 for name in ("hidden", "precision", "ticks", "density", "max_delay")},
}


def compare(
    *runs: Any,
    against: str | None = None,
    score: str = "test_score",
    labels: Sequence[str] = (),
    columns: Sequence[str] = (),
) -> "Comparison":
    """Sets runs side by side. Runs that differ in their seed alone share a row.

    Args:
        runs: each is a run, a sweep's point, a folder with runs below it, or a list of these.
        against: a cost or setting, to draw `score` against. Without it, the figure has learning curves.
        score: a figure. Like `against`, it may start with `min:` or `max:`, to say which way is better.
        labels: a name for each row.
        columns: the figures and settings that tables show, in place of the usual ones.
    """
    if not (folders := list(_folders(runs))):
        raise UsageError("compare needs at least one run, or a folder with runs below it.")
    labels, columns = ([x] if isinstance(x, str) else list(map(str, x)) for x in (labels, columns))
    return Comparison(folders, labels, columns, against, score)


def _folders(runs: Any) -> Iterator[Path]:
    if isinstance(runs, list | tuple):
        yield from itertools.chain.from_iterable(map(_folders, runs))
    elif isinstance(place := getattr(runs, "folder", runs), str | os.PathLike):
        yield Path(place if place is runs else folder.shown(Path(place)))
    else:
        raise UsageError(f"compare takes runs, a sweep's points or folders, not a {type(runs).__name__}.")


def displayed(runs: Any) -> str | None:
    """For the `_repr_html_` of runs or points. If their folders are gone, a notebook shows their repr."""
    try:
        return compare(runs)._repr_html_()
    except UsageError:
        return None


class Several(list[Item]):
    """A list of runs, or of a sweep's points, that shows in a notebook as their comparison."""

    def _repr_html_(self) -> str | None:
        return displayed(self)


class Comparison:
    """What `ne.compare` gives. It prints as a table, and shows in a notebook as a table with a figure."""

    def __init__(
        self, folders: Sequence[Path], labels: Sequence[str], columns: Sequence[str], against: str | None, score: str
    ) -> None:
        self.groups = grouping.group(folders)
        self.labels = _labels(self.groups, folders, labels) if labels else []
        results = [run.result or {} for g in self.groups for run in g.runs.values()]
        self.own = list(dict.fromkeys(f"task/{name}" for x in results for name in x.get("test_metrics", ())))
        self.figures = FIGURES | {name: Figure(name, name) for name in self.own}
        known = [*self.figures, *(name for g in self.groups for name in g.settings)]
        self.columns = [_known("figure or setting", name, known) for name in columns]
        self.against: str | None
        self.x_sign: int | None
        self.against, self.x_sign = self._axis("figure or setting", against, known) if against else (None, None)
        self.score, self.y_sign = self._axis("figure", score, list(self.figures))
        self.marks = self._marks(self.against) if self.against else {}

    @property
    def table(self) -> "pandas.DataFrame":
        """Every figure, and the settings that differ, with a row for each group of seeds."""
        import pandas

        return pandas.DataFrame(self._rows())

    def save(self, path: str | Path) -> None:
        """Writes the figure into a .png, .svg or .pdf file, or the table into a .csv, .md or .tex file."""
        texts = {
            ".csv": self.spreadsheet,
            ".md": lambda: tables.markdown(self.document()),
            ".tex": lambda: tables.latex(self.document()),
        }
        check_choice("kind of file", suffix := Path(path).suffix.lower(), [*plots.FORMATS, *texts])
        files.write(Path(path), texts[suffix]() if suffix in texts else self.plot(suffix))

    def __repr__(self) -> str:
        return self.text()

    def _repr_html_(self) -> str:
        costs = "firing_rate", self.against or "effective_acs", "footprint"
        usual = "validation_score", self.score, *OF_ARCHIVES, *costs
        shown = self.columns or self._present([name for name in dict.fromkeys(usual) if name in self.figures])
        return notebook.table_and_figure(self._document(shown), self.plot)

    def text(self) -> str:
        """For a terminal: scores and settings, then the costs and the task's metrics, then any further settings."""
        names, seeds = self._names(), self._seeds()
        if self.columns:
            return tables.text([names, seeds, *self._columns(self.columns), *self._front()])
        below = [*COSTS, "dense_operations", *self.own]
        axes = [name for name in (self.score, self.against) if name and name not in below]
        shown = [*self._present(OF_ARCHIVES), *OVERVIEW, *grouping.varied(self.groups), *axes]
        scores = self._columns(list(dict.fromkeys(shown)))
        parts = [tables.text([names, seeds, *scores, *self._front()])]
        if costs := self._columns(self._present(below)):
            parts.append(tables.text([names, *costs]))
        if following := grouping.following(self.groups):
            parts.append(_listed(following))
        return "\n\n".join(parts)

    def document(self) -> list[Column]:
        """For Markdown and LaTeX."""
        usual = [self.score, *self._present([*OF_ARCHIVES, *COSTS])]
        if self.against and self.against in self.figures:
            usual.append(self.against)
        return self._document(self.columns or list(dict.fromkeys(usual)))

    def _document(self, chosen: Sequence[str]) -> list[Column]:
        settings = [] if self.labels else grouping.telling(self.groups)
        first = self._columns([name for name in settings if name not in chosen]) if settings else [self._names()]
        return [*first, self._seeds(), *self._columns(chosen, with_deviation=False), *self._front()]

    def spreadsheet(self) -> str:
        rows = self._rows()
        return tables.spreadsheet([rows[0].keys(), *(row.values() for row in rows)])

    def _rows(self) -> list[dict[str, Any]]:
        names, rows = grouping.differing(self.groups), []
        for i, g in enumerate(self.groups):
            row: dict[str, Any] = {"run": g.name, **{name: g.settings.get(name) for name in names}}
            row |= {"seeds": len(g.runs), "finished": sum(run.result is not None for run in g.runs.values())}
            scores = g.values("test_score")
            row |= {name: g.mean(name) for name in ("validation_score", "test_score")}
            row |= {"test_std": grouping.deviation(scores)} | {name: g.mean(name) for name in self.figures}
            row["test_low"], row["test_high"] = grouping.interval(scores) or (None, None)
            if self.labels:
                row["label"] = self.labels[i]
            if self.against:
                row["pareto"] = self._is_on_front(i)
            rows.append(row)
        return rows

    def plot(self, suffix: str) -> bytes:
        """The content of a picture file: learning curves, fronts or repertoires, or the score against something."""
        if not self.against and (archives := self._archives()):
            drawn = {label: [x.drawn() for x in seeds] for label, seeds in zip(self._legend(), archives, strict=True)}
            return archive_plots.draw(archives[0][0].goals, drawn, suffix)
        if not self.against:
            panels = {title: [curve(g, metric) for g in self.groups] for metric, title in CURVES.items()}
            legend = [
                f"{label} ({len(g.runs)} seeds)" if len(g.runs) > 1 else label
                for label, g in zip(self._legend(), self.groups, strict=True)
            ]
            return plots.curves(panels, legend, suffix)
        marks, x_title, y_title = list(self.marks.values()), self.against, self.figures[self.score].axis
        if isinstance(marks[0].x, str):
            marks.sort(key=lambda mark: folder.natural(str(mark.x)))
        else:
            x_title = self.figures[x_title].axis if x_title in self.figures else AS_NUMBERS.get(x_title, x_title)
        if any(mark.interval for mark in marks):
            y_title += " (mean and 95% interval)"
        return plots.scatter(marks, x_title, y_title, suffix)

    def _archives(self) -> list[list[members.Stored]]:
        """Those of each group, if all runs have one, for the same goals."""
        places = [[run.folder for run in g.runs.values()] for g in self.groups]
        if not all((place / members.ARCHIVE).exists() for seeds in places for place in seeds):
            return []
        found = [list(map(members.Stored.read, seeds)) for seeds in places]
        return found if len({x.goals for seeds in found for x in seeds}) == 1 else []

    def _axis(self, kind: str, text: str, known: Sequence[str]) -> tuple[str, int | None]:
        """The name, and 1 if more is better or -1 if less is. That is None where nobody has said."""
        prefix, _, rest = text.partition(":")
        name = _known(kind, rest if prefix in goals.SIGNS else text, known)
        return name, goals.SIGNS.get(prefix) or DIRECTIONS.get(name)

    def _present(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if any(g.values(name) for g in self.groups)]

    def _names(self) -> Column:
        return Column("run", self.labels or [g.name for g in self.groups])

    def _legend(self) -> Sequence[str]:
        return self.labels or grouping.described(self.groups)

    def _seeds(self) -> Column:
        cells = [grouping.seeds_cell([run.folder for run in g.runs.values()]) for g in self.groups]
        return Column("seeds", cells, numeric=True)

    def _is_on_front(self, row: int) -> bool:
        return row in self.marks and self.marks[row].place is not None

    def _front(self) -> list[Column]:
        cells = ["yes" if self._is_on_front(i) else "" for i in range(len(self.groups))]
        return [Column("Pareto front", cells)] if any(cells) else []

    def _columns(self, names: Sequence[str], *, with_deviation: bool = True) -> list[Column]:
        columns = []
        for name in names:
            if name not in self.figures:
                columns.append(Column(name, [str(g.settings.get(name, "-")) for g in self.groups]))
                continue
            values, spread = [g.values(name) for g in self.groups], with_deviation and name == "test_score"
            cells = [grouping.mean_cell(name, each, with_deviation=spread) for each in values]
            columns.append(Column(self.figures[name].title, cells, numeric=True))
            if name == self.score and any(len(each) > 1 for each in values):
                columns.append(Column("95% interval", list(map(grouping.interval_cell, values)), numeric=True))
        return columns

    def _marks(self, against: str) -> dict[int, plots.Mark]:
        """By row. A row that lacks the score, or what it is set against, has none."""
        points, legend = self._points(against), self._legend()
        numbers = {i: (n, y) for i, (value, y) in points.items() if (n := _as_number(against, value)) is not None}
        is_numeric = len(numbers) == len(points)
        front = self._pareto(numbers) if is_numeric else []  # words have no order, and so no front
        marks = {}
        for i, (value, y) in points.items():
            group, x = self.groups[i], numbers[i][0] if is_numeric else str(value)
            own = [
                (run.figure(against) if against in self.figures else x, run.figure(self.score))
                for run in group.runs.values()
            ]
            seeds = [(a, b) for a, b in own if a is not None and b is not None]
            place = front.index(i) if i in front else None
            marks[i] = plots.Mark(legend[i], x, y, grouping.interval(group.values(self.score)), seeds, place)
        return marks

    def _points(self, against: str) -> dict[int, tuple[bool | float | str, float]]:
        """For each row that has both: its figure or setting `against`, and its score."""
        points = {}
        for i, group in enumerate(self.groups):
            x = group.mean(against) if against in self.figures else group.settings.get(against)
            y = group.mean(self.score)
            if x is not None and y is not None:
                points[i] = x, y
        mend = "`neuroevo resume DIR` finishes a run, and gives the result of an older one its costs."
        if not points:
            raise UsageError(f"no run has both {self.score} and {against}. {mend}")
        if lacking := [g.name for i, g in enumerate(self.groups) if i not in points]:
            warn(f"left out, for lack of {self.score} or {against}: {lacking}. {mend}")
        return points

    def _pareto(self, points: dict[int, tuple[float, float]]) -> list[int]:
        """The rows on the front, from the cheapest to the one with the best score."""
        if self.x_sign is None or self.y_sign is None:
            flag, name = ("--against", self.against) if self.x_sign is None else ("--score", self.score)
            message = f"no Pareto front is marked, since only you know whether less or more of {name} is better."
            warn(f"{message} Write {flag} min:{name} or {flag} max:{name}.")
            return []
        gains = {row: (self.x_sign * x, self.y_sign * y) for row, (x, y) in points.items()}
        different = sorted(set(gains.values()), reverse=True)  # equal rows are on the front together
        front = itertools.compress(different, pareto.on_front(np.array(different)))
        return [row for best in front for row in gains if gains[row] == best]


def _known(kind: str, name: str, known: Sequence[str]) -> str:
    spellings = (name, name.replace("-", "_"), name.removeprefix("test_"), f"task/{name}", f"test_{name}")
    for spelling in spellings:
        if spelling in known:
            return spelling
    raise unknown(kind, name, dict.fromkeys(known))


def _as_number(name: str, value: bool | float | str) -> float | None:
    """A value's place on an axis: the neurons of all layers, the bits of a precision. A word has none."""
    if not isinstance(value, str):
        return None if isinstance(value, bool) else value
    if name == "network.precision":
        value = value.lstrip("abcdefghijklmnopqrstuvwxyz")
    try:
        return sum(map(float, value.split())) if name == "network.hidden" else float(value)
    except ValueError:
        return None


def _listed(following: dict[str, dict[str, Any]]) -> str:
    """A line for each task and strategy. As columns, these settings would crowd out the scores."""
    lines = ["other settings that differ:"]
    for title, settings in following.items():
        line = f"{title}: " + ", ".join(f"{name}={value}" for name, value in settings.items())
        lines += textwrap.wrap(terminal.printable(line), 120, initial_indent="  ", subsequent_indent="      ")
    return "\n".join(lines)


def _labels(groups: Sequence[Group], folders: Sequence[Path], given: Sequence[str]) -> list[str]:
    """One for each row. Rows that share a folder's label also get the settings that tell them apart."""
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
        if len(fellows) == 1:
            labels.append(given[owner])
        else:
            labels.append(f"{given[owner]}: {grouping.described(fellows)[owners[:i].count(owner)]}")
    return labels


def curve(group: Group, metric: str) -> plots.Curve:
    """A metric by generation, over the seeds that have it there."""
    import pandas

    lines = pandas.DataFrame([x for run in group.runs.values() for x in run.history], columns=["generation", metric])
    found = lines.dropna().astype(float).groupby("generation")[metric].agg(["mean", "std", "count"])
    return plots.Curve(*found.fillna(0.0).reset_index().to_numpy().T)
