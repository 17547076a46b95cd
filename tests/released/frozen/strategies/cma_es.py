"""Hansen 2016, "The CMA evolution strategy: a tutorial"."""

from typing import Any

import jax
import jax.numpy as jnp
from evosax.algorithms import CMA_ES
from jax import Array

import neuroevo as ne


class CMAES(CMA_ES):
    def _ask(self, key: Array, state: Any, params: Any) -> tuple[Array, Any]:
        """Decomposes the covariance, at a cost of n^3, only as often as it can have changed much."""

        def decompose() -> tuple[Array, Array]:
            variances, axes = jnp.linalg.eigh(state.C)
            return axes, jnp.sqrt(jnp.maximum(variances, 1e-7 * variances[-1]))  # float32 resolves no less

        gap = jnp.ceil(0.5 / (self.num_dims * (params.c_1 + params.c_mu))).astype(jnp.int32)
        due = (state.generation_counter % gap == 0) & (state.generation_counter > 0)
        axes, deviations = jax.lax.cond(due, decompose, lambda: (state.B, state.D))
        z = jax.vmap(lambda key: ne.normal(key, (self.num_dims,)))(jax.random.split(key, self.population_size))
        return state.mean + state.std * (z * deviations) @ axes.T, state.replace(B=axes, D=deviations)


def cma_es(
    *,
    population: int = 128,
    sigma: float = 0.3,
    learning_rate: float = 1.0,
    sigma_decay: float = 0.5,
    learning_rate_decay: float = 1.0,
    weight_decay: float = 0.0,
    horizon: int = 1000,
) -> ne.Strategy:
    """CMA-ES with a full covariance. For networks of up to about a thousand parameters.

    Args:
        population: candidates in a generation.
        sigma: the deviation of mutations at the start.
        learning_rate: the share of the mean's step that is taken, at the start.
        sigma_decay: what a schedule leaves of the adapted sigma at the horizon.
        learning_rate_decay: the share of the step size that is left at the horizon.
        weight_decay: the pull towards zero, as in AdamW.
        horizon: the generations that the cosine schedules span (those of the run).
    """
    return ne.from_evosax(
        CMAES,
        population=population,
        sigma=ne.schedule(sigma, sigma_decay, horizon, name="sigma"),
        learning_rate=ne.schedule(learning_rate, learning_rate_decay, horizon, name="learning_rate"),
        weight_decay=weight_decay,
    )
