"""Plastic synapses: the rules against numbers worked out by hand, the back ends and C against each other, and runs."""

import dataclasses
import re
import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from c_helpers import BOARD_TOOLS, need, need_multiply_add, random_inputs, random_policy, run_c, run_policy
from run_helpers import FIXTURES, neuroevo, result

import neuroevo as ne
from neuroevo.engine.resolution import resolve
from neuroevo.model import costs, parameters
from neuroevo.model.decoding import Decoding

slow = pytest.mark.slow
BACKENDS = ["xla", "events"]
ALL = ("input", "recurrent", "readout")
HALF = 1 / np.log(2)  # the time constant that halves in a tick
FOLLOWER = ne.Neuron(lambda p, state, current, dt: ({"v": current}, ne.spike(current - 1)), state={"v": 0.0})


def one_synapse(rule, x, backend, modulator=None, **coefficients):
    """Its `w` after each step. Input 0 is before the synapse, and input 1 makes the neuron behind it fire."""
    network = ne.Network(hidden=(1,), neuron=FOLLOWER, recurrence="none", ticks=1, plasticity=rule, plastic="input")
    params = {"layer0.input": [[0.0], [2.0]], "readout.weight": [[1.0]], "layer0.input.strength": 0.0}
    params |= {f"layer0.input.{name}": value for name, value in coefficients.items()} | (modulator or {})
    net = ne.Policy(network, params).net(backend=backend)

    def step(state, row):
        state, _ = net.step(state, row)
        return state, state.layers[0].synapses["input"][0][0, 0]

    return jax.jit(jax.vmap(lambda x: jax.lax.scan(step, net.reset(), x)[1]))(np.array(x, np.float32))


STEPS = [[[1, 0], [1, 1], [0, 1], [0, 0]]]  # pre and post


@pytest.mark.parametrize("backend", BACKENDS)
def test_hebb_by_hand(backend):
    w = one_synapse("hebb", STEPS, backend, a=1.0, b=0.5, c=-2.0, d=0.25, rate=2.0, tau=HALF)
    # The changes are 2 (b + d), 2 (a + b + c + d), 2 (c + d) and 2 d. What was there is halved first.
    np.testing.assert_allclose(w[0], [1.5, 0.25, -3.375, -1.1875], rtol=1e-5)


@pytest.mark.parametrize("backend", BACKENDS)
def test_modulated_by_hand(backend):
    modulator = {"layer0.modulator.weight": -3.0, "layer0.modulator.bias": 0.5}  # 0.5, or -1 at a spike
    w = one_synapse("modulated", STEPS, backend, modulator, a=1.5, b=0.5, rate=2.0, tau=HALF, tau_trace=HALF)
    # The trace is 0, 0, 1 and 0.5 as the steps begin, so the changes are b, -2 b, -2 a and a / 2.
    np.testing.assert_allclose(w[0], [0.5, -0.75, -3.375, -0.9375], rtol=1e-5)


@pytest.mark.parametrize("backend", BACKENDS)
def test_stdp_gives_the_textbook_window(backend):
    lags, time = np.arange(-30, 31), np.arange(61)
    pairs = [np.stack([time == 30, time == 30 + lag], 1) for lag in lags]
    w = one_synapse("stdp", pairs, backend, plus=1.0, minus=0.5, tau_plus=17.0, tau_minus=34.0, rate=1.0, tau=1e12)
    window = np.where(lags > 0, np.exp(-lags / 17), -0.5 * np.exp(lags / 34)) * (lags != 0)
    np.testing.assert_allclose(w[:, -1], window, rtol=1e-4)


def _dyadic_rule(p, state, pre, post, modulator, dt):
    w = state["w"] + p["a"] * pre * post + modulator * state["last"] * p["b"] - p["c"] * post
    return {"w": jnp.round(jnp.clip(w, -2, 2) * 16) / 16, "last": pre}


def _dyadic_neuron(p, state, current, dt):
    v = jnp.round(8 * state["v"]) / 16 + current
    return {"v": jnp.where(v > 1, 0.0, v)}, ne.spike(v - 1)


DYADIC = ne.Rule(_dyadic_rule, state={"last": 0.5, "w": 0.25}, params={"a": 0.0, "b": 0.0, "c": 1.0}, shared="c")


def dyadic_policy(hidden, inputs=3, outputs=2, decoding=None, **settings):
    """All its arithmetic is exact, in any order."""
    neuron = ne.Neuron(_dyadic_neuron, state={"v": 0.0})
    settings = {"plasticity": DYADIC, "plastic": ALL, "readout_tau": 0.0, "ticks": 2} | settings
    network, rng = ne.Network(hidden=hidden, neuron=neuron, **settings), np.random.default_rng(0)
    rows = parameters.table(network, inputs, outputs).values()
    params = {row.name: rng.integers(-4, 5, row.shape) / 8 for row in rows if row.name != "readout.tau"}
    params |= {name: 0.25 for name in params if name.endswith(("strength", ".c"))}
    return ne.Policy(network, params, scale=2.0, decoding=decoding or Decoding())


def by_numpy(policy, x):
    """The manual's equations, for a `dyadic_policy`."""
    p, sizes, ticks = policy.params, policy.network.hidden, policy.network.ticks
    names = [f"layer{i}.{part}" for i in range(len(sizes)) for part in ALL[:2]] + ["readout.weight"]
    w, last = ({name: np.full(p[name].shape, start) for name in names} for start in (0.25, 0.5))
    (v, s, feedback), readouts = ([np.zeros(n) for n in sizes] for _ in range(3)), []
    for z in x * policy.scale:
        now, rates = {name: p[name] + 0.25 * w[name] for name in names}, [np.zeros(n) for n in sizes]
        for _ in range(ticks):
            for i in range(len(sizes)):
                current = (s[i - 1] if i else z) @ now[f"layer{i}.input"] + feedback[i]
                v[i] = np.round(8 * v[i]) / 16 + current + p[f"layer{i}.bias"]
                s[i] = 1.0 * (v[i] > 1)
                v[i], rates[i] = v[i] * (1 - s[i]), rates[i] + s[i] / ticks
                feedback[i] = s[i] @ now[f"layer{i}.recurrent"]
        y = s[-1] @ now["readout.weight"] + p["readout.bias"]
        readouts.append(y + p["readout.offset"])
        for k, name in enumerate(names):
            i = min(k // 2, len(sizes) - 1)
            pre = ([z, *rates][i] if name.endswith("input") else rates[i])[:, None]
            post = rates[i]
            if name == "readout.weight":
                post = np.clip(y, -1, 1) if policy.network.readout_post == "value" else 1.0 * (y == y.max())
            m = np.clip(rates[i] @ p[f"layer{i}.modulator.weight"] + p[f"layer{i}.modulator.bias"], -1, 1)
            new = w[name] + p[f"{name}.a"] * pre * post + m * last[name] * p[f"{name}.b"] - 0.25 * post
            w[name], last[name] = np.round(np.clip(new, -2, 2) * 16) / 16, pre
    return np.array(readouts)


X = np.random.default_rng(1).integers(-4, 5, (3, 40, 3)).astype(np.float32) / 4


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("hidden", "post"), [((9,), "choice"), pytest.param((70, 5), "value", marks=slow)])
def test_each_example_starts_afresh_and_follows_the_equations(hidden, post, backend):
    policy, lengths = dyadic_policy(hidden, readout_post=post), np.array([40, 17, 40])
    net = policy.net(backend=backend)
    found = jax.jit(jax.vmap(lambda x, length: net(x, length=length).readout))(X, lengths)
    for readout, x, length in zip(found, X, lengths, strict=True):
        np.testing.assert_array_equal(readout[:length], by_numpy(policy, x[:length]))


@slow
def test_policy_step_and_c_follow_the_equations(tmp_path):
    policy = dyadic_policy((9, 5), outputs=3, readout_post="choice")
    ne.to_c(policy, tmp_path / "net.c")
    np.testing.assert_array_equal(run_policy(policy, X[0]), by_numpy(policy, X[0]))
    np.testing.assert_array_equal(run_c(tmp_path, X[0])[0], by_numpy(policy, X[0]))


@slow
@pytest.mark.parametrize("hidden", [(9, 5), (70,)])
def test_whole_episodes_equal_the_reference(hidden):
    task = ne.task("bandit", arms=3, pulls=30, episodes=11)
    policy = dyadic_policy(hidden, 4, 3, task.decoding, readout_post="choice")
    assert task.why_stepwise(policy.network, "events") is None

    def play(backend):
        def fitness(strength):
            params = {name: strength for name in policy.params if name.endswith("strength")}
            net = policy.net({name: x[None] for name, x in params.items()}, backend=backend)
            score, metrics = task.fitness(net, jax.random.key(0))
            return score, metrics["activity"].counts

        return jax.jit(jax.vmap(fitness))(np.array([0.0, 0.25, 0.5], np.float32))

    found = play("events")
    jax.tree.map(np.testing.assert_array_equal, found, play("xla"))
    assert len({float(counts.sum()) for counts in found[1][0]}) == 3


C_CASES = {
    "hebb": {"hidden": (12, 7), "neuron": ("lif", "li"), "ticks": 3},
    "stdp": {"hidden": (12,), "ticks": 3, "max_delay": 4, "decoding": Decoding(spikes=True)},
    "modulated": {"hidden": (12,), "encoder": "delta", "coefficients": "shared"},
}


@slow
@pytest.mark.parametrize("rule", C_CASES)
def test_c_gives_each_bit_of_a_built_in_rule(rule, tmp_path):
    need_multiply_add()
    policy, rng = random_policy(plasticity=rule, plastic=ALL, **C_CASES[rule]), np.random.default_rng(0)
    still = run_policy(policy, x := random_inputs(policy))  # its coefficients or its modulator are zero
    zeros = [name for name, value in policy.params.items() if name.count(".") == 2 and not value.any()]
    coefficients = {name: 0.2 * rng.normal(size=policy.params[name].shape) for name in zeros}
    policy = dataclasses.replace(policy, params=policy.params | coefficients)
    ne.to_c(policy, tmp_path / "net.c")
    np.testing.assert_array_equal(expected := run_policy(policy, x), run_c(tmp_path, x)[0])
    assert (expected != still).mean() > 0.5
    reference = policy.net(backend="xla")(x[:20]).readout
    np.testing.assert_allclose(expected[:20], reference, atol=1e-4)


def test_costs_count_the_rule():
    def measure(**settings):
        network = ne.Network(hidden=(4,), recurrence="none", ticks=1, plastic="readout", **settings)
        policy = ne.Policy(network, {"layer0.input": np.ones((3, 4)), "readout.weight": np.ones((4, 2))})
        total = costs.Tally(np.array(1), np.ones(3), np.ones(3), np.array(0), (np.ones(4),))
        return np.array(costs.measure(policy, total))

    more = costs.Costs(*measure(plasticity="modulated") - measure())
    # Eight synapses have w, e, a and b. The strength, the rate and two taus are shared. The modulator has 4 + 1.
    assert more == (4 * (8 * 4 + 4 + 5), 0, 8 + 4, 0, 8 + 4, 0)


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        ({"network": {"plasticity": "heb"}}, "hebb"),
        ({"network": {"plastic": ["recurent"]}}, "recurrent"),
        ({"network": {"plastic": ["recurrent"], "recurrence": "self"}}, "no layer has a recurrent matrix"),
        ({"network": {"precision": "int8"}}, "cannot be rounded to int8"),
        ({"network": {"chip": "xylo"}}, "a chip's synapses do not change"),
        ({"network": {"plastic": ["input"], "density": 0.5}}, "network.density leaves out"),
        ({"network": {"mask": {"readout.weight": np.ones((16, 5))}}}, "mask of readout.weight"),
        ({"prune": 0.5}, "pruned synapses"),
        ({"task": "randman", "network": {"plasticity": "hebb", "plastic": ["readout"]}}, "scales the readout"),
        ({"network": {"plasticity": ne.Rule(lambda p, state, *_: state["w"])}}, "must return its new state"),
    ],
)
def test_what_cannot_be_plastic_is_refused(layer, message):
    with pytest.raises(ne.UsageError, match=message):
        resolve({"task": "bandit"} | layer)


def test_pallas_and_nir_refuse_and_auto_falls_back(tmp_path):
    policy = random_policy(hidden=(4,), plasticity="hebb")
    with pytest.raises(ne.UsageError, match=r"no plastic synapses.*--backend xla"):
        policy.net(backend="pallas")(np.zeros((2, 5)))
    with pytest.raises(ne.UsageError, match="NIR has no node for synapses that change"):
        ne.to_nir(policy, tmp_path / "net.nir")
    odd = random_policy(hidden=(4,), plasticity=ne.Rule(lambda p, state, *_: {"w": jax.lax.digamma(1 + state["w"])}))
    with pytest.warns(UserWarning, match="slower xla back end, not events: the rule's step uses `digamma`"):
        assert odd.net()._backend == "xla"
    with pytest.raises(ne.UsageError, match="the rule cannot become C"):
        ne.to_c(odd, tmp_path / "net.c")


OWN_RULE = """import neuroevo as ne
rule = ne.Rule(lambda p, state, pre, post, m, dt: {"w": state["w"] + p["eta"] * pre * post}, params={"eta": 0.01})
"""


@slow
def test_a_rule_of_ones_own_evolves_resumes_and_exports(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(OWN_RULE)
    small = ["--task.pulls", 10, "--strategy", "low_rank_es", "--strategy.population", 8, "--test-episodes", 8]
    small += ["--validation-episodes", 8, "--generations", 2, "--quiet"]
    assert neuroevo("run", "bandit", "--network.plasticity", "mine.py:rule", *small, "--out", "run") == 0
    assert neuroevo("resume", "run", "--generations", 3, "--quiet") == 0
    assert neuroevo("export", "run", "net.c") == 0 and result(tmp_path / "run")["backend"] == "events"
    with pytest.raises(ne.UsageError, match="your own rule"):
        ne.load("run")
    eta = ne.load("run", plasticity="mine.py:rule").policy.params["readout.weight.eta"]
    assert eta.min() > 0 and len(np.unique(eta)) > 1
    (tmp_path / "mine.py").write_text(f"{OWN_RULE}# edited\n")
    assert neuroevo("export", "run", "other.c") == 2 and not (tmp_path / "other.c").exists()
    assert neuroevo("export", "run", "other.c", "--plasticity", "mine.py:rule") == 0


@slow
@pytest.mark.parametrize("strategy", ["open_es", "gradient"])
def test_a_data_task_learns_its_rule(strategy, tmp_path):
    x = np.random.default_rng(0).normal(size=(60, 12, 2)).astype(np.float32)
    task = ne.classification(train=(x, x.sum((1, 2)) > 0), batch=8)
    network = ne.Network(hidden=(8,), neuron="lif", ticks=1, plasticity="hebb")
    run = ne.evolve(task, network, strategy, generations=3, fit_readout=False, out=tmp_path, quiet=True)
    assert run.policy.params["layer0.input.a"].any()
    assert ne.evaluate(run.policy, task) == pytest.approx(run.result["test_score"])


# In place of the self-test, the board plays bandits with random numbers of its own. Its report then begins with the
# total reward. With FORGETS, what the synapses have learnt is wiped after each pull.
PLAYER = """
#include "net.h"
static uint32_t seed;
static uint32_t draw(void)
{
    seed ^= seed << 13, seed ^= seed >> 17, seed ^= seed << 5;
    return seed;
}
int net_self_test(int (*step)(net_state *, const float *, float *))
{
    static net_state state;
    static float input[6], output[5];
    int total = 0;
    seed = 2463534242u;
    for (int episode = 0; episode < EPISODES; episode++) {
        uint32_t chances[5];
        int arm = -1, reward = 0;
        for (int i = 0; i < 5; i++) chances[i] = draw();
        net_reset(&state);
        for (int pull = 0; pull < 100; pull++) {
            for (int i = 0; i < 6; i++) input[i] = (float)(i < 5 ? i == arm : reward);
            arm = step(&state, input, output);
            total += reward = draw() < chances[arm];
            for (int i = 0; FORGETS && i < 80; i++) state.layer0_readout_var_w[i / 5][i % 5] = 0.0f;
        }
    }
    return total;
}
"""


def play_on_the_board(policy, folder, episodes, forgets):
    """The mean reward of an episode, and all that the board says."""
    ne.to_c(policy, folder / "net.c", self_test=np.zeros((1, 6)), board=True)
    (folder / "player.c").write_text(f"#define EPISODES {episodes}\n#define FORGETS {int(forgets)}\n{PLAYER}")
    top = (folder / "net_board.c").read_text().replace("\\\n *", "").replace("net_test.c", "player.c")
    compiler, emulator = re.findall(r"^ \*     (\w.*)", top, re.MULTILINE)
    subprocess.run(compiler.split(), cwd=folder, check=True)
    done = subprocess.run(emulator.split(), cwd=folder, input="", capture_output=True, text=True, timeout=300)
    said = done.stdout + done.stderr
    return int(said.split()[0]) / episodes, said


@slow
def test_exported_c_learns_the_bandit_on_a_cortex_m3(tmp_path):
    need(*BOARD_TOOLS)
    policy = ne.load_policy(FIXTURES / "bandit.npz")  # from `neuroevo run bandit`
    learning, forgetting = (play_on_the_board(policy, tmp_path, 100, forgets)[0] for forgets in (False, True))
    assert learning > 71 and learning > forgetting + 4


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda p, state, pre, post, dt: state, "function of"),
        (lambda p, state, pre, post, modulator, dt: {"w": p["etta"]}, "Did you mean 'eta'"),
        (lambda p, state, pre, post, modulator, dt: {"w": post / pre}, "not finite for pre = 0"),
    ],
)
def test_a_mistake_in_a_rule_is_named_at_once(step, message):
    with pytest.raises(ne.UsageError, match=message):
        resolve({"task": "cartpole", "network": {"plasticity": ne.Rule(step, params={"eta": 1.0})}})


@pytest.mark.parametrize("backend", ["xla", pytest.param("events", marks=slow), pytest.param("simulator", marks=slow)])
def test_a_rule_that_turns_nan_later_gives_no_return(backend):
    def step(p, state, pre, post, modulator, dt):
        return {"w": jnp.sqrt(p["steps"] - state["age"]), "age": state["age"] + 1}

    rule = ne.Rule(step, state={"w": 0.0, "age": 0.0}, params={"steps": 100.0}, shared="steps")
    task = ne.task("cartpole", steps=5)
    if backend == "simulator":
        pytest.importorskip("gymnasium")
        task, backend = ne.task("gymnasium", env="CartPole-v1", steps=5, workers=1), "auto"
    network = ne.Network(hidden=(2,), recurrence="none", plasticity=rule, plastic="readout")
    weights = {"layer0.input": np.ones((4, 2)), "readout.weight": np.ones((2, 2))}

    def score(steps):
        policy = ne.Policy(network, weights | {"readout.weight.steps": steps}, decoding=task.decoding)
        return float(ne.evaluate(policy, task, episodes=2, backend=backend))

    assert score(100.0) == 5 and np.isnan(score(2.0))


def test_matrices_without_a_rule_are_refused_and_another_rule_starts_afresh():
    with pytest.raises(ne.UsageError, match="Also give one"):
        resolve({"task": "cartpole", "network": {"plastic": "recurrent"}})
    params = {"layer0.input": np.ones((4, 2)), "readout.weight": np.ones((2, 2)), "readout.weight.b": 3.0}
    start = ne.Policy(ne.Network(hidden=2, recurrence="none", plasticity="modulated"), params)
    for rule, b in (("modulated", 3), ("hebb", 0)):
        found = resolve({"task": "cartpole", "init": start, "network": {"plasticity": rule}}).start
        assert (found.params["readout.weight.b"] == b).all()
