"""The parameter table, and a network as a record."""

import dataclasses
import math

import jax
import numpy as np
import pytest

import neuroevo as ne
from neuroevo.model.genome import Coding
from neuroevo.model.network import layers
from neuroevo.model.parameters import Map, Role, table

NEURON = """
from pathlib import Path
import neuroevo as ne
Path(__file__).with_name("ran").touch()
own = ne.Neuron(lambda p, s, current, dt: (s, current), state={"v": 0.0}, params={"level": %s})
"""


def test_the_table_by_hand():
    network = ne.Network(hidden=(8, 2), neuron=("lif", "relu"), recurrence=("none", "self"), density=(0.5, 1), tau=2.0)
    rows = table(network, 4, 3)
    assert {name: (row.role, row.shape, row.map) for name, row in rows.items()} == {
        "layer0.input": (Role.WEIGHT, (4, 8), Map.LINEAR),
        "layer0.bias": (Role.BIAS, (8,), Map.LINEAR),
        "layer0.tau": (Role.TIME_CONSTANT, (8,), Map.POSITIVE),
        "layer0.threshold": (Role.NEURON, (8,), Map.POSITIVE),
        "layer1.input": (Role.WEIGHT, (8, 2), Map.LINEAR),
        "layer1.recurrent": (Role.WEIGHT, (2,), Map.BOUNDED),
        "layer1.bias": (Role.BIAS, (2,), Map.LINEAR),
        "readout.weight": (Role.WEIGHT, (2, 3), Map.LINEAR),
        "readout.bias": (Role.BIAS, (3,), Map.LINEAR),
        "readout.tau": (Role.TIME_CONSTANT, (3,), Map.POSITIVE),
        "readout.offset": (Role.OFFSET, (3,), Map.LINEAR),
    }
    assert rows["layer0.input"].size == 16  # two synapses a neuron
    assert rows["layer0.input"].scale == pytest.approx(math.sqrt((1 - math.exp(-1)) / 2))
    for name, value in (("layer0.tau", 2 * math.exp(0.5)), ("layer1.recurrent", math.tanh(0.5))):
        assert rows[name].value(np.float32(1)) == pytest.approx(value)
        assert rows[name].gene(np.float32(value)) == pytest.approx(1, rel=1e-5)


def test_a_neurons_parameter_is_no_weight_whatever_its_name():
    neuron = ne.Neuron(lambda p, s, current, dt: (s, current), state={"v": 0.0}, params={"weight": 1.0})
    coding = Coding(ne.Network(hidden=2, neuron=neuron, recurrence="none", evolve="weights"), 1, 1)
    assert coding.evolving == ["layer0.input", "readout.weight"]


def test_a_neurons_file_runs_on_first_use_and_from_where_it_was_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.py").write_text(NEURON % 1.0)
    network = ne.Network(neuron="own.py:own")
    assert {network} == {dataclasses.replace(network)} and not (tmp_path / "ran").exists()
    monkeypatch.chdir(tmp_path.parent)
    assert layers(network)[0].params == {"level": 1.0} and (tmp_path / "ran").exists()

    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.py").write_text(NEURON % 2.0)
    assert ne.Network(neuron="own.py:own") != network  # or a cache would serve the old neuron's program


def test_networks_are_equal_by_their_content():
    mask = np.eye(3, dtype=bool)
    network = ne.Network(hidden=3, tau=4.0, mask={"layer0.input": mask})
    same = ne.Network(hidden=np.array([3]), tau=np.float32(4), mask={"layer0.input": np.eye(3).tolist()})
    mask[0, 1] = True
    assert len({network, same}) == 1
    for other in (None, {"layer0.input": mask}, {"layer0.recurrent": np.eye(3)}, {"layer0.input": np.eye(3).ravel()}):
        assert network != dataclasses.replace(network, mask=other)


def test_a_masked_policy_is_saved_and_rolled_out_again_and_again(tmp_path):
    network = ne.Network(hidden=np.int64(2), recurrence="none", mask={"layer0.input": np.eye(4, 2)})
    task = ne.task("cartpole", steps=3)
    params = {"layer0.input": np.eye(4, 2), "readout.weight": np.eye(2)}
    ne.save_policy(ne.Policy(network, params, decoding=task.decoding), tmp_path / "policy.npz")
    for _ in range(2):
        policy = ne.load_policy(tmp_path)
        assert policy.network == network
        assert ne.rollout(policy, task, backend="xla").length == 3


def test_a_genome_is_32_bits_wide_whatever_jax_defaults_to():
    coding = Coding(ne.Network(hidden=3, density=0.5, mask={"readout.weight": np.eye(3)}), 2, 3)

    def trip(key):
        genome, frame = coding.encode(coding.fresh(key))
        return genome, frame, coding.decode(jax.tree.map(lambda x: x.astype(float), genome), frame)

    with jax.enable_x64():
        shapes = jax.eval_shape(trip, jax.random.key(0))
    assert {x.dtype.name for x in jax.tree.leaves(shapes)} == {"float32", "int32"}
