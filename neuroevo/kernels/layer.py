"""The contract of the one op: a layer's whole time loop, for one candidate and one example.

Shapes: T steps, K ticks a step, I inputs, N neurons, O outputs, R rank. H is 1 for an input that is held through
a step's ticks and K for one that changes with every tick. For each tick of the first `length` steps:

    current = (x @ input + drive + bias) + feedback
    cell, output = update(coefficients, cell, current)
    feedback = output @ recurrent                              (output * recurrent, if that is a vector)
    counts += output != 0
    readout = decay * readout + (output @ weight + readout bias)

A product with `Quantised` weights is a sum of whole numbers, times one scale, rounded to float32 before anything is
added to it. With `Cell.unfused` no other operation is left to a compiler's choice, and back ends agree exactly.

In a plastic matrix, the weight from i to j is `weight[i, j] + strength[i] * w[i, j]`, where w is the first state
variable of its synapses. After a step's last tick, the cell's rule updates each synapse from:

    pre, post = the mean over the step of x * scale, or of the output
    the readout's post = clip(readout, -1, 1), or if the cell `chooses`, readout == max(readout)
    modulator = clip(mean output @ modulator weights + modulator bias, -1, 1)

Later steps leave the state as it is, and their rows of the trace are zero.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import chex
import jax.numpy as jnp
from jax import Array

from neuroevo.kernels.cell import Cell


class Quantised(NamedTuple):
    """The matrix `integers * scale`, for spikes: whatever it multiplies must be 0 or 1.

    It holds the same whole numbers in several forms. A back end reads one, and the compiler never makes the others.
    """

    integers: Array  # [I, N] int8, from -127 to 127
    floats: Array  # [I, N] float32. Gradients flow through this copy
    scale: Array  # a float32 scalar
    packed: Array | None = None  # for `kernels.pack` to fill in

    @property
    def shape(self) -> tuple[int, ...]:
        return self.integers.shape


class LowRank(NamedTuple):
    """The matrix `base + left @ right`, which is never formed. Candidates that share `base` share its memory."""

    base: Array | Quantised  # [I, N]
    left: Array  # [I, R]
    right: Array  # [R, N]


Weights = Array | Quantised | LowRank  # matrices are [pre, post], float32; a plain matrix or a base may be bfloat16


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


class Synapses(NamedTuple):
    """What one plastic matrix `[I, N]` needs beside its weights, which are a plain float32 array."""

    strength: Array  # [I]
    scale: Array  # [I]: 1, but for inputs whose normalisation is in the weights
    coefficients: tuple[Array, ...]  # [I, N] or [1, 1] each


class Plastic(NamedTuple):
    matrices: dict[str, Synapses]  # some of "input", "recurrent" and "readout"
    modulator: tuple[Array, Array] | None  # weights [N] and a bias [1]; None if the rule reads no modulator


class Layer(NamedTuple):
    input: Weights | None  # [I, N]; None if and only if x is
    recurrent: Weights | None  # [N, N], or [N] where each neuron feeds only itself
    bias: Array  # [N]
    coefficients: tuple[Array, ...]  # [N] each
    readout: Readout | None
    plastic: Plastic | None = None

    def matrix(self, part: str) -> Any:
        """The weights of "input", "recurrent" or "readout"."""
        return self.readout and self.readout.weight if part == "readout" else getattr(self, part)

    def with_matrices(self, matrices: Mapping[str, Any]) -> "Layer":
        if "readout" in matrices and self.readout is not None:
            matrices = {**matrices, "readout": self.readout._replace(weight=matrices["readout"])}
        return self._replace(**matrices)


class SpikeList(NamedTuple):
    """Boolean x as a list of its spikes, in the order of time."""

    starts: Array  # [T * H + 1] int32: where in `channels` each row of x begins
    channels: Array  # uint16, with room for every entry of x


class Undelayed(NamedTuple):
    """Where delayed inputs come from: at tick t, channel i of x is `sent[D + t - delays[i], i]`."""

    sent: Array  # [D + T * K, I]
    delays: Array  # [I] whole numbers from 0 to D


class Inputs(NamedTuple):
    x: Array | None  # [T, H, I], float32 or bool
    drive: Array | None  # [T, H, N]: current that is projected already. At least one of x and drive is given.
    length: Array  # int32; any value is safe, and counts as clipped to 0..T
    listed: SpikeList | None = None  # for a back end's `prepare` to fill in
    undelayed: Undelayed | None = None  # it says nothing that x does not, but `prepare` may be faster from it


class State(NamedTuple):
    cell: tuple[Array, ...]  # [N] each
    feedback: Array | None  # [N]; None without recurrence
    counts: Array  # [N]
    readout: Array | None  # [O]
    synapses: dict[str, tuple[Array, ...]] | None = None  # for each plastic matrix, its state variables in its shape


class Trace(NamedTuple):
    readout: Array | None  # [T, O], after each step's last tick
    spikes: Array | None  # [T, K, N], float32
    voltage: Array | None  # [T, K, N]


def rest(cell: Cell, layer: Layer) -> State:
    zeros = jnp.zeros(layer.bias.shape, jnp.float32)
    synapses = None
    if layer.plastic is not None and cell.rule is not None:
        shapes = {part: layer.matrix(part).shape for part in layer.plastic.matrices}
        synapses = {part: tuple(jnp.full(shapes[part], x, jnp.float32) for x in cell.rule.rest) for part in shapes}
    return State(
        tuple(zeros + value for value in cell.rest),
        None if layer.recurrent is None else zeros,
        zeros,
        None if layer.readout is None else jnp.zeros(layer.readout.bias.shape, jnp.float32),
        synapses,
    )


def spoilt(states: Sequence[State]) -> list[Array]:
    """For each plastic matrix, whether its rule has made a weight non-finite. No action would show that."""
    return [~jnp.isfinite(w).all() for state in states for w, *_ in (state.synapses or {}).values()]


def extent(inputs: Inputs) -> tuple[int, int]:
    """T and H. Leading batch axes are allowed."""
    given = inputs.drive if inputs.x is None else inputs.x
    assert given is not None
    return given.shape[-3], given.shape[-2]


def check_shapes(spec: Spec, layer: Layer, state: State, inputs: Inputs) -> None:
    """Raises Unsupported unless all shapes and types are those above. A kernel trusts them."""
    size, (steps, held) = layer.bias.size, extent(inputs)
    if held not in (1, spec.ticks) or jnp.shape(inputs.length):
        raise Unsupported(f"it was given {held} inputs for {spec.ticks} ticks, and lengths {jnp.shape(inputs.length)}")
    for vector in (layer.bias, *layer.coefficients, *state.cell, state.feedback, state.counts):
        _check(vector, (size,))
    _check(inputs.drive, (steps, held, size))
    _check(layer.recurrent, (size,) if getattr(layer.recurrent, "ndim", 2) == 1 else (size, size))
    if inputs.x is not None:
        channels = inputs.x.shape[-1]
        _check(inputs.x, (steps, held, channels), "float32", "bool")
        _check(layer.input, (channels, size))
    if layer.readout is not None:
        outputs = layer.readout.bias.size
        _check(layer.readout.weight, (size, outputs))
        for vector in (layer.readout.bias, layer.readout.decay, state.readout):
            _check(vector, (outputs,))
    if layer.plastic is not None:
        _check_plastic(layer, layer.plastic, state.synapses or {})


def _check_plastic(layer: Layer, plastic: Plastic, state: Mapping[str, tuple[Array, ...]]) -> None:
    if set(state) != set(plastic.matrices):
        raise Unsupported(f"it needs the state of the plastic matrices {list(plastic.matrices)}")
    for part, (strength, scale, coefficients) in plastic.matrices.items():
        shape = layer.matrix(part).shape
        for matrix in (layer.matrix(part), *state[part], *(x for x in coefficients if x.shape != (1, 1))):
            _check(matrix, shape, "float32")
        for vector in (strength, scale):
            _check(vector, shape[:1])
    for vector, size in zip(plastic.modulator or (), (layer.bias.size, 1), strict=False):
        _check(vector, (size,))


def _check(value: Weights | None, shape: tuple[int, ...], *types: str) -> None:
    if isinstance(value, LowRank):
        rank = value.left.shape[-1]
        _check(value.base, shape)
        _check(value.left, (shape[0], rank))
        _check(value.right, (rank, shape[1]))
    elif isinstance(value, Quantised):
        _check(value.integers, shape, "int8")
        _check(value.floats, shape, "float32")
        _check(value.scale, ())
    elif value is not None:
        types = types or (("float32", "bfloat16") if len(shape) == 2 else ("float32",))
        problem = Unsupported(f"it needs {types[0]}{list(shape)} where it was given {value.dtype}{list(value.shape)}")
        if value.dtype.name not in types:
            raise problem
        try:
            chex.assert_shape(value, shape)
        except AssertionError:
            raise problem from None
