"""Times calls, and holds what was measured."""

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import jax


class Speed(NamedTuple):
    """Of one generation, or one call."""

    backend: str
    seconds: float
    start_seconds: float  # until the first has ended, which is mostly compiling
    step_seconds: float | None = None  # of a run: the compiled generation alone, without validation and logs
    firing_rate: float | None = None
    fitness_mean: float | None = None


class Effort(NamedTuple):
    """A median is of at least this many calls, and of as many more as fit in these seconds."""

    calls: int = 3
    seconds: float = 1.0


def median_seconds(call: Callable[[], object], calls: int, seconds: float = 1.0) -> float:
    """The median time until the arrays that `call` returns are ready. See `Effort`."""
    times: list[float] = []
    while len(times) < calls or (sum(times) < seconds and len(times) < 1000):
        began = time.perf_counter()
        jax.block_until_ready(call())
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def measure(name: str, call: Callable[[], object], effort: Effort) -> Speed:
    """Times a jitted call that has not been compiled yet."""
    start_seconds = median_seconds(call, 1, 0.0)
    return Speed(label(name), median_seconds(call, *effort), start_seconds)


def label(backend: str) -> str:
    """Marks times that say nothing about an accelerator."""
    interpreted = backend.startswith("pallas") and (jax.default_backend() == "cpu" or "interpret=" in backend)
    return f"{backend} (interpreted)" if interpreted else backend
