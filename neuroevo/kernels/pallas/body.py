"""The kernel that both platforms share: one block of rows and neurons, through one chunk of time.

Its arguments are the records of `layer.py`, with a window in place of each array.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from neuroevo.kernels.layer import Spec, State
from neuroevo.kernels.pallas import products
from neuroevo.kernels.pallas.blocks import Blocks, Shapes
from neuroevo.kernels.pallas.windows import Window


def run(spec: Spec, shapes: Shapes, blocks: Blocks, spike_type: Any, operands: Any, results: Any) -> None:
    (layer, initial, inputs), (final, trace, exchange) = operands, results
    position, chunked = layer.bias.position, blocks.steps < shapes.steps
    start = position["steps"] * blocks.steps if chunked else 0

    def once(value: Array) -> Array:
        """The readout is linear, so each block of neurons keeps a share of it. Only the first takes constants."""
        return value if blocks.neurons >= shapes.neurons else jnp.where(position["neurons"] == 0, value, 0.0)

    def begin() -> State:
        state = jax.tree.map(Window.read, initial)
        return state if state.readout is None else state._replace(readout=once(state.readout))

    def save(state: State) -> None:
        jax.tree.map(lambda window, value: window.write(value, *_first(window)), final, state)

    bias, real = layer.bias.read(), layer.bias.inside()
    coefficients = [window.read() for window in layer.coefficients]
    length = inputs.length.read()
    project = None if layer.input is None else products.product(layer.input, blocks)
    recur = products.product(layer.recurrent, blocks) if shapes.full else None
    own = None if shapes.full or layer.recurrent is None else layer.recurrent.read().astype(jnp.float32)
    if layer.readout is not None:
        read_out = products.product(layer.readout.weight, blocks)
        readout_bias, decay = once(layer.readout.bias.read()), layer.readout.decay.read()

    def drive(step: Array, tick: Any) -> Array:
        terms = [] if project is None else [project(lambda tile: inputs.x.read(step, tick, across=tile))]
        terms += [] if inputs.drive is None else [inputs.drive.read(step, tick)]
        return sum(terms[1:], terms[0]) + bias

    def publish(output: Array) -> products.Source:
        """Registers cannot be sliced, so the operand of a tiled product passes through memory."""
        output = output.astype(spike_type)
        if exchange is not None:
            exchange.memory.barrier()
            exchange.write(output)
            exchange.memory.barrier()
        return lambda tile: output if tile is None else exchange.read(across=tile)

    def run_step(step: Array, state: State) -> State:
        held = drive(step, 0) if shapes.held == 1 else None
        active = None if length.shape[0] == 1 else start + step < length  # one length is the loop's own bound

        def keep(new: Array, old: Any) -> Array:
            return new if active is None else jnp.where(active, new, old)

        def run_tick(tick: Any, state: State) -> State:
            current = drive(step, tick) if held is None else held
            current = current if state.feedback is None else current + state.feedback
            cell, output = spec.cell.update(coefficients, state.cell, current)
            cell = tuple(map(keep, cell, state.cell))
            output = keep(output if real is None else jnp.where(real, output, 0.0), 0.0)
            if spec.spikes:
                trace.spikes.write(output, step, tick)
            if spec.voltage:
                trace.voltage.write(keep(cell[0], 0.0), step, tick)
            counts = state.counts + (output != 0).astype(jnp.float32)
            source, feedback, readout = publish(output), None, None
            if state.readout is not None:
                readout = keep(decay * state.readout + (read_out(source) + readout_bias), state.readout)
            if state.feedback is not None:
                feedback = keep(output * own if recur is None else recur(source), state.feedback)
            return State(cell, feedback, counts, readout)

        state = run_tick(0, state) if spec.ticks == 1 else jax.lax.fori_loop(0, spec.ticks, run_tick, state)
        if state.readout is not None:
            trace.readout.write(keep(state.readout, 0.0), 0, step)
        return state

    def skip_step(step: Array, _: None) -> None:
        def skip_tick(tick: Array, _: None) -> None:
            for window in jax.tree.leaves((trace.spikes, trace.voltage)):
                window.write(jnp.zeros(window.shape, jnp.float32), step, tick)

        if trace.readout is not None:
            trace.readout.write(jnp.zeros(trace.readout.shape, jnp.float32), 0, step)
        if spec.spikes or spec.voltage:
            jax.lax.fori_loop(0, spec.ticks, skip_tick, None)

    if chunked:  # the block of results stays on chip from one chunk to the next, and carries the state
        pl.when(position["steps"] == 0)(lambda: save(begin()))
        state = jax.tree.map(lambda window: window.read(*_first(window)), final)
    else:
        state = begin()
    longest = jnp.clip(jnp.max(length) - start, 0, blocks.steps)
    save(jax.lax.fori_loop(0, longest, run_step, state))
    jax.lax.fori_loop(longest, jnp.minimum(blocks.steps, shapes.steps - start), skip_step, None)


def _first(window: Window) -> tuple[int, ...]:
    return (0,) * (len(window.axes) - 2)
