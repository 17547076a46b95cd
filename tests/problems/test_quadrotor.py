"""The Crazyflie's physics, against what follows from its published constants by hand."""

import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

drone = runpy.run_path(Path(__file__).parents[2] / "tasks/quadrotor.py")
HOVERING = np.sqrt(0.027 * 9.81 / 4 / 3.16e-10) / 21_702  # the share of the top speed that carries the weight


def after(steps, rotors, action=None, attitude=(1, 0, 0, 0)):
    zeros, rotors = jnp.zeros(3), jnp.float32(rotors) * jnp.ones(4)
    state = drone["State"](drone["Body"](zeros, jnp.float32(attitude), zeros, zeros, rotors), zeros, zeros)
    action = 2 * rotors - 1 if action is None else action
    return jax.lax.fori_loop(0, steps, lambda _, now: now._replace(body=drone["advance"](now, action)), state).body


def test_it_falls_hovers_and_slides_where_it_leans():
    np.testing.assert_allclose(after(20, 0.0).position, [0, 0, -9.81 * 0.2**2 / 2], atol=1e-5)
    np.testing.assert_allclose(after(100, HOVERING).position, 0, atol=1e-4)
    on_its_side = after(10, HOVERING, attitude=(0.5**0.5, 0, 0.5**0.5, 0))  # a quarter turn about y: thrust along x
    np.testing.assert_allclose(on_its_side.velocity, [0.981, 0, -0.981], atol=1e-4)


def test_rotors_lag_and_turn_the_body():
    np.testing.assert_allclose(after(15, 0.0, action=jnp.ones(4)).rotors, 1 - np.exp(-1), atol=1e-5)
    thrust = 3.16e-10 * (0.5 * 21_702) ** 2
    left = after(1, [0, 0, 0.5, 0.5])  # both at y > 0, and of opposite yaw
    np.testing.assert_allclose(left.spin, [0.01 * 2 * 0.028 * thrust / 3.85e-6, 0, 0], atol=1e-4)
    across = after(1, [0, 0.5, 0, 0.5])
    np.testing.assert_allclose(across.spin, [0, 0, 0.01 * 2 * 0.005964552 * thrust / 5.9675e-6], atol=1e-4)


def test_orientations_are_uniform_within_a_right_angle():
    turns = np.random.default_rng(0).normal(size=(200_000, 4))
    halves = np.arccos(np.abs(turns[:, 0]) / np.linalg.norm(turns, axis=1))
    shares = np.float32([0.1, 0.5, 0.9, 1.0])
    np.testing.assert_allclose(drone["_half_angle"](shares), np.quantile(halves[halves < np.pi / 4], shares), atol=0.01)
