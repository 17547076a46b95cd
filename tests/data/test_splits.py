"""A held-out set has nothing in common with the sets before it, nor with what a policy has learnt from."""

import dataclasses
import hashlib
import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from neuroevo.base.errors import UsageError
from neuroevo.data import as_examples, seen, splits

pytestmark = pytest.mark.filterwarnings("ignore:.*so they are left out")


def noise(count, *shape, seed=0):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(count, *shape)).astype(np.float32), np.arange(count) % 2


def examples(x, y, **more):
    return dataclasses.replace(as_examples((x, y), "data"), **more)


def pool_of(train, validation=None, test=None, classes=True):
    return splits.collect(train, validation, test, classes=classes)


def contents(part):
    return [x[:length].tobytes() for x, length in zip(part.x, part.lengths, strict=True)]


def sizes(division):
    return [len(part) for part in division.sets.values()]


def assert_apart(division, of=contents):
    for a, b in itertools.combinations(division.sets.values(), 2):
        assert not set(of(a)) & set(of(b))


def after(division, pool, trains=True):
    """As for a policy that was trained on `division`."""
    train = division.sets["train"]
    view = splits.framed(pool, train.recipe, train.channels, pool.labels)
    return splits.divide_after(pool, view, division.seen, trains=trains)


RNG = np.random.default_rng(0)
KINDS = {
    "rows": RNG.normal(size=(60, 5)),
    "one column": RNG.normal(size=(60, 1)),
    "ratings": RNG.integers(1, 6, (60, 8)),
    "bits": RNG.integers(0, 2, (60, 20)),
    "spikes": RNG.random((60, 10, 12)) < 0.1,
    "ragged": [RNG.normal(size=(1 + i % 4, 2)) for i in range(60)],
}


@pytest.mark.parametrize("classes", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_copies_stay_together(kind, classes):
    rows = np.arange(240) % 60
    division = splits.divide(pool_of(([KINDS[kind][i] for i in rows], rows % 2), classes=classes))
    assert sizes(division) == [4 * 39, 4 * 9, 4 * 12]
    assert_apart(division)
    assert np.bincount(division.clusters["test"]).tolist() == [4] * 12


CATEGORIES = {
    "codes": lambda codes: codes * [1, 50, 0.3],
    "one-hot": lambda codes: np.hstack([np.eye(4)[column] for column in codes.T]),
    "spikes": lambda codes: np.eye(4, dtype=bool)[codes],
}


@pytest.mark.parametrize("form", CATEGORIES)
def test_a_table_of_a_few_categories_is_split_by_rows(form):
    codes = np.random.default_rng(0).integers(0, 4, (300, 3))
    x, y = CATEGORIES[form](codes), codes.sum(1) % 2
    division = splits.divide(pool_of((x, y)))
    assert (sizes(division), division.clusters["test"]) == ([195, 45, 60], None)
    with_file = splits.divide(pool_of((x[:200], y[:200]), 0, (x[200:], y[200:])))
    assert (sizes(with_file), with_file.spent) == ([200, 200, 100], {})


def test_a_test_file_loses_what_repeats_the_training_file():
    x, y = noise(100, 3)
    with pytest.warns(UserWarning, match="test: 30 of 50 test examples are in the training or validation set too"):
        division = splits.divide(pool_of((x[:80], y[:80]), None, (x[50:], 1 - y[50:])))
    assert set(contents(division.sets["test"])) == {row.tobytes() for row in x[80:]}
    assert (sizes(division), division.spent) == ([68, 12, 20], {})
    assert "all test examples" in splits.divide(pool_of((x, y), None, (x[:9], y[:9]))).spent["test"]


def test_groups_stay_apart_also_between_files():
    x, y = noise(120, 3)
    subjects = np.arange(120) // 10
    train, test = examples(x[:80], y[:80], groups=subjects[:80]), examples(x[80:], y[80:], groups=["7", "8"] * 20)
    division = splits.divide(pool_of(train, None, dataclasses.replace(test, groups=np.array(test.groups))))
    assert division.sets["test"].groups.tolist() == ["8"] * 20
    same = splits.divide(pool_of(train, None, examples(x[80:], y[80:], groups=subjects[:40])))
    assert "belong to groups" in same.spent["test"]


def test_a_row_that_every_group_has_is_not_tested():
    x, y = noise(100, 3)
    x[::10] = 0
    division = splits.divide(pool_of(examples(x, y, groups=np.arange(100) // 10)))
    assert sizes(division) == [60, 18, 18]
    assert_apart(division)
    assert_apart(division, lambda part: part.groups)


def test_the_latest_rows_are_held_out_and_equal_times_stay_together():
    x, y = noise(100, 3)
    times = np.random.default_rng(0).permutation(100) // 3.0
    train, validation, test = (part.times for part in splits.divide(pool_of(examples(x, y, times=times))).sets.values())
    assert train.max() < validation.min() and validation.max() < test.min()
    assert (len(train), len(validation), len(test)) == (63, 15, 22)


def test_the_latest_groups_are_held_out_unless_all_end_together():
    x, y = noise(100, 3)
    groups, rising = np.arange(100) // 10, np.arange(100.0)
    assert set(splits.divide(pool_of(examples(x, y, groups=groups, times=rising))).sets["test"].groups) == {8, 9}
    side_by_side = splits.divide(pool_of(examples(x, y, groups=groups, times=rising % 10)))
    assert sizes(side_by_side) == [60, 20, 20]


@pytest.mark.parametrize(
    ("y", "fault"), [(np.arange(100) // 50, "one after another"), ([0, 1] * 45 + [2, 0] * 5, "only they .* class 2")]
)
def test_a_table_whose_latest_rows_cannot_test_it_is_refused(y, fault):
    with pytest.raises(UsageError, match=f"ordered in time.*{fault}.*--task.ignore"):
        pool_of(examples(noise(100, 3)[0], y, times=np.arange(100.0)))


@given(st.integers(0, 2**32), st.sampled_from(["plain", "copies", "groups", "times", "far from zero"]))
def test_no_run_of_a_chain_is_tested_on_what_an_earlier_one_learnt_from(seed, kind):
    rng = np.random.default_rng(seed)
    x, y = noise(300, 3, seed=seed)
    x = x[np.arange(300) // 4] if kind == "copies" else x.astype(float)
    x[:, 0] += 1.7e9 * (kind == "far from zero")
    more = {"groups": {"groups": np.arange(300) // 8}, "times": {"times": np.arange(300.0)}}.get(kind, {})
    division, trained, chosen = None, set(), set()
    for count in np.cumsum([150, *rng.integers(1, 40, 3)]):
        rows = rng.permutation(count)[: count - 3]  # a few are gone, and may come back
        pool = pool_of(examples(x[rows], y[rows], **{name: values[rows] for name, values in more.items()}))
        division = splits.divide(pool) if division is None else after(division, pool)
        train, validation, test = (
            set(part.groups if kind == "groups" else part.x[:, 0, 1]) for part in division.sets.values()
        )
        trained, chosen = trained | train, chosen | validation
        assert not validation & trained and not test & (trained | chosen) and not division.spent
        assert len(division.sets["test"]) > 0.13 * count


@pytest.mark.parametrize("natural", [False, True])
def test_after_a_row_is_added_the_test_is_the_same(natural):
    x, y = noise(201, 3)
    x = (x > 0).astype(float) if natural else x
    first = splits.divide(pool_of((x[:200], y[:200])))
    second = after(first, pool_of((x[::-1], y[::-1])), trains=False)
    for name in splits.NAMES:
        old, new = (list(zip(contents(each.sets[name]), each.sets[name].y, strict=True)) for each in (first, second))
        for example in old:
            new.remove(example)
        assert new in ([], [(np.float32(x[200]).tobytes(), y[200])])


def test_the_same_data_gives_a_run_its_own_sets_again():
    x, y = noise(130, 3)
    data = examples(x, y, times=np.arange(130.0))
    first = splits.divide(pool_of(data))
    shorter = pool_of(data.take(slice(110)))  # its latest rows were trained or chosen on, but for six
    second = after(first, shorter)
    assert sizes(second)[2] == 6
    again = after(second, shorter)
    assert [contents(part) for part in again.sets.values()] == [contents(part) for part in second.sets.values()]


def test_a_policy_remembers_its_groups():
    x, y = noise(140, 3)
    first = splits.divide(pool_of(examples(x[:100], y[:100], groups=np.arange(100) // 10)))
    known, tested = first.sets["train"].groups[0], first.sets["test"].groups[0]
    later = examples(x[100:], y[100:], groups=np.repeat([known, tested, 50, 51], 10))
    assert set(after(first, pool_of(later, 0, later), trains=False).sets["test"].groups) == {tested, 50, 51}


def digest(sets):
    return hashlib.sha256(b"".join(part.x.tobytes() + part.y.tobytes() for part in sets.values())).hexdigest()[:12]


def test_the_draws_are_those_of_the_releases():
    """The digests are of what 0f0fbe4 and f24d67d give."""
    x, y = np.arange(600).reshape(100, 3, 2), np.arange(100) % 3
    assert digest(splits.sets_by_rows(pool_of((x % 14, y)))[0]) == "0b32037aab46"
    assert digest(splits.divide(pool_of((x, y))).sets) == "336f40d884d0"
    assert digest(splits.divide(pool_of(examples(x, y, groups=np.arange(100) // 7))).sets) == "ec924a7f531d"


def test_fingerprints_never_change():
    """Policy files hold them. Each is the start of a BLAKE2b hash."""
    x = np.float32([[1, 2]])
    expected = [int.from_bytes(hashlib.blake2b(b, digest_size=16).digest()[:8], "little") for b in (x.tobytes(), b"7")]
    assert [*seen.shortened(seen.hashes(examples(x, None))), *seen.of_names([7.0])] == expected
    assert seen.numbered(np.uint64([5, 5]), np.int32([0, 0]), ("a",)).tolist() == [
        13972987351826899953,
        1764316026057927126,
    ]
