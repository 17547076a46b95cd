"""Nomura and Ono 2022, "Fast moving natural evolution strategy for high-dimensional problems"."""

from typing import Any

import jax
import jax.numpy as jnp
from evosax.algorithms import CR_FM_NES
from jax import Array

import neuroevo as ne


class CRFMNES(CR_FM_NES):
    @property
    def _default_params(self) -> Any:
        """The paper's rank weights, but for their offset, which cancels in mirrored pairs and which evosax clips."""
        params = super()._default_params
        weights = params.weights_hat / params.weights_hat.sum()
        mu, n = 1 / (weights @ weights), float(self.num_dims)
        c_std, c_c = (mu + 2) / (n + mu + 5), (4 + mu / n) / (n + 4 + 2 * mu / n)
        return params.replace(weights=weights, mu_eff=mu, c_std=c_std, c_c=c_c)

    def _ask(self, key: Array, state: Any, params: Any) -> tuple[Array, Any]:
        """evosax's distribution from cheaper noise. Mirrored candidates are neighbours, and so share a device."""
        half = jax.vmap(lambda key: ne.normal(key, (self.num_dims,)))(jax.random.split(key, self.population_size // 2))
        z = (half[:, None] * jnp.array([[[1.0], [-1.0]]])).reshape(self.population_size, -1)
        squared = state.v @ state.v
        y = z + (jnp.sqrt(1 + squared) - 1) / squared * jnp.outer(z @ state.v, state.v)
        return state.mean + state.std * state.D * y, state.replace(z=z, y=y)


def cr_fm_nes(
    *,
    population: int = 128,
    sigma: float = 0.6,
    learning_rate: float = 1.0,
    sigma_decay: float = 0.5,
    learning_rate_decay: float = 1.0,
    weight_decay: float = 0.0,
    horizon: int = 1000,
) -> ne.Strategy:
    """A natural evolution strategy that learns a diagonal covariance and one direction, in linear memory.

    Args:
        population: candidates in a generation; even.
        sigma: the deviation of mutations at the start.
        learning_rate: the share of the mean's step that is taken, at the start.
        sigma_decay: what a schedule leaves of the adapted sigma at the horizon.
        learning_rate_decay: the share of the step size that is left at the horizon.
        weight_decay: the pull towards zero, as in AdamW.
        horizon: the generations that the cosine schedules span (those of the run).
    """
    return ne.from_evosax(
        CRFMNES,
        population=population,
        sigma=ne.schedule(sigma, sigma_decay, horizon, name="sigma"),
        learning_rate=ne.schedule(learning_rate, learning_rate_decay, horizon, name="learning_rate"),
        weight_decay=weight_decay,
    )
