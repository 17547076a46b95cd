"""How a network reads the members of a space, and chooses them."""

import reprlib
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from neuroevo.base.errors import UsageError
from neuroevo.kernels import scalar
from neuroevo.model.actions import Continuous, Discrete, action_for, squash, squash_limits
from neuroevo.model.spaces import UNBOUNDED, Space, Value


def encode(space: Space, observation: Value) -> Value:
    """The observation with each discrete entry one-hot, since the number of a state is a name and not a magnitude."""
    values = _leaves(space, observation)

    def one(leaf: Space) -> Array:
        value = jnp.asarray(next(values))
        if leaf.kind != "discrete":
            return value != 0 if leaf.kind == "binary" or leaf.dtype == "bool" else value
        if value.size != leaf.size:
            raise UsageError(f"the policy takes {leaf.size} discrete values, but got {value.size}. It encodes them.")
        entries = np.repeat(np.arange(leaf.size), leaf.counts)
        choices = np.concatenate([low + np.arange(n) for low, n in zip(leaf.low, leaf.counts, strict=True)])
        return value.ravel()[entries] == choices.astype(np.int32)

    return space.build(one)


def from_origin(space: Space, observation: Value) -> Value:
    """The observation less its origins, which is computed in float64 on the host. It may have a first axis of steps."""
    values = _leaves(space, observation)

    def one(leaf: Space) -> Value:
        value = next(values)
        if not leaf.origin:
            return value
        require_float64(value)
        return (np.asarray(value) - np.reshape(leaf.origin, leaf.shape)).astype(np.float32)

    return space.build(one)


def require_float64(value: Value) -> None:
    if isinstance(value, jax.core.Tracer) or np.asarray(value).dtype == np.float32:
        raise UsageError(
            "this policy evolved on inputs that float32 cannot tell apart. Pass NumPy's float64, outside jax.jit."
        )


def _leaves(space: Space, observation: Value) -> Iterator[Value]:
    try:
        return iter(space.split(observation))
    except (LookupError, TypeError):
        wanted = f"the policy takes an observation as its simulator gives it: {_outline(space)}"
        raise UsageError(f"{wanted}, but got {reprlib.repr(observation)}.") from None


def _outline(space: Space) -> str:
    """Its keys and shapes, as in `{'gear': number, 'position': array[2]}`."""
    if space.is_leaf:
        return f"array{list(space.shape)}" if space.shape else "number"
    parts = [_outline(part) for part in space.parts]
    if space.kind == "tuple":
        return f"({', '.join(parts)})"
    return "{" + ", ".join(f"{name!r}: {part}" for name, part in zip(space.names, parts, strict=True)) + "}"


def act(space: Space, readout: Array, exact: bool = False) -> Value:
    """The member of the space for a readout `[..., outputs]`."""

    def one(leaf: Space, piece: Array) -> Array:
        if leaf.kind == "box":
            action = (scalar.exactly(in_box) if exact else in_box)(piece, *map(jnp.asarray, box_limits(leaf)))
        else:
            action = action_for(Discrete(leaf.counts), piece) + np.array(leaf.low, np.int32)
        return action.reshape(*piece.shape[:-1], *leaf.shape).astype(jax.dtypes.canonicalize_dtype(leaf.dtype))

    return space.cut(readout, lambda leaf: leaf.outputs, one)


def box_limits(leaf: Space) -> tuple[np.ndarray, ...]:
    """The arguments of `in_box` after the readout, in float32."""
    low, high, whole = np.array(leaf.low), np.array(leaf.high), _is_whole(leaf)
    margin = 0.5 if whole else 0.0  # so that each whole number has an equal share
    centre, reach, *_ = squash_limits(Continuous(leaf.size, tuple(low - margin), tuple(high + margin)))
    *_, least, most = squash_limits(Continuous(leaf.size, leaf.low, leaf.high))
    return centre, reach, least, most, *(np.asarray(x, np.float32) for x in (low, high, whole))


def in_box(
    readout: Array, centre: Array, reach: Array, least: Array, most: Array, low: Array, high: Array, whole: Array
) -> Array:
    """tanh between two bounds, softplus away from one, and the readout itself where there is none."""
    has_low, has_high = low > -UNBOUNDED, high < UNBOUNDED
    free = jnp.nan_to_num(readout)
    away = jax.nn.softplus(jnp.where(has_low, free, -free))
    free = jnp.where(has_low, low + away, jnp.where(has_high, high - away, free))
    action = jnp.where(has_low & has_high, squash(readout, centre, reach, least, most), free)
    # `low` is the float32 nearest to the bound, and may lie outside it. `least` lies inside.
    return jnp.clip(jnp.where(whole > 0, jnp.round(action), action), least, most)


def _is_whole(leaf: Space) -> bool:
    return np.issubdtype(leaf.dtype, np.integer)


def flat_actions(space: Space) -> Continuous | Discrete | None:
    """The same actions as one vector, with choices counted from 0. None where neither record can say them."""
    leaves = space.leaves
    if all(leaf.kind != "box" for leaf in leaves):
        counts = [count for leaf in leaves for count in leaf.counts]
        return Discrete(counts[0] if space.is_leaf and not space.shape else counts)
    low, high = [x for leaf in leaves for x in leaf.low], [x for leaf in leaves for x in leaf.high]
    if any(leaf.kind != "box" or _is_whole(leaf) for leaf in leaves) or max(map(abs, low + high)) >= UNBOUNDED:
        return None
    return Continuous(space.size, low, high)


def is_plain(space: Space) -> bool:
    """Whether `flat_actions` gives members of the space as they are."""
    if space.kind == "discrete":
        return len(space.shape) <= 1 and not any(space.low)
    takes_float32 = space.kind == "box" and np.can_cast(np.float32, space.dtype)
    return takes_float32 and len(space.shape) == 1 and flat_actions(space) is not None
