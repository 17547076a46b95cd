"""The space that strategies search: every parameter at unit scale, so that one sigma serves all of them."""

import math
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from neuroevo.base import noise
from neuroevo.base.errors import UsageError, check_choice
from neuroevo.kernels.layer import LowRank
from neuroevo.model.inputs import spike_density
from neuroevo.model.network import NEURON_SETTINGS, Network, layers, parameter_shapes

Params = dict[str, Any]

USUAL_RATE = 0.1  # the firing rate that weight scales expect of a layer
RECURRENT_GAIN, BIAS_GAIN = 0.3, 0.4  # against the input's
LOG_STEP = 0.5  # one unit of a positive parameter's gene multiplies it by exp(LOG_STEP)


class Gene(NamedTuple):
    """A parameter is `centre + scale * gene`, or `centre * exp(scale * gene)` if it must stay positive."""

    shape: tuple[int, ...]
    scale: float
    centre: float = 0.0
    positive: bool = False
    synapses: int | None = None  # how many entries exist, where some do not
    bounded: bool = False  # it is `tanh(scale * gene)` instead


class Frame(NamedTuple):
    """What a run holds fixed."""

    frozen: Params
    slots: dict[str, Array]  # for each entry of a sparse matrix its gene's index, or one past the last if absent


class Coding:
    """Maps genomes to named parameters in physical units, and back."""

    def __init__(self, network: Network, inputs: int, outputs: int) -> None:
        self.network = network
        shapes = parameter_shapes(network, inputs, outputs)
        self.masks = _read_masks(network.mask, shapes)
        self.genes = self._genes(shapes)
        groups = {name: _groups(name) for name in self.genes}
        if not network.evolve:
            raise UsageError("network.evolve is empty. Name what should evolve, such as: weights bias.")
        for group in network.evolve:
            check_choice("network.evolve group", group, sorted({"recurrent", *NEURON_SETTINGS}.union(*groups.values())))
        self.evolving = [
            name
            for name, gene in self.genes.items()
            if groups[name] & set(network.evolve) and gene.synapses != 0 and (gene.centre or not gene.positive)
        ]
        self.size = sum(self.genes[name].synapses or math.prod(shapes[name]) for name in self.evolving)
        if not self.size:
            raise UsageError(
                f"this network has no parameters in network.evolve = {list(network.evolve)}. Add: weights."
            )

    def _genes(self, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Gene]:
        network, genes = self.network, {}

        def weights(name: str, current: float, activity: float, density: float = 1.0) -> None:
            """Scales a matrix so that standard normal genes give a current with this standard deviation."""
            shape, count = shapes[name], None
            if name in self.masks:
                count = int(self.masks[name].sum())
            elif density < 1 and len(shape) == 2:
                count = max(1, round(density * math.prod(shape)))
            fan_in = max((math.prod(shape) if count is None else count) / shape[-1], 1)
            genes[name] = Gene(shape, current / math.sqrt(fan_in * activity), synapses=count)

        activity = spike_density(network.encoder, network.ticks)
        for i, layer in enumerate(layers(network)):
            # The white-noise current that spreads a leaky membrane by one threshold.
            leak = (
                math.sqrt(-math.expm1(-2 * network.dt / layer.params["tau"])) if layer.params.get("tau", 0) > 0 else 0.5
            )
            current = network.gain * leak * (abs(layer.params.get("threshold", 1.0)) or 1.0)
            weights(f"layer{i}.input", current, activity, layer.density)
            activity = USUAL_RATE
            if layer.recurrence != "none" and "threshold" in layer.params:
                weights(f"layer{i}.recurrent", RECURRENT_GAIN * current, activity, layer.density)
            elif layer.recurrence != "none":  # with no spike to cap its output, a loop gain above 1 would overflow
                weights(f"layer{i}.recurrent", 0.5, 1.0, layer.density)
                genes[f"layer{i}.recurrent"] = genes[f"layer{i}.recurrent"]._replace(bounded=layer.recurrence == "self")
            genes[f"layer{i}.bias"] = Gene((layer.size,), BIAS_GAIN * current)
            for name, value in layer.params.items():
                genes[f"layer{i}.{name}"] = Gene((layer.size,), LOG_STEP * (-min(value, 0) or 1), value, value > 0)
        current = network.readout_gain * (-math.expm1(-network.dt / network.readout_tau) if network.readout_tau else 1)
        weights("readout.weight", current, activity)
        genes["readout.bias"] = Gene(shapes["readout.bias"], BIAS_GAIN * current)
        genes["readout.tau"] = Gene(shapes["readout.tau"], LOG_STEP, network.readout_tau, True)
        genes["readout.offset"] = Gene(shapes["readout.offset"], 1.0)
        return genes

    def fresh(self, key: Array) -> Params:
        """Random hidden weights, and a readout of zeros if it evolves."""
        params, start = {}, 0
        for name, gene in self.genes.items():
            z = noise.normal(key, gene.shape, start=start)
            start += z.size
            part = name.partition(".")[2]
            if name.startswith("readout"):
                z *= part == "weight" and name not in self.evolving
            elif part.startswith("tau") and gene.positive:
                z = jax.lax.erf(z / math.sqrt(2)) * math.log(self.network.tau_spread) / gene.scale
            elif part not in ("input", "recurrent", "bias"):
                z = jnp.zeros_like(z)
            if gene.synapses is not None and name not in self.masks:
                order = jax.random.permutation(jax.random.fold_in(key, start), z.size)
                z = jnp.where(order.reshape(gene.shape) < gene.synapses, z, 0.0)
            params[name] = _express(gene, z)
        return params

    def encode(self, params: Mapping[str, Any]) -> tuple[Params, Frame]:
        """The genome of these parameters. Under a density, the strongest synapses are the ones that exist."""
        genome, frame = {}, Frame({}, {})
        for name, gene in self.genes.items():
            value = jnp.asarray(params[name], jnp.float32)
            if gene.synapses is not None:
                places = jax.lax.top_k(jnp.abs(self.masks.get(name, value) * 1.0).ravel(), gene.synapses)[1]
                slots = (
                    jnp.full(value.size, gene.synapses).at[places].set(jnp.arange(gene.synapses)).reshape(gene.shape)
                )
                value = jnp.where(slots < gene.synapses, value, 0.0)
            if name not in self.evolving:
                frame.frozen[name] = value
                continue
            if gene.synapses is not None:
                frame.slots[name], value = slots, value.ravel()[places]
            if gene.bounded:
                value = jnp.arctanh(jnp.clip(value, -0.9999, 0.9999))
            genome[name] = (jnp.log(value / gene.centre) if gene.positive else value - gene.centre) / gene.scale
        return genome, frame

    def decode(self, genome: Mapping[str, Any], frame: Frame) -> Params:
        params = dict(frame.frozen)
        for name in self.evolving:
            gene, value = self.genes[name], genome[name]
            if isinstance(value, LowRank):
                params[name] = LowRank(value.base * gene.scale, value.left, value.right * gene.scale)
            else:
                params[name] = _express(
                    gene, jnp.append(value, 0.0)[frame.slots[name]] if name in frame.slots else value
                )
        return params


def _express(gene: Gene, value: Array) -> Array:
    if gene.bounded:
        return jnp.tanh(gene.scale * value)
    if gene.positive:
        return gene.centre * jnp.exp(gene.scale * value)
    return gene.scale * value + gene.centre if gene.centre else gene.scale * value


def _groups(name: str) -> set[str]:
    """The words in `network.evolve` that select a parameter."""
    if name == "readout.offset":  # calibration sets it
        return set()
    owner, _, part = name.partition(".")
    groups = {name, "weights"} if part in ("input", "recurrent", "weight") else {name}
    if owner == "readout":
        return groups | {"weight": {"readout"}, "bias": {"readout", "bias"}}.get(part, set())
    return groups | {part}


def _read_masks(mask: Any, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, np.ndarray]:
    if isinstance(mask, str | Path):
        try:
            with np.load(mask, allow_pickle=False) as file:
                mask = dict(file)
        except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
            raise UsageError(f"cannot read network.mask {mask}: {error}. Save it with numpy.savez.") from None
    masks = {name: np.asarray(value) != 0 for name, value in (mask or {}).items()}
    for name, value in masks.items():
        check_choice("weight in network.mask", name, [name for name, shape in shapes.items() if len(shape) == 2])
        if value.shape != shapes[name]:
            raise UsageError(f"the mask of {name} must be [pre, post] = {list(shapes[name])}, not {list(value.shape)}.")
    return masks
