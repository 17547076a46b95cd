"""Random manifolds of spike times, after Zenke and Vogels.

Every input fires once, so only timing tells the classes apart. A class is a random smooth map from a hidden point
u in [0, 1]^D to the inputs' firing times:

    f_i(u) = prod_d sum_{k >= 1} (k + 1)^-smoothness A_idk sin(2 pi (k B_idk u_d + C_idk)),    A, B, C ~ U(0, 1)

That is the weighting of their generator.
"""

import math

import numpy as np

import neuroevo as ne


def firing_times(
    rng: np.random.RandomState, examples: int, inputs: int, dimensions: int, smoothness: float
) -> np.ndarray:
    """[examples, inputs] points of one new manifold, with each input's times stretched over [0, 1]."""
    terms = max(2, math.ceil(1000 ** (1 / max(smoothness, 1))))  # further ones weigh under 0.1%
    k = np.arange(1, terms)
    weights = ((k + 1) / 2) ** -float(smoothness)  # relative to the first, which then never underflows
    times = np.ones((inputs, examples))
    for u in rng.rand(dimensions, examples, 1):
        for row, (a, b, c) in zip(times, rng.rand(inputs, 3, len(k)), strict=True):
            row *= np.sin(2 * np.pi * (k * b * u + c)) @ (a * weights)
    return ((times - times.min(axis=1, keepdims=True)) / np.ptp(times, axis=1, keepdims=True)).T


def randman(
    *,
    classes: int = 10,
    inputs: int = 20,
    steps: int = 50,
    dimensions: int = 1,
    smoothness: float = 2.0,
    examples: int = 500,
    data_seed: int = 0,
    batch: int = 32,
) -> ne.Task:
    """Classify patterns of one spike an input, whose times lie on a random manifold for each class.

    Args:
        classes: the number of manifolds.
        inputs: the number of input channels.
        steps: the length of a pattern.
        dimensions: the dimension of each manifold. Higher is harder.
        smoothness: how fast a manifold's spectrum falls. Lower is harder.
        examples: patterns of each class, of which a tenth go to validation and a tenth to the test.
        data_seed: picks the manifolds, whatever the run's seed.
        batch: examples that each candidate sees in a generation.
    """
    for name, value, least in (
        ("classes", classes, 2),
        ("inputs", inputs, 1),
        ("steps", steps, 2),
        ("dimensions", dimensions, 1),
        ("smoothness", smoothness, 0),
        ("examples", examples, 10),
        ("data_seed", data_seed, 0),
    ):
        if not least <= value < 2**32:
            raise ne.UsageError(f"task.{name} must be at least {least} and below 2**32, but is {value}.")
    if (size := classes * examples * steps * inputs) > 2**31:
        raise ne.UsageError(f"classes x examples x steps x inputs must be at most 2**31, but is {size:,}.")
    rng = np.random.RandomState(data_seed)
    times = np.concatenate([firing_times(rng, examples, inputs, dimensions, smoothness) for _ in range(classes)])
    bins = np.minimum((times * steps).astype(int), steps - 1)
    spikes = bins[:, None, :] == np.arange(steps)[:, None]
    return ne.classification(train=(spikes, np.repeat(range(classes), examples)), validation=0.1, test=0.1, batch=batch)
