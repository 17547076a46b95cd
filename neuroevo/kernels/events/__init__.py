"""The CPU back end: native code, generated with LLVM, that reads only the weight rows of neurons that fired.

`ffi` compiles a kernel and calls it, and `batch` loops it over a vmap's axes. All are written with `code` and `memory`.
A layer is `loop`, made of `sparse` (products) and `update` (neurons); `backward` is its gradient. `episodes` runs whole
episodes in `lanes`, with `narrow` or `wide` as their network.
"""

import functools
import math
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from neuroevo.kernels.cell import Cell
from neuroevo.kernels.events import ffi, loop, projection, sparse, update
from neuroevo.kernels.events.batch import GROUP, Traversal
from neuroevo.kernels.layer import Inputs, Layer, Spec, SpikeList, State, Trace, Unsupported, Weights, extent
from neuroevo.kernels.outside import outside_transforms

PLATFORMS = ("cpu",)
INTERPRETS = False
NEEDS_TRIAL = False
NARROW = 64  # neurons. In a wider layer, examples that took turns would push the weights out of the cache


def check(cell: Cell) -> None:
    update.check(cell)
    _check_installation()


@functools.cache
def _check_installation() -> None:
    """Compiles, registers and calls a small kernel: only that shows whether jaxlib and the system accept our code."""
    ffi.check_abi()
    try:
        with outside_transforms():
            listed = SpikeList(np.int32([0, 2]), np.uint16([0, 2]))  # type: ignore[arg-type]
            result = np.asarray(projection.product(listed, np.float32([[1], [2], [4]])))  # type: ignore[arg-type]
    except (RuntimeError, OSError) as error:
        reason = str(error).partition("\n")[0][:200]
        raise Unsupported(f"JAX {jax.__version__} does not take its native code ({reason})") from error
    if result != 5:
        raise Unsupported(f"its native code gives wrong results under JAX {jax.__version__}")


def _floats(*shape: int) -> Array:
    """Stands for a result, of which only the shape is known."""
    return cast(Array, jax.ShapeDtypeStruct(shape, jnp.float32))


def prepare(inputs: Inputs) -> Inputs:
    """Lists a sequence's input spikes, which would otherwise take each candidate a quarter of its time."""
    x, undelayed = inputs.x, inputs.undelayed
    inputs = inputs._replace(undelayed=None)
    if x is None or len(x) < 2 or not projection.can_list(x):
        return inputs
    _check_installation()
    if undelayed is not None and projection.can_list(undelayed.sent.T):
        return inputs._replace(listed=projection.list_delayed(undelayed, math.prod(x.shape[:2])))
    return inputs._replace(listed=projection.list_spikes(x))


def project(x: Array, weights: Weights) -> Array:
    _check_installation()
    return projection.project(x, weights)


def run(spec: Spec, layer: Layer, state: State, inputs: Inputs, options: str = "") -> tuple[State, Trace]:
    check(spec.cell)
    (size,), (steps, held) = layer.bias.shape, extent(inputs)
    inputs = inputs._replace(length=jnp.asarray(inputs.length, jnp.int32))
    if inputs.listed is not None:  # of x, only T and H are needed then
        inputs = inputs._replace(x=jnp.zeros((steps, held, 0), bool))
    trace = Trace(
        None if layer.readout is None else _floats(steps, layer.readout.bias.size),
        *(_floats(steps, spec.ticks, size) if wanted else None for wanted in (spec.spikes, spec.voltage)),
    )
    scratch = loop.scratch_words(size, 0 if inputs.x is None else inputs.x.shape[-1])
    updated = len(jax.tree.leaves(state))
    operands = state, sparse.operands(layer), inputs
    count = len(jax.tree.leaves(operands))
    skimmed = () if inputs.listed is None else (count - 2, count - 1)  # the list is mostly empty room
    traversal = Traversal(GROUP if size <= NARROW else 1, skimmed)
    return ffi.call(
        loop.emit_layer, spec, operands, (state, trace), scratch=scratch, updated=updated, traversal=traversal
    )
