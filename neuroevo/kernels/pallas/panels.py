"""The time loop of a layer that one program must own, and whose state is too wide for a GPU's registers.

One program still owns all the neurons of its rows, so programs never wait for each other. It keeps their state in
its block of the results, and on each tick walks it twice, a panel of neurons at a time: to fire, then to feed back.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from jax.experimental import pallas as pl

from neuroevo.kernels.pallas import body, products


def run(call: body.Call, operands: Any, results: Any) -> None:
    (layer, initial, inputs), (final, trace, exchange) = operands, results
    width, barrier = call.blocks.panel, exchange.memory.barrier
    integrate = body.integrator(call, layer.readout, lambda value: value)
    cells, ticks = final._replace(readout=None), trace._replace(readout=None)

    def each_panel(function: Callable[..., None], *trees: Any) -> None:
        def visit(index: Array, _: None) -> None:
            start = pl.multiple_of(index * width, width)
            function(*jax.tree.map(lambda window: window.panel(start, width), trees))

        jax.lax.fori_loop(0, pl.cdiv(call.shapes.neurons, width), visit, None)
        barrier()

    def source(tile: Any) -> Array:
        return exchange.read(across=tile)

    def run_step(step: Array, keep: body.Keep, readout: Any) -> Any:
        def run_tick(tick: Any, readout: Any) -> Any:
            def fire(layer: Any, inputs: Any, trace: Any, cells: Any, exchange: Any) -> None:
                neurons = body.Neurons(call, layer, inputs, trace)
                drive, state = neurons.drive(step, 0 if call.shapes.held == 1 else tick), body.load(cells)
                barrier()  # the thread that writes a value need not be the only one that reads it
                state, output = neurons.fire(step, tick, drive, state, keep)
                body.save((cells.cell, cells.counts), (state.cell, state.counts))
                exchange.write(output.astype(call.spike_type))
                if layer.recurrent is not None and not call.shapes.full:
                    cells.feedback.write(keep(body.times(call, output, layer.recurrent.read()), state.feedback))

            def feed_back(weights: Any, feedback: Any) -> None:
                feedback.write(keep(products.product(weights, call.blocks)(source), feedback.read()))

            each_panel(fire, layer, inputs, ticks, cells, exchange)
            readout = integrate(readout, source, keep)
            if not call.shapes.full:
                barrier()  # the next tick overwrites what the readout has just read
                return readout
            each_panel(feed_back, layer.recurrent, cells.feedback)
            return readout

        readout = body.over_ticks(call, run_tick, readout)
        if readout is not None:
            trace.readout.write(keep(readout, 0.0), 0, step)
        return readout

    def skip_step(step: Array) -> None:
        body.clear(call, trace._replace(spikes=None, voltage=None), step)
        each_panel(lambda ticks: body.clear(call, ticks, step), ticks)

    each_panel(lambda old, new: body.save(new, body.load(old)), initial._replace(readout=None), cells)
    readout = body.over_steps(call, 0, inputs.length.read(), run_step, skip_step, body.load(initial.readout))
    body.save(final.readout, readout)
