"""A policy without the neurons that its output does not depend on. Exports and costs start from it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from neuroevo.model import parameters, precision
from neuroevo.model.network import Network
from neuroevo.model.parameters import Parameter, Role
from neuroevo.model.policy import Policy


def needed(policy: Policy) -> tuple[np.ndarray, ...]:
    """For each hidden layer, `[N]` booleans: whether a path of nonzero weights leads from the neuron to the readout."""
    return needed_among(policy.network, policy.params)


def needed_among(network: Network, params: Mapping[str, Any]) -> tuple[Any, ...]:
    """`needed`, also for traced weights."""
    if network.plasticity is not None:  # a weight of zero may grow, and any neuron may feed the modulator
        return tuple(np.ones(size, bool) for size in network.hidden)
    found: list[Any] = []
    live = (params["readout.weight"] != 0).any(1)
    for layer in reversed(range(len(network.hidden))):
        recurrent = params.get(parameters.name_of(layer, "recurrent"))
        if recurrent is not None and recurrent.ndim == 2:
            live = _with_sources(recurrent != 0, live)
        found.insert(0, live)
        live = ((params[parameters.name_of(layer, "input")] != 0) & live).any(1)
    return tuple(found)


def _with_sources(present: Any, live: Any) -> Any:
    """The `live` neurons, and all from which a path of `present` synapses leads to one."""

    def grow(state: tuple[Any, Any]) -> tuple[Any, Any]:
        more = state[0] | (present & state[0]).any(1)
        return more, (more != state[0]).any()

    state = live, np.True_
    if isinstance(live, jax.Array):
        return jax.lax.while_loop(lambda state: state[1], grow, state)[0]
    while state[1]:
        state = grow(state)
    return state[0]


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
