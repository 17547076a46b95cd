"""What the defaults need to know of a training set, beside its shape."""

from typing import NamedTuple

import numpy as np

from neuroevo.data import Examples
from neuroevo.data.examples import within

MANY_CHANNELS = 32
MANY_DIRECTIONS = 8
SAMPLED_VALUES, SAMPLED_ROWS = 2**22, 512  # about as many as are looked at


class Traits(NamedTuple):
    labels: int  # or targets. A stretch of steps with one class counts once
    lasts: float | None  # with a class for each step, the mean steps of such a stretch
    rich_rows: bool  # an example is one step of many channels that vary in many directions, as an image's do
    one_unit: bool  # there are many channels, and they are alike enough to share a scale


def measure(train: Examples) -> Traits:
    y, many = np.asarray(train.y), train.channels >= MANY_CHANNELS
    labels, lasts = len(train), None
    if y.ndim == 2 and y.dtype.kind == "i":
        labels = _stretches(y)
        lasts = int((y >= 0).sum()) / labels
    rich_rows = many and train.x.shape[1] == 1 and _directions(_sample(train, SAMPLED_ROWS)) >= MANY_DIRECTIONS
    one_unit = many and not train.spikes and _share_a_unit(_sample(train, len(train)))
    return Traits(labels, lasts, rich_rows, one_unit)


def _stretches(y: np.ndarray) -> int:
    """Of one class in y `[N, T]`. Steps without a label end none."""
    labelled = y >= 0
    classes, examples = y[labelled], np.repeat(np.arange(len(y), dtype=np.int32), labelled.sum(1))
    return 1 + int(((classes[1:] != classes[:-1]) | (examples[1:] != examples[:-1])).sum())


def _sample(train: Examples, most: int) -> np.ndarray:
    """`[steps, C]`: the steps of at most so many examples, spread evenly over the set."""
    stride = max(-(-len(train) // most), 1 + train.x.size // SAMPLED_VALUES)
    x = train.x[::stride][within(train.lengths[::stride], train.x.shape[1])]
    return np.unpackbits(x, -1, train.channels, "little") if train.spikes else x


def _directions(x: np.ndarray) -> float:
    """The participation ratio of the channels' correlations: 1 if all move together, and up to C if none do."""
    x = x[:, x.min(0) < x.max(0)].astype(float)
    if not x.size:
        return 0.0
    z = (x - x.mean(0)) / x.std(0)
    products = z @ z.T if len(z) < z.shape[1] else z.T @ z  # both have the same eigenvalues
    return float(np.trace(products) ** 2 / (products**2).sum())


def _share_a_unit(x: np.ndarray) -> bool:
    """As pixels do: nearly all span much of one range, and the few others mostly rest at its lower end."""
    low, high = x.min(0).astype(float), x.max(0).astype(float)
    wide = high - low > (high.max() - low.min()) / 4
    narrow = (high > low) & ~wide
    resting = (x[:, narrow] == low.min()).mean(0) >= 0.8
    return bool(wide.sum() > 5 * narrow.sum() and resting.all())
