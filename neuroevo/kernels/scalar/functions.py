"""Elementary functions as polynomials, good to a few units in the last place of a float32.

A back end then needs no mathematical library, and a CPU computes all lanes of a vector at once.
"""

import functools
import math
import statistics
from collections.abc import Callable, Sequence

import numpy as np

from neuroevo.kernels.scalar.program import BOOL, FLOAT, INT, Scalar, apply, bitcast, constant, convert, select

SIGN = -(2**31)
LOG2_HIGH = 355 / 512  # the leading bits of log 2, whose product with an exponent is exact


def is_nan(x: Scalar) -> Scalar:
    return apply("ne", x, x)


def maximum(a: Scalar, b: Scalar | float) -> Scalar:
    """NaN if either is."""
    return _extreme(a, b, lambda a, b: a < b)


def minimum(a: Scalar, b: Scalar | float) -> Scalar:
    return _extreme(a, b, lambda a, b: a > b)


def _extreme(a: Scalar, b: Scalar | float, loses: Callable[[Scalar, Scalar], Scalar]) -> Scalar:
    b = b if isinstance(b, Scalar) else constant(b, a.dtype)
    if a.known:
        a, b = b, a
    return select(loses(a, b) | is_nan(b) if b.dtype.kind == "f" else loses(a, b), b, a)


def clip(x: Scalar, low: Scalar | float, high: Scalar | float) -> Scalar:
    return minimum(maximum(x, low), high)


def times_sign(x: Scalar, sign: Scalar) -> Scalar:
    return bitcast(bitcast(x, INT) ^ (bitcast(sign, INT) & SIGN), FLOAT)


@functools.cache
def _fit(function: Callable[[float], float], low: float, high: float, terms: int) -> Sequence[float]:
    """The polynomial that meets `function` at Chebyshev's points, which is nearly the best; highest power first."""
    points = (low + high) / 2 + (high - low) / 2 * np.cos(np.pi * (np.arange(terms) + 0.5) / terms)
    return np.linalg.solve(np.vander(points), [function(point) for point in points]).tolist()


def _near(function: Callable[[float], float], x: Scalar, low: float, high: float, terms: int) -> Scalar:
    """`function(x)`, for x from low to high."""
    first, *rest = _fit(function, low, high, terms)
    total = constant(first, FLOAT)
    for coefficient in rest:
        total = total * x + coefficient
    return total


def _odd(function: Callable[[float], float], x: Scalar, limit: float, terms: int) -> Scalar:
    """An odd function of slope 1 at zero, for x up to `limit` in size."""
    square = x * x
    return x + x * square * _near(_odd_rest(function), square, 0.0, limit**2, terms)


@functools.cache
def _odd_rest(function: Callable[[float], float]) -> Callable[[float], float]:
    return lambda square: (function(math.sqrt(square)) / math.sqrt(square) - 1) / square


def _exp_rest(r: float) -> float:
    return sum(r**k / math.factorial(k + 2) for k in range(12))


def _exp_parts(x: Scalar) -> tuple[Scalar, Scalar]:
    """n and `exp(r) - 1`, where x is `n log 2 + r`."""
    n = apply("round", x * (1 / math.log(2)))
    r = x + n * -LOG2_HIGH + n * (LOG2_HIGH - math.log(2))
    return convert(n, INT), r + r * r * _near(_exp_rest, r, -0.35, 0.35, 5)


def _two_to(n: Scalar) -> Scalar:
    return bitcast((n + 127) << 23, FLOAT)


def _scaled(x: Scalar, n: Scalar) -> Scalar:
    return x * _two_to(n >> 1) * _two_to(n - (n >> 1))  # 2^n alone may be out of range


def exp(x: Scalar) -> Scalar:
    n, rest = _exp_parts(clip(x, -104.0, 89.0))
    return _scaled(rest + 1, n)


def _bounded_expm1(x: Scalar) -> Scalar:
    n, rest = _exp_parts(x)
    return _two_to(n) * rest + (_two_to(n) - 1)


def expm1(x: Scalar) -> Scalar:
    return select(abs(x) < 20, _bounded_expm1(x), exp(x) - 1)


def tanh(x: Scalar) -> Scalar:
    grown = _bounded_expm1(minimum(abs(x), 10.0) * 2)
    return times_sign(grown / (grown + 2), x)


def _exponent_and_mantissa(x: Scalar) -> tuple[Scalar, Scalar]:
    """n and m, where x is `m 2^n` and m is near 1."""
    bits = bitcast(x, INT)
    n = (bits - bitcast(constant(math.sqrt(0.5), FLOAT), INT)) >> 23
    m = bitcast(bits - (n << 23), FLOAT)
    return convert(n, FLOAT), m


def _log_parts(x: Scalar) -> tuple[Scalar, Scalar]:
    """n and `log m`."""
    n, m = _exponent_and_mantissa(x)
    return n, _odd(math.atanh, (m - 1) / (m + 1), 0.172, 3) * 2


def _logarithm(x: Scalar, usual: Scalar) -> Scalar:
    """`usual` for a finite x above zero, and else what any logarithm of x is."""
    return select(x > 0, select(x < math.inf, usual, x), select(apply("eq", x, 0), -math.inf, math.nan))


def log(x: Scalar) -> Scalar:
    n, rest = _log_parts(x)
    return _logarithm(x, n * LOG2_HIGH + (rest + n * (math.log(2) - LOG2_HIGH)))


def log1p(x: Scalar) -> Scalar:
    near = _odd(math.atanh, x / (x + 2), 0.172, 3) * 2
    return select(abs(x) < 0.29, near, log(x + 1))


# A power must be exact where its result is a float, as in `49 ** 0.5`, so it is computed with about 30 bits. A long
# number is a pair: a head of 12 bits, and the rest. A product of heads is exact, whether or not a compiler fuses it.
Long = tuple[Scalar, Scalar]


def _head(x: Scalar) -> Scalar:
    return bitcast(bitcast(x, INT) & -(2**12), FLOAT)


def _long(a: Scalar, b: Scalar | float = 0.0) -> Long:
    """`a + b`, where b is much the smaller."""
    head = _head(a + b)
    return head, a - head + b


def _long_constant(value: float) -> Long:
    head = _head(constant(value, FLOAT))
    return head, constant(value - float(head.value), FLOAT)


def _times(a: Long, b: Long) -> tuple[Scalar, Scalar]:
    """Two numbers whose sum is the product. The second is much the smaller."""
    return a[0] * b[0], a[0] * b[1] + a[1] * (b[0] + b[1])


def _long_log2(x: Scalar) -> Long:
    """For a finite x above zero."""
    n, m = _exponent_and_mantissa(x)
    u = m - 1
    s, (high, low) = u / (u + 2), _long(u)
    head = _head(s)
    rest = (u - head * 2 - head * high - head * low) / (u + 2)  # what the head lacks of the true quotient
    rest += s * (s * s) * _near(_odd_rest(math.atanh), s * s, 0.0, 0.172**2, 4)  # log m is `2 atanh(s)`
    large, small = _times((head, rest), _long_constant(2 / math.log(2)))
    head = _head(n + large + small)
    return head, n - head + large + small


def _long_exp2(large: Scalar, small: Scalar) -> Scalar:
    """2 to the power of `large + small`, which is from -160 to 160."""
    n = apply("round", large + small)
    high, low = _times(_long(large - n, small), _long_constant(math.log(2)))
    r, leading = high + low, high + 1
    rest = (1 - leading + high) + (low + r * r * _near(_exp_rest, r, -0.35, 0.35, 6))
    return _scaled(leading + rest, convert(n, INT))


def _positive_power(x: Scalar, y: Long, is_positive: Scalar) -> Scalar:
    """x to the power of y, for x from zero on, and a y that `is_positive` or else negative."""
    large, small = _times(_long_log2(x), y)
    is_usual = (x > 0) & (x < math.inf) & (abs(large + small) < 160)
    extreme = select(is_nan(x), x, select((x > 1) ^ is_positive, 0.0, math.inf))
    return select(is_usual, _long_exp2(large, small), extreme)


def power(x: Scalar, y: Scalar) -> Scalar:
    if y.known and float(y.value).is_integer() and abs(y.value) <= 16:
        return integer_power(x, int(y.value))
    if y.equals(0.5):
        return select(apply("eq", x, -math.inf), math.inf, abs(_root(x)))
    size = select(apply("eq", abs(x), 1), 1.0, select(is_nan(y), y, _positive_power(abs(x), _long(y), y > 0)))
    whole = apply("eq", apply("floor", y), y)
    odd = whole & apply("ne", apply("floor", y * 0.5), y * 0.5)
    result = select((x < 0) & (x > -math.inf) & ~whole, math.nan, select(odd, times_sign(size, x), size))
    return select(apply("eq", y, 0), 1.0, result)


def cbrt(x: Scalar) -> Scalar:
    return times_sign(_positive_power(abs(x), _long_constant(1 / 3), constant(True, BOOL)), x)


def exp2(x: Scalar) -> Scalar:
    return _long_exp2(clip(x, -160.0, 160.0), constant(0, FLOAT))


def log2(x: Scalar) -> Scalar:
    n, rest = _log_parts(x)
    return _logarithm(x, n + rest * (1 / math.log(2)))


def integer_power(x: Scalar, y: int) -> Scalar:
    if y < 0:
        return 1 / integer_power(x, -y)
    if y == 0:
        return constant(1, x.dtype)
    half = integer_power(x * x, y // 2)
    return half * x if y % 2 else half


def _cos_rest(square: float) -> float:
    return (math.cos(math.sqrt(square)) - 1) / square


def _sine(x: Scalar, quarters: int) -> Scalar:
    """The sine of x and some quarter turns. Beyond 10^7, where floats are a radian apart, it is only bounded."""
    # Pi / 2 and the number of quarter turns are both cut into pieces of 12 bits, whose products are exact.
    first = round(math.pi / 2 * 2**11) / 2**11
    second = round((math.pi / 2 - first) * 2**23) / 2**23
    third = math.pi / 2 - first - second
    high = apply("round", x * (2 / math.pi / 4096)) * 4096
    r = x + high * -first + high * -second
    low = apply("round", r * (2 / math.pi) + high * (-third * 2 / math.pi))
    r = r + low * -first + low * -second + (high + low) * -third
    r = clip(r, -0.81, 0.81)
    turns = convert(low, INT) + quarters
    cosine = r * r * _near(_cos_rest, r * r, 0.0, 0.81**2, 4) + 1
    value = select(apply("eq", turns & 1, 0), _odd(math.sin, r, 0.81, 3), cosine)
    return times_sign(value, turns << 30)


def sin(x: Scalar) -> Scalar:
    return _sine(x, 0)


def cos(x: Scalar) -> Scalar:
    return _sine(x, 1)


def atan2(y: Scalar, x: Scalar) -> Scalar:
    steep = abs(y) > abs(x)
    small, large = select(steep, abs(x), abs(y)), select(steep, abs(y), abs(x))
    ratio = select(apply("eq", small, large), select(large > 0, 1.0, 0.0), small / large)
    angle = _odd(math.atan, ratio, 1.0, 9)
    angle = select(steep, math.pi / 2 - angle, angle)
    return times_sign(select(bitcast(x, INT) < 0, math.pi - angle, angle), y)


def _scaled_erf(x: float) -> float:
    return math.erf(x) * math.sqrt(math.pi) / 2


def _erfc_rest(t: float) -> float:
    x = 1 / (t + 0.3) - 2
    return math.erfc(x) * math.exp(x * x) * (x + 2)


def _tail(x: Scalar) -> Scalar:
    """`erfc(x)`, for x from 0 on."""
    t = 1 / (minimum(x, 10.0) + 2)
    return exp(-(x * x)) * t * _near(_erfc_rest, t - 0.3, 1 / 12 - 0.3, 0.2, 10)


def erf(x: Scalar) -> Scalar:
    near = _odd(_scaled_erf, x, 1.0, 6) * (2 / math.sqrt(math.pi))
    return select(abs(x) < 1, near, times_sign(1 - _tail(abs(x)), x))


def erfc(x: Scalar) -> Scalar:
    return select(x < 0, 2 - _tail(abs(x)), _tail(abs(x)))


def _root(x: Scalar) -> Scalar:
    return apply("sqrt", x)


def _erf_inv_ratio(w: float) -> float:
    """`erf_inv(x) / x`, where w is `-log(1 - x^2)`."""
    x = math.sqrt(-math.expm1(-w))
    return statistics.NormalDist().inv_cdf((1 + x) / 2) / math.sqrt(2) / x


def _erf_inv_middle(offset: float) -> float:
    return _erf_inv_ratio(offset + 2.5)


def _erf_inv_end(offset: float) -> float:
    return _erf_inv_ratio((offset + 3) ** 2)


def erf_inv(x: Scalar) -> Scalar:
    """In the two ranges of Giles, "Approximating the erfinv function" (2010)."""
    w = -log((1 - x) * (1 + x))
    middle, end = _near(_erf_inv_middle, w - 2.5, -2.5, 2.5, 10), _near(_erf_inv_end, _root(w) - 3, -0.77, 1.1, 10)
    return x * select(w < 5, middle, select(w < math.inf, end, w))


def _sinh(x: Scalar) -> Scalar:
    grown = expm1(abs(x))
    return times_sign(select(grown < 1e9, grown + grown / (grown + 1), grown) * 0.5, x)


def _asinh(x: Scalar) -> Scalar:
    usual = log1p(abs(x) + x * x / (_root(x * x + 1) + 1))
    return times_sign(select(abs(x) < 1e9, usual, log(abs(x)) + math.log(2)), x)


def _acosh(x: Scalar) -> Scalar:
    return select(x < 1e9, log1p(x - 1 + _root(x - 1) * _root(x + 1)), log(x) + math.log(2))


# By the names of JAX's primitives.
FUNCTIONS: dict[str, Callable[..., Scalar]] = {
    **{function.__name__: function for function in (exp, expm1, log, log1p, tanh, sin, cos, atan2, erf, erfc)},
    **{function.__name__: function for function in (erf_inv, cbrt, exp2, log2)},
    "sqrt": _root,
    "rsqrt": lambda x: 1 / _root(x),
    "logistic": lambda x: 1 / (exp(-x) + 1),
    "tan": lambda x: sin(x) / cos(x),
    "atan": lambda x: atan2(x, constant(1, FLOAT)),
    "asin": lambda x: atan2(x, _root((1 - x) * (1 + x))),
    "acos": lambda x: atan2(_root((1 - x) * (1 + x)), x),
    "sinh": _sinh,
    "cosh": lambda x: (exp(x) + 1 / exp(x)) * 0.5,
    "asinh": _asinh,
    "acosh": _acosh,
    "atanh": lambda x: (log1p(x) - log1p(-x)) * 0.5,
}
