"""The two ways in: a file, or Python objects."""

import contextlib
import dataclasses
import functools
import io
import os
import re
import typing
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from neuroevo.base.errors import UsageError, check_choice, check_count, check_number, first_line, require
from neuroevo.data.archives import read_mat, read_npz
from neuroevo.data.arrays import from_arrays, per_example
from neuroevo.data.events import MAX_CHANNELS, from_dataset, read_heidelberg
from neuroevo.data.examples import Examples, open_text, pack, warn
from neuroevo.data.labels import listing
from neuroevo.data.recipe import Decimal, Layout, Recipe, Start
from neuroevo.data.ts import read_ts

if TYPE_CHECKING:
    from neuroevo.data.tables import Table

TEXT = (".csv", ".tsv", ".txt", ".tab", ".dat", ".data")
PARQUET, EXCEL = (".parquet", ".pq"), (".xlsx", ".xlsm")
TABLES = (*TEXT, *PARQUET, *EXCEL)
NOTES = re.compile(r"(read_?me|licen[sc]e|notes?|changelog|description)\.", re.IGNORECASE)  # names of no data files


def read_examples(
    path: str | os.PathLike[str] | Any,
    *,
    like: object = None,
    split: str = "train",
    label: str | int | None = None,
    example: str | int | None = None,
    time: str | int | None = None,
    group: str | int | None = None,
    ignore: str | Sequence[str | int] = (),
    keep: str | Sequence[str | int] = (),
    decimal: Decimal | None = None,
    missing: str | float | Sequence[str | float] | None = None,
    window: int | None = None,
    stride: int | None = None,
    layout: Layout | None = None,
    steps: int | None = None,
    bin_width: float | None = None,
    channels: int | None = None,
    start: Start | None = None,
) -> Examples:
    """Reads a table, or an .npz, .mat, .ts or Spiking Heidelberg .h5 file, to pass as a split or to `policy.predict`.

    A table is a text, Excel or Parquet file, or a DataFrame in place of the path. A folder of tables holds recordings.
    A column is given by its name, by its number from 0, or as "first" or "last".

    Args:
        like: the training examples, or a policy. The file is read as theirs was, unless an option says otherwise.
        split: which arrays to read from a file that has some for "train", "validation" and "test".
        label: the column, or the array, of labels or targets. "file" or "folder" takes them from those names.
        example: in a table with a row for each step, the column that names the example.
        time: the column that orders such steps. In another table it orders the examples, and the latest are held out.
        group: the column, or the array, of groups that must not straddle the splits.
        ignore: columns that are no inputs, or arrays that are not to be used.
        keep: columns that are inputs although they look like ids, subjects, times or the label again, or "all".
        decimal: "point" or "comma", for a table whose numbers do not show which it is.
        missing: what a table writes for a missing cell, such as -999. NA and the like are then categories or labels.
        window: the rows are the steps of recordings, which are cut into examples of so many steps.
        stride: the steps from one window's start to the next. By default, as many as a window has.
        layout: what an example's numbers are: "channels_last", "channels_first", a "series" of one channel,
            one "flat" step, or "frames" with a step each.
        steps: for events, the number of bins (100).
        bin_width: for events, a bin's length in seconds. By default the last event falls in the last bin.
        channels: for events, the number of inputs. By default, the highest unit plus one.
        start: for events, whether a recording starts at time "zero" or at its "first" event. By default the times tell.
    """
    columns = {"label": label, "example": example, "time": time, "group": group}
    options: dict[str, Any] = {name: str(value) for name, value in columns.items() if value is not None}
    options |= {"ignore": _as_texts(ignore) or None, "keep": _as_texts(keep) or None, "missing": _as_texts(missing)}
    options |= {"decimal": decimal, "layout": layout, "start": start, "window": window, "stride": stride}
    options |= {"steps": steps, "bin_width": bin_width, "channels": channels}
    options = {name: value for name, value in options.items() if value is not None}
    recipe, classes = _training_set(like)
    if window not in (None, recipe.window):  # the stride of another window does not suit this one
        recipe = dataclasses.replace(recipe, stride=None)
    recipe = dataclasses.replace(recipe, **options)
    is_folder = isinstance(path, str | os.PathLike) and os.path.isdir(os.path.expanduser(path))
    if window is not None or (is_folder and like is None and layout is None):
        recipe = dataclasses.replace(recipe, recordings=True)
    _check_options(recipe)
    check_choice("split", split, ("train", "validation", "test"))
    if _is_frame(path):
        examples = _from_frame(path, None, "the DataFrame", recipe, later=like is not None)
    elif isinstance(path, str | os.PathLike):
        file = Path(os.path.expanduser(path))
        examples = _read_file(file, recipe, classes, split)
        of_tables = ["example", "time", "missing", "window"] + ["ignore"] * (_suffix(file) not in (".npz", ".mat"))
        if (idle := [name for name in of_tables if name in options]) and _suffix(file) not in TABLES and not is_folder:
            raise UsageError(f"{file}: {idle[0]} is an option for tables, and this is none.")
    else:
        raise UsageError(f"path must name a file or a folder, or be a DataFrame, but is {path!r:.60}.")
    if group is not None and examples.groups is None:
        raise UsageError(f"{examples.source}: there are no groups named {group!r}.")
    if layout is not None and examples.recipe.layout != layout:
        raise UsageError(f"{examples.source}: the layout {layout} does not apply to this file.")
    return examples


def _as_texts(given: str | float | Sequence[str | float] | None) -> tuple[str, ...] | None:
    return None if given is None else tuple(map(str, [given] if isinstance(given, str | int | float) else given))


def _training_set(like: Any) -> tuple[Recipe, Collection[str] | None]:
    """Its recipe, and those of its labels that are words. They are None if there is no training set yet."""
    if like is None:
        return Recipe(), None
    if isinstance(like, Examples):
        recipe, labels = like.recipe, () if like.y is None or like.y.dtype != object else like.y.flat
    elif (decoding := getattr(like, "decoding", None)) is not None:
        recipe, labels = decoding.recipe or Recipe(bin_width=decoding.bin_width), decoding.labels or ()
    else:
        raise UsageError(f"like must be examples from read_examples, or a policy, but is a {type(like).__name__}.")
    return recipe, {label for label in labels if isinstance(label, str)}


def _check_options(recipe: Recipe) -> None:
    check_count("steps", recipe.steps)
    if recipe.bin_width is not None:
        check_number("bin_width", recipe.bin_width, strict=True)
    for name in ("window", "stride"):
        if getattr(recipe, name) is not None:
            check_count(name, getattr(recipe, name))
    if recipe.stride is not None and not recipe.recordings:
        raise UsageError("stride is the distance between windows. Give their length too, as --task.window STEPS.")
    if recipe.recordings and recipe.layout is not None:
        raise UsageError("a recording has a row for each step, so it has no layout. Leave out layout or window.")
    if recipe.channels is not None:
        check_count("channels", recipe.channels, high=MAX_CHANNELS)
    for name, choices in (("layout", Layout), ("start", Start), ("decimal", Decimal)):
        if (value := getattr(recipe, name)) is not None:
            check_choice(name, value, typing.get_args(choices))


def _suffix(file: Path) -> str:
    """The one before .gz, if the file is packed."""
    return Path(file.name.lower().removesuffix(".gz")).suffix


def _read_file(file: Path, like: Recipe, classes: Collection[str] | None, split: str) -> Examples:
    suffix = _suffix(file)
    try:
        if file.is_dir():
            return _read_table(file, like, classes)
        if not file.is_file():
            raise UsageError(f"{file}: {'this is not a file' if file.exists() else 'there is no such file'}.")
        if file.suffix.lower() in (".gz", ".zip") and suffix not in (*TEXT, ".ts"):
            raise UsageError(f"{file}: only text files are read while packed, as .gz. Unpack it first.")
        if suffix in TABLES:
            return _read_table(file, like, classes)
        if suffix == ".ts":
            return read_ts(file, like)
        if suffix == ".npz":
            return read_npz(file, like, split)
        if suffix == ".mat":
            return read_mat(file, like, split)
        if suffix in (".h5", ".hdf5", ".hdf"):
            return read_heidelberg(file, like)
    except OSError as error:
        raise UsageError(f"{error.filename or file}: cannot be read ({error.strerror or error}).") from None
    hint = " Save the sheet as .xlsx or CSV." if suffix in (".xls", ".ods") else ""
    raise UsageError(
        f"{file}: a data file's name must end in .csv, .tsv, .xlsx, .parquet, .mat, .npz, .ts or .h5.{hint}"
    )


def files_in(folder: Path) -> tuple[list[Path], list[Path]]:
    """The tables in a folder and below it, and its other files. Hidden files, notes and runs are neither."""
    files = []
    for root, subfolders, names in os.walk(folder, followlinks=True):
        is_ours = Path(root, "config.toml").exists() and Path(root, "sources.json").exists()
        subfolders[:] = [name for name in subfolders if not name.startswith((".", "__"))]
        files += [Path(root, n) for n in names if not (is_ours or n.startswith((".", "~$")) or NOTES.match(n))]
    tables = {file for file in files if _suffix(file) in TABLES}
    # Beside files that are surely tables, a .txt is a description.
    tables = {file for file in tables if _suffix(file) != ".txt"} or tables
    return sorted(tables), sorted(set(files) - tables)


def _read_table(path: Path, like: Recipe, classes: Collection[str] | None) -> Examples:
    from neuroevo.data import folders, tables  # they import pandas, which is slow to import

    as_table = functools.partial(_as_table, like=like, classes=classes)
    if not path.is_dir():
        return tables.from_table(as_table(path), like, later=classes is not None, classes=classes)
    files, others = files_in(path)
    names = listing(file.relative_to(path).as_posix() for file in others)
    if not files:
        found = f" It has {names}." * bool(others)
        raise UsageError(f"{path}: a folder must hold recordings as .csv, .tsv, .txt, .xlsx or .parquet files.{found}")
    if others:
        warn(str(path), f"files that are not taken for recordings are skipped: {names}.")
    table = folders.folder_as_table(path, files, as_table, like)
    return tables.from_table(table, like, later=classes is not None, classes=classes)


def _as_table(file: Path, like: Recipe, classes: Collection[str] | None) -> "Table":
    from neuroevo.data import delimited, tables

    if _suffix(file) in TEXT:
        return delimited.text_as_table(functools.partial(open_text, file), str(file), like, classes)
    if _suffix(file) in PARQUET:
        return tables.frame_as_table(_read_frame(file), str(file), like)
    # A sheet may have titles, units and totals, so it is read as the text that it would be saved as.
    text = _read_frame(file).to_csv(sep="\t", header=False, index=False, lineterminator="\n")
    with_points = dataclasses.replace(like, decimal="point")
    return delimited.text_as_table(lambda: contextlib.closing(io.StringIO(text)), str(file), with_points, classes)


def _read_frame(file: Path) -> Any:
    """A Parquet file, or every cell of a workbook's first sheet."""
    import pandas as pd

    parquet = _suffix(file) in PARQUET
    require("pyarrow" if parquet else "openpyxl", "tables")
    try:
        if parquet:
            return pd.read_parquet(file)
        with pd.ExcelFile(file, engine="openpyxl") as book:
            sheets, frame = book.sheet_names, pd.read_excel(book, header=None, dtype=object, keep_default_na=False)
    except Exception as error:  # each library has many kinds of error for damage
        raise UsageError(f"{file}: not a {file.suffix} file, or a damaged one ({first_line(error)}).") from None
    if len(sheets) > 1:
        warn(str(file), f"of its {len(sheets)} sheets only the first, {sheets[0]!r}, is read.")
    return frame


def as_examples(split: object, name: str, like: Recipe | None = None) -> Examples:
    """Checks a split and keeps its rows in order. `name` stands for it in messages.

    A split is an `Examples`, a tonic data set, a DataFrame with a column of labels, or `(x, y)`, where x is [N, C],
    [N, T, C], a list of [T_i, C] or any of the former, and y may be None. For a DataFrame, y may name a column.
    `like` is the training set's recipe, or None for the training set itself.
    """
    later, like = like is not None, like or Recipe()
    if isinstance(split, Examples):
        if len(split) == 0:
            raise UsageError(f"{split.source}: there are no examples.")
        return split
    if _is_frame(split):
        return _from_frame(split, None, name, like, later=later)
    if _is_dataset(split):
        return from_dataset(split, name, like)
    if not isinstance(split, tuple | list) or len(split) != 2:
        found = type(split).__name__ + (f" of {len(split)}" if isinstance(split, tuple | list) else "")
        hint = " Read a file with ne.read_examples(path)." if isinstance(split, str | os.PathLike) else ""
        raise UsageError(f"{name} must be a pair (x, y), a DataFrame or a tonic data set, but is a {found}.{hint}")
    x, y = split
    if _is_frame(x) and isinstance(y, str):
        return _from_frame(x, None, name, dataclasses.replace(like, label=y), later=later)
    # After training on arrays, there are no names to find a DataFrame's columns by.
    if _is_frame(x) and (not later or like.columns):
        return _from_frame(x, per_example(y, len(x), name), name, like, later=later)
    if isinstance(x, Examples) or (_is_dataset(x) and not _is_frame(x)):
        examples = as_examples(x, name, like)
        # The held-out splits' labels go with the ones that are replaced here.
        return dataclasses.replace(examples, y=per_example(y, len(examples), name), held_out={}, mixed=None)
    return from_arrays(x, y, name, like)


def _from_frame(frame: Any, y: np.ndarray | None, source: str, like: Recipe, *, later: bool) -> Examples:
    from neuroevo.data import tables

    frame = frame.to_pandas() if hasattr(frame, "to_pandas") else frame
    examples = tables.from_table(tables.frame_as_table(frame, source, like), like, later=later, y=y)
    if all(dtype.name == "bool" for dtype in frame.dtypes):  # as in an array, these are spikes
        return dataclasses.replace(examples, x=pack(examples.x > 0), spikes=True)
    return examples


def _is_frame(value: object) -> bool:
    """Whether it is a table of pandas, Polars or Arrow. None of them is imported to tell."""
    return hasattr(value, "columns") and (hasattr(value, "iloc") or hasattr(value, "to_pandas"))


def _is_dataset(value: object) -> bool:
    plain = isinstance(value, tuple | list | str | bytes | range | Mapping) or hasattr(value, "__array__")
    return not plain and hasattr(value, "__getitem__") and hasattr(value, "__len__")
