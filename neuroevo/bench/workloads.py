"""The four workloads that speed is measured on, as ordinary tasks. They set shapes, and nothing else."""

import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import neuroevo as ne


class Workload(NamedTuple):
    population: int
    batch: int  # episodes or examples for each candidate
    steps: int
    ticks: int
    inputs: int
    hidden: int
    outputs: int
    precision: str | None = None  # in place of the default
    plastic: bool = False  # whether the recurrent weights of a control workload follow the rule `hebb`

    @property
    def closed_loop(self) -> bool:
        return self.outputs == 1


WORKLOADS = {
    "control-64": Workload(256, 4, 250, 4, 5, 64, 1),
    "control-256": Workload(128, 1, 250, 8, 5, 256, 1),
    "spikes-128": Workload(128, 32, 100, 1, 128, 256, 20),
    "spikes-700": Workload(64, 64, 100, 1, 700, 128, 20),
}
EXAMPLES, INPUT_DENSITY = 512, 0.05


def hanging(key: Array) -> Array:
    """A cart-pole's position, speed, angle and spin, with the pole near the bottom."""
    return jnp.array([0, 0, jnp.pi, 0]) + 0.2 * jax.random.normal(key, (4,))


def swing(world: Array, action: Array) -> tuple[Array, Array]:
    """The next state and the reward, on an endless track, so that every episode runs its full length."""
    _, speed, angle, spin = world
    sin, cos, push = jnp.sin(angle), jnp.cos(angle), 10 * jnp.clip(action, -1, 1) - 0.1 * speed
    centrifugal, inertia = 0.3 * spin**2 * sin, 4 - 1.5 * cos**2
    linear = (14.73 * sin * cos - 2 * centrifugal + 4 * push) / inertia
    angular = (58.92 * sin + (6 * push - 3 * centrifugal) * cos) / (0.6 * inertia)
    world = world + 0.01 * jnp.stack([speed, linear, spin, angular])
    return world, (jnp.cos(world[2]) + 1) / 2


def sense(world: Array) -> Array:
    x, speed, angle, spin = world
    return jnp.tanh(jnp.stack([x, speed, jnp.cos(angle), jnp.sin(angle), spin]))


def spike_trains(shape: Workload, count: int = EXAMPLES, seed: int = 1) -> tuple[np.ndarray, np.ndarray]:
    """Random spikes `[count, steps, inputs]`, and a label for each example."""
    spikes = jax.random.bernoulli(jax.random.key(seed), INPUT_DENSITY, (count, shape.steps, shape.inputs))
    return np.asarray(spikes), np.arange(count) % shape.outputs


def task(shape: Workload) -> ne.Task:
    if not shape.closed_loop:
        return ne.classification(
            train=spike_trains(shape, max(EXAMPLES, shape.batch)),  # a batch is never larger than the set
            validation=spike_trains(shape, shape.outputs, seed=2),
            test=spike_trains(shape, shape.outputs, seed=3),
            batch=shape.batch,
        )

    def reset(key: Array) -> tuple[Array, Array]:
        world = hanging(key)
        return world, sense(world)

    def step(key: Array, world: Array, action: Array) -> tuple[Array, Array, Array, bool]:
        world, reward = swing(world, action[0])
        return world, sense(world), reward, False

    return ne.control(reset, step, actions=ne.Continuous(1), steps=shape.steps, episodes=shape.batch)


def network(shape: Workload) -> ne.Network:
    given: dict[str, Any] = {"precision": shape.precision} if shape.precision else {}
    if shape.plastic:
        given |= {"plasticity": "hebb", "plastic": "recurrent"}
    return ne.Network(hidden=(shape.hidden,), ticks=shape.ticks, readout_gain=2.0, **given)  # so no trial


def warn_if_stepwise(task: ne.Task, network: ne.Network, backend: str) -> None:
    """A figure for a control task is taken to be that of whole episodes in one kernel, unless this says otherwise."""
    if backend not in ("xla", "auto") and task.why_stepwise and (reason := task.why_stepwise(network, backend)):
        warnings.warn(f"on {backend} these episodes run step by step: {reason}.", stacklevel=2)
