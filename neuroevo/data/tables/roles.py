"""Decides what each column of a table is for."""

import re
from pathlib import Path
from typing import NamedTuple

from neuroevo.base.errors import UsageError, unknown
from neuroevo.data.labels import listing
from neuroevo.data.recipe import Recipe
from neuroevo.data.tables.cells import is_word, number, tidy
from neuroevo.data.tables.header import LABEL_NAMES
from neuroevo.data.tables.sniffing import Shape

TIME_NAMES = ("time", "t", "step", "timestep", "time_step", "timestamp", "frame", "date", "datetime")


class Roles(NamedTuple):
    """Columns, by their numbers."""

    inputs: list[int]
    label: int | None = None
    example: int | None = None
    time: int | None = None
    group: int | None = None
    series: bool = False  # a row's inputs are the steps of one channel


def assign_roles(shape: Shape, like: Recipe, path: Path) -> Roles:
    """Where `like` has columns, they are the inputs, in its order, and the file need not have labels."""
    if like.layout not in (None, "flat", "series"):
        raise UsageError(f"{path}: a table's layout is flat or series. For several channels, give a row for each step.")
    if like.columns and shape.header is None and len(shape.names) == len(like.columns) and not like.example:
        return Roles(list(range(len(shape.names))))  # the inputs alone, in their order
    index = {name.casefold(): i for i, name in enumerate(shape.names)}

    def find(role: str, wanted: str | None, *, optional: bool = False) -> int | None:
        if wanted is None:
            return None
        found = index.get(tidy(wanted).casefold(), _by_position(wanted, shape))
        if found is None and not optional:
            if shape.header is None or re.fullmatch(r"-?\d+", wanted):
                last = len(shape.names) - 1
                raise UsageError(f"{path} has no column {wanted!r} for {role}. Give 0 to {last}, first or last.")
            raise UsageError(f"{path}: {role}: {unknown('column', wanted, shape.names[:40])}")
        return found

    later = like.columns is not None
    label, group = (find(role, getattr(like, role), optional=later) for role in ("label", "group"))
    example, time = find("example", like.example), find("time", like.time)
    ignored = {find("ignore", name, optional=later) for name in like.ignore}
    if time is not None and example is None:
        raise UsageError(f"{path}: time orders the rows of an example. Name their column too, as --task.example.")
    if like.columns is not None:
        if lacking := [column.name for column in like.columns if column.name.casefold() not in index]:
            raise UsageError(
                f"{path} lacks columns of the training file: {listing(lacking)}. It has {listing(shape.names)}."
            )
        return Roles([index[column.name.casefold()] for column in like.columns], label, example, time, group)

    free = {name: i for name, i in index.items() if i not in {label, example, time, group, *ignored}}
    archive = _is_ucr(shape, path) and example is None
    if like.label is None:
        label = 0 if archive and 0 in free.values() else _usual_label(shape, free)
    if example is not None and time is None:
        time = next((free[name] for name in TIME_NAMES if name in free and free[name] != label), None)
    if label is not None and label in (example, time, group):
        raise UsageError(f"{path}: the column {shape.names[label]!r} cannot be the label and have another role too.")
    series = like.layout == "series" or (like.layout is None and archive and label == 0)
    if series and example is not None:
        raise UsageError(f"{path}: in the layout series a row is a whole example, so no column names one.")
    inputs = [i for i in free.values() if i not in (label, time)]
    if not inputs:
        raise UsageError(f"{path}: no column is left to serve as an input. The columns are {listing(shape.names)}.")
    return Roles(inputs, label, example, time, group, series)


def _by_position(wanted: str, shape: Shape) -> int | None:
    width = len(shape.names)
    position = {"first": "0", "last": "-1"}.get(wanted, wanted)
    if re.fullmatch(r"-?\d{1,9}", position) and -width <= int(position) < width:
        return int(position) % width
    return None


def _is_ucr(shape: Shape, path: Path) -> bool:
    """The UCR archive's files have no header, and in each row a whole number and then a series."""
    if shape.header is not None or not re.search(r"(?i:\.tsv)|_(TRAIN|TEST)\.", path.name):
        return False
    firsts = [number(cell, shape.marks[0]) for cell in shape.sample[0]]
    whole = all(value is not None and value.is_integer() for value in firsts)
    return whole and not any(is_word(cells[0]) for cells in shape.sample)


def _usual_label(shape: Shape, free: dict[str, int]) -> int | None:
    """The one column that is named like a label. Without a header, the only column of words, if it is at an end."""
    if shape.header is None:
        wordy = [i for i in free.values() if is_word(shape.sample[i][0])]
        return wordy[0] if wordy in ([0], [len(shape.names) - 1]) else None
    named = [name for name in LABEL_NAMES if name in free and not (name == "y" and "x" in free)]
    return free[named[0]] if len(named) == 1 else None
