"""A point in a maze, with the walls, starts and goal of QDax's task. Heading straight for the goal leads to a wall."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import neuroevo as ne

WALLS = ((-0.5, -0.5, 1.0), (0.2, -1.0, 0.5))  # each one's y, and the x of its ends
GOAL, NEAR, SPEED = (-0.5, 0.8), 0.05, 0.1

State = tuple[Array, Array, Array]  # x, y, and whether it is the first step


def reset(key: Array) -> tuple[State, Array]:
    position = jax.random.uniform(key, (2,), minval=jnp.array([-0.1, -1.0]), maxval=jnp.array([0.1, -0.7]))
    return (position[0], position[1], jnp.array(True)), position


def step(key: Array, state: State, action: Array) -> tuple[State, Array, Array, Array, dict[str, Array]]:
    x, y, is_first = state
    new_x, new_y = jnp.clip(x + SPEED * action[0], -1, 1), jnp.clip(y + SPEED * action[1], -1, 1)
    for height, left, right in WALLS:
        crosses = (y < height) != (new_y < height)
        at = x + (new_x - x) * (height - y) / jnp.where(crosses, new_y - y, 1)
        is_open = ((left > -1) & (at < left)) | ((right < 1) & (at > right))
        new_y = jnp.where(crosses & ~is_open, y, new_y)
    distance = jnp.sqrt((new_x - GOAL[0]) ** 2 + (new_y - GOAL[1]) ** 2)
    # Metrics are summed over an episode, so the start and all moves give the last position.
    metrics = {
        "x": new_x - jnp.where(is_first, 0, x),
        "y": new_y - jnp.where(is_first, 0, y),
        "arrived": distance < NEAR,
    }
    return (new_x, new_y, jnp.array(False)), jnp.stack([new_x, new_y]), -distance, distance < NEAR, metrics


def render(state: State) -> np.ndarray:
    up, across = np.meshgrid(np.linspace(1, -1, 200), np.linspace(-1, 1, 200), indexing="ij")
    image = np.full((200, 200, 3), 255, np.uint8)
    for height, left, right in WALLS:
        image[(np.abs(up - height) < 0.015) & (across >= left) & (across <= right)] = (50, 70, 110)
    image[np.hypot(across - GOAL[0], up - GOAL[1]) < NEAR] = (0, 158, 115)
    image[np.hypot(across - state[0], up - state[1]) < 0.04] = (230, 120, 30)
    return image


def maze(*, steps: int = 100, episodes: int = 2) -> ne.Task:
    """Steer a point around two walls. The metrics `x` and `y` are where it ends, and `arrived` is 1 at the goal.

    Args:
        steps: the longest episode. The reward of each step is minus the distance to the goal.
        episodes: episodes for each candidate in a generation.
    """
    return ne.control(
        reset,
        step,
        actions=ne.Continuous(2),
        steps=steps,
        episodes=episodes,
        render=render,
        input_names=("x", "y"),
        output_names=("move x", "move y"),
    )
