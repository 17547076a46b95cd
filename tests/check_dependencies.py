"""Uses each dependency once, as a user would. CI runs this on their oldest and their newest versions.

The readers of data files are left to tests/data, which CI runs on the oldest versions too.
"""

import numpy as np
import pytest
from PIL import Image

import neuroevo as ne
from neuroevo.cli import main


def command(*words):
    assert main([str(word) for word in words]) == 0


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cartpole") / "run"
    command("run", "cartpole", "--target", 475, "--out", folder)
    return folder


def test_the_cpu_kernel_solves_cartpole(folder):
    result = ne.load(folder).result
    assert result["backend"] == "events" and result["test_score"] > 400


def test_tensorboard_reads_the_log(folder):
    from tensorboard import default, program  # noqa: F401 (the viewer itself must import)
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    tags = EventAccumulator(str(folder)).Reload().Tags()
    assert tags["scalars"] and tags["images"]


def test_pictures_and_a_video(folder, tmp_path):
    command("eval", folder, "--raster", tmp_path / "spikes.png", "--video", tmp_path / "episode.mp4")
    command("compare", folder, "--plot", tmp_path / "curves.png", "--markdown", tmp_path / "table.md")
    for name in ("spikes.png", "curves.png"):
        assert np.asarray(Image.open(tmp_path / name)).std() > 0
    assert b"ftyp" in (tmp_path / "episode.mp4").read_bytes()[:12] and "|" in (tmp_path / "table.md").read_text()


def test_a_network_comes_back_from_nir(tmp_path):
    rng = np.random.default_rng(0)
    weights = {"layer0.input": rng.normal(size=(3, 8)), "readout.weight": rng.normal(size=(8, 2))}
    policy, x = (
        ne.Policy(ne.Network(hidden=(8,), recurrence="none", ticks=1), weights),
        np.float32(rng.random((30, 3)) < 0.5),
    )
    ne.to_nir(policy, tmp_path / "network.nir")
    ours, theirs = (each.net()(x, record=True).spikes[0] for each in (policy, ne.from_nir(tmp_path / "network.nir")))
    assert ours.any() and np.array_equal(ours, theirs)


@pytest.mark.parametrize("strategy", ["gradient", "snes"])  # through optax, and through evosax
def test_a_table_is_learned(strategy, tmp_path):
    x = np.random.default_rng(0).normal(size=(200, 2))
    lines = [f"{a:.3f},{b:.3f},{'left' if a < 0 else 'right'}" for a, b in x]
    (tmp_path / "table.csv").write_text("\n".join(["a,b,label", *lines]))
    task = "dataset", "--task.train", tmp_path / "table.csv", "--task.label", "label"
    command(
        "run", *task, "--strategy", strategy, "--network.hidden", 16, "--generations", 60, "--out", tmp_path / "run"
    )
    assert ne.load(tmp_path / "run").result["test_score"] > 0.8


def test_a_simulator_runs_in_a_worker(tmp_path):
    task = "gymnasium", "--task.env", "CartPole-v1", "--task.workers", 1, "--task.steps", 20
    command(
        "run", *task, "--strategy.population", 8, "--generations", 2, "--test-episodes", 4, "--out", tmp_path / "run"
    )
    assert 5 < ne.load(tmp_path / "run").result["test_score"] <= 20
