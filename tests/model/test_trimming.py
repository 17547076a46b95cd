"""Leaving out the neurons that nothing depends on."""

import numpy as np
import pytest

import neuroevo as ne
from neuroevo.model import trimming


def wired(precision):
    """In layer 1, neuron 0 feeds the readout, 2 feeds 0, and 3 feeds 2. Neuron 1 only listens, to 2 of layer 0."""
    recurrent = np.zeros((4, 4))
    recurrent[2, 0], recurrent[3, 2], recurrent[0, 1] = 0.5, -0.25, 1.75
    params = {
        "layer0.input": [[0.5, 0.75, 1.75], [-0.25, 0.5, 1.0]],
        "layer0.recurrent": [0.25, -0.25, 1.75],
        "layer0.bias": [0.25, 0.5, 0.125],
        "layer1.input": [[0.75, 0, 0, 0], [0, 0, 0.5, 1.25], [0, 1.75, 0, 0]],
        "layer1.recurrent": recurrent,
        "layer1.tau": [3.0, 5.0, 7.0, 9.0],
        "readout.weight": [[1.0], [0], [0], [0]],
    }
    return ne.Policy(ne.Network(hidden=(3, 4), recurrence=("self", "full"), precision=precision), params)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float32", "int4"])
def test_the_output_stays_although_each_largest_weight_goes(precision, tmp_path):
    whole = wired(precision)
    assert [live.tolist() for live in trimming.needed(whole)] == [[True, True, False], [True, False, True, True]]
    ne.save_policy(trimming.trimmed(whole), tmp_path / "small.npz")
    small = ne.load_policy(tmp_path / "small.npz")
    assert small.network.hidden == (2, 3)
    assert trimming.synapses(whole) == 4 + 2 + 3 + 2 + 1
    np.testing.assert_array_equal(small.params["layer0.input"], [[0.5, 0.75], [-0.25, 0.5]])
    x = np.random.default_rng(0).normal(size=(60, 2))
    expected = whole.net(backend="xla")(x).readout
    assert np.ptp(expected) > 0
    np.testing.assert_array_equal(small.net(backend="xla")(x).readout, expected)


def test_a_readout_of_zeros_needs_no_synapse():
    whole = wired("int4")
    silent = ne.Policy(whole.network, whole.params | {"readout.weight": np.zeros((4, 1))})
    assert trimming.trimmed(silent).network.hidden == (1, 1)
    assert trimming.synapses(silent) == 0
