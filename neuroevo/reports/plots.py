"""Figures for a paper, drawn with matplotlib: learning curves, and a score against a cost or setting."""

import functools
import io
import math
import textwrap
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from neuroevo.base.errors import UsageError, require
from neuroevo.reports.terminal import printable

Figure: TypeAlias = Any  # of matplotlib, which is an optional package

FORMATS = (".png", ".svg", ".pdf")
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")  # Okabe and Ito's
DASHES, MARKERS = ("-", "--", "-."), "os^"
LOG_SPAN = 20  # an axis is logarithmic where its largest value is this many times its smallest
STYLE = {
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


class Curve(NamedTuple):
    """Each is `[generations]`."""

    generations: np.ndarray
    mean: np.ndarray
    deviation: np.ndarray
    counts: np.ndarray  # of the seeds that got that far


class Mark(NamedTuple):
    label: str
    x: float | str  # a word puts it on an axis of categories
    y: float
    interval: tuple[float, float] | None  # of y
    seeds: Sequence[tuple[float | str, float]]  # each one's own x and y
    place: int | None  # on the Pareto front, counted from its cheapest point


def check_file(flag: str, path: Path, suffixes: Sequence[str] = FORMATS) -> None:
    """Refuses a picture that could not be written, before any long work."""
    if path.suffix.lower() not in suffixes:
        raise UsageError(f"the file of {flag} must end in {' or '.join(suffixes)}, not {path.suffix!r}.")
    if not path.parent.is_dir() or path.is_dir():
        raise UsageError(f"{flag} cannot write {path}. Name a file in a folder that exists.")


def as_file(draw: Callable[..., Figure]) -> Callable[..., bytes]:
    """For a function that makes a figure. It then takes a file's suffix as a last argument, and gives its content."""

    @functools.wraps(draw)
    def content(*arguments: Any) -> bytes:
        *arguments_of_draw, suffix = arguments
        if suffix.lower() not in FORMATS:
            raise UsageError(f"the file of --plot must end in .png, .svg or .pdf, not {suffix!r}.")
        with require("matplotlib", "view").rc_context(STYLE):
            draw(*arguments_of_draw).savefig(file := io.BytesIO(), format=suffix.lower()[1:], dpi=300)
        return file.getvalue()

    return content


def page_wide(height: float) -> Figure:
    """A figure as wide as a paper's page, and `height` inches high."""
    return require("matplotlib.figure", "view").Figure(figsize=(7, height), layout="constrained")


def with_legend(figure: Figure, handles: Sequence[Any], labels: Sequence[str]) -> Figure:
    """The figure, made higher by a legend below it."""
    if not labels:
        return figure
    labels = [textwrap.fill(printable(label), 90) for label in labels]
    columns = max(1, min(len(labels), 105 // (max(map(len, labels)) + 8)))
    figure.set_figheight(figure.get_figheight() + 0.17 * math.ceil(len(labels) / columns))
    stand_ins = ["x"] * len(labels)  # some releases drop a label that starts with an underscore
    legend = figure.legend(handles, stand_ins, loc="outside lower center", ncols=columns, frameon=False)
    for entry, label in zip(legend.get_texts(), labels, strict=True):
        entry.set_text(label)
    for axes in figure.axes:
        axes.grid(alpha=0.25, lw=0.5)
    return figure


@as_file
def curves(panels: Mapping[str, Sequence[Curve]], labels: Sequence[str]) -> Figure:
    """`panels` has, by the title of its axis, a curve for each label."""
    looks = [
        {"color": COLOURS[i % len(COLOURS)], "ls": DASHES[i // len(COLOURS) % len(DASHES)]} for i in range(len(labels))
    ]
    figure = page_wide(2.6)
    for axes, (title, drawn) in zip(figure.subplots(1, len(panels), sharex=True), panels.items(), strict=True):
        for (x, mean, deviation, counts), look in zip(drawn, looks, strict=True):
            # Where some seeds have ended, the mean is of others than before, so the line turns dotted.
            whole = np.flatnonzero(counts == counts.max(initial=0)).max(initial=0) + 1
            axes.plot(x[:whole], mean[:whole], marker="o" if whole == 1 else "", markersize=3, **look)
            axes.plot(x[whole - 1 :], mean[whole - 1 :], color=look["color"], ls=":")
            axes.fill_between(x, mean - deviation, mean + deviation, counts > 1, color=look["color"], alpha=0.2, lw=0)
        axes.set(xlabel="Generation", ylabel=title)
        axes.locator_params(axis="x", integer=True, nbins=6)
    return with_legend(figure, [axes.plot([], [], **look)[0] for look in looks], labels)


@as_file
def scatter(marks: Sequence[Mark], x_title: str, y_title: str) -> Figure:
    """Where marks outnumber the looks, only those on the front are named."""
    front = sorted((mark for mark in marks if mark.place is not None), key=lambda mark: mark.place or 0)
    named = list(marks) if len(marks) <= len(COLOURS) * len(MARKERS) else front[-len(COLOURS) * len(MARKERS) :]
    others = [mark for mark in marks if mark not in named]
    labels = [mark.label for mark in named] + ["others"] * bool(others) + ["Pareto front"] * bool(front)
    axes = page_wide(3.4).subplots()
    _scale(axes, [mark.x for mark in marks])
    handles = [_draw(axes, x, COLOURS[i % len(COLOURS)], MARKERS[i // len(COLOURS)]) for i, x in enumerate(named)]
    handles += [_draw(axes, mark, "#aaaaaa", ".") for mark in others][:1]
    if front:  # from its cheapest point, each step pays first and then gains
        x, y = [mark.x for mark in front], [mark.y for mark in front]
        look = {"color": "#555555", "ls": "--", "lw": 0.8, "marker": "o", "ms": 10, "mfc": "none"}
        handles += axes.plot(x, y, drawstyle="steps-post", zorder=1, **look)
    axes.set(xlabel=printable(x_title), ylabel=printable(y_title), ylim=_limits(marks))
    return with_legend(axes.figure, handles, labels)


def _scale(axes: Any, positions: Sequence[float | str]) -> None:
    numbers = [x for x in positions if not isinstance(x, str)]
    if not numbers:
        axes.xaxis.update_units(list(map(_place, positions)))  # categories, in the order given
        axes.margins(x=0.15)
    elif min(numbers) > 0 and max(numbers) >= LOG_SPAN * min(numbers):
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter(lambda x, _: f"{x:,.10g}")  # the usual ones are set as mathematics
        axes.xaxis.set_minor_formatter(lambda x, _: "")
        if max(numbers) < 1000 * min(numbers):
            axes.locator_params(axis="x", subs=(1, 2, 5))


def _limits(marks: Sequence[Mark]) -> tuple[float, float] | None:
    """For the score's axis. An interval that is wider than all scores together would flatten the rest, and is cut."""
    scores = [y for mark in marks for _, y in mark.seeds] + [mark.y for mark in marks]
    intervals = [mark.interval for mark in marks if mark.interval]
    narrow = [(low, high) for low, high in intervals if high - low <= max(scores) - min(scores)]
    if len(narrow) in (0, len(intervals)):
        return None
    shown = scores + [bound for interval in narrow for bound in interval]
    margin = 0.05 * (max(shown) - min(shown))
    return min(shown) - margin, max(shown) + margin


def _place(x: float | str) -> float | str:
    return printable(x) if isinstance(x, str) else x


def _draw(axes: Any, mark: Mark, colour: str, marker: str) -> Any:
    x = _place(mark.x)
    if mark.interval:
        axes.plot([x, x], mark.interval, color=colour, lw=0.8, alpha=0.6)
        axes.plot([_place(x) for x, _ in mark.seeds], [y for _, y in mark.seeds], ".", color=colour, ms=3, alpha=0.5)
    return axes.plot([x], [mark.y], color=colour, marker=marker, ms=5, ls="")[0]
