"""Any strategy as a search for a repertoire, in the way of CMA-MAE (Fontaine and Nikolaidis 2023).

Each cell has a threshold, which rises towards the fitness of the candidates that beat it. The strategy is told how far
each candidate is over its cell's threshold. So it first improves, then moves on to cells that are empty or poor. When
it finds no more, it starts again from an elite, most often that of a cell which has had few entrants.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from neuroevo.search.goals import Columns
from neuroevo.search.strategy import Genome, Population, SearchState, Strategy, around, copies, store

RATE = 0.01  # the share of the way to an entrant's fitness that a threshold goes
FADE = 0.2  # the share of the way to a weaker visitor that the bar for replacing an elite goes
LIFE = 100  # the most generations from one start to the next


class Thresholds(NamedTuple):
    """For each cell. A threshold is `floor * unlearnt + learnt`, so that the floor need not be known beforehand."""

    unlearnt: Array
    learnt: Array

    def over(self, floor: Array | float) -> Array:
        return floor * self.unlearnt + self.learnt

    def raised(self, cell: Array, fitness: Array) -> "Thresholds":
        """After these entrants. One whose cell is beyond the last counts for nothing."""
        zeros = jnp.zeros_like(self.learnt)
        count, total = (zeros.at[cell].add(x, mode="drop") for x in (1.0, fitness))
        stays = jnp.exp(count * np.float32(np.log1p(-RATE)))
        return Thresholds(stays * self.unlearnt, stays * self.learnt + (1 - stays) * total / jnp.maximum(count, 1))


class State(NamedTuple):
    current: SearchState
    age: Array  # generations since its start
    extremes: Array  # the lowest and the highest fitness so far
    thresholds: Thresholds
    elites: Genome  # [cells, ...]
    held: Array  # [cells]: the fitness that it takes to replace an elite, or -inf where there is none


def for_repertoire(inner: Strategy, cells: int) -> Strategy:
    def init(key: Array, genome: Genome) -> State:
        ones, extremes = jnp.ones(cells, np.float32), jnp.array([np.inf, -np.inf], np.float32)
        thresholds = Thresholds(ones, 0 * ones)
        return State(inner.init(key, genome), jnp.int32(0), extremes, thresholds, copies(genome, cells), -np.inf * ones)

    def tell(key: Array, state: State, population: Population, fitness: Array, columns: Columns) -> State:
        tell_key, elite_key, start_key = jax.random.split(key, 3)
        cell, sound = columns.cell, columns.sound
        low = jnp.minimum(state.extremes[0], jnp.where(sound, fitness, np.inf).min())
        high = jnp.maximum(state.extremes[1], jnp.where(sound, fitness, -np.inf).max())
        # Under all that was seen, so that an empty cell is worth more than any gain in a full one.
        floor = jnp.where(high > low, 2 * low - high, fitness.min() - 1 - jnp.abs(fitness.min()))
        gain = fitness - state.thresholds.over(floor)[jnp.minimum(cell, cells - 1)]
        gain = jnp.where(sound, gain, gain.min())
        enters = sound & (gain > 0)
        thresholds = state.thresholds.raised(jnp.where(enters, cell, cells), fitness)

        rows, held = _keep_elites(state.held, cell, fitness)
        elites = store(state.elites, rows, inner, state.current, population)
        current = inner.tell(tell_key, state.current, population, gain)

        elite = jax.random.categorical(
            elite_key, jnp.where(held > -np.inf, jnp.log(thresholds.unlearnt + RATE), -np.inf)
        )
        fresh = inner.init(start_key, {name: x[elite] for name, x in elites.items()})
        is_over = ~enters.any() | (gain.min() == gain.max()) | (state.age + 1 >= LIFE)
        current = jax.tree.map(lambda new, old: jnp.where(is_over, new, old), fresh, current)
        return State(current, jnp.where(is_over, 0, state.age + 1), jnp.stack([low, high]), thresholds, elites, held)

    return around(inner, init=init, tell=tell, members=lambda state: state.elites)


def _keep_elites(held: Array, cell: Array, fitness: Array) -> tuple[Array, Array]:
    """The cell that each candidate takes (one beyond the last for none), and what the elites then hold.

    An elite may have been lucky. So whenever the best visitor falls short, the bar comes down a little towards it.
    """
    cells, index = len(held), jnp.arange(len(cell))
    best = jnp.full_like(held, -np.inf).at[cell].max(fitness, mode="drop")
    wins = (cell < cells) & (fitness >= jnp.maximum(best, held)[jnp.minimum(cell, cells - 1)])
    first = jnp.full(cells, len(cell)).at[jnp.where(wins, cell, cells)].min(index, mode="drop")
    rows = jnp.where(wins & (first[jnp.minimum(cell, cells - 1)] == index), cell, cells)
    falls_short = (best > -np.inf) & (best < held)
    return rows, jnp.where(falls_short, held + FADE * (best - held), jnp.maximum(best, held))
