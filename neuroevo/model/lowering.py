"""From a network's parameters to the whole numbers of a chip.

Each neuron has a unit of voltage of its own, in which its largest incoming weight is the largest whole number. So what
a neuron becomes depends on no other, and leaving some out changes nothing.
"""

import functools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from neuroevo.kernels.cell import outside_transforms
from neuroevo.kernels.layer import Layer, LowRank, Readout
from neuroevo.model import chip as chips
from neuroevo.model import precision
from neuroevo.model.chip import Chip, Circuit
from neuroevo.model.network import Network, chip_of
from neuroevo.model.parameters import formed, name_of

Values = Mapping[str, ArrayLike | LowRank]

THRESHOLDS = 4  # that a voltage has room for, at least
BIASES = 128  # that an output's voltage has room for, at least: a bias adds up over its time constant


class _Group(NamedTuple):
    """A hidden layer, or the outputs."""

    layer: int | None
    weights: dict[str, Array]  # whole numbers, by the matrix's name
    registers: dict[str, Array]
    unit: Array  # [N]: the voltage that 1 stands for
    weight_unit: Array  # [N]: the weight that 1 stands for


def _chip(network: Network) -> Chip:
    chip = chip_of(network)
    assert chip is not None
    return chip


def _shift(network: Network) -> int:
    """Weights of fewer bits are shifted up, so that thresholds and biases stay as fine as they were."""
    chip = _chip(network)
    return min(chip.weight_shift, chip.weight_bits - precision.BITS[network.precision])


def _spike_size(network: Network, scale: ArrayLike) -> Array:
    """For the first layer's rows: what an input spike counts for. Without an encoder, the normalisation sets that."""
    return jnp.asarray(scale, jnp.float32)[:, None] if network.encoder == "current" else jnp.float32(1)


def _groups(network: Network, params: Values, scale: ArrayLike) -> Iterator[_Group]:
    chip, room = _chip(network), chips.largest(_chip(network)) + 1
    values = {name: formed(value) for name, value in params.items()}
    values["layer0.input"] *= _spike_size(network, scale)
    for layer in (*range(len(network.hidden)), None):
        bias, tau = values[name_of(layer, "bias")], values[name_of(layer, "tau")]
        names = [name_of(layer, part) for part in ("input", "recurrent", "weight") if name_of(layer, part) in values]
        if layer is None:  # outputs are read as voltages: their synapses are the shortest, and thresholds the highest
            tau_synapse, least = jnp.full_like(tau, network.dt), jnp.abs(bias) / max(room // BIASES, 1)
        else:
            tau_synapse, threshold = values[name_of(layer, "tau_synapse")], values[name_of(layer, "threshold")]
            least = threshold / (room // THRESHOLDS)
        gain = 2.0 ** _shift(network) * (1.0 if chip.gain is None else chip.gain(tau_synapse, network.dt))
        peak = jnp.stack([jnp.abs(jnp.atleast_2d(values[name])).max(0) for name in names]).max(0)
        unit = jnp.maximum(peak / (gain * precision.LARGEST[network.precision]), least)
        unit = precision.shortened(unit, unit)
        given: dict[str, ArrayLike] = {
            "threshold": room - 1 if layer is None else jnp.maximum(jnp.round(threshold / unit), 1),
            "bias": jnp.clip(jnp.round(bias / unit), 1 - room, room - 1),
            "most_spikes": chip.output_spikes if layer is None else chip.spikes,
            "tau": tau,
            "tau_synapse": tau_synapse,
        }
        registers = {name: jnp.zeros_like(bias) + value for name, value in given.items()}
        weights = {name: jnp.round(values[name] / (unit * gain)) for name in names}
        yield _Group(layer, weights, registers, unit, unit * gain)


@functools.partial(jax.jit, static_argnums=0)
def circuit(network: Network, params: Values, scale: ArrayLike) -> Circuit:
    """`params` in physical units, and the inputs' `scale`, as the network's chip holds them."""
    groups = list(_groups(network, params, scale))
    sizes = [group.unit.size for group in groups]
    blocks = [[jnp.zeros((rows, columns), jnp.float32) for columns in sizes] for rows in sizes]
    for index, group in enumerate(groups):
        if index:
            part = "weight" if group.layer is None else "input"
            blocks[index - 1][index] = group.weights[name_of(group.layer, part)]
        own = group.weights.get(name_of(group.layer, "recurrent"))
        if own is not None:
            blocks[index][index] = own if own.ndim == 2 else jnp.diag(own)
    first = jnp.pad(groups[0].weights["layer0.input"], ((0, 0), (0, sum(sizes[1:]))))
    registers = {name: jnp.concatenate([group.registers[name] for group in groups]) for name in chips.REGISTERS}
    return Circuit(first, jnp.block(blocks), _shift(network), registers, groups[-1].unit)


@functools.partial(jax.jit, static_argnums=(0, 2))
def as_layer(chip: Chip, circuit: Circuit, dt: float) -> Layer:
    """The whole circuit as one recurrent layer, whose readout picks the outputs' voltages."""
    size, outputs = len(circuit.recurrent), len(circuit.output_scale)
    pick, zeros = np.eye(size, outputs, outputs - size, np.float32), jnp.zeros(outputs, jnp.float32)
    return Layer(
        circuit.input * (1 << circuit.shift),
        circuit.recurrent * (1 << circuit.shift),
        jnp.zeros(size, jnp.float32),
        chips.coefficients(chip, circuit.registers, outputs, dt),
        Readout(jnp.multiply(pick, circuit.output_scale), zeros, zeros),
    )


def rounded(network: Network, params: Mapping[str, np.ndarray], scale: np.ndarray) -> dict[str, np.ndarray]:
    """Weights, biases and thresholds as the chip's whole numbers stand for them. Rounding these changes nothing."""
    with outside_transforms():
        return {name: np.array(value) for name, value in _rounded(network, dict(params), scale).items()}


@functools.partial(jax.jit, static_argnums=0)
def _rounded(network: Network, params: Values, scale: ArrayLike) -> dict[str, Array]:
    found: dict[str, Array] = {}
    for group in _groups(network, params, scale):
        found |= {name: whole * group.weight_unit for name, whole in group.weights.items()}
        for part in ("bias",) if group.layer is None else ("bias", "threshold"):
            found[name_of(group.layer, part)] = group.registers[part] * group.unit
    size = _spike_size(network, scale)
    found["layer0.input"] /= jnp.where(size == 0, 1, size)
    return found


def thresholds(network: Network, params: Values, scale: ArrayLike) -> list[np.ndarray]:
    """For each hidden layer, in the units of its recorded voltages."""
    values = np.asarray(circuit(network, params, scale).registers["threshold"])
    return np.split(values, np.cumsum(network.hidden))[:-1]
