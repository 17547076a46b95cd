"""A strategy: a record of pure functions over genomes."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import jax.numpy as jnp
from jax import Array

from neuroevo.base.errors import check_count, check_number
from neuroevo.base.settings import Origin

Genome = dict[str, Any]  # parameter names to arrays of unit scale; `decode` may give `LowRank` for a matrix
Schedule = Callable[[Any], Array]


@dataclass(frozen=True, eq=False)
class Strategy:
    """A search that maximises fitness. Its state is any pytree of arrays.

    Args:
        init: `init(key, genome) -> state`, from a fresh network's genome.
        ask: `ask(key, state) -> (population, state)`; the population is a pytree with a leading axis.
        tell: `tell(key, state, population, fitness) -> state`. Fitness is `[P]`, always finite.
        mean: `mean(state) -> genome`: the search's centre, which is validated and may become the champion.
        decode: `decode(state, member) -> genome`, where members are not genomes themselves, such as random keys.
            It runs on the device that evaluates the member, a chunk at a time.
        mirrored: each member stands for two candidates. `decode` gets a sign, +1.0 or -1.0, as a third argument,
            and `tell` gets the fitness of all the plus candidates, then that of all the minus candidates.
        metrics: `metrics(state) -> {"name": scalar}`, for the logs.
    """

    init: Callable[[Array, Genome], Any]
    ask: Callable[[Array, Any], tuple[Any, Any]]
    tell: Callable[[Array, Any, Any, Array], Any]
    mean: Callable[[Any], Genome]
    _: KW_ONLY
    decode: Callable[..., Genome] | None = None
    mirrored: bool = False
    metrics: Callable[[Any], Mapping[str, Any]] | None = None
    _origin: Origin | None = field(default=None, repr=False)


def schedule(start: float, decay: float, horizon: int, *, name: str = "schedule") -> Schedule:
    """Half a cosine wave from `start` to `start * decay` at generation `horizon`. That last value then holds."""
    check_number(f"strategy.{name}", start, strict=True)
    check_number(f"strategy.{name}_decay", decay, strict=True)
    check_count("strategy.horizon", horizon)

    def value(generation: Any) -> Array:
        wave = (1 + jnp.cos(jnp.pi * jnp.minimum(generation / horizon, 1))) / 2
        return (start * (decay + (1 - decay) * wave)).astype(jnp.float32)

    return value
