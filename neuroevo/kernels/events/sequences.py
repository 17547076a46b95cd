"""The layer op for a small layer with a readout, on the code that `narrow.Narrow` has for episodes.

The general code of `layers.py` mispredicts a branch at the end of each list of spikes. With few neurons, that takes as
long as the rest of a tick.
"""

import math

import jax
import numpy as np

from neuroevo.kernels import layer
from neuroevo.kernels.events import ffi, sparse
from neuroevo.kernels.events.code import (
    I32,
    I64,
    POINTER,
    SLACK,
    Buffer,
    Code,
    Layout,
    Value,
    carve,
    constant,
    copy,
    on_cache_line,
    typed,
    words,
)
from neuroevo.kernels.events.narrow import Lanes, Narrow
from neuroevo.kernels.events.slots import Outline
from neuroevo.kernels.layer import Inputs, Layer, LowRank

LANES = 8  # examples that take turns
LAYOUT: Layout = {"lengths": (LANES,), "x": (2 * LANES,), "readouts": (2 * LANES,)}  # the last two are pointers


def outline(spec: layer.Spec, weights: Layer, inputs: Inputs) -> Outline | None:
    """None unless this code takes the layer. Low rank is left out, since `Narrow` would round it in another way."""
    x, readout = inputs.x, weights.readout
    if x is None or readout is None or inputs.drive is not None or spec.spikes or spec.voltage:
        return None
    if x.dtype != np.float32 or math.prod(x.shape[1:]) > sparse.DENSE * spec.ticks:
        return None
    if any(isinstance(matrix, LowRank) for matrix in (weights.input, weights.recurrent, readout.weight)):
        return None
    like = jax.ShapeDtypeStruct(x.shape[1:], x.dtype)
    found = Outline((spec.cell,), (weights.bias.size,), spec.ticks, readout.bias.size, like)
    return found if Narrow.fits(found) else None


def scratch_words(network: Outline, weights: Layer) -> int:
    return SLACK + words(LAYOUT) + Narrow.words(network, (weights,), LANES)


def pays(code: Code, network: Outline, whole: ffi.Whole) -> bool:
    """Whether a candidate has enough ticks to make up for the copy of its weights."""
    _, weights, inputs = whole.operands
    batch = ffi.Batch(code, whole, weights)
    return batch.size >= 2 and batch.sharing * layer.extent(inputs)[0] * network.ticks >= 2 * network.sizes[0]


def emit(code: Code, network: Outline, whole: ffi.Whole) -> None:
    (_, weights, inputs), (state, trace) = whole.operands, whole.results
    batch, steps = ffi.Batch(code, whole, weights), layer.extent(inputs)[0]
    scratch = on_cache_line(code, whole.scratch)
    memory = carve(code, scratch, LAYOUT)
    lengths, xs, readouts = (
        typed(memory["lengths"], I32),
        typed(memory["x"], POINTER),
        typed(memory["readouts"], POINTER),
    )
    rest = scratch._replace(pointer=code.address(scratch, words(LAYOUT)))
    narrow = Narrow(code, network, Lanes(LANES, batch, (weights,), (state,), rest))
    x_like, readout_like = batch.pick((inputs.x, trace.readout), I64(0))

    with whole.items(code, -(-batch.size // LANES)) as item:
        first = code.mul(item, I64(LANES))
        count = code.intrinsic("smin", code.sub(I64(batch.size), first), I64(LANES))
        longest = code.variable(I32(0))
        code.write(lengths, 0, constant(0, LANES, I32))
        with code.loop(count) as lane:
            example = code.add(first, lane)
            x, length, readout = batch.pick((inputs.x, inputs.length, trace.readout), example)
            length = code.intrinsic("smin", code.intrinsic("smax", code.scalar(length), I32(0)), I32(steps))
            for table, value in ((lengths, length), (xs, x.pointer), (readouts, readout.pointer)):
                code.write(table, lane, value)
            code.store(code.intrinsic("smax", code.load(longest), length), longest)
            with code.loop(steps, start=code.zext(length, I64)) as step:
                code.clear(code.row(readout, step))
            narrow.enter(lane, example, code.sub(code.shl(I64(1), lane), I64(1)))

        with code.loop(code.zext(code.load(longest), I64)) as step:

            def given(lane: Value, i: Value) -> Value:
                return code.scalar(code.row(x_like._replace(pointer=code.scalar(xs, lane)), step), i)

            def collect(lane: Value, readout: Buffer) -> None:
                row = code.row(readout_like._replace(pointer=code.scalar(readouts, lane)), step)
                copy(code, readout, row, network.outputs)

            going = code.icmp_signed("<", code.splat(code.trunc(step, I32), LANES), code.read(lengths, 0, LANES))
            narrow.step(code.mask([going]), given, collect)

        with code.loop(count) as lane:
            narrow.leave(lane, code.add(first, lane))
