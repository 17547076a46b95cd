"""JAX's elementwise primitives on scalars, with XLA's answers at the edges: overflow, division by zero, NaN."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from neuroevo.kernels.layer import Unsupported
from neuroevo.kernels.scalar import functions
from neuroevo.kernels.scalar.functions import is_nan
from neuroevo.kernels.scalar.program import (
    BOOL,
    FLOAT,
    INT,
    UNSIGNED,
    Scalar,
    apply,
    bitcast,
    constant,
    convert,
    select,
)

LONGEST_CHOICE = 4  # among more constants than this, a table is quicker than comparisons


def held_as(dtype: Any) -> np.dtype:
    """The type that stands for `dtype` in a program: a short integer is held in an int32."""
    dtype = np.dtype(dtype)
    return INT if dtype.kind in "iu" and dtype.itemsize < 4 else dtype


def wrap(x: Scalar, dtype: np.dtype) -> Scalar:
    """Lets a short integer overflow."""
    if held_as(dtype) == dtype:
        return x
    spare = 32 - 8 * dtype.itemsize
    return (x << spare) >> spare if dtype.kind == "i" else x & int(np.iinfo(dtype).max)


def cast(x: Scalar, dtype: Any) -> Scalar:
    held = held_as(dtype)
    if x.dtype == held:
        return x
    if x.dtype == BOOL:
        return select(x, constant(1, held), constant(0, held))
    if held == BOOL:
        return apply("ne", x, 0)
    if x.dtype.kind == "f" and held.kind in "iu":  # saturates, and takes NaN to zero
        limits = np.iinfo(dtype)
        inside = select(is_nan(x), constant(0, held), convert(x, held))
        return select(x >= float(limits.max), limits.max, select(x <= float(limits.min), limits.min, inside))
    return bitcast(x, held) if {x.dtype, held} == {INT, UNSIGNED} else convert(x, held)


def choose(index: Scalar, cases: Any) -> Scalar:
    """`cases[index]`, for an index that is in range."""
    if index.known:
        return cases[int(index.value)]
    if index.dtype == BOOL:
        return select(index, cases[1], cases[0])
    if len(cases) > LONGEST_CHOICE and all(case.known for case in cases):
        dtype = cases[0].dtype
        table = np.array([case.value for case in cases], INT if dtype == BOOL else dtype)
        return cast(Scalar("lookup", table.dtype, (cast(index, INT),), table.tobytes()), dtype)
    chosen = cases[0]
    for position in range(1, len(cases)):
        chosen = select(apply("eq", index, position), cases[position], chosen)
    return chosen


def compare(op: str, a: Scalar, b: Scalar) -> Scalar:
    return apply(op, cast(a, INT), cast(b, INT)) if a.dtype == BOOL else apply(op, a, b)


def in_total_order(x: Scalar) -> Scalar:
    """A float as an integer that sorts like it, with NaN at the ends and -0 before 0."""
    if x.dtype != FLOAT:
        return x
    bits = bitcast(x, INT)
    return select(bits < 0, bits ^ (2**31 - 1), bits)


def _divide(op: str, a: Scalar, b: Scalar) -> Scalar:
    if a.dtype.kind == "f":
        return a * (1 / b) if op == "div" and b.known else apply(op, a, b)  # XLA multiplies too
    by_zero = apply("eq", b, 0)
    undefined = by_zero
    if a.dtype.kind == "i":
        undefined |= apply("eq", a, np.iinfo(a.dtype).min) & apply("eq", b, -1)
    return select(by_zero, -1 if op == "div" else a, apply(op, a, select(undefined, 1, b)))


def _shift(op: str, dtype: np.dtype, x: Scalar, amount: Scalar) -> Scalar:
    inside = cast(amount, UNSIGNED) < 32
    shifted = apply(op, cast(x, dtype), cast(select(inside, amount, 31), dtype))
    return cast(shifted if (op, dtype) == ("shr", INT) else select(inside, shifted, 0), x.dtype)


def _sign(x: Scalar) -> Scalar:
    return select(x > 0, 1, select(x < 0, -1, x))


def _round(x: Scalar, *, rounding_method: int) -> Scalar:
    if rounding_method:
        return apply("round", x)
    whole = apply("floor", abs(x))
    return functions.times_sign(select(abs(x) - whole >= 0.5, whole + 1, whole), x)


def _next_after(x: Scalar, y: Scalar) -> Scalar:
    bits = bitcast(x, INT)
    moved = bitcast(select((x < y) ^ (x < 0), bits + 1, bits - 1), FLOAT)
    least = functions.times_sign(bitcast(constant(1, INT), FLOAT), y)
    return select(
        is_nan(x) | is_nan(y), math.nan, select(apply("eq", x, y), y, select(apply("eq", x, 0), least, moved))
    )


def _power(x: Scalar, y: Scalar) -> Scalar:
    return functions.power(x, cast(y, FLOAT))


def _bitcast(x: Scalar, *, new_dtype: np.dtype) -> Scalar:
    if np.dtype(new_dtype).itemsize != x.dtype.itemsize:
        raise Unsupported("uses `bitcast_convert_type` on numbers that do not have 32 bits")
    return bitcast(x, np.dtype(new_dtype))


# A rule takes scalars. Its keyword-only arguments are the parameters of the primitive that it knows.
ELEMENTWISE: dict[str, Callable[..., Scalar]] = {
    **functions.FUNCTIONS,
    **{op: functools.partial(apply, op) for op in ("add", "sub", "mul", "neg", "floor", "and", "or", "xor", "not")},
    **{op: functools.partial(compare, op) for op in ("lt", "le", "eq", "ne")},
    **{op: functools.partial(_divide, op) for op in ("div", "rem")},
    "gt": lambda a, b: compare("lt", b, a),
    "ge": lambda a, b: compare("le", b, a),
    **{f"{op}_to": lambda a, b, op=op: compare(op, *map(in_total_order, (a, b))) for op in ("lt", "le", "eq")},
    "add_any": lambda a, b: a + b,
    "max": lambda a, b: a | b if a.dtype == BOOL else functions.maximum(a, b),
    "min": lambda a, b: a & b if a.dtype == BOOL else functions.minimum(a, b),
    "clamp": lambda low, x, high: functions.clip(x, low, high),
    "abs": lambda x: abs(x) if x.dtype.kind == "f" else select(x < 0, -x, x),
    "sign": _sign,
    "ceil": lambda x: -apply("floor", -x),
    "square": lambda x: x * x,
    "one_minus_square": lambda x: (1 - x) * (1 + x),
    **dict.fromkeys(("fma", "fmuladd"), lambda a, b, c: a * b + c),
    "polynomial": lambda x, *terms: functools.reduce(lambda total, term: total * x + term, reversed(terms)),
    "pow": _power,
    "nextafter": _next_after,
    "is_finite": lambda x: abs(x) < math.inf,
    "select_n": lambda which, *cases: choose(which, cases),
    "shift_left": functools.partial(_shift, "shl", INT),
    "shift_right_arithmetic": functools.partial(_shift, "shr", INT),
    "shift_right_logical": functools.partial(_shift, "shr", UNSIGNED),
    "convert_element_type": lambda x, *, new_dtype: cast(x, new_dtype),
    "bitcast_convert_type": _bitcast,
    "integer_pow": lambda x, *, y: functions.integer_power(x, y),
    "round": _round,
}
ON_WORDS_ALONE = ("bitcast_convert_type", "shift_right_arithmetic", "shift_right_logical")  # not on short integers
