"""Schaul, Glasmachers and Schmidhuber 2011, "High dimensions and heavy tails for natural evolution strategies"."""

from evosax.algorithms import SNES

import neuroevo as ne


def snes(
    *,
    population: int = 128,
    sigma: float = 0.4,
    learning_rate: float = 4.0,
    sigma_decay: float = 0.5,
    learning_rate_decay: float = 0.3,
    weight_decay: float = 0.0,
    horizon: int = 1000,
) -> ne.Strategy:
    """Separable natural evolution strategy: a sigma for each parameter, and steps in proportion to it.

    Args:
        population: candidates in a generation; even.
        sigma: the deviation of mutations at the start.
        learning_rate: the natural gradient's step size at the start.
        sigma_decay: what a schedule leaves of the adapted sigma at the horizon.
        learning_rate_decay: the share of the step size that is left at the horizon.
        weight_decay: the pull towards zero, as in AdamW.
        horizon: the generations that the cosine schedules span (those of the run).
    """
    return ne.from_evosax(
        SNES,
        population=population,
        sigma=ne.schedule(sigma, sigma_decay, horizon, name="sigma"),
        learning_rate=ne.schedule(learning_rate, learning_rate_decay, horizon, name="learning_rate"),
        weight_decay=weight_decay,
        separable=True,
    )
