"""The arrays of .npz and .mat files: their names, their layouts, and the memory that reading them takes."""

import struct
import tracemalloc

import numpy as np
import pytest
import scipy.io
import scipy.sparse
from test_data import X, Y, assert_same, split, unpack

import neuroevo as ne
from neuroevo.base import machine
from neuroevo.data import Recipe, prepare_inputs, read_examples

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def saved(tmp_path):
    def save(name, **arrays):
        path = tmp_path / name
        if path.suffix == ".mat":
            scipy.io.savemat(path, arrays, do_compression=True)
        else:
            np.savez(path, **arrays)
        return path

    return save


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
    for given_as in (x, list(x), x.tolist(), x.reshape(5, *read_as), list(x.reshape(5, *read_as))):
        np.testing.assert_array_equal(prepare_inputs(given_as, examples.recipe, examples.channels).x, examples.x)


def test_a_list_of_unequal_series_takes_the_training_files_layout():
    series = prepare_inputs([[1, 2, 3], [4, 5]], Recipe(layout="series"), 1)
    assert (series.x[..., 0].tolist(), series.lengths.tolist()) == ([[1, 2, 3], [4, 5, 0]], [3, 2])
    turned = prepare_inputs([X[0].T, X[1, :2].T], Recipe(layout="channels_first"), 3)
    np.testing.assert_array_equal(turned.x[:, :2], X[:2, :2])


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


def test_logical_arrays_are_spikes_also_in_a_struct_or_a_cell(saved):
    cells = np.fromiter(X > 0, object)
    for variables in ({"set": {"x": X > 0, "y": Y}}, {"x": cells, "y": Y}, {"set": {"x": cells, "y": Y}}):
        examples = read_examples(saved("a.mat", **variables))
        assert examples.spikes
        np.testing.assert_array_equal(unpack(examples), X > 0)


def test_a_test_files_cells_have_the_axes_of_the_training_files(saved):
    train = read_examples(saved("a.mat", x=np.fromiter((x[: 1 + i % 5].T for i, x in enumerate(X)), object), y=Y))
    square = X[:, : X.shape[2]]  # as many steps as channels, so its own shape tells nothing
    test = read_examples(saved("b.mat", x=np.fromiter((x.T for x in square), object), y=Y), like=train)
    np.testing.assert_array_equal(test.x, np.float32(square))


def matlab_string(name):
    """A variable of the class `string` as MATLAB saves it: an opaque object, whose text is kept elsewhere."""

    def element(kind, data):
        return struct.pack("<II", kind, len(data)) + data + bytes(-len(data) % 8)

    def matrix(kind, *parts):
        return element(14, element(6, struct.pack("<II", kind, 0)) + b"".join(parts))

    reference = matrix(13, element(5, struct.pack("<ii", 6, 1)), element(1, b""), element(6, bytes(24)))
    return matrix(17, element(1, name), element(1, b"MCOS"), element(1, b"string"), reference)


def test_a_matlab_string_is_passed_over_or_named(saved):
    path = saved("a.mat", x=X, y=Y)
    path.write_bytes(path.read_bytes() + matlab_string(b"note"))
    with pytest.warns(UserWarning, match="not used: note"):
        np.testing.assert_array_equal(read_examples(path).x, np.float32(X))
    path = saved("a.mat", x=X)
    path.write_bytes(path.read_bytes() + matlab_string(b"labels"))
    with pytest.raises(ne.UsageError, match=r"labels is a string.*cellstr"):
        read_examples(path)


def test_damage_that_crashes_scipy_is_an_error(tmp_path):
    scipy.io.savemat(path := tmp_path / "a.mat", {"x": X, "y": Y})
    data = bytearray(path.read_bytes())
    data[data.index(b"x\0\0\0", 128) + 4] = 0  # the type of x's numbers
    path.write_bytes(data)
    with pytest.raises(ne.UsageError, match="damaged"):
        read_examples(path)


@pytest.mark.parametrize("dtype", [np.uint8, np.float64, bool])
def test_loading_holds_the_stored_array_once_and_the_guard_knows(saved, dtype, monkeypatch):
    count = 800 if dtype is bool else 100
    x = np.random.default_rng(0).integers(0, 2, (count, 100, 128), np.uint8)
    path = saved("a.npz", x=x.astype(dtype), y=np.arange(count) % 2)
    tracemalloc.start()
    kept = sum(part.x.nbytes for part in split(read_examples(path))[0].values())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < max(path.stat().st_size + 1.6 * kept, 2.1 * kept)  # while it is read, and while it is split
    monkeypatch.setattr(machine, "memory", lambda: 3 * kept - 1)
    with pytest.raises(ne.UsageError, match="of memory"):
        read_examples(path)
