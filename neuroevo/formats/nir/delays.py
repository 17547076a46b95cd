"""A graph's Delay nodes as axonal delays: one for each input and neuron, on all that it sends.

A delay on the way into a neuron is moved behind it. That neuron then runs early, and no one else can tell.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from neuroevo.base.errors import UsageError, warn
from neuroevo.formats.nir.graph import (
    FlatGraph,
    Node,
    Parts,
    arriving,
    bias_is_delayed,
    dense,
    kind,
    matrix,
    unmixed,
    values,
)
from neuroevo.model.network import MAX_DELAY

RULE = "Each input and neuron has one delay here, for all that it sends."


class Lag(NamedTuple):
    """Along a path, what source i sends to target j takes `before[i] + after[j]` ticks. The least `after` is 0."""

    before: np.ndarray
    after: np.ndarray
    mixed: bool  # whether the path has passed weights that mix its channels


def lag(graph: FlatGraph, source: str, target: str, dt: float) -> Lag | None:
    """None where there is no path. In each vector, one value may stand for all."""

    def at_source(name: str) -> Lag | None:
        return Lag(np.zeros(1), np.zeros(1), False) if name == source else None

    def through(name: str, arrivals: list[Lag | None]) -> Lag | None:
        node, so_far = graph.nodes[name], _common(name, arrivals)
        if so_far is None:
            return None
        before, after, mixed = so_far
        if kind(node) == "Delay" and mixed:
            after = after + _ticks(name, node, dt)
            return Lag(before + after.min(), after - after.min(), True)
        if kind(node) == "Delay":
            return Lag(before + _ticks(name, node, dt), after, False)
        if hasattr(node, "weight") and not unmixed(matrix(node)):
            if after.any():
                raise UsageError(f"delays that differ lie between two sets of weights, before {name!r}. {RULE}")
            return Lag(before, np.zeros(1), True)
        return so_far

    return _common(target, arriving(graph, target, at_source, through))


def _common(name: str, arrivals: list[Lag | None]) -> Lag | None:
    lags = [each for each in arrivals if each is not None]
    if not lags:
        return None
    first = lags[0]
    if any((each.before != first.before).any() or (each.after != first.after).any() for each in lags):
        raise UsageError(f"paths with different delays meet in node {name!r}. {RULE}")
    return first._replace(mixed=any(each.mixed for each in lags))


def _ticks(name: str, node: Node, dt: float) -> np.ndarray:
    exact = 1000 * values(node, "delay") / dt
    ticks = np.round(exact)
    if ticks.min() < 0 or ticks.max() > MAX_DELAY:
        raise UsageError(f"the delays of node {name!r} must be from 0 to {MAX_DELAY} steps of dt = {dt:g} ms.")
    if np.abs(ticks - exact).max() > 1e-3:
        warn(f"the delays of {name!r} are rounded to whole steps of {dt:g} ms.")
    return ticks


def axonal(
    graph: FlatGraph, names: Sequence[str], layers: Sequence[Parts], end: str, dt: float
) -> tuple[list[np.ndarray], bool]:
    """The delays in ticks of the input and then of each layer, and whether they are exact from the first tick on.

    `names` are the layers' nodes, and `end` is the readout's. Our biases act from the start, so one that passes a
    delay in the graph, or that reaches a neuron which runs early, begins at another time.
    """
    delays, exact = [], True
    early: np.ndarray = np.zeros(1)  # of the source's neurons
    for source, target, layer in zip([graph.input, *names], [*names, end], [{}, *layers], strict=True):
        onward, shift = lag(graph, source, target, dt), 0.0
        assert onward is not None
        if "recurrent" in layer:
            shift = _shift(source, dense(layer["recurrent"]), lag(graph, source, source, dt), onward, early)
        exact &= not (np.any(early * layer.get("bias", 0)) or bias_is_delayed(graph, target))
        delays.append(early + onward.before + shift)
        early = onward.after - shift
    if early.any() or any(each.min() < 0 or each.max() > MAX_DELAY for each in delays):
        raise UsageError(f"its delays cannot be laid on the axons, each from 0 to {MAX_DELAY} steps. {RULE}")
    return delays, exact


def _shift(name: str, weights: np.ndarray, loop: Lag | None, onward: Lag, early: np.ndarray) -> float:
    """By how many ticks a layer's way back to itself is longer than its way onward. It must be one number."""
    assert loop is not None
    longer = (loop.before - onward.before)[:, None] + (loop.after - early)
    found = np.unique(np.broadcast_to(longer, weights.shape)[weights != 0])
    if len(found) > 1:
        raise UsageError(f"node {name!r} has other delays in its cycle than on its way onward. {RULE}")
    return float(found.sum())
