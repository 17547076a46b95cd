"""Reads a tonic data set, or anything else whose items are (example, label). Tonic itself is never imported."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from neuroevo.base.errors import UsageError
from neuroevo.data.arrays import from_arrays, per_example
from neuroevo.data.events import MICROSECONDS, Events, bin_events
from neuroevo.data.examples import Examples, numbers, pack, pad
from neuroevo.data.recipe import Recipe


def from_dataset(dataset: Any, source: str, like: Recipe) -> Examples:
    """Raw events are binned, with times in microseconds as tonic has them. Frames are taken as they are."""
    count = len(dataset)
    if count == 0:
        raise UsageError(f"{source}: the data set has no examples.")
    labels: list[Any] = [None] * count

    def items() -> Iterator[np.ndarray]:
        for i in range(count):
            item = dataset[i]
            if not isinstance(item, tuple | list) or len(item) != 2:
                raise UsageError(f"{source}: item {i} must be (events or frames, label), but is {item!r:.60}.")
            labels[i] = item[1]
            yield (
                item[0] if getattr(np.asarray(item[0]).dtype, "names", None) else numbers(item[0], source, f"item {i}")
            )

    first, sensor = next(items()), _sensor_size(dataset)
    if first.dtype.names:
        if sensor is None:
            raise UsageError(f"{source}: raw events need the data set's sensor_size. Set it to (width, height, 2).")

        def read() -> Iterator[Events]:
            return (_events(events, sensor, f"{source}: example {i}") for i, events in enumerate(items()))

        like = dataclasses.replace(like, channels=math.prod(sensor))
        examples = bin_events(read, count, source, like, per_second=MICROSECONDS)
    elif first.dtype == bool or (sensor and first.dtype.kind in "iu"):
        examples = _from_frames(items(), source)
    else:
        examples = from_arrays([_flat(frames) for frames in items()], None, source, Recipe(origin=like.origin))
    return dataclasses.replace(examples, y=per_example(labels, count, source))


def _sensor_size(dataset: Any) -> tuple[int, int, int] | None:
    """(width, height, polarities), looked for through wrappers such as caches, slices and subsets."""
    while dataset is not None:
        size = getattr(dataset, "sensor_size", None)
        if isinstance(size, tuple | list | np.ndarray) and 1 <= len(size) <= 3:
            width, height, polarities = (*map(int, size), 1, 1)[:3]
            return width, height, polarities
        dataset = getattr(dataset, "dataset", None)
    return None


def _events(events: np.ndarray, sensor: tuple[int, int, int], place: str) -> Events:
    """Numbers the channels as a flattened frame does: by polarity, then row, then column."""
    fields = events.dtype.names or ()
    if "t" not in fields or "x" not in fields:
        raise UsageError(f"{place} must have the fields t and x, but has {fields}.")
    units = np.zeros(events.shape, np.int64)
    for field, size in zip("pyx", reversed(sensor), strict=True):
        index = events[field].astype(np.int64) if field in fields else np.zeros_like(units)
        if field == "p" and size <= 2:  # OFF is written as 0 or -1, and a sole polarity as 0 or 1
            index = np.clip(index, 0, size - 1)
        if (bad := (index < 0) | (index >= size)).any():
            raise UsageError(f"{place}, event {bad.argmax()} has {field} = {index[bad][0]}, outside sensor {sensor}.")
        units = units * size + index
    return events["t"], units


def _flat(frames: np.ndarray) -> np.ndarray:
    return frames.reshape(len(frames), math.prod(frames.shape[1:])) if frames.ndim > 2 else np.atleast_2d(frames)


def _from_frames(items: Iterator[np.ndarray], source: str) -> Examples:
    """A spike wherever a frame counts an event."""
    rows, channels = [], 0
    for i, frames in enumerate(map(_flat, items)):
        channels = channels or frames.shape[1]
        if frames.shape[1] != channels or channels == 0:
            raise UsageError(f"{source}: example {i} has {frames.shape[1]} channels, but example 0 has {channels}.")
        if not (frames >= 0).all():
            raise UsageError(f"{source}: example {i} has negative or missing counts. Frames of floats stay analog.")
        rows.append(pack(frames > 0 if len(frames) else np.zeros((1, channels), bool)))
    return Examples(*pad(rows, source), channels, True, None, source)
