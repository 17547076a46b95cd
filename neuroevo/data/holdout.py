"""Chooses the rows to hold out. Stored runs rest on every choice made here, so none may change."""

import hashlib

import numpy as np

from neuroevo.data.examples import Examples, row_blocks


def canonical_order(examples: Examples) -> np.ndarray:
    """Row numbers, ordered by a hash of x. That also mixes the classes. Only equal inputs are ordered by y."""
    hashes = np.empty(len(examples), "S16")
    for rows in row_blocks((len(examples), 16)):
        pairs = zip(examples.x[rows], examples.lengths[rows].tolist(), strict=True)
        hashes[rows] = [hashlib.blake2b(x[:length].tobytes(), digest_size=16).digest() for x, length in pairs]
    y = np.ascontiguousarray(examples.y).reshape(len(examples), -1)
    return np.lexsort((y.view(f"S{y[0].nbytes}")[:, 0], hashes)).astype(np.int32)


def hold_out(
    classes: np.ndarray, groups: np.ndarray | None, share: float, total: int, rng: np.random.RandomState
) -> np.ndarray:
    """A mask of random rows in which the classes have their shares, and that leaves some of each class.

    Args:
        classes: [N] or [N, T], with -1 for none.
        groups: [N], if rows go only together with the others of their group.
        share: of `total`, which counts groups if there are any, and else rows.
        rng: advanced by one permutation.
    """
    count = max(1, round(share * total)) if share else 0
    if groups is None:
        strata = classes if classes.ndim == 1 else _rarest_class(classes, np.arange(len(classes)))
        return _apportion(strata, count, rng)
    _, first, units = np.unique(groups, return_index=True, return_inverse=True)
    units = np.argsort(np.argsort(first))[units]  # numbered as they appear, so that their names play no part
    return _apportion(_rarest_class(classes, units), count, rng)[units]


def _rarest_class(classes: np.ndarray, units: np.ndarray) -> np.ndarray:
    """For each unit of rows, the class among its own that the fewest units have."""
    kinds = int(classes.max()) + 1
    classes = classes.reshape(len(classes), -1)
    unit, kind = np.divmod(np.unique((units[:, None] * kinds + classes)[classes >= 0]), kinds)
    order = np.lexsort((np.bincount(kind)[kind], unit))
    return kind[order][np.unique(unit[order], return_index=True)[1]]


def _apportion(strata: np.ndarray, count: int, rng: np.random.RandomState) -> np.ndarray:
    """A mask of up to `count` random entries, shared out among the strata by size, that leaves one in each.

    The k-th entry of a stratum of n has the priority (k + 1/2) / n, as in Sainte-Lague's apportionment. Ties fall by
    the shuffle, so the strata's names play no part.
    """
    shuffle = rng.permutation(np.arange(len(strata), dtype=np.int32))
    sizes = np.bincount(strata)
    priority = np.empty(len(strata))
    by_stratum = np.argsort(strata[shuffle], kind="stable").astype(np.int32)
    for members in np.split(by_stratum, np.cumsum(sizes[sizes > 0])[:-1]):
        priority[members] = np.arange(0.5, len(members)) / len(members)
        priority[members[-1]] = np.inf
    chosen = np.argsort(priority, kind="stable")[:count]
    held = np.zeros(len(strata), bool)
    held[shuffle[chosen[priority[chosen] < np.inf]]] = True
    return held
