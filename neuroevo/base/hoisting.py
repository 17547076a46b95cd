"""Splits a traced function into the part that a loop must repeat and the part that it need not."""

import itertools
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

import jax
from jax import Array
from jax.extend.core import JaxprEqn, Literal, Var

from neuroevo.base import sharing

# Each is a pytree of arrays.
Fixed = TypeVar("Fixed")
Varying = TypeVar("Varying")
Result = TypeVar("Result")


class Stages(NamedTuple, Generic[Fixed, Varying, Result]):
    """`late(early(fixed), varying)` equals `function(fixed, varying)`."""

    early: Callable[[Fixed], list[Array]]
    late: Callable[[Sequence[Array], Varying], Result]
    late_bytes: int  # the most that `late` holds at one time, inner loops aside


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
            before.append(equation if axis is None else sharing.divided(equation, axis))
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

    return Stages(early, late, _peak_bytes(after))


def _peak_bytes(equations: Sequence[JaxprEqn]) -> int:
    last_use = {v: i for i, equation in enumerate(equations) for v in equation.invars if not isinstance(v, Literal)}
    changes = [0] * (len(equations) + 1)
    for i, equation in enumerate(equations):
        for v in equation.outvars:
            size = v.aval.size * v.aval.dtype.itemsize if isinstance(v.aval, jax.core.ShapedArray) else 0
            changes[i] += size
            changes[last_use.get(v, i) + 1] -= size
    return max(itertools.accumulate(changes))
