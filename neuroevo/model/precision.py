"""The rounding of weights: signed whole numbers of some bits, times one scale for each matrix.

The largest weight of a matrix becomes the largest whole number, and zero stays zero.
"""

from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from neuroevo.kernels.layer import Quantised

LARGEST = {f"int{bits}": 2 ** (bits - 1) - 1 for bits in range(8, 1, -1)}  # the whole numbers run from minus this
PRECISIONS = ("float32", "bfloat16", *LARGEST)
NEGLIGIBLE = 1e-30  # a matrix with no weight above this counts as all zeros

Values = TypeVar("Values", np.ndarray, Array)


def is_integer(precision: str) -> bool:
    return precision in LARGEST


def _scale(peak: Values, precision: str) -> Values:
    """The weight that the whole number 1 stands for, given the largest magnitude in a matrix.

    It keeps 16 significant bits. Its product with any 8-bit number is then exact in float32, and a rounded matrix
    gives the same scale again, so that rounding twice changes nothing.
    """
    arrays = peak.__array_namespace__()
    scale = arrays.where(peak <= NEGLIGIBLE, np.float32(1), peak * np.float32(1 / LARGEST[precision]))
    return ((scale.view(np.uint32) + np.uint32(0x80)) & np.uint32(0xFFFFFF00)).view(np.float32)


@jax.custom_jvp
def _nearest(x: Array) -> Array:
    return jnp.round(x)


_nearest.defjvps(lambda tangent, _, x: tangent)  # the straight-through estimator


def quantise(weights: Array, precision: str) -> Quantised:
    """float32 weights as a kernel takes them. Gradients pass as if nothing were rounded."""
    scale = _scale(jnp.abs(jax.lax.stop_gradient(weights)).max(), precision)
    whole = _nearest(weights * (1 / scale))
    return Quantised(whole.astype(jnp.int8), whole, scale)


def with_input_scale(weights: Quantised, scale: Array) -> Quantised:
    """`weights * scale[:, None]`, for spike inputs. Channels of spikes share one scale, and then this is exact.

    Scales that differ, which only a policy made by hand has, move the weights to the nearest point of their grid.
    """
    largest = scale[jnp.argmax(jnp.abs(scale))]
    whole = _nearest(weights.floats * (scale / jnp.where(largest == 0, 1, largest))[:, None])
    return Quantised(whole.astype(jnp.int8), whole, weights.scale * largest)


def round_weights(weights: np.ndarray, precision: str) -> np.ndarray:
    """The float32 values that an integer network computes with: `quantise`, in physical units and in NumPy."""
    scale = _scale(np.abs(weights).max(keepdims=True), precision)
    return np.round(weights * (1 / scale)) * scale + np.float32(0)  # adding zero turns -0.0 into 0.0
