"""`--strategy gradient`. test_backward.py has the gradient itself."""

import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.io
from run_helpers import crash_after, history, neuroevo, outcome

import neuroevo as ne
from neuroevo.engine.resolution import resolve
from neuroevo.reports import console
from neuroevo.runs import config, prepared

KEY = jax.random.key(0)
SMALL = {"hidden": (8,), "ticks": 1}


def series(**settings):
    x = np.random.default_rng(0).normal(size=(300, 6, 3))
    return ne.classification(train=(x, x[:, :, 0].mean(1) > 0), batch=16, **settings)


def free_form(fitness):
    return ne.Task(lambda net, key: fitness(net(jnp.ones((2, 1))).readout.sum()), inputs=1, outputs=1)


def told(strategy, *gradients):
    """The states after each of these updates, from a centre of ones. A gradient has a row for each batch."""
    state, update = strategy.init(KEY, {"w": jnp.ones(2), "idle": jnp.ones(1)}), jax.jit(strategy.update)
    for rows in gradients:
        given = {"w": np.float32(rows), "idle": np.zeros((len(rows), 1), np.float32)}
        yield (state := update(state, given, state.steering))


def test_an_update_is_clipped_and_leaves_out_what_is_not_finite():
    strategy = ne.strategy("gradient", learning_rate=0.1, learning_rate_decay=1, weight_decay=0.5, clip=1)
    huge, lost, small = told(strategy, [[3e30, -4e30], [np.nan, 0]], [[np.inf, 0], [0, np.nan]], [[0.6, -0.8]] * 2)
    # Adam's step is the step size while the clipped gradient stays the same, and decay takes 5% each time.
    np.testing.assert_allclose(huge.mean["w"], [1.05, 0.85], 1e-5)
    np.testing.assert_array_equal(lost.mean["w"], huge.mean["w"])
    np.testing.assert_allclose(small.mean["w"], [1.05 * 0.95 + 0.1, 0.85 * 0.95 - 0.1], 1e-5)
    assert small.mean["idle"] == 1
    assert [state.dropped for state in (huge, lost, small)] == [0.5, 1, 0]
    assert huge.norm == pytest.approx(5e30)


def compared(p, state, current, dt):
    return {"v": state["v"] + current}, (state["v"] > 1).astype(jnp.float32)


@pytest.mark.parametrize(
    ("task", "network", "reason"),
    [
        (lambda: free_form(lambda y: (y > 0).astype(float)), {}, "its fitness is no differentiable function"),
        (lambda: free_form(lambda y: jax.lax.while_loop(lambda x: x < 9, jnp.exp, y)), {}, "JAX can take no gradient"),
        (lambda: free_form(jnp.square), {"neuron": ne.Neuron(compared, state={"v": 0.0})}, "ne.spike"),
        pytest.param(lambda: ne.task("cartpole"), {}, "actions are discrete", marks=pytest.mark.slow),
    ],
)
def test_no_gradient_is_refused_before_anything_is_written(task, network, reason, tmp_path):
    with pytest.raises(ne.UsageError, match=reason):
        ne.evolve(task(), ne.Network(**SMALL | network), "gradient", backend="xla", out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_tuning_for_evolution_and_for_gradients_stays_apart():
    def settings(task, *layers):
        return config.flatten(config.describe(resolve({"task": task, "backend": "xla"}, *layers)))

    task = series(defaults={"generations": 7, "strategy": {"learning_rate": 3.0, "population": 10}})
    evolved, descended = settings(task), settings(task, {"strategy": {"population": 4}}, {"strategy": "gradient"})
    assert (evolved["strategy.learning_rate"], evolved["network.hidden"]) == (3, "256")
    assert (descended["strategy.learning_rate"], descended["network.hidden"]) == (0.05, "64")
    assert descended["generations"] == descended["strategy.horizon"] == 7

    task = series(defaults={"network": {"hidden": 5}, "strategy": {"name": "gradient", "weight_decay": 0.25}})
    assert (settings(task)["strategy.weight_decay"], settings(task)["network.hidden"]) == (0.25, "5")
    assert "strategy.slope" not in settings(task, {"strategy": "open_es"})


@pytest.mark.parametrize(("dropped", "words"), [(1, "no gradient has been finite"), (0, "the gradient has been zero")])
def test_a_run_that_cannot_learn_says_so(dropped, words):
    health, line = console.Health(), {"firing_rate": 0.1, "fitness_mean": 0.0, "gradient_norm": 0, "dropped": dropped}
    with pytest.warns(UserWarning, match=words) as said:
        for _ in range(console.PATIENCE):
            health.watch(line, tied=False)
    assert len(said) == 1


@pytest.mark.slow
def test_it_is_listed(capsys):
    neuroevo("list")
    assert "\n  gradient      Surrogate" in capsys.readouterr().out


def test_the_qtdb_config_counts_as_published(tmp_path):
    y = np.eye(6)[np.random.default_rng(0).integers(6, size=(20, 16))]
    y[:, -1] = 0
    scipy.io.savemat(tmp_path / "ecg.mat", {"x": np.random.default_rng(1).integers(2, size=(20, 16, 4)), "y": y})
    scipy.io.savemat(tmp_path / "test.mat", {"x": np.ones((20, 16, 4)), "y": y})
    files = {"task": {"train": tmp_path / "ecg.mat", "test": tmp_path / "test.mat"}, "backend": "xla"}
    experiment = resolve(config.load(Path(__file__).parents[2] / "configs" / "qtdb.toml"), files)
    labels = experiment.task.data["test"].y
    assert experiment.network.hidden == (48, 48)
    assert (labels[:, :10] == -1).all() and (labels[:, -1] == 0).all()
    assert sorted(labels[:, 10:-1].tolist()) == sorted(y[:, 10:-1].argmax(-1).tolist())


@pytest.mark.slow
def test_a_run_learns_resumes_exactly_and_passes_to_evolution_and_back(tmp_path):
    task, mask = series(), np.random.default_rng(0).random((8, 8)) < 0.5
    network = ne.Network(**SMALL, precision="int4", mask={"layer0.recurrent": mask}, evolve=("weights", "bias", "tau"))
    options = {"generations": 60, "checkpoint_seconds": 0, "quiet": True}
    whole = ne.evolve(task, network, "gradient", out=tmp_path / "whole", **options)
    params = whole.policy.params
    assert whole.result["test_score"] > 0.75
    assert not params["layer0.recurrent"][~mask].any() and len(np.unique(params["layer0.input"])) <= 15
    assert np.ptp(params["layer0.tau"]) > 0

    with crash_after(25):
        ne.evolve(task, network, "gradient", out=tmp_path / "cut", **options)
    ne.resume(tmp_path / "cut", task=task, quiet=True)
    assert outcome(tmp_path / "cut") == outcome(tmp_path / "whole")

    gentle = ne.strategy("open_es", population=8, sigma=0.01, learning_rate=0.001)
    evolved = ne.evolve(task, strategy=gentle, init=whole, generations=1, out=tmp_path / "evolved", quiet=True)
    ne.evolve(task, strategy="gradient", init=evolved, generations=1, out=tmp_path / "back", quiet=True)
    for name in ("evolved", "back"):  # a fresh network is at chance
        assert history(tmp_path / name)[0]["task/accuracy"] > 0.7


def trained(task, network, strategy, updates, **options):
    """Each update's metrics."""
    settings = {"task": task, "network": network, "strategy": strategy, "generations": updates}
    learner, _ = prepared.trace(resolve(settings, options))
    state, lines = learner.init(0), []
    while len(lines) < updates:
        state, found = learner.advance(state, 0, range(len(lines) + 1, updates + 1))
        lines += [diagnostics.metrics for diagnostics in found]
    return lines


@pytest.mark.slow
def test_the_firing_target_holds_against_a_large_reward_for_spikes():
    def fitness(net, key):
        output = net(jax.random.normal(key, (100, 2)))
        return 10 * output.counts[0].sum(), {"activity": output}

    network = {"hidden": (16,), "ticks": 1, "evolve": ("input", "layer0.bias", "delay"), "max_delay": 2}
    with pytest.warns(UserWarning, match="no gradient reaches .*delay"):
        lines = trained(ne.Task(fitness, inputs=2, outputs=1), network, "gradient", 300, firing_target=0.2)
    assert np.mean([line["firing_rate"] for line in lines[-50:]]) == pytest.approx(0.2, abs=0.03)


@pytest.mark.slow
def test_a_gradient_that_overflows_steepens_the_surrogate_until_it_is_finite():
    def fitness(net, key):
        return -((net(jax.random.normal(key, (2000, 2))).readout - 1) ** 2).mean()

    network = {"hidden": (16,), "ticks": 1, "gain": 10.0}
    lines = trained(ne.Task(fitness, inputs=2, outputs=1), network, ne.strategy("gradient", slope=0), 120)
    assert lines[1]["dropped"] == 1 and lines[-1]["dropped"] == 0 and lines[-1]["slope"] > 0.5
    assert lines[0]["fitness_mean"] == -1 and lines[-1]["fitness_mean"] > -0.3


@pytest.mark.slow
def test_a_loop_of_ones_own_steers_an_environment_at_a_level():
    def reset(key, level):
        x = level * jax.random.uniform(key, (1,), minval=-1, maxval=1)
        return x, x

    def step(key, x, action):
        x = x + 0.2 * action
        return x, x, -(x[0] ** 2), False

    task = ne.control(reset, step, actions=ne.Continuous(1), steps=20, episodes=16)
    search = ne.evolution(task, ne.Network(hidden=16), ne.strategy("gradient", truncation=5))
    with warnings.catch_warnings(action="error"):
        state, returns = search.init(KEY), []
    for key in jax.random.split(KEY, 80):
        state, info = search.step(key, state, level=0.5)
        returns.append(info["fitness_mean"])
    idle = -20 * 0.5**2 / 3
    assert returns[0] == pytest.approx(idle, rel=0.4) and np.mean(returns[-10:]) > idle / 3
