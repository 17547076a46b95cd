"""A genome in which synapses and neurons can vanish, for a search that weighs a network's size.

Each synapse and each hidden neuron has one more gene, its gate. It exists as long as that is over `SHUT`. A neuron that
is gone has no synapses and no bias, so it is silent, and exports and costs leave it out.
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

SHUT = -0.75  # gates start at zero. Few mutations reach this far, so a fresh network learns as a plain one does


class ThinningCoding(Coding):
    def __init__(self, network: Network, inputs: int, outputs: int) -> None:
        super().__init__(network, inputs, outputs)
        self._weights = [name for name in self.evolving if self.genes[name].role is Role.WEIGHT]
        self.size += sum(network.hidden) + sum(self.genes[name].size for name in self._weights)

    def encode(self, params: Mapping[str, ArrayLike], *, prunable: bool = False) -> tuple[Genome, Frame]:
        """A weight of zero starts as absent, but not in a matrix of zeros such as a fresh readout."""
        genome, frame = super().encode(params, prunable=prunable)
        for name in self._weights:
            genome[f"{name}.gate"] = ((genome[name] == 0) & genome[name].any()) * np.float32(2 * SHUT)
        neurons = {name_of(i, "gate"): jnp.zeros(size, np.float32) for i, size in enumerate(self.network.hidden)}
        return genome | neurons, frame

    def decode(self, genome: Mapping[str, Array | LowRank], frame: Frame) -> Params:
        def gated(values: Array | LowRank, gate: Array | LowRank) -> Array:
            return jnp.where(formed(gate) > SHUT, formed(values), 0.0)

        weights = {name: gated(genome[name], genome[f"{name}.gate"]) for name in self._weights}
        params = super().decode({**genome, **weights}, frame)
        for name, row in self.genes.items():
            if row.role in (Role.WEIGHT, Role.BIAS) and row.layer is not None:
                params[name] = gated(params[name], genome[name_of(row.layer, "gate")])
            if row.role is Role.WEIGHT and row.source is not None and len(row.shape) == 2:
                params[name] = gated(params[name], formed(genome[name_of(row.source, "gate")])[:, None])
        return params
