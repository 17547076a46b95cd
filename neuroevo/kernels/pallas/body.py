"""A layer's kernel for TPUs and Triton: one block of rows and neurons, through one chunk of time.

Its arguments are the records of `layer.py`, with a window in place of each array.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from neuroevo.kernels.cell import rounded
from neuroevo.kernels.layer import Spec, State
from neuroevo.kernels.pallas import products
from neuroevo.kernels.pallas.blocks import Blocks, Shapes, Window

Keep = Callable[[Array, Any], Array]  # (new, old): new in the rows that are within their length, old in the rest


class Call(NamedTuple):
    """What a kernel is specialised on."""

    spec: Spec
    shapes: Shapes
    blocks: Blocks
    spike_type: Any  # bfloat16 where that holds the neuron's output exactly


class Neurons:
    """A block of neurons. Making one loads its parameters, and its input weights if they can stay on chip."""

    def __init__(self, call: Call, layer: Any, inputs: Any, trace: Any) -> None:
        self.cell, self.inputs, self.trace = call.spec.cell, inputs, trace
        self.bias, self.real = layer.bias.read(), layer.bias.inside()
        self.coefficients = [window.read() for window in layer.coefficients]
        self.project = None if layer.input is None else products.product(layer.input, call.blocks)

    def drive(self, step: Array, tick: Any) -> Array:
        x, given = self.inputs.x, self.inputs.drive
        terms = [] if self.project is None else [self.project(lambda tile: x.read(step, tick, across=tile))]
        terms += [] if given is None else [given.read(step, tick)]
        return sum(terms[1:], terms[0]) + self.bias

    def drive_from(self, source: products.Source) -> Array:
        """The drive from a layer in the same program."""
        assert self.project is not None
        return self.project(source) + self.bias

    def fire(self, step: Array, tick: Any, drive: Array, state: State, keep: Keep) -> tuple[State, Array]:
        """Updates and records the cells and their counts. Returns the output too."""
        current = drive if state.feedback is None else drive + state.feedback
        cell, output = self.cell.update(self.coefficients, state.cell, current)
        cell = tuple(map(keep, cell, state.cell))
        if self.real is not None:  # a padding neuron may fire, or be NaN
            output = jnp.where(self.real, output, 0.0)
        output = keep(output, 0.0)
        if self.trace.spikes is not None:
            self.trace.spikes.write(output, step, tick)
        if self.trace.voltage is not None:
            self.trace.voltage.write(keep(cell[0], 0.0), step, tick)
        return state._replace(cell=cell, counts=state.counts + (output != 0).astype(jnp.float32)), output


class Wiring:
    """Where a block's output goes. Making one loads the recurrent weights, if they can stay on chip."""

    def __init__(self, call: Call, layer: Any, exchange: Any) -> None:
        self.call, self.exchange = call, exchange
        self.recur = products.product(layer.recurrent, call.blocks) if call.shapes.full else None
        self.own = None if call.shapes.full or layer.recurrent is None else layer.recurrent.read()

    def publish(self, output: Array) -> products.Source:
        """Registers cannot be sliced, so the operand of a tiled product passes through memory."""
        output, exchange = output.astype(self.call.spike_type), self.exchange
        if exchange is not None:
            exchange.memory.barrier()
            exchange.write(output)
            exchange.memory.barrier()
        return lambda tile: output if tile is None else exchange.read(across=tile)

    def feed_back(self, state: State, output: Array, source: products.Source, keep: Keep) -> State:
        if self.recur is not None:
            return state._replace(feedback=keep(self.recur(source), state.feedback))
        if self.own is not None:
            return state._replace(feedback=keep(times(self.call, output, self.own), state.feedback))
        return state


def times(call: Call, a: Array, b: Array) -> Array:
    """`a * b`, which in an integer network is rounded before anything is added to it."""
    return a * b if call.spec.cell.fuses else rounded(a * b)


def integrator(call: Call, readout: Any, once: Callable[[Array], Array]) -> Callable[..., Any]:
    """The readout's update, as a function of (its value, the layer's output, keep)."""
    if readout is None:
        return lambda *_: None
    project, bias, decay = products.product(readout.weight, call.blocks), readout.bias.read(), readout.decay.read()
    bias = once(bias)
    return lambda value, source, keep: keep(times(call, decay, value) + (project(source) + bias), value)


def over_ticks(call: Call, run_tick: Callable[[Any, Any], Any], carry: Any) -> Any:
    return run_tick(0, carry) if call.spec.ticks == 1 else jax.lax.fori_loop(0, call.spec.ticks, run_tick, carry)


def over_steps(
    call: Call, start: Any, length: Array, run_step: Callable[..., Any], skip_step: Callable[[Array], None], carry: Any
) -> Any:
    """Runs the steps of a chunk up to the block's longest row, and skips the rest."""

    def run(step: Array, carry: Any) -> Any:
        if length.shape[0] == 1:  # a single length is the loop's own bound
            return run_step(step, lambda new, _: new, carry)
        return run_step(step, lambda new, old: jnp.where(start + step < length, new, old), carry)

    longest = jnp.clip(jnp.max(length) - start, 0, call.blocks.steps)
    carry = jax.lax.fori_loop(0, longest, run, carry)
    end = jnp.minimum(call.blocks.steps, call.shapes.steps - start)
    jax.lax.fori_loop(longest, end, lambda step, _: skip_step(step), None)
    return carry


def clear(call: Call, trace: Any, step: Array) -> None:
    """Zeroes one step of the trace."""

    def clear_tick(tick: Any, _: None) -> None:
        for window in jax.tree.leaves((trace.spikes, trace.voltage)):
            window.write(jnp.zeros(window.shape, jnp.float32), step, tick)

    if trace.readout is not None:
        trace.readout.write(jnp.zeros(trace.readout.shape, jnp.float32), 0, step)
    if trace.spikes is not None or trace.voltage is not None:
        over_ticks(call, clear_tick, None)


def load(windows: Any) -> Any:
    return jax.tree.map(lambda window: window.read(*_first(window)), windows)


def save(windows: Any, values: Any) -> None:
    jax.tree.map(lambda window, value: window.write(value, *_first(window)), windows, values)


def _first(window: Window) -> tuple[int, ...]:
    return (0,) * (len(window.axes) - 2)


def run(call: Call, operands: Any, results: Any) -> None:
    """The time loop, with the block's state on chip throughout."""
    (layer, initial, inputs), (final, trace, exchange) = operands, results
    shapes, blocks, position = call.shapes, call.blocks, layer.bias.position

    def once(value: Array) -> Array:
        """The readout is linear, so each block of neurons keeps a share of it. Only the first takes constants."""
        return value if blocks.neurons >= shapes.neurons else jnp.where(position["neurons"] == 0, value, 0.0)

    def begin() -> State:
        state: State = load(initial)
        return state if state.readout is None else state._replace(readout=once(state.readout))

    neurons, integrate = Neurons(call, layer, inputs, trace), integrator(call, layer.readout, once)
    wiring = Wiring(call, layer, exchange)

    def run_step(step: Array, keep: Keep, state: State) -> State:
        held = neurons.drive(step, 0) if shapes.held == 1 else None

        def run_tick(tick: Any, state: State) -> State:
            state, output = neurons.fire(step, tick, neurons.drive(step, tick) if held is None else held, state, keep)
            source = wiring.publish(output)
            state = state._replace(readout=integrate(state.readout, source, keep))
            return wiring.feed_back(state, output, source, keep)

        state = over_ticks(call, run_tick, state)
        if state.readout is not None:
            trace.readout.write(keep(state.readout, 0.0), 0, step)
        return state

    if blocks.steps < shapes.steps:  # the block of results stays on chip between chunks, and carries the state
        pl.when(position["steps"] == 0)(lambda: save(final, begin()))
        start, state = position["steps"] * blocks.steps, load(final)
    else:
        start, state = 0, begin()
    save(final, over_steps(call, start, inputs.length.read(), run_step, lambda step: clear(call, trace, step), state))


def run_panels(call: Call, operands: Any, results: Any) -> None:
    """The time loop of a layer that one program must own, and whose state is too wide for a GPU's registers.

    The program keeps the state in its block of the results, and on each tick walks it twice, a panel of neurons at a
    time: to fire, then to feed back.
    """
    (layer, initial, inputs), (final, trace, exchange) = operands, results
    width, barrier = call.blocks.panel, exchange.memory.barrier
    integrate = integrator(call, layer.readout, lambda value: value)
    cells, ticks = final._replace(readout=None), trace._replace(readout=None)

    def each_panel(function: Callable[..., None], *trees: Any) -> None:
        def visit(index: Array, _: None) -> None:
            start = pl.multiple_of(index * width, width)
            function(*jax.tree.map(lambda window: window.panel(start, width), trees))

        jax.lax.fori_loop(0, pl.cdiv(call.shapes.neurons, width), visit, None)
        barrier()

    def source(tile: Any) -> Array:
        return exchange.read(across=tile)

    def run_step(step: Array, keep: Keep, readout: Any) -> Any:
        def run_tick(tick: Any, readout: Any) -> Any:
            def fire(layer: Any, inputs: Any, trace: Any, cells: Any, exchange: Any) -> None:
                neurons = Neurons(call, layer, inputs, trace)
                drive, state = neurons.drive(step, 0 if call.shapes.held == 1 else tick), load(cells)
                barrier()  # the thread that writes a value need not be the only one that reads it
                state, output = neurons.fire(step, tick, drive, state, keep)
                save((cells.cell, cells.counts), (state.cell, state.counts))
                exchange.write(output.astype(call.spike_type))
                if layer.recurrent is not None and not call.shapes.full:
                    cells.feedback.write(keep(times(call, output, layer.recurrent.read()), state.feedback))

            def feed_back(weights: Any, feedback: Any) -> None:
                feedback.write(keep(products.product(weights, call.blocks)(source), feedback.read()))

            each_panel(fire, layer, inputs, ticks, cells, exchange)
            readout = integrate(readout, source, keep)
            if not call.shapes.full:
                barrier()  # the next tick overwrites what the readout has just read
                return readout
            each_panel(feed_back, layer.recurrent, cells.feedback)
            return readout

        readout = over_ticks(call, run_tick, readout)
        if readout is not None:
            trace.readout.write(keep(readout, 0.0), 0, step)
        return readout

    def skip_step(step: Array) -> None:
        clear(call, trace._replace(spikes=None, voltage=None), step)
        each_panel(lambda ticks: clear(call, ticks, step), ticks)

    each_panel(lambda old, new: save(new, load(old)), initial._replace(readout=None), cells)
    readout = over_steps(call, 0, inputs.length.read(), run_step, skip_step, load(initial.readout))
    save(final.readout, readout)
