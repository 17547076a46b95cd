"""Makes the train, validation and test sets: checked against each other, encoded, ordered and split."""

import dataclasses
import hashlib
from numbers import Real
from typing import Any

import numpy as np

from neuroevo.base.errors import UsageError, check_count, check_number
from neuroevo.data.examples import Examples, finite, numbers, pad
from neuroevo.data.labels import Label, as_label, listing, natural_order
from neuroevo.data.sources import as_examples

SHARES = {"test": 0.2, "validation": 0.15}


def prepare_splits(
    train: Any, validation: Any, test: Any, *, classes: bool, seed: int = 0
) -> tuple[dict[str, Examples], tuple[Label, ...] | None]:
    """Gives the three splits, and the labels that their `y` indexes (None for regression).

    `validation` and `test` may be shares of `train` to split off, or None for the default shares. With a
    validation share of 0, the training set serves for validation too. With `classes`, y becomes int32 [N];
    without, float32 [N, O] or [N, T, O]. The order of the rows given has no effect on the result.
    """
    check_count("seed", seed, low=0, high=2**63)
    splits = {"train": as_examples(train, "train")}
    shares = {}
    for name, given in (("test", test), ("validation", validation)):
        if given is None or isinstance(given, Real):
            shares[name] = SHARES[name] if given is None else float(given)
            check_number(f"the {name} share", given or shares[name], high=1.0, strict=name == "test")
        else:
            splits[name] = as_examples(given, name, bin_width=splits["train"].bin_width)
    if sum(shares.values()) >= 1:
        raise UsageError(f"the shares to split off leave nothing to train on: {shares}.")
    for examples in splits.values():
        if examples.y is None:
            raise UsageError(f"{examples.source}: there are no {'labels' if classes else 'targets'} (y).")
    splits = _match_inputs(splits)
    splits, labels = _encode_labels(splits) if classes else (_encode_targets(splits), None)

    rows = {name: _canonical_order(examples) for name, examples in splits.items()}
    whole = splits["train"]
    groups = np.asarray(whole.y) if classes else np.zeros(len(whole), np.int32)
    rng = np.random.RandomState([seed % 2**32, seed >> 32])  # the one generator whose stream NumPy never changes
    for name, share in shares.items():
        held = _hold_out(groups[rows["train"]], max(1, round(share * len(whole))) if share else 0, rng)
        splits[name], rows[name], rows["train"] = whole, rows["train"][held], rows["train"][~held]
        if held.any():
            continue
        if name == "test" or validation:
            raise UsageError(
                f"{whole.source}: its {len(whole):,} examples are too few to split off a {name} set"
                + (
                    f" and keep each of {len(labels):,} classes. For continuous targets, use regression"
                    if labels
                    else ""
                )
                + "."
            )
        rows[name] = rows["train"]
    return {name: _trim(splits[name].take(rows[name])) for name in ("train", "validation", "test")}, labels


def _match_inputs(splits: dict[str, Examples]) -> dict[str, Examples]:
    train = splits["train"]
    channels = max(examples.channels for examples in splits.values())
    for other in splits.values():
        if other.spikes != train.spikes:
            spiking, analog = (other, train) if other.spikes else (train, other)
            raise UsageError(f"{spiking.source} holds spikes (booleans), but {analog.source} holds analog values.")
        binned = train.bin_width is not None and other.bin_width is not None
        if binned and other.bin_width != train.bin_width:
            raise UsageError(
                f"{other.source} has bins of {other.bin_width:g}, but {train.source} of {train.bin_width:g}. "
                "Read it with bin_width=train.bin_width."
            )
        # An event file does not state its channels, and its top few may happen to be silent.
        few, many = sorted((other.channels, train.channels))
        if few != many and not (binned and few > many / 2):
            hint = "If both come from one sensor, set channels." if binned else "Channels are the last axis of x."
            raise UsageError(
                f"{other.source} has {other.channels} channels, but {train.source} has {train.channels}. {hint}"
            )

    def widen(examples: Examples) -> Examples:
        if examples.channels == channels:
            return examples
        x = np.pad(examples.x, ((0, 0), (0, 0), (0, -(-channels // 8) - examples.x.shape[2])))
        return dataclasses.replace(examples, x=x, channels=channels)

    return {name: widen(examples) for name, examples in splits.items()}


def _encode_labels(splits: dict[str, Examples]) -> tuple[dict[str, Examples], tuple[Label, ...]]:
    found = {name: _labels(examples) for name, examples in splits.items()}
    labels, train = natural_order(found["train"]), splits["train"].source
    if len(labels) < 2:
        raise UsageError(f"{train}: every example has the label {labels[0]!r}. Classification needs two classes.")
    index = {label: i for i, label in enumerate(labels)}
    encoded = {}
    for name, examples in splits.items():
        for i, label in enumerate(found[name]):
            if label not in index:
                raise UsageError(
                    f"{examples.source}: example {i} (counting from 0) has the class {label!r}, which {train} lacks. "
                    f"The classes to train on are {listing(labels)}."
                )
        encoded[name] = dataclasses.replace(examples, y=np.array([index[label] for label in found[name]], np.int32))
    return encoded, labels


def _labels(examples: Examples) -> list[Label]:
    y = np.asarray(examples.y)
    if y.size != len(y):
        raise UsageError(
            f"{examples.source}: y must hold one label an example, but has shape {y.shape}. "
            "For one-hot rows, pass y.argmax(axis=1)."
        )
    labels = []
    for i, value in enumerate(y.ravel()):
        if not (value is None or np.isscalar(value)):
            raise UsageError(f"{examples.source}: y[{i}] must be a number or a string, but is {value!r:.60}.")
        if (label := as_label(value)) is None:
            raise UsageError(f"{examples.source}: the label of example {i} (counting from 0) is missing.")
        labels.append(label)
    return labels


def _encode_targets(splits: dict[str, Examples]) -> dict[str, Examples]:
    targets = {name: _targets(examples) for name, examples in splits.items()}
    kinds = {name: f"{y.shape[-1]} targets {'a step' if y.ndim == 3 else 'an example'}" for name, y in targets.items()}
    for name, kind in kinds.items():
        if kind != kinds["train"]:
            raise UsageError(f"{splits[name].source} has {kind}, but {splits['train'].source} has {kinds['train']}.")
    return {name: dataclasses.replace(examples, y=targets[name]) for name, examples in splits.items()}


def _targets(examples: Examples) -> np.ndarray:
    source, y = examples.source, np.asarray(examples.y)
    rows = [np.atleast_1d(numbers(row, source, f"y of example {i}")) for i, row in enumerate(y)]
    for i, row in enumerate(rows):
        if row.ndim != rows[0].ndim or row.ndim > 2 or row.shape[-1] != rows[0].shape[-1] or row.size == 0:
            raise UsageError(
                f"{source}: each example's y must be [targets] or [steps, targets], with the same targets in all, "
                f"but example {i} has shape {row.shape}" + (f" and example 0 has {rows[0].shape}." if i else ".")
            )
    if rows[0].ndim == 1:
        return finite(np.stack(rows), source, "y", ("example", "target"))
    for i, length in enumerate(examples.lengths):
        if len(rows[i]) < length or (len(rows[i]) > length and len(rows[i]) != examples.x.shape[1]):
            raise UsageError(f"{source}: example {i} has {length} steps in x, but {len(rows[i])} in y.")
        rows[i] = finite(rows[i][:length], source, f"y of example {i}", ("step", "target"))
    return pad(rows, source)[0]


def _canonical_order(examples: Examples) -> np.ndarray:
    """Row numbers, ordered by a hash of x. That also mixes the classes. Only equal inputs are ordered by y."""
    keys = [
        (hashlib.blake2b(x[:length].tobytes(), digest_size=16).digest(), y.tobytes())
        for x, length, y in zip(examples.x, examples.lengths, np.asarray(examples.y), strict=True)
    ]
    return np.array(sorted(range(len(keys)), key=keys.__getitem__))


def _hold_out(groups: np.ndarray, count: int, rng: np.random.RandomState) -> np.ndarray:
    """A mask of up to `count` random rows, shared out among the groups by size, that leaves a row in each.

    The k-th row of a group of n has the priority (k + 1/2) / n, as in Sainte-Lague's apportionment. Ties fall by the
    shuffle, so the groups' names play no part.
    """
    shuffle = rng.permutation(len(groups))
    priority = np.empty(len(groups))
    for group in np.unique(groups):
        members = np.flatnonzero(groups[shuffle] == group)
        priority[members] = (np.arange(len(members)) + 0.5) / len(members)
        priority[members[-1]] = np.inf
    chosen = np.argsort(priority, kind="stable")[:count]
    held = np.zeros(len(groups), bool)
    held[shuffle[chosen[priority[chosen] < np.inf]]] = True
    return held


def _trim(examples: Examples) -> Examples:
    """Drops steps that are padding in every example."""
    steps, y = int(examples.lengths.max()), np.asarray(examples.y)
    x = np.ascontiguousarray(examples.x[:, :steps])
    return dataclasses.replace(examples, x=x, y=np.ascontiguousarray(y[:, :steps]) if y.ndim == 3 else y)
