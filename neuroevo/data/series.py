"""Makes examples of a table whose rows are steps: whole series, or windows that are cut from recordings."""

import dataclasses
import hashlib
import re
from collections.abc import Mapping
from pathlib import PurePath

import numpy as np
import pandas as pd

from neuroevo.base.errors import UsageError
from neuroevo.data.examples import BLOCKS, Examples, interpolate, padded_shape, warn
from neuroevo.data.labels import from_text, listing
from neuroevo.data.leaks import PERSONS

Names = Mapping[str, np.ndarray]  # [rows] each: the "file", "group" and "example" of a row, as far as there are any

LONGEST_TRIAL, FEWEST_TRIALS = 500, 20  # steps and recordings, for each of them to be one example by default
LONGEST_WINDOW = 64  # steps, by default
SHORTEST_CLASS = 8  # steps. Labels that change more often are a regression's targets
OTHER_RATE = 1.5  # times as fast or as slow, from where recordings do not go together
PERSON = re.compile(rf"(?<![a-z])(?:p|sub|{'|'.join(sorted(PERSONS))})[ _-]?\d+")  # in a path, such as p03
PAUSE = 5  # times the longest usual interval between two rows


def labels_of_files(files: np.ndarray, part: str) -> np.ndarray | None:
    """[rows]: the name of each row's "folder", or that of its "file" without a number, as in walk_03.csv."""
    codes, paths = pd.factorize(files)
    names = [PurePath(path).parent.name if part == "folder" else PurePath(path).name for path in paths]
    if part == "file":
        names = [re.sub(r"([\s._-]+\(?\d.*|\.\w+(\.gz)?)$", "", name) for name in names]
    return from_text(names)[codes] if any(names) else None


def from_long_table(rows: Examples, names: Names, times: np.ndarray | None) -> Examples:
    """`rows` has an example of one step for each row. Examples come in the order of their first rows."""
    example = numbered(len(rows), *names.values())
    order = np.argsort(example, kind="stable") if times is None else np.lexsort((times, example))
    if times is not None and (twice := (np.diff(times[order]) == 0) & (np.diff(example[order]) == 0)).any():
        raise UsageError(
            f"{rows.source}: the example {names['example'][order[twice.argmax()]]!r} has two rows with one time. If "
            "names repeat between subjects, give --task.group. To keep the rows' order, leave the time out with "
            "--task.ignore."
        )
    return _whole(rows.take(order), example[order], {key: values[order] for key, values in names.items()})


def _whole(rows: Examples, example: np.ndarray, names: Names) -> Examples:
    """Each series is an example. The rows are in order, and `example` numbers their series."""
    lengths = np.bincount(example).astype(np.int32)
    firsts = np.cumsum(lengths) - lengths
    _bridge_gaps(rows, firsts)
    at = example, np.arange(len(example)) - firsts[example]
    x = np.zeros(padded_shape(lengths, rows.channels, 4, rows.source), np.float32)
    x[at] = rows.x[:, 0]
    y = None
    if rows.y is not None:  # [N] if no example has two different labels, and otherwise [N, T, 1]
        steps = np.full(x.shape[:2], None if rows.y.dtype == object else np.nan, rows.y.dtype)
        steps[at] = rows.y
        known = pd.notna(steps)
        first = steps[np.arange(len(steps)), known.argmax(1)]
        y = steps[..., None] if (known & (steps != first[:, None])).any() else first
    where = _records({key: values[firsts] for key, values in names.items()})
    return dataclasses.replace(rows.take(firsts), x=x, lengths=lengths, y=y, where=where)


def from_recordings(
    rows: Examples, names: Names, times: np.ndarray | None, clock: Names, *, later: bool, grouped: bool
) -> Examples:
    """Windows, or whole recordings if those are many short trials with one label each.

    Args:
        rows: an example of one step for each row.
        clock: if there are `times`, the "time" of each row as its file has it.
        later: whether they follow a training set, whose recipe has settled the window.
        grouped: whether the groups of `rows` must be used, however few they are.
    """
    files = numbered(len(rows), names.get("file"))
    recording = numbered(len(rows), *names.values())
    order = _in_order(recording, times)
    start = order - np.unique(files, return_index=True)[1][files[order]]  # a row's number in its file
    rows, files, recording = rows.take(order), files[order], recording[order]
    names = {key: values[order] for key, values in names.items()}
    labels = np.zeros(len(rows), int) if rows.y is None else pd.factorize(rows.y)[0]
    lasting = np.median(_run_lengths(recording, labels))
    classes = labels if lasting >= SHORTEST_CLASS else np.zeros_like(labels)
    window = rows.recipe.window or (None if later else _default_window(rows.source, recording, labels, classes))

    by_paths = _by_paths(names["file"]) if "file" in names and rows.recipe.group != "file" else []
    subjects = [] if rows.groups is None else [pd.factorize(rows.groups)[0]]
    candidates = [*subjects, *by_paths, files, recording]  # for groups, the largest first
    units = next((each for each in candidates if (grouped and subjects) or _are_enough(each, classes)), None)
    few = units is None
    units = next((each for each in candidates if each.max() >= 2), files) if units is None else units
    if not (later or few) and any(units is each for each in by_paths) and units.max() < files.max():
        together = listing(pd.unique(names["file"][units == 0]))
        undo = "If they are unrelated, give --task.group file."
        warn(rows.source, f"files such as {together} count as one subject, and stay in one split. {undo}")
    if times is not None:
        rows = _with_interval(rows, times[order], files, names.get("file"), later=later)
    if not any(units is each for each in subjects):
        rows = dataclasses.replace(rows, groups=_named_by_content(rows.x, units))
    if window is None:
        return _whole(dataclasses.replace(rows, groups=None) if few else rows, recording, names)

    stride = rows.recipe.stride or window
    firsts = _unbroken(recording, None if times is None else times[order], rows.source)
    _bridge_gaps(rows, firsts)
    ends = np.append(firsts[1:], len(rows))
    starts = np.concatenate([np.arange(a, b - window + 1, stride) for a, b in zip(firsts, ends, strict=True)])
    if not len(starts):
        hint = " Give a shorter --task.window." * (not later)
        raise UsageError(f"{rows.source}: a window has {window:,} steps, and no recording is that long.{hint}")
    if "file" in names and (short := set(names["file"][firsts]) - set(names["file"][starts])):
        warn(rows.source, f"files that are shorter than a window of {window:,} steps are left out: {listing(short)}.")
    lengths = np.full(len(starts), window, np.int32)
    padded_shape(lengths, rows.channels, 4, rows.source)

    def in_windows(values: np.ndarray) -> np.ndarray:
        return np.moveaxis(np.lib.stride_tricks.sliding_window_view(values, window, 0), -1, 1)[starts]

    block = in_windows(_blocks(numbered(len(rows), files, *subjects, classes))) if few else None
    changes = np.cumsum(np.diff(labels, prepend=0) != 0)
    where = {key: values[starts] for key, values in {**names, "start": start}.items()}
    return dataclasses.replace(
        rows.take(starts + window - 1),  # a window's label or target is that of its last step
        x=np.ascontiguousarray(in_windows(rows.x[:, 0])),
        lengths=lengths,
        recipe=dataclasses.replace(rows.recipe, window=window, stride=stride),
        where=_records(where | {key: values[order[starts]] for key, values in clock.items()}),
        mixed=changes[starts] != changes[starts + window - 1],
        blocks=None if block is None else np.stack([block.min(1), block.max(1)], 1),
    )


def _default_window(source: str, recording: np.ndarray, labels: np.ndarray, classes: np.ndarray) -> int | None:
    """None for trials. A recording whose label changes is never one example: a network would learn their order."""
    lengths = np.bincount(recording)
    one_label = len(_run_lengths(recording[labels >= 0], labels[labels >= 0])) <= len(lengths)
    if one_label and len(lengths) >= FEWEST_TRIALS and np.median(lengths) <= LONGEST_TRIAL:
        warn(source, "each recording has one label, and is one example. To cut them, give --task.window STEPS.")
        return None
    window = int(np.clip(np.median(_run_lengths(recording, classes)) // 4, 2, LONGEST_WINDOW))
    warn(source, f"the recordings are cut into windows of {window} steps. --task.window STEPS gives another length.")
    return window


def _in_order(recording: np.ndarray, times: np.ndarray | None) -> np.ndarray:
    """The rows of each recording in turn. They are sorted by time only if it often falls: a clock may restart."""
    order = np.argsort(recording, kind="stable")
    if times is None:
        return order
    falls = np.diff(times[order], prepend=-np.inf) < 0
    unsorted = np.bincount(recording[order], falls) > np.bincount(recording) / 4
    return np.lexsort((np.where(unsorted[recording], times, 0), recording)) if unsorted.any() else order


def _unbroken(recording: np.ndarray, times: np.ndarray | None, source: str) -> np.ndarray:
    """The first row of each stretch that was recorded without a pause."""
    breaks = np.diff(recording) != 0
    if times is not None:
        steps = pd.Series(np.where(breaks, np.nan, np.diff(times)))
        usual = steps.where(steps > 0).groupby(recording[1:]).transform("quantile", 0.95)
        pauses = ((steps < 0) | (steps > PAUSE * usual)).to_numpy()
        if pauses.any():
            warn(source, f"the time jumps between some rows ({pauses.sum():,}), and no window spans such a pause.")
        breaks |= pauses
    return np.flatnonzero(np.append(True, breaks))


def _bridge_gaps(rows: Examples, firsts: np.ndarray) -> None:
    if np.isnan(rows.x.min()):
        for series in np.split(rows.x[:, 0], firsts[1:]):
            interpolate(series)


def _are_enough(units: np.ndarray, classes: np.ndarray) -> bool:
    """Whether the usual class is in three of these files or subjects, and so can be in each split."""
    known = classes >= 0
    return bool(pd.Series(units[known]).groupby(classes[known]).nunique().median() >= 3)


def _by_paths(files: np.ndarray) -> list[np.ndarray]:
    """[rows] each: the ways in which the paths may name subjects, the likeliest first."""
    codes, paths = pd.factorize(files)
    persons = [PERSON.search(path.casefold()) for path in paths]
    ways = [[found[0] for found in persons if found]] if all(persons) else []
    if any("/" in path for path in paths):
        ways.append([path.partition("/")[0] for path in paths])
    # The parts of names such as anna_2.csv: words first, since numbers more often count the trials.
    parts = zip(*(re.split(r"[\s._-]+", PurePath(path).stem.casefold()) for path in paths), strict=False)
    repeating = [list(part) for part in parts if 2 * len(set(part)) <= len(paths)]
    ways += sorted(repeating, key=lambda part: not "".join(part).isalpha())
    return [pd.factorize(pd.Index(way))[0][codes] for way in ways]


def _with_interval(
    rows: Examples, times: np.ndarray, files: np.ndarray, paths: np.ndarray | None, *, later: bool
) -> Examples:
    """A network counts in steps, so it is right only at the rate at which it has learnt."""
    steps = pd.Series(np.where(np.diff(files) == 0, np.diff(times), np.nan))
    steps = steps.where(steps >= 0)
    # Means, without the pauses: a coarse clock may give one time to several rows.
    each = steps.where(steps <= PAUSE * steps[steps > 0].median()).groupby(files[1:]).mean()
    each = each[each > 0]
    if each.empty or (usual := rows.recipe.interval if later else float(each.median())) is None:
        return rows
    if len(others := each[np.maximum(each / usual, usual / each) > OTHER_RATE]):
        name = "" if paths is None else f" in {paths[files == others.index[0]][0]!r}"
        found = f"rows are {others.iloc[0]:.3g} apart in time{name}, but {usual:.3g} in most of the training set."
        if later:
            raise UsageError(f"{rows.source}: {found} Resample it to that rate, and write its times in the same unit.")
        warn(rows.source, f"{found} A network learns best from recordings of one rate.")
    return dataclasses.replace(rows, recipe=dataclasses.replace(rows.recipe, interval=usual))


def _named_by_content(x: np.ndarray, units: np.ndarray) -> np.ndarray:
    """uint64 [rows]: a name for each row's unit. Two folders may both have a 1.csv, and a copy may have any name."""
    parts = np.split(np.argsort(units, kind="stable"), np.cumsum(np.bincount(units))[:-1])
    digests = b"".join(hashlib.blake2b(x[part].tobytes(), digest_size=8).digest() for part in parts)
    return np.frombuffer(digests, "<u8")[units]


def _blocks(strata: np.ndarray) -> np.ndarray:
    """[rows]: divides the rows of each stratum, in their order, into `BLOCKS` equal parts."""
    rank = pd.Series(strata).groupby(strata).cumcount().to_numpy()
    return (rank * BLOCKS // np.bincount(strata)[strata]).astype(np.int8)


def numbered(rows: int, *columns: np.ndarray | None) -> np.ndarray:
    """[rows]: 0 for the rows that equal the first in all columns, 1 for the next different ones, and so on."""
    numbers = np.zeros(rows, np.int64)
    for column in columns:
        if column is not None:
            numbers = pd.factorize(numbers * rows + pd.factorize(column)[0])[0]
    return numbers


def _run_lengths(recording: np.ndarray, labels: np.ndarray) -> np.ndarray:
    changes = (np.diff(recording) != 0) | (np.diff(labels) != 0)
    return np.diff(np.flatnonzero(changes), prepend=-1, append=len(labels) - 1)


def _records(columns: Names) -> np.ndarray | None:
    if not columns:
        return None
    return np.rec.fromarrays(list(columns.values()), names=list(columns))  # type: ignore[call-overload]
