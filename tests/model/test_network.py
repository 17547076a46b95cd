"""Networks against traces worked out by hand, and the properties that fresh ones must have."""

import math
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import neuroevo as ne
from neuroevo.model import inputs
from neuroevo.model.genome import Coding

BACKENDS = ["xla", "events", "pallas"]
HALF = 1 / math.log(2)  # the time constant whose decay over 1 ms is a half


def one_neuron(currents, backend, recurrent=None, **settings):
    network = ne.Network(
        hidden=1, ticks=1, recurrence="none" if recurrent is None else "self", readout_tau=HALF, **settings
    )
    params = {"layer0.input": [[1.0]], "readout.weight": [[2.0]]} | (
        {"layer0.recurrent": [recurrent]} if recurrent else {}
    )
    net = ne.Policy(network, params).net(backend=backend)
    return jax.jit(lambda x: net(x, record=True))(jnp.array(currents)[:, None])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "settings, voltage, spikes",
    [
        (dict(neuron="lif"), [0.8, 0, 0.8, 0], [0, 1, 0, 1]),
        (dict(neuron="lif", reset="subtract"), [0.8, 0.2, 0.9, 0.25], [0, 1, 0, 1]),
        (dict(neuron="lif", recurrent=0.3), [0.8, 0, 0, 0], [0, 1, 1, 1]),
        # After the spike the threshold is 1 + 0.5, then 1 + 0.25, which 1.2 does not reach.
        (dict(neuron="alif", tau_adapt=HALF, adaptation=0.5), [0.8, 0, 0.8, 1.2], [0, 1, 0, 0]),
        (dict(neuron="alif", tau_adapt=HALF, adaptation=0.4, reset="subtract"), [0.8, 0.2, 0.9, 0.05], [0, 1, 0, 1]),
        # The synaptic current is 0.4, 0.6, 0.7, 0.75.
        (dict(neuron="cuba", tau_synapse=HALF), [0.4, 0.8, 0, 0.75], [0, 0, 1, 0]),
        (dict(neuron="cuba", tau_synapse=HALF, reset="subtract"), [0.4, 0.8, 0.1, 0.8], [0, 0, 1, 0]),
        # A quarter turn in each tick: z is 0.8, 0.8 + 0.4i, 0.6 + 0.4i, 0.6 + 0.3i. With a whole turn it only adds up.
        (dict(neuron="rf", period=4.0, threshold=0.7), [0.8, 0.8, 0.6, 0.6], [1, 1, 0, 0]),
        (dict(neuron="rf", period=1.0), [0.8, 1.2, 1.4, 1.5], [0, 1, 1, 1]),
        (dict(neuron="relu", recurrent=-1.5), [0.8, -0.4, 0.8, -0.4], [0.8, 0, 0.8, 0]),
    ],
    ids=str,
)
def test_traces_worked_out_by_hand(backend, settings, voltage, spikes):
    output = one_neuron([0.8] * 4, backend, tau=HALF, **settings)
    np.testing.assert_allclose(output.voltage[0][:, 0], voltage, atol=1e-6)
    np.testing.assert_allclose(output.spikes[0][:, 0], spikes, atol=1e-6)
    np.testing.assert_allclose(output.readout[:, 0], np.convolve(spikes, [2, 1, 0.5, 0.25])[:4], atol=1e-6)
    assert output.counts[0][0] == np.count_nonzero(spikes)


def fresh(network, channels=3, outputs=2, seed=0, **normalisation):
    params = jax.jit(Coding(network, channels, outputs).fresh)(jax.random.key(seed))
    readout = np.random.default_rng(seed).normal(size=params["readout.weight"].shape)
    return ne.Policy(network, params | {"readout.weight": readout}, **normalisation)


@pytest.mark.parametrize("encoder", ["current", "rate", "latency", "delta"])
def test_stepping_equals_a_whole_sequence_and_padding_changes_nothing(encoder):
    network = ne.Network(hidden=(17, 5), neuron=("alif", "lif"), recurrence=("full", "self"), ticks=3, encoder=encoder)
    net, x = fresh(network).net(), np.random.default_rng(0).normal(size=(12, 3))

    @jax.jit
    def three_ways(x):
        padded = jnp.concatenate([x, jnp.full((4, 3), jnp.nan)])
        return net(x), jax.lax.scan(net.step, net.reset(), x), net(padded, length=12)

    whole, (state, stepped), padded = three_ways(x)
    assert whole.counts[1].sum() > 0
    np.testing.assert_allclose(stepped, whole.readout, atol=1e-6)
    np.testing.assert_array_equal(padded.readout, np.pad(whole.readout, ((0, 4), (0, 0))))
    for activity in (state.activity, padded.activity):
        np.testing.assert_array_equal(activity.counts[0], whole.counts[0])
        np.testing.assert_allclose(activity.inputs.mean, x.mean(0), atol=1e-6)


def test_an_inactive_step_leaves_the_delta_code_where_it_was():
    network = ne.Network(hidden=1, ticks=4, recurrence="none", encoder="delta")
    net = ne.Policy(network, {"layer0.input": [[2.0], [0.0]], "readout.weight": [[1.0]]}).net(backend="xla")

    @jax.jit
    def spikes(x):
        state, _ = net.step(net.reset(), x, active=False)
        return net.step(state, x)[0].activity.counts[0][0]

    assert spikes(jnp.ones(1)) == 4  # a rise of 1 is four spikes of a quarter each


def test_encoders():
    z = jnp.array([-1.0, 0.0, 9.0])
    assert inputs.encode("latency", 10, None, z)[1].argmax(0).tolist() == [8, 5, 0]
    np.testing.assert_allclose(inputs.encode("rate", 4000, jax.random.key(0), z)[1].mean(0), [0.154, 0.5, 1], atol=0.03)
    reference, spikes = inputs.encode("delta", 6, jnp.zeros(3), z)
    assert spikes.sum(0).tolist() == [0, 0, 6, 4, 0, 0]
    assert reference.tolist() == [-1, 0, 1.5]


@pytest.mark.parametrize("steps, length", [(7, 5), (21, 19), (21, 9)])
def test_the_rate_of_input_spikes_counts_each_valid_step_once(steps, length):
    x = np.random.default_rng(steps).random((steps, 6)) < 0.7
    seen = jax.jit(inputs.observe)(x, np.arange(steps) < length)
    np.testing.assert_allclose(seen.mean, x[:length].mean(), rtol=1e-6)


@given(st.integers(0, 99), st.sampled_from([1e-6, 1.0, 1e6]), st.integers(1, 19))
def test_running_statistics_equal_numpys(seed, scale, cut):
    x = (np.random.default_rng(seed).normal(1000, 1, (20, 3)) * scale).astype(np.float32)
    x[:, 2], x[3, 0] = 7 * scale, np.inf
    first, second = np.arange(20) < cut, np.arange(20) >= cut
    shift, gain = inputs.normalisation(inputs.merge(inputs.observe(x, first), inputs.observe(x, second)))
    finite = np.where(np.isfinite(x), x, np.nan).astype(float)
    np.testing.assert_allclose(shift, np.nanmean(finite, 0), rtol=1e-6)
    np.testing.assert_allclose(gain[:2], math.sqrt(3 / 2) / np.nanstd(finite, 0)[:2], rtol=1e-3)
    assert gain[2] == 0


def test_spikes_are_scaled_and_never_centred():
    x = np.random.default_rng(0).random((50, 8)) < 0.1
    shift, scale = inputs.normalisation(inputs.observe(jnp.asarray(x), jnp.ones(50, bool)))
    assert not shift.any()
    np.testing.assert_allclose(((x * scale) ** 2).mean(), 1, rtol=1e-5)


def test_a_genome_survives_the_trip_through_parameters():
    mask = np.eye(6, 4, dtype=bool)
    network = ne.Network(
        hidden=(6, 4), density=0.25, mask={"layer1.input": mask}, tau_spread=3, evolve=("weights", "layer0.tau")
    )
    coding = Coding(network, 8, 2)
    params = jax.jit(coding.fresh)(jax.random.key(0))
    genome, frame = jax.jit(coding.encode)(params)
    sizes = {"layer0.input": 12, "layer0.recurrent": 9, "layer0.tau": 6, "layer1.input": 4, "layer1.recurrent": 4}
    assert {name: x.size for name, x in genome.items()} == sizes | {"readout.weight": 8}
    assert coding.size == 43
    back = jax.jit(coding.decode)(genome, frame)
    for name in params:
        np.testing.assert_allclose(back[name], params[name] * (mask if name == "layer1.input" else 1), rtol=1e-5)
    moved = jax.jit(coding.decode)(jax.tree.map(lambda x: x - 50, genome), frame)
    np.testing.assert_array_equal(moved["layer1.input"] != 0, mask)
    assert np.count_nonzero(moved["layer0.input"]) == 12
    assert (moved["layer0.tau"] > 0).all()


def test_a_saved_policy_acts_as_before(tmp_path):
    policy = fresh(ne.Network(hidden=5, encoder="delta"), shift=0.5, scale=[1, 2, 3])
    ne.save_policy(policy, tmp_path / "policy.npz")
    before, after = (p.step(p.reset(), np.array([3.0, -2, 2]))[1] for p in (policy, ne.load_policy(tmp_path)))
    assert before.tolist() == after.tolist() != [0, 0]


def test_noise_is_standard_normal_and_independent():
    from scipy import stats

    z = np.array(jax.vmap(lambda key: ne.normal(key, (100_000,)))(jax.random.split(jax.random.key(0), 8)), float)
    assert stats.kstest(z.ravel(), "norm").pvalue > 0.01
    assert abs(stats.kurtosis(z.ravel())) < 0.03
    lagged = [np.roll(z[0], lag) for lag in (1, 2, 64, 256)]
    for values in (np.array([*z, *lagged]), np.array([*z, *lagged]) ** 2):
        assert np.abs(np.corrcoef(values) - np.eye(12)).max() < 0.015
    key = jax.random.key(1)
    np.testing.assert_allclose(ne.normal(key, (2, 3), start=4).ravel(), ne.normal(key, (10,))[4:], rtol=1e-6)


def test_auto_says_once_why_it_falls_back(recwarn):
    odd = ne.Neuron(lambda p, s, current, dt: (s, 1 + jax.lax.lgamma(current + 1)), state={"v": 0.0})
    for _ in range(2):
        output = one_neuron([0.0], "auto", neuron=odd)
    assert output.readout[0, 0] == pytest.approx(2)
    assert ["`lgamma`" in str(warning.message) for warning in recwarn] == [True]


@pytest.mark.parametrize(
    "settings, message",
    [
        (dict(hidden=(0,)), "network.hidden must be a whole number"),
        (dict(neuron="lfi"), "unknown network.neuron 'lfi'"),
        (dict(tau=(5, 6)), "2 values for 1 hidden layers"),
        (dict(tau=-1), "above 0"),
        (dict(encoder="latency", ticks=1), "Raise network.ticks"),
        (dict(neuron="absent.py:lif"), "does not exist"),
        (dict(mask=[[1]]), "a dict of arrays"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(ne.UsageError, match=message):
        ne.Network(**settings)


def test_a_setting_without_its_name_is_told_so():
    with pytest.raises(TypeError, match=r"by name, as in Network\(hidden="):
        ne.Network((64,))


def test_importing_loads_no_jax_and_every_public_name_exists():
    code = "import sys, neuroevo.cli; assert 'jax' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
    assert all(callable(getattr(ne, name)) for name in ne.__all__)


def test_lengths_may_be_a_numpy_array_under_jit_and_vmap():
    network = ne.Network(hidden=1, ticks=1, recurrence="none")
    net = ne.Policy(network, {"layer0.input": [[100.0]], "readout.weight": [[1.0]]}).net(backend="events")
    spikes = jax.vmap(lambda length: net(jnp.ones((4, 1)), length=length).counts[0][0])
    assert jax.jit(lambda: spikes(np.int32([0, 2, 9])))().tolist() == [0, 2, 4]
