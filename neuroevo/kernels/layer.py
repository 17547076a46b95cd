"""The contract of the one op: a layer's whole time loop, for one candidate and one example.

Shapes: T steps, K ticks a step, I inputs, N neurons, O outputs, R rank. H is 1 for an input that is held through
a step's ticks and K for one that changes with every tick. For each tick of the first `length` steps:

    current = (x @ input + drive + bias) + feedback
    cell, output = update(coefficients, cell, current)
    feedback = output @ recurrent                              (output * recurrent, if that is a vector)
    counts += output != 0
    readout = decay * readout + (output @ weight + readout bias)

Later steps leave the state as it is, and their rows of the trace are zero.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from neuroevo.kernels.cell import Cell


class LowRank(NamedTuple):
    """The matrix `base + left @ right`, which is never formed. Candidates that share `base` share its memory."""

    base: Array  # [I, N]
    left: Array  # [I, R]
    right: Array  # [R, N]


Weights = Array | LowRank  # matrices are [pre, post], float32; a plain matrix or a base may be bfloat16


class Unsupported(Exception):
    """A back end cannot run this layer. The message says why."""


@dataclass(frozen=True)
class Spec:
    """What a kernel is specialised on, beside shapes."""

    cell: Cell
    ticks: int
    spikes: bool = False  # whether the trace has every tick's output
    voltage: bool = False  # whether it has every tick's voltage, after any reset


class Readout(NamedTuple):
    weight: Weights  # [N, O]
    bias: Array  # [O]
    decay: Array  # [O]


class Layer(NamedTuple):
    input: Weights | None  # [I, N]; None if and only if x is
    recurrent: Weights | None  # [N, N], or [N] where each neuron feeds only itself
    bias: Array  # [N]
    coefficients: tuple[Array, ...]  # [N] each
    readout: Readout | None


class Inputs(NamedTuple):
    x: Array | None  # [T, H, I], float32 or bool
    drive: Array | None  # [T, H, N]: current that is projected already. At least one of x and drive is given.
    length: Array  # int32; any value is safe, and counts as clipped to 0..T


class State(NamedTuple):
    cell: tuple[Array, ...]  # [N] each
    feedback: Array | None  # [N]; None without recurrence
    counts: Array  # [N]
    readout: Array | None  # [O]


class Trace(NamedTuple):
    readout: Array | None  # [T, O], after each step's last tick
    spikes: Array | None  # [T, K, N], float32
    voltage: Array | None  # [T, K, N]


def rest(cell: Cell, layer: Layer) -> State:
    zeros = jnp.zeros(layer.bias.shape, jnp.float32)
    return State(
        tuple(zeros + value for value in cell.rest),
        None if layer.recurrent is None else zeros,
        zeros,
        None if layer.readout is None else jnp.zeros(layer.readout.bias.shape, jnp.float32),
    )


def extent(inputs: Inputs) -> tuple[int, int]:
    """T and H. Leading batch axes are allowed."""
    given = inputs.drive if inputs.x is None else inputs.x
    assert given is not None
    return given.shape[-3], given.shape[-2]
