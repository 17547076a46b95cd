"""Bins events into packed spikes, an example at a time."""

from collections.abc import Callable, Iterable

import numpy as np

from neuroevo.base.errors import UsageError
from neuroevo.data.examples import Examples, check_fits, numbers, pad, warn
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
