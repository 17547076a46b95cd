"""What a kernel needs to know of a neuron, read from its traced step."""

from collections.abc import Sequence
from typing import Any

from jax.extend.core import Literal, jaxprs_in_params


def is_scalar(jaxpr: Any) -> bool:
    """Whether every value is a scalar, so that a block of neurons needs two dimensions and no more."""
    values = [*jaxpr.constvars, *(value for equation in jaxpr.eqns for value in equation.outvars)]
    inner = [inner for equation in jaxpr.eqns for inner in jaxprs_in_params(equation.params)]
    return not jaxpr.effects and not any(value.aval.shape for value in values) and all(map(is_scalar, inner))


def binary_results(jaxpr: Any, arguments: Sequence[bool] = ()) -> list[bool]:
    """Which results are sure to be 0 or 1, given the arguments that are. In doubt, it says no."""
    known = {value for value, binary in zip(jaxpr.invars, arguments, strict=False) if binary}

    def is_binary(value: Any) -> bool:
        return bool(value.val in (0, 1)) if isinstance(value, Literal) else value in known or value.aval.dtype == bool

    for equation in jaxpr.eqns:
        name, given = equation.primitive.name, [is_binary(value) for value in equation.invars]
        if name in ("jit", "custom_jvp_call"):
            results = binary_results(next(jaxprs_in_params(equation.params)), given)
        elif name == "select_n":
            results = [all(given[1:])]
        else:
            results = [name in ("convert_element_type", "mul") and all(given)]
        known.update(value for value, binary in zip(equation.outvars, results, strict=False) if binary)
    return [is_binary(value) for value in jaxpr.outvars]
