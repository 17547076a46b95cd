"""A policy as a NIR graph. NIR's neurons are differential equations in seconds, which one Euler step makes ours."""

import dataclasses
import io
import itertools
import json
import warnings
from collections.abc import Sequence
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from neuroevo.base.errors import UsageError, check_number, require
from neuroevo.formats import files
from neuroevo.formats.nir.nodes import SPIKING, Graph, Node
from neuroevo.kernels.neurons import MODELS, Neuron
from neuroevo.model.decoding import Decoding
from neuroevo.model.network import layers
from neuroevo.model.parameters import name_of
from neuroevo.model.policy import Policy

Nodes = dict[str, Node]  # by name, in the order in which a signal passes them

# The parameters that a graph holds. A policy with any other is refused, since it would act otherwise without it.
PARTS = ("input", "recurrent", "weight", "bias", "tau", "tau_synapse", "threshold", "offset")
TOLERATED_ROUNDING = 1e-3  # of a neuron's input, in thresholds


def to_nir(policy: Policy, path: str | Path | None = None, *, readout: bool = True, dt: float | None = None) -> Graph:
    """The policy as a `nir.NIRGraph`, with its normalisation folded into the first layer.

    Args:
        policy: a network of lif or cuba neurons that reset to zero.
        path: a file to write the graph to.
        readout: without it, the graph ends in the last layer's spikes, and has the form that snnTorch reads.
        dt: the time step of the tool that will run the graph, in ms (the network's own). Time constants are scaled
            along with it, so that each tick does what it did.
    """
    _check(policy)
    dt = policy.network.dt if dt is None else dt
    check_number("dt", dt, strict=True)
    nir, seconds = require("nir", "nir"), float(dt) / 1000
    _warn_of_far_inputs(policy)

    chain: Nodes = {"input": nir.Input(np.array([policy.inputs]))}
    loops: dict[str, Nodes] = {}
    for index in range(len(policy.network.hidden)):
        # snnTorch 1.0 rewires a cycle of two nodes wrongly, and leaves one of three alone.
        forward, loops[f"layer{index}"] = _hidden_layer(policy, index, seconds, relay=not readout)
        chain |= forward
    if readout:
        chain |= _readout(policy, seconds)
    chain["output"] = nir.Output(np.array([policy.outputs if readout else policy.network.hidden[-1]]))

    nodes, edges = dict(chain), list(itertools.pairwise(chain))
    for name, loop in loops.items():
        if loop:
            nodes |= loop
            edges += itertools.pairwise([name, *loop, name])
    graph = nir.NIRGraph(nodes, edges, metadata={"dt": seconds, "neuroevo": _own_metadata(policy, readout)})
    if path is not None:
        buffer = io.BytesIO()
        nir.write(buffer, graph)
        files.write(Path(path), buffer.getvalue())
    return graph


def _hidden_layer(policy: Policy, index: int, seconds: float, relay: bool) -> tuple[Nodes, Nodes]:
    """The nodes from a layer's input to its spikes, and those that lead its spikes back to it."""
    name, layer = f"layer{index}", layers(policy.network)[index]
    bias = policy.params[f"{name}.bias"]
    if index == 0:
        weight = _matrix(policy, f"{name}.input", rows=policy.scale[:, None])
        bias = bias - weight @ policy.shift
    else:
        weight = _matrix(policy, f"{name}.input")

    r, zeros = _memory(policy, f"{name}.tau"), np.zeros(layer.size)
    common = {"r": r, "v_leak": zeros, "v_threshold": policy.params[f"{name}.threshold"], "v_reset": zeros}
    if "tau_synapse" in layer.params:
        # The synapse's 1 - decay goes into the weights, for tools that take no w_in but tau_syn / dt.
        w_in = _memory(policy, f"{name}.tau_synapse")
        neurons = _node("CubaLIF", tau_mem=seconds * r, tau_syn=seconds * w_in, w_in=w_in, **common)
    else:
        w_in = np.ones(layer.size)
        neurons = _node("LIF", tau=seconds * r, **common)

    loop: Nodes = {}
    if layer.recurrence != "none":
        loop[f"{name}_recurrent"] = _node("Linear", weight=_matrix(policy, f"{name}.recurrent") / w_in[:, None])
        if relay:
            loop[f"{name}_relay"] = _node("Linear", weight=np.eye(layer.size))
    return {f"{name}_input": _node("Affine", weight=weight / w_in[:, None], bias=bias / w_in), name: neurons}, loop


def _readout(policy: Policy, seconds: float) -> Nodes:
    params = policy.params
    nodes = {"readout_input": _node("Affine", weight=_matrix(policy, "readout.weight"), bias=params["readout.bias"])}
    if (params["readout.tau"] > 0).any():
        r = _memory(policy, "readout.tau")
        nodes["readout"] = _node("LI", tau=seconds * r, r=r, v_leak=np.zeros_like(r))
    if params["readout.offset"].any():
        nodes["readout_offset"] = _node("Affine", weight=np.eye(policy.outputs), bias=params["readout.offset"])
    return nodes


def _matrix(policy: Policy, name: str, rows: np.ndarray | float = 1.0) -> np.ndarray:
    """The weights as the kernels get them, turned to NIR's `[post, pre]`. A policy holds integer ones as rounded."""
    weights = policy.params[name]
    if weights.ndim == 1:
        return np.diag(weights)
    weights = weights * rows
    if policy.network.precision == "bfloat16":
        weights = weights.astype(jnp.bfloat16)
    return weights.astype(float).T


def _memory(policy: Policy, name: str) -> np.ndarray:
    """1 / (1 - decay): NIR's time constant in ticks, and the resistance that gives an input unit gain."""
    with np.errstate(divide="ignore"):
        return -1 / np.expm1(-policy.network.dt / np.maximum(policy.params[name], 0, dtype=float))


def _node(kind: str, **fields: np.ndarray) -> Node:
    arrays = {name: np.ascontiguousarray(x, np.float32) for name, x in fields.items()}
    return getattr(require("nir", "nir"), kind)(**arrays)


def _own_metadata(policy: Policy, readout: bool) -> str:
    """What `from_nir` needs, beside the graph, to give the same policy again."""
    decoding = policy.decoding
    if not readout:  # the outputs are spikes, but the inputs mean what they did
        outputs = ("actions", "action_space", "labels", "readout", "offset", "spread")
        decoding = dataclasses.replace(decoding, **{name: getattr(Decoding(), name) for name in outputs})
    own = {
        "format": files.FORMAT,
        "ticks": int(policy.network.ticks),
        "shift": policy.shift.tolist(),
        "scale": policy.scale.tolist(),
        "decoding": dataclasses.asdict(decoding),
    }
    return json.dumps(own)


def _warn_of_far_inputs(policy: Policy) -> None:
    """A graph holds float32, which cannot subtract a large mean from an input that varies little."""
    if np.any(policy.decoding.origin):
        warnings.warn(
            "the graph does not take raw inputs: they are too large for float32. Subtract policy.decoding.origin "
            "from them first, in float64. The graph's metadata has it too.",
            stacklevel=1,
        )
    cancelled = np.abs(policy.shift * policy.scale) @ np.abs(policy.params["layer0.input"])
    rounding = np.finfo(np.float32).eps * cancelled
    if (rounding > TOLERATED_ROUNDING * np.abs(policy.params["layer0.threshold"])).any():
        warnings.warn(
            "the inputs' means are so large beside their spread that the graph's float32 biases may change its spikes. "
            "Centre the inputs before evolving.",
            stacklevel=1,
        )


def check_neurons(neurons: str | Neuron | Sequence[str | Neuron]) -> None:
    """Takes the setting as it stands, so that a run with a user's neuron is refused without loading its code."""
    for neuron in neurons if isinstance(neurons, list | tuple) else [neurons]:
        if neuron not in SPIKING.values():
            what = f"the {neuron} neuron" if neuron in list(MODELS["zero"]) else "your own neuron"
            raise UsageError(f"NIR has no node for {what}. Evolve with --network.neuron lif or cuba.")


def _check(policy: Policy) -> None:
    if not isinstance(policy, Policy):
        raise UsageError(f"to_nir takes a policy, such as ne.load(folder).policy, not a {type(policy).__name__}.")
    network = policy.network
    check_neurons(network.neuron)
    if "subtract" in np.atleast_1d(network.reset):
        raise UsageError("NIR cannot express a reset by subtraction. Evolve with --network.reset zero.")
    if network.encoder != "current":
        raise UsageError(f"NIR has no node for the {network.encoder} encoder. Evolve with --network.encoder current.")
    exported = {name_of(layer, part) for layer in (*range(len(network.hidden)), None) for part in PARTS}
    if others := sorted(set(policy.params) - exported):
        raise UsageError(f"the graph has no place for {', '.join(others)}, so this policy cannot be exported.")
    for name, value in {**policy.params, "input.shift": policy.shift, "input.scale": policy.scale}.items():
        if not np.isfinite(value).all():
            raise UsageError(f"{name} is not finite, so this policy cannot be exported.")
