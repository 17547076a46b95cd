"""A policy's cost as NeuroBench counts it. docs/costs.md defines each figure."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from neuroevo.kernels import cell
from neuroevo.model import effort, parameters, precision, trimming
from neuroevo.model.effort import Tally
from neuroevo.model.network import Network, layers, max_delays
from neuroevo.model.parameters import Parameter, Role
from neuroevo.model.policy import Policy

WORD = 4  # bytes of a float32
Needed = tuple[np.ndarray, ...]  # for each hidden layer, `[N]` booleans


class Costs(NamedTuple):
    """The last three need the task's activity. Bytes and operations leave out neurons that nothing depends on."""

    footprint: int  # bytes of parameters and state
    connection_sparsity: float
    dense_operations: int  # like the next two, for one step
    effective_acs: float | None = None
    effective_macs: float | None = None
    activation_sparsity: float | None = None


class _Matrix(NamedTuple):
    row: Parameter
    size: int  # its weights between needed neurons
    fan_out: np.ndarray  # for each source, how many of those are not zero


def measure(policy: Policy, total: Tally | None) -> Costs:
    network, needed = policy.network, trimming.needed(policy)
    matrices = list(_matrices(policy, needed))
    weights = [policy.params[matrix.row.name] for matrix in matrices]
    weight_bytes = sum(_weight_bytes(network, matrix) for matrix in matrices)
    costs = Costs(
        footprint=weight_bytes + WORD * _other_numbers(policy, needed) + _delay_bytes(policy, needed),
        connection_sparsity=1 - sum(map(np.count_nonzero, weights)) / sum(x.size for x in weights),
        dense_operations=sum(matrix.size * _uses_a_step(network, matrix) for matrix in matrices),
    )
    if total is None:
        return costs
    accumulates = products = 0.0
    for matrix in matrices:
        events, are_spikes = _arrivals(policy, total, matrix.row.source)
        operations = float(np.asarray(events, float) @ matrix.fan_out) / max(float(total.steps), 1.0)
        if are_spikes:
            accumulates += operations
        else:
            products += operations
    silence = 1 - effort.firing_rate(policy, total)
    return costs._replace(effective_acs=accumulates, effective_macs=products, activation_sparsity=silence)


def _matrices(policy: Policy, needed: Needed) -> Iterator[_Matrix]:
    for row in parameters.weight_rows(policy.network, policy.inputs, policy.outputs):
        present = policy.params[row.name] != 0
        targets = np.ones(policy.outputs, bool) if row.layer is None else needed[row.layer]
        if present.ndim == 1:  # each neuron feeds only itself
            yield _Matrix(row, int(targets.sum()), present & targets)
        else:
            sources = len(present) if row.source is None else int(needed[row.source].sum())
            yield _Matrix(row, sources * int(targets.sum()), np.count_nonzero(present & targets, axis=1))


def _uses_a_step(network: Network, matrix: _Matrix) -> int:
    return _input_uses(network) if matrix.row.source is None and network.encoder == "current" else network.ticks


def _input_uses(network: Network) -> int:
    """An input that is not encoded is held through a step's ticks. It meets its weights once, unless it is delayed."""
    return network.ticks if max_delays(network)[0] else 1


def _arrivals(policy: Policy, total: Tally, source: int | None) -> tuple[np.ndarray, bool]:
    """How many values that were not zero each source sent, and whether they are spikes."""
    network = policy.network
    if source is not None:
        return np.asarray(total.spikes[source]), _spikes(network, source)
    if network.encoder != "current":
        return np.asarray(total.input_events), True
    return np.where(policy.scale == 0, 0, total.input_events) * _input_uses(network), bool(total.boolean_input)


def _spikes(network: Network, layer: int) -> bool:
    return cell.trace(layers(network)[layer].neuron, network.dt).binary


def _weight_bytes(network: Network, matrix: _Matrix) -> int:
    if precision.is_integer(network.precision):  # packed, with a scale
        return math.ceil(matrix.size * precision.BITS[network.precision] / 8) + WORD
    is_half = network.precision == "bfloat16" and len(matrix.row.shape) == 2
    return matrix.size * (WORD // 2 if is_half else WORD)


def _other_numbers(policy: Policy, needed: Needed) -> int:
    """The parameters that are no weights or delays, the inputs' shift and scale, and the state."""
    network = policy.network
    count = policy.inputs * (3 if network.encoder == "delta" else 2) + policy.outputs
    for row in parameters.table(network, policy.inputs, policy.outputs).values():
        if row.role not in (Role.WEIGHT, Role.DELAY):
            count += policy.outputs if row.layer is None else int(needed[row.layer].sum())
    for layer, neurons in zip(layers(network), needed, strict=True):
        count += int(neurons.sum()) * (len(layer.neuron.state) + (layer.recurrence != "none"))
    return count


def _delay_bytes(policy: Policy, needed: Needed) -> int:
    """A byte for each delay, and the lines: a bit for each spike that can be under way, or a word for each value."""
    network = policy.network
    of_inputs, *of_layers = max_delays(network)
    is_held = network.encoder == "current"
    length = math.ceil(of_inputs / network.ticks) if is_held else of_inputs
    lines = [(len(policy.params["layer0.input"]), length, not is_held or bool(policy.decoding.spikes))]
    lines += [(int(needed[i].sum()), ticks, _spikes(network, i)) for i, ticks in enumerate(of_layers)]
    return sum(
        width + math.ceil(width * length * (1 / 8 if binary else WORD)) for width, length, binary in lines if length
    )
