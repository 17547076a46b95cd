"""Networks for a chip. Xylo is held to answers that SynSense's simulator gave: see xylo_oracle.py."""

import dataclasses
import os

import numpy as np
import pytest
import xylo_oracle as oracle

import neuroevo as ne
from neuroevo.engine.resolution import resolve
from neuroevo.model import trimming

XYLO = {"chip": "xylo"}
OWN_CHIP = """
import jax.numpy as jnp
import neuroevo as ne

def step(p, state, current, dt):
    v = jnp.clip(state["v"] + current + p["bias"], -2048, 2047)
    fired = v >= p["threshold"]
    return {"v": jnp.where(fired, 0, v)}, fired

chip = ne.Chip(step, state={"v": 0}, weight_bits=4, state_bits=12, neurons=8)
"""


@pytest.fixture(scope="module")
def answers():
    with np.load(oracle.FOLDER / "xylosim.npz") as stored:
        return dict(stored)


def random_policy(seed=0, inputs=3, **network):
    rng = np.random.default_rng(seed)
    shapes = {"layer0.input": (inputs, 5), "layer0.recurrent": (5,), "layer1.input": (5, 4), "layer1.recurrent": (4, 4)}
    shapes |= {"readout.weight": (4, 2), "layer0.bias": (5,), "layer1.bias": (4,), "readout.bias": (2,)}
    params = {name: 0.4 * rng.normal(size=shape) + 0.1 for name, shape in shapes.items()}
    network = ne.Network(hidden=(5, 4), recurrence=("self", "full"), **XYLO | network)
    return ne.Policy(network, params, scale=1.7)


@pytest.mark.parametrize(("backend", "every"), [("xla", 1), ("events", 2)])
def test_random_circuits_match_the_simulator_through_saturation(answers, backend, every):
    """A fast kernel adds a tick's spikes up before it saturates, so it gets the cases whose order cannot matter."""
    seeds = range(every - 1, oracle.RECORDED, every)
    for seed in seeds:
        spikes, voltages = oracle.respond(backend, *oracle.random_case(seed))
        np.testing.assert_array_equal(spikes, answers["spikes"][seed])
        np.testing.assert_array_equal(voltages, answers["voltages"][seed])
    assert answers["spikes"][seeds].max() == 31 and answers["voltages"][seeds].min() == -32768


@pytest.mark.slow
def test_an_evolved_controller_matches_the_simulator_over_an_episode(answers):
    policy, theirs = ne.load_policy(oracle.FOLDER / "cartpole.npz"), ("episode_spikes", "episode_voltages")
    assert len(answers["x"]) == 500 and answers["episode_spikes"].any()
    assert oracle.differences(policy, answers["x"], *(answers[name] for name in theirs)) == 0


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["int8", "int4", "int2"])
def test_the_export_of_several_layers_runs_alike_in_the_simulator(precision):
    if not os.environ.get("NEUROEVO_NEED_TOOLS"):  # CI builds it, and must not skip
        pytest.importorskip("xylosim")
    policy, x = random_policy(precision=precision), np.random.default_rng(0).random((80, 3)) < 0.4
    theirs = oracle.simulate(ne.to_chip(policy), policy.net().encode(x))
    assert theirs[0][:, -1].any() and oracle.differences(policy, x, *theirs) == 0


def test_whole_numbers_by_hand():
    network = ne.Network(hidden=(1,), recurrence="none", tau=8, tau_synapse=4, readout_tau=0, precision="int4", **XYLO)
    params = {"layer0.input": [[1.3125], [-0.4]], "layer0.bias": [0.25], "readout.weight": [[-0.875]]}
    arrays = {name: x.ravel().tolist() for name, x in ne.to_chip(ne.Policy(network, params)).items()}
    # A weight of 7, shifted by 4 bits, adds 7 * 16 * 3 over all ticks. That stands for 1.3125, so a 1 is 256.
    expected = {"weights_in": [7, -2], "weight_shift_in": [4], "dash_syn": [2], "dash_mem": [3], "threshold": [256]}
    expected |= {"bias_hidden": [64], "weights_out": [-7], "dash_mem_out": [0], "output_scale": [1 / 128]}
    assert {name: arrays[name] for name in expected} == expected


@pytest.mark.slow
def test_rounding_again_and_trimming_change_no_whole_number():
    policy = random_policy(precision="int3")
    again = dataclasses.replace(policy)
    for name, values in policy.params.items():
        np.testing.assert_array_equal(again.params[name], values)
    unused = np.array([1, 0, 1, 1])[:, None]
    changes = {name: policy.params[name] * unused for name in ("layer1.recurrent", "readout.weight")}
    whole = dataclasses.replace(policy, params=policy.params | changes)
    small, x = trimming.trimmed(whole), np.random.default_rng(0).random((40, 3)) < 0.4
    assert small.network.hidden[1] == 3
    np.testing.assert_array_equal(small.net()(x).readout, whole.net()(x).readout)


def test_the_count_code_carries_its_remainder():
    network = ne.Network(hidden=(1,), recurrence="none", encoder="count", ticks=3)
    policy = ne.Policy(network, {"layer0.input": np.ones((4, 1)), "readout.weight": [[1]]})
    sent = policy.net(backend="xla").encode([[0.36, -9.0]])  # 1.35 spikes a tick, and more than there can be
    assert sent.tolist() == [[1, 0, 0, 15], [2, 0, 0, 15], [1, 0, 0, 15]]


@pytest.mark.slow
def test_a_float_network_does_nearly_the_same_once_it_is_on_the_chip():
    rng, exact = np.random.default_rng(1), {"tau": -1 / np.log(7 / 8), "readout_tau": -1 / np.log(15 / 16)}
    network = ne.Network(hidden=(24,), recurrence="none", reset="subtract", ticks=16, **exact)
    params = {"layer0.input": 0.15 * rng.normal(size=(4, 24)), "readout.weight": rng.normal(size=(24, 2))}
    start = ne.Policy(network, params | {"layer0.bias": 0.2})
    on_chip = resolve({"task": "cartpole", "init": start, "network": XYLO, "backend": "xla"}).start
    assert (on_chip.network.encoder, on_chip.network.precision) == ("count", "int8")
    x = np.repeat(rng.normal(size=(12, 4)), 8, 0)
    before, after = (policy.net(backend="xla")(x).readout[7::8] for policy in (start, on_chip))
    assert np.std(after - before) < 0.2 * np.std(before)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"network": {"hidden": (600, 600), "recurrence": "none"}}, "at most 1,000 hidden neurons"),
        ({"network": {"hidden": (65,)}}, "at most 64 synapses from a neuron.*--fan-out 64"),
        ({"network": {"hidden": (8, 65), "recurrence": "none"}}, "at most 64 synapses from a neuron"),
        ({"network": {"precision": "float32"}}, "up to 8 bits"),
        ({"network": {"neuron": "alif"}}, "its own neuron"),
        ({"network": {"max_delay": 3}}, "no delays"),
        ({"network": {"encoder": "current"}}, "a chip takes spikes"),
        ({"network": {"chip": "loihi"}}, "network.chip"),
        ({"network": {"chip": "missing.py"}}, "does not exist"),
        ({"strategy": "gradient"}, "no gradient"),
        ({"task": ne.Task(lambda net, key: 0.0, inputs=17, outputs=2)}, "at most 16 input channels.*fewer inputs"),
        ({"task": ne.Task(lambda net, key: 0.0, inputs=2, outputs=9)}, "at most 8 outputs"),
    ],
)
def test_what_does_not_fit_is_refused(changes, message):
    with pytest.raises(ne.UsageError, match=message):
        resolve({"task": "cartpole", "network": XYLO, "backend": "xla"}, changes)


def test_a_fan_out_fits_once_it_is_pruned_and_is_checked_again_on_export():
    network = {"hidden": (65,), **XYLO}
    assert resolve({"task": "cartpole", "network": network, "fan_out": 64, "backend": "xla"}).options.prune_until
    shapes = {"layer0.input": (1, 65), "layer0.recurrent": (65, 65), "readout.weight": (65, 1)}
    dense = ne.Policy(ne.Network(**network), {name: np.ones(shape) for name, shape in shapes.items()})
    with pytest.raises(ne.UsageError, match="needs 65"):
        ne.to_chip(dense)


def test_the_synapses_among_hidden_neurons_are_limited_before_a_run_and_on_export():
    def planned(**pruning):
        return resolve({"task": "cartpole", "network": {"hidden": (501,), **XYLO}, "backend": "xla", **pruning})

    with pytest.raises(ne.UsageError, match=r"at most 32,000 synapses among.*needs 32,064.*--fan-out 63"):
        planned(fan_out=64)
    assert planned(fan_out=63).options.prune_until and planned(fan_out=64, prune=0.9).options.prune_until
    ring = (np.arange(501)[:, None] - np.arange(501)) % 501 < 64
    params = {"layer0.input": np.ones((1, 501)), "layer0.recurrent": ring * 1.0, "readout.weight": np.ones((501, 1))}
    with pytest.raises(ne.UsageError, match="needs 32,064"):
        ne.to_chip(ne.Policy(ne.Network(hidden=(501,), **XYLO), params))


@pytest.mark.slow
def test_a_chip_in_one_file_evolves_prunes_resumes_and_exports(tmp_path):
    (file := tmp_path / "mine.py").write_text(OWN_CHIP)
    task, network = ne.task("cartpole", steps=20, episodes=1), ne.Network(hidden=(6,), chip=str(file))
    options = {"generations": 3, "prune": 0.5, "test_episodes": 8, "quiet": True}
    ne.evolve(task, network, ne.strategy("low_rank_es", population=8), out=tmp_path / "run", **options)
    run = ne.resume(tmp_path / "run", generations=4, quiet=True)
    assert (run.policy.network.encoder, run.policy.network.precision) == ("rate", "int4")
    arrays = ne.to_chip(run.policy)
    assert max(np.abs(arrays[name]).max() for name in ("input", "recurrent")) == 7
    assert np.count_nonzero(arrays["input"]) + np.count_nonzero(arrays["recurrent"]) == run.result["synapses"] <= 36
    with pytest.raises(ne.UsageError, match="your own chip"):
        ne.load(tmp_path / "run")
