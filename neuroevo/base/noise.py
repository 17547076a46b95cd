"""Normal noise that is cheap enough to be drawn again instead of stored or sent."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

SPREAD, TAILS = 154.25343, 1.05919e-4  # see `quick_normal`


def _mix(x: Array) -> Array:
    """MurmurHash3's 32-bit finaliser: a bijection in which each input bit flips half of the output bits."""
    x = (x ^ (x >> 16)) * jnp.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * jnp.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def normal(key: Array, shape: Sequence[int], *, start: int = 0) -> Array:
    """Standard normal float32 values: entries `start` onwards of the one long stream that `key` names.

    Each value is a keyed hash of its position, put through the Box-Muller transform: 20 bits give the radius (so
    tails end at 5.4) and 12 the angle. All of it fuses into one vector loop, which `jax.random.normal` does not.
    """
    words = jax.random.key_data(key)
    position = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape) + jnp.uint32(start)
    bits = _mix(_mix(position + words[0]) ^ words[-1])
    uniform = ((bits >> 12).astype(jnp.int32).astype(jnp.float32) + 0.5) * 2.0**-20
    angle = ((bits & 0xFFF).astype(jnp.int32).astype(jnp.float32) - 2047.5) * (math.pi / 4096)
    series = 1.0
    for k in (4, 3, 2, 1):  # Taylor's sine on (-pi/2, pi/2), good to 4e-6; XLA's own is scalar on some versions
        series = 1 - angle * angle * (1 / (2 * k * (2 * k + 1))) * series  # type: ignore[assignment]
    return jnp.sqrt(-2 * jnp.log(uniform)) * angle * series


def quick_normal(key: Array, shape: Sequence[int], *, start: int = 0) -> Array:
    """Like `normal`, in a fraction of its time: nearly normal values, with tails that end at 4.

    All keys read one stream of 2^32 values, each from an offset of its own. It is the shared noise table of Salimans
    et al. 2017, computed and not stored. A value is the sum of a hash's four bytes, which is bell-shaped already.
    The last line stretches its tails, to a variance of 1 and a kurtosis of 2.96 (the normal distribution's is 3).
    """
    words = jax.random.key_data(key)
    offset = _mix(words[0]) + words[-1] + jnp.uint32(start)
    bits = _mix(jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape) + offset)
    pairs = (bits & 0x00FF00FF) + ((bits >> 8) & 0x00FF00FF)
    bell = ((pairs & 0xFFFF) + (pairs >> 16)).astype(jnp.int32).astype(jnp.float32) - 510
    return bell / (SPREAD - TAILS * bell * bell)  # after a division, XLA keeps the result and does not draw it again
