"""Each part of a NIR file counts exactly once, or the import says that it does not."""

import dataclasses
import warnings

import nir
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from test_nir import INPUTS, X, assert_same_spikes, chained, euler, lif, random_policy, respond

import neuroevo as ne
from neuroevo.data.recipe import Recipe
from neuroevo.model.decoding import Decoding

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
FORWARD, LOOP = np.arange(12.0).reshape(4, 3) / 8, np.arange(16.0).reshape(4, 4) / -16
GAIN = 0.6  # dt / tau * r, for `lif`


def graph(nodes, edges):
    return nir.NIRGraph(nodes, [tuple(edge.split()) for edge in edges], type_check=False)


def nested(stated=4, outer_edges=(), inner_edges=(), **more):
    """A recurrent layer in a subgraph, whose Input and Output state the size `stated`."""
    inner = {"in": nir.Input(np.array([stated])), "lif": lif(4), "w": nir.Linear(LOOP)}
    inner["out"] = nir.Output(np.array([stated]))
    layer = graph(inner, ["in lif", "lif w", "w lif", "lif out", *inner_edges])
    nodes = {"input": nir.Input(np.array([3])), "fc": nir.Linear(FORWARD), "layer": layer}
    nodes["output"] = nir.Output(np.array([4]))
    return graph(nodes | more, ["input fc", "fc layer", "layer output", *outer_edges])


@pytest.fixture(scope="module")
def through_a_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("nir") / "a.nir"

    def imported(graph):
        nir.write(path, graph)
        return ne.from_nir(path, dt=1)

    return imported


def assert_the_files_weights(policy):
    np.testing.assert_allclose(policy.params["layer0.input"], GAIN * FORWARD.T, rtol=1e-6)
    np.testing.assert_allclose(policy.params["layer0.recurrent"], GAIN * LOOP.T, rtol=1e-6)
    np.testing.assert_array_equal(policy.params["readout.weight"], np.eye(4))


@given(
    outer=st.lists(st.sampled_from(["input fc", "fc layer", "fc layer.in", "layer output", "layer.out output"])),
    inner=st.lists(st.sampled_from(["in lif", "lif w", "w lif", "lif out"])),
    stated=st.integers(1, 9),
)
def test_repeated_edges_and_stale_shapes_change_no_weight(through_a_file, outer, inner, stated):
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        policy = through_a_file(nested(stated, outer, inner))
    assert_the_files_weights(policy)
    assert sum("twice" in str(warning.message) for warning in said) == len(outer) + len(inner)


def test_a_stale_shape_two_subgraphs_deep(through_a_file):
    whole = nested(stated=7)
    ends = {"a": nir.Input(np.array([2])), "z": nir.Output(np.array([5]))}
    whole.nodes["layer"] = graph(ends | {"deep": whole.nodes["layer"]}, ["a deep", "deep z"])
    assert_the_files_weights(through_a_file(whole))


def test_a_subgraph_needs_no_input_or_output_node(through_a_file):
    whole = nested()
    whole.nodes["fc"] = graph({"half": nir.Scale(np.full(3, 0.5)), "w": nir.Linear(2 * FORWARD)}, ["half w"])
    assert_the_files_weights(through_a_file(whole))


def test_two_paths_do_add_up():
    policy = ne.from_nir(nested(outer_edges=["input second", "second layer"], second=nir.Linear(FORWARD)), dt=1)
    np.testing.assert_allclose(policy.params["layer0.input"], 2 * GAIN * FORWARD.T, rtol=1e-6)


@pytest.mark.parametrize(
    ("edges", "extra", "message"),
    [
        (["layer extra"], lif(4), r"\['extra'\] do not lead to the output"),
        ([], nir.Delay(np.ones(4)), r"\['extra'\] do not lead to the output"),
        (["extra layer"], nir.Linear(LOOP), r"nothing feeds the NIR nodes \['extra'\]"),
    ],
)
def test_a_node_without_effect_is_named(through_a_file, edges, extra, message):
    with pytest.warns(UserWarning, match=message):
        assert_the_files_weights(through_a_file(nested(outer_edges=edges, extra=extra)))


def test_a_neurons_metadata_is_not_passed_over_in_silence(through_a_file):
    whole = nested()
    whole.nodes["layer"].nodes["lif"].metadata = {"reset": "subtract"}
    with pytest.raises(ne.UsageError, match=r"'layer\.lif' \(reset\) describes a reset"):
        through_a_file(whole)
    with pytest.warns(UserWarning, match=r"'layer\.lif' \(reset\) is not read"):
        assert_the_files_weights(ne.from_nir(whole, dt=1, tool="nir"))


@pytest.mark.parametrize(
    ("whole", "message"),
    [
        (nested(outer_edges=["layer back", "back input"], back=nir.Linear(FORWARD.T)), "input 'input' is fed by"),
        (nested(**{"layer.w": nir.Linear(LOOP)}), "two nodes are called 'layer.w'"),
        (nested(outer_edges=["fc nowhere"]), "'nowhere', that does not exist"),
        (nested(outer_edges=["input one", "one layer"], one=nir.Linear(np.ones((1, 3)))), r"sizes, \[1, 4\], meet"),
        (nested(fc=nir.Linear(FORWARD + 1j)), "is complex"),
        (nested(fc=nir.Linear(FORWARD * 1e300)), "too large for float32"),
        (nested(fc=nir.Linear(np.ones((2, 4, 3)))), "a stack of matrices"),
        (chained(nir.Linear(np.ones((1, 3))), nir.Scale(np.ones(4)), lif(4)), "takes 4 values, not 1"),
        (chained(nir.Linear(FORWARD), lif(5)), "has 5 neurons, but gets 4 values"),
    ],
)
def test_what_has_no_clear_meaning_is_refused(through_a_file, whole, message):
    with pytest.raises(ne.UsageError, match=message):
        through_a_file(whole)


def test_the_meaning_of_inputs_survives_with_and_without_the_readout():
    decoding = Decoding.for_control(ne.Discrete(2), {"speed": np.zeros(2), "angle": np.zeros(())})
    policy = random_policy(decoding)
    assert ne.from_nir(ne.to_nir(policy)).decoding == decoding
    assert ne.from_nir(ne.to_nir(policy, readout=False)).decoding == dataclasses.replace(decoding, actions=None)


def test_inputs_that_float32_cannot_hold_are_warned_of():
    decoding = Decoding(labels=("a", "b"), recipe=Recipe(origin=(1.7e9, 0.0, 0.0)))
    with pytest.warns(UserWarning, match="Subtract policy.decoding.origin"):
        assert ne.from_nir(ne.to_nir(random_policy(decoding))).decoding == decoding


def test_a_mean_that_a_float32_bias_cannot_cancel_changes_no_spike():
    policy = dataclasses.replace(random_policy(ticks=1), shift=np.full(INPUTS, 4e6))
    x, graph = X + np.float32(4e6 - 5), ne.to_nir(policy)
    ours = respond(policy, x).spikes[0]
    assert_same_spikes(euler(graph, x, 1e-3)["layer0"], ours)
    assert_same_spikes(respond(ne.from_nir(graph), x).spikes[0], ours)


def test_integer_weights_are_exported_on_their_grid():
    nodes = ne.to_nir(random_policy(precision="int3")).nodes
    for name in ("layer0_recurrent", "readout_input"):
        steps = 3 * nodes[name].weight / np.abs(nodes[name].weight).max()
        np.testing.assert_allclose(steps, np.round(steps), atol=1e-5)
        assert len(np.unique(np.round(steps))) > 3
