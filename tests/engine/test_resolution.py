"""Every setting has one home: what the user set is used, the rest is filled in, and config.toml says all of it."""

import dataclasses
import tomllib
from pathlib import Path

import jax
import numpy as np
import pytest
from run_helpers import TINY, compiling_once, neuroevo

import neuroevo as ne
from neuroevo.base import settings
from neuroevo.engine.experiment import Options
from neuroevo.runs import config, stored

NEURON = """import neuroevo as ne
def step(params, state, current, dt):
    v = 0.5 * state["v"] + current
    s = ne.spike(v - params["threshold"])
    return {"v": v * (1 - s)}, s
halving = ne.Neuron(step, state={"v": 0.0}, params={"threshold": 0.75})
"""


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def resolved(**layer):
    return stored.resolve_new({"task": TINY} | layer)


def policy(params=None, **network):
    weights = {"layer0.input": np.ones((2, 4)), "layer0.recurrent": 0.25, "readout.weight": np.ones((4, 1))}
    return ne.Policy(ne.Network(hidden=4, **network), weights | (params or {}))


def test_what_the_user_did_not_set_comes_from_the_starting_policy():
    Path("own.py").write_text(NEURON)
    run = ne.evolve(TINY, ne.Network(neuron="own.py", dt=0.5), out="run", generations=1, quiet=True)
    for init in (run, "run", run.policy):
        experiment = resolved(network=ne.Network(evolve=("weights",)), init=init)
        assert (experiment.network.evolve, experiment.network.dt) == (("weights",), 0.5)
        assert Path(experiment.network.neuron).name == "own.py"
        assert "layer0.tau" not in experiment.start.params


def test_a_nir_file_keeps_its_time_step():
    ne.to_nir(policy(dt=0.25), "net.nir")
    assert resolved(network=ne.Network(evolve=("weights",)), init="net.nir").network.dt == 0.25


@pytest.mark.parametrize(
    ("setting", "parameter", "expected"),
    [
        ({"tau": 50.0}, "layer0.tau", [25, 50, 50, 100]),  # the spread between neurons is kept
        ({"threshold": 2.0}, "layer0.threshold", 2),
        ({"readout_tau": 0.0}, "readout.tau", 0),
        ({"gain": 3.0}, "layer0.recurrent", 0.75),
        ({"readout_gain": 0.5}, "readout.weight", 0.5),
        ({"ticks": 5}, "layer0.tau", [5, 10, 10, 20]),
    ],
)
def test_a_setting_beside_init_is_used(setting, parameter, expected):
    experiment = resolved(network=ne.Network(**setting), init=policy({"layer0.tau": [5, 10, 10, 20]}))
    np.testing.assert_allclose(experiment.start.params[parameter], expected, rtol=1e-6)
    assert setting.items() <= config.describe(experiment)["network"].items()


def test_the_config_has_the_value_that_the_starting_policys_neurons_share():
    experiment = resolved(init=policy({"layer0.tau": 4.1}, tau=50.0))
    assert experiment.network.tau == 4.1 == pytest.approx(experiment.start.params["layer0.tau"][0])


@pytest.mark.parametrize("setting", [{"tau_spread": 4.0}, {"hidden": 5}, {"recurrence": "none"}])
def test_a_setting_that_the_starting_policy_cannot_take_is_refused(setting):
    with pytest.raises(ne.UsageError, match="--init"):
        resolved(network=ne.Network(**setting), init=policy())


def test_a_replaced_network_keeps_the_tasks_tuning():
    task = ne.task("recall")  # tuned to alif neurons, one tick and a gain of 2
    network = resolved(task=task, network=dataclasses.replace(ne.Network(hidden=3), dt=0.5)).network
    assert (network.hidden, network.dt, network.neuron, network.ticks, network.gain) == ((3,), 0.5, "alif", 1, 2)
    # Replacing with what happens to be the default is a choice too.
    network = resolved(task=task, network=dataclasses.replace(ne.Network(), neuron="lif", ticks=2, gain=1.0)).network
    assert (network.neuron, network.ticks, network.gain, network.tau) == ("lif", 2, 1, 40)


def test_a_replaced_strategy_or_task_is_what_runs_and_what_resumes():
    idle = dataclasses.replace(ne.strategy("open_es", population=4), tell=lambda key, state, *_: state)
    task = ne.task(TINY)
    constant = dataclasses.replace(task, fitness=lambda net, key: 7.0 + task.fitness(net, key)[0] * 0)
    run = ne.evolve(constant, strategy=idle, out="run", generations=2, quiet=True)
    assert not run.policy.params["readout.weight"].any()  # it starts at zero, and the stock tell would move it
    assert run.result["test_score"] == 7
    with pytest.raises(ne.UsageError, match="task and strategy of run came from Python"):
        ne.resume("run", generations=3)


def test_a_config_has_every_setting():
    with compiling_once():
        assert neuroevo("run", TINY, "--out", "run", "--quiet") == 0
    stored = tomllib.loads(Path("run/config.toml").read_text())
    assert set(settings.describe(Options)) <= set(stored)
    assert set(stored["network"]) == {field.name for field in dataclasses.fields(ne.Network)}
    assert (stored["network"]["tau"], stored["network"]["tau_adapt"], stored["target"]) == (10, "none", "none")


def test_each_layer_has_the_values_of_its_own_neuron():
    Path("own.py").write_text(NEURON)
    network = resolved(network={"hidden": (2, 2), "neuron": ("own.py", "cuba")}).network
    assert (network.threshold, network.tau, network.tau_synapse, network.tau_adapt) == ((0.75, 1), 10, 5, None)


def test_a_lifted_rule_stays_lifted_when_the_run_is_repeated():
    task = TINY.read_text().replace('"generations": 12', '"generations": 12, "target": -1.0')
    Path("mine.py").write_text(task)
    config.write(Path("again.toml"), config.describe(resolved(task="mine.py", target=None)))
    assert resolved(task="mine.py").options.target == -1
    assert stored.resolve_new(config.load(Path("again.toml"))).options.target is None


def test_making_a_record_leaves_jaxs_configuration_alone(monkeypatch):
    monkeypatch.setattr(jax.config, "update", lambda *change: pytest.fail(f"changed {change}"))
    monkeypatch.setattr("neuroevo.base.devices._count_was_chosen", lambda: False)
    ne.Task(lambda net, key: 0.0, inputs=1, outputs=1)
    policy()


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        ({"network": {"hidden": 64}}, "float32"),
        ({"network": {"hidden": 128}}, "int8"),
        ({"network": {"hidden": 128, "neuron": "relu"}}, "float32"),
        ({"network": {"hidden": 128, "precision": "float32"}}, "float32"),
        ({"network": {"hidden": 128, "recurrence": "none"}}, "float32"),
    ],
)
def test_int8_is_the_default_for_wide_spiking_layers(layer, expected):
    assert resolved(**layer).network.precision == expected


@pytest.mark.parametrize(
    ("layer", "target", "strict"),
    [
        ({}, 0.1, False),
        ({"firing_target": 0.1}, 0.1, True),
        ({"firing_target": 0.1, "strict_firing": False}, 0.1, False),
        ({"strategy": "pgpe"}, None, False),
        ({"firing_target": 0.2, "network": {"neuron": "relu"}}, None, False),
    ],
)
def test_only_a_firing_target_that_was_asked_for_is_strict(layer, target, strict):
    experiment = resolved(**layer)
    config.write(Path("again.toml"), config.describe(experiment))
    for options in (experiment.options, stored.resolve_new(config.load(Path("again.toml"))).options):
        assert (options.firing_target, options.strict_firing) == (target, strict)
