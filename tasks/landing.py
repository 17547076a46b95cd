"""Landing a drone by optical flow, with the model of Hagenaars et al. 2020 (TU Delft's MAVLab)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import neuroevo as ne

GRAVITY, THRUST = 9.81, (-0.8, 0.5)  # the action is an acceleration, in g
GROUND, ROOM, SETTLING, LONGEST = 0.05, 5.0, 0.5, 30.0  # in m, and in s
SHORTEST_STEP = 0.02
# What each episode draws uniformly: its step and the thrust's time constant in s, and the two noises of the sensor.
LOW, HIGH = np.array([[SHORTEST_STEP, 0.005, 0.05, 0.0], [0.0333, 0.04, 0.15, 0.25]], np.float32)
CRASH = 10.0  # what the score takes off for each m/s at the end, and for each m that is left


class State(NamedTuple):
    height: Array
    speed: Array  # upwards
    thrust: Array
    wind: Array
    time: Array
    flows: Array  # [4]: the divergence that was sensed in the last steps, the newest first
    ceiling: Array
    delay: Array  # of the sensor: 1, 2 or 3 steps
    drawn: Array  # as LOW lists them


def reset(key: Array) -> tuple[State, Array]:
    u, zero = jax.random.uniform(key, (6,)), jnp.float32(0)
    height, delay = 2 + 2 * jnp.floor(4 * u[4]), 1 + jnp.floor(3 * u[5])
    state = State(height, zero, zero, zero, zero, jnp.zeros(4), height + ROOM, delay, LOW + u[:4] * (HIGH - LOW))
    return state, jnp.zeros(2)


def step(key: Array, state: State, action: Array) -> tuple[State, Array, Array, Array, dict[str, Array]]:
    (dt, tau, noise, growing_noise), z = state.drawn, jax.random.normal(key, (3,))
    command = jnp.where(state.time < SETTLING, 0.0, action[0])
    wind = state.wind + (0.1 * z[0] - state.wind) * dt / (dt + 0.1)
    height, speed = state.height + dt * state.speed, state.speed + dt * (state.thrust + wind)
    thrust, time = state.thrust + dt * (GRAVITY * command - state.thrust) / (dt + tau), state.time + dt

    divergence = -2 * speed / jnp.maximum(height, GROUND)
    flows = jnp.append(divergence + noise * z[1] + jnp.abs(divergence) * growing_noise * z[2], state.flows)
    late, later = (
        jnp.where(state.delay == 1, x[1], jnp.where(state.delay == 2, x[2], x[3])) for x in (flows, flows[1:])
    )

    has_landed = height < GROUND
    done = has_landed | (height > state.ceiling) | (time >= LONGEST - SHORTEST_STEP / 2)
    # Flying away ends an episode early, and must not pass for a quick landing.
    spent = jnp.where(done & ~has_landed, LONGEST - state.time, dt)
    left, impact = (jnp.where(done, x, 0.0) for x in (jnp.maximum(height, 0), jnp.abs(speed)))
    metrics = {"time": spent, "final_height": left, "final_speed": impact, "landed": has_landed}
    state = state._replace(height=height, speed=speed, thrust=thrust, wind=wind, time=time, flows=flows[:4])
    return state, jnp.stack([late, (late - later) / dt]), -spent - CRASH * (impact + left), done, metrics


def render(state: State) -> np.ndarray:
    up, across = np.meshgrid(np.linspace(9, -0.5, 240), np.linspace(-2, 2, 100), indexing="ij")
    image = np.full((240, 100, 3), 255, np.uint8)
    image[up < 0] = (50, 70, 110)
    image[(np.abs(up - state.height - 0.05) < 0.07) & (np.abs(across) < 0.4)] = (230, 120, 30)
    return image


def landing(*, episodes: int = 4) -> ne.Task:
    """Land from 2 to 8 m, seeing only how fast the ground expands, late and with noise.

    Its metrics are `time` in s, `final_height` in m, `final_speed` in m/s, and `landed`. The score is minus the time,
    less ten times the final speed and height.

    Args:
        episodes: episodes for each candidate in a generation.
    """
    actions, steps = ne.Continuous(1, low=THRUST[0], high=THRUST[1]), round(LONGEST / SHORTEST_STEP)
    tuned = {"network": {"hidden": 20, "ticks": 1}}
    return ne.control(
        reset,
        step,
        actions=actions,
        steps=steps,
        episodes=episodes,
        render=render,
        defaults=tuned,
        input_names=("divergence", "its change"),
        output_names=("thrust",),
    )
