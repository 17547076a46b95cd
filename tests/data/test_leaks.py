"""Columns that would make a test score too good: row numbers, copies of the label, subjects and times."""

import numpy as np
import pandas as pd
import pytest
from split_helpers import prepare_splits

from neuroevo.base.errors import UsageError
from neuroevo.data import read_examples

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ROWS = 120
RNG = np.random.default_rng(0)
NOISE = {"a": RNG.normal(size=ROWS), "b": RNG.normal(size=ROWS)}
SORTED, MIXED, SHUFFLE = np.arange(ROWS) // 40, RNG.integers(0, 3, ROWS), RNG.permutation(ROWS)
DAYS = pd.date_range("2024-01-01", periods=ROWS)


@pytest.fixture(params=["file", "frame"])
def read(request, tmp_path):
    """Reads the noise, the given columns and the label."""

    def read(columns, label=MIXED, **options):
        frame = pd.DataFrame(columns | NOISE | {"label": label})
        frame.to_csv(tmp_path / "a.csv", index=False)
        return read_examples(frame if request.param == "frame" else tmp_path / "a.csv", **options)

    return read


def inputs(examples):
    return [column.name for column in examples.recipe.columns]


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("Id", np.arange(1, ROWS + 1)),
        ("PassengerId", 1000 + 3 * np.arange(ROWS)),
        ("sample_id", [f"S{i:03}" for i in range(ROWS)]),
        ("Unnamed: 0", np.arange(ROWS)),
        ("k", np.arange(ROWS)[::-1]),
    ],
)
def test_row_numbers_are_no_input_unless_they_are_kept(read, name, values):
    assert inputs(read({name: values}, SORTED)) == ["a", "b"]
    if name != "sample_id":
        assert inputs(read({name: values}, SORTED, keep=name)) == [name, "a", "b"]


@pytest.mark.parametrize(
    ("copy", "label"),
    [
        (MIXED, MIXED),
        (np.array(["ash", "elm", "oak"])[MIXED], MIXED),
        (7.5 - 2 * MIXED, np.array(["u", "v", "w"])[MIXED]),
        (MIXED + 0.01 * NOISE["a"], MIXED),
        (1.8 * np.sin(SHUFFLE) + 32, np.sin(SHUFFLE)),
        (np.exp(3 * np.sin(SHUFFLE)), np.sin(SHUFFLE)),
    ],
    ids=["same", "words", "codes", "noisy", "other unit", "exponential"],
)
def test_a_copy_of_the_label_is_refused_until_it_is_ignored_or_kept(read, copy, label):
    with pytest.raises(UsageError, match=r"read off 'outcome'.*--task.ignore outcome.*--task.keep outcome"):
        read({"outcome": copy}, label)
    assert inputs(read({"outcome": copy}, label, ignore="outcome")) == ["a", "b"]
    assert inputs(read({"outcome": copy}, label, keep="outcome")) == ["outcome", "a", "b"]


def test_honest_columns_stay_inputs(read):
    honest = {
        "age": 20 + SHUFFLE // 2,
        "width": MIXED + 0.3 * NOISE["a"],
        "dose": np.sort(NOISE["b"]),
        "time": np.abs(NOISE["a"]),  # a duration, in no order
        "student": np.array(["yes", "no"])[SHUFFLE % 2],
    }
    examples = read(honest)
    assert (inputs(examples), examples.groups, examples.times) == ([*honest, "a", "b"], None, None)


@pytest.mark.parametrize("name", ["subject", "Patient ID", "user_id", "sid", "engine_id"])
def test_subjects_stay_apart_without_an_option(read, name):
    examples = read({name: SHUFFLE % 10})
    sets, _ = prepare_splits(examples, None, None, classes=True)
    subjects = [subject for part in sets.values() for subject in set(part.groups)]
    assert inputs(examples) == ["a", "b"] and sorted(map(int, subjects)) == list(range(10))


def test_an_id_of_the_class_is_a_copy_and_no_group(read):
    with pytest.raises(UsageError, match="read off 'activity_id'"):
        read({"activity_id": SHUFFLE % 6}, np.array(list("uvwxyz"))[SHUFFLE % 6])


def test_codes_that_may_be_subjects_are_asked_about(read):
    with pytest.raises(UsageError, match=r"'source' has codes.*--task.group source"):
        read({"source": [f"P{i // 12}" for i in range(ROWS)]})


@pytest.mark.parametrize(
    ("name", "times"),
    [
        ("date", DAYS),
        ("day", DAYS.strftime("%d.%m.%Y")),
        ("when", DAYS.strftime("%m/%d/%Y %H:%M")),
        ("t", 0.02 * np.arange(ROWS)),
        ("logged", 1.7e9 + 60 * np.arange(ROWS)),
    ],
)
def test_a_table_in_time_is_tested_on_its_latest_rows(read, name, times):
    examples = read({name: times})
    sets, _ = prepare_splits(examples, None, None, classes=True)
    assert inputs(examples) == ["a", "b"]
    for split, rows in (("train", slice(78)), ("validation", slice(78, 96)), ("test", slice(96, None))):
        np.testing.assert_allclose(np.sort(sets[split].x[:, 0, 0]), np.sort(NOISE["a"][rows]), rtol=1e-6)
