"""Mismatch and dead neurons, against their distributions and against networks that are made faulty by hand."""

import dataclasses
import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from run_helpers import FIXTURES, neuroevo
from scipy import stats
from stored_runs import evaluated

import neuroevo as ne
from neuroevo.model import faults, parameters
from neuroevo.model.faults import Faults, draw_faults

BOTH = {"mismatch": 0.3, "dead": 0.25}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def random_policy(network, inputs, outputs, **more):
    rng, rows = np.random.default_rng(0), parameters.table(network, inputs, outputs)
    params = {name: np.asarray(row.value(rng.normal(size=row.shape))) for name, row in rows.items()}
    return ne.Policy(network, params, **more)


def faulty(policy, backend="xla", params=None, **settings):
    params = policy.params | (params or {})
    return faults.build(policy.network, params, policy.shift, policy.scale, backend=backend, faults=Faults(**settings))


def passing_on(size, precision="float32"):
    """Output i is input 0, through neuron i and two weights of 1."""
    network = ne.Network(hidden=(size,), neuron="relu", recurrence="none", ticks=1, readout_tau=0, precision=precision)
    return ne.Policy(network, {"layer0.input": np.ones((1, size)), "readout.weight": np.eye(size)})


def assert_two_factors(outputs, mismatch):
    assert stats.kstest(np.log(outputs), stats.norm(0, mismatch * 2**0.5).cdf).pvalue > 0.001


def test_each_key_of_a_users_task_meets_its_own_factors_after_rounding():
    def fitness(net, key):
        out = net(jnp.ones((1, 1))).readout[0]
        return out[0], {"a": out[0], "b": out[1]}

    found = ne.evaluate(passing_on(2, "int2"), ne.Task(fitness, inputs=1, outputs=2), episodes=4000, **BOTH).metrics
    a, b = found["a"], found["b"]
    assert np.mean(a == 0) == pytest.approx(0.25, abs=0.025) and np.mean(a + b == 0) == pytest.approx(0.0625, abs=0.015)
    assert_two_factors(a[a > 0], 0.3)
    assert abs(np.corrcoef(a, b)[0, 1]) < 0.05


def test_each_example_meets_its_own_device_however_many_are_scored_at_once(monkeypatch):
    policy, split = passing_on(1), faults.Split(jnp.ones((600, 1, 1)), jnp.ones(600, int), None)

    def outputs():
        return faults.map_examples(lambda net, x: net(x.x).readout[0, 0], faulty(policy, mismatch=0.3), split)

    together = jax.jit(outputs)()
    assert_two_factors(together, 0.3)
    monkeypatch.setattr(faults, "WEIGHTS_AT_ONCE", 100)
    np.testing.assert_allclose(jax.jit(lambda: outputs())(), together, rtol=1e-6)


@pytest.mark.slow
def test_each_episode_and_training_example_meets_its_own_device():
    """The mean of many devices varies little, and that of one device would vary by 45%."""
    policy, expected = passing_on(1), np.exp(0.3**2)
    control = ne.control(
        lambda key: (0.0, jnp.ones(1)),
        lambda key, state, action: (state, jnp.ones(1), 10 * jnp.arctanh(action[0]), True),
        actions=ne.Continuous(1),
        episodes=400,
    )
    net = faulty(policy, "events", {"readout.weight": np.full((1, 1), 0.1)}, mismatch=0.3)
    means = jax.jit(jax.vmap(lambda key: control.fitness(net, key)[0]))(jax.random.split(jax.random.key(0), 8))
    np.testing.assert_allclose(means, expected, rtol=0.08)

    x, y = np.ones((500, 1)) + np.arange(500)[:, None] * 1e-6, np.arange(500.0)
    data = ne.regression(train=(x, y), batch=400, noise=0, calibrate=False, loss=lambda out, _: -out.sum())
    keys, train = jax.random.split(jax.random.key(0), 8), jax.device_put(data.data["train"])
    means = jax.jit(jax.vmap(lambda key: data.fitness(faulty(policy, mismatch=0.3), key, train)[0]))(keys)
    np.testing.assert_allclose(means, expected, rtol=0.08)


def test_a_users_score_of_examples_meets_many_devices():
    def score(net, key, x):
        return jax.vmap(lambda x: net(x).readout[0, 0])(x)

    data = [np.ones((3, 1, 1), np.float32)] * 3
    task = ne.Task(lambda *given: score(*given).mean(), inputs=1, outputs=1, data=data, score=score)
    found = ne.evaluate(passing_on(1), task, episodes=1000, dead=0.25)
    assert found.count == 1000 and found == pytest.approx(0.75, abs=0.05) and 0.01 < found.stderr < 0.02


def by_hand(policy, net):
    """The float policy of a drawn LIF net. Dead neurons get a threshold that nothing reaches."""
    params = dict(policy.params)
    for i, layer in enumerate(net._layers):
        alive, *own = map(np.asarray, layer.coefficients)
        decay, threshold = sorted(own[:2], key=np.mean)
        drawn = {"input": layer.input, "recurrent": layer.recurrent, "bias": layer.bias, "tau": -1 / np.log(decay)}
        params |= {f"layer{i}.{name}": x for name, x in drawn.items()}
        params[f"layer{i}.threshold"] = np.where(alive > 0, threshold, 1e9)
    weight, bias, decay = net._layers[-1].readout
    params |= {"readout.weight": weight, "readout.bias": bias, "readout.tau": -1 / np.log(decay)}
    return dataclasses.replace(policy, network=dataclasses.replace(policy.network, precision="float32"), params=params)


@pytest.mark.parametrize("precision", [slow("int3"), slow("bfloat16")])
def test_every_weight_and_neuron_parameter_gets_a_factor_of_its_own(precision):
    policy = random_policy(ne.Network(hidden=(64, 64), threshold=3.0, max_delay=3, precision=precision), 8, 64)
    made = by_hand(policy, jax.jit(lambda: draw_faults(faulty(policy, mismatch=0.2), jax.random.key(0)))())
    logs = []
    for name, values in policy.params.items():
        if name.endswith(("delay", "offset")):
            continue
        assert ((made.params[name] == 0) == (values == 0)).all()
        logs.append(np.log(made.params[name][values != 0] / values[values != 0]))
        assert stats.kstest(logs[-1], stats.norm(0, 0.2).cdf).pvalue > 1e-4, name
    assert np.abs(np.corrcoef([x[:64] for x in logs]) - np.eye(len(logs))).max() < 0.5


@pytest.mark.parametrize("backend", ["events", slow("xla"), slow("pallas")])
def test_a_controller_acts_as_its_twin_with_the_same_faults_made_by_hand(backend):
    task, key = ne.task("cartpole", steps=40), jax.random.key(3)
    policy = random_policy(ne.Network(hidden=(12, 8), threshold=3.0, max_delay=2), 4, 2, decoding=task.decoding)
    net = faulty(policy, backend, **BOTH)
    twin = by_hand(policy, jax.jit(draw_faults)(net, key))
    (score, found), (expected, of_twin) = (jax.jit(task.score)(x, key) for x in (net, twin.net(backend="xla")))
    counts, is_dead = (
        np.concatenate(found["activity"].counts),
        np.append(*(twin.params[f"layer{i}.threshold"] for i in (0, 1))) > 1e8,
    )
    assert score == expected and is_dead.any() and counts.any() and not counts[is_dead].any()
    np.testing.assert_array_equal(counts, np.concatenate(of_twin["activity"].counts))


def test_a_dead_neuron_is_silent_even_if_it_needs_no_input():
    clock = ne.Neuron(lambda p, state, current, dt: (state, ne.spike(state["v"])), state={"v": 1.0})
    policy = random_policy(ne.Network(hidden=(3,), neuron=clock, ticks=1, max_delay=2), 1, 1)
    net = faulty(policy, params={faults.ALIVE: np.array([1, 0, 1])})
    found = jax.jit(lambda: draw_faults(net, jax.random.key(0))(jnp.ones((5, 1)), record=True))()
    assert found.counts[0].tolist() == found.spikes[0].sum(0).tolist() == [5, 0, 5]


@pytest.mark.slow
def test_a_chip_is_hit_after_its_rounding_and_its_outputs_never_die():
    policy = random_policy(ne.Network(hidden=(30,), chip="xylo", precision="int2", encoder="count"), 4, 2)
    intact, x = policy.net()._layers[0], np.random.default_rng(0).normal(size=(30, 4))
    hit = draw_faults(faulty(policy, mismatch=0.1), jax.random.key(0))
    for before, after in ((intact.input, hit._layers[0].input), (intact.recurrent, hit._layers[0].recurrent)):
        assert stats.kstest(np.log(after[before != 0] / before[before != 0]), stats.norm(0, 0.1).cdf).pvalue > 0.001
    np.testing.assert_array_equal(hit._layers[0].readout.weight, intact.readout.weight)
    assert policy.net()(x).counts[0].any() and (hit(x).counts[0] != policy.net()(x).counts[0]).any()

    cut_off = dataclasses.replace(
        policy, params=policy.params | {"layer0.input": 0 * policy.params["layer0.input"], "layer0.bias": 0.0}
    )
    without = draw_faults(faulty(policy, dead=1.0), jax.random.key(0))(x)
    assert not without.counts[0].any() and without.readout.any()
    np.testing.assert_array_equal(without.readout, cut_off.net()(x).readout)


@pytest.mark.slow
def test_candidates_meet_the_same_device_and_low_rank_weights_are_hit_whole():
    policy, rng = random_policy(ne.Network(hidden=(6,)), 3, 2), np.random.default_rng(1)
    base, left, right = policy.params["layer0.input"], rng.normal(size=(3, 1)), rng.normal(size=(1, 6))

    @jax.jit
    def drawn(weights):
        return draw_faults(faulty(policy, params={"layer0.input": weights}, **BOTH), jax.random.key(0))._layers[0].input

    np.testing.assert_allclose(drawn(ne.LowRank(base, left, right)) / (base + left @ right), drawn(base) / base, 1e-4)


@pytest.mark.slow
def test_a_plastic_network_is_hit_and_its_dead_neurons_stay_dead():
    task, key = ne.task("bandit", pulls=20), jax.random.key(0)
    network = ne.Network(hidden=(8,), plasticity="modulated", plastic=("input", "recurrent", "readout"), max_delay=1)
    policy = random_policy(network, task.inputs, task.outputs, decoding=task.decoding)
    before, after = policy.net()._layers[0], draw_faults(faulty(policy, **BOTH), key)._layers[0]
    assert (before.plastic.matrices["readout"].strength != after.plastic.matrices["readout"].strength).all()
    assert (before.plastic.modulator[0] != after.plastic.modulator[0]).all()
    found, expected = (
        jax.jit(task.score)(faulty(policy, x, **BOTH), key)[1]["activity"].counts[0] for x in ("events", "xla")
    )
    np.testing.assert_array_equal(found, expected)
    is_dead = after.coefficients[0] == 0
    assert is_dead.any() and found.any() and not found[is_dead].any()


def series():
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=200)
    return ne.classification(train=(rng.normal(size=(200, 24, 3)) + y[:, None, None] * [1, -1, 0], y))


@pytest.mark.slow
def test_gradients_under_faults_agree_between_back_ends():
    task, policy = series(), random_policy(ne.Network(hidden=(8,), max_delay=2), 3, 2)
    names = ("layer0.input", "layer0.recurrent", "layer0.tau", "readout.weight")

    def gradient(backend):
        def fitness(params, train):
            net = ne.model.net.for_training(faulty(policy, backend, params, **BOTH), jnp.float32(5), None)
            return task.fitness(net, jax.random.key(0), train)[0]

        return jax.jit(jax.grad(fitness))({name: policy.params[name] for name in names}, task.data["train"])

    found, expected = gradient("events"), gradient("xla")
    for name in names:
        assert np.abs(expected[name]).max() > 0
        np.testing.assert_allclose(found[name], expected[name], atol=1e-3 * np.abs(expected[name]).max())


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["gradient", ne.strategy("low_rank_es", population=16)], ids=["gradient", "low"])
def test_a_classifier_learns_under_faults_and_is_tested_under_them(strategy, tmp_path):
    task = series()
    network, options = ne.Network(hidden=(16,), ticks=1), {"firing_target": None, "quiet": True}
    run = ne.evolve(task, network, strategy, generations=50, out=tmp_path / "run", **options, **BOTH)
    under = ne.evaluate(run.policy, task, **BOTH)
    assert run.result["test_score"] == under > 0.85
    assert run.result["test_firing_rate"] == under.firing_rate


@pytest.mark.slow
def test_a_run_does_not_depend_on_chunks_and_eval_repeats_its_test(tmp_path, capsys):
    flags = "cartpole --task.steps 50 --network.hidden 8 --strategy.population 16 --generations 4 --test-episodes 100"
    for chunk in (1, 4):
        assert (
            neuroevo(
                "run",
                *flags.split(),
                "--mismatch",
                0.3,
                "--dead",
                0.25,
                "--chunk",
                chunk,
                "--out",
                tmp_path / str(chunk),
            )
            == 0
        )
    assert "under 30% mismatch and 25% dead neurons" in capsys.readouterr().out
    one, four = (ne.load(tmp_path / name) for name in "14")
    assert [line["fitness_mean"] for line in one.history] == [line["fitness_mean"] for line in four.history]
    assert evaluated(one.folder, "--backend", "events")["test_score"] == one.result["test_score"]
    intact = evaluated(one.folder, "--mismatch", 0, "--dead", 0)
    assert intact["test_score"] == ne.evaluate(one.policy, ne.task("cartpole", steps=50), episodes=100, backend="xla")
    assert intact["test_firing_rate"] != one.result["test_firing_rate"] and intact["dead"] == 0


@pytest.mark.slow
def test_a_simulators_episodes_meet_devices_of_their_own(tmp_path):
    task = ne.simulator(f"{FIXTURES / 'simulators.py'}:Reach", workers=1)
    network = ne.Network(hidden=(1,), neuron="relu", recurrence="none", precision="int4")
    policy = ne.Policy(
        network,
        {"layer0.input": np.zeros((2, 1)), "layer0.bias": 1.0, "readout.weight": np.ones((1, 2))},
        decoding=task.decoding,
    )
    with task.simulator.workers:
        assert ne.evaluate(policy, task, episodes=300, **BOTH).firing_rate == pytest.approx(0.75, abs=0.08)
        levels = [ne.rollout(policy, task, key, mismatch=0.3).voltage[0][0, 0] for key in range(40)]
        strategy = ne.strategy("open_es", population=4)
        run = ne.evolve(
            task,
            network,
            strategy,
            generations=2,
            dead=1,
            validation_episodes=2,
            test_episodes=2,
            out=tmp_path / "run",
            quiet=True,
        )
    assert np.log(levels).std() == pytest.approx(0.3, abs=0.1)
    assert run.history[-1]["firing_rate"] == run.result["test_firing_rate"] == 0


@pytest.mark.parametrize("run", [slow("format1/control"), slow("format2/control"), slow("format1/classification")])
@pytest.mark.filterwarnings("ignore")
def test_an_old_run_is_tested_under_faults(run, tmp_path):
    place = shutil.copytree(FIXTURES / run, tmp_path / "run")
    found = evaluated(place, "--dead", 1, "--episodes", 4)
    assert found["test_firing_rate"] == 0 < json.loads((place / "result.json").read_text())["test_firing_rate"]


@pytest.mark.parametrize("flags", [("--dead", 10), ("--mismatch", 20), ("--mismatch", -0.1), ("--dead", "nan")])
def test_a_percentage_is_refused(flags, capsys):
    assert neuroevo("run", "cartpole", *flags) == 2
    assert flags[0][2:] in capsys.readouterr().err
