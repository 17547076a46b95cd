"""Work on a batch of examples that is the same for all candidates, and that the cores can divide among them."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir

Example = TypeVar("Example")
Shared = TypeVar("Shared")
Call = Callable[..., Array]  # of the leaves of the example, and then those of what is shared

# It keeps the Python function, which unlike a jaxpr can be run again on fewer examples.
_per_example = Primitive("per_example")


def per_example(function: Callable[[Example, Shared], Array], example: Example, shared: Shared) -> Array:
    """`function(example, shared)`, marked so that `divided` can find it. `function` may close over no array."""
    leaves, structure = jax.tree.flatten((example, shared))

    def call(*leaves: Array) -> Array:
        return function(*jax.tree.unflatten(structure, leaves))

    return _per_example.bind(*leaves, call=call, own=len(jax.tree.leaves(example)), batched=False)


def divided(equation: JaxprEqn, axis: str) -> JaxprEqn:
    """If this is `per_example` under a vmap over examples, the same with each device doing its share of them.

    All devices along the mesh's `axis` must hold the same operands.
    """
    if equation.primitive is not _per_example or not equation.params["batched"]:
        return equation
    call, own = equation.params["call"], equation.params["own"]
    count, devices = equation.outvars[0].aval.shape[0], jax.lax.axis_size(axis)  # type: ignore[attr-defined]
    size = -(-count // devices)

    def share(*leaves: Array) -> Array:
        rows = jnp.minimum(jax.lax.axis_index(axis) * size + jnp.arange(size), count - 1)
        part = call(*(leaf[rows] for leaf in leaves[:own]), *leaves[own:])
        return jax.lax.all_gather(part, axis, tiled=True)[:count]

    return equation.replace(params=equation.params | {"call": share, "batched": False})


def _run(*leaves: Array, call: Call, own: int, batched: bool) -> Array:
    return call(*leaves)


def _shape(*leaves: Any, call: Call, own: int, batched: bool) -> Any:
    return jax.make_jaxpr(call)(*leaves).out_avals[0]


def _batch(leaves: Sequence[Array], axes: Sequence[int | None], *, call: Call, own: int, batched: bool) -> Any:
    leaves = [leaf if axis is None else jnp.moveaxis(leaf, axis, 0) for leaf, axis in zip(leaves, axes, strict=True)]
    mapped = jax.vmap(call, [None if axis is None else 0 for axis in axes])
    if None in axes[:own] or any(axis is not None for axis in axes[own:]):  # this is no axis of examples
        return mapped(*leaves), 0
    return _per_example.bind(*leaves, call=mapped, own=own, batched=True), 0


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, call: Call, own: int, batched: bool) -> Any:
    return jax.jvp(call, tuple(primals), tuple(map(ad.instantiate_zeros, tangents)))


_per_example.def_impl(_run)
_per_example.def_abstract_eval(_shape)
batching.primitive_batchers[_per_example] = _batch
ad.primitive_jvps[_per_example] = _jvp
mlir.register_lowering(_per_example, mlir.lower_fun(_run, multiple_results=False))
