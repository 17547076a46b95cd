"""What a kernel needs to know of a neuron, read from its traced step."""

from typing import Any

from jax.extend.core import jaxprs_in_params


def is_scalar(jaxpr: Any) -> bool:
    """Whether every value is a scalar, so that a block of neurons needs two dimensions and no more."""
    values = [*jaxpr.constvars, *(value for equation in jaxpr.eqns for value in equation.outvars)]
    inner = [inner for equation in jaxpr.eqns for inner in jaxprs_in_params(equation.params)]
    return not jaxpr.effects and not any(value.aval.shape for value in values) and all(map(is_scalar, inner))
