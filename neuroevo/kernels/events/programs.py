"""A function of small arrays as one native call, for what comes before an episode: its start, and its noise.

XLA compiles each draw of random numbers as half a dozen kernels, which takes far longer than this does.
"""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax import Array

from neuroevo.kernels import scalar
from neuroevo.kernels.events import ffi, update
from neuroevo.kernels.events.code import I32, I64, Buffer, Code, Value, machine
from neuroevo.kernels.events.lanes import Batch, repeat
from neuroevo.kernels.events.memory import Layout, carve, typed, words
from neuroevo.kernels.layer import Unsupported

LONGEST = 4000  # instructions. XLA is quicker to compile more
FEW = 256  # up to this many members run one by one, since scalar code is quicker to compile

Function = Callable[..., Sequence[Array]]


def prepare(function: Function, *like: jax.ShapeDtypeStruct) -> Function:
    """`function`, natively if it can be. It takes arrays like these, and gives vectors of int32."""
    closed = jax.make_jaxpr(function)(*like)
    try:
        program, _ = scalar.translate(closed)
    except Unsupported:
        return function
    if len(program.instructions) > LONGEST:
        return function
    results = [jax.ShapeDtypeStruct(aval.shape, np.int32) for aval in closed.out_avals]
    emit, scratch = functools.partial(_emit, program), words(_layout(program, machine().lanes))

    def call(*arguments: Array) -> Sequence[Array]:
        operands = [x if x.dtype in (np.float32, np.int32) else scalar.pack(x) for x in arguments]
        return ffi.call(emit, None, operands, results, scratch=scratch, grouped=False)

    return call


def _layout(program: scalar.Program, lanes: int) -> Layout:
    return {"inputs": (len(program.inputs), lanes), "outputs": (len(program.outputs), lanes)}


def _emit(program: scalar.Program, code: Code, _: None, whole: ffi.Whole) -> None:
    batch = Batch(code, whole, ())
    lanes = machine().lanes if batch.size > FEW else 1
    memory = carve(code, whole.scratch, _layout(program, lanes))
    inputs, outputs = typed(memory["inputs"], I32), typed(memory["outputs"], I32)

    def transfer(first: Value, arrays: Sequence[Buffer], table: Buffer) -> None:
        """Copies the members from `first` on to the columns of `inputs`, or from those of `outputs`."""
        with repeat(code, lanes) as lane:  # spare lanes repeat the last member
            start, member = 0, code.intrinsic("umin", code.plus(first, lane), I64(batch.size - 1))
            for array in batch.pick(arrays, member):
                with repeat(code, math.prod(array.shape)) as i:
                    row = code.row(table, code.plus(start, i))
                    if table is inputs:
                        code.write(row, lane, code.scalar(typed(array, I32), i))
                    else:
                        code.write(array, i, code.scalar(row, lane))
                start += math.prod(array.shape)

    def read(i: int) -> Value:
        return update.from_word(code, code.read(code.row(inputs, i), 0, lanes), program.inputs[i])

    with code.loop(batch.size, step=lanes) as first:
        transfer(first, whole.operands, inputs)
        update.emit_program(code, program, read, lanes, lambda i, value: code.write(code.row(outputs, i), 0, value))
        transfer(first, whole.results, outputs)
