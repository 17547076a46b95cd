"""Deb et al. 2002, "A fast and elitist multiobjective genetic algorithm: NSGA-II"."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

import neuroevo as ne

Genome = dict[str, Array]
CLOSENESS = 15  # of a child to its parents: the index of the simulated binary crossover


class Child(NamedTuple):
    """All that is needed to make a candidate. A parent is its own child, and `changes` nothing."""

    mother: Array
    father: Array
    changes: Array
    key: Array


def nsga2(*, population: int = 128, sigma: float = 0.4, mutation: float = 0.05, crossover: bool = True) -> ne.Strategy:
    """NSGA-II, for --objectives. Parents are scored anew beside their children, so no lucky score lasts.

    Args:
        population: candidates in a generation: half of them parents, and half their children.
        sigma: the deviation of mutations.
        mutation: the share of a child's genes that mutate.
        crossover: half of a child's genes come from a simulated binary crossover with a second parent.
    """
    if not 4 <= population <= 2**13:
        raise ne.UsageError(f"strategy.population must be from 4 to {2**13:,} for nsga2, but is {population}.")
    if not (0 < sigma < float("inf") and 0 < mutation <= 1):
        raise ne.UsageError("strategy.sigma must be above 0, and strategy.mutation above 0 and at most 1.")
    survivors = population // 2

    def init(key: Array, genome: Genome) -> Genome:
        """The state is the parents, with the best first."""
        return {name: jnp.broadcast_to(x, (survivors, *x.shape)) for name, x in genome.items()}

    def ask(key: Array, parents: Genome) -> tuple[Child, Genome]:
        keys, place = jax.random.split(key, population + 1), jnp.arange(population, dtype=jnp.int32)
        winners = jax.random.randint(keys[0], (2, 2, population), 0, survivors, jnp.int32).min(0)  # of two each
        mother, father = jnp.where(place < survivors, place, winners)
        return Child(mother, father, place >= survivors, keys[1:]), parents

    def decode(parents: Genome, child: Child) -> Genome:
        genome, start = {}, 0
        for name, genes in sorted(parents.items()):
            own, other = genes[child.mother], genes[child.father]
            step, chance, mix = ne.normal(child.key, (3, *own.shape), start=start)
            changed = _crossed(own, other, mix) if crossover else own
            changed += jnp.where(chance < jax.scipy.special.ndtri(mutation), sigma * step, 0.0)
            genome[name] = jnp.where(child.changes, changed, own)
            start += 3 * own.size
        return genome

    def tell(key: Array, parents: Genome, children: Child, fitness: Array, columns: Any) -> Genome:
        best = columns.ranking[:survivors]
        return jax.vmap(decode, (None, 0))(parents, jax.tree.map(lambda x: x[best], children))

    def mean(parents: Genome) -> Genome:
        return {name: x[0] for name, x in parents.items()}

    return ne.Strategy(init, ask, tell, mean, decode=decode, members=lambda parents: parents)


def _crossed(own: Array, other: Array, normal: Array) -> Array:
    """Where `normal` is above zero, a gene near the other parent's. Its size gives the distance."""
    u = jnp.minimum(jax.lax.erf(jnp.abs(normal) / 2**0.5), 0.9999)  # uniform
    spread = jnp.where(u <= 0.5, 2 * u, 1 / (2 - 2 * u)) ** (1 / (CLOSENESS + 1))
    return jnp.where(normal > 0, (own + other + spread * (other - own)) / 2, own)
