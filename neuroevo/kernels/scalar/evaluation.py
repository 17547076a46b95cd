"""Runs a program with JAX's own elementwise operations, and packs arrays into the words that a program reads."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from neuroevo.kernels.cell import SCALAR, plain_tracing, rounded
from neuroevo.kernels.scalar.keys import is_key
from neuroevo.kernels.scalar.program import BOOL, FLOAT, INT, Instruction, Program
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


def from_word(word: Array, dtype: np.dtype) -> Array:
    """An int32 word as an input of this type."""
    return word != 0 if dtype == BOOL else lax.bitcast_convert_type(word, dtype)


def to_word(x: Array) -> Array:
    return x.astype(INT) if x.dtype == BOOL else lax.bitcast_convert_type(x, INT)


Tree = Any


def pack(tree: Tree) -> Array:
    """A float or uint32 keeps its bits, a bool is 0 or 1, a short integer is widened, and a key is two words."""

    def entries(x: Array) -> Array:
        x = jnp.ravel(jax.random.key_data(x) if is_key(x.dtype) else x)
        return lax.bitcast_convert_type(x, np.int32) if x.dtype.itemsize == 4 else x.astype(np.int32)

    return lax.concatenate([entries(leaf) for leaf in jax.tree.leaves(tree)], 0)


def unpack(words: Array, like: Tree) -> Tree:
    """The inverse of `pack`. The leaves of `like` give shapes and types."""
    leaves, start = [], 0
    for leaf in jax.tree.leaves(like):
        shape, dtype = ((*leaf.shape, 2), np.dtype(np.uint32)) if is_key(leaf.dtype) else (leaf.shape, leaf.dtype)
        end = start + int(np.prod(shape))
        x = lax.reshape(lax.slice(words, [start], [end]), shape)
        x = lax.bitcast_convert_type(x, dtype) if dtype.itemsize == 4 else x.astype(dtype)
        leaves.append(jax.random.wrap_key_data(x, impl="threefry2x32") if is_key(leaf.dtype) else x)
        start = end
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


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
