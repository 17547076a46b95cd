"""What is particular to the CPU's kernels. test_contract.py has what they share with other back ends."""

import ctypes
import functools
import shutil
import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from episode_cases import Walk
from hypothesis import given, settings
from hypothesis import strategies as st
from pallas_cases import Case, assert_same

from neuroevo import kernels
from neuroevo.base.errors import UsageError
from neuroevo.kernels import cell as cells
from neuroevo.kernels.events import code, ffi
from neuroevo.kernels.layer import Inputs, Layer, Spec, rest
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
    monkeypatch.setattr(ffi, "_register", ffi._register.__wrapped__)  # its cache knows of one CPU only
    for lanes, accumulators in {(4, 24), (8, 12), (16, 24)} - {(own.lanes, own.accumulators)}:
        monkeypatch.setattr(code, "_host", functools.partial(own._replace, lanes=lanes, accumulators=accumulators))
        assert_same(results("events"), expected)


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
