"""Sehnke et al. 2010, "Parameter-exploring policy gradients"."""

from evosax.algorithms import PGPE

import neuroevo as ne


def pgpe(
    *,
    population: int = 128,
    sigma: float = 0.4,
    learning_rate: float = 0.2,
    sigma_learning_rate: float = 0.1,
    sigma_decay: float = 0.5,
    learning_rate_decay: float = 0.05,
    weight_decay: float = 0.03,
    horizon: int = 1000,
) -> ne.Strategy:
    """Like open_es, but it learns a sigma for each parameter.

    Args:
        population: candidates in a generation; even.
        sigma: the deviation of mutations at the start.
        learning_rate: Adam's step size at the start.
        sigma_learning_rate: the step size of each parameter's sigma.
        sigma_decay: what a schedule leaves of the adapted sigma at the horizon.
        learning_rate_decay: the share of the step size that is left at the horizon.
        weight_decay: the pull towards zero, as in AdamW.
        horizon: the generations that the cosine schedules span (those of the run).
    """
    return ne.from_evosax(
        PGPE,
        population=population,
        sigma=ne.schedule(sigma, sigma_decay, horizon, name="sigma"),
        learning_rate=ne.schedule(learning_rate, learning_rate_decay, horizon, name="learning_rate"),
        weight_decay=weight_decay,
        std_lr=sigma_learning_rate,
        separable=True,
    )
