"""Genomes as the flat vectors that evosax works on."""

import itertools
import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from neuroevo.search.strategy import Genome


@jax.tree_util.register_static
@dataclass(frozen=True)
class Layout:
    """Where each parameter lies in the vector. It holds no arrays, so it can sit in a strategy's state."""

    shapes: tuple[tuple[str, tuple[int, ...]], ...]

    @classmethod
    def of(cls, genome: Genome) -> "Layout":
        return cls(tuple((name, genome[name].shape) for name in sorted(genome)))

    @property
    def size(self) -> int:
        return sum(math.prod(shape) for _, shape in self.shapes)

    def places(self) -> list[tuple[str, tuple[int, ...], int]]:
        """Each parameter's name, shape and start."""
        starts = itertools.accumulate((math.prod(shape) for _, shape in self.shapes), initial=0)
        return [(name, shape, start) for (name, shape), start in zip(self.shapes, starts, strict=False)]

    def flatten(self, genome: Genome) -> Array:
        return jnp.concatenate([genome[name].ravel() for name, _ in self.shapes])

    def unflatten(self, vector: Array) -> Genome:
        return {name: vector[start : start + math.prod(shape)].reshape(shape) for name, shape, start in self.places()}
