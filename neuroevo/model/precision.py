"""The rounding of weights: signed whole numbers of some bits, times one scale for each matrix.

The largest weight of a matrix becomes the largest whole number, and zero stays zero.
"""

import functools
from collections.abc import Mapping
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from neuroevo.kernels.layer import LowRank, Quantised, Weights

BITS = {f"int{bits}": bits for bits in range(8, 1, -1)}
LARGEST = {name: 2 ** (bits - 1) - 1 for name, bits in BITS.items()}  # the whole numbers run from minus this
PRECISIONS = ("float32", "bfloat16", *BITS)
FOLDS = 4  # see `_largest`
NEGLIGIBLE = 1e-30  # a matrix with no weight above this counts as all zeros
PEAK = ".peak"  # after a matrix's name: its largest magnitude before neurons were left out, which sets its grid

Values = TypeVar("Values", np.ndarray, Array)


def is_integer(precision: str) -> bool:
    return precision in LARGEST


def _scale(peak: Values, precision: str) -> Values:
    """The weight that the whole number 1 stands for, given the largest magnitude in a matrix."""
    return shortened(peak * np.float32(1 / LARGEST[precision]), peak)


def shortened(scale: Values, peak: Values) -> Values:
    """`scale` with 16 significant bits, or 1 where the `peak` that it came from is negligible.

    Its product with any 8-bit number is then exact in float32, and rounded weights give the same scale again, so that
    rounding twice changes nothing.
    """
    scale = peak.__array_namespace__().where(peak <= NEGLIGIBLE, np.float32(1), scale)
    return ((scale.view(np.uint32) + np.uint32(0x80)) & np.uint32(0xFFFFFF00)).view(np.float32)


@jax.custom_jvp
def _nearest(x: Array) -> Array:
    return jnp.round(x)


_nearest.defjvps(lambda tangent, _, x: tangent)  # the straight-through estimator


def _from_whole(whole: Array, scale: Array) -> Quantised:
    # Adding 1.5 * 2^23 leaves a whole number in a float's lowest bits. A cast would test each one for overflow.
    # The 1 that is added as a float and taken off as an integer must stay: asked to store a float's lowest byte,
    # ptxas 13.0 converts the float instead, and every weight becomes -1.
    bits = (jax.lax.stop_gradient(whole) + np.float32(1.5 * 2**23 + 1)).view(jnp.int32)
    return Quantised((bits - 1).astype(jnp.int8), whole, scale)


def _largest(weights: Array) -> Array:
    """`abs(weights).max()`. XLA stores all that it reduces, so this folds the rows first. The parts may overlap."""
    rows, sizes = -(-len(weights) // FOLDS), jnp.abs(weights).view(jnp.int32)  # ordered as the floats are, NaN last
    parts = (sizes[start : start + rows] for start in np.linspace(0, len(weights) - rows, FOLDS).round().astype(int))
    return functools.reduce(jnp.maximum, parts).view(jnp.float32).max()


def _quantise(weights: Array, precision: str, peak: Array | None) -> Quantised:
    largest = _largest(jax.lax.stop_gradient(weights))
    scale = _scale(largest if peak is None else jnp.maximum(largest, jax.lax.stop_gradient(peak)), precision)
    return _from_whole(_nearest(weights * (1 / scale)), scale)


def _with_row_scales(weights: Quantised, scale: Array) -> Quantised:
    """`weights * scale[:, None]`, for spike inputs. Channels of spikes share one scale, and then this is exact.

    Scales that differ, which only a policy made by hand has, move the weights to the nearest point of their grid.
    """
    largest = scale[jnp.argmax(jnp.abs(scale))]
    whole = _nearest(weights.floats * (scale / jnp.where(largest == 0, 1, largest))[:, None])
    return _from_whole(whole, weights.scale * largest)


def for_kernels(
    weights: Array | LowRank, precision: str, *, spikes: bool, rows: Array | None = None, peak: Array | None = None
) -> Weights:
    """Weights at a precision, in the form that kernels take. Gradients pass as if nothing were rounded.

    Args:
        weights: float32, in physical units. Of a `LowRank` only the base is rounded.
        precision: a name in PRECISIONS.
        spikes: whether all that these weights multiply is 0 or 1. Only then can rows be summed as whole numbers.
        rows: a factor for each row, such as the inputs' normalisation. It does not move an integer matrix's grid.
        peak: the grid reaches at least this far.
    """
    if not isinstance(weights, LowRank):
        return _plain(weights, precision, spikes, rows, peak)
    assert not isinstance(weights.base, Quantised)
    left = weights.left if rows is None else weights.left * rows[:, None]
    return LowRank(_plain(weights.base, precision, spikes, rows, peak), left, weights.right)


def _plain(weights: Array, precision: str, spikes: bool, rows: Array | None, peak: Array | None) -> Array | Quantised:
    factor = 1.0 if rows is None else rows[:, None]
    if not is_integer(precision):
        return (weights * factor).astype(precision) if weights.ndim == 2 else weights
    quantised = _quantise(weights, precision, peak)
    if not spikes or weights.ndim == 1:
        return quantised.floats * quantised.scale * factor
    return quantised if rows is None else _with_row_scales(quantised, rows)


def grid(params: Mapping[str, np.ndarray], name: str, precision: str) -> tuple[np.ndarray, np.float32]:
    """The whole numbers of a policy's integer weights, as int8, and the weight that 1 stands for."""
    peak = np.maximum(np.abs(params[name]).max(keepdims=True), params.get(name + PEAK, 0.0))
    scale = _scale(peak, precision)
    return np.round(params[name] * (1 / scale)).astype(np.int8), np.float32(scale.item())


def round_weights(weights: np.ndarray, precision: str, peak: np.ndarray | float = 0.0) -> np.ndarray:
    """The float32 values that an integer network computes with: the same rounding, in physical units."""
    if not np.isfinite(weights).all():
        return weights  # there is no grid, and the fault should stay where it can be found
    scale = _scale(np.maximum(np.abs(weights).max(keepdims=True), peak), precision)
    return np.round(weights * (1 / scale)) * scale + np.float32(0)  # adding zero turns -0.0 into 0.0
