"""Values of any type as int32 words, the form in which a scalar program's inputs and state are stored."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from neuroevo.kernels.scalar.keys import is_key
from neuroevo.kernels.scalar.program import BOOL, INT

Tree = Any


def from_word(word: Array, dtype: np.dtype) -> Array:
    """An int32 word as an input of this type."""
    return word != 0 if dtype == BOOL else lax.bitcast_convert_type(word, dtype)


def to_word(x: Array) -> Array:
    return x.astype(INT) if x.dtype == BOOL else lax.bitcast_convert_type(x, INT)


def pack(tree: Tree) -> Array:
    """A float or uint32 keeps its bits, a bool is 0 or 1, a short integer is widened, and a key is two words."""

    def entries(x: Array) -> Array:
        x = jnp.ravel(jax.random.key_data(x) if is_key(x.dtype) else x)
        return lax.bitcast_convert_type(x, np.int32) if x.dtype.itemsize == 4 else x.astype(np.int32)

    return lax.concatenate([entries(leaf) for leaf in jax.tree.leaves(tree)], 0)


def unpack(words: Array, like: Tree) -> Tree:
    """The inverse of `pack`. The leaves of `like` give shapes and types."""
    leaves, start = [], 0
    for leaf in jax.tree.leaves(like):
        shape, dtype = ((*leaf.shape, 2), np.dtype(np.uint32)) if is_key(leaf.dtype) else (leaf.shape, leaf.dtype)
        end = start + int(np.prod(shape))
        x = lax.reshape(lax.slice(words, [start], [end]), shape)
        x = lax.bitcast_convert_type(x, dtype) if dtype.itemsize == 4 else x.astype(dtype)
        leaves.append(jax.random.wrap_key_data(x, impl="threefry2x32") if is_key(leaf.dtype) else x)
        start = end
    return jax.tree.unflatten(jax.tree.structure(like), leaves)
