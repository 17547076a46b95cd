"""Makes the train, validation and test sets, and prepares later data as the training set was."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from numbers import Real

import numpy as np

from neuroevo.base.errors import UsageError, check_count, check_number
from neuroevo.data.arrays import is_rows
from neuroevo.data.examples import Examples, number_as_they_appear, numbers, row_blocks, warn, within
from neuroevo.data.holdout import canonical_order, hold_out
from neuroevo.data.labels import Label, listing
from neuroevo.data.matching import channel_means, conform, fill_gaps, has_gaps
from neuroevo.data.recipe import Recipe
from neuroevo.data.sources import as_examples
from neuroevo.data.targets import UNLABELLED, USE_REGRESSION, class_indices, classes_of, read_labels, read_targets

SHARES = {"test": 0.2, "validation": 0.15}

Splits = dict[str, Examples]


def prepare_splits(
    train: object, validation: object, test: object, *, classes: bool, seed: int = 0
) -> tuple[Splits, tuple[Label, ...] | None]:
    """Gives the three splits, and the labels that their `y` indexes (None for regression).

    Args:
        train: what `as_examples` takes. The order of its rows has no effect on the result.
        validation: likewise, or a share of `train` to split off. With 0, the training set serves for validation too.
            None means the one in `train`'s file, or else the default share.
        test: likewise, but not 0.
        classes: y becomes int32 [N], or [N, T] with -1 for a step without a label. Otherwise, y becomes
            float32 [N, O] or [N, T, O]; or float64, if float32 cannot tell the targets apart.
        seed: picks the rows that are split off.
    """
    check_count("seed", seed, low=0, high=2**63)
    splits = {"train": as_examples(train, "train")}
    shares = {}
    for name, given in (("test", test), ("validation", validation)):
        if given is None and name in splits["train"].held_out:
            splits[name] = splits["train"].held_out[name]
        elif given is None or isinstance(given, Real):
            shares[name] = SHARES[name] if given is None else float(given)
            check_number(f"the {name} share", given or shares[name], high=1.0, strict=name == "test")
        else:
            splits[name] = as_examples(given, name, dataclasses.replace(splits["train"].recipe, layout=None))
    if sum(shares.values()) >= 1:
        raise UsageError(f"the shares to split off leave nothing to train on: {shares}.")
    for examples in splits.values():
        _require_y(examples, classes)
    splits = _match_inputs(splits)
    splits, labels = _encode_labels(splits) if classes else (_encode_targets(splits), None)

    whole = splits["train"]
    rows = {name: _labelled(examples, canonical_order(examples)) for name, examples in splits.items()}
    rows |= _split_off(whole, rows["train"], shares, labels, seed, must_validate=validation is not None)
    result = {name: _gather(splits.get(name, whole), rows[name]) for name in ("train", "test")}
    if rows["validation"] is rows["train"]:
        result["validation"] = result["train"]
    else:
        result["validation"] = _gather(splits.get("validation", whole), rows["validation"])
    return _filled(result, whole.recipe), labels


def prepare_inputs(x: object, recipe: Recipe, channels: int) -> Examples:
    """The inputs for a policy with this recipe and these channels, in their own order.

    x is an array, a list of arrays, a tonic data set or an `Examples`. Arrays are arranged by the recipe's layout
    only if their last axis does not hold the channels already.
    """
    if isinstance(x, str | os.PathLike):
        raise UsageError(f"x is the name of a file. Give ne.read_examples({os.fspath(x)!r}, like=policy).")
    if isinstance(x, Mapping):
        raise UsageError("x is a dict. Give an array with a row for each example, or read a table with like=policy.")
    like = recipe
    if isinstance(x, list | tuple) or hasattr(x, "__array__"):
        if recipe.layout is not None and _ends_in_channels(x, channels):
            like = dataclasses.replace(recipe, layout=None)
        x = (x, None)
    examples = conform(as_examples(x, "x", like), recipe, channels, "the policy")
    if has_gaps(examples):
        if recipe.fill is None:
            example, _, channel = np.argwhere(np.isnan(examples.x))[0]
            raise UsageError(f"{examples.source}: example {example} has no value in channel {channel}. Fill it in.")
        examples = dataclasses.replace(examples, x=examples.x.copy())
        fill_gaps(examples.x, recipe.fill)
    return examples


def _ends_in_channels(x: object, channels: int) -> bool:
    """Whether x is [N, C] or [N, T, C]. A list is judged by its first example."""
    if is_rows(x):
        shape = (len(x), *numbers(x[0], "x", "x of example 0").shape) if len(x) else ()
    else:
        shape = getattr(x, "shape", ())
    return len(shape) < 2 or (len(shape) <= 3 and shape[-1] == channels)


def prepare_test(examples: Examples, recipe: Recipe, channels: int, labels: Sequence[Label] | None) -> Examples:
    """Examples to score a policy on, with y as `prepare_splits` gives it. `labels` is None for regression."""
    _require_y(examples, labels is not None)
    examples = prepare_inputs(examples, recipe, channels)
    if labels is None:
        y = read_targets(examples)
    else:
        y = class_indices(examples, read_labels(examples), labels, "the policy")
    examples = dataclasses.replace(examples, y=y)
    return _gather(examples, _labelled(examples, canonical_order(examples)))


def _filled(splits: Splits, recipe: Recipe) -> Splits:
    """With the training set's means in place of missing values. Any table's recipe keeps them, for later files."""
    gaps = {name: np.isnan(split.x) for name, split in splits.items() if has_gaps(split)}
    if gaps or recipe.columns is not None:
        means = channel_means(splits["train"])
        recipe = dataclasses.replace(recipe, fill=means)
        for name in gaps:
            fill_gaps(splits[name].x, means)
    names = ("train", "validation", "test")
    return {name: dataclasses.replace(splits[name], recipe=recipe, filled=gaps.get(name)) for name in names}


def _require_y(examples: Examples, classes: bool) -> None:
    if examples.y is not None:
        return
    lacking = f"{examples.source}: there are no {'labels' if classes else 'targets'}"
    if examples.recipe.columns is None:
        raise UsageError(f"{lacking} (y).")
    if examples.recipe.label is not None:  # it was read like a file that has them
        raise UsageError(f"{lacking}: it needs the column {examples.recipe.label!r}, as in the training file.")
    names = listing(column.name for column in examples.recipe.columns)
    raise UsageError(f"{lacking}. Name their column with --task.label (label= in Python): {names}, first or last.")


def _match_inputs(splits: Splits) -> Splits:
    train = splits["train"]
    channels = train.channels
    for name, other in splits.items():
        if other.spikes != train.spikes:
            spiking, analog = (other, train) if other.spikes else (train, other)
            raise UsageError(f"{spiking.source} holds spikes (booleans), but {analog.source} holds analog values.")
        if train.bin_width and other.bin_width and other.channels < 2 * train.channels:
            channels = max(channels, other.channels)
        if name != "train" and train.groups is not None and other.groups is not None:
            shared = set(train.groups.tolist()) & set(other.groups.tolist())
            if shared:
                warn(other.source, f"the groups {listing(shared)} are in the training set too, which flatters a score.")
    return {name: conform(examples, train.recipe, channels, train.source) for name, examples in splits.items()}


def _encode_labels(splits: Splits) -> tuple[Splits, tuple[Label, ...]]:
    train, named = splits["train"], {name: read_labels(examples) for name, examples in splits.items()}
    labels = classes_of(train, named["train"])
    encoded = {}
    for name, examples in splits.items():
        y = class_indices(examples, named[name], labels, train.source)
        if y.ndim == 1 and named["train"].codes.ndim == 2 and examples.recipe.example:
            # In a long table, examples whose steps all have one class look like examples with one label.
            y = np.where(within(examples.lengths, examples.x.shape[1]), y[:, None], np.int32(UNLABELLED))
        if y.ndim != named["train"].codes.ndim:
            stepwise, other = (examples, train) if y.ndim == 2 else (train, examples)
            raise UsageError(f"{stepwise.source} has a label for each step, but {other.source} one for each example.")
        encoded[name] = dataclasses.replace(examples, y=y)
    return encoded, labels


def _encode_targets(splits: Splits) -> Splits:
    targets = {name: read_targets(examples) for name, examples in splits.items()}
    kinds = {name: f"{y.shape[-1]} targets {'a step' if y.ndim == 3 else 'an example'}" for name, y in targets.items()}
    for name, kind in kinds.items():
        if kind != kinds["train"]:
            raise UsageError(f"{splits[name].source} has {kind}, but {splits['train'].source} has {kinds['train']}.")
    return {name: dataclasses.replace(examples, y=targets[name]) for name, examples in splits.items()}


def _labelled(examples: Examples, rows: np.ndarray) -> np.ndarray:
    """Those of the rows that have a label or a target."""
    y = np.asarray(examples.y).reshape(len(examples), -1)
    known = y.max(1) > UNLABELLED if y.dtype.kind == "i" else ~np.isnan(y.max(1))
    if known.all():
        return rows
    if not known.any():
        raise UsageError(f"{examples.source}: no example has a label.")
    may_be_class = y.dtype.kind == "i" and examples.recipe.columns is not None and examples.recipe.missing is None
    hint = " If NA or the like is a class, give --task.missing ''." if may_be_class else ""
    warn(examples.source, f"{(~known).sum():,} of {len(known):,} examples have no label, and are left out.{hint}")
    return rows[known[rows]]


def _split_off(
    whole: Examples,
    rows: np.ndarray,
    shares: dict[str, float],
    labels: tuple[Label, ...] | None,
    seed: int,
    *,
    must_validate: bool,
) -> dict[str, np.ndarray]:
    """The rows of each split that has a share, and under "train" those that remain."""
    classes = np.asarray(whole.y) if labels else np.zeros(len(whole), np.int32)
    groups = None if whole.groups is None else number_as_they_appear(whole.groups.tolist())
    total, unit = (len(rows), "examples") if groups is None else (len(np.unique(groups[rows])), "groups")
    rng = np.random.RandomState([seed % 2**32, seed >> 32])  # the one generator whose stream NumPy never changes
    result = {}
    for name, share in shares.items():
        held = hold_out(classes[rows], None if groups is None else groups[rows], share, total, rng)
        if held.any():
            result[name], rows = rows[held], rows[~held]
        elif name == "test" or (share and must_validate):
            aside = f" and keep each of {len(labels):,} classes. {USE_REGRESSION}" if labels else "."
            raise UsageError(f"{whole.source}: its {total:,} {unit} are too few to split off a {name} set{aside}")
        else:
            result[name] = rows
    return result | {"train": rows}


def _gather(examples: Examples, rows: np.ndarray) -> Examples:
    """A copy of the rows, without the steps that are padding in all of them."""
    lengths, y = examples.lengths[rows], np.asarray(examples.y)
    steps = int(lengths.max())
    x = np.empty((len(rows), steps, examples.x.shape[2]), examples.x.dtype)
    for block in row_blocks(x.shape):
        x[block] = examples.x[rows[block], :steps]
    stepwise = y.ndim == (2 if y.dtype.kind == "i" else 3)
    y = y[rows, :steps] if stepwise else y[rows]
    groups = None if examples.groups is None else examples.groups[rows]
    return dataclasses.replace(examples, x=x, lengths=lengths, y=y, groups=groups, held_out={}, filled=None)
