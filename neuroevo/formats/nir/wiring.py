"""Finds a flat graph's layers. All that lies between two neuron nodes is one affine map."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np

from neuroevo.base.errors import UsageError
from neuroevo.formats.nir.nesting import FlatGraph
from neuroevo.formats.nir.nodes import STATEFUL, WIRING, kind, matrix, values

Signal = TypeVar("Signal")
Linear = np.ndarray | None  # a matrix [pre, post], a vector that stands for a diagonal matrix, or None for no path


def chain(graph: FlatGraph) -> list[str]:
    """The neuron nodes, from the input to the output."""
    found = [graph.output]
    while found[0] != graph.input:
        name = found[0]
        sources = _sources(graph, name)
        if kind(graph.nodes[name]) in STATEFUL:
            sources.discard(name)
        if len(sources) != 1 or sources & set(found):
            raise UsageError(
                f"node {name!r} is fed by {sorted(sources)}. Only layered graphs are read: each layer is fed "
                "by the one before it, and perhaps by itself."
            )
        found.insert(0, sources.pop())
    return found[1:-1]


def weights(graph: FlatGraph, source: str, size: int, target: str) -> Linear:
    """The linear map from the `size` outputs of `source` to the input of `target`."""

    def at_source(name: str) -> Linear:
        return np.ones(size) if name == source else None

    def through(name: str, arrivals: list[Linear]) -> Linear:
        node, so_far = graph.nodes[name], _total(name, arrivals)
        if so_far is None:
            return None
        width = so_far.shape[-1]
        if hasattr(node, "weight"):
            weight = matrix(node)
            if len(weight) != width:
                raise UsageError(f"the weight of node {name!r} takes {len(weight)} values, not {width}.")
            return so_far[:, None] * weight if so_far.ndim == 1 else so_far @ weight
        for field in ("scale", "delay"):
            if (count := len(values(node, field, 1.0))) not in (1, width):
                raise UsageError(f"the {field} of node {name!r} takes {count} values, not {width}.")
        return so_far * values(node, "scale", 1.0)

    return _total(target, arriving(graph, target, at_source, through))


def bias(graph: FlatGraph, target: str, *, at_first: bool = False) -> np.ndarray:
    """The input of `target` while the graph's input and all neurons send zero. One value stands for all.

    `at_first`, nothing has passed a delay yet.
    """

    def through(name: str, arrivals: list[np.ndarray]) -> np.ndarray:
        node = graph.nodes[name]
        x = sum(arrivals, np.zeros(1)) * values(node, "scale", 1.0)
        if at_first:
            x = x * (values(node, "delay", 0.0) == 0)
        if hasattr(node, "weight"):
            weight = matrix(node)
            x = np.broadcast_to(x, len(weight)) @ weight
        return x + values(node, "bias", 0.0)

    return sum(arriving(graph, target, lambda _: np.zeros(1), through), np.zeros(1))


def bias_is_delayed(graph: FlatGraph, target: str) -> bool:
    return bool(np.any(bias(graph, target) != bias(graph, target, at_first=True)))


def unmixed(weight: np.ndarray) -> bool:
    """Whether a matrix is square and diagonal."""
    return weight.shape[0] == weight.shape[1] and np.count_nonzero(weight) == np.count_nonzero(np.diag(weight))


def dense(linear: Linear) -> np.ndarray:
    """The matrix of a path that `chain` has found."""
    assert linear is not None
    return np.diag(linear) if linear.ndim == 1 else linear


def _total(name: str, arrivals: list[Linear]) -> Linear:
    """Edges that meet in a node add up."""
    parts = [part for part in arrivals if part is not None]
    if not parts:
        return None
    widths = sorted({part.shape[-1] for part in parts})
    if len(widths) > 1:
        raise UsageError(f"signals of different sizes, {widths}, meet in node {name!r}.")
    if any(part.ndim == 2 for part in parts):
        parts = [dense(part) for part in parts]
    return np.sum(parts, axis=0)


def _sources(graph: FlatGraph, target: str) -> set[str]:
    """The neuron nodes, or the input, that reach `target` without passing another neuron node."""

    def union(_: str, arrivals: list[set[str]]) -> set[str]:
        return set().union(*arrivals)

    return union(target, arriving(graph, target, lambda name: {name}, union))


def arriving(
    graph: FlatGraph, target: str, at_source: Callable[[str], Signal], through: Callable[[str, list[Signal]], Signal]
) -> list[Signal]:
    """What arrives at `target` along each of its edges.

    Args:
        at_source: what the input or a neuron node sends, by its name.
        through: what any other node sends, given its name and what arrives at it.
    """
    known: dict[str, Signal] = {}

    def sent(name: str, trail: tuple[str, ...]) -> Signal:
        what = kind(graph.nodes[name])
        if name == graph.input or what in STATEFUL:
            return at_source(name)
        if what not in WIRING:
            raise UsageError(
                f"node {name!r} is a {what}. Only LIF, CubaLIF, IF, LI, CubaLI, Affine, Linear, Scale, Delay and "
                "Flatten are read."
            )
        if name in trail:
            raise UsageError(f"node {name!r} lies on a cycle without neurons.")
        if name not in known:
            known[name] = through(name, [sent(pre, (*trail, name)) for pre in graph.feeders[name]])
        return known[name]

    return [sent(name, ()) for name in graph.feeders[target]]
