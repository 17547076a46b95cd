"""What every back end must give: for the layer op of `layer.py`, and for the episode op of `episode.py`.

The arithmetic of the cases is exact, or its order is fixed, so nothing is allowed to differ from `xla`.
"""

import functools

import episode_cases as episodes
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from pallas_cases import Case, assert_same

import neuroevo as ne
from neuroevo import kernels
from neuroevo.base.errors import UsageError
from neuroevo.kernels import cell
from neuroevo.kernels.layer import Inputs, Layer, LowRank, Spec, rest
from neuroevo.kernels.neurons import MODELS

ARM, EXACT, SLOW = pytest.mark.arm, pytest.mark.exact, pytest.mark.slow


def on_each_kernel(cases, *, quick, quick_on_pallas, arm, exact):
    """The parameters `backend` and `case`. The keywords name cases. A CPU interprets `pallas`, which takes long."""
    params = []
    for name, case in cases.items():
        on_events = [SLOW] * (name not in quick) + [ARM] * (name in arm) + [EXACT] * (name in exact)
        params.append(pytest.param("events", case, id=f"events-{name}", marks=on_events))
        params.append(pytest.param("pallas", case, id=f"pallas-{name}", marks=[SLOW] * (name not in quick_on_pallas)))
    return pytest.mark.parametrize(("backend", "case"), params)


def refractory_step(p, state, current, dt):
    ready = state["wait"] <= 0
    v = jnp.where(ready, jnp.maximum(p["keep"] * state["v"] + current, -2.0), 0.0)
    s = ne.spike(v - 1.0)
    return {"v": v * (1 - s), "wait": jnp.where(s > 0, 2.0, state["wait"] - dt)}, 0.5 * s


GRADED = ne.Neuron(refractory_step, state={"v": 0.0, "wait": 0.0}, params={"keep": 0.5})
LAYERS = {
    "one-neuron": Case(neurons=1, candidates=6),
    "self": Case(MODELS["subtract"]["lif"], "self", neurons=3, held=False, spikes_in=True),
    "spikes": Case("alif", neurons=100, inputs=70, outputs=20, spikes_in=True, dtype="bfloat16"),
    "no-loop": Case("cuba", "none", neurons=17, outputs=0, inputs=40, drive=True),
    "resonating": Case("rf", neurons=40, rows=4, ticks=1),
    "small-and-long": Case("alif", neurons=21, rows=11, steps=7, record=False),  # `events` has code of its own for it
    "small-integers": Case(neurons=50, recurrence="self", rows=10, held=False, dtype="int8", record=False),
    "graded": Case(GRADED, neurons=100, held=False),
    "low-rank": Case(neurons=100, inputs=33, rank=3),
    "two-factors": Case("relu", "self", neurons=17, inputs=2, ticks=1, steps=4),
    "whole-registers": Case(neurons=384, inputs=1, ticks=1, outputs=0, rows=1),
    "integers": Case("cuba", neurons=300, inputs=270, outputs=20, spikes_in=True, dtype="int8", ticks=1, record=False),
    "integers-low-rank": Case(neurons=70, inputs=9, spikes_in=True, dtype="int8", rank=1),
}


@on_each_kernel(LAYERS, quick=LAYERS, quick_on_pallas=["graded", "resonating"], arm=["integers"], exact=["integers"])
def test_a_layer_agrees_in_every_bit(backend, case):
    expected = case.run("xla")
    assert 0 < np.mean(expected[0].counts - 1) < 0.8 * case.steps * case.ticks, "the case neither rests nor saturates"
    assert_same(case.run(backend), expected)


def run(backend, spec, layer, inputs):
    return jax.jit(lambda *a: kernels.run(backend, spec, a[0], rest(spec.cell, a[0]), a[1]))(layer, inputs)


def first(case):
    """The spec, the first candidate and the first example, at its full length."""
    spec, layer, _, inputs = case.build()

    def own(x):
        return LowRank(x.base, x.left[0], x.right[0]) if isinstance(x, LowRank) else x[0]

    layer = jax.tree.map(own, layer, is_leaf=lambda x: isinstance(x, LowRank))
    return spec, layer, Inputs(inputs.x[0], None, np.int32(case.steps))


@pytest.mark.parametrize("size", [12, 70])
def test_coefficients_that_all_share_may_be_alike_or_differ_in_the_last_neuron(size):
    spec, layer, inputs = first(Case(neurons=size, steps=8, record=False))
    xs = np.stack([inputs.x, -inputs.x])

    @functools.partial(jax.jit, static_argnums=0)
    def results(backend, threshold):
        weights = layer._replace(coefficients=(jnp.full(size, 0.5), threshold), bias=abs(layer.bias))
        return jax.vmap(lambda x: run(backend, spec, weights, inputs._replace(x=x)))(xs)

    alike = np.ones(size, np.float32)
    lower = np.append(alike[1:], np.float32(-9))
    for threshold in (alike, lower):
        assert_same(results("events", threshold), results("xla", threshold))
    assert results("xla", alike)[0].counts[0, -1] < results("xla", lower)[0].counts[0, -1]


@pytest.mark.parametrize("backend", kernels.BACKENDS)
def test_a_resonating_neuron_is_a_damped_oscillation(backend):
    traced, periods, kicks = cell.trace(MODELS["zero"]["rf"], 0.5), np.float32([4, 9, 30]), np.zeros((40, 1, 3), "f")
    kicks[[0, 8, 17]] = 0.75
    params = {"tau": np.full(3, 20, "f"), "period": periods, "threshold": np.ones(3, "f")}
    layer = Layer(None, None, np.zeros(3, "f"), traced.coefficients(params, 3), None)
    _, trace = run(backend, Spec(traced, 1, spikes=True, voltage=True), layer, Inputs(None, kicks, np.int32(40)))
    ages = 0.5 * (np.arange(40)[:, None, None] - np.array([0, 8, 17])[:, None])
    truth = np.where(ages >= 0, 0.75 * np.exp(-ages / 20) * np.cos(2 * np.pi * ages / periods), 0).sum(1)
    np.testing.assert_allclose(trace.voltage[:, 0], truth, atol=1e-5)
    np.testing.assert_array_equal(trace.spikes[:, 0], truth > 1)
    assert (truth > 1).any()


@pytest.mark.parametrize("backend", ["xla", "events", pytest.param("pallas", marks=SLOW)])
def test_low_rank_equals_the_formed_matrices(backend):
    spec, layer, inputs = first(Case(rank=2))
    is_factored = lambda x: isinstance(x, LowRank)  # noqa: E731
    formed = jax.tree.map(lambda w: w.base + w.left @ w.right if is_factored(w) else w, layer, is_leaf=is_factored)
    assert_same(run(backend, spec, layer, inputs), run("xla", spec, formed, inputs))


@pytest.mark.parametrize("backend", kernels.FAST)
def test_any_operand_may_vary_along_any_axis_of_vmap(backend):
    spec, layer, inputs = first(Case())
    scales, shifts = np.float32([1.0, 0.5]), np.float32([0.0, 0.25, -0.5])
    xs, lengths = np.stack([inputs.x, inputs.x[::-1]], axis=1), np.int32([6, 2])

    def one(name, scale, shift, x, length):
        varied = layer._replace(input=layer.input * scale, bias=layer.bias + shift)
        return kernels.run(name, spec, varied, rest(spec.cell, varied), Inputs(x, None, length))

    rows = jax.vmap(lambda *args: one(backend, *args), (None, None, 1, 0))
    got = jax.jit(jax.vmap(jax.vmap(rows, (None, 0, None, None)), (0, None, None, None)))(scales, shifts, xs, lengths)
    got, reference = jax.device_get(got), jax.jit(one, static_argnums=0)
    for s, p, b in np.ndindex(2, 3, 2):
        expected = reference("xla", scales[s], shifts[p], xs[:, b], lengths[b])
        assert_same(jax.tree.map(lambda x, at=(s, p, b): x[at], got), expected)


@pytest.mark.parametrize("backend", kernels.FAST)
def test_gradients_are_the_references(backend):
    spec, layer, inputs = first(Case())

    def gradient(name):
        return jax.jit(jax.grad(lambda layer: run(name, spec, layer, inputs)[1].readout.sum()))(layer)

    expected = gradient("xla")
    assert np.abs(expected.input).max() > 0
    assert_same(gradient(backend), expected, 1e-5)


@pytest.mark.parametrize("backend", kernels.FAST)
def test_shapes_that_disagree_are_refused(backend):
    spec, layer, inputs = first(Case())
    with pytest.raises(UsageError, match=r"needs float32\[5, 20\]"):
        run(backend, spec, layer._replace(input=layer.input[:4]), inputs)


Walk = episodes.Walk
EPISODES = {
    "small": Walk(hidden=(32,), episodes=3),
    "two-layers": Walk(hidden=(40, 9), recurrence=("self", "full"), inputs=14, outputs=9, ticks=3, rank=1),
    "integers": Walk(hidden=(20, 9), recurrence=("full", "self"), precision="int8", spikes_in=True, steps=10**9),
    "wide": Walk(hidden=(70,), ticks=1, episodes=2, rank=2),
    "wide-integers": Walk(hidden=(300, 33), precision="int8", episodes=1),
}


@on_each_kernel(
    EPISODES, quick=["small", "wide"], quick_on_pallas=["small"], arm=["small"], exact=["integers", "wide-integers"]
)
def test_episodes_agree_in_every_bit(backend, case):
    (returns, steps, counts, _), moments = expected = case.play("xla")
    assert np.ptp(returns) > 0 and np.ptp(steps) > 4, "candidates differ, and some episodes end early"
    assert all(0 < np.mean(each / steps[..., None]) < 0.8 * case.ticks for each in counts)
    found = case.play(backend)
    assert_same(found[0], expected[0])
    assert_same(found[1], moments, 1e-4)  # running means are not exact


@pytest.mark.parametrize(
    ("backend", "name", "options", "precision"),
    [
        ("events", "cartpole", {}, "float32"),
        pytest.param("events", "swingup", {"steps": 100, "hard": True}, "float32", marks=SLOW),
        *(pytest.param(backend, "swingup", {"steps": 100}, "int8", marks=SLOW) for backend in kernels.FAST),
    ],
)
def test_episodes_of_the_built_in_tasks_agree_but_for_rounding(backend, name, options, precision):
    task, network = ne.task(name, **options), ne.Network(hidden=(32,), precision=precision)
    returns, metrics = episodes.assert_same_episodes(task, network, episodes.population(task, network), backend)
    assert np.ptp(returns) > 0
    assert metrics["activity"].counts[0].mean() > 1


@SLOW
@pytest.mark.parametrize(("backend", "seed"), [*(("events", seed) for seed in range(5)), ("pallas", 0), ("pallas", 1)])
def test_episodes_of_random_environments_agree_but_for_rounding(backend, seed):
    task, network = episodes.environment(seed), episodes.network(seed)
    episodes.assert_same_episodes(task, network, episodes.population(task, network, seed, seed % 2), backend)


@SLOW
@pytest.mark.parametrize(
    ("backend", "encoder", "hidden"),
    [("events", "rate", (12, 5)), ("events", "delta", (65,)), ("pallas", "rate", (12, 1))],
)
def test_episodes_with_a_spike_encoder_agree_but_for_rounding(backend, encoder, hidden):
    task, network = ne.task("cartpole"), ne.Network(hidden=hidden, encoder=encoder, ticks=3, precision="int8")
    episodes.assert_same_episodes(task, network, episodes.population(task, network), backend)
