"""Any strategy as a search for a Pareto front: several copies of it take turns, each with a trade-off of its own.

A searcher has the whole population in its turn, so a generation is as fast as a plain one. It minimises the smooth
Tchebycheff distance to the ideal point (Lin et al. 2024), which unlike a weighted sum also reaches concave fronts.
"""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from neuroevo.search import pareto
from neuroevo.search.goals import Columns
from neuroevo.search.strategy import Genome, Population, SearchState, Strategy, around, copies, store

SEARCHERS = 8
FINDS = 16  # candidates that are offered beside the searchers' centres
SMOOTH = 0.02  # of the maximum over the objectives, in units of their ranges
BEYOND = 0.1  # the ideal point lies this share of a range beyond the best searcher, so that one too is pulled on
EVERYTHING = 0.02  # the weight of a plain sum, so that no objective is given away for nothing
MEMORY = 0.7  # of a searcher's running values, from one of its turns to the next
LEAD = 0.8  # a searcher goes on from another's state if that is this much nearer to its own goal


class State(NamedTuple):
    generation: Array
    current: SearchState  # of the searcher whose turn it is
    searchers: SearchState  # of all, along a leading axis
    values: Array  # [searchers, objectives]: the running mean of each one's candidates
    finds: Genome  # [FINDS, ...]: recent candidates that no other dominated
    found: Array  # [FINDS, objectives]: their values, or -inf in a free row


def trade_offs(objectives: int) -> np.ndarray:
    """Weights `[searchers, objectives]` that sum to 1: one for each objective alone, and the rest far apart."""
    steps = SEARCHERS - 1 if objectives == 2 else 6
    lattice = np.array([x for x in itertools.product(range(steps + 1), repeat=objectives) if sum(x) == steps]) / steps
    chosen = list(np.eye(objectives))
    while len(chosen) < SEARCHERS:
        chosen.append(lattice[np.linalg.norm(lattice[:, None] - chosen, axis=2).min(1).argmax()])
    return np.array(chosen, np.float32)


def for_front(inner: Strategy, objectives: int, period: int) -> Strategy:
    """`period` is the number of generations between validations. Finds last that long, so no lucky one stays."""
    weights = trade_offs(objectives)

    def init(key: Array, genome: Genome) -> State:
        searchers = jax.vmap(inner.init, (0, None))(jax.random.split(key, SEARCHERS), genome)
        values, found = jnp.zeros(weights.shape, np.float32), jnp.full((FINDS, objectives), -np.inf, np.float32)
        return State(jnp.int32(0), _row(searchers, 0), searchers, values, copies(genome, FINDS), found)

    def tell(key: Array, state: State, population: Population, fitness: Array, columns: Columns) -> State:
        gains, generation = columns.objectives, state.generation
        turn, following = generation % SEARCHERS, (generation + 1) % SEARCHERS
        values = jnp.where(generation == 0, gains.mean(0), state.values)  # all start from one network
        recent = MEMORY * values[turn] + (1 - MEMORY) * gains.mean(0)
        values = values.at[turn].set(jnp.where(columns.sound.any(), recent, values[turn]))
        # While the searchers are still alike, the spread of the candidates gives each objective its unit.
        ranges = jnp.maximum(jnp.ptp(values, axis=0), gains.std(0))
        ranges = jnp.where(ranges > 0, ranges, 1.0)

        def distance(points: Array, searcher: Array) -> Array:
            gaps = (values.max(0) - points) / ranges + BEYOND
            weighted = jnp.asarray(weights)[searcher] * gaps
            return SMOOTH * jax.nn.logsumexp(weighted / SMOOTH, axis=1) + EVERYTHING * gaps.sum(1)

        rows, found = _keep_finds(jnp.where(generation % period == 0, -np.inf, state.found), gains, columns.sound)
        finds = store(state.finds, rows, inner, state.current, population)
        current = inner.tell(key, state.current, population, -distance(gains, turn))
        searchers = jax.tree.map(lambda all, one: all.at[turn].set(one), state.searchers, current)

        # What one searcher has learnt soon helps the others, and one whose network has fallen silent is rescued.
        distances = distance(values, following)
        source = jnp.where(distances.min() < LEAD * distances[following], distances.argmin(), following)
        values = values.at[following].set(values[source])
        return State(generation + 1, _row(searchers, source), searchers, values, finds, found)

    def members(state: State) -> Genome:
        centres = jax.vmap(inner.mean)(state.searchers)
        return {name: jnp.concatenate([centres[name], finds]) for name, finds in state.finds.items()}

    return around(inner, init=init, tell=tell, members=members)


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
