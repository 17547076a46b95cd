"""Finds the columns of a training table that would make its test score too good.

Row numbers, subjects and times are told by their names and their values, and stop being inputs. A column that
settles the label may be a leak or an honest input. Only the user knows, so the table is refused until they say.
"""

import itertools
import re
import shlex
from collections.abc import Sequence

import numpy as np
import pandas as pd

from neuroevo.base.errors import UsageError
from neuroevo.data.cells import TRUTH, Cells, is_date, read_times
from neuroevo.data.examples import warn

FEWEST = 10  # rows, below which the order of values may well be chance
ENOUGH = 20  # rows, below which a match with the label may well be chance
SAMPLE = 2000  # rows, which clear most columns before the whole of them is looked at
CLOSE, EXACT = 0.995, 0.99999  # shares of a column's variance that the label explains
DRIFT = 0.9  # the correlation of a column with the time, from which it is a clock

IDS = {"id", "uid", "uuid", "guid", "identifier"}
COUNTERS = {"index", "idx", "row", "rownames", "no", "nr", "num", "number", "serial", "key", "record", "obs", "case"}
PERSONS = {"subject", "subj", "participant", "patient", "person", "user", "speaker", "volunteer", "individual", "pid"}
PERSONS |= {"writer", "student", "customer", "client", "donor", "proband", "animal", "mouse", "rat", "who"}
OCCASIONS = {"session", "recording", "trial", "name", "group"}  # these may also name a condition
TIMES = {"time", "t", "timestamp", "stamp", "ts", "date", "datetime", "datum", "zeit", "day", "week", "month", "year"}
TIMES |= {"step", "timestep", "frame", "epoch", "elapsed", "seconds"}
TIME_UNITS = {"s", "sec", "ms", "us", "ns", "min", "minutes", "h", "hours", "days", "utc", "unix", "index", "of", "in"}


def name_parts(name: str) -> set[str]:
    """The words of a name such as PassengerId, subject# or time_ms."""
    return set(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold()))


def subject_rank(name: str) -> int:
    """How surely a name is that of a column of subjects.

    3 is for persons, 2 for plain ids, 1 for sessions and the ids of other things, such as device_id, and 0 for not.
    """
    parts = name_parts(name)
    stem = "".join(parts - IDS - COUNTERS - {"name", "code"}).removesuffix("id")
    if parts & PERSONS == {stem} or stem in PERSONS or parts in ({"pid"}, {"sid"}):
        return 3
    if parts & IDS and (not stem or stem in OCCASIONS):
        return 2
    return int(stem in OCCASIONS or parts == {"name"} or bool(parts & IDS))


def names_subjects(cells: Cells, examples: np.ndarray | None, y: np.ndarray | None) -> bool:
    """Whether a column is named like one of subjects, and its values repeat. `examples` [rows] is for a long table."""
    rank = subject_rank(cells.name)
    if not rank or not _is_whole(cells):
        return False
    count = _count(cells.keys)
    answers = {word.casefold() for word in cells.words} or set(np.unique(cells.numbers).tolist())
    if answers <= {"yes", "no", "y", "n", *TRUTH.values()}:  # "student" may ask whether somebody is one
        return False
    if rank == 1 and y is not None and y.ndim == 1 and count == _count(y) and settles(cells.keys, pd.factorize(y)[0]):
        return False  # such as activity_id beside the label activity
    if rank < 3 and examples is not None and not settles(examples, cells.keys):
        return False
    return (2 if rank > 1 else 5) <= count <= len(cells.values) / (1 if rank > 1 else 2)


def is_index(cells: Cells) -> bool:
    """Whether a column has different whole numbers, as the index that pandas and R write."""
    return len(cells.numbers) > 1 and _is_whole(cells) and _all_differ(cells.numbers)


def is_time(cells: Cells, groups: np.ndarray | None) -> bool:
    """Whether a column says when its rows were recorded. A sorted measurement does not."""
    named = is_named_as_time(cells.name)
    if len(cells.values) < FEWEST or not (cells.words or named or _is_clock(cells.values[:SAMPLE])):
        return False
    for times in read_times(cells):
        if _count(times) < 3:
            continue
        if named and (cells.words or _is_clock(times)) and np.nanmax(times) > 10**6:  # dates, in any order
            return True
        if is_sorted(times) or (groups is not None and _count(times) >= FEWEST and is_sorted(times, groups)):
            return True
    return False


def is_named_as_time(name: str) -> bool:
    parts = name_parts(name)
    return bool(parts & TIMES) and parts <= TIMES | TIME_UNITS


def counts_steps(cells: Cells, recordings: np.ndarray) -> bool:
    """Whether a column rises through its recordings, as a counter or a clock does that may start again."""
    if cells.words or len(cells.values) < FEWEST:
        return False
    steps = np.sign(np.nan_to_num(np.diff(cells.values))) * (np.diff(recordings) == 0)
    if is_named_as_time(cells.name) or name_parts(cells.name) <= COUNTERS | {"sample", "packet", "counter", "seq"}:
        return bool(np.abs(np.bincount(recordings[1:], steps)).sum() > max(FEWEST, 0.8 * np.abs(steps).sum()))
    return bool((steps > 0).sum() > 0.99 * (np.diff(recordings) == 0).sum())


def drifts(cells: Cells, recordings: np.ndarray, y: np.ndarray | None) -> bool:
    """Whether a column follows the time, as a battery's charge does, in recordings that go through several classes."""
    if cells.words or y is None or y.ndim > 1 or _as_targets(y) is not None:
        return False
    rows = pd.DataFrame({"value": cells.values, "label": pd.factorize(y)[0]})
    each = [part for _, part in itertools.islice(rows.groupby(recordings), FEWEST)]
    if not 2 <= np.median([np.count_nonzero(np.diff(part["label"])) for part in each]) < len(each[0]) / FEWEST:
        return False

    def trend(part: pd.DataFrame) -> float:
        """An honest signal may rise from class to class too. But it does so in jumps, where the label changes."""
        moves = part["value"].ffill().diff()[part["label"].diff() == 0].sum()
        is_steady = abs(moves) > (part["value"].max() - part["value"].min()) / 2
        return part["value"].corr(part.index.to_series()) if is_steady else 0.0

    return bool(abs(np.median(list(map(trend, each)))) > DRIFT)


def _is_clock(values: np.ndarray) -> bool:
    """Whether the values are all Unix times of this century, in seconds or finer, or all dates such as 20240131."""
    low, high = np.fmin.reduce(values), np.fmax.reduce(values)
    if any(0.95e9 * unit < low and high < 2.5e9 * unit for unit in (1, 1e3, 1e6, 1e9)):
        return True
    return bool(low > 19e6 and high < 21e6 and not (values % 1 > 0).any() and not (values % 10000 > 1231).any())


def is_sorted(values: np.ndarray, runs: np.ndarray | None = None) -> bool:
    """Whether the values never fall or never rise; with `runs`, among the rows that have the same one."""
    known = pd.Series(values).dropna()
    steps = known.diff() if runs is None else known.groupby(runs[known.index]).diff()
    return bool((steps > 0).any() != (steps < 0).any())


def is_row_number(cells: Cells, y: np.ndarray | None, *, by_name_only: bool = False) -> bool:
    """Whether a column only tells the rows apart: an id by its name, or whole numbers that count the rows."""
    parts, rows = name_parts(cells.name), len(cells.values)
    if not _is_whole(cells):
        return False
    if subject_rank(cells.name) > 1:  # if any value repeats, it names subjects
        return rows > 1 and _all_differ(cells.keys[~np.isnan(cells.keys)]) and not np.isnan(cells.keys).all()
    if parts & IDS:
        return rows >= FEWEST and _count(cells.keys) > rows / 2
    if cells.words or rows < FEWEST or parts == {"x"} or not _all_differ(cells.values):
        return False
    if parts <= COUNTERS | {"sample"} or (parts & COUNTERS and is_sorted(cells.values) and "number" not in parts):
        return True
    if by_name_only:
        return False
    low, span = cells.values.min(), np.ptp(cells.values)
    if is_time(cells, None):
        return False
    if y is None or y.ndim > 1 or _as_targets(y) is not None:  # a regression's input may well run from 20 to 80
        return low in (0, 1) and span == rows - 1
    return span < 1.5 * rows and (rows >= ENOUGH or (span == rows - 1 and is_sorted(cells.values)))


def refuse_leaks(
    suspects: Sequence[Cells], inputs: Sequence[Cells], y: np.ndarray, label: str, units: np.ndarray | None, source: str
) -> None:
    """Refuses the table if one of the `suspects` among its `inputs` settles the label.

    `units` [rows] numbers the groups or examples that stay in one split, if there are any.
    """
    classes, targets = pd.factorize(y, size_hint=SAMPLE)[0], _as_targets(y)
    labelled = np.flatnonzero(classes >= 0)
    if len(labelled) < ENOUGH:
        return
    some = labelled if len(labelled) <= SAMPLE else np.unique(np.random.RandomState(0).choice(labelled, SAMPLE))
    copies = []
    for cells in suspects:
        if targets is not None and (len(inputs) == 1 or cells.name.casefold() == "x"):
            continue  # the x of a regression
        keys = cells.keys
        if _is_copy(cells, keys, y, classes, targets, some, label, source):
            copies.append(cells.name)
        elif doubt := _doubt(cells, keys, inputs, classes, targets, some, units):
            name = shlex.quote(cells.name)
            raise UsageError(
                f"{source}: the column {cells.name!r} {doubt}. If it names subjects or sessions, give --task.group "
                f"{name}. If it is an id or is made from the label, give --task.ignore {name}. "
                f"If it is an honest input, give --task.keep {name}."
            )
    if copies:
        names = shlex.join(copies)
        raise UsageError(
            f"{source}: the label can be read off {' and '.join(map(repr, copies))}, so a score would mean nothing. "
            f"Give --task.ignore {names}, or --task.keep {names} if that is known when you predict."
        )


def _is_copy(
    cells: Cells,
    keys: np.ndarray,
    y: np.ndarray,
    classes: np.ndarray,
    targets: np.ndarray | None,
    some: np.ndarray,
    label: str,
    source: str,
) -> bool:
    """Whether a column is the label again: in other words, in other units, or with a little noise."""
    some = some[~np.isnan(keys[some])]
    values, own = keys[some].astype(np.float64), classes[some]
    if len(some) < ENOUGH or np.ptp(values) == 0 or np.ptp(own) == 0:
        return False
    if targets is not None:
        explained = 0.0 if cells.words else np.corrcoef(values, targets[some])[0, 1] ** 2
        if not cells.words and _count(values) >= FEWEST and is_sorted(values[np.lexsort((values, targets[some]))]):
            return True  # such as its logarithm
    elif _count(own) > len(own) / 4:
        return False
    elif cells.words:
        return settles(values, own) and settles(own, values) and settles(keys, classes)
    else:
        explained = (np.bincount(own, values)[own] / np.bincount(own)[own]).var() / values.var()
    if explained <= CLOSE:
        return False
    gaps = values - pd.to_numeric(y[some], errors="coerce")
    if explained > EXACT or np.abs(gaps).mean() < 0.1 * values.std() or name_parts(label) & name_parts(cells.name):
        return True
    warn(source, f"the column {cells.name!r} alone nearly settles the label. If it is made from the label, ignore it.")
    return False


def _doubt(
    cells: Cells,
    keys: np.ndarray,
    inputs: Sequence[Cells],
    classes: np.ndarray,
    targets: np.ndarray | None,
    some: np.ndarray,
    units: np.ndarray | None,
) -> str | None:
    """Why a column looks like an id or like subjects, although its name does not say so."""
    if len(inputs) == 1 or (len(cells.words) > FEWEST and is_date(cells.words[0])):  # so many dates are no input
        return None
    if not cells.words and _is_whole(cells) and _all_differ(keys):
        sorted_labels = _in_blocks(classes) if targets is None else is_sorted(targets)
        return "runs in step with the sorted labels, as an id would" if sorted_labels and is_sorted(keys) else None
    codes = len(cells.words) >= 5 and all(re.fullmatch(r"\D+\d+", word) for word in cells.words[:SAMPLE])
    if codes and units is None and len(cells.words) <= len(keys) / 2:
        prefixes = {word.rstrip("0123456789").strip(" _-").casefold() for word in cells.words}
        if _in_blocks(keys) or prefixes <= PERSONS | IDS | {"s", "p", "sub"}:
            return f"has codes such as {cells.words[0]!r}, each in several rows"
    if _all_differ(keys[some]) or not settles(keys[some], classes[some]) or not settles(keys, classes):
        return None
    known = ~np.isnan(keys) & (classes >= 0)
    # Rows that repeat, and the rows of one group, are no further evidence.
    others = [other.keys for other in inputs] if units is None else [keys, units]
    evidence = np.count_nonzero(~pd.DataFrame(dict(enumerate(others)), copy=False)[known].duplicated())
    if evidence < max(ENOUGH, 3 * _count(keys)) or _count(classes[known]) < 2:
        return None
    if not cells.words:  # a measurement may settle the label too: by thresholds, or as a formula's input
        honest = targets is not None or _in_blocks(classes[known][np.argsort(keys[known], kind="stable")])
        counts_blocks = _is_whole(cells) and _in_blocks(keys) and name_parts(cells.name) != {"x"}
        if honest and not counts_blocks:
            return None
    return "settles the label: rows with the same value always have the same one"


def _as_targets(y: np.ndarray) -> np.ndarray | None:
    """y as numbers, if it looks like a regression's targets and not like classes."""
    values = pd.to_numeric(pd.Series(pd.factorize(y, size_hint=SAMPLE)[1]), errors="coerce")
    if values.hasnans or not (len(values) > 20 or (len(values) > 5 and (values % 1).any())):
        return None
    return pd.to_numeric(y).astype(np.float64)


def _count(values: np.ndarray) -> int:
    """Of the different values that are not missing."""
    return int(pd.notna(pd.unique(values)).sum())


def _is_whole(cells: Cells) -> bool:
    """Whether a column has only words and whole numbers."""
    return not any((values % 1 > 0).any() for values in (cells.values[:100], cells.values))


def _all_differ(values: np.ndarray) -> bool:
    return all(_count(part) == len(part) for part in (values[:SAMPLE], values))


def _in_blocks(values: np.ndarray) -> bool:
    """Whether equal values stand together."""
    return int(np.count_nonzero(np.diff(values))) < _count(values)


def settles(keys: np.ndarray, values: np.ndarray) -> bool:
    """Whether rows with the same key always have the same value. A value of -1 is a missing label."""
    known = ~np.isnan(keys) & (values != -1)
    index, different = pd.factorize(keys[known])
    last = np.empty(len(different), values.dtype)
    last[index] = values[known]
    return bool((last[index] == values[known]).all())
