"""Labels keep their spelling, and there may be one for each step."""

import numpy as np
import pytest
import scipy.io
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from test_data import X, Y, split

import neuroevo as ne
from neuroevo.data import prepare_test, read_examples

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize("names", [["1.1", "1.10", "1.2", "1.20"], ["007", "7", "8", "9"], ["1e3", "1000", "a", "b"]])
def test_labels_that_differ_as_text_are_different_classes(names, tmp_path):
    for name, rows in (("train", Y), ("test", [1])):
        (tmp_path / f"{name}.ts").write_text("@data\n" + "".join(f"{i}:{names[y]}\n" for i, y in enumerate(rows)))
    files = [read_examples(tmp_path / f"{name}.ts") for name in ("train", "test")]
    for train, test in (files, [(X, np.array(names)[Y]), (X[:1], names[1:2])]):
        splits, labels = split(train, test=test)
        assert (set(labels), labels[splits["test"].y[0]]) == (set(names), names[1])


def test_a_test_file_cannot_slip_a_class_in_under_another_ones_value():
    with pytest.raises(ne.UsageError, match=r"class '1\.10', which train lacks"):
        split((X, np.array(["1.1", "1.2"])[Y % 2]), test=(X[:2], ["1.1", "1.10"]))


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
