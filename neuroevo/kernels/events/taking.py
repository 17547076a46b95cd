"""Lets each core take the next chunk of a population when it is free, so that a slow or busy one does fewer."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from neuroevo.base.devices import AXIS
from neuroevo.kernels.events import ffi, helping
from neuroevo.kernels.events.code import I32, Code
from neuroevo.kernels.events.helping import COUNTERS, WAITING

Tree = Any  # of arrays

NEXT = 1  # the counter that hands out those after it, in turn


def map_chunks(function: Callable[[Tree], Tree], chunks: Tree, like: Tree) -> Tree:
    """`jax.lax.map(function, chunks)`, for cores that all call this with the same chunks, and all get the results.

    `like` has the shapes of one member's results, which are floats.
    """
    shape = jax.tree.leaves(chunks)[0].shape[:2]

    def draw(counter: Array | int, zero: Array | int = 0, after: Array | float = 0.0) -> Array:
        """Adds one to a counter. It gives what that held, counted from `zero`."""
        operands = jnp.int32(counter), jnp.int32(zero), jnp.float32(after).ravel()[0]
        return ffi.call(_emit_draw, shape[0], operands, operands[0], scratch=1, pure=False)

    counter = draw(NEXT) % (COUNTERS - NEXT - 1) + NEXT + 1
    counter, zero = jax.lax.all_gather(jnp.stack([counter, draw(counter) + 1]), AXIS)[0]  # the first core's

    def work(carry: tuple[Array, Tree]) -> tuple[Array, Tree]:
        index, results = carry
        found = function(jax.tree.map(lambda x: x[index], chunks))
        results = jax.tree.map(lambda x, y: x.at[index].set(y), results, found)
        # XLA would otherwise draw the next chunk first, and keep it from a core that is free earlier.
        return draw(counter, zero, jax.tree.leaves(found)[0]), results

    zeros = jax.tree.map(lambda x: jnp.zeros((*shape, *x.shape), x.dtype), like)
    results = jax.lax.while_loop(lambda carry: carry[0] < shape[0], work, (draw(counter, zero), zeros))[1]
    return jax.lax.psum(results, AXIS)


def _emit_draw(code: Code, chunks: int, group: ffi.Group) -> None:
    with group() as ((counter, zero, _), result, _):
        number = code.sub(
            code.atomic_rmw("add", helping.counter(code, code.scalar(counter)), I32(1), "monotonic"), code.scalar(zero)
        )
        code.write(result, 0, number)
        waiting = code.icmp_signed("<", number, I32(chunks - 1))
        code.atomic_rmw("xchg", helping.counter(code, I32(WAITING)), code.zext(waiting, I32), "monotonic")
