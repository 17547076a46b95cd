"""Ridge and logistic regression: for a data set's linear baseline, to fit a readout, and to judge neurons.

Both work along the principal axes of the features. There, trying another penalty costs almost nothing.
"""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

PENALTIES = np.logspace(-4, 1.5, 12)  # for each feature of unit variance
LOGISTIC_SHARE = 0.15  # of ridge's best penalty: logits are larger than the 0 and 1 that ridge fits
ITERATIONS = 100
# Features that were chosen on these rows seem better on them than they are, and so seem to need too little penalty.
CAUTION = 10.0  # so `most_useful` multiplies it by this
DROPS = 8  # rounds in which useless features leave


class Linear(NamedTuple):
    weights: np.ndarray  # [features, outputs]
    bias: np.ndarray  # [outputs]


@contextlib.contextmanager
def on_one_thread() -> Iterator[None]:
    """For NumPy's algebra. Its threads spin while they wait, so beside other work they slow small problems down."""
    with threadpool_limits(1, "blas"):
        yield


@on_one_thread()
def fit(x: np.ndarray, y: np.ndarray, outputs: int, *, balanced: bool = False, penalty: float | None = None) -> Linear:
    """Logistic regression on class indices y `[N]`, or ridge regression on targets y `[N, outputs]`.

    Args:
        x: `[N, features]`.
        balanced: every class counts alike.
        penalty: on the squared weights. By default, the one that best predicts each row from the others.
    """
    problem = _Problem(x, y, outputs, balanced)
    is_classes = y.ndim == 1
    if penalty is None:
        penalty = problem.best_penalty() * (LOGISTIC_SHARE if is_classes else 1)
    if is_classes:
        weights, bias = _logistic(problem.along, problem.wanted, problem.weight, problem.variances, penalty)
    else:
        weights, bias = problem.products / (problem.variances + penalty), problem.mean
    weights = problem.axes @ weights
    return Linear(weights, bias - problem.centre @ weights)


def most_useful(
    x: np.ndarray, y: np.ndarray, *, outputs: int, count: int, balanced: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """The indices of the `count` features that ridge regression would miss most, and what it would lose without each.

    Features leave a few at a time, because of two that are alike, each seems useless while the other is there.
    """
    problem = _Problem(x / deviations(x), y, outputs, balanced)
    axes, kept = problem.axes.astype(float), np.arange(x.shape[1])
    normal = (axes * problem.variances.T) @ axes.T + CAUTION * problem.best_penalty() * np.eye(len(kept))
    inverse, products = np.linalg.inv(normal), axes @ problem.products
    at_once = -(-(len(kept) - count) // DROPS)
    while True:
        worth = ((inverse @ products[kept]) ** 2).sum(1) / np.diag(inverse)
        if len(kept) <= count:
            return kept, worth
        gone, left = np.split(np.argsort(worth, kind="stable"), [min(at_once, len(kept) - count)])
        across = inverse[np.ix_(gone, left)]  # the smaller problem's inverse is a Schur complement
        inverse = inverse[np.ix_(left, left)] - across.T @ np.linalg.solve(inverse[np.ix_(gone, gone)], across)
        kept = kept[left]


def deviations(x: np.ndarray) -> np.ndarray:
    """Of each feature, and a little more, so that one which hardly varies is not blown up."""
    each = x.std(0)
    return each + 0.1 * each.mean() + 1e-12


class _Problem:
    """Weighted least squares, centred, along the principal axes of the features."""

    def __init__(self, x: np.ndarray, y: np.ndarray, outputs: int, balanced: bool) -> None:
        self.wanted = (y[:, None] == np.arange(outputs) if y.ndim == 1 else y).astype(float)
        counts = self.wanted.sum(0)
        self.weight = len(y) / np.count_nonzero(counts) / counts[y, None] if balanced else np.ones((len(y), 1))
        self.centre, self.mean = (self.weight * x).mean(0), (self.weight * self.wanted).mean(0)
        x = x - self.centre
        self.variances, self.axes = _principal_axes(np.sqrt(self.weight) * x)
        self.along = x @ self.axes
        self.products = self.along.T @ (self.weight * (self.wanted - self.mean))

    def best_penalty(self) -> float:
        """The one with the least error on each row, had that row been left out. For ridge, that has a closed form."""
        rows, squares = len(self.along), self.along**2

        def left_out_error(penalty: float) -> float:
            leverage = self.weight * (squares @ (1 / (self.variances + penalty)) + 1 / rows)
            residuals = self.wanted - self.mean - self.along @ (self.products / (self.variances + penalty))
            return (self.weight * (residuals / np.maximum(1 - leverage, 1e-9)) ** 2).sum()

        return min((self.variances.sum() / rows + 1e-12) * PENALTIES, key=left_out_error)


def _principal_axes(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The sum of squares along each axis, as a column, and the axes as columns. There are no more than x has rows."""
    if len(x) < x.shape[1]:
        _, lengths, axes = np.linalg.svd(x, full_matrices=False)
        return lengths[:, None] ** 2, axes.T
    squares, axes = np.linalg.eigh(x.T @ x)
    return np.maximum(squares, 0)[:, None], axes


def _logistic(x: np.ndarray, wanted: np.ndarray, weight: np.ndarray, variances: np.ndarray, penalty: float) -> Linear:
    """Nesterov's method. Its step suits the loss's greatest curvature: half of each axis's variance (Böhning 1992)."""
    x = x.astype(np.float32)
    weights = before = np.zeros((x.shape[1], wanted.shape[1]))
    bias = bias_before = np.log((weight * wanted).mean(0) + 1e-6)
    for i in range(ITERATIONS):
        momentum = i / (i + 3)
        weights, before = weights + momentum * (weights - before), weights
        bias, bias_before = bias + momentum * (bias - bias_before), bias
        logits = x @ weights.astype(np.float32) + bias
        odds = np.exp(logits - logits.max(1, keepdims=True))
        errors = weight * (wanted - odds / odds.sum(1, keepdims=True))
        weights = weights + (x.T @ errors.astype(np.float32) - penalty * weights) / (variances / 2 + penalty)
        bias = bias + 2 * errors.mean(0)
    return Linear(weights, bias)
