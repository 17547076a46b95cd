"""The settings of a run for a chip: what the chip replaces, what it refuses, and a start that was not made for it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from neuroevo.base.errors import UsageError
from neuroevo.engine.experiment import Options
from neuroevo.model import fit, synapses
from neuroevo.model.chip import STAND_IN
from neuroevo.model.genome import Coding
from neuroevo.model.inputs import COUNTS_A_DEVIATION, MOST_COUNTED
from neuroevo.model.network import Network, chip_of, layers
from neuroevo.model.parameters import Role, name_of
from neuroevo.model.policy import Policy
from neuroevo.problems.task import Task

SHORT_SYNAPSE = 1.5  # ticks


def adapted(base: Mapping[str, Any], own: Mapping[str, Any], task: Task) -> dict[str, Any]:
    """`base`, from a task's tuning or a starting policy, less what the chip of the user's `own` settings replaces."""
    chip = (base | own).get("chip")  # type: ignore[operator]
    if chip is None:
        return dict(base)
    found = chip_of(Network(chip=chip))
    assert found is not None
    settings = {**base, **STAND_IN, "tau_adapt": None, "adaptation": None, "period": None}
    if not str(base.get("precision")).startswith("int"):
        settings["precision"] = f"int{found.weight_bits}"
    if base.get("tau_synapse") is None:  # nearest to a neuron that has no synapse
        settings["tau_synapse"] = SHORT_SYNAPSE * own.get("dt", base.get("dt", 1.0))
    if base.get("encoder", "current") == "current" and not task.decoding.spikes:
        counts = found.input_spikes >= MOST_COUNTED and 2 * task.inputs <= (found.inputs or np.inf)
        settings["encoder"] = "count" if counts else "rate"
    return settings


def check(task: Task, network: Network, options: Options) -> None:
    """Refuses a run whose champion might not fit the chip."""
    if network.chip is None:
        return
    fit.check_sizes(network, task.inputs, task.outputs)
    if task.decoding.spikes is not None:
        fit.check_input(network.encoder, task.decoding.spikes)
    coding = Coding(network, task.inputs, task.outputs)
    weights = {name: row for name, row in coding.genes.items() if row.role is Role.WEIGHT}
    zeros = {name: np.zeros(row.shape) for name, row in weights.items()}
    found = synapses.listed(Policy(replace(network, chip=None), zeros))
    # Where a density leaves synapses out is not known yet.
    possible = found.flatten({name: coding.masks.get(name, np.ones(row.shape, bool)) for name, row in weights.items()})
    total = sum(row.size for row in weights.values())
    left = synapses.Limits(round((1 - options.prune) * total), options.fan_in or total, options.fan_out or total)
    fit.check_synapses(network, *found.hidden_extent(possible, left))


def converted(start: Policy, params: Mapping[str, np.ndarray], network: Network) -> dict[str, np.ndarray]:
    """The `params` of a starting policy, for a chip's network. Currents become counts of spikes."""
    if network.chip is None or start.network.chip is not None:
        return dict(params)
    if any(not {"tau", "threshold"} <= set(layer.params) for layer in layers(start.network)):
        raise UsageError("a chip's neurons leak and spike, and those of --init do not. Start from lif or cuba neurons.")
    unused = {
        name_of(i, part) for i in range(len(start.network.hidden)) for part in ("tau_adapt", "adaptation", "period")
    }
    params = {name: values for name, values in params.items() if name not in unused}
    if (start.network.encoder, network.encoder) == ("current", "count"):
        weights = params["layer0.input"] / COUNTS_A_DEVIATION
        params["layer0.input"] = np.concatenate([weights, -weights])
    elif start.network.encoder != network.encoder:
        raise UsageError(
            f"the policy of --init evolved with the {start.network.encoder} encoder, but on this chip it needs "
            f"{network.encoder}. Evolve it with --network.encoder {network.encoder} first."
        )
    return params
