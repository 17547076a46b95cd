"""Simulators that are no JAX functions. Each worker costs seconds, so tests share them."""

import dataclasses
import importlib
import os
import random
import runpy
import shutil
import signal
import subprocess
import time
from pathlib import Path
from unittest import mock

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from c_helpers import build, execute, run_c
from gymnasium.wrappers import RecordEpisodeStatistics, TimeLimit
from run_helpers import FIXTURES, ended, history, neuroevo, outcome, pair, python, result

import neuroevo as ne
from neuroevo.base.errors import SimulatorError
from neuroevo.engine.scoring import STREAMS, stream
from neuroevo.model.decoding import Decoding
from neuroevo.model.faults import NO_FAULTS
from neuroevo.model.genome import Coding
from neuroevo.problems.simulators import networks, playing, pool
from neuroevo.problems.simulators.driver import Driver, make, seed_globals
from neuroevo.problems.simulators.messages import Source
from neuroevo.problems.simulators.simulator import Simulator, _vector, seeds
from neuroevo.problems.simulators.survey import survey
from neuroevo.runs import config

FILE = FIXTURES / "simulators.py"
CLASSES = runpy.run_path(str(FILE))
SMALL = ["--network.hidden", 8, "--strategy.population", 16, "--generations", 12, "--validate-every", 4]
SMALL += ["--validation-episodes", 4, "--test-episodes", 20, "--task.episodes", 2, "--firing-target", 0.2, "--quiet"]


def surveyed(env):
    return survey(Source(env, {}, None), [0, 0])


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
    return state[:1] not in ("", "Z")


def gone(pids):
    deadline = time.monotonic() + 20
    while any(map(is_running, pids)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return not any(map(is_running, pids))


def random_policy(network, inputs, outputs, decoding):
    rng, rows = np.random.default_rng(0), Coding(network, inputs, outputs).genes
    params = {name: 2 * row.scale * rng.normal(size=row.shape) for name, row in rows.items() if len(row.shape) == 2}
    return ne.Policy(network, params, scale=0.01 if inputs > 100 else 1.0, decoding=decoding)


def by_hand(policy, env, seed):
    """An episode as a user would play it."""
    seed_globals(int(seed))
    (observation, _), state, rewards, ended = env.reset(seed=int(seed)), policy.reset(), [], False
    while not ended:
        state, action = policy.step(state, observation)
        observation, reward, terminated, truncated, _ = env.step(jax.device_get(action))
        rewards.append(reward)
        ended = terminated or truncated
    return rewards


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("OldInterface", r"must return \(observation, reward, terminated, truncated, info\)"),
        ("WrongShape", r"observation float64\[2\], which does not fit its observation_space"),
        ("Wordy", "holds a Text"),
    ],
)
def test_a_mistake_in_a_simulator_shows_at_once(name, expected):
    with pytest.raises(ne.UsageError, match=expected):
        surveyed(CLASSES[name])


Guess, SHARED = CLASSES["Guess"], np.random.default_rng(42)


def holding(make, toss):
    """A simulator that makes something in `__init__`, and tosses its coin with that."""

    class Holder(Guess):
        def __init__(self):
            self.held = make()

        def toss(self):
            return toss(self.held)

    return Holder


class Global(Guess):
    def toss(self):
        return SHARED.integers(2)


class Lazy(Guess):
    def toss(self):
        self.rng = getattr(self, "rng", None) or np.random.default_rng(42)
        return self.rng.integers(2)


class Counter(Guess):
    count = 0

    def toss(self):
        self.count += 1
        return self.count % 2


class SeededCounter(Counter):
    def reset(self, *, seed=None, options=None):
        return super().reset()[0] + np.random.default_rng(seed).random(1, np.float32), {}


class CountsItsEnds(Guess):
    coin = 0

    def toss(self):
        return self.coin

    def step(self, action):
        result, self.coin = super().step(action), 1 - self.coin
        return result


OWN_GENERATORS = {
    "numpy": holding(lambda: np.random.default_rng(42), lambda rng: rng.integers(2)),
    "unseeded": holding(np.random.default_rng, lambda rng: rng.integers(2)),
    "legacy, nested": holding(lambda: {"a": [np.random.RandomState(42)]}, lambda x: x["a"][0].randint(2)),
    "python, a method": holding(lambda: random.Random(42).randrange, lambda draw: draw(2)),
    "a space": holding(lambda: gymnasium.spaces.Discrete(2, seed=42), lambda space: space.sample()),
    "global": Global,
    "made in the first reset": Lazy,
    "an instance": holding(lambda: np.random.default_rng(42), lambda rng: rng.integers(2))(),
}


def returns(env, seeds):
    """Of one worker that always takes the first action, for each seed."""
    source = Source(env, {}, None)
    driver, found = Driver(source._replace(**survey(source, [0, 0]).source), [0, 0]), {}
    for seed in seeds:
        driver.reset(seed, 5)
        driver.step(driver._to_action(np.zeros(driver.actions.size)))
        found[seed] = driver.reward
    return found


@pytest.mark.parametrize("kind", OWN_GENERATORS)
def test_a_simulators_own_generator_follows_the_episodes_seed(kind):
    found = returns(OWN_GENERATORS[kind], range(200))
    assert 4 < np.mean(list(found.values())) < 6
    assert found == returns(OWN_GENERATORS[kind], reversed(range(200)))


def test_a_deterministic_simulator_stays_as_it_is():
    assert set(returns(Guess, range(20)).values()) == {10}


@pytest.mark.parametrize("made", [False, True])
def test_a_simulator_that_keeps_traces_of_its_last_episode_is_made_anew(made):
    worn = CLASSES["Worn"]() if made else CLASSES["Worn"]
    assert surveyed(worn).source == {"fresh": True}
    assert returns(worn, [1, 2, 3]) == returns(worn, [3, 2, 1])


@pytest.mark.parametrize("env", [Counter, SeededCounter, CountsItsEnds, CLASSES["Unseeded"]])
def test_no_way_is_found_where_episodes_do_not_follow_from_their_seed(env):
    assert surveyed(env).source is None


def test_a_counter_is_refused_and_chance_is_warned_of():
    with pytest.raises(ne.UsageError, match="varies its episodes by a state of its own"):
        ne.simulator(f"{FILE}:Counted")
    with pytest.warns(UserWarning, match="cannot be repeated"):
        ne.simulator(f"{FILE}:Unseeded")


def test_a_world_that_chance_draws_for_each_worker_is_refused():
    class Drawn(Guess):
        def __init__(self):
            self.prize = np.random.default_rng().random()

        def step(self, action):
            return np.zeros(1), self.prize, True, False, {}

    with pytest.raises(ne.UsageError, match="a world of its own"):
        surveyed(Drawn)


class Stops(CLASSES["Far"]):
    def reset(self, *, seed=None, options=None):
        self.time = 0
        return super().reset(seed=seed)

    def step(self, action):
        self.time += 1
        return self.observe(), 0.0, False, self.time == 1200, {}


@pytest.mark.parametrize(
    ("env", "arguments", "steps", "length"),
    [
        (lambda: TimeLimit(CLASSES["Far"](), 1500), {}, None, 1500),
        (lambda: RecordEpisodeStatistics(TimeLimit(CLASSES["Far"](), 1500)), {}, None, 1500),
        (lambda: RecordEpisodeStatistics(gymnasium.make("Pendulum-v1")), {}, 300, 300),
        (lambda: gymnasium.make("Pendulum-v1"), {}, 300, 300),
        (lambda: gymnasium.make("Pendulum-v1"), {}, 50, 50),
        ("Pendulum-v1", {"max_episode_steps": 30, "disable_env_checker": False}, None, 30),
        ("Pendulum-v1", {"max_episode_steps": 30}, 40, 40),
        (Stops, {}, None, 1200),
    ],
)
def test_an_episode_is_as_long_as_the_user_or_else_the_simulator_says(env, arguments, steps, length):
    source = Source(env, arguments, steps)
    driver = Driver(source, [0, 0])
    driver.reset(0, steps or survey(source, [0, 0]).steps)
    while driver.latest[-1]:
        driver.step_from(np.zeros(1, np.float32))
    assert (driver.length, driver.error) == (length, None)


def test_an_argument_that_a_registered_simulator_lacks_is_named():
    with pytest.raises(ne.UsageError, match=r"task\.arguments do not fit.*gravitty"):
        make(Source("Pendulum-v1", {"gravitty": 3}, None), False)


def test_windows_is_refused_before_anything_that_it_lacks_is_used():
    program = (
        "import os, select, signal, jax, neuroevo as ne; "
        "del signal.SIGQUIT, signal.SIGKILL, signal.SIGHUP, signal.SIGUSR1, select.poll, os.fork, os.killpg; "
        "ne.evolve; simulator = ne.simulator; os.name = 'nt'; simulator('CartPole-v1')"
    )
    with python("-c", program) as child:
        assert "On Windows, use WSL" in ended(child)[1]


def test_a_chip_keeps_its_order_of_spikes_whatever_the_host_has():
    with mock.patch.object(jax, "default_backend", return_value="gpu"):
        assert Simulator.backend(None, "auto", ne.Network(chip="xylo")) == "xla"
        assert Simulator.backend(None, "auto", ne.Network()) == "events"


@pytest.mark.slow
def test_a_reading_that_float32_cannot_hold_reaches_the_network_everywhere(tmp_path):
    task = ne.simulator(f"{FILE}:Far", steps=20, workers=1)
    options = {"generations": 12, "validation_episodes": 2, "test_episodes": 10, "quiet": True}
    with task.simulator.workers:
        run = ne.evolve(task, ne.Network(hidden=(8,), readout_tau=0), out=tmp_path / "run", **options)
        episode = ne.rollout(run.policy, task)
    assert run.result["test_score"] > 18  # chance gives 10
    assert set(episode.observations["reading"].ravel()) == {1.7e9 - 1, 1.7e9 + 1}
    rewards = by_hand(run.policy, TimeLimit(CLASSES["Far"](), 20), seeds(np.uint32([0, 0]), 0)[0])
    assert rewards == episode.rewards.tolist()
    with pytest.warns(UserWarning, match="Subtract the ORIGIN"):
        ne.to_c(run.policy, tmp_path / "net.c", self_test=episode)
    origin = run.policy.decoding.origin
    assert origin == (0, 0, 1.7e9, 0) and "{0.0, 0.0, 1700000000.0, 0.0}" in (tmp_path / "net.h").read_text()
    x = np.array([[0, 1, reading - 1.7e9, 0] for reading in episode.observations["reading"].ravel()])
    assert run_c(tmp_path, x)[1].tolist() == episode.actions.tolist()
    execute(build(tmp_path, "net.c", "net_test.c", flags=[]))


def test_an_unknown_id_gets_the_nearest():
    with pytest.raises(ne.UsageError, match="Did you mean: `CartPole`"):
        make(Source("CartPoel-v1", {}, None), False)


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("raise", r"(?s)raised:.*simulators.py\", line \d+, in misbehave.*ValueError: the wheel came off"),
        ("hang", r"(?s)hangs.*--task.timeout.*simulators.py\", line \d+ in misbehave$"),
        ("crash", r"(?s)died: it got SIGSEGV.*simulators.py\", line \d+ in misbehave"),
        ("exit", "died: it exited with status 3"),
    ],
)
def test_a_failure_shows_where_the_simulator_was(fault, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("fault").write_text(fault)
    with pytest.raises(SimulatorError, match=expected):
        ne.simulator(f"{FILE}:Reach", timeout=1.0 if fault == "hang" else 60.0)
    assert fault not in ("hang", "crash") or gone(Path("stuck").read_text().split())


def test_no_worker_outlives_a_killed_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("fault").write_text("hang")
    program = (
        "import pickle, sys; from neuroevo.problems.simulators import messages, pool; "
        "source = pickle.dumps(messages.Source(sys.argv[1], {}, None)); "
        "pool.Pool(source, '.', 1, 600).map([messages.Request('survey')])"
    )
    with python("-c", program, f"{FILE}:Reach") as run:
        while not Path("stuck").exists():
            assert run.poll() is None, run.communicate()[0]
            time.sleep(0.02)
        stuck = Path("stuck").read_text().split()
        assert all(map(is_running, stuck))
        run.send_signal(signal.SIGKILL)
    assert gone(stuck)


def numpy_step(key, state, action):
    return state, np.tanh(state), 0.0, False


def numpy_branch(key, state, action):
    return state, state, np.pi if action[0] > 0 else 0.0, False


@pytest.mark.parametrize("step", [numpy_step, numpy_branch])
def test_a_numpy_step_is_pointed_to_simulators(step):
    with pytest.raises(ne.UsageError, match=r"neuroevo run gymnasium --task\.env file\.py:make") as caught:
        ne.control(lambda key: (jnp.zeros(2), jnp.zeros(2)), step, actions=ne.Continuous(2))
    assert "jnp.where" not in str(caught.value)


def test_a_config_finds_its_simulator_beside_it(tmp_path):
    (tmp_path / "a.toml").write_text('[task]\nname = "gymnasium"\nenv = "sim.py:make"\n')
    assert config.load(tmp_path / "a.toml")["task"]["env"] == f"{tmp_path / 'sim.py'}:make"


@pytest.mark.slow
def test_steps_stay_in_the_simulators_thread_where_xla_leaves_it():
    """On the back end without generated code, and with an encoder that has a state."""
    reach = Driver(Source(CLASSES["Reach"], {}, None), [0, 0])
    decoding = Decoding.for_spaces(reach.observations, reach.actions)
    policy = random_policy(ne.Network(hidden=(8, 4), encoder="delta"), 2, 2, decoding)
    weights = policy.params, policy.shift, policy.scale
    setup = networks.Setup(policy.network, "xla", NO_FAULTS, decoding, networks.Form.of(weights))
    with mock.patch.object(playing.Player, "_strays", return_value=True):
        player = playing.Player(reach, setup, False)
    played = player.play(_vector(setup, weights), np.uint32([5, 0, 0]), 7)
    assert played.cut and played.reward == pytest.approx(sum(by_hand(policy, CLASSES["Reach"](7), 5)), rel=1e-5)


@pytest.mark.slow
def test_workers_play_what_a_saved_policy_plays_by_hand(tmp_path, monkeypatch):
    """With every kind of space, an id that only this process has registered, a starting policy and another strategy."""
    monkeypatch.syspath_prepend(FIXTURES)
    gymnasium.register("Everything-v0", lambda: importlib.import_module("simulators").Everything())
    task, env = ne.task("gymnasium", env="Everything-v0", workers=1, steps=6), CLASSES["Everything"]()
    start = random_policy(ne.Network(hidden=(8,)), task.inputs, task.outputs, task.decoding)
    options = {"generations": 2, "validation_episodes": 2, "test_episodes": 3, "chunk": 2, "quiet": True}
    with task.simulator.workers:
        run = ne.evolve(task, strategy=ne.strategy("ga", population=5), init=start, out=tmp_path / "run", **options)
        episode = ne.rollout(run.policy, task, 3)
    returns = [sum(by_hand(run.policy, env, seeds(stream(0, STREAMS["test"]), index)[0])) for index in range(3)]
    assert run.result["test_score"] == pytest.approx(np.mean(returns), rel=1e-5)
    assert np.ptp(returns) > 0 and run.result["test_firing_rate"] > 0 and run.result["evaluations"] == 10
    np.testing.assert_allclose(episode.rewards, by_hand(run.policy, env, seeds(np.uint32([0, 3]), 0)[0]), rtol=1e-4)
    assert (episode.observations["image"].shape, episode.spikes[0].shape) == ((6, 40, 30), (12, 8))
    assert env.action_space.contains(jax.tree.map(lambda x: x[0], episode.actions))
    with pytest.raises(ne.UsageError, match="no JAX function"):
        ne.evolution(task).init(jax.random.key(0))


def test_a_film_has_the_frame_before_each_step():
    reach = Driver(Source(CLASSES["Reach"], {}, None), [0, 0], rendering=True)
    assert [frame[0, 0, 0] for frame in reach.film(1, np.zeros((6, 2)), [0, 2, 5])] == [0, 2, 5]


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """A whole run on two hosts, with one worker each."""
    place = tmp_path_factory.mktemp("simulated") / "run"
    with pair("run", "gymnasium", "--task.env", f"{FILE}:Reach", *SMALL, "--task.workers", 1, "--out", place) as hosts:
        for status, output in map(ended, hosts):
            assert status == 0, output
    return place


@pytest.mark.slow
def test_a_run_learns_and_logs_what_the_simulator_tells(reference):
    lines, policy = history(reference), ne.load(reference).policy
    still = dataclasses.replace(policy, params=policy.params | {"readout.weight": np.zeros((8, 2)), "readout.bias": 0})
    own = [seeds(stream(0, STREAMS["test"]), index)[0] for index in range(20)]
    moving, resting = (np.mean([sum(by_hand(x, CLASSES["Reach"](), seed)) for seed in own]) for x in (policy, still))
    assert result(reference)["test_score"] == pytest.approx(moving, rel=1e-4)
    assert moving > 0.7 * resting  # both are below zero
    for line in lines:
        assert line["task/time_last"] == line["task/episode_length"] <= 12 < line["task/time"]
        shared = [seeds(stream(0, line["generation"]), index)[0] % 1000 for index in range(2)]
        assert line["task/seed_last"] == np.mean(shared)
        assert not {"task/note", "task/place"} & set(line)
    assert b"images/episode" in b"".join(path.read_bytes() for path in reference.glob("events.*"))


@pytest.mark.slow
def test_neither_hosts_nor_workers_nor_a_failure_change_the_result(reference, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    shutil.copy(FILE, "mine.py")
    started, start = [], pool.Worker.__init__

    def watched(worker, *arguments):
        start(worker, *arguments)
        started.extend([worker.guard.pid, *worker._reports(1)])

    monkeypatch.setattr(pool.Worker, "__init__", watched)
    monkeypatch.setattr(pool.Pool, "_serve", fails_in_call(9))
    assert neuroevo("run", "gymnasium", "--task.env", "mine.py:Reach", *SMALL, "--task.workers", 2, "--out", "run") == 1
    message = capfd.readouterr().err
    assert "ValueError: the wheel came off" in message and "neuroevo resume run" in message
    assert 0 < len(history(tmp_path / "run")) < 12

    os.remove("fault")
    monkeypatch.chdir(reference)
    assert neuroevo("resume", tmp_path / "run", "--task.workers", 1, "--quiet") == 0
    assert outcome(tmp_path / "run") == outcome(reference)
    assert not any(map(is_running, started))


def fails_in_call(number):
    serve, calls = pool.Pool._serve, []

    def counting(self, requests):
        calls.append(None)
        if len(calls) == number:
            Path("fault").write_text("raise")
        return serve(self, requests)

    return counting
