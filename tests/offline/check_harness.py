"""The harness itself: small kernels with known answers, and faults that it must find. See .ci/accelerators."""

import jax
import jax.numpy as jnp
import mosaic
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

THREADS = 128


def kernel(body, out_type, **settings):
    params = plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane)
    return plgpu.kernel(body, out_type=out_type, compiler_params=params, **settings)


def rotating(x, steps=5):
    """Passes values on by 32 places in each step, through shared memory. So each warp reads what another wrote."""

    def body(source, out, ring):
        def step(_, value):
            ring[pl.ds(0, THREADS)] = ring[pl.ds(THREADS, THREADS)] = value
            return jnp.tanh(ring[pl.ds(32, THREADS)]) + 0.5 * value

        out[...] = lax.fori_loop(0, steps, step, source[...])

    return kernel(body, jax.typeof(x), scratch_types=[plgpu.SMEM((2 * THREADS,), x.dtype)])(x)


def test_cudas_mathematics_gives_numpys_answers():
    """The compiler makes long runs of integer and float instructions of these. Sine branches for a large angle."""
    functions = [jnp.exp, jnp.tanh, jnp.sin, lambda x: jnp.sin(1e6 * x), lambda x: jnp.log(jnp.abs(x)), lambda x: 3 / x]
    functions.append(lambda x: (((100 * x).astype(jnp.int32) >> 2) * 7 ^ 5).astype(jnp.float32))

    def body(x, out):
        for row, function in enumerate(functions):
            out[row] = function(x[...])

    x = np.random.default_rng(0).normal(size=(3, THREADS)).astype(np.float32)
    with mosaic.emulated():
        found = jax.jit(jax.vmap(kernel(body, jax.ShapeDtypeStruct((len(functions), THREADS), x.dtype))))(x)
    np.testing.assert_allclose(found, np.stack([function(x) for function in functions], 1), rtol=2e-6, atol=2e-7)


def test_a_kernel_in_a_larger_program_under_two_vmaps():
    x = wanted = np.random.default_rng(0).normal(size=(2, 3, THREADS)).astype(np.float32)
    for _ in range(2):
        wanted = -wanted
        for _ in range(5):
            wanted = np.tanh(np.roll(wanted, -32, -1)) + np.float32(0.5) * wanted
    with mosaic.emulated() as kernels:
        found = jax.jit(lambda x: lax.fori_loop(0, 2, lambda _, x: jax.vmap(jax.vmap(rotating))(-x), x))(x)
    np.testing.assert_allclose(found, wanted, atol=1e-4)
    assert [np.prod(each.launch.grid) for each in kernels] == [6]


def test_a_planted_missing_barrier_is_found():
    with pytest.raises(mosaic.Fault, match="a race"), mosaic.emulated(plant=mosaic.without_barriers):
        jax.jit(rotating)(np.ones(THREADS, np.float32))


def test_a_planted_read_past_the_end_is_found():
    def body(x, start, out):
        out[...] = x[pl.ds(start[0], THREADS)]

    x = np.arange(2 * THREADS, dtype=np.float32)
    window = jax.jit(kernel(body, jax.ShapeDtypeStruct((THREADS,), x.dtype)))
    with pytest.raises(mosaic.Fault, match="outside parameter"), mosaic.emulated():
        np.testing.assert_array_equal(window(x, np.int32([THREADS])), x[THREADS:])
        window(x, np.int32([THREADS + 1]))


def test_the_figures_show_barriers_in_a_loop_and_planted_spills():
    (small,) = mosaic.compile(lambda x: rotating(x, 1009), np.ones(THREADS, np.float32))
    (loop,) = small.assembly.loops
    assert loop.barriers >= 2 and loop.instructions > loop.barriers and small.assembly.spilled_bytes == 0

    def body(x, out):  # 300 live values for each thread, which has 255 registers
        out[...] = lax.fori_loop(0, 99, lambda _, value: value * value + 1, x[...])

    x = jax.ShapeDtypeStruct((300 * THREADS,), np.float32)
    (large,) = mosaic.compile(kernel(body, x), x)
    assert large.assembly.registers == 255 and large.assembly.spilled_bytes > 0
    assert not any(loop.barriers for loop in large.assembly.loops)
