"""Runs a program with JAX's own elementwise operations, and packs arrays into the words that a program reads."""

import functools
import inspect
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from neuroevo.kernels.cell import SCALAR, plain_tracing, rounded
from neuroevo.kernels.scalar.program import FLOAT, INT, Instruction, Program
from neuroevo.kernels.scalar.translation import translate

OPERATIONS: dict[str, Callable[..., Array]] = {
    **{op: getattr(lax, op) for op in ("add", "sub", "mul", "neg", "div", "rem", "abs", "floor", "sqrt", "select")},
    **{op: getattr(lax, op) for op in ("lt", "le", "eq", "ne")},
    **{op: getattr(lax, f"bitwise_{op}") for op in ("and", "or", "xor", "not")},
    "round": functools.partial(lax.round, rounding_method=lax.RoundingMethod.TO_NEAREST_EVEN),
    "shl": lax.shift_left,
    "shr": lambda x, by: lax.shift_right_arithmetic(x, by) if x.dtype == INT else lax.shift_right_logical(x, by),
    "fence": rounded,
}


def evaluate(
    program: Program, inputs: Sequence[Array], shape: tuple[int, ...] = (), *, fenced: bool = False
) -> list[Array]:
    """The outputs, entry by entry, for inputs that all have this shape and the program's types.

    If `fenced`, a compiler can neither fuse nor regroup its float arithmetic.
    """

    def perform(step: Instruction, args: list[Array]) -> Array:
        if step.op == "constant":
            return jnp.full(shape, step.value, step.dtype)
        if step.op == "convert":
            return lax.convert_element_type(args[0], step.dtype)
        if step.op == "bitcast":
            return lax.bitcast_convert_type(args[0], step.dtype)
        if step.op == "lookup":
            return jnp.asarray(np.frombuffer(step.value, step.dtype))[args[0]]
        if fenced and step.dtype == FLOAT and step.op in ("add", "sub", "mul", "div"):
            return rounded(OPERATIONS[step.op](*args))
        return OPERATIONS[step.op](*args)

    return program.run(perform, inputs.__getitem__)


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
