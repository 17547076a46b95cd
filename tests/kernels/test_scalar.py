"""The scalar translation, as native code, against JAX itself and against float64."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from jax import lax

from neuroevo.kernels import scalar
from neuroevo.kernels.events import ffi, programs
from neuroevo.kernels.layer import Unsupported

LANES = 8
TABLE = np.float32(np.random.default_rng(0).normal(size=(7, 3)))
EDGES = np.float32([0.0, -0.0, 0.5, -0.5, 1.5, 2.5, -2.5, 1.0, -1.0, 3e9, -3e9, np.inf, -np.inf, np.nan])


def emit(code, program, group):
    with group() as (given, result, _):

        def read(i):
            return programs.from_word(code, code.read(code.row(given, i), 0, LANES), program.inputs[i])

        for i, value in enumerate(programs.emit_program(code, program, read, LANES)):
            code.write(code.row(result, i), 0, programs.to_word(code, value))


def native(function, *arguments):
    """`vmap(function)(*arguments)`, through its scalar program."""
    closed, like = jax.make_jaxpr(function, return_shape=True)(*(x[0] for x in arguments))
    program, _ = scalar.translate(closed)

    def lanes(*arguments):
        result = jax.ShapeDtypeStruct((len(program.outputs), LANES), np.int32)
        words = ffi.call(emit, program, jax.vmap(scalar.pack)(arguments).T, result, scratch=1)
        return words.T

    words = jax.jit(jax.vmap(lanes))(*(x.reshape(-1, LANES, *x.shape[1:]) for x in arguments))
    words, start, leaves = np.asarray(words).reshape(len(arguments[0]), -1), 0, []
    for leaf in jax.tree.leaves(like):
        part = np.ascontiguousarray(words[:, start : start + leaf.size]).reshape(len(words), *leaf.shape)
        leaves.append(part.view(leaf.dtype) if leaf.dtype.itemsize == 4 else part.astype(leaf.dtype))
        start += leaf.size
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def assert_like_jax(function, *arguments, tolerance=2e-5):
    got, expected = native(function, *arguments), jax.jit(jax.vmap(function))(*arguments)
    for name, value in expected.items():
        if value.dtype == np.float32:
            np.testing.assert_allclose(got[name], value, tolerance, tolerance, err_msg=name)
        else:
            np.testing.assert_array_equal(got[name], value, err_msg=name)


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
    "cbrt": (jnp.cbrt, np.cbrt, spread(1e-3, 1e3), 4),
    "power": (lambda x: x**1.5, lambda x: x**1.5, spread(1e-2, 1e2, False), 8),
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


def test_integers_are_exact_and_wrap_around():
    def function(i, j):
        u, v, small = i.astype(jnp.uint32), j.astype(jnp.uint32), i.astype(jnp.int8)
        return {
            "arithmetic": jnp.stack([i + j, i * j, -i, abs(i), i**3, jnp.sign(i), jnp.maximum(i, j), i // 7, i % 7]),
            "division": jnp.stack([i // j, i % j, lax.div(i, j), lax.rem(i, j)]),
            "bits": jnp.stack([i & j, i | j, i ^ j, ~i, i << j, i >> j]),
            "unsigned": jnp.stack([u >> v, lax.div(u, v), lax.rem(u, v), jnp.minimum(u, v), u * v]),
            "short": jnp.stack([small * small + 100, -small, small // 3]),
            "byte": i.astype(jnp.uint8) - 1,
            "floats": jnp.stack([i.astype(jnp.float32), u.astype(jnp.float32)]),
            "bools": jnp.stack([(i > 0) == (j > 0), (i > 0) > (j > 0), jnp.where(u < v, i > 1, j > 1), (i > 0) ^ True]),
        }

    values = np.int32([0, 1, -1, 2, 5, -7, 31, 32, 33, 127, -128, 300, 2**24 + 1, 2**31 - 1, -(2**31), -(2**24) - 3])
    assert_like_jax(function, *(x.ravel() for x in np.meshgrid(values, values)), tolerance=0)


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


def algebra(x, i):
    general = jnp.roll(x.reshape(2, 3).T @ x.reshape(2, 3) + jnp.eye(3), 1, 0)  # its pivots are not on the diagonal
    positive = general @ general.T
    return {
        "solve": jnp.linalg.solve(general, x[:3]),
        "inverse": jnp.linalg.inv(general),
        "determinant": jnp.linalg.det(jnp.diag(x[:4]) + 1),
        "cholesky": jnp.linalg.cholesky(positive),
        "positive": jax.scipy.linalg.solve(positive, x[3:], assume_a="pos"),
    }


def random_numbers(x, i):
    first, second = jax.random.split(jax.random.fold_in(jax.random.key(i[0]), i[1]))
    key = lax.cond(x[0] > 0, lambda: first, lambda: second)
    return {
        "key": jax.random.key_data(key),
        "normal": jax.random.normal(key, (2,)),
        "choice": jax.random.categorical(key, x[:3]),
        "integer": jax.random.randint(first, (), -3, 11),
    }


@pytest.mark.parametrize(
    "function",
    [arrays, indexing, control_flow, *(pytest.param(f, marks=pytest.mark.slow) for f in (algebra, random_numbers))],
)
def test_a_function_of_arrays_gives_what_jax_gives(function):
    rng = np.random.default_rng(2)
    x, i = np.float32(rng.normal(size=(256, 6))), np.int32(rng.integers(-8, 9, (256, 2)))  # many are out of range
    assert_like_jax(function, x, i, tolerance=2e-4 if function is algebra else 2e-5)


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
