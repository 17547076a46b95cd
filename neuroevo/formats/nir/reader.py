"""`from_nir`: a layered NIR graph as a policy."""

import json
import math
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from neuroevo.base import migrations
from neuroevo.base.errors import UsageError, check_number, require, warn
from neuroevo.formats import files
from neuroevo.formats.nir import delays, tools
from neuroevo.formats.nir.graph import (
    STATEFUL,
    FlatGraph,
    Graph,
    Node,
    Parts,
    bias_into,
    chain,
    dense,
    flatten,
    kind,
    read_graph,
    unmixed,
    values,
    weights_between,
)
from neuroevo.formats.nir.tools import Reader, Tool
from neuroevo.model.decoding import Decoding
from neuroevo.model.network import NO_LEAK, Network
from neuroevo.model.parameters import name_of
from neuroevo.model.policy import Policy

Value = TypeVar("Value")


NO_MEMORY = 1e-30  # the decay that stands for none, since a time constant must be positive to evolve


def from_nir(graph: str | Path | Graph, dt: float | None = None, *, tool: str | None = None) -> Policy:
    """A policy from layers of neurons, each fed by the one before and perhaps by itself.

    Args:
        graph: a .nir file or a `nir.NIRGraph`.
        dt: the time step in ms that the network was made for. Needed unless the graph's metadata or the tool has one.
        tool: what wrote the graph: norse, rockpool, sinabs, snntorch or spyx. The neurons then act as that tool's do by
            default. With nir, they follow NIR's equations. So they do with none, but a graph that looks like one of
            those tools' is then refused.
    """
    nir, name, writer = require("nir", "nir"), "the NIR graph", tools.find(tool)
    if dt is not None:
        check_number("dt", dt, strict=True)
    if isinstance(graph, str | Path):
        name, graph = str(graph), read_graph(Path(graph))
    if not isinstance(graph, nir.NIRGraph):
        raise UsageError(f"from_nir takes a .nir file or a nir.NIRGraph, not a {type(graph).__name__}.")
    try:
        ours = "neuroevo" in graph.metadata
        own = files.check_format(Path(name), json.loads(graph.metadata["neuroevo"])) if ours else {}
        flat = _without_cuba_li(flatten(graph))
        step = _stated_step(graph) if dt is None else dt
        if ours:  # it says itself for which tool it was written
            writer = tools.find(own.get("tool"))
        elif tool is None:
            tools.check_follows_equations(flat, step)
        elif writer is tools.SPYX:
            flat = tools.rewired_from_spyx(flat)
        return _policy(flat, writer, step, own)
    except UsageError as error:
        raise UsageError(f"cannot import {name}: {error}") from None
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise UsageError(f"cannot import {name}: its shapes, edges or metadata do not fit ({error!r}).") from None


def _stated_step(graph: Graph) -> float | None:
    """In ms."""
    if "dt" not in graph.metadata:
        return None
    seconds = np.asarray(graph.metadata["dt"], float).item()
    dt = float(f"{1000 * seconds:.7g}")  # without float32's rounding error
    check_number("the dt in its metadata", dt, strict=True)
    return dt


def _usual_step(graph: FlatGraph, tool: Tool) -> float:
    if tool.step is None:
        raise UsageError(
            "it does not say its time step. Give it in ms: dt=0.1 in Python, or --network.dt 0.1 with --init. "
            "snnTorch writes its files for 0.1."
        )
    return tools.rockpools_step(graph) if tool is tools.ROCKPOOL else tool.step


def _policy(graph: FlatGraph, tool: Tool, dt: float | None, own: dict[str, Any]) -> Policy:
    """`own` is the metadata that `to_nir` writes. A graph from another tool has none."""
    names, end, read = chain(graph), graph.output, tool.reads if own else tool.means
    if not names:
        raise UsageError("it needs one or more layers of neurons, such as LIF.")
    dt = _usual_step(graph, tool) if dt is None else dt

    source, layers = graph.input, list[Parts]()
    width = inputs = math.prod(int(n) for n in np.ravel(graph.nodes[source].input_type["input"]))
    for name in names:
        if name == names[-1] and layers and _is_readout(graph, source, width, name, dt):
            end = names.pop()
            break
        layers.append(_hidden_layer(graph, source, width, name, read, dt))
        source, width = name, len(layers[-1]["bias"])
    readout = _readout(graph, source, width, end, read, dt)
    if left_out := own.get("readout_left_out"):
        decay = np.array(left_out["decay"])
        readout |= {"tau": np.where(decay > 0, _time_constant(1 - decay, dt), 0), "offset": left_out["offset"]}

    lags, exact = delays.axonal(graph, names, layers, end, dt)
    if not exact and not own:
        warn("the graph's delay lines start full here: its biases act from the first step on.")
    longest = own.get("max_delay", [0] * len(lags))
    longest = [max(int(each.max()), most) for each, most in zip(lags, longest, strict=False)]
    if longest[0]:
        layers[0]["input_delay"] = np.broadcast_to(lags[0], inputs)
    for layer, each, most in zip(layers, lags[1:], longest[1:], strict=True):
        if most:
            layer["delay"] = np.broadcast_to(each, len(layer["bias"]))

    # Export folded the normalisation in. Taking it out again lets the weights evolve on their former scale.
    shift = np.broadcast_to(own.get("shift", 0), inputs)
    scale = np.broadcast_to(own.get("scale", 1), inputs)
    scale = np.where(scale == 0, 1.0, scale)
    first = layers[0]
    layers[0] = first | {"bias": first["bias"] + shift @ first["input"], "input": first["input"] / scale[:, None]}

    params = {name_of(i, part): value for i, layer in enumerate(layers) for part, value in layer.items()}
    params |= {name_of(None, part): value for part, value in readout.items()}
    for name, value in params.items():
        if not (np.abs(value) <= np.finfo(np.float32).max).all():
            raise UsageError(f"its values for {name} are too large for float32.")
    kinds = [STATEFUL[kind(graph.nodes[name])] for name in names]
    network = Network(
        hidden=[len(layer["bias"]) for layer in layers],
        neuron=_one_or_each(kinds),
        recurrence=_one_or_each([_recurrence(layer) for layer in layers]),
        reset=_one_or_each(own.get("reset", [tool.reset(neuron) for neuron in kinds])[: len(kinds)]),
        ticks=own.get("ticks", 1),
        dt=dt,
        readout_tau=_median(readout["tau"]),
        max_delay=_one_or_each(longest),
        **_typical(layers),
    )
    decoding = Decoding.from_json(migrations.decoding(own.get("decoding", {})))
    return Policy(network, params, shift=shift, scale=scale, decoding=decoding)


def _is_readout(graph: FlatGraph, source: str, width: int, name: str, dt: float) -> bool:
    """Whether the last neuron node can be our readout. If not, it is one more hidden layer."""
    if kind(graph.nodes[name]) != "LI":
        return False
    size = dense(weights_between(graph, source, width, name)).shape[1]
    if weights_between(graph, name, size, name) is not None:
        return False
    if not unmixed(dense(weights_between(graph, name, size, graph.output))):
        return False
    into, onward = delays.lag(graph, source, name, dt), delays.lag(graph, name, graph.output, dt)
    assert into is not None and onward is not None
    return not (into.after.any() or onward.before.any() or onward.after.any())


def _typical(layers: list[Parts]) -> dict[str, Any]:
    """Each neuron keeps its own values. The settings get typical ones, since they size the mutations."""
    typical = {}
    for part in ("tau", "threshold", "tau_synapse"):
        if having := [layer for layer in layers if part in layer]:
            typical[part] = _one_or_each([_median(layer.get(part, having[0][part])) for layer in layers])
    return typical


def _recurrence(layer: Parts) -> str:
    if "recurrent" not in layer:
        return "none"
    return "self" if layer["recurrent"].ndim == 1 else "full"


def _one_or_each(values: list[Value]) -> Value | list[Value]:
    return values[0] if len(set(values)) == 1 else values


def _median(values: np.ndarray) -> float:
    return float(f"{np.median(values):.5g}")


def _without_cuba_li(graph: FlatGraph) -> FlatGraph:
    """Each CubaLI node as two LI nodes: its synapse, and then its membrane."""
    nir, nodes, feeders = require("nir", "nir"), dict(graph.nodes), dict(graph.feeders)
    for name, node in graph.nodes.items():
        if kind(node) == "CubaLI":
            synapse, tau = f"{name} (synapse)", values(node, "tau_syn")
            nodes[synapse] = nir.LI(tau, values(node, "w_in", 1.0) * np.ones_like(tau), np.zeros_like(tau))
            nodes[name] = nir.LI(*(values(node, field) for field in ("tau_mem", "r", "v_leak")), metadata=node.metadata)
            feeders[synapse], feeders[name] = feeders[name], [synapse]
    return graph._replace(nodes=nodes, feeders=feeders)


def _hidden_layer(graph: FlatGraph, source: str, width: int, name: str, read: Reader, dt: float) -> Parts:
    """The neuron node `name`, which the `width` outputs of `source` feed. `dt` is in ms."""
    node, weights = graph.nodes[name], dense(weights_between(graph, source, width, name))
    size = weights.shape[1]
    _check_node(name, node, size)
    lost, gain, synapse = read(node, dt)
    reset = values(node, "v_reset", 0.0)  # our voltage is measured from it
    drift = lost * (values(node, "v_leak", 0.0) - reset)

    vectors = {"tau": _time_constant(lost, dt)}
    if kind(node) == "LI":  # ours has unit gain
        gain, drift = gain / lost, drift / lost
    else:
        vectors["threshold"] = values(node, "v_threshold") - reset
        if (vectors["threshold"] <= 0).any():
            raise UsageError(f"in node {name!r}, v_threshold must lie above v_reset.")
    vectors["bias"] = gain * bias_into(graph, name) + drift
    if synapse is not None:
        vectors["tau_synapse"] = _time_constant(synapse, dt)
        if drift.any():
            warn(f"the v_leak of {name!r} becomes a bias, which takes a few tau_syn to build up at an episode's start.")
    parts = {part: np.broadcast_to(value, size) for part, value in vectors.items()}
    parts["input"] = weights * gain
    loop = weights_between(graph, name, size, name)
    if loop is not None:
        if loop.shape[-1] != size:
            raise UsageError(f"node {name!r} has {size} neurons, but feeds {loop.shape[-1]} values back to itself.")
        parts["recurrent"] = (np.diag(loop) if loop.ndim == 2 and loop.any() and unmixed(loop) else loop) * gain
    return parts


def _readout(graph: FlatGraph, source: str, width: int, name: str, read: Reader, dt: float) -> Parts:
    """All that follows the last layer, `source`. `name` is the output, or an LI node that leads to it unmixed."""
    weight, bias = dense(weights_between(graph, source, width, name)), bias_into(graph, name)
    size, tau, offset = weight.shape[1], np.zeros(1), np.zeros(1)
    if name != graph.output:
        node = graph.nodes[name]
        _check_node(name, node, size)
        scale = np.diag(dense(weights_between(graph, name, size, graph.output)))
        lost, gain, _ = read(node, dt)
        tau, offset = np.where(lost < 1, _time_constant(lost, dt), 0.0), bias_into(graph, graph.output)
        weight = weight * gain * scale
        bias = (bias * gain + lost * values(node, "v_leak")) * scale
    vectors = {"bias": bias, "tau": tau, "offset": offset}
    return {"weight": weight} | {part: np.broadcast_to(value, size) for part, value in vectors.items()}


def _check_node(name: str, node: Node, size: int) -> None:
    count = len(values(node, "r"))
    if count not in (1, size):
        raise UsageError(f"the shapes do not fit: node {name!r} has {count} neurons, but gets {size} values.")
    if node.metadata:
        warn(
            f"the metadata of the NIR node {name!r} ({', '.join(node.metadata)}) is not read. "
            "The node follows NIR's equations alone."
        )


def _time_constant(lost: np.ndarray, dt: float) -> np.ndarray:
    """Ours in ms, for what loses this share in a tick."""
    rate = -np.log(np.maximum(1 - lost, NO_MEMORY)) / dt
    return np.where(rate > 1 / NO_LEAK, 1 / np.maximum(rate, 1 / NO_LEAK), NO_LEAK)
