"""Ros and Hansen 2008, "A simple modification in CMA-ES achieving linear time and space complexity"."""

from typing import Any

import jax
import jax.numpy as jnp
from evosax.algorithms import Sep_CMA_ES
from jax import Array

import neuroevo as ne


class SepCMAES(Sep_CMA_ES):
    @property
    def _default_params(self) -> Any:
        """A diagonal of n entries can be learnt (n + 2) / 3 times as fast as the full matrix that evosax assumes."""
        params, n = super()._default_params, float(self.num_dims)
        mu = params.mu_eff
        c_1 = 2 / ((n + 1.3) ** 2 + mu) * (n + 2) / 3
        c_mu = 2 * (mu - 2 + 1 / mu) / ((n + 2) ** 2 + mu) * (n + 2) / 3
        return params.replace(c_1=c_1, c_mu=jnp.minimum(c_mu, 1 - c_1))

    def _ask(self, key: Array, state: Any, params: Any) -> tuple[Array, Any]:
        """evosax's distribution from cheaper noise."""
        z = jax.vmap(lambda key: ne.normal(key, (self.num_dims,)))(jax.random.split(key, self.population_size))
        deviations = jnp.sqrt(jnp.maximum(state.C, 1e-12))
        return state.mean + state.std * deviations * z, state.replace(D=deviations)


def sep_cma_es(
    *,
    population: int = 128,
    sigma: float = 0.6,
    learning_rate: float = 1.0,
    sigma_decay: float = 0.5,
    learning_rate_decay: float = 1.0,
    weight_decay: float = 0.0,
    horizon: int = 1000,
) -> ne.Strategy:
    """CMA-ES with a diagonal covariance, in linear time and memory.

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
        SepCMAES,
        population=population,
        sigma=ne.schedule(sigma, sigma_decay, horizon, name="sigma"),
        learning_rate=ne.schedule(learning_rate, learning_rate_decay, horizon, name="learning_rate"),
        weight_decay=weight_decay,
    )
