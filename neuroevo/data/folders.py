"""Makes one `Table` of a folder that has a file for each subject or trial."""

import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import pandas as pd

from neuroevo.base.errors import UsageError
from neuroevo.data.cells import tidy
from neuroevo.data.examples import warn
from neuroevo.data.labels import listing
from neuroevo.data.recipe import Recipe
from neuroevo.data.tables import Table, column_names

MOST_WARNINGS = 3  # about single files, which are likely to be all alike

Places = dict[str, int]  # a file's columns, by their names in lower case


def folder_as_table(folder: Path, files: Sequence[Path], as_table: Callable[[Path], Table], like: Recipe) -> Table:
    """The rows of all `files`. Columns are matched by name, and have the order of the first file."""
    tables: dict[str, Table] = {}
    places: dict[str, Places] = {}
    shown: Counter[frozenset[str]] = Counter()  # the bytes that have each set of columns
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        for file in files:
            name, table = file.relative_to(folder).as_posix(), as_table(file)
            places[name] = {column.casefold(): i for i, column in enumerate(column_names(table)[0])}
            tables[name] = table._replace(top=[cells[: 1 + 1000 // len(files)] for cells in table.top])
            shown[frozenset(places[name])] += file.stat().st_size
    for warning in said[:MOST_WARNINGS]:
        warnings.warn(warning.message, stacklevel=1)
    if len(said) > MOST_WARNINGS:
        warn(str(folder), f"{len(said) - MOST_WARNINGS:,} more warnings about its files are not shown.")

    usual = shown.most_common(1)[0][0]
    if strays := [name for name in tables if tables[name].header and 2 * len(usual & set(places[name])) < len(usual)]:
        warn(str(folder), f"files with other columns than the rest are skipped: {listing(strays)}.")
        places = {name: own for name, own in places.items() if name not in strays}
    model = next(name for name, own in places.items() if set(own) == usual)
    columns = list(dict.fromkeys(column for name in (model, *places) for column in places[name]))
    columns = _usable(folder, columns, usual, places, like, has_header=bool(tables[model].header))

    def read(types: Mapping[int, str], ragged: bool) -> pd.DataFrame:
        frames = []
        for name, own in places.items():
            renumbered = {own[column]: i for i, column in enumerate(columns) if column in own}
            frame = tables[name].read({old: types[new] for old, new in renumbered.items() if new in types}, ragged)
            frames.append(frame[list(renumbered)].rename(columns=renumbered))
        return pd.concat(frames, keys=list(places), names=["file"])

    def among_files(column: str) -> list[tuple[Table, int]]:
        return [(tables[name], own[column]) for name, own in places.items() if column in own]

    first, own = tables[model], places[model]
    header = [[row[own[column]] if column in own else column for column in columns] for row in first.header]
    # A file of whole numbers shows no decimal mark.
    commas = [any(table.marks[i] == "comma" for table, i in among_files(column)) for column in columns]
    top = [[cell for table, i in among_files(column) for cell in table.top[i]] for column in columns]
    marks = ["comma" if comma else "point" for comma in commas]
    return first._replace(source=str(folder), header=header, marks=marks, top=top, read=read)  # type: ignore[arg-type]


def _usable(
    folder: Path,
    columns: list[str],
    usual: frozenset[str],
    places: dict[str, Places],
    like: Recipe,
    *,
    has_header: bool,
) -> list[str]:
    """Refuses a file that lacks one of the `usual` inputs. Leaves out the other columns that only some files have."""
    asked = [like.label, like.group, like.example, *(column.name for column in like.columns or ())]
    wanted, ignored = ({tidy(name).casefold() for name in names if name} for names in (asked, like.ignore))
    named = {column for column in columns if not (has_header and column.isdigit())}  # unlike the index of pandas
    needed = {tidy(column.name).casefold() for column in like.columns} if like.columns else (usual & named) | wanted
    for name, own in places.items():
        if lacking := needed.intersection(columns) - ignored - set(own):
            hint = " Add them, or leave them out with --task.ignore." * (like.columns is None)
            raise UsageError(f"{folder / name} lacks columns that other files there have: {listing(lacking)}.{hint}")
    partial = {column for column in columns if any(column not in own for own in places.values())} - wanted - ignored
    if partial & named and like.columns is None:
        warn(str(folder), f"columns that only some files have are no inputs: {listing(partial & named)}.")
    return [column for column in columns if column not in partial]
