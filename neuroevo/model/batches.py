"""A data set on the device, and a net's response to its examples."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from neuroevo.data import Examples
from neuroevo.model.decoding import Decoding
from neuroevo.model.net import Net, Output

SCORED_AT_ONCE = 4096  # steps; bounds the memory that scoring a whole split needs


class Split(NamedTuple):
    x: Any  # float32 [N, T, C], or spikes packed 8 to a byte: uint8 [N, T, ceil(C / 8)]
    lengths: Any
    y: Any


def as_split(examples: Examples) -> Split:
    return Split(examples.x, examples.lengths, examples.y)


def respond(
    net: Net, decoding: Decoding, channels: int, example: Split, key: Array | None = None, record: bool = False
) -> tuple[Array, Output]:
    """The pooled readout for one example, and all that the net gave."""
    x = example.x
    if x.dtype == jnp.uint8:
        bits = np.resize(np.uint8(1 << np.arange(8)), channels)  # three times as fast as jnp.unpackbits on a CPU
        x = (jnp.repeat(x, 8, -1)[:, :channels] & bits) != 0
    output = net(x, length=example.lengths, key=key, record=record)
    return decoding.pool(output.readout, example.lengths), output


def map_examples(function: Callable[[Split], Any], split: Split) -> Any:
    count, steps = split.x.shape[:2]
    rounds = -(-count * steps // SCORED_AT_ONCE)
    size = -(-count // rounds)
    # Whole batches only: a smaller last one would be compiled separately.
    rows = jnp.minimum(jnp.arange(-(-count // size) * size), count - 1).reshape(-1, size)
    results = jax.lax.map(lambda chosen: jax.vmap(function)(jax.tree.map(lambda x: x[chosen], split)), rows)
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:count], results)
