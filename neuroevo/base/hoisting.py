"""Moves work that all candidates share out of the loop over them, and divides it among the cores."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn, Literal, Primitive, Var
from jax.interpreters import ad, batching, mlir

from neuroevo.base import traces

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


def _divided(equation: JaxprEqn, axis: str) -> JaxprEqn:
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


def _batched(leaves: Sequence[Array], axes: Sequence[int | None], *, call: Call, own: int, batched: bool) -> Any:
    leaves = [leaf if axis is None else jnp.moveaxis(leaf, axis, 0) for leaf, axis in zip(leaves, axes, strict=True)]
    mapped = jax.vmap(call, [None if axis is None else 0 for axis in axes])
    if None in axes[:own] or any(axis is not None for axis in axes[own:]):  # this is no axis of examples
        return mapped(*leaves), 0
    return _per_example.bind(*leaves, call=mapped, own=own, batched=True), 0


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, call: Call, own: int, batched: bool) -> Any:
    return jax.jvp(call, tuple(primals), tuple(map(ad.instantiate_zeros, tangents)))


def _meaning(equation: JaxprEqn) -> object:
    with equation.ctx.manager:
        mesh = jax.sharding.get_abstract_mesh()
        axes = [(name, mesh.shape[name]) for name in mesh.manual_axes]
        return jax.make_jaxpr(equation.params["call"], axis_env=axes)(*(x.aval for x in equation.invars))


traces.MEANINGS[_per_example] = _meaning
_per_example.def_impl(_run)
_per_example.def_abstract_eval(_shape)
batching.primitive_batchers[_per_example] = _batched
ad.primitive_jvps[_per_example] = _jvp
mlir.register_lowering(_per_example, mlir.lower_fun(_run, multiple_results=False))


# Each is a pytree of arrays.
Fixed = TypeVar("Fixed")
Varying = TypeVar("Varying")
Result = TypeVar("Result")


class Stages(NamedTuple, Generic[Fixed, Varying, Result]):
    """`late(early(fixed), varying)` equals `function(fixed, varying)`."""

    early: Callable[[Fixed], list[Array]]
    late: Callable[[Sequence[Array], Varying], Result]
    late_bytes: int  # the most that `late` holds at one time, inner loops aside
    results: Result  # their shapes


def split(
    function: Callable[[Fixed, Varying], Result], fixed: Fixed, varying: Varying, axis: str | None = None
) -> Stages[Fixed, Varying, Result]:
    """Traces `function(fixed, varying)` once. The arguments may be arrays or `ShapeDtypeStruct`s.

    XLA moves neither a custom call nor a neuron's `exp(-dt / tau)` out of a loop, so this does.
    The devices along a mesh's `axis`, if one is named, divide the early stage's `per_example` work among them.
    """
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(fixed, varying)
    jaxpr, count = closed.jaxpr, len(jax.tree.leaves(fixed))
    moving = set(jaxpr.invars[count:])
    before, after = [], []
    for equation in jaxpr.eqns:
        if equation.effects or any(not isinstance(v, Literal) and v in moving for v in equation.invars):
            moving.update(equation.outvars)
            after.append(equation)
        else:
            before.append(equation if axis is None else _divided(equation, axis))
    read = [v for equation in after for v in equation.invars] + list(jaxpr.outvars)
    constants = set(jaxpr.constvars)
    passed = list(dict.fromkeys(v for v in read if not isinstance(v, Literal) and v not in moving | constants))

    def run(
        invars: Sequence[Var], equations: list[JaxprEqn], outvars: Sequence[Var | Literal], values: Sequence[Array]
    ) -> list[Array]:
        part = jaxpr.replace(invars=list(invars), eqns=equations, outvars=list(outvars))
        return jax.core.eval_jaxpr(part, closed.consts, *values)

    def early(fixed: Fixed) -> list[Array]:
        return run(jaxpr.invars[:count], before, passed, jax.tree.leaves(fixed))

    def late(values: Sequence[Array], varying: Varying) -> Result:
        results = run([*passed, *jaxpr.invars[count:]], after, jaxpr.outvars, [*values, *jax.tree.leaves(varying)])
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return Stages(early, late, _peak_bytes(after), shapes)


def _peak_bytes(equations: Sequence[JaxprEqn]) -> int:
    last_use = {v: i for i, equation in enumerate(equations) for v in equation.invars if not isinstance(v, Literal)}
    changes = [0] * (len(equations) + 1)
    for i, equation in enumerate(equations):
        for v in equation.outvars:
            size = v.aval.size * v.aval.dtype.itemsize if isinstance(v.aval, jax.core.ShapedArray) else 0
            changes[i] += size
            changes[last_use.get(v, i) + 1] -= size
    return max(itertools.accumulate(changes))
