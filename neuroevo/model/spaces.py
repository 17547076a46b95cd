"""Gymnasium's spaces as plain records, which a policy can store. It needs neither Gymnasium nor JAX."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from neuroevo.base.errors import UsageError

Value = Any  # a member of a space: an array or a number, or dicts and tuples of them
Vector = Any  # [size], of NumPy or of JAX
KINDS = ("Box", "Discrete", "MultiDiscrete", "MultiBinary", "Dict", "Tuple")
LARGEST = float(np.finfo(np.float32).max)  # stands for an infinite bound, which JSON cannot hold
UNBOUNDED = 1e18  # a bound this far out is a way to say that there is none
FEWEST_VALUES = 16  # of float32 between an action's bounds


@dataclass(frozen=True)
class Space:
    """A leaf, which is an array, or a container of other spaces.

    Attributes:
        kind: box, discrete or binary for a leaf; dict or tuple for a container.
        shape: a leaf's.
        dtype: a leaf's.
        low: the least value of each of a leaf's entries, flattened. An observed box has none.
        high: the greatest value of each.
        names: a dict's keys, sorted.
        parts: what a container holds.
        origin: what is taken off each entry of an observed box in float64, if float32 could not tell its values apart.
    """

    kind: str
    shape: tuple[int, ...] = ()
    dtype: str = "float32"
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()
    names: tuple[str, ...] = ()
    parts: tuple["Space", ...] = ()
    origin: tuple[float, ...] = ()

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Space":
        """The inverse of `dataclasses.asdict`."""
        fields: dict[str, Any] = {name: x if isinstance(x, str) else tuple(x) for name, x in stored.items()}
        fields["parts"] = tuple(map(cls.from_json, fields["parts"]))
        return cls(**fields)

    @functools.cached_property
    def is_leaf(self) -> bool:
        return self.kind not in ("dict", "tuple")

    @functools.cached_property
    def leaves(self) -> tuple["Space", ...]:
        return (self,) if self.is_leaf else tuple(leaf for part in self.parts for leaf in part.leaves)

    @functools.cached_property
    def size(self) -> int:
        """How many numbers a value has."""
        return sum(math.prod(leaf.shape) for leaf in self.leaves)

    @property
    def counts(self) -> tuple[int, ...]:
        """How many values each entry of a discrete or binary leaf can take."""
        return tuple(int(high - low) + 1 for low, high in zip(self.low, self.high, strict=True))

    @property
    def outputs(self) -> int:
        """The size of the readout that chooses a member."""
        return sum(leaf.size if leaf.kind == "box" else sum(leaf.counts) for leaf in self.leaves)

    @property
    def has_choices(self) -> bool:
        return any(leaf.kind == "discrete" for leaf in self.leaves)

    @functools.cached_property
    def origins(self) -> np.ndarray | None:
        """`[size]`: the origin of each number of a value, if any has one."""
        if not any(leaf.origin for leaf in self.leaves):
            return None
        return np.concatenate([leaf.origin or np.zeros(leaf.size) for leaf in self.leaves])

    def counted_from(self, origins: np.ndarray) -> "Space":
        """With these `origins`, for the boxes whose type holds more than float32 does."""
        if not self.is_leaf:
            pieces = np.split(origins, np.cumsum([part.size for part in self.parts]))
            return replace(self, parts=tuple(map(Space.counted_from, self.parts, pieces)))
        is_wide = self.kind == "box" and not np.can_cast(self.dtype, np.float32)
        return replace(self, origin=tuple(origins.tolist()) if is_wide and origins.any() else ())

    def numbers(self, value: Value) -> np.ndarray:
        """All numbers of a value, as float64 `[size]`."""
        return np.concatenate([np.ravel(leaf) for leaf in self.split(value)], dtype=float, casting="unsafe")

    def unpack(self, vector: Vector) -> Value:
        """The value that has these numbers, in the vector's type."""
        return self.cut(vector, lambda leaf: leaf.size, lambda leaf, piece: piece.reshape(leaf.shape))

    def split(self, value: Value) -> list[Value]:
        """The leaves of a value."""
        if self.is_leaf:
            return [value]
        places = self.names if self.kind == "dict" else range(len(self.parts))
        return [leaf for part, place in zip(self.parts, places, strict=True) for leaf in part.split(value[place])]

    def build(self, make: Callable[["Space"], Value]) -> Value:
        """A value with `make(leaf)` for each leaf, in their order."""
        if self.is_leaf:
            return make(self)
        parts = [part.build(make) for part in self.parts]
        return dict(zip(self.names, parts, strict=True)) if self.kind == "dict" else tuple(parts)

    def cut(self, vector: Vector, sizes: Callable[["Space"], int], make: Callable[["Space", Vector], Value]) -> Value:
        """A value with `make(leaf, piece)` for each leaf, where the pieces of `vector` are `sizes(leaf)` long."""
        end = 0

        def next_leaf(leaf: Space) -> Value:
            nonlocal end
            start, end = end, end + sizes(leaf)
            return make(leaf, vector[..., start:end])

        return self.build(next_leaf)


def describe(space: Any, role: str) -> Space:
    """A Gymnasium space as a record. `role` is "observation" or "action"."""
    kind = next((base.__name__ for base in type(space).__mro__ if base.__name__ in KINDS), None)
    if kind is None:
        raise UsageError(
            f"the simulator's {role} space holds a {type(space).__name__}, but a network needs a fixed number of "
            f"numbers. Wrap the simulator so that it uses only {', '.join(KINDS)}."
        )
    if kind == "Dict":
        names = tuple(sorted(space.spaces))
        return Space("dict", names=names, parts=tuple(describe(space.spaces[name], role) for name in names))
    if kind == "Tuple":
        return Space("tuple", parts=tuple(describe(part, role) for part in space.spaces))
    shape, dtype = tuple(map(int, space.shape)), np.dtype(space.dtype).name

    def flat(bound: Any) -> tuple[float, ...]:
        return tuple(np.broadcast_to(np.asarray(bound, float), shape).clip(-LARGEST, LARGEST).ravel().tolist())

    if kind == "Box" and role == "observation":
        return Space("box", shape, dtype)
    if kind == "Box" and dtype != "bool":
        return _within_reach(Space("box", shape, dtype, flat(space.low), flat(space.high)), role)
    if kind in ("Box", "MultiBinary"):
        return Space("binary", shape, dtype, flat(0), flat(1))
    start, count = getattr(space, "start", 0), space.n if kind == "Discrete" else space.nvec
    last = np.add(start, count, dtype=np.int64) - 1
    return _within_reach(Space("discrete", shape, dtype, flat(start), flat(last)), role)


def _within_reach(leaf: Space, role: str) -> Space:
    """Refuses a leaf whose members a network cannot name, since it computes in float32 and chooses in int32."""
    low, high = np.array(leaf.low), np.array(leaf.high)
    nearest = np.clip(0, low, high)  # to zero, where float32 is finest
    step = np.spacing(np.abs(nearest).clip(max=LARGEST / 2).astype(np.float32))
    if leaf.kind == "discrete":
        is_lost = np.maximum(-low, high) > 2**24
    elif np.issubdtype(leaf.dtype, np.integer):
        is_lost = (np.abs(nearest) >= 2**31) | (step > np.maximum((high - low) / FEWEST_VALUES, 1))
    else:
        width = np.where(np.maximum(-low, high) >= UNBOUNDED, 1, high - low)  # softplus gives about 1
        is_fixed = (low == high) & (low.astype(np.float32) == low)
        is_lost = (step > width / FEWEST_VALUES) & ~is_fixed & (leaf.dtype == "float64")
    if is_lost.any():
        raise UsageError(
            f"the simulator's {role} space has an entry from {float(low[is_lost][0])} to {float(high[is_lost][0])}, "
            "whose values a network's float32 cannot give or tell apart. Let that entry run from about 0, and add "
            "the offset inside the simulator."
        )
    return leaf
