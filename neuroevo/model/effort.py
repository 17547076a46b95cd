"""What a network spends: its firing rate and its synaptic operations, from counts of what it did."""

from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from neuroevo.model import parameters
from neuroevo.model.net import Activity
from neuroevo.model.parameters import Role
from neuroevo.model.policy import Policy


class Tally(NamedTuple):
    """An `Activity`, summed over its episodes or examples."""

    steps: Array
    input_events: Array  # [rows of the first layer's weights]
    spikes: tuple[Array, ...]  # for each layer, [N]


def tally(activity: Activity) -> Tally:
    events, spikes = jax.tree.map(lambda x: x.reshape(-1, x.shape[-1]).sum(0), (activity.input_events, activity.counts))
    return Tally(activity.steps.sum(), events, spikes)


def firing_rate(policy: Policy, total: Tally) -> float:
    """Spikes per neuron per tick."""
    ticks = max(float(total.steps), 1.0) * policy.network.ticks
    return float(sum(counts.sum() for counts in total.spikes)) / (ticks * sum(policy.network.hidden))


def synaptic_operations(policy: Policy, total: Tally) -> float:
    """For each step: one for each event and each nonzero weight that it meets."""
    incoming = (total.input_events, *total.spikes)  # of each layer, and then of the readout
    operations = 0.0
    for name, row in parameters.table(policy.network, policy.inputs, policy.outputs).items():
        if row.role is not Role.WEIGHT:
            continue
        if row.layer is None:
            events = incoming[-1]
        elif row.part == "recurrent":
            events = total.spikes[row.layer]
        else:
            events = incoming[row.layer]
        fan_out = np.count_nonzero(policy.params[name].reshape(row.shape[0], -1), axis=1)
        operations += float(events @ fan_out)
    return operations / max(float(total.steps), 1.0)
