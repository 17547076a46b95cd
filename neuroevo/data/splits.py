"""Makes the training, validation and test sets, so that a held-out set has nothing in common with those before it.

`collect` checks the user's data and draws a place for each example. `divide` then makes the sets, and `divide_after`
does so for a policy that has learnt from some of the examples already. The order of a file's rows plays no part.
Stored runs rest on the random draws made here, so they must not change.
"""

import dataclasses
import functools
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import NamedTuple

import numpy as np

from neuroevo.base.errors import UsageError, check_count, check_number
from neuroevo.data import seen as fingerprints
from neuroevo.data.examples import BLOCKS, Examples, number_as_they_appear, row_blocks, warn
from neuroevo.data.labels import Label, listing
from neuroevo.data.matching import channel_means, conform, fill_gaps, has_gaps, match_splits, prepare_inputs
from neuroevo.data.recipe import Recipe
from neuroevo.data.seen import NOWHERE, TEST, TRAIN, VALIDATION, Seen, are_among, count_distinct
from neuroevo.data.sources import as_examples
from neuroevo.data.targets import (
    USE_REGRESSION,
    encode_labels,
    encode_targets,
    encoded_for,
    labelled_rows,
    relabelled,
    require_y,
)

NAMES = ("train", "validation", "test")  # of the places TRAIN, VALIDATION and TEST
SHARES = {"test": 0.2, "validation": 0.15}
NO_TEST = object()  # in place of the test set, for a caller that reports no test score

Splits = dict[str, Examples]


@dataclass(frozen=True, eq=False)
class Pool:
    """All that the user gave. An array `[M]` has an entry for each of the `rows` of each of the `files`, in turn.

    Attributes:
        files: the examples given for "train", and for each other split that has its own. y is class indices, int32
            `[N]` or `[N, T]` with -1 for none; or targets, `[N, O]` or `[N, T, O]`, in float32 if that can hold them.
        rows: those of each file that have a label, ordered by their content.
        labels: what y indexes. None for regression.
        inputs: uint64 `[M]`, equal for equal inputs.
        natural: whether equal inputs are separate observations, and so may lie in different splits.
        shares: of the training file, for each split that has no file.
        seed: picks the rows that are split off.
        drawn: uint8 `[M]`: the place that was drawn for each example.
    """

    files: Splits
    rows: dict[str, np.ndarray]
    labels: tuple[Label, ...] | None
    inputs: np.ndarray
    natural: bool
    shares: dict[str, float]
    seed: int
    drawn: np.ndarray

    @property
    def train(self) -> Examples:
        return self.files["train"]

    @functools.cached_property
    def file(self) -> np.ndarray:
        """uint8 `[M]`: the place that each example's file was given for."""
        return np.repeat([*map(NAMES.index, self.rows)], [*map(len, self.rows.values())]).astype(np.uint8)

    @functools.cached_property
    def groups(self) -> np.ndarray:
        """uint64 `[M]`: the fingerprint of each example's group, or 0 if it has none."""
        names = [(self.files[name].groups, rows) for name, rows in self.rows.items()]
        return np.concatenate(
            [np.zeros(len(rows), np.uint64) if of is None else fingerprints.of_names(of[rows]) for of, rows in names]
        )

    @functools.cached_property
    def digest(self) -> str:
        return hashlib.blake2b(self.inputs.tobytes() + self.groups.tobytes() + self.drawn.tobytes()).hexdigest()[:32]


class Division(NamedTuple):
    sets: Splits  # with the training set for "validation", if there is no other
    clusters: dict[str, np.ndarray | None]  # for each example, its group or the one that it repeats. None without any
    seen: Seen  # by a policy that is trained on these sets
    spent: dict[str, str]  # for a held-out set that has no new example, and so gives no honest score: why


def collect(train: object, validation: object, test: object, *, classes: bool, seed: int = 0) -> Pool:
    """Checks that the splits fit together, and draws those that are missing from `train`.

    Args:
        train: what `as_examples` takes.
        validation: likewise, or a share of `train` to split off. With 0, the training set serves for validation too.
            None means the one in `train`'s file, or else the default share.
        test: likewise, but not 0.
        classes: whether y holds classes, and not targets.
        seed: picks the rows that are split off.
    """
    check_count("seed", seed, low=0, high=2**63)
    files, shares = {"train": as_examples(train, "train")}, {}
    for name, given in (("test", test), ("validation", validation)):
        if given is NO_TEST:
            shares[name] = 0.0
        elif given is None and name in files["train"].held_out:
            files[name] = files["train"].held_out[name]
        elif given is None or isinstance(given, Real):
            shares[name] = SHARES[name] if given is None else float(given)
            check_number(f"the {name} share", given or shares[name], high=1.0, strict=name == "test")
        else:
            files[name] = as_examples(given, name, dataclasses.replace(files["train"].recipe, layout=None))
    if sum(shares.values()) >= 1:
        raise UsageError(f"the shares to split off leave nothing to train on: {shares}.")
    for examples in files.values():
        require_y(examples, classes)
    files = match_splits(files)
    files["train"] = dataclasses.replace(files["train"], recipe=dataclasses.replace(files["train"].recipe, fill=None))
    files, labels = encode_labels(files) if classes else (encode_targets(files), None)
    pool = _pooled(files, labels, shares, seed)
    pool = dataclasses.replace(pool, drawn=_draw(pool))
    if pool.train.blocks is not None and "test" in shares:
        why = "there are too few recordings to hold out whole ones, so the last part of each is the test set"
        warn(pool.train.source, f"{why}. A new subject or session may score lower.")
    if shares.get("validation") and validation is not None and VALIDATION not in pool.drawn:
        raise _too_few(pool, "validation")
    return pool


def prepare_test(examples: Examples, recipe: Recipe, channels: int, labels: Sequence[Label] | None) -> Examples:
    """Examples to score a policy on, with its channels, and y as indices into its `labels` or as targets."""
    return encoded_for(prepare_inputs(examples, recipe, channels), labels)


def collect_test(examples: Examples, labels: tuple[Label, ...] | None) -> Pool:
    """For a test set alone, whose y is encoded already. It stands in for the training set too."""
    return _pooled({"train": examples, "test": examples}, labels, {"validation": 0.0}, 0)


def _pooled(files: Splits, labels: tuple[Label, ...] | None, shares: dict[str, float], seed: int) -> Pool:
    """With each example still in the place of its file."""
    files = {name: _grouped_by_blocks(examples, labels is not None) for name, examples in files.items()}
    rows, parts = {}, []
    for name, examples in files.items():
        hashes, y = fingerprints.hashes(examples), np.ascontiguousarray(examples.y).reshape(len(examples), -1)
        times = () if examples.times is None else (examples.times,)
        # The order is that of the hashes, which mixes the classes. As a rule their first halves settle it.
        first_halves = hashes.view(">u8")[::2].astype(np.uint64)
        if count_distinct(first_halves) == len(hashes):
            order = np.argsort(first_halves)
        else:
            order = np.lexsort((*times, y.view(f"S{y[0].nbytes}")[:, 0], hashes))
        rows[name] = labelled_rows(examples, order.astype(np.int32))
        parts.append(fingerprints.shortened(hashes)[rows[name]])
    inputs = np.concatenate(parts)
    natural = fingerprints.repeats_are_natural(files["train"], rows["train"], len(inputs), count_distinct(inputs))
    pool = Pool(files, rows, labels, inputs, natural, shares, seed, np.zeros(0, np.uint8))
    return dataclasses.replace(pool, drawn=pool.file)


def _grouped_by_blocks(examples: Examples, classes: bool) -> Examples:
    """Where recordings are too few to be held out whole, stretches of time take their place as groups."""
    if examples.blocks is None or examples.groups is None:
        return examples
    groups = fingerprints.of_names(examples.groups)
    if not classes and count_distinct(groups) >= len(NAMES):  # no class has to be in each split
        return dataclasses.replace(examples, blocks=None)
    return dataclasses.replace(examples, groups=groups + examples.blocks[:, 0].astype(np.uint64))


def _draw(pool: Pool, *, by_rows: bool = False) -> np.ndarray:
    """The place of each example. With `by_rows`, repeats and times play no part, as in the runs of formats 1 and 2."""
    rows, places = pool.rows["train"], pool.file.copy()
    if pool.train.blocks is not None:
        places[: len(rows)] = _latest_blocks(pool, pool.train.blocks[rows])
        return places
    classes = np.asarray(pool.train.y)[rows] if pool.labels else np.zeros(len(rows), np.int32)
    times = None if by_rows or pool.train.times is None else pool.train.times[rows]
    units, _ = _units(pool, by_rows)
    total, left = count_distinct(units), np.arange(len(rows))
    # Where each recording has one class, a split needs several of them to have all classes.
    fewest = round(total / np.median(_units_with_each_class(classes, units))) if pool.train.recipe.recordings else 1
    rng = np.random.RandomState([pool.seed % 2**32, pool.seed >> 32])  # NumPy never changes this generator's stream
    for name, share in pool.shares.items():
        count = max(fewest, round(share * total)) if share else 0
        held = None if times is None or not count else _latest(pool, times[left], classes[left], units[left], count)
        if held is None:
            held = _at_random(classes[left], units[left], count, rng)
        if name == "test" and count and not held.any():
            raise _too_few(pool, name)
        places[left[held]], left = NAMES.index(name), left[~held]
    return places


def _units_with_each_class(classes: np.ndarray, units: np.ndarray) -> list[int]:
    return [count_distinct(units[classes == each]) for each in np.unique(classes)]


def _latest_blocks(pool: Pool, blocks: np.ndarray) -> np.ndarray:
    """The places of the windows of few recordings. One that has steps on both sides of a border has none."""
    places, end = np.full(len(blocks), NOWHERE, np.uint8), BLOCKS
    for name, share in {**pool.shares, "train": 1.0}.items():
        begin = max(0, end - max(1, round(share * BLOCKS))) if share else end
        inside = (blocks[:, 0] >= begin) & (blocks[:, 1] < end)
        if share and not inside.any():
            hint = "" if name == "train" else f", or --task.{name} FILE"
            raise UsageError(
                f"{pool.train.source}: the recordings are too short to split off a whole window of "
                f"{pool.train.recipe.window:,} steps for the {name} set. Give a shorter --task.window{hint}."
            )
        places[inside], end = NAMES.index(name), begin
    return places


def _units(pool: Pool, by_rows: bool = False) -> tuple[np.ndarray, str]:
    """For each row of the training file, a number that it shares with those that it stays with; and their name."""
    count = len(pool.rows["train"])
    if pool.train.groups is not None:
        return pool.groups[:count], "groups"
    if by_rows or pool.natural or pool.train.times is not None:
        return np.arange(count), "examples"
    return pool.inputs[:count], "different examples"


def _too_few(pool: Pool, name: str) -> UsageError:
    units, noun = _units(pool)
    message = f"{pool.train.source}: its {count_distinct(units):,} {noun} are too few to split off a {name} set"
    message += f" and keep each of {len(pool.labels):,} classes." if pool.labels else "."
    if pool.train.groups is not None:
        return UsageError(f"{message} Give --task.{name} FILE. {_without_groups(pool)}")
    return UsageError(f"{message} {USE_REGRESSION}" if pool.labels else message)


def _without_groups(pool: Pool) -> str:
    name = pool.train.recipe.group
    if pool.train.recipe.recordings and name is None:
        return "The groups are its recordings."
    how = f"leave them out with --task.ignore {name}" if pool.train.recipe.columns else "leave them out"
    return f"If the network is only meant for these same groups, {how}."


def _latest(pool: Pool, times: np.ndarray, classes: np.ndarray, units: np.ndarray, count: int) -> np.ndarray | None:
    """A mask of the rows of about `count` units, which end last. None if the units had better be drawn at random."""
    _, index = np.unique(units, return_inverse=True)
    ends = np.full(index.max() + 1, -np.inf)
    np.maximum.at(ends, index, times)
    cut = np.sort(ends)[-min(count, len(ends))]
    before, after = ends[index] > cut, ends[index] >= cut  # units that end at one time stay together
    held = before if after.all() else after
    late = np.setdiff1d(classes[held], np.append(classes[~held], -1))
    in_turn = classes.ndim == 1 and pool.labels is not None and _come_in_turn(classes[np.argsort(times, kind="stable")])
    if pool.train.groups is not None:
        return None if in_turn or len(late) or after.all() else held
    if in_turn or len(late):
        assert pool.labels is not None
        names = listing(pool.labels[i] for i in late)
        fault = "its classes come one after another" if in_turn else f"only they have the class {names}"
        raise UsageError(
            f"{pool.train.source} is ordered in time, so its latest rows should be held out, but {fault}. Give "
            f"--task.test FILE and --task.validation FILE. If the order does not matter, split it at random with "
            f"--task.ignore {pool.train.recipe.time or 'COLUMN'}."
        )
    return held


def _come_in_turn(classes: np.ndarray) -> bool:
    """Whether each class has one stretch of rows."""
    return int(np.count_nonzero(np.diff(classes))) < len(np.unique(classes))


def _at_random(classes: np.ndarray, units: np.ndarray, count: int, rng: np.random.RandomState) -> np.ndarray:
    """A mask of the rows of up to `count` random units. The classes have their shares in it, and some of each are left.

    `classes` is `[N]` or `[N, T]`, with -1 for none.
    """
    if classes.ndim == 1 and count_distinct(units) == len(units):
        return _apportion(classes, count, rng)
    index = number_as_they_appear(units.tolist())  # so that their names play no part
    return _apportion(_rarest_class(classes, index), count, rng)[index]


def _rarest_class(classes: np.ndarray, units: np.ndarray) -> np.ndarray:
    """For each unit of rows, the class among its own that the fewest units have."""
    kinds = int(classes.max()) + 1
    classes = classes.reshape(len(classes), -1)
    unit, kind = np.divmod(np.unique((units[:, None].astype(np.int64) * kinds + classes)[classes >= 0]), kinds)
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


def divide(pool: Pool) -> Division:
    """The sets as they were drawn, without the held-out examples that repeat an input or a group of an earlier set."""
    places, spent = _kept_apart(pool, pool.drawn)
    return _division(pool, pool, places, spent, None)


def _kept_apart(pool: Pool, places: np.ndarray) -> tuple[np.ndarray, dict[str, str]]:
    places, spent = places.copy(), {}
    for place in (VALIDATION, TEST):
        earlier, name = places < place, NAMES[place]
        source = pool.files.get(name, pool.train).source
        here, (grouped, repeated) = places == place, np.zeros((2, len(places)), bool)
        grouped[here] = are_among(pool.groups[here], pool.groups[earlier & (pool.groups > 0)])
        repeated[here] = not pool.natural and are_among(pool.inputs[here], pool.inputs[earlier])
        where = "the training set" if place == VALIDATION else "the training or validation set"
        fault = f"belong to groups of {where}" if grouped.any() else f"are in {where} too"
        if grouped.any() and (repeated & ~grouped).any():
            fault += ", or repeat its examples"
        if not _leave_out(places, place, grouped | repeated, source, fault):
            mend = f"Give other examples for it, or leave out --task.{name} ({name}= in Python) to have it split off."
            spent[name] = f"{source}: all {name} examples {fault}, so their score would be too good. {mend}"
            spent[name] += f" {_without_groups(pool)}" if grouped.any() else ""
    return places, spent


def _leave_out(places: np.ndarray, place: int, unfit: np.ndarray, source: str, fault: str) -> bool:
    """Takes the `unfit` examples out of one place. If none would be left, it takes none and gives False."""
    total, count = np.count_nonzero(places == place), np.count_nonzero(unfit)
    if count and count == total:
        return False
    if count:
        warn(source, f"{count:,} of {total:,} {NAMES[place]} examples {fault}, so they are left out.")
        places[unfit] = NOWHERE
    return True


def framed(pool: Pool, recipe: Recipe, channels: int, labels: tuple[Label, ...] | None) -> Pool:
    """The same examples, with the channels and the labels of a policy."""
    files = {}
    for name, examples in pool.files.items():
        examples = conform(examples, recipe, channels, "the policy")
        if labels is not None and pool.labels is not None:
            examples = relabelled(examples, pool.labels, labels)
        files[name] = dataclasses.replace(examples, recipe=recipe)
    return dataclasses.replace(pool, files=files, labels=labels)


def divide_after(pool: Pool, view: Pool, seen: Seen | None, *, trains: bool) -> Division:
    """The sets for a policy. Examples go back to where it had them, and no held-out set keeps one that it learnt from.

    Args:
        pool: the data as the user gave it.
        view: the same, `framed` for the policy.
        seen: the policy's. None if it has learnt from no examples.
        trains: whether the policy is to learn from the training set, and not only to be scored.
    """
    if seen is None:
        places, spent = _kept_apart(pool, pool.drawn)
        return _division(pool, view, places, spent if trains else {}, None)
    if seen.digest == pool.digest:  # the very data of its run
        return _division(pool, view, *_kept_apart(pool, seen.layout), seen)

    marks, known = _marks(pool, view, seen.numbered)
    by_group = np.where(pool.groups > 0, seen.place_of(pool.groups), NOWHERE)
    former = np.minimum(np.where(known, seen.place_of(marks), NOWHERE), by_group)
    places = _put_back(pool, former, by_group)
    places, spent = _kept_apart(pool, places) if trains else (places, {})
    return _division(pool, view, places, spent | _without_former(pool, places, former), seen)


def _put_back(pool: Pool, former: np.ndarray, by_group: np.ndarray) -> np.ndarray:
    """The drawn places, but for the examples of the training file that had a `former` one."""
    count, places = len(pool.rows["train"]), pool.drawn.copy()
    if pool.train.blocks is not None or (pool.train.times is not None and pool.train.groups is None):
        return places  # the latest rows of once are the past now
    _, index = np.unique(_units(pool)[0], return_inverse=True)
    first = np.full(index.max() + 1, NOWHERE, np.uint8)
    np.minimum.at(first, index, np.where(by_group < NOWHERE, by_group, former)[:count])
    before = first[index]
    places[:count][before < TEST] = TRAIN
    for place in np.intersect1d(pool.drawn[:count], (VALIDATION, TEST)):
        places[:count][before == place] = place
    return places if np.isin(pool.drawn, places).all() else pool.drawn.copy()


def _without_former(pool: Pool, places: np.ndarray, former: np.ndarray) -> dict[str, str]:
    """Leaves out what the policy has learnt from. Gives the splits in which that is everything."""
    spent = {}
    for place, learnt in ((VALIDATION, "trained on"), (TEST, "trained or chosen on")):
        name = NAMES[place]
        source, fault = pool.files.get(name, pool.train).source, f"are ones that the policy was {learnt}"
        fault += ", or of their groups" if pool.groups.any() else ""
        if not _leave_out(places, place, (places == place) & (former < place), source, fault):
            mend = f"Give new examples, with --task.{name} FILE ({name}= in Python)."
            spent[name] = f"{source}: all {name} examples {fault}, so their score would be too good. {mend}"
    return spent


def divide_as_before(pool: Pool, view: Pool) -> Division:
    """For a policy with no record of its examples, on the data of its run: the sets of then, less what they shared."""
    places, spent = _kept_apart(pool, _draw(pool, by_rows=True))
    return _division(pool, view, places, spent, None)


def sets_by_rows(pool: Pool) -> tuple[Splits, dict[str, np.ndarray]]:
    """The sets as they are drawn by rows, and where those that have missing values lacked them."""
    sets = _sets(pool, _draw(pool, by_rows=True))
    gaps = {name: np.isnan(examples.x) for name, examples in sets.items() if has_gaps(examples)}
    return _filled(sets, pool.train.recipe), gaps


def _marks(pool: Pool, view: Pool, numbered: bool) -> tuple[np.ndarray, np.ndarray]:
    """The fingerprint that a policy keeps of each example, and which examples have one."""
    marks = pool.inputs
    if view.train.x is not pool.train.x or view.train.recipe.origin is not None:
        hashes = {name: fingerprints.hashes(fingerprints.coarsened(each)) for name, each in view.files.items()}
        marks = np.concatenate([fingerprints.shortened(hashes[name])[rows] for name, rows in pool.rows.items()])
    if not numbered:
        return marks, np.ones(len(marks), bool)
    # Where equal inputs are natural, the examples of another file are other observations.
    rows, marks = pool.rows["train"], marks + pool.groups
    marks[: len(rows)] = fingerprints.numbered(marks[: len(rows)], np.asarray(view.train.y)[rows], view.labels)
    return marks, pool.file == TRAIN


def _division(pool: Pool, view: Pool, places: np.ndarray, spent: dict[str, str], before: Seen | None) -> Division:
    clusters: dict[str, np.ndarray | None] = dict.fromkeys(NAMES)
    for place, name in enumerate(NAMES):
        chosen = places == (place if place in places else TRAIN)
        grouped = pool.groups[chosen].any()
        units = (pool.groups if grouped else pool.inputs)[chosen]
        if grouped or (count_distinct(units) < len(units) and not pool.natural):
            clusters[name] = np.unique(units, return_inverse=True)[1]

    numbered = pool.natural if before is None else before.numbered
    marks, known = _marks(pool, view, numbered)
    earlier, grouped_rows = before or Seen(), pool.groups > 0
    record = fingerprints.first_places(
        np.concatenate([earlier.fingerprints, marks[known], pool.groups[grouped_rows]]),
        np.concatenate([earlier.places, places[known], places[grouped_rows]]),
    )
    seen = Seen(*record, numbered, pool.digest, places)
    return Division(_filled(_sets(view, places), view.train.recipe), clusters, seen, spent)


def _sets(pool: Pool, places: np.ndarray) -> Splits:
    sets: Splits = {}
    for place, name in enumerate(NAMES):
        source = name if name in pool.files else "train"
        rows = pool.rows[source][places[pool.file == NAMES.index(source)] == place]
        sets[name] = _gather(pool.files[source], rows) if len(rows) else sets["train"]
    return sets


def _gather(examples: Examples, rows: np.ndarray) -> Examples:
    """A copy of the rows, without the steps that are padding in all of them."""
    lengths, y = examples.lengths[rows], np.asarray(examples.y)
    steps = int(lengths.max())
    x = np.empty((len(rows), steps, examples.x.shape[2]), examples.x.dtype)
    for block in row_blocks(x.shape):
        x[block] = examples.x[rows[block], :steps]
    stepwise = y.ndim == (2 if y.dtype.kind == "i" else 3)
    y = y[rows, :steps] if stepwise else y[rows]
    rest = dataclasses.replace(examples, x=examples.x[:, :0], y=None, held_out={}).take(rows)
    return dataclasses.replace(rest, x=x, y=y)


def _filled(sets: Splits, recipe: Recipe) -> Splits:
    """With means in place of missing values: a policy's, or the training set's. A table's recipe keeps them."""
    with_gaps = [examples for examples in sets.values() if has_gaps(examples)]
    if recipe.fill is None and (with_gaps or recipe.columns is not None):
        recipe = dataclasses.replace(recipe, fill=channel_means(sets["train"]))
    for examples in with_gaps:
        assert recipe.fill is not None
        fill_gaps(examples.x, recipe.fill)
    return {name: dataclasses.replace(examples, recipe=recipe) for name, examples in sets.items()}
