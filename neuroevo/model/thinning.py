"""A genome in which synapses and neurons can vanish, for a search that weighs a network's size.

A weight whose gene is near zero is absent. Each hidden neuron has one more gene, and where that is well under zero the
neuron reaches no other, so exports and costs leave it out.
"""

from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from neuroevo.kernels.layer import LowRank
from neuroevo.model.genome import Coding, Frame, Genome
from neuroevo.model.network import Network
from neuroevo.model.parameters import Params, Role, formed, name_of

GAP = 0.5  # in genes. Somewhat more than a mutation, so that what is gone mostly stays so


class ThinningCoding(Coding):
    def __init__(self, network: Network, inputs: int, outputs: int) -> None:
        super().__init__(network, inputs, outputs)
        self._weights = [name for name in self.evolving if self.genes[name].role is Role.WEIGHT]
        self.size += sum(network.hidden)

    def encode(self, params: Mapping[str, ArrayLike], *, prunable: bool = False) -> tuple[Genome, Frame]:
        genome, frame = super().encode(params, prunable=prunable)
        genome |= {name: genome[name] + GAP * jnp.sign(genome[name]) for name in self._weights}
        exists = {name_of(i, "exists"): jnp.zeros(size, np.float32) for i, size in enumerate(self.network.hidden)}
        return genome | exists, frame

    def decode(self, genome: Mapping[str, Array | LowRank], frame: Frame) -> Params:
        weights = {name: formed(genome[name]) for name in self._weights}
        params = super().decode({**genome, **{name: x - x.clip(-GAP, GAP) for name, x in weights.items()}}, frame)
        for name, row in self.genes.items():
            if row.role is Role.WEIGHT and row.source is not None:
                exists = formed(genome[name_of(row.source, "exists")]) > -GAP
                params[name] = jnp.where(exists[:, None] if len(row.shape) == 2 else exists, formed(params[name]), 0.0)
        return params
