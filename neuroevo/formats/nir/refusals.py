"""What NIR, or the tool that is to read a graph, cannot express."""

import warnings
from collections.abc import Sequence

import numpy as np

from neuroevo.base.errors import UsageError
from neuroevo.formats.nir.nodes import NODE_OF
from neuroevo.formats.nir.tools import NIR, Tool
from neuroevo.kernels.neurons import MODELS, Neuron
from neuroevo.model import parameters
from neuroevo.model.network import Network, layers, max_delays
from neuroevo.model.policy import Policy, require_policy

# The parameters that a graph holds. A policy with any other is refused, since it would act otherwise without it.
PARTS = ("input", "recurrent", "weight", "bias", "tau", "tau_synapse", "threshold", "offset", "delay", "input_delay")


def each_layer(network: Network, setting: str) -> list[str]:
    return np.broadcast_to(getattr(network, setting), len(network.hidden)).tolist()


def check_model(neurons: str | Neuron | Sequence[str | Neuron], *, on_chip: bool) -> None:
    """Takes settings as they stand, so that a run with a user's neuron or chip is refused without loading its code."""
    if on_chip:
        raise UsageError("NIR cannot express a chip's integer arithmetic. Export its arrays to an .npz file, or C.")
    for neuron in neurons if isinstance(neurons, list | tuple) else [neurons]:
        if neuron not in list(NODE_OF):
            what = f"the {neuron} neuron" if neuron in list(MODELS["zero"]) else "your own neuron"
            raise UsageError(f"NIR has no node for {what}. Evolve with --network.neuron lif or cuba.")


def check(policy: Policy, tool: Tool) -> None:
    require_policy(policy, "to_nir")
    network = policy.network
    check_model(network.neuron, on_chip=network.chip is not None)
    if network.encoder != "current":
        raise UsageError(f"NIR has no node for the {network.encoder} encoder. Evolve with --network.encoder current.")
    _check_nodes(network, tool)
    for neuron, reset in dict.fromkeys(zip(each_layer(network, "neuron"), each_layer(network, "reset"), strict=True)):
        if neuron != "li":
            _check_reset(reset, tool.reset_on_import(neuron), tool)
    rows = parameters.table(network, policy.inputs, policy.outputs)
    if others := [name for name, row in rows.items() if row.part not in PARTS]:
        raise UsageError(f"the graph has no place for {', '.join(others)}, so this policy cannot be exported.")
    for name, value in {**policy.params, "input.shift": policy.shift, "input.scale": policy.scale}.items():
        if not np.isfinite(value).all():
            raise UsageError(f"{name} is not finite, so this policy cannot be exported.")


def _check_nodes(network: Network, tool: Tool) -> None:
    for neuron in each_layer(network, "neuron"):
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
    if theirs == "zero":
        cause = "NIR cannot express a reset by subtraction" if tool is NIR else f"{tool.name} imports a reset to zero"
        raise UsageError(f"{cause}. Evolve with --network.reset zero.")
    warnings.warn(
        f"{tool.name} resets otherwise than this network, which will fire differently there. "
        f"To match it, evolve on from this run with --init and --network.reset {theirs}.",
        stacklevel=1,
    )
