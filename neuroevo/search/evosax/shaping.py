"""Replacements for evosax's fitness shaping that are fair to ties and indifferent to scale."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array


def drawn_weights(population: Any, losses: Array, state: Any, params: Any) -> Array:
    """Weights by rank, with ties in a random order.

    Step-size control compares the weighted step with that of random selection, so shared weights would shrink sigma.
    The order of the index would always prefer the same half of mirrored pairs.
    """
    return jnp.zeros_like(losses).at[jnp.lexsort((_lots(losses, state), losses))].set(params.weights)


def nudged(population: Any, losses: Array, state: Any, params: Any) -> Array:
    """Raw losses, with ties parted at random by a little of the gap to the next."""
    ordered = jnp.sort(losses)
    first, last = (jnp.searchsorted(ordered, losses, side, method="sort") for side in ("left", "right"))
    gap = jnp.append(ordered, 2 * ordered[-1] - ordered[0])[last] - losses
    return jnp.where(last - first > 1, losses + 0.1 * gap * _lots(losses, state), losses)


def _lots(losses: Array, state: Any) -> Array:
    """evosax gives shaping no key. The candidates are independent of these draws, which is all that matters."""
    return jax.random.uniform(jax.random.fold_in(jax.random.key(0), state.generation_counter), losses.shape)


def shared_weights(population: Any, losses: Array, state: Any, params: Any) -> Array:
    """Weights by rank, where tied candidates get the mean of theirs."""
    ordered, sums = jnp.sort(losses), jnp.cumulative_sum(jnp.asarray(params.weights), include_initial=True)
    first, last = (jnp.searchsorted(ordered, losses, side, method="sort") for side in ("left", "right"))
    return (sums[last] - sums[first]) / (last - first)


def unit_range(population: Any, losses: Array, state: Any, params: Any) -> Array:
    """Raw rewards of any offset and scale would otherwise round, vanish or overflow in the gradient."""
    offsets = losses / 2 - losses.min() / 2
    offsets /= jnp.maximum(offsets.max(), 1e-37)
    return offsets - offsets.mean()
