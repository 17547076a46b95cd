"""Figures of Pareto fronts and repertoires."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from neuroevo.reports import plots
from neuroevo.reports.terminal import printable
from neuroevo.search import pareto
from neuroevo.search.goals import COSTS, SCORE, Goals

ACROSS = 3  # panels in a row


class Drawn(NamedTuple):
    """The members of one run. Their places follow from validation, and the figure shows the test if there is one."""

    validation: Mapping[str, np.ndarray]
    test: Mapping[str, np.ndarray] | None


@plots.as_file
def draw(goals: Goals, runs: Mapping[str, Sequence[Drawn]]) -> plots.Figure:
    """`runs` has the seeds of each label, of which a heat map shows the first."""
    split = "test" if all(run.test for seeds in runs.values() for run in seeds) else "validation"
    count = len(goals.objectives) - 1 if goals.objectives else len(runs)
    rows, across = math.ceil(count / ACROSS), min(count, ACROSS)
    figure = plots.page_wide(rows * (3.4 if count == 1 else 2.4))
    panels = [figure.add_subplot(rows, across, 1)]
    panels += [figure.add_subplot(rows, across, i + 1, sharey=panels[0]) for i in range(1, count)]
    if not goals.objectives:
        _repertoires(figure, panels, goals, {label: seeds[0] for label, seeds in runs.items()}, split)
        return figure
    for other, axes in enumerate(panels, 1):
        marks = _fronts(axes, goals, other, list(runs.values()), split)
    return plots.with_legend(figure, marks, list(runs) if len(runs) > 1 else [])


def _fronts(axes: Any, goals: Goals, other: int, runs: Sequence[Sequence[Drawn]], split: str) -> list[Any]:
    """The first objective against another. A line joins the members that are best in these two."""
    up, along, marks = goals.objectives[0], goals.objectives[other], list[Any]()
    for i, seeds in enumerate(runs):
        colour, marker = plots.COLOURS[i % len(plots.COLOURS)], plots.MARKERS[i % len(plots.MARKERS)]
        for values in (getattr(run, split) for run in seeds):
            x, y, gains = values[along.name], values[up.name], goals.gains(values)[:, [0, other]]
            best = np.flatnonzero(pareto.on_front(gains))
            best = best[np.argsort(gains[best, 0])]
            axes.plot(x[best], y[best], color=colour, lw=0.8, alpha=0.6, drawstyle="steps-post")
            marks[i:] = axes.plot(x, y, marker, color=colour, ms=3.5)
    paid = np.concatenate([getattr(run, split)[along.name] for seeds in runs for run in seeds])
    if along.name in COSTS and (paid > 0).any() and paid.max() > plots.LOG_SPAN * (usual := np.median(paid[paid > 0])):
        linear = 10 ** np.floor(np.log10(usual))  # up to here, so that the axis reaches zero
        axes.set_xscale("symlog", linthresh=linear)
        axes.xaxis.set_major_formatter(lambda x, _: "" if 0 < x < linear / 2 else f"{x:,.10g}")
    titles = [f"{printable(x.name)}\n({split}; {'more' if x.sign > 0 else 'less'} is better)" for x in (along, up)]
    axes.set(xlabel=titles[0], ylabel=titles[1])
    axes.grid(alpha=0.25, lw=0.5)
    return marks


def _repertoires(figure: Any, panels: Sequence[Any], goals: Goals, runs: Mapping[str, Drawn], split: str) -> None:
    """Over the first two descriptors, with the best score among the cells of any others."""
    shown, grids = goals.descriptors[:2], []
    for run in runs.values():
        grid = np.full(goals.cells, np.nan)
        grid[goals.cell(run.validation)] = getattr(run, split)[SCORE]
        grids.append(np.fmax.reduce(grid.reshape(*goals.shape[:2], -1), axis=-1))
    edges = [np.linspace(axis.low, axis.high, axis.cells + 1) for axis in shown]
    known = np.concatenate([grid[np.isfinite(grid)] for grid in grids])
    limits = {"vmin": known.min(), "vmax": known.max()} if known.size else {}
    for axes, label, grid in zip(panels, runs, grids, strict=True):
        axes.set(xlabel=printable(shown[0].name), title=printable(label) if len(runs) > 1 else "")
        if len(shown) == 1:
            axes.stairs(grid, edges[0], baseline=None, color=plots.COLOURS[0], lw=2)
            axes.set(ylabel=f"score ({split})", xlim=edges[0][[0, -1]])
        else:
            mesh = axes.pcolormesh(*edges, grid.T, rasterized=True, **limits)
            axes.set(ylabel=printable(shown[1].name), facecolor="#eeeeee")
    if len(shown) > 1:
        figure.colorbar(mesh, ax=panels, label=f"score ({split}); grey cells are empty", pad=0.02)
