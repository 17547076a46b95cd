"""Docking in a plane: a task with a reward too rare to stumble on, and the example of a curriculum."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import neuroevo as ne

THRUST, DT = 1.0, 0.1
# Each of these at level 0, and at the full level.
DISTANCE, DRIFT = (0.6, 3.0), (0.0, 0.5)  # of the start
NEAR, SLOW = (0.5, 0.1), (1.0, 0.1)  # the craft has docked once its distance and its speed are under these
LOST = (1.2, 4.0)  # the distance at which the episode ends without a reward

State = tuple[Array, Array]  # position and velocity


def at(level: Array, ends: tuple[float, float]) -> Array:
    return (1 - level) * ends[0] + level * ends[1]


def reset(key: Array, level: Array) -> tuple[State, State]:
    angles = jax.random.uniform(key, (2,), maxval=2 * jnp.pi)
    bearing, heading = jnp.stack([jnp.cos(angles), jnp.sin(angles)], axis=1)
    state = at(level, DISTANCE) * bearing, at(level, DRIFT) * heading
    return state, state


def step(key: Array, state: State, action: Array, level: Array) -> tuple[State, State, Array, Array]:
    position, velocity = state
    velocity = velocity + DT * THRUST * action
    position = position + DT * velocity
    distance, speed = jnp.linalg.norm(position), jnp.linalg.norm(velocity)
    docked = (distance < at(level, NEAR)) & (speed < at(level, SLOW))
    return (position, velocity), (position, velocity), docked, docked | (distance > at(level, LOST))


def render(state: State) -> np.ndarray:
    x, y = state[0]
    up, across = np.meshgrid(np.linspace(3.5, -3.5, 200), np.linspace(-3.5, 3.5, 200), indexing="ij")
    image = np.full((200, 200, 3), 255, np.uint8)
    image[np.abs(np.hypot(across, up) - 0.2) < 0.035] = (50, 70, 110)
    image[np.hypot(across - x, up - y) < 0.1] = (230, 120, 30)
    return image


def dock(*, steps: int = 100, episodes: int = 16) -> ne.Task:
    """Bring a drifting craft to rest at a port. Only that is rewarded, so the score is the share of dockings.

    Args:
        steps: the longest episode.
        episodes: episodes for each candidate in a generation.
    """
    tuned = {"network": {"ticks": 2, "readout_gain": 2.0}, "generations": 200}
    return ne.control(
        reset,
        step,
        actions=ne.Continuous(2),
        steps=steps,
        episodes=episodes,
        render=render,
        defaults=tuned,
        input_names=("x", "y", "speed x", "speed y"),
        output_names=("thrust x", "thrust y"),
    )
