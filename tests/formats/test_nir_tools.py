"""Delay, IF and CubaLI nodes, and other tools' conventions. by_hand/check_nir_tools.py runs the tools themselves."""

import dataclasses
import json
import warnings

import nir
import numpy as np
import pytest
from test_nir import INPUTS, X, assert_same_spikes, chained, euler, lif, random_policy, respond

import neuroevo as ne
from neuroevo.engine import warm_start
from neuroevo.model.genome import Coding

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
ONE, ZERO = np.ones(INPUTS), np.zeros(INPUTS)


def test_delays_before_and_behind_weights_an_if_layer_and_a_cuba_readout():
    rng = np.random.default_rng(0)
    graph = chained(
        nir.Delay(np.array([0, 2, 5]) / 1000),
        nir.Linear(rng.uniform(0, 0.1, (6, INPUTS))),
        nir.Delay(np.arange(1, 7) / 1000),
        nir.IF(np.full(6, 500.0), np.ones(6)),
        nir.Linear(rng.uniform(0, 1, (4, 6))),
        lif(4),
        nir.Delay(np.array([3, 0, 1, 7]) / 1000),
        nir.Linear(rng.uniform(-1, 1, (2, 4))),
        nir.CubaLI(np.array([2e-3, 5e-3]), np.full(2, 5e-3), np.array([1.0, 2.0]), np.array([0, 0.5]), w_in=3.0),
    )
    graph.nodes["loop"] = nir.Linear(rng.uniform(-0.5, 0.5, (4, 4)))
    graph.edges += [("6", "loop"), ("loop", "5")]
    policy = ne.from_nir(graph, dt=1)
    ours, theirs = respond(policy, X), euler(graph, X, 1e-3)
    assert policy.network.max_delay == (6, 5, 7, 0)
    assert_same_spikes(ours.spikes[1], theirs["5"])
    np.testing.assert_allclose(ours.readout, theirs["output"], atol=1e-4)
    np.testing.assert_allclose(euler(ne.to_nir(policy), X, 1e-3)["output"], theirs["output"], atol=1e-4)
    assert Coding(policy.network, INPUTS, 2).genes["layer0.input"].scale > 0.01  # so that the IF layer can evolve


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([nir.Delay(ONE * 1.4e-3)], "rounded to whole steps"),
        ([nir.Affine(np.ones((3, 3)), ONE), nir.Delay(ONE / 1000)], "biases act from the first step"),
    ],
)
def test_delays_that_are_not_exact_warn(nodes, message):
    with pytest.warns(UserWarning, match=message):
        ne.from_nir(chained(*nodes, lif(3)), dt=1)


# A neuron that keeps half of its voltage and of any current in a step of 1 ms, as each tool writes it. Then the
# voltage that an input of 1 gives it at once, by the tool's own equations, and its reset.
HALVES = 1e-3 / np.log(2)
FOREIGN = [
    ("spyx", nir.LIF(2 * ONE, ONE / 2, ZERO, ONE), 1, "late"),
    ("spyx", nir.CubaLIF(2 * ONE, 2 * ONE, ONE / 2, ZERO, ONE), 1, "subtract"),
    ("norse", nir.LIF(2e-6 * ONE, ONE, ZERO, ONE), 0.5, "zero"),
    ("norse", nir.CubaLIF(2e-6 * ONE, 2e-6 * ONE, ONE, ZERO, ONE), 0.5, "zero"),
    ("norse", nir.CubaLIF(2e-3 * ONE, 2e-3 * ONE, ONE, ZERO, ONE), 0.5, "zero"),
    ("rockpool", nir.CubaLIF(HALVES * ONE, HALVES * ONE, 500 * HALVES * ONE, ZERO, ONE), 0.5, "subtract"),
    ("sinabs", nir.LIF(1000 * HALVES * ONE, ONE, ZERO, ONE), 0.5, "subtract"),
]


@pytest.mark.parametrize(("tool", "node", "jump", "reset"), FOREIGN)
def test_a_tools_file_is_read_its_way_or_else_refused(tool, node, jump, reset, tmp_path):
    nir.write(tmp_path / "a.nir", chained(node))
    policy = warm_start.read(f"{tmp_path / 'a.nir'}:{tool}", {})
    params = policy.params
    kept = {name: np.exp(-policy.network.dt / params[name]) for name in params if name.startswith("layer0.tau")}
    np.testing.assert_allclose(list(kept.values()), 0.5, rtol=1e-5)
    np.testing.assert_allclose(np.diag(params["layer0.input"]) * (1 - kept.get("layer0.tau_synapse", 0)), jump, 1e-4)
    assert policy.network.reset == reset
    for dt in (None, 1):
        with pytest.raises(ne.UsageError, match=f"(?i)looks like a file from {tool}.*FILE.nir:{tool}"):
            ne.from_nir(chained(node), dt=dt)


@pytest.mark.parametrize("node", [nir.LIF(np.array([0.7, 5, 20]), ONE, ZERO, ONE), nir.LI(20 * ONE, ONE, ZERO)])
def test_sinabs_is_recognised_with_one_fast_neuron_or_without_spikes(node):
    with pytest.raises(ne.UsageError, match="from Sinabs"):
        ne.from_nir(chained(node), dt=1)


def test_a_neuron_that_hardly_leaks_is_not_taken_for_rockpools():
    policy = ne.from_nir(chained(lif(3, tau=20.0, r=2e4)), dt=1)
    np.testing.assert_allclose(policy.params["layer0.input"], np.eye(3))


def test_an_if_node_with_unit_resistance_is_in_doubt_until_a_tool_is_named():
    graph = chained(nir.IF(ONE, ONE))
    with pytest.raises(ne.UsageError, match="Norse or Sinabs or Spyx"):
        ne.from_nir(graph, dt=1)
    assert ne.from_nir(graph, dt=1, tool="nir").params["layer0.input"][0, 0] == pytest.approx(1e-3)
    assert ne.from_nir(graph, tool="Sinabs").params["layer0.input"][0, 0] == 1
    with pytest.raises(ne.UsageError, match="Did you mean 'norse'"):
        ne.from_nir(graph, tool="nors")


def test_spyxs_recurrent_layer_takes_its_input_in_the_neurons():
    loop = np.arange(9.0).reshape(3, 3)
    inner = {
        "in": nir.Input(np.array([3])),
        "w": nir.Linear(loop),
        "lif": FOREIGN[0][1],
        "out": nir.Output(np.array([3])),
    }
    layer = nir.NIRGraph(inner, [("in", "w"), ("w", "lif"), ("lif", "w"), ("lif", "out")])
    params = ne.from_nir(chained(layer), tool="spyx").params
    np.testing.assert_array_equal([params["layer0.input"], params["layer0.recurrent"]], [np.eye(3), loop.T])


def test_a_late_reset_worked_out_by_hand():
    network = ne.Network(hidden=(1,), recurrence="none", ticks=1, reset="late", tau=1000 * HALVES)
    policy = ne.Policy(network, {"layer0.input": [[0.875]], "readout.weight": [[1]]})
    # v = v / 2 + 0.875, less 1 after a spike: 0.875, 1.31, 0.53, 1.14, 0.45, 1.10
    assert respond(policy, np.ones((6, 1))).spikes[0].ravel().tolist() == [0, 1, 0, 1, 0, 1]
    assert respond(policy, np.ones((6, 1))).voltage[0][2, 0] == pytest.approx(0.53125)


@pytest.mark.parametrize(
    ("tool", "settings"),
    [
        ("spyx", {"reset": "late"}),
        ("norse", {}),
        ("rockpool", {"neuron": "cuba", "reset": "subtract"}),
        ("sinabs", {"reset": "subtract", "recurrence": "none"}),
    ],
)
def test_an_export_for_a_tool_comes_back_as_it_was(tool, settings):
    policy = random_policy(**settings)
    warnings.filterwarnings("ignore", ".* imports no LI node")
    back = ne.from_nir(ne.to_nir(policy, tool=tool))
    assert back.network.reset == policy.network.reset
    for name in set(policy.params) - {"layer0.input"}:  # one input has a scale of zero
        np.testing.assert_allclose(back.params[name], policy.params[name], rtol=1e-4, atol=1e-5, err_msg=name)


def test_the_default_form_has_no_gain_to_lose_and_no_relay():
    policy = random_policy()
    policy = dataclasses.replace(policy, params=policy.params | {"layer0.tau": 5.0})
    graph = ne.to_nir(policy, readout=False)
    assert (graph.nodes["layer0"].r == 1).all()
    assert graph.edges[:2] == [("layer0", "layer0_recurrent"), ("layer0_recurrent", "layer0")]
    assert_same_spikes(euler(graph, np.repeat(X, 2, 0), 1e-3)["output"], respond(policy, X).spikes[0])
    for options in ({"dt": 0.1}, {"tool": "snntorch"}):
        assert "layer0_relay" in ne.to_nir(policy, readout=False, **options).nodes


def test_neurons_that_nothing_depends_on_are_left_out():
    policy = random_policy(recurrence="none", max_delay=3)
    policy.params["readout.weight"][5:] = 0
    assert ne.to_nir(policy).nodes["layer0_delay"].delay.shape == (5,)
    assert ne.to_nir(policy, readout=False).nodes["layer0"].r.shape == (12,)


@pytest.mark.parametrize(
    ("tool", "settings", "message"),
    [
        ("norse", {"max_delay": 2}, "--network.max_delay 0"),
        ("rockpool", {}, "--network.neuron cuba"),
        ("sinabs", {}, "--network.recurrence none"),
        ("snntorch", {"reset": "late"}, "--network.reset zero"),
        ("spyx", {}, "--network.reset late"),
        ("rockpool", {"neuron": "cuba"}, "--network.reset subtract"),
    ],
)
def test_what_a_tool_cannot_run_is_refused(tool, settings, message):
    with pytest.raises(ne.UsageError, match=message):
        ne.to_nir(random_policy(**settings), tool=tool)


def test_a_leak_that_a_tool_cannot_run_is_left_to_its_user():
    with pytest.warns(UserWarning, match="ends before the readout's leak"):
        graph = ne.to_nir(random_policy(), tool="norse")
    decay = json.loads(graph.metadata["neuroevo"])["readout_left_out"]["decay"]
    np.testing.assert_allclose(decay, np.exp(-1 / random_policy().params["readout.tau"]), rtol=1e-6)
