"""Runs scalar programs in every thread, as PTX. Outside a program a value is a float32 or an int32."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from neuroevo.kernels import scalar
from neuroevo.kernels.cell import plain_tracing
from neuroevo.kernels.pallas.mosaic import threads
from neuroevo.kernels.scalar import Instruction, Program
from neuroevo.kernels.scalar.program import BOOL, COMPARISONS, FLOAT, INT, UNSIGNED

_TYPES = {FLOAT: "f32", INT: "s32", UNSIGNED: "u32", BOOL: "pred"}

# The explicit rounding of `.rn` keeps the assembler from fusing a product with a sum.
_OF_FLOATS = {
    **{op: f"{op}.rn.f32" for op in ("add", "sub", "mul", "div", "sqrt")},
    **{"neg": "neg.f32", "abs": "abs.f32", "fence": "mov.f32", "ne": "setp.neu.f32"},
    **{"floor": "cvt.rmi.f32.f32", "round": "cvt.rni.f32.f32"},
}
_OF_INTEGERS = {"mul": "mul.lo.s32", "neg": "neg.s32", "shl": "shl.b32"}

# Each round takes away a whole multiple of the divisor, exactly. Two rounds serve quotients up to 2^47.
_REMAINDER_ROUND = "div.rn.f32 q, r, d; cvt.rmi.f32.f32 q, q; neg.f32 q, q; fma.rn.f32 r, q, d, r;"
_REMAINDER = f"""abs.f32 r, {{1}}; abs.f32 d, {{2}}; setp.lt.f32 small, r, d; {_REMAINDER_ROUND} {_REMAINDER_ROUND}
setp.lt.f32 p, r, 0f00000000; @p add.rn.f32 r, r, d; copysign.f32 r, {{1}}, r; selp.f32 {{0}}, {{1}}, r, small;"""


def each(function: Callable[..., Any], *arguments: Any) -> Any:
    """Maps a JAX function of scalars over a thread's values.

    The arguments and the result are pytrees of tuples, with a list of values in place of each scalar.
    """
    lists, structure = jax.tree.flatten(arguments, is_leaf=lambda node: isinstance(node, list))
    likes = jax.tree.unflatten(structure, [jax.ShapeDtypeStruct((), values[0].dtype) for values in lists])
    with plain_tracing():
        closed, result = jax.make_jaxpr(function, return_shape=True)(*likes)
    outputs = evaluate(scalar.translate(closed)[0], list(zip(*lists, strict=True)))
    return jax.tree.unflatten(jax.tree.structure(result), map(list, zip(*outputs, strict=True)))


def evaluate(program: Program, calls: Sequence[Sequence[Array]], *, exact: bool = True) -> list[list[Array]]:
    """The program's outputs, for each list of inputs in `calls`. An input may be a word, whatever its type.

    Unless `exact`, a division may be off by two units in the last place, as XLA's is on a GPU. It then has no branch.
    """
    dtypes = [FLOAT if program.instructions[i].dtype == FLOAT else INT for i in program.outputs]
    return threads.ptx(_text(program, exact), dtypes, calls)


@functools.lru_cache(maxsize=256)
def _text(program: Program, exact: bool) -> str:
    steps, fusions = program.instructions, program.fusions()
    names = [f"{'c' if step.dtype == BOOL else 'v'}{i}" for i, step in enumerate(steps)]
    lines = [f".reg .b32 v<{len(steps)}>, q, r, d; .reg .pred c<{len(steps)}>, p, small;"]
    for name, step in zip(names, steps, strict=True):
        arguments = [names[i] for i in step.args]
        if step.op == "input":
            template, arguments = _input(step.dtype), [f"${len(program.outputs) + step.value}"]
        elif step in fusions:
            product = fusions[step]
            template = _multiply_add(step.op, product)
            arguments = [*(names[i] for i in steps[step.args[product]].args), arguments[1 - product]]
        elif step.op == "div" and step.dtype == FLOAT and not exact:
            template = "div.full.ftz.f32 {0}, {1}, {2};"
        else:
            template = _template(step, steps[step.args[-1]].dtype if step.args else step.dtype)
        lines.append(template.format(name, *arguments))
    for position, i in enumerate(program.outputs):
        is_bool = steps[i].dtype == BOOL
        lines.append(f"selp.b32 ${position}, 1, 0, c{i};" if is_bool else f"mov.b32 ${position}, v{i};")
    return "{\n" + "\n".join(lines) + "\n}"


def _input(dtype: np.dtype) -> str:
    return "setp.ne.s32 {0}, {1}, 0;" if dtype == BOOL else "mov.b32 {0}, {1};"


def _multiply_add(op: str, product: int) -> str:
    """A sum or a difference, whose argument at this position is the product of {1} and {2}. The other is {3}."""
    if op == "add":
        return "fma.rn.f32 {0}, {1}, {2}, {3};"
    if product == 0:
        return "neg.f32 r, {3}; fma.rn.f32 {0}, {1}, {2}, r;"
    return "neg.f32 r, {1}; fma.rn.f32 {0}, r, {2}, {3};"


def _template(step: Instruction, given: np.dtype) -> str:
    """The PTX that puts a step's result in {0}, from {1}, {2}... Its last argument has the type `given`."""
    op, operands = step.op, ", ".join(f"{{{i}}}" for i in range(len(step.args) + 1))
    if op == "constant":
        return _input(step.dtype).format("{0}", _bits(step.value))
    if op == "lookup":
        table = np.frombuffer(step.value, step.dtype)
        choices = (f"setp.eq.s32 p, {{1}}, {i}; selp.b32 r, {_bits(entry)}, r, p;" for i, entry in enumerate(table))
        return " ".join(["mov.b32 r, 0;", *choices, _input(step.dtype).format("{0}", "r")])
    if op == "select":
        return "selp.b32 {0}, {2}, {3}, {1};"
    if op == "bitcast":
        return "mov.b32 {0}, {1};"
    if op == "convert":
        return f"cvt.{'rn' if step.dtype == FLOAT else 'rzi'}.{_TYPES[step.dtype]}.{_TYPES[given]} {operands};"
    if op == "rem" and given == FLOAT:
        return _REMAINDER
    if op in ("and", "or", "xor", "not"):
        return f"{op}.{'pred' if given == BOOL else 'b32'} {operands};"
    usual = f"{'setp.' if op in COMPARISONS else ''}{op}.{_TYPES[given]}"
    return f"{(_OF_FLOATS if given == FLOAT else _OF_INTEGERS).get(op, usual)} {operands};"


def _bits(number: np.generic) -> str:
    return hex(int(number.item() if number.dtype == BOOL else number.view(UNSIGNED).item()))
