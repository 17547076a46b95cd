"""A scalar program, such as a neuron's update, as C without undefined behaviour."""

import inspect
import re
from collections.abc import Callable, Sequence

import numpy as np
from jax import Array

from neuroevo.formats.c.source import Lines, Source, literal, table
from neuroevo.kernels import scalar
from neuroevo.kernels.scalar.program import BOOL, FLOAT, INT, UNSIGNED, Instruction, Program

KINDS = {FLOAT: "float", INT: "int32_t", UNSIGNED: "uint32_t", BOOL: "int"}
COMPARISONS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}
OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "rem": "%", "and": "&", "or": "|", "xor": "^"}
OPERATORS |= {"shl": "<<", "shr": ">>"}
LOGIC = {"and": "&&", "or": "||", "xor": "!="}
ROUTINES = {"abs": "absolute", "floor": "round_down", "round": "nearest", "sqrt": "square_root", "rem": "left_over"}
LONGEST = 60  # characters of an expression, beyond which it gets a name


def statements(
    source: Source, name: str, program: Program, inputs: Sequence[str], *, fuses: bool, flushes: bool = False
) -> tuple[Lines, list[str]]:
    """The program's definitions of temporaries, and the C of each output.

    Args:
        source: gets the program's tables.
        name: what their names begin with.
        inputs: the C of each input. Each is read among the definitions, so that outputs may then overwrite it.
        fuses: whether products and sums become multiply-adds, as in the `events` kernel. A fence prevents it.
        flushes: whether each subnormal result becomes zero, as it does in the policy.
    """
    fusions = program.fusions() if fuses else {}
    products = {step.args[k] for step, k in fusions.items()}
    uses = program.uses()
    lines: Lines = []
    values: list[str] = []
    for position, step in enumerate(program.instructions):
        if position in products:
            values.append("")
            continue
        if step.op == "input":
            value = inputs[step.value]
        elif step.op == "lookup":
            value = _lookup(source, f"{name}_table{position}", step, _atom(values[step.args[0]]))
        elif step in fusions:
            value = _fused(program, step, fusions[step], values)
        else:
            value = _expression(program, step, [values[i] for i in step.args])
            if flushes and step.dtype == FLOAT and step.op in OPERATORS:
                value = f"flushed({value})"
        is_needed_twice = uses[position] > 1 or step.op == "lookup" or len(value) > LONGEST
        if not re.fullmatch(r"-?[\w.+-]+", value) and (is_needed_twice or step.op == "input"):
            lines.append(f"{KINDS[step.dtype]} t{len(lines)} = {value};")
            value = f"t{len(lines) - 1}"
        values.append(value)
    return lines, [values[i] for i in program.outputs]


def define(source: Source, name: str, note: str, function: Callable[..., Array]) -> None:
    """Defines an elementwise function of floats, which gives what `scalar.exactly(function)` does."""
    parameters = list(inspect.signature(function).parameters)
    lines, (result,) = statements(source, name, scalar.elementwise_program(function), parameters, fuses=False)
    signature = f"static float {name}({', '.join(f'float {parameter}' for parameter in parameters)})"
    source.function(note, signature, [*lines, f"return flushed({result});"])


def _atom(value: str) -> str:
    """In parentheses, unless it is a name, a number without a sign, or one call."""
    bare = value
    while "(" in bare:
        bare = re.sub(r"\([^()]*\)", "@", bare)
    return value if re.fullmatch(r"[\w.]*@?", bare) else f"({value})"


def _lookup(source: Source, name: str, step: Instruction, index: str) -> str:
    stored = table(name, np.frombuffer(step.value, step.dtype))
    entry = source.add(stored)(index)
    return entry if stored.size else f"((void){index}, {entry})"


def _fused(program: Program, step: Instruction, product: int, values: Sequence[str]) -> str:
    a, b = (values[i] for i in program.instructions[step.args[product]].args)
    other = values[step.args[1 - product]]
    if step.op == "add":
        return f"fused({a}, {b}, {other})"
    return f"fused(-{_atom(a)}, {b}, {other})" if product else f"fused({a}, {b}, -{_atom(other)})"


def _expression(program: Program, step: Instruction, args: list[str]) -> str:
    op, atoms = step.op, [_atom(arg) for arg in args]
    if op == "constant":
        return literal(step.value)
    if op == "fence":
        return args[0]
    if op == "select":
        return "{} ? {} : {}".format(*atoms)
    given = program.instructions[step.args[0]].dtype
    if op in ("convert", "bitcast"):
        return _cast(op, args[0], given, step.dtype)
    if op in COMPARISONS:
        if given == FLOAT:
            return f" {COMPARISONS[op]} ".join(atoms)
        return _compare_integers(op, given, atoms)
    if given == BOOL:
        return f"!{atoms[0]}" if op == "not" else f" {LOGIC[op]} ".join(atoms)
    if given == FLOAT:
        if op in ROUTINES:
            return f"{ROUTINES[op]}({', '.join(args)})"
        return f"-{atoms[0]}" if op == "neg" else f" {OPERATORS[op]} ".join(atoms)
    if op == "not":
        return f"~({KINDS[given]}){atoms[0]}"
    if op == "neg":
        op, atoms = "sub", ["0", *atoms]
    if op in ("add", "sub", "mul", "shl"):  # only unsigned numbers may overflow
        unsigned = f" {OPERATORS[op]} ".join(f"(uint32_t){atom}" for atom in atoms)
        return f"(int32_t)({unsigned})" if given == INT else unsigned
    return f"({KINDS[given]}){atoms[0]} {OPERATORS[op]} {atoms[1]}"  # a small constant may be an int of 16 bits


def _compare_integers(op: str, dtype: np.dtype, atoms: list[str]) -> str:
    """Compilers warn of a comparison whose result they can foresee, which a traced function may well hold."""
    a, b = atoms
    if a == b:
        return f"((void){a}, {int(op in ('le', 'eq'))})"
    if dtype == UNSIGNED and (op, b) == ("lt", "0u"):
        return f"((void){a}, 0)"
    if dtype == UNSIGNED and (op, a) == ("le", "0u"):
        return f"((void){b}, 1)"
    return f"{a} {COMPARISONS[op]} {b}"


def _cast(op: str, value: str, given: np.dtype, wanted: np.dtype) -> str:
    if op == "convert" and given == FLOAT:
        return f"to_int({value})" if wanted == INT else f"to_unsigned({value})"
    if op == "bitcast" and given == FLOAT:
        return f"(int32_t)to_bits({value})" if wanted == INT else f"to_bits({value})"
    if op == "bitcast" and wanted == FLOAT:
        return f"from_bits((uint32_t){_atom(value)})"
    return f"({KINDS[wanted]}){_atom(value)}"
