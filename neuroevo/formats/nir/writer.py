"""`to_nir`: a policy as a NIR graph.

NIR's neurons are differential equations in seconds. One step of forward Euler turns them into ours.
"""

import dataclasses
import io
import itertools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from neuroevo.base.errors import UsageError, check_number, require, warn
from neuroevo.formats import files
from neuroevo.formats.nir import tools
from neuroevo.formats.nir.graph import NODE_OF, Graph, Node
from neuroevo.formats.nir.tools import NIR, SNNTORCH, Tool
from neuroevo.kernels.neurons import MODELS, Neuron
from neuroevo.model import parameters
from neuroevo.model.decoding import Decoding
from neuroevo.model.network import Network, layers, max_delays
from neuroevo.model.parameters import INPUT_DELAY
from neuroevo.model.policy import Policy, require_policy
from neuroevo.model.trimming import trimmed

Nodes = dict[str, Node]  # by name, in the order in which a signal passes them

TOLERATED_ROUNDING = 1e-3  # of a neuron's input, in thresholds

# The parameters that a graph holds. A policy with any other is refused, since it would act otherwise without it.
PARTS = ("input", "recurrent", "weight", "bias", "tau", "tau_synapse", "threshold", "offset", "delay", "input_delay")


def to_nir(
    policy: Policy,
    path: str | Path | None = None,
    *,
    readout: bool = True,
    dt: float | None = None,
    tool: str | None = None,
    precision: str | None = None,
) -> Graph:
    """The policy as a `nir.NIRGraph`, with its normalisation folded in, and without neurons that nothing depends on.

    Args:
        policy: a network of lif or cuba neurons that reset to zero, or as the tool's do.
        path: a file to write the graph to.
        readout: without it, the graph ends in the last layer's spikes.
        dt: the time step of the tool that will run the graph, in ms (the network's own). Time constants are scaled
            along with it, so that each tick does what it did.
        tool: write the form that this tool reads rightly: norse, rockpool, sinabs, snntorch or spyx.
        precision: round the weights to this first, such as "int8".
    """
    reader = tools.find(tool)
    _check(policy, reader)
    policy = policy if precision is None else policy.rounded(precision)
    nir, dt = require("nir", "nir"), _step(policy, reader, dt)
    if np.any(policy.decoding.origin):
        warn(
            "the graph does not take raw inputs: they are too large for float32. Subtract policy.decoding.origin "
            "from them first, in float64. The graph's metadata has it too."
        )
    policy = trimmed(policy) if readout else _with_all_spikes(policy)
    # snnTorch 1.0 rewires a cycle of two nodes wrongly, and Spyx drops one of three. Only one step suits snnTorch.
    relay = reader is SNNTORCH or (tool is None and not readout and dt == SNNTORCH.step)

    chain: Nodes = {"input": nir.Input(np.array([policy.inputs])), **_input_nodes(policy, dt)}
    loops, own = list[tuple[str, Nodes, str]](), _own_metadata(policy, readout, reader)
    for index in range(len(policy.network.hidden)):
        forward, loop = _hidden_layer(policy, index, reader, dt, relay)
        chain |= forward
        loops.append((list(forward)[-1], loop, f"layer{index}"))
    if readout:
        chain |= _readout(policy, reader, dt)
    if readout and _leak_is_left_out(policy, reader):
        own["readout_left_out"] = _left_out(policy, reader)
    chain["output"] = nir.Output(np.array([policy.outputs if readout else policy.network.hidden[-1]]))

    nodes, edges = dict(chain), list(itertools.pairwise(chain))
    for start, loop, end in loops:
        nodes |= loop
        cycle = list(itertools.pairwise([start, *loop, end])) if loop else []
        # Norse and Rockpool output the last node that they find, so a cycle of two nodes comes first.
        # Spyx follows each node's first edge, and would never leave a longer cycle.
        edges = cycle + edges if start == end and not relay else edges + cycle
    graph = nir.NIRGraph(nodes, edges, metadata={"dt": dt / 1000, "neuroevo": json.dumps(own)})
    if path is not None:
        buffer = io.BytesIO()
        nir.write(buffer, graph)
        files.write(Path(path), buffer.getvalue())
    return graph


def _step(policy: Policy, tool: Tool, dt: float | None) -> float:
    if dt is None:
        return float(SNNTORCH.step or 0) if tool is SNNTORCH else float(policy.network.dt)
    check_number("dt", dt, strict=True)
    if tool is SNNTORCH and dt != tool.step:
        raise UsageError(f"snnTorch's importer has a fixed step of {tool.step} ms. Leave dt out.")
    return float(dt)


def _with_all_spikes(policy: Policy) -> Policy:
    """Trimmed for a graph whose outputs are the whole last layer."""
    ones = np.ones_like(policy.params["readout.weight"])
    return trimmed(dataclasses.replace(policy, params={**policy.params, "readout.weight": ones}))


def _input_nodes(policy: Policy, dt: float) -> Nodes:
    nodes = {}
    if not _shift_goes_into_biases(policy):
        nodes["input_shift"] = _node("Affine", weight=np.eye(policy.inputs), bias=-policy.shift)
    if INPUT_DELAY in policy.params:
        nodes["input_delay"] = _node("Delay", delay=policy.params[INPUT_DELAY] * (dt / 1000))
    return nodes


def _shift_goes_into_biases(policy: Policy) -> bool:
    """Whether the first layer's biases can take off the inputs' means. If not, a node of its own does."""
    if INPUT_DELAY in policy.params:  # an input counts as its mean until it arrives
        return not policy.shift.any()
    # A float32 bias cannot cancel a mean that is large beside the input's spread.
    cancelled = np.abs(policy.shift * policy.scale) @ np.abs(policy.params["layer0.input"])
    rounding = np.finfo(np.float32).eps * cancelled
    return bool((rounding <= TOLERATED_ROUNDING * np.abs(policy.params.get("layer0.threshold", 1.0))).all())


def _hidden_layer(policy: Policy, index: int, tool: Tool, dt: float, relay: bool) -> tuple[Nodes, Nodes]:
    """The nodes from a layer's input to its delayed spikes, and those that lead these back to it."""
    name, layer = f"layer{index}", layers(policy.network)[index]
    bias = policy.params[f"{name}.bias"]
    weight = _matrix(policy, f"{name}.input", rows=1.0 if index else policy.scale[:, None])
    if index == 0 and _shift_goes_into_biases(policy):
        bias = bias - weight @ policy.shift
    neurons, factor = _neurons(policy, index, tool, dt)
    forward = {f"{name}_input": _node("Affine", weight=weight * factor[:, None], bias=bias * factor), name: neurons}
    if f"{name}.delay" in policy.params:
        forward[f"{name}_delay"] = _node("Delay", delay=policy.params[f"{name}.delay"] * (dt / 1000))

    loop: Nodes = {}
    if layer.recurrence != "none":
        loop[f"{name}_recurrent"] = _node("Linear", weight=_matrix(policy, f"{name}.recurrent") * factor[:, None])
        if relay:
            loop[f"{name}_relay"] = _node("Linear", weight=np.eye(layer.size))
    return forward, loop


def _neurons(policy: Policy, index: int, tool: Tool, dt: float) -> tuple[Node, np.ndarray]:
    """A layer's node, and the factor `[N]` for all that it gets, with which it does what the layer does."""
    name, kind = f"layer{index}", NODE_OF[_each_layer(policy.network, "neuron")[index]]
    synapse = _in_ticks(policy, f"{name}.tau_synapse") if kind == "CubaLIF" else None
    fields = tool.write(_in_ticks(policy, f"{name}.tau"), synapse, dt)
    zeros = np.zeros(policy.network.hidden[index])
    if kind == "LI":
        node = _node(kind, v_leak=zeros, **fields)
        tick = tool.reads(node, dt)
        return node, tick.lost / tick.gain
    threshold, unit = policy.params[f"{name}.threshold"], zeros + 1
    if tool is SNNTORCH and np.ptp(threshold) and threshold.min() > 0:  # it takes one threshold for a layer
        unit = threshold
    node = _node(kind, v_leak=zeros, v_threshold=threshold / unit, v_reset=zeros, **fields)
    return node, 1 / (tool.reads(node, dt).gain * unit)


def _readout(policy: Policy, tool: Tool, dt: float) -> Nodes:
    params = policy.params
    nodes = {"readout_input": _node("Affine", weight=_matrix(policy, "readout.weight"), bias=params["readout.bias"])}
    if _leak_is_left_out(policy, tool):
        return nodes
    if params["readout.tau"].any():
        fields = (tools.with_gain if tool is NIR else tool.write)(_in_ticks(policy, "readout.tau"), None, dt)
        nodes["readout"] = _node("LI", v_leak=np.zeros(policy.outputs), **fields)
    if params["readout.offset"].any():
        nodes["readout_offset"] = _node("Affine", weight=np.eye(policy.outputs), bias=params["readout.offset"])
    return nodes


def _leak_is_left_out(policy: Policy, tool: Tool) -> bool:
    return "LI" not in tool.takes and bool(policy.params["readout.tau"].any())


def _left_out(policy: Policy, tool: Tool) -> dict[str, list[float]]:
    warn(
        f"{tool.name} imports no LI node, so the graph ends before the readout's leak. In each step, take "
        "y = decay * y + output, and read y + offset. The graph's metadata has both numbers."
    )
    with np.errstate(divide="ignore"):
        decay = np.exp(-1 / _in_ticks(policy, "readout.tau"))
    return {"decay": decay.tolist(), "offset": policy.params["readout.offset"].tolist()}


def _matrix(policy: Policy, name: str, rows: np.ndarray | float = 1.0) -> np.ndarray:
    """The weights as the kernels get them, turned to NIR's `[post, pre]`. A policy holds integer ones as rounded."""
    weights = policy.params[name]
    if weights.ndim == 1:
        return np.diag(weights)
    weights = weights * rows
    if policy.network.precision == "bfloat16":
        weights = weights.astype(jnp.bfloat16)
    return weights.astype(float).T


def _in_ticks(policy: Policy, name: str) -> np.ndarray:
    return policy.params[name].astype(float) / policy.network.dt


def _node(kind: str, **fields: np.ndarray) -> Node:
    arrays = {name: np.ascontiguousarray(x, np.float32) for name, x in fields.items()}
    return getattr(require("nir", "nir"), kind)(**arrays)


def _own_metadata(policy: Policy, readout: bool, tool: Tool) -> dict[str, Any]:
    """What `from_nir` needs, beside the graph, to give the same policy again."""
    decoding = policy.decoding
    if not readout:  # the outputs are spikes, but the inputs mean what they did
        outputs = ("actions", "action_space", "labels", "readout", "offset", "spread")
        decoding = dataclasses.replace(decoding, **{name: getattr(Decoding(), name) for name in outputs})
    return {
        "format": files.FORMAT,
        "ticks": int(policy.network.ticks),
        "tool": tool.name.lower(),
        "reset": _each_layer(policy.network, "reset"),
        "max_delay": [int(most) for most in max_delays(policy.network)],
        "shift": policy.shift.tolist(),
        "scale": policy.scale.tolist(),
        "decoding": dataclasses.asdict(decoding),
    }


def _each_layer(network: Network, setting: str) -> list[str]:
    return np.broadcast_to(getattr(network, setting), len(network.hidden)).tolist()


def check_model(neurons: str | Neuron | Sequence[str | Neuron], *, on_chip: bool, plastic: bool) -> None:
    """Takes settings as they stand, so that a run with a user's neuron or chip is refused without loading its code."""
    if plastic:
        raise UsageError(
            "NIR has no node for synapses that change. Export C, or evolve with --network.plasticity none."
        )
    if on_chip:
        raise UsageError("NIR cannot express a chip's integer arithmetic. Export its arrays to an .npz file, or C.")
    for neuron in neurons if isinstance(neurons, list | tuple) else [neurons]:
        if neuron not in list(NODE_OF):
            what = f"the {neuron} neuron" if neuron in list(MODELS["zero"]) else "your own neuron"
            raise UsageError(f"NIR has no node for {what}. Evolve with --network.neuron lif or cuba.")


def _check(policy: Policy, tool: Tool) -> None:
    require_policy(policy, "to_nir")
    network = policy.network
    check_model(network.neuron, on_chip=network.chip is not None, plastic=network.plasticity is not None)
    if network.encoder != "current":
        raise UsageError(f"NIR has no node for the {network.encoder} encoder. Evolve with --network.encoder current.")
    _check_nodes(network, tool)
    for neuron, reset in dict.fromkeys(zip(_each_layer(network, "neuron"), _each_layer(network, "reset"), strict=True)):
        if neuron != "li":
            _check_reset(reset, tool.reset_on_import(neuron), tool)
    rows = parameters.table(network, policy.inputs, policy.outputs)
    if others := [name for name, row in rows.items() if row.part not in PARTS]:
        raise UsageError(f"the graph has no place for {', '.join(others)}, so this policy cannot be exported.")
    for name, value in {**policy.params, "input.shift": policy.shift, "input.scale": policy.scale}.items():
        if not np.isfinite(value).all():
            raise UsageError(f"{name} is not finite, so this policy cannot be exported.")


def _check_nodes(network: Network, tool: Tool) -> None:
    for neuron in _each_layer(network, "neuron"):
        if NODE_OF[neuron] not in tool.takes:
            usual = "lif" if "LIF" in tool.takes else "cuba"
            raise UsageError(f"{tool.name} imports no {NODE_OF[neuron]} node. Evolve with --network.neuron {usual}.")
    if "cycle" not in tool.takes and any(layer.recurrence != "none" for layer in layers(network)):
        raise UsageError(f"{tool.name} imports no recurrence. Evolve with --network.recurrence none.")
    if "Delay" not in tool.takes and any(max_delays(network)):
        raise UsageError(f"{tool.name} imports no Delay node. Evolve with --network.max_delay 0.")


def _check_reset(ours: str, theirs: str, tool: Tool) -> None:
    if ours == theirs:
        return
    cause = f"{tool.name} runs a graph with the reset {theirs!r}, where this network has {ours!r}"
    if tool is NIR:
        cause = "NIR cannot express a reset by subtraction"
    raise UsageError(f"{cause}. Evolve on from this policy with --init and --network.reset {theirs}.")
