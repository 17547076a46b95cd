"""Turns arrays into examples a block of rows at a time, so that no second copy of the whole is made."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeGuard

import numpy as np

from neuroevo.base.errors import UsageError
from neuroevo.data.examples import (
    Examples,
    as_float32,
    numbers,
    origin_between,
    pack,
    padded_shape,
    row_blocks,
    stored_origin,
    unusable,
    within,
)
from neuroevo.data.recipe import Layout, Recipe

SHAPES = "[examples, channels], [examples, steps, channels] or a list of [steps, channels]"


def is_rows(x: object) -> TypeGuard[Sequence[object] | np.ndarray]:
    """Whether x holds its examples one by one, so that their shapes may differ."""
    return isinstance(x, list | tuple) or (isinstance(x, np.ndarray) and x.dtype == object and x.ndim == 1)


def from_arrays(x: object, y: object, source: str, like: Recipe, lengths: object = None) -> Examples:
    """Checks and pads x: [N, C], [N, T, C] (of which `lengths` [N] steps count), or N rows of [T_i, C].

    `like.layout` says what other axes mean. `like.origin`, if there is one, is subtracted.
    """
    if is_rows(x):
        return _from_rows(x, y, source, like, lengths)
    if not hasattr(x, "__array__"):
        raise UsageError(f"{source}: x must be {SHAPES}, but is a {type(x).__name__}.")
    return _from_array(numbers(x, source, "x"), y, source, like, lengths)


def _from_array(x: np.ndarray, y: object, source: str, like: Recipe, lengths: object) -> Examples:
    if 0 in x.shape:
        raise UsageError(f"{source}: x is empty, with shape {x.shape}.")
    sample = _arrange(np.empty((0, *x.shape[1:])), like.layout) if x.shape else np.empty(0)
    if sample.ndim != 3:
        fix = "Flatten each image or frame."
        if len(x.shape) < 2:
            fix = "Give x[None] for one example, or x[:, None] for one channel."
        raise UsageError(f"{source}: x must be {SHAPES}, but has shape {x.shape}. {fix}")
    steps, channels = sample.shape[1:]
    cut = _lengths(lengths, np.full(x.shape[0], steps, np.int32), source)

    def read() -> Iterator[np.ndarray]:
        return (_arrange(x[rows], like.layout) for rows in row_blocks(x.shape))

    return _assemble(read, cut, channels, x.dtype, y, source, like)


def _arrange(block: np.ndarray, layout: Layout | None) -> np.ndarray:
    """Rows of an array as [rows, T, C], if the layout allows it."""
    count, *shape = block.shape
    if not shape:
        return block
    if layout == "series":
        return block.reshape(count, math.prod(shape), 1)
    if layout == "flat" or len(shape) == 1:
        return block.reshape(count, 1, math.prod(shape))
    if layout == "frames":
        return block.reshape(count, shape[0], math.prod(shape[1:]))
    return block.swapaxes(1, 2) if layout == "channels_first" else block


def _from_rows(x: Sequence[object] | np.ndarray, y: object, source: str, like: Recipe, lengths: object) -> Examples:
    given = [numbers(row, source, f"x of example {i}") for i, row in enumerate(x)]
    if not given:
        raise UsageError(f"{source}: x has no examples.")
    rows = [_arrange(row[None], like.layout)[0] for row in given]
    for i, row in enumerate(rows):
        if row.ndim != 2 or given[i].ndim != given[0].ndim:
            raise UsageError(f"{source}: x must be {SHAPES}, but example {i} has shape {given[i].shape}.")
        if row.size == 0:
            raise UsageError(f"{source}: example {i} is empty, with {len(row)} steps and {row.shape[1]} channels.")
        if row.shape[1] != rows[0].shape[1]:
            hint = "An example is [steps, channels]."
            if given[i].ndim == 1:
                hint = "If these are series of one channel, give each the shape [steps, 1]."
            raise UsageError(
                f"{source}: example {i} has {row.shape[1]} channels, but example 0 has {rows[0].shape[1]}. {hint}"
            )
        if (row.dtype == bool) != (rows[0].dtype == bool):
            raise UsageError(f"{source}: example {i} holds {row.dtype}, but example 0 {rows[0].dtype}. Use one type.")
    cut = _lengths(lengths, np.array([len(row) for row in rows], np.int32), source)
    channels, dtype = rows[0].shape[1], np.result_type(*{row.dtype for row in rows})

    def read() -> Iterator[np.ndarray]:
        for chosen in row_blocks((len(rows), int(cut.max()), channels)):
            block = np.zeros((len(cut[chosen]), cut[chosen].max(), channels), dtype)
            for target, row, length in zip(block, rows[chosen], cut[chosen], strict=True):
                target[:length] = row[:length]
            yield block

    return _assemble(read, cut, channels, dtype, y, source, like)


def _assemble(
    read: Callable[[], Iterator[np.ndarray]],
    lengths: np.ndarray,
    channels: int,
    dtype: np.dtype,
    y: object,
    source: str,
    like: Recipe,
) -> Examples:
    """`read` yields blocks of [rows, steps, C], with anything beyond each row's length."""

    def blocks() -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        first = 0
        for block in read():
            own = lengths[first : first + len(block)]
            yield first, block[:, : own.max()], within(own, own.max())[..., None]
            first += len(block)

    spikes, labels = dtype.kind == "b", per_example(y, len(lengths), source)
    if spikes:
        x = np.zeros(padded_shape(lengths, -(-channels // 8), 1, source), np.uint8)
        for first, block, valid in blocks():
            x[first : first + len(block), : block.shape[1]] = pack(block & valid)
        return Examples(x, lengths, channels, True, labels, source, Recipe(layout=like.layout))

    x = np.zeros(padded_shape(lengths, channels, 4, source), np.float32)
    origin = _origin((block[valid[..., 0]] for _, block, valid in blocks()), channels, dtype, source, like)
    for first, block, valid in blocks():
        values = as_float32(np.where(valid, block - origin if origin.any() else block, 0))
        if not np.isfinite(values).all():
            row, step, channel = np.argwhere(~np.isfinite(values))[0]
            place = f"{source}: x of example {first + row}, step {step}, channel {channel}"
            raise unusable(block[row, step, channel], place)
        x[first : first + len(block), : block.shape[1]] = values
    recipe = Recipe(layout=like.layout, origin=stored_origin(origin))
    return Examples(x, lengths, channels, False, labels, source, recipe)


def _origin(blocks: Iterator[np.ndarray], channels: int, dtype: np.dtype, source: str, like: Recipe) -> np.ndarray:
    """[C]: the recipe's origin, or else one that suits these blocks of [steps, C]."""
    if like.origin is not None and len(like.origin) == channels:
        if dtype.kind == "f" and dtype.itemsize < 8:
            channel = np.flatnonzero(like.origin)[0]
            raise UsageError(
                f"{source}: channel {channel} varies so little around {like.origin[channel]:g} that {dtype.name} "
                "cannot tell its values apart. Give a NumPy array of float64."
            )
        return np.array(like.origin)
    if np.can_cast(dtype, np.float32):
        return np.zeros(channels)
    low, high = np.full(channels, np.inf), np.full(channels, -np.inf)
    for block in blocks:
        low, high = np.fmin(low, block.min(0)), np.fmax(high, block.max(0))
    return origin_between(low, high)


def _lengths(given: object, steps: np.ndarray, source: str) -> np.ndarray:
    """int32 [N]: how many of each example's `steps` count."""
    if given is None:
        return steps
    lengths = numbers(given, source, "lengths")
    if lengths.shape not in ((len(steps),), (len(steps), 1)):
        raise UsageError(f"{source}: x has {len(steps):,} examples, but lengths has shape {lengths.shape}.")
    lengths = lengths.ravel()
    if (bad := ~((lengths >= 1) & (lengths <= steps) & (lengths == np.floor(lengths)))).any():
        i = bad.argmax()
        raise UsageError(f"{source}: lengths[{i}] must be a whole number from 1 to {steps[i]}, but is {lengths[i]}.")
    return lengths.astype(np.int32)


def per_example(y: Any, count: int, source: str, name: str = "y") -> np.ndarray | None:
    """y as an array of `count` entries, which are objects if their shapes differ."""
    if y is None:
        return None
    if np.ma.is_masked(y):
        y = y.tolist()  # masked entries become None, which means missing
    if hasattr(y, "isna") and y.isna().to_numpy().any():  # and so do those that pandas marks
        y = y.to_numpy(object, na_value=None)
    try:
        array = np.asarray(y)
    except ValueError:
        array = np.fromiter(y, object)
    if array.ndim == 0 or len(array) != count:
        found = f"{len(array):,} entries" if array.ndim else f"the single value {y!r:.60}"
        raise UsageError(f"{source}: x has {count:,} examples, but {name} has {found}.")
    return array
