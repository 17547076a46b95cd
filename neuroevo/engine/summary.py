"""The statistics of a population, from one sort. JAX's own that skip NaNs take a dozen kernels each to compile."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

QUANTILES = np.array([0, 0.25, 0.5, 0.75, 1], np.float32)


class Summary(NamedTuple):
    """Of the values that are not NaN. If there are none, all but `known` are NaN."""

    known: Array  # how many
    mean: Array
    std: Array
    lowest: Array
    lower_quartile: Array
    median: Array
    upper_quartile: Array
    highest: Array


def summarise(*columns: Array) -> list[Summary]:
    """A summary of each of these `[P]` arrays. They are worked out together."""
    stacked = jax.vmap(_summary)(jnp.stack(columns))
    return [Summary(*(x[i] for x in stacked)) for i in range(len(columns))]


def _summary(values: Array) -> Summary:
    known = ~jnp.isnan(values)
    count = known.sum(dtype=jnp.float32)
    places = QUANTILES * jnp.maximum(count - 1, 0)
    ends = jnp.stack([jnp.floor(places), jnp.ceil(places)]).astype(jnp.int32)
    below, above = jnp.sort(values).at[ends].get(mode="promise_in_bounds")  # NaNs sort last
    share = places - jnp.floor(places)
    quantiles = below * (1 - share) + above * share
    mean = jnp.where(known, values, 0).sum() / count
    variance = (jnp.where(known, values - mean, 0) ** 2).sum() / count
    return Summary(count, mean, jnp.sqrt(variance), *quantiles)
