"""Draws the README's film from a run of `quadrotor`: python docs/draw_flight.py runs/NAME"""

import sys
from pathlib import Path

import jax
import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

import neuroevo as ne

STEPS, THROWS = 150, 3  # a step is 10 ms

task, policy = ne.task("quadrotor", steps=STEPS), ne.load(sys.argv[1]).policy


def frames(episode):
    """The charts are drawn once, and uncovered as time passes."""
    figure = Figure(figsize=(8, 3), dpi=100)
    spikes, rotors = figure.subplots(2, sharex=True, height_ratios=(5, 2))
    figure.subplots_adjust(left=0.47, right=0.98, top=0.9, bottom=0.15, hspace=0.12)
    figure.text(0.2, 0.925, "Thrown and caught, at half speed", ha="center", size=11)
    spikes.set_title(f"Every spike of its {policy.network.hidden[0]} neurons", size=11)
    spikes.set(ylabel="Neuron", ylim=(-1, policy.network.hidden[0]), yticks=[])
    rotors.set(xlabel="Seconds", ylabel="Rotors", xlim=(0, STEPS / 100), ylim=(-1.1, 1.1), yticks=[])
    rotors.set_xticks([0, 0.5, 1, 1.5])
    for axes in (spikes, rotors):
        axes.spines[["top", "right"]].set_visible(False)
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    empty = np.array(canvas.buffer_rgba())[..., :3]
    ticks, neurons = np.nonzero(episode.spikes[0])
    spikes.plot(ticks / policy.network.ticks / 100, neurons, "|", color="#32466e", markersize=2.6, markeredgewidth=0.7)
    rotors.plot(np.arange(STEPS) / 100, episode.actions, linewidth=0.8)
    canvas.draw()
    whole = np.array(canvas.buffer_rgba())[..., :3]
    for step in range(0, STEPS, 2):
        pixels, now = empty.copy(), round(rotors.transData.transform((step / 100, 0))[0])
        pixels[:, :now], pixels[30:255, now] = whole[:, :now], (230, 120, 30)
        pixels[30:, :320] = task.render(jax.tree.map(lambda x, step=step: np.asarray(x)[step], episode.states))[15:285]
        yield Image.fromarray(pixels)


# Of the first 12 episodes, those that start most tilted. The first part of an attitude is the cosine of half its angle.
episodes = sorted((ne.rollout(policy, task, key) for key in range(12)), key=lambda x: x.states.body.attitude[0, 0])
film = [frame for episode in episodes[:THROWS] for frame in frames(episode)]
palette = film[STEPS // 2 - 1].quantize(64)
palette.putpalette([255 if value > 245 else value for value in palette.getpalette()])  # keeps the paper white
first, *rest = (frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in film)
first.save(Path(__file__).with_name("quadrotor.gif"), save_all=True, append_images=rest, duration=40, loop=0)
