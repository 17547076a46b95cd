"""What a network spends: its firing rate and its synaptic operations, from counts of what it did."""

from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from neuroevo.model import parameters
from neuroevo.model.net import Activity
from neuroevo.model.policy import Policy


class Tally(NamedTuple):
    """An `Activity`, summed over its episodes or examples."""

    steps: Array
    input_events: Array  # [rows of the first layer's weights]: the spikes or values that were not zero
    input_samples: Array  # [inputs]: the finite values, zero or not
    boolean_input: Array  # above zero if the inputs were boolean
    spikes: tuple[Array, ...]  # for each layer, [N]


def tally(activity: Activity) -> Tally:
    each = activity.input_events, activity.inputs.samples, activity.counts
    events, samples, spikes = jax.tree.map(lambda x: x.reshape(-1, x.shape[-1]).sum(0), each)
    return Tally(activity.steps.sum(), events, samples, activity.inputs.spikes.max(), spikes)


def firing_rate(policy: Policy, total: Tally) -> float:
    """Spikes per neuron per tick."""
    ticks = max(float(total.steps), 1.0) * policy.network.ticks
    return float(sum(counts.sum() for counts in total.spikes)) / (ticks * sum(policy.network.hidden))


def synaptic_operations(policy: Policy, total: Tally) -> float:
    """For each step: one for each spike or analog value, and each nonzero weight that it meets."""
    is_analog = policy.network.encoder == "current" and not total.boolean_input
    sensed = total.input_samples if is_analog else total.input_events
    operations = 0.0
    for row in parameters.weight_rows(policy.network, policy.inputs, policy.outputs):
        fan_out = np.count_nonzero(policy.params[row.name].reshape(row.shape[0], -1), axis=1)
        operations += float((sensed if row.source is None else total.spikes[row.source]) @ fan_out)
    return operations / max(float(total.steps), 1.0)
