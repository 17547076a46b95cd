"""Gradient descent by Adam: its settings, and what it does with the gradients that `engine/descent.py` computes."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
from jax import Array

from neuroevo.base.errors import UsageError, check_count, check_number
from neuroevo.search.strategy import Genome, Strategy, schedule, tunable


class Steering(NamedTuple):
    """What an update sets for the next. Both are logarithms of factors, and start at zero."""

    pressure: Array  # on the weight of the firing penalty
    steepening: Array  # on the surrogate's slope


class DescentState(NamedTuple):
    mean: Genome
    optimizer: Any  # optax's
    updates: Array  # how many were tried
    steering: Steering
    norm: Array  # of the last gradient, before clipping
    dropped: Array  # the share of the last update's batches that had no finite gradient


def _no_population(*_: object) -> NoReturn:
    raise UsageError("gradient descent has no population to ask for. Pass it to ne.evolve or ne.evolution.")


@dataclass(frozen=True, eq=False, kw_only=True)
class Descent(Strategy):
    """It is chosen like a strategy, but has `update` in place of `ask` and `tell`.

    `update(state, gradients, steering)` takes each batch's gradient of its fitness, with a leading axis of batches.
    They need not be finite.
    """

    update: Callable[[DescentState, Genome, Steering], DescentState]
    batches: int
    slope: float
    truncation: int | None


def gradient(
    *,
    learning_rate: float = 0.05,
    learning_rate_decay: float = 0.02,
    weight_decay: float = 0.0,
    batches: int = 2,
    slope: float = 5.0,
    clip: float | None = 1.0,
    truncation: int | None = None,
    horizon: int = 1000,
) -> Strategy:
    """Surrogate-gradient descent with Adam. A generation is one update.

    Args:
        learning_rate: Adam's step size at the start.
        learning_rate_decay: the share of the step size that is left at the horizon.
        weight_decay: the pull towards zero, as in AdamW.
        batches: the task's batches, or sets of episodes, that one update averages. Devices share them.
        slope: of the surrogate: a spike's derivative is 1 / (1 + slope |voltage - threshold|)^2.
            It rises by itself for as long as gradients explode.
        clip: the longest gradient; a longer one is scaled down to this norm.
        truncation: cut the gradient through time after every so many steps.
        horizon: the generations that the cosine schedule spans (those of the run).
    """
    step_size = schedule(learning_rate, learning_rate_decay, horizon, name="learning_rate")
    check_number("strategy.weight_decay", weight_decay)
    check_count("strategy.batches", batches, high=2**16)
    check_number("strategy.slope", slope)
    if clip is not None:
        check_number("strategy.clip", clip, strict=True)
    if truncation is not None:
        check_count("strategy.truncation", truncation, high=10**9)

    def optimizer(updates: Array) -> Any:
        import optax  # slow, so only on demand

        # The schedule follows the generations, and not optax's count, which a skipped update leaves behind.
        return optax.adamw(step_size(updates), b2=0.99, weight_decay=tunable(weight_decay))

    def init(key: Array, genome: Genome) -> DescentState:
        none, zero = jnp.int32(0), jnp.float32(0)
        return DescentState(genome, optimizer(none).init(genome), none, Steering(zero, zero), zero, zero)

    def update(state: DescentState, gradients: Genome, steering: Steering) -> DescentState:
        sound = jax.vmap(_is_finite)(gradients)
        downhill = jax.tree.map(lambda x: -_mean_of(x, sound), gradients)
        length = norm(downhill)
        if clip is not None:
            downhill = jax.tree.map(lambda x: x * jnp.minimum(1, tunable(clip) / length), downhill)
        change, moments = optimizer(state.updates).update(downhill, state.optimizer, state.mean)
        # Weight decay alone must not wear down a parameter that no gradient reaches.
        moved = jax.tree.map(lambda x, dx, g: jnp.where(g.any(), x + dx, x), state.mean, change, downhill)
        new = moved, moments
        taken = sound.any() & _is_finite(new)
        mean, moments = jax.tree.map(functools.partial(jnp.where, taken), new, (state.mean, state.optimizer))
        dropped = jnp.where(taken, (~sound).mean(dtype=jnp.float32), 1)
        return DescentState(mean, moments, state.updates + 1, steering, length, dropped)

    def metrics(state: DescentState) -> dict[str, Array]:
        return {"learning_rate": step_size(state.updates - 1), "gradient_norm": state.norm, "dropped": state.dropped}

    return Descent(
        init,
        _no_population,
        _no_population,
        lambda state: state.mean,
        update=update,
        batches=batches,
        metrics=metrics,
        slope=slope,
        truncation=truncation,
    )


def _is_finite(tree: Any) -> Array:
    return jnp.stack([jnp.isfinite(x).all() for x in jax.tree.leaves(tree)]).all()


def _mean_of(rows: Array, chosen: Array) -> Array:
    # `where`, not a product: the others may hold NaN.
    kept = jnp.where(chosen.reshape(-1, *[1] * (rows.ndim - 1)), rows, 0.0)
    return (kept / jnp.maximum(chosen.sum(dtype=jnp.float32), 1)).sum(0)


def norm(genome: Genome) -> Array:
    """The Euclidean norm, also where squares would overflow. An exploding gradient can then still be clipped."""
    leaves = jax.tree.leaves(genome)
    peak = jnp.clip(jnp.stack([jnp.abs(x).max() for x in leaves]).max(), 1e-30, 1e30)
    return jnp.minimum(peak * jnp.sqrt(sum(((x / peak) ** 2).sum() for x in leaves)), 1e37)
