"""The record that every source of data becomes, and how arrays become one."""

import dataclasses
import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from neuroevo.base.errors import UsageError

SHAPES = "[examples, channels], [examples, steps, channels] or a list of [steps, channels]"


@dataclasses.dataclass(frozen=True, eq=False)
class Examples:
    """N examples, padded with zeros to the longest.

    Attributes:
        x: float32 [N, T, C], or spikes as uint8 [N, T, ceil(C / 8)] from `np.packbits(bitorder="little")`.
        lengths: int32 [N], each at least 1.
        y: labels or targets, one entry an example, or None.
        source: the name that messages use.
        bin_width: the time that a step stands for, if the spikes were binned from events.
    """

    x: np.ndarray = dataclasses.field(repr=False)
    lengths: np.ndarray = dataclasses.field(repr=False)
    channels: int
    spikes: bool
    y: np.ndarray | None = dataclasses.field(repr=False)
    source: str
    bin_width: float | None = None

    def __len__(self) -> int:
        return len(self.lengths)

    def take(self, indices: Any) -> "Examples":
        """The chosen rows, in the order given."""
        rows = np.atleast_1d(np.arange(len(self))[indices if isinstance(indices, slice) else np.asarray(indices)])
        y = None if self.y is None else self.y[rows]
        return dataclasses.replace(self, x=self.x[rows], lengths=self.lengths[rows], y=y)


def check_fits(size: int, source: str, what: str) -> None:
    """Refuses `size` bytes before they are allocated. Splitting makes a copy, so half of the memory is the limit."""
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else 2**36
    if size > memory // 2:
        raise UsageError(
            f"{source}: {what} would take {size / 2**30:,.1f} GiB, more than half of this machine's memory."
        )


def pad(rows: Sequence[np.ndarray], source: str) -> tuple[np.ndarray, np.ndarray]:
    """Stacks rows of [T_i, C] into [N, T, C], and gives their lengths."""
    lengths = np.array([len(row) for row in rows], np.int32)
    shape = (len(rows), int(lengths.max()), rows[0].shape[1])
    what = f"padding {shape[0]:,} examples to the {shape[1]:,} steps of example {lengths.argmax()}"
    check_fits(math.prod(shape) * rows[0].itemsize, source, what)
    padded = np.zeros(shape, rows[0].dtype)
    for target, row in zip(padded, rows, strict=True):
        target[: len(row)] = row
    return padded, lengths


def numbers(value: Any, source: str, place: str) -> np.ndarray:
    """`value` as a boolean or real array. None and masked entries become NaN, for `finite` to report."""
    try:
        if np.ma.is_masked(value):
            return value.astype(np.float64).filled(np.nan)
        array = np.asarray(value)
        if array.dtype.kind in "biuf":
            return array
        if array.dtype.kind in "OV" and not array.dtype.names:  # JAX's bfloat16 is of kind V
            return array.astype(np.float64)
    except (TypeError, ValueError, OverflowError) as error:
        raise UsageError(f"{source}: {place} must be a rectangular array of numbers ({error}).") from None
    raise UsageError(f"{source}: {place} must hold real numbers or booleans, but holds {array.dtype.name}.")


def finite(array: np.ndarray, source: str, place: str, axes: Sequence[str]) -> np.ndarray:
    """`array` as float32, or an error that says where the first unusable value is."""
    with np.errstate(over="ignore", invalid="ignore"):
        result = array.astype(np.float32) + np.float32(0)  # -0.0 becomes 0.0: rows are ordered by their bytes
    if np.isfinite(result).all():
        return result
    at = np.argwhere(~np.isfinite(result))[0]
    value = array[tuple(at)]
    where = ", ".join(f"{axis} {index}" for axis, index in zip(axes, at, strict=True))
    cause = "a missing value (NaN)" if np.isnan(value) else f"{value}, which is not finite in float32"
    raise UsageError(f"{source}: {place}, {where} (counting from 0) is {cause}. Fill it in, or drop the example.")


def pack(spikes: np.ndarray) -> np.ndarray:
    return np.packbits(spikes, axis=-1, bitorder="little")


def from_arrays(x: Any, y: Any, source: str, lengths: Any = None) -> Examples:
    """Checks and pads x: [N, C], [N, T, C] (of which `lengths` [N] steps count), or N rows of [T_i, C]."""
    rows = _rows(x, source)
    if lengths is not None:
        rows = _cut(rows, lengths, source)
    channels, spikes = rows[0].shape[1], rows[0].dtype == bool
    for i, row in enumerate(rows):
        if row.size == 0:
            raise UsageError(f"{source}: example {i} is empty, with {len(row)} steps and {row.shape[1]} channels.")
        if row.shape[1] != channels:
            raise UsageError(
                f"{source}: example {i} has {row.shape[1]} channels, but example 0 has {channels}. "
                "An example is [steps, channels]."
            )
        if (row.dtype == bool) != spikes:
            raise UsageError(f"{source}: example {i} holds {row.dtype}, but example 0 {rows[0].dtype}. Use one type.")
        rows[i] = pack(row) if spikes else finite(row, source, f"x of example {i}", ("step", "channel"))
    return Examples(*pad(rows, source), channels, spikes, per_example(y, len(rows), source), source)


def per_example(y: Any, count: int, source: str) -> np.ndarray | None:
    """y as an array of `count` entries, which are objects if their shapes differ."""
    if y is None:
        return None
    if np.ma.is_masked(y):
        y = y.tolist()  # masked entries become None, which is reported as missing
    try:
        array = np.asarray(y)
    except ValueError:
        array = np.fromiter(y, object)
    if array.ndim == 0 or len(array) != count:
        found = f"{len(array):,} entries" if array.ndim else f"the single value {y!r:.60}"
        raise UsageError(f"{source}: x has {count:,} examples, but y has {found}.")
    return array


def _rows(x: Any, source: str) -> list[np.ndarray]:
    """One [T_i, C] array an example."""
    boxed = isinstance(x, np.ndarray) and x.dtype == object and x.ndim == 1
    if isinstance(x, list | tuple) or boxed:
        rows = [numbers(row, source, f"x of example {i}") for i, row in enumerate(x)]
    elif hasattr(x, "__array__"):
        array = numbers(x, source, "x")
        if array.ndim not in (2, 3):
            raise UsageError(f"{source}: x must be {SHAPES}, but has shape {array.shape}.")
        if array.size == 0:
            raise UsageError(f"{source}: x is empty, with shape {array.shape}.")
        rows = list(array)
    else:
        raise UsageError(f"{source}: x must be {SHAPES}, but is a {type(x).__name__}.")
    if not rows:
        raise UsageError(f"{source}: x has no examples.")
    for i, row in enumerate(rows):
        if row.ndim not in (1, 2) or row.ndim != rows[0].ndim:
            raise UsageError(f"{source}: x must be {SHAPES}, but example {i} has shape {row.shape}.")
    if rows[0].ndim == 2:
        return rows
    if len(odd := [i for i, row in enumerate(rows) if len(row) != len(rows[0])]):
        raise UsageError(
            f"{source}: example {odd[0]} has {len(rows[odd[0]])} channels, but example 0 has {len(rows[0])}. "
            "If these are series of one channel, give each the shape [steps, 1]."
        )
    return [row[None] for row in rows]


def _cut(rows: list[np.ndarray], lengths: Any, source: str) -> list[np.ndarray]:
    lengths = numbers(lengths, source, "lengths")
    if lengths.shape not in ((len(rows),), (len(rows), 1)):
        raise UsageError(f"{source}: x has {len(rows):,} examples, but lengths has shape {lengths.shape}.")
    for i, length in enumerate(lengths.ravel().tolist()):
        if not 1 <= length <= len(rows[i]) or length % 1:
            raise UsageError(
                f"{source}: lengths[{i}] must be a whole number from 1 to {len(rows[i])}, but is {length}."
            )
        rows[i] = rows[i][: int(length)]
    return rows
