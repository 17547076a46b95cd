"""The pole-balancing problem of Barto, Sutton and Anderson, stepping like Gymnasium's CartPole-v1."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import neuroevo as ne

GRAVITY, CART, POLE, HALF_LENGTH, FORCE, DT = 9.8, 1.0, 0.1, 0.5, 10.0, 0.02
TRACK, TILT = 2.4, np.radians(12)


def reset(key: Array) -> tuple[Array, Array]:
    state = jax.random.uniform(key, (4,), minval=-0.05, maxval=0.05)  # position, speed, angle, spin
    return state, state


def step(key: Array, state: Array, action: Array) -> tuple[Array, Array, float, Array]:
    _, speed, angle, spin = state
    sin, cos, mass = jnp.sin(angle), jnp.cos(angle), CART + POLE
    push = (jnp.where(action == 1, FORCE, -FORCE) + POLE * HALF_LENGTH * spin**2 * sin) / mass
    turn = (GRAVITY * sin - cos * push) / (HALF_LENGTH * (4 / 3 - POLE * cos**2 / mass))
    state = state + DT * jnp.stack([speed, push - POLE * HALF_LENGTH * turn * cos / mass, spin, turn])
    return state, state, 1.0, (jnp.abs(state[0]) > TRACK) | (jnp.abs(state[2]) > TILT)


def render(state: Array) -> np.ndarray:
    x, _, angle, _ = map(float, state)
    up, across = np.meshgrid(np.linspace(1.3, -0.3, 96), np.linspace(-3, 3, 360) - x, indexing="ij")
    along = np.clip(across * np.sin(angle) + up * np.cos(angle), 0, 2 * HALF_LENGTH)
    image = np.full((96, 360, 3), 255, np.uint8)
    image[(np.abs(up) < 0.012) & (np.abs(across + x) < TRACK)] = 150
    image[(np.abs(up) < 0.1) & (np.abs(across) < 0.25)] = (50, 70, 110)
    image[np.hypot(across - along * np.sin(angle), up - along * np.cos(angle)) < 0.04] = (230, 120, 30)
    return image


def cartpole(*, steps: int = 500, episodes: int = 4) -> ne.Task:
    """Keep a pole upright by pushing its cart left or right. Solved at 475.

    Args:
        steps: the longest episode.
        episodes: episodes for each candidate in a generation.
    """
    tuned = {"network": {"ticks": 2}, "generations": 60}
    return ne.control(
        reset,
        step,
        actions=ne.Discrete(2),
        steps=steps,
        episodes=episodes,
        render=render,
        defaults=tuned,
        input_names=("position", "speed", "angle", "spin"),
        output_names=("push left", "push right"),
    )
