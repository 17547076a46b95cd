"""The time of a default run's generation with one thing changed, as a multiple of the time without the change.

    python -m neuroevo.bench.scripts.relative_cost sizes [WORKLOAD...]   ten times the population, batch or steps
    python -m neuroevo.bench.scripts.relative_cost delays [TASK...]      fixed and evolving delays of up to 16 ticks
    python -m neuroevo.bench.scripts.relative_cost plasticity            plastic recurrent weights, also in vmap(scan)
    python -m neuroevo.bench.scripts.relative_cost archives              a front or a repertoire
    python -m neuroevo.bench.scripts.relative_cost faults [TASK...]      10% dead neurons, and 20% mismatch
    python -m neuroevo.bench.scripts.relative_cost integers              int8 weights in place of float32

The runs take turns, a generation each, so that they see the same machine. The median of the ratios counts.
"""

import sys
import time

import numpy as np

import neuroevo as ne
from neuroevo.base import devices
from neuroevo.bench import baseline, timing, workloads
from neuroevo.engine import resolution
from neuroevo.runs import prepared

DELAY_TASKS = {
    "randman": (lambda: ne.task("randman"), {}),
    "yinyang": (lambda: ne.task("yinyang", bins=48), {"hidden": (30,), "recurrence": "none"}),
    "recall": (lambda: ne.task("recall"), {}),
    "swingup": (lambda: ne.task("swingup"), {}),
    "wide": (lambda: ne.task("randman", inputs=128, steps=25), {"hidden": (128,)}),
}
PRECISIONS = ("float32", "int8")
DELAYS = {
    "none": {"evolve": ("weights", "bias")},
    "fixed": {"evolve": ("weights", "bias"), "max_delay": 16},
    "evolving": {"evolve": ("weights", "bias", "delay"), "max_delay": 16},
}


def compare(title, runs, counted, for_each_step, plain=None):
    """`runs` holds each run's settings, the unchanged one's first. `counted` is a range of generations.

    `plain` times the baseline, which is compared with the last run.
    """
    gains = []
    learners = [prepared.trace(resolution.resolve(settings, trying=None))[0] for settings in runs.values()]
    states = [learner.init(0) for learner in learners]
    seconds, rates = np.zeros((counted.stop, len(runs))), np.zeros(len(runs))
    for generation in range(counted.stop):
        for i, learner in enumerate(learners):
            began = time.perf_counter()
            states[i], (found,) = learner.advance(states[i], 0, range(generation + 1, generation + 2))
            seconds[generation, i] = (time.perf_counter() - began) / (found.steps if for_each_step else 1)
            rates[i] = found.metrics["firing_rate"]
        if plain and generation in counted[::4]:
            gains.append(plain().seconds / seconds[generation, -1])
    ratios = np.median((seconds / seconds[:, :1])[counted], axis=0)
    for name, ratio, rate in zip(runs, ratios, rates, strict=True):
        print(f"{title:<12}{name:<12}{ratio:5.2f}x   firing rate {rate:.3f}", flush=True)
    if gains:
        print(
            f"vmap(scan) takes {np.median(gains):.1f} times as long as the last ({min(gains):.1f} to {max(gains):.1f})"
        )


def sizes(names):
    def settings(shape):
        strategy = ne.strategy("open_es", population=shape.population)
        return {"task": workloads.task(shape), "network": workloads.network(shape), "strategy": strategy}

    for name in names or ("control-64", "spikes-128"):
        usual = workloads.WORKLOADS[name]
        larger = {
            size: usual._replace(**{size: 10 * getattr(usual, size)}) for size in ("population", "batch", "steps")
        }
        runs = {change: settings(shape) for change, shape in ({"usual": usual} | larger).items()}
        compare(name, runs, range(7), for_each_step=False)


def delays(names):
    """Episodes may end early, so a time is divided by the steps that were taken."""
    for name in names or DELAY_TASKS:
        make, network = DELAY_TASKS[name]
        task = make()
        runs = {change: {"task": task, "network": network | own} for change, own in DELAYS.items()}
        compare(name, runs, range(20, 200), for_each_step=True)


def plasticity(_):
    """control-64 with 32 neurons. The baseline's time does not depend on the generation, so it joins now and then."""
    shape = workloads.WORKLOADS["control-64"]._replace(hidden=32, plastic=True)
    usual = {"task": workloads.task(shape), "strategy": ne.strategy("open_es", population=shape.population)}
    runs = {"fixed": shape._replace(plastic=False), "plastic": shape}
    runs = {name: usual | {"network": workloads.network(each)} for name, each in runs.items()}
    compare("control-32", runs, range(20, 60), for_each_step=False, plain=baseline.compiled(shape, timing.Effort(1, 0)))


def archives(_):
    """No run has a firing target, since one with an archive takes none."""
    front, grid = {"objectives": ["score", "firing_rate"]}, {"descriptors": ["x:-1:1:20", "y:-1:1:20"]}
    rates = {"descriptors": ["firing_rate:0:0.4:20", "episode_length:0:1000:20"]}
    for name, cells in (("swingup", rates), ("maze", grid)):
        runs = {"plain": {}, "front": front, "repertoire": cells}
        runs |= {"nsga2": front | {"strategy": "nsga2"}, "map_elites": cells | {"strategy": "map_elites"}}
        usual = {"task": ne.task(name), "firing_target": None}
        compare(name, {kind: usual | own for kind, own in runs.items()}, range(20, 200), for_each_step=False)


def faults(names):
    changes = {"none": {}, "dead": {"dead": 0.1}, "mismatch": {"mismatch": 0.2}}
    for name in names or ("swingup", "randman", "yinyang"):
        task = ne.task(name)
        runs = {change: {"task": task} | own for change, own in changes.items()}
        compare(name, runs, range(5, 25), for_each_step=True)


def integers(_):
    for name, sizes in {"swingup": (32, 64, 128, 256), "randman": (64, 256)}.items():
        task = ne.task(name)
        for size in sizes:
            runs = {kind: {"task": task, "network": {"hidden": (size,), "precision": kind}} for kind in PRECISIONS}
            compare(f"{name} {size}", runs, range(20, 50), for_each_step=True)


if __name__ == "__main__":
    devices.claim_cores()
    kinds = {kind.__name__: kind for kind in (sizes, delays, plasticity, archives, faults, integers)}
    kinds[sys.argv[1]](sys.argv[2:])
