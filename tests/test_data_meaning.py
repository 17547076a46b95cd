"""What a file means survives its reading: clocks, units, spellings, precision, names, and a class for each step."""

import dataclasses
import hashlib
import json
import time
import tracemalloc

import h5py
import numpy as np
import pytest
import scipy.io
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from test_data import Recordings, X, Y, assert_same, events, split, unpack

import neuroevo as ne
from neuroevo.base import machine
from neuroevo.data import Recipe, as_examples, prepare_inputs, prepare_test, read_examples
from neuroevo.engine.catalog import task_factory

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TIMES = np.sort(np.random.default_rng(0).integers(100_000, size=(20, 12))) * (np.arange(12) > 0)  # microseconds
UNITS = np.random.default_rng(1).integers(6, size=(20, 12))


def recordings(times, units=UNITS):
    return Recordings(
        [events([(t, u, 0, 0) for t, u in zip(*pair, strict=True)]) for pair in zip(times, units, strict=False)],
        (6, 1, 1),
    )


@pytest.fixture
def saved(tmp_path):
    def save(name, **arrays):
        path = tmp_path / name
        if path.suffix == ".h5":
            with h5py.File(path, "w") as file:
                file["spikes/times"], file["spikes/units"] = arrays["times"], UNITS
                file["labels"] = np.arange(20) % 2
        elif path.suffix == ".mat":
            scipy.io.savemat(path, arrays, do_compression=True)
        else:
            np.savez(path, **arrays)
        return path

    return save


STARTS = {
    "two seconds apart": 2_000_000 * np.arange(20),
    "back to back": 100_000 * np.arange(20),
    "at random": np.random.default_rng(2).integers(3_000_000, size=20),
    "unix time": np.full(20, 1_700_000_000_000_000),
    "some at unix time": 1_700_000_000_000_000 * (np.arange(20) % 2),
    "a second late": np.full(20, 1_000_000),
    "before a stimulus": np.full(20, -30_000),
}


@pytest.mark.parametrize("name", STARTS)
def test_recordings_on_a_running_clock_give_the_spikes_that_they_give_from_zero(name):
    expected = as_examples(recordings(TIMES), "x")
    with pytest.warns(UserWarning, match="first event"):
        found = as_examples(recordings(TIMES + STARTS[name][:, None]), "x")
    np.testing.assert_array_equal(found.x, expected.x)
    later = prepare_inputs(recordings(TIMES[:1] + 5000), found.recipe, 6)
    np.testing.assert_array_equal(later.x, expected.x[:1])


def test_unix_times_that_float32_has_rounded_together_get_a_warning():
    with pytest.warns(UserWarning, match="rounded"):
        as_examples(recordings(np.float32(TIMES + 1.7e15).astype(int)), "x")


def test_a_delay_that_tells_classes_apart_is_kept():
    delayed = TIMES // 2 + np.where(np.arange(20) % 2, 900_000, 100_000)[:, None]
    train = as_examples(recordings(delayed), "x")
    assert unpack(train).any(2).argmax(1).tolist() == [10, 94] * 10
    np.testing.assert_array_equal(prepare_inputs(recordings(delayed[1:2], UNITS[1:]), train.recipe, 6).x, train.x[1:2])


def test_seconds_and_microseconds_give_one_bin_width_and_old_policies_take_both(saved):
    path = saved("a.h5", times=TIMES / 1e6)
    file, tonic = read_examples(path), as_examples(recordings(TIMES), "x")
    assert file.bin_width == pytest.approx(TIMES.max() / 1e8) == tonic.bin_width
    for stored in (file.bin_width, file.bin_width * 1e6):
        recipe = Recipe(version=1, bin_width=stored)
        for source in (recordings(TIMES), file, read_examples(path, like=dataclasses.replace(file, recipe=recipe))):
            np.testing.assert_array_equal(prepare_inputs(source, recipe, 6).x, file.x)


def test_a_hot_pixel_neither_stretches_an_example_nor_moves_the_other_channels():
    hot = recordings([[*range(0, 1_000_000, 200), 305_000, 305_001]], [[0] * 5000 + [1, 1]])
    with pytest.warns(UserWarning, match="4,900 events were merged"):
        spikes = unpack(as_examples(hot, "x"))[0]
    assert (len(spikes), spikes[:, 0].all(), np.flatnonzero(spikes[:, 1]).tolist()) == (100, True, [30, 31])
    assert as_examples(hot, "x", Recipe(version=1)).lengths.tolist() == [5000]


def test_a_ts_file_with_targets_is_a_regression(tmp_path):
    path = tmp_path / "a.ts"
    path.write_text("@targetLabel true\n@data\n" + "".join(f"{i},1:{i // 2 / 4:.2f}\n" for i in range(40)))
    task = ne.task("dataset", train=path)
    x, _, y = task.data["train"]
    assert (task.outputs, task.decoding.labels) == (1, None)
    np.testing.assert_allclose(task.decoding.value(y)[:, 0], x[:, 0, 0] // 2 / 4, atol=1e-5)
    assert ne.task("dataset", train=path, version=1).outputs == 20


def test_ts_files_with_gaps_padding_and_even_stamps(tmp_path):
    def read(text):
        (tmp_path / "a.ts").write_text(text)
        return read_examples(tmp_path / "a.ts")

    stamped = "(2024-01-01 10:00:00,1),(2024-01-01 10:00:30,?),(2024-01-01 10:01:00,3):(0,5),(30,5),(60,7):a\n"
    for text in (
        "@data\n1,?,3,NaN:?,5,7,NaN:a\n4,NaN,NaN,NaN:2,NaN,NaN,NaN:b\n",
        "@timeStamps true\n@data\n(0,1),(2,?),(4,3):(0,5),(2,5),(4,7):a\n(8,4):(8,2):b\n",
        "@timeStamps true\n@data\n"
        + stamped.replace("(0,", "(2024-01-01T10:00,")
        .replace("(30,", "(2024-01-01T10:00:30,")
        .replace("(60,", "(2024-01-01T10:01,")
        + "(8,4):(8,2):b\n",
    ):
        examples = read(text)
        assert (examples.x.tolist(), examples.lengths.tolist()) == (
            [[[1, 5], [2, 5], [3, 7]], [[4, 2], [0, 0], [0, 0]]],
            [3, 1],
        )
    with pytest.raises(ne.UsageError, match="line 3, channel 1: the time stamps are uneven"):
        read("@timeStamps true\n@data\n(0,1),(1,2),(5,3):a\n")
    lacking = read("@data\n1,2:4,8:a\n3,4:?:b\n")
    assert sorted(split(lacking, 0, lacking)[0]["train"].x[..., 1].tolist()) == [[4, 8], [6, 6]]


@pytest.mark.parametrize("names", [["1.1", "1.10", "1.2", "1.20"], ["007", "7", "8", "9"], ["1e3", "1000", "a", "b"]])
def test_labels_that_differ_as_text_are_different_classes(names, tmp_path):
    for name, rows in (("train", Y), ("test", [1])):
        (tmp_path / f"{name}.ts").write_text("@data\n" + "".join(f"{i}:{names[y]}\n" for i, y in enumerate(rows)))
    files = [read_examples(tmp_path / f"{name}.ts") for name in ("train", "test")]
    for train, test in (files, [(X, np.array(names)[Y]), (X[:1], names[1:2])]):
        splits, labels = split(train, test=test)
        assert (set(labels), labels[splits["test"].y[0]]) == (set(names), names[1])
    assert len(split(read_examples(tmp_path / "train.ts", version=1))[1]) < 4


def test_a_test_file_cannot_slip_a_class_in_under_another_ones_value():
    with pytest.raises(ne.UsageError, match=r"class '1\.10', which train lacks"):
        split((X, np.array(["1.1", "1.2"])[Y % 2]), test=(X[:2], ["1.1", "1.10"]))


@pytest.mark.parametrize(("offset", "unit", "dtype"), [(1.7e9, 1, float), (-1.7e15, 1000, int), (5, 1e-7, float)])
def test_large_close_values_stay_apart_in_every_split_and_later(offset, unit, dtype, saved):
    steps = np.arange(40) % 21 - 10
    raw = np.stack([offset + unit * steps, np.full(40, 0.1 * 3), X[:, 0, 0]], 1).astype(dtype)
    splits, _ = split((raw, Y), test=(raw[3:4], Y[3:4]))
    recipe = splits["train"].recipe
    assert recipe.origin == pytest.approx((offset, 0, 0))
    assert splits["test"].x[0, 0, 0] == pytest.approx(-7 * unit, rel=1e-5)
    for later in (raw[:5], list(raw[:5, None]), read_examples(saved("a.npz", x=raw[:5]))):
        np.testing.assert_allclose(prepare_inputs(later, recipe, 3).x[:, 0, 0], unit * steps[:5], rtol=1e-5)
    for rounded in (raw.astype(np.float32), read_examples(saved("a.npz", x=raw[:1]))):
        with pytest.raises(ne.UsageError, match="cannot tell"):
            prepare_inputs(rounded, recipe, 3)
    targets = split((X, raw[:, 0]), 0, (X, raw[:, 0]), classes=False)[0]["train"].y
    assert sorted(targets.ravel().tolist()) == sorted(raw[:, 0].tolist())


def test_a_recipe_survives_json(tmp_path):
    (tmp_path / "a.csv").write_text("a,b,c,label\n1700000001,x,1,u\n1700000002,y,2,v\n")
    examples = read_examples(tmp_path / "a.csv", ignore="c")
    recipe = split(examples, 0, examples)[0]["train"].recipe
    again = Recipe.from_json(json.loads(json.dumps(dataclasses.asdict(recipe))))
    assert (again, hash(again)) == (recipe, hash(recipe))


@pytest.mark.parametrize("suffix", [".npz", ".mat"])
def test_arrays_under_their_usual_names(saved, suffix):
    expected = split((X, Y))[0]
    for arrays in ({"data": X, "labels": Y}, {"X": X, "Y": np.eye(4)[Y]}, {"train_x": X, "trainLabels": Y[:, None]}):
        assert_same(split(read_examples(saved("a" + suffix, **arrays)))[0], expected)
    turned = saved("a" + suffix, features=X.swapaxes(1, 2), gait=Y)
    assert_same(split(read_examples(turned, layout="channels_first", label="gait"))[0], expected)

    path = saved(
        "a" + suffix, x_train=X[:20], y_train=Y[:20], X_val=X[20:28], y_val=Y[20:28], x_test=X[28:], y_test=Y[28:]
    )
    assert_same(split(read_examples(path))[0], split((X[:20], Y[:20]), (X[20:28], Y[20:28]), (X[28:], Y[28:]))[0])
    np.testing.assert_array_equal(read_examples(path, split="test").x, X[28:])


def test_no_array_is_ignored_without_a_word(saved):
    path = saved("a.npz", x=X, y=Y, length=Y + 1, x_test=X[:3], y_test=Y[:3], x_val=X, weights=Y, groups=Y // 2)
    with pytest.warns(UserWarning, match="not used: x_val, weights"):
        examples = read_examples(path)
    assert (examples.lengths.tolist(), len(examples.held_out["test"])) == ((Y + 1).tolist(), 3)
    assert examples.groups.tolist() == (Y // 2).tolist()
    old = read_examples(path, version=1)
    assert (old.lengths.min(), old.held_out, old.groups) == (5, {}, None)


@pytest.mark.parametrize(
    ("name", "shape", "layout", "read_as"),
    [
        ("x_train", (8, 8), None, (1, 64)),
        ("x", (8, 8), None, (8, 8)),
        ("x", (8, 8), "flat", (1, 64)),
        ("x", (8, 8, 3), None, (1, 192)),
        ("x", (7, 8, 8), None, (7, 64)),
        ("x", (3, 2, 8, 8), None, (3, 128)),
        ("x", (9,), "series", (9, 1)),
    ],
)
def test_images_frames_and_series(saved, name, shape, layout, read_as):
    x = np.random.default_rng(0).integers(256, size=(5, *shape), dtype=np.uint8)
    examples = read_examples(saved("a.npz", **{name: x}), layout=layout)
    np.testing.assert_array_equal(examples.x, x.reshape(5, *read_as))
    for given_as in (x, x.reshape(5, *read_as)):
        np.testing.assert_array_equal(prepare_inputs(given_as, examples.recipe, examples.channels).x, examples.x)


def test_mat_files_as_matlab_users_have_them(saved):
    cells = np.fromiter((x[: 1 + i % 5].T for i, x in enumerate(X)), object)
    names = np.array(["ab", "c", "d", "e"])[Y]
    for labels in (names, names.astype(object)):
        expected = split(([cell.T for cell in cells], names))
        found = split(read_examples(saved("a.mat", set={"XTrain": cells, "YTrain": labels})))
        assert found[1] == expected[1]
        assert_same(found[0], expected[0])
    flat = split((X[:, 0], Y))[0]
    assert_same(split(read_examples(saved("a.mat", inputs=X[:, 0].T, targets=np.eye(4)[Y].T)))[0], flat)
    assert_same(split(read_examples(saved("a.mat", fea=scipy.sparse.csc_array(X[:, 0]), gnd=Y)))[0], flat)
    np.testing.assert_array_equal(unpack(read_examples(saved("a.mat", x=X > 0, y=Y))), X > 0)
    path = saved("a.mat", x=X, y=Y)
    whole = path.read_bytes()
    for data, message in ((whole[:400], "damaged"), (whole[:124] + b"\0\2IM" + whole[128:], "-v7"), (b"", "damaged")):
        path.write_bytes(data)
        with pytest.raises(ne.UsageError, match=message):
            read_examples(path)


def test_damage_that_crashes_scipy_is_an_error(tmp_path):
    scipy.io.savemat(path := tmp_path / "a.mat", {"x": X, "y": Y})
    data = bytearray(path.read_bytes())
    data[data.index(b"x\0\0\0", 128) + 4] = 0  # the type of x's numbers
    path.write_bytes(data)
    with pytest.raises(ne.UsageError, match="damaged"):
        read_examples(path)


@given(st.integers(0, 2**32))
def test_a_class_for_each_step_in_any_form(seed):
    rng = np.random.default_rng(seed)
    y, lengths = rng.integers(-1, 3, (40, 5)), rng.integers(2, 6, 40)
    y[:, 0] = np.arange(40) % 3
    y[:2, 1] = 3  # a rare class
    x = [row[:length] for row, length in zip(np.stack([y, X[..., 0]], 2), lengths, strict=True)]
    names = np.array(["a", "b", "c", "d", None])[y]
    ragged = [row[:length].tolist() for row, length in zip(names, lengths, strict=True)]
    for form in (
        y,
        y[..., None],
        np.where(y < 0, np.nan, y + 10),
        np.ma.masked_less(y, 0),
        np.eye(5)[y][..., :4],
        ragged,
    ):
        splits, labels = split((x, form))
        assert len(labels) == 4 and 3 in splits["train"].y
        for part in splits.values():
            padding = np.arange(part.x.shape[1]) >= part.lengths[:, None]
            np.testing.assert_array_equal(part.y, np.where(padding, -1, part.x[..., 0]).astype(np.int32), strict=True)


def test_labels_for_steps_that_do_not_fit():
    steps = np.tile(Y[:, None], 5)
    for train, test, message in (
        ((X, steps[:, :4]), None, "each of the 5 steps"),
        ((X, np.ones((40, 5, 2))), None, "example 0, step 0 .* no one-hot row"),
        ((X, steps % 2 * 2 - 1), None, "labelled -1 has none"),
        ((X, steps), (X, Y), "train has a label for each step, but test one for each example"),
    ):
        with pytest.raises(ne.UsageError, match=message):
            split(train, test=test)


def test_the_qt_database_has_a_class_for_each_step(published):
    path = published("QTDB_test.mat")
    examples, raw = read_examples(path), scipy.io.loadmat(path)
    y = prepare_test(examples, examples.recipe, 4, range(6)).y
    assert (examples.x.shape, y.shape) == ((141, 1301, 4), (141, 1301))
    assert np.bincount(y.ravel() + 1).tolist() == [(raw["y"].sum(2) == 0).sum(), *raw["y"].sum((0, 1))]


@pytest.mark.parametrize("dtype", [np.uint8, np.float64, bool])
def test_loading_takes_at_most_three_times_what_is_kept_and_the_guard_knows(saved, dtype, monkeypatch):
    path = saved(
        "a.npz",
        x=np.ones((800 if dtype is bool else 100, 100, 128), dtype),
        y=np.arange(800 if dtype is bool else 100) % 2,
    )
    tracemalloc.start()
    kept = sum(part.x.nbytes for part in split(read_examples(path))[0].values())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2.5 * kept
    monkeypatch.setattr(machine, "memory", lambda: 3 * kept - 1)
    with pytest.raises(ne.UsageError, match="of memory"):
        read_examples(path)


@pytest.mark.slow
def test_splitting_takes_no_time_for_each_pair_of_class_and_row():
    def seconds(rows):
        started = time.process_time()
        split((np.arange(rows, dtype=np.float32)[:, None], np.arange(rows) // 2))
        return time.process_time() - started

    assert seconds(100_000) < 30 * seconds(10_000)


def test_stored_runs_keep_their_splits():
    """The digests are of what the release that wrote format 1 gives."""

    def digest(parts):
        return hashlib.sha256(b"".join(np.asarray(array).tobytes() for part in parts for array in part)).hexdigest()[
            :12
        ]

    x = np.arange(600).reshape(100, 3, 2) % 14
    assert digest((part.x, part.y) for part in split((x, np.arange(100) % 3))[0].values()) == "0b32037aab46"
    assert digest(ne.task("randman", classes=2, examples=20, version=1).data.values()) == "f099883f358d"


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
