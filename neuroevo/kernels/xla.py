"""The reference back end: `lax.scan`. It defines what is correct and what the gradient is."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from neuroevo.kernels import surrogate
from neuroevo.kernels.cell import Cell, rounded
from neuroevo.kernels.layer import Inputs, Layer, LowRank, Plastic, Quantised, Spec, State, Trace, Weights, extent

PLATFORMS = ("cpu", "gpu", "tpu")
INTERPRETS = True
NEEDS_TRIAL = False


def check(cell: Cell) -> None:
    """Whatever JAX can trace runs here."""


def prepare(inputs: Inputs) -> Inputs:
    return inputs


def project(x: Array, weights: Weights) -> Array:
    """`x @ weights` in full float32, which adds whole numbers exactly."""
    if isinstance(weights, Quantised):
        return rounded(project(x, weights.floats) * weights.scale)
    if isinstance(weights, LowRank):
        return project(x, weights.base) + project(project(x, weights.left), weights.right)
    return jnp.matmul(x.astype(jnp.float32), weights.astype(jnp.float32), precision="highest")


@jax.custom_jvp
def _fired(output: Array) -> Array:
    return (output != 0).astype(jnp.float32)


_fired.defjvps(lambda tangent, _, output: tangent)  # lets a gradient method penalise spike counts


def run(spec: Spec, layer: Layer, state: State, inputs: Inputs, options: str = "") -> tuple[State, Trace]:
    steps, held = extent(inputs)

    def product(a: Array, b: Array) -> Array:
        return a * b if spec.cell.fuses else rounded(a * b)

    def tick(layer: Layer, state: State, drive: Array) -> tuple[State, tuple[Array | None, Array | None]]:
        current = drive if state.feedback is None else drive + state.feedback
        cell, output = spec.cell.update(layer.coefficients, state.cell, current)
        feedback = readout = None
        if isinstance(layer.recurrent, Array) and layer.recurrent.ndim == 1:
            feedback = product(output, layer.recurrent)
        elif layer.recurrent is not None:
            feedback = project(output, layer.recurrent)
        if layer.readout is not None and state.readout is not None:
            weight, bias, decay = layer.readout
            readout = product(decay, state.readout) + (project(output, weight) + bias)
        recorded = output if spec.spikes or layer.plastic else None, cell[0] if spec.voltage else None
        return State(cell, feedback, state.counts + _fired(output), readout), recorded

    def step(state: State, row: tuple[Array | None, Array | None, Array, Array]) -> tuple[State, Trace]:
        x, given, active, index = row
        state = surrogate.truncated(state, spec.cell, index)
        now, start = _present(layer, state), state._replace(synapses=None)
        drive = 0.0 if x is None or now.input is None else project(x, now.input)
        drive = (drive if given is None else drive + given) + layer.bias
        if held == 1:
            new, recorded = jax.lax.scan(lambda s, _: tick(now, s, drive[0]), start, length=spec.ticks, unroll=4)
        else:
            new, recorded = jax.lax.scan(functools.partial(tick, now), start, drive)
        outputs, voltage = recorded
        if layer.plastic is not None:
            new = _learn(spec.cell, layer.plastic, new._replace(synapses=state.synapses), x, outputs)
        trace = Trace(new.readout, outputs if spec.spikes else None, voltage)
        trace = jax.tree.map(lambda value: jnp.where(active, value, 0.0), trace)
        return jax.tree.map(lambda a, b: jnp.where(active, a, b), new, state), trace

    active = jnp.arange(steps) < inputs.length
    return jax.lax.scan(step, state, (inputs.x, inputs.drive, active, jnp.where(active, jnp.arange(steps), 0)))


def _present(layer: Layer, state: State) -> Layer:
    """The layer with the weights that it has in this state."""
    if layer.plastic is None or state.synapses is None:
        return layer
    changes = {part: x.strength[:, None] * state.synapses[part][0] for part, x in layer.plastic.matrices.items()}
    return layer.with_matrices({part: layer.matrix(part) + change for part, change in changes.items()})


def _learn(cell: Cell, plastic: Plastic, state: State, x: Array | None, outputs: Array | None) -> State:
    """The synapses' update at the end of a step that had the inputs x `[H, I]` and these outputs `[K, N]`."""
    assert cell.rule is not None and state.synapses is not None and outputs is not None
    rule = jax.vmap(jax.vmap(functools.partial(jax.core.eval_jaxpr, cell.rule.jaxpr.jaxpr, cell.rule.jaxpr.consts)))
    activity, modulator, synapses = outputs.sum(0) * (1 / len(outputs)), jnp.float32(0), {}
    if plastic.modulator is not None:
        modulator = jnp.clip(project(activity, plastic.modulator[0]) + plastic.modulator[1], -1, 1)
    for part, (_, scale, coefficients) in plastic.matrices.items():
        pre = x.sum(0, dtype=jnp.float32) * (1 / len(x)) * scale if part == "input" and x is not None else activity
        post = activity
        if part == "readout" and (y := state.readout) is not None:
            post = (y == y.max()).astype(jnp.float32) if cell.chooses else jnp.clip(y, -1, 1)
        given = jnp.broadcast_arrays(*coefficients, *state.synapses[part], pre[:, None], post, modulator)
        synapses[part] = tuple(rule(*given))
    return state._replace(synapses=synapses)


def accumulate(total: Array, events: Array, weights: Array, low: float, high: float) -> Array:
    """`total` `[N]` after each of `events` `[I]` has added its row of `weights` `[I, N]`, within the bounds."""
    reach = project(jnp.abs(events), jnp.abs(weights))
    is_safe = (jnp.abs(total) + reach <= min(high, -low)).all()

    def add(loop: tuple[Array, Array]) -> tuple[Array, Array]:
        row, total = loop
        return row + 1, jnp.clip(total + events[row] * weights[row], low, high)

    # A loop and no `cond`: under vmap it still costs nothing as long as every lane is safe.
    start = jnp.int32(len(events)) * is_safe, jnp.where(is_safe, total + project(events, weights), total)
    return jax.lax.while_loop(lambda loop: loop[0] < len(events), add, start)[1]


def run_in_order(spec: Spec, layer: Layer, state: State, inputs: Inputs) -> tuple[State, Trace]:
    """The op for a chip's layer, whose neurons take their events one at a time, and saturate at each.

    Inputs come first, in order, and then the layer's own outputs of the tick before, which `State.feedback` holds here.
    The other back ends add a tick's events up first. That is the same unless the sum overflows on its way.
    """
    assert spec.cell.accumulator is not None and inputs.x is not None
    assert isinstance(layer.input, Array) and isinstance(layer.recurrent, Array) and layer.readout is not None
    (index, low, high), (weight, bias, decay) = spec.cell.accumulator, layer.readout
    weights = jnp.concatenate([layer.input, layer.recurrent])

    def tick(state: State, x: Array) -> tuple[State, tuple[Array | None, Array | None]]:
        assert state.feedback is not None and state.readout is not None
        cell, events = list(state.cell), jnp.concatenate([x.astype(jnp.float32), state.feedback])
        cell[index] = accumulate(cell[index], events, weights, low, high)
        after, output = spec.cell.update(layer.coefficients, cell, layer.bias)
        readout = decay * state.readout + (project(output, weight) + bias)
        recorded = output if spec.spikes else None, after[0] if spec.voltage else None
        return State(after, output, state.counts + (output != 0), readout), recorded

    def step(state: State, row: tuple[Array, Array]) -> tuple[State, Trace]:
        x, active = row
        new, recorded = jax.lax.scan(tick, state, jnp.broadcast_to(x, (spec.ticks, x.shape[-1])))
        trace = jax.tree.map(lambda value: jnp.where(active, value, 0.0), Trace(new.readout, *recorded))
        return jax.tree.map(lambda a, b: jnp.where(active, a, b), new, state), trace

    return jax.lax.scan(step, state, (inputs.x, jnp.arange(len(inputs.x)) < inputs.length))
