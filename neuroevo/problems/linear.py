"""Ridge and logistic regression, for the linear baseline of a data set and for fitting a network's readout.

Both work along the principal axes of the features. There, trying another penalty costs almost nothing.
"""

from typing import NamedTuple

import numpy as np

PENALTIES = np.logspace(-4, 1.5, 12)  # for each feature of unit variance
LOGISTIC_SHARE = 0.15  # of ridge's best penalty: logits are larger than the 0 and 1 that ridge fits
ITERATIONS = 100


class Linear(NamedTuple):
    weights: np.ndarray  # [features, outputs]
    bias: np.ndarray  # [outputs]


def fit(x: np.ndarray, y: np.ndarray, outputs: int, *, balanced: bool = False, penalty: float | None = None) -> Linear:
    """Logistic regression on class indices y `[N]`, or ridge regression on targets y `[N, outputs]`.

    Args:
        x: `[N, features]`.
        balanced: every class counts alike.
        penalty: on the squared weights. By default, the one that best predicts each row from the others.
    """
    is_classes = y.ndim == 1
    wanted = (y[:, None] == np.arange(outputs) if is_classes else y).astype(float)
    counts = wanted.sum(0)
    weight = len(y) / np.count_nonzero(counts) / counts[y, None] if balanced else np.ones((len(y), 1))
    centre, mean = (weight * x).mean(0), (weight * wanted).mean(0)
    x = x - centre
    variances, axes = _principal_axes(np.sqrt(weight) * x)
    along = x @ axes
    products = along.T @ (weight * (wanted - mean))

    def left_out_error(penalty: float) -> float:
        """Ridge's error on each row, had that row been left out, has this closed form."""
        leverage = weight * (squares @ (1 / (variances + penalty)) + 1 / len(x))
        residuals = wanted - mean - along @ (products / (variances + penalty))
        return (weight * (residuals / np.maximum(1 - leverage, 1e-9)) ** 2).sum()

    if penalty is None:
        squares, unit = along**2, variances.sum() / len(x) + 1e-12
        penalty = min(unit * PENALTIES, key=left_out_error) * (LOGISTIC_SHARE if is_classes else 1)
    if is_classes:
        weights, bias = _logistic(along, wanted, weight, variances, penalty)
    else:
        weights, bias = products / (variances + penalty), mean
    return Linear(axes @ weights, bias - centre @ axes @ weights)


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
