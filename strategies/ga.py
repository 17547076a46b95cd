"""Truncation selection as in Such et al. 2017, "Deep neuroevolution", with uniform crossover."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

import neuroevo as ne

Genome = dict[str, Array]


class State(NamedTuple):
    elite: Genome  # with a leading axis, the best first
    generation: Array


class Child(NamedTuple):
    """All that is needed to make a candidate. Only those that are selected are ever stored."""

    mother: Array
    father: Array
    sigma: Array
    key: Array


def ga(
    *,
    population: int = 128,
    elite_ratio: float = 0.125,
    crossover: bool = True,
    sigma: float = 0.2,
    sigma_decay: float = 0.25,
    weight_decay: float = 0.0,
    horizon: int = 1000,
) -> ne.Strategy:
    """A genetic algorithm that keeps its elite, and scores it anew in each generation.

    Args:
        population: candidates in a generation, the elite among them.
        elite_ratio: the share of the population that survives unchanged and has children.
        crossover: a child takes each gene from one of two parents.
        sigma: the deviation of mutations at the start.
        sigma_decay: the share of sigma that is left at the horizon.
        weight_decay: a child's genes shrink by this times sigma.
        horizon: the generations that the cosine schedule spans (those of the run).
    """
    if not 2 <= population <= 2**24:
        raise ne.UsageError(f"strategy.population must be from 2 to {2**24:,}, but is {population}.")
    if not 0 < elite_ratio < 1:
        raise ne.UsageError(f"strategy.elite_ratio must lie between 0 and 1, but is {elite_ratio}.")
    if not 0 <= weight_decay < float("inf"):
        raise ne.UsageError(f"strategy.weight_decay must be a finite number of at least 0, but is {weight_decay}.")
    survivors = max(1, int(elite_ratio * population))
    sigma_at = ne.schedule(sigma, sigma_decay, horizon, name="sigma")

    def init(key: Array, genome: Genome) -> State:
        return State(jax.tree.map(lambda x: jnp.broadcast_to(x, (survivors, *x.shape)), genome), jnp.int32(0))

    def ask(key: Array, state: State) -> tuple[Child, State]:
        keys, place = jax.random.split(key, population + 1), jnp.arange(population, dtype=jnp.int32)
        kept = place < survivors  # an elite member is its own child, without mutation
        drawn = jax.random.randint(keys[0], (2, population), 0, survivors, jnp.int32)
        mother, father = jnp.where(kept[None], place[None], drawn)
        return Child(mother, father, jnp.where(kept, 0.0, sigma_at(state.generation)), keys[1:]), state

    def decode(state: State, child: Child) -> Genome:
        genome, start = {}, 0
        for name, parents in sorted(state.elite.items()):
            genes = parents[child.mother]
            if crossover:
                coin = ne.normal(child.key, genes.shape, start=start + genes.size) > 0
                genes = jnp.where(coin, genes, parents[child.father])
            genome[name] = genes + child.sigma * (ne.normal(child.key, genes.shape, start=start) - weight_decay * genes)
            start += 2 * genes.size
        return genome

    def tell(key: Array, state: State, children: Child, fitness: Array) -> State:
        best = jnp.argsort(-fitness, stable=True)[:survivors]  # the elite comes first, so it wins ties
        elite = jax.vmap(decode, (None, 0))(state, jax.tree.map(lambda x: x[best], children))
        return State(elite, state.generation + 1)

    def mean(state: State) -> Genome:
        return jax.tree.map(lambda x: x.mean(0), state.elite)

    return ne.Strategy(init, ask, tell, mean, decode=decode, metrics=lambda s: {"sigma": sigma_at(s.generation - 1)})
