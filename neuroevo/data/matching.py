"""Gives later examples the channels of the training set, finding columns by name, and fills in missing values."""

import dataclasses
import math
import os
from collections.abc import Mapping

import numpy as np

from neuroevo.base.errors import UsageError
from neuroevo.data.arrays import is_rows
from neuroevo.data.examples import Examples, as_float32, numbers, row_blocks, stored_origin, warn, within
from neuroevo.data.labels import as_label, listing
from neuroevo.data.recipe import Column, Recipe
from neuroevo.data.sources import as_examples


def prepare_inputs(x: object, recipe: Recipe, channels: int) -> Examples:
    """The inputs for a policy with this recipe and these channels, in their own order.

    x is an array, a list of arrays, a tonic data set or an `Examples`. Arrays are arranged by the recipe's layout
    only if their last axis does not hold the channels already.
    """
    if isinstance(x, str | os.PathLike):
        raise UsageError(f"x is the name of a file. Give ne.read_examples({os.fspath(x)!r}, like=policy).")
    if isinstance(x, Mapping):
        raise UsageError("x is a dict. Give an array with a row for each example, or read a table with like=policy.")
    if hasattr(x, "to_frame") and recipe.columns and not is_rows(x):  # a Series of pandas is one row, or one column
        names = {column.name.casefold() for column in recipe.columns}
        x = x.to_frame().T if names & {str(name).casefold() for name in getattr(x, "index", ())} else x.to_frame()
    like = recipe
    if isinstance(x, list | tuple) or hasattr(x, "__array__"):
        if recipe.layout is not None and _ends_in_channels(x, channels):
            like = dataclasses.replace(recipe, layout=None)
        x = (x, None)
    examples = conform(as_examples(x, "x", like), recipe, channels, "the policy")
    if recipe.window and not examples.recipe.window and (examples.lengths != recipe.window).any():
        raise UsageError(
            f"{examples.source}: the policy takes windows, as an array [examples, {recipe.window}, {channels}]. "
            "To have a recording cut into windows, give it as a DataFrame, or read it with like=policy."
        )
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


def match_splits(splits: Mapping[str, Examples]) -> dict[str, Examples]:
    """Each with the channels of the one under "train"."""
    train = splits["train"]
    channels = train.channels
    for other in splits.values():
        if other.spikes != train.spikes:
            spiking, analog = (other, train) if other.spikes else (train, other)
            raise UsageError(f"{spiking.source} holds spikes (booleans), but {analog.source} holds analog values.")
        if train.bin_width and other.bin_width and other.channels < 2 * train.channels:
            channels = max(channels, other.channels)
    return {name: conform(examples, train.recipe, channels, train.source) for name, examples in splits.items()}


def conform(examples: Examples, recipe: Recipe, channels: int, owner: str) -> Examples:
    """`examples` with the `channels` that `recipe` describes. `owner` is whose recipe it is, for messages."""
    _check_bins(examples, recipe, owner)
    if recipe.columns is not None and examples.recipe.columns not in (None, recipe.columns):
        examples = _select_columns(examples, recipe.columns, owner)
    binned = recipe.bin_width is not None and examples.bin_width is not None
    # An event file does not state its channels, and its top few may happen to be silent.
    if binned and channels / 2 < examples.channels < channels:
        x = np.pad(examples.x, ((0, 0), (0, 0), (0, -(-channels // 8) - examples.x.shape[2])))
        examples = dataclasses.replace(examples, x=x, channels=channels)
    if examples.channels != channels:
        hint = "If both come from one sensor, set channels." if binned else "Channels are the last axis of x."
        if any(x.categories for each in (recipe, examples.recipe) for x in each.columns or ()):
            hint = "A table's column of text has a channel for each category. Read the file with like=."
        raise UsageError(f"{examples.source} has {examples.channels} channels, but {owner} has {channels}. {hint}")
    if not examples.spikes and examples.recipe.origin != recipe.origin:
        examples = _move_origin(examples, recipe, owner)
    return examples


def _check_bins(examples: Examples, recipe: Recipe, owner: str) -> None:
    if recipe.bin_width is None or examples.bin_width is None:
        return
    if not math.isclose(examples.bin_width, recipe.bin_width, rel_tol=1e-12):
        raise UsageError(
            f"{examples.source} has bins of {examples.bin_width:g}, but {owner} of {recipe.bin_width:g}. "
            f"Read it with like=, or with bin_width={recipe.bin_width!r}."
        )


def _select_columns(examples: Examples, columns: tuple[Column, ...], owner: str) -> Examples:
    """Finds each column by its name, and each category by its text."""
    source, own = examples.source, examples.recipe
    position = {channel: i for i, channel in enumerate(own.channel_names)}
    present = {column.name.casefold(): column for column in own.columns or ()}
    if lacking := [column.name for column in columns if column.name.casefold() not in present]:
        raise UsageError(
            f"{source} lacks columns that {owner} has: {listing(lacking)}. Read it with like=, if it has them."
        )
    wanted = [channel for column in columns for channel in column.channels]
    x, origin = np.zeros((*examples.x.shape[:2], len(wanted)), np.float32), np.zeros(len(wanted))
    valid = within(examples.lengths, x.shape[1])
    for i, (name, category) in enumerate(wanted):
        if (name, category) in position:
            x[..., i] = examples.x[..., position[name, category]]
            origin[i] = own.origin[position[name, category]] if own.origin else 0.0
        elif category is None:
            found = listing(present[name].categories or ())
            raise UsageError(f"{source}: the column {name!r} holds text ({found}), but numbers in {owner}.")
        elif (name, None) in position and isinstance(number := as_label(category), int | float):
            x[..., i] = valid & (examples.x[..., position[name, None]] == np.float32(number))
    for column in columns:
        if new := set(present[column.name.casefold()].categories or ()) - set(column.categories or ()):
            warn(source, f"the column {column.name!r} has {listing(new)}, which {owner} lacks. They count as missing.")
    recipe = dataclasses.replace(own, columns=columns, origin=stored_origin(origin))
    return dataclasses.replace(examples, x=x, channels=len(wanted), recipe=recipe)


def _move_origin(examples: Examples, recipe: Recipe, owner: str) -> Examples:
    old, new = (np.array(origin or [0.0] * examples.channels) for origin in (examples.recipe.origin, recipe.origin))
    x, valid = examples.x.copy(), within(examples.lengths, examples.x.shape[1])
    for channel in np.flatnonzero(old != new):
        values = x[..., channel][valid].astype(np.float64)
        if old[channel] == 0 and values.min() == values.max():
            raise UsageError(
                f"{examples.source}: channel {channel} was rounded to float32, which cannot tell the values of "
                f"{owner} apart. Read the file with like=."
            )
        x[..., channel][valid] = as_float32(values + (old[channel] - new[channel]))
    return dataclasses.replace(examples, x=x, recipe=dataclasses.replace(examples.recipe, origin=recipe.origin))


def has_gaps(examples: Examples) -> bool:
    return not examples.spikes and bool(np.isnan(examples.x.min()))


def channel_means(examples: Examples) -> tuple[float, ...]:
    """Of the values that are there. 0 for a channel with none."""
    total, count = np.zeros(examples.channels), np.zeros(examples.channels)
    for rows in row_blocks(examples.x.shape):
        values = examples.x[rows][within(examples.lengths[rows], examples.x.shape[1])]
        total += np.nansum(values, 0, dtype=np.float64)
        count += (~np.isnan(values)).sum(0)
    return tuple(as_float32(total / np.maximum(count, 1)).tolist())


def fill_gaps(x: np.ndarray, means: tuple[float, ...]) -> None:
    """Replaces each NaN in x [N, T, C], in place."""
    for rows in row_blocks(x.shape):
        np.copyto(x[rows], np.array(means, np.float32), where=np.isnan(x[rows]))
