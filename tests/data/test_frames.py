"""DataFrames, Parquet files and workbooks give the arrays of the same table as text."""

import io
import sys

import numpy as np
import pandas as pd
import pytest
from table_helpers import TABLE, reader

from neuroevo.base.errors import UsageError
from neuroevo.data import as_examples, prepare_inputs, read_examples

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

FRAME = pd.read_csv(io.StringIO(TABLE))
X = np.float32([[-1.5, 1200.25, 0, 0, 1], [2.25, np.nan, 1, 0, 0], [0.5, 13400, 0, 0, 1], [4, 800.5, 0, 1, 0]])


def as_parquet(path):
    FRAME.to_parquet(path := path / "a.parquet")
    return path


def as_workbook(path):
    with pd.ExcelWriter(path := path / "a.xlsx") as book:
        FRAME.to_excel(book, index=False, startrow=2)
        book.sheets["Sheet1"]["A1"] = "Trees, 2024"
    return path


def as_arrow(_):
    import pyarrow

    return pyarrow.Table.from_pandas(FRAME)


FORMS = {
    "frame": lambda _: FRAME,
    "nullable": lambda _: FRAME.convert_dtypes(),
    "categorical": lambda _: FRAME.astype({"site": "category", "species": "category"}),
    "objects": lambda _: FRAME.astype(object).set_axis(list("wxyz")),
    "arrow": as_arrow,
    "parquet": as_parquet,
    "workbook with a title": as_workbook,
}


@pytest.mark.parametrize("form", FORMS)
def test_text_and_gaps_give_the_same_arrays_in_every_form(form, tmp_path):
    examples = read_examples(FORMS[form](tmp_path), label="species")
    np.testing.assert_array_equal(examples.x[:, 0], X)
    assert examples.y.tolist() == ["oak", "café", "elm", "oak"]
    assert examples.recipe == reader(tmp_path)(TABLE, label="species").recipe


def test_a_frames_columns_are_found_by_name():
    for split in ((FRAME, "species"), (FRAME.drop(columns="species"), FRAME.species)):
        train = as_examples(split, "train")
        later = FRAME[["site", "species", "mass", "length"]].iloc[[3, 0]]
        np.testing.assert_array_equal(prepare_inputs(later, train.recipe, 5).x[:, 0], X[[3, 0]])
    with pytest.raises(UsageError, match=r"lacks columns.*'mass'"):
        prepare_inputs(later.drop(columns="mass"), train.recipe, 5)


@pytest.mark.parametrize(("name", "package"), [("a.parquet", "pyarrow"), ("a.xlsx", "openpyxl")])
def test_a_damaged_file_and_a_missing_package_are_named(name, package, tmp_path, monkeypatch):
    with pytest.raises(UsageError, match="or a damaged one"):
        reader(tmp_path)(TABLE, name)
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(UsageError, match=rf"{package} package.*'\.\[tables\]'"):
        read_examples(tmp_path / name)
