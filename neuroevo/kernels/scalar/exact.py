"""Elementwise functions that give the same bits everywhere: under any release of XLA, and in exported C."""

import functools
import inspect
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from neuroevo.kernels.cell import SCALAR, plain_tracing
from neuroevo.kernels.scalar.evaluation import evaluate
from neuroevo.kernels.scalar.program import Program
from neuroevo.kernels.scalar.translation import translate

Elementwise = Callable[..., Array]  # from floats to one float


@functools.cache
def elementwise_program(function: Elementwise) -> Program:
    with plain_tracing():
        return translate(jax.make_jaxpr(function)(*[SCALAR] * len(inspect.signature(function).parameters)))[0]


@functools.cache
def exactly(function: Elementwise) -> Elementwise:
    """`function` by our own polynomials, with each operation rounded as it is written. Its gradient stays as it was."""

    @jax.custom_jvp
    def exact(*arguments: ArrayLike) -> Array:
        arrays = jnp.broadcast_arrays(*arguments)
        return evaluate(elementwise_program(function), arrays, arrays[0].shape, fenced=True)[0]

    @exact.defjvp
    def _(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
        return exact(*primals), jax.jvp(function, primals, tangents)[1]

    return jax.jit(exact)
