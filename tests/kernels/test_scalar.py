"""The scalar translation, as native code, against JAX itself and against float64."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from jax import lax
from scalar_helpers import EDGES, assert_like_jax, native

from neuroevo.kernels import cell, scalar
from neuroevo.kernels.layer import Unsupported

TABLE = np.float32(np.random.default_rng(0).normal(size=(7, 3)))


def spread(low, high, signed=True):
    """Numbers whose logarithms are spread evenly."""
    rng = np.random.default_rng(1)
    sizes = np.exp(rng.uniform(math.log(low), math.log(high), 2**13))
    return np.float32(sizes * rng.choice([-1, 1] if signed else [1], len(sizes)))


# The function, its truth, where it is tried, and the error allowed, in units of 2^-23 of the result.
ACCURACY = {
    "exp": (jnp.exp, np.exp, spread(1e-6, 87), 1.5),
    "expm1": (jnp.expm1, np.expm1, spread(1e-9, 87), 2),
    "log": (jnp.log, np.log, spread(1e-37, 1e38, False), 2),
    "log near one": (jnp.log, np.log, 1 + spread(1e-6, 0.9), 2),
    "log1p": (jnp.log1p, np.log1p, np.maximum(spread(1e-9, 1e3), -0.999), 3),
    "tanh": (jnp.tanh, np.tanh, spread(1e-9, 50), 2),
    "sin": (jnp.sin, np.sin, spread(1e-9, 30), 2),
    "cos": (jnp.cos, np.cos, spread(1e-9, 30), 2),
    "tan": (jnp.tan, np.tan, spread(1e-9, 30), 3),
    "atan": (jnp.arctan, np.arctan, spread(1e-9, 1e9), 2),
    "asin": (jnp.arcsin, np.arcsin, spread(1e-6, 1), 3),
    "acos": (jnp.arccos, np.arccos, spread(1e-3, 1), 3),
    "sinh": (jnp.sinh, np.sinh, spread(1e-9, 87), 3),
    "cosh": (jnp.cosh, np.cosh, spread(1e-3, 87), 3),
    "asinh": (jnp.arcsinh, np.arcsinh, spread(1e-9, 1e30), 4),
    "acosh": (jnp.arccosh, np.arccosh, 1 + spread(1e-6, 1e30, False), 4),
    "atanh": (jnp.arctanh, np.arctanh, spread(1e-6, 0.9999), 3),
    "sigmoid": (jax.nn.sigmoid, scipy.special.expit, spread(1e-3, 80), 2),
    "cbrt": (jnp.cbrt, np.cbrt, spread(1e-37, 1e38), 0.6),
    "exp2": (jnp.exp2, np.exp2, spread(1e-6, 120), 0.6),
    "power": (lambda x: x**1.5, lambda x: x**1.5, spread(1e-24, 1e24, False), 0.6),
    "high power": (lambda x: x**99.5, lambda x: x**99.5, spread(0.5, 2, False), 1.5),
    "erf": (lax.erf, scipy.special.erf, spread(1e-6, 10), 2),
    "erfc": (lax.erfc, scipy.special.erfc, spread(1e-3, 3), 8),
    "erf_inv": (lax.erf_inv, scipy.special.erfinv, np.tanh(spread(1e-3, 8)), 4),
}


def test_functions_are_accurate_and_keep_their_special_values():
    def all_of(x):
        return [function(entry) for (function, *_), entry in zip(ACCURACY.values(), x, strict=True)]

    x = np.stack([np.concatenate([EDGES, [-2, 2], case[2]]) for case in ACCURACY.values()], 1, dtype=np.float32)
    for (name, (_, truth, _, allowed)), got, given in zip(ACCURACY.items(), native(all_of, x), x.T, strict=True):
        with np.errstate(all="ignore"):
            expected = truth(given.astype(float))
            edges = ~((np.abs(given[:16]) == 3e9) & (name in ("sin", "cos", "tan")))
            np.testing.assert_allclose(got[:16][edges], np.float32(expected[:16][edges]), 2e-6, 1e-37, err_msg=name)
        error = np.abs(got[16:] - expected[16:]) / np.maximum(np.abs(expected[16:]), 1e-37)
        assert error.max() * 2**23 <= allowed, name


def test_a_power_is_exact_where_its_result_is_a_float():
    # (r^q)^(p/q) is r^p, for q = 1, 2 or 4. A power of two in the root scales both.
    cases = [
        ((root * scale) ** q, p / q, (root * scale) ** p)
        for root in range(1, 4096, 2)
        for q in (1, 2, 4)
        for p in (range(-40, 41) if root == 1 else range(1, 16))
        for scale in (1.0, 2.0, 2.0**-3)
        if root ** max(p, q) < 2**24
    ]
    x, y, expected = np.float32(cases[: len(cases) // 8 * 8]).T
    assert len(x) > 25_000
    np.testing.assert_array_equal(native(jnp.power, x, y), expected)


def test_other_functions_are_exact_at_their_round_values():
    whole, n = np.float32(np.arange(256)), np.float32(np.resize(np.arange(-126, 128), 256))
    roots = native(lambda x: (x**0.5, jnp.cbrt(-x * x**0.5 / 8)), whole**2)
    np.testing.assert_array_equal(roots, [whole, -whole / 2])
    np.testing.assert_array_equal(native(lambda n: (jnp.exp2(n), 2**n, jnp.ldexp(1.0, n.astype(int))), n), [2**n] * 3)

    # JAX writes these as multiples of `log`, and so it is not always exact itself. Where it is, we must be.
    def logarithms(n):
        return jnp.stack([jnp.log2(n[0]), jnp.log10(n[1]), jnp.log(n[2]) / jnp.log(3.0)])

    exponents = np.stack([n, whole % 11, whole % 16], 1)
    powers = np.float32(np.float64([2, 10, 3]) ** exponents)
    is_exact = np.asarray(jax.jit(jax.vmap(logarithms))(powers) == exponents)
    assert is_exact.mean() > 0.5
    np.testing.assert_array_equal(native(logarithms, powers)[is_exact], exponents[is_exact])

    landmarks = {
        0.0: [(jnp.log, 1), (jnp.arccos, 1), (jnp.arccosh, 1), (jnp.sin, 0), (jnp.expm1, 0)],
        0.5: [(jax.nn.sigmoid, 0), (lax.rsqrt, 4)],
        1.0: [(jnp.exp, 0), (jnp.cos, 0), (jnp.cosh, 0), (jnp.sin, np.pi / 2), (jnp.cos, 2 * np.pi), (lax.erfc, 0)],
        -1.0: [(jnp.cos, np.pi), (jnp.tanh, -30), (lax.erf, -30)],
        np.pi / 4: [(jnp.arctan, 1)],
        np.pi / 2: [(jnp.arcsin, 1), (jnp.arccos, 0)],
        np.pi: [(jnp.arccos, -1)],
    }
    cases = [(function, x, y) for y, pairs in landmarks.items() for function, x in pairs]
    got = native(lambda one: jnp.stack([function(one * x) for function, x, _ in cases]), np.ones(8, np.float32))
    np.testing.assert_array_equal(got[0], np.float32([y for *_, y in cases]))


def test_a_remainder_is_exact_for_any_quotient():
    x, y = spread(1e-3, 1e30), spread(1e-3, 1e3)[::-1]
    np.testing.assert_array_equal(native(jnp.fmod, x, y), np.fmod(x, y))


def test_only_our_own_function_is_taken_for_a_rounded_product():
    @jax.jit
    def rounded(x):
        return jnp.round(x)

    program, _ = scalar.translate(jax.make_jaxpr(lambda x: (rounded(x), cell.rounded(x)))(np.float32(1)))
    assert [program.instructions[i].op for i in program.outputs] == ["round", "fence"]


def test_a_pole_that_has_spun_for_long_still_has_its_sine():
    x = np.concatenate([spread(30, 1e7), spread(1e7, 1e38)])
    sin, cos = native(lambda x: (jnp.sin(x), jnp.cos(x)), x)
    near = np.abs(x) <= 1e7
    np.testing.assert_allclose(sin[near], np.sin(x[near].astype(float)), atol=3e-7)
    np.testing.assert_allclose(cos[near], np.cos(x[near].astype(float)), atol=3e-7)
    np.testing.assert_allclose(sin**2 + cos**2, 1, atol=1e-5)


def test_floats_behave_as_in_jax_at_the_edges():
    def function(x, y):
        modest = jnp.clip(x, -1e3, 1e3)
        return {
            "extremes": jnp.stack([jnp.maximum(x, y), jnp.minimum(x, y), jnp.maximum(1.0, x), jnp.clip(x, -1, y)]),
            "rounding": jnp.stack([jnp.round(x), lax.round(x), jnp.floor(x), jnp.ceil(x), jnp.trunc(x), jnp.sign(x)]),
            "remainders": jnp.stack([modest % y, jnp.fmod(modest, y), modest % (2 * np.pi)]),
            "powers": jnp.stack([modest**y, x**3, x**-2, jnp.arctan2(x, y), jnp.hypot(x, y), jnp.nan_to_num(x)]),
            "whole": jnp.stack([x.astype(jnp.int32), x.astype(jnp.int8), x.astype(jnp.uint8)]),
            "unsigned": x.astype(jnp.uint32),
            "next": lax.bitcast_convert_type(jnp.nan_to_num(jnp.nextafter(x, y)), jnp.int32),
            "tests": jnp.stack([x < y, x >= y, x == y, x != y, jnp.isfinite(x), jnp.signbit(x), x.astype(bool)]),
            "best": jnp.stack([jnp.argmax(jnp.stack([x, y, x])), jnp.argmin(jnp.stack([1.0, x, y]))]),
            "order": jnp.argsort(jnp.stack([x, y, 0.5])),
        }

    values = np.concatenate([EDGES, np.float32([7, -3.25])])
    assert_like_jax(function, *(x.ravel() for x in np.meshgrid(values, values)))


def arrays(x, i):
    matrix = x.reshape(2, 3)
    return {
        "moved": jnp.concatenate([jnp.roll(x, 2), x[::-2], matrix.T.ravel(), jnp.tile(x[:2], 2), *jnp.split(x, [1])]),
        "padded": lax.pad(matrix, 9.0, [(1, 0, 1), (-1, 2, 0)]),
        "reduced": jnp.stack([x.sum(), x.prod(), x.max(), x.min(), x.std(), jnp.linalg.norm(x), jnp.median(x)]),
        "along": jnp.concatenate([matrix.sum(0), matrix.mean(1), jnp.cumsum(x), lax.cummax(x, reverse=True)]),
        "products": jnp.concatenate([TABLE @ x[:3], (matrix @ matrix.T).ravel(), jnp.cross(*matrix)]),
        "batched": jnp.einsum("bi,bj->bji", matrix, matrix[:, :2]),
        "soft": jnp.concatenate([jax.nn.softmax(x), jax.nn.softplus(x[:1]), jax.nn.one_hot(i[0], 4)]),
        "series": jnp.stack([jnp.polyval(x[:3], x[3]), jnp.log2(abs(x[0])), jnp.sinc(x[0]), jnp.arcsin(x[0] / 9)]),
        "tests": jnp.stack([(x > 0).any(), (x > -1).all()]),
        "places": jnp.concatenate([matrix.argmax(1), lax.top_k(x, 2)[1], (x > 0).sum()[None]]),
    }


def indexing(x, i):
    matrix = x.reshape(2, 3)
    return {
        "read": jnp.stack([x[i[0]], matrix[i[0], i[1]], jnp.asarray(TABLE)[i[0], i[1]]]),
        "rows": jnp.asarray(TABLE)[i],
        "bools": (x > 0).at[i[0]].set(True),
        "bytes": (250 + (x > 0)).astype(jnp.uint8).at[i].add(5),
        "flags": jnp.asarray(TABLE > 0)[i[0]],
        "filled": jnp.concatenate([jnp.take(x, i), x.at[i].get(mode="fill", fill_value=4.0)]),
        "each row": jnp.take_along_axis(matrix, i[:, None] % 3, 1),
        "window": lax.dynamic_slice(matrix, tuple(i), (1, 2)),
        "rolled": jnp.roll(x, i[0]),
        "set": jnp.stack([x.at[i[0]].set(1.0), x.at[i].add(x[:2]), x.at[1:3].multiply(2.0), x.at[i].max(0.0)]),
        "set rows": jnp.stack([matrix.at[:, i[0]].set(x[:2]), matrix.at[i[0], i[1]].set(0.0, mode="clip")]),
        "block": lax.dynamic_update_slice(x, -x[:2], i[:1]),
        "curve": jnp.interp(x[0], np.linspace(-1, 1, 7, dtype=np.float32), TABLE[:, 0]),
    }


def control_flow(x, i):
    def pendulum(y, _):
        return y + 0.1 * jnp.stack([y[1], -jnp.sin(y[0])]), y[0]

    return {
        "cond": lax.cond(x[0] > 0, jnp.square, jnp.negative, x),
        "switch": lax.switch(i[0], [jnp.sum, jnp.max, lambda x: 2.0], x),
        "scan": jnp.concatenate(lax.scan(pendulum, x[:2], length=3)),
        "reverse": lax.scan(lambda total, entry: (total / 2 + entry,) * 2, 0.0, x, reverse=True)[1],
        "fori": lax.fori_loop(0, 3, lambda k, x: x.at[k].add(x[k + 1]), x),
        "while": lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, c[1] * x[0]), (0, x))[1],
        "select": jnp.select([x < -1, x < 1], [x, 2 * x], 0.0),
        "gradient": jax.grad(lambda x: jnp.cos(x[0] * x[1]) + jax.nn.relu(x).sum())(x),
    }


@pytest.mark.parametrize("function", [arrays, indexing, control_flow])
def test_a_function_of_arrays_gives_what_jax_gives(function):
    rng = np.random.default_rng(2)
    x, i = np.float32(rng.normal(size=(256, 6))), np.int32(rng.integers(-8, 9, (256, 2)))  # many are out of range
    assert_like_jax(function, x, i)


def test_noise_is_hoisted_and_a_program_runs_in_jax_too():
    def function(key, x):
        first, second, unused = jax.random.split(key, 3)
        jax.random.normal(unused, (5,))
        choice = jax.random.categorical(first, x)
        return jnp.asarray(TABLE)[choice, 0] + x * jax.random.uniform(second, (4,))[1]

    key, x = jax.random.key(3), np.float32([0.5, 0.2, 0.4])
    program, noise = scalar.translate(jax.make_jaxpr(function)(key, x), keyed=True)
    assert noise.size == 3 + 1
    assert len(program.instructions) < 60  # one block of random bits alone would take more

    def translated(key, x):
        return jnp.stack(scalar.evaluate(program, [*x, *(scalar.from_word(word, x.dtype) for word in noise.draw(key))]))

    got, expected = jax.jit(jax.vmap(lambda key: (translated(key, x), function(key, x))))(jax.random.split(key, 16))
    np.testing.assert_allclose(got, expected, 1e-6, 1e-6)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: jnp.linalg.eigvalsh(jnp.outer(x, x)), r"`eigh` \(test_scalar.py:\d+\)"),
        (lambda x: lax.while_loop(lambda x: x[0] < 9, lambda x: 2 * x, x), "`while` loop whose length is not fixed"),
        (lambda x: lax.fori_loop(0, 10**9, lambda _, x: jnp.sin(x), x), "more than 8000 operations"),
        (lambda x: jnp.tile(x, 1000).sum(), "array of 3000 numbers"),
        (lambda x: x.astype(jnp.bfloat16) * 2, "bfloat16"),
        (lambda x: jax.debug.print("{}", x), "debug_"),
    ],
)
def test_what_cannot_be_translated_is_named(function, reason):
    with pytest.raises(Unsupported, match=reason):
        scalar.translate(jax.make_jaxpr(function)(np.ones(3, np.float32)))
