"""Exported C against the policy that it came from."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest
from c_helpers import (
    DRIVER,
    build,
    execute,
    need_multiply_add,
    random_inputs,
    random_policy,
    run_c,
    run_on_avr,
    run_policy,
)
from gymnasium import spaces

import neuroevo as ne
from neuroevo.data import Recipe
from neuroevo.model.decoding import Decoding
from neuroevo.model.spaces import describe

slow = pytest.mark.slow
SPIKES = Decoding(spikes=True)
NATIVE = ["-std=gnu99", "-O3", "-march=native"]  # here a compiler would fuse whatever it may


def _refractory(p, state, current, dt):
    v = jnp.where(state["wait */"] > 0, 0.0, jnp.exp(-dt / p["tau"]) * state["int"] + current)
    s = ne.spike(v - p["threshold"])
    return {"int": v * (1 - s), "wait */": jnp.where(s > 0, 3.0, state["wait */"] - dt)}, s


def _intricate(p, state, current, dt):
    """Graded, with functions of its state, whole numbers that overflow, and a table."""
    v = 0.8 * state["v"] + jnp.tanh(current) - 0.1 * jnp.sin(state["v"]) + 0.05 * jnp.sqrt(jnp.abs(current))
    n = (v * 1e9).astype(jnp.int32) * 31 - (state["n"].astype(jnp.int32) >> 2)
    step = jnp.array([0.1, -0.2, 0.3, 0.0, 0.25, -0.05, 0.15])[n % 7]
    v = jnp.clip(v + step + 0.1 * (jnp.floor(3 * v) - jnp.round(2 * v) + jnp.fmod(v, 0.3)), -3, 3)
    return {"v": v, "n": (n // 65536).astype(jnp.float32)}, jnp.maximum(v, 0) / (p["softness"] + jnp.exp(-v))


REFRACTORY = ne.Neuron(_refractory, state={"int": 0.0, "wait */": 2.0}, params={"tau": 10.0, "threshold": 1.0})
INTRICATE = ne.Neuron(_intricate, state={"v": -0.5, "n": 0.0}, params={"softness": 1.0})
EVERY_NEURON = {
    "hidden": (12, 12, 7, 7, 12, 12),
    "neuron": ("lif", "alif", "cuba", "rf", "li", "relu"),
    "recurrence": ("full", "self", "full", "full", "none", "self"),
    "reset": ("subtract", "late", "zero", "zero", "zero", "zero"),
}
OWN = {"hidden": (12, 7), "neuron": (REFRACTORY, INTRICATE)}
ONE = {"hidden": (12,), "ticks": 4}
CASES = {
    "int4, every neuron": EVERY_NEURON | {"precision": "int4"},
    "float32, every neuron": EVERY_NEURON | {"recurrence": ("self", "full", "full", "none", "self", "full")},
    "int8, own neurons": OWN | {"precision": "int8"},
    "bfloat16, own neurons": OWN | {"precision": "bfloat16", "readout_tau": 0.0},
    "int4, delays": {"hidden": (12, 7), "neuron": ("lif", "relu"), "precision": "int4", "max_delay": (5, 30, 3)},
    "int7, rate": ONE | {"precision": "int7", "encoder": "rate"},
    "int6, latency": ONE | {"precision": "int6", "encoder": "latency"},
    "xylo": {"chip": "xylo", "hidden": (12, 7), "recurrence": ("self", "full"), "encoder": "count"},
    "xylo at 4 bits, spikes": ONE | {"chip": "xylo", "precision": "int4", "decoding": SPIKES, "kept": 0.4},
    "int5, delta, delays": ONE | {"max_delay": 6, "precision": "int5", "encoder": "delta"},
    "int3, spikes, sparse": {"precision": "int3", "hidden": (70,), "inputs": 40, "kept": 0.05, "decoding": SPIKES},
    "int2, spikes by rate": ONE | {"precision": "int2", "encoder": "rate", "decoding": SPIKES},
    "float32, spikes by latency, sparse": ONE | {"encoder": "latency", "kept": 0.3, "decoding": SPIKES},
    "float32, spikes by delta": ONE | {"encoder": "delta", "decoding": SPIKES},
}


@pytest.mark.parametrize("case", [pytest.param(name, marks=[slow] * (name != "int7, rate")) for name in CASES])
def test_each_bit_of_the_readout_is_the_policys(case, tmp_path):
    need_multiply_add()
    policy = random_policy(**CASES[case])
    x = random_inputs(policy)
    wanted = run_policy(policy, x)
    assert len(np.unique(wanted)) > 100
    ne.to_c(policy, tmp_path / "net.c")
    outputs, results = run_c(tmp_path, x)
    np.testing.assert_array_equal(outputs, wanted)
    np.testing.assert_array_equal(results, wanted.argmax(1))
    if "neuron" in case:
        np.testing.assert_array_equal(run_c(tmp_path, x, NATIVE)[0], wanted)


LARGE = [3.4028235e38, 3e38, 1e38, 1e30, 2.0**31, np.inf, np.nan]
SMALL = [0.0, 1e-45, 1e-40, 1.1754944e-38, 2e-38, 1e-37, 1e-36]
GRADED = {"hidden": (12, 12), "neuron": ("relu", "li"), "recurrence": "none"}
EXTREMES = {
    "float32": {"hidden": (12,), "gain": 4.0},
    "int8": {"hidden": (12,), "gain": 4.0, "precision": "int8", "neuron": "cuba", "reset": "subtract"},
    "graded": GRADED | {"decoding": Decoding(offset=(0.0,), spread=(0.3,))},
    "graded, int4, sparse": GRADED | {"hidden": (24, 24), "precision": "int4", "kept": 0.15, "outputs": 20},
    "actions": GRADED | {"precision": "int8", "decoding": Decoding(actions=ne.Continuous(3, -0.5, 0.5))},
    "spikes": ONE | {"precision": "int4", "decoding": SPIKES},
    **{code: ONE | {"precision": "int4", "encoder": code} for code in ("rate", "latency", "delta", "count")},
}


@slow
@pytest.mark.parametrize("case", EXTREMES)
def test_the_largest_and_the_smallest_inputs_give_the_policys_bits(case, tmp_path):
    """Without biases and shifts, which would swallow the smallest. Each sequence starts from rest."""
    need_multiply_add()
    policy, rng = random_policy(**EXTREMES[case]), np.random.default_rng(0)
    unbiased = {name: 0.0 for name in policy.params if name.endswith(("bias", "offset"))}
    policy = dataclasses.replace(policy, params=policy.params | unbiased, shift=0.0)
    ne.to_c(policy, tmp_path / "net.c")
    (tmp_path / "driver.c").write_text(DRIVER)
    program, seen = build(tmp_path, "net.c", "driver.c"), []
    for values in [LARGE, SMALL, [*LARGE, *SMALL, *rng.normal(size=60)]] * 10:
        x = np.float32(rng.choice(values, (12, policy.inputs)) * rng.choice([-1, 1], (12, policy.inputs)))
        state, found = policy.reset(), np.frombuffer(execute(program, x.tobytes()), np.float32).reshape(12, -1)
        for row, output in zip(x, found[:, :-1], strict=True):
            state, wanted = policy.step(state, row)
            np.testing.assert_array_equal(output, wanted)
        seen.append(found)
    assert len(np.unique(seen)) > 20


@slow
@pytest.mark.parametrize(
    ("processor", "steps", "settings"),
    [
        ("atmega1284p", 6, {"hidden": (200,), "precision": "int2", "gain": 3.0}),  # 40,000 places in one matrix
        ("atmega1284p", 4, {"hidden": (300,), "precision": "int3", "kept": 0.1}),  # a list of synapses
        ("atmega1284p", 20, OWN | {"precision": "int8", "encoder": "rate"}),
        ("atmega1284p", 4, {"hidden": (8,), "outputs": 120, "decoding": Decoding(actions=ne.Discrete((40, 40, 40)))}),
        ("atmega328p", 20, {"hidden": (48,), "precision": "int8"}),  # an Arduino Uno, with 2 kB of RAM
    ],
)
def test_an_avr_whose_int_has_16_bits_gives_the_same(processor, steps, settings, tmp_path):
    need_multiply_add()
    policy = random_policy(**settings)
    x = random_inputs(policy)[:steps]
    x[-1] = 3e38
    assert len(np.unique(run_policy(policy, x))) > 3
    ne.to_c(policy, tmp_path / "net.c", self_test=x)
    assert run_on_avr(tmp_path, processor)


@slow
def test_a_chip_saturates_at_each_spike(tmp_path):
    """Fifteen spikes on each of eight channels, up on the first four and down on the rest, overflow on their way."""
    network = ne.Network(
        hidden=(1,), recurrence="none", chip="xylo", precision="int2", encoder="count", tau_synapse=50.0
    )
    weights = np.zeros((16, 1))
    weights[:8, 0] = 1, 1, 1, 1, -1, -1, -1, -1
    policy = ne.Policy(network, {"layer0.input": weights, "readout.weight": [[1.0]]})
    x = np.float32([[9] * 4 + [0] * 4] * 20 + [[9] * 8] * 30)
    ne.to_c(policy, tmp_path / "net.c")
    wanted = run_policy(policy, x)
    np.testing.assert_array_equal(run_c(tmp_path, x)[0], wanted)
    assert (policy.net(backend="events")(x).readout != wanted).any()  # which adds a tick's spikes up first


@pytest.fixture(scope="module")
def small():
    """A policy, inputs, and its readouts. Other decodings of it share its kernel."""
    policy = random_policy(outputs=5, hidden=(12,), precision="int4")
    x = random_inputs(policy, 100)
    return policy, x, run_policy(policy, x)


def decoded(small, tmp_path, **decoding):
    need_multiply_add()
    policy, x, readouts = small
    policy = dataclasses.replace(policy, decoding=Decoding(**decoding))
    ne.to_c(policy, tmp_path / "net.c", self_test=x)
    assert execute(build(tmp_path, "net.c", "net_test.c", flags=[])) == b"0 of 100 steps differ from the policy\n"
    return policy, x, readouts, *run_c(tmp_path, x)


@slow
def test_continuous_actions_have_the_policys_bits(small, tmp_path):
    low, high = np.array([-1, 0.1, -7, 2, -0.3]), np.array([1, 0.7, -3, 2, 1e4])
    policy, x, readouts, outputs, _ = decoded(small, tmp_path, actions=ne.Continuous(5, low, high))
    np.testing.assert_array_equal(outputs, run_policy(policy, x))
    assert (np.abs(outputs - (low + (high - low) * (np.tanh(readouts) + 1) / 2)) <= 1e-6 * (high - low)).all()


@slow
def test_several_choices_are_numbered_like_an_array(small, tmp_path):
    policy, x, readouts, outputs, results = decoded(small, tmp_path, actions=ne.Discrete((3, 2)))
    np.testing.assert_array_equal(outputs, readouts)
    np.testing.assert_array_equal(np.transpose(np.unravel_index(results, (3, 2))), run_policy(policy, x))


@slow
def test_a_simulators_mixed_actions_come_as_one_vector(small, tmp_path):
    space = spaces.Dict(
        gear=spaces.Discrete(2, start=-1),
        push=spaces.Box(np.float32([-np.inf, 5]), np.float32([np.inf, np.inf])),
        steps=spaces.Box(-2, 3, (1,), np.int64),
    )
    policy, x, _, outputs, _ = decoded(small, tmp_path, action_space=describe(space, "action"))
    state = policy.reset()
    for row, found in zip(x, outputs, strict=True):
        state, action = policy.step(state, row)
        assert found.tolist() == np.hstack([action["gear"], action["push"], action["steps"]]).tolist()
    assert "#define NET_OUT_STEPS 3 " in (tmp_path / "net.h").read_text()


@slow
@pytest.mark.parametrize("pooling", ["mean", "max"])
def test_the_class_is_that_of_the_sequence_so_far(pooling, small, tmp_path):
    _, x, readouts, outputs, results = decoded(small, tmp_path, labels=tuple(range(5)), readout=pooling)
    np.testing.assert_array_equal(outputs, readouts)
    pool = getattr(np, pooling)
    assert results.tolist() == [pool(readouts[: t + 1], axis=0).argmax() for t in range(len(x))]
    assert len(set(results)) > 1


@slow
def test_a_regression_answers_in_the_targets_units(small, tmp_path):
    units = {"offset": (3.3, -20.0, 0.0, 1.0, 7.0), "spread": (0.7,)}
    policy, x, _, outputs, results = decoded(small, tmp_path, readout="mean", **units)
    np.testing.assert_array_equal(outputs, run_policy(policy, x))
    assert not results.any()


@slow
def test_what_a_float_cannot_hold_is_left_to_the_caller(small, tmp_path):
    policy, x, _ = small

    far = Decoding(offset=(1.7e9,), spread=(3.0,), recipe=Recipe(origin=(2.0**24,) * 5))
    x = np.round(x.astype(float), 0)
    with pytest.warns(UserWarning, match="too large for a float") as said:
        ne.to_c(dataclasses.replace(policy, decoding=far), tmp_path / "net.c", self_test=x + 2.0**24)
    header = (tmp_path / "net.h").read_text()
    assert len(said) == 2 and "NET_ORIGIN {16777216.0, " in header and "NET_OFFSET {1700000000.0, " in header
    execute(build(tmp_path, "net.c", "net_test.c", flags=[]))
    np.testing.assert_array_equal(run_c(tmp_path, x)[0], run_policy(policy, x))


def test_a_hand_worked_network_and_its_decay_into_silence(tmp_path):
    """The first neuron fires at the second input. Nothing depends on the second, and no bias holds the readout up."""
    network = ne.Network(hidden=(2,), recurrence="none", ticks=1, tau=1 / np.log(2), readout_tau=1 / np.log(2))
    policy = ne.Policy(network, {"layer0.input": [[0.75, 5.0]], "readout.weight": [[8.0], [0.0]]})
    size = ne.to_c(policy, tmp_path / "net.c")
    outputs, _ = run_c(tmp_path, [[1], [1]] + [[0]] * 140)
    np.testing.assert_allclose(outputs[:5, 0], [0, 8, 4, 2, 1], rtol=1e-6)
    assert not ((outputs > 0) & (outputs < np.finfo(np.float32).tiny)).any() and outputs[-1] == 0
    assert (size.constants, size.state) == (0, 12)  # one voltage, one readout, one spike


@pytest.mark.parametrize("neuron", ["lif", "relu"])
def test_a_network_without_synapses_compiles(neuron, tmp_path):
    zeros = {"layer0.input": np.zeros((1, 2)), "layer0.recurrent": np.zeros((2, 2)), "readout.weight": np.zeros((2, 1))}
    ne.to_c(
        ne.Policy(ne.Network(hidden=(2,), neuron=neuron, ticks=1, readout_tau=0), zeros | {"readout.bias": 2}),
        tmp_path / "net.c",
    )
    assert run_c(tmp_path, [[1], [3]])[0].tolist() == [[2], [2]]
