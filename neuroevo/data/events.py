"""Bins events into packed spikes, an example at a time: those of Spiking Heidelberg files and of tonic data sets."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from neuroevo.base.errors import UsageError, require
from neuroevo.data.arrays import from_arrays, per_example
from neuroevo.data.examples import Examples, check_fits, numbers, pack, pad, try_apart, warn
from neuroevo.data.recipe import Recipe, Start

MAX_CHANNELS = 2**22  # twice the pixels of an HD event camera, with both polarities
MICROSECONDS = 1e6  # in a second

Events = tuple[np.ndarray, np.ndarray]  # one example's times and channels


def bin_events(
    read: Callable[[], Iterable[Events]], count: int, source: str, like: Recipe, *, per_second: float = 1.0
) -> Examples:
    """Bins the `count` examples that each call of `read` yields. Their times count `per_second` to the second."""
    firsts, lasts, top = _survey(read(), like.channels, source)
    if top < 0 and (like.bin_width is None or like.channels is None):
        raise UsageError(f"{source}: no example has any event.")
    channels = like.channels or top + 1
    width = _given_width(like, per_second)
    window = None if width is None else width * like.steps
    start = like.start or _start(firsts, lasts, window, source)
    if start == "zero" and (firsts < 0).any():
        raise UsageError(f"{source}: there are events before time 0, from {firsts.min():g} on. Set start to first.")
    span = float((lasts - firsts if start == "first" else lasts).max(initial=0.0))
    if not width:  # a hair wider than span / steps, or the last event would open a bin of its own
        width = span / like.steps * (1 + 1e-9) or 1.0

    rows, merged, longest = [], 0, 0
    for i, events in enumerate(read()):
        times, units = _checked(events, channels, f"{source}: example {i}")
        if start == "first":
            times = times - times.min(initial=np.inf)
        with np.errstate(over="ignore"):
            bins = np.clip(times / width, 0, 2.0**40).astype(np.int64)
        counts = np.bincount(units)
        length = max(like.steps, int(bins.max(initial=0)) + 1)
        if length > longest:
            longest = length
            what = f"{count:,} examples of {channels:,} channels and {length:,} steps, as in example {i},"
            check_fits(count * length * -(-channels // 8), source, what)
        crowded = counts[units] > length
        row = np.zeros((length, -(-channels // 8)), np.uint8)
        for at, unit in ((bins[crowded], units[crowded]), _spread(bins[~crowded], units[~crowded], length)):
            np.bitwise_or.at(row, (at, unit >> 3), (1 << (unit & 7)).astype(np.uint8))
        merged += len(units) - int(np.bitwise_count(row).sum())
        rows.append(row)
    if merged:
        warn(
            source,
            f"some channels have more events than there are steps, so {merged:,} events were merged with others "
            "in their bins. More steps would keep them.",
        )
    recipe = Recipe(
        steps=like.steps,
        bin_width=like.bin_width or width / per_second,
        channels=like.channels,
        start="first" if start == "first" else like.start,
    )
    return Examples(*pad(rows, source), channels, True, None, source, recipe)


def _survey(examples: Iterable[Events], channels: int | None, source: str) -> tuple[np.ndarray, np.ndarray, int]:
    """The first and the last time of each example that has events, and the highest channel."""
    firsts, lasts, top = [], [], -1
    for i, events in enumerate(examples):
        times, units = _checked(events, channels, f"{source}: example {i}")
        if len(times):
            firsts.append(times.min())
            lasts.append(times.max())
            top = max(top, int(units.max()))
    return np.array(firsts), np.array(lasts), top


def _given_width(like: Recipe, per_second: float) -> float | None:
    """The recipe's bin width in the unit of the events' times."""
    if like.bin_width is None:
        return None
    width = like.bin_width
    # Rounded, so that 1e-5 seconds are exactly 10 microseconds.
    return width if per_second == 1 else float(f"{width * per_second:.15g}")


def _start(firsts: np.ndarray, lasts: np.ndarray, window: float | None, source: str) -> Start:
    """Whether each recording's clock starts with it, so that a late first event means something, or runs on.

    `window` is the time that the steps cover, if that is settled.
    """
    if (firsts < 0).any():
        warn(source, "there are negative times, so each recording is taken to start at its first event.")
        return "first"
    longest, end = (lasts - firsts).max(initial=0.0), lasts.max(initial=0.0)
    if end <= 4 * longest or (window and end <= 2 * window):
        return "zero"
    others = np.searchsorted(np.sort(firsts), lasts, "right") - np.searchsorted(np.sort(lasts), firsts, "left") - 1
    apart = others.mean() < 0.2 * (len(firsts) - 1)  # a recording overlaps with few of the others
    facts = f"no recording lasts more than {longest / end:.2g} of the time from 0 to the last event"
    if longest > 0 and (apart or end > 1000 * longest or firsts.min() > 0.75 * end):
        warn(source, f"{facts}, so each is taken to start at its first event. If its delay matters, set start to zero.")
        return "first"
    if longest > 0:
        warn(source, f"{facts}. If their clocks do not start with them, set start to first.")
    elif firsts.min() > 0.75 * end:
        warn(source, "each recording's events have one time, far from 0. Were the times rounded, as float32 does?")
    return "zero"


def _spread(bins: np.ndarray, units: np.ndarray, length: int) -> Events:
    """Gives each of a channel's events a bin of its own, since a bit cannot count to two.

    An event whose bin is taken waits for the next free one. A queue that would run past the end backs up instead.
    """
    units, bins = np.divmod(np.sort(units * length + bins), length)
    index = np.arange(len(bins))
    apart = units * (length + len(bins))  # keeps the running maximum from crossing into the next channel
    queued = np.maximum.accumulate(bins - index + apart) - apart + index
    remaining = np.searchsorted(units, units, side="right") - index
    return np.minimum(queued, length - remaining), units


def _checked(events: Events, channels: int | None, place: str) -> Events:
    with np.errstate(invalid="ignore"):
        times, units = (numbers(part, place, "an event list").astype(np.float64) for part in events)
    if times.ndim != 1 or times.shape != units.shape:
        raise UsageError(f"{place} must have one unit for each time, but has shapes {units.shape} and {times.shape}.")
    if (bad := ~np.isfinite(times)).any():
        raise UsageError(f"{place}, event {bad.argmax()} has time {times[bad][0]}. Times must be finite.")
    limit = channels or MAX_CHANNELS
    if (bad := ~((units >= 0) & (units < limit) & (units == np.floor(units)))).any():
        raise UsageError(
            f"{place}, event {bad.argmax()} is on channel {units[bad][0]:g}. "
            f"Channels are whole numbers from 0 to {limit - 1:,}."
        )
    return times, units.astype(np.int64)


# Spiking Heidelberg files

LAYOUT = ("spikes/times", "spikes/units", "labels")
PATIENCE = 5.0  # seconds of processor time for `AT_ONCE` examples, which take milliseconds
AT_ONCE = 16
# One damaged byte can make the HDF5 library crash, spin for ever or ask for gigabytes, none of which Python can catch.
# The limit is on processor time, so that a slow disk never counts as a hang.
TRIAL = f"""
import contextlib, os, signal, sys, h5py
with contextlib.suppress(ImportError, ValueError, OSError):
    import resource
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (2**30 + os.path.getsize(sys.argv[1]),) * 2)
def allow_time():
    if hasattr(signal, "setitimer"):
        signal.setitimer(signal.ITIMER_PROF, float(sys.argv[2]))
allow_time()
with h5py.File(sys.argv[1], "r") as file:
    for array in map(file.get, {LAYOUT}):
        for first in range(0, len(array) if getattr(array, "shape", ()) else 0, {AT_ONCE}):
            array[first : first + {AT_ONCE}]
            allow_time()
"""


def read_heidelberg(path: Path, like: Recipe) -> Examples:
    h5py = require("h5py", "h5")
    try_apart(TRIAL, path, "an HDF5 file", PATIENCE)
    with h5py.File(path, "r") as file:
        for name in LAYOUT:
            if not getattr(file.get(name), "shape", ()):
                raise UsageError(f"{path}: there is no array {name}. The layout is {', '.join(LAYOUT)}.")
        times, units, labels = (file[name] for name in LAYOUT)
        if not len(times) == len(units) == len(labels) > 0:
            found = ", ".join(f"{name} has {len(file[name]):,}" for name in LAYOUT)
            raise UsageError(f"{path}: every array needs one row an example, but {found}.")

        def read() -> Iterator[Events]:
            for first in range(0, len(times), AT_ONCE):
                some = (map(np.atleast_1d, array[first : first + AT_ONCE]) for array in (times, units))
                yield from zip(*some, strict=True)

        y = np.array(labels[:].tolist()) if labels.dtype == object else labels[:]
        return dataclasses.replace(bin_events(read, len(y), str(path), like), y=y)


# Tonic data sets, or anything else whose items are (example, label). Tonic itself is never imported.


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
