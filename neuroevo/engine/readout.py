"""Fits a network's whole readout to a training set.

The readout is linear in the last layer's spikes, so the best one for the whole set can be solved for. A search sees
one batch at a time, and only comes near it.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from neuroevo.base import devices
from neuroevo.engine.programs import Program
from neuroevo.model import precision
from neuroevo.model.batches import Split, respond
from neuroevo.model.faults import NO_FAULTS, Faults, build, map_examples
from neuroevo.model.net import Net
from neuroevo.model.network import Network
from neuroevo.model.policy import Policy
from neuroevo.problems import linear
from neuroevo.problems.task import Task, data_set

MOST_NEURONS = 1024  # in the last layer. The work grows with the cube of their number
MOST_VALUES = 2**22  # rows times neurons
MOST_STEPS = 2**20  # that the network is run on


def why_not(task: Task, network: Mapping[str, Any], *, prunes: bool, keeps_many: bool) -> str | None:
    """The reason why no readout can be fitted, if there is one. `network` has the settings that were given."""
    data = data_set(task)
    reasons = {
        "the task is no classification or regression": data is None or task.fitness is not data.fields["fitness"],
        "the largest of its outputs is not linear in them": task.decoding.readout == "max",
        "a chip's outputs are neurons": network.get("chip") is not None,
        "a plastic readout is not linear in its weights": network.get("plasticity") is not None
        and bool({"readout", "readout.weight"} & set(np.ravel(network.get("plastic", ())))),
        "a fit would bring back missing synapses": prunes or network.get("mask") is not None,
        "a front or a repertoire has too many networks": keeps_many,
        f"the last layer has over {MOST_NEURONS} neurons": np.ravel(network.get("hidden", 0))[-1:].sum() > MOST_NEURONS,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


class Responses(NamedTuple):
    """Of the last layer to the training set. A row is an example, or one of its steps where each has a label."""

    x: np.ndarray  # [rows, neurons]: what a readout sees
    y: np.ndarray  # what it should answer
    examples: np.ndarray  # [rows]: the example of each
    rates: np.ndarray  # [neurons]: spikes a tick


class ReadoutFit:
    """Called with a policy, it gives one with the same hidden layers and a fitted readout."""

    def __init__(self, task: Task, network: Network, backend: str, faults: Faults = NO_FAULTS) -> None:
        self.task, self.network, self.backend, self.faults = task, network, backend, faults
        train, most_rows = task.data["train"], MOST_VALUES // network.hidden[-1]
        count, steps = train.x.shape[:2]
        chosen = _spread(count, min(most_rows, max(MOST_STEPS // steps, 256)))
        self.examples = Split(*(x[chosen] for x in train))
        # With a label for each step, every so many steps make a row.
        self.stride = -(-len(chosen) * steps // most_rows) if task.decoding.readout == "steps" else None
        self.program = Program(self._features, devices.mesh(devices.local()), quickly=backend == "events")

    def __call__(self, policy: Policy) -> Policy:
        x, y, *_ = self.responses(policy)
        if not (len(x) and np.isfinite(x).all()):
            return policy
        # A neuron that seldom fires would otherwise pay too high a penalty for the weight that it needs.
        units = linear.deviations(x) ** 0.5
        weights, bias = linear.fit(x / units, y, policy.outputs, balanced=self.task.decoding.balanced)
        fitted = {"weight": weights / units[:, None], "bias": 0.0, "offset": bias, "tau": _memory(policy)}
        return replace(policy, params=_with_readout(policy, fitted))

    def responses(self, policy: Policy) -> Responses:
        # Through this readout, each output is one neuron's spikes as the readout's memory smooths them.
        zeros = np.zeros(self.network.hidden[-1], np.float32)
        each = {"weight": np.diag(zeros + 1), "bias": zeros, "offset": zeros, "tau": zeros + _memory(policy)}
        operands = _with_readout(policy, each), policy.shift, policy.scale
        x, counts = map(np.asarray, self.program(operands, self.examples._replace(y=None)))
        _, lengths, y = self.examples
        rates = counts.sum(0) / (lengths.sum() * self.network.ticks)
        if not self.stride:
            return Responses(x, y, np.arange(len(x)), rates)
        y = y[:, :: self.stride]
        counted = y >= 0 if y.ndim == 2 else self.stride * np.arange(y.shape[1]) < lengths[:, None]
        return Responses(x[counted], y[counted], counted.nonzero()[0], rates)

    def _features(self, operands: tuple[dict[str, Array], Array, Array], examples: Split) -> tuple[Array, Array]:
        net = build(self.network, *operands, backend=self.backend, faults=self.faults)

        def one(net: Net, example: Split) -> tuple[Array, Array]:
            pooled, output = respond(net, self.task.decoding, self.task.inputs, example)
            return jnp.asarray(pooled)[:: self.stride], output.activity.counts[-1]

        return map_examples(one, net, examples)


def _memory(policy: Policy) -> np.floating:
    return np.median(policy.params["readout.tau"])


def _with_readout(policy: Policy, parts: Mapping[str, Any]) -> dict[str, Any]:
    hidden = {name: x for name, x in policy.params.items() if name != "readout.weight" + precision.PEAK}
    return hidden | {f"readout.{part}": x for part, x in parts.items()}


def _spread(count: int, most: int) -> np.ndarray:
    """Up to so many indices. They are drawn, and not evenly spaced, because classes may come in turns."""
    return np.sort(np.random.default_rng(0).permutation(count)[:most])
