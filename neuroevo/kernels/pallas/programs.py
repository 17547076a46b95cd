"""Runs a scalar program for the rows of a block, in operations that both Triton and Mosaic have.

Outside a program a value is a float32 or an int32, since a TPU's loops cannot carry a bool.
"""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from neuroevo.kernels import scalar
from neuroevo.kernels.layer import Unsupported
from neuroevo.kernels.scalar import Instruction, Program
from neuroevo.kernels.scalar.evaluation import OPERATIONS
from neuroevo.kernels.scalar.program import FLOAT, INT, UNSIGNED

LONGEST_TABLE = 256  # a look-up is one select for each entry


def check(program: Program) -> None:
    for step in program.instructions:
        if step.op == "lookup" and len(_table(step)) > LONGEST_TABLE:
            size = len(_table(step))
            raise Unsupported(f"step looks up a table of {size:,} entries, and the kernel takes {LONGEST_TABLE}")


def stored(word: Array, dtype: np.dtype) -> Array:
    """An int32 word in the form that `evaluate` takes and gives."""
    return scalar.from_word(word, dtype) if dtype == FLOAT else word


def evaluate(program: Program, inputs: Sequence[Array], shape: tuple[int, ...]) -> list[Array]:
    """The outputs, for inputs of this shape. An input may be a word, whatever its type."""

    def read(position: int) -> Array:
        value, dtype = inputs[position], program.inputs[position]
        return value if value.dtype == dtype else scalar.from_word(value, dtype)

    def perform(step: Instruction, args: list[Array]) -> Array:
        if step.op == "constant":
            return _constant(step.value, shape)
        if step.op == "lookup":
            first, *others = (_constant(entry, shape) for entry in _table(step))
            for index, entry in enumerate(others, 1):
                first = _select(args[0] == index, entry, first)
            return first
        if step.op == "convert":
            return _convert(args[0], step.dtype)
        if step.op == "bitcast":
            return lax.bitcast_convert_type(args[0], step.dtype)
        return _OPERATIONS[step.op](*args)

    return [value if value.dtype in (FLOAT, INT) else scalar.to_word(value) for value in program.run(perform, read)]


def _table(step: Instruction) -> np.ndarray:
    return np.frombuffer(step.value, step.dtype)


def _constant(value: np.generic, shape: tuple[int, ...]) -> Array:
    if value.dtype == bool:
        return jnp.full(shape, int(value.item()), INT) != 0
    if value.dtype == UNSIGNED:
        return lax.bitcast_convert_type(jnp.full(shape, value.view(INT), INT), UNSIGNED)
    return jnp.full(shape, value.item(), value.dtype)


def _select(condition: Array, yes: Array, no: Array) -> Array:
    return (condition & yes) | (~condition & no) if yes.dtype == bool else lax.select(condition, yes, no)


def _convert(x: Array, dtype: np.dtype) -> Array:
    """Unsigned numbers go by way of signed ones."""
    if x.dtype == UNSIGNED:
        high, low = (lax.bitcast_convert_type(half, INT).astype(FLOAT) for half in (x >> 16, x & 0xFFFF))
        return high * 2.0**16 + low
    if dtype == UNSIGNED:
        wrapped = jnp.where(x >= 2.0**31, x - 2.0**32, x)
        return lax.bitcast_convert_type(wrapped.astype(INT), UNSIGNED)
    return x.astype(dtype)


def _round(x: Array) -> Array:
    """To the nearest whole number, and a tie to the even one."""
    size = jnp.abs(x)
    below = jnp.floor(size)
    is_odd = jnp.floor(below * 0.5) * 2 != below
    nearest = jnp.where((size - below > 0.5) | ((size - below == 0.5) & is_odd), below + 1, below)
    sign = lax.bitcast_convert_type(x, INT) & np.int32(-(2**31))
    return lax.bitcast_convert_type(lax.bitcast_convert_type(nearest, INT) | sign, FLOAT)


def _fence(x: Array) -> Array:
    """As `cell.rounded`, but for NaN, which Triton's maximum would drop."""
    least = np.finfo(FLOAT).min
    return jnp.where(x < least, least, x)


_OPERATIONS = OPERATIONS | {"round": _round, "fence": _fence}
