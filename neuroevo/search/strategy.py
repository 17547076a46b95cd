"""A strategy: a record of pure functions over genomes. Also genomes as flat vectors, for strategies that need them."""

import inspect
import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from neuroevo.base.errors import check_count, check_number
from neuroevo.base.settings import Origin
from neuroevo.kernels.layer import LowRank

Genome = dict[str, Any]  # parameter names to arrays of unit scale; `decode` may give `LowRank` for a matrix
SearchState = Any  # a strategy's own pytree of arrays
Population = Any  # a pytree with a leading axis of members; without that axis, one member
Schedule = Callable[[Any], Array]  # from the number of finished generations to a value


@dataclass(frozen=True, eq=False)
class Strategy:
    """A search that maximises fitness. Its state is any pytree of arrays.

    Args:
        init: `init(key, genome) -> state`, from a fresh network's genome.
        ask: `ask(key, state) -> (population, state)`; the population is a pytree with a leading axis.
        tell: `tell(key, state, population, fitness) -> state`. Fitness is `[P]`, always finite.
            With one more argument, `columns`, it also gets all else that was measured of each candidate, by name.
        mean: `mean(state) -> genome`: the search's centre, which is validated and may become the champion.
        decode: `decode(state, member) -> genome`, where members are not genomes themselves, such as random keys.
            It runs on the device that evaluates the member, a chunk at a time.
        mirrored: each member stands for two candidates. `decode` gets a sign, +1.0 or -1.0, as a third argument,
            and `tell` gets the fitness of all the plus candidates, then that of all the minus candidates.
        metrics: `metrics(state) -> {"name": scalar}`, for the logs.
        members: `members(state) -> genomes`, with a leading axis: what it offers for a front or a repertoire.
    """

    init: Callable[[Array, Genome], SearchState]
    ask: Callable[[Array, SearchState], tuple[Population, SearchState]]
    tell: Callable[..., SearchState]
    mean: Callable[[SearchState], Genome]
    _: KW_ONLY
    decode: Callable[..., Genome] | None = None
    mirrored: bool = False
    metrics: Callable[[SearchState], Mapping[str, Array]] | None = None
    members: Callable[[SearchState], Genome] | None = None
    _origin: Origin | None = field(default=None, init=False, repr=False)  # `dataclasses.replace` drops it


def takes_columns(strategy: Strategy) -> bool:
    return "columns" in inspect.signature(strategy.tell).parameters


def store(table: Genome, rows: Array, strategy: Strategy, state: SearchState, population: Population) -> Genome:
    """`table`, a stack of genomes, with candidate i in `rows[i]`. Those with a row beyond its end are left out.

    Few candidates are kept, so each is made again in turn, and no population x parameters array exists.
    """
    is_kept, members = rows < len(jax.tree.leaves(table)[0]), len(jax.tree.leaves(population)[0])
    (kept,) = jnp.nonzero(is_kept, size=len(rows))

    def put(turn: Array, table: Genome) -> Genome:
        index = kept[turn]
        genome = jax.tree.map(lambda x: x[index % members], population)
        if strategy.decode:
            sign = [jnp.where(index < members, np.float32(1), np.float32(-1))] if strategy.mirrored else []
            genome = strategy.decode(state, genome, *sign)
        whole = {
            name: jnp.asarray(x.base) + x.left @ x.right if isinstance(x, LowRank) else x for name, x in genome.items()
        }
        return {name: table[name].at[rows[index]].set(whole[name].astype(table[name].dtype)) for name in table}

    return jax.lax.fori_loop(np.int32(0), is_kept.sum(dtype=jnp.int32), put, table)


def copies(tree: Any, count: int) -> Any:
    """Each array of the tree, so many times along a new leading axis."""
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (count, *jnp.shape(x))), tree)


def around(inner: Strategy, **parts: Any) -> Strategy:
    """A strategy whose candidates are those of `inner`. Its state is a NamedTuple, with inner's state in `current`."""

    def ask(key: Array, state: SearchState) -> tuple[Population, SearchState]:
        population, current = inner.ask(key, state.current)
        return population, state._replace(current=current)

    def of_current(function: Callable[..., Any] | None) -> Any:
        return function and (lambda state, *rest: function(state.current, *rest))

    passed_on = {name: of_current(getattr(inner, name)) for name in ("mean", "decode", "metrics")}
    return Strategy(ask=ask, mirrored=inner.mirrored, **passed_on, **parts)


def tunable(value: float) -> Array:
    """`value` as a float32 scalar that a run passes to its compiled program, so that another needs no compilation."""
    return jnp.asarray(np.full(1, value, np.float32))[0]  # JAX writes a plain number into the program, but no array


def schedule(start: float, decay: float, horizon: int, *, name: str = "schedule") -> Schedule:
    """Half a cosine wave from `start` to `start * decay` at generation `horizon`. That last value then holds."""
    check_number(f"strategy.{name}", start, strict=True)
    check_number(f"strategy.{name}_decay", decay, strict=True)
    check_count("strategy.horizon", horizon)

    def value(generation: Any) -> Array:
        share = generation * tunable(float(np.float32(1) / np.float32(horizon)))
        wave = (1 + jnp.cos(jnp.pi * jnp.minimum(share, 1))) / 2
        return (tunable(start) * (tunable(decay) + tunable(1 - decay) * wave)).astype(jnp.float32)

    return value


@jax.tree_util.register_static
@dataclass(frozen=True)
class Layout:
    """Where each parameter lies in the vector. It holds no arrays, so it can sit in a strategy's state."""

    shapes: tuple[tuple[str, tuple[int, ...]], ...]

    @classmethod
    def of(cls, genome: Genome) -> "Layout":
        return cls(tuple((name, genome[name].shape) for name in sorted(genome)))

    @property
    def size(self) -> int:
        return sum(math.prod(shape) for _, shape in self.shapes)

    def places(self) -> list[tuple[str, tuple[int, ...], int]]:
        """Each parameter's name, shape and start."""
        starts = itertools.accumulate((math.prod(shape) for _, shape in self.shapes), initial=0)
        return [(name, shape, start) for (name, shape), start in zip(self.shapes, starts, strict=False)]

    def flatten(self, genome: Genome) -> Array:
        return jnp.concatenate([genome[name].ravel() for name, _ in self.shapes])

    def unflatten(self, vector: Array) -> Genome:
        return {name: vector[start : start + math.prod(shape)].reshape(shape) for name, shape, start in self.places()}
