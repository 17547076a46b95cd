"""NIR's neuron nodes as our parameters."""

import warnings

import numpy as np

from neuroevo.base.errors import UsageError, require
from neuroevo.formats.nir import wiring
from neuroevo.formats.nir.nesting import FlatGraph
from neuroevo.formats.nir.nodes import Node, kind, values
from neuroevo.formats.nir.tools import Reader
from neuroevo.model.network import NO_LEAK

Parts = dict[str, np.ndarray]  # one layer's parameters, by what it calls them: "input", "bias", "tau", ...

NO_MEMORY = 1e-30  # the decay that stands for none, since a time constant must be positive to evolve


def without_cuba_li(graph: FlatGraph) -> FlatGraph:
    """Each CubaLI node as two LI nodes: its synapse, and then its membrane."""
    nir, nodes, feeders = require("nir", "nir"), dict(graph.nodes), dict(graph.feeders)
    for name, node in graph.nodes.items():
        if kind(node) == "CubaLI":
            synapse, tau = f"{name} (synapse)", values(node, "tau_syn")
            nodes[synapse] = nir.LI(tau, values(node, "w_in", 1.0) * np.ones_like(tau), np.zeros_like(tau))
            nodes[name] = nir.LI(*(values(node, field) for field in ("tau_mem", "r", "v_leak")), metadata=node.metadata)
            feeders[synapse], feeders[name] = feeders[name], [synapse]
    return graph._replace(nodes=nodes, feeders=feeders)


def hidden_layer(graph: FlatGraph, source: str, width: int, name: str, read: Reader, dt: float) -> Parts:
    """The neuron node `name`, which the `width` outputs of `source` feed. `dt` is in ms."""
    node, weights = graph.nodes[name], wiring.dense(wiring.weights(graph, source, width, name))
    size = weights.shape[1]
    _check_node(name, node, size)
    lost, gain, synapse = read(node, dt)
    reset = values(node, "v_reset", 0.0)  # our voltage is measured from it
    drift = lost * (values(node, "v_leak", 0.0) - reset)

    vectors = {"tau": time_constant(lost, dt)}
    if kind(node) == "LI":  # ours has unit gain
        gain, drift = gain / lost, drift / lost
    else:
        vectors["threshold"] = values(node, "v_threshold") - reset
        if (vectors["threshold"] <= 0).any():
            raise UsageError(f"in node {name!r}, v_threshold must lie above v_reset.")
    vectors["bias"] = gain * wiring.bias(graph, name) + drift
    if synapse is not None:
        vectors["tau_synapse"] = time_constant(synapse, dt)
        if drift.any():
            warnings.warn(
                f"the v_leak of {name!r} becomes a bias, which takes a few tau_syn to build up at an episode's start.",
                stacklevel=1,
            )
    parts = {part: np.broadcast_to(value, size) for part, value in vectors.items()}
    parts["input"] = weights * gain
    loop = wiring.weights(graph, name, size, name)
    if loop is not None:
        if loop.shape[-1] != size:
            raise UsageError(f"node {name!r} has {size} neurons, but feeds {loop.shape[-1]} values back to itself.")
        parts["recurrent"] = (np.diag(loop) if loop.ndim == 2 and loop.any() and wiring.unmixed(loop) else loop) * gain
    return parts


def readout(graph: FlatGraph, source: str, width: int, name: str, read: Reader, dt: float) -> Parts:
    """All that follows the last layer, `source`. `name` is the output, or an LI node that leads to it unmixed."""
    weight, bias = wiring.dense(wiring.weights(graph, source, width, name)), wiring.bias(graph, name)
    size, tau, offset = weight.shape[1], np.zeros(1), np.zeros(1)
    if name != graph.output:
        node = graph.nodes[name]
        _check_node(name, node, size)
        scale = np.diag(wiring.dense(wiring.weights(graph, name, size, graph.output)))
        lost, gain, _ = read(node, dt)
        tau, offset = np.where(lost < 1, time_constant(lost, dt), 0.0), wiring.bias(graph, graph.output)
        weight = weight * gain * scale
        bias = (bias * gain + lost * values(node, "v_leak")) * scale
    vectors = {"bias": bias, "tau": tau, "offset": offset}
    return {"weight": weight} | {part: np.broadcast_to(value, size) for part, value in vectors.items()}


def _check_node(name: str, node: Node, size: int) -> None:
    count = len(values(node, "r"))
    if count not in (1, size):
        raise UsageError(f"the shapes do not fit: node {name!r} has {count} neurons, but gets {size} values.")
    if node.metadata:  # some tools note there what NIR cannot say, such as a reset by subtraction
        warnings.warn(
            f"the metadata of the NIR node {name!r} ({', '.join(node.metadata)}) is not read. "
            "The node follows NIR's equations alone.",
            stacklevel=1,
        )


def time_constant(lost: np.ndarray, dt: float) -> np.ndarray:
    """Ours in ms, for what loses this share in a tick."""
    rate = -np.log(np.maximum(1 - lost, NO_MEMORY)) / dt
    return np.where(rate > 1 / NO_LEAK, 1 / np.maximum(rate, 1 / NO_LEAK), NO_LEAK)
