"""The space that strategies search: every parameter at unit scale, so that one sigma serves all of them."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from neuroevo.base import noise
from neuroevo.base.errors import UsageError, check_choice
from neuroevo.kernels.layer import LowRank
from neuroevo.model import parameters
from neuroevo.model.network import NEURON_SETTINGS, Network
from neuroevo.model.parameters import Map, Parameter, Params, Role, formed

Genome = dict[str, Array]  # the genes of each parameter that evolves: in its shape, or a vector if it is sparse


class Frame(NamedTuple):
    """What a search holds fixed."""

    frozen: dict[str, Array]  # the parameters that do not evolve
    slots: dict[str, Array]  # for each entry of a sparse matrix its gene's index, or one past the last if absent
    kept: dict[str, Array]  # where a run prunes: for each matrix, which of its synapses are left


class Coding:
    """Maps genomes to named parameters in physical units, and back.

    Attributes:
        genes: the parameter table.
        evolving: the names of the parameters that are in the genome.
        size: the number of genes.
    """

    def __init__(self, network: Network, inputs: int, outputs: int) -> None:
        self.network = network
        self.masks = parameters.read_masks(network, inputs, outputs)
        self.genes = parameters.table(network, inputs, outputs, self.masks)
        self.evolving = _evolving(network, self.genes)
        self.size = sum(self.genes[name].size for name in self.evolving)

    def fresh(self, key: Array) -> dict[str, Array]:
        """The parameters of a new network: random hidden weights, and a readout of zeros if it evolves."""
        params, drawn = {}, 0
        for name, row in self.genes.items():
            genes = self._first_genes(row, noise.normal(key, row.shape, start=drawn))
            drawn += genes.size
            if row.synapses is not None and name not in self.masks:
                order = jax.random.permutation(jax.random.fold_in(key, drawn), genes.size)
                genes = jnp.where(order.reshape(row.shape) < row.synapses, genes, 0.0)
            params[name] = row.value(genes)
        return params

    def _first_genes(self, row: Parameter, normal: Array) -> Array:
        if row.layer is None:
            is_random = row.role is Role.WEIGHT and row.name not in self.evolving
            return normal if is_random else normal * 0.0
        if row.role in (Role.WEIGHT, Role.BIAS) or row.part == parameters.MODULATOR:
            return normal
        uniform = jax.lax.erf(normal / math.sqrt(2))  # in -1..1
        if row.role is Role.TIME_CONSTANT and row.map is Map.POSITIVE:
            return uniform * math.log(self.network.tau_spread) / row.scale
        if row.role is Role.DELAY:
            return uniform * (row.most + 1) / 2 / row.scale
        return jnp.zeros_like(normal)

    def encode(self, params: Mapping[str, ArrayLike], *, prunable: bool = False) -> tuple[Genome, Frame]:
        """The genome of these parameters. Under a density, the strongest synapses are the ones that exist."""
        genome, frame = {}, Frame({}, {}, {})
        for name, row in self.genes.items():
            value = jnp.asarray(params[name], jnp.float32)
            if row.synapses is not None:
                strength = jnp.abs(jnp.asarray(self.masks.get(name, value), jnp.float32))
                places = jax.lax.top_k(strength.ravel(), row.synapses)[1]
                slots = jnp.full(value.size, row.synapses, jnp.int32)
                slots = slots.at[places].set(jnp.arange(row.synapses, dtype=jnp.int32)).reshape(row.shape)
                value = jnp.where(slots < row.synapses, value, 0.0)
            if prunable and row.role is Role.WEIGHT:
                frame.kept[name] = jnp.ones(row.shape, bool) if row.synapses is None else slots < row.synapses
            if name not in self.evolving:
                frame.frozen[name] = value
            elif row.synapses is None:
                genome[name] = row.gene(value)
            else:
                genome[name], frame.slots[name] = row.gene(value.ravel()[places]), slots
        return genome, frame

    def decode(self, genome: Mapping[str, Array | LowRank], frame: Frame) -> Params:
        """All parameters, in float32. Weights whose genes are `LowRank` stay so, unless they are pruned."""
        params: Params = dict(frame.frozen)
        for name in self.evolving:
            row, genes = self.genes[name], jax.tree.map(lambda x: jnp.asarray(x, jnp.float32), genome[name])
            if isinstance(genes, LowRank) and row.role is Role.WEIGHT:
                assert isinstance(genes.base, Array)  # only `build` rounds
                params[name] = LowRank(genes.base * row.scale, genes.left, genes.right * row.scale)
            elif name in frame.slots:
                params[name] = row.value(jnp.append(formed(genes), 0.0)[frame.slots[name]])
            else:
                params[name] = row.value(formed(genes))
        for name, kept in frame.kept.items():
            params[name] = jnp.where(kept, formed(params[name]), 0.0)
        return params


def _evolving(network: Network, table: Mapping[str, Parameter]) -> list[str]:
    """The names of the parameters that `network.evolve` selects, and that have room to change."""
    if not network.evolve:
        raise UsageError("network.evolve is empty. Name what should evolve, such as: weights bias.")
    words = {name: {name, *row.groups} for name, row in table.items() if row.role is not Role.OFFSET}
    known = sorted({"recurrent", "plasticity", *NEURON_SETTINGS}.union(*words.values()))
    if "delay" in network.evolve and "delay" not in known:
        raise UsageError("network.evolve has delay, but this network has no delays. Set network.max_delay, in ticks.")
    for word in network.evolve:
        check_choice("network.evolve group", word, known)

    def can_change(row: Parameter) -> bool:
        stuck_at_zero = row.map is Map.POSITIVE and row.default == 0
        return row.size > 0 and not stuck_at_zero

    names = [name for name in words if words[name] & set(network.evolve) and can_change(table[name])]
    if not names:
        raise UsageError(f"this network has no parameters in network.evolve = {list(network.evolve)}. Add: weights.")
    return names
