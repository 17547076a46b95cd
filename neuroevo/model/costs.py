"""What a policy costs: its firing rate, its operations and its memory. docs/study.md defines each figure."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from neuroevo.kernels import cell
from neuroevo.model import parameters, precision, trimming
from neuroevo.model.net import Activity
from neuroevo.model.network import Network, layers, max_delays
from neuroevo.model.parameters import Parameter, Role
from neuroevo.model.policy import Policy

WORD = 4  # bytes of a float32
Needed = tuple[np.ndarray, ...]  # for each hidden layer, `[N]` booleans: the neurons that count


class Tally(NamedTuple):
    """An `Activity`, summed over its episodes or examples."""

    steps: Array
    input_events: Array  # [rows of the first layer's weights]: the spikes or values that were not zero
    input_samples: Array  # [inputs]: the finite values, zero or not
    boolean_input: Array  # above zero if the inputs were boolean
    spikes: tuple[Array, ...]  # for each layer, [N]


class Costs(NamedTuple):
    """NeuroBench's figures. All are of the network that an export holds, without neurons that nothing depends on."""

    footprint: int  # bytes of parameters and state
    connection_sparsity: float
    dense_operations: int  # like the next two, for one step
    effective_acs: float | None = None  # the last three need the task's activity
    effective_macs: float | None = None
    activation_sparsity: float | None = None


class _Matrix(NamedTuple):
    row: Parameter
    size: int  # its weights between the neurons that count
    fan_out: np.ndarray  # for each source, how many of those are not zero


def tally(activity: Activity) -> Tally:
    each = activity.input_events, activity.inputs.samples, activity.counts
    events, samples, spikes = jax.tree.map(lambda x: x.reshape(-1, x.shape[-1]).sum(0), each)
    return Tally(activity.steps.sum(), events, samples, activity.inputs.spikes.max(), spikes)


def firing_rate(policy: Policy, total: Tally, needed: Needed | None = None) -> float:
    """Spikes per neuron per tick, of all neurons or of the `needed` ones."""
    spikes = [np.asarray(x)[kept] for x, kept in zip(total.spikes, needed or _all_neurons(policy), strict=True)]
    ticks = max(float(total.steps), 1.0) * policy.network.ticks
    return float(sum(x.sum() for x in spikes)) / (ticks * max(sum(map(len, spikes)), 1))


def synaptic_operations(policy: Policy, total: Tally) -> float:
    """The operations of a step in the whole network, where an analog input counts also when it is zero."""
    is_analog = policy.network.encoder == "current" and not total.boolean_input
    sensed = total.input_samples if is_analog else total.input_events
    return _operations(list(_matrices(policy, _all_neurons(policy))), sensed, total)


def measure(policy: Policy, total: Tally | None) -> Costs:
    network, needed = policy.network, trimming.needed(policy)
    matrices = list(_matrices(policy, needed))
    weight_bytes = sum(_weight_bytes(network, matrix) for matrix in matrices)
    synapses = sum(int(matrix.fan_out.sum()) for matrix in matrices)
    costs = Costs(
        footprint=weight_bytes + WORD * _other_numbers(policy, needed) + _delay_bytes(policy, needed),
        connection_sparsity=1 - synapses / max(sum(matrix.size for matrix in matrices), 1),
        dense_operations=sum(matrix.size * _uses_a_step(network, matrix) for matrix in matrices),
    )
    if total is None:
        return costs

    def carries_spikes(matrix: _Matrix) -> bool:
        if matrix.row.source is not None:
            return _spikes(network, matrix.row.source)
        return network.encoder != "current" or bool(total.boolean_input)

    sensed = np.asarray(total.input_events)
    if network.encoder == "current":
        sensed = np.where(policy.scale == 0, 0, sensed) * _input_uses(network)
    return costs._replace(
        effective_acs=_operations([x for x in matrices if carries_spikes(x)], sensed, total),
        effective_macs=_operations([x for x in matrices if not carries_spikes(x)], sensed, total),
        activation_sparsity=1 - firing_rate(policy, total, needed),
    )


def _operations(matrices: list[_Matrix], sensed: Array | np.ndarray, total: Tally) -> float:
    """For one step: the pairs of a value and a nonzero weight that it meets. `sensed` counts each input's values."""
    sent = [sensed if matrix.row.source is None else total.spikes[matrix.row.source] for matrix in matrices]
    pairs = sum(float(np.asarray(x, float) @ matrix.fan_out) for x, matrix in zip(sent, matrices, strict=True))
    return pairs / max(float(total.steps), 1.0)


def _all_neurons(policy: Policy) -> Needed:
    return tuple(np.ones(size, bool) for size in policy.network.hidden)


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
