"""The settings that tasks suggest when nobody has tuned them.

They follow from the training set's shape and its `Traits`. Those that follow the network's size are in `scaling.py`.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from neuroevo.data import Examples
from neuroevo.model.network import Network, layers
from neuroevo.problems.scaling import Hints
from neuroevo.problems.traits import MANY_CHANNELS, Traits

CONTROL: dict[str, Any] = {"generations": 300, "network": {"tau": 4.0, "gain": 2.0, "readout_gain": 2.0}}
WORK = 8e6  # ticks that a run on a data set spends for each member of its population
BATCH, SMALLEST_BATCH = 32, 8  # examples; fewer than the smallest cannot calibrate a candidate
BATCH_STEPS = 8192  # with a class for each step, a batch needs no more than this many
FEW = 1000  # labels or targets, below which a network is kept small and decays more
MANY_STRETCHES, MOST_EFFORT = 3000, 5.0  # each so many stretches of a class earn WORK, up to this many times
WIDE = 128  # neurons; from here on, 8-bit rows are faster


def overlay(general: Mapping[str, Any], own: Mapping[str, Any] | None) -> dict[str, Any]:
    merged = {**general, **(own or {})}
    for section in ("network", "strategy"):
        if isinstance(merged.get(section), Mapping):
            merged[section] = {**general.get(section, {}), **merged[section]}
    return merged


def batch_for(train: Examples, traits: Traits) -> int:
    if traits.lasts is None:
        return 2 * BATCH if _many_rich_rows(traits) else BATCH
    return int(np.clip(round(BATCH_STEPS / train.lengths.mean()), SMALLEST_BATCH, BATCH))


def for_data(train: Examples, traits: Traits, outputs: int, batch: int, readout: str) -> dict[str, Any]:
    steps, ticks = float(train.lengths.mean()), _ticks(train, traits)
    span = steps * ticks
    memory = {"mean": ticks / 2, "steps": ticks, "max": span / 8, "last": span / 4}[readout]
    network: dict[str, Any] = {
        "hidden": (_neurons(traits, outputs),),
        "ticks": ticks,
        "gain": 2.0,
        "readout_gain": 2.0,
        "readout_tau": float(max(2, round(memory))),
    }
    if train.spikes and steps > 1:  # a synapse draws a spike out in time, so that its timing can matter
        network["neuron"] = "cuba"
    elif steps > 40:  # adaptation is the slow variable that tells a neuron what came before, and how long ago
        network |= {"neuron": "alif", "tau_spread": 4.0, "tau_adapt": float(round(span / 2))}
        network["adaptation"] = round(8 / span, 4)
    if traits.rich_rows:
        network["recurrence"] = "none"
    if traits.one_unit:  # scaled by its own deviation, a pixel at the edge would be huge where it is lit
        network["input_scale"] = "shared"
    if traits.lasts is not None:
        network |= _for_step_classes(traits.lasts * ticks, adapts=network.get("neuron") == "alif")
    work = min(batch, len(train)) * steps * (ticks + train.channels / (400 if train.spikes else 40))
    effort = _effort(traits)
    most = 3000 if _many_rich_rows(traits) else round(2000 * min(effort, 2), -2)
    generations = int(np.clip(round(effort * WORK / work, -2), 300, most))
    settings = {"network": network, "strategy": {}, "generations": generations}
    if effort > 1:  # each validation calibrates on the training set, which can cost as much as a generation
        settings["validate_every"] = 50
    return settings


def hints_for(train: Examples, traits: Traits) -> Hints:
    hints = Hints() if traits.labels < FEW else Hints(weight_decay=0.005, shrinkage=0.002)
    if traits.lasts is not None:
        hints = hints._replace(step=0.75)
    if traits.rich_rows:  # most of a recurrent matrix may stay as it was drawn, but here every weight must learn
        return hints._replace(small=512)
    if train.x.shape[1] == 1 and train.channels < MANY_CHANNELS and traits.labels < FEW:
        # A small table is soon learnt by heart, and the sooner the fewer rows it has for each column.
        hints = hints._replace(least_decay=round(float(np.clip(6 * train.channels / traits.labels, 0.03, 0.3)), 2))
    if train.x.shape[1] == 1:  # channels that move together, as in a spectrum, leave no more to learn than a few
        return hints._replace(small=hints.small + 64 * train.channels)
    return hints


def _many_rich_rows(traits: Traits) -> bool:
    """Whether there is much to learn, from examples that cost little."""
    return traits.rich_rows and traits.labels >= FEW


def _neurons(traits: Traits, outputs: int) -> int:
    if outputs > 16:
        return 64
    if traits.labels < FEW or traits.rich_rows:
        return 32
    return 64 if traits.lasts is None else 48


def _effort(traits: Traits) -> float:
    """A multiple of WORK. With very many stretches of a class, a longer run goes on learning and does not overfit."""
    return 1.0 if traits.lasts is None else float(np.clip(traits.labels / MANY_STRETCHES, 1, MOST_EFFORT))


def _ticks(train: Examples, traits: Traits) -> int:
    steps = float(train.lengths.mean())
    if train.spikes and steps > 1:
        return 1
    return 8 if traits.rich_rows else int(np.clip(round(48 / steps), 1, 12))


def _for_step_classes(lasts: float, *, adapts: bool) -> dict[str, Any]:
    """Time constants that start from the ticks that a class lasts, and evolve. The length of a series says nothing."""
    memory = float(round(min(lasts / 2, 3 * math.sqrt(lasts))))
    network: dict[str, Any] = {
        "tau": float(np.clip(memory, 10, 20)),
        "readout_tau": max(memory, 2.0),
        "evolve": ("weights", "bias", "tau", "tau_adapt", "adaptation", "readout.tau"),
    }
    if adapts:
        tau_adapt = 10 * max(memory, 10.0)
        network |= {"tau_adapt": tau_adapt, "adaptation": round(20 / tau_adapt, 4), "reset": "subtract", "gain": 4.0}
    return network


def precision_for(network: Network, inputs: int, *, spike_inputs: bool) -> str:
    """int8 where summing the rows of spikes is most of the work. Elsewhere its rounding costs more than it saves."""
    first = network.hidden[0]
    if spike_inputs and inputs * first >= WIDE**2:
        return "int8"
    wide = any(layer.recurrence == "full" and layer.size >= WIDE for layer in layers(network))
    return "int8" if wide and (spike_inputs or inputs <= 2 * first) else "float32"


def noise_for(train: Examples, traits: Traits) -> float:
    """Much where labels are few for the inputs of each; little with few channels, in which it would bury the signal."""
    size = train.channels * (int(train.lengths.sum()) / traits.labels)
    return min(0.9, 0.07 * train.channels) * math.sqrt(size / (size + traits.labels))
