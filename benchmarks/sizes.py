"""The time of a generation with ten times the population, the batch or the steps, as a multiple of the usual one's.

python benchmarks/sizes.py [WORKLOAD...]

The four runs have default settings and take turns, a generation each. The median of the ratios counts.
"""

import sys
import time

import jax
import numpy as np

import neuroevo as ne
from neuroevo.base import devices
from neuroevo.bench import workloads
from neuroevo.engine import evolution, resolution
from neuroevo.engine.scoring import stream

ROUNDS, SIZES = 7, ("population", "batch", "steps")


def learner(shape: workloads.Workload):
    strategy = ne.strategy("open_es", population=shape.population)
    layer = {"task": workloads.task(shape), "network": workloads.network(shape), "strategy": strategy}
    return evolution.learner(resolution.resolve(layer))


def measure(name: str) -> None:
    usual = workloads.WORKLOADS[name]
    learners = [learner(usual), *(learner(usual._replace(**{size: 10 * getattr(usual, size)})) for size in SIZES)]
    states = [each.init(stream(0, 0)) for each in learners]
    seconds = np.zeros((ROUNDS, len(learners)))
    for generation in range(ROUNDS):
        for i, each in enumerate(learners):
            began = time.perf_counter()
            states[i], _ = jax.block_until_ready(each.step(stream(0, generation + 1), states[i], None))
            seconds[generation, i] = time.perf_counter() - began
    ratios = np.median(seconds[:, 1:] / seconds[:, :1], axis=0)
    print(name, *(f"{size} {ratio:.1f}x" for size, ratio in zip(SIZES, ratios, strict=True)), sep="  ", flush=True)


if __name__ == "__main__":
    devices.claim_cores()
    for workload in sys.argv[1:] or ("control-64", "spikes-128"):
        measure(workload)
