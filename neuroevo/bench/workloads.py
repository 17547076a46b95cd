"""The four workloads that speed is measured on, as ordinary tasks."""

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
    return jnp.array([0, 0, jnp.pi, 0]) + 0.2 * jax.random.normal(key, (4,))


def swing(world: Array, action: Array) -> tuple[Array, Array]:
    """Cart-pole swing-up on an endless track, so that every episode runs its full length."""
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


def spike_trains(shape: Workload) -> tuple[np.ndarray, np.ndarray]:
    x = np.random.default_rng(0).random((EXAMPLES, shape.steps, shape.inputs), np.float32) < INPUT_DENSITY
    return x, np.arange(EXAMPLES) % shape.outputs


def task(shape: Workload) -> ne.Task:
    if not shape.closed_loop:
        x, y = spike_trains(shape)
        few = x[: shape.outputs], y[: shape.outputs]
        # A batch larger than the set would be cut down to it.
        copies = -(-shape.batch // EXAMPLES)
        return ne.classification(
            train=(np.tile(x, (copies, 1, 1)), np.tile(y, copies)), validation=few, test=few, batch=shape.batch
        )

    def reset(key: Array) -> Any:
        world = hanging(key)
        return world, sense(world)

    def step(key: Array, world: Array, action: Array) -> Any:
        world, reward = swing(world, action[0])
        return world, sense(world), reward, False

    return ne.control(reset, step, actions=ne.Continuous(1), steps=shape.steps, episodes=shape.batch)


def network(shape: Workload, gain: float = 1.0) -> ne.Network:
    return ne.Network(hidden=(shape.hidden,), ticks=shape.ticks, gain=gain)
