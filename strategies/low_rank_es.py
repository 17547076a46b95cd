"""Low-rank perturbations, as in EGGROLL (arXiv 2511.16652)."""

import neuroevo as ne


def low_rank_es(
    *,
    population: int = 128,
    rank: int = 1,
    sigma: float = 0.4,
    learning_rate: float = 0.2,
    sigma_decay: float = 0.5,
    learning_rate_decay: float = 0.05,
    weight_decay: float = 0.03,
    noise: str = "quick",
    average: float = 0.0,
    retreat: float = 0.0,
    horizon: int = 1000,
) -> ne.Strategy:
    """open_es with low-rank mutations: candidates share one weight matrix. The fastest on large networks.

    Args:
        population: candidates in a generation; even.
        rank: the rank of each matrix's mutation.
        sigma: the deviation of mutations at the start.
        learning_rate: Adam's step size at the start.
        sigma_decay: the share of sigma that is left at the horizon.
        learning_rate_decay: the share of the step size that is left at the horizon.
        weight_decay: the pull towards zero, as in AdamW.
        noise: quick (nearly normal) or exact (normal, and slower).
        average: what is validated is the mean of the centres in about this last share of the generations so far.
        retreat: the share by which the readout shrinks when all candidates are tied, until mutations matter again.
        horizon: the generations that the cosine schedules span (those of the run).
    """
    return ne.mirrored_es(
        population=population,
        rank=rank,
        sigma=ne.schedule(sigma, sigma_decay, horizon, name="sigma"),
        learning_rate=ne.schedule(learning_rate, learning_rate_decay, horizon, name="learning_rate"),
        weight_decay=weight_decay,
        noise=noise,
        average=average,
        retreat=retreat,
    )
