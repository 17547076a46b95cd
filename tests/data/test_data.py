"""Arrays and data sets become checked examples, and examples become splits."""

import subprocess
import sys
import time
import tracemalloc
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from split_helpers import prepare_splits

from neuroevo.base.errors import UsageError
from neuroevo.data import Recipe, as_examples

X = np.random.default_rng(0).normal(size=(40, 5, 3)).astype(np.float32)
Y = np.arange(40) % 4


def unpack(examples):
    return np.unpackbits(examples.x, axis=-1, count=examples.channels, bitorder="little")


def split(train, validation=None, test=None, classes=True, **options):
    return prepare_splits(train, validation, test, classes=classes, **options)


def assert_same(a, b, fields=("x", "lengths", "y")):
    for name in ("train", "validation", "test"):
        for field in fields:
            np.testing.assert_array_equal(getattr(a[name], field), getattr(b[name], field), strict=True)


def altered(array, at, value):
    array = np.array(array, type(value) if isinstance(value, float) else object)
    array[at] = value
    return array


class Recordings:
    """What a tonic data set looks like from outside."""

    def __init__(self, items, sensor_size):
        self.items, self.sensor_size = items, sensor_size

    def __len__(self):
        return len(self.items)

    def __getitem__(self, i):
        return self.items[i], i % 2


def events(rows):
    return np.array(rows, [("t", int), ("x", int), ("y", int), ("p", int)])


def test_the_data_layer_needs_no_jax():
    # A bare stand-in for the package, whose own __init__ may import what it likes.
    code = (
        "import sys, types; top = sys.modules['neuroevo'] = types.ModuleType('neuroevo');"
        "top.__path__ = [sys.argv[1]]; import neuroevo.data; sys.exit('jax' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, Path(__file__).parents[2] / "neuroevo"], check=True)


@pytest.mark.parametrize("form", [np.asarray, np.float64, jnp.asarray, list, np.ndarray.tolist, np.asfortranarray])
def test_arrays_in_any_form_keep_their_values_and_order(form):
    examples = as_examples((form(X), list(Y)), "train")
    np.testing.assert_array_equal(examples.x, X, strict=True)
    assert (len(examples), examples.channels, examples.spikes) == (40, 3, False)
    assert examples.lengths.tolist() == [5] * 40
    assert examples.take([7, 2]).y.tolist() == [3, 2]
    assert as_examples((form(X[:, 0]), None), "x").x.tolist() == X[:, :1].tolist()


def test_unequal_lengths_are_padded_and_spikes_packed():
    analog = as_examples(([[[1, 2]], [[3, 4], [5, 6]]], None), "x")
    assert (analog.x.tolist(), analog.lengths.tolist()) == ([[[1, 2], [0, 0]], [[3, 4], [5, 6]]], [1, 2])
    spikes = as_examples(([np.eye(10, dtype=bool)[[0, 9]], np.eye(10, dtype=bool)[[3]]], None), "x")
    assert (spikes.spikes, spikes.channels, spikes.x.tolist()) == (True, 10, [[[1, 0], [0, 2]], [[8, 0], [0, 0]]])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((altered(X, (7, 2, 1), np.nan), Y), "example 7, step 2, channel 1 .* missing"),
        ((altered(X, (7, 2, 1), None), Y), "example 7, step 2, channel 1 .* missing"),
        ((np.ma.masked_equal(X, X[7, 2, 1]), Y), "example 7, step 2, channel 1 .* missing"),
        ((altered(X, (3, 0, 0), 1e300), Y), "example 3, .* not finite in float32"),
        ((X, Y[1:]), "40 examples, but y has 39"),
        ((X[..., None], Y), r"has shape \(40, 5, 3, 1\)"),
        ((X[:0], Y[:0]), "empty"),
        (([X[0], X[1, :0]], [0, 1]), "example 1 is empty"),
        (([X[0], X[1, :, :2]], [0, 1]), "example 1 has 2 channels, but example 0 has 3"),
        (([[1, 2, 3], [1, 2]], [0, 1]), r"\[steps, 1\]"),
        (([X[0], X[1] > 0], [0, 1]), "example 1 holds bool"),
        ((X.astype(str), Y), "must hold real numbers"),
        ((X * 1j, Y), "must hold real numbers"),
        (X, r"pair \(x, y\)"),
        ("train.npz", "read_examples"),
        ((X, None), "no labels"),
        ((X, np.ones(40)), "every example has the label 1"),
        ((X, np.eye(5)[Y]), "argmax"),
        ((X, altered(Y, 5, np.nan)), "label of example 5 .* missing"),
        ((X, altered(Y, 5, None)), "label of example 5 .* missing"),
        ((X, ["a"] * 20 + ["b"] * 19 + [np.nan]), "label of example 39 .* missing"),
        ((X, X[:, 0, 0]), "use regression"),
    ],
)
def test_bad_arrays_get_the_place_and_the_cause(data, message):
    with pytest.raises(UsageError, match=f"^train.*{message}"):
        split(data)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"test": (X[..., :2], Y)}, "test has 2 channels, but train has 3"),
        ({"validation": (X > 0, Y)}, "validation holds spikes .* train holds analog"),
        ({"test": (X, altered(Y, 6, 9))}, "test: example 6 .* class 9, which train lacks.* 0, 1, 2, 3"),
        ({"test": 0.0}, "test share"),
        ({"test": 20}, "test share"),
        ({"test": True}, "test share"),
        ({"validation": np.nan}, "validation share"),
        ({"test": 0.5, "validation": 0.5}, "nothing to train on"),
        ({"test": (X, X[:, 0]), "classes": False}, "test has 3 targets an example, but train has 1"),
        ({"test": (X, X[:, :4]), "classes": False}, "5 steps in x, but 4 in y"),
        ({"test": (X, altered(Y, 3, np.nan)), "classes": False}, "test: y, example 3.* missing"),
        ({"test": (X, ["a"] * 40), "classes": False}, "test: y of example 0"),
    ],
)
def test_splits_that_do_not_fit_together(options, message):
    with pytest.raises(UsageError, match=message):
        split((X, Y), **options)


@pytest.mark.parametrize(
    ("names", "labels"),
    [
        ([1, 2, 3, 10], (1, 2, 3, 10)),
        (["1", "2.0", " 3", "1e1"], (1, 2, 3, 10)),
        ([b"-1", b"0", b"+1", b"2"], (-1, 0, 1, 2)),
        (np.float32([0.1, 0.5, 1, 2]), (0.1, 0.5, 1, 2)),
        ([2**60, 2**60 + 1, 2**60 + 2, 2**60 + 3], (2**60, 2**60 + 1, 2**60 + 2, 2**60 + 3)),
        (["7", "class2", "Class10", "é"], (7, "class2", "Class10", "é")),
    ],
)
def test_labels_of_any_kind_give_the_same_splits(names, labels):
    splits, found = split((X, np.array(names)[Y]))
    assert [(type(label), label) for label in found] == [(type(label), label) for label in labels]
    assert_same(splits, split((X, Y))[0])


def test_test_labels_are_matched_by_value_not_by_position():
    splits, labels = split((X, Y + 1), test=(X[[3, 1]], ["4.0", "2"]))
    assert {x.tobytes(): labels[y] for x, y in zip(splits["test"].x, splits["test"].y, strict=True)} == {
        X[3].tobytes(): 4,
        X[1].tobytes(): 2,
    }


@given(st.lists(st.integers(1, 30), min_size=2, max_size=6).filter(lambda n: max(n) > 8), st.integers(0, 2**40))
def test_splits_are_stratified_disjoint_and_blind_to_order_and_names(sizes, seed):
    rng = np.random.default_rng(seed)
    y = np.repeat(np.arange(len(sizes)), sizes)
    x = np.stack([np.arange(len(y)), y, np.ones(len(y))], axis=1)
    splits, _ = split((x, y), seed=seed)
    assert sorted(np.concatenate([part.x[:, 0, 0] for part in splits.values()])) == list(range(len(y)))
    assert all((part.x[:, 0, 1] == part.y).all() for part in splits.values())
    assert set(splits["train"].y) == set(y)
    assert (len(splits["test"]), len(splits["validation"])) == (round(0.2 * len(y)), round(0.15 * len(y)))
    assert np.abs(np.bincount(splits["test"].y, minlength=len(sizes)) - 0.2 * np.array(sizes)).max() < 2
    order, names = rng.permutation(len(y)), rng.permutation(len(sizes))
    assert_same(splits, split((x[order], y[order]), seed=seed)[0])
    assert_same(splits, split((x, names[y]), seed=seed)[0], ("x", "lengths"))


def test_the_seed_moves_the_split_and_equal_inputs_have_an_order_too():
    assert not np.array_equal(split((X, Y))[0]["test"].x, split((X, Y), seed=1)[0]["test"].x)
    x = np.round(X[:, 0, :1])  # few values, among them both zeros
    assert_same(split((x, Y))[0], split((x[::-1] + 0.0, Y[::-1]))[0])


def test_the_training_set_validates_when_asked_or_when_no_example_can_be_spared():
    for splits, _ in (split((X, Y), 0, 0.25), split((X[:4], Y[:4]), None, (X, Y))):
        np.testing.assert_array_equal(splits["validation"].x, splits["train"].x)
    with pytest.raises(UsageError, match="too few to split off a validation set"):
        split((X[:4], Y[:4]), 0.3, (X, Y))


def test_regression_targets_follow_their_inputs():
    splits, labels = split((X, X[:, 0, 0].tolist()), classes=False)
    assert labels is None
    for part in splits.values():
        np.testing.assert_array_equal(part.y, part.x[:, 0, :1], strict=True)
    ragged = [x[: 1 + i % 5] for i, x in enumerate(X)]
    for y in ([2 * x[:, :2] for x in ragged], 2 * X[..., :2]):
        for part in split((ragged, y), classes=False)[0].values():
            np.testing.assert_array_equal(part.y, 2 * part.x[..., :2], strict=True)


@settings(max_examples=100)
@given(st.lists(st.tuples(st.integers(0, 130), st.integers(0, 2)), max_size=30), st.integers(1, 3))
def test_binning_keeps_every_event_and_moves_only_those_that_must(pairs, copies):
    pairs = pairs * copies
    recording = events([(10 * step + 3, unit, 0, 1) for step, unit in pairs])
    spikes = unpack(as_examples(Recordings([recording], (3, 1, 1)), "x", Recipe(bin_width=1e-5)))[0]
    assert len(spikes) == max([100, *(step + 1 for step, _ in pairs)])
    for unit in range(3):
        expected = []
        for step in sorted(step for step, other in pairs if other == unit):
            free = [t for t in range(len(spikes)) if t not in expected]
            expected.append(next((t for t in free if t >= step), free[-1]))
        assert np.flatnonzero(spikes[:, unit]).tolist() == sorted(expected)


def test_a_data_set_of_events_shares_its_bins_with_the_test_set():
    train = Recordings([events([(0, 0, 0, -1), (1000, 2, 1, 1)])] * 10, (3, 2, 2))
    splits, _ = split(train, test=Recordings([events([(505, 1, 1, 0)])], (3, 2, 2)))
    assert np.argwhere(unpack(splits["train"])[0]).tolist() == [[0, 0], [99, 11]]
    assert np.argwhere(unpack(splits["test"])[0]).tolist() == [[50, 4]]
    with pytest.raises(UsageError, match="example 0, event 1 has x = 2, outside"):
        as_examples(Recordings(train.items, (2, 2, 2)), "train")


def test_frames_are_packed_without_a_dense_copy():
    frames = np.random.default_rng(0).poisson(0.3, (50, 2, 16, 16)).astype(np.int16)
    tracemalloc.start()
    examples = as_examples(Recordings([frames] * 200, (16, 16, 2)), "train")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 200 * frames.size / 2
    np.testing.assert_array_equal(unpack(examples)[-1], frames.reshape(50, -1) > 0)
    analog = as_examples(Recordings([frames / 2], (16, 16, 2)), "train")
    np.testing.assert_array_equal(analog.x[0], frames.reshape(50, -1) / 2)


@pytest.mark.slow
def test_splitting_takes_no_time_for_each_pair_of_class_and_row():
    def seconds(rows):
        started = time.process_time()
        split((np.arange(rows, dtype=np.float32)[:, None], np.arange(rows) // 2))
        return time.process_time() - started

    assert seconds(100_000) < 30 * seconds(10_000)
