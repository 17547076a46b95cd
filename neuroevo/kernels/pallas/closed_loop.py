"""The kernel for whole episodes, for TPUs and Triton: a block of episodes, from first step to last.

Each word of the world has one value for each row, so the environment is elementwise and needs no exchange between
threads. Nothing leaves the chip before the last episode of the block has ended.

Outside a scalar program a value is a float32 or an int32, since a TPU's loops cannot carry a bool.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from neuroevo.kernels import episode, scalar
from neuroevo.kernels.layer import State, Trace, Unsupported
from neuroevo.kernels.pallas import body, products
from neuroevo.kernels.scalar import Instruction, Program
from neuroevo.kernels.scalar.evaluation import OPERATIONS
from neuroevo.kernels.scalar.program import FLOAT, INT, UNSIGNED

STRIDE = 8  # steps between two checks on whether any episode goes on, each of which is a sum across threads

States = tuple[State, ...]


def run(spec: episode.Spec, calls: list[body.Call], operands: Any, results: Any) -> None:
    (layers, initial, inputs), (final, exchanges) = operands, results
    rows, flat = calls[0].blocks.rows, calls[0].blocks.pad
    # A TPU needs two axes. Triton would give a thread several copies of `[rows, 1]`, and do all work on each copy.
    shape = (rows,) if flat else (rows, 1)

    def from_column(column: Array) -> Array:
        return column.sum(1, dtype=column.dtype) if flat else column

    def to_column(value: Array) -> Array:
        return value[:, None] if flat else value

    def read_word(window: Any, index: int, *step: Array) -> Array:
        return from_column(window.read(*step, across=pl.ds(index, 1)))

    network_step = _network(calls, layers, exchanges)
    words = range(len(spec.world))
    changing = [i for i in words if i == 0 or not (spec.sense.keeps(i) and spec.act.keeps(i))]
    start = {i: _stored(read_word(initial.world, i), spec.world[i]) for i in words}
    length = from_column(jnp.broadcast_to(inputs.length.read(), (rows, 1)))
    longest = jnp.max(length)

    def goes_on(step: Array, carried: dict[int, Array]) -> Array:
        return (carried[0] != 0) & (step < length)

    def run_step(step: Array, carry: tuple[States, dict[int, Array]]) -> tuple[States, dict[int, Array]]:
        states, carried = carry
        alive = goes_on(step, carried)
        rows_alive = to_column(alive)
        # The noise is asked for first, so that it arrives while the network runs.
        width = 0 if inputs.noise is None else inputs.noise.shape[1]
        noise = [read_word(inputs.noise, i, step) for i in range(width)]

        sensed = evaluate(spec.sense, list((start | carried).values()), shape)
        world, x = sensed[: len(words)], [to_column(value.astype(jnp.float32)) for value in sensed[len(words) :]]
        states = network_step(states, x, lambda new, old: jnp.where(rows_alive, new, old))
        assert states[-1].readout is not None
        readout = map(from_column, products.columns(states[-1].readout, spec.outputs))
        world = evaluate(spec.act, [*world, *readout, *noise], shape)
        return states, {i: jnp.where(alive, world[i], old) for i, old in carried.items()}

    def any_goes_on(loop: Any) -> Array:
        step, (_, carried) = loop
        return jnp.max(goes_on(step, carried).astype(jnp.float32)) > 0

    def run_stride(loop: Any) -> Any:
        step, carry = loop
        end = jnp.minimum(step + STRIDE, longest)
        return end, jax.lax.fori_loop(step, end, run_step, carry)

    carry = body.load(initial.layers), {i: start[i] for i in changing}
    _, (states, carried) = jax.lax.while_loop(any_goes_on, run_stride, (jnp.int32(0), carry))
    body.save(final.layers, states)
    for i, value in (start | carried).items():
        final.world.write(to_column(scalar.to_word(value)), across=pl.ds(i, 1))


def _network(calls: list[body.Call], layers: Any, exchanges: Any) -> Callable[[States, list[Array], body.Keep], States]:
    """Loads the weights. Gives one step of all layers, as a function of (their states, the columns of x, keep)."""
    first, last, untraced = calls[0], calls[-1], Trace(None, None, None)
    sense = products.product_of_columns(layers[0].input, first.blocks)
    layers = [layers[0]._replace(input=None), *layers[1:]]
    neurons = [body.Neurons(call, layer, None, untraced) for call, layer in zip(calls, layers, strict=True)]
    wiring = [body.Wiring(*parts) for parts in zip(calls, layers, exchanges, strict=True)]
    readout = _Readout(last, layers[-1].readout)

    def step(states: States, x: list[Array], keep: body.Keep) -> States:
        channels = first.shapes.inputs

        def first_drive(tick: Any) -> Array:
            now = x[:channels]
            for later in range(1, first.shapes.held):
                now = [jnp.where(tick == later, x[later * channels + i], value) for i, value in enumerate(now)]
            return sense(now) + neurons[0].bias

        held = first_drive(0) if first.shapes.held == 1 else None

        def run_tick(tick: Any, carry: tuple[States, Any]) -> tuple[States, Any]:
            (before, sums), after = carry, []
            drive = first_drive(tick) if held is None else held
            for i, state in enumerate(before):
                state, output = neurons[i].fire(jnp.int32(0), tick, drive, state, keep)
                source = wiring[i].publish(output)
                after.append(wiring[i].feed_back(state, output, source, keep))
                if i + 1 < len(before):
                    drive = neurons[i + 1].drive_from(source)
            return tuple(after), readout.tick(sums, output, source, keep)

        bare = tuple(state._replace(readout=None) for state in states)
        after, sums = body.over_ticks(first, run_tick, (bare, readout.begin(states[-1])))
        return *after[:-1], after[-1]._replace(readout=readout.end(sums))

    return step


class _Readout:
    """The readout through the ticks of one step.

    It is linear, so a single output lets each neuron filter its own spikes, and sums across threads once a step and
    not once a tick. An integer network cannot do so: it must round as the other back ends do.
    """

    def __init__(self, call: body.Call, readout: Any) -> None:
        self.deferred = call.shapes.outputs == 1 and call.spec.ticks > 1 and call.spec.cell.fuses
        self.deferred &= not products.is_integer(readout.weight)
        if self.deferred:
            self.project = products.product(readout.weight, call.blocks, whole=True)
            self.bias, self.decay = readout.bias.read(), readout.decay.read()
        else:
            self.integrate = body.integrator(call, readout, lambda value: value)

    def begin(self, state: State) -> Any:
        return state.readout, jnp.zeros_like(state.counts) if self.deferred else None

    def tick(self, sums: Any, output: Array, source: products.Source, keep: body.Keep) -> Any:
        value, filtered = sums
        if not self.deferred:
            return self.integrate(value, source, keep), None
        return keep(self.decay * value + self.bias, value), self.decay * filtered + output

    def end(self, sums: Any) -> Array:
        value, filtered = sums
        return value + self.project(lambda _: filtered) if self.deferred else value


LONGEST_TABLE = 256  # a look-up is one select for each entry


def check_program(program: Program) -> None:
    for step in program.instructions:
        if step.op == "lookup" and len(_table(step)) > LONGEST_TABLE:
            size = len(_table(step))
            raise Unsupported(f"step looks up a table of {size:,} entries, and the kernel takes {LONGEST_TABLE}")


def _stored(word: Array, dtype: np.dtype) -> Array:
    """An int32 word in the form that `evaluate` takes and gives."""
    return scalar.from_word(word, dtype) if dtype == FLOAT else word


def evaluate(program: Program, inputs: Sequence[Array], shape: tuple[int, ...]) -> list[Array]:
    """The outputs, for inputs of this shape. An input may be a word, whatever its type."""

    def read(position: int) -> Array:
        value, dtype = inputs[position], program.inputs[position]
        return value if value.dtype == dtype else scalar.from_word(value, dtype)

    def perform(step: Instruction, args: list[Array]) -> Array:
        if step.op == "constant":
            return _constant(step.value, shape)
        if step.op == "lookup":
            first, *others = (_constant(entry, shape) for entry in _table(step))
            for index, entry in enumerate(others, 1):
                first = _select(args[0] == index, entry, first)
            return first
        if step.op == "convert":
            return _convert(args[0], step.dtype)
        if step.op == "bitcast":
            return lax.bitcast_convert_type(args[0], step.dtype)
        return _OPERATIONS[step.op](*args)

    return [value if value.dtype in (FLOAT, INT) else scalar.to_word(value) for value in program.run(perform, read)]


def _table(step: Instruction) -> np.ndarray:
    return np.frombuffer(step.value, step.dtype)


def _constant(value: np.generic, shape: tuple[int, ...]) -> Array:
    if value.dtype == bool:
        return jnp.full(shape, int(value.item()), INT) != 0
    if value.dtype == UNSIGNED:
        return lax.bitcast_convert_type(jnp.full(shape, value.view(INT), INT), UNSIGNED)
    return jnp.full(shape, value.item(), value.dtype)


def _select(condition: Array, yes: Array, no: Array) -> Array:
    return (condition & yes) | (~condition & no) if yes.dtype == bool else lax.select(condition, yes, no)


def _convert(x: Array, dtype: np.dtype) -> Array:
    """Unsigned numbers go by way of signed ones."""
    if x.dtype == UNSIGNED:
        high, low = (lax.bitcast_convert_type(half, INT).astype(FLOAT) for half in (x >> 16, x & 0xFFFF))
        return high * 2.0**16 + low
    if dtype == UNSIGNED:
        wrapped = jnp.where(x >= 2.0**31, x - 2.0**32, x)
        return lax.bitcast_convert_type(wrapped.astype(INT), UNSIGNED)
    return x.astype(dtype)


def _round(x: Array) -> Array:
    """To the nearest whole number, and a tie to the even one."""
    size = jnp.abs(x)
    below = jnp.floor(size)
    is_odd = jnp.floor(below * 0.5) * 2 != below
    nearest = jnp.where((size - below > 0.5) | ((size - below == 0.5) & is_odd), below + 1, below)
    sign = lax.bitcast_convert_type(x, INT) & np.int32(-(2**31))
    return lax.bitcast_convert_type(lax.bitcast_convert_type(nearest, INT) | sign, FLOAT)


def _fence(x: Array) -> Array:
    """As `cell.rounded`, but for NaN, which Triton's maximum would drop."""
    least = np.finfo(FLOAT).min
    return jnp.where(x < least, least, x)


_OPERATIONS = OPERATIONS | {"round": _round, "fence": _fence}
