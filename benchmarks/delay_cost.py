"""What delays cost: the time of a default run's generation without them, with fixed ones and with evolving ones.

python benchmarks/delay_cost.py [CASE...]

The three runs take turns, a generation each. Episodes may end early, so a time is that for each step that was taken.
The median of generations 20 to 200 counts.
"""

import sys
import time

import numpy as np

import neuroevo as ne
from neuroevo.engine import evolution, resolution
from neuroevo.engine.scoring import stream

FIRST, LAST, LONGEST = 20, 200, 16
CASES = {
    "randman": (lambda: ne.task("randman"), {}),
    "yinyang": (lambda: ne.task("yinyang", bins=48), {"hidden": (30,), "recurrence": "none"}),
    "recall": (lambda: ne.task("recall"), {}),
    "swingup": (lambda: ne.task("swingup"), {}),
    "wide": (lambda: ne.task("randman", inputs=128, steps=25), {"hidden": (128,)}),
}
KINDS = {
    "none": {"evolve": ("weights", "bias")},
    "fixed": {"evolve": ("weights", "bias"), "max_delay": LONGEST},
    "evolving": {"evolve": ("weights", "bias", "delay"), "max_delay": LONGEST},
}


def measure(name: str) -> None:
    make, settings = CASES[name]
    task = make()
    layers = {kind: {"task": task, "network": settings | own} for kind, own in KINDS.items()}
    learners = {kind: evolution.learner(resolution.resolve(layer)) for kind, layer in layers.items()}
    states = {kind: learner.init(stream(0, 0)) for kind, learner in learners.items()}
    seconds, rates = {kind: [] for kind in KINDS}, {}
    for generation in range(1, LAST + 1):
        for kind, learner in learners.items():
            began = time.perf_counter()
            states[kind], found = learner.step(stream(0, generation), states[kind], None)
            seconds[kind].append((time.perf_counter() - began) / found.steps)
            rates[kind] = found.metrics["firing_rate"]
    for kind in KINDS:
        ratio = np.median(np.divide(seconds[kind], seconds["none"])[FIRST:])
        print(f"{name:<9}{kind:<10}{ratio:5.2f}x   firing rate {rates[kind]:.3f}", flush=True)


if __name__ == "__main__":
    for case in sys.argv[1:] or CASES:
        measure(case)
