"""Translates a neuron's scalar jaxpr into vector instructions."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from jax.extend.core import Literal
from llvmlite import ir

from neuroevo.kernels.cell import Cell
from neuroevo.kernels.events.code import BIT, F32, I32, Code, Value, constant
from neuroevo.kernels.layer import Unsupported

CALLS = {"jit": "jaxpr", "closed_call": "call_jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}


def _like(x: Value, value: float) -> Value:
    return constant(value, x.type.count)


def _exp(code: Code, x: Value) -> Value:
    """2^n e^r, with a Taylor series in r. LLVM's own exp calls the C library once for each lane."""
    x = code.intrinsic("minimum", code.intrinsic("maximum", x, _like(x, -88.0)), _like(x, 89.0))
    n = code.intrinsic("roundeven", code.fmul(x, _like(x, 1 / math.log(2))))
    high = 355 / 512  # the leading bits of log 2, whose product with n is exact
    r = code.multiply_add(n, _like(x, high - math.log(2)), code.multiply_add(n, _like(x, -high), x))
    series = _like(x, 1 / math.factorial(7))
    for k in reversed(range(7)):
        series = code.multiply_add(series, r, _like(x, 1 / math.factorial(k)))
    width = x.type.count
    whole = code.fptosi(code.select(code.fcmp_ordered("==", n, n), n, _like(x, 0)), ir.VectorType(I32, width))
    power = code.shl(code.add(whole, constant(127, width, I32)), constant(23, width, I32))
    return code.fmul(series, code.bitcast(power, x.type))


def _power(code: Code, x: Value, y: int) -> Value:
    product = functools.reduce(code.fmul, [x] * abs(y), _like(x, 1))
    return product if y >= 0 else code.fdiv(_like(x, 1), product)


def _number(code: Code, x: Value) -> Value:
    return code.select(x, _like(x, 1), _like(x, 0)) if x.type.element is BIT else x


def _convert(code: Code, x: Value, dtype: Any) -> Value:
    x = _number(code, x)
    if dtype == np.bool_:
        return code.fcmp_unordered("!=", x, _like(x, 0))
    return code.intrinsic("trunc", x) if dtype == np.int32 else x  # integers are held as floats, exact to 2^24


def _compare(operator: str) -> Callable[..., Value]:
    test = Code.fcmp_unordered if operator == "!=" else Code.fcmp_ordered
    return lambda code, a, b, **_: test(code, operator, _number(code, a), _number(code, b))


def _intrinsic(name: str) -> Callable[..., Value]:
    return lambda code, *x, **_: code.intrinsic(name, *x)


def _arithmetic(name: str) -> Callable[..., Value]:
    return lambda code, a, b, **_: getattr(code, name)(a, b, flags=["contract"])


def _sign(code: Code, x: Value, **_: Any) -> Value:
    return code.select(code.fcmp_ordered("!=", x, _like(x, 0)), code.intrinsic("copysign", _like(x, 1), x), x)


ON_INTEGERS: dict[str, Callable[..., Value]] = {
    **{name: _arithmetic("f" + name) for name in ("add", "sub", "mul")},
    **{name: _compare(sign) for name, sign in dict(gt=">", ge=">=", lt="<", le="<=", eq="==", ne="!=").items()},
    **{name: _intrinsic(llvm) for name, llvm in dict(max="maximum", min="minimum", abs="fabs").items()},
    **dict.fromkeys(("copy", "stop_gradient"), lambda code, x, **_: x),
    "neg": lambda code, x, **_: code.fneg(x),
    "sign": _sign,
    "square": lambda code, x, **_: _power(code, x, 2),
    "integer_pow": lambda code, x, y: _power(code, x, y),
    "clamp": lambda code, low, x, high: code.intrinsic("minimum", code.intrinsic("maximum", x, low), high),
    "select_n": lambda code, which, a, b: code.select(_convert(code, which, np.bool_), b, a),
    "convert_element_type": lambda code, x, new_dtype, **_: _convert(code, x, new_dtype),
}
RULES: dict[str, Callable[..., Value]] = {
    **ON_INTEGERS,
    **{name: _intrinsic(name) for name in ("sqrt", "floor", "ceil", "log", "tanh", "sin", "cos", "pow")},
    "div": _arithmetic("fdiv"),
    "exp": lambda code, x, **_: _exp(code, x),
    "logistic": lambda code, x, **_: _power(code, code.fadd(_like(x, 1), _exp(code, code.fneg(x))), -1),
    "rsqrt": lambda code, x, **_: _power(code, code.intrinsic("sqrt", x), -1),
    "and": Code.and_,
    "or": Code.or_,
    "xor": Code.xor,
    "not": Code.not_,
}
ON_BOOLS = {"and", "or", "xor", "not", "eq", "ne", "select_n", "convert_element_type", "copy", "stop_gradient"}


def _equations(closed: Any) -> Iterator[Any]:
    for equation in closed.jaxpr.eqns:
        name = equation.primitive.name
        yield from _equations(equation.params[CALLS[name]]) if name in CALLS else [equation]


def check(cell: Cell) -> None:
    """Raises Unsupported if the neuron needs more than RULES."""
    allowed: dict[str, Any] = {"float32": RULES, "int32": ON_INTEGERS, "bool": ON_BOOLS}
    for equation in _equations(cell.jaxpr):
        name = equation.primitive.name
        if name not in RULES or len(equation.invars) > 3:
            raise Unsupported(f"the neuron's step uses `{name}`")
        for aval in (v.aval for v in equation.invars):
            if aval.shape or name not in allowed.get(aval.dtype.name, ()):
                raise Unsupported(f"the neuron's step uses `{name}` on {aval.str_short()}")


def emit(code: Code, closed: Any, arguments: Sequence[Value], width: int) -> list[Value]:
    def literal(value: Any) -> Value:
        return (
            constant(int(value), width, BIT)
            if np.result_type(value) == np.bool_
            else constant(float(value), width, F32)
        )

    def read(variable: Any) -> Value:
        return literal(variable.val) if isinstance(variable, Literal) else values[variable]

    jaxpr = closed.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*map(literal, closed.consts), *arguments], strict=True))
    for equation in jaxpr.eqns:
        name, inputs = equation.primitive.name, [read(v) for v in equation.invars]
        if name in CALLS:
            outputs = emit(code, equation.params[CALLS[name]], inputs, width)
        else:
            outputs = [RULES[name](code, *inputs, **equation.params)]
        values.update(zip(equation.outvars, outputs, strict=True))
    return [read(v) for v in jaxpr.outvars]
