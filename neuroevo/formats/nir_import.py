"""A layered NIR graph as a policy, read by forward Euler."""

import json
import math
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from neuroevo.base.errors import UsageError, check_number, require
from neuroevo.formats import files
from neuroevo.model.decoding import Decoding
from neuroevo.model.network import Network
from neuroevo.model.policy import Policy

SPIKING = {"LIF": "lif", "CubaLIF": "cuba"}
STATELESS = ("Affine", "Linear", "Scale", "Flatten", "Input", "Output")
ROUNDING = 1e-6  # files hold float32, so a ratio this near to 1 is meant as 1
NO_MEMORY = 1e-30  # the decay that stands for none, since a time constant must be positive to evolve


def from_nir(graph: Any, dt: float | None = None) -> Policy:
    """A policy from layers of LIF or CubaLIF neurons, each fed by the one before and perhaps by itself.

    Args:
        graph: a .nir file or a `nir.NIRGraph`.
        dt: the time step in ms that the network was made for. Needed unless the graph's metadata has it.
    """
    nir, name = require("nir", "nir"), "the NIR graph"
    if dt is not None:
        check_number("dt", dt, strict=True)
    if isinstance(graph, str | Path):
        name = str(graph)
        if not Path(graph).is_file():
            raise UsageError(f"the NIR file {name} does not exist. Check the path.")
        try:
            graph = nir.read(graph, type_check=False)  # nir's own check refuses files from its older releases
        except Exception as error:  # h5py and nir answer damage with many kinds of error
            raise UsageError(f"{name} is damaged, or is no NIR file ({error!r}).") from None
    if not isinstance(graph, nir.NIRGraph):
        raise UsageError(f"from_nir takes a .nir file or a nir.NIRGraph, not a {type(graph).__name__}.")
    try:
        return _policy(graph, dt, name)
    except UsageError as error:
        raise UsageError(f"cannot import {name}: {error}") from None
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise UsageError(f"cannot import {name}: its shapes, edges or metadata do not fit ({error!r}).") from None


class _Wiring:
    """A graph without nesting, in which all that lies between two neuron nodes is one affine map."""

    def __init__(self, graph: Any) -> None:
        self.nodes: dict[str, Any] = {}
        self.before: dict[str, list[str]] = {}
        self.input, self.output = self._add(graph, "")

    def _add(self, graph: Any, prefix: str) -> tuple[str, str]:
        """Adds a graph's nodes and edges, and gives its two ends."""
        inner = {}
        for name, node in graph.nodes.items():
            if _kind(node) == "NIRGraph":
                inner[name] = self._add(node, f"{prefix}{name}.")
            else:
                self.nodes[prefix + name], self.before[prefix + name] = node, []
        for pre, post in graph.edges:
            target = inner[post][0] if post in inner else prefix + post
            self.before[target].append(inner[pre][1] if pre in inner else prefix + pre)
        ends = [[prefix + k for k, node in graph.nodes.items() if _kind(node) == end] for end in ("Input", "Output")]
        if [len(found) for found in ends] != [1, 1]:
            raise UsageError(f"a graph needs one Input and one Output node, but has {ends[0]} and {ends[1]}.")
        return ends[0][0], ends[1][0]

    def _sum(self, target: str, source: Callable[[str], Any], through: Callable[[Any, list[Any]], Any]) -> list[Any]:
        """What arrives at `target`, given what each source sends and how stateless nodes pass it on."""
        known: dict[str, Any] = {}

        def sent(name: str, trail: tuple[str, ...]) -> Any:
            kind = _kind(self.nodes[name])
            if name == self.input or kind in (*SPIKING, "LI"):
                return source(name)
            if kind not in STATELESS:
                raise UsageError(
                    f"node {name!r} is a {kind}. Only LIF, CubaLIF, LI, Affine, Linear, Scale and Flatten are read."
                )
            if name in trail:
                raise UsageError(f"node {name!r} lies on a cycle without neurons.")
            if name not in known:
                known[name] = through(self.nodes[name], [sent(pre, (*trail, name)) for pre in self.before[name]])
            return known[name]

        return [sent(name, ()) for name in self.before[target]]

    def sources(self, target: str) -> set[str]:
        return set().union(*self._sum(target, lambda name: {name}, lambda _, parts: set().union(*parts)))

    def weights(self, source: str, size: int, target: str) -> Any:
        """`[pre, post]`, or a vector for a diagonal; None without a path."""

        def total(parts: list[Any]) -> Any:
            parts = [x for x in parts if x is not None]
            dense = any(x.ndim == 2 for x in parts)
            return sum(np.diag(x) if dense and x.ndim == 1 else x for x in parts) if parts else None

        def through(node: Any, parts: list[Any]) -> Any:
            x = total(parts)
            if x is None or not hasattr(node, "weight"):
                return x if x is None else x * _values(node, "scale", 1.0)
            weight = _matrix(node)
            if len(weight) != x.shape[-1]:
                raise UsageError(f"a weight on the way to {target!r} takes {len(weight)} values, not {x.shape[-1]}.")
            return x[:, None] * weight if x.ndim == 1 else x @ weight

        return total(self._sum(target, lambda name: np.ones(size) if name == source else None, through))

    def bias(self, target: str) -> Any:
        def through(node: Any, parts: list[Any]) -> Any:
            x = sum(parts) * _values(node, "scale", 1.0)
            if hasattr(node, "weight"):
                x = np.broadcast_to(x, len(weight := _matrix(node))) @ weight
            return x + _values(node, "bias", 0.0)

        return sum(self._sum(target, lambda _: 0.0, through))

    def chain(self) -> list[str]:
        """The neuron nodes from the input to the output."""
        found = [self.output]
        while found[0] != self.input:
            spiking = _kind(self.nodes[found[0]]) in SPIKING
            sources = self.sources(found[0]) - ({found[0]} if spiking else set())
            if len(sources) != 1 or sources & set(found):
                raise UsageError(
                    f"node {found[0]!r} is fed by {sorted(sources)}. Only layered graphs are read: each layer is fed "
                    "by the one before it, and perhaps by itself."
                )
            found.insert(0, *sources)
        return found[1:-1]


def _kind(node: Any) -> str:
    return type(node).__name__


def _values(node: Any, field: str, default: float | None = None) -> np.ndarray:
    value = getattr(node, field, None)
    values = np.asarray(default if value is None else value, float).ravel()
    if not np.isfinite(values).all():
        raise UsageError(f"the {field} of one of its {_kind(node)} nodes is not finite.")
    return values


def _matrix(node: Any) -> np.ndarray:
    return _values(node, "weight").reshape(np.shape(node.weight)[-2:]).T


def _snap(ratio: np.ndarray) -> np.ndarray:
    return np.where(np.abs(ratio - 1) < ROUNDING, 1.0, ratio)


def _leak(node: Any, field: str, dt: float) -> tuple[np.ndarray, np.ndarray]:
    """The share that one Euler step loses, and our time constant in ms that loses the same."""
    tau = 1000 * _values(node, field)
    if (_snap(tau / dt) < 1).any():
        raise UsageError(f"a time constant of {tau.min():g} ms is shorter than dt = {dt:g} ms. Lower dt.")
    lost = _snap(dt / tau)
    return lost, -dt / np.log(np.maximum(1 - lost, NO_MEMORY))


def _layer(wiring: _Wiring, source: str, width: int, name: str, dt: float) -> dict[str, np.ndarray]:
    node, weights = wiring.nodes[name], wiring.weights(source, width, name)
    size, cuba = weights.shape[-1], _kind(node) == "CubaLIF"
    lost, tau = _leak(node, "tau_mem" if cuba else "tau", dt)
    gain = _snap(lost * _values(node, "r")) * _values(node, "w_in", 1.0)
    reset = _values(node, "v_reset", 0.0)  # our voltage is measured from it
    threshold, drift = _values(node, "v_threshold") - reset, lost * (_values(node, "v_leak") - reset)
    if (threshold <= 0).any():
        raise UsageError(f"in node {name!r}, v_threshold must lie above v_reset.")
    vectors = {"bias": gain * wiring.bias(name) + drift, "tau": tau, "threshold": threshold}
    if cuba:
        vectors["tau_synapse"] = _leak(node, "tau_syn", dt)[1]
        if drift.any():
            warnings.warn(
                f"the v_leak of {name!r} becomes a bias, which takes a few tau_syn to build up at an episode's start.",
                stacklevel=1,
            )
    params = {part: np.broadcast_to(value, size) for part, value in vectors.items()}
    params["input"] = _dense(weights) * gain
    if (loop := wiring.weights(name, size, name)) is not None:
        diagonal = loop.ndim == 2 and 0 < np.count_nonzero(loop) == np.count_nonzero(np.diag(loop))
        params["recurrent"] = (np.diag(loop) if diagonal else loop) * gain
    return params


def _dense(weights: np.ndarray) -> np.ndarray:
    return np.diag(weights) if weights.ndim == 1 else weights


def _readout(wiring: _Wiring, source: str, width: int, name: str, dt: float) -> dict[str, np.ndarray]:
    """`name` is an LI node, or the output itself."""
    weight, bias = _dense(wiring.weights(source, width, name)), wiring.bias(name)
    size, tau, offset = weight.shape[1], np.zeros(1), np.zeros(1)
    if name != wiring.output:
        node, after = wiring.nodes[name], wiring.weights(name, size, wiring.output)
        after, offset = _dense(after), wiring.bias(wiring.output)
        if after.shape != (size, size) or np.any(after - np.diag(np.diag(after))):
            raise UsageError(f"the LI node {name!r} must lead to the output without mixing its units.")
        after = np.diag(after)
        lost, tau = _leak(node, "tau", dt)
        gain, tau = _snap(lost * _values(node, "r")), np.where(lost < 1, tau, 0.0)
        weight, bias = weight * gain * after, (bias * gain + lost * _values(node, "v_leak")) * after
    vectors = {"bias": bias, "tau": tau, "offset": offset}
    return {"weight": weight} | {part: np.broadcast_to(value, size) for part, value in vectors.items()}


def _policy(graph: Any, dt: float | None, name: str) -> Policy:
    own = files.check_format(Path(name), json.loads(graph.metadata.get("neuroevo", '{"format": 1}')))
    if dt is None:
        if "dt" not in graph.metadata:
            raise UsageError(
                "it does not say its time step. Give it in ms: dt=0.1 in Python, or --network.dt 0.1 with --init. "
                "snnTorch writes its files for 0.1."
            )
        dt = float(f"{1000 * np.asarray(graph.metadata['dt'], float).item():.7g}")
        check_number("the dt in its metadata", dt, strict=True)
    wiring = _Wiring(graph)
    names = wiring.chain()
    end = names.pop() if names and _kind(wiring.nodes[names[-1]]) == "LI" else wiring.output
    if not names or any(_kind(wiring.nodes[name]) == "LI" for name in names):
        raise UsageError("it needs one or more layers of LIF or CubaLIF neurons, and may have an LI node only last.")

    source, found = wiring.input, []
    width = math.prod(int(n) for shape in wiring.nodes[source].input_type.values() for n in np.ravel(shape))
    for layer in names:
        found.append(_layer(wiring, source, width, layer, dt))
        source, width = layer, len(found[-1]["bias"])
    readout = _readout(wiring, source, width, end, dt)

    # Our own files tell what was folded in. Taking it out again lets the weights evolve on their former scale.
    shift, scale = (np.broadcast_to(own.get(k, x), len(found[0]["input"])) for k, x in (("shift", 0), ("scale", 1)))
    scale = np.where(scale == 0, 1.0, scale)
    found[0] |= {"bias": found[0]["bias"] + shift @ found[0]["input"], "input": found[0]["input"] / scale[:, None]}

    def setting(values: list[Any]) -> Any:
        return values[0] if len(set(values)) == 1 else values

    def typical(values: Any) -> float:  # mutations are sized by the network's settings
        return float(f"{np.median(values):.5g}")

    network = Network(
        hidden=[len(layer["bias"]) for layer in found],
        neuron=setting([SPIKING[_kind(wiring.nodes[name])] for name in names]),
        recurrence=setting([("none", "self", "full")[np.ndim(layer.get("recurrent", 0))] for layer in found]),
        ticks=own.get("ticks", 1),
        dt=dt,
        readout_tau=typical(readout["tau"]),
        **{
            part: setting([typical(layer.get(part, layer["tau"])) for layer in found])
            for part in ("tau", "threshold", "tau_synapse")
            if any(part in layer for layer in found)
        },
    )
    params = {f"layer{i}.{part}": value for i, layer in enumerate(found) for part, value in layer.items()}
    params |= {f"readout.{part}": value for part, value in readout.items()}
    return Policy(network, params, shift=shift, scale=scale, decoding=Decoding.from_json(own.get("decoding", {})))
