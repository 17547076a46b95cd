"""Times one compiled program."""

import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from neuroevo.base.devices import planned_bytes


class Timing(NamedTuple):
    seconds: float
    compile_seconds: float
    peak_bytes: int  # arguments, results and temporaries, as XLA plans them for one device
    result: Any


def median_seconds(call: Callable[[], Any], repeats: int) -> float:
    """Of at least `repeats` calls, and of as many more as fit in a second."""
    times: list[float] = []
    while len(times) < repeats or (sum(times) < 1 and len(times) < 1000):
        start = time.perf_counter()
        jax.block_until_ready(call())
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def measure(function: Callable[..., Any], *arguments: Any, repeats: int) -> Timing:
    start = time.perf_counter()
    compiled = jax.jit(function).lower(*arguments).compile()
    compile_seconds, result = time.perf_counter() - start, jax.block_until_ready(compiled(*arguments))
    return Timing(
        median_seconds(lambda: compiled(*arguments), repeats), compile_seconds, planned_bytes(compiled), result
    )


def label(backend: str) -> str:
    return backend + " (interpreted)" * (backend.startswith("pallas") and jax.default_backend() == "cpu")
