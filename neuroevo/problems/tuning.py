"""The settings that tasks suggest when nobody has tuned them.

They follow from the shape of the training set and from how long its labels last, never from the values of its inputs.
Those that follow the size of the network are in `scaling.py`.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from neuroevo.data import Examples
from neuroevo.model.network import Network, layers
from neuroevo.problems.scaling import Hints

CONTROL: dict[str, Any] = {"generations": 300, "network": {"tau": 4.0, "gain": 2.0, "readout_gain": 2.0}}
WORK = 8e6  # ticks that a run on a data set spends for each member of its population
BATCH, SMALLEST_BATCH = 32, 8  # examples; fewer than the smallest cannot calibrate a candidate
BATCH_STEPS = 8192  # with a class for each step, a batch needs no more than this many
FEW = 1000  # labels or targets, below which a network is kept small and decays more
MANY_CHANNELS = 32  # from here on, a single step needs no recurrence, and channels may share a scale
SAMPLED = 2**22  # about how many values tell whether they do
WIDE = 128  # neurons; from here on, 8-bit rows are faster


def overlay(general: Mapping[str, Any], own: Mapping[str, Any] | None) -> dict[str, Any]:
    merged = {**general, **(own or {})}
    for section in ("network", "strategy"):
        if isinstance(merged.get(section), Mapping):
            merged[section] = {**general.get(section, {}), **merged[section]}
    return merged


def batch_for(train: Examples) -> int:
    if not _has_step_classes(train):
        return BATCH
    return int(np.clip(round(BATCH_STEPS / train.lengths.mean()), SMALLEST_BATCH, BATCH))


def for_data(train: Examples, outputs: int, batch: int, readout: str) -> dict[str, Any]:
    steps, few, ticks = float(train.lengths.mean()), _labels(train) < FEW, _ticks(train)
    span = steps * ticks
    memory = {"mean": ticks / 2, "steps": ticks, "max": span / 8, "last": span / 4}[readout]
    network: dict[str, Any] = {
        "hidden": (32 if few and outputs <= 16 else 64,),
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
    if _is_wide_row(train):
        network["recurrence"] = "none"
    if _has_step_classes(train):
        network |= _for_step_classes(train, ticks, adapts=network.get("neuron") == "alif")
    work = min(batch, len(train)) * steps * (ticks + train.channels / (400 if train.spikes else 40))
    generations = int(np.clip(round(WORK / work, -2), 300, 2000))
    return {"network": network, "strategy": {}, "generations": generations}


def hints_for(train: Examples) -> Hints:
    hints = Hints(weight_decay=None if _labels(train) < FEW else 0.005)
    if _has_step_classes(train):  # the moment at which a class changes is easily lost
        hints = hints._replace(step=0.5)
    # Most of a recurrent matrix may stay as it was drawn, but here nearly every weight has something to learn.
    return hints._replace(small=1024) if _is_wide_row(train) else hints


def _ticks(train: Examples) -> int:
    steps = float(train.lengths.mean())
    if train.spikes and steps > 1:
        return 1
    return 8 if _is_wide_row(train) else int(np.clip(round(48 / steps), 1, 12))


def _is_wide_row(train: Examples) -> bool:
    return train.x.shape[1] == 1 and train.channels >= MANY_CHANNELS


def _has_step_classes(train: Examples) -> bool:
    y = np.asarray(train.y)
    return y.ndim == 2 and y.dtype.kind == "i"


def _labels(train: Examples) -> int:
    """How many labels or targets there are to learn from. A stretch of steps with one class counts once."""
    if not _has_step_classes(train):
        return len(train)
    y = np.asarray(train.y)
    labelled = y >= 0
    classes, examples = y[labelled], np.repeat(np.arange(len(y), dtype=np.int32), labelled.sum(1))
    return 1 + int(((classes[1:] != classes[:-1]) | (examples[1:] != examples[:-1])).sum())


def _for_step_classes(train: Examples, ticks: int, *, adapts: bool) -> dict[str, Any]:
    """Time constants that start from how long a class lasts, and then evolve. The length of a series says nothing."""
    lasts = ticks * int((np.asarray(train.y) >= 0).sum()) / _labels(train)
    memory = float(round(min(lasts / 2, 3 * math.sqrt(lasts))))
    network: dict[str, Any] = {
        "tau": float(np.clip(memory, 10, 20)),
        "readout_tau": max(memory, 2.0),
        "evolve": ("weights", "bias", "tau", "tau_adapt", "adaptation", "readout.tau"),
    }
    if adapts:
        network["tau_adapt"] = 5 * max(memory, 10.0)
        network["adaptation"] = round(4 / network["tau_adapt"], 4)
    return network


def precision_for(network: Network, inputs: int, *, spike_inputs: bool) -> str:
    """int8 where summing the rows of spikes is most of the work. Elsewhere its rounding costs more than it saves."""
    first = network.hidden[0]
    if spike_inputs and inputs * first >= WIDE**2:
        return "int8"
    wide = any(layer.recurrence == "full" and layer.size >= WIDE for layer in layers(network))
    return "int8" if wide and (spike_inputs or inputs <= 2 * first) else "float32"


def noise_for(train: Examples) -> float:
    """Much where labels are few for the inputs of each; little with few channels, in which it would bury the signal."""
    labels = _labels(train)
    size = train.channels * (int(train.lengths.sum()) / labels)
    return min(0.9, 0.07 * train.channels) * math.sqrt(size / (size + labels))
