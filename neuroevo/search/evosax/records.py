"""What the parts of the adapter hand to each other.

Shapes: P candidates, n genes. evosax minimises, so its "fitness" is called a loss here.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from neuroevo.search.flat import Layout
from neuroevo.search.strategy import Schedule

# Each of evosax's algorithms has attributes of its own, and its own two records.
Algorithm: TypeAlias = Any
EvosaxState: TypeAlias = Any
EvosaxParams: TypeAlias = Any
Settings = Mapping[str, Any]  # arguments of an algorithm's constructor, fields of its Params, and `elite_ratio`
Tree = TypeVar("Tree")


@dataclass(frozen=True, eq=False, kw_only=True)
class Setup:
    """The arguments of `from_evosax`, checked and complete."""

    algorithm: type
    population: int
    sigma: Schedule
    learning_rate: Schedule
    optimizer: str | None = None  # None where the algorithm takes none
    weight_decay: float = 0.0
    separable: bool = False
    settings: Settings


class AdapterState(NamedTuple):
    """The strategy's state. The names of its fields are keys in released checkpoints.

    Attributes:
        layout: where each parameter lies in evosax's flat vectors.
        evosax: the algorithm's own state.
        generation: how many generations are finished.
        origin: `[n]`, added to the vectors of an algorithm that can only search around zero.
        level: the mean step size after the last `tell`. Some algorithms change theirs in `ask` already.
        leader: where several searches share the population, the one whose last generation did best.
    """

    layout: Layout
    evosax: EvosaxState
    generation: Array
    origin: Array | None
    level: Array
    leader: Array


class Candidates(NamedTuple):
    """A population, unless the algorithm is separable. Then it is one random key for each mirrored pair."""

    vectors: Array  # [P, n]
    noise: dict[str, Array]  # what `ask` leaves in evosax's state for `tell`. Here it stays out of checkpoints


def select(condition: Array, if_true: Tree, if_false: Tree) -> Tree:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def with_dtypes_of(model: Tree, tree: Tree) -> Tree:
    """evosax's leaves change type between calls, which would cost a second compilation."""
    return jax.tree.map(lambda like, x: jnp.asarray(x, like.dtype), model, tree)
