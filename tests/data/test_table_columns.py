"""What a table's columns become: missing cells, categories, series, groups, and the inputs of later files."""

import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from split_helpers import prepare_splits
from table_helpers import BODY, HEADER, TABLE, reader, written

import neuroevo as ne
from neuroevo.base.errors import UsageError
from neuroevo.data import prepare_inputs, prepare_test
from neuroevo.problems import supervised
from neuroevo.reports import console, tensorboard

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    return reader(tmp_path_factory.mktemp("tables"))


def warnings_of(action):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        action()
    return [str(warning.message).split(": ", 1)[1] for warning in caught]


@pytest.mark.parametrize(
    ("form", "channels"),
    [
        ("2026-03-{:02}", 1),
        ("{}.3.26", 1),
        ("3/{}/2026 14:30", 1),
        ("{}-Mar-26", 1),
        ("March {}, 2026", 1),
        ("bed {}", 21),
    ],
)
def test_dates_are_no_categories_even_if_they_repeat(read, form, channels):
    rows = [[form.format(i % 20 + 1), i % 7, i % 3] for i in range(100)]
    assert read(written([["when", "mass", "label"], *rows])).x.shape[-1] == channels


def test_a_later_table_that_does_not_fit_has_its_column_named(read):
    train = read("site,mass,kind\n" + "Bern,1,u\nUlm,3,v\nRome,2,v\n" * 4, label="kind")
    task = ne.classification(train=train)
    assert "4 channels from 2 columns" in console._data_set(task)
    with pytest.raises(UsageError, match="needs the column 'kind'"):
        ne.classification(train=train, test=read("site,mass\nBern,1\n", like=train))

    params = {"layer0.input": np.ones((4, 1)), "readout.weight": np.ones((1, 2))}
    policy = ne.Policy(ne.Network(hidden=(1,), recurrence="none"), params, decoding=task.decoding)
    with pytest.raises(UsageError, match="x is a dict"):
        policy.predict({"site": ["Bern"], "mass": [1]})
    fewer = ne.classification(train=read("site,mass,label\n" + "Bern,1,u\nUlm,3,v\n" * 6))
    assert supervised.adapted(fewer, policy, "start").inputs == 4


def test_missing_cells_get_the_mean_of_the_training_rows_alone(read):
    rows = [[i, "" if i % 4 == 0 else i * i, "" if i == 7 else i % 2] for i in range(60)]
    splits, _ = prepare_splits(read(written([["i", "square", "label"], *rows]), keep="all"), None, None, classes=True)
    assert sorted(np.concatenate([part.x[:, 0, 0] for part in splits.values()])) == [i for i in range(60) if i != 7]
    mean = np.mean([i * i for i in splits["train"].x[:, 0, 0].tolist() if i % 4])
    for part in splits.values():
        i = part.x[:, 0, 0]
        np.testing.assert_allclose(part.x[:, 0, 1], np.where(i % 4, i * i, mean), rtol=1e-6)
    assert prepare_inputs(read("i,square\n3,\n"), splits["train"].recipe, 2).x.tolist() == [[[3, np.float32(mean)]]]


@pytest.mark.parametrize("like", [True, False])
def test_other_files_get_the_training_files_columns_and_categories(read, like):
    train = read("rooms,site,mass,label\n" + "1,Bern,1,u\n3+,Ulm,3,v\n" * 4, "train.csv")
    test = read("note,MASS,label,site,rooms\nhm,5,v,Ulm,1\nah,,u,Rome,2\n", like=train if like else None)
    splits, labels = prepare_splits(train, 0, test, classes=True)
    expected = [[1, 0, 0, 1, 5], [0, 0, 0, 0, 2]]
    assert sorted(splits["test"].x[:, 0].tolist()) == sorted(expected)
    assert prepare_inputs(test, splits["train"].recipe, 5).x[:, 0].tolist() == expected
    scored = prepare_test(test, splits["train"].recipe, 5, labels)
    assert (scored.x.tolist(), scored.y.tolist()) == (splits["test"].x.tolist(), splits["test"].y.tolist())
    for text, message in (
        ("site,rooms,label\nUlm,1,u\n", "lacks columns.*'mass'"),
        ("rooms,site,mass,label\n1,Ulm,big,u\n", "'big'"),
    ):
        with pytest.raises(UsageError, match=message):
            prepare_splits(train, 0, read(text, like=train if like else None), classes=True)


def test_both_rows_of_a_header_name_a_column(read):
    train = read("wrist,wrist,ankle,ankle,\nx,y,x,y,label\n1,2,3,4,u\n5,6,7,8,v\n", "train.csv")
    assert [column.name for column in train.recipe.columns] == ["wrist_x", "wrist_y", "ankle_x", "ankle_y"]
    assert read("ankle,ankle,wrist,wrist\ny,x,y,x\n4,3,2,1\n8,7,6,5\n", like=train).x.tolist() == train.x.tolist()


def test_a_file_of_inputs_alone_needs_no_header_and_no_label(read):
    train = read("u,1,2\nv,3,4\n", "train.csv")
    for text in ("5,6\n", "v,5,6\n"):
        assert read(text, like=train).x.tolist() == [[[5, 6]]]


def test_a_column_of_large_close_numbers_keeps_them_apart(read):
    train = read("when,label\n" + "".join(f"{1_700_000_000 + i},{i % 2}\n" for i in range(21)), "train.csv")
    assert train.x.ravel().tolist() == list(range(-10, 11))
    assert read("when\n1700000003\n", like=train).x.item() == -7


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("Gun_TRAIN.tsv", "1\t0.5\tNaN\t1.5\n-1\t2\t3\tNaN\n"),
        ("gun.tsv", "1\t0.5\t\t1.5\n-1\t2\t3\n"),
        ("Gun_TEST.txt", "  1.0e+00  5.0e-01  1.0e+00  1.5e+00\n -1.0e+00  2.0e+00  3.0e+00  NaN\n"),
    ],
)
def test_the_ucr_archives_files_are_series(read, name, text):
    examples = read(text, name)
    assert examples.x[..., 0].tolist() == [[0.5, 1, 1.5], [2, 3, 0]]
    assert (examples.lengths.tolist(), examples.y.tolist()) == ([3, 2], [1, -1])


def test_the_layout_makes_a_row_a_series_or_one_step(read):
    assert read("a,b,label\n1,2,u\n", layout="series").x.shape == (1, 2, 1)
    assert read("1\t0.5\t2\n", "a.tsv", layout="flat").x.shape == (1, 1, 2)


LONG = "who,trial,time,a,label\nann,1,0.2,3,u\nbob,1,0,7,v\nann,1,0,1,u\nann,2,5,9,v\nann,1,0.1,,u\n"


def test_a_long_table_gives_series_in_the_order_of_time(read):
    dated = LONG.replace(",0.", ",2024-01-01 10:00:0").replace(",0,", ",2024-01-01,").replace(",5,", ",2023-05-05,")
    for text in (LONG, dated):
        examples = read(text, example="trial", group="who")
        assert (examples.x[..., 0].tolist(), examples.lengths.tolist()) == (
            [[1, 2, 3], [7, 0, 0], [9, 0, 0]],
            [3, 1, 1],
        )
        assert (examples.y.tolist(), examples.groups.tolist()) == (["u", "v", "v"], ["ann", "bob", "ann"])
    with pytest.raises(UsageError, match="the example '1' has two rows with one time"):
        read(LONG, example="trial", ignore="who")


@pytest.mark.parametrize(
    "times",
    [("03.01.2024", "28.12.2023", "02.02.2024"), ("1/3/2024", "12/28/2023", "2/2/2024"), ("9:59", "8:00", "10:00")],
)
def test_steps_are_ordered_by_times_in_any_form(read, times):
    rows = [["trial", "time", "a", "label"], *([1, time, a, "u"] for time, a in zip(times, (2, 1, 3), strict=True))]
    assert read(written(rows), example="trial").x.ravel().tolist() == [1, 2, 3]


def test_a_long_table_may_have_a_class_or_a_target_for_each_step(read):
    train = read("id,a,label\n1,1,5\n1,2,\n1,3,7\n2,4,7\n", "train.csv", example="id")
    splits, labels = prepare_splits(train, 0, read("id,a,label\n9,1,7\n9,2,7\n", like=train), classes=True)
    assert (labels, sorted(splits["train"].y.tolist()), splits["test"].y.tolist()) == (
        (5, 7),
        [[0, -1, 1], [1, -1, -1]],
        [[1, 1]],
    )
    whole = read("id,a,target\n1,1,2\n1,2,4\n2,4,8\n", example="id")
    part = prepare_splits(whole, 0, whole, classes=False)[0]["train"]
    np.testing.assert_array_equal(part.y, 2 * part.x)


@given(st.integers(0, 2**32), st.booleans())
def test_no_group_straddles_the_splits_whatever_the_order_and_the_names(read, seed, pure):
    rng = np.random.default_rng(seed)
    who = np.repeat(np.arange(20), rng.integers(2, 9, 20))
    rows = np.stack([np.arange(len(who)), who, who, (who if pure else np.arange(len(who))) % 2], 1)

    def subjects(rows):
        examples = read(written([["row", "copy", "who", "label"], *rows.tolist()]), group="who", keep=["row", "copy"])
        splits, _ = prepare_splits(examples, None, None, classes=True)
        assert all(set(part.y) == {0, 1} for part in splits.values())
        return [sorted(set(part.x[:, 0, 1].tolist())) for part in splits.values()]

    train, validation, test = found = subjects(rows)
    assert (len(validation), len(test), sorted(train + validation + test)) == (3, 4, list(range(20)))
    rows[:, 2] = rng.permutation(20)[who]
    assert subjects(rng.permutation(rows)) == found


def test_words_that_differ_only_in_their_spelling_get_a_warning(read):
    text = "site,label\n" + "Ulm,oak\nULM,oak.\n" * 2
    found = warnings_of(lambda: prepare_splits(examples := read(text), 0, examples, classes=True))
    assert "'Ulm' and 'ULM' are two categories" in found[0] and "'oak' and 'oak.' are two classes" in found[1]


REGIONS = "mass,region,sign\n1.5,NA,NA\n-999.0,EU,None\nNA,,EU\n2.5,unknown,-\n4.5,NA,unknown\n"


def test_the_usual_words_for_a_missing_cell(read):
    table = read(REGIONS.replace("NA,NA", "NA,#N/A"), label="sign")
    assert table.recipe.columns[1].categories == ("EU", "unknown")
    assert table.y.tolist() == [None, "None", "EU", "-", "unknown"]
    assert read("a,y\n1,1\n2,-\n3,None\n4,0\n").y.tolist() == [1, None, None, 0]


def test_a_users_words_for_a_missing_cell_make_na_a_category_but_no_number(read):
    table = read(REGIONS, label="sign", missing=[-999, "Unknown"])
    assert table.recipe.columns[1].categories == ("EU", "NA")
    expected = [[1.5, 0, 1], [np.nan, 1, 0], [np.nan, 0, 0], [2.5, 0, 0], [4.5, 0, 1]]
    np.testing.assert_array_equal(table.x[:, 0], expected)
    assert table.y.tolist() == ["NA", "None", "EU", "-", None]
    later = read("region,mass\nNA,-999\nNA,NA\n", like=table)
    np.testing.assert_array_equal(later.x[:, 0], [[np.nan, 0, 1]] * 2)
    assert read(REGIONS, label="sign", missing="").recipe.columns[1].categories == ("EU", "NA", "unknown")


@pytest.mark.parametrize(
    ("x", "mend"),
    [
        ("new.csv", r"read_examples\('new.csv', like=policy\)"),
        (np.zeros(5), r"x\[None\] for one example"),
        ([[0.5, 800, "Bern"]], "holds text.*read_examples"),
    ],
)
def test_a_first_try_at_predict_is_told_its_mend(read, x, mend):
    with pytest.raises(UsageError, match=mend):
        prepare_inputs(x, read(TABLE, label="species").recipe, 5)


def test_a_table_with_missing_cells_is_reported_as_a_data_set(read):
    task = ne.classification(train=read(HEADER + "\n" + BODY * 5, label="species"))
    assert console._task(task).endswith("to test; 1 step, 5 channels from 3 columns, 3 classes")
    assert "accuracy" in tensorboard.describe("validation_score", task).description
