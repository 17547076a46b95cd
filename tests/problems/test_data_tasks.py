"""The built-in tasks that are made of data."""

import h5py
import numpy as np
import pytest

import neuroevo as ne
from neuroevo.engine.catalog import task_factory


def arrays(task, split):
    x, _, y = task.data[split]
    return (np.unpackbits(x, axis=-1, count=task.inputs, bitorder="little") if x.dtype == np.uint8 else x), y


def sizes(task):
    return [len(task.data[split].y) for split in ("train", "validation", "test")]


def neighbour_accuracy(task, features):
    (x, y), (test_x, test_y) = arrays(task, "train"), arrays(task, "test")
    distances = np.abs(features(test_x)[:, None] - features(x)).sum(-1)
    return (y[distances.argmin(1)] == test_y).mean()


def test_yinyang_reproduces_the_published_test_split(published):
    points, labels = (np.load(published(f"yinyang_test_{name}.npy")) for name in ("samples", "labels"))
    x, y = arrays(ne.task("yinyang"), "test")
    assert sorted(zip(x[:, 0].tolist(), y, strict=True)) == sorted(
        zip(np.float32(points).tolist(), labels, strict=True)
    )


def test_yinyang_is_the_symbol():
    task = ne.task("yinyang")
    x, y = arrays(task, "train")
    points = x[:, 0, :2]
    assert sizes(task) == [5000, 1000, 1000]
    np.testing.assert_allclose(x[:, 0, 2:], 1 - points, atol=1e-7)
    assert np.abs(np.bincount(y) / len(y) - 1 / 3).max() < 0.02
    # Turning the symbol by half a circle swaps its halves and keeps its dots.
    opposite = np.abs((1 - points[:500, None]) - points).sum(-1).argmin(1)
    assert (y[opposite] == np.array([1, 0, 2])[y[:500]]).mean() > 0.95


def test_randman_has_its_classes_in_the_timing_alone():
    task = ne.task("randman", classes=4, inputs=11, steps=30, examples=100)
    x, _ = arrays(task, "train")
    assert (sizes(task), x.shape[1:], task.outputs) == ([323, 38, 39], (30, 11), 4)  # some are equal
    assert (x.sum(1) == 1).all() and x[:, 0].any() and x[:, -1].any()
    assert neighbour_accuracy(task, lambda x: x.argmax(1)) == 1


def test_randman_follows_its_settings():
    def spacing(**settings):
        """How far a pattern lies from its nearest neighbour: small on a short curve, large in a volume."""
        times = arrays(ne.task("randman", classes=2, examples=100, **settings), "train")[0].argmax(1)
        return np.sort(np.abs(times[:, None] - times).sum(-1))[:, 1].mean()

    plain = spacing()
    assert plain == spacing() != spacing(data_seed=1)
    assert spacing(dimensions=3) > 2 * plain and spacing(smoothness=0.5) > 2 * plain
    for settings in ({"classes": 1}, {"smoothness": float("nan")}, {"data_seed": -1}, {"steps": 10**9}):
        with pytest.raises(ne.UsageError, match=next(iter(settings))):
            ne.task("randman", **settings)


def test_dataset_reads_each_split_from_its_file_or_splits_it_off(tmp_path):
    rng = np.random.default_rng(0)
    np.savez(tmp_path / "train.npz", x=rng.normal(size=(40, 6, 1)), y=np.repeat(["up", "down"], 20))
    (tmp_path / "test.ts").write_text("@classLabel true up down\n@data\n1,2,3:up\n")
    train, other = tmp_path / "train.npz", tmp_path / "test.ts"
    assert sizes(ne.task("dataset", train=train)) == [26, 6, 8]
    assert sizes(ne.task("dataset", train=train, validation=other)) == [32, 1, 8]
    task = ne.task("dataset", train=train, test=other, readout="last")
    assert (sizes(task), task.decoding.labels, task.decoding.readout) == ([34, 6, 1], ("down", "up"), "last")
    assert [part.tolist() for part in arrays(task, "test")] == [[[[1], [2], [3]]], [1]]


def test_dataset_bins_the_test_file_like_the_training_file(tmp_path):
    for name, count, last in (("train", 10, 1.0), ("test", 1, 0.45)):
        with h5py.File(tmp_path / f"{name}.h5", "w") as file:
            file["spikes/times"], file["spikes/units"] = [[0.25, last]] * count, [[0, 4]] * count
            file["labels"] = np.arange(count) % 2
    task = ne.task("dataset", train=tmp_path / "train.h5", test=tmp_path / "test.h5", steps=10, channels=12)
    assert task.inputs == 12
    assert np.argwhere(arrays(task, "train")[0][0]).tolist() == [[2, 0], [9, 4]]
    assert np.argwhere(arrays(task, "test")[0][0]).tolist() == [[2, 0], [4, 4]]


def test_a_ts_file_with_targets_is_a_regression(tmp_path):
    path = tmp_path / "a.ts"
    path.write_text("@targetLabel true\n@data\n" + "".join(f"{i},1:{i // 2 / 4:.2f}\n" for i in range(40)))
    task = ne.task("dataset", train=path)
    x, _, y = task.data["train"]
    assert (task.outputs, task.decoding.labels) == (1, None)
    np.testing.assert_allclose(task.decoding.value(y)[:, 0], x[:, 0, 0] // 2 / 4, atol=1e-5)


def test_randman_weighs_a_frequency_as_its_authors_do():
    class Draws:
        """Hidden points on a grid, every amplitude and stretch 1, and every phase 0."""

        def rand(self, *shape):
            if shape[1] == 3:
                return np.broadcast_to(np.array([1.0, 1.0, 0.0])[:, None], shape)
            return np.arange(shape[1]).reshape(shape) / shape[1]

    firing_times = task_factory("randman").__globals__["firing_times"]
    spectrum = np.abs(np.fft.rfft(firing_times(Draws(), 256, 1, 1, 2.0)[:, 0]))
    np.testing.assert_allclose(spectrum[1:34] / spectrum[1], [*(4 / np.arange(2, 33) ** 2), 0, 0], atol=1e-9)
