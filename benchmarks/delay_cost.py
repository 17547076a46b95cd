"""What delays cost: the CPU time of a generation without them, with fixed ones and with evolving ones.

python benchmarks/delay_cost.py [CASE...]

The three take turns, on the same weights and keys, and the median of each counts.
"""

import sys
import time

import jax
import numpy as np

import neuroevo as ne

ROUNDS, LONGEST = 15, 16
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
    task, runs = make(), {}
    for kind, own in KINDS.items():
        init, step = ne.evolution(task, ne.Network(**settings, **own))
        runs[kind] = step, init(jax.random.key(0))
    seconds, infos = {kind: [] for kind in KINDS}, {}
    for key in jax.random.split(jax.random.key(1), ROUNDS):
        for kind, (step, state) in runs.items():
            began = time.process_time()
            infos[kind] = jax.block_until_ready(step(key, state))[1]
            seconds[kind].append(time.process_time() - began)
    # Episodes may end early, so the time is that for the steps which the network without delays took.
    cost = {kind: np.median(seconds[kind]) * infos["none"]["steps"] / infos[kind]["steps"] for kind in KINDS}
    for kind in KINDS:
        ratio, rate = cost[kind] / cost["none"], infos[kind]["firing_rate"]
        print(f"{name:<9}{kind:<10}{1000 * cost[kind]:7.1f} ms {ratio:5.2f}x   firing rate {rate:.3f}", flush=True)


if __name__ == "__main__":
    for case in sys.argv[1:] or CASES:
        measure(case)
