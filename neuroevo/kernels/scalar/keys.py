"""JAX's default random numbers, for a key that is part of a state. Any other key's noise is drawn outside a program."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from neuroevo.kernels.layer import Unsupported
from neuroevo.kernels.scalar.arrays import Scalars, constants, each
from neuroevo.kernels.scalar.elementwise import cast, choose
from neuroevo.kernels.scalar.program import UNSIGNED, Scalar, constant

ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
PARITY = 0x1BD11BDA


@dataclass(frozen=True, eq=False)
class Key:
    """An entry of an array of keys."""

    high: Scalar
    low: Scalar


def is_key(dtype: Any) -> bool:
    return jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


def supported(dtype: Any) -> bool:
    return str(dtype) == "key<fry>" and jax.config.jax_threefry_partitionable  # type: ignore[attr-defined]


def _threefry(key: Key, counter: Scalar) -> Key:
    """Threefry-2x32 with 20 rounds (Salmon and others, 2011), of the block `(0, counter)`."""
    schedule = key.high, key.low, key.high ^ key.low ^ PARITY
    a, b = key.high, cast(counter, UNSIGNED) + key.low
    for i in range(1, 6):
        for rotation in ROTATIONS[(i - 1) % 2]:
            a = a + b
            b = ((b << rotation) | (b >> (32 - rotation))) ^ a
        a, b = a + schedule[i % 3], b + schedule[(i + 1) % 3] + i
    return Key(a, b)


def wrap(words: Scalars) -> Scalars:
    return each(Key, words[..., 0], words[..., 1])


def _unwrap(keys: Scalars) -> Scalars:
    return np.stack([each(lambda key: key.high, keys), each(lambda key: key.low, keys)], -1)


def _split(keys: Scalars, *, shape: tuple[int, ...]) -> Scalars:
    counters = constants(np.arange(np.prod(shape, dtype=int)).reshape(shape), UNSIGNED)
    return each(_threefry, keys.reshape(keys.shape + (1,) * len(shape)), counters)


def _bits(keys: Scalars, *, shape: tuple[int, ...], bit_width: int) -> Scalars:
    if bit_width != 32:
        raise Unsupported(f"draws random numbers of {bit_width} bits from a key in its state")
    return each(lambda block: block.high ^ block.low, _split(keys, shape=shape))


def select(which: Scalar, *cases: Key) -> Key:
    return Key(choose(which, [key.high for key in cases]), choose(which, [key.low for key in cases]))


RULES: dict[str, Callable[..., Any]] = {
    "random_seed": lambda seeds: each(lambda seed: Key(constant(0, UNSIGNED), cast(seed, UNSIGNED)), seeds),
    "random_wrap": wrap,
    "random_unwrap": _unwrap,
    "random_split": _split,
    "random_fold_in": lambda keys, data: each(_threefry, keys, data),
    "random_bits": _bits,
}
