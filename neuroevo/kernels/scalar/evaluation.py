"""Runs a program with JAX's own elementwise operations: in a Pallas kernel, or under XLA."""

import functools
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from neuroevo.kernels.cell import rounded
from neuroevo.kernels.scalar.program import BOOL, FLOAT, INT, Instruction, Program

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


def from_word(word: Array, dtype: np.dtype) -> Array:
    """An int32 word as an input of this type."""
    return word != 0 if dtype == BOOL else lax.bitcast_convert_type(word, dtype)


def to_word(x: Array) -> Array:
    return x.astype(INT) if x.dtype == BOOL else lax.bitcast_convert_type(x, INT)
