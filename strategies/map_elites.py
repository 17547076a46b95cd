"""Mouret and Clune 2015, "Illuminating search spaces by mapping elites"."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

import neuroevo as ne

Genome = dict[str, Array]


class State(NamedTuple):
    elites: Genome  # [cells, ...]
    fitness: Array  # [cells], and -inf where a cell is empty


class Child(NamedTuple):
    """All that is needed to make a candidate."""

    mother: Array
    father: Array
    along: Array  # the share of the way from the mother to the father
    key: Array


def map_elites(*, population: int = 128, sigma: float = 0.2, line: float = 0.2, cells: int = 1) -> ne.Strategy:
    """MAP-Elites, for --descriptors. It mutates random elites, and keeps the fittest candidate of each cell.

    Args:
        population: candidates in a generation.
        sigma: the deviation of mutations.
        line: the deviation of a further step towards a second elite (Vassiliades and Mouret 2018).
        cells: how many the run's descriptors have. The run sets it.
    """
    if not 1 <= population <= 2**24:
        raise ne.UsageError(f"strategy.population must be from 1 to {2**24:,}, but is {population}.")
    if not (0 < sigma < float("inf") and 0 <= line < float("inf")):
        raise ne.UsageError("strategy.sigma must be a finite number above 0, and strategy.line one of at least 0.")

    def init(key: Array, genome: Genome) -> State:
        elites = {name: jnp.broadcast_to(x, (cells, *x.shape)) for name, x in genome.items()}
        return State(elites, jnp.full(cells, -jnp.inf, jnp.float32))

    def ask(key: Array, state: State) -> tuple[Child, State]:
        keys, filled = jax.random.split(key, population + 2), jnp.cumsum(state.fitness > -jnp.inf)
        drawn = jax.random.randint(keys[0], (2, population), 0, jnp.maximum(filled[-1], 1))
        mother, father = jnp.minimum(jnp.searchsorted(filled, drawn + 1), cells - 1)
        return Child(mother, father, line * ne.normal(keys[1], (population,)), keys[2:]), state

    def decode(state: State, child: Child) -> Genome:
        genome, start = {}, 0
        for name, elites in sorted(state.elites.items()):
            own, other = elites[child.mother], elites[child.father]
            genome[name] = own + child.along * (other - own) + sigma * ne.normal(child.key, own.shape, start=start)
            start += own.size
        return genome

    def tell(key: Array, state: State, children: Child, fitness: Array, columns: Any) -> State:
        cell, index = columns.cell, jnp.arange(population)  # a failed candidate's cell is beyond the last, and dropped
        best = state.fitness.at[cell].max(fitness, mode="drop")
        wins = fitness == best.at[cell].get(mode="fill", fill_value=jnp.inf)
        last = jnp.full(cells, -1).at[cell].max(jnp.where(wins, index, -1), mode="drop")  # of those that tie
        rows = jnp.where(last.at[cell].get(mode="fill", fill_value=-1) == index, cell, cells)
        genomes = jax.vmap(decode, (None, 0))(state, children)
        return State({name: x.at[rows].set(genomes[name], mode="drop") for name, x in state.elites.items()}, best)

    def mean(state: State) -> Genome:
        return {name: x[state.fitness.argmax()] for name, x in state.elites.items()}

    return ne.Strategy(init, ask, tell, mean, decode=decode, members=lambda state: state.elites)
