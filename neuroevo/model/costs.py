"""What a policy costs: its firing rate, its operations and its memory. docs/study.md defines each figure."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from neuroevo.kernels import cell
from neuroevo.model import parameters, precision, trimming
from neuroevo.model.decoding import Decoding
from neuroevo.model.net import Activity
from neuroevo.model.network import Network, layers, max_delays, plastic_matrices, rule_of
from neuroevo.model.parameters import Parameter, Role
from neuroevo.model.policy import Policy

WORD = 4  # bytes of a float32
Needed = tuple[Any, ...]  # for each hidden layer, `[N]` booleans: the neurons that count
Count = Any  # a number of NumPy's, or of JAX's inside a compiled generation. The code here suits both


class Candidate(NamedTuple):
    """What costs need of a policy. Its arrays may be traced."""

    network: Network
    params: Mapping[str, Array]
    scale: Array
    decoding: Decoding
    inputs: int
    outputs: int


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
    size: Count  # its weights between the neurons that count
    fan_out: Count  # for each source, how many of those are not zero


def tally(activity: Activity) -> Tally:
    each = activity.input_events, activity.inputs.samples, activity.counts
    events, samples, spikes = jax.tree.map(lambda x: x.reshape(-1, x.shape[-1]).sum(0), each)
    return Tally(activity.steps.sum(), events, samples, activity.inputs.spikes.max(), spikes)


def firing_rate(policy: Policy, total: Tally) -> float:
    """Spikes per neuron per tick."""
    return float(_firing_rate(policy, _precise(total), _all_neurons(policy)))


def synaptic_operations(policy: Policy, total: Tally) -> float:
    """The operations of a step in the whole network, where an analog input counts also when it is zero."""
    return float(_synaptic_operations(policy, _precise(total)))


def measure(policy: Policy, total: Tally | None) -> Costs:
    found = figures(policy, trimming.needed(policy), total and _precise(total))
    whole = {"footprint", "dense_operations"}
    return Costs(**{name: (int if name in whole else float)(found[name]) for name in Costs._fields if name in found})  # type: ignore[arg-type]


def figures(policy: Policy | Candidate, needed: Needed, total: Tally | None) -> dict[str, Count]:
    """Every cost, by its name in result.json. Without `total`, only those of the network's size."""
    network, matrices = policy.network, list(_matrices(policy, needed))
    weight_bytes = sum(_weight_bytes(network, matrix) for matrix in matrices)
    synapses = sum(matrix.fan_out.sum() for matrix in matrices)
    found = {
        "synapses": synapses,
        "footprint": weight_bytes + WORD * _other_numbers(policy, needed) + _delay_bytes(policy, needed),
        "connection_sparsity": 1 - synapses / _at_least_one(sum(matrix.size for matrix in matrices)),
        "dense_operations": sum(matrix.size * _uses_a_step(network, matrix) for matrix in matrices) + _updates(policy),
    }
    if total is None:
        return found

    def carries_spikes(matrix: _Matrix) -> Count:
        if matrix.row.source is not None:
            return _spikes(network, matrix.row.source)
        return (network.encoder != "current") | (total.boolean_input > 0)

    sensed = total.input_events
    if network.encoder == "current":
        sensed = sensed * (policy.scale != 0) * _input_uses(network)
    each = [(_operations(matrix, sensed, total), carries_spikes(matrix)) for matrix in matrices]
    return found | {
        "effective_acs": sum(operations * is_binary for operations, is_binary in each),
        "effective_macs": sum(operations * (1 - is_binary) for operations, is_binary in each) + _updates(policy),
        "activation_sparsity": 1 - _firing_rate(policy, total, needed),
        "firing_rate": _firing_rate(policy, total, _all_neurons(policy)),
        "synaptic_operations": _synaptic_operations(policy, total),
    }


def _precise(total: Tally) -> Tally:
    return jax.tree.map(lambda x: np.asarray(x, float), total)


def _at_least_one(count: Count) -> Count:
    return count + (count == 0)


def _firing_rate(policy: Policy | Candidate, total: Tally, needed: Needed) -> Count:
    spikes = sum((x * kept).sum() for x, kept in zip(total.spikes, needed, strict=True))
    neurons = sum(kept.sum() for kept in needed)
    return spikes / (_at_least_one(total.steps) * policy.network.ticks * _at_least_one(neurons))


def _synaptic_operations(policy: Policy | Candidate, total: Tally) -> Count:
    sensed = total.input_events
    if policy.network.encoder == "current":
        is_analog = total.boolean_input <= 0
        sensed = total.input_samples * is_analog + sensed * ~is_analog
    matrices = _matrices(policy, _all_neurons(policy))
    return sum(_operations(matrix, sensed, total) for matrix in matrices) + _updates(policy)


def _plastic_synapses(policy: Policy | Candidate) -> int:
    return sum(policy.params[name].size for name in plastic_matrices(policy.network).values())


def _updates(policy: Policy | Candidate) -> int:
    """What plasticity adds to a step: one operation for each synapse, and one for each weight of a modulator."""
    modulators = sum(x.size for name, x in policy.params.items() if name.endswith(parameters.MODULATOR))
    return _plastic_synapses(policy) + modulators


def _operations(matrix: _Matrix, sensed: Count, total: Tally) -> Count:
    """For one step: the pairs of a value and a nonzero weight that it meets. `sensed` counts each input's values."""
    sent = sensed if matrix.row.source is None else total.spikes[matrix.row.source]
    return (sent * matrix.fan_out).sum() / _at_least_one(total.steps)


def _all_neurons(policy: Policy | Candidate) -> Needed:
    return tuple(np.ones(size, bool) for size in policy.network.hidden)


def _matrices(policy: Policy | Candidate, needed: Needed) -> Iterator[_Matrix]:
    for row in parameters.weight_rows(policy.network, policy.inputs, policy.outputs):
        present = (policy.params[row.name] != 0) | (row.name in plastic_matrices(policy.network).values())
        targets = np.ones(policy.outputs, bool) if row.layer is None else needed[row.layer]
        if present.ndim == 1:  # each neuron feeds only itself
            yield _Matrix(row, targets.sum(), present & targets)
        else:
            sources = len(present) if row.source is None else needed[row.source].sum()
            yield _Matrix(row, sources * targets.sum(), (present & targets).sum(1))


def _uses_a_step(network: Network, matrix: _Matrix) -> int:
    return _input_uses(network) if matrix.row.source is None and network.encoder == "current" else network.ticks


def _input_uses(network: Network) -> int:
    """An input that is not encoded is held through a step's ticks. It meets its weights once, unless it is delayed."""
    return network.ticks if max_delays(network)[0] else 1


def _spikes(network: Network, layer: int) -> bool:
    return cell.trace(layers(network)[layer].neuron, network.dt).binary


def _bytes(bits: Count) -> Count:
    return (bits + 7) // 8


def _weight_bytes(network: Network, matrix: _Matrix) -> Count:
    if precision.is_integer(network.precision):  # packed, with a scale
        return _bytes(matrix.size * precision.BITS[network.precision]) + WORD
    is_half = network.precision == "bfloat16" and len(matrix.row.shape) == 2
    return matrix.size * (WORD // 2 if is_half else WORD)


def _other_numbers(policy: Policy | Candidate, needed: Needed) -> Count:
    """The parameters that are no weights or delays, the inputs' shift and scale, and the state."""
    network = policy.network
    count = policy.inputs * (3 if network.encoder == "delta" else 2) + policy.outputs
    for row in parameters.table(network, policy.inputs, policy.outputs).values():
        if row.role is Role.RULE:
            count += row.size
        elif row.role not in (Role.WEIGHT, Role.DELAY):
            count += policy.outputs if row.layer is None else needed[row.layer].sum()
    for layer, neurons in zip(layers(network), needed, strict=True):
        count += neurons.sum() * (len(layer.neuron.state) + (layer.recurrence != "none"))
    rule = rule_of(network)
    return count + (len(rule.state) * _plastic_synapses(policy) if rule else 0)


def _delay_bytes(policy: Policy | Candidate, needed: Needed) -> Count:
    """A byte for each delay, and the lines: a bit for each spike that can be under way, or a word for each value."""
    network = policy.network
    of_inputs, *of_layers = max_delays(network)
    is_held = network.encoder == "current"
    length = math.ceil(of_inputs / network.ticks) if is_held else of_inputs
    lines = [(len(policy.params["layer0.input"]), length, not is_held or bool(policy.decoding.spikes))]
    lines += [(needed[i].sum(), ticks, _spikes(network, i)) for i, ticks in enumerate(of_layers)]
    return sum(
        width + _bytes(width * length * (1 if binary else 8 * WORD)) for width, length, binary in lines if length
    )
