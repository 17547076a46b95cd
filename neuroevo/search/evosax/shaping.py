"""Replacements for evosax's fitness shaping that are fair to ties and indifferent to scale.

Each has evosax's signature, and turns losses `[P]` into what the algorithm's `_tell` takes, also `[P]`.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from evosax import algorithms as ea
from evosax.core.fitness_shaping import identity_fitness_shaping_fn, weights_fitness_shaping_fn
from jax import Array

from neuroevo.search.evosax.records import Algorithm, EvosaxParams, EvosaxState

Shaping = Callable[[Array | None, Array, EvosaxState, EvosaxParams], Array]

# These estimate a gradient from the losses themselves, and not from ranks.
RAW_GRADIENT = (ea.ARS, ea.ASEBO, ea.ESMC, ea.GuidedES, ea.PersistentES, ea.NoiseReuseES)


def replacement(es: Algorithm, *, share_ties: bool) -> Shaping:
    """The shaping to use in place of the algorithm's own. One that a user has chosen stays."""
    own = es.fitness_shaping_fn
    if own is weights_fitness_shaping_fn:
        return shared_weights if share_ties else drawn_weights
    if own is identity_fitness_shaping_fn and isinstance(es, RAW_GRADIENT):
        return unit_range
    if own is identity_fitness_shaping_fn and isinstance(es, ea.CMAAnchoredLES):
        return ties_broken
    return own


def drawn_weights(vectors: Array | None, losses: Array, state: EvosaxState, params: EvosaxParams) -> Array:
    """Weights by rank, with ties in a random order.

    Step-size control compares the weighted step with that of random selection, so shared weights would shrink sigma.
    The order of the index would always prefer the same half of mirrored pairs.
    """
    order = jnp.lexsort((_tie_breakers(losses, state), losses))
    return jnp.zeros_like(losses).at[order].set(params.weights)


def shared_weights(vectors: Array | None, losses: Array, state: EvosaxState, params: EvosaxParams) -> Array:
    """Weights by rank, where tied candidates get the mean of theirs."""
    _, first, end = _tied_ranks(losses)
    sums = jnp.cumulative_sum(jnp.asarray(params.weights), include_initial=True)
    return (sums[end] - sums[first]) / (end - first)


def ties_broken(vectors: Array | None, losses: Array, state: EvosaxState, params: EvosaxParams) -> Array:
    """Raw losses. Tied ones rise at random, by up to a tenth of the gap to the next higher loss."""
    ordered, first, end = _tied_ranks(losses)
    beyond_the_worst = 2 * ordered[-1] - ordered[0]
    gap = jnp.append(ordered, beyond_the_worst)[end] - losses
    return jnp.where(end - first > 1, losses + 0.1 * gap * _tie_breakers(losses, state), losses)


def unit_range(vectors: Array | None, losses: Array, state: EvosaxState, params: EvosaxParams) -> Array:
    """Centred losses that span 1. Raw ones of any offset and scale would round, vanish or overflow in the gradient."""
    offsets = losses / 2 - losses.min() / 2  # halved first, so that the difference cannot overflow
    offsets /= jnp.maximum(offsets.max(), 1e-37)
    return offsets - offsets.mean()


def _tied_ranks(losses: Array) -> tuple[Array, Array, Array]:
    """The sorted losses, and for each candidate the range `first:end` of those that equal its own."""
    ordered = jnp.sort(losses)
    first = jnp.searchsorted(ordered, losses, "left", method="sort")
    end = jnp.searchsorted(ordered, losses, "right", method="sort")
    return ordered, first, end


def _tie_breakers(losses: Array, state: EvosaxState) -> Array:
    """Uniform draws. evosax gives shaping no key, but all that matters is that the candidates do not depend on them."""
    return jax.random.uniform(jax.random.fold_in(jax.random.key(0), state.generation_counter), losses.shape)
