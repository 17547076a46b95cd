"""All of a network's synapses as one list, and the choice of those that matter least."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from neuroevo.model import parameters
from neuroevo.model.costs import Tally
from neuroevo.model.inputs import COUNTS_A_DEVIATION, spike_density
from neuroevo.model.parameters import USUAL_RATE
from neuroevo.model.policy import Policy

ROUNDS = 4  # in which one cut is made, so that it notices the neurons that it has cut off
LOOPS = 8  # times that importance goes round recurrent synapses


class Limits(NamedTuple):
    """The most synapses in all, into one neuron or output, and out of one neuron or input channel."""

    total: int
    fan_in: int
    fan_out: int

    def allow(self, other: "Limits") -> bool:
        return all(used <= limit for used, limit in zip(other, self, strict=True))


class Synapses(NamedTuple):
    """`[S]` each, matrix after matrix. Nodes are numbered through the input channels, the layers and the outputs."""

    source: np.ndarray
    target: np.ndarray
    weight: np.ndarray
    shapes: dict[str, tuple[int, ...]]  # of the matrices, in the list's order
    starts: np.ndarray  # the first node of the channels, of each layer and of the outputs; then the number of nodes

    def flatten(self, matrices: Mapping[str, np.ndarray]) -> np.ndarray:
        return np.concatenate([np.ravel(matrices[name]) for name in self.shapes])

    def unflatten(self, values: np.ndarray) -> dict[str, np.ndarray]:
        parts = np.split(values, np.cumsum([np.prod(shape) for shape in self.shapes.values()])[:-1])
        return {name: part.reshape(shape) for (name, shape), part in zip(self.shapes.items(), parts, strict=True)}

    def extent(self, present: np.ndarray) -> Limits:
        """The tightest limits that the `present` synapses keep."""
        fans = (int(np.bincount(ends[present], minlength=1).max()) for ends in (self.target, self.source))
        return Limits(int(present.sum()), *fans)

    def hidden_extent(self, present: np.ndarray, pruned_to: Limits | None = None) -> Limits:
        """As a chip counts: the synapses among hidden neurons, the most into one, and the most from one to the others.

        With `pruned_to`, each is the most that can be left after pruning to those limits.
        """
        most = pruned_to or Limits(*[len(present)] * 3)
        inward = present & (self.target < self.starts[-2])
        among = inward & (self.source >= self.starts[1])
        fans_in = np.minimum(np.bincount(self.target[inward], minlength=1), most.fan_in)
        fans_out = np.minimum(np.bincount(self.source[among], minlength=1), most.fan_out)
        return Limits(int(min(most.total, fans_in.sum(), fans_out.sum())), int(fans_in.max()), int(fans_out.max()))


def listed(policy: Policy) -> Synapses:
    network = policy.network
    starts = np.cumsum([0, len(policy.params["layer0.input"]), *network.hidden, policy.outputs])
    sources, targets, shapes = [], [], {}
    for row in parameters.weight_rows(network, policy.inputs, policy.outputs):
        places = np.indices(row.shape, np.int32)
        sources.append(places[0].ravel() + starts[0 if row.source is None else row.source + 1])
        targets.append(places[-1].ravel() + starts[-2 if row.layer is None else row.layer + 1])
        shapes[row.name] = row.shape
    weights = np.concatenate([policy.params[name].ravel() for name in shapes])
    return Synapses(np.concatenate(sources), np.concatenate(targets), weights, shapes, starts)


def power(policy: Policy, total: Tally | None) -> np.ndarray:
    """For each input channel and hidden neuron, the mean square of what it sends. Without a tally it is a guess."""
    network = policy.network
    if total is None:
        usual = np.full(len(policy.params["layer0.input"]), spike_density(network.encoder, network.ticks))
        return np.concatenate([usual, np.full(sum(network.hidden), USUAL_RATE)])
    steps = max(float(total.steps), 1.0)
    if network.encoder == "count":  # several spikes at once: the square grows faster than the mean
        channels = total.input_events / (steps * network.ticks) * COUNTS_A_DEVIATION
    elif network.encoder != "current":
        channels = total.input_events / (steps * network.ticks)
    elif total.boolean_input:
        channels = total.input_events / steps * policy.scale**2
    else:
        channels = policy.scale != 0
    return np.concatenate([channels, np.concatenate(total.spikes) / (steps * network.ticks)])


def importance(synapses: Synapses, present: np.ndarray, power: np.ndarray) -> np.ndarray:
    """Each output has an importance of 1. A node shares its own among the synapses that reach it, by the power that
    they carry, and has the sum of those that leave it. So a dead end gets none, and a layer's last synapse gets all.
    """
    source, target, starts = synapses.source, synapses.target, synapses.starts
    carried = np.where(present, np.nan_to_num(synapses.weight.astype(float) ** 2 * power[source]) + 1e-20, 0)
    share = carried / np.maximum(np.bincount(target, carried, starts[-1]), 1e-30)[target]
    outputs = (np.arange(starts[-1]) >= starts[-2]).astype(float)
    nodes = outputs
    for _ in range(len(starts) + LOOPS):
        nodes = outputs + np.bincount(source, share * nodes[target], starts[-1])
    return share * nodes[target]


def cut(synapses: Synapses, present: np.ndarray, power: np.ndarray, limits: Limits) -> np.ndarray:
    """`present` `[S]`, less the least important synapses, so that it keeps the limits."""
    present = present.copy()
    for ends, limit in ((synapses.source, limits.fan_out), (synapses.target, limits.fan_in)):
        if np.bincount(ends[present], minlength=1).max() > limit:
            order = np.lexsort((-importance(synapses, present, power), ~present, ends))
            rank = np.arange(len(order)) - np.searchsorted(ends[order], ends[order])
            present[order[rank >= limit]] = False
    for rounds_left in range(ROUNDS, 0, -1):
        excess = int(present.sum()) - limits.total
        if excess > 0:
            candidates = np.flatnonzero(present)
            order = np.argsort(importance(synapses, present, power)[candidates], kind="stable")
            present[candidates[order[: -(-excess // rounds_left)]]] = False
    return present
