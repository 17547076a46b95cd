"""NeuroBench's figures, worked by hand. tests/by_hand/check_neurobench.py compares them with the package's own."""

import dataclasses
import json

import numpy as np
import pytest

import neuroevo as ne
from neuroevo.model import costs
from neuroevo.model.costs import Tally
from neuroevo.reports import console
from neuroevo.runs import result

# Neuron 0 fires at every tick in which input 0 is on, and neuron 1 never. Neuron 2 always does, and feeds nothing.
PARAMS = {
    "layer0.input": [[2.0, -1, 1], [0, -1, 1]],
    "layer0.recurrent": [[0, -1.0, 1], [1, 0, 0], [0, 0, 0]],
    "layer0.bias": [0, 0, 5.0],
    "readout.weight": [[1.0, 1], [0, 1], [0, 0]],
}
X = np.array([[1, 0], [1, 1], [0, 0], [1, 0], [1, 1]])  # the last step is padding


def policy(**network):
    return ne.Policy(ne.Network(hidden=3, ticks=3, **network), PARAMS)


@pytest.mark.parametrize("kind", [np.float32, pytest.param(bool, marks=pytest.mark.slow)])
def test_costs_and_the_tasks_metrics_reach_the_result(kind):
    def fitness(net, key):
        return 0.0, {"activity": net(X.astype(kind), length=4).activity, "landed\n": 0.25, "never": np.nan}

    score = ne.evaluate(policy(), ne.Task(fitness, inputs=2, outputs=2), episodes=2, backend="xla")
    found = json.loads(json.dumps(result.of_test(score), allow_nan=False))
    sensed = (3 * 2 + 1 * 1) / 4  # input 0 is on 3 times and meets 2 weights; input 1 once, and meets 1
    relayed = 9 * (1 + 2) / 4  # 9 spikes of neuron 0, each into 1 recurrent and 2 readout weights
    expected = {
        # 12 weights; for 2 neurons bias, tau, threshold, voltage and feedback; for 2 outputs bias, tau, offset and
        # state; for 2 inputs shift and scale
        "footprint": 4 * (12 + 10 + 8 + 4),
        # Both sparsities are of the same two neurons as the footprint.
        "connection_sparsity": 4 / 12,
        "activation_sparsity": 1 - 9 / 24,
        "dense_operations": 4 + 3 * (4 + 4),
        "effective_acs": relayed + sensed * (kind is bool),
        "effective_macs": sensed * (kind is not bool),
        # It counts the weights into neuron 2, and analog values that are zero.
        "synaptic_operations": 9 * 4 / 4 + ((3 * 3 + 2) / 4 if kind is bool else 5),
        "test_steps": 4,
    }
    assert {name: found[name] for name in expected} == pytest.approx(expected)
    assert found["test_metrics"] == {"landed\n": 0.25, "never": None}
    assert "landed\\n 0.25" in console.test(found) and "footprint 136 bytes" in console.test(found)


@pytest.mark.parametrize(
    ("network", "footprint"),
    [
        ({"precision": "bfloat16"}, 136 - 12 * 2),
        ({"precision": "int8"}, 136 - 48 + 3 * (4 + 4)),
        ({"precision": "int3"}, 136 - 48 + 3 * (2 + 4)),  # 12 bits take 2 bytes
        ({"neuron": "cuba"}, 136 + 2 * 8),  # a synaptic current, and its time constant
        # 2 inputs and 2 neurons get a delay each. A line holds 2 steps of an input, or 5 ticks of spikes: 10 bits
        ({"max_delay": 5}, 136 + 4 + 2 * 2 * 4 + 2),
    ],
)
def test_footprints(network, footprint):
    found = costs.measure(policy(**network), None)
    assert (found.footprint, found.effective_acs, found.activation_sparsity) == (footprint, None, None)


def test_what_is_accumulated_and_what_is_multiplied():
    """Two steps of two ticks, through a spiking layer that feeds itself, and then through one that does not spike."""
    network = ne.Network(hidden=(2, 1), neuron=("lif", "relu"), recurrence=("self", "none"))
    params = {"layer0.input": np.ones((2, 2)), "layer0.recurrent": [1.0, 0], "layer1.input": [[1.0], [1]]}
    mixed = ne.Policy(network, params | {"readout.weight": [[1.0, 1, 1]]}, scale=[1.0, 0])
    total = Tally(2, np.array([2, 2]), np.array([2, 2]), 0, (np.array([3, 1]), np.array([4])))
    found = costs.measure(mixed, total)
    assert found.effective_acs == (3 + (3 + 1)) / 2
    assert found.effective_macs == (2 * 2 + 4 * 3) / 2  # an input whose scale is zero costs nothing
    assert found.dense_operations == 4 + 2 * (2 + 2 + 3)

    encoded = costs.measure(dataclasses.replace(mixed, network=dataclasses.replace(network, encoder="rate")), total)
    assert (encoded.effective_acs, encoded.effective_macs, encoded.dense_operations) == (3.5 + 4, 6, 22)
