"""Emits a scalar program, such as a neuron's update or an environment's step, as vector instructions."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
from jax.extend.core import ClosedJaxpr
from llvmlite import ir

from neuroevo.kernels import scalar
from neuroevo.kernels.events.code import BIT, F32, I32, I64, Buffer, Code, Value, constant, typed
from neuroevo.kernels.layer import Unsupported
from neuroevo.kernels.scalar.program import BOOL, FLOAT, INT, UNSIGNED, Instruction, Program

ELEMENTS = {FLOAT: F32, INT: I32, UNSIGNED: I32, BOOL: BIT}
SIGNS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}
INTRINSICS = {"abs": "fabs", "floor": "floor", "round": "roundeven", "sqrt": "sqrt", "fence": "arithmetic.fence"}
# The builder's method for each operation on integers and bools, where its name is another.
METHODS = {"and": "and_", "or": "or_", "not": "not_", "div": "sdiv", "rem": "srem", "shr": "ashr"}
UNSIGNED_METHODS = METHODS | {"div": "udiv", "rem": "urem", "shr": "lshr"}

Read = Callable[[Sequence[Buffer], Value, int], list[Value]]  # an example's coefficients, at an offset and a width


@functools.lru_cache(maxsize=128)
def program_of(closed: ClosedJaxpr, owner: str = "neuron") -> Program:
    try:
        return scalar.translate(closed)[0]
    except Unsupported as reason:
        raise Unsupported(f"the {owner}'s step {reason}") from None


def emit(code: Code, closed: ClosedJaxpr, arguments: Sequence[Value], width: int) -> list[Value]:
    """The results of a cell's jaxpr, for vectors of `width` neurons."""
    return emit_program(code, program_of(closed), arguments.__getitem__, width)


class Coefficients:
    """Most layers give all neurons the same coefficients. In registers, they save a third of an update's loads."""

    def __init__(self, code: Code, vectors: Sequence[Buffer] = ()) -> None:
        """Compares the neurons. `vectors` have their batch axes. Without any, each update loads its own."""
        self.code, self.alike = code, None
        if not vectors or any(math.prod(vector.shape[:-1]) > 1 for vector in vectors):
            return
        self.firsts, alike = [code.scalar(vector) for vector in vectors], code.variable(BIT(1))
        with code.loop(vectors[0].shape[-1]) as neuron:
            for bits in (typed(vector, I32) for vector in vectors):
                same = code.icmp_unsigned("==", code.scalar(bits, neuron), code.scalar(bits))
                code.store(code.and_(code.load(alike), same), alike)
        self.alike = code.load(alike)

    def use(self, loop: Callable[[Read], None]) -> None:
        """Emits `loop`, which updates neurons, for both cases."""
        code = self.code

        def own(vectors: Sequence[Buffer], offset: Value, width: int) -> list[Value]:
            return [code.read(vector, offset, width) for vector in vectors]

        if self.alike is None:
            return loop(own)
        with code.if_else(self.alike) as (if_alike, otherwise):
            with if_alike:
                loop(lambda vectors, offset, width: [code.splat(first, width) for first in self.firsts])
            with otherwise:
                loop(own)


def emit_program(
    code: Code,
    program: Program,
    read: Callable[[int], Value],
    width: int,
    write: Callable[[int, Value], None] = lambda position, value: None,
) -> list[Value]:
    """The program's outputs. `read` and `write` are those of `Program.run`, on vectors of each value's type."""

    fusions = program.fusions()

    def perform(step: Instruction, args: list[Value]) -> Value:
        kind = ir.VectorType(ELEMENTS[step.dtype], width)
        if step.op == "constant":
            return constant(float(step.value) if step.dtype == FLOAT else int(step.value), width, kind.element)
        if step.op == "select":
            return code.select(*args)
        if step.op == "bitcast":
            return code.bitcast(args[0], kind)
        if step.op == "lookup":
            return _lookup(code, step.value, args[0], kind)
        source = program.instructions[step.args[0]].dtype
        if step.op == "convert":
            return _convert(code, args[0], source, step.dtype, kind)
        if source != FLOAT:
            return _on_integers(code, step.op, args, source)
        if step in fusions:
            return _fused(code, step.op, args, fusions[step])
        return _on_floats(code, step.op, args)

    return program.run(perform, read, write)


def from_word(code: Code, words: Value, dtype: np.dtype) -> Value:
    width = words.type.count
    if dtype == BOOL:
        return code.icmp_unsigned("!=", words, constant(0, width, I32))
    return code.bitcast(words, ir.VectorType(ELEMENTS[dtype], width))


def to_word(code: Code, value: Value) -> Value:
    kind = ir.VectorType(I32, value.type.count)
    return code.zext(value, kind) if value.type.element == BIT else code.bitcast(value, kind)


def _on_floats(code: Code, op: str, args: list[Value]) -> Value:
    if op in SIGNS:
        return (code.fcmp_unordered if op == "ne" else code.fcmp_ordered)(SIGNS[op], *args)
    if op in INTRINSICS:
        return code.intrinsic(INTRINSICS[op], *args)
    if op == "rem":
        return _remainder(code, *args)
    return getattr(code, f"f{op}")(*args)


def _fused(code: Code, op: str, args: list[Value], product: int) -> Value:
    """A sum with a product. This chooses them, and not LLVM, so that rounding is the same at any width."""
    (a, b), other = args[product].operands, args[1 - product]
    if op == "add":
        return code.multiply_add(a, b, other)
    return code.multiply_add(code.fneg(a), b, other) if product else code.multiply_add(a, b, code.fneg(other))


def _on_integers(code: Code, op: str, args: list[Value], dtype: np.dtype) -> Value:
    if op in SIGNS:
        return (code.icmp_signed if dtype == INT else code.icmp_unsigned)(SIGNS[op], *args)
    if op == "neg":
        return code.sub(constant(0, args[0].type.count, I32), args[0])
    return getattr(code, (METHODS if dtype == INT else UNSIGNED_METHODS).get(op, op))(*args)


def _remainder(code: Code, x: Value, y: Value) -> Value:
    """In float64, where it is exact for quotients below 2^29. LLVM's own, for the rest, calls C for each lane."""
    wide = ir.VectorType(ir.DoubleType(), x.type.count)
    name = f"llvm.trunc.v{wide.count}f64"
    truncate = code.module.globals.get(name) or ir.Function(code.module, ir.FunctionType(wide, [wide]), name)
    a, b = code.fpext(x, wide), code.fpext(y, wide)
    quotient = code.call(truncate, [code.fdiv(a, b)])
    rest = code.intrinsic("copysign", code.fptrunc(code.fsub(a, code.fmul(quotient, b)), x.type), x)
    size = code.intrinsic("fabs", x)
    result = code.variable(code.select(code.fcmp_ordered("<", size, code.intrinsic("fabs", y)), x, rest))
    large = code.fcmp_ordered(">=", size, code.fmul(code.intrinsic("fabs", y), constant(2.0**29, wide.count)))
    with code.if_then(code.icmp_unsigned("!=", code.mask([large]), I64(0)), likely=False):
        code.store(code.frem(x, y), result)
    return code.load(result)


def _convert(code: Code, x: Value, source: np.dtype, target: np.dtype, kind: ir.VectorType) -> Value:
    if target == FLOAT:
        return (code.sitofp if source == INT else code.uitofp)(x, kind)
    whole = (code.fptosi if target == INT else code.fptoui)(x, kind)
    # Out of range the result is poison, which would spread to all that uses it. Frozen, it is just some number.
    frozen = ir.Instruction(code.block, kind, "freeze", [whole])
    code._insert(frozen)
    return frozen


def _lookup(code: Code, table: bytes, indices: Value, kind: ir.VectorType) -> Value:
    stored = code.table(table, align=4)
    result = kind(ir.Undefined)
    for lane in map(I32, range(kind.count)):
        index = code.extract_element(indices, lane)
        address = code.gep(stored, [index], source_etype=kind.element)
        result = code.insert_element(result, code.load(address, typ=kind.element), lane)
    return result
