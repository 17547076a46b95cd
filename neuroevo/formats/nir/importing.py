"""A layered NIR graph as a policy."""

import json
import math
import warnings
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from neuroevo.base.errors import UsageError, check_number, require
from neuroevo.formats import files
from neuroevo.formats.nir import nesting, neurons, recognising, timing, tools, wiring
from neuroevo.formats.nir.nesting import FlatGraph
from neuroevo.formats.nir.neurons import Parts
from neuroevo.formats.nir.nodes import STATEFUL, Graph, kind
from neuroevo.formats.nir.reading import read_graph
from neuroevo.formats.nir.tools import Tool
from neuroevo.model.decoding import Decoding
from neuroevo.model.network import Network
from neuroevo.model.parameters import name_of
from neuroevo.model.policy import Policy

Value = TypeVar("Value")


def from_nir(graph: str | Path | Graph, dt: float | None = None, *, tool: str | None = None) -> Policy:
    """A policy from layers of neurons, each fed by the one before and perhaps by itself.

    Args:
        graph: a .nir file or a `nir.NIRGraph`.
        dt: the time step in ms that the network was made for. Needed unless the graph's metadata or the tool has one.
        tool: what wrote the graph: norse, rockpool, sinabs, snntorch or spyx. The neurons then act as that tool's do by
            default. With nir, or with none, they follow NIR's equations.
    """
    nir, name, writer = require("nir", "nir"), "the NIR graph", tools.find(tool)
    if dt is not None:
        check_number("dt", dt, strict=True)
    if isinstance(graph, str | Path):
        name, graph = str(graph), read_graph(Path(graph))
    if not isinstance(graph, nir.NIRGraph):
        raise UsageError(f"from_nir takes a .nir file or a nir.NIRGraph, not a {type(graph).__name__}.")
    advice = None  # for a graph that looks like another tool's
    try:
        ours = "neuroevo" in graph.metadata
        own = files.check_format(Path(name), json.loads(graph.metadata["neuroevo"])) if ours else {}
        flat = neurons.without_cuba_li(nesting.flatten(graph))
        step = _stated_step(graph) if dt is None else dt
        if ours:  # it says itself for which tool it was written
            writer = tools.find(own.get("tool"))
        elif tool is None:
            advice = recognising.advice(flat, step)
        elif writer is tools.SPYX:
            flat = tools.rewired_from_spyx(flat)
        policy = _policy(flat, writer, step, own)
    except UsageError as error:
        reason = f"{error} It {advice}" if advice else error
        raise UsageError(f"cannot import {name}: {reason}") from None
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise UsageError(f"cannot import {name}: its shapes, edges or metadata do not fit ({error!r}).") from None
    if advice:
        warnings.warn(f"{name} {advice} If it does follow the equations, name the tool nir.", stacklevel=1)
    return policy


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
    names, end, read = wiring.chain(graph), graph.output, tool.reads if own else tool.means
    if not names:
        raise UsageError("it needs one or more layers of neurons, such as LIF.")
    dt = _usual_step(graph, tool) if dt is None else dt

    source, layers = graph.input, list[Parts]()
    width = inputs = math.prod(int(n) for n in np.ravel(graph.nodes[source].input_type["input"]))
    for name in names:
        if name == names[-1] and layers and _is_readout(graph, source, width, name, dt):
            end = names.pop()
            break
        layers.append(neurons.hidden_layer(graph, source, width, name, read, dt))
        source, width = name, len(layers[-1]["bias"])
    readout = neurons.readout(graph, source, width, end, read, dt)
    if left_out := own.get("readout_left_out"):
        decay = np.array(left_out["decay"])
        readout |= {"tau": np.where(decay > 0, neurons.time_constant(1 - decay, dt), 0), "offset": left_out["offset"]}

    delays, exact = timing.axonal(graph, names, layers, end, dt)
    if not exact and not own:
        warnings.warn(
            "here the graph's biases act from the start, whatever its delays. Its first steps differ.", stacklevel=1
        )
    longest = own.get("max_delay", [0] * len(delays))
    longest = [max(int(each.max()), most) for each, most in zip(delays, longest, strict=False)]
    if longest[0]:
        layers[0]["input_delay"] = np.broadcast_to(delays[0], inputs)
    for layer, each, most in zip(layers, delays[1:], longest[1:], strict=True):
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
    return Policy(network, params, shift=shift, scale=scale, decoding=Decoding.from_json(own.get("decoding", {})))


def _is_readout(graph: FlatGraph, source: str, width: int, name: str, dt: float) -> bool:
    """Whether the last neuron node can be our readout. If not, it is one more hidden layer."""
    if kind(graph.nodes[name]) != "LI":
        return False
    size = wiring.dense(wiring.weights(graph, source, width, name)).shape[1]
    if wiring.weights(graph, name, size, name) is not None:
        return False
    if not wiring.unmixed(wiring.dense(wiring.weights(graph, name, size, graph.output))):
        return False
    into, onward = timing.lag(graph, source, name, dt), timing.lag(graph, name, graph.output, dt)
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
