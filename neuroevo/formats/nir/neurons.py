"""NIR's neuron nodes as our parameters. One forward Euler step of their equations is one tick of ours."""

import warnings

import numpy as np

from neuroevo.base.errors import UsageError
from neuroevo.formats.nir import wiring
from neuroevo.formats.nir.nesting import FlatGraph
from neuroevo.formats.nir.nodes import Node, kind, values

Parts = dict[str, np.ndarray]  # one layer's parameters, by what it calls them: "input", "bias", "tau", ...

ROUNDING = 1e-6  # files hold float32, so a ratio this near to 1 is meant as 1
NO_MEMORY = 1e-30  # the decay that stands for none, since a time constant must be positive to evolve


def hidden_layer(graph: FlatGraph, source: str, width: int, name: str, dt: float) -> Parts:
    """The LIF or CubaLIF node `name`, which the `width` outputs of `source` feed. `dt` is in ms."""
    node, weights = graph.nodes[name], wiring.dense(wiring.weights(graph, source, width, name))
    size, is_cuba = weights.shape[1], kind(node) == "CubaLIF"
    _check_node(name, node, size)
    lost, tau = _leak(node, "tau_mem" if is_cuba else "tau", dt)
    gain = _snap(lost * values(node, "r")) * values(node, "w_in", 1.0)

    reset = values(node, "v_reset", 0.0)  # our voltage is measured from it
    threshold = values(node, "v_threshold") - reset
    if (threshold <= 0).any():
        raise UsageError(f"in node {name!r}, v_threshold must lie above v_reset.")
    drift = lost * (values(node, "v_leak") - reset)

    vectors = {"bias": gain * wiring.bias(graph, name) + drift, "tau": tau, "threshold": threshold}
    if is_cuba:
        vectors["tau_synapse"] = _leak(node, "tau_syn", dt)[1]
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
        is_diagonal = loop.ndim == 2 and 0 < np.count_nonzero(loop) == np.count_nonzero(np.diag(loop))
        parts["recurrent"] = (np.diag(loop) if is_diagonal else loop) * gain
    return parts


def readout(graph: FlatGraph, source: str, width: int, name: str, dt: float) -> Parts:
    """All that follows the last layer, `source`. `name` is an LI node, or else the output itself."""
    weight, bias = wiring.dense(wiring.weights(graph, source, width, name)), wiring.bias(graph, name)
    size, tau, offset = weight.shape[1], np.zeros(1), np.zeros(1)
    if name != graph.output:
        node = graph.nodes[name]
        _check_node(name, node, size)
        after = wiring.dense(wiring.weights(graph, name, size, graph.output))
        if after.shape != (size, size) or np.any(after - np.diag(np.diag(after))):
            raise UsageError(f"the LI node {name!r} must lead to the output without mixing its units.")
        scale, offset = np.diag(after), wiring.bias(graph, graph.output)
        lost, tau = _leak(node, "tau", dt)
        tau = np.where(lost < 1, tau, 0.0)
        gain = _snap(lost * values(node, "r"))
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


def _snap(ratio: np.ndarray) -> np.ndarray:
    return np.where(np.abs(ratio - 1) < ROUNDING, 1.0, ratio)


def _leak(node: Node, field: str, dt: float) -> tuple[np.ndarray, np.ndarray]:
    """The share that one Euler step loses, and our time constant in ms that loses the same."""
    tau = 1000 * values(node, field)
    if (_snap(tau / dt) < 1).any():
        raise UsageError(f"a time constant of {tau.min():g} ms is shorter than dt = {dt:g} ms. Lower dt.")
    lost = _snap(dt / tau)
    return lost, -dt / np.log(np.maximum(1 - lost, NO_MEMORY))
