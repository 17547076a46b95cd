"""Places each folded array on a grid of (*candidates, rows, neurons, steps), and calls a kernel on that grid."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from neuroevo.kernels import episode
from neuroevo.kernels.cell import Cell
from neuroevo.kernels.layer import Inputs, Layer, LowRank, Quantised, Readout, Spec, State, Trace
from neuroevo.kernels.pallas import body, closed_loop, products
from neuroevo.kernels.pallas.batching import THIN, PerRow
from neuroevo.kernels.pallas.blocks import ONE, Axis, Blocks, Memory, Shapes, Window, for_layer

SPLITS = ("rows", "neurons", "steps")  # the grid's axes, after those of the candidates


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


def spike_type(cell: Cell) -> Any:
    """bfloat16 where that holds the neuron's output exactly."""
    return jnp.bfloat16 if cell.binary else jnp.float32


def _each(tree: Any, *axes: Axis) -> Any:
    return jax.tree.map(lambda array: Placed(array, axes), tree)


class _Layout:
    """Places the arrays of one layer."""

    def __init__(self, shapes: Shapes, blocks: Blocks) -> None:
        self.shapes, self.blocks = shapes, blocks
        self.rows, self.neurons, self.steps = (Axis(getattr(shapes, n), getattr(blocks, n), n) for n in SPLITS)
        self.channels, self.outputs = self.unsplit(shapes.inputs), self.unsplit(shapes.outputs)

    def unsplit(self, size: int) -> Axis:
        return Axis(size, self.blocks.side(size))

    def vector(self, values: Any, axis: Axis) -> Any:
        if isinstance(values, PerRow):
            return Placed(values.values, (self.rows, axis))
        return None if values is None else Placed(values[..., None, :], (ONE, axis))

    def matrix(self, weights: Any, pre: Axis, post: Axis, *, by_rows: bool = False) -> Any:
        """`by_rows` is for a left operand that comes as separate columns."""
        if weights is None:
            return None
        if isinstance(weights, LowRank):
            rank = self.unsplit(weights.left.shape[-1])
            base = self.matrix(weights.base, pre, post, by_rows=by_rows)
            left = self.matrix(weights.left, pre, rank, by_rows=by_rows)
            return LowRank(base, left, self.matrix(weights.right, rank, post))
        if isinstance(weights, Quantised):
            integers = self.matrix(weights.integers, pre, post, by_rows=by_rows)
            return weights._replace(integers=integers, scale=self.vector(weights.scale, ONE))
        if isinstance(weights, PerRow):
            values = weights.values.astype(jnp.float32)
            if not by_rows and not post.split and post.size <= THIN:
                return Placed(jnp.moveaxis(values, -1, -3), (Axis(post.size, post.size), self.rows, pre), column=True)
            return Placed(jnp.moveaxis(values, -2, -3), (Axis(pre.size, pre.size), self.rows, post))
        if by_rows:
            return Placed(weights.astype(jnp.float32)[..., None, :], (Axis(pre.size, pre.size), ONE, post))
        if post.block == 1:
            return Placed(weights.astype(jnp.float32).mT, (post, pre), column=True)
        return Placed(weights, (pre, post))

    def layer(self, layer: Layer, *, by_rows: bool = False) -> Layer:
        neurons, outputs, readout = self.neurons, self.outputs, layer.readout
        if readout is not None:
            weight = self.matrix(readout.weight, neurons, outputs)
            readout = Readout(weight, self.vector(readout.bias, outputs), self.vector(readout.decay, outputs))
        if self.shapes.full:
            recurrent = self.matrix(layer.recurrent, neurons, neurons)
        else:
            recurrent = self.vector(layer.recurrent, neurons)
        return Layer(
            self.matrix(layer.input, self.channels, neurons, by_rows=by_rows),
            recurrent,
            self.vector(layer.bias, neurons),
            tuple(self.vector(values, neurons) for values in layer.coefficients),
            readout,
        )

    def state(self, state: State) -> Any:
        return _each(state, self.rows, self.neurons)._replace(readout=_each(state.readout, self.rows, self.outputs))

    def length(self, length: Any) -> Any:
        return Placed(length, (ONE if length.shape[-2] == 1 else self.rows, ONE))

    def result(self, *axes: Axis, dtype: Any = jnp.float32) -> Any:
        return Placed(jax.ShapeDtypeStruct((*self.shapes.grid, *(axis.size for axis in axes)), dtype), axes)

    def sequence(self, placed: Placed | None) -> Any:
        if placed is None or placed.array.dtype != jnp.float32 or placed.axes[-1].size >= self.blocks.flip_below:
            return placed
        array = placed.array
        flipped = jax.eval_shape(jnp.matrix_transpose, array) if isinstance(array, jax.ShapeDtypeStruct) else array.mT
        return Placed(flipped, placed.axes, flipped=True)

    def exchange(self, cell: Cell, placed: Layer, *following: Any) -> Any:
        """Memory for the layer's output, if any of the matrices that it feeds is read in tiles."""
        fed = [placed.recurrent] * self.shapes.full + ([] if placed.readout is None else [placed.readout.weight])
        tiled = self.blocks.panel or any(products.streams(weights, self.blocks) for weights in (*fed, *following))
        return self.result(self.rows, self.neurons, dtype=spike_type(cell)) if tiled else None


def place(spec: Spec, shapes: Shapes, blocks: Blocks, layer: Layer, state: State, inputs: Inputs) -> tuple[Any, Any]:
    """The operands and results of the layer's kernel."""
    at = _Layout(shapes, blocks)
    rows, neurons, steps, outputs = at.rows, at.neurons, at.steps, at.outputs
    held, ticks = Axis(shapes.held, shapes.held), Axis(shapes.ticks, shapes.ticks)
    shares = Axis(pl.cdiv(neurons.size, neurons.block), 1, "neurons")
    weights = at.layer(layer)
    x = at.sequence(_each(inputs.x, steps, held, rows, at.channels))
    given = Inputs(x, _each(inputs.drive, steps, held, rows, neurons), at.length(inputs.length))

    final = jax.tree.map(lambda _: at.result(rows, neurons), state)
    final = final._replace(readout=None if layer.readout is None else at.result(shares, rows, outputs))
    trace = Trace(
        None if layer.readout is None else at.sequence(at.result(shares, steps, rows, outputs)),
        at.result(steps, ticks, rows, neurons) if spec.spikes else None,
        at.result(steps, ticks, rows, neurons) if spec.voltage else None,
    )
    return (weights, at.state(state), given), (final, trace, at.exchange(spec.cell, weights))


def place_episodes(
    spec: episode.Spec,
    shapes: list[Shapes],
    blocks: Blocks,
    layers: tuple[Layer, ...],
    state: episode.State,
    inputs: episode.Inputs,
) -> tuple[Any, Any]:
    """The operands and results of the kernel for whole episodes."""
    layouts = [_Layout(sizes, for_layer(blocks, sizes)) for sizes in shapes]
    first, words = layouts[0], len(spec.world)
    weights = [at.layer(layer, by_rows=at is first) for at, layer in zip(layouts, layers, strict=True)]
    states = tuple(at.state(before) for at, before in zip(layouts, state.layers, strict=True))
    initial = episode.State(states, _each(state.world, first.rows, Axis(words, words)))
    noise = None
    if inputs.noise is not None:
        steps, _, width = inputs.noise.shape[-3:]
        noise = _each(inputs.noise, Axis(steps, steps), first.rows, Axis(width, width))

    final = jax.tree.map(lambda placed: first.result(*placed.axes, dtype=placed.array.dtype), initial)
    exchanges = [
        at.exchange(spec.cells[i], weights[i], *(following.input for following in weights[i + 1 : i + 2]))
        for i, at in enumerate(layouts)
    ]
    return (weights, initial, episode.Inputs(noise, first.length(inputs.length))), (final, exchanges)


NAME, EPISODE_NAME = "neuroevo_layer", "neuroevo_episode"  # in profiles and in compiled programs


def launch(
    spec: Spec, shapes: Shapes, blocks: Blocks, memory: Memory, placed: tuple[Any, Any], **settings: Any
) -> tuple[State, Trace]:
    """Runs a layer on what `layout.place` returned. `settings` go to `pallas_call`."""
    call = body.Call(spec, shapes, blocks, spike_type(spec.cell))
    run = functools.partial(body.run_panels if blocks.panel else body.run, call)
    state, trace, _ = _call(run, NAME, call, memory, placed, settings)
    if state.readout is None:
        return state, trace
    shares = len(shapes.grid)
    return state._replace(readout=state.readout.sum(shares)), trace._replace(readout=trace.readout.sum(shares))


def launch_episodes(
    spec: episode.Spec, shapes: list[Shapes], blocks: Blocks, memory: Memory, placed: tuple[Any, Any], **settings: Any
) -> episode.State:
    """Runs whole episodes on what `layout.place_episodes` returned."""
    calls = [
        body.Call(Spec(cell, spec.ticks), sizes, for_layer(blocks, sizes), spike_type(cell))
        for cell, sizes in zip(spec.cells, shapes, strict=True)
    ]
    run = functools.partial(closed_loop.run, spec, calls)
    return _call(run, EPISODE_NAME, calls[0], memory, placed, settings)[0]


def _call(
    run: Callable[[Any, Any], None],
    name: str,
    call: body.Call,
    memory: Memory,
    placed: tuple[Any, Any],
    settings: dict[str, Any],
) -> Any:
    leaves, structure = jax.tree.flatten(placed)
    operands, results = jax.tree.leaves(placed[0]), jax.tree.leaves(placed[1])
    shapes, blocks, depth = call.shapes, call.blocks, len(call.shapes.grid)

    def kernel(*refs: Any) -> None:
        position = {split: pl.program_id(depth + index) for index, split in enumerate(SPLITS)}
        windows = [Window(r, p.axes, position, memory, p.column, p.flipped) for r, p in zip(refs, leaves, strict=True)]
        run(*jax.tree.unflatten(structure, windows))

    kernel.__name__ = name  # some versions of JAX name a Triton kernel after its function
    arrays = pl.pallas_call(
        kernel,
        grid=(*shapes.grid, *(pl.cdiv(getattr(shapes, split), getattr(blocks, split)) for split in SPLITS)),
        in_specs=[_block_spec(operand, depth) for operand in operands],
        out_specs=[_block_spec(result, depth) for result in results],
        out_shape=[result.array for result in results],
        name=name,
        **settings,
    )(*(operand.array for operand in operands))
    arrays = [array.mT if result.flipped else array for array, result in zip(arrays, results, strict=True)]
    return jax.tree.unflatten(jax.tree.structure(placed[1]), arrays)


def _block_spec(placed: Placed, depth: int) -> pl.BlockSpec:
    def index(*program: Any) -> tuple[Any, ...]:
        # Every candidate reads block 0 of an array that they share, so it is never copied.
        lead = (0 if size == 1 else at for size, at in zip(placed.array.shape, program[:depth], strict=False))
        return (*lead, *(program[depth + SPLITS.index(axis.split)] if axis.split else 0 for axis in placed.stored))

    return pl.BlockSpec((*[None] * depth, *(axis.block for axis in placed.stored)), index)
