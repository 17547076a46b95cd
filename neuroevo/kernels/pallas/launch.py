"""Lays folded arrays out over a grid of (*candidates, rows, neurons, steps), and calls the kernel on it."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from neuroevo.kernels.layer import Inputs, Layer, LowRank, Readout, Spec, State, Trace
from neuroevo.kernels.pallas import body, panels, products
from neuroevo.kernels.pallas.blocks import Blocks, Shapes
from neuroevo.kernels.pallas.windows import ONE, Axis, Memory, Window

NAME = "neuroevo_layer"  # in profiles and in compiled programs
SPLITS = ("rows", "neurons", "steps")


@dataclass(frozen=True)
class Placed:
    """An operand, or the shape and type of a result, with the axes that follow its grid axes."""

    array: Any
    axes: tuple[Axis, ...]
    column: bool = False
    flipped: bool = False

    @property
    def stored(self) -> tuple[Axis, ...]:
        return (*self.axes[:-2], self.axes[-1], self.axes[-2]) if self.flipped else self.axes


def place(spec: Spec, shapes: Shapes, blocks: Blocks, layer: Layer, state: State, inputs: Inputs) -> tuple[Any, Any]:
    """The kernel's operands and results."""
    rows, neurons, steps = (Axis(getattr(shapes, name), getattr(blocks, name), name) for name in SPLITS)
    channels, outputs = (Axis(size, blocks.side(size)) for size in (shapes.inputs, shapes.outputs))
    held, ticks = Axis(shapes.held, shapes.held), Axis(shapes.ticks, shapes.ticks)
    shares = Axis(pl.cdiv(neurons.size, neurons.block), 1, "neurons")

    def each(tree: Any, *axes: Axis) -> Any:
        return jax.tree.map(lambda array: Placed(array, axes), tree)

    def vector(tree: Any, axis: Axis) -> Any:
        return jax.tree.map(lambda array: Placed(array[..., None, :], (ONE, axis)), tree)

    def matrix(weights: Any, pre: Axis, post: Axis) -> Any:
        if isinstance(weights, LowRank):
            rank = Axis(weights.left.shape[-1], blocks.side(weights.left.shape[-1]))
            return LowRank(*map(matrix, weights, (pre, pre, rank), (post, rank, post)))
        if weights is not None and post.block == 1:
            return Placed(weights.mT, (post, pre), column=True)
        return each(weights, pre, post)

    def result(*axes: Axis, dtype: Any = jnp.float32) -> Any:
        return Placed(jax.ShapeDtypeStruct((*shapes.grid, *(axis.size for axis in axes)), dtype), axes)

    def sequence(placed: Placed | None) -> Any:
        if placed is None or placed.array.dtype != jnp.float32 or placed.axes[-1].size >= blocks.flip_below:
            return placed
        array = placed.array
        flipped = jax.eval_shape(jnp.matrix_transpose, array) if isinstance(array, jax.ShapeDtypeStruct) else array.mT
        return Placed(flipped, placed.axes, flipped=True)

    readout = layer.readout
    if readout is not None:
        readout = Readout(matrix(readout.weight, neurons, outputs), *vector(readout[1:], outputs))
    recurrent = matrix(layer.recurrent, neurons, neurons) if shapes.full else vector(layer.recurrent, neurons)
    parameters = vector((layer.bias, layer.coefficients), neurons)
    operands = (
        Layer(matrix(layer.input, channels, neurons), recurrent, parameters[0], parameters[1], readout),
        each(state, rows, neurons)._replace(readout=each(state.readout, rows, outputs)),
        Inputs(
            sequence(each(inputs.x, steps, held, rows, channels)),
            each(inputs.drive, steps, held, rows, neurons),
            each(inputs.length, ONE if inputs.length.shape[-2] == 1 else rows, ONE),
        ),
    )

    final = jax.tree.map(lambda _: result(rows, neurons), state)
    final = final._replace(readout=None if readout is None else result(shares, rows, outputs))
    trace = Trace(
        None if readout is None else sequence(result(shares, steps, rows, outputs)),
        result(steps, ticks, rows, neurons) if spec.spikes else None,
        result(steps, ticks, rows, neurons) if spec.voltage else None,
    )
    fed_by_spikes = [recurrent] * shapes.full + ([] if readout is None else [readout.weight])
    tiled = blocks.panel or any(products.streams(weights, blocks) for weights in fed_by_spikes)
    exchange = result(rows, neurons, dtype=_spike_type(spec)) if tiled else None
    return operands, (final, trace, exchange)


def launch(
    spec: Spec, shapes: Shapes, blocks: Blocks, memory: Memory, placed: tuple[Any, Any], **settings: Any
) -> tuple[State, Trace]:
    """Runs the kernel on what `place` returned. `settings` go to `pallas_call`."""
    leaves, structure = jax.tree.flatten(placed)
    operands, results = jax.tree.leaves(placed[0]), jax.tree.leaves(placed[1])
    depth = len(shapes.grid)

    def kernel(*refs: Any) -> None:
        position = {name: pl.program_id(depth + index) for index, name in enumerate(SPLITS)}
        windows = [Window(r, p.axes, position, memory, p.column, p.flipped) for r, p in zip(refs, leaves, strict=True)]
        run = panels.run if blocks.panel else body.run
        run(body.Call(spec, shapes, blocks, _spike_type(spec)), *jax.tree.unflatten(structure, windows))

    kernel.__name__ = NAME  # some versions of JAX name a Triton kernel after its function
    arrays = pl.pallas_call(
        kernel,
        grid=(*shapes.grid, *(pl.cdiv(getattr(shapes, name), getattr(blocks, name)) for name in SPLITS)),
        in_specs=[_block_spec(operand, depth) for operand in operands],
        out_specs=[_block_spec(result, depth) for result in results],
        out_shape=[result.array for result in results],
        name=NAME,
        **settings,
    )(*(operand.array for operand in operands))
    arrays = [array.mT if result.flipped else array for array, result in zip(arrays, results, strict=True)]
    state, trace, _ = jax.tree.unflatten(jax.tree.structure(placed[1]), arrays)
    if state.readout is None:
        return state, trace
    return state._replace(readout=state.readout.sum(depth)), trace._replace(readout=trace.readout.sum(depth))


def _spike_type(spec: Spec) -> Any:
    return jnp.bfloat16 if spec.cell.binary else jnp.float32


def _block_spec(placed: Placed, depth: int) -> pl.BlockSpec:
    def index(*program: Any) -> tuple[Any, ...]:
        # Every candidate reads block 0 of an array that they share, so it is never copied.
        lead = (0 if size == 1 else at for size, at in zip(placed.array.shape, program[:depth], strict=False))
        return (*lead, *(program[depth + SPLITS.index(axis.split)] if axis.split else 0 for axis in placed.stored))

    return pl.BlockSpec((*[None] * depth, *(axis.block for axis in placed.stored)), index)
