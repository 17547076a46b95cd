"""Draws the README's picture from a swing-up run: python docs/draw_run.py runs/NAME"""

import json
import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import neuroevo as ne

STEPS, FRAMES = 180, 7

folder, task = Path(sys.argv[1]), ne.task("swingup")
history = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
result, policy = json.loads((folder / "result.json").read_text()), ne.load(folder).policy
episode = ne.rollout(policy, task)

figure = Figure(figsize=(10, 4.4), layout="constrained")
top, bottom = figure.subfigures(2, height_ratios=(2.4, 1))
curve, raster = top.subplots(1, 2)
x, mean, spread = np.array([[line[k] for k in ("generation", "fitness_mean", "fitness_std")] for line in history]).T
validation = np.array([(x["generation"], x["validation_score"]) for x in history if "validation_score" in x])
curve.fill_between(x, mean - spread, mean + spread, color="#0072b2", alpha=0.2, linewidth=0)
curve.plot(x, mean, color="#0072b2", linewidth=0.8, label="population, mean ± deviation")
curve.plot(*validation.T, color="#d55e00", label="validation")
curve.set(title=f"neuroevo run swingup: test score {result['test_score']:.0f}", ylim=(0, 1000))
curve.set(xlabel="Generation", ylabel="Return")
curve.legend(frameon=False, loc="lower right")

ticks, neurons = np.nonzero(episode.spikes[0][: STEPS * policy.network.ticks])
raster.plot(ticks / policy.network.ticks, neurons, "k|", markersize=3, markeredgewidth=0.5)
raster.set(title="The champion's spikes", xlabel="Step", ylabel="Neuron", xlim=(0, STEPS))
for axes in (curve, raster):
    axes.spines[["top", "right"]].set_visible(False)

for axes, step in zip(bottom.subplots(1, FRAMES), np.linspace(0, STEPS, FRAMES, dtype=int), strict=True):
    axes.imshow(task.render(tuple(x[step] for x in episode.states))[:, 110:250])
    axes.set_title(f"step {step}", y=-0.25, fontsize=9)
    axes.axis("off")
figure.savefig(Path(__file__).with_name("run.png"), dpi=140)
