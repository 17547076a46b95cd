"""The kinds of kernel, each with a small run on which it is tried against `xla`."""

import dataclasses
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import neuroevo as ne
from neuroevo.bench import workloads
from neuroevo.bench.workloads import Workload
from neuroevo.engine import backend_choice
from neuroevo.engine.backend_choice import Parity
from neuroevo.engine.resolution import resolve

# A threshold amplifies rounding, so the longer candidates run, the less a comparison can tell.
CANDIDATES, STEPS = 32, 16


def _analog(shape: Workload) -> ne.Task:
    x = np.random.default_rng(0).normal(size=(4 * shape.outputs + shape.batch, shape.steps, shape.inputs))
    return ne.classification(train=(x.astype(np.float32), np.arange(len(x)) % shape.outputs), batch=shape.batch)


def _early_ends(shape: Workload) -> ne.Task:
    """Noisy pushes, until the cart is too fast."""

    def reset(key: Array) -> tuple[Array, Array]:
        world = workloads.hanging(key)
        return world, workloads.sense(world)

    def step(key: Array, world: Array, action: Array) -> tuple[Array, Array, Array, Array]:
        world, _ = workloads.swing(world, action[0] + 0.3 * jax.random.normal(key))
        return world, workloads.sense(world), 1 + world[1], jnp.abs(world[1]) > 0.5

    return ne.control(reset, step, actions=ne.Continuous(1), steps=shape.steps, episodes=shape.batch)


def _single_steps(shape: Workload) -> ne.Task:
    """A loop of the user's own, which launches the layer's kernel once a step."""

    def fitness(net: Any, key: Array) -> tuple[Array, dict[str, Any]]:
        def sequence(x: Array) -> tuple[Any, Array]:
            return jax.lax.scan(net.step, net.reset(), x)

        state, readout = jax.vmap(sequence)(jax.random.normal(key, (shape.batch, shape.steps, shape.inputs)))
        return readout.mean(), {"activity": state.activity}

    return ne.Task(fitness, inputs=shape.inputs, outputs=shape.outputs)


class Kind(NamedTuple):
    """A kind of kernel, and the settings that lead to it."""

    workload: str  # whose shapes it takes
    task: Callable[[Workload], ne.Task] = workloads.task
    strategy: str = "open_es"
    network: Mapping[str, Any] = MappingProxyType({"precision": "float32"})


INT8 = {"precision": "int8"}
KINDS = {  # The report takes them in this order. The first four are what a default run of each workload uses.
    "episodes": Kind("control-64"),
    "episodes-wide": Kind("control-256"),
    "spikes": Kind("spikes-128"),
    "spikes-700": Kind("spikes-700"),
    "int8": Kind("spikes-128", network=INT8),
    "episodes-int8-early-ends": Kind("control-256", _early_ends, network=INT8),
    "low-rank-int8": Kind("spikes-700", strategy="low_rank_es", network=INT8),
    "episodes-low-rank": Kind("control-256", strategy="low_rank_es"),
    "low-rank": Kind("spikes-700", strategy="low_rank_es"),
    "analog": Kind("spikes-128", _analog),
    "bfloat16": Kind("spikes-700", network={"precision": "bfloat16"}),
    "single-steps": Kind("control-64", _single_steps),
    "wide-layers": Kind("spikes-128", network={"hidden": (300, 100), "neuron": "alif", "recurrence": ("full", "self")}),
    "episodes-layers-delays": Kind("control-64", network={"hidden": (32, 16), "precision": "int8", "max_delay": 5}),
}


def check(kind: Kind, shape: Workload, backend: str) -> Parity:
    """The trial that `auto` makes, on a few short-lived candidates."""
    shape = shape._replace(population=min(shape.population, CANDIDATES), steps=min(shape.steps, STEPS))
    network = dataclasses.replace(workloads.network(shape), **kind.network)
    search = {"name": kind.strategy, "population": shape.population}
    run = resolve({"task": kind.task(shape), "network": network, "strategy": search, "backend": backend})
    workloads.warn_if_stepwise(run.task, run.network, backend)
    return backend_choice.trial(run.task, run.network, run.strategy)(run.options.backend)
