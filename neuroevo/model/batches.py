"""A data set on the device, and a net's response to its examples."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from neuroevo.base import devices
from neuroevo.data import Examples
from neuroevo.model.decoding import Decoding
from neuroevo.model.net import Net, Output

Result = TypeVar("Result")  # a pytree of arrays

SCORED_AT_ONCE = 4096  # steps; bounds the memory that scoring a whole split needs


class Split(NamedTuple):
    """Examples as a pytree of NumPy or JAX arrays. Without the first axis, it is one example."""

    x: Any  # float32 [N, T, C], or spikes packed 8 to a byte: uint8 [N, T, ceil(C / 8)]
    lengths: Any  # int32 [N]
    y: Any  # class indices [N] or [N, T] (-1 for none), targets [N, O] or [N, T, O], or None


def as_split(examples: Examples) -> Split:
    return Split(examples.x, examples.lengths, examples.y)


def respond(
    net: Net, decoding: Decoding, channels: int, example: Split, key: Array | None = None, record: bool = False
) -> tuple[Array, Output]:
    """The pooled readout for one example, and all that the net gave.

    Without `key`, the rate encoder's noise follows from the example's own values.
    """
    x = example.x
    if x.dtype == jnp.uint8:
        bits = np.resize(np.uint8(1 << np.arange(8)), channels)  # three times as fast as jnp.unpackbits on a CPU
        x = (jnp.repeat(x, 8, -1)[:, :channels] & bits) != 0
    x = decoding.cast(x)
    if key is None and net._encoder == "rate":
        key = _key_of(x, example.lengths)
    output = net(x, length=example.lengths, key=key, record=record)
    return decoding.pool(output.readout, example.lengths), output


def _key_of(x: Array, length: Array) -> Array:
    """A hash of the first `length` steps of x `[T, C]`. An example so gets the same noise wherever it stands."""

    def hashed(place: Array, bits: Array) -> Array:
        return jax.random.key_data(jax.random.fold_in(jax.random.fold_in(jax.random.key(0), place), bits))

    places = jnp.arange(x.size, dtype=jnp.uint32).reshape(x.shape)
    words = jax.vmap(jax.vmap(hashed))(places, jax.lax.bitcast_convert_type(x.astype(jnp.float32), jnp.uint32))
    valid = jnp.arange(len(x)) < length
    return jax.random.wrap_key_data(words.sum((0, 1), jnp.uint32, where=valid[:, None, None]))


def map_examples(function: Callable[[Split], Result], split: Split, most: int = SCORED_AT_ONCE) -> Result:
    """`jax.vmap(function)(split)`, a few examples at a time, and never more than `most`."""
    count, steps = split.x.shape[:2]
    rounds = max(-(-count * steps // SCORED_AT_ONCE), -(-count // most))
    size = -(-count // rounds)
    # Whole batches only: a smaller last one would be compiled separately.
    rows = jnp.minimum(jnp.arange(-(-count // size) * size), count - 1).reshape(-1, size)
    results = devices.divided_map(lambda chosen: jax.vmap(function)(jax.tree.map(lambda x: x[chosen], split)), rows)
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:count], results)
