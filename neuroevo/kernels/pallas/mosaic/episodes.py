"""The kernel for whole episodes of one candidate.

A tick must wait for the one before it, so all that counts is how soon it ends. An episode has a warp to itself, which
keeps the weights in its registers, passes spikes around as the bits of a vote, and never waits for another warp. Only
in a wide network do the four warps of a block share an episode. Every thread steps the environment for itself,
but keeps only its lane's part of the inputs' statistics.
"""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial

from neuroevo.kernels import episode, layer
from neuroevo.kernels.cell import Cell
from neuroevo.kernels.layer import Layer, LowRank, Quantised, Readout
from neuroevo.kernels.pallas.mosaic import network, programs, tallies, threads
from neuroevo.kernels.pallas.mosaic.network import Product, Values, padded
from neuroevo.kernels.pallas.mosaic.programs import each
from neuroevo.kernels.pallas.mosaic.tallies import Tally
from neuroevo.kernels.pallas.mosaic.threads import THREADS, WARP

WIDEST_IN_A_WARP = 64  # neurons of a layer
WEIGHT_REGISTERS = 128  # of a thread's 255, for matrices between neurons
MOST_UNROLLED_TICKS = 8
CHAINS = 4  # independent sums, which hide the latency of an addition


@dataclass(frozen=True)
class Lanes(network.Layout):
    """Each thread has one row. A source is a layer's whole output in each warp, a run of neurons in each lane."""

    hold: bool = False  # whether a matrix stays in registers

    def place(self) -> Array:
        return threads.thread() & (self.places - 1)

    def rows(self) -> list[threads.Index]:
        return [threads.block() * self.height + (threads.thread() >> (self.places.bit_length() - 1))]

    def publish(self, output: Values, shared: Any) -> Values:
        """A layer's output as a source."""
        if self.places == WARP:
            return output
        threads.barrier()
        threads.store(shared, output, self.place())
        threads.barrier()
        warps = THREADS // WARP
        return [value for i in range(warps) for value in threads.load(shared, (_lane() * warps, i))]

    def by_lane(self, matrix: Array) -> Array:
        """`[pre, ...]` as `[lane, entry of a source, ...]`."""
        return padded(matrix, 0, self.places).reshape(WARP, -1, *matrix.shape[1:])

    def matrix(self, matrix: Array, binary: bool) -> Partial:
        rows = self.columns(self.by_lane(matrix))  # lane, entry, place, column
        if not self.hold:  # the row of zeros is for a word with no bit left
            rows = jnp.pad(rows.astype(np.float32), [(1, 0), (0, 0), (0, 0), (0, 0)])
            return Partial(functools.partial(_streamed, self, binary), rows)
        if matrix.dtype == np.int8:  # a word has the weights from lanes i, i + 8, i + 16 and i + 24
            rows = network.packed(jnp.moveaxis(rows.reshape(4, 8, *rows.shape[1:]), 0, -1), 8)[..., 0]
        else:
            rows = rows.astype(np.float32)
        own = rows.shape[-1]
        return Partial(functools.partial(_held, self, own), rows.transpose(2, 1, 0, 3).reshape(self.places, -1))

    def thin(self, matrix: Array, binary: bool) -> Partial:
        def load(shares: Partial) -> Callable[[Values], list[Values]]:
            multiply = shares()
            return lambda source: [[total] for total in _warp_sum(multiply(source))]

        return Partial(load, self.shares(matrix))

    def shares(self, matrix: Array) -> Partial:
        """Gives each lane's share of the product with a few columns."""

        def load(ref: Any) -> Product:
            rows = [threads.load(ref, _lane(), entry) for entry in range(ref.shape[1])]
            return lambda source: network.combine([[value] for value in source], rows)

        return Partial(load, self.by_lane(matrix.astype(np.float32)))

    def first(self, matrix: Array) -> Partial:
        """Gives the product with the network's input, all of which every thread has."""

        def load(ref: Any) -> Product:
            rows = [self.vector(ref, channel) for channel in range(ref.shape[0])]
            return lambda x: network.combine([[value] for value in x], rows)

        return Partial(load, self.columns(matrix.astype(np.float32)))


def _lane() -> Array:
    return threads.thread() & (WARP - 1)


def _fired(source: Values) -> Values:
    """For each entry of a source, a word whose bits say in which lanes it is not zero."""
    text = "{ .reg .pred p; setp.neu.f32 p, $1, 0f00000000; vote.sync.ballot.b32 $0, p, -1; }"
    return [word for (word,) in threads.ptx(text, [np.int32], [[value] for value in source], warp=True)]


def _warp_sum(values: Values) -> Values:
    """Each value, summed over the lanes. All lanes get the same bits."""
    rounds = (f"shfl.sync.bfly.b32 other, $0, {1 << i}, 31, -1; add.rn.f32 $0, $0, other;" for i in range(5))
    text = f"{{ .reg .f32 other; mov.f32 $0, $1; {' '.join(rounds)} }}"
    return [total for (total,) in threads.ptx(text, [np.float32], [[value] for value in values], warp=True)]


def _whole_warp_sum(values: Values) -> Values:
    """As `_warp_sum`, for floats that are whole numbers. One instruction sums integers."""
    text = "{ .reg .s32 n; cvt.rzi.s32.f32 n, $1; redux.sync.add.s32 n, n, -1; cvt.rn.f32.s32 $0, n; }"
    return [total for (total,) in threads.ptx(text, [np.float32], [[value] for value in values], warp=True)]


def _of_own_lane(values: Values) -> Array:
    """Lane i gets the i-th value."""

    def choose(lane: Array, *left: Array) -> Array:
        for bit in range((len(left) - 1).bit_length()):  # by halves, so that five comparisons serve all choices
            is_set = lane & (1 << bit) != 0
            pairs = (left[i : i + 2] for i in range(0, len(left), 2))
            left = tuple(lax.select(is_set, pair[-1], pair[0]) for pair in pairs)
        return left[0]

    return each(choose, [_lane()], *([value] for value in values))[0]


def _from_lane(value: Array, lane: int) -> Array:
    return threads.ptx(f"shfl.sync.idx.b32 $0, $1, {lane}, 31, -1;", [value.dtype], [[value]], warp=True)[0][0]


def _held(lanes: Lanes, own: int, ref: Any) -> Product:
    """The product of spikes with a matrix in registers. It takes as long whether neurons fire or not."""
    weights, is_integer = threads.load(ref, lanes.place()), ref.dtype == np.int32
    depth, chains = 8 if is_integer else WARP, max(CHAINS // own, 1)
    entries = len(weights) // (depth * own)

    # The results are the sums of each chain. The arguments are the words of spikes, and then the weights.
    sums = chains * own
    lines = [f"mov.b32 ${i}, 0;" for i in range(sums)]
    for row in range(entries * depth):
        word, bit = f"${sums + row // depth}", row % depth
        if is_integer:
            chain = row % chains  # a spike counts 2^chain in it, so that the chains share one shift
            lines.append(f"shr.u32 bits, {word}, {bit - chain}; and.b32 bits, bits, {0x01010101 << chain};")
        else:
            lines.append(f"and.b32 bits, {word}, {1 << bit}; setp.ne.b32 p, bits, 0;")
        for column in range(own):
            total, weight = f"${row % chains * own + column}", f"${sums + entries + row * own + column}"
            add = f"dp4a.s32.s32 {total}, bits," if is_integer else f"@p add.rn.f32 {total},"
            lines.append(f"{add} {weight}, {total};")
    lines += [f"shr.s32 ${i}, ${i}, {i // own};" for i in range(own, sums) if is_integer]
    text = f"{{ .reg .pred p; .reg .b32 bits; {' '.join(lines)} }}"

    def apply(source: Values) -> Values:
        (parts,) = threads.ptx(text, [ref.dtype] * sums, [_fired(source) + weights])
        by_chain = (parts[i : i + own] for i in range(0, sums, own))
        return each(lambda *parts: functools.reduce(operator.add, parts), *by_chain)

    return apply


def _streamed(lanes: Lanes, binary: bool, ref: Any) -> Product:
    """The product with a matrix in memory, of which only the rows of neurons that fired are read."""
    highest = "{ .reg .b32 bit; bfind.u32 $1, $2; shl.b32 bit, 1, $1; xor.b32 $0, $2, bit; }"  # none gives -1

    def apply(source: Values) -> Values:
        def add_rows(carry: tuple[Values, Values]) -> tuple[Values, Values]:
            """Takes one neuron from each word, so that their rows are on their way at the same time."""
            words, senders = zip(*threads.ptx(highest, [np.int32] * 2, [[word] for word in carry[0]]), strict=True)
            rows = [lanes.vector(ref, (lane, 1), entry) for entry, lane in enumerate(senders)]
            if binary:
                return list(words), each(lambda *terms: functools.reduce(operator.add, terms), carry[1], *rows)
            calls = list(zip(source, senders, strict=True))
            outputs = threads.ptx("shfl.sync.idx.b32 $0, $1, $2, 31, -1;", [np.float32], calls, warp=True)
            return list(words), network.combine(outputs, rows, carry[1])

        start = _fired(source), [threads.full(0)] * ref.shape[-1]
        return threads.while_nonzero(lambda carry: functools.reduce(operator.or_, carry[0]), add_rows, start)[1]

    return apply


class _Layer(NamedTuple):
    input: Any
    bias: Any
    fire: Any
    recurrent: Any


def _layers(lanes: Lanes, cells: tuple[Cell, ...], layers: tuple[Layer, ...]) -> list[_Layer]:
    """The matrices between neurons get the registers in the order of the layers, as long as they fit."""
    free = WEIGHT_REGISTERS

    def between(weights: Any, sender: Cell) -> Partial | None:
        nonlocal free
        if weights is None:
            return None
        base = weights.base if isinstance(weights, LowRank) else weights
        pre, post = (-(-size // lanes.places) for size in base.shape)
        registers = pre * post * lanes.places // (4 if isinstance(base, Quantised) else 1)
        layout = replace(lanes, hold=sender.binary and registers <= free)
        free -= registers * layout.hold
        return network.product(layout, weights, functools.partial(layout.matrix, binary=sender.binary), sender.binary)

    placed = []
    for i, (cell, weights) in enumerate(zip(cells, layers, strict=True)):
        if i:
            feed = between(network.simplified(weights.input), cells[i - 1])
        else:
            feed = network.product(lanes, network.formed(weights.input), lanes.first)
        fire, recurrent = network.neurons(lanes, cell, weights), between(network.recurrent_matrix(weights), cell)
        placed.append(_Layer(feed, lanes.columns(weights.bias), fire, recurrent))
    return placed


class _Readout(NamedTuple):
    start: Values
    tick: Callable[[Values, Values], Values]  # (what is carried, the last layer's output) to what is carried
    read: Callable[[Values], Values]  # from what is carried to the readout


def _readout(lanes: Lanes, cell: Cell, readout: Readout, initial: Array) -> Partial:
    """Gives the `_Readout`. It is linear, so each lane carries a share, and those are summed only once a step.

    An integer network cannot do so, since it must round as the other back ends do.
    """
    weights = network.formed(readout.weight)
    in_shares = cell.fuses and not isinstance(weights, Quantised)

    def summed(matrix: Array) -> Partial:
        def load(shares: Partial) -> Product:
            multiply = shares()
            return lambda source: add_up(multiply(source))

        add_up = _whole_warp_sum if matrix.dtype == np.int8 and cell.binary else _warp_sum
        return Partial(load, lanes.shares(matrix))

    def load(product: Partial, bias_ref: Any, decay_ref: Any, initial_ref: Any) -> _Readout:
        multiply, bias, decay = product(), threads.load(bias_ref), threads.load(decay_ref)
        start = threads.load(initial_ref, *lanes.rows())
        if in_shares:
            start, bias = each(
                lambda lane, *x: [jnp.where(lane == 0, y, 0.0) for y in x], [_lane()] * len(bias), start, bias
            )

        def tick(carried: Values, source: Values) -> Values:
            return network.integrate(cell, carried, multiply(source), bias, decay)

        return _Readout(start, tick, _warp_sum if in_shares else list)

    product = network.product(lanes, weights, lanes.shares if in_shares else summed)
    return Partial(load, product, readout.bias, readout.decay, initial)


def run(
    spec: episode.Spec, name: str, layers: tuple[Layer, ...], state: episode.State, inputs: episode.Inputs
) -> episode.State:
    """The episode op, on one candidate's folded arrays."""
    places = WARP if max(spec.sizes) <= WIDEST_IN_A_WARP else THREADS
    lanes, rows, last = Lanes(THREADS // places, places, 1), len(state.world), layers[-1].readout
    assert last is not None
    # The rows that pad a block have a world of zeros, which has ended.
    world, readout, inputs = jax.tree.map(
        lambda array: padded(array, -2, lanes.height),
        (state.world, state.layers[-1].readout, inputs._replace(length=jnp.broadcast_to(inputs.length, (rows, 1)))),
    )
    states = jax.tree.map(lanes.table, [before._replace(readout=None) for before in state.layers])
    sense, tallied = tallies.split(spec.sense, spec.act, WARP)
    spec = replace(spec, sense=sense)
    changing = [i for i in range(len(spec.world)) if i == 0 or not (spec.sense.keeps(i) and spec.act.keeps(i))]
    stored = [*changing, *(word for tally in tallied for word in tally.words)]

    placed = _layers(lanes, spec.cells, layers), _readout(lanes, spec.cells[-1], last, readout)
    shared = [None if places == WARP else jax.ShapeDtypeStruct(each.bias.shape, np.float32) for each in placed[0]]
    results = states, jax.ShapeDtypeStruct((len(world), len(stored)), np.int32), readout
    body = functools.partial(_play, spec, lanes, changing, tallied)
    operands = placed, states, world, inputs
    states, changed, readout = threads.launch(body, name, len(world) // lanes.height, operands, results, shared)

    after = [
        jax.tree.map(functools.partial(network.untabled, rows=rows, width=size), tables)
        for tables, size in zip(states, spec.sizes, strict=True)
    ]
    after[-1] = after[-1]._replace(readout=readout[:rows])
    words = np.arange(len(spec.world))
    words[stored] = len(words) + np.arange(len(stored))
    return episode.State(tuple(after), jnp.concatenate([state.world, changed[:rows]], 1)[:, words])


def _play(
    spec: episode.Spec,
    lanes: Lanes,
    changing: list[int],
    tallied: list[Tally],
    operands: Any,
    results: Any,
    shared: Any,
) -> None:
    (placed, load_readout), states, world_ref, inputs = operands
    layers = [
        _Layer(each.input(), lanes.vector(each.bias), each.fire(), each.recurrent and each.recurrent())
        for each in placed
    ]
    readout, (row,), words = load_readout(), lanes.rows(), len(spec.world)
    (length,) = threads.load(inputs.length, row)
    start = {
        i: lax.bitcast_convert_type(word, np.float32) if spec.world[i] == np.float32 else word
        for i, word in enumerate(threads.load(world_ref, row))
    }
    held, channels = spec.x.shape
    unroll = spec.ticks if spec.ticks <= MOST_UNROLLED_TICKS else 1

    def evaluate(program: Any, arguments: Values) -> Values:
        return programs.evaluate(program, [arguments], exact=not spec.cells[0].fuses)[0]

    # Each tally's inputs, as they are at the start. Its own words come first.
    firsts = [[_of_own_lane([start[i] for i in words]) for words in zip(*x.lanes, strict=True)] for x in tallied]

    def add_to(tally: Tally, own: Values, first: Values, now: dict[int, Array]) -> Values:
        others = list(zip(zip(*tally.lanes, strict=True), first, strict=True))[len(own) :]
        read = [_of_own_lane([now[i] for i in words]) if set(words) & set(changing) else x for words, x in others]
        return evaluate(tally.program, own + read)

    def drive(i: int, source: Values) -> Values:
        return network.add(layers[i].input(source), layers[i].bias)

    def tick(_: Any, carry: tuple[list[layer.State], Values, Values]) -> tuple[list[layer.State], Values, Values]:
        """`fed` is the first layer's drive if the input is held, and otherwise the input, with this tick's first."""
        states, carried, fed = carry
        source, after = fed[:channels], []
        for i, (weights, before) in enumerate(zip(layers, states, strict=True)):
            state, output = weights.fire(before, fed if (i, held) == (0, 1) else drive(i, source))
            source = lanes.publish(output, shared[i])
            after.append(state._replace(feedback=weights.recurrent(source)) if weights.recurrent else state)
        return after, readout.tick(carried, source), fed if held == 1 else fed[channels:] + fed[:channels]

    def step(carry: Any) -> Any:
        time, world, states, carried, sums = carry
        sums = [add_to(*x, start | world) for x in zip(tallied, sums, firsts, strict=True)]
        noise = [] if inputs.noise is None else threads.load(inputs.noise, time, row)
        sensed = evaluate(spec.sense, list((start | world).values()))
        x = [value.astype(np.float32) for value in sensed[words:]]
        carry = states, carried, drive(0, x) if held == 1 else x
        states, carried, _ = threads.repeat(spec.ticks, tick, carry, unroll=unroll)
        after = evaluate(spec.act, [*sensed[:words], *readout.read(carried), *noise])
        return time + 1, {i: after[i] for i in changing}, states, carried, sums

    def goes_on(carry: Any) -> Array:
        time, world, *_ = carry
        return each(lambda time, length, alive: (time < length) & (alive != 0), [time], [length], [world[0]])[0]

    first = threads.full(0, np.int32), {i: start[i] for i in changing}, jax.tree.map(lanes.read, states), readout.start
    sums = [values[: len(tally.program.outputs)] for tally, values in zip(tallied, firsts, strict=True)]
    _, world, states, carried, sums = threads.while_nonzero(goes_on, step, (*first, sums))
    changed = list(world.values())
    for tally, own in zip(tallied, sums, strict=True):
        changed += [_from_lane(value, lane) for lane in range(len(tally.lanes)) for value in own]
    jax.tree.map(lanes.write, results[0], states)
    threads.store(results[1], [lax.bitcast_convert_type(word, np.int32) for word in changed], row)
    threads.store(results[2], readout.read(carried), row)
