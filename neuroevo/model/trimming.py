"""A policy without the neurons that its output does not depend on. Exports and costs start from it."""

from dataclasses import replace

import numpy as np

from neuroevo.model import parameters, precision
from neuroevo.model.parameters import Parameter, Role
from neuroevo.model.policy import Policy


def needed(policy: Policy) -> tuple[np.ndarray, ...]:
    """For each hidden layer, `[N]` booleans: whether a path of nonzero weights leads from the neuron to the readout."""
    if policy.network.plasticity is not None:  # a weight of zero may grow, and any neuron may feed the modulator
        return tuple(np.ones(size, bool) for size in policy.network.hidden)
    found: list[np.ndarray] = []
    onward = policy.params["readout.weight"]
    for index in reversed(range(len(policy.network.hidden))):
        live = (onward != 0).any(1)
        recurrent = policy.params.get(parameters.name_of(index, "recurrent"))
        newest = live
        while recurrent is not None and recurrent.ndim == 2 and newest.any():
            newest = (recurrent[:, newest] != 0).any(1) & ~live
            live = live | newest
        found.insert(0, live)
        onward = policy.params[parameters.name_of(index, "input")][:, live]
    return tuple(found)


def synapses(policy: Policy) -> int:
    """How many weights are not zero, into the needed neurons and the readout."""
    small = trimmed(policy)
    rows = parameters.weight_rows(small.network, small.inputs, small.outputs)
    return sum(int(np.count_nonzero(small.params[row.name])) for row in rows)


def trimmed(policy: Policy) -> Policy:
    """The same function with only the `needed` neurons, in their old order. An integer matrix keeps its grid.

    A layer cannot be empty, so one that is not needed at all keeps a single neuron, without synapses.
    """
    live = needed(policy)
    if all(each.all() for each in live):
        return policy
    kept = [np.flatnonzero(each) if each.any() else np.zeros(1, int) for each in live]
    network = replace(policy.network, hidden=tuple(map(len, kept)), mask=None, density=1.0)
    params = dict(policy.params)
    has_grids = precision.is_integer(network.precision) and network.chip is None  # a chip has one for each neuron
    for name, row in parameters.table(network, policy.inputs, policy.outputs).items():
        values = params[name]
        if row.role is Role.WEIGHT:
            params[name] = _weights(row, values, kept, live)
            peak = np.abs(values).max()
            if has_grids and np.abs(params[name]).max() < peak:
                params.setdefault(name + precision.PEAK, peak)
        elif row.layer is not None and values.shape != row.shape:
            params[name] = values[kept[row.layer]]
    return replace(policy, network=network, params=params)


def _weights(row: Parameter, values: np.ndarray, kept: list[np.ndarray], live: tuple[np.ndarray, ...]) -> np.ndarray:
    if row.layer is not None:
        values = np.where(live[row.layer], values, 0)[..., kept[row.layer]]
    return values if values.ndim == 1 or row.source is None else values[kept[row.source]]
