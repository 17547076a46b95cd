"""A layered NIR graph as a policy, read by forward Euler."""

import json
import math
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from neuroevo.base.errors import UsageError, check_number, require
from neuroevo.formats import files
from neuroevo.formats.nir import nesting, neurons, wiring
from neuroevo.formats.nir.nesting import FlatGraph
from neuroevo.formats.nir.neurons import Parts
from neuroevo.formats.nir.nodes import SPIKING, Graph, kind
from neuroevo.formats.nir.reading import read_graph
from neuroevo.model.decoding import Decoding
from neuroevo.model.network import Network
from neuroevo.model.parameters import name_of
from neuroevo.model.policy import Policy

Value = TypeVar("Value")


def from_nir(graph: str | Path | Graph, dt: float | None = None) -> Policy:
    """A policy from layers of LIF or CubaLIF neurons, each fed by the one before and perhaps by itself.

    Args:
        graph: a .nir file or a `nir.NIRGraph`.
        dt: the time step in ms that the network was made for. Needed unless the graph's metadata has it.
    """
    nir, name = require("nir", "nir"), "the NIR graph"
    if dt is not None:
        check_number("dt", dt, strict=True)
    if isinstance(graph, str | Path):
        name, graph = str(graph), read_graph(Path(graph))
    if not isinstance(graph, nir.NIRGraph):
        raise UsageError(f"from_nir takes a .nir file or a nir.NIRGraph, not a {type(graph).__name__}.")
    try:
        own = files.check_format(Path(name), json.loads(graph.metadata.get("neuroevo", '{"format": 1}')))
        return _policy(nesting.flatten(graph), _stated_step(graph) if dt is None else dt, own)
    except UsageError as error:
        raise UsageError(f"cannot import {name}: {error}") from None
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise UsageError(f"cannot import {name}: its shapes, edges or metadata do not fit ({error!r}).") from None


def _stated_step(graph: Graph) -> float:
    """In ms."""
    if "dt" not in graph.metadata:
        raise UsageError(
            "it does not say its time step. Give it in ms: dt=0.1 in Python, or --network.dt 0.1 with --init. "
            "snnTorch writes its files for 0.1."
        )
    seconds = np.asarray(graph.metadata["dt"], float).item()
    dt = float(f"{1000 * seconds:.7g}")  # without float32's rounding error
    check_number("the dt in its metadata", dt, strict=True)
    return dt


def _policy(graph: FlatGraph, dt: float, own: dict[str, Any]) -> Policy:
    """`own` is the metadata that `to_nir` writes. A graph from another tool has none."""
    names, end = wiring.chain(graph), graph.output
    if names and kind(graph.nodes[names[-1]]) == "LI":
        end = names.pop()
    if not names or any(kind(graph.nodes[name]) == "LI" for name in names):
        raise UsageError("it needs one or more layers of LIF or CubaLIF neurons, and may have an LI node only last.")

    source, layers = graph.input, []
    width = inputs = math.prod(int(n) for n in np.ravel(graph.nodes[source].input_type["input"]))
    for name in names:
        layers.append(neurons.hidden_layer(graph, source, width, name, dt))
        source, width = name, len(layers[-1]["bias"])
    readout = neurons.readout(graph, source, width, end, dt)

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
    network = _network([SPIKING[kind(graph.nodes[name])] for name in names], layers, readout, dt, own.get("ticks", 1))
    return Policy(network, params, shift=shift, scale=scale, decoding=Decoding.from_json(own.get("decoding", {})))


def _network(kinds: list[str], layers: list[Parts], readout: Parts, dt: float, ticks: int) -> Network:
    """Each neuron keeps its own values. The settings get typical ones, since they size the mutations."""
    typical: dict[str, Any] = {}
    for part in ("tau", "threshold", "tau_synapse"):
        if any(part in layer for layer in layers):
            typical[part] = _one_or_each([_median(layer.get(part, layer["tau"])) for layer in layers])
    return Network(
        hidden=[len(layer["bias"]) for layer in layers],
        neuron=_one_or_each(kinds),
        recurrence=_one_or_each([_recurrence(layer) for layer in layers]),
        ticks=ticks,
        dt=dt,
        readout_tau=_median(readout["tau"]),
        **typical,
    )


def _recurrence(layer: Parts) -> str:
    if "recurrent" not in layer:
        return "none"
    return "self" if layer["recurrent"].ndim == 1 else "full"


def _one_or_each(values: list[Value]) -> Value | list[Value]:
    return values[0] if len(set(values)) == 1 else values


def _median(values: np.ndarray) -> float:
    return float(f"{np.median(values):.5g}")
