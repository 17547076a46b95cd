"""A policy as a NIR graph. NIR's neurons are differential equations in seconds, which one Euler step makes ours."""

import dataclasses
import io
import itertools
import json
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from neuroevo.base.errors import UsageError, check_number, require
from neuroevo.formats import files
from neuroevo.kernels.neurons import MODELS
from neuroevo.model.network import Network, layers
from neuroevo.model.policy import Policy

NEURONS = ("lif", "cuba")


def to_nir(policy: Policy, path: str | Path | None = None, *, readout: bool = True, dt: float | None = None) -> Any:
    """The policy as a `nir.NIRGraph`, with its normalisation folded into the first layer.

    Args:
        policy: a network of lif or cuba neurons that reset to zero.
        path: a file to write the graph to.
        readout: without it, the graph ends in the last layer's spikes, and has the form that snnTorch reads.
        dt: the time step of the tool that will run the graph, in ms (the network's own). Time constants are scaled
            along with it, so that each tick does what it did.
    """
    if not isinstance(policy, Policy):
        raise UsageError(f"to_nir takes a policy, such as ne.load(folder).policy, not a {type(policy).__name__}.")
    network, params = policy.network, policy.params
    _check(network)
    for name, value in {**params, "input.shift": policy.shift, "input.scale": policy.scale}.items():
        if not np.isfinite(value).all():
            raise UsageError(f"{name} is not finite, so this policy cannot be exported.")
    dt = network.dt if dt is None else dt
    check_number("dt", dt, strict=True)
    nir, seconds = require("nir", "nir"), float(dt) / 1000

    def matrix(name: str, rows: Any = 1.0) -> np.ndarray:
        """The weights as the kernels get them, turned to NIR's [post, pre]."""
        weights = params[name]
        return np.diag(weights) if weights.ndim == 1 else (weights * rows).astype(precision).astype(float).T

    def memory(name: str) -> np.ndarray:
        """1 / (1 - decay): NIR's time constant in ticks, and the resistance that gives an input unit gain."""
        with np.errstate(divide="ignore"):
            return -1 / np.expm1(-network.dt / np.maximum(params[name], 0, dtype=float))

    def node(kind: str, **fields: np.ndarray) -> Any:
        return getattr(nir, kind)(**{name: np.ascontiguousarray(x, np.float32) for name, x in fields.items()})

    precision = jnp.dtype(network.precision)
    chain, loops = {"input": nir.Input(np.array([policy.inputs]))}, {}
    for i, layer in enumerate(layers(network)):
        name, zeros = f"layer{i}", np.zeros(layer.size)
        weight = matrix(f"{name}.input", 1.0 if i else policy.scale[:, None])
        bias = params[f"{name}.bias"] - (0.0 if i else weight @ policy.shift)
        r, w_in = memory(f"{name}.tau"), np.ones(layer.size)
        common = {"r": r, "v_leak": zeros, "v_threshold": params[f"{name}.threshold"], "v_reset": zeros}
        if "tau_synapse" in layer.params:
            # The synapse's 1 - decay goes into the weights, for tools that take no w_in but tau_syn / dt.
            w_in = memory(f"{name}.tau_synapse")
            neurons = node("CubaLIF", tau_mem=seconds * r, tau_syn=seconds * w_in, w_in=w_in, **common)
        else:
            neurons = node("LIF", tau=seconds * r, **common)
        chain |= {f"{name}_input": node("Affine", weight=weight / w_in[:, None], bias=bias / w_in), name: neurons}
        if layer.recurrence != "none":
            loops[name] = {f"{name}_recurrent": node("Linear", weight=matrix(f"{name}.recurrent") / w_in[:, None])}
            if not readout:  # snnTorch 1.0 rewires a cycle of two nodes wrongly, and leaves one of three alone
                loops[name][f"{name}_relay"] = node("Linear", weight=np.eye(layer.size))
    if readout:
        chain["readout_input"] = node("Affine", weight=matrix("readout.weight"), bias=params["readout.bias"])
        if (params["readout.tau"] > 0).any():
            r = memory("readout.tau")
            chain["readout"] = node("LI", tau=seconds * r, r=r, v_leak=np.zeros_like(r))
        if params["readout.offset"].any():
            chain["readout_offset"] = node("Affine", weight=np.eye(policy.outputs), bias=params["readout.offset"])
    chain["output"] = nir.Output(np.array([policy.outputs if readout else network.hidden[-1]]))

    nodes, edges = dict(chain), list(itertools.pairwise(chain))
    for name, loop in loops.items():
        nodes |= loop
        edges += itertools.pairwise([name, *loop, name])
    own = {
        "format": files.FORMAT,
        "ticks": int(network.ticks),
        "shift": policy.shift.tolist(),
        "scale": policy.scale.tolist(),
        "decoding": dataclasses.asdict(policy.decoding) if readout else {},
    }
    graph = nir.NIRGraph(nodes, edges, metadata={"dt": seconds, "neuroevo": json.dumps(own)})
    if path is not None:
        nir.write(buffer := io.BytesIO(), graph)
        files.write(Path(path), buffer.getvalue())
    return graph


def check_neurons(neurons: Any) -> None:
    """Takes the setting as it stands, so that a run with a user's neuron is refused without loading its code."""
    for neuron in neurons if isinstance(neurons, list | tuple) else [neurons]:
        if neuron not in NEURONS:
            what = f"the {neuron} neuron" if neuron in list(MODELS["zero"]) else "your own neuron"
            raise UsageError(f"NIR has no node for {what}. Evolve with --network.neuron lif or cuba.")


def _check(network: Network) -> None:
    check_neurons(network.neuron)
    if "subtract" in np.atleast_1d(network.reset):
        raise UsageError("NIR cannot express a reset by subtraction. Evolve with --network.reset zero.")
    if network.encoder != "current":
        raise UsageError(f"NIR has no node for the {network.encoder} encoder. Evolve with --network.encoder current.")
