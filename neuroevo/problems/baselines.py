"""What the constant answer and a linear model score on a data set, to judge a network's score by.

Both learn from the training set alone. The linear model is logistic or ridge regression on standardised inputs, with
the penalty that scikit-learn has by default.
"""

import numpy as np

from neuroevo.data import Examples
from neuroevo.data.examples import within
from neuroevo.problems import linear

FEATURES = 1024  # at most, unless there are more channels. A longer series is averaged over stretches of steps
VALUES, FEWEST_ROWS, MOST_ROWS = 2**22, 256, 20_000  # the part of a large training set that is fitted, in a second


def scores(train: Examples, test: Examples, score: str) -> dict[str, float]:
    """`score` is accuracy, balanced_accuracy or r2."""
    steps = max(train.x.shape[1], test.x.shape[1])
    width = _rows(train, slice(1), steps)[0].shape[1]
    per_example = train.lengths.mean() if _is_stepwise(train) else 1
    fitted = max(FEWEST_ROWS, min(MOST_ROWS, VALUES // width) / per_example)
    x, y = _rows(train, slice(None, None, int(np.ceil(len(train) / fitted))), steps)
    stride = -(-len(x) // MOST_ROWS)
    x, y = x[::stride], y[::stride]
    centre, spread = x.mean(0), np.where(np.ptp(x, axis=0) > 0, x.std(0), np.inf)
    outputs = y.max() + 1 if y.ndim == 1 else y.shape[1]
    constant = np.bincount(y) if y.ndim == 1 else y.mean(0)
    penalty = 2.0 if y.ndim == 1 and outputs == 2 else 1.0  # two classes share what is one vector of weights
    weights, bias = linear.fit(
        (x - centre) / spread, y, outputs, balanced=score == "balanced_accuracy", penalty=penalty
    )

    truth, answers, block = [], [], max(1, int(VALUES // (width * per_example)))
    for first in range(0, len(test), block):
        x, y = _rows(test, slice(first, first + block), steps)
        truth.append(y)
        answers.append((x - centre) / spread @ weights + bias)
    y, guesses = np.concatenate(truth), np.concatenate(answers)
    return {"constant": _score(np.broadcast_to(constant, guesses.shape), y, score), "linear": _score(guesses, y, score)}


def _is_stepwise(examples: Examples) -> bool:
    y = np.asarray(examples.y)
    return y.ndim == (2 if y.dtype.kind == "i" else 3)


def _rows(examples: Examples, chosen: slice, steps: int) -> tuple[np.ndarray, np.ndarray]:
    """Features and y, with a row for each of the chosen examples, or for each of their steps that has a label."""
    x, y = examples.x[chosen], np.asarray(examples.y)[chosen]
    x = np.unpackbits(x, -1, examples.channels, "little") if examples.spikes else x
    if _is_stepwise(examples):
        counted = y >= 0 if y.ndim == 2 else within(examples.lengths[chosen], y.shape[1])
        return x[counted].astype(np.float32), y[counted]
    stretch = -(-steps // max(1, FEATURES // examples.channels))
    sums = np.zeros((len(x), -(-steps // stretch), examples.channels), np.float32)
    for step in range(x.shape[1]):
        sums[:, step // stretch] += x[:, step]
    return sums.reshape(len(x), -1), y


def _score(outputs: np.ndarray, y: np.ndarray, score: str) -> float:
    if score == "r2":
        variance = np.where(np.ptp(y, axis=0) > 0, y.var(0, dtype=float), 1.0)
        return float(1 - (((outputs - y) ** 2).mean(0) / variance).mean())
    return mean_recall(y, outputs.argmax(1)) if score == "balanced_accuracy" else float((outputs.argmax(1) == y).mean())


def mean_recall(label: np.ndarray, prediction: np.ndarray) -> float:
    """Balanced accuracy: the share of each class that is recognised, averaged over the classes that occur."""
    counts, correct = np.bincount(label), np.bincount(label, label == prediction)
    return float(np.mean(correct[counts > 0] / counts[counts > 0]))
