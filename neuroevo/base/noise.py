"""Normal noise that is cheap enough to be drawn again instead of stored or sent."""

import math
from collections.abc import Sequence
from typing import cast

import jax
import numpy as np
from jax import Array, lax

SPREAD, TAILS = 154.25343, 1.05919e-4  # see `quick_normal`


# Noise is traced several times for each parameter, and `lax` traces in a fifth of the time that operators take.


def _shifted(x: Array, bits: int) -> Array:
    return lax.shift_right_logical(x, np.uint32(bits))


def _masked(x: Array, mask: int) -> Array:
    return lax.bitwise_and(x, np.uint32(mask))


def _times(x: Array, factor: float) -> Array:
    return lax.mul(x, np.float32(factor))


def _as_float(x: Array) -> Array:
    """Of a small uint32. A CPU converts signed numbers faster."""
    return lax.convert_element_type(lax.convert_element_type(x, np.int32), np.float32)


def _word(start: int | Array) -> Array | np.uint32:
    """NumPy's conversion is much faster to trace, but cannot take a traced value."""
    return start.astype(np.uint32) if isinstance(start, Array) else np.uint32(start)


def _positions(shape: Sequence[int], start: Array | np.uint32) -> Array:
    return lax.add(lax.reshape(lax.iota(np.uint32, math.prod(shape)), tuple(shape)), start)


def _mix(x: Array) -> Array:
    """MurmurHash3's 32-bit finaliser: a bijection in which each input bit flips half of the output bits."""
    x = lax.mul(lax.bitwise_xor(x, _shifted(x, 16)), np.uint32(0x85EBCA6B))
    x = lax.mul(lax.bitwise_xor(x, _shifted(x, 13)), np.uint32(0xC2B2AE35))
    return lax.bitwise_xor(x, _shifted(x, 16))


def normal(key: Array, shape: Sequence[int], *, start: int = 0) -> Array:
    """Standard normal float32 values: entries `start` onwards of the one long stream that `key` names.

    Each value is a keyed hash of its position, put through the Box-Muller transform: 20 bits give the radius (so
    tails end at 5.4) and 12 the angle. All of it fuses into one vector loop, which `jax.random.normal` does not.
    """
    words = jax.random.key_data(key)
    bits = _mix(lax.bitwise_xor(_mix(lax.add(_positions(shape, _word(start)), words[0])), words[-1]))
    uniform = _times(lax.add(_as_float(_shifted(bits, 12)), np.float32(0.5)), 2.0**-20)
    angle = _times(lax.sub(_as_float(_masked(bits, 0xFFF)), np.float32(2047.5)), math.pi / 4096)
    square, series = lax.mul(angle, angle), cast(Array, np.float32(1))
    for k in (4, 3, 2, 1):  # Taylor's sine on (-pi/2, pi/2), good to 4e-6; XLA's own is scalar on some versions
        series = lax.sub(np.float32(1), lax.mul(_times(square, 1 / (2 * k * (2 * k + 1))), series))
    return lax.mul(lax.mul(lax.sqrt(_times(lax.log(uniform), -2)), angle), series)


def quick_normal(key: Array, shape: Sequence[int], *, start: int = 0) -> Array:
    """Like `normal`, in a fraction of its time: nearly normal values, with tails that end at 4.

    All keys read one stream of 2^32 values, each from an offset of its own. It is the shared noise table of Salimans
    et al. 2017, computed and not stored. A value is the sum of a hash's four bytes, which is bell-shaped already.
    The last line stretches its tails, to a variance of 1 and a kurtosis of 2.96 (the normal distribution's is 3).
    """
    words = jax.random.key_data(key)
    bits = _mix(_positions(shape, _mix(words[0]) + words[-1] + _word(start)))
    pairs = lax.add(_masked(bits, 0x00FF00FF), _masked(_shifted(bits, 8), 0x00FF00FF))
    bell = lax.sub(_as_float(lax.add(_masked(pairs, 0xFFFF), _shifted(pairs, 16))), np.float32(510))
    # After a division, XLA keeps the result and does not draw it again.
    return lax.div(bell, lax.sub(np.float32(SPREAD), lax.mul(lax.mul(np.float32(TAILS), bell), bell)))
