"""Where evosax's algorithms differ from one another, or from their papers. Each difference is evened out here.

Shapes: P candidates, n genes. evosax minimises, so its "fitness" is called a loss here.
"""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from evosax import algorithms as ea
from evosax.algorithms.distribution_based.sv.base import SV_ES
from evosax.algorithms.population_based.base import PopulationBasedAlgorithm
from evosax.core.fitness_shaping import identity_fitness_shaping_fn, weights_fitness_shaping_fn
from jax import Array
from jax.typing import ArrayLike

from neuroevo.base.errors import UsageError, check_count
from neuroevo.search.strategy import Layout, Schedule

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


Shaping = Callable[[Array | None, Array, EvosaxState, EvosaxParams], Array]

# The replacements for evosax's fitness shaping below are fair to ties and indifferent to scale. Each turns losses `[P]`
# into what the algorithm's `_tell` takes, also `[P]`.

# These estimate a gradient from the losses themselves, and not from ranks.
RAW_GRADIENT = (ea.ARS, ea.ASEBO, ea.ESMC, ea.GuidedES, ea.PersistentES, ea.NoiseReuseES)


def fair_shaping(es: Algorithm, *, share_ties: bool) -> Shaping:
    """The shaping to use in place of the algorithm's own. One that a user has chosen stays."""
    own = es.fitness_shaping_fn
    if own is weights_fitness_shaping_fn:
        return shared_weights if share_ties else drawn_weights
    if own is identity_fitness_shaping_fn and isinstance(es, RAW_GRADIENT):
        return unit_range
    if own is identity_fitness_shaping_fn and isinstance(es, ea.CMAAnchoredLES):
        return ties_broken
    return own


def drawn_weights(vectors: Array | None, losses: Array, state: EvosaxState, params: EvosaxParams) -> Array:
    """Weights by rank, with ties in a random order.

    Step-size control compares the weighted step with that of random selection, so shared weights would shrink sigma.
    The order of the index would always prefer the same half of mirrored pairs.
    """
    order = jnp.lexsort((_tie_breakers(losses, state), losses))
    return jnp.zeros_like(losses).at[order].set(params.weights)


def shared_weights(vectors: Array | None, losses: Array, state: EvosaxState, params: EvosaxParams) -> Array:
    """Weights by rank, where tied candidates get the mean of theirs."""
    _, first, end = _tied_ranks(losses)
    sums = jnp.cumulative_sum(jnp.asarray(params.weights), include_initial=True)
    return (sums[end] - sums[first]) / (end - first)


def ties_broken(vectors: Array | None, losses: Array, state: EvosaxState, params: EvosaxParams) -> Array:
    """Raw losses. Tied ones rise at random, by up to a tenth of the gap to the next higher loss."""
    ordered, first, end = _tied_ranks(losses)
    beyond_the_worst = 2 * ordered[-1] - ordered[0]
    gap = jnp.append(ordered, beyond_the_worst)[end] - losses
    return jnp.where(end - first > 1, losses + 0.1 * gap * _tie_breakers(losses, state), losses)


def unit_range(vectors: Array | None, losses: Array, state: EvosaxState, params: EvosaxParams) -> Array:
    """Centred losses that span 1. Raw ones of any offset and scale would round, vanish or overflow in the gradient."""
    offsets = losses / 2 - losses.min() / 2  # halved first, so that the difference cannot overflow
    offsets /= jnp.maximum(offsets.max(), 1e-37)
    return offsets - offsets.mean()


def _tied_ranks(losses: Array) -> tuple[Array, Array, Array]:
    """The sorted losses, and for each candidate the range `first:end` of those that equal its own."""
    ordered = jnp.sort(losses)
    first = jnp.searchsorted(ordered, losses, "left", method="sort")
    end = jnp.searchsorted(ordered, losses, "right", method="sort")
    return ordered, first, end


def _tie_breakers(losses: Array, state: EvosaxState) -> Array:
    """Uniform draws. evosax gives shaping no key, but all that matters is that the candidates do not depend on them."""
    return jax.random.uniform(jax.random.fold_in(jax.random.key(0), state.generation_counter), losses.shape)


SMALLEST_POPULATION = 4  # below this, rank weights and their learning rates are zero or undefined
UNSKIPPABLE = (ea.PersistentES, ea.NoiseReuseES)  # `ask` and `tell` advance one count, so `tell` cannot be left out
MIRRORED = (*RAW_GRADIENT, ea.CR_FM_NES, ea.Open_ES, ea.PGPE)
AROUND_ZERO = (ea.RandomSearch, ea.DiffusionEvolution)  # they take no start, so they search offsets from it
COUNTS = ("num_populations", "num_groups", "num_diff", "subspace_dims", "num_latent_dims", "m")  # settings, from 1


def arguments(algorithm: type) -> dict[str, inspect.Parameter]:
    """The constructor's named arguments, with those that `**kwargs` hands on to a base class."""
    found: dict[str, inspect.Parameter] = {}
    for base in algorithm.__mro__:
        if "__init__" not in vars(base):
            continue
        _self, *own = inspect.signature(vars(base)["__init__"]).parameters.values()
        found = {p.name: p for p in own if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)} | found
        if not any(p.kind is p.VAR_KEYWORD for p in own):
            break
    return found


def keeps_population(algorithm: type) -> bool:
    """Whether its state is a population, as in a genetic algorithm, and not a distribution with a mean."""
    return issubclass(algorithm, PopulationBasedAlgorithm)


def default_optimizer(algorithm: type) -> tuple[str, float]:
    """Its name and step size. Recombination and natural gradients take whole steps; plain gradients need Adam."""
    if issubclass(algorithm, ea.xNES | ea.SimpleES | ea.DiscoveredES):
        return "sgd", 1.0
    return "adam", 0.05


def searches(algorithm: type, settings: Settings) -> int:
    """How many searches share the population."""
    return settings.get("num_populations", 2) if issubclass(algorithm, SV_ES) else 1


def check_population(algorithm: type, population: int, mirrored: bool, settings: Settings) -> None:
    """evosax would fail an assertion, or drop a candidate."""
    for name in COUNTS:
        if settings.get(name) is not None:
            check_count(f"strategy.{name}", settings[name])
    count = searches(algorithm, settings)
    check_count("strategy.population", population, low=SMALLEST_POPULATION * count, high=2**24)
    mirrored = mirrored or issubclass(algorithm, MIRRORED) or settings.get("use_antithetic_sampling", False)
    multiple, remainder = 2 if mirrored else 1, 0
    rule = "even, as candidates come in mirrored pairs"
    if count > 1:
        multiple *= count
        rule = f"a multiple of {multiple}, to be shared out among {count} populations"
    elif issubclass(algorithm, ea.GESMR_GA):
        multiple, remainder = settings.get("num_groups", 1), 1
        rule = f"one more than a multiple of strategy.num_groups ({multiple})"
    if missing := (remainder - population) % multiple:
        raise UsageError(f"strategy.population must be {rule}. Try {population + missing}.")


def std_unit(algorithm: type, size: int) -> float:
    """The algorithm's `std` for a deviation of 1 in each of `size` genes."""
    if issubclass(algorithm, ea.ASEBO | ea.GuidedES):
        return math.sqrt(size)  # their std is the length of the whole mutation
    if issubclass(algorithm, ea.iAMaLGaM_Full):
        return 0.05  # its std is only a floor under the covariance
    return 1.0


def params_from_sigma(es: Algorithm, params: EvosaxParams, sigma: Array) -> dict[str, Array]:
    """The fields of its `Params` that follow from the first generation's sigma."""
    found = {name: sigma for name in ("std_init", "sigma") if hasattr(params, name)}
    if isinstance(es, ea.MR15_GA | ea.Rm_ES):  # their success rules take noise for failure, and would end at zero
        found["std_min"] = sigma / 5
    elif isinstance(es, ea.GradientlessDescent):
        found |= {"radius_max": sigma, "radius_min": sigma / 200}
    elif isinstance(es, ea.DiffusionEvolution):
        found["scale_factor"] = sigma
    elif isinstance(es, ea.SV_CMA_ES):  # its repulsion assumes a sigma of 1, and would drown a smaller one
        found |= {"kernel_std": sigma, "alpha": sigma**2}
    return found


def mended_params(es: Algorithm, params: EvosaxParams) -> dict[str, ArrayLike]:
    """Replacements for the defaults that do not work."""
    if isinstance(es, ea.PSO):  # Clerc and Kennedy's constriction; with evosax's, a swarm's variance diverges
        return {"inertia_coeff": 0.7298, "cognitive_coeff": 1.4962, "social_coeff": 1.4962}
    if isinstance(es, ea.LM_MA_ES):  # its rates pass 1, and then give NaN, where the population exceeds the genome
        return {"c_c": jnp.minimum(params.c_c, 1.0)}
    if isinstance(es, ea.CR_FM_NES):  # exp(alpha |z|) overflows float32 from populations of about 900
        return {"alpha_dist": jnp.minimum(params.alpha_dist, 75 / (math.sqrt(es.num_dims) + 5))}
    return {}


def mended_class(algorithm: type) -> type:
    return _MendedRmES if algorithm is ea.Rm_ES else algorithm


def init(es: Algorithm, params: EvosaxParams, key: Array, genes: Array, sigma: Array) -> EvosaxState:
    """The first state, for a search around `genes`, `[n]`, with the deviation `sigma`."""
    if isinstance(es, PopulationBasedAlgorithm):
        noise = jax.random.normal(key, (es.population_size, es.num_dims))
        population = genes + sigma * (noise - noise.mean(0))
        return es.init(jax.random.fold_in(key, 1), population, jnp.zeros(es.population_size), params)
    if isinstance(es, SV_ES):
        genes = jnp.tile(genes, (es.num_populations, 1))
    state = es.init(key, genes, params)
    if isinstance(es, ea.xNES) and hasattr(state, "B"):  # it would apply sigma twice
        return state.replace(B=state.B / params.std_init)
    if isinstance(es, ea.iAMaLGaM_Full):  # it would start from a unit covariance
        return state.replace(C=state.C * sigma**2)
    return state


def losses(es: Algorithm, state: EvosaxState, fitness: Array) -> Array:
    """What evosax minimises."""
    if isinstance(es, ea.DifferentialEvolution | ea.PSO):
        # They accept a trial that only ties with its member. On a plateau, the members would then fly apart.
        to_beat = getattr(state, "fitness_best", state.fitness)
        return jnp.where(-fitness == to_beat, jnp.inf, -fitness)
    return -fitness


def centre(es: Algorithm, state: EvosaxState, leader: Array) -> Array:
    """`[n]`: the mean; that of the leading search if there are several; or that of a population's better quarter."""
    if isinstance(es, SV_ES):
        return state.mean[leader]
    if not isinstance(es, PopulationBasedAlgorithm):
        return state.mean
    members, loss = state.population, state.fitness
    if isinstance(es, ea.PSO):
        members, loss = state.population_best, state.fitness_best
    chosen = loss <= jnp.sort(loss)[max(1, len(loss) // 4)]
    return jnp.dot(chosen / chosen.sum(), members, precision="highest")


def reported_sigma(es: Algorithm, state: EvosaxState) -> Array | None:
    """The mean deviation of a gene, if the algorithm's `std` tells it."""
    if not hasattr(state, "std") or isinstance(es, ea.iAMaLGaM_Full | ea.DiffusionEvolution):
        return None
    return jnp.mean(state.std) / std_unit(type(es), es.num_dims)


def mean_step_size(state: EvosaxState) -> Array:
    """In the algorithm's own unit, and 1 if it has none."""
    return jnp.mean(getattr(state, "std", 1.0), dtype=jnp.float32)


def scale_step_sizes(state: EvosaxState, factor: Array) -> EvosaxState:
    return state.replace(**{name: factor * getattr(state, name) for name in ("std", "sigma") if hasattr(state, name)})


def noise_fields(state: EvosaxState) -> list[str]:
    """The fields in which `ask` leaves a row for each candidate, and which nothing reads after `tell`."""
    if not type(state).__module__.startswith("evosax."):  # in a user's state, these names may mean anything
        return []
    return [name for name in ("y", "z") if hasattr(state, name)]


def without_noise(state: EvosaxState) -> EvosaxState:
    return state.replace(**dict.fromkeys(noise_fields(state)))


class _MendedRmES(ea.Rm_ES):
    """evosax feeds Rm-ES's success rule with rank weights, which never improve, so sigma can only fall."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings | {"fitness_shaping_fn": identity_fitness_shaping_fn})

    def _tell(self, key: Array, vectors: Array, losses: Array, state: EvosaxState, params: EvosaxParams) -> EvosaxState:
        weights = drawn_weights(vectors, losses, state, params)
        by_losses = super()._tell(key, vectors, losses, state, params)
        by_weights = super()._tell(key, vectors, weights, state, params)
        success_rule = ("std", "cumulative_rank_rate", "fitness_elites_sorted")
        return by_weights.replace(**{name: getattr(by_losses, name) for name in success_rule})
