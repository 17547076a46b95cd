"""What PTX's instructions compute, for those that touch only registers. Each array has an entry for every thread.

`meaning` gives an instruction's function and the types of its operands. An instruction or a modifier that is not known
here raises NotImplementedError. Approximate instructions, such as `ex2.approx`, are computed exactly.
"""

import functools
import re
from collections.abc import Callable
from typing import NamedTuple

import ml_dtypes
import numpy as np

LETTERS = {"b": "u", "u": "u", "s": "i"}  # PTX's and NumPy's
TYPES = {f"{ptx}{8 * size}": np.dtype(f"{numpy}{size}") for ptx, numpy in LETTERS.items() for size in (1, 2, 4, 8)}
TYPES |= {"f16": np.dtype("f2"), "f32": np.dtype("f4"), "f64": np.dtype("f8"), "pred": np.dtype(bool)}
TYPES |= {"bf16": np.dtype(ml_dtypes.bfloat16), "tf32": np.dtype("f4")}
U32, S32, F32, PRED = (TYPES[name] for name in ("u32", "s32", "f32", "pred"))
LANE = np.arange(32)


class Meaning(NamedTuple):
    function: Callable  # with several results it gives a sequence
    results: list
    sources: list


def unsigned(dtype):
    return np.dtype(f"u{dtype.itemsize}")


def widened(dtype):
    return np.dtype(f"{dtype.kind}{2 * dtype.itemsize}")


def low_bits(count):
    return (np.uint64(1) << count.astype(np.uint64)) - np.uint64(1)


def bits_of(x):
    """[threads, bits], the lowest first."""
    return np.unpackbits(np.ascontiguousarray(x).view(np.uint8).reshape(len(x), -1), axis=1, bitorder="little")


def highest_bit(x):
    """-1 for zero."""
    return (bits_of(x) * np.arange(1, 8 * x.itemsize + 1)).max(1) - 1


def reverse_bits(x):
    return np.packbits(bits_of(x), axis=1, bitorder="big")[:, ::-1].copy().view(x.dtype)[:, 0]


def quotient(a, b):
    return (a - np.fmod(a, b)) // b if a.dtype.kind in "iu" else a / b


def fused_multiply_add(a, b, c):
    """Through float64, which holds the product of two float32 exactly."""
    return (a.astype(np.float64) * b.astype(np.float64) + c.astype(np.float64)).astype(a.dtype)


def high_product(a, b):
    if a.itemsize == 8:
        return ((a.astype(object) * b.astype(object)) >> 64).astype(a.dtype)
    return ((a.astype(widened(a.dtype)) * b) >> (8 * a.itemsize)).astype(a.dtype)


def extract_field(a, start, length):
    length = length & 255
    field = (a >> (start & 255).astype(a.dtype)) & low_bits(length).astype(a.dtype)
    spare = (8 * a.itemsize - np.minimum(length, 8 * a.itemsize)).astype(a.dtype)
    return (field << spare) >> spare  # extends the sign of a signed type


def insert_field(field, base, start, length):
    start = (start & 255).astype(base.dtype)
    mask = low_bits(length & 255).astype(base.dtype) << start
    return (base & ~mask) | ((field << start) & mask)


def permute_bytes(a, b, selector):
    nibbles = (selector[:, None] >> np.arange(0, 16, 4)) & 15
    chosen = np.take_along_axis(np.stack([a, b], 1).view(np.uint8), nibbles & 7, 1)
    signs = (chosen >> 7) * np.uint8(255)
    return np.where(nibbles & 8, signs, chosen).view(np.uint32)[:, 0]


def look_up_bits(a, b, c, table):
    result = np.zeros_like(a)
    for row in range(8):
        if int(table[0]) >> row & 1:
            result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
    return result


def funnel_shift(left, clamp, low, high, count):
    both, count = high.astype(np.uint64) << np.uint64(32) | low, np.minimum(count, 32) if clamp else count & 31
    return (both << count >> np.uint64(32) if left else both >> count).astype(np.uint32)


# All operands of these have the instruction's type.
SAME_TYPE = {
    "mov": lambda a: a,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "mul.lo": np.multiply,
    "mul.hi": high_product,
    "mad.lo": lambda a, b, c: a * b + c,
    "mad.hi": lambda a, b, c: high_product(a, b) + c,
    "fma": fused_multiply_add,
    "div": quotient,
    "rem": np.fmod,
    "neg": np.negative,
    "abs": np.abs,
    "min": lambda *values: functools.reduce(np.fmin, values),
    "max": lambda *values: functools.reduce(np.fmax, values),
    "min.NaN": lambda *values: functools.reduce(np.minimum, values),
    "max.NaN": lambda *values: functools.reduce(np.maximum, values),
    "copysign": lambda sign, size: np.copysign(size, sign),
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "brev": reverse_bits,
    "prmt": permute_bytes,
    "lop3": look_up_bits,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
}
SAME_TYPE |= {
    f"shf.{side}.{mode}": functools.partial(funnel_shift, side == "l", mode == "clamp")
    for side in "lr"
    for mode in ("wrap", "clamp")
}
COMPARISONS = {"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater}
COMPARISONS |= {"ge": np.greater_equal, "lo": np.less, "ls": np.less_equal, "hi": np.greater, "hs": np.greater_equal}
COMPARISONS |= {"num": lambda a, b: np.ones(len(a), bool), "nan": lambda a, b: np.zeros(len(a), bool)}
TO_WHOLE = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
DIRECTED = ("rz", "rm", "rp")


def meaning(opcode, sources):
    """For an opcode such as `fma.rn.f32` that has so many source registers."""
    words = opcode.split(".")
    types = [TYPES[word] for word in words if word in TYPES]
    name, *modifiers = (
        word for word in words if word not in (*TYPES, "rn", "approx", "full", "ftz", "sync", "aligned")
    )
    key, kind = ".".join([name, *modifiers]), types[-1]
    if key in SAME_TYPE:
        found = Meaning(SAME_TYPE[key], [kind], [kind] * sources)
    elif name in ("add", "sub", "mul", "fma") and kind == F32 and len(modifiers) == 1 and modifiers[0] in DIRECTED:
        found = Meaning(functools.partial(directed, SAME_TYPE[name], modifiers[0]), [kind], [kind] * sources)
    elif name in FAMILIES:
        found = FAMILIES[name](modifiers, types, sources)
    else:
        found = mixed_types(key, kind)
    return found._replace(function=flushing(found.function)) if "ftz" in words else found


def mixed_types(key, kind):
    match key:
        case "shl":
            return Meaning(lambda a, count: a << np.minimum(count, 64).astype(kind), [kind], [kind, U32])
        case "shr":
            return Meaning(lambda a, count: a >> np.minimum(count, 64).astype(kind), [kind], [kind, U32])
        case "selp":
            return Meaning(lambda a, b, choice: np.where(choice, a, b), [kind], [kind, kind, PRED])
        case "mul.wide":
            return Meaning(lambda a, b: a.astype(widened(kind)) * b, [widened(kind)], [kind, kind])
        case "mad.wide":
            wide = widened(kind)
            return Meaning(lambda a, b, c: a.astype(wide) * b + c, [wide], [kind, kind, wide])
        case "popc":
            return Meaning(np.bitwise_count, [U32], [kind])
        case "clz":
            return Meaning(lambda a: 8 * kind.itemsize - 1 - highest_bit(a), [U32], [kind])
        case "bfind" if kind.kind == "u":
            return Meaning(highest_bit, [S32], [kind])
        case "bfe":
            return Meaning(extract_field, [kind], [kind, U32, U32])
        case "bfi":
            return Meaning(insert_field, [kind], [kind, kind, U32, U32])
    raise NotImplementedError


def with_carry(opcode, sources):
    """For long integers: `addc` takes a carry, and `add.cc` gives one. It is the last source and the last result."""
    name, *words = opcode.split(".")
    kind = unsigned(TYPES[words[-1]])

    def function(*values):
        *terms, carry = (value.astype(object) for value in values)
        if name.startswith("mad"):
            terms = [SAME_TYPE[f"mul.{words[0]}"](*values[:2]).astype(object), terms[2]]
        second = terms[1] + (carry if name.endswith("c") else 0)
        total, limit = terms[0] - second if name.startswith("sub") else terms[0] + second, 2 ** (8 * kind.itemsize)
        return total % limit, total // limit != 0 if "cc" in words else carry

    return Meaning(function, [kind, U32], [*[kind] * (sources - 1), U32])


def flushing(function):
    """With `.ftz`, a float32 that is too small to be normal counts as zero."""

    def flush(x):
        return np.where(np.abs(x) < np.finfo(F32).tiny, x * 0, x) if x.dtype == F32 else x

    return lambda *values: flush(function(*map(flush, values)))


def directed(function, mode, *values):
    """A float32 that is rounded towards zero, down or up."""
    exact = function(*(value.astype(np.float64) for value in values))
    nearest = exact.astype(F32)
    goal = {"rz": 0.0, "rm": -np.inf, "rp": np.inf}[mode]
    overshot = np.where(exact > goal, nearest > exact, nearest < exact)
    return np.where(overshot, np.nextafter(nearest, np.float32(goal)), nearest)


def comparison(modifiers, types, sources):
    """`setp`. On floats, a name that ends in u is also true if an operand is NaN."""
    relation, *join = modifiers
    true_for_nan, compare = relation.endswith("u") or relation == "nan", COMPARISONS[relation.removesuffix("u")]

    def function(a, b, *other):
        result = compare(a, b)
        if a.dtype.kind not in "iu":
            result = np.where((a != a) | (b != b), true_for_nan, result)
        return SAME_TYPE[join[0]](result, *other) if join else result

    return Meaning(function, [PRED], [types[0], types[0], PRED][:sources])


def conversion(modifiers, types, sources):
    """`cvt`. A float that does not fit an integer type becomes its nearest value, and NaN becomes 0."""
    if len(types) != 2 or set(modifiers) - {*TO_WHOLE, *DIRECTED, "sat"}:
        raise NotImplementedError
    to, source = types

    def function(x):
        for modifier in modifiers:
            if modifier in TO_WHOLE:
                x = TO_WHOLE[modifier](x)
            elif modifier in DIRECTED:
                x = directed(lambda exact: exact, modifier, x)
        if to.kind in "iu" and (source.kind not in "iu" or "sat" in modifiers):
            x = np.nan_to_num(x.astype(np.longdouble)).clip(np.iinfo(to).min, np.iinfo(to).max)
        elif "sat" in modifiers:
            x = np.nan_to_num(x).clip(0, 1)
        return x.astype(to)

    return Meaning(function, [to], [source])


def byte_products(modifiers, types, sources):
    """`dp4a`: four products of bytes, added to a sum."""

    def function(a, b, total):
        a, b = (np.ascontiguousarray(x).view(f"{x.dtype.kind}1").astype(S32) for x in (a, b))
        return total + (a * b).reshape(-1, 4).sum(1, dtype=S32)

    return Meaning(function, [S32], [*types, S32])


def shuffle(modifiers, types, sources):
    """`shfl`. `limits` holds the last lane that may be read, and a mask that splits the warp into segments."""

    def function(value, by, limits, members):
        thread, by, segment = np.arange(len(value)), by & 31, limits >> 8 & 31
        lane = thread & 31
        limit = (lane & segment) | (limits & 31 & ~segment)
        choices = {"up": lane - by, "down": lane + by, "bfly": lane ^ by, "idx": (lane & segment) | (by & ~segment)}
        other = choices[modifiers[0]]
        valid = other >= limit if modifiers[0] == "up" else other <= limit
        return value[thread - lane + np.where(valid, other, lane)], valid

    return Meaning(function, [U32, PRED], [U32, S32, S32, U32])


def across_warp(reduce):
    return lambda value, members: np.repeat(reduce(value.reshape(-1, 32)), 32)


def vote(modifiers, types, sources):
    votes = {
        "ballot": lambda flags: (flags << LANE).sum(1),
        "any": lambda flags: flags.any(1),
        "all": lambda flags: flags.all(1),
        "uni": lambda flags: flags.all(1) | ~flags.any(1),
    }
    return Meaning(across_warp(votes[modifiers[0]]), types, [PRED, U32])


def reduction(modifiers, types, sources):
    """`redux`."""
    operation = {"min": np.fmin, "max": np.fmax}.get(modifiers[0]) or SAME_TYPE[modifiers[0]]
    return Meaning(across_warp(functools.partial(operation.reduce, axis=1)), types, [*types, U32])


def matrix_product(modifiers, types, sources):
    """`mma` of 16 x k by k x 8. Lane 4 g + q holds parts of rows g and g + 8 of A and C, and of column g of B."""
    shape = re.fullmatch(r"m16n8k(\d+)\.row\.col", ".".join(modifiers))
    if not shape or types[0].itemsize != 4 or types[1] == F32:
        raise NotImplementedError
    total, left, right, _ = types
    depth = int(shape[1])
    parts = depth * left.itemsize // 16  # of k; each takes one register of B and two of A

    def function(*registers):
        a = np.stack(registers[: 2 * parts]).view(left).astype(np.float64).reshape(parts, 2, -1, 8, depth // parts)
        b = (
            np.stack(registers[2 * parts : 3 * parts])
            .view(right)
            .astype(np.float64)
            .reshape(parts, -1, 8, depth // parts)
        )
        product = np.einsum("phwgk,pwnk->hwgn", a, b)  # part, half, warp, row, column
        sums = registers[3 * parts :]
        return [(c + product[i // 2, :, :, i % 2 :: 2].reshape(-1)).astype(total) for i, c in enumerate(sums)]

    return Meaning(function, [total] * 4, [U32] * (3 * parts) + [total] * 4)


FAMILIES = {
    "setp": comparison,
    "cvt": conversion,
    "dp4a": byte_products,
    "shfl": shuffle,
    "vote": vote,
    "redux": reduction,
    "mma": matrix_product,
}
