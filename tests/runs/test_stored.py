"""`eval` and `export` of a run whose neuron or chip is in a user's file, or is built in."""

from pathlib import Path

import numpy as np
import pytest
from run_helpers import neuroevo

import neuroevo as ne
from neuroevo.base.settings import Words
from neuroevo.runs import config, stored, trust

CODE = """
import neuroevo as ne

def step(params, state, current, dt):
    return {"v": current}, ne.spike(current - 1.0)

neuron = ne.Neuron(step, state={"v": 0.0})
chip = ne.Chip(step, state={"v": 0}, weight_bits=8, state_bits=16, neurons=8)
"""


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(CODE)


def store(**network):
    """A run of cartpole, as far as these commands read it."""
    Path("run").mkdir()
    shapes = {"layer0.input": (4, 3), "layer1.input": (3, 3), "readout.weight": (3, 2)}
    made = ne.Network(hidden=(3, 3), recurrence="none", encoder="rate", **network)
    ne.save_policy(ne.Policy(made, {name: np.ones(shape) for name, shape in shapes.items()}), "run/policy.npz")
    config.write(Path("run/config.toml"), {"task": {"name": "cartpole"}, "network": network})
    trust.remember({"network": network}, Path.cwd())


def policy_of_eval(**flags):
    network = {name: Words([word]) for name, word in flags.items()}
    return stored.retest(Path("run"), {"task": {}, "network": network}, episodes=1, seed=0).policy


def test_a_neuron_that_is_named_again_takes_only_the_layers_that_it_had():
    store(neuron=["lif", "mine.py:neuron"])
    Path("mine.py").rename("moved.py")
    first, second = policy_of_eval(neuron="moved.py:neuron").network.neuron
    assert first == "lif" and second.endswith("moved.py:neuron")


def test_a_chip_is_named_again_and_is_no_nir(capsys):
    store(chip="mine.py:chip")
    Path("mine.py").rename("moved.py")
    assert policy_of_eval(chip="moved.py:chip").network.chip.endswith("moved.py:chip")
    assert neuroevo("export", "run", "a.nir") == 2
    assert "NIR cannot express a chip" in capsys.readouterr().err


@pytest.mark.parametrize(
    "command",
    ["eval run --network.chip xylo", "eval run --network.neuron cuba", "export run a.c --neuron mine.py:neuron"],
)
def test_another_neuron_or_chip_is_refused_and_not_ignored(command, capsys):
    store()
    assert neuroevo(*command.split()) == 2
    assert "of your own to name again" in capsys.readouterr().err
    assert policy_of_eval(neuron="lif").network.neuron == "lif"
