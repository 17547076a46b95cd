"""What is particular to the Pallas kernels, in the interpreters. tests/offline compiles them for accelerators."""

import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from pallas_cases import INTERPRETERS, Case, assert_parity, assert_same, equations, kernel_call, needs_triton

from neuroevo import kernels
from neuroevo.base.errors import UsageError
from neuroevo.kernels import cell, pallas
from neuroevo.kernels.layer import Inputs, Layer, Spec, rest
from neuroevo.kernels.neurons import MODELS, Neuron, spike
from neuroevo.kernels.pallas import blocks, tpu, triton

# With coefficients of zero, as padding has, this neuron's output is NaN.
DIVIDING = Neuron(lambda p, s, i, dt: ({"v": i}, spike(i) * (i * 0 + p["k"]) / p["k"]), state={"v": 0}, params={"k": 1})


# The plain interpreter fills the part of a block that is past its array with NaN, so a missing mask shows.
@needs_triton
@pytest.mark.parametrize(
    ("case", "options"),
    [
        pytest.param(Case(neuron=DIVIDING, outputs=1, rank=2), "rows=2", id="few-rows"),
        pytest.param(
            Case(neuron="alif", rows=18, inputs=40, spikes_in=True, held=False, steps=3),
            "rows=16,resident=1,depth=16",
            id="tiles",
        ),
        pytest.param(Case(rank=1, drive=True, dtype="bfloat16"), "rows=16,neurons=16,resident=1,depth=16", id="panels"),
        pytest.param(Case(recurrence="self", ragged=False, ticks=1), "neurons=8,resident=1,depth=4", id="split"),
    ],
)
def test_gpu_kernel_matches_the_reference(case, options):
    assert_parity(case, f"interpret=gpu,{options}")


def test_tpu_kernel_matches_the_reference_across_chunks_and_blocks():
    case = Case(neuron="cuba", rows=12, rank=1)  # in one block of rows, x and the readout are stored flipped
    assert_parity(case, "interpret=tpu,rows=8,steps=2", "interpret=tpu,steps=3")


SPLIT = Case(recurrence="self", neurons=130, candidates=1, rows=2, steps=3, ticks=1, record=False)


@pytest.mark.slow
def test_tpu_kernel_stays_in_bounds_and_has_no_race(capfd):
    assert_parity(SPLIT, "interpret=tpu-checked,neurons=128,steps=2")
    assert "RACE" not in capfd.readouterr().out


@needs_triton
def test_gpu_kernel_stays_in_bounds_and_has_no_race(capfd):
    case = Case(neurons=8, inputs=4, outputs=2, candidates=2, rows=2, steps=2, ticks=1, record=False)
    assert_parity(case, "interpret=gpu-checked,resident=1,depth=4")
    assert "RACE" not in capfd.readouterr().out
    with pytest.raises(UsageError, match="no masks"):
        Case().run("pallas:interpret=gpu-checked")


@pytest.mark.parametrize("options", INTERPRETERS)
def test_matrix_unit_keeps_float32_precision(options):
    rng, relu = np.random.default_rng(0), cell.trace(MODELS["zero"]["relu"], 1.0)
    x, weights = rng.normal(size=(1, 1, 32)).astype("f"), rng.normal(size=(32, 32)).astype("f")
    layer = Layer(weights, None, np.zeros(32, "f"), (), None)
    state, _ = pallas.run(Spec(relu, 1), layer, rest(relu, layer), Inputs(x, None, np.int32(1)), f"{options},rows=16")
    np.testing.assert_allclose(state.cell[0], x[0, 0].astype(float) @ weights, rtol=0, atol=4e-6)


@needs_triton
def test_examples_become_rows_and_shared_arrays_are_not_copied():
    function, arguments = Case(candidates=7, rows=16, rank=1, neurons=24, inputs=6).function("pallas:interpret=gpu")
    call = kernel_call(function, *arguments)
    assert call.params["grid_mapping"].grid == (7, 1, 1, 1)
    shapes = [value.aval.shape for value in call.invars]
    assert (1, 24, 24) in shapes and (1, 5, 1, 16, 6) in shapes  # the recurrent base, and x
    assert (7, 24, 24) not in shapes


def matrix_products(call):
    products = (e for e in equations(call.params["jaxpr"]) if e.primitive.name == "dot_general")
    return [tuple(value.aval.shape for value in product.invars) for product in products]


@pytest.mark.parametrize(
    ("platform", "programs", "rows"), [pytest.param("gpu", 8, 16, marks=needs_triton), ("tpu", 1, 120)]
)
def test_low_rank_candidates_share_one_pass_over_an_integer_base(platform, programs, rows):
    case = Case(candidates=40, rows=3, rank=1, neurons=32, inputs=0, outputs=1, dtype="int8")
    function, arguments = case.function(f"pallas:interpret={platform}")
    call = kernel_call(function, *arguments)
    assert call.params["grid_mapping"].grid == (programs, 1, 1, 1)
    assert matrix_products(call) == [((rows, 32), (32, 32))]
    assert [value.aval.dtype for value in call.invars if value.aval.shape[-2:] == (32, 32)] == [np.int8]


@needs_triton
@pytest.mark.parametrize(("dtype", "passes"), [("float32", 3), ("int8", 1)])
def test_integer_weights_take_one_pass_of_the_matrix_unit(dtype, passes):
    function, arguments = Case(rows=16, spikes_in=True, dtype=dtype).function("pallas:interpret=gpu")
    assert len(matrix_products(kernel_call(function, *arguments))) == 3 * passes  # input, recurrence and readout


def test_integer_weights_agree_in_every_bit():
    assert_parity(Case(dtype="int8", spikes_in=True, steps=3), *INTERPRETERS)


def test_rows_may_lie_outside_candidates_and_vary_in_some_operands():
    spec, layer, state, inputs = Case(outputs=0, steps=3, ticks=1).build()

    def run(backend):
        def one(layer, state, x):
            return kernels.run(backend, spec, layer, state, Inputs(x, None, jnp.int32(2)))

        nested = jax.vmap(jax.vmap(jax.vmap(one, (None, 0, None)), (0, None, None)), (None, None, 0))
        return jax.jit(nested)(layer, state, inputs.x[:2])

    assert_same(run("pallas"), run("xla"))


@pytest.mark.parametrize(("platform", "target"), [("tpu", "tpu_custom_call"), ("cpu", "while")])
def test_the_kernel_follows_the_platform_that_is_lowered_for(platform, target):
    function, arguments = Case(ticks=1, record=False).function("pallas")
    device = jax.sharding.AbstractDevice(device_kind="TPU v5 lite", num_cores=1, platform="tpu")
    mesh = jax.sharding.AbstractMesh((1,), ("d",), (jax.sharding.AxisType.Auto,), abstract_device=device)
    with jax.sharding.use_abstract_mesh(mesh):
        text = function.trace(*arguments).lower(lowering_platforms=(platform,)).as_text()
    assert target in text and ("tpu_custom_call" in text) == (platform == "tpu")


def test_only_outputs_that_are_surely_spikes_are_rounded_to_bfloat16():
    def is_binary(neuron):
        return cell.trace(neuron, 1.0).binary

    assert all(is_binary(MODELS[reset][name]) for reset in MODELS for name in ("lif", "alif", "cuba"))
    assert not is_binary(MODELS["zero"]["relu"])
    for output in (lambda i: spike(i) * 0.3, lambda i: spike(i) * i, lambda i: jnp.where(i > 0, 1.0, 0.1)):
        assert not is_binary(Neuron(lambda p, s, i, dt, output=output: (s, output(i)), state={"v": 0}))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("row=16", "Did you mean 'rows'"),
        ("rows=12", "power of two"),
        ("rows", "power of two"),
        ("steps=-1", "whole number"),
        ("warps=64", "from 1 to 32"),
        ("rows=1,rows=2", "twice"),
        ("kernel=tpu", "unknown pallas kernel"),
        ("interpret=cpu", "unknown pallas interpreter"),
    ],
)
def test_bad_options_are_explained(options, message):
    with pytest.raises(UsageError, match=message):
        Case().run(f"pallas:{options}")


@pytest.mark.parametrize("variant", [triton, tpu])
def test_candidates_are_valid_and_distinct(variant):
    for neurons, rows, full in [(3, 1, True), (1000, 1, False), (256, 64, True), (100, 4, False), (4096, 500, True)]:
        for offered in (variant.candidates(neurons, rows, full), variant.episode_candidates(neurons, rows)):
            assert len(set(map(blocks.parse, offered))) == len(offered) >= 1
    assert pallas.candidates(64, 4, "full")[0] == ""


def test_a_neuron_that_uses_an_array_is_refused():
    neuron = Neuron(lambda p, s, i, dt: (s, jnp.sum(i * jnp.arange(3.0))), state={"v": 0})
    with pytest.raises(UsageError, match=r"uses an array.*--backend xla"):
        Case(neuron=neuron).run("pallas")


def test_weights_that_outgrow_vmem_are_refused():
    function, (layer, *others) = Case(neurons=4096, recurrence="self").function("pallas:interpret=tpu")
    layer = layer._replace(recurrent=jax.ShapeDtypeStruct((2, 4096, 4096), jnp.float32))
    with pytest.raises(UsageError, match="MiB of VMEM"):
        function.trace(layer, *others)


def lower_for_a_gpu(backend):
    function, arguments = Case(ticks=1, record=False).function(backend)
    return function.trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()


def test_without_triton_a_cpu_interprets_the_tpus_kernel_and_a_gpu_says_so(monkeypatch):
    monkeypatch.setitem(sys.modules, triton.MODULE, None)
    assert_parity(Case(ticks=1, steps=2, record=False), "")
    with pytest.raises(UsageError, match="no Triton"):
        lower_for_a_gpu("pallas:kernel=triton")


@pytest.mark.parametrize(
    ("version", "capability", "reason"),
    [((0, 10, 2), "9.0", "needs JAX 0.11.2"), ((0, 12, 0), "7.5", "not 7.5"), ((0, 12, 0), "gfx942", "not gfx942")],
)
def test_mosaic_is_not_tried_where_it_might_end_the_process(monkeypatch, version, capability, reason):
    monkeypatch.setattr(jax, "__version_info__", version)
    monkeypatch.setattr(jax, "local_devices", lambda: [types.SimpleNamespace(compute_capability=capability)])
    with pytest.raises(UsageError, match=reason):
        lower_for_a_gpu("pallas:kernel=mosaic")
