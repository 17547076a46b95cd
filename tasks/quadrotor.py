"""A Crazyflie that must hover, with the physics, starts and reward of Eschmann et al., "Learning to fly in seconds"."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from PIL import Image, ImageDraw

import neuroevo as ne

MASS, GRAVITY, DT, ROOM = 0.027, 9.81, 0.01, 0.6  # kg, m/s², s, and the metres that it may stray along each axis
INERTIA = np.array([3.85e-6, 3.85e-6, 5.9675e-6], np.float32)
ROTORS = 0.028 * np.array([[1, -1, 0], [-1, -1, 0], [-1, 1, 0], [1, 1, 0]], np.float32)
# The torque about each axis that a newton of each rotor's thrust gives.
LEVERS = np.stack([ROTORS[:, 1], -ROTORS[:, 0], 0.005964552 * np.array([-1, 1, -1, 1], np.float32)])
FULL_THRUST = 3.16e-10 * 21_702**2  # newtons of one rotor
MOTOR_LAG, HOVER = 0.15, 0.334  # seconds, and the action that carries the weight
VECTORS = ("position ", "rotation x", "rotation y", "rotation z", "velocity ", "spin ")  # a matrix has three rows
SENSORS = [vector + axis for vector in VECTORS for axis in "xyz"]
SENSOR_NOISE = np.repeat(np.array([0.001, 0.002], np.float32), [12, 6])


class Body(NamedTuple):
    position: Array
    attitude: Array  # a quaternion (w, x, y, z)
    velocity: Array
    spin: Array  # in the body's frame
    rotors: Array  # as shares of the top speed


class State(NamedTuple):
    body: Body
    force: Array  # a disturbance that lasts for the episode, as does the torque
    torque: Array


def quadrotor(*, rotor_speeds: bool = True, steps: int = 500, episodes: int = 8) -> ne.Task:
    """Catch a tumbling Crazyflie and hold it at the origin. A step earns at most 2.

    Args:
        rotor_speeds: observe them, beside position, rotation matrix, velocity and spin.
        steps: the longest episode, at 100 steps a second.
        episodes: episodes for each candidate in a generation.
    """

    def observe(key: Array, body: Body) -> Array:
        seen = jnp.concatenate([body.position, rotation(body.attitude).ravel(), body.velocity, body.spin])
        seen += SENSOR_NOISE * ne.normal(key, (18,))
        return jnp.concatenate([seen, body.rotors]) if rotor_speeds else seen

    def reset(key: Array) -> tuple[State, Array]:
        keys = jax.random.split(key, 4)
        position, velocity, spin = jax.random.uniform(keys[0], (3, 3), minval=-1.0)
        axis, force, torque = ne.normal(keys[1], (3, 3))
        half = _half_angle(jax.random.uniform(keys[2]))
        attitude = jnp.append(jnp.cos(half), jnp.sin(half) * axis / jnp.sqrt((axis**2).sum()))
        body = Body(0.2 * position, attitude, velocity, spin, jnp.full(4, 0.5))
        return State(body, force * MASS * GRAVITY / 20, torque * MASS * GRAVITY / 10_000), observe(keys[3], body)

    def step(key: Array, state: State, action: Array) -> tuple[State, Array, Array, Array]:
        body = advance(state, action)
        cost = 5 * (body.position**2).sum() + 5 * (1 - body.attitude[0] ** 2)
        cost += 0.01 * (body.velocity**2).sum() + 0.01 * ((action - HOVER) ** 2).sum()
        crashed = jnp.abs(body.position).max() > ROOM
        return state._replace(body=body), observe(key, body), jnp.where(crashed, 0.0, 2 - cost / 2), crashed

    tuned = {
        # Without its rotors' speeds, it must remember what it has asked of them.
        "network": {"recurrence": "none" if rotor_speeds else "full", "ticks": 4, "readout_gain": 0.15},
        "strategy": {"name": "open_es", "learning_rate_decay": 0.1, "weight_decay": 0.005},
        "generations": 2400 if rotor_speeds else 10_000,
        "validate_every": 50,
        "validation_episodes": 1024,  # few starts end in a crash, and they decide the score
    }
    return ne.control(
        reset,
        step,
        actions=ne.Continuous(4),
        steps=steps,
        episodes=episodes,
        render=render,
        defaults=tuned,
        input_names=SENSORS + [f"rotor {i}" for i in range(4) if rotor_speeds],
        output_names=[f"motor {i}" for i in range(4)],
    )


def _half_angle(share: Array) -> Array:
    """Half of an angle up to 90°, so that all orientations within it are equally likely: a - sin(a) is uniform."""
    wanted = share * (jnp.pi / 2 - 1) + 1e-6
    angle = (6 * wanted) ** (1 / 3)
    for _ in range(2):  # Newton's method
        angle -= (angle - jnp.sin(angle) - wanted) / (1 - jnp.cos(angle))
    return angle / 2


def rotation(attitude: Array) -> Array:
    w, x, y, z = attitude
    return jnp.array(
        [
            [1 - 2 * (y * y + z * z), 2 * (x * y - w * z), 2 * (x * z + w * y)],
            [2 * (x * y + w * z), 1 - 2 * (x * x + z * z), 2 * (y * z - w * x)],
            [2 * (x * z - w * y), 2 * (y * z + w * x), 1 - 2 * (x * x + y * y)],
        ]
    )


def advance(state: State, action: Array) -> Body:
    """One step of the classic Runge-Kutta method."""

    def rates(body: Body) -> Body:
        thrust, (w, *vector), spin = FULL_THRUST * body.rotors**2, body.attitude, body.spin
        axis = jnp.stack(vector)
        force = rotation(body.attitude)[:, 2] * thrust.sum() + state.force
        torque = (LEVERS * thrust).sum(1) + state.torque - jnp.cross(spin, INERTIA * spin)
        return Body(
            position=body.velocity,
            attitude=0.5 * jnp.append(-(axis * spin).sum(), w * spin + jnp.cross(axis, spin)),
            velocity=force * (1 / MASS) - np.array([0, 0, GRAVITY], np.float32),
            spin=torque * (1 / INERTIA),
            rotors=((action + 1) / 2 - body.rotors) * (1 / MOTOR_LAG),
        )

    def after(seconds: float, rate: Body) -> Body:
        return jax.tree.map(lambda x, dx: x + seconds * dx, state.body, rate)

    slopes = [rates(state.body)]
    for seconds in (DT / 2, DT / 2, DT):
        slopes.append(rates(after(seconds, slopes[-1])))
    body = after(DT / 6, jax.tree.map(lambda a, b, c, d: a + 2 * (b + c) + d, *slopes))
    return body._replace(attitude=body.attitude / jnp.sqrt((body.attitude**2).sum()))


def render(state: State) -> np.ndarray:
    """Seen at an angle from above, at three times its size, with the target and its shadow on the floor."""
    view = 430 * np.array([[0.87, 0.5, 0.0], [0.17, -0.3, -0.94]])
    image = Image.new("RGB", (640, 640), "white")
    draw = ImageDraw.Draw(image)

    def pixels(points: np.ndarray) -> list[float]:
        return (points @ view.T + (320, 260)).ravel().tolist()

    def floor(points: np.ndarray) -> np.ndarray:
        return points * (1, 1, 0) - (0, 0, 0.5)

    for place in np.linspace(-0.45, 0.45, 7):
        for ends in ([[place, -0.45, 0], [place, 0.45, 0]], [[-0.45, place, 0], [0.45, place, 0]]):
            draw.line(pixels(floor(np.array(ends))), "gainsboro", 2)
    for axis in 0.025 * np.eye(3):
        draw.line(pixels(np.stack([axis, -axis])), "seagreen", 3)
    centre, turned = np.asarray(state.body.position), np.asarray(rotation(state.body.attitude)).T
    circle = 0.055 * np.array([[np.cos(a), np.sin(a), 0] for a in np.linspace(0, 2 * np.pi, 24)])
    for hub in 3 * ROTORS:
        disc = centre + (hub + circle) @ turned
        draw.polygon(pixels(floor(disc)), "lightgray")
        draw.line(pixels(np.stack([centre, centre + hub @ turned])), (50, 70, 110), 8)
        draw.line(pixels(disc), (230, 120, 30) if hub[0] > 0 else (50, 70, 110), 4)
    return np.asarray(image.reduce(2))
