"""From a readout to what a task means by it: an action, a label or a value."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from neuroevo.base.errors import UsageError, check_choice, check_count


@dataclass(frozen=True)
class Continuous:
    """`size` real actions, squashed by tanh into low..high. A bound is a number, or one number for each action."""

    size: int
    low: float | Sequence[float] = -1.0
    high: float | Sequence[float] = 1.0

    def __post_init__(self) -> None:
        check_count("the size of Continuous", self.size)
        low, high = np.asarray(self.low, float), np.asarray(self.high, float)
        if {low.shape, high.shape} - {(), (self.size,)} or not np.all(np.isfinite(high - low) & (low <= high)):
            raise UsageError(
                f"Continuous({self.size}) needs finite bounds with low <= high, each a number or {self.size} numbers, "
                f"but has low={self.low} and high={self.high}."
            )
        for name, bound in (("low", low), ("high", high)):
            object.__setattr__(self, name, tuple(bound.tolist()) if bound.ndim else float(bound))


@dataclass(frozen=True)
class Discrete:
    """One of `count` actions: the index of the largest readout."""

    count: int

    def __post_init__(self) -> None:
        check_count("the count of Discrete", self.count)


@dataclass(frozen=True, kw_only=True)
class Decoding:
    """Stored with a policy, so that it works without its task."""

    actions: Continuous | Discrete | None = None
    labels: tuple[Any, ...] | None = None
    readout: str = "steps"  # how a sequence's readouts pool into one; "steps" leaves them
    offset: tuple[float, ...] = (0.0,)  # a regression's value is offset + spread * readout
    spread: tuple[float, ...] = (1.0,)
    bin_width: float | None = None  # in seconds, where the inputs were binned from events

    def __post_init__(self) -> None:
        check_choice("readout", self.readout, ("mean", "max", "last", "steps"))

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Decoding":
        fields: dict[str, Any] = {name: tuple(x) if isinstance(x, list) else x for name, x in stored.items()}
        if actions := fields.get("actions"):
            fields["actions"] = (Discrete if "count" in actions else Continuous)(**actions)
        return cls(**fields)

    def act(self, readout: Array) -> Array:
        if isinstance(self.actions, Discrete):
            return jnp.argmax(readout, -1)
        if isinstance(self.actions, Continuous):
            low, high = np.float32(self.actions.low), np.float32(self.actions.high)  # type: ignore[arg-type]
            return (high + low) / 2 + (high - low) / 2 * jnp.tanh(readout)
        return self.value(readout)

    def value(self, readout: Any) -> Any:
        return np.asarray(self.offset, np.float32) + np.asarray(self.spread, np.float32) * readout

    def pool(self, readout: Array, length: Array) -> Array:
        """From `[T, O]`, zero from `length` on, to `[O]`."""
        if self.readout == "mean":
            return readout.sum(0) / length
        if self.readout == "max":
            return jnp.where(jnp.arange(len(readout))[:, None] < length, readout, -jnp.inf).max(0)
        return readout[length - 1] if self.readout == "last" else readout


def flatten(observation: Any) -> Array:
    """Any pytree as one vector, in JAX's leaf order (dicts by sorted key). It is spikes if every leaf is boolean."""
    leaves = [jnp.ravel(jnp.asarray(leaf)) for leaf in jax.tree.leaves(observation)]
    if not sum(leaf.size for leaf in leaves):
        raise UsageError("the observation is empty. Return at least one number.")
    dtype = bool if all(leaf.dtype == bool for leaf in leaves) else jnp.float32
    return jnp.concatenate([leaf.astype(dtype) for leaf in leaves])
