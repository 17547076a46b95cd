"""Axonal delays, as a cell around a cell: what a neuron puts out leaves the cell some whole ticks later.

The outputs that are on their way are more state variables, so every back end runs them as it runs any neuron. Place j
of a neuron's line holds what leaves j + 1 ticks from now. Spikes lie packed, BITS places to a float32 and the first
place in the lowest bit. Any other output takes a float32 for each place.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr

from neuroevo.kernels.cell import SCALAR, Cell, plain_tracing
from neuroevo.kernels.layer import Layer, State
from neuroevo.kernels.neurons import Values

BITS = 23  # with the place that enters, a word then stays below 2^24, where float32 is exact
DELAY = "delay"  # the parameter that a delayed cell takes beside its neuron's


@dataclass(frozen=True, kw_only=True)
class Delayed(Cell):
    """Its state is the inner cell's, then the line. Its coefficients are the inner cell's, the entries, and the delay.

    An entry is what a spike adds to one word of a packed line.
    """

    inner: Cell = field(compare=False)
    longest: int  # ticks
    packed: bool

    @property
    def binary(self) -> bool:
        return self.inner.binary


def _words(longest: int) -> int:
    return -(-longest // BITS)


def delayed(inner: Cell, longest: int, *, packed: bool = True) -> Cell:
    """`inner` with delays from 0 to `longest` ticks. No gradient passes through a line that is `packed`."""
    if not longest:
        return inner
    packed, words = packed and inner.binary, _words(longest)

    def early(params: Values) -> list[Array]:
        delay = params[DELAY]
        bits = [delay.astype(jnp.int32) - BITS * word for word in range(words)]
        ours = [(bit >= (word > 0)) & (bit <= BITS) for word, bit in enumerate(bits)]
        entries = [jnp.where(used, 1 << bit, 0).astype(jnp.float32) for used, bit in zip(ours, bits, strict=True)]
        return [*inner.early({name: x for name, x in params.items() if name != DELAY}), *entries, delay]

    source, rest, jaxpr = _update(inner, longest, packed)
    return Delayed(
        source,
        rest,
        jaxpr,
        early,
        inner.fuses,
        rule=inner.rule,
        chooses=inner.chooses,
        inner=inner,
        longest=longest,
        packed=packed,
    )


@functools.lru_cache(maxsize=128)
def _update(inner: Cell, longest: int, packed: bool) -> tuple[str, tuple[float, ...], ClosedJaxpr]:
    """A cell's `source`, `rest` and `jaxpr`. Equal cells share these, but not `early`, which may hold their `dt`."""
    words, own = _words(longest), len(inner.rest)

    def tick(coefficients: Sequence[Array], state: Sequence[Array], current: Array) -> list[Array]:
        after, output = inner.update(coefficients[: -words - 1], state[:own], current)
        if packed:
            line, output = _shift_bits(state[own:], output, coefficients[-words - 1 : -1])
        else:
            line, output = _shift_places(state[own:], output, coefficients[-1])
        return [*after, *line, output]

    rest = inner.rest + (0.0,) * (words if packed else longest)
    coefficients = 1 + words + len(inner.jaxpr.in_avals) - own - 1
    with plain_tracing():
        jaxpr = jax.make_jaxpr(tick)([SCALAR] * coefficients, [SCALAR] * len(rest), SCALAR)
    return f"{jaxpr}{jaxpr.consts}", rest, jaxpr


def _shift_bits(line: Sequence[Array], spike: Array, entries: Sequence[Array]) -> tuple[list[Array], Array]:
    """Halves each word. The bit that drops out of one enters the word below, or leaves the cell."""
    shifted, dropped = list[Array](), None
    for word, entry in zip(reversed(line), reversed(entries), strict=True):
        word = word + spike * entry
        if dropped is not None:
            word = word + dropped * 2.0**BITS
        half = word * 0.5
        shifted.insert(0, jnp.floor(half))
        dropped = (half != shifted[0]).astype(jnp.float32)
    assert dropped is not None
    return shifted, dropped


def _shift_places(line: Sequence[Array], output: Array, delay: Array) -> tuple[list[Array], Array]:
    held = [*line, jnp.zeros_like(output)]
    leaving, *shifted = (jnp.where(delay == place, output, value) for place, value in enumerate(held))
    return shifted, leaving


def _line(cell: Delayed, state: State) -> tuple[Array, ...]:
    return state.cell[len(cell.inner.rest) :]


def places(cell: Delayed, state: State) -> Array:
    """What is on its way, `[longest, N]`."""
    line = jnp.stack(_line(cell, state))
    if not cell.packed:
        return line
    bits = (line.astype(jnp.int32)[:, None] >> jnp.arange(BITS, dtype=jnp.int32)[:, None]) & 1
    return bits.reshape(-1, line.shape[1])[: cell.longest].astype(jnp.float32)


def count_as_fired(cell: Cell, before: State, after: State) -> State:
    """`after`, with each spike counted when it is fired. A kernel counts it when it leaves the cell."""
    if not isinstance(cell, Delayed):
        return after

    def waiting(state: State) -> Array:
        line = jnp.stack(_line(cell, state))
        each = jax.lax.population_count(line.astype(jnp.int32)) if cell.packed else line != 0
        return each.sum(0, dtype=jnp.float32)

    return after._replace(counts=after.counts + (waiting(after) - waiting(before)))


def as_fired(cell: Cell, layer: Layer, after: State, left: Array, length: Array) -> Array:
    """The outputs `[T, K, N]` at the ticks when they were fired, from those that `left` the cell in `length` steps."""
    if not isinstance(cell, Delayed):
        return left
    steps, ticks, size = left.shape
    leaving = jnp.pad(left.reshape(-1, size), ((0, cell.longest), (0, 0)))
    leaving = jax.lax.dynamic_update_slice_in_dim(leaving, places(cell, after), jnp.clip(length, 0, steps) * ticks, 0)
    when = jnp.arange(steps * ticks)[:, None] + layer.coefficients[-1].astype(jnp.int32)
    return jnp.take_along_axis(leaving, when, 0).reshape(left.shape)


def unpacked(cell: Cell) -> Cell:
    """A cell that gives the same outputs from the same coefficients, and through which gradients pass."""
    return delayed(cell.inner, cell.longest, packed=False) if isinstance(cell, Delayed) else cell
