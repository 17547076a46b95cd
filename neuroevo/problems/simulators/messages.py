"""What a run and its workers tell each other. It needs no JAX."""

import mmap
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

# A worker's heartbeat is two integers in shared memory: a count of its calls to the simulator, and what it is doing.
BEATS, PHASE, HEARTBEAT_BYTES = 0, 1, 16
OURS, MAKING, STEPPING = range(3)  # the phases: in our own code, making the simulator, and in its reset or step

Seeds = np.ndarray  # uint32[3]: the simulator's seed, and the words of the key for the net's encoder and device
MOST_METRICS = 32  # numbers of a step's `info` that are kept


def heartbeat(descriptor: int) -> memoryview:
    return memoryview(mmap.mmap(descriptor, HEARTBEAT_BYTES)).cast("q")


class Source(NamedTuple):
    """How a worker makes the simulator."""

    env: str | Callable[..., Any] | Any  # an id or a spec of Gymnasium's, "file.py:make", a function or an instance
    arguments: dict[str, Any]
    steps: int | None  # the user's limit on an episode
    fresh: bool = False  # whether each episode gets a new simulator
    primed: bool = False  # whether a new one is reset once, since it makes its random generators only then


class Played(NamedTuple):
    """One episode."""

    reward: float
    metrics: dict[str, float]
    cut: bool  # whether our limit ended it, and not the simulator
    activity: np.ndarray  # the network's `Activity`, with its leaves in one float32 vector


class Request(NamedTuple):
    method: str  # of `worker.Service`
    arguments: tuple[Any, ...] = ()


class Failure(NamedTuple):
    usage: bool  # whether the text is that of a UsageError, or else a traceback
    text: str
