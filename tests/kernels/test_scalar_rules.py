"""Each rule of the scalar translation against JAX, on generated shapes, parameters and values."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import jaxprs_in_params
from scalar_helpers import EDGES, assert_like_jax

from neuroevo.kernels import scalar
from neuroevo.kernels.layer import Unsupported
from neuroevo.kernels.scalar import functions, translation

DTYPES = ["float32", "int32", "uint32", "int16", "int8", "uint8", "bool"]
ORDERED = "lt le gt ge eq ne max min"
NUMERIC = f"{ORDERED} add sub mul div rem neg sign square clamp"
BITS = "bitwise_and bitwise_or bitwise_xor bitwise_not"
WHOLE = f"{NUMERIC} {BITS} shift_left"
ELEMENTWISE = {
    "float32": f"{NUMERIC} abs floor ceil pow nextafter is_finite {' '.join(functions.FUNCTIONS)}",
    "int32": f"{WHOLE} abs shift_right_arithmetic shift_right_logical",
    "uint32": f"{WHOLE} shift_right_arithmetic shift_right_logical",
    "int16": f"{WHOLE} abs",
    "int8": f"{WHOLE} abs",
    "uint8": WHOLE,
    "bool": f"{ORDERED} {BITS}",
}


def values(rng, dtype, *shape):
    """A mixture of small numbers, which often tie, of the type's edges, and of any others."""
    if dtype == "bool":
        return rng.random(shape) < 0.5
    if dtype == "float32":
        edges = EDGES[np.abs(EDGES) != 3e9]  # the sine of that is not defined to one radian
        kinds = rng.integers(-3, 4, shape), rng.choice(edges, shape), rng.normal(size=shape) * 4
    else:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        kinds = rng.integers(-3, 4, shape), rng.choice([low, high, 7, 8, 31, 32], shape), rng.integers(low, high, shape)
    return np.choose(rng.integers(3, size=shape), kinds).astype(dtype)


def elementwise(dtype, *x):
    results = {f"to {other}": x[0].astype(other) for other in DTYPES}
    for name in ELEMENTWISE[dtype].split():
        function = getattr(lax, name, None) or getattr(jnp, name)
        arguments = inspect.signature(function).parameters.values()
        results[name] = function(*x[: sum(argument.default is argument.empty for argument in arguments)])
    results["select"] = lax.select_n((x[0] > x[1]).astype("int32") + (x[0] > x[2]), *x)
    if dtype != "bool":
        results |= {f"power {y}": lax.integer_pow(x[0], y) for y in (0, 1, 2, 5, *[-3] * (dtype == "float32"))}
        results["by a constant"] = lax.div(x[0], np.array(3, dtype))
    if dtype == "float32":
        results |= {f"round {method}": lax.round(x[0], method) for method in lax.RoundingMethod}
        results |= {f"to the {y}": x[0] ** y for y in (0.5, -0.5, 2.0, -3.0, 17.0)}
        results["bits"] = lax.bitcast_convert_type(x[0], "uint32")
        results["place"] = jnp.searchsorted(jnp.sort(jnp.stack(x[1:])), x[0], method="compare_all")
        results["slope"] = jax.grad(lambda x: x * jnp.arcsin(x / 99))(x[0])
    return results


@pytest.mark.parametrize("dtype", [d if d == "int8" else pytest.param(d, marks=pytest.mark.slow) for d in DTYPES])
def test_each_elementwise_rule(dtype):
    assert_like_jax(functools.partial(elementwise, dtype), *values(np.random.default_rng(0), dtype, 3, 4096))


def on_arrays(seed, x, i):
    """Each primitive on arrays, with parameters drawn for a three-dimensional x. `i` has four indices."""
    rng, shape = np.random.default_rng(seed), x.shape
    axis, order, reverse = int(rng.integers(3)), tuple(rng.permutation(3).tolist()), bool(rng.integers(2))
    axes, sizes = order[: rng.integers(1, 4)], [int(rng.integers(1, n + 1)) for n in shape]
    starts = [int(rng.integers(n - size + 1)) for n, size in zip(shape, sizes, strict=True)]
    block = lax.slice(x, starts, np.add(starts, sizes).tolist())
    mode, row, places = rng.choice(["clip", "fill"]), x[0, 0], (slice(None),) * axis + (i[:2],)
    results = {
        "moved": [lax.reshape(x, (x.size,), order), x.transpose(order), lax.rev(x, axes), jnp.tile(row, (2, 2))],
        "cut": [block, lax.slice(x, starts, shape, rng.integers(1, 3, 3).tolist()), *jnp.split(x, [1], axis)],
        "joined": [jnp.concatenate([x, x[::-1]], axis), jnp.stack([x, x[::-1]], axis), *jnp.unstack(x, axis=axis)],
        "widened": [
            lax.broadcast_in_dim(x[0], (shape[1], 2, shape[2]), (0, 2)),
            lax.broadcasted_iota("int8", shape, axis),
        ],
        "padded": lax.pad(x, row[0], [*map(tuple, rng.integers([-1, 0, 0], 2, (3, 3)).tolist())]),
        "unchanged": [jnp.copy(row), lax.stop_gradient(row), lax.optimization_barrier(row), jax.device_put(row)],
        "named": checkpoint_name(row, "row"),
        "extremes": [x.max(axes), x.min(axes), x.argmax(axis), x.argmin(axis)],
        "sorted": [*lax.sort((x, x[::-1], x[:, ::-1]), axis, num_keys=1 + reverse), jnp.argsort(row, descending=True)],
        "product": lax.dot_general(x, x[::-1], ((order[:1],) * 2, (order[1 : 2 + reverse],) * 2)),
        "read": [lax.dynamic_slice(x, i[:3], sizes), x.at[places].get(mode=mode), x.at[i[:2], :, i[2:]].get(mode=mode)],
        "read in each row": jnp.take_along_axis(x[0, :2], i.reshape(2, 2), 1, mode=mode),
        "written": [lax.dynamic_update_slice(x, block, i[:3]), x.at[i[0], :, i[1]].set(x[0, :, 0], mode=mode)],
        "written in each row": jax.vmap(lambda x, i: x.at[i].set(row[0], mode=mode))(x[0, :2], i[:2]),
        "branches": [lax.switch(i[0], [jnp.flip, jnp.sort, jnp.copy], row), jax.checkpoint(jnp.flip)(row)],
        "platform": lax.platform_dependent(row, tpu=jnp.sort, cpu=jnp.flip, default=jnp.copy),
        "loops": [
            lax.scan(lambda best, x: (jnp.maximum(best, x), best), x[0], x, reverse=reverse, unroll=2),
            lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, jnp.roll(c[1], 1)), (0, row)),
        ],
    }
    if x.dtype != "float32":
        results["bits"] = [reduce(x, axes) for reduce in (lax.reduce_and, lax.reduce_or, lax.reduce_xor)]
    if x.dtype != "bool":
        results["sums"] = [lax.reduce_sum(x, axes), lax.reduce_prod(x, axes[:1])]
        results["running"] = [f(x, axis, reverse) for f in (lax.cumsum, lax.cumprod, lax.cummax, lax.cummin)]
        results["largest"] = lax.top_k(jnp.nan_to_num(x[0]), sizes[2])
        updates = "add", "subtract", "multiply", "min", "max"
        results["combined"] = [getattr(x.at[places], name)(row[0], mode=mode) for name in updates]
    return results


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "dtype"), list(enumerate(["float32", "int32", "uint8", "bool"])))
def test_each_rule_for_arrays(seed, dtype):
    rng = np.random.default_rng(seed)
    x = values(rng, dtype, 256, *rng.permutation([2, 2, 3]))
    i = rng.integers(-4, 5, (256, 4)).astype(["int32", "int8", "uint32", "uint8"][seed % 4])
    assert_like_jax(functools.partial(on_arrays, seed), x, i, tolerance=1e-4, interpreted=True)


def algebra(x):
    results = {"lu": lax.linalg.lu(x), "wide lu": lax.linalg.lu(x[:2]), "solve": jnp.linalg.solve(x, x[0] + 1)}
    results["cholesky"] = lax.linalg.cholesky(jnp.stack([x @ x.T + jnp.eye(3), -jnp.eye(3) * x**2]))
    for flags in np.ndindex(2, 2, 2, 2):
        options = dict(zip(("left_side", "lower", "transpose_a", "unit_diagonal"), map(bool, flags), strict=True))
        results[str(options)] = lax.linalg.triangular_solve(x + 5 * jnp.eye(3), x.T, **options)
    return results


@pytest.mark.slow
def test_each_rule_of_linear_algebra():
    x = np.float32(np.random.default_rng(0).normal(size=(64, 3, 3)))
    assert_like_jax(algebra, x, tolerance=1e-3, interpreted=True)


def random_numbers(i):
    keys = jax.random.split(jax.random.fold_in(jax.random.key(i[0]), i[1]), (2, 1))
    key = jax.random.wrap_key_data(jax.random.key_data(jnp.where(i[0] > 0, keys[0, 0], keys[1, 0])))
    return {"bits": jax.random.bits(key, (2, 2)), "normal": jax.random.normal(key)}


@pytest.mark.slow
def test_each_rule_for_keys():
    assert_like_jax(random_numbers, values(np.random.default_rng(0), "int32", 256, 2), interpreted=True)


def equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner)


@pytest.mark.slow
def test_the_cases_above_reach_every_rule_and_each_refuses_a_parameter_that_it_does_not_know():
    def everything(x, i):
        cube = jnp.ones((2, 2, 3), "int32") * i[0]
        of_scalars = elementwise("float32", *x[0]), elementwise("int32", *i[:3])
        return of_scalars, on_arrays(0, cube, i), algebra(x), random_numbers(i)

    closed = jax.make_jaxpr(everything)(np.ones((3, 3), "float32"), np.ones(4, "int32"))
    found = {e.primitive.name.replace("scatter_", "scatter-"): e for e in equations(closed.jaxpr)}
    in_some_versions_of_jax = "log2 one_minus_square fma fmuladd polynomial stack unstack tile lt_to le_to eq_to"
    without_arithmetic = "pvary sharding_constraint empty"
    assert set(translation.RULES) - set(found) <= {*in_some_versions_of_jax.split(), *without_arithmetic.split()}

    for name in found.keys() - {"call_hi_primitive"}:  # which is translated through JAX's own rule for it
        novel = found[name].replace(params=found[name].params | {"novel": 1})
        given = list(dict.fromkeys(v for v in novel.invars if not hasattr(v, "val")))
        if given:  # or else it is a constant, which JAX works out
            alone = closed.jaxpr.replace(constvars=[], invars=given, eqns=[novel], outvars=novel.outvars)
            with pytest.raises(Unsupported, match="with `novel`"):
                scalar.translate(jax.extend.core.ClosedJaxpr(alone, []))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x.at[1].apply(jnp.sin), "`scatter` with `update_jaxpr`"),
        (lambda x: lax.exp(x, accuracy=lax.Tolerance(atol=0.1)), "`exp` with `accuracy`"),
        (lambda x: lax.dot(x, x, precision=lax.DotAlgorithmPreset.BF16_BF16_F32), "precision BF16_BF16_F32"),
    ],
)
def test_a_parameter_that_changes_the_result_is_never_ignored(function, reason):
    with pytest.raises(Unsupported, match=reason):
        scalar.translate(jax.make_jaxpr(function)(np.ones(3, np.float32)))
