"""The op of `layer.py` for a chip's layer, whose neurons take their events one at a time, and saturate at each.

Inputs come first, in order, and then the layer's own outputs of the tick before, which `State.feedback` holds here.
The other back ends add a tick's events up first. That is the same unless the sum overflows on its way.
"""

import jax
import jax.numpy as jnp
from jax import Array

from neuroevo.kernels import xla
from neuroevo.kernels.layer import Inputs, Layer, Spec, State, Trace


def accumulate(total: Array, events: Array, weights: Array, low: float, high: float) -> Array:
    """`total` `[N]` after each of `events` `[I]` has added its row of `weights` `[I, N]`, within the bounds."""
    reach = xla.project(jnp.abs(events), jnp.abs(weights))
    is_safe = (jnp.abs(total) + reach <= min(high, -low)).all()

    def add(loop: tuple[Array, Array]) -> tuple[Array, Array]:
        row, total = loop
        return row + 1, jnp.clip(total + events[row] * weights[row], low, high)

    # A loop and no `cond`: under vmap it still costs nothing as long as every lane is safe.
    start = jnp.int32(len(events)) * is_safe, jnp.where(is_safe, total + xla.project(events, weights), total)
    return jax.lax.while_loop(lambda loop: loop[0] < len(events), add, start)[1]


def run(spec: Spec, layer: Layer, state: State, inputs: Inputs) -> tuple[State, Trace]:
    assert spec.cell.accumulator is not None and inputs.x is not None
    assert isinstance(layer.input, Array) and isinstance(layer.recurrent, Array) and layer.readout is not None
    (index, low, high), (weight, bias, decay) = spec.cell.accumulator, layer.readout
    weights = jnp.concatenate([layer.input, layer.recurrent])

    def tick(state: State, x: Array) -> tuple[State, tuple[Array | None, Array | None]]:
        assert state.feedback is not None and state.readout is not None
        cell, events = list(state.cell), jnp.concatenate([x.astype(jnp.float32), state.feedback])
        cell[index] = accumulate(cell[index], events, weights, low, high)
        after, output = spec.cell.update(layer.coefficients, cell, layer.bias)
        readout = decay * state.readout + (xla.project(output, weight) + bias)
        recorded = output if spec.spikes else None, after[0] if spec.voltage else None
        return State(after, output, state.counts + (output != 0), readout), recorded

    def step(state: State, row: tuple[Array, Array]) -> tuple[State, Trace]:
        x, active = row
        new, recorded = jax.lax.scan(tick, state, jnp.broadcast_to(x, (spec.ticks, x.shape[-1])))
        trace = jax.tree.map(lambda value: jnp.where(active, value, 0.0), Trace(new.readout, *recorded))
        return jax.tree.map(lambda a, b: jnp.where(active, a, b), new, state), trace

    return jax.lax.scan(step, state, (inputs.x, jnp.arange(len(inputs.x)) < inputs.length))
