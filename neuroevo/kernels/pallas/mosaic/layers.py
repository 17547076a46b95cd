"""The kernel for a layer's time loop, for one candidate and a batch of examples.

The state stays in registers, and spikes meet weights in the tensor cores. Their instruction, `mma.sync`, multiplies a
*tile* of 16 rows by 8 columns of weights. In it, lane 4 g + q of a warp has rows g and g + 8. It gives a quarter q of
the channels, and gets columns 2 q and 2 q + 1 of the sums. The arrays here are ordered so that this quarter, and a
lane's columns of all tiles together, are runs of neighbours.

Integer weights are multiplied as int8. A float32 is exactly the sum of three bfloat16, and takes three passes. Values
that are not spikes take plain multiply-adds.
"""

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial

from neuroevo.kernels.layer import Inputs, Layer, LowRank, Quantised, Spec, State, Trace, Unsupported
from neuroevo.kernels.pallas.mosaic import network, threads
from neuroevo.kernels.pallas.mosaic.network import Product, Values, packed, padded
from neuroevo.kernels.pallas.mosaic.programs import each
from neuroevo.kernels.pallas.mosaic.threads import THREADS, WARP, Index

TILE, GROUP, RUN = 16, 32, 8  # rows of a tile, channels of a group, and those of them that one lane gives
WARPS = THREADS // WARP
MOST_NEURONS, MOST_OUTPUTS = 1024, 256  # beyond these, the state is far too large for the registers
STATE_REGISTERS = 160  # of a thread's 255
UNROLLED = 32  # multiplications in a pass of a loop. With many more, the assembler loads too far ahead, and spills

ONE = {8: 1, 16: 0x3F80}  # a spike as an int8 and as a bfloat16
MMA = {8: "m16n8k32.row.col.s32.s8.s8.s32", 16: "m16n8k16.row.col.f32.bf16.bf16.f32"}

# A source has a function for each number of bits in which it is held. That takes a group, or with 32 bits a channel,
# and gives this thread's words of it, as a list for each of its tiles.
Source = dict[int, Callable[[Index], list[Values]]]


@dataclass(frozen=True)
class Tiles(network.Layout):
    """`places // 4` warps divide the columns among them. Such teams of warps divide the rows."""

    @property
    def tiles(self) -> int:
        """Of one warp."""
        return self.height * self.places // (TILE * 4 * WARPS)

    def warp(self) -> Array:
        """Its position in its team."""
        return (threads.thread() >> 5) & (self.places // 4 - 1)

    def place(self) -> Array:
        return self.warp() * 4 + (threads.thread() & 3)

    def own_tiles(self, block: Array | int) -> list[tuple[Array, int]]:
        """This warp's tiles, counted from the first block's. In shared memory each block is block 0."""
        team = threads.thread() >> (self.places.bit_length() + 2)
        first = block * (self.height // TILE) + team * self.tiles
        return [(first, i) for i in range(self.tiles)]

    def rows(self) -> list[Index]:
        first = self.own_tiles(threads.block())[0][0] * TILE + _row()
        return [(first, 8 * half) for half in range(2 * self.tiles)]

    def matrix(self, matrix: Array, binary: bool) -> Partial:
        bits = _bits(matrix, binary)
        if bits == 32:
            return Partial(functools.partial(_multiply_adds, self), self.columns(matrix.astype(np.float32)))
        weights = self.columns(padded(matrix, 0, GROUP))
        own, parts = weights.shape[-1], weights[None] if bits == 8 else _bfloat16_parts(weights)
        # part, group, q, channel, warp, g // 2, column tile, g % 2
        parts = parts.reshape(len(parts), -1, 4, RUN, self.places // 4, 4, own // 2, 2)
        words = packed(parts.transpose(0, 1, 4, 5, 7, 2, 6, 3), bits)
        width = math.gcd(math.prod(words.shape[-2:]), 4)
        words = words.reshape(*words.shape[:3], WARP, -1, width).swapaxes(3, 4)  # a warp reads neighbouring words
        return Partial(functools.partial(_tensor_cores, self, bits, own), words)

    def thin(self, matrix: Array, binary: bool) -> Partial:
        rank, copied = matrix.shape[1], padded(matrix, 1, 2)

        def load(product: Partial) -> Callable[[Source], list[Values]]:
            multiply = product()

            def apply(source: Source) -> list[Values]:
                sums = multiply(source)
                return [sums[i :: copied.shape[1]] for i in range(rank)]

            return apply

        return Partial(load, replace(self, multiple=2).matrix(jnp.tile(copied, self.places), binary))

    def stored(self, x: Array, bits: int) -> Array:
        """`[T, H, rows, channels]` in the order in which `source` reads it."""
        x = padded(x, -2, self.height)
        x = x.reshape(*x.shape[:2], -1, 2, 8, x.shape[-1])  # tile, half, g, channel
        if bits == 32:
            return x.astype(np.float32).transpose(0, 1, 5, 2, 4, 3)
        words = packed(padded(x != 0, -1, GROUP) * np.int32(ONE[bits]), bits)
        words = words.reshape(*words.shape[:-1], -1, 4, bits // 8, 2)  # group, q, instruction, word
        return words.transpose(0, 1, 5, 2, 7, 4, 6, 8, 3).reshape(*x.shape[:2], -1, x.shape[2], bits // 8, WARP, 4)

    def source(self, refs: dict[int, Any], block: Array | int, *lead: Any) -> Source:
        def read(bits: int, index: Index) -> list[Values]:
            places = [(_row(),)] if bits == 32 else [(i, threads.thread() & (WARP - 1)) for i in range(bits // 8)]
            return [
                [word for place in places for word in threads.load(refs[bits], *lead, index, tile, *place)]
                for tile in self.own_tiles(block)
            ]

        return {bits: functools.partial(read, bits) for bits in refs}

    def publish(self, output: Values, shared: dict[int, Any]) -> Source:
        """The layer's output as a source, through the block's shared memory."""
        own = len(output) // (2 * self.tiles)
        threads.barrier()
        for i, tile in enumerate(self.own_tiles(0)):
            halves = output[2 * i * own : (2 * i + 1) * own], output[(2 * i + 1) * own : (2 * i + 2) * own]
            for bits, ref in shared.items():
                if bits == 32:
                    for column, pair in enumerate(zip(*halves, strict=True)):
                        threads.store(ref, pair, self.place() * own + column, tile, _row())
                    continue
                pairs = zip(*(_spike_words(half, bits) for half in halves), strict=True)
                words = [word for pair in pairs for word in pair]
                for j in range(len(words) // 4):
                    run, instruction = self.place() * (own // RUN) + j // (bits // 8), j % (bits // 8)
                    threads.store(ref, words[4 * j : 4 * j + 4], run >> 2, tile, instruction, _row() * 4 + (run & 3))
        threads.barrier()
        return self.source(shared, 0)


def _row() -> Array:
    """g: this thread's first row in a tile."""
    return (threads.thread() >> 2) & 7


def _bits(matrix: Array, binary: bool) -> int:
    """Of each entry of the source that this matrix is multiplied with."""
    return 8 if matrix.dtype == np.int8 else 16 if binary else 32


def _bits_needed(weights: Any, binary: bool) -> set[int]:
    if isinstance(weights, LowRank):
        return _bits_needed(weights.base, binary) | _bits_needed(weights.left, binary)
    return (
        set() if weights is None else {_bits(weights.integers if isinstance(weights, Quantised) else weights, binary)}
    )


def _bfloat16_parts(weights: Array) -> Array:
    """The bits of bfloat16 numbers whose sum is exactly `weights`, on a new first axis, the smallest first."""
    rest, parts = weights.astype(np.float32), list[Array]()
    for _ in range(1 if weights.dtype == jnp.bfloat16 else 3):
        parts.insert(0, lax.bitcast_convert_type(rest, np.int32) >> 16)
        rest = rest - lax.bitcast_convert_type(parts[0] << 16, np.float32)
    return jnp.stack(parts)


def _spike_words(spikes: Values, bits: int) -> Values:
    def word(*spikes: Array) -> Array:
        return sum((jnp.where(spike != 0, ONE[bits] << (bits * i), 0) for i, spike in enumerate(spikes)), jnp.int32(0))

    count = 32 // bits
    return each(word, *(spikes[i::count] for i in range(count)))


def _tensor_cores(layout: Tiles, bits: int, own: int, ref: Any) -> Product:
    parts, groups, _, loads, _, _ = ref.shape
    dtype, size = np.int32 if bits == 8 else np.float32, bits // 4  # the words of weights for a group and a column tile
    text = f"mma.sync.aligned.{MMA[bits]} {{$0, $1, $2, $3}}, {{$4, $5, $6, $7}}, {{$8, $9}}, {{$10, $11, $12, $13}};"
    pairs = [(tile, column) for tile in range(layout.tiles) for column in range(own // 2)]
    unroll = max(UNROLLED // (len(pairs) * bits // 8), 1)

    def apply(source: Source) -> Values:
        def add_group(part: Index, group: Index, sums: list[Values]) -> list[Values]:
            spikes, lane = source[bits](group), threads.thread() & (WARP - 1)
            words = [word for i in range(loads) for word in threads.load(ref, part, group, layout.warp(), i, lane)]
            for i in range(bits // 8):
                calls = [
                    [*spikes[tile][4 * i :][:4], *words[size * column + 2 * i :][:2], *four]
                    for (tile, column), four in zip(pairs, sums, strict=True)
                ]
                sums = threads.ptx(text, [dtype] * 4, calls, warp=True)
            return sums

        def add_part(part: Index, sums: list[Values]) -> list[Values]:
            return threads.repeat(groups, functools.partial(add_group, part), sums, unroll=unroll)

        sums = threads.repeat(parts, add_part, [[threads.full(0, dtype)] * 4] * len(pairs), unroll=1)
        by_pair = dict(zip(pairs, sums, strict=True))
        return [by_pair[row // 2, i // 2][row % 2 * 2 + i % 2] for row in range(2 * layout.tiles) for i in range(own)]

    return apply


def _multiply_adds(layout: Tiles, ref: Any) -> Product:
    channels, count = ref.shape[0], 2 * layout.tiles * ref.shape[-1]

    def apply(source: Source) -> Values:
        def add_channel(channel: Index, sums: Values) -> Values:
            x = [value for pair in source[32](channel) for value in pair]
            return network.combine([x], [layout.vector(ref, channel)], sums)

        zeros = [threads.full(0)] * count
        return threads.repeat(channels, add_channel, zeros, unroll=max(4 * UNROLLED // count, 1))

    return apply


def _choose(spec: Spec, rows: int, neurons: int) -> Tiles:
    """A warp takes two tiles, which share each weight that it reads, if there are rows and registers for them."""
    warps = 1 if neurons <= GROUP else 2 if neurons <= 2 * GROUP else WARPS
    one_tile = Tiles(TILE * WARPS // warps, 4 * warps, RUN)
    own = -(-neurons // (GROUP * warps)) * RUN
    arrays = len(spec.cell.rest) + 3 + (spec.ticks > 1)  # with the counts, the feedback, a product and a held drive
    if rows > one_tile.height and 4 * own * arrays <= STATE_REGISTERS:
        return replace(one_tile, height=2 * one_tile.height)
    return one_tile


def run(spec: Spec, name: str, layer: Layer, state: State, inputs: Inputs) -> tuple[State, Trace]:
    """The layer op, on one candidate's folded arrays."""
    (rows, size), cell = state.counts.shape, spec.cell
    outputs = 0 if layer.readout is None else layer.readout.bias.size
    if size > MOST_NEURONS or outputs > MOST_OUTPUTS:
        raise Unsupported(f"the Mosaic GPU kernel holds {MOST_NEURONS:,} neurons a layer and {MOST_OUTPUTS} outputs")
    steps, held = jax.tree.leaves((inputs.x, inputs.drive))[0].shape[:2]
    layout = _choose(spec, rows, size)
    narrow = replace(layout, multiple=2)  # for the readout, which is never a source

    def product(layout: Tiles, weights: Any, binary: bool) -> Partial | None:
        plain = functools.partial(layout.matrix, binary=binary)
        return None if weights is None else network.product(layout, weights, plain, binary)

    feed, recurrent, readout, x = network.simplified(layer.input), network.recurrent_matrix(layer), None, {}
    spikes_in = inputs.x is not None and inputs.x.dtype == jnp.bfloat16
    if inputs.x is not None:
        x = {bits: layout.stored(inputs.x, bits) for bits in _bits_needed(feed, spikes_in)}
    published = _bits_needed(recurrent, cell.binary)
    if layer.readout is not None:
        weights = network.simplified(layer.readout.weight)
        readout = product(narrow, weights, cell.binary), narrow.columns(jnp.stack(layer.readout[1:]))
        published |= _bits_needed(weights, cell.binary)

    lengths = padded(jnp.broadcast_to(inputs.length, (rows, 1)), 0, layout.height)
    longest = lengths.reshape(-1, layout.height).max(1, keepdims=True)  # of each block
    initial = jax.tree.map(layout.table, state._replace(readout=None))
    initial = initial._replace(readout=jax.tree.map(narrow.table, state.readout))
    parts = (
        product(layout, feed, spikes_in),
        network.neurons(layout, cell, layer),
        product(layout, recurrent, cell.binary),
    )
    operands = (
        parts,
        layout.columns(layer.bias),
        readout,
        initial,
        (x, jax.tree.map(layout.table, inputs.drive), lengths, longest),
    )

    def sequence(table: Array, *lead: int) -> Any:
        return jax.ShapeDtypeStruct((*lead, *table.shape), np.float32)

    every_tick = sequence(initial.counts, steps, spec.ticks)
    every_step = jax.tree.map(lambda table: sequence(table, steps), initial.readout)
    trace = Trace(every_step, every_tick if spec.spikes else None, every_tick if spec.voltage else None)
    output = jax.ShapeDtypeStruct((1, 1, layout.height, math.prod(initial.counts.shape[1:])), np.float32)
    stored = {bits: jax.eval_shape(functools.partial(layout.stored, bits=bits), output) for bits in published}
    shared = {bits: jax.ShapeDtypeStruct(like.shape[2:], like.dtype) for bits, like in stored.items()}
    body = functools.partial(_run_block, spec, layout, held)
    final, trace = threads.launch(body, name, len(longest), operands, (initial, trace), shared)

    def within_length(table: Array | None, width: int) -> Any:
        if table is None:
            return None
        time = jnp.arange(steps, dtype=np.int32).reshape(-1, *[1] * (table.ndim - 2))
        return jnp.where(time < inputs.length, network.untabled(table, rows, width), 0.0)

    def if_it_ran(table: Array, before: Array) -> Array:
        return jnp.where(inputs.length > 0, network.untabled(table, *before.shape), before)

    return jax.tree.map(if_it_ran, final, state), Trace(*map(within_length, trace, (outputs, size, size)))


def _run_block(spec: Spec, layout: Tiles, held: int, operands: Any, results: Any, shared: Any) -> None:
    """A row's state is saved after its last step. It then runs on with the block's longest row, and nobody reads it.

    The neurons' parameters are read anew in each tick, which leaves the registers to the state.
    """
    (feed, neurons, recurrent), bias, readout, initial, (x, given, lengths, longest) = operands
    final, trace = results
    project, recur = feed and feed(), recurrent and recurrent()

    def drive(time: Array, tick: Index) -> Values:
        terms = [project(layout.source(x, threads.block(), time, tick))] if project else []
        terms += [] if given is None else [layout.read(given, time, tick)]
        return functools.reduce(network.add, [*terms, layout.vector(bias)])

    def step(carry: tuple[Array, Any]) -> tuple[Array, Any]:
        time, state = carry
        held_drive = drive(time, 0) if held == 1 else None

        def run_tick(tick: Index, state: Any) -> Any:
            current = held_drive or drive(time, tick)
            after, output = neurons()(state._replace(readout=None), current)
            for ref, values in ((trace.spikes, output), (trace.voltage, after.cell[0])):
                if ref is not None:
                    layout.write(ref, values, time, tick)
            source = layout.publish(output, shared) if shared else {}
            if recur:
                after = after._replace(feedback=recur(source))
            if readout is not None:
                current, constants = readout[0]()(source), [layout.vector(readout[1], i) for i in range(2)]
                after = after._replace(readout=network.integrate(spec.cell, state.readout, current, *constants))
            return after

        state = threads.repeat(spec.ticks, run_tick, state, unroll=1)
        if readout is not None:
            layout.write(trace.readout, state.readout, time)
        length = [threads.load(lengths, row)[0] for row in layout.rows()]
        ends = each(lambda time, length: time + 1 == length, [time] * len(length), length)

        def save(ref: Any, values: Values) -> None:
            layout.write(ref, each(jnp.where, network.by_row(ends, len(values)), values, layout.read(ref)))

        def save_all() -> None:
            jax.tree.map(save, final, state)

        threads.if_nonzero(functools.reduce(operator.or_, ends), save_all)
        return time + 1, state

    start = threads.full(0, np.int32), jax.tree.map(layout.read, initial)
    (steps,) = threads.load(longest, threads.block())
    threads.while_nonzero(lambda carry: steps - carry[0], step, start)
