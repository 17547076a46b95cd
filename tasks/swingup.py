"""Cart-pole swing-up, with the physics, reward and starts of EvoJAX's task."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import neuroevo as ne

GRAVITY, CART, POLE, LENGTH, FRICTION = 9.82, 0.5, 0.5, 0.6, 0.1
FORCE, DT, TRACK = 10.0, 0.01, 2.4
TUNED = {
    "generations": 1200,
    "network": {"ticks": 2, "readout_gain": 2.0},
    # A large sigma keeps the champion clear of the rare falls that cost most.
    "strategy": {
        "name": "open_es",
        "sigma": 0.4,
        "learning_rate": 0.2,
        "learning_rate_decay": 0.05,
        "weight_decay": 0.03,
    },
}

# Position, speed, angle (0 is upright) and spin. Separate scalars vectorise better than one short array, and the
# angle's sine and cosine ride along so that they are computed once a step.
State = tuple[Array, Array, Array, Array, Array, Array]


def swingup(*, hard: bool = False, steps: int = 1000, episodes: int | None = None) -> ne.Task:
    """Swing a pole up from below and balance it. Good controllers return about 935.

    Args:
        hard: start anywhere on the track, moving and spinning fast.
        steps: the longest episode.
        episodes: episodes for each candidate in a generation (3, or 8 if hard).
    """

    def observe(x: Array, speed: Array, angle: Array, spin: Array) -> tuple[State, Array]:
        cos, sin = jnp.cos(angle), jnp.sin(angle)
        return (x, speed, angle, spin, cos, sin), jnp.stack([x, speed, cos, sin, spin])

    def reset(key: Array) -> tuple[State, Array]:
        if hard:
            offset = jax.random.uniform(key, (4,), minval=-1.0) * jnp.array([TRACK, 10.0, jnp.pi / 2, 10.0])
        else:
            offset = 0.2 * jax.random.normal(key, (4,))
        return observe(*(jnp.array([0.0, 0.0, jnp.pi, 0.0]) + offset))

    def step(key: Array, state: State, action: Array) -> tuple[State, Array, Array, Array]:
        x, speed, angle, spin, cos, sin = state
        push, swing, mass = FORCE * action[0] - FRICTION * speed, POLE * LENGTH * spin**2 * sin, CART + POLE
        inertia = 4 * mass - 3 * POLE * cos**2
        x_acceleration = (3 * POLE * GRAVITY * sin * cos - 2 * swing + 4 * push) / inertia
        acceleration = (6 * mass * GRAVITY * sin + (6 * push - 3 * swing) * cos) / (LENGTH * inertia)
        x = x + DT * speed
        state, observation = observe(x, speed + DT * x_acceleration, angle + DT * spin, spin + DT * acceleration)
        reward = (state[4] + 1) / 2 * jnp.cos(x / TRACK * jnp.pi / 2)
        return state, observation, reward, jnp.abs(x) > TRACK

    return ne.control(
        reset,
        step,
        actions=ne.Continuous(1),
        steps=steps,
        episodes=(8 if hard else 3) if episodes is None else episodes,
        render=render,
        defaults=TUNED,
        input_names=("position", "speed", "cos angle", "sin angle", "spin"),
        output_names=("force",),
    )


def render(state: State) -> np.ndarray:
    x, _, angle, *_ = map(float, state)
    up, across = np.meshgrid(np.linspace(0.8, -0.8, 96), np.linspace(-3, 3, 360) - x, indexing="ij")
    along = np.clip(across * -np.sin(angle) + up * np.cos(angle), 0, LENGTH)
    image = np.full((96, 360, 3), 255, np.uint8)
    image[(np.abs(up) < 0.012) & (np.abs(across + x) < TRACK)] = 150
    image[(np.abs(up) < 0.08) & (np.abs(across) < 0.2)] = (50, 70, 110)
    image[np.hypot(across + along * np.sin(angle), up - along * np.cos(angle)) < 0.035] = (230, 120, 30)
    return image
