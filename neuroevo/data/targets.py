"""Turns y into class indices or regression targets, for each example or for each step."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from neuroevo.base.errors import UsageError
from neuroevo.data.examples import (
    Examples,
    as_float32,
    number_as_they_appear,
    numbers,
    origin_between,
    pad,
    unusable,
    warn,
    within,
)
from neuroevo.data.labels import Label, as_label, listing, lookalikes, misspellings, natural_order, spelling

UNLABELLED = -1
MANY_CLASSES = 20
USE_REGRESSION = "For continuous targets, use regression (--task.regression)."


class Named(NamedTuple):
    """Labels as a file or an array spells them."""

    codes: np.ndarray  # int32 [N] or [N, T]: an index into `words`, or UNLABELLED
    words: list[str]


def require_y(examples: Examples, classes: bool) -> None:
    if examples.y is not None:
        return
    lacking = f"{examples.source}: there are no {'labels' if classes else 'targets'}"
    if examples.recipe.columns is None:
        raise UsageError(f"{lacking} (y).")
    if examples.recipe.label is not None:  # it was read like a file that has them
        raise UsageError(f"{lacking}: it needs the column {examples.recipe.label!r}, as in the training file.")
    names = listing(column.name for column in examples.recipe.columns)
    hint = " If the files are named after their classes, give --task.label file." * examples.recipe.recordings
    raise UsageError(
        f"{lacking}. Name their column with --task.label (label= in Python): {names}, first or last.{hint}"
    )


def encode_labels(splits: Mapping[str, Examples]) -> tuple[dict[str, Examples], tuple[Label, ...]]:
    """With y as indices into the training set's classes, and those classes."""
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


def encode_targets(splits: Mapping[str, Examples]) -> dict[str, Examples]:
    targets = {name: read_targets(examples) for name, examples in splits.items()}
    kinds = {name: f"{y.shape[-1]} targets {'a step' if y.ndim == 3 else 'an example'}" for name, y in targets.items()}
    for name, kind in kinds.items():
        if kind != kinds["train"]:
            raise UsageError(f"{splits[name].source} has {kind}, but {splits['train'].source} has {kinds['train']}.")
    return {name: dataclasses.replace(examples, y=targets[name]) for name, examples in splits.items()}


def encoded_for(examples: Examples, labels: Sequence[Label] | None) -> Examples:
    """With y as indices into a policy's `labels`, or as targets if it has none."""
    require_y(examples, labels is not None)
    if labels is None:
        return dataclasses.replace(examples, y=read_targets(examples))
    return dataclasses.replace(examples, y=class_indices(examples, read_labels(examples), labels, "the policy"))


def relabelled(examples: Examples, old: Sequence[Label], new: Sequence[Label]) -> Examples:
    """With y as indices into a policy's classes `new`, and no longer into `old`."""
    if unknown := [label for label in old if label not in new]:
        raise UsageError(
            f"the policy knows the classes {listing(new)}, but the task has {listing(unknown)}. "
            "To learn other classes, start a new run from it with --init."
        )
    return dataclasses.replace(examples, y=np.array([*map(new.index, old), UNLABELLED], np.int32)[examples.y])


def labelled_rows(examples: Examples, rows: np.ndarray) -> np.ndarray:
    """Those of the rows that have a label or a target."""
    y = np.asarray(examples.y).reshape(len(examples), -1)
    known = y.max(1) > UNLABELLED if y.dtype.kind == "i" else ~np.isnan(y.max(1))
    if known.all():
        return rows
    if not known.any():
        raise UsageError(f"{examples.source}: no example has a label.")
    may_be_class = y.dtype.kind == "i" and examples.recipe.columns is not None and examples.recipe.missing is None
    fault = "examples have no label, and are left out."
    if examples.mixed is not None and y.dtype.kind == "i":
        fault = "windows span a change of label or have none, and are left out."
    elif may_be_class:
        fault += " If NA or the like is a class, give --task.missing ''."
    warn(examples.source, f"{(~known).sum():,} of {len(known):,} {fault}")
    return rows[known[rows]]


def read_labels(examples: Examples) -> Named:
    """Takes one label an example or a step, as it is or as a one-hot row."""
    y, source, steps = np.asarray(examples.y), examples.source, examples.x.shape[1]
    if y.dtype == object and y.ndim == 1 and isinstance(y[0], list | tuple | np.ndarray) and np.size(y[0]):
        y = _stack_steps(y, examples)
    if y.ndim == 3 and y.shape[1] == 1:
        y = y[:, 0]
    if y.ndim == 3 and _has_steps(y, examples):
        y = y[..., 0] if y.shape[2] == 1 else _from_one_hot(y[:, :steps], examples)
    elif y.size == len(y):
        y = y.ravel()
    elif y.ndim == 2 and _is_one_hot(y):
        if y.shape[1] == steps:
            raise UsageError(
                f"{source}: y of shape {y.shape} may be one-hot rows or a label for each step. "
                "Give y.argmax(axis=1) for the first, or y[..., None] for the second."
            )
        y = y.argmax(1)
    elif y.ndim != 2 or not _has_steps(y, examples):
        raise UsageError(
            f"{source}: y must hold a label or a one-hot row for each example, or for each of the {steps:,} steps, "
            f"but has shape {y.shape}. {USE_REGRESSION}"
        )
    if examples.mixed is not None:
        return _name_windows(y, examples.mixed, examples)
    if y.ndim == 1:
        named = _name(y, source)
        if named.codes.min() == UNLABELLED and examples.recipe.columns is None:
            raise UsageError(f"{source}: the label of example {named.codes.argmin()} (counting from 0) is missing.")
        return named
    codes, valid = np.full((len(y), steps), UNLABELLED, np.int32), within(examples.lengths, steps)
    codes[valid], words = _name(y[:, :steps][valid], source, unlabelled=str(UNLABELLED))
    return Named(codes, words)


def _name_windows(y: np.ndarray, mixed: np.ndarray, examples: Examples) -> Named:
    """A window has a class only if all of its steps have that one."""
    named, window = _name(np.where(mixed, None, y), examples.source), examples.recipe.window  # type: ignore[call-overload]
    if not named.words:
        raise UsageError(
            f"{examples.source}: no label lasts through a window of {window:,} steps. Give a shorter --task.window. "
            + USE_REGRESSION
        )
    if brief := set(_name(y, examples.source).words) - set(named.words):
        warn(
            examples.source, f"labels that never last through a window of {window:,} steps are lost: {listing(brief)}."
        )
    return named


def _has_steps(y: np.ndarray, examples: Examples) -> bool:
    """Whether y's second axis is time. Where lengths differ, it may be padded further than x."""
    steps = examples.x.shape[1]
    return y.shape[1] == steps or (y.shape[1] > steps and examples.lengths.min() < steps)


def _stack_steps(rows: np.ndarray, examples: Examples) -> np.ndarray:
    """Rows of [T_i] or [T_i, K] as [N, T, 1] or [N, T, K]."""
    arrays = [np.asarray(row, object) for row in rows]
    for i, (row, length) in enumerate(zip(arrays, examples.lengths, strict=True)):
        if row.ndim > 2 or row.shape != (length, *arrays[0].shape[1:]):
            raise UsageError(
                f"{examples.source}: example {i} has {length} steps in x, but its y has shape {row.shape}."
            )
    return pad([row.reshape(len(row), -1) for row in arrays], examples.source)[0]


def _is_one_hot(y: np.ndarray) -> bool:
    return y.dtype.kind in "biuf" and bool(((y == 0) | (y == 1)).all() and (y.sum(1) == 1).all())


def _from_one_hot(y: np.ndarray, examples: Examples) -> np.ndarray:
    """[N, T] from [N, T, K], in which a row of zeros has no label."""
    y = numbers(y, examples.source, "y")
    hot = y == 1
    bad = (~(hot | (y == 0)).all(2) | (hot.sum(2) > 1)) & within(examples.lengths, y.shape[1])
    if bad.any():
        example, step = np.argwhere(bad)[0]
        raise UsageError(
            f"{examples.source}: y of example {example}, step {step} (counting from 0) is no one-hot row: "
            f"{y[example, step].tolist()!s:.80}. {USE_REGRESSION}"
        )
    return np.where(hot.any(2), hot.argmax(2), UNLABELLED)


def _name(values: np.ndarray, source: str, unlabelled: str | None = None) -> Named:
    """Spells each distinct value once."""
    distinct: Sequence[object] | np.ndarray
    if values.dtype == object:
        try:
            index, distinct = number_as_they_appear(values), list(dict.fromkeys(values))
        except TypeError as error:
            raise UsageError(f"{source}: each label in y must be a number or a string ({error}).") from None
    else:
        distinct = np.unique(values)
        index = np.searchsorted(distinct, values)
    words: dict[str, int] = {}
    codes = np.full(len(distinct), UNLABELLED, np.int32)
    for i, value in enumerate(distinct):
        if not (value is None or np.isscalar(value)):
            raise UsageError(f"{source}: each label in y must be a number or a string, but one is {value!r:.60}.")
        if (word := spelling(value)) not in (None, unlabelled):
            codes[i] = words.setdefault(str(word), len(words))
    return Named(codes[index], list(words))


def classes_of(train: Examples, named: Named) -> tuple[Label, ...]:
    """The training set's classes, in their natural order."""
    if pair := lookalikes(named.words):
        warn(train.source, f"the labels {pair[0]!r} and {pair[1]!r} are two classes, so all labels are kept as text.")
        return natural_order(named.words)
    if pair := misspellings(named.words):
        warn(
            train.source, f"the labels {pair[0]!r} and {pair[1]!r} are two classes. If they are one, spell them alike."
        )
    labels = natural_order(label for label in map(as_label, named.words) if label is not None)
    if len(labels) < 2:
        found = f"every example has the label {labels[0]!r}" if labels else "no example has a label"
        aside = ", and a step labelled -1 has none" if named.codes.ndim == 2 else ""
        raise UsageError(f"{train.source}: {found}. Classification needs two classes{aside}.")
    numeric, mostly_distinct = not isinstance(labels[-1], str), 2 * len(labels) > named.codes.size
    fractions = any(isinstance(label, float) for label in labels)
    if numeric and len(labels) > MANY_CLASSES and (fractions or mostly_distinct or 5 * len(labels) > len(train)):
        message = f"the labels are {len(labels):,} different numbers, each a class of its own. {USE_REGRESSION}"
        if train.recipe.columns is not None and (fractions or mostly_distinct):
            raise UsageError(f"{train.source}: {message}")
        warn(train.source, message)
    return labels


def class_indices(examples: Examples, named: Named, labels: Sequence[Label], owner: str) -> np.ndarray:
    """int32 [N] or [N, T]: the position in `labels` of each label. `owner` is what `labels` came from."""
    positions: dict[Label | None, int] = {label: i for i, label in enumerate(labels)}
    exact = lookalikes(named.words) is not None
    indices = []
    for code, word in enumerate(named.words):
        label = word if word in positions else as_label(word)
        if label not in positions or (exact and str(label) != word):
            raise UsageError(
                f"{examples.source}: example {np.argwhere(named.codes == code)[0, 0]} (counting from 0) has the class "
                f"{word if exact else label!r}, which {owner} lacks. The classes to train on are {listing(labels)}."
            )
        indices.append(positions[label])
    return np.array([*indices, UNLABELLED], np.int32)[named.codes]


def read_targets(examples: Examples) -> np.ndarray:
    """[N, O] or [N, T, O], in float32 unless only float64 tells them apart. A table's missing target stays NaN."""
    source, y, steps = examples.source, np.asarray(examples.y), examples.x.shape[1]
    if y.dtype == object and y.ndim == 1 and not (y[0] is None or np.isscalar(y[0])):
        y = _stack_targets(y, examples)
    y = numbers(y, source, "y of example 0" if y.dtype.kind in "SU" else "y")
    if y.ndim > 3 or y.size == 0:
        raise UsageError(f"{source}: each example's y must be [targets] or [steps, targets], but is {y.shape[1:]}.")
    if y.ndim == 3:
        if not _has_steps(y, examples):
            raise UsageError(
                f"{source}: example {examples.lengths.argmax()} has {steps} steps in x, but {y.shape[1]} in y."
            )
        valid = within(examples.lengths, steps)[..., None]
        y = np.where(valid, y[:, :steps], 0)
    else:
        y, valid = y.reshape(len(y), -1), np.ones((len(y), 1), bool)
    targets = as_float32(y)
    bad = np.isinf(targets) if examples.recipe.columns is not None and y.ndim == 2 else ~np.isfinite(targets)
    if bad.any():
        at = np.argwhere(bad)[0]
        place = f"y of example {at[0]}, step {at[1]}" if y.ndim == 3 else f"y, example {at[0]}"
        raise unusable(y[tuple(at)], f"{source}: {place}, target {at[-1]}")
    if np.can_cast(y.dtype, np.float32):
        return targets
    counted = y[valid[..., 0]]
    low, high = (bound.reduce(counted, 0).astype(np.float64) for bound in (np.fmin, np.fmax))
    return y.astype(np.float64) if origin_between(low, high).any() else targets


def _stack_targets(y: np.ndarray, examples: Examples) -> np.ndarray:
    source = examples.source
    rows = [np.atleast_1d(numbers(row, source, f"y of example {i}")) for i, row in enumerate(y)]
    for i, row in enumerate(rows):
        if row.ndim != rows[0].ndim or row.ndim > 2 or row.shape[-1] != rows[0].shape[-1] or row.size == 0:
            raise UsageError(
                f"{source}: each example's y must be [targets] or [steps, targets], with the same targets in all, "
                f"but example {i} has shape {row.shape}" + (f" and example 0 has {rows[0].shape}." if i else ".")
            )
    if rows[0].ndim == 1:
        return np.stack(rows)
    for i, length in enumerate(examples.lengths):
        if len(rows[i]) not in (length, examples.x.shape[1]):
            raise UsageError(f"{source}: example {i} has {length} steps in x, but {len(rows[i])} in y.")
    dtype = np.result_type(*{row.dtype for row in rows})
    return pad([row.astype(dtype, copy=False) for row in rows], source)[0]
