"""The two kinds of action that a control task takes, and how each follows from a readout."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from neuroevo.base.errors import UsageError, check_count
from neuroevo.kernels import scalar

FLOAT32 = np.finfo(np.float32)


@dataclass(frozen=True)
class Continuous:
    """`size` real actions, squashed by tanh into low..high. A bound is a number, or one number for each action."""

    size: int
    low: float | Sequence[float] = -1.0
    high: float | Sequence[float] = 1.0

    def __post_init__(self) -> None:
        check_count("the size of Continuous", self.size)
        low, high = np.asarray(self.low, float), np.asarray(self.high, float)
        if {low.shape, high.shape} - {(), (self.size,)} or not np.all(
            np.isfinite(low) & np.isfinite(high) & (low <= high) & (low <= FLOAT32.max) & (high >= FLOAT32.min)
        ):
            raise UsageError(
                f"Continuous({self.size}) needs finite bounds with low <= high, each a number or {self.size} numbers, "
                f"but has low={self.low} and high={self.high}."
            )
        object.__setattr__(self, "size", int(self.size))
        for name, bound in (("low", low), ("high", high)):
            object.__setattr__(self, name, tuple(bound.tolist()) if bound.ndim else float(bound))

    @property
    def outputs(self) -> int:
        """The size of the readout."""
        return self.size


def squash_limits(actions: Continuous) -> tuple[np.ndarray, ...]:
    """The arguments of `squash` after the readout, in float32."""
    exact_low, exact_high = (np.clip(np.asarray(x), FLOAT32.min, FLOAT32.max) for x in (actions.low, actions.high))
    low, high = exact_low.astype(np.float32), exact_high.astype(np.float32)
    centre, reach = high / 2 + low / 2, high / 2 - low / 2  # halved first, so that no sum overflows
    # Rounding may overshoot. Where no float32 lies between the bounds, the nearest one has to do.
    least, most = _round_up(exact_low), np.float32(0) - _round_up(-exact_high)
    least, most = np.where(least <= most, least, low), np.where(least <= most, most, low)
    return centre, reach, least, most


def squash(readout: Array, centre: ArrayLike, reach: ArrayLike, least: ArrayLike, most: ArrayLike) -> Array:
    action = centre + reach * jnp.tanh(jnp.where(jnp.isnan(readout), 0.0, readout))
    return jnp.minimum(jnp.maximum(action, least), most)


def _round_up(bound: np.ndarray) -> np.ndarray:
    """The least float32 that is not below `bound`, and that XLA does not flush to a zero below it."""
    nearest = bound.astype(np.float32)
    above = np.where(nearest < bound, np.nextafter(nearest, FLOAT32.max), nearest)
    return np.where(bound > 0, np.maximum(above, FLOAT32.tiny), above)


@dataclass(frozen=True)
class Discrete:
    """One of `count` actions: the index of the largest readout.

    With several counts, such as `(3, 2)`, each has its own part of the readout, and the action is a vector of indices.
    """

    count: int | Sequence[int]

    def __post_init__(self) -> None:
        given: Any = self.count.tolist() if isinstance(self.count, np.ndarray | Array) else self.count
        several = isinstance(given, tuple | list) and len(given) > 0
        for count in given if several else [given]:
            check_count("the count of Discrete", count)
        object.__setattr__(self, "count", tuple(map(int, given)) if several else int(given))

    @property
    def outputs(self) -> int:
        """The size of the readout."""
        return self.count if isinstance(self.count, int) else sum(self.count)


def action_for(actions: Continuous | Discrete, readout: Array, *, exact: bool = False) -> Array:
    """The action for a readout `[..., outputs]`. If `exact`, no rounding is left to the compiler."""
    if isinstance(actions, Continuous):
        return (scalar.exactly(squash) if exact else squash)(readout, *squash_limits(actions))
    if isinstance(actions.count, int):
        return _largest(readout)
    edges = [0, *itertools.accumulate(actions.count)]
    return jnp.stack([_largest(readout[..., start:end]) for start, end in itertools.pairwise(edges)], -1)


def _largest(readout: Array) -> Array:
    return jax.lax.argmax(readout, readout.ndim - 1, jnp.int32)
