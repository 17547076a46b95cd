"""What `solve`, `inv`, `det` and `cholesky` are made of, for small matrices."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from neuroevo.kernels.scalar.arrays import Scalars, constants, each
from neuroevo.kernels.scalar.program import FLOAT, INT, apply, constant, select


def _batched(function: Callable[..., list[Scalars]]) -> Callable[..., list[Scalars]]:
    def rule(*matrices: Scalars, **params: Any) -> list[Scalars]:
        batch = matrices[0].shape[:-2]
        results = [function(*(matrix[index] for matrix in matrices), **params) for index in np.ndindex(batch)]
        return [np.stack(parts).reshape(batch + parts[0].shape) for parts in zip(*results, strict=True)]

    return rule


def _lu(matrix: Scalars, **_: Any) -> list[Scalars]:
    """Elimination with the largest entry of each column as its pivot: the factors, the pivots and the rows' order."""
    rows = np.concatenate([matrix, constants(np.arange(len(matrix))[:, None], INT)], 1)
    pivots = constants(np.arange(min(matrix.shape)), INT)
    for k in range(len(pivots)):
        largest, others = abs(rows[k, k]), range(k + 1, len(rows))
        for i in others:
            larger = abs(rows[i, k]) > largest
            largest, pivots[k] = select(larger, abs(rows[i, k]), largest), select(larger, i, pivots[k])
        for i in others:
            rows[[k, i]] = each(select, apply("eq", pivots[k], i), rows[[i, k]], rows[[k, i]])
        for i in others:
            rows[i, k] = select(apply("eq", rows[k, k], 0), rows[i, k], rows[i, k] / rows[k, k])
            rows[i, k + 1 : -1] -= rows[k, k + 1 : -1] * rows[i, k]
    return [rows[:, :-1], pivots, rows[:, -1]]


def _triangular_solve(
    a: Scalars, b: Scalars, *, left_side: bool, lower: bool, transpose_a: bool, unit_diagonal: bool, **_: Any
) -> list[Scalars]:
    if transpose_a == left_side:
        a, lower = a.T, not lower
    x = (b if left_side else b.T).copy()
    order = range(len(a)) if lower else range(len(a))[::-1]
    for solved, i in enumerate(order):
        for j in order[:solved]:
            x[i] -= x[j] * a[i, j]
        if not unit_diagonal:
            x[i] /= a[i, i]
    return [x if left_side else x.T]


def _cholesky(a: Scalars, **_: Any) -> list[Scalars]:
    lower = constants(np.zeros(a.shape), FLOAT)
    for j in range(len(a)):
        for i in range(j, len(a)):
            rest = a[i, j] - sum(lower[i, :j] * lower[j, :j], constant(0, FLOAT))
            lower[i, j] = apply("sqrt", rest) if i == j else rest / lower[j, j]
    return [each(select, lower[-1, -1] > 0, lower, math.nan)]


RULES: dict[str, Callable[..., Any]] = {
    "lu": _batched(_lu),
    "triangular_solve": _batched(_triangular_solve),
    "cholesky": _batched(_cholesky),
}
