"""Long tables, which have a row for each step, and a column that names the example."""

from typing import NamedTuple

import numpy as np

from neuroevo.base.errors import UsageError
from neuroevo.data.examples import number_as_they_appear, within


class Steps(NamedTuple):
    """Where a table's rows go in x [N, T, C]."""

    lengths: np.ndarray  # int32 [N]
    places: np.ndarray | None  # for each row, example * T + step. None if each row is an example

    def first_rows(self) -> np.ndarray:
        """[N]: the row of each example's first step."""
        assert self.places is not None
        rows = np.flatnonzero(self.places % self.lengths.max() == 0)
        return rows[np.argsort(self.places[rows])]


def arrange_steps(names: np.ndarray, groups: np.ndarray | None, times: np.ndarray | None, source: str) -> Steps:
    """Examples come in the order of their first rows. A name may be used again in another group."""
    example = number_as_they_appear(names if groups is None else zip(groups, names, strict=True))
    order = np.argsort(example, kind="stable") if times is None else np.lexsort((times, example))
    lengths = np.bincount(example).astype(np.int32)
    if times is not None and (twice := (np.diff(times[order]) == 0) & (np.diff(example[order]) == 0)).any():
        raise UsageError(
            f"{source}: the example {names[order[twice.argmax()]]!r} has two rows with one time. If names repeat "
            "between subjects, give --task.group. To keep the rows' order, leave the time out with --task.ignore."
        )
    places = np.empty(len(names), np.int64)
    # Sorted rows fill each example's steps in turn, and then skip its padding.
    padding = lengths.max() - lengths.astype(np.int64)
    places[order] = np.arange(len(names)) + np.repeat(np.cumsum(padding) - padding, lengths)
    return Steps(lengths, places)


def labels_of_steps(labels: np.ndarray, steps: Steps) -> np.ndarray:
    """[N] if no example's rows have two different labels, and otherwise [N, T, 1]."""
    count, longest = len(steps.lengths), int(steps.lengths.max())
    y = np.full(count * longest, None if labels.dtype == object else np.nan, labels.dtype)
    y[steps.places] = labels
    y = y.reshape(count, longest)
    known = within(steps.lengths, longest) & (np.not_equal(y, np.array(None)) if y.dtype == object else ~np.isnan(y))
    first = y[np.arange(count), known.argmax(1)]
    return y[..., None] if (known & (y != first[:, None])).any() else first
