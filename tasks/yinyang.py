"""The Yin-Yang data set of Kriener, Göltz and Petrovici, with its published splits."""

import math

import numpy as np

import neuroevo as ne

# A point is read from spike counts, so whatever makes them finer helps: many ticks, and a reset that keeps the rest.
TUNED = {
    "generations": 2000,
    "network": {"hidden": (64,), "ticks": 16, "gain": 2.0, "readout_tau": 30.0, "readout_gain": 40.0},
    "strategy": {
        "name": "open_es",
        "sigma": 0.1,
        "sigma_decay": 0.2,
        "learning_rate": 0.05,
        "learning_rate_decay": 0.02,
        "weight_decay": 0.0,
    },
}


def region(x: float, y: float) -> int:
    """The class of a point of the disc: 0 and 1 are the two halves, and 2 the dots."""
    left, right = math.hypot(x - 0.25, y - 0.5), math.hypot(x - 0.75, y - 0.5)
    if min(left, right) < 0.1:
        return 2
    return int(left <= 0.25 or (y > 0.5 and right > 0.25))


def sample(count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Points (x, y, 1 - x, 1 - y) and their classes. The published splits fix the generator and the order of draws."""
    rng = np.random.RandomState(seed)
    points, labels = np.empty((count, 4)), np.empty(count, int)
    for i in range(count):
        labels[i] = rng.randint(3)
        while True:
            x, y = rng.rand(2).tolist()
            if math.hypot(x - 0.5, y - 0.5) <= 0.5 and region(x, y) == labels[i]:
                break
        points[i] = x, y, 1 - x, 1 - y
    return points, labels


def as_spikes(points: np.ndarray, bins: int) -> np.ndarray:
    """One spike for each input, the later the larger it is, and then half as long again for the network to answer.

    1 - x and 1 - y have their bins half a bin apart from those of x and y. Otherwise they would say nothing new.
    """
    times = np.floor(points * bins + [0, 0, 0.5, 0.5])
    return times[:, None, :] == np.arange(bins + bins // 2)[:, None]


def yinyang(*, batch: int = 128, bins: int | None = None) -> ne.Task:
    """Classify the points of the yin-yang symbol into its two halves and its dots.

    Args:
        batch: examples that each candidate sees in a generation.
        bins: give each input as the time of one spike, in this many steps.
    """
    if bins is not None and not 2 <= bins <= 10_000:
        raise ne.UsageError(f"task.bins must be from 2 to 10,000, but is {bins}.")

    def split(count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
        points, labels = sample(count, seed)
        return points if bins is None else as_spikes(points, bins), labels

    return ne.classification(
        train=split(5000, seed=42),
        validation=split(1000, seed=41),
        test=split(1000, seed=40),
        batch=batch,
        noise=0.0,
        calibrate=False,  # its jitter from batch to batch would blur the fine boundaries
        defaults=TUNED if bins is None else None,
    )
