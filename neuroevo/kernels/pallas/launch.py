"""Calls a kernel on a grid of (*candidates, rows, neurons, steps), with a window on each placed array."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.experimental import pallas as pl

from neuroevo.kernels import episode
from neuroevo.kernels.layer import Spec, State, Trace
from neuroevo.kernels.pallas import body, closed_loop, panels
from neuroevo.kernels.pallas.blocks import Blocks, Shapes, for_layer
from neuroevo.kernels.pallas.layout import SPLITS, Placed, spike_type
from neuroevo.kernels.pallas.windows import Memory, Window

NAME, EPISODE_NAME = "neuroevo_layer", "neuroevo_episode"  # in profiles and in compiled programs


def launch(
    spec: Spec, shapes: Shapes, blocks: Blocks, memory: Memory, placed: tuple[Any, Any], **settings: Any
) -> tuple[State, Trace]:
    """Runs a layer on what `layout.place` returned. `settings` go to `pallas_call`."""
    call = body.Call(spec, shapes, blocks, spike_type(spec.cell))
    run = functools.partial(panels.run if blocks.panel else body.run, call)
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
