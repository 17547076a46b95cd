"""The drawing of a circuit, and the score that is lost without each neuron."""

import dataclasses
import shutil
from xml.etree import ElementTree

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from run_helpers import FIXTURES, neuroevo

import neuroevo as ne
from neuroevo.engine import scoring
from neuroevo.reports import plots

SVG = "{http://www.w3.org/2000/svg}"


def texts(path):
    return [each.text for each in ElementTree.parse(path).iter(f"{SVG}text")]


def drawn(tmp_path, *arguments, **options):
    ne.show(*arguments, **options).save(tmp_path / "circuit.svg")
    return texts(tmp_path / "circuit.svg")


def adder():
    """On validation, neurons 0 and 1 add 6 and -2 to the score. Neuron 2 is silent, and 3 reaches no output."""

    def fitness(net, key, x):
        output = net(x)
        return output.readout.sum(), {"activity": output.activity}

    network = ne.Network(hidden=(4,), neuron="relu", recurrence="none", ticks=1, readout_tau=0)
    weights = {"layer0.input": [[2, 0, -5, 7], [0, 4, 0, 0]], "readout.weight": [[3], [-0.5], [9], [0]]}
    data = {"train": np.zeros((1, 2)), "validation": np.ones((1, 2)), "test": np.full((1, 2), 100.0)}
    names = {"input_names": ["$ a $\\bad", "<b>&\n"], "output_names": ["_sum"]}
    return ne.Policy(network, weights), ne.Task(fitness, inputs=2, outputs=1, data=data, **names)


def test_a_graph_has_names_weights_signs_and_losses_on_validation(tmp_path):
    found = drawn(tmp_path, *adder(), episodes=2)
    assert {"$ a $\\bad", "<b>&\\n", "_sum", "#0: 6", "#1: \N{MINUS SIGN}2", "#2: silent"} <= set(found)
    assert not any(text.startswith("#3") for text in found)
    assert any("Not drawn: 1 " in text and "network: 4." in text for text in found)
    styles = {each.text: each.get("style") for each in ElementTree.parse(tmp_path / "circuit.svg").iter(f"{SVG}text")}
    assert all(plots.COLOURS[1] in styles[weight] for weight in "2439")
    assert all(plots.COLOURS[0] in styles[f"\N{MINUS SIGN}{weight}"] for weight in ("5", "0.5"))


@pytest.mark.slow
def test_a_large_network_gets_matrices_with_each_weight_in_its_place(tmp_path, monkeypatch):
    rng, seen = np.random.default_rng(0), []
    shapes = {"layer0.input": (2, 30), "layer0.recurrent": (30, 30), "layer1.input": (30, 3), "layer1.recurrent": (3,)}
    params = {name: rng.normal(size=shape) for name, shape in (shapes | {"readout.weight": (3, 1)}).items()}
    policy = ne.Policy(ne.Network(hidden=(30, 3), recurrence=("full", "self")), params)
    monkeypatch.setattr("matplotlib.axes.Axes.imshow", lambda self, x, **_: seen.append(x))
    found = drawn(tmp_path, policy, adder()[1], episodes=0)
    assert {"$ a $\\bad", "_sum", "from inputs", "from its own layer", "from layer 0", "from itself"} <= set(found)
    for shown, name in zip(seen, params, strict=False):
        np.testing.assert_allclose(shown, params[name] if name == "readout.weight" else np.atleast_2d(params[name]).T)


def test_names_of_the_wrong_number_are_refused():
    policy, task = adder()
    with pytest.raises(ne.UsageError, match="input_names must be a list of 2 names"):
        ne.show(policy, dataclasses.replace(task, input_names="ab"))


@pytest.mark.parametrize("name", ["cartpole", "swingup", "dock", "quadrotor", "recall", "bandit"])
@pytest.mark.slow
def test_built_in_tasks_name_each_input_and_output(name):
    task = ne.task(name)
    assert (len(set(task.input_names)), len(set(task.output_names))) == (task.inputs, task.outputs)


@pytest.mark.slow
def test_the_keys_of_an_observation_name_the_inputs(tmp_path):
    seen = {"speed": jnp.zeros(2), "angle": 0.0}
    task = ne.control(lambda key: (0, seen), lambda key, x, action: (x, seen, 0, True), actions=ne.Discrete((2, 1)))
    weights = {"layer0.input": np.ones((6, 1)), "readout.weight": np.ones((1, 3))}
    policy = ne.Policy(ne.Network(hidden=(1,), recurrence="none", encoder="delta"), weights, decoding=task.decoding)
    assert {"angle rises", "speed 1 falls", "action 0 = 1", "action 1 = 0"} <= set(drawn(tmp_path, policy))


@pytest.mark.slow
def test_a_dead_neuron_scores_as_one_whose_synapses_are_cut():
    task, rng = ne.task("cartpole", steps=60), np.random.default_rng(0)
    shapes = {"layer0.input": (4, 3), "layer0.recurrent": (3, 3), "readout.weight": (3, 2)}
    params = {name: rng.integers(-8, 9, shape) / 4 for name, shape in shapes.items()}
    policy = ne.Policy(ne.Network(hidden=(3,)), params, scale=16.0, decoding=task.decoding)
    intact, without = scoring.without_each_neuron(policy, task, episodes=50, seed=4, backend="auto")
    assert len({intact, *without}) > 2
    for neuron, score in enumerate(without):
        cut = {name: params[name] * (np.arange(3) != neuron)[:, None] for name in list(shapes)[1:]}
        by_hand = dataclasses.replace(policy, params=params | cut)
        assert score == ne.evaluate(by_hand, task, split="validation", episodes=50, seed=4)


@pytest.mark.slow
def test_a_tables_run_is_drawn_with_its_columns_and_classes_but_never_measured_on_its_test(tmp_path, capsys):
    rng = np.random.default_rng(0)
    for name in ("train", "test"):
        table = pd.DataFrame({"Cost in $": rng.normal(size=80), "colour": rng.choice(["red", "green"], 80)})
        table.assign(label=np.where(table["Cost in $"] > 0, "dear", "cheap")).to_csv(
            tmp_path / f"{name}.csv", index=False
        )
    files = "--task.train", tmp_path / "train.csv", "--task.test", tmp_path / "test.csv"
    run, picture = tmp_path / "run", tmp_path / "a.svg"
    assert neuroevo("run", "dataset", *files, "--network.hidden", 4, "--generations", 1, "--out", run) == 0
    assert neuroevo("show", run, picture) == 0
    assert {"Cost in $", "colour = red", "dear", "cheap"} <= set(texts(picture))
    (tmp_path / "train.csv").unlink()
    assert neuroevo("show", run, picture) == 2 and "validation examples are gone" in capsys.readouterr().err
    assert neuroevo("show", run, picture, "--episodes", 0) == 0


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_an_old_run_is_drawn(tmp_path):
    run = shutil.copytree(FIXTURES / "format1/control", tmp_path / "run")
    assert neuroevo("show", run, tmp_path / "a.pdf", "--episodes", 4) == 0
    assert (tmp_path / "a.pdf").read_bytes().startswith(b"%PDF")
    assert neuroevo("show", run / "policy.npz", tmp_path / "a.svg") == 0 and "input 0" in texts(tmp_path / "a.svg")


@pytest.mark.parametrize(("file", "words"), [("a.txt", "must end in .png"), ("nowhere/a.png", "a folder that exists")])
def test_a_file_that_cannot_be_written_is_refused_first(file, words, tmp_path, capsys):
    assert neuroevo("show", tmp_path / "no run", tmp_path / file) == 2 and words in capsys.readouterr().err
