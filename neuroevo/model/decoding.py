"""From a readout to what a task means by it: an action, a label or a value."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from neuroevo.base.errors import UsageError, check_choice, check_count
from neuroevo.data import Recipe
from neuroevo.data.labels import Label
from neuroevo.model.observations import Layout, Leaf, Observation, arrange, flatten, layout

FLOAT32 = np.finfo(np.float32)
FAR = 2**13  # spreads from zero, beyond which float32 rounds a value by about a thousandth of the spread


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

    def _act(self, readout: Array) -> Array:
        exact_low, exact_high = (np.clip(np.asarray(x), FLOAT32.min, FLOAT32.max) for x in (self.low, self.high))
        low, high = exact_low.astype(np.float32), exact_high.astype(np.float32)
        centre, reach = high / 2 + low / 2, high / 2 - low / 2  # halved first, so that no sum overflows
        action = centre + reach * jnp.tanh(jnp.where(jnp.isnan(readout), 0.0, readout))
        # Rounding may overshoot. Where no float32 lies between the bounds, the nearest one has to do.
        least, most = _round_up(exact_low), np.float32(0) - _round_up(-exact_high)
        least, most = np.where(least <= most, least, low), np.where(least <= most, most, low)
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

    def _act(self, readout: Array) -> Array:
        if isinstance(self.count, int):
            return _largest(readout)
        edges = [0, *itertools.accumulate(self.count)]
        return jnp.stack([_largest(readout[..., start:end]) for start, end in itertools.pairwise(edges)], -1)


def _largest(readout: Array) -> Array:
    return jax.lax.argmax(readout, readout.ndim - 1, jnp.int32)


@jax.tree_util.register_static
@dataclass(frozen=True, kw_only=True)
class Decoding:
    """What a network's inputs and readout mean. It is stored with a policy, which then works without its task.

    Attributes:
        actions: what a control task takes.
        labels: a classifier's label for each output.
        readout: how a sequence's readouts pool into one: mean, max or last. "steps" leaves them.
        offset: a regression's value is `offset + spread * readout`.
        spread: see `offset`.
        bin_width: the time that a step stands for, where the inputs were binned from events.
        observation: the names and shapes of a control task's observation. None if they are not known.
        spikes: whether the inputs are boolean. None if that is not known.
        recipe: how a data task's inputs were made from raw data.
    """

    actions: Continuous | Discrete | None = None
    labels: tuple[Label, ...] | None = None
    readout: str = "steps"
    offset: tuple[float, ...] = (0.0,)
    spread: tuple[float, ...] = (1.0,)
    bin_width: float | None = None
    observation: Layout | None = None
    spikes: bool | None = None
    recipe: Recipe | None = None

    def __post_init__(self) -> None:
        check_choice("readout", self.readout, ("mean", "max", "last", "steps"))
        for name in ("labels", "offset", "spread"):
            if isinstance(getattr(self, name), list):
                object.__setattr__(self, name, tuple(getattr(self, name)))
        if self.observation is not None:
            leaves = (Leaf(tuple(map(str, name)), tuple(map(int, shape))) for name, shape in self.observation)
            object.__setattr__(self, "observation", tuple(leaves))

    @classmethod
    def for_control(cls, actions: Continuous | Discrete, observation: Observation) -> "Decoding":
        """`observation` is any one of the task's, as arrays or as `jax.ShapeDtypeStruct`s."""
        spikes = all(jnp.result_type(leaf) == np.bool_ for leaf in jax.tree.leaves(observation))
        return cls(actions=actions, observation=layout(observation), spikes=spikes)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Decoding":
        """The inverse of `dataclasses.asdict`."""
        fields = dict(stored)
        if actions := fields.get("actions"):
            fields["actions"] = (Discrete if "count" in actions else Continuous)(**actions)
        if fields.get("recipe") is not None:
            fields["recipe"] = Recipe.from_json(fields["recipe"])
        decoding = cls(**fields)
        if "recipe" not in stored and not actions and decoding != cls():  # a data task's, in format 1
            return replace(decoding, recipe=Recipe(version=1, bin_width=decoding.bin_width))
        return decoding

    @property
    def origin(self) -> tuple[float, ...] | None:
        """What is taken off each input in float64, before the network's own `shift`."""
        return self.recipe.origin if self.recipe else None

    @functools.cached_property
    def needs_float64(self) -> bool:
        """Whether a regression's targets lie too far from zero for float32."""
        return bool(np.any(np.abs(self.offset) > FAR * np.abs(self.spread)))

    def flatten(self, observation: Observation) -> Array:
        """The network's input `[inputs]` for an observation, whose names and shapes are checked where known."""
        return self.cast(flatten(observation) if self.observation is None else arrange(observation, self.observation))

    def cast(self, x: Array) -> Array:
        """Inputs as the kind that the network evolved on, since spikes are treated otherwise than numbers."""
        if self.spikes is None or self.spikes == (x.dtype == bool):
            return x
        return x > 0 if self.spikes else x.astype(jnp.float32)

    def act(self, readout: Array) -> Array:
        """The action for a readout `[..., outputs]`, or its value where there are no actions."""
        return self.value(readout) if self.actions is None else self.actions._act(readout)

    def value(self, readout: Array | np.ndarray) -> Any:
        """A readout in the units of a regression's targets, as the same kind of array."""
        dtype = np.float64 if self.needs_float64 and isinstance(readout, np.ndarray) else np.float32
        return np.asarray(self.offset, dtype) + np.asarray(self.spread, dtype) * readout

    def pool(self, readout: Array, length: Array) -> Array:
        """From `[T, O]`, zero from `length` on, to `[O]`."""
        if self.readout == "mean":
            return readout.sum(0) / length
        if self.readout == "max":
            return jnp.where(jnp.arange(len(readout))[:, None] < length, readout, -jnp.inf).max(0)
        if self.readout == "last":
            return readout[length - 1]
        return readout
