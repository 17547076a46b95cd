"""What is particular to the CPU's kernels. test_contract.py has what they share with other back ends."""

import ctypes
import platform
import re
import shutil
import subprocess

import jax
import jax.numpy as jnp
import llvmlite.binding as llvm
import numpy as np
import pytest
from episode_cases import Walk
from hypothesis import given, settings
from hypothesis import strategies as st
from pallas_cases import Case, assert_same

from neuroevo import kernels
from neuroevo.base import devices
from neuroevo.base.errors import UsageError
from neuroevo.kernels import cell as cells
from neuroevo.kernels import events
from neuroevo.kernels.events import code, ffi
from neuroevo.kernels.events.code import BIT, I32, I64
from neuroevo.kernels.layer import Inputs, Layer, Quantised, Spec, rest
from neuroevo.kernels.neurons import Neuron


def run(backend, spec, layer, inputs):
    return kernels.run(backend, spec, layer, rest(spec.cell, layer), inputs)


@pytest.mark.parametrize("axes", [(0, None), (None, 0), (0, 0)])
def test_event_projection_is_a_matrix_product(axes):
    rng = np.random.default_rng(0)
    x, w = rng.random((3, 4, 1, 70)) < 0.2, rng.normal(size=(3, 70, 5)).astype(np.float32)
    x, w = (value if axis == 0 else value[0] for value, axis in zip((x, w), axes, strict=True))
    got = jax.vmap(lambda x, w: kernels.project("events", x, w), axes)(jnp.asarray(x), jnp.asarray(w))
    np.testing.assert_allclose(got, x @ (w[:, None] if axes[1] == 0 else w), atol=1e-5)


@pytest.mark.parametrize(
    "case",
    [
        Case(neurons=400, rank=1, outputs=21, rows=1),
        pytest.param(Case(neurons=790, inputs=40, spikes_in=True, dtype="int8", rows=2), marks=pytest.mark.slow),
        pytest.param(Walk(hidden=(40, 9), precision="int8", episodes=5), marks=pytest.mark.slow),
    ],
    ids=["floats", "integers", "episodes"],
)
def test_the_vector_widths_of_other_cpus_give_the_same_bits(monkeypatch, case):
    """Those of Arm, of AVX2 and of AVX-512. LLVM builds each from the vectors that this CPU has."""
    results = case.run if isinstance(case, Case) else lambda backend: case.play(backend)[0]
    expected, own = results("xla"), code.machine()
    monkeypatch.setattr(ffi, "_generate", ffi._generate.__wrapped__)  # its cache knows of one CPU only
    for lanes, accumulators in {(4, 24), (8, 12), (16, 24)} - {(own.lanes, own.accumulators)}:
        other = own._replace(lanes=lanes, accumulators=accumulators, compresses=lanes == 16)
        monkeypatch.setattr(code, "_host", lambda other=other: other)
        assert_same(results("events"), expected)


@pytest.mark.arm
@pytest.mark.parametrize("columns", [1, 37, 229])
def test_whole_sums_are_exact_for_extreme_weights_and_lists_of_any_length(columns):
    """256 rows are the most that 16 bits hold."""
    rng = np.random.default_rng(columns)
    whole = np.where(
        rng.random(columns) < 0.7, rng.choice([-127, 127], columns), rng.integers(-127, 128, (600, columns))
    )
    x = np.arange(600) < np.array([600, 0, 513, 1, 512, 255, 257, 256])[:, None, None]
    weights = Quantised(np.int8(whole), np.float32(whole), np.float32(0.5))
    np.testing.assert_array_equal(jax.jit(events.project)(x, weights), x @ whole / 2)


@pytest.mark.arm
def test_events_matches_every_primitive_that_it_supports():
    def step(p, state, x, dt):
        a = jnp.abs(x) + 0.5
        smooth = [jnp.exp(9 * x), jnp.log(a), jnp.tanh(x), jnp.sin(x), jnp.cos(x), jax.nn.sigmoid(x), a**1.5, a**-2]
        rough = [jnp.sqrt(a), jax.lax.rsqrt(a), jnp.floor(x), jnp.ceil(x), jnp.sign(x), jnp.clip(-x, -1, 1), x / a]
        logic = [(x > 1) ^ ~(x <= 2) | (x == 0) & (x != 1), jnp.where(x >= 1, 2, 3) * x.astype(int), jnp.square(x)]
        return dict(zip(state, smooth + rough + logic, strict=True)), x

    cell = cells.trace(Neuron(step, state={f"s{i}": 0.0 for i in range(18)}), 1.0)
    layer = Layer(None, None, jnp.zeros(33), (), None)
    inputs = Inputs(None, jnp.linspace(-4, 4, 33).reshape(1, 1, 33), jnp.int32(1))
    got, expected = (run(name, Spec(cell, 1), layer, inputs) for name in ("events", "xla"))
    for a, b in zip(got[0].cell, expected[0].cell, strict=True):
        np.testing.assert_allclose(a, b, rtol=2e-6)


def test_a_named_back_end_never_falls_back():
    odd = Neuron(lambda p, s, current, dt: (s, jax.lax.lgamma(current)), state={"v": 0.0})
    layer, inputs = Layer(None, None, jnp.zeros(3), (), None), Inputs(None, jnp.ones((1, 1, 3)), jnp.int32(1))
    with pytest.raises(UsageError, match=r"`lgamma`.*--backend xla"):
        run("events", Spec(cells.trace(odd, 1.0), 2), layer, inputs)


@pytest.mark.slow
@settings(max_examples=8)
@given(st.integers(1, 140), st.integers(1, 140), st.integers(-(2**31), 2**31 - 1), st.sampled_from([np.nan, np.inf, 9]))
def test_events_keeps_to_its_own_example_whatever_the_values(size, channels, length, value):
    """The middle example fires everywhere, or is not finite, with any length. Its neighbours must not notice."""
    spec, layer, _, inputs = Case(neurons=size, inputs=channels, steps=6).build()
    layer, x = jax.tree.map(lambda x: x[0], (layer, inputs.x))
    xs, lengths = np.stack([x, np.full_like(x, value), x]), np.int32([5, length, 5])
    got = jax.device_get(jax.jit(jax.vmap(lambda x, n: run("events", spec, layer, Inputs(x, None, n))))(xs, lengths))
    assert_same(jax.tree.map(lambda x: x[0], got), jax.tree.map(lambda x: x[2], got))
    assert got[0].counts[1].max() <= np.clip(length, 0, 6) * spec.ticks


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_ffi_structs_match_the_installed_header(tmp_path):
    checks = [
        f'_Static_assert(offsetof(struct XLA_FFI_{name}, {field}) == {getattr(struct, field).offset}, "{field}");'
        for name, struct in ffi.STRUCTS.items()
        for field, _ in struct._fields_
    ]
    for struct, field, before in [
        ("Api", "XLA_FFI_Error_Create", ffi.Api),
        ("Metadata_Extension", "metadata", ffi.Extension),
    ]:
        checks.append(f'_Static_assert(offsetof(struct XLA_FFI_{struct}, {field}) == {ctypes.sizeof(before)}, "");')
    source = "\n".join([ffi.installed_header(), *checks]).replace("_Static_assert", "static_assert")
    (tmp_path / "layout.cc").write_text(source)
    command = ["cc", "-fsyntax-only", "-fpermissive", str(tmp_path / "layout.cc")]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.skipif(platform.machine() != "x86_64", reason="LLVM is set up for this machine's family alone")
@pytest.mark.parametrize("cpu", ["znver4", "icelake-server"])
def test_avx512_gets_whole_vectors_and_its_own_way_to_list_spikes(monkeypatch, cpu):
    """The code is compiled and read, so this needs no such processor."""
    ffi.check_installation()
    monkeypatch.setattr(code, "_host", lambda: code.Machine(cpu, "", 16, 24, True))
    modules = []
    monkeypatch.setattr(ffi, "_register", lambda *call: modules.append(str(ffi._module(*call))) or "unused")
    function, arguments = Case(neurons=128, inputs=40, steps=1, spikes_in=True, dtype="int8").function("events")
    function.lower(*arguments)
    target = llvm.Target.from_default_triple().create_target_machine(cpu=cpu, opt=2)
    assembly = target.emit_assembly(ffi._optimised(modules[-1], target))
    for instruction in ("vpsraw", "vcmp[a-z]*ps", "vpcompressd"):
        assert re.search(rf"{instruction}\s.*%zmm", assembly), instruction


ITEMS = 6


def emit_waiting_items(code, static, whole):
    """Each item stores where its core's scratch memory is. The first one waits a while for the last to be done."""
    (_, slow), (done, where) = whole.operands, whole.results
    flag = code.bitcast(code.address(done, ITEMS - 1), I32.as_pointer())
    with whole.items(code, ITEMS) as item:
        patience = code.select(code.icmp_signed("==", item, I64(0)), code.zext(code.scalar(slow), I64), I64(0))
        end = code.append_basic_block()
        with code.loop(patience), code.if_then(code.trunc(code.load_atomic(flag, "acquire", 4, typ=I32), BIT)):
            code.branch(end)
        code.branch(end)
        code.position_at_end(end)
        code.write(where, item, code.ptrtoint(whole.scratch.pointer, I32))
        code.atomic_rmw("add", code.bitcast(code.address(done, item), I32.as_pointer()), I32(1), "release")


@pytest.mark.arm
def test_a_free_core_takes_the_work_of_a_slow_one_and_each_item_is_done_once():
    def core(patience):
        done = jnp.zeros(ITEMS, np.int32)
        options = {"scratch": 1, "updated": 1, "grouped": False, "helped": True}
        return ffi.call(emit_waiting_items, None, (done, patience), (done, done), **options)

    mesh, each = devices.mesh(jax.devices()[:2]), jax.P(devices.AXIS)
    both = jax.jit(jax.shard_map(core, mesh=mesh, in_specs=each, out_specs=each, check_vma=False))
    for _ in range(5):  # the free core may have come and gone before the slow one began
        done, where = jax.device_get(both(np.int32([2**29, 2**25])))
        np.testing.assert_array_equal(done, 1)
        if where[0] != where[ITEMS - 1]:
            break
    assert set(where[1:ITEMS]) == {where[ITEMS]} != {where[0]}
