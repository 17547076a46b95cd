"""Runs a function through its scalar program."""

import jax
import numpy as np

from neuroevo.kernels import scalar
from neuroevo.kernels.events import ffi, programs

LANES = 8
EDGES = np.float32([0.0, -0.0, 0.5, -0.5, 1.5, 2.5, -2.5, 1.0, -1.0, 3e9, -3e9, np.inf, -np.inf, np.nan])


def emit(code, program, group):
    with group() as (given, result, _):

        def read(i):
            return programs.from_word(code, code.read(code.row(given, i), 0, LANES), program.inputs[i])

        for i, value in enumerate(programs.emit_program(code, program, read, LANES)):
            code.write(code.row(result, i), 0, programs.to_word(code, value))


def _as_machine_code(program, words):
    result = jax.ShapeDtypeStruct((len(program.outputs), LANES), np.int32)
    call = jax.vmap(lambda words: ffi.call(emit, program, words.T, result, scratch=1).T)
    return jax.jit(call)(words.reshape(-1, LANES, words.shape[1])).reshape(len(words), -1)


def _operation_by_operation(program, words):
    """Quicker than compiling a long program."""
    inputs = [scalar.from_word(column, dtype) for column, dtype in zip(words.T, program.inputs, strict=True)]
    return np.stack([scalar.to_word(x) for x in scalar.evaluate(program, inputs, (len(words),))], 1)


def native(function, *arguments, interpreted=False):
    """`vmap(function)(*arguments)`, through its scalar program."""
    closed, like = jax.make_jaxpr(function, return_shape=True)(*(x[0] for x in arguments))
    program, _ = scalar.translate(closed)
    words = np.asarray(jax.jit(jax.vmap(scalar.pack))(arguments))
    words = np.asarray((_operation_by_operation if interpreted else _as_machine_code)(program, words))
    start, leaves = 0, []
    for leaf in jax.tree.leaves(like):
        part = np.ascontiguousarray(words[:, start : start + leaf.size]).reshape(len(words), *leaf.shape)
        leaves.append(part.view(leaf.dtype) if leaf.dtype.itemsize == 4 else part.astype(leaf.dtype))
        start += leaf.size
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def assert_like_jax(function, *arguments, tolerance=2e-5, interpreted=False):
    got, expected = native(function, *arguments, interpreted=interpreted), jax.jit(jax.vmap(function))(*arguments)
    for (path, value), ours in zip(jax.tree.leaves_with_path(expected), jax.tree.leaves(got), strict=True):
        allowed = tolerance if value.dtype == np.float32 else 0
        np.testing.assert_allclose(ours, value, allowed, allowed, err_msg=jax.tree_util.keystr(path))
