"""Times a call, one generation of a workload, and the generations of its default runs."""

import statistics
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax

import neuroevo as ne
from neuroevo.bench import workloads
from neuroevo.bench.workloads import Workload
from neuroevo.kernels import pallas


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


# What is ready to be timed. Compiling and timing are apart, so that the report can compile several cases at once.
Timer = Callable[[], Speed]


def median_seconds(call: Callable[[], object], calls: int, seconds: float = 1.0) -> float:
    """The median time until the arrays that `call` returns are ready. See `Effort`."""
    times: list[float] = []
    while len(times) < calls or (sum(times) < seconds and len(times) < 1000):
        began = time.perf_counter()
        jax.block_until_ready(call())
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def compiled(name: str, call: Callable[[], object], effort: Effort) -> Timer:
    """For a jitted call that has not been compiled yet."""
    start_seconds = median_seconds(call, 1, 0.0)
    return lambda: Speed(label(name), median_seconds(call, *effort), start_seconds)


def label(backend: str) -> str:
    """Marks times that say nothing about an accelerator."""
    interpreted = backend.startswith("pallas") and (jax.default_backend() == "cpu" or "interpret=" in backend)
    return f"{backend} (interpreted)" if interpreted else backend


def block_shapes(neurons: int, rows: int, recurrence: str = "full", *, episodes: bool = False) -> list[str]:
    """A back end's name for each shape that suits the present device. The first, "pallas", is the rule's own choice."""
    offered = pallas.candidates(neurons, rows, recurrence, episodes=episodes)
    return [f"pallas:{options}" if options else "pallas" for options in offered]


class Window(NamedTuple):
    """From the end of one generation to the end of a later one. By the first, the firing rate has left its start."""

    first: int
    last: int


def default_runs(
    shape: Workload, strategy: str, backend: str, seeds: Sequence[int], window: Window, rate: float | None = None
) -> Speed:
    """The median over seeds of a generation's time and firing rate, in runs that set nothing but the shapes.

    A callback stops each run, since fewer `generations` would shorten its schedules too. `rate` is a firing target.
    """
    task, network = workloads.task(shape), workloads.network(shape)
    search = ne.strategy(strategy, population=shape.population)
    options: dict[str, Any] = {"backend": backend, "callback": lambda report: report.generation >= window.last}
    if rate is not None:
        options["firing_target"] = rate
    speeds = []
    with tempfile.TemporaryDirectory() as folder:
        for index, seed in enumerate(seeds):
            run = ne.evolve(task, network, search, out=Path(folder, str(index)), quiet=True, seed=seed, **options)
            assert run.result is not None
            speeds.append(within(run.history, window, run.result["backend"]))
    medians = {
        name: statistics.median(getattr(speed, name) for speed in speeds)
        for name in ("seconds", "step_seconds", "firing_rate")
    }
    return speeds[0]._replace(**medians)  # only the first seed's start includes compiling


def within(history: Sequence[Mapping[str, float]], window: Window, backend: str) -> Speed:
    """Reads a run's speed from its history. `seconds` is all that the user waits for, with validation and logs."""
    before, lines = history[window.first - 1], history[window.first : window.last]
    return Speed(
        label(backend),
        seconds=(lines[-1]["seconds"] - before["seconds"]) / len(lines),
        start_seconds=history[0]["seconds"],
        step_seconds=statistics.mean(1 / line["generations_per_second"] for line in lines),
        firing_rate=statistics.mean(line["firing_rate"] for line in lines),
    )


def first_generation(shape: Workload, strategy: str, backend: str, effort: Effort) -> Timer:
    """Times a fresh search's first generation over and over. That suits the dense back ends, at any firing rate."""
    task = workloads.task(shape)
    timer = _repeat(task, shape, strategy, backend, effort)
    workloads.warn_if_stepwise(task, workloads.network(shape), backend)
    return timer


def search_seconds(shape: Workload, strategy: str, effort: Effort) -> float:
    """The time of ask and tell: a generation whose task never calls the network."""
    idle = ne.Task(lambda net, key: jax.random.uniform(key), inputs=shape.inputs, outputs=shape.outputs)
    return _repeat(idle, shape, strategy, "xla", effort)().seconds


def _repeat(task: ne.Task, shape: Workload, strategy: str, backend: str, effort: Effort) -> Timer:
    began, key = time.perf_counter(), jax.random.key(1)
    search = ne.strategy(strategy, population=shape.population)
    init, step = ne.evolution(task, workloads.network(shape), search, backend=backend)
    state = init(jax.random.key(0))
    info = jax.device_get(step(key, state)[1])
    start_seconds = time.perf_counter() - began
    return lambda: Speed(
        label(backend),
        median_seconds(lambda: step(key, state), *effort),
        start_seconds,
        firing_rate=float(info["firing_rate"]) if "firing_rate" in info else None,
        fitness_mean=float(info["fitness_mean"]),
    )
