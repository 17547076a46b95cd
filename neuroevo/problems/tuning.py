"""The settings that tasks suggest when nobody has tuned them. They follow from shapes alone, never from values."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from neuroevo.data import Examples
from neuroevo.model.network import Network, layers

CONTROL: dict[str, Any] = {"generations": 300, "network": {"tau": 4.0, "gain": 2.0, "readout_gain": 2.0}}
WORK = 8e6  # ticks that a run on a data set spends for each member of its population
WIDE = 128  # neurons; from here on, 8-bit rows are faster


def overlay(general: Mapping[str, Any], own: Mapping[str, Any] | None) -> dict[str, Any]:
    merged = {**general, **(own or {})}
    for section in ("network", "strategy"):
        if isinstance(merged.get(section), Mapping):
            merged[section] = {**general.get(section, {}), **merged[section]}
    return merged


def for_data(train: Examples, outputs: int, batch: int, readout: str) -> dict[str, Any]:
    steps, few = float(train.lengths.mean()), len(train) < 1000
    ticks = 1 if train.spikes and steps > 1 else int(np.clip(round(48 / steps), 1, 12))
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
    work = min(batch, len(train)) * steps * (ticks + train.channels / (400 if train.spikes else 40))
    generations = int(np.clip(round(WORK / work, -2), 300, 2000))
    return {"network": network, "strategy": {} if few else {"weight_decay": 0.005}, "generations": generations}


def precision_for(network: Network, inputs: int, *, spike_inputs: bool) -> str:
    """int8 where summing the rows of spikes is most of the work. Elsewhere its rounding costs more than it saves."""
    first = network.hidden[0]
    if spike_inputs and inputs * first >= WIDE**2:
        return "int8"
    wide = any(layer.recurrence == "full" and layer.size >= WIDE for layer in layers(network))
    return "int8" if wide and (spike_inputs or inputs <= 2 * first) else "float32"


def noise_for(train: Examples) -> float:
    """Much where examples are few for their size; little with few channels, in which it would bury the signal."""
    size = train.channels * float(train.lengths.mean())
    return min(0.9, 0.07 * train.channels) * math.sqrt(size / (size + len(train)))
