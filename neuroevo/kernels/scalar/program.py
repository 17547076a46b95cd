"""A straight-line program on scalars, and the expressions that it is built from.

A value is a float32, an int32, a uint32 or a bool. These are all the operations that a back end has to provide:

    input, constant            `value` is the input's position, or the number
    add sub mul neg            integers wrap around
    div rem                    as in C. An integer divisor is never 0, and never -1 under the least int32
    abs floor round sqrt       of floats; `round` takes a tie to the even neighbour
    lt le eq ne                only `ne` holds for NaN. Never of bools
    and or xor not             of bools, or bit by bit
    shl shr                    by 0 to 31. `shr` keeps the sign of an int32
    select                     (condition, if true, if false)
    convert                    between a float and an int32 or uint32, towards zero. Out of range it may give any value
    bitcast                    the same 32 bits as another type
    fence                      the same float, which no compiler may fuse into a multiply-add
    lookup                     entry `args[0]`, which is in range, of the table whose bytes are `value`
"""

import collections
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

FLOAT, INT, UNSIGNED, BOOL = DTYPES = tuple(map(np.dtype, ("float32", "int32", "uint32", "bool")))
COMPARISONS = ("lt", "le", "eq", "ne")


class Instruction(NamedTuple):
    op: str
    dtype: np.dtype  # of the result
    args: tuple[int, ...]  # positions of earlier instructions
    value: Any = None


class Program(NamedTuple):
    """Hashable. Nothing in it is computed twice, or computed and not used."""

    inputs: tuple[np.dtype, ...]
    instructions: tuple[Instruction, ...]
    outputs: tuple[int, ...]  # positions of instructions

    def run(
        self,
        perform: Callable[[Instruction, list[Any]], Any],
        read: Callable[[int], Any],
        write: Callable[[int, Any], None] = lambda position, value: None,
    ) -> list[Any]:
        """The outputs, from `perform(instruction, arguments)`.

        `read(position)` gives an input when it is first needed, and `write` is told each output as soon as it is known.
        """
        positions: dict[int, list[int]] = {}
        for position, i in enumerate(self.outputs):
            positions.setdefault(i, []).append(position)
        values: list[Any] = []
        for i, step in enumerate(self.instructions):
            values.append(read(step.value) if step.op == "input" else perform(step, [values[k] for k in step.args]))
            for position in positions.get(i, ()):
                write(position, values[i])
        return [values[i] for i in self.outputs]

    def uses(self) -> collections.Counter[int]:
        """How often each position is an argument or an output."""
        return collections.Counter([*self.outputs, *(i for step in self.instructions for i in step.args)])

    def fusions(self) -> dict[Instruction, int]:
        """The sums and differences that become multiply-adds on a CPU, and which of their arguments is the product."""
        uses, found = self.uses(), {}
        for step in self.instructions:
            products = [k for k, i in enumerate(step.args) if self.instructions[i].op == "mul" and uses[i] == 1]
            if products and step.op in ("add", "sub") and step.dtype == FLOAT:
                found[step] = products[0]
        return found

    def keeps(self, position: int) -> bool:
        """Whether the output at this position is just the input at the same position."""
        last = self.instructions[self.outputs[position]]
        return last.op == "input" and last.value == position


def _operator(op: str, swap: bool = False) -> Callable[["Scalar", "Scalar | float"], "Scalar"]:
    return lambda a, b: apply(op, b, a) if swap else apply(op, a, b)


class Scalar:
    """An expression. Python's operators build larger ones, but for `==`, which is `apply("eq", a, b)`."""

    __slots__ = ("args", "dtype", "op", "serial", "value")
    _serials = itertools.count()

    def __init__(self, op: str, dtype: np.dtype, args: tuple["Scalar", ...] = (), value: Any = None) -> None:
        self.op, self.dtype, self.args, self.value, self.serial = op, dtype, args, value, next(self._serials)

    @classmethod
    def made(cls) -> int:
        """A count that rises with each new expression."""
        return next(cls._serials)

    @property
    def known(self) -> bool:
        return self.op == "constant"

    def equals(self, number: float) -> bool:
        return self.known and bool(self.value == number)

    __add__, __sub__, __mul__, __truediv__ = map(_operator, ("add", "sub", "mul", "div"))
    __radd__, __rsub__, __rmul__, __rtruediv__ = (_operator(op, True) for op in ("add", "sub", "mul", "div"))
    __and__, __or__, __xor__, __lshift__, __rshift__ = map(_operator, ("and", "or", "xor", "shl", "shr"))
    __lt__, __le__, __gt__, __ge__ = _operator("lt"), _operator("le"), _operator("lt", True), _operator("le", True)

    def __neg__(self) -> "Scalar":
        return apply("neg", self)

    def __abs__(self) -> "Scalar":
        return apply("abs", self)

    def __invert__(self) -> "Scalar":
        return apply("not", self)

    def __bool__(self) -> bool:
        raise TypeError("a Scalar has no value yet. Use select.")


def constant(value: Any, dtype: Any) -> Scalar:
    with np.errstate(all="ignore"):
        return Scalar("constant", np.dtype(dtype), value=np.asarray(value).astype(dtype)[()])


def _divide(a: Any, b: Any) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


_NUMPY: dict[str, Callable[..., Any]] = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative, "div": _divide, "rem": np.fmod},
    **{"abs": np.abs, "floor": np.floor, "round": np.rint, "sqrt": np.sqrt, "fence": np.positive},
    **{"lt": np.less, "le": np.less_equal, "eq": np.equal, "ne": np.not_equal},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert},
    **{"shl": np.left_shift, "shr": np.right_shift},
}
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1, "or": 0, "xor": 0, "shl": 0, "shr": 0}


def _alike(*values: Scalar | float) -> list[Scalar]:
    dtype = next((x.dtype for x in values if isinstance(x, Scalar)), FLOAT)
    return [x if isinstance(x, Scalar) else constant(x, dtype) for x in values]


def apply(op: str, *operands: Scalar | float) -> Scalar:
    """An operation on operands of one type, which a plain number takes too. What is known already is worked out."""
    args = _alike(*operands)
    first, last = args[0], args[-1]
    dtype = BOOL if op in COMPARISONS else first.dtype
    if first.known and last.known:
        with np.errstate(all="ignore"):
            return constant(_NUMPY[op](*(x.value for x in args)), dtype)
    if first.known and op in ("add", "mul", "and", "or", "xor"):
        first, last = args = [last, first]
    if op in _NEUTRAL and last.equals(_NEUTRAL[op]):
        return first
    if dtype == BOOL and op in ("and", "or") and last.known:
        return first if last.equals(op == "and") else last
    if op in COMPARISONS:
        for i, x in enumerate(args):  # a spike is a choice of two numbers, which is then compared with a third
            if x.op == "select" and args[1 - i].known and x.args[1].known and x.args[2].known:
                return select(x.args[0], *(apply(op, *args[:i], case, *args[i + 1 :]) for case in x.args[1:]))
    return Scalar(op, dtype, tuple(args))


def select(condition: Scalar, yes: Scalar | float, no: Scalar | float) -> Scalar:
    yes, no = _alike(yes, no)
    if condition.known:
        return yes if condition.value else no
    if yes is no or (yes.known and no.known and yes.value.tobytes() == no.value.tobytes()):
        return yes
    if yes.dtype == BOOL:
        return (condition & yes) | (~condition & no)
    return Scalar("select", yes.dtype, (condition, yes, no))


def convert(x: Scalar, dtype: np.dtype) -> Scalar:
    return constant(x.value, dtype) if x.known else Scalar("convert", dtype, (x,))


def bitcast(x: Scalar, dtype: np.dtype) -> Scalar:
    if x.op == "bitcast":
        x = x.args[0]
    if x.dtype == dtype:
        return x
    return constant(x.value.view(dtype), dtype) if x.known else Scalar("bitcast", dtype, (x,))


def reachable(outputs: Sequence[Scalar]) -> list[Scalar]:
    """All that the outputs depend on, each after its arguments and close to its first use, so that few are in use."""
    order: dict[Scalar, None] = {}
    waiting = sorted(outputs, key=lambda x: -x.serial)
    while waiting:
        if missing := [x for x in waiting[-1].args if x not in order]:
            waiting += reversed(missing)
        else:
            order[waiting.pop()] = None
    return list(order)


def assemble(inputs: Sequence[Scalar], outputs: Sequence[Scalar]) -> Program:
    places = {x: i for i, x in enumerate(inputs)}
    instructions: list[Instruction] = []
    seen: dict[Any, int] = {}
    positions: dict[Scalar, int] = {}
    for x in reachable(outputs):
        value = places[x] if x.op == "input" else x.value
        step = Instruction(x.op, x.dtype, tuple(positions[arg] for arg in x.args), value)
        key = (x.dtype, x.value.tobytes()) if x.known else step  # by its bits: 0.0 equals -0.0, and NaN equals nothing
        if key not in seen:
            seen[key] = len(instructions)
            instructions.append(step)
        positions[x] = seen[key]
    return Program(tuple(x.dtype for x in inputs), tuple(instructions), tuple(positions[x] for x in outputs))
