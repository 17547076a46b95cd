"""How a table is parsed: every way in which spreadsheets and scripts save one, its faults, and its size."""

import csv
import gzip
import io
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from split_helpers import prepare_splits
from table_helpers import BODY, HEADER, TABLE, reader, written

from neuroevo.base import machine
from neuroevo.base.errors import UsageError
from neuroevo.data import delimited, read_examples

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

X = [[-1.5, 1200.25, 0, 0, 1], [2.25, np.nan, 1, 0, 0], [0.5, 13400, 0, 0, 1], [4, 800.5, 0, 1, 0]]
Y = ["oak", "café", "elm", "oak"]
GERMAN = TABLE.replace(",", ";").replace(".", ",")


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    return reader(tmp_path_factory.mktemp("tables"))


def each_line(text, change):
    return "".join(change(i, line) + "\n" for i, line in enumerate(text.splitlines()))


FORMS = {
    "clean": TABLE,
    "tabs": TABLE.replace(",", "\t"),
    "bars": TABLE.replace(",", "|"),
    "spaces after commas": TABLE.replace(",", ", "),
    "decimal commas": GERMAN,
    "decimal commas and tabs": GERMAN.replace(";", "\t"),
    "decimal commas in quotes": written(csv.reader(io.StringIO(GERMAN), delimiter=";")),
    "thousands points": GERMAN.replace("1200", "1.200").replace("13400", "13.400"),
    "thousands spaces": GERMAN.replace("1200", "1\xa0200").replace("13400", "13\u202f400"),
    "thousands commas": TABLE.replace("1200.25", '"1,200.25"').replace("13400", '"13,400"'),
    "money and signs": TABLE.replace("800.5", "$800.50").replace("-1.5", "\u22121.5").replace("\n0.5", "\n50%"),
    "accountants' minus": TABLE.replace("-1.5", "(1.5)"),
    "code fence": f"```\n{TABLE}```\n",
    "all quoted": written(csv.reader(io.StringIO(TABLE)), quoting=csv.QUOTE_ALL),
    "single quotes": written(csv.reader(io.StringIO(TABLE)), quoting=csv.QUOTE_ALL, quotechar="'"),
    "bom and crlf": "\ufeff" + TABLE.replace("\n", "\r\n"),
    "cr": TABLE.replace("\n", "\r"),
    "windows": GERMAN.encode("cp1252"),
    "unicode text": TABLE.replace(",", "\t").encode("utf-16"),
    "separate accents": TABLE.replace("é", "e\u0301"),
    "title": "Trees, 2024\n\n" + TABLE,
    "padded title": "Trees;;;\nExported;2024;;\n;;;\n" + GERMAN,
    "comment as wide as the table": "# made by me, today, at home, alone\n" + TABLE,
    "separator line": "sep=;\n" + GERMAN,
    "units": f"{HEADER}\nm,kg,,\n{BODY}",
    "dashes as units": f"{HEADER}\n-,-,-,-\n{BODY}",
    "names of groups above": "size,,where,\n" + TABLE,
    "empty rows": "\n" + TABLE.replace("oak\n", "oak\n,,,\n\n \n"),
    "empty column": each_line(TABLE, lambda i, line: line + ","),
    "empty first column": each_line(TABLE, lambda i, line: "," + line),
    "pandas index": each_line(TABLE, lambda i, line: f"{7 * i if i else ''},{line}"),
    "r row names": each_line(TABLE, lambda i, line: f'"{i}",{line}' if i else line),
    "numpy header": "# " + TABLE,
    "joined files": TABLE.replace("elm\n", f"elm\n{HEADER}\n"),
    "note and total": TABLE + "Total,15400.75,,\n\nSource: a forester\n",
    "line break in a cell": TABLE.replace("Zürich,oak", '"Zürich\n",oak'),
    "other missing": TABLE.replace(",,", ",#N/A,"),
    "capitals": HEADER.upper() + "\n" + BODY,
}


@pytest.mark.parametrize("form", FORMS)
def test_every_way_of_saving_a_table_gives_the_same_arrays(read, form):
    examples = read(FORMS[form], label="species")
    np.testing.assert_array_equal(examples.x[:, 0], np.float32(X))
    assert examples.y.tolist() == Y


@pytest.mark.parametrize("label", ["last", -1, 3])
def test_a_table_may_be_packed_and_have_no_header(read, label):
    for text in (BODY, "Trees\n" + BODY, TABLE):
        examples = read(gzip.compress(text.encode()), "a.csv.gz", label=label)
        np.testing.assert_array_equal(examples.x[:, 0], np.float32(X))
        assert examples.y.tolist() == Y


@settings(max_examples=60)
@given(st.integers(0, 2**32), st.sampled_from(",;\t|"), st.booleans(), st.booleans())
def test_random_tables_come_back_as_they_were_written(read, seed, separator, comma, header):
    rng = np.random.default_rng(seed)
    rows, width = rng.integers(4, 40), rng.integers(1, 6)
    x = np.round(rng.normal(size=(rows, width)) * 10.0 ** rng.integers(0, 4, width), 2)
    y, at = rng.choice(["a, b", 'the "c"', "d;e", "7x"], rows).tolist(), int(rng.integers(width + 1))
    cells = [[str(value).replace(".", "," if comma else ".") for value in row] for row in x.tolist()]
    table = [[*row[:at], label, *row[at:]] for row, label in zip(cells, y, strict=True)]
    names = [[f"column {i}" for i in range(width + 1)]] * header
    examples = read(written(names + table, delimiter=separator), label=at)
    np.testing.assert_array_equal(examples.x[:, 0], np.float32(x))
    assert examples.y.tolist() == y


@pytest.mark.parametrize(
    ("text", "x", "y"),
    [
        ("a,Class\n1,u\n2,v\n", [[1], [2]], ["u", "v"]),
        ("400,410,label\n1,2,0\n3,4,1\n", [[1, 2], [3, 4]], [0, 1]),
        ("0,1,2\n5,6,7\n8,9,9\n", [[5, 6, 7], [8, 9, 9]], None),
        ("2019,2020,2021,sum\n5,3,4,12\n1,1,1,3\n", [[5, 3, 4, 12], [1, 1, 1, 3]], None),
        ("x,y\n1,2\n3,4\n", [[1, 2], [3, 4]], None),
        ("1.5,2,y\n3,4,n\n5,6,y\n", [[1.5, 2], [3, 4], [5, 6]], ["y", "n", "y"]),
        ("# a b label\n1  2 0\n 3 4 1\n", [[1, 2], [3, 4]], [0, 1]),
        ("sky,class\nsun,go\nrain,stay\nsun,go\n", [[0, 1], [1, 0], [0, 1]], ["go", "stay", "go"]),
        ("ok,label\nTRUE,1.1\nfalse,1.10\n", [[1], [0]], ["1.1", "1.10"]),
        ("rooms,label\n1,+\n3+,-\n2,-\n", [[1, 0, 0], [0, 0, 1], [0, 1, 0]], ["+", "-", "-"]),
        ("code,target\n1_0,2\n2_0,3\n", [[1, 0], [0, 1]], [2, 3]),
        ("a,label\n1,NA\n2,EU\n3,null\n4,NA\n5,null\n", [[1], [2], [3], [4], [5]], ["NA", "EU", "null", "NA", "null"]),
        (f"a,label\n1,{10**16}\n2,{10**16 + 1}\n", [[1], [2]], [10**16, 10**16 + 1]),
        ("a;target\n1;2,50\n2;-\n", [[1], [2]], [2.5, None]),
    ],
)
def test_headers_labels_and_kinds_of_column_are_recognised(read, text, x, y):
    examples = read(text)
    assert (examples.x[:, 0].tolist(), None if examples.y is None else examples.y.tolist()) == (x, y)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (TABLE, {"label": "specie"}, "Did you mean 'species'"),
        (BODY, {"label": 4}, "Give 0 to 3, first or last"),
        (TABLE, {"label": None}, "no labels. Name their column with --task.label .*'species'"),
        (TABLE.replace("\n0.5", "\nabout 1"), {}, "line 4: 'about 1' in the column 'length' is not a finite number"),
        (TABLE.replace("13400", "inf"), {}, "line 4: 'inf'"),
        (TABLE.replace("New York", "York, New"), {}, "line 5 has 5 cells, but the table has 4"),
        (TABLE.replace(",Bern", ""), {}, "line 3 has only 3"),
        (TABLE.replace("Bern", '"Bern'), {}, "line 3: the quotation marks"),
        ("a;species\n1,234;u\n5,678;v\n", {}, "1,234 may have a decimal mark or a thousands separator"),
        (TABLE, {"group": "mass"}, "line 3: the cell in the column 'mass' is empty"),
        (TABLE.replace("elm", "NA"), {}, "'NA', in 1 of 4 rows, may be a class or a missing label"),
        (TABLE, {"time": "site"}, "line 2: 'Zürich' is no time"),
        (TABLE, {"ignore": ["length", "mass", "site"]}, "no column is left"),
        ("1,5,slip,2\n" + "0,1.5,2.5,3\n" * 3 + "0,5,2,3\n", {"label": 0}, "line 1: 'slip'"),
        (HEADER, {}, "no rows of data"),
        ("", {}, "empty"),
        (b"PK\3\4\0\0", {}, "Save it as CSV"),
        (TABLE.encode()[:40], {"name": "a.csv.gz"}, "not a .gz file"),
        (
            "a,species\n" + "".join(f"{i % 3},{i / 7}\n" for i in range(40)),
            {},
            "40 different numbers.*--task.regression",
        ),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_what_is_wrong_or_ambiguous_gets_its_cause(read, text, options, message):
    with pytest.raises(UsageError, match=rf"a\.csv.*{message}"):
        prepare_splits(read(text, **{"label": "species"} | options), None, None, classes=True)


def test_the_decimal_option_settles_what_the_numbers_do_not(read):
    values = [read("a;b\n1,234;u\n", label="b", decimal=mark).x.item() for mark in ("comma", "point")]
    assert values == [np.float32(1.234), 1234]


def test_batches_of_rows_leave_no_trace(read, monkeypatch):
    rows = [[i / 4, "3+" if i == 190 else i % 2, "" if i < 70 else "abc"[i % 3], i / 8] for i in range(200)]
    text = written([["a", "rooms", "site", "target"], *rows])
    whole = read(text, keep="a")
    monkeypatch.setattr(delimited, "PIECE", 1)
    monkeypatch.setattr(delimited, "PIECE_PER_COLUMN", 20)
    monkeypatch.setattr(delimited, "TOP_ROWS", 100)
    pieces = read(text, keep="a")
    assert (pieces.x.tolist(), pieces.y.tolist(), pieces.channels) == (whole.x.tolist(), whole.y.tolist(), 7)


@pytest.mark.slow
def test_a_large_table_loads_in_the_memory_that_the_guard_counts(tmp_path):
    rng = np.random.default_rng(0)
    rows = [[*row, i % 2] for i, row in enumerate(rng.normal(size=(1000, 20)).round(4).tolist())]
    (tmp_path / "a.csv").write_text(written(rows) * 60)
    tracemalloc.start()
    examples = read_examples(tmp_path / "a.csv", label="last")
    prepare_splits(examples, None, None, classes=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert examples.x.shape == (60_000, 1, 20) and peak < 18 * examples.x.size


def test_a_table_that_cannot_fit_in_memory_is_refused_from_its_top(read, monkeypatch):
    monkeypatch.setattr(machine, "memory", lambda: 2_000_000)
    with pytest.raises(UsageError, match=r"about 100,000 rows.*of memory"):
        read("1.5,2.5,0\n" * 99_999 + "too short\n", label="last")


def test_long_columns_lose_no_digits_that_float32_or_an_origin_would_keep(tmp_path):
    rng = np.random.default_rng(0)
    columns = {"plain": rng.normal(size=800), "narrow": 1e7 + rng.random(800), "time": 3e4 + np.arange(800) / 1e3}
    frame = pd.DataFrame(columns).round(9).assign(label=rng.choice(["a", "b"], 800))
    frame.to_csv(tmp_path / "long.csv", index=False)
    with pytest.warns(UserWarning, match="orders the rows in time"):
        examples = read_examples(tmp_path / "long.csv")
    assert np.array_equal(examples.x[:, 0, 0], frame.plain.astype(np.float32))
    assert examples.x[:, 0, 1] == pytest.approx(frame.narrow - examples.recipe.origin[1], abs=1e-6)
    assert len(np.unique(examples.times)) == 800
