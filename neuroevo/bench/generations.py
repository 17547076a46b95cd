"""Times whole generations of a workload: the baseline, then each strategy on each back end."""

import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import neuroevo as ne
from neuroevo.bench import plain, timing, workloads
from neuroevo.bench.workloads import Workload
from neuroevo.model import backends as choice

Row = dict[str, Any]


def _split(state: Any, ask: Any, evaluate: Any, tell: Any, repeats: int) -> Row:
    """Each phase as a program of its own. Their sum can exceed a generation, in which they fuse."""
    key = jax.random.key(1)
    asked = timing.measure(ask, key, state, repeats=repeats)
    population, state = asked.result
    evaluated = timing.measure(evaluate, key, state, population, repeats=repeats)
    told = timing.measure(tell, key, state, population, evaluated.result, repeats=repeats)
    return {"ask_seconds": asked.seconds, "evaluation_seconds": evaluated.seconds, "tell_seconds": told.seconds}


def baseline(shape: Workload, repeats: int, split: bool) -> Row:
    state, ask, evaluate, tell = plain.phases(shape)

    def generation(key: jax.Array, state: Any) -> Any:
        keys = jax.random.split(key, 3)
        population, state = ask(keys[0], state)
        return tell(keys[2], state, population, evaluate(keys[1], state, population))

    whole = timing.measure(generation, jax.random.key(1), state, repeats=repeats)
    row = {"seconds": whole.seconds, "compile_seconds": whole.compile_seconds, "peak_bytes": whole.peak_bytes}
    return row | (_split(state, ask, evaluate, tell, repeats) if split else {})


class Subject:
    """A strategy on a back end, compiled. Each timed generation starts from the same fresh state."""

    def __init__(self, shape: Workload, strategy: str, backend: str) -> None:
        task, search = workloads.task(shape), ne.strategy(strategy, population=shape.population)
        self.shape, self.key, start = shape, np.array([0, 1], np.uint32), time.perf_counter()
        self.evolution = ne.evolution(task, workloads.network(shape), search, backend=backend)
        peak = self.evolution._compile(self.evolution._lower()) * jax.device_count()
        self.row = {
            "backend": timing.label(backend),
            "compile_seconds": time.perf_counter() - start,
            "peak_bytes": peak,
        }
        self.fresh = self.evolution.init(jax.random.key(0))

    def state(self, threshold: float) -> Any:
        """Thresholds are data to the compiled step, so the firing rate can be set without compiling again."""
        frame, name = self.fresh.progress.frame, "layer0.threshold"
        frozen = frame.frozen | {name: jnp.full_like(frame.frozen[name], threshold)}
        return self.fresh._replace(progress=self.fresh.progress._replace(frame=frame._replace(frozen=frozen)))

    def firing_rate(self, threshold: float) -> float:
        return float(self.evolution.step(self.key, self.state(threshold))[1]["firing_rate"])

    def threshold_for(self, rate: float) -> float:
        """By bisection. The firing rate at the result is never below `rate`."""
        low, high = -2.0, 14.0
        for _ in range(12):
            middle = (low + high) / 2
            found = self.firing_rate(middle)
            low, high = (middle, high) if found >= rate else (low, middle)
            if rate <= found < 1.03 * rate:
                break
        return low

    def measure(self, threshold: float, repeats: int, split: bool) -> Row:
        shape, evolution, state, rate = self.shape, self.evolution, self.state(threshold), self.firing_rate(threshold)
        seconds = timing.median_seconds(lambda: evolution.step(self.key, state), repeats)
        inputs = shape.inputs * (1 if shape.closed_loop else workloads.INPUT_DENSITY)
        events = inputs * shape.hidden + shape.ticks * rate * shape.hidden * (shape.hidden + shape.outputs)
        events *= shape.population * shape.batch * shape.steps
        row = self.row | {"seconds": seconds, "firing_rate": rate, "synaptic_events_per_second": events / seconds}
        if not split:
            return row
        return row | _split(
            state,
            lambda key, s: (evolution._ask(key, s.progress)[0], s),
            lambda key, s, population: evolution._evaluate(key, s.progress, population, s.data),
            lambda key, s, population, results: evolution._tell(key, s.progress, population, results),
            repeats,
        )


def agreement(shape: Workload, backend: str) -> float:
    """The share of a small population's outputs on which `backend` and the reference agree."""
    steps = 1 if shape.closed_loop else shape.steps
    run = choice.probe(workloads.network(shape), shape.inputs, shape.outputs, shape.batch, steps)
    return choice.agreement(run(backend)[0], run("xla")[0])
