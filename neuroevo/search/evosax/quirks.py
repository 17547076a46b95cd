"""Where evosax's algorithms differ from one another, or from their papers. Each difference is evened out here."""

import dataclasses
import inspect
import math
from typing import Any

import jax
import jax.numpy as jnp
import optax
from evosax import algorithms as ea
from evosax.algorithms.distribution_based.sv.base import SV_ES
from evosax.algorithms.population_based.base import PopulationBasedAlgorithm
from evosax.core.fitness_shaping import identity_fitness_shaping_fn, weights_fitness_shaping_fn
from jax import Array

from neuroevo.base.errors import UsageError, check_count, unknown
from neuroevo.search.evosax import shaping
from neuroevo.search.strategy import Schedule

OPTIMIZERS = {"adam": optax.adam, "sgd": optax.sgd}
SMALLEST = 4  # below this, rank weights and their learning rates are zero or undefined
UNROLLED = (ea.PersistentES, ea.NoiseReuseES)  # `ask` and `tell` share a count, so neither can be skipped
RAW_GRADIENT = (ea.ARS, ea.ASEBO, ea.ESMC, ea.GuidedES, *UNROLLED)
PAIRED = (*RAW_GRADIENT, ea.CR_FM_NES, ea.Open_ES, ea.PGPE)
AROUND_ZERO = (ea.RandomSearch, ea.DiffusionEvolution)  # they take no start, so they search offsets from it
SUCCESS_RULE = (ea.MR15_GA, ea.Rm_ES)  # a plateau or noise reads as failure, and would take sigma to zero


def arguments(algorithm: type) -> dict[str, inspect.Parameter]:
    """The constructor's named arguments, with those that `**kwargs` hands on to a base class."""
    found: dict[str, inspect.Parameter] = {}
    for base in (base for base in algorithm.__mro__ if "__init__" in vars(base)):
        own = list(inspect.signature(vars(base)["__init__"]).parameters.values())[1:]
        found = {p.name: p for p in own if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)} | found
        if not any(p.kind is p.VAR_KEYWORD for p in own):
            break
    return found


def default_optimizer(algorithm: type) -> tuple[str, float]:
    """Recombination and natural gradients have a step size of 1. Plain gradients need Adam."""
    natural = issubclass(algorithm, ea.xNES | ea.SimpleES | ea.DiscoveredES)
    return ("sgd", 1.0) if natural else ("adam", 0.05)


def groups(algorithm: type, settings: dict[str, Any]) -> int:
    """How many searches share the population."""
    return settings.get("num_populations", 2) if issubclass(algorithm, SV_ES) else 1


def check_population(algorithm: type, population: int, paired: bool, settings: dict[str, Any]) -> None:
    for name in ("num_populations", "num_groups", "num_diff", "subspace_dims", "num_latent_dims", "m"):
        if settings.get(name) is not None:
            check_count(f"strategy.{name}", settings[name])
    count = groups(algorithm, settings)
    check_count("strategy.population", population, low=SMALLEST * count, high=2**24)
    paired = paired or issubclass(algorithm, PAIRED) or settings.get("use_antithetic_sampling", False)
    step, spare, rule = 2 if paired else 1, 0, "even, as candidates come in mirrored pairs"
    if count > 1:
        step *= count
        rule = f"a multiple of {step}, to be shared out among {count} populations"
    elif issubclass(algorithm, ea.GESMR_GA):
        step, spare = settings.get("num_groups", 1), 1
        rule = f"one more than a multiple of strategy.num_groups ({step})"
    if (population - spare) % step:
        raise UsageError(f"strategy.population must be {rule}. Try {population + (spare - population) % step}.")


def std_unit(algorithm: type, size: int) -> float:
    """The algorithm's `std` for a deviation of 1 in each gene."""
    if issubclass(algorithm, ea.ASEBO | ea.GuidedES):
        return math.sqrt(size)  # theirs is the length of the whole mutation
    return 0.05 if issubclass(algorithm, ea.iAMaLGaM_Full) else 1.0  # theirs is a floor under the covariance


def build(
    algorithm: type, size: int, population: int, sigma: Schedule, settings: dict[str, Any], *, average_ties: bool
) -> tuple[Any, Any]:
    """The algorithm on flat vectors, and its `Params`. They hold no tracers, even if this is called under jit."""
    with jax.ensure_compile_time_eval():
        es, settings = _construct(algorithm, size, population, sigma, settings)
    if es.fitness_shaping_fn is weights_fitness_shaping_fn:
        es.fitness_shaping_fn = shaping.shared_weights if average_ties else shaping.drawn_weights
    elif es.fitness_shaping_fn is identity_fitness_shaping_fn and isinstance(es, (*RAW_GRADIENT, ea.CMAAnchoredLES)):
        es.fitness_shaping_fn = shaping.unit_range if isinstance(es, RAW_GRADIENT) else shaping.nudged

    def params() -> Any:
        usual, start = es.default_params, sigma(0)
        fields = [field.name for field in dataclasses.fields(usual)]
        for name in settings:
            if name not in fields:
                raise unknown(f"setting of {algorithm.__name__}:", name, [*fields, *arguments(algorithm)])
        mended = {name: start for name in ("std_init", "sigma") if name in fields} | _mended_params(es, usual, start)
        return usual.replace(**mended | settings)

    try:  # one compilation, instead of one for each of up to a hundred operations
        return es, jax.device_get(jax.jit(params).lower().compile()())
    except jax.errors.JAXTypeError:  # LM_MA_ES takes a shape from an array
        with jax.ensure_compile_time_eval():
            return es, jax.device_get(params())


def _construct(algorithm: type, size: int, population: int, sigma: Schedule, settings: dict[str, Any]) -> Any:
    """The algorithm, and the settings that are left for its `Params`."""
    count, unit, start = groups(algorithm, settings), std_unit(algorithm, size), float(sigma(0))
    known, settings = arguments(algorithm), dict(settings)
    ours = {
        "num_populations": count,
        "sigma": start,
        "std_schedule": lambda generation: unit * sigma(generation),
        "sampling_fn": lambda key: start * jax.random.normal(key, (size,)),
    }
    given = {name: value for name, value in ours.items() if name in known}
    given |= {name: settings.pop(name) for name in known if name in settings}
    try:
        es = (_RankSuccess if algorithm is ea.Rm_ES else algorithm)(
            population_size=population // count, solution=jnp.zeros(size, jnp.float32), **given
        )
    except AssertionError as error:
        raise UsageError(f"{algorithm.__name__} refuses its settings. {error}".strip()) from None
    if "elite_ratio" in settings:
        es.elite_ratio = settings.pop("elite_ratio")
    return es, settings


def _mended_params(es: Any, params: Any, sigma: Array) -> dict[str, Any]:
    if isinstance(es, SUCCESS_RULE):
        return {"std_min": sigma / 5}
    if isinstance(es, ea.GradientlessDescent):
        return {"radius_max": sigma, "radius_min": sigma / 200}
    if isinstance(es, ea.DiffusionEvolution):
        return {"scale_factor": sigma}
    if isinstance(es, ea.SV_CMA_ES):  # its repulsion assumes a sigma of 1, and would drown a smaller one
        return {"kernel_std": sigma, "alpha": sigma**2}
    if isinstance(es, ea.PSO):  # Clerc and Kennedy's constriction; with evosax's, a swarm's variance diverges
        return {"inertia_coeff": 0.7298, "cognitive_coeff": 1.4962, "social_coeff": 1.4962}
    if isinstance(es, ea.LM_MA_ES):  # its rates pass 1, and then give NaN, where the population exceeds the genome
        return {"c_c": jnp.minimum(params.c_c, 1.0)}
    if isinstance(es, ea.CR_FM_NES):  # exp(alpha |z|) overflows float32 from populations of about 900
        return {"alpha_dist": jnp.minimum(params.alpha_dist, 75 / (math.sqrt(es.num_dims) + 5))}
    return {}


def start(es: Any, params: Any, key: Array, genes: Array, sigma: Array) -> Any:
    """The first state, for a search around `genes` with the deviation `sigma`."""
    if isinstance(es, PopulationBasedAlgorithm):
        noise = jax.random.normal(key, (es.population_size, es.num_dims))
        founders = genes + sigma * (noise - noise.mean(0))
        return es.init(jax.random.fold_in(key, 1), founders, jnp.zeros(es.population_size), params)
    state = es.init(key, jnp.tile(genes, (es.num_populations, 1)) if isinstance(es, SV_ES) else genes, params)
    if isinstance(es, ea.xNES) and hasattr(state, "B"):  # it would apply sigma twice
        return state.replace(B=state.B / params.std_init)
    return state.replace(C=state.C * sigma**2) if isinstance(es, ea.iAMaLGaM_Full) else state


def loss(es: Any, state: Any, fitness: Array) -> Array:
    """evosax minimises."""
    if isinstance(es, ea.DifferentialEvolution | ea.PSO):  # were trials that only tie accepted, they would fly apart
        return jnp.where(-fitness == getattr(state, "fitness_best", state.fitness), jnp.inf, -fitness)
    return -fitness


def centre(es: Any, state: Any, leader: Array) -> Array:
    """The mean; of the leading search if there are several; or that of a population's better quarter."""
    if not isinstance(es, PopulationBasedAlgorithm):
        return state.mean[leader] if isinstance(es, SV_ES) else state.mean
    members, losses = state.population, state.fitness
    if isinstance(es, ea.PSO):
        members, losses = state.population_best, state.fitness_best
    chosen = losses <= jnp.sort(losses)[max(1, len(losses) // 4)]
    return jnp.dot(chosen / chosen.sum(), members, precision="highest")


def deviation(es: Any, state: Any) -> Array | None:
    """The mean step size that the search has now, if it keeps one."""
    if not hasattr(state, "std") or isinstance(es, ea.iAMaLGaM_Full | ea.DiffusionEvolution):
        return None
    return jnp.mean(state.std) / std_unit(type(es), es.num_dims)


def level(state: Any) -> Array:
    return jnp.mean(getattr(state, "std", 1.0), dtype=jnp.float32)


def rescaled(state: Any, factor: Array) -> Any:
    """The state with its step sizes multiplied."""
    return state.replace(**{name: factor * getattr(state, name) for name in ("std", "sigma") if hasattr(state, name)})


def scratch(state: Any) -> list[str]:
    """The fields in which `ask` leaves a row for each candidate, and which nothing reads after `tell`."""
    return [name for name in ("y", "z") if hasattr(state, name) and type(state).__module__.startswith("evosax.")]


class _RankSuccess(ea.Rm_ES):
    """evosax feeds Rm-ES's success rule with rank weights, which never improve, so sigma can only fall."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings | {"fitness_shaping_fn": identity_fitness_shaping_fn})

    def _tell(self, key: Array, population: Array, fitness: Array, state: Any, params: Any) -> Any:
        weights = shaping.drawn_weights(population, fitness, state, params)
        by_fitness, by_weights = (ea.Rm_ES._tell(self, key, population, x, state, params) for x in (fitness, weights))
        rule = ("std", "cumulative_rank_rate", "fitness_elites_sorted")
        return by_weights.replace(**{name: getattr(by_fitness, name) for name in rule})
