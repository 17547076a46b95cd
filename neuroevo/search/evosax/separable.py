"""Updates from keys, for algorithms that sample `mean ± std * z` and then update each gene on its own.

evosax's own `_tell` runs on one block of genes at a time, with that block's noise drawn again. So the population
never exists as a whole, and the devices share the blocks.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from neuroevo.base.devices import AXIS
from neuroevo.base.noise import normal
from neuroevo.search.evosax.quirks import Algorithm, EvosaxParams, EvosaxState
from neuroevo.search.strategy import Genome, Layout

CPU_BLOCK, ACCELERATOR_BLOCK = 2**17, 2**26  # numbers of noise at once
NARROWEST = 128  # genes; fewer would not fill vector units


def decode(layout: Layout, state: EvosaxState, key: Array, sign: Array) -> Genome:
    """One candidate of the pair that `key` stands for."""
    mean = layout.unflatten(state.mean)
    std = layout.unflatten(jnp.broadcast_to(state.std, layout.size))
    return {name: mean[name] + sign * (std[name] * normal(key, shape, start=at)) for name, shape, at in layout.places()}


def tell(
    es: Algorithm, params: EvosaxParams, key: Array, keys: Array, losses: Array, state: EvosaxState
) -> EvosaxState:
    """evosax's next state. `keys` is `[P / 2]`, and `losses` has those of all plus candidates, then of all minus."""
    mesh, size = jax.sharding.get_abstract_mesh(), es.num_dims
    devices = mesh.size if AXIS in mesh.axis_names else 1
    blocks_each, width = _blocks(size, len(keys), devices)
    leaves, structure = jax.tree.flatten(state)
    per_gene = [i for i, leaf in enumerate(leaves) if jnp.shape(leaf) == (size,)]

    def state_with(leaves: list[Array], rows: Array) -> EvosaxState:
        """`rows` has one row for each leaf in `per_gene`, and replaces those."""
        replaced = dict(zip(per_gene, rows, strict=True))
        return jax.tree.unflatten(structure, [replaced.get(i, leaf) for i, leaf in enumerate(leaves)])

    def on_each_device(
        key: Array, keys: Array, shaped: Array, leaves: list[Array], params: EvosaxParams
    ) -> EvosaxState:
        padding = devices * blocks_each * width - size
        table = jnp.pad(jnp.stack([leaves[i] for i in per_gene]), ((0, 0), (0, padding)), mode="edge")

        def update_block(start: Array) -> tuple[Array, list[Array]]:
            block = state_with(leaves, jax.lax.dynamic_slice_in_dim(table, start, width, axis=1))
            steps = block.std * jax.vmap(lambda key: normal(key, (width,), start=start))(keys)  # type: ignore[arg-type]
            vectors = block.mean + jnp.concatenate([steps, -steps])
            new = jax.tree.leaves(es._tell(key, vectors, shaped, block, params))
            return jnp.stack([new[i] for i in per_gene]), new

        first_block = jax.lax.axis_index(AXIS) * blocks_each if devices > 1 else 0
        rows, updated = jax.lax.map(update_block, width * (jnp.arange(blocks_each) + first_block))
        if devices > 1:
            rows = jax.lax.all_gather(rows, AXIS, tiled=True)  # the only exchange
        rows = rows.swapaxes(0, 1).reshape(len(per_gene), -1)[:, :size]
        return state_with([leaf[0] for leaf in updated], rows)  # the other leaves are the same in every block

    update = on_each_device
    if devices > 1:
        update = jax.shard_map(update, in_specs=PartitionSpec(), out_specs=PartitionSpec(), check_vma=False)
    return update(key, keys, es.fitness_shaping_fn(None, losses, state, params), leaves, params)


def _blocks(size: int, pairs: int, devices: int) -> tuple[int, int]:
    """How many blocks each device updates, and how many genes a block has."""
    noise = CPU_BLOCK if jax.default_backend() == "cpu" else ACCELERATOR_BLOCK
    widest = max(NARROWEST, noise // pairs)
    blocks_each = math.ceil(size / (widest * devices))
    return blocks_each, math.ceil(size / (blocks_each * devices))
