"""One suite for every back end of the layer op."""

import ctypes
import shutil
import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from neuroevo import kernels
from neuroevo.base.errors import UsageError
from neuroevo.kernels import cell as cells
from neuroevo.kernels.events import code, ffi, layers, sparse
from neuroevo.kernels.layer import Inputs, Layer, LowRank, Readout, Spec, rest
from neuroevo.kernels.neurons import MODELS, Neuron, spike

FAST = ["events", "pallas"]


def refractory_step(p, state, current, dt):
    ready = state["wait"] <= 0
    v = jnp.where(ready, jnp.maximum(p["keep"] * state["v"] + current, -2.0), 0.0)
    s = spike(v - 1.0)
    return {"v": v * (1 - s), "wait": jnp.where(s > 0, 2.0, state["wait"] - dt)}, 0.5 * s


NEURONS = {
    **MODELS["zero"],
    "lif-subtract": MODELS["subtract"]["lif"],
    "own": Neuron(refractory_step, state={"v": 0.0, "wait": 0.0}, params={"keep": 0.5}),
}


def case(seed, neuron="lif", size=17, recurrence="full", inputs=5, outputs=3, ticks=2, held=1, rank=0, dtype=float):
    """A layer whose weights and decays are multiples of 1/8, so that the order of additions cannot matter."""
    rng = np.random.default_rng(seed)

    def eighths(*shape, top=6):
        return jnp.asarray(rng.integers(1 - top, top + 1, shape) / 8, jnp.float32)

    def matrix(rows, columns, top=6):
        base = eighths(rows, columns, top=top)
        return LowRank(base, 4 * eighths(rows, rank, top=1), eighths(rank, columns, top=2)) if rank else base

    cell = cells.trace(NEURONS[neuron], 1.0)
    count = len(cell.coefficients({name: jnp.ones(size) for name in NEURONS[neuron].params}, size))
    halves = tuple(jnp.asarray(rng.choice([0.5, 1.0], size), jnp.float32) for _ in range(count))
    recurrent = {"full": matrix(size, size, 2), "self": eighths(size), "none": None}[recurrence]
    readout = Readout(matrix(size, outputs), eighths(outputs), jnp.full(outputs, 0.5)) if outputs else None
    layer = Layer(matrix(inputs, size), recurrent, eighths(size) + 0.75, halves, readout)
    x = jnp.asarray(rng.integers(0, 2, (6, held, inputs)) * rng.integers(1, 3, (6, held, inputs)), dtype)
    return Spec(cell, ticks, spikes=True, voltage=True), layer, Inputs(x, None, jnp.int32(5))


def run(backend, spec, layer, inputs):
    return kernels.run(backend, spec, layer, rest(spec.cell, layer), inputs)


def assert_same(got, expected, tolerance=1e-5):
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance)


def assert_parity(backend, spec, layer, inputs):
    got, expected = (jax.jit(run, static_argnums=(0, 1))(name, spec, layer, inputs) for name in (backend, "xla"))
    np.testing.assert_array_equal(got[1].spikes != 0, expected[1].spikes != 0)
    assert_same(got, expected)
    return expected


@pytest.mark.parametrize("backend", FAST)
@pytest.mark.parametrize(
    "options",
    [
        dict(neuron="lif", size=1),
        dict(neuron="lif-subtract", size=3, recurrence="self", held=2, dtype=bool),
        dict(neuron="alif", size=100, inputs=70, outputs=20, dtype=bool),
        dict(neuron="cuba", size=17, recurrence="none", outputs=0, inputs=40),
        dict(neuron="relu", size=17, recurrence="self", ticks=1),
        dict(neuron="own", size=100, held=2),
        dict(neuron="own", size=3, rank=1),
        dict(neuron="lif", size=100, inputs=33, rank=3),
        dict(neuron="lif", size=17, inputs=2, held=2),
        dict(neuron="lif", size=384, inputs=1, ticks=1, outputs=0),  # whole blocks of registers, with none left over
    ],
    ids=str,
)
def test_agrees_with_the_reference_spike_for_spike(backend, options):
    _, trace = assert_parity(backend, *case(0, **options))
    assert 0 < np.mean(trace.spikes != 0) < 1


@pytest.mark.parametrize("backend", kernels.BACKENDS)
def test_low_rank_equals_the_formed_matrices(backend):
    spec, layer, inputs = case(1, rank=2)
    is_factored = lambda x: isinstance(x, LowRank)  # noqa: E731
    formed = jax.tree.map(lambda w: w.base + w.left @ w.right if is_factored(w) else w, layer, is_leaf=is_factored)
    assert_same(run(backend, spec, layer, inputs), run("xla", spec, formed, inputs))


@pytest.mark.parametrize("backend", FAST)
def test_nested_vmap_equals_one_call_at_a_time(backend):
    spec, layer, inputs = case(2)
    scales, shifts = jnp.array([1.0, 0.5]), jnp.array([0.0, 0.25, -0.5])
    xs, lengths = jnp.stack([inputs.x, inputs.x[::-1]], axis=1), jnp.array([6, 2])

    def one(name, scale, shift, x, length):
        varied = layer._replace(input=layer.input * scale, bias=layer.bias + shift)
        return run(name, spec, varied, Inputs(x, None, length))

    episodes = jax.vmap(lambda *args: one(backend, *args), (None, None, 1, 0))
    got = jax.vmap(jax.vmap(episodes, (None, 0, None, None)), (0, None, None, None))(scales, shifts, xs, lengths)
    reference = jax.jit(one, static_argnums=0)
    for s, p, b in np.ndindex(2, 3, 2):
        expected = reference("xla", scales[s], shifts[p], xs[:, b], lengths[b])
        assert_same(jax.tree.map(lambda x, at=(s, p, b): x[at], got), expected)


@pytest.mark.parametrize("backend", FAST)
def test_gradients_are_the_references(backend):
    spec, layer, inputs = case(3)

    def gradient(name):
        return jax.jit(jax.grad(lambda layer: run(name, spec, layer, inputs)[1].readout.sum()))(layer)

    assert np.abs(gradient("xla").input).max() > 0
    assert_same(gradient(backend), gradient("xla"))


@pytest.mark.parametrize("axes", [(0, None), (None, 0), (0, 0)])
def test_event_projection_is_a_matrix_product(axes):
    rng = np.random.default_rng(0)
    x, w = rng.random((3, 4, 1, 70)) < 0.2, rng.normal(size=(3, 70, 5)).astype(np.float32)
    x, w = (value if axis == 0 else value[0] for value, axis in zip((x, w), axes, strict=True))
    got = jax.vmap(lambda x, w: kernels.project("events", x, w), axes)(jnp.asarray(x), jnp.asarray(w))
    np.testing.assert_allclose(got, x @ (w[:, None] if axes[1] == 0 else w), atol=1e-5)


@pytest.mark.parametrize("lanes, accumulators", [(4, 24), (8, 12), (16, 24)])
def test_events_on_the_vector_widths_of_other_cpus(monkeypatch, lanes, accumulators):
    other = code.machine()._replace(lanes=lanes, accumulators=accumulators)
    for module in (code, layers, sparse):
        monkeypatch.setattr(module, "machine", lambda: other)
    assert_parity("events", *case(4, size=400 + lanes, rank=1, outputs=21))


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
    _, layer, inputs = case(0, neuron="relu")
    with pytest.raises(UsageError, match=r"`lgamma`.*--backend xla"):
        run("events", Spec(cells.trace(odd, 1.0), 2), layer, inputs)


@settings(max_examples=8)
@given(st.integers(1, 140), st.integers(1, 140), st.integers(-(2**31), 2**31 - 1), st.sampled_from([np.nan, np.inf, 9]))
def test_events_keeps_to_its_own_example_whatever_the_values(size, channels, length, value):
    """The middle example fires everywhere, or is not finite, with any length. Its neighbours must not notice."""
    spec, layer, inputs = case(5, size=size, inputs=channels)
    xs, lengths = jnp.stack([inputs.x, jnp.full_like(inputs.x, value), inputs.x]), jnp.array([5, length, 5])
    got = jax.jit(jax.vmap(lambda x, n: run("events", spec, layer, Inputs(x, None, n))))(xs, lengths)
    assert_same(jax.tree.map(lambda x: x[0], got), jax.tree.map(lambda x: x[2], got), 0)
    assert got[0].counts[1].max() <= np.clip(length, 0, 6) * spec.ticks


def test_events_refuses_shapes_that_disagree():
    spec, layer, inputs = case(0)
    with pytest.raises(UsageError, match=r"needs float32\[5, 17\]"):
        run("events", spec, layer._replace(input=layer.input[:4]), inputs)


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
