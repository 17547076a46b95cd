"""The settings that each kind of task suggests. Whatever a user or a task's author sets lies above them.

docs/defaults.md explains them, and neuroevo/bench/scripts/defaults.py measures them.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from neuroevo.data import Examples
from neuroevo.data.examples import within
from neuroevo.model.actions import Discrete
from neuroevo.model.network import Network, layers

Layer = dict[str, Any]  # laid out like a config file

BATCH, SMALLEST_BATCH = 32, 8  # examples; fewer than the smallest cannot calibrate a candidate
BATCH_STEPS = 8192  # with a class for each step, a batch needs no more than this many
FEW = 1000  # labels or targets. A network soon learns fewer by heart
WILD = 10  # a value is wild if it lies this many times the span of the middle 98% outside of them
WIDE = 128  # neurons; from here on, 8-bit rows are faster
LARGE = 8192  # parameters; from here on, the search takes smaller steps
# The budgets, for each member of the population: steps of a control task, and updates of a neuron on a data set.
CONTROL_WORK, DATA_WORK = 4e6, 4e8

# The two controllers that race. The second is for a task that needs memory: unlike a membrane, a synapse does not
# forget when its neuron fires.
REACTING: Layer = {"evolve": ("weights", "bias", "tau", "readout.tau")}
REMEMBERING: Layer = {
    "neuron": "cuba",
    "ticks": 1,
    "tau": 4.0,
    "tau_synapse": 8.0,
    "tau_spread": 8.0,
    "gain": 4.0,
    "evolve": ("weights", "bias", "tau", "tau_synapse", "readout.tau"),
}


class Chosen(NamedTuple):
    """What is decided already, and bears on the suggestions."""

    network: Mapping[str, Any]  # the settings that were given
    gradient: bool  # whether it learns by gradient descent
    fits_readout: bool


Suggest = Callable[[Chosen], Layer]


def for_any(chosen: Chosen) -> Layer:
    """Nothing is known about a free-form task."""
    return {"generations": 1000}


def for_control(steps: int, size: int, chosen: Chosen) -> Layer:
    """`steps` are a candidate's in a generation, and `size` is the number of inputs and outputs."""
    network = {"hidden": (32 if size <= 32 else 64,), "ticks": 4, "tau": 4.0, "gain": 2.0, "readout_gain": 2.0}
    strategy = {"sigma": 0.3, "learning_rate": 0.15, "learning_rate_decay": 0.2, "weight_decay": 0.01, "retreat": 0.2}
    generations = _rounded(CONTROL_WORK / steps, 300, 2000)
    run: Layer = {"generations": generations, "network": network, "strategy": {} if chosen.gradient else strategy}
    if chosen.network.get("plasticity") is not None:  # a synapse only shows what it has learnt when its neuron fires
        run["firing_target"] = 0.3
    return run


def for_simulator(chosen: Chosen) -> Layer:
    """A step costs a hundred times what a JAX task's does, so it gets many small generations of a small network.

    A firing target would save no time here.
    """
    return {
        "generations": 800,
        "firing_target": None,
        "validate_every": 20,
        "validation_episodes": 32,
        "test_episodes": 100,
        "network": {"hidden": (32,), "recurrence": "none", "tau": 4.0, "gain": 2.0, "readout_gain": 2.0},
        "strategy": {"population": 32, "sigma": 0.6, "learning_rate_decay": 0.2, "weight_decay": 0.1, "retreat": 0.2},
    }


def for_data(train: Examples, readout: str, batch: int, chosen: Chosen) -> Layer:
    labels, steps = label_count(train), float(train.lengths.mean())
    if _has_step_classes(train):
        network = _for_step_classes(int((np.asarray(train.y) >= 0).sum()) / labels, steps, train.spikes, chosen)
    elif train.x.shape[1] == 1:
        # Over a dozen ticks, a neuron that keeps what is over its threshold counts out its current.
        network = {"ticks": 12, "reset": "subtract", "recurrence": "none", "gain": 1.0}
    elif train.spikes:  # a synapse draws a spike out in time, so that its timing can matter
        network = {"ticks": 1, "neuron": "cuba"}
    else:
        network = _for_series(steps, chosen)
    ticks = chosen.network.get("ticks", network["ticks"])
    memory = {"mean": ticks / 2, "steps": ticks, "max": ticks * steps / 8, "last": ticks * steps / 4}[readout]
    network = {"hidden": (64,), "gain": 2.0, "readout_gain": 2.0, "readout_tau": float(max(2, round(memory)))} | network
    if _are_pixels(train):
        network["input_scale"] = "shared"
    # Where the readout is solved for or gradients teach, more neurons do no harm. Recurrence makes them expensive.
    is_wide = (chosen.fits_readout or chosen.gradient) and (network | dict(chosen.network)).get("recurrence") == "none"
    is_free = np.min(chosen.network.get("density", 1)) == 1 and chosen.network.get("plasticity") is None
    is_bred = is_wide and is_free and chosen.fits_readout
    if is_wide:
        network["hidden"] = (512 if labels >= FEW and train.channels >= 256 else 256,)
    elif chosen.gradient and labels >= FEW and train.channels >= 64:
        network["hidden"] = (128,)

    neurons = np.sum(chosen.network.get("hidden", network["hidden"]))
    work = min(batch, len(train)) * steps * neurons * (ticks + train.channels / (400 if train.spikes else 40))
    if chosen.gradient:
        generations = _rounded(min(20 * labels / batch, 3 * DATA_WORK / work), 600, 5000)
        # So that little is left of a random start, and much of a bred one.
        strategy = {"weight_decay": 0.005 if is_bred else round(100 / generations, 3)}
    else:
        effort = np.clip(labels / 3000, 1, 5)  # with many labels, a longer run goes on learning
        generations = _rounded(effort * DATA_WORK / work, 100 if is_bred else 300, round(2000 * min(effort, 2), -2))
        strategy = {"sigma": 0.3, "learning_rate": 0.15, "weight_decay": 0.03 if labels < FEW else 0.005}
        if is_bred:  # large steps would spoil its neurons
            strategy = {"sigma": 0.2, "learning_rate": 0.05, "weight_decay": 0.005}
    run: Layer = {
        "generations": generations,
        "validate_every": 25 if labels < FEW else 100 if chosen.fits_readout else 10,
    }
    if is_wide:  # at the usual rate, the few spikes of a short example would tell the readout too little
        run["firing_target"] = 0.2
    return run | {"network": network, "strategy": strategy}


def _for_step_classes(lasts: float, steps: float, spikes: bool | None, chosen: Chosen) -> Layer:
    """Time constants that start from the steps that a class `lasts`. Resonance or adaptation tells what came before."""
    ticks = 1 if spikes else int(np.clip(round(48 / steps), 1, 12))
    memory = float(max(2, round(min(ticks * lasts / 2, 3 * math.sqrt(ticks * lasts)))))
    if chosen.fits_readout and not (spikes or chosen.gradient) and _resonates(chosen):
        return _for_series(min(steps, 10 * lasts), chosen) | {"readout_tau": float(max(2, round(memory / ticks / 3)))}
    network = {"hidden": (48,), "ticks": ticks, "tau": float(np.clip(memory, 10, 20)), "readout_tau": memory}
    network["evolve"] = ("weights", "bias", "tau", "tau_adapt", "adaptation", "readout.tau")
    if spikes:
        return network | {"neuron": "cuba"}
    tau_adapt = 10 * max(memory, 10.0)
    network |= {"neuron": "alif", "reset": "subtract", "gain": 4.0, "tau_spread": 4.0}
    return network | {"tau_adapt": tau_adapt, "adaptation": round(20 / tau_adapt, 4)}


def _has_step_classes(train: Examples) -> bool:
    y = np.asarray(train.y)
    return y.ndim == 2 and y.dtype.kind == "i"


def _resonates(chosen: Chosen) -> bool:
    return not chosen.network.get("chip") and "rf" in np.ravel(chosen.network.get("neuron", "rf"))


def _for_series(steps: float, chosen: Chosen) -> Layer:
    """A bank of resonators, with periods from a little over two steps to half of the series. Other neurons recur."""
    if not _resonates(chosen):
        return {"ticks": int(np.clip(round(48 / steps), 1, 12)), "tau_spread": 3.0}
    a_step = chosen.network.get("ticks", 1) * chosen.network.get("dt", 1.0)  # in ms
    return {
        "neuron": "rf",
        "recurrence": "full" if chosen.gradient else "none",  # only gradients can train it well
        "ticks": 1,
        "period": round(a_step * max(1.2 * steps**0.5, 5), 1),
        "tau": round(a_step * max(steps / 10, 3), 1),
        "tau_spread": round(max(steps**0.5 / 2, 2), 1),
        "evolve": ("weights", "bias", "tau", "period"),
    }


def _are_pixels(train: Examples) -> bool:
    """Whether there are many channels, nearly all span much of one range, and the others rest at its lower end.

    Scaled by its own deviation, a pixel at the edge of an image would be huge where it is lit.
    """
    if train.spikes or train.channels < 32:
        return False
    some = slice(None, None, 1 + train.x.size // 2**22)
    x = train.x[some][within(train.lengths[some], train.x.shape[1])]
    low, high = x.min(0).astype(float), x.max(0).astype(float)
    wide = high - low > (high.max() - low.min()) / 4
    narrow = (high > low) & ~wide
    return bool(wide.sum() > 5 * narrow.sum() and ((x[:, narrow] == low.min()).mean(0) >= 0.8).all())


def without_outliers(train: Examples) -> Examples:
    """A table to learn from, with each column's wild values moved in. One of them would set the column's whole scale.

    Series stay as they are, since a rare, high pulse may be their signal.
    """
    if train.spikes or train.x.shape[1] > 1 or _are_pixels(train):
        return train
    ordered = np.sort(train.x[:: 1 + train.x.size // 2**22, 0], 0)
    ends = len(ordered) // 100 + 1
    low, high = ordered[min(ends, len(ordered) // 2)], ordered[-1 - min(ends, len(ordered) // 2)]
    reach = np.where(high > low, WILD * (high - low), np.inf)
    if (train.x.min(0) >= low - reach).all() and (train.x.max(0) <= high + reach).all():
        return train
    return replace(train, x=np.clip(train.x, low - reach, high + reach))


def label_count(train: Examples) -> int:
    """With a class for each step, a stretch of one class counts once."""
    if not _has_step_classes(train):
        return len(train)
    y = np.asarray(train.y)
    classes, examples = y[y >= 0], np.nonzero(y >= 0)[0]
    return 1 + int(((classes[1:] != classes[:-1]) | (examples[1:] != examples[:-1])).sum())


def batch_for(train: Examples, readout: str) -> int:
    return (
        int(np.clip(round(BATCH_STEPS / train.lengths.mean()), SMALLEST_BATCH, BATCH)) if readout == "steps" else BATCH
    )


def noise_for(train: Examples) -> float:
    """Much where labels are few for the inputs of each; little with few channels, in which it would bury the signal."""
    labels = label_count(train)
    size = train.channels * (int(train.lengths.sum()) / labels)
    return min(0.9, 0.07 * train.channels) * math.sqrt(size / (size + labels))


def for_plasticity(actions: object, *, is_data: bool) -> Layer:
    """On a data set the readout is calibrated or fitted, so no rule may change it."""
    chooses = isinstance(actions, Discrete) and np.size(actions.count) == 1
    return {"plastic": ("input",) if is_data else ("readout",), "readout_post": "choice" if chooses else "value"}


def precision_for(network: Network, inputs: int, *, spike_inputs: bool) -> str:
    """int8 where summing the rows of spikes is most of the work. Elsewhere its rounding costs more than it saves."""
    first = network.hidden[0]
    if spike_inputs and inputs * first >= WIDE**2:
        return "int8"
    wide = any(layer.recurrence == "full" and layer.size >= WIDE for layer in layers(network))
    return "int8" if wide and (spike_inputs or inputs <= 2 * first) else "float32"


def for_size(parameters: int, generations: int, learning_rate: float) -> Layer:
    """For open_es and low_rank_es. The error of their estimated gradient grows with the number of parameters.

    More candidates lower it, and smaller steps average it over more generations.
    """
    size = parameters / LARGE
    if size <= 1:
        return {}
    smaller = min(learning_rate, max(learning_rate / size, 2.2 / math.sqrt(generations)))  # it must still get somewhere
    return {
        "population": 128 * 2 ** min(int(math.log(size, 4)), 2),
        "learning_rate": float(f"{smaller:.2g}"),
        "weight_decay": float(f"{0.03 * learning_rate / smaller:.2g}"),  # it wipes out the noise of earlier steps
    }


def _rounded(value: float, least: int, most: int) -> int:
    return int(np.clip(round(value, -2), least, most))
