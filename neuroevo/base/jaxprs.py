"""Whether two traces are the same computation. Finding that out takes a small part of the time of lowering one."""

from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

DERIVATIVE_RULES = {"custom_jvp_call": "jvp_jaxpr_fun"}  # new objects in every trace, and no part of what is compiled


def same(a: Any, b: Any) -> bool:
    """For jaxprs, arrays, other parameters of primitives, and lists or tuples of those. In doubt, it says no."""
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if isinstance(a, ClosedJaxpr) and a.jaxpr is not a:
        return same(a.consts, b.consts) and same(a.jaxpr, b.jaxpr)
    if isinstance(a, Jaxpr):
        return same(getattr(a, "consts", ()), getattr(b, "consts", ())) and _same_jaxpr(a, b)
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(same, a, b))
    if isinstance(a, float):
        return repr(a) == repr(b)  # tells 0.0 from -0.0, and takes NaN for itself
    if isinstance(a, np.ndarray | np.generic | jax.Array) or hasattr(a, "__array__"):
        return _same_array(a, b)
    try:
        return bool(a == b)
    except (TypeError, ValueError):  # a record that holds arrays
        return False


def _same_array(a: Any, b: Any) -> bool:
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    if jax.dtypes.issubdtype(a.dtype, jax.dtypes.prng_key):
        a, b = jax.random.key_data(a), jax.random.key_data(b)
    return np.asarray(a).tobytes() == np.asarray(b).tobytes()


def _same_jaxpr(a: Jaxpr, b: Jaxpr) -> bool:
    twin: dict[Var, Var] = {}  # for each variable of `a`, that of `b`

    def define(ours: list[Var], theirs: list[Var]) -> bool:
        twin.update(zip(ours, theirs, strict=False))
        return [x.aval for x in ours] == [x.aval for x in theirs]

    def reads_alike(x: Var | Literal, y: Var | Literal) -> bool:
        if isinstance(x, Literal):
            return isinstance(y, Literal) and x.aval == y.aval and same(x.val, y.val)
        return twin[x] is y

    def read(ours: Any, theirs: Any) -> bool:
        return len(ours) == len(theirs) and all(map(reads_alike, ours, theirs))

    if len(a.eqns) != len(b.eqns) or not define(a.constvars, b.constvars) or not define(a.invars, b.invars):
        return False
    for x, y in zip(a.eqns, b.eqns, strict=True):
        if not (read(x.invars, y.invars) and _same_operation(x, y) and define(x.outvars, y.outvars)):
            return False
    return read(a.outvars, b.outvars)


def _same_operation(a: JaxprEqn, b: JaxprEqn) -> bool:
    if a.primitive is not b.primitive or a.params.keys() != b.params.keys() or a.ctx != b.ctx:
        return False
    ignored = DERIVATIVE_RULES.get(a.primitive.name)
    return all(same(value, b.params[name]) for name, value in a.params.items() if name != ignored)
