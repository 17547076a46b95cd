"""Updates from keys, for algorithms that sample `mean ± std * z` and then update each gene on its own.

evosax's own `_tell` runs on one block of genes at a time, with that block's noise drawn again. So the population
never exists as a whole, and the devices share the blocks.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from neuroevo.base.devices import AXIS
from neuroevo.base.noise import normal
from neuroevo.search.flat import Layout
from neuroevo.search.strategy import Genome

CPU_BLOCK, ACCELERATOR_BLOCK = 2**17, 2**26  # numbers of noise at once
NARROWEST = 128  # genes; fewer would not fill vector units


def decode(layout: Layout, state: Any, key: Array, sign: Array) -> Genome:
    mean, std = (layout.unflatten(jnp.broadcast_to(x, layout.size)) for x in (state.mean, state.std))
    return {name: mean[name] + sign * (std[name] * normal(key, shape, start=at)) for name, shape, at in layout.places()}


def tell(es: Any, params: Any, key: Array, keys: Array, losses: Array, state: Any) -> Any:
    over, size = jax.sharding.get_abstract_mesh(), es.num_dims
    shares = over.size if AXIS in over.axis_names else 1
    widest = max(NARROWEST, (CPU_BLOCK if jax.default_backend() == "cpu" else ACCELERATOR_BLOCK) // len(keys))
    count = shares * -(-size // (widest * shares))
    width = -(-size // count)
    leaves, tree = jax.tree.flatten(state)
    wide = [i for i, leaf in enumerate(leaves) if jnp.shape(leaf) == (size,)]  # those with a number for each gene

    def with_rows(leaves: list[Array], rows: Array) -> Any:
        return jax.tree.unflatten(tree, (dict(enumerate(leaves)) | dict(zip(wide, rows, strict=True))).values())

    def share(key: Array, keys: Array, shaped: Array, leaves: list[Array]) -> Any:
        table = jnp.pad(jnp.stack([leaves[i] for i in wide]), ((0, 0), (0, count * width - size)), mode="edge")

        def update(first: Any) -> tuple[Array, list[Array]]:
            part = with_rows(leaves, jax.lax.dynamic_slice_in_dim(table, first, width, axis=1))
            steps = part.std * jax.vmap(lambda key: normal(key, (width,), start=first))(keys)
            new = jax.tree.leaves(es._tell(key, part.mean + jnp.concatenate([steps, -steps]), shaped, part, params))
            return jnp.stack([new[i] for i in wide]), new

        own = jnp.arange(count // shares) + (jax.lax.axis_index(AXIS) * (count // shares) if shares > 1 else 0)
        rows, others = jax.lax.map(update, width * own)
        rows = jax.lax.all_gather(rows, AXIS, tiled=True) if shares > 1 else rows  # the only exchange
        return with_rows([x[0] for x in others], rows.swapaxes(0, 1).reshape(len(wide), -1)[:, :size])

    whole = PartitionSpec()
    run = share if shares == 1 else jax.shard_map(share, in_specs=whole, out_specs=whole, check_vma=False)
    return run(key, keys, es.fitness_shaping_fn(None, losses, state, params), leaves)
