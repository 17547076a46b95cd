"""The two ways in: a file, or Python objects."""

import dataclasses
import os
import typing
from collections.abc import Mapping, Sequence
from pathlib import Path

from neuroevo.base.errors import UsageError, check_choice, check_count, check_number
from neuroevo.data.arrays import from_arrays, per_example
from neuroevo.data.events import MAX_CHANNELS
from neuroevo.data.examples import Examples
from neuroevo.data.heidelberg import read_heidelberg
from neuroevo.data.mat import read_mat
from neuroevo.data.npz import read_npz
from neuroevo.data.recipe import Decimal, Layout, Recipe, Start
from neuroevo.data.tonic import from_dataset
from neuroevo.data.ts import read_ts

PLAIN = Recipe()
TABLES = (".csv", ".tsv", ".txt", ".tab", ".dat", ".data")


def read_examples(
    path: str | os.PathLike[str],
    *,
    like: object = None,
    split: str = "train",
    label: str | int | None = None,
    example: str | int | None = None,
    time: str | int | None = None,
    group: str | int | None = None,
    ignore: str | Sequence[str | int] = (),
    decimal: Decimal | None = None,
    missing: str | float | Sequence[str | float] | None = None,
    layout: Layout | None = None,
    steps: int | None = None,
    bin_width: float | None = None,
    channels: int | None = None,
    start: Start | None = None,
) -> Examples:
    """Reads a table, or an .npz, .mat, .ts or Spiking Heidelberg .h5 file, to pass as a split or to `policy.predict`.

    A column is given by its name, by its number from 0, or as "first" or "last".

    Args:
        like: the training examples, or a policy. The file is read as theirs was, unless an option says otherwise.
        split: which arrays to read from a file that has some for "train", "validation" and "test".
        label: the column, or the array, of labels or targets.
        example: in a table with a row for each step, the column that names the example.
        time: in such a table, the column that orders the steps.
        group: the column, or the array, of groups that must not straddle the splits.
        ignore: columns that are no inputs.
        decimal: "point" or "comma", for a table whose numbers do not show which it is.
        missing: what a table writes for a missing cell, such as -999. NA and the like are then categories or labels.
        layout: what an example's numbers are: "channels_last", "channels_first", a "series" of one channel,
            one "flat" step, or "frames" with a step each.
        steps: for events, the number of bins (100).
        bin_width: for events, a bin's length in seconds. By default the last event falls in the last bin.
        channels: for events, the number of inputs. By default, the highest unit plus one.
        start: for events, whether a recording starts at time "zero" or at its "first" event. By default the times tell.
    """
    columns = {"label": label, "example": example, "time": time, "group": group}
    options: dict[str, typing.Any] = {name: str(value) for name, value in columns.items() if value is not None}
    options["ignore"] = tuple(map(str, [ignore] if isinstance(ignore, str | int) else ignore)) or None
    if missing is not None:
        options["missing"] = tuple(map(str, [missing] if isinstance(missing, str | int | float) else missing))
    options |= {"decimal": decimal, "layout": layout, "start": start}
    options |= {"steps": steps, "bin_width": bin_width, "channels": channels}
    recipe = dataclasses.replace(_recipe_of(like), **{name: x for name, x in options.items() if x is not None})
    _check_options(recipe)
    check_choice("split", split, ("train", "validation", "test"))
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"path must name a file, but is {path!r:.60}.")
    file = Path(os.path.expanduser(path))
    try:
        if not file.is_file():
            raise UsageError(f"{file}: {'this is not a file' if file.exists() else 'there is no such file'}.")
        examples = _read(file, recipe, split)
    except OSError as error:
        raise UsageError(f"{file}: cannot be read ({error.strerror}).") from None
    if _suffix(file) not in TABLES and (example is not None or time is not None or ignore):
        raise UsageError(f"{file}: example, time and ignore name the columns of a table, and this is none.")
    if _suffix(file) not in TABLES and missing is not None:
        raise UsageError(f"{file}: missing names the empty cells of a table, and this is none.")
    if group is not None and examples.groups is None:
        raise UsageError(f"{file}: this format has no groups.")
    if layout is not None and examples.recipe.layout != layout:
        raise UsageError(f"{file}: the layout {layout} does not apply to this file.")
    return examples


def _recipe_of(like: object) -> Recipe:
    if like is None:
        return PLAIN
    if isinstance(like, Examples):
        return like.recipe
    if (decoding := getattr(like, "decoding", None)) is None:
        raise UsageError(f"like must be examples from read_examples, or a policy, but is a {type(like).__name__}.")
    return decoding.recipe or Recipe(bin_width=decoding.bin_width)


def _check_options(recipe: Recipe) -> None:
    check_count("steps", recipe.steps)
    if recipe.bin_width is not None:
        check_number("bin_width", recipe.bin_width, strict=True)
    if recipe.channels is not None:
        check_count("channels", recipe.channels, high=MAX_CHANNELS)
    for name, choices in (("layout", Layout), ("start", Start), ("decimal", Decimal)):
        if (value := getattr(recipe, name)) is not None:
            check_choice(name, value, typing.get_args(choices))


def _suffix(file: Path) -> str:
    """The one before .gz, if the file is packed."""
    return Path(file.name.lower().removesuffix(".gz")).suffix


def _read(file: Path, recipe: Recipe, split: str) -> Examples:
    suffix, packed = _suffix(file), file.suffix.lower() == ".gz"
    if suffix in TABLES:
        from neuroevo.data.tables import read_table  # most runs need no parser

        return read_table(file, recipe)
    if suffix == ".ts":
        return read_ts(file, recipe)
    if packed or suffix == ".zip":
        raise UsageError(f"{file}: only tables and .ts files are read while packed, as .gz. Unpack it first.")
    if suffix == ".npz":
        return read_npz(file, recipe, split)
    if suffix == ".mat":
        return read_mat(file, recipe, split)
    if suffix in (".h5", ".hdf5", ".hdf"):
        return read_heidelberg(file, recipe)
    hint = " Save the sheet as CSV." if suffix in (".xlsx", ".xls", ".ods") else ""
    raise UsageError(f"{file}: a data file's name must end in .csv, .tsv, .mat, .npz, .ts or .h5.{hint}")


def as_examples(split: object, name: str, like: Recipe = PLAIN) -> Examples:
    """Checks a split and keeps its rows in order. `name` stands for it in messages.

    A split is an `Examples`, a tonic data set, or `(x, y)`, where x is [N, C], [N, T, C], a list of [T_i, C] or
    either of the former, and y may be None. `like` is the training set's recipe.
    """
    if isinstance(split, Examples):
        if len(split) == 0:
            raise UsageError(f"{split.source}: there are no examples.")
        return split
    if _is_dataset(split):
        return from_dataset(split, name, like)
    if not isinstance(split, tuple | list) or len(split) != 2:
        found = type(split).__name__ + (f" of {len(split)}" if isinstance(split, tuple | list) else "")
        hint = " Read a file with ne.read_examples(path)." if isinstance(split, str | os.PathLike) else ""
        raise UsageError(f"{name} must be a pair (x, y) or a tonic data set, but is a {found}.{hint}")
    x, y = split
    if isinstance(x, Examples) or _is_dataset(x):
        examples = as_examples(x, name, like)
        # The held-out splits' labels go with the ones that are replaced here.
        return dataclasses.replace(examples, y=per_example(y, len(examples), name), held_out={})
    return from_arrays(x, y, name, like)


def _is_dataset(value: object) -> bool:
    plain = isinstance(value, tuple | list | str | bytes | range | Mapping) or hasattr(value, "__array__")
    return not plain and hasattr(value, "__getitem__") and hasattr(value, "__len__")
