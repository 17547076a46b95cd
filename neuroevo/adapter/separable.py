"""Updates from keys, for algorithms that sample `mean ± std * z` and then update each gene on its own.

evosax's own `_tell` runs on one block of genes at a time, with that block's noise drawn again. So the population
never exists as a whole, and the devices share the blocks.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from neuroevo.devices import AXIS
from neuroevo.flat import Layout
from neuroevo.noise import normal
from neuroevo.search import Genome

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

    def cut(x: Array) -> Array:
        if jnp.shape(x) != (size,):
            return jnp.broadcast_to(x, (count, *jnp.shape(x)))
        return jnp.pad(x, (0, count * width - size), mode="edge").reshape(count, width)

    def join(blocks: Array, old: Array) -> Array:
        return blocks.reshape(-1)[:size] if jnp.shape(old) == (size,) else blocks[0]

    def share(fixed: Any, blocks: Any) -> Any:
        key, keys, shaped = fixed

        def update(block: tuple[Any, Any]) -> Any:
            start, part = block
            steps = part.std * jax.vmap(lambda key: normal(key, (width,), start=start))(keys)
            return es._tell(key, part.mean + jnp.concatenate([steps, -steps]), shaped, part, params)

        return jax.lax.map(update, blocks)

    fixed = key, keys, es.fitness_shaping_fn(None, losses, state, params)
    specs = PartitionSpec(), PartitionSpec(AXIS)
    run = share if shares == 1 else jax.shard_map(share, in_specs=specs, out_specs=specs[1], check_vma=False)
    blocks = run(fixed, (width * jnp.arange(count, dtype=jnp.uint32), jax.tree.map(cut, state)))
    return jax.tree.map(join, blocks, state)
