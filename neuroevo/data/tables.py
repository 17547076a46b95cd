"""Turns a table into examples: gives each column its role, and makes channels of the inputs.

Text files, spreadsheets, Parquet files and DataFrames all come here as a `Table`.
"""

import dataclasses
import functools
import itertools
import re
import shlex
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from neuroevo.base.errors import UsageError, unknown
from neuroevo.data import leaks, series
from neuroevo.data.cells import (
    Cells,
    is_date,
    is_time,
    is_word,
    number,
    read_cells,
    read_labels,
    read_names,
    read_times,
    tidy,
)
from neuroevo.data.examples import (
    Examples,
    as_float32,
    interpolate,
    origin_between,
    padded_shape,
    stored_origin,
    warn,
)
from neuroevo.data.labels import as_label, listing, misspellings, natural_order
from neuroevo.data.recipe import Column, Decimal, Recipe

LABEL_NAMES = ("label", "labels", "class", "target", "y")
TIME_NAMES = ("time", "t", "step", "timestep", "time_step", "timestamp", "frame", "date", "datetime")
PATH_PARTS = ("file", "folder")  # whose names may be the labels
MAX_CATEGORIES = 100
FEW = 10  # values that may be categories however few the rows are


class Table(NamedTuple):
    """A table whose columns are known, and whose rows are still to be read.

    Attributes:
        header: the rows that name the columns. There are none in a table without a header.
        main: which of those rows has the names. The others have units, or names for sets of columns.
        marks: each column's decimal mark.
        top: each column's first cells, as text.
        read: gives all rows. It takes the type that suits some columns, "object" for text or "float32", and whether a
            row may end early. Its index is named "line" or "row", for messages. A folder's has "file" before that.
        marks_gaps: whether missing cells have a mark of their own, as in a DataFrame. The label NA is then a class.
    """

    source: str
    header: list[list[str]]
    main: int
    marks: list[Decimal]
    top: list[list[str]]
    read: Callable[[Mapping[int, str], bool], pd.DataFrame]
    marks_gaps: bool = False


def frame_as_table(frame: pd.DataFrame, source: str, like: Recipe) -> Table:
    """An index of dates becomes a column. Any other index only names the rows."""
    if 0 in frame.shape:
        raise UsageError(f"{source}: the table is empty, with {len(frame):,} rows and {frame.shape[1]:,} columns.")
    if isinstance(frame.index, pd.DatetimeIndex) and frame.index.name not in frame.columns:
        frame = frame.reset_index(names=frame.index.name or "timestamp", allow_duplicates=True)
    header = [[tidy(str(name)) for name in frame.columns.get_level_values(i)] for i in range(frame.columns.nlevels)]
    if frame.columns.equals(pd.RangeIndex(frame.shape[1])):
        header = []
    rows = frame.set_axis(range(frame.shape[1]), axis=1).set_axis(pd.RangeIndex(len(frame), name="row"))
    for i, column in rows.items():
        if column.dtype.kind == "m":
            rows[i] = column.dt.total_seconds()
        elif column.dtype.kind == "O" and not all(map(pd.api.types.is_scalar, column[:100])):
            raise UsageError(f"{source}: a cell of column {frame.columns[i]!r} has several values. Give each a column.")
    top = rows[:100].astype(str).fillna("").to_numpy().T.tolist()
    return Table(source, header, -1, [like.decimal or "point"] * len(top), top, lambda types, ragged: rows, True)


class Roles(NamedTuple):
    """Columns, by their numbers."""

    inputs: list[int]
    label: int | None = None
    example: int | None = None
    time: int | None = None
    group: int | None = None
    kept: Collection[int] = ()  # inputs that the user vouches for
    series: bool = False  # a row's inputs are the steps of one channel


@dataclasses.dataclass(frozen=True)
class Rows:
    """A table that has been read, with a name for each column."""

    table: Table
    names: list[str]
    frame: pd.DataFrame
    later: bool  # whether the training table has settled which columns are inputs

    def place(self, row: int | np.integer) -> str:
        index = self.frame.index
        if self.files is None:
            return f"{self.table.source}, {index.name} {index[row]}"
        return f"{Path(self.table.source, self.files[row])}, {index.names[1] or 'row'} {index[row][1]}"

    @functools.cached_property
    def files(self) -> np.ndarray | None:
        """[rows]: for a folder, the file of each row."""
        return self.frame.index.get_level_values("file").to_numpy(object) if self.frame.index.nlevels > 1 else None

    def names_in(self, i: int, *, complete: bool = True) -> np.ndarray:
        """[rows]: the cells of a column of examples or groups."""
        values = read_names(self.frame[i])
        if complete and (empty := values == "").any():
            raise UsageError(
                f"{self.place(empty.argmax())}: the cell in the column {self.names[i]!r} is empty. Fill it in."
            )
        return values

    def require_numbers(self, i: int, cells: Cells) -> None:
        if cells.words:
            code = next(code for code, word in enumerate(cells.words) if number(word, self.table.marks[i]) is None)
            row = np.argmax(cells.codes == code)
            raise UsageError(
                f"{self.place(row)}: {cells.words[code]!r:.40} in the column {cells.name!r} is not a "
                f"finite number with a decimal {self.table.marks[i]}. Correct the cell or leave it empty"
                + ("." if self.later else ", or leave the column out with --task.ignore.")
            )


def from_table(
    table: Table, like: Recipe, *, later: bool, classes: Collection[str] | None = None, y: np.ndarray | None = None
) -> Examples:
    """The examples of a table.

    Args:
        like: the options. If it has columns, the result has the same channels.
        later: the table follows a training table, so no column changes its role.
        classes: the training set's labels that are words, as `read_labels` takes them.
        y: a label for each row, which is then not looked for among the columns.
    """
    names, index = column_names(table)
    by_path = like.label in PATH_PARTS and like.label not in index
    roles = _assign_roles(table, names, index, like, later=later, has_label=y is None and not by_path)
    known = dict(zip(roles.inputs, like.columns or (), strict=False))
    text = {i for i in roles.inputs if (known[i].categories if known else leaks.subject_rank(names[i]))}
    text |= {i for i in (roles.example, roles.group) if i is not None}
    if roles.label is not None and not _has_targets(table.top[roles.label]):
        text.add(roles.label)
    types = {i: "float32" for i in roles.inputs if _is_measurement(table, i, names[i], like)}
    rows = Rows(table, names, table.read(types | dict.fromkeys(text, "object"), roles.series), later)
    if roles.label is not None:
        missing = like.missing or () if table.marks_gaps else like.missing
        y = read_labels(rows.frame[roles.label], table.marks[roles.label], missing, classes, table.source)
    elif y is None and by_path:
        paths = np.full(len(rows.frame), str(Path(table.source).absolute()), object)
        y = series.labels_of_files(paths if rows.files is None else rows.files, str(like.label))
    elif like.label is None and not later and rows.files is not None and all("/" in f for f in pd.unique(rows.files)):
        y, like = series.labels_of_files(rows.files, "folder"), dataclasses.replace(like, label="folder")
        warn(table.source, "the classes are the names of the subfolders. If a column has them, give --task.label.")
    inputs = {}
    for i in roles.inputs:
        name, categories = (known[i].name, i in text) if known else (names[i], False)
        inputs[i] = read_cells(rows.frame[i], name, table.marks[i], like.missing, categories=categories)
    if not known:
        trusted = later or ("all" in like.keep and "all" not in index)
        inputs, roles = _choose_inputs(rows, inputs, roles, y, trusted=trusted, recorded=like.recordings)

    long = roles.example is not None
    groups = None if roles.group is None else rows.names_in(roles.group, complete=long or not later)
    recipe = _recipe(rows, roles, like)
    if not roles.series:
        columns = tuple(_settle(rows, i, cells, known.get(i)) for i, cells in inputs.items())
        recipe = dataclasses.replace(recipe, columns=columns)
    examples = _series_examples(rows, inputs, recipe, like) if roles.series else _assemble(rows, inputs, recipe, like)
    examples = dataclasses.replace(examples, y=y, groups=groups)
    if not (long or like.recordings):
        return dataclasses.replace(examples, times=_times(rows, roles, like, None, optional=later))

    named = {
        "file": rows.files,
        "group": groups,
        "example": None if roles.example is None else rows.names_in(roles.example),
    }
    whose = {key: values for key, values in named.items() if values is not None}
    runs = series.numbered(len(examples), *whose.values())
    if not like.recordings:
        return series.from_long_table(examples, whose, _times(rows, roles, like, runs, optional=False))
    times = None if roles.time is None else _times_of_recordings(rows, roles, like, runs)
    clock = {} if roles.time is None else {"time": rows.frame[roles.time].to_numpy()}
    return series.from_recordings(examples, whose, times, clock, later=later, grouped=like.group is not None)


def _is_measurement(table: Table, i: int, name: str, like: Recipe) -> bool:
    """Whether a column's first cells show that float32 can hold it: it is no time or id, and needs no origin."""
    if like.origin or like.missing or leaks.is_named_as_time(name) or len(table.top[i]) < 500:
        return False
    values = np.array([number(cell, table.marks[i]) for cell in table.top[i][:50]], float)
    is_wide = np.ptp(values) > 2**-8 * np.abs(values).max()  # False for NaN
    return bool(is_wide and len(set(values[values % 1 > 0])) > FEW and not leaks.is_sorted(values))


def _has_targets(labels: list[str]) -> bool:
    """Whether a column's first cells are too many different fractions to be classes, whose spelling would count."""
    return len(set(labels)) > 500 and any("." in label or "," in label for label in labels)


def _recipe(rows: Rows, roles: Roles, like: Recipe) -> Recipe:
    def name(column: int | None) -> str | None:
        return None if column is None else rows.names[column]

    ignore = like.ignore
    if roles.series:  # its steps have no names by which a later file could pick them out
        used = {*roles.inputs, roles.label, roles.time, roles.group}
        ignore = tuple(dict.fromkeys([*ignore, *(name for i, name in enumerate(rows.names) if i not in used)]))
    return Recipe(
        label=name(roles.label) or like.label,
        example=name(roles.example),
        time=name(roles.time),
        group=name(roles.group) or ("file" if like.group == "file" else None),
        interval=like.interval,
        ignore=ignore,
        keep=like.keep,
        decimal=like.decimal,
        missing=like.missing,
        recordings=like.recordings,
        window=like.window,
        stride=like.stride,
        layout="series" if roles.series else "flat" if like.layout == "flat" else None,
    )


# The columns' names and roles


def column_names(table: Table) -> tuple[list[str], dict[str, int]]:
    """A different name for each column, and the column for each name that may be asked for, in lower case.

    Where the header's main row repeats a name, its other rows tell those columns apart, as in wrist_x and wrist_y.
    """
    rows = table.header or [[""] * len(table.top)]
    alone = [_numbered([name or str(i) for i, name in enumerate(row)]) for row in rows]
    spread = [*map(_unmerged, rows[:-1]), rows[-1]]
    main, names = spread[table.main], alone[table.main]
    telling = [row for row in spread if row is main or len(set(zip(main, row, strict=True))) > len(set(main))]
    if len(telling) > 1:
        joined = _numbered(["_".join(dict.fromkeys(filter(None, parts))) for parts in zip(*telling, strict=True)])
        names = _numbered(np.where(pd.Index(main).duplicated(keep=False), joined, names).tolist())
        alone = [joined, alone[table.main], *alone]
    index: dict[str, int] = {}
    for spellings in (names, *alone):
        for i, name in enumerate(spellings):
            index.setdefault(name.casefold(), i)
    return names, index


def _unmerged(row: list[str]) -> list[str]:
    """A merged cell is saved as one name and then empty cells."""
    return list(itertools.accumulate(row[1:], lambda before, name: name or before, initial=row[0]))


def _numbered(names: list[str]) -> list[str]:
    """A name that is taken gets a number after it."""
    taken: dict[str, str] = {}
    for name in names:
        candidates = itertools.chain([name], (f"{name}.{i}" for i in itertools.count(1)))
        free = next(candidate for candidate in candidates if candidate.casefold() not in taken)
        taken[free.casefold()] = free
    return list(taken.values())


def _assign_roles(
    table: Table, names: list[str], index: dict[str, int], like: Recipe, *, later: bool, has_label: bool
) -> Roles:
    """The roles that the options and the usual names give. A later table needs no labels and no groups."""
    source, width = table.source, len(names)
    if like.layout not in (None, "flat", "series"):
        raise UsageError(f"{source}: a table's layout is flat or series. For several channels, give a row to a step.")
    if like.columns and not table.header and width == len(like.columns) and not like.example:
        return Roles(list(range(width)))  # the inputs alone, in their order

    def find(role: str, wanted: str | None, *, optional: bool = later) -> int | None:
        if wanted is None:
            return None
        if (name := tidy(wanted).casefold()) in index:
            return index[name]
        position = {"first": "0", "last": "-1"}.get(wanted, wanted)
        is_position = re.fullmatch(r"-?\d{1,9}", position)
        if is_position and -width <= int(position) < width:
            return int(position) % width
        if optional:
            return None
        if is_position or not table.header:
            raise UsageError(f"{source} has no column {wanted!r} for {role}. Give 0 to {width - 1}, first or last.")
        raise UsageError(f"{source}: {role}: {unknown('column', wanted, names[:40])}")

    label = find("label", like.label if has_label else None)
    group = find("group", like.group, optional=later or (like.recordings and like.group == "file"))
    example = find("example", like.example, optional=later and like.window is not None)
    time = find("time", like.time, optional=later and example is None)
    if like.columns is not None:
        if lacking := [column.name for column in like.columns if tidy(column.name).casefold() not in index]:
            raise UsageError(
                f"{source} lacks columns of the training file: {listing(lacking)}. It has {listing(names)}."
            )
        return Roles([index[tidy(column.name).casefold()] for column in like.columns], label, example, time, group)

    taken = {label, example, time, group, *(find("ignore", name) for name in like.ignore)}
    free = {name.casefold(): i for i, name in enumerate(names) if i not in taken}
    kept = {find("keep", name, optional=later or name == "all") for name in like.keep}
    archive = _is_ucr(table) and example is None and not like.recordings
    if like.label is None and has_label:
        label = 0 if archive and 0 not in taken else _usual_label(table, free)
    if time is None and example is not None:
        time = next((free[name] for name in TIME_NAMES if name in free and free[name] not in {label, *kept}), None)
    if time is None and like.recordings:  # t may be a temperature, so `_choose_inputs` judges that by its values
        usual = (i for name, i in free.items() if "time" in name and leaks.is_named_as_time(names[i]))
        time = next((i for i in usual if i not in {label, *kept}), None)
    if label is not None and label in (example, time, group):
        raise UsageError(f"{source}: the column {names[label]!r} cannot be the label and have another role too.")
    by_rows = like.layout == "series" or (like.layout is None and archive and label == 0)
    if by_rows and example is not None:
        raise UsageError(f"{source}: in the layout series a row is a whole example, so no column names one.")
    inputs = [i for i in free.values() if i not in (label, time)]
    return Roles(inputs, label, example, time, group, [i for i in inputs if i in kept], by_rows)


def _is_ucr(table: Table) -> bool:
    """The UCR archive's files have no header, and in each row a whole number and then a series."""
    if table.header or not re.search(r"(?i:\.tsv)|_(TRAIN|TEST)\.", re.split(r"[/\\]", table.source)[-1]):
        return False
    firsts = [number(cell, table.marks[0]) for cell in table.top[0]]
    whole = all(value is not None and value.is_integer() for value in firsts)
    return whole and not any(is_word(cells[0]) for cells in table.top)


def _usual_label(table: Table, free: dict[str, int]) -> int | None:
    """The one column that is named like a label. Without a header, the only column of words, if it is at an end."""
    if not table.header:
        wordy = [i for i in free.values() if is_word(table.top[i][0])]
        return wordy[0] if wordy in ([0], [len(table.top) - 1]) else None
    named = [name for name in LABEL_NAMES if name in free and not (name == "y" and "x" in free)]
    return free[named[0]] if len(named) == 1 else None


def _choose_inputs(
    rows: Rows, inputs: dict[int, Cells], roles: Roles, y: np.ndarray | None, *, trusted: bool, recorded: bool
) -> tuple[dict[int, Cells], Roles]:
    """Leaves out the columns that cannot be inputs and, unless the table is `trusted`, those that must not be."""
    table, inputs = rows.table, dict(inputs)

    def leave_out(i: int, reason: str, *, may_keep: bool = True) -> None:
        name = inputs.pop(i).name
        undo = f" To have it as one, give --task.keep {shlex.quote(name)}." * may_keep
        warn(table.source, f"the column {name!r} is no input: {reason}.{undo}")

    def open_columns() -> dict[int, Cells]:
        return {i: cells for i, cells in inputs.items() if i not in roles.kept}

    for i, cells in open_columns().items():
        unnamed = cells.name == str(i) and not (table.header and table.header[table.main][i])
        if unnamed or re.fullmatch(r"Unnamed: \d+", cells.name):
            if table.header and i == roles.inputs[0] and leaks.is_index(cells):
                leave_out(i, "it has no name, and numbers the rows")
            elif np.isnan(cells.keys).all() and (table.header or not roles.series):  # or else it is a step
                del inputs[i]

    units = None if roles.example is None else pd.factorize(rows.frame[roles.example])[0]
    files = series.numbered(len(rows.frame), rows.files)
    suspects = {} if trusted else open_columns()
    for i in sorted(suspects, key=lambda i: -leaks.subject_rank(inputs[i].name)):
        if leaks.is_row_number(inputs[i], y, by_name_only=roles.series or len(inputs) == 1):
            leave_out(i, "it only tells the rows apart")
        elif leaks.names_subjects(inputs[i], None if recorded else units, y):
            # The files of a folder stay whole, so trials that are numbered within each make no groups.
            if roles.group is None and not (recorded and files.any() and not leaks.settles(files, inputs[i].keys)):
                roles = roles._replace(group=i)
                leave_out(i, "it names the groups, whose rows stay in one split")
            elif recorded or leaks.subject_rank(inputs[i].name) > 1:
                leave_out(i, "it is an id")
    if roles.group is not None:
        units = pd.factorize(rows.frame[roles.group])[0]
    suspects = {i: cells for i, cells in suspects.items() if i in inputs and (cells.words or not roles.series)}
    runs = series.numbered(len(files), files, units) if recorded else units
    times = [i for i, cells in suspects.items() if len(inputs) > 1 and leaks.is_time(cells, runs)]
    if runs is not None and recorded:  # a counter would tell a network where in the protocol it is
        for i, cells in suspects.items():
            if i not in times and len(inputs) > 1 and leaks.counts_steps(cells, runs):
                if leaks.is_named_as_time(cells.name):
                    times.append(i)
                else:
                    leave_out(i, "it rises through each recording, as a clock does")
            elif i not in times and len(inputs) > 1 and leaks.drifts(cells, runs, y):
                leave_out(i, "it drifts through each recording, and so tells the order of the labels")
    for i in sorted(times, key=lambda i: -len(pd.unique(inputs[i].keys))):  # the finest first
        if roles.time is None and roles.example is None:
            roles = roles._replace(time=i)
            leave_out(i, "it orders the rows in time" + ", and the latest are held out" * (not recorded))
        elif len(inputs) > 1:
            leave_out(i, "it tells the time")
    suspects = {i: cells for i, cells in suspects.items() if i in inputs}
    if y is not None and y.ndim == 1 and not roles.series:
        label = "label" if roles.label is None else rows.names[roles.label]
        leaks.refuse_leaks(list(suspects.values()), list(inputs.values()), y, label, units, table.source)

    for i, cells in open_columns().items():
        if _is_free_text(cells):
            leave_out(i, "its text has too many values to be categories", may_keep=len(cells.words) <= MAX_CATEGORIES)
    if not inputs:
        raise UsageError(f"{table.source}: no column is left to serve as an input. It has {listing(rows.names)}.")
    return inputs, roles._replace(inputs=list(inputs))


def _is_free_text(cells: Cells) -> bool:
    """Names or remarks, which seldom repeat. Dates may repeat, but later rows will have others."""
    if not cells.is_text or len(cells.words) <= FEW:
        return False
    return len(cells.words) > min(MAX_CATEGORIES, (cells.codes >= 0).sum() / 2) or all(map(is_date, cells.words))


# From cells to channels


def _settle(rows: Rows, i: int, cells: Cells, known: Column | None) -> Column:
    """Whether a column is one channel of numbers or a channel for each category. The training table's decides."""
    if known is not None:
        if known.categories is None:
            rows.require_numbers(i, cells)
        return known
    if not cells.words:
        return Column(cells.name)
    values, source = np.unique(cells.numbers), rows.table.source
    if len(values) > FEW or len(cells.words) > MAX_CATEGORIES or ((values % 1).any() and not cells.is_text):
        rows.require_numbers(i, cells)
    if len(values):
        warn(source, f"the column {cells.name!r} has {cells.words[0]!r:.40} among numbers, so it holds categories.")
    if pair := misspellings(cells.words):
        warn(source, f"in the column {cells.name!r}, {pair[0]!r} and {pair[1]!r} are two categories.")
    return Column(cells.name, tuple(map(str, natural_order([*cells.words, *map(_as_category, values)]))))


def _as_category(value: float) -> str:
    return str(as_label(value if value % 1 == 0 else np.float32(value)))


def _category_indices(cells: Cells, categories: Sequence[str], source: str) -> np.ndarray:
    """[rows]: the position of each cell's category, or -1 if the cell is missing or the category is unknown."""
    index, values = pd.factorize(cells.values)
    if cells.words:
        index = np.where(cells.codes >= 0, cells.codes + len(values), index)
    found = [*map(_as_category, values), *cells.words]
    if new := set(found) - set(categories):
        warn(source, f"the column {cells.name!r} has {listing(new)}, unknown in training and read as missing.")
    return np.append(pd.Index(categories).get_indexer(found), -1)[index]


def _origin(columns: Sequence[Cells]) -> float:
    """What to subtract from the channel that these columns make."""
    if all(cells.values.dtype == np.float32 for cells in columns):
        return 0.0
    low = np.fmin.reduce([np.fmin.reduce(cells.values) for cells in columns])
    high = np.fmax.reduce([np.fmax.reduce(cells.values) for cells in columns])
    return float(origin_between(low, high))


def _assemble(rows: Rows, inputs: dict[int, Cells], recipe: Recipe, like: Recipe) -> Examples:
    """An example of one step for each row."""
    channels, source, lengths = len(recipe.channel_names), rows.table.source, np.ones(len(rows.frame), np.int32)
    x = np.zeros(padded_shape(lengths, channels, 4, source), np.float32)
    origin, first, gaps = np.zeros(channels), 0, {}
    for cells, column in zip(inputs.values(), recipe.columns or (), strict=True):
        if column.categories is None:
            origin[first] = _origin([cells]) if like.columns is None else like.origin[first] if like.origin else 0.0
            x[:, 0, first] = as_float32(cells.values - origin[first])
            if count := int(np.isnan(cells.values).sum()):
                gaps[column.name] = count
        else:
            index = _category_indices(cells, column.categories, source)
            x[index >= 0, 0, first + index[index >= 0]] = 1
        first += len(column.channels)
    if gaps:
        are_steps = recipe.example is not None or recipe.recordings
        how = "interpolation within their series" if are_steps else "the mean of the training rows"
        warn(source, f"missing cells ({sum(gaps.values()):,}, in {listing(gaps)}) are filled by {how}.")
    return Examples(
        x, lengths, channels, False, None, source, dataclasses.replace(recipe, origin=stored_origin(origin))
    )


# Tables of series


def _series_examples(rows: Rows, inputs: dict[int, Cells], recipe: Recipe, like: Recipe) -> Examples:
    """Each column is a step. Missing cells at the end of a row are padding, and others are interpolated."""
    source = rows.table.source
    origin = np.array(like.origin or [_origin(list(inputs.values()))])
    lengths = np.full(len(rows.frame), len(inputs), np.int32)
    x = np.empty(padded_shape(lengths, 1, 4, source), np.float32)
    for step, (i, cells) in enumerate(inputs.items()):
        rows.require_numbers(i, cells)
        x[:, step, 0] = as_float32(cells.values - origin[0])
    gaps = 0
    for row in np.flatnonzero(np.isnan(x).any((1, 2))):
        known = np.flatnonzero(~np.isnan(x[row, :, 0]))
        if not len(known):
            raise UsageError(f"{rows.place(row)}: the series has no values. Drop its row.")
        lengths[row] = known[-1] + 1
        gaps += lengths[row] - len(known)
        interpolate(x[row, : lengths[row]])
        x[row, lengths[row] :] = 0
    if gaps:
        warn(source, f"missing values ({gaps:,}) are interpolated within their series.")
    recipe = dataclasses.replace(recipe, origin=stored_origin(origin))
    return Examples(x[:, : lengths.max()], lengths, 1, False, None, source, recipe)


def _times_of_recordings(rows: Rows, roles: Roles, like: Recipe, runs: np.ndarray) -> np.ndarray:
    """[rows]. Each file may write its times in its own way, or have none."""
    column, times = rows.frame[[roles.time]], np.zeros(len(runs))
    for part in np.split(np.arange(len(runs)), np.flatnonzero(np.diff(series.numbered(len(runs), rows.files))) + 1):
        own = dataclasses.replace(rows, frame=column.iloc[part].infer_objects())
        if own.frame[roles.time].replace("", None).notna().any():
            times[part] = _times(own, roles, like, runs[part], optional=False)
    return times


def _times(rows: Rows, roles: Roles, like: Recipe, example: np.ndarray | None, *, optional: bool) -> np.ndarray | None:
    """[rows]: the times that order a long table's steps, or else the examples. None if there are none."""
    if roles.time is None:
        return None
    name, column = rows.names[roles.time], rows.frame[roles.time]
    cells = read_cells(column, name, rows.table.marks[roles.time], like.missing)
    readings = read_times(cells)
    if optional and (len(readings) != 1 or np.isnan(readings[0]).any()):
        return None
    fix = "Write the times as numbers or as 2024-01-31 23:59:59"
    fix += "." if rows.later else f", or give --task.ignore {shlex.quote(name)}."
    if like.recordings:  # a row without a time follows the one before it
        readings = [pd.Series(times).ffill().bfill().to_numpy() for times in readings]
    if not readings:
        row = next((row for row, code in enumerate(cells.codes) if code >= 0 and not is_time(cells.words[code])), 0)
        raise UsageError(f"{rows.place(row)}: {column.iloc[row]!r:.40} is no time of one kind with the others. {fix}")
    if (empty := np.isnan(readings[0])).all() or (empty.any() and example is not None):
        raise UsageError(f"{rows.place(empty.argmax())}: the time in the column {name!r} is missing. {fix}")
    # A row without a time stays in the training set.
    readings = [np.where(empty, np.nanmin(times), times) for times in readings]
    runs = np.zeros(len(empty), int) if example is None else example
    orders = [np.lexsort((times, runs)) for times in readings]
    if all(np.array_equal(order, orders[0]) for order in orders):
        return readings[0]
    in_order = [times for times in readings if leaks.is_sorted(np.where(empty, np.nan, times), runs)]
    if not in_order:
        word = cells.words[0]
        raise UsageError(f"{rows.table.source}: in dates such as {word!r}, the day or the month may come first. {fix}")
    return in_order[0]
