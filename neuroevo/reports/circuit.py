"""A drawing of a policy's circuit: a graph of a small network, and the matrices of a large one."""

import functools
import math
import textwrap
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from neuroevo.base.errors import UsageError, require
from neuroevo.engine import scoring
from neuroevo.model import parameters, synapses, trimming
from neuroevo.model.actions import Discrete
from neuroevo.model.decoding import Decoding
from neuroevo.model.network import plastic_matrices
from neuroevo.model.policy import Policy, require_policy
from neuroevo.problems.task import Task
from neuroevo.reports import plots
from neuroevo.reports.notebook import Picture
from neuroevo.reports.terminal import printable

MOST_IN_A_COLUMN, MOST_LAYERS = 24, 3  # of a graph
MOST_ARROWS, MOST_NUMBERED = 60, 20  # synapses that a graph draws, and up to how many it writes their weights
MOST_NAMED = 40  # rows or columns of a matrix
LONGEST_NAME = 28
INHIBITS, EXCITES, LOST = plots.COLOURS[:3]

Point = tuple[float, float]


class Circuit(NamedTuple):
    """What is drawn. Nodes are numbered as in `synapses.Synapses`: the input channels, each layer, and the outputs."""

    policy: Policy
    synapses: synapses.Synapses
    names: list[str]  # of each node
    columns: list[np.ndarray]  # the nodes that are drawn, from the inputs to the outputs, each from the top
    lost: np.ndarray | None  # for each node, the score that is lost without it
    power: np.ndarray  # see `synapses.power`
    caption: str


def show(
    policy: Policy,
    task: Task | None = None,
    *,
    episodes: int = 128,
    seed: int = 0,
    backend: str = "auto",
    matrices: bool = False,
) -> Picture:
    """Draws a policy's circuit. The result shows in a notebook, and its `save` writes a .png, .svg or .pdf file.

    Args:
        task: it gives its names, and each neuron is marked by the validation score that is lost without it.
        episodes: of each neuron's validation, unless that is on examples. With 0 nothing is measured.
        matrices: draw the weights as matrices, also if the network is small enough for a graph.
    """
    require_policy(policy, "show")
    require("matplotlib", "view")
    needed, listed = trimming.needed(policy), synapses.listed(policy)
    neurons = [str(index) for size in policy.network.hidden for index in range(size)]
    names = [*_channel_names(policy, task), *neurons, *_output_names(policy, task)]
    names = [printable(x if len(x) <= LONGEST_NAME else f"{x[: LONGEST_NAME - 9]}…{x[-8:]}") for x in names]
    starts, lost, tally = listed.starts, None, None
    count, total = sum(int(x.sum()) for x in needed), sum(policy.network.hidden)
    caption = f"{count:,} neuron{'s' * (count != 1)} and {trimming.synapses(policy):,} synapses."
    if count < total:
        caption += f" Not drawn: {total - count:,} with no path to an output."
    if plastic := plastic_matrices(policy.network).values():
        caption += f" A rule changes {' and '.join(plastic)} during an episode. These weights are drawn as they start."
    if task is not None and episodes:
        intact, without = scoring.without_each_neuron(policy, task, episodes=episodes, seed=seed, backend=backend)
        lost, tally = np.pad(intact - without, (starts[1], policy.outputs)), intact._tally
        name = (intact.name or "score").replace("_", " ").replace("r2", "R2")
        caption += f" Validation {name} of the intact network: {intact:.4g}" + (
            f" ± {intact.stderr:.2g}." if intact.stderr else "."
        )
        caption += " No single neuron changes it." * (not lost.any())

    power = synapses.power(policy, tally)
    layers = [start + np.flatnonzero(kept) for start, kept in zip(starts[1:], needed, strict=False)]
    if lost is not None:
        layers = [nodes[np.lexsort((-power[nodes], -np.abs(lost[nodes])))] for nodes in layers]
    columns = [np.arange(starts[1]), *layers, np.arange(starts[-2], starts[-1])]
    circuit = Circuit(policy, listed, names, columns, lost, power, caption)

    if len(columns[0]) > MOST_IN_A_COLUMN:  # a graph then has only the inputs that are used
        columns = [np.intersect1d(columns[0], listed.source[_present(circuit)]), *columns[1:]]
    if count and (matrices or max(map(len, columns)) > MOST_IN_A_COLUMN or len(layers) > MOST_LAYERS):
        return Picture(functools.partial(_matrices, circuit), plots.FORMATS)
    return Picture(functools.partial(_graph, circuit._replace(columns=columns)), plots.FORMATS)


def _given(task: Task | None, field: str, count: int) -> list[str] | None:
    names = getattr(task, field, None)
    if names is not None and np.shape(names) != (count,):
        raise UsageError(f"the task's {field} must be a list of {count} names, but is {names!r}.")
    return None if names is None else list(map(str, names))


def _channel_names(policy: Policy, task: Task | None) -> list[str]:
    names = _given(task, "input_names", policy.inputs) or _input_names(policy.decoding)
    if len(names) != policy.inputs:
        names = [f"input {index}" for index in range(policy.inputs)]
    halves = {"delta": (" rises", " falls"), "count": (" high", " low")}.get(policy.network.encoder, ("",))
    return [name + half for half in halves for name in names]


def _input_names(decoding: Decoding) -> list[str]:
    """A table's columns, or the keys of an observation that is a dict or a named tuple."""
    names = []
    for column in (decoding.recipe and decoding.recipe.columns) or ():
        names += [f"{column.name} = {category}" for category in column.categories or ()] or [column.name]
    for path, shape in decoding.observation or ():
        name, size = ".".join(path), math.prod(shape)
        names += [f"{name} {index}" if size > 1 else name for index in range(size) if name]
    return names


def _output_names(policy: Policy, task: Task | None) -> list[str]:
    decoding = policy.decoding
    if names := _given(task, "output_names", policy.outputs):
        return names
    if decoding.labels:
        return [f"class {label}" if not isinstance(label, str) else label for label in decoding.labels]
    if decoding.recipe and decoding.recipe.label and policy.outputs == 1:
        return [decoding.recipe.label]
    if isinstance(decoding.actions, Discrete) and isinstance(counts := decoding.actions.count, tuple):
        return [f"action {index} = {choice}" for index, count in enumerate(counts) for choice in range(count)]
    return [f"{'action' if decoding.actions else 'output'} {index}" for index in range(policy.outputs)]


def _present(circuit: Circuit) -> np.ndarray:
    """For each synapse, whether it has a weight and leads to a node that is drawn."""
    return (circuit.synapses.weight != 0) & np.isin(circuit.synapses.target, np.concatenate(circuit.columns))


def _with_caption(figure: plots.Figure, text: str) -> plots.Figure:
    lines = "\n".join(textwrap.fill(line, 130) for line in text.splitlines())
    figure.supxlabel(lines, x=0.01, ha="left", size=7, color="#333333")
    return figure


def _chosen(circuit: Circuit, present: np.ndarray) -> np.ndarray:
    """The synapses that a graph draws, the most important last. Each neuron that fires keeps a way in and a way out."""
    listed = circuit.synapses
    importance = synapses.importance(listed, present, circuit.power)
    order = np.flatnonzero(present)[np.argsort(-importance[present], kind="stable")]
    fires = np.append(circuit.power > 0, np.ones(circuit.policy.outputs, bool))
    useful = order[fires[listed.source[order]] & fires[listed.target[order]] & (listed.source != listed.target)[order]]
    between = useful[listed.source[useful] >= listed.starts[1]]
    firsts = [
        x[np.unique(ends[x], return_index=True)[1]] for x, ends in ((useful, listed.target), (between, listed.source))
    ]
    kept = np.isin(order, np.concatenate(firsts))
    return order[kept | (np.cumsum(~kept) <= MOST_ARROWS - kept.sum())][::-1]


@plots.as_file
def _graph(circuit: Circuit) -> plots.Figure:
    listed, present, caption = circuit.synapses, _present(circuit), circuit.caption
    drawn = _chosen(circuit, present)
    caption += "\nOrange arrows excite and blue ones inhibit. A wider one has a larger weight, within its matrix."
    plastic = plastic_matrices(circuit.policy.network).values()
    matrices = listed.unflatten(listed.weight).items()
    learns = listed.flatten({name: np.full(x.shape, name in plastic) for name, x in matrices})
    peaks = listed.flatten({name: np.full(x.shape, np.abs(x).max()) for name, x in matrices})
    caption += " Dashed ones are plastic." * bool(plastic)
    if len(drawn) < present.sum():
        caption += f" Only {len(drawn)} synapses are drawn, which carry most to the outputs."
    if circuit.lost is not None:
        caption += " The greener a neuron, the more is lost without it."

    rows = max(4, *map(len, circuit.columns))
    figure = plots.page_wide(1.2 + rows * (0.4 if rows <= 10 else 0.29))
    axes = figure.subplots()
    boxes = _draw_nodes(axes, circuit, rows)
    numbered: list[Point] | None = [] if len(drawn) <= MOST_NUMBERED else None
    for index in drawn:
        weight, ends = listed.weight[index], (boxes[listed.source[index]], boxes[listed.target[index]])
        _draw_synapse(axes, *ends, weight, abs(weight) / peaks[index], numbered, dashed=bool(learns[index]))
    return _with_caption(figure, caption)


def _draw_nodes(axes: Any, circuit: Circuit, rows: int) -> dict[int, Any]:
    """Gives the text of each node. One unit along x is a column, and along y a row."""
    last, boxes = len(circuit.columns) - 1, {}
    blend = _blend("white", LOST)
    for x, nodes in enumerate(circuit.columns):
        side = {0: "right", last: "left"}.get(x, "center")
        title = {0: "inputs", last: "outputs"}.get(x, f"layer {x - 1}")
        axes.text(x, -0.75, title, ha=side, va="bottom", weight="bold")
        if side == "center" and circuit.lost is not None:
            axes.text(x, -0.7, "#neuron: score lost without it", ha=side, va="top", size=6)
        for place, node in enumerate(nodes):
            text, look = circuit.names[node], {"boxstyle": "round,pad=0.3", "fc": "#eeeeee", "ec": "none"}
            if side == "center":
                text, look = f"#{text}", look | {"fc": "white", "ec": "#333333"}
                if circuit.lost is not None:
                    is_silent = not circuit.power[node]
                    text += ": silent" if is_silent else f": {_short(circuit.lost[node])}"
                    look["ec"] = "#bbbbbb" if is_silent else look["ec"]
                    look["fc"] = blend(0.8 * np.nan_to_num(circuit.lost[node]) / (np.nanmax(circuit.lost) or 1))
            y = (place + 0.5) * rows / len(nodes)
            boxes[node] = axes.text(x, y, text, ha=side, va="center", size=7, bbox=look, zorder=3)
    axes.set(xlim=(0, last), ylim=(rows, -0.75))
    axes.set_axis_off()
    return boxes


def _blend(*colours: str) -> Any:
    """A colour map with an odd number of shades, so that one lies in its middle."""
    return require("matplotlib.colors", "view").LinearSegmentedColormap.from_list("", colours, 255)


def _short(value: float) -> str:
    return (f"{value:,.0f}" if abs(value) >= 10 else f"{value:.2g}").replace("-", "\N{MINUS SIGN}")


def _draw_synapse(
    axes: Any, source: Any, target: Any, weight: float, share: float, numbered: list[Point] | None, *, dashed: bool
) -> None:
    """`numbered` has the places at which weights are written so far, or is None if they are not to be written."""
    (x, y), (to_x, to_y) = source.get_position(), target.get_position()
    colour = EXCITES if weight > 0 else INHIBITS
    look = {"color": colour, "lw": 0.3 + 2.0 * share, "alpha": 0.45 + 0.45 * share, "shrinkA": 2, "shrinkB": 2}
    look |= {"arrowstyle": "-|>", "mutation_scale": 7, "patchA": None, "patchB": None, "ls": "--" if dashed else "-"}
    # Each end is a point of its box, from (0, 0) at the lower left to (1, 1). Arcs run down the right and up the left.
    start: Point
    end: Point
    if x != to_x:
        start, end, bend = (1, 0.5), (0, 0.5), 0.0
    elif y == to_y:
        start, end, bend = (0.75, 1), (0.25, 1), 0.9
    else:
        start = end = (int(y < to_y), 0.5)
        bend = -0.9 / abs(y - to_y) ** 0.5
    ends = {"xy": end, "xycoords": target.get_bbox_patch(), "xytext": start, "textcoords": source.get_bbox_patch()}
    arrow = axes.annotate("", **ends, arrowprops=look | {"connectionstyle": f"arc3,rad={bend}"}, zorder=4)
    arrow.set_in_layout(False)
    if numbered is None:
        return
    if x == to_x:
        place = (0.5, 1.0) if y == to_y else (start[0], 0.5)
    else:  # where the line is farthest from the numbers that stand already. One unit along x is as long as 8 rows
        points = {along: (8 * (x + along), y + along * (to_y - y)) for along in (0.4, 0.6, 0.25, 0.75)}
        along = max(points, key=lambda along: min([0.6, *(math.dist(points[along], other) for other in numbered)]))
        numbered.append(points[along])
        place = along, along if to_y < y else 1 - along
    ground = {"boxstyle": "round,pad=0.1", "fc": "white", "ec": "none", "alpha": 0.85}
    text = {"ha": "center", "va": "center", "size": 6, "color": colour, "bbox": ground, "zorder": 5}
    axes.annotate(_short(weight), place, xycoords=arrow.arrow_patch, **text).set_in_layout(False)


@plots.as_file
def _matrices(circuit: Circuit) -> plots.Figure:
    """A row of panels for each layer. In all of them a line is one of its neurons."""
    policy, starts, layers = circuit.policy, circuit.synapses.starts, circuit.columns[1:-1]
    caption = f"{circuit.caption}\nEach line is a neuron, and each cell a weight: orange excites and blue inhibits."
    caption += " Above a matrix stands the weight that has the full colour."
    has_bars = circuit.lost is not None and bool(circuit.lost.any())
    if has_bars:
        caption += " The neurons that change the score most are at the top."
    heights = [1.6 + min(0.11 * len(nodes), 2.4) for nodes in layers]
    figure = plots.page_wide(0.4 + sum(heights))
    parts = figure.subfigures(len(layers), squeeze=False, height_ratios=heights)[:, 0]
    for index, (part, nodes) in enumerate(zip(parts, layers, strict=True)):
        own, panels = nodes - starts[index + 1], []
        for row in parameters.weight_rows(policy.network, policy.inputs, policy.outputs):
            weights, column = policy.params[row.name], 0 if row.source is None else row.source + 1
            if row.layer is None and row.source == index:
                panels.append(("to outputs", weights[own], circuit.columns[-1]))
            elif row.layer == index and weights.ndim == 1:
                panels.append(("from itself", weights[own, None], np.zeros(0, int)))
            elif row.layer == index:
                sources = circuit.columns[column]
                title = {0: "from inputs", index + 1: "from its own layer"}.get(column, f"from layer {row.source}")
                panels.append((title, weights[sources - starts[column]][:, own].T, sources))
        widths = [min(len(others), MOST_NAMED) + 4.0 for _, _, others in panels]
        widths += [sum(widths) / 5] * has_bars
        all_axes = part.subplots(1, len(widths), sharey=True, squeeze=False, width_ratios=widths)[0]
        for axes, (title, weights, others) in zip(all_axes, panels, strict=False):
            _draw_matrix(axes, title, weights)
            _name_ticks(axes.xaxis, [circuit.names[node] for node in others], rotation=90)
        _name_ticks(all_axes[0].yaxis, [circuit.names[node] for node in nodes])
        all_axes[0].set_ylabel(f"neurons of layer {index}")
        if circuit.lost is not None and has_bars:
            all_axes[-1].barh(
                np.arange(len(nodes)), circuit.lost[nodes], 1 if len(nodes) > MOST_NAMED else 0.8, color=LOST
            )
            all_axes[-1].set_title("score lost\nwithout it", size=8)
            all_axes[-1].tick_params(labelsize=6, left=False)
    return _with_caption(figure, caption)


def _draw_matrix(axes: Any, title: str, weights: np.ndarray) -> None:
    colours = _blend(INHIBITS, "white", EXCITES)
    sizes = np.abs(weights[np.isfinite(weights) & (weights != 0)])
    full = np.quantile(sizes, 0.99) if sizes.size else 1.0  # one large weight would leave all others pale
    axes.imshow(weights, cmap=colours, vmin=-full, vmax=full, aspect="auto", interpolation="nearest")
    axes.set_title(f"{title}\n±{full:.2g}", size=8)
    axes.spines[:].set_visible(True)


def _name_ticks(axis: Any, names: Sequence[str], **look: Any) -> None:
    """Of many names, some are written."""
    stride = math.ceil(len(names) / 12) if len(names) > MOST_NAMED else 1
    axis.set_ticks(range(0, len(names), stride), names[::stride], size=6, **look)
    axis.set_tick_params(length=1.5)
