"""Mania, Guy and Recht 2018, "Simple random search provides a competitive approach to reinforcement learning"."""

from evosax.algorithms import ARS

import neuroevo as ne


def ars(
    *,
    population: int = 128,
    sigma: float = 0.4,
    learning_rate: float = 0.2,
    elite_ratio: float = 0.5,
    sigma_decay: float = 0.5,
    learning_rate_decay: float = 0.05,
    weight_decay: float = 0.03,
    horizon: int = 1000,
) -> ne.Strategy:
    """Augmented random search: follows the best mirrored pairs, by their scores instead of their ranks.

    Args:
        population: candidates in a generation; even.
        sigma: the deviation of mutations at the start.
        learning_rate: Adam's step size at the start.
        elite_ratio: the share of the pairs that count.
        sigma_decay: the share of sigma that is left at the horizon.
        learning_rate_decay: the share of the step size that is left at the horizon.
        weight_decay: the pull towards zero, as in AdamW.
        horizon: the generations that the cosine schedules span (those of the run).
    """
    return ne.from_evosax(
        ARS,
        population=population,
        sigma=ne.schedule(sigma, sigma_decay, horizon, name="sigma"),
        learning_rate=ne.schedule(learning_rate, learning_rate_decay, horizon, name="learning_rate"),
        weight_decay=weight_decay,
        elite_ratio=elite_ratio,
        separable=True,
    )
