"""A cell as gradient descent needs it: with the surrogate's slope as a coefficient, and with its update pulled back."""

import functools
from dataclasses import replace
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr, JaxprEqn
from jax.interpreters.partial_eval import dce_jaxpr

from neuroevo.kernels import neurons
from neuroevo.kernels.cell import SCALAR, Cell, evaluate, is_marked, plain_tracing
from neuroevo.kernels.layer import State

Tree = TypeVar("Tree")  # a pytree of arrays


@jax.custom_jvp
def _spike(excess: Array, slope: Array) -> Array:
    return neurons.spike(excess)


@_spike.defjvp
def _superspike(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    excess, slope = primals
    return _spike(excess, slope), tangents[0] / (1 + slope * jnp.abs(excess)) ** 2


def for_training(cell: Cell, truncation: int | None) -> Cell:
    """The same cell with one more coefficient, the first: the slope of the surrogate gradient of each `ne.spike`."""
    jaxpr = _with_slope(cell.jaxpr)
    return replace(cell, source=f"{jaxpr}{jaxpr.consts}", jaxpr=jaxpr, trains=True, truncation=truncation)


@functools.lru_cache(maxsize=128)
def _with_slope(closed: ClosedJaxpr) -> ClosedJaxpr:
    def update(slope: Array, *arguments: Array) -> list[Array]:
        def amend(equation: JaxprEqn, operands: list[Array], results: list[Array]) -> list[Array]:
            is_spike = is_marked(equation, "custom_jvp_call", neurons.SPIKE_MARK)
            return [_spike(operands[0], slope)] if is_spike else results

        return evaluate(closed, amend, *arguments)

    with plain_tracing():
        return jax.make_jaxpr(update)(SCALAR, *closed.in_avals)


@functools.lru_cache(maxsize=128)
def pulled_back(closed: ClosedJaxpr) -> ClosedJaxpr:
    """From a cell's jaxpr, `(*arguments, *cotangents of its results) -> (output, *cotangents of its arguments)`."""
    count = len(closed.in_avals)

    def backward(*values: Array) -> list[Array]:
        results, pull = jax.vjp(functools.partial(jax.core.eval_jaxpr, closed.jaxpr, closed.consts), *values[:count])
        return [results[-1], *pull(list(values[count:]))]

    with plain_tracing():
        return jax.make_jaxpr(backward)(*closed.in_avals, *closed.out_avals)


def cut(tree: Tree, where: Array) -> Tree:
    """The same values, through which no gradient passes `where` this is true."""

    def leaf(x: Array) -> Array:
        return jnp.where(where, jax.lax.stop_gradient(x), x) if jnp.issubdtype(x.dtype, jnp.floating) else x

    return jax.tree.map(leaf, tree)


def truncated(state: State, cell: Cell, step: Array) -> State:
    """The state that `step` begins with. The readout's trace and the counts cannot explode, so they are never cut."""
    if cell.truncation is None:
        return state
    carried = state.cell, state.feedback, state.synapses
    variables, feedback, synapses = cut(carried, (step > 0) & (step % cell.truncation == 0))
    return state._replace(cell=variables, feedback=feedback, synapses=synapses)


def passes_gradient(cell: Cell) -> bool:
    """Whether the output has a derivative with respect to the state or the current."""
    backward = pulled_back(cell.jaxpr).jaxpr
    count = len(cell.rest) + 1  # its last results are the cotangents of the state and the current
    _, is_read = dce_jaxpr(backward, [False] * (len(backward.outvars) - count) + [True] * count)
    return is_read[-1]  # its last argument is the output's cotangent
