"""Any strategy as a search for a Pareto front: several copies of it take turns, each with a trade-off of its own.

A searcher has the whole population in its turn, so a generation is as fast as a plain one. It minimises the smooth
Tchebycheff distance to the ideal point (Lin et al. 2024), which unlike a weighted sum also reaches concave fronts.

Steady searchers keep their trade-off for the whole run, and refine one network each. Scouts fill the gaps and look
beyond local optima: each lives a short while, from a random find, with a random trade-off.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from neuroevo.search import pareto
from neuroevo.search.goals import Columns
from neuroevo.search.strategy import Genome, Population, SearchState, Strategy, around, copies, store

STEADY, SEARCHERS = 6, 8  # the others are scouts
LIFE = 16  # turns of a scout. After as many, a steady searcher may go on from the state of a better one
MEMORY = 0.85  # of a searcher's running values, from one of its turns to the next
FINDS = 16  # candidates that are offered beside the searchers' centres
# These are in units of each objective's range.
FADE = 0.001  # what a find loses in a generation, since it may have been lucky
LEAD = 0.15  # what makes that one better. Less would often be noise, and a good network would be lost
BEYOND = 0.1  # the ideal point lies this far beyond the best, so that the best is pulled on too
SMOOTH = 0.02  # of the maximum over the objectives
EVERYTHING = 0.02  # the weight of a plain sum, so that no objective is given away for nothing


class State(NamedTuple):
    generation: Array
    current: SearchState  # of the searcher whose turn it is
    searchers: SearchState  # of all, along a leading axis
    weights: Array  # [searchers, objectives]: each one's trade-off
    values: Array  # [searchers, objectives]: the running mean of each one's candidates
    finds: Genome  # [FINDS, ...]: candidates that no other dominated
    found: Array  # [FINDS, objectives]: their values, or -inf in a free row


def trade_offs(objectives: int) -> np.ndarray:
    """Weights `[searchers, objectives]` that sum to 1. Each favours one objective: strongly, and then ever less."""
    favours = np.geomspace(30 if objectives == 2 else 6, 1.5, math.ceil(STEADY / objectives))
    weights = np.ones((SEARCHERS, objectives), np.float32)
    for searcher in range(STEADY):
        weights[searcher, searcher % objectives] = favours[searcher // objectives]
    return weights / weights.sum(1, keepdims=True)


def for_front(inner: Strategy, objectives: int) -> Strategy:
    def init(key: Array, genome: Genome) -> State:
        searchers = jax.vmap(inner.init, (0, None))(jax.random.split(key, SEARCHERS), genome)
        weights, found = jnp.asarray(trade_offs(objectives)), jnp.full((FINDS, objectives), -np.inf, np.float32)
        return State(jnp.int32(0), _row(searchers, 0), searchers, weights, 0 * weights, copies(genome, FINDS), found)

    def tell(key: Array, state: State, population: Population, fitness: Array, columns: Columns) -> State:
        tell_key, scout_key = jax.random.split(key)
        gains, generation, turn = columns.objectives, state.generation, state.generation % SEARCHERS
        values = jnp.where(generation == 0, gains.mean(0), state.values)  # all start from one network
        recent = MEMORY * values[turn] + (1 - MEMORY) * gains.mean(0)
        values = values.at[turn].set(jnp.where(columns.sound.any(), recent, values[turn]))

        rows, found = _keep_finds(state.found, gains, columns.sound)
        finds = store(state.finds, rows, inner, state.current, population)
        known = jnp.concatenate([values, jnp.where(found > -np.inf, found, values[0])])
        ranges = jnp.maximum(jnp.ptp(known, axis=0), gains.std(0))
        ranges = jnp.where(ranges > 0, ranges, 1.0)

        def distance(points: Array, weights: Array) -> Array:
            gaps = (known.max(0) - points) / ranges + BEYOND
            return SMOOTH * jax.nn.logsumexp(weights * gaps / SMOOTH, axis=1) + EVERYTHING * gaps.sum(1)

        # To a scout the worse half are all alike. It so follows a rare success, and does not shy from failures.
        fitness = -distance(gains, state.weights[turn])
        fitness = jnp.where(turn < STEADY, fitness, jnp.maximum(fitness, jnp.median(fitness)))
        searchers = _with_row(state.searchers, turn, inner.tell(tell_key, state.current, population, fitness))
        state = State(generation + 1, None, searchers, state.weights, values, finds, found - FADE * ranges)

        turn, is_due = state.generation % SEARCHERS, state.generation // SEARCHERS % LIFE == LIFE - 1
        # What one searcher has learnt helps the others, and one whose network has fallen silent is rescued.
        distances = distance(values, state.weights[turn])
        source = jnp.where(is_due & (distances.min() < distances[turn] - LEAD), distances.argmin(), turn)
        going_on = _row(searchers, source), state.weights[turn], values[source]
        starts = is_due & (turn >= STEADY) & (found > -np.inf).any()
        current, weights, value = jax.tree.map(
            lambda new, old: jnp.where(starts, new, old), scout(scout_key, state), going_on
        )
        return state._replace(
            current=current, weights=state.weights.at[turn].set(weights), values=values.at[turn].set(value)
        )

    def scout(key: Array, state: State) -> tuple[SearchState, Array, Array]:
        find_key, start_key, weights_key = jax.random.split(key, 3)
        find = jax.random.categorical(find_key, jnp.where(state.found[:, 0] > -np.inf, 0.0, -np.inf))
        weights = jax.random.normal(weights_key, (objectives,), np.float32) ** 2
        return inner.init(start_key, _row(state.finds, find)), weights / weights.sum(), state.found[find]

    def members(state: State) -> Genome:
        centres = jax.vmap(inner.mean)(state.searchers)
        return {name: jnp.concatenate([centres[name], finds]) for name, finds in state.finds.items()}

    return around(inner, init=init, tell=tell, members=members)


def _with_row(tree: SearchState, index: Array, row: SearchState) -> SearchState:
    return jax.tree.map(lambda x, one: x.at[index].set(one), tree, row)


def _row(tree: SearchState, index: Array | int) -> SearchState:
    return jax.tree.map(lambda x: x[index], tree)


def _keep_finds(found: Array, gains: Array, sound: Array) -> tuple[Array, Array]:
    """The row of the finds that each candidate takes (FINDS for none), and the finds' new values."""
    pool = jnp.concatenate([found, jnp.where(sound[:, None], gains, -np.inf)])
    is_best = pareto.on_front(pool) & jnp.isfinite(pool[:, 0])
    room = jnp.where(is_best, pareto.crowding(jnp.nan_to_num(pool, neginf=0.0), is_best), -1.0)
    stays = is_best & jnp.zeros(len(pool), bool).at[jax.lax.top_k(room, FINDS)[1]].set(True)
    (free,) = jnp.nonzero(~stays[:FINDS], size=FINDS)
    enters = stays[FINDS:]
    rows = jnp.where(enters, free[jnp.cumsum(enters) - 1], FINDS)
    return rows, found.at[rows].set(gains, mode="drop")
