"""Tells examples apart by fingerprints, so that no test counts one that a policy has learnt from.

Policy files store these fingerprints, so the way in which they are computed must not change.
"""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from neuroevo.data.examples import Examples, number_as_they_appear, row_blocks
from neuroevo.data.labels import Label, spelling

TRAIN, VALIDATION, TEST, NOWHERE = range(4)  # the places of an example

FEW_VALUES = 16  # a channel with more is a measurement, which could have taken the values between its own too
FEWEST_ROWS, SAMPLED_ROWS, SAMPLED_VALUES = 32, 4096, 2**18  # about as many as are looked at


def _nothing(dtype: type) -> np.ndarray:
    return np.zeros(0, dtype)


@dataclass(frozen=True, eq=False, repr=False)
class Seen:
    """The examples that a policy, and the policies that it started from, were trained, chosen or tested on.

    Attributes:
        fingerprints: uint64, sorted: one for each example and each group.
        places: uint8: for each fingerprint TRAIN, VALIDATION or TEST, whichever comes first of those where it was.
        numbered: whether equal inputs are natural in this data, so that each has a fingerprint of its own.
        digest: of the data of the policy's own run, as it was first split.
        layout: uint8: the place that each example of that data had in the end.
        lost: for a policy with no record, whether the data of its run is known to have changed since.
    """

    fingerprints: np.ndarray = field(default_factory=lambda: _nothing(np.uint64))
    places: np.ndarray = field(default_factory=lambda: _nothing(np.uint8))
    numbered: bool = False
    digest: str = ""
    layout: np.ndarray = field(default_factory=lambda: _nothing(np.uint8))
    lost: bool = False

    def __post_init__(self) -> None:
        if self.fingerprints.shape != self.places.shape or self.fingerprints.dtype != np.uint64:
            raise ValueError("its fingerprints do not go with their places")

    @property
    def is_recorded(self) -> bool:
        """False for a policy from a file of format 1 or 2, which has learnt from examples but cannot say which."""
        return bool(self.digest)

    def has_layout_of(self, other: "Seen") -> bool:
        """Whether both were made on the same data, and with the same sets."""
        return self.digest == other.digest and np.array_equal(self.layout, other.layout)

    def place_of(self, fingerprints: np.ndarray) -> np.ndarray:
        """uint8: the place of each, which is NOWHERE for a new one."""
        if not len(self.fingerprints):
            return np.full(len(fingerprints), NOWHERE, np.uint8)
        at = np.searchsorted(self.fingerprints, fingerprints) % len(self.fingerprints)
        return np.where(self.fingerprints[at] == fingerprints, self.places[at], NOWHERE).astype(np.uint8)


def first_places(fingerprints: np.ndarray, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each fingerprint that has a place, once and sorted, and the first of its places."""
    distinct, index = np.unique(fingerprints, return_inverse=True)
    first = np.full(len(distinct), NOWHERE, np.uint8)
    np.minimum.at(first, index, places)
    return distinct[first < NOWHERE], first[first < NOWHERE]


def hashes(examples: Examples) -> np.ndarray:
    """S16 [N]: a hash of each example's inputs, without its padding."""
    result, empty = np.empty(len(examples), "S16"), hashlib.blake2b(digest_size=16)
    for rows in row_blocks(examples.x.shape):
        data, digests = examples.x[rows].tobytes(), []
        starts = np.arange(0, len(data), examples.x[0].nbytes)
        ends = starts + examples.lengths[rows] * np.int64(examples.x[0, 0].nbytes)
        for start, end in zip(starts.tolist(), ends.tolist(), strict=True):
            digest = empty.copy()  # faster than a new one
            digest.update(data[start:end])
            digests.append(digest.digest())
        result[rows] = np.frombuffer(b"".join(digests), "S16")
    return result


def count_distinct(values: np.ndarray) -> int:
    """On a million fingerprints, sorting is far faster than `np.unique`, which hashes them."""
    return int(np.count_nonzero(np.diff(np.sort(values)))) + bool(len(values))


def are_among(values: np.ndarray, others: np.ndarray) -> np.ndarray:
    """`np.isin`, likewise by sorting."""
    others = np.sort(others)
    return (
        others[np.searchsorted(others, values) % len(others)] == values if len(others) else np.zeros(len(values), bool)
    )


def shortened(whole: np.ndarray) -> np.ndarray:
    """uint64 [N]: the first half of each of the `hashes`."""
    return whole.view("<u8")[::2].astype(np.uint64)


def of_names(names: Iterable[object]) -> np.ndarray:
    """uint64: a fingerprint for each name of a group or class. 7, 7.0 and "7" are one name."""
    given = list(names)
    words = (str(spelling(name)).encode(errors="surrogatepass") for name in dict.fromkeys(given))
    distinct = np.array([hashlib.blake2b(word, digest_size=16).digest() for word in words], "S16")
    return shortened(distinct)[number_as_they_appear(given)]


def coarsened(examples: Examples) -> Examples:
    """With 12 bits fewer in the channels that have an origin. Moving them to another origin changes their last bits."""
    if examples.recipe.origin is None:
        return examples
    result = examples.take(slice(None))
    moved = np.flatnonzero(examples.recipe.origin)
    bits = np.ascontiguousarray(result.x[..., moved]).view(np.uint32)
    result.x[..., moved] = ((bits + 0x800) & 0xFFFFF000).view(np.float32)
    return result


def numbered(inputs: np.ndarray, y: np.ndarray, labels: Sequence[Label] | None) -> np.ndarray:
    """Fingerprints for data in which equal inputs are natural: "the third example with these inputs and this label".

    Such examples can stand in for each other, so it does not matter which of them is the third.
    """
    if labels is None:
        words = y.astype(np.float32).view(np.uint32).astype(np.uint64)
    else:
        words = np.append(of_names(labels), np.uint64(0))[y]
    words = words.reshape(len(y), -1)  # padding is 0, and adds nothing
    kinds = inputs + (_mixed(words) * (2 * np.arange(words.shape[1], dtype=np.uint64) + 1)).sum(1, dtype=np.uint64)
    order = np.argsort(kinds, kind="stable")
    number = np.empty(len(kinds), np.uint64)
    number[order] = np.arange(len(kinds)) - np.searchsorted(kinds[order], kinds[order])
    return _mixed(kinds) + _mixed(number)


def _mixed(words: np.ndarray) -> np.ndarray:
    """The finaliser of SplitMix64, by which every bit of a uint64 depends on every other."""
    words = (words ^ (words >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> 27)) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> 31)


def repeats_are_natural(examples: Examples, rows: np.ndarray, total: int, distinct: int) -> bool:
    """Whether equal inputs are separate observations, as in a table of a few categories, and not copies.

    They are if there are no more possible inputs than the `total` of examples, so that new data will repeat them too.
    `rows` are those of `examples` to judge by, in an order that mixes them.
    """
    if total < 1.5 * distinct:  # as many random draws as there are possible inputs give 1.58 of each
        return False
    count = min(SAMPLED_ROWS, max(FEWEST_ROWS, SAMPLED_VALUES // (examples.x.shape[1] * examples.channels)))
    x = examples.x[rows[:: -(-len(rows) // count)]]
    x = np.unpackbits(x, -1, examples.channels, "little") if examples.spikes else x
    possible = 1.0
    for values in _possible_values(x.reshape(len(x), -1)):
        possible *= values
        if possible > 1.001 * total:
            return False
    return True


def _possible_values(x: np.ndarray) -> Iterator[float]:
    """For each column of x that varies, how many values it can take.

    Neighbouring columns of zeros and ones that are never 1 together count as one column of categories.
    """
    category = np.zeros(len(x), int)
    for index in np.flatnonzero(x.min(0) != x.max(0)):  # also true of NaN
        column = x[:, index]
        values = np.unique(column[~np.isnan(column)]).astype(float)
        if len(values) > FEW_VALUES:
            yield np.ptp(values) / np.diff(values).min() + 1
        elif values.tolist() != [0, 1]:
            yield _perplexity(column)
        else:
            if category[column == 1].any():
                yield _perplexity(category)
                category[:] = 0
            category[column == 1] = category.max() + 1
    yield _perplexity(category)


def _perplexity(column: np.ndarray) -> float:
    """Its number of values, in which rare ones count for little."""
    shares = np.unique(column, return_counts=True)[1] / len(column)
    return float(np.exp(-(shares * np.log(shares)).sum()))
