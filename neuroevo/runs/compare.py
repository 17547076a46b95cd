"""Runs side by side: a table, a CSV file and learning curves. It reads no policy, and runs no stored code."""

import csv
import hashlib
import io
import statistics
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from neuroevo.base.errors import UsageError, require
from neuroevo.base.settings import SECTIONS
from neuroevo.reports import console, terminal
from neuroevo.runs import config as configs
from neuroevo.runs import folder

FORMATS = (".png", ".svg", ".pdf")
CURVES = {"fitness_mean": "Mean fitness of the population", "validation_score": "Validation score"}
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")  # Okabe and Ito's
DASHES = ("-", "--", "-.")


class Seed(NamedTuple):
    folder: Path
    history: list[dict[str, Any]]
    result: dict[str, Any] | None


class Group(NamedTuple):
    """Runs that differ in their seed alone."""

    settings: dict[str, Any]
    runs: dict[Any, Seed]

    @property
    def name(self) -> str:
        places = [run.folder for run in self.runs.values()]
        if len(places) > 1 and set(places) == set(folder.seed_folders(places[0].parent)):
            return str(places[0].parent)
        return str(places[0]) + f" and {len(places) - 1} more" * (len(places) > 1)


def group(folders: Iterable[Path]) -> list[Group]:
    places = {run.resolve(): run for given in folders for run in folder.seed_folders(given) or [given]}
    groups: list[Group] = []
    for place in places.values():
        folder.require_run(place)
        settings = configs.flatten(configs.upgraded(configs.read(place / folder.CONFIG)))
        seed = settings.pop("seed", 0)
        for name, copy in (("init", configs.INIT), ("network.mask", configs.MASK)):  # every run calls its copy so
            if settings.get(name) == copy and (place / copy).is_file():
                settings[name] = f"{copy}#{hashlib.sha256((place / copy).read_bytes()).hexdigest()[:6]}"
        # The same seed again is a repeat or another task built in Python, and in neither case a further sample.
        home = next((g for g in groups if g.settings == settings and seed not in g.runs), None)
        if home is None:
            groups.append(home := Group(settings, {}))
        home.runs[seed] = Seed(place, folder.read_history(place), folder.read_result(place))
    return groups


def differing(groups: Sequence[Group]) -> list[str]:
    names = dict.fromkeys(name for g in groups for name in g.settings)
    return [name for name in names if len({g.settings.get(name) for g in groups}) > 1]


def _present(records: Iterable[Mapping[str, Any]], name: str) -> list[float]:
    return [record[name] for record in records if record.get(name) is not None]


def _figures(group: Group) -> dict[str, Any]:
    """Means over the seeds. Only validation counts unfinished ones, with their best so far."""

    def mean(records: Iterable[Mapping[str, Any]], name: str) -> float | None:
        return statistics.fmean(values) if (values := _present(records, name)) else None

    results = [run.result for run in group.runs.values() if run.result]
    scores, best = _present(results, "test_score"), "validation_score"
    so_far = [run.result or {best: max(_present(run.history, best), default=None)} for run in group.runs.values()]
    return {
        "seeds": len(group.runs),
        "finished": len(results),
        "validation_score": mean(so_far, best),
        "test_score": mean(results, "test_score"),
        "test_std": statistics.stdev(scores) if len(scores) > 1 else None,
        "firing_rate": mean(results, "test_firing_rate"),
        "synaptic_operations": mean(results, "synaptic_operations"),
        "seconds": mean(results, "seconds"),
    }


def table(groups: Sequence[Group]) -> str:
    names = differing(groups)
    rows = [["run", "seeds", "validation", "test score", "firing rate", "seconds", *names]]
    for g in groups:
        f = _figures(g)
        rows.append(
            [
                terminal.printable(g.name),
                str(f["seeds"]) + f" ({f['seeds'] - f['finished']} unfinished)" * (f["finished"] < f["seeds"]),
                "-" if f["validation_score"] is None else console.number(f["validation_score"]),
                "-" if f["test_score"] is None else console.number(f["test_score"], f["test_std"]),
                "-" if f["firing_rate"] is None else f"{f['firing_rate']:.3g}",
                "-" if f["seconds"] is None else f"{f['seconds']:.1f}",
                *(terminal.printable(g.settings.get(name, "-")) for name in names),
            ]
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def spreadsheet(groups: Sequence[Group]) -> str:
    def inert(value: Any) -> Any:
        """Spreadsheets run text that starts like a formula, unless an apostrophe comes first."""
        if not isinstance(value, str):
            return value
        return "'" * value.lstrip().startswith(("=", "+", "-", "@")) + terminal.printable(value)

    names, figures, text = differing(groups), [_figures(g) for g in groups], io.StringIO()
    rows: list[list[Any]] = [
        [g.name, *map(g.settings.get, names), *f.values()] for g, f in zip(groups, figures, strict=True)
    ]
    rows.insert(0, ["run", *names, *figures[0]])
    csv.writer(text).writerows(map(inert, row) for row in rows)
    return text.getvalue()


def curve(group: Group, metric: str) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Generations, and at each the mean over the seeds, their standard deviation and how many they are."""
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
    return np.array(generations), mean, deviation, counts


def _labels(groups: Sequence[Group]) -> list[str]:
    """The fewest leading settings that tell the groups apart, or else their folders."""
    chosen: list[str] = []

    def distinct(names: Sequence[str]) -> int:
        return len({tuple(map(g.settings.get, names)) for g in groups})

    for name in sorted(differing(groups), key=lambda name: name not in SECTIONS):
        if distinct([*chosen, name]) > distinct(chosen):
            chosen.append(name)
    labels = [", ".join(f"{name} = {g.settings[name]}" for name in chosen if name in g.settings) for g in groups]
    if distinct(chosen) < len(groups) or not all(labels):
        labels = [g.name for g in groups]
    seeds = [f" ({len(g.runs)} seeds)" * (len(g.runs) > 1) for g in groups]
    return [textwrap.fill(terminal.printable(label) + count, 90) for label, count in zip(labels, seeds, strict=True)]


def plot(groups: Sequence[Group], suffix: str) -> bytes:
    """The content of a picture file, as wide as a paper's page."""
    if suffix.lower() not in FORMATS:
        raise UsageError(f"the file of --plot must end in .png, .svg or .pdf, not {suffix!r}.")
    matplotlib, figures, lines = (require(f"matplotlib{part}", "view") for part in ("", ".figure", ".lines"))
    style = {
        "font.size": 8,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.formatter.useoffset": False,
        "lines.linewidth": 1.2,
        "text.parse_math": False,  # a $ in a user's text is a $
        "text.usetex": False,
        "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
        "svg.fonttype": "none",
    }
    looks = [
        {"color": COLOURS[i % len(COLOURS)], "ls": DASHES[i // len(COLOURS) % len(DASHES)]} for i in range(len(groups))
    ]
    labels = _labels(groups)
    columns = min(len(labels), max(1, 105 // (max(map(len, labels)) + 8)))
    with matplotlib.rc_context(style):
        figure = figures.Figure(figsize=(7, 2.6 + 0.17 * -(-len(labels) // columns)), layout="constrained")
        for axes, (metric, title) in zip(figure.subplots(1, 2, sharex=True), CURVES.items(), strict=True):
            for g, look in zip(groups, looks, strict=True):
                x, mean, deviation, counts = curve(g, metric)
                # Where some seeds have ended, the mean is of others than before, so the line turns dotted.
                whole = np.flatnonzero(counts == counts.max(initial=0)).max(initial=0) + 1
                axes.plot(x[:whole], mean[:whole], marker="o" if whole == 1 else "", markersize=3, **look)
                axes.plot(x[whole - 1 :], mean[whole - 1 :], color=look["color"], ls=":")
                axes.fill_between(
                    x, mean - deviation, mean + deviation, counts > 1, color=look["color"], alpha=0.2, lw=0
                )
            axes.set(xlabel="Generation", ylabel=title)
            axes.locator_params(axis="x", integer=True, nbins=6)
            axes.grid(alpha=0.25, lw=0.5)
        handles = [lines.Line2D([], [], **look) for look in looks]
        figure.legend(handles, labels, loc="outside lower center", ncols=columns, frameon=False)
        figure.savefig(buffer := io.BytesIO(), format=suffix.lower()[1:], dpi=300)
    return buffer.getvalue()
