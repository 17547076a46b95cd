"""Runs a network that learnt from windows on a stream without an end, one window after another."""

from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from neuroevo.model.decoding import Decoding
from neuroevo.model.net import Activity, Net, NetState

Tree = TypeVar("Tree")


class WindowState(NamedTuple):
    """What a policy with a window carries from step to step."""

    net: NetState
    steps: Array  # of the present window, so far
    pooled: Array  # [outputs], over those steps
    answer: Array  # [outputs]: the pooled readout of the last whole window
    answered: Array  # whether there has been one

    @property
    def ready(self) -> Array:
        """Whether the last step ended a window, so that its answer is new."""
        return self.answered & (self.steps == 0)

    @property
    def activity(self) -> Activity:
        """In the present window."""
        return self.net.activity


State = NetState | WindowState


def reset(net: Net, decoding: Decoding, outputs: int, key: Array | None = None) -> State:
    if decoding.window is None:
        return net.reset(key)
    zeros = jnp.zeros(outputs, jnp.float32)
    return WindowState(net.reset(key), jnp.int32(0), zeros, zeros, jnp.bool_(False))


def step(net: Net, decoding: Decoding, state: State, x: Array) -> tuple[State, Array]:
    """`net.step`. With a window, it gives the answer to the last whole one, and before that the step's own readout."""
    if not isinstance(state, WindowState):
        return net.step(state, x)
    assert decoding.window is not None
    inner, now = net.step(state.net, x)
    first, last = state.steps == 0, state.steps == decoding.window - 1
    so_far = {"mean": state.pooled + now, "max": jnp.maximum(state.pooled, now)}.get(decoding.readout, now)
    pooled = jnp.where(first, now, so_far)
    whole = pooled * share(decoding)
    answer = jnp.where(last, whole, jnp.where(state.answered, state.answer, now))
    inner = either(last, net.reset(inner.encoder), inner)  # the rate encoder's noise goes on
    return WindowState(inner, jnp.where(last, 0, state.steps + 1), pooled, answer, state.answered | last), answer


def share(decoding: Decoding) -> np.float32:
    """The factor that makes a window's answer of its pooled readouts. Compilers round a division in different ways."""
    return np.float32(1 / decoding.window if decoding.window and decoding.readout == "mean" else 1)


def either(condition: Array, one: Tree, other: Tree) -> Tree:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), one, other)
