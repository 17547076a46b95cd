"""gymnax, Brax, MuJoCo Playground and tonic, against the real packages. Each test skips without its package."""

import sys

import h5py
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import neuroevo as ne
from neuroevo.data import as_examples


def constant(task, *readout):
    """A policy whose readout never changes."""
    params = {
        "layer0.input": np.zeros((task.inputs, 1)),
        "readout.weight": np.zeros((1, task.outputs)),
        "readout.bias": np.array(readout),
        "readout.tau": 0.0,
    }
    return ne.Policy(ne.Network(hidden=(1,), recurrence="none"), params, decoding=task.decoding)


def episode(task, *readout):
    return ne.rollout(constant(task, *readout), task, backend="xla")


@pytest.mark.parametrize(
    ("name", "modules"),
    [("gymnax", ["gymnax"]), ("brax", ["brax", "brax.envs"]), ("playground", ["mujoco_playground"])],
)
def test_a_missing_extra_gets_the_line_that_installs_it(monkeypatch, name, modules):
    for module in modules:
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ne.UsageError, match=rf"pip install .*\[{name}\]"):
        ne.task(name)


@pytest.mark.parametrize(
    ("name", "package", "typed", "meant"),
    [
        ("gymnax", "gymnax", "acrobot", "Acrobot-v1"),
        ("brax", "brax", "HalfCheetah", "halfcheetah"),
        ("playground", "mujoco_playground", "cartpole_balance", "CartpoleBalance"),
    ],
)
def test_unknown_environments_get_a_suggestion(name, package, typed, meant):
    pytest.importorskip(package)
    with pytest.raises(ne.UsageError, match=f"Did you mean '{meant}'"):
        ne.task(name, env=typed)
    with pytest.raises(ne.UsageError, match=f"Choose from: .*{meant}"):
        ne.task(name, env="?")


def test_gymnax_episodes_end_although_it_resets_by_itself():
    pytest.importorskip("gymnax")
    task = ne.task("gymnax", env="CartPole-v1")
    # Pushed always to the left, the pole falls after 8 to 11 steps. Counting on through the resets would give 500.
    assert 9 < ne.evaluate(constant(task, 1, 0), task, episodes=128, backend="xla") < 10


def test_gymnax_pendulum_has_its_own_torque_limit_and_any_length():
    pytest.importorskip("gymnax")
    assert episode(ne.task("gymnax", env="Pendulum-v1"), 0).length == 200
    played = episode(ne.task("gymnax", env="Pendulum-v1", steps=230), 50)
    assert played.length == 230
    cos, sin, spin = played.observations.T
    np.testing.assert_allclose(played.rewards, -(np.arctan2(sin, cos) ** 2 + 0.1 * spin**2 + 0.001 * 2**2), atol=1e-4)
    np.testing.assert_allclose(spin[1:], np.clip(spin + 0.05 * (15 * sin + 3 * 2), -8, 8)[:-1], atol=1e-4)


def test_gymnax_environments_all_fit():
    package = pytest.importorskip("gymnax")
    names = [name for name in package.registered_envs if "MNIST" not in name]  # that one downloads its images
    tasks = {name: ne.task("gymnax", env=name) for name in names}
    for name, expected in {"Acrobot-v1": (6, 3), "Breakout-MinAtar": (400, 3), "FrozenLake-misc": (16, 4)}.items():
        assert (tasks[name].inputs, tasks[name].outputs) == expected


@pytest.mark.filterwarnings("ignore:Brax System")
def test_brax_pendulum_is_paid_until_it_falls():
    pytest.importorskip("brax")
    task = ne.task("brax", env="inverted_pendulum", steps=100)
    played = episode(task, 0)
    angles = np.abs(played.observations[:, 1])
    assert 10 < played.length < 100 and played.rewards.tolist() == [1] * played.length
    assert angles[0] <= 0.01 and 0.15 < angles[-1] <= 0.2  # it ends beyond 0.2 rad


@pytest.mark.filterwarnings("ignore:Brax System")
def test_brax_environments_may_write_into_their_state():
    pytest.importorskip("brax")
    task = ne.task("brax", env="hopper", physics="spring")
    assert (task.inputs, task.outputs) == (11, 3)


def test_playground_cartpole_moves_as_in_mujoco_itself():
    package, mujoco = pytest.importorskip("mujoco_playground"), pytest.importorskip("mujoco")
    played = episode(ne.task("playground", env="CartpoleBalance", steps=20), np.arctanh(0.5))
    model = package.registry.load("CartpoleBalance", config_overrides={"impl": "jax"}).mj_model
    data = mujoco.MjData(model)
    data.qpos, data.qvel, data.ctrl = played.states.data.qpos[0], played.states.data.qvel[0], 0.5
    mujoco.mj_step(model, data, 19)
    assert played.length == 20 and data.qvel[0] > 0.5
    np.testing.assert_allclose(played.observations[-1, -2:], data.qvel, atol=1e-3)


def test_playground_repeats_actions_and_hides_privileged_observations():
    package = pytest.importorskip("mujoco_playground")
    from ml_collections import config_dict
    from mujoco_playground._src.mjx_env import State

    class Clock:
        """Pays 1 a step, and ends at its seventh."""

        action_size = 1

        def __init__(self, config, config_overrides):
            pass

        def at(self, time):
            observation = {"state": time[None], "privileged_state": jnp.zeros(5)}
            return State(time, observation, jnp.where(time > 7, jnp.nan, 1.0), jnp.float32(time == 7), {}, {})

        def reset(self, key):
            return self.at(jnp.float32(0))

        def step(self, state, action):
            return self.at(state.data + 1)

    package.dm_control_suite.register_environment(
        "Clock", Clock, lambda: config_dict.create(episode_length=30, action_repeat=3)
    )
    played = episode(ne.task("playground", env="Clock"), 0)
    assert jax.tree.map(np.ndarray.tolist, (played.observations, played.rewards)) == ([[0], [3], [6]], [3, 3, 1])


def test_tonic_gives_what_its_file_and_its_frames_give(tmp_path, monkeypatch):
    tonic = pytest.importorskip("tonic")
    monkeypatch.setattr(tonic.datasets.SHD, "download", lambda self: pytest.fail("tonic tried to download"))
    (folder := tmp_path / "SHD").mkdir()
    (folder / "shd_train.h5.zip").touch()
    rng = np.random.default_rng(0)
    with h5py.File(folder / "shd_train.h5", "w") as file:
        file["spikes/times"] = np.sort(rng.integers(1024, size=(6, 900))) / 1024
        file["spikes/units"] = rng.integers(700, size=(6, 900))
        file["labels"], file["extra/keys"], file["extra/speaker"] = np.arange(6) % 2, [b"a", b"b"], np.zeros(6)
    direct = ne.read_examples(folder / "shd_train.h5", channels=700)
    through = as_examples(tonic.MemoryCachedDataset(tonic.datasets.SHD(str(tmp_path))), "train")
    np.testing.assert_array_equal(through.x, direct.x)
    assert through.y.tolist() == direct.y.tolist()

    # A camera's events fall on the same channels raw as through tonic's own frames.
    class Camera(tonic.Dataset):
        sensor_size = (5, 3, 2)

        def __len__(self):
            return 6

        def __getitem__(self, i):
            events = np.array([(i % 5, i % 3, i % 2, 0), (4, 1, 0, 1000)], [(name, int) for name in "xypt"])
            return (self.transform(events) if self.transform else events), 0

    framed = Camera(str(tmp_path), transform=tonic.transforms.ToFrame(Camera.sensor_size, event_count=1))
    np.testing.assert_array_equal(as_examples(Camera(str(tmp_path)), "raw").x[:, [0, -1]], as_examples(framed, "x").x)
