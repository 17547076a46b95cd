import itertools
import json

import jax
import jax.numpy as jnp
import nir
import numpy as np
import pytest

import neuroevo as ne
from neuroevo import cli
from neuroevo.formats import files
from neuroevo.model.decoding import Decoding
from neuroevo.model.parameters import table

INPUTS, STEPS = 3, 60
X = np.random.default_rng(1).normal(5, 2, (STEPS, INPUTS)).astype(np.float32)


def random_policy(decoding=None, **settings):
    network, rng, params = ne.Network(**{"hidden": (12,)} | settings), np.random.default_rng(0), {}
    for name, row in table(network, INPUTS, 2).items():
        shape = row.shape
        if row.most:
            params[name] = rng.integers(0, row.most + 1, shape)
        elif "tau" in name or "threshold" in name or "period" in name:
            params[name] = rng.uniform(*((2, 12) if "tau" in name else (0.5, 1.5)), shape)
        else:
            params[name] = rng.normal(0.1, 0.5, shape)
    if settings.get("readout_tau") == 0:
        del params["readout.tau"]
    return ne.Policy(network, params, shift=[5, 4, 6], scale=[0.5, 0, 0.3], decoding=decoding or Decoding())


def respond(policy, x, backend="xla"):
    return jax.jit(lambda: policy.net(backend=backend)(x, record=True))()


def euler(graph, x, dt):
    """NIR's equations as its paper gives them, in seconds. Nodes run in order, so a later one acts a step late."""
    out = dict.fromkeys(graph.nodes, 0.0)
    v, i, trace = {name: getattr(node, "v_reset", 0.0) for name, node in graph.nodes.items()}, dict(out), []
    sent = {name: [] for name in graph.nodes}
    for row in x.astype(float):
        for name, node in graph.nodes.items():
            arrived = row if name == "input" else sum(out[pre] for pre, post in graph.edges if post == name)
            if isinstance(node, nir.Delay):
                sent[name].append(arrived + np.zeros(len(node.delay)))
                ticks = enumerate(np.round(node.delay / dt).astype(int))
                arrived = np.array([sent[name][-1 - d][k] if d < len(sent[name]) else 0.0 for k, d in ticks])
            if isinstance(node, nir.IF):
                arrived = v[name] = v[name] + dt * node.r * arrived
            if hasattr(node, "tau_syn"):
                arrived = i[name] = i[name] + dt / node.tau_syn * (node.w_in * arrived - i[name])
            if hasattr(node, "v_leak"):
                tau = node.tau_mem if hasattr(node, "tau_mem") else node.tau
                arrived = v[name] = v[name] + dt / tau * (node.v_leak - v[name] + node.r * arrived)
            if hasattr(node, "v_threshold"):
                arrived = 1.0 * (v[name] > node.v_threshold)
                v[name] = np.where(arrived, node.v_reset, v[name])
            if hasattr(node, "weight"):
                arrived = node.weight @ arrived + getattr(node, "bias", 0)
            out[name] = arrived * getattr(node, "scale", 1)
        trace.append(dict(out))
    return {name: np.array([step[name] for step in trace]) for name in out}


def assert_same_spikes(got, expected):
    assert 0.02 < np.mean(expected) < 0.9
    np.testing.assert_array_equal(got, expected)


NETWORKS = {
    "mixed": {
        "hidden": (12, 9, 7),
        "neuron": ("cuba", "lif", "cuba"),
        "recurrence": ("full", "self", "none"),
        "dt": 0.5,
    },
    "bfloat16": {"precision": "bfloat16", "readout_tau": 0, "ticks": 1},
    "delays": {"hidden": (12, 9), "recurrence": ("full", "none"), "max_delay": (3, 30, 0)},
    "int4": {"precision": "int4", "ticks": 1},
}


@pytest.mark.parametrize("name", NETWORKS)
def test_an_export_obeys_nirs_equations_and_survives_a_round_trip(name, tmp_path):
    policy = random_policy(Decoding(actions=ne.Continuous(2, low=(0, -3), high=4)), **NETWORKS[name])
    ticks, ours = policy.network.ticks, respond(policy, X)
    for options in ({}, {"dt": 0.1}, {"readout": False}):
        graph = ne.to_nir(policy, **options)
        theirs = euler(graph, np.repeat(X, ticks, axis=0), options.get("dt", policy.network.dt) / 1000)
        for i, spikes in enumerate(ours.spikes):
            assert_same_spikes(theirs[f"layer{i}"], spikes)
        if "readout" in options:
            assert_same_spikes(theirs["output"], ours.spikes[-1])
        else:
            np.testing.assert_allclose(theirs["output"][ticks - 1 :: ticks], ours.readout, atol=1e-4)

    ne.to_nir(policy, tmp_path / "a.nir")
    assert nir.read(tmp_path / "a.nir").nodes["layer0_input"].weight.dtype == np.float32  # passes nir's type check
    back = ne.from_nir(tmp_path / "a.nir")
    again = respond(back, X)
    jax.tree.map(assert_same_spikes, again.spikes, ours.spikes)
    np.testing.assert_allclose(again.readout, ours.readout, atol=1e-5)
    np.testing.assert_allclose(back.decoding.act(again.readout), policy.decoding.act(ours.readout), atol=1e-4)
    assert (back.network.ticks, back.network.dt) == (ticks, policy.network.dt)
    assert jax.tree.map(np.shape, back.params) == jax.tree.map(np.shape, policy.params)
    np.testing.assert_allclose(back.params["layer0.input"][0], policy.params["layer0.input"][0], rtol=1e-2)


def test_labels_survive_a_round_trip():
    decoding = Decoding(labels=("é", "no"), readout="max")
    assert ne.from_nir(ne.to_nir(random_policy(decoding))).decoding == decoding


@pytest.mark.parametrize("backend", ["xla", "events", "pallas"])
def test_the_nir_papers_neuron_fires_at_the_published_steps(backend, published):
    table = np.loadtxt(published("lif_exact.csv"), delimiter=",")
    output = respond(ne.from_nir(published("lif_norse.nir"), dt=0.1), table[:, :1], backend)
    assert np.flatnonzero(output.spikes[0]).tolist() == np.flatnonzero(output.readout).tolist() == [460, 510, 710, 760]


def lif(size, **changes):
    fields = {"tau": 0.005, "r": 3.0, "v_leak": 0.0, "v_threshold": 1.0} | changes
    return nir.LIF(**{name: np.full(size, value) for name, value in fields.items()})


def chained(*nodes, extra=()):
    names = ["input", *map(str, range(len(nodes))), "output"]
    nodes = [nir.Input(np.array([INPUTS])), *nodes, nir.Output(np.array([2]))]
    edges = [*itertools.pairwise(names), *extra]
    return nir.NIRGraph(dict(zip(names, nodes, strict=True)), edges, type_check=False)


def test_a_foreign_graph_runs_as_nirs_equations_say_flat_or_nested():
    rng = np.random.default_rng(3)
    some = lambda low, high, *shape: rng.uniform(low, high, shape)  # noqa: E731
    flat = chained(
        nir.Scale(some(0.1, 0.3, INPUTS)),
        nir.Affine(some(-1, 1.5, 8, INPUTS), some(-0.5, 0.5, 8)),
        nir.LIF(some(2e-3, 9e-3, 8), some(1, 4, 8), some(-0.3, 0.3, 8), some(0.6, 1, 8), some(-0.4, 0.2, 8)),
        nir.Linear(some(-1, 2, 6, 8)),
        nir.CubaLIF(some(1e-3, 4e-3, 6), some(2e-3, 9e-3, 6), some(1, 4, 6), np.zeros(6), np.ones(6), w_in=2.5),
        nir.Linear(some(-1, 1, 2, 6)),
        nir.LI(np.array([1e-3, 7e-3]), some(1, 3, 2), some(-1, 1, 2)),
    )
    loop = nir.Affine(some(-1, 1, 8, 8), np.zeros(8))
    inner = {"in": nir.Input(np.array([8])), "lif": flat.nodes["2"], "w": loop, "out": nir.Output(np.array([8]))}
    layer = nir.NIRGraph(inner, [("in", "lif"), ("lif", "w"), ("w", "lif"), ("lif", "out")])
    nested = ne.from_nir(nir.NIRGraph(flat.nodes | {"2": layer}, list(flat.edges)), dt=1)
    flat.nodes["loop"] = loop
    flat.edges += [("2", "loop"), ("loop", "2")]
    jax.tree.map(np.testing.assert_array_equal, ne.from_nir(flat, dt=1).params, nested.params)

    ours, theirs = respond(nested, X), euler(flat, X, 1e-3)
    assert_same_spikes(ours.spikes[0], theirs["2"])
    assert_same_spikes(ours.spikes[1], theirs["4"])
    np.testing.assert_allclose(ours.readout, theirs["output"], atol=1e-4)


def test_a_resting_voltage_that_cuba_cannot_hold_from_the_start_warns():
    cuba = nir.CubaLIF(*(np.full(INPUTS, x) for x in (0.002, 0.004, 1.0, 0.5, 1.0)))
    with pytest.warns(UserWarning, match="v_leak"):
        np.testing.assert_allclose(ne.from_nir(chained(cuba), dt=1, tool="nir").params["layer0.bias"], 0.125)


@pytest.mark.parametrize(
    ("graph", "dt", "message"),
    [
        (chained(lif(3)), None, "--network.dt"),
        (chained(lif(3)), -1, "dt must be"),
        (chained(lif(3)), 10, "Lower dt"),
        (chained(lif(3, v_reset=2.0)), 1, "above v_reset"),
        (chained(lif(3, r=np.nan)), 1, "not finite"),
        (chained(lif(5)), 1, "shapes"),
        (chained(nir.Linear(np.ones((3, 4))), lif(3)), 1, "takes 4 values, not 3"),
        (chained(nir.Threshold(np.ones(3)), lif(3)), 1, "'0' is a Threshold"),
        (chained(nir.Delay(np.ones(3)), lif(3)), 1, "from 0 to 255 steps"),
        (chained(nir.Delay(np.zeros(2)), lif(3)), 1, "takes 2 values, not 3"),
        (chained(nir.Delay(np.full(3, 1e-3)), lif(3), extra=[("input", "1")]), 1, "different delays meet"),
        (chained(lif(3), nir.Linear(np.ones((2, 3))), nir.Delay(np.array([0, 1e-3]))), 1, "laid on the axons"),
        (chained(nir.Linear(np.eye(3))), 1, "one or more layers"),
        (chained(lif(3), lif(3), extra=[("input", "1")]), 1, "layered"),
        (chained(lif(3), lif(3), extra=[("1", "0")]), 1, "layered"),
        (chained(nir.Linear(np.eye(3)), lif(3), extra=[("0", "0")]), 1, "cycle without neurons"),
        ("missing.nir", 1, "does not exist"),
        (__file__, 1, "no NIR file"),
    ],
)
def test_import_names_what_it_cannot_read(graph, dt, message):
    with pytest.raises(ne.UsageError, match=message):
        ne.from_nir(graph, dt=dt)


OWN = ne.Neuron(lambda p, state, current, dt: ({"v": current}, ne.spike(current)), state={"v": 0.0})


@pytest.mark.parametrize(
    "setting",
    [
        {"neuron": "alif"},
        {"neuron": "rf"},
        {"neuron": "relu"},
        {"neuron": ("lif", OWN)},
        {"reset": ("zero", "subtract")},
        {"encoder": "rate"},
    ],
)
def test_export_names_the_setting_that_nir_cannot_express(setting, tmp_path):
    with pytest.raises(ne.UsageError, match=f"--network.{next(iter(setting))} "):
        ne.to_nir(random_policy(hidden=(4, 4), **setting), tmp_path / "a.nir")
    assert not list(tmp_path.iterdir())


def test_a_foreign_file_evolves_further_and_exports_again(tmp_path, capsys):
    def fitness(net, key):
        return -jnp.square(net(X[:20] / 5).readout[10:] - jnp.array([1.0, -1.0])).mean()

    rng, run, task = np.random.default_rng(0), tmp_path / "run", ne.Task(fitness, inputs=INPUTS, outputs=2)
    nir.write(tmp_path / "in.nir", chained(nir.Linear(rng.uniform(0, 1, (8, 3))), lif(8), nir.Linear(np.zeros((2, 8)))))
    strategy = ne.strategy("open_es", population=16)
    options = {"generations": 30, "backend": "xla", "quiet": True, "test_episodes": 1, "validation_episodes": 1}
    evolved = ne.evolve(task, ne.Network(dt=0.5), strategy, init=tmp_path / "in.nir", out=run, **options)
    assert evolved.result["test_score"] > -0.5  # a readout of zeros scores -1
    np.testing.assert_allclose(np.exp(-0.5 / evolved.policy.params["layer0.tau"]), 0.9, rtol=1e-6)

    assert cli.main(["export", str(run), str(tmp_path / "out.nir"), "--no-readout", "--dt", "0.1"]) == 0
    graph = nir.read(tmp_path / "out.nir")
    assert ("layer0", "output") in graph.edges
    np.testing.assert_allclose(graph.nodes["layer0"].tau, 0.001, rtol=1e-6)
    assert json.loads(graph.metadata["neuroevo"])["format"] == files.FORMAT

    assert cli.main(["export", str(run), str(run / "policy.npz")]) == 2
    config = run / "config.toml"
    config.write_text(config.read_text().replace('"lif"', '"mine.py:neuron"'))
    assert cli.main(["export", str(run), str(tmp_path / "out.nir")]) == 2
    assert "--network.neuron lif or cuba" in capsys.readouterr().err


@pytest.mark.slow
def test_a_saved_policy_balances_gymnasiums_cartpole(tmp_path):
    import gymnasium

    ne.evolve("cartpole", out=tmp_path, quiet=True)
    policy, env, total = ne.load_policy(tmp_path / "policy.npz"), gymnasium.make("CartPole-v1"), 0
    for seed in range(20):
        (observation, _), state, done = env.reset(seed=seed), policy.reset(), False
        while not done:
            state, action = policy.step(state, observation)
            observation, reward, fell, timed_out, _ = env.step(int(action))
            total, done = total + reward, fell or timed_out
    assert total / 20 >= 475
