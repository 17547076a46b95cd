"""The `pallas` back end: a layer's time loop in one kernel, for GPUs and TPUs. A CPU interprets it.

`episodes` is the way in for whole episodes. Either call passes through `batching`, where vmaps become rows and grid
axes, to `platforms`, which picks the kernel. A GPU's is in `mosaic/`. The other two share their code: `tpu` or `triton`
chooses the block shapes, and `launch` calls `body` or `closed_loop`.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, jaxprs_in_params

from neuroevo.kernels import xla
from neuroevo.kernels.cell import Cell
from neuroevo.kernels.layer import Inputs, Layer, LowRank, Spec, State, Trace, Unsupported, extent
from neuroevo.kernels.pallas import batching, blocks, mosaic, platforms, triton

PLATFORMS = ("gpu", "tpu")
INTERPRETS = True
NEEDS_TRIAL = True
LARGEST_FUSED_INPUT = 2**21  # weights. A larger matrix would crowd out the recurrent one, and a plain product suits it

prepare, project = xla.prepare, xla.project


def check(cell: Cell) -> None:
    if cell.rule is not None:
        raise Unsupported("its kernels have no plastic synapses")
    if not _is_scalar(cell.jaxpr.jaxpr):
        raise Unsupported("the neuron's step uses an array or has a side effect, and kernels take scalar steps only")


def _is_scalar(jaxpr: Jaxpr) -> bool:
    """Whether every value is a scalar, so that a block of neurons needs two dimensions and no more."""
    values: list[Any] = [*jaxpr.constvars, *(value for equation in jaxpr.eqns for value in equation.outvars)]
    inner = [inner for equation in jaxpr.eqns for inner in jaxprs_in_params(equation.params)]
    return not jaxpr.effects and not any(value.aval.shape for value in values) and all(map(_is_scalar, inner))


def run(spec: Spec, layer: Layer, state: State, inputs: Inputs, options: str = "") -> tuple[State, Trace]:
    """Runs a layer. `options`, such as "rows=16,neurons=128", overrides the rule for block shapes."""
    chosen = blocks.parse(options)
    check(spec.cell)
    if extent(inputs)[0] == 0:
        return xla.run(spec, layer, state, inputs)
    if layer.input is not None and inputs.x is not None:
        matrix = layer.input.base if isinstance(layer.input, LowRank) else layer.input
        if math.prod(matrix.shape) > LARGEST_FUSED_INPUT:
            drive = xla.project(inputs.x, layer.input)
            drive = drive if inputs.drive is None else drive + inputs.drive
            layer, inputs = layer._replace(input=None), Inputs(None, drive, inputs.length)
    if any(leaf.size == 0 for leaf in jax.tree.leaves((layer, inputs))):
        raise Unsupported("the layer has no inputs, neurons or outputs, or weights of rank 0")
    x = inputs.x
    if x is not None:  # bfloat16 holds spikes exactly, and tells the kernel that it need not split them
        x = x.astype(jnp.bfloat16 if x.dtype == bool else jnp.float32)
    inputs = Inputs(x, inputs.drive, jnp.clip(inputs.length, 0, extent(inputs)[0]).astype(jnp.int32))
    return batching.batched(functools.partial(platforms.run, spec, chosen))(batching.lean(layer), state, inputs)


def variants() -> list[str]:
    """The names of this back end for each kernel that the present device has, the preferred one first."""
    has_both = jax.default_backend() == "gpu" and mosaic.why_not() is None and triton.is_installed()
    return ["pallas", "pallas:kernel=triton"] if has_both else ["pallas"]


def candidates(neurons: int, rows: int, recurrence: str, *, episodes: bool = False) -> list[str]:
    """Option strings worth timing on the present device. The first, "", is the rule's own choice.

    `rows` counts the examples or episodes of one candidate, and `recurrence` is "full", "self" or "none". With
    `episodes` they are for the kernel that runs episodes whole.
    """
    if jax.default_backend() == "gpu" and mosaic.why_not() is None:  # its kernels have no block shapes to choose
        return [name.partition(":")[2] for name in variants()]
    variant = platforms.by_blocks(jax.default_backend())
    if episodes:
        return ["", *variant.episode_candidates(neurons, rows)]
    return ["", *variant.candidates(neurons, rows, recurrence == "full")]
