"""The settings that tasks suggest when nobody has tuned them. They follow from shapes alone, never from values."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from neuroevo.data import Examples

CONTROL: dict[str, Any] = {"generations": 300, "network": {"tau": 4.0, "gain": 2.0, "readout_gain": 2.0}}
WORK = 8e6  # ticks that a run on a data set spends for each member of its population


def overlay(general: Mapping[str, Any], own: Mapping[str, Any] | None) -> dict[str, Any]:
    merged = {**general, **(own or {})}
    for section in ("network", "strategy"):
        if isinstance(merged.get(section), Mapping):
            merged[section] = {**general.get(section, {}), **merged[section]}
    return merged


def for_data(train: Examples, batch: int, readout: str) -> dict[str, Any]:
    steps = float(train.lengths.mean())
    ticks = 1 if train.spikes and steps > 1 else int(np.clip(round(24 / steps), 1, 12))
    span = steps * ticks
    network: dict[str, Any] = {"ticks": ticks, "gain": 2.0, "readout_gain": 2.0}
    network["readout_tau"] = float(
        ticks if readout == "steps" else max(2, round(span / (8 if readout == "max" else 2)))
    )
    if readout == "mean" and steps > 1:
        network["readout_tau"] = 2.0
    if span > 40:  # adaptation is the slow variable that tells a neuron what came before, and how long ago
        network |= {"neuron": "alif", "tau_spread": 4.0, "tau_adapt": float(round(span / 2))}
    work = min(batch, len(train)) * steps * (ticks + train.channels / (400 if train.spikes else 40))
    generations = int(np.clip(round(WORK / work, -2), 300, 2000))
    return {"network": network, "strategy": {"weight_decay": 0.005}, "generations": generations}


def noise_for(train: Examples) -> float:
    """Much where examples are few beside their size, and little with few channels, in which it would bury the signal."""
    size = train.channels * float(train.lengths.mean())
    return min(1.2, 0.35 * math.sqrt(train.channels)) * math.sqrt(size / (size + len(train)))
