"""What a run is to find besides one champion: a front over objectives, or a repertoire over descriptors."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from neuroevo.base.errors import UsageError
from neuroevo.search import pareto

SCORE = "score"
SIGNS = {"min": -1, "max": 1}
COSTS = {  # each with its direction
    "synapses": -1,
    "footprint": -1,
    "dense_operations": -1,
    "connection_sparsity": 1,
    "effective_acs": -1,
    "effective_macs": -1,
    "synaptic_operations": -1,
    "firing_rate": -1,
    "activation_sparsity": 1,
}
MOST_OBJECTIVES = 6  # the hypervolume takes ten times as long with each further one
Named = Mapping[str, Any]  # for each name, an array `[N]` of NumPy's or of JAX's


class Objective(NamedTuple):
    name: str
    sign: int  # 1 if more is better, and -1 if less is
    worst: float | None = None  # where the hypervolume is measured from


class Descriptor(NamedTuple):
    name: str
    low: float
    high: float
    cells: int


class Goals(NamedTuple):
    """At most one of the two has entries."""

    objectives: tuple[Objective, ...] = ()
    descriptors: tuple[Descriptor, ...] = ()

    @classmethod
    def parse(cls, objectives: Sequence[str] | None, descriptors: Sequence[str] | None) -> "Goals":
        goals = cls(tuple(map(_objective, objectives or ())), tuple(map(_descriptor, descriptors or ())))
        names = [axis.name for axis in goals.axes]
        if goals.objectives and goals.descriptors:
            raise UsageError("give --objectives for a Pareto front or --descriptors for a repertoire, but not both.")
        if goals.objectives and not 2 <= len(names) <= MOST_OBJECTIVES:
            raise UsageError(
                f"--objectives takes 2 to {MOST_OBJECTIVES} names, as in: score min:firing_rate. It has {len(names)}."
            )
        if twice := [name for name in names if names.count(name) > 1]:
            raise UsageError(f"{twice[0]!r} is named twice among the objectives or descriptors. Remove one.")
        return goals

    def __bool__(self) -> bool:
        return bool(self.axes)

    @property
    def axes(self) -> tuple[Objective | Descriptor, ...]:
        return (*self.objectives, *self.descriptors)

    @property
    def names(self) -> tuple[str, ...]:
        """The figures that each member has: those of the axes, and the score."""
        return tuple(dict.fromkeys([*(axis.name for axis in self.axes), SCORE]))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.cells for axis in self.descriptors)

    @property
    def cells(self) -> int:
        return math.prod(self.shape)

    def gains(self, values: Named) -> Any:
        """`[N, objectives]`, with the signs that make more better. A repertoire's one objective is the score."""
        columns = [axis.sign * values[axis.name] for axis in self.objectives or [Objective(SCORE, 1)]]
        return columns[0].__array_namespace__().stack(columns, axis=1)

    def cell(self, values: Named) -> Any:
        """For each row the number of its cell, with the last descriptor counting fastest. The outer cells are open."""
        number: Any = 0
        for name, low, high, cells in self.descriptors:
            place = (values[name] - low) * (cells / (high - low))
            number = number * cells + place.clip(0, cells - 1).astype(np.int32)
        return number


def _objective(text: str) -> Objective:
    prefix, _, rest = text.partition(":")
    rest = rest if prefix in SIGNS else text
    name, _, last = rest.rpartition(":")
    worst = _number(last) if name else None
    name = rest if worst is None else name
    if not name or last in SIGNS or name.startswith("-"):
        raise UsageError(f"objectives are NAME, or min:NAME where less is better. {text!r} is not.")
    return Objective(name, SIGNS.get(prefix) or COSTS.get(name, 1), worst)


def _descriptor(text: str) -> Descriptor:
    name, *words = text.rsplit(":", 3)
    low, high, cells = map(_number, words) if len(words) == 3 else (None, None, None)
    if not name or low is None or high is None or cells is None or low >= high or cells < 1 or cells % 1:
        raise UsageError(
            f"descriptors are NAME:LOW:HIGH:CELLS, with LOW under HIGH and a whole number of cells, as in "
            f"firing_rate:0:0.3:20. {text!r} is not."
        )
    return Descriptor(name, low, high, int(cells))


def _number(word: str) -> float | None:
    try:
        return float(word) if math.isfinite(float(word)) else None
    except ValueError:
        return None


class Columns(dict[str, Array]):
    """What a generation measured, by name, as `[P]` arrays in the order of the fitness. A failure may have left NaN."""

    def __init__(self, values: Mapping[str, Array], goals: Goals) -> None:
        super().__init__(values)
        self._goals = goals

    @property
    def sound(self) -> Array:
        """Which candidates have a finite score, and finite objectives or descriptors."""
        return jnp.isfinite(jnp.stack([self[name] for name in self._goals.names])).all(0)

    @property
    def objectives(self) -> Array:
        """`[P, objectives]`, where more is better. A candidate that is not sound is the worst in each."""
        if not self._goals.objectives:
            raise UsageError("this strategy searches for a Pareto front. Give it two or more --objectives.")
        gains, sound = self._goals.gains(self), self.sound[:, None]
        worst = jnp.where(sound.any(), jnp.where(sound, gains, jnp.inf).min(0), 0.0)
        return jnp.where(sound, gains, worst - 1e-3 * jnp.abs(worst) - 1e-20)

    @property
    def ranking(self) -> Array:
        """The candidates' indices in NSGA-II's order: front by front, and in each the least crowded first."""
        return pareto.ranking(self.objectives)

    @property
    def cell(self) -> Array:
        """The number of each candidate's cell. For one that is not sound, it is the number of cells."""
        if not self._goals.descriptors:
            raise UsageError("this strategy fills a repertoire. Give it one or more --descriptors.")
        return jnp.where(self.sound, self._goals.cell(self), self._goals.cells)
