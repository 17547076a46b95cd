"""Axonal delays, against spike times worked out by hand and a plain simulation with queues."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import neuroevo as ne
from neuroevo.engine import resolution, warm_start
from neuroevo.model.genome import Coding
from neuroevo.model.inputs import InputLine

slow = pytest.mark.slow


def relay():
    """Each neuron fires as soon as a spike arrives. Neuron 0 hears the input, and neuron 1 hears neuron 0."""
    network = ne.Network(hidden=(2,), ticks=1, readout_tau=0, max_delay=(3, 30))
    params = {"layer0.input": [[2, 0]], "layer0.recurrent": [[0, 2], [0, 0]], "readout.weight": np.eye(2)}
    return ne.Policy(network, params | {"layer0.input_delay": [3], "layer0.delay": [5, 27]})


def times(raster):
    return [np.flatnonzero(column).tolist() for column in np.transpose(raster)]


@pytest.mark.parametrize("backend", ["xla", "events", pytest.param("pallas", marks=slow)])
def test_spike_times_worked_out_by_hand(backend):
    x = np.isin(np.arange(44), [1, 2, 20, 37, 39])[:, None]
    output = jax.jit(lambda net: net(x, length=41, record=True))(relay().net(backend=backend))
    # The input takes 3 ticks. Neuron 0 takes 5, and a recurrent synapse one more. Neuron 1 takes 27.
    assert times(output.spikes[0]) == [[4, 5, 23, 40], [10, 11, 29]]
    assert times(output.readout) == [[9, 10, 28], [37, 38]]
    assert output.counts[0].tolist() == [4, 3]  # those that are still on their way too
    assert output.activity.input_events.tolist() == [5]


def simulate(policy, x):
    """Each layer's outputs as fired, and the readout, by looking back in the whole history."""
    p, network = policy.params, policy.network

    def arrived(history, delays, tick):
        return np.array([history[tick - d][i] if tick >= d else 0.0 for i, d in enumerate(delays.astype(int))])

    sent = np.repeat(x, network.ticks, 0)
    fired, delays = [], p["layer0.input_delay"]
    for index, (size, neuron) in enumerate(zip(network.hidden, network.neuron, strict=True)):
        own, v, outputs = {k.partition(".")[2]: w for k, w in p.items() if k.startswith(f"layer{index}")}, 0.0, []
        for tick in range(len(sent)):
            back = arrived(outputs, own["delay"], tick - 1)
            current = arrived(sent, delays, tick) @ own["input"] + own["bias"] + back @ own["recurrent"]
            v = v + current  # the time constant is infinite
            outputs.append(np.maximum(current, 0) if neuron == "relu" else 1.0 * (v > np.ones(size)))
            v = np.where(outputs[-1] > 0, 0, v)
        sent, delays = np.array(outputs), own["delay"]
        fired.append(sent)
    ends = range(network.ticks - 1, len(sent), network.ticks)
    return fired, np.array([arrived(sent, delays, tick) @ p["readout.weight"] for tick in ends])


def exact_policy(inputs, outputs, neurons=("lif", "relu"), max_delay=(7, 50, 3), **others):
    """All its sums are exact, so that every back end must give the same spikes."""
    network = ne.Network(hidden=(12, 5), neuron=neurons, ticks=3, readout_tau=0, max_delay=max_delay, **others)
    rng, params = np.random.default_rng(0), {"layer0.tau": np.inf}
    for name, row in Coding(network, inputs, outputs).genes.items():
        if row.most:
            params[name] = np.linspace(0, row.most, row.size).round()
        elif row.part in ("input", "recurrent", "weight", "bias") and name != "readout.bias":
            params[name] = rng.integers(-3, 5, row.shape) / 8
    params["layer1.recurrent"] = np.triu(params["layer1.recurrent"], 1)
    return ne.Policy(network, params)


@slow
@pytest.mark.parametrize(
    ("backend", "kind"), [("events", bool), ("events", np.float32), ("xla", bool), ("pallas", bool)]
)
def test_sequences_and_single_steps_match_a_plain_simulation(backend, kind):
    policy = exact_policy(4, 2)
    x = np.random.default_rng(1).integers(0, 3, (40, 4)).astype(kind)
    fired, readout = simulate(policy, x)
    assert 0.05 < fired[0].mean() < 0.8

    @jax.jit
    def both(net):
        def step(state, row):
            skipped, _ = net.step(state, ~row if kind is bool else -row, active=False)
            return net.step(skipped, row)

        return net(x, record=True), jax.lax.scan(step, net.reset(), x)

    whole, (state, stepped) = both(policy.net(backend=backend))
    jax.tree.map(np.testing.assert_array_equal, list(whole.spikes), fired)
    for got, counts in ((whole.readout, whole.counts), (stepped, state.activity.counts)):
        np.testing.assert_array_equal(got, readout)
        jax.tree.map(np.testing.assert_array_equal, list(counts), [np.count_nonzero(each, 0) for each in fired])


@given(st.data(), st.integers(1, 70), st.integers(1, 4), st.booleans(), st.sampled_from([bool, np.float32]))
@settings(max_examples=10)
@slow
def test_the_inputs_line_in_two_parts(data, longest, ticks, held, kind):
    delays = np.array(data.draw(st.lists(st.integers(0, longest), min_size=3, max_size=3)))
    x = np.random.default_rng(longest).integers(0, 3, (30, 1 if held else ticks, 3)).astype(kind)
    line, cut = (
        InputLine(np.float32(delays), longest, ticks, "current" if held else "rate"),
        data.draw(st.integers(0, 9)),
    )

    @jax.jit
    def in_two_parts():
        past, first = line.run(line.rest(), x, cut)
        return jnp.concatenate([first[:cut], line.run(past, x[cut:], 1)[1]])

    sent = np.broadcast_to(x, (30, ticks, 3)).reshape(-1, 3)
    expected = np.stack([np.pad(sent[:, c], (d, 0))[: len(sent)] for c, d in enumerate(delays)], 1)
    np.testing.assert_array_equal(in_two_parts().reshape(-1, 3), expected)


@pytest.mark.parametrize("backend", ["events", pytest.param("pallas", marks=slow)])
def test_a_whole_episode_worked_out_by_hand(backend):
    def step(key, time, action):  # the reward is the time at which neuron 1's spike arrives
        return time + 1, (time + 1 == 2)[None], time * action, False

    task = ne.control(lambda key: (0, np.zeros(1, bool)), step, actions=ne.Discrete(2), steps=45)
    policy = dataclasses.replace(relay(), decoding=task.decoding)
    assert task.why_stepwise(policy.network, backend) is None
    reward, metrics = jax.jit(task.score)(policy.net(backend=backend), jax.random.key(0))
    assert reward == 2 + 3 + 5 + 1 + 27 and metrics["activity"].counts[0].tolist() == [1, 1]


@slow
@pytest.mark.parametrize(("backend", "encoder"), [("events", "current"), ("events", "delta"), ("pallas", "current")])
def test_whole_episodes_match_single_steps(backend, encoder):
    def step(key, place, action):
        place = (5 * place + action + 1) % 17
        return place, jnp.stack([place % 3, place // 8]) / 2, place / 4, False

    task = ne.control(lambda key: (1, np.zeros(2, np.float32)), step, actions=ne.Discrete(3), steps=30)
    policy = exact_policy(2, 3, max_delay=(4, 25, 2), encoder=encoder)
    assert task.why_stepwise(policy.network, backend) is None
    got, expected = (jax.jit(task.score)(policy.net(backend=name), jax.random.key(0)) for name in (backend, "xla"))
    assert got[0] == expected[0] and expected[1]["activity"].counts[0].sum() > 50
    jax.tree.map(np.testing.assert_array_equal, got[1]["activity"].counts, expected[1]["activity"].counts)


@slow
def test_a_gradient_passes_through_delays():
    def last(policy, steps):
        x = jnp.zeros((steps, 1)).at[0].set(1)
        return jax.jit(jax.grad(lambda w: policy.net({"layer0.input": w})(x).readout[-1, 0]))(np.float32([[2, 0]]))

    without = {name: value for name, value in relay().params.items() if "delay" not in name}
    expected = last(ne.Policy(dataclasses.replace(relay().network, max_delay=0), without), 1)
    assert expected[0, 0] == pytest.approx(1 / 36)  # the surrogate's slope, one threshold above it
    np.testing.assert_allclose(last(relay(), 1 + 3 + 5), expected)


@pytest.mark.parametrize("max_delay", [0, 2])
def test_networks_that_differ_only_in_dt_keep_their_own_decays(max_delay):
    for dt in (1.0, 0.25):
        network = ne.Network(hidden=(1,), recurrence="none", dt=dt, max_delay=max_delay)
        net = ne.Policy(network, {"layer0.input": [[1]], "readout.weight": [[1]]}).net(backend="xla")
        assert net._layers[0].coefficients[0] == pytest.approx(np.exp(-dt / 10))


def test_fresh_delays_are_even_and_leave_the_weights_as_they_were():
    network = ne.Network(hidden=(2000,), recurrence="none", max_delay=3, evolve=("delay",))
    coding, key = Coding(network, 2, 1), jax.random.key(0)

    @jax.jit
    def draw():
        params = coding.fresh(key)
        return params, coding.decode(*coding.encode(params)), Coding(ne.Network(hidden=(2000,)), 2, 1).fresh(key)

    params, again, plain = draw()
    assert coding.size == 2002
    np.testing.assert_allclose(np.bincount(params["layer0.delay"].astype(int)), 500, atol=60)
    np.testing.assert_array_equal(again["layer0.delay"], params["layer0.delay"])
    np.testing.assert_array_equal(params["layer0.input"], plain["layer0.input"])


def test_a_policy_rounds_its_delays_and_keeps_them(tmp_path):
    policy = dataclasses.replace(relay(), params=relay().params | {"layer0.delay": [-0.2, 29.7]})
    ne.save_policy(policy, tmp_path / "a.npz")
    loaded = ne.load_policy(tmp_path / "a.npz")
    assert loaded.network == policy.network and loaded.params["layer0.delay"].tolist() == [0, 30]

    task = ne.Task(lambda net, key: 0.0, inputs=1, outputs=2)
    longer = warm_start.fit(loaded, task, dataclasses.replace(loaded.network, max_delay=40))
    assert longer.params["layer0.delay"].tolist() == [0, 30]
    with pytest.raises(ne.UsageError, match="max_delay = 9 ticks, but has 30"):
        warm_start.fit(loaded, task, dataclasses.replace(loaded.network, max_delay=9))


def test_yinyang_as_spike_times():
    points = ne.task("yinyang").data["test"].x[:, 0]
    spikes = np.unpackbits(ne.task("yinyang", bins=10).data["test"].x, axis=-1, count=4, bitorder="little")
    assert spikes.shape == (1000, 15, 4) and (spikes.sum(1) == 1).all()
    assert np.abs(np.sort(spikes.argmax(1), 0) - 10 * np.sort(points, 0)).max() <= 1


OWN = ne.Neuron(lambda p, state, current, dt: (state, current), state={"v": 0.0}, params={"delay": 1.0})


@pytest.mark.parametrize(
    ("others", "message"),
    [
        ({"max_delay": -1}, "from 0 to 255"),
        ({"max_delay": 2.5}, "whole number"),
        ({"max_delay": (1, 2, 3)}, "one for the inputs"),
        ({"evolve": ("weights", "delay")}, "Set network.max_delay"),
        ({"max_delay": 2, "neuron": OWN}, "Rename"),
    ],
)
def test_settings_that_are_refused(others, message):
    with pytest.raises(ne.UsageError, match=message):
        Coding(ne.Network(**others), 1, 1)


@pytest.mark.parametrize(("name", "value"), [("layer0.delay", -1), ("layer0.tau", [5, -5]), ("readout.tau", -2)])
def test_values_that_are_refused(name, value):
    with pytest.raises(ne.UsageError, match=name):
        dataclasses.replace(relay(), params=relay().params | {name: value})


@slow
def test_evolution_finds_the_delay_that_a_task_needs(tmp_path):
    def fitness(net, key):
        readout = net((jnp.arange(40) == 0)[:, None]).readout[:, 0]
        return -jnp.abs(readout @ jnp.arange(40) - 21)

    network = dataclasses.replace(relay().network, evolve=("delay",))
    options = {"generations": 40, "quiet": True, "test_episodes": 1, "validation_episodes": 1, "firing_target": None}
    strategy = ne.strategy("open_es", population=16, sigma=0.2, learning_rate=0.1)
    run = ne.evolve(ne.Task(fitness, inputs=1, outputs=2), network, strategy, init=relay(), out=tmp_path, **options)
    params = ne.load(tmp_path).policy.params
    assert run.result["test_score"] == 0 and params["layer0.input_delay"][0] + params["layer0.delay"][0] == 21


@pytest.mark.parametrize("chip", [None, "xylo"])
def test_a_max_delay_of_0_takes_evolved_delays_from_a_starting_policy(chip):
    task = ne.Task(lambda net, key: 0.0, inputs=1, outputs=2)
    start = dataclasses.replace(relay(), network=dataclasses.replace(relay().network, evolve=("weights", "delay")))
    found = resolution.resolve({"task": task, "init": start, "network": {"max_delay": 0, "chip": chip}})
    assert found.network.evolve == ("weights",) and not any("delay" in name for name in found.start.params)
    assert found.start.params["layer0.recurrent"][0, 1] > 0


def test_an_ablation_of_evolved_delays_runs_with_a_warning():
    task = ne.Task(lambda net, key: 0.0, inputs=1, outputs=2)
    with pytest.warns(UserWarning, match="no delay evolves"):
        found = resolution.resolve({"task": task, "network": {"max_delay": 0, "evolve": ("bias", "delay")}})
    assert found.network.evolve == ("bias",)
