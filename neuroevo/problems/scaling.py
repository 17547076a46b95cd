"""The settings of evolution that follow the number of parameters. Whatever a task or a user sets lies above them."""

import math
from typing import NamedTuple

SCALED = ("open_es", "low_rank_es")
POPULATION, SIGMA, LEARNING_RATE = 128, 0.4, 0.2  # the defaults of those two
MOST_DOUBLINGS = 2  # of the population
REACH = 2.2  # the least step size times the root of the generations: a short run must still get somewhere


class Hints(NamedTuple):
    """What a kind of task knows about its search, beside the network's size."""

    small: float = 8192  # parameters, up to which the strategies' own defaults hold
    weight_decay: float | None = None  # for a small network, under any strategy that decays by default
    shrinkage: float = 0.006  # for a large one: the weight decay times the step size
    step: float = 1.0  # the share of the usual sigma and step size that suits it
    least_decay: float = 0.0  # under the two `SCALED` strategies alone: times another's step size, it may be huge


UNSCALED = Hints(small=math.inf)


class Scale(NamedTuple):
    """Of a run whose other settings are resolved."""

    parameters: int
    generations: int
    hints: Hints

    @property
    def size(self) -> float:
        return self.parameters / self.hints.small


def strategy_for(scale: Scale) -> str:
    """Low-rank noise costs a fraction of full noise where matrices are large."""
    return "low_rank_es" if scale.size > 2 else "open_es"


def settings_for(strategy: str, scale: Scale) -> dict[str, float]:
    """The strategy may lack some of these settings.

    The error of an estimated gradient grows with the number of parameters. More candidates lower it, and smaller steps
    average it over more generations.
    """
    hints = scale.hints
    settings = {} if hints.weight_decay is None else {"weight_decay": hints.weight_decay}
    if strategy not in SCALED:
        return settings
    usual = hints.step * LEARNING_RATE
    settings |= {"sigma": hints.step * SIGMA, "learning_rate": usual}
    if hints.least_decay:
        settings["weight_decay"] = hints.least_decay
    if scale.size <= 1:
        return settings
    doublings = min(int(math.log(scale.size, 4)), MOST_DOUBLINGS)
    learning_rate = min(usual, max(usual / scale.size, REACH / math.sqrt(scale.generations)))
    weight_decay = hints.step * hints.shrinkage / learning_rate  # it wipes out the noise that earlier steps left behind
    return settings | {
        "population": POPULATION * 2**doublings,
        "learning_rate": float(f"{learning_rate:.2g}"),
        "weight_decay": max(float(f"{weight_decay:.2g}"), hints.least_decay),
    }
