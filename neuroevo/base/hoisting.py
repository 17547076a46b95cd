"""Splits a traced function into the part that a loop must repeat and the part that it need not."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import Literal


class Stages(NamedTuple):
    """`late(early(fixed), varying)` equals `function(fixed, varying)`."""

    early: Callable[[Any], list[jax.Array]]
    late: Callable[[Sequence[jax.Array], Any], Any]
    late_bytes: int  # the most that `late` holds at one time, inner loops aside


def split(function: Callable[[Any, Any], Any], fixed: Any, varying: Any) -> Stages:
    """Traces `function(fixed, varying)` once. The arguments may be arrays or `ShapeDtypeStruct`s.

    XLA moves neither a custom call nor a neuron's `exp(-dt / tau)` out of a loop, so this does.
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
            before.append(equation)
    read = [v for equation in after for v in equation.invars] + list(jaxpr.outvars)
    constants = set(jaxpr.constvars)
    passed = list(dict.fromkeys(v for v in read if not isinstance(v, Literal) and v not in moving | constants))

    def run(invars: Sequence[Any], equations: list[Any], outvars: Sequence[Any], values: Sequence[Any]) -> list[Any]:
        part = jaxpr.replace(invars=list(invars), eqns=equations, outvars=list(outvars))
        return jax.core.eval_jaxpr(part, closed.consts, *values)

    def early(fixed: Any) -> list[jax.Array]:
        return run(jaxpr.invars[:count], before, passed, jax.tree.leaves(fixed))

    def late(values: Sequence[jax.Array], varying: Any) -> Any:
        results = run([*passed, *jaxpr.invars[count:]], after, jaxpr.outvars, [*values, *jax.tree.leaves(varying)])
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return Stages(early, late, _peak_bytes(after))


def _peak_bytes(equations: Sequence[Any]) -> int:
    last_use = {v: i for i, equation in enumerate(equations) for v in equation.invars if not isinstance(v, Literal)}
    changes = [0] * (len(equations) + 1)
    for i, equation in enumerate(equations):
        for v in equation.outvars:
            size = v.aval.size * v.aval.dtype.itemsize if hasattr(v.aval, "dtype") else 0
            changes[i] += size
            changes[last_use.get(v, i) + 1] -= size
    return max(itertools.accumulate(changes))
