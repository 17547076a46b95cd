"""An observation, which is any pytree, as the one vector that a network reads."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import DictKey, GetAttrKey, KeyPath

from neuroevo.base.errors import UsageError

Observation = Any  # a pytree of arrays and numbers
Name = tuple[str, ...]  # the path to a leaf, as far as its last key or attribute; empty if it has none


class Leaf(NamedTuple):
    name: Name
    shape: tuple[int, ...]


Layout = tuple[Leaf, ...]  # in the order of the network's inputs


def layout(observation: Observation) -> Layout:
    """The names and shapes of an observation's leaves, which may be `jax.ShapeDtypeStruct`s."""
    leaves = jax.tree.leaves_with_path(observation)
    return tuple(Leaf(_name(path), tuple(map(int, getattr(leaf, "shape", ())))) for path, leaf in leaves)


def size(leaves: Sequence[Leaf]) -> int:
    return sum(math.prod(leaf.shape) for leaf in leaves)


def flatten(observation: Observation) -> Array:
    """Any pytree as one vector, in JAX's leaf order (dicts by sorted key). It is spikes if every leaf is boolean."""
    leaves = [jnp.ravel(jnp.asarray(leaf)) for leaf in jax.tree.leaves(observation)]
    if not sum(leaf.size for leaf in leaves):
        raise UsageError("the observation is empty. Return at least one number.")
    dtype = bool if all(leaf.dtype == bool for leaf in leaves) else jnp.float32
    return jnp.concatenate([leaf.astype(dtype) for leaf in leaves])


def arrange(observation: Observation, expected: Layout) -> Array:
    """Like `flatten`, in the order of `expected`. Leaves are matched by name, whatever holds them."""
    given, x = layout(observation), flatten(observation)
    check(given, expected)
    places = order(given, expected)
    return x if places is None else x[jnp.array(places, jnp.int32)]


def order(given: Layout, expected: Layout) -> list[int] | None:
    """For each number of `expected`, its place among those `given`, which have passed `check`. None if the same."""
    if _name_of_each_number(given) == _name_of_each_number(expected) or not _is_named(given):
        return None
    places: dict[Name, list[int]] = {}
    for place, name in enumerate(_name_of_each_number(given)):
        places.setdefault(name, []).append(place)
    remaining = {name: iter(found) for name, found in places.items()}
    return [next(remaining[name]) for name in _name_of_each_number(expected)]


def check(given: Layout, expected: Layout) -> None:
    """Refuses other names or shapes. An observation with no names at all is read by position."""
    if not _is_named(given):
        fits = _same_shapes(given, expected)
    else:
        names = {leaf.name for leaf in (*given, *expected)}
        fits = all(_same_shapes(_named(given, name), _named(expected, name)) for name in names)
    if not fits:
        hint = "Use jax.vmap for more." if size(given) > size(expected) else "Give those names and shapes."
        raise UsageError(
            f"the policy takes one observation of {size(expected)} numbers, as {show(expected)}, "
            f"but got {show(given)}. {hint}"
        )


def _same_shapes(given: Sequence[Leaf], expected: Sequence[Leaf]) -> bool:
    """Axes of length 1 do not count, and the same numbers may come as one vector or as lists."""
    if size(given) != size(expected):
        return False
    found, wanted = ([tuple(n for n in leaf.shape if n != 1) for leaf in leaves] for leaves in (given, expected))
    is_vector = len(found) == 1 and len(found[0]) <= 1
    is_numbers = not any(found)
    is_rows = len(set(found)) == 1 and wanted == [(len(found), *found[0])]
    return found == wanted or is_vector or is_numbers or is_rows


def _name(path: KeyPath) -> Name:
    while path and not isinstance(path[-1], DictKey | GetAttrKey):
        path = path[:-1]
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)


def _is_named(leaves: Layout) -> bool:
    return any(leaf.name for leaf in leaves)


def _named(leaves: Layout, name: Name) -> list[Leaf]:
    return [leaf for leaf in leaves if leaf.name == name]


def _name_of_each_number(leaves: Layout) -> list[Name]:
    return [leaf.name for leaf in leaves for _ in range(math.prod(leaf.shape))]


def show(leaves: Layout) -> str:
    shown = [f"{'.'.join(leaf.name)}{list(leaf.shape)}" for leaf in leaves[:12]]
    return "(" + ", ".join(shown) + (", ...)" if len(leaves) > 12 else ")")
