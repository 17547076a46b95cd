"""Bins events into packed spikes, an example at a time, and loses none."""

from collections.abc import Callable, Iterable

import numpy as np

from neuroevo.base.errors import UsageError
from neuroevo.data.examples import Examples, check_fits, numbers, pad

MAX_CHANNELS = 2**22  # twice the pixels of an HD event camera, with both polarities

Events = tuple[np.ndarray, np.ndarray]  # one example's times and channels


def bin_events(
    read: Callable[[], Iterable[Events]],
    count: int,
    source: str,
    *,
    steps: int,
    bin_width: float | None,
    channels: int | None,
) -> Examples:
    """Bins the `count` examples that `read()` yields. It is read twice if the width or the channels are open."""
    if bin_width is None or channels is None:
        last, top = 0.0, -1
        for i, events in enumerate(read()):
            times, units = _checked(events, channels, f"{source}: example {i}")
            last, top = max(last, times.max(initial=0.0)), max(top, units.max(initial=-1))
        if top < 0:
            raise UsageError(f"{source}: no example has any event.")
        # A hair wider than last / steps, or the last event would open a bin of its own.
        bin_width = bin_width or float(last / steps * (1 + 1e-9)) or 1.0
        channels = channels or int(top) + 1
    width = -(-channels // 8)
    rows = []
    for i, events in enumerate(read()):
        times, units = _checked(events, channels, f"{source}: example {i}")
        with np.errstate(over="ignore"):
            bins = np.minimum(times / bin_width, 2.0**40).astype(np.int64)
        length = max(steps, int(bins.max(initial=0)) + 1, int(np.bincount(units).max(initial=0)))
        what = f"{count:,} examples of {channels:,} channels and the {length:,} steps that example {i} needs"
        check_fits(count * length * width, source, what)
        bins, units = _spread(bins, units, length)
        row = np.zeros((length, width), np.uint8)
        np.bitwise_or.at(row, (bins, units >> 3), (1 << (units & 7)).astype(np.uint8))
        rows.append(row)
    return Examples(*pad(rows, source), channels, True, None, source, bin_width)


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
    if (bad := ~((times >= 0) & (times < np.inf))).any():
        raise UsageError(f"{place}, event {bad.argmax()} has time {times[bad][0]}. Times are finite and start at 0.")
    limit = channels or MAX_CHANNELS
    if (bad := ~((units >= 0) & (units < limit) & (units == np.floor(units)))).any():
        raise UsageError(
            f"{place}, event {bad.argmax()} is on channel {units[bad][0]:g}. "
            f"Channels are whole numbers from 0 to {limit - 1:,}."
        )
    return times, units.astype(np.int64)
