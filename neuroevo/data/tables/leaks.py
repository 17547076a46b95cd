"""Warns of columns that would make a score mean nothing."""

import numpy as np

from neuroevo.data.examples import Examples, warn

SAMPLE = 5000  # rows that are looked at, or fewer of a wide table
FEWEST = 10  # rows from which anything can be told
EXPLAINED = 0.995  # the share of variance above which a column is a copy of the label
MEND = "Leave it out with --task.ignore, unless it is known when you predict."


def warn_of_leaks(examples: Examples) -> None:
    """Looks at each example's first step. Where that is not its only one, at columns that never change."""
    if examples.y is None or len(examples) < FEWEST:
        return
    rng, size = np.random.RandomState(0), max(500, min(SAMPLE, 2**19 // examples.channels))
    rows = np.arange(len(examples)) if len(examples) <= size else np.unique(rng.randint(len(examples), size=size))
    x, y, long = examples.x[rows, 0], examples.y[rows], examples.x.shape[1] > 1
    steady = (x == examples.x[rows, examples.lengths[rows] - 1]).all(0)
    if y.ndim == 3:  # a label for each step, so each step is a row
        steps = rng.randint(examples.lengths[rows], size=(max(1, size // len(rows)), len(rows)))
        x, y = examples.x[rows, steps].reshape(-1, examples.channels), examples.y[rows, steps].ravel()
    labelled = np.array([label is not None and label == label for label in y.tolist()])
    x, y = x[labelled], y[labelled]
    if len(y) < FEWEST:
        return
    classes = np.unique(y.astype(str), return_inverse=True)[1]
    targets = None if any(isinstance(label, str) for label in y) else y.astype(float)
    first = 0
    for column in examples.recipe.columns or ():
        channels = slice(first, first + len(column.channels))
        first = channels.stop
        if long and examples.y.ndim == 1 and not steady[channels].all():
            continue
        if column.categories is not None:
            leaks = _names_the_class(x[:, channels] @ np.arange(1, len(column.categories) + 1), classes)
        elif not long and _is_count(x[:, channels.start]) and numbers_the_rows(examples.x[:, 0, channels.start]):
            warn(examples.source, f"the column {column.name!r} numbers the rows. Leave it out with --task.ignore.")
            continue
        else:
            leaks = _copies_the_label(x[:, channels.start].astype(float), classes, targets)
        if leaks:
            warn(examples.source, f"the column {column.name!r} gives the label away. {MEND}")


def _is_count(values: np.ndarray) -> bool:
    return bool((values % 0.5 == 0).all()) and len(np.unique(values)) == len(values)  # an origin may end in a half


def numbers_the_rows(values: np.ndarray, *, shuffled: bool = False) -> bool:
    """Whole numbers, all different, that rise or leave few out. With `shuffled`, any different ones will do."""
    if len(values) < 2 or not _is_count(values) or (np.diff(values) % 1).any():
        return False
    return shuffled or bool((np.diff(values) > 0).all() or np.ptp(values) < 1.5 * len(values))


def _names_the_class(values: np.ndarray, classes: np.ndarray) -> bool:
    """Whether each value goes with one class, although values repeat."""
    distinct, index = np.unique(values, return_inverse=True)
    if not 1 < len(distinct) <= len(values) / 4 or classes.min() == classes.max():
        return False
    return len(np.unique(index * (classes.max() + 1) + classes)) == len(distinct)


def _copies_the_label(values: np.ndarray, classes: np.ndarray, targets: np.ndarray | None) -> bool:
    known = ~np.isnan(values)
    values, classes = values[known], classes[known]
    if len(values) < FEWEST or values.var() == 0:
        return False
    if targets is not None and targets[known].var() > 0 and np.corrcoef(values, targets[known])[0, 1] ** 2 > EXPLAINED:
        return True
    sizes = np.bincount(classes)
    if np.count_nonzero(sizes) > len(values) / 4:
        return False
    means = np.bincount(classes, values) / np.maximum(sizes, 1)
    return bool(means[classes].var() > EXPLAINED * values.var()) or _names_the_class(values, classes)
