"""Pareto fronts. `values` are `[N, objectives]`, and more is better in each.

All but `hypervolume` compare every pair and never sort, so they take NumPy's arrays as well as traced ones.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

Values = Any  # an array of NumPy's or of JAX's


def _as_good(values: Values) -> Values:
    """`[i, j]` says whether i is at least as good as j in every objective."""
    found = True
    for column in values.T:
        found = found & (column[:, None] >= column)
    return found


def on_front(values: Values) -> Values:
    """Which rows no other row dominates. Of rows that are equal, only the first."""
    as_good, is_earlier = _as_good(values), ~np.tri(len(values), dtype=bool)
    return ~(as_good & (is_earlier | ~as_good.T)).any(0)


def fronts(values: Array) -> Array:
    """For each row its front: 0 if no row dominates it, 1 if only rows of front 0 do, and so on."""
    as_good = _as_good(values)
    dominates = as_good & ~as_good.T

    def peel(state: tuple[Array, Array]) -> tuple[Array, Array]:
        front, left = state
        left = (dominates & left[:, None]).any(0)
        return front + left, left

    start = jnp.zeros(len(values), jnp.int32), jnp.ones(len(values), bool)
    return jax.lax.while_loop(lambda state: state[1].any(), peel, start)[0]


def crowding(values: Values, front: Values) -> Values:
    """Deb's crowding distance: the gap between a row's neighbours in its own `front`, as a share of that front's
    extent, summed over the objectives. It is infinite at the ends.
    """
    xp, total = values.__array_namespace__(), 0.0
    together, is_earlier = front[:, None] == front, ~np.tri(len(values), dtype=bool)
    for column in values.T:
        others = column[:, None]
        precedes = together & ((others < column) | ((others == column) & is_earlier))
        below, above = xp.where(precedes, others, -np.inf).max(0), xp.where(precedes.T, others, np.inf).min(0)
        extent = xp.where(together, others, -np.inf).max(0) - xp.where(together, others, np.inf).min(0)
        total = total + xp.where(extent > 0, above - below, 0) / xp.where(extent > 0, extent, 1)
    return total


def ranking(values: Array) -> Array:
    """The rows' indices in NSGA-II's order: front by front, and in each the least crowded first."""
    front = fronts(values)
    return jnp.lexsort((-crowding(values, front), front))


def hypervolume(values: np.ndarray, reference: np.ndarray) -> float:
    """The volume between `reference` and the rows that are better than it in every objective."""
    gains = np.asarray(values, float) - reference
    return _volume(gains[(gains > 0).all(1)])


def _volume(corners: np.ndarray) -> float:
    """Of the union of the boxes from zero to each corner, in slabs along the last axis (While et al. 2012)."""
    if not len(corners):
        return 0.0
    corners = corners[on_front(corners)]
    corners = corners[np.argsort(-corners[:, -1])]
    heights, bases = corners[:, -1], corners[:, :-1]
    if bases.shape[1] == 1:
        return float(heights @ np.diff(bases[:, 0], prepend=0))
    # Each box adds what no taller one covers of its base.
    return sum(heights[i] * (base.prod() - _volume(np.minimum(bases[:i], base))) for i, base in enumerate(bases))
