"""Simulators that are no JAX functions. Each worker costs seconds, so tests share them."""

import dataclasses
import importlib
import os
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
from run_helpers import FIXTURES, ended, history, neuroevo, outcome, pair, python, result

import neuroevo as ne
from neuroevo.base.errors import SimulatorError
from neuroevo.engine.scoring import STREAMS, stream
from neuroevo.model.decoding import Decoding
from neuroevo.model.genome import Coding
from neuroevo.problems.simulators import game, making, messages, networks, playing, pool
from neuroevo.problems.simulators.simulator import _vector, seeds
from neuroevo.runs import config

FILE = FIXTURES / "simulators.py"
CLASSES = runpy.run_path(str(FILE))
SMALL = ["--network.hidden", 8, "--strategy.population", 16, "--generations", 12, "--validate-every", 4]
SMALL += ["--validation-episodes", 4, "--test-episodes", 20, "--task.episodes", 2, "--firing-target", 0.2, "--quiet"]


def survey(name):
    return game.survey(messages.Source(CLASSES[name], {}, None), [0, 0])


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
    game._seed_globals(int(seed))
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
        survey(name)


@pytest.mark.parametrize(
    ("name", "repeats", "remembers"), [("Reach", True, False), ("Worn", True, True), ("Unseeded", False, True)]
)
def test_the_survey_tells_whether_episodes_follow_from_their_seed(name, repeats, remembers):
    assert survey(name)[-2:] == (repeats, remembers)


def test_a_simulator_that_remembers_is_made_anew():
    worn, rewards = game.Game(messages.Source(CLASSES["Worn"], {}, None, fresh=True), [0, 0]), []
    for _ in range(2):
        worn.reset(1, 5)
        worn.step(np.zeros(2))
        rewards.append(worn.reward)
    assert rewards[0] == rewards[1]


def test_an_unknown_id_gets_the_nearest():
    with pytest.raises(ne.UsageError, match="Did you mean: `CartPole`"):
        making.make(messages.Source("CartPoel-v1", {}, None), False)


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
    assert fault != "hang" or gone(Path("stuck").read_text().split())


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
    reach = game.Game(messages.Source(CLASSES["Reach"], {}, None), [0, 0])
    decoding = Decoding.for_spaces(reach.observations, reach.actions)
    policy = random_policy(ne.Network(hidden=(8, 4), encoder="delta"), 2, 2, decoding)
    weights = policy.params, policy.shift, policy.scale
    with mock.patch.object(playing.Player, "_strays", return_value=True):
        player = playing.Player(
            reach, networks.Setup(policy.network, "xla", decoding, networks.Form.of(weights)), False
        )
    played = player.play(_vector(policy.network, "xla", weights), np.uint32([5, 0, 0]), 7)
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
    reach = game.Game(messages.Source(CLASSES["Reach"], {}, None), [0, 0], rendering=True)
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
        started.extend([worker.process.pid, worker.guard.pid])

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
