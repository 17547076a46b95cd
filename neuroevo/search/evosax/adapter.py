"""Turns an evosax class into a `Strategy`, and its settings into the arguments of a function that makes one."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from evosax import algorithms as ea
from evosax.algorithms.base import EvolutionaryAlgorithm
from evosax.algorithms.distribution_based.sv.base import SV_ES
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Jaxpr, jaxprs_in_params

from neuroevo.base import devices
from neuroevo.base.errors import UsageError, check_choice, check_number, unknown
from neuroevo.base.settings import REQUIRED, Setting
from neuroevo.search.evosax import quirks, separable
from neuroevo.search.evosax.quirks import (
    AdapterState,
    Algorithm,
    Candidates,
    EvosaxParams,
    EvosaxState,
    Settings,
    Setup,
    select,
    with_dtypes_of,
)
from neuroevo.search.strategy import Genome, Layout, Schedule, Strategy, schedule, tunable

# What each makes of a gradient, before the step size.
OPTIMIZERS: dict[str, Callable[[], optax.GradientTransformation]] = {"adam": optax.scale_by_adam, "sgd": optax.identity}


@dataclass(frozen=True, eq=False)
class Built:
    """An algorithm for genomes of one size. It holds no tracers, even if it was built under jit."""

    setup: Setup
    es: Algorithm
    fixed_params: EvosaxParams  # with evosax's defaults where a field follows from sigma

    def params(self) -> EvosaxParams:
        """Step sizes enter while a program is traced, so that runs that differ in them can share it."""
        derived = quirks.params_from_sigma(self.es, self.fixed_params, self.setup.sigma(0))
        derived = {name: value for name, value in derived.items() if name not in self.setup.settings}
        if "std_lr" in self.setup.settings and hasattr(self.fixed_params, "std_lr"):  # sigma's own step size
            derived["std_lr"] = tunable(self.setup.settings["std_lr"])
        return self.fixed_params.replace(**derived)


def _build(setup: Setup, size: int) -> Built:
    """The algorithm on flat vectors of `size` genes."""
    with jax.enable_x64(False):
        with jax.ensure_compile_time_eval():
            es = _construct(setup, size)
        es.fitness_shaping_fn = quirks.fair_shaping(es, share_ties=setup.separable)
        taken = {*quirks.arguments(setup.algorithm), "elite_ratio"}
        fields = {name: value for name, value in setup.settings.items() if name not in taken}
        return Built(setup, es, _params(es, setup.algorithm, fields))


def _construct(setup: Setup, size: int) -> Algorithm:
    algorithm = setup.algorithm
    searches, unit = quirks.searches(algorithm, setup.settings), quirks.std_unit(algorithm, size)
    first_sigma = float(setup.sigma(0))
    offered = {
        "num_populations": searches,
        "sigma": first_sigma,
        "std_schedule": lambda generation: unit * setup.sigma(generation),
        "sampling_fn": lambda key: first_sigma * jax.random.normal(key, (size,)),
    }
    if setup.optimizer:
        offered["optimizer"] = _optimizer(setup.optimizer, setup)
    known = quirks.arguments(algorithm)
    given = {name: value for name, value in {**offered, **setup.settings}.items() if name in known}
    try:
        es = quirks.mended_class(algorithm)(
            population_size=setup.population // searches, solution=jnp.zeros(size, jnp.float32), **given
        )
    except AssertionError as error:
        raise UsageError(f"{algorithm.__name__} refuses its settings. {error}".strip()) from None
    if "elite_ratio" in setup.settings and "elite_ratio" not in known:
        es.elite_ratio = setup.settings["elite_ratio"]
    return es


def _optimizer(name: str, setup: Setup) -> optax.GradientTransformation:
    """At the first generation's step size. `_tell` applies the schedule."""

    def descend(direction: Array, _: Array | None) -> Array:
        return -setup.learning_rate(0) * direction

    return optax.chain(OPTIMIZERS[name](), optax.stateless_with_tree_map(descend))


def _params(es: Algorithm, algorithm: type, given: Settings) -> EvosaxParams:
    def compute() -> EvosaxParams:
        defaults = es.default_params
        fields = [field.name for field in dataclasses.fields(defaults)]
        for name in given:
            if name not in fields:
                raise unknown(f"setting of {algorithm.__name__}:", name, [*fields, *quirks.arguments(algorithm)])
        return defaults.replace(**{**quirks.mended_params(es, defaults), **given})

    try:  # one compilation, instead of one for each of up to a hundred operations
        return jax.device_get(jax.jit(compute).lower().compile()())
    except jax.errors.JAXTypeError:  # LM_MA_ES takes a shape from an array
        with jax.ensure_compile_time_eval():
            return jax.device_get(compute())


def _first_state(built: Built, key: Array, layout: Layout, genes: Array) -> AdapterState:
    """A search around `genes`, `[n]`."""
    origin = None
    if isinstance(built.es, quirks.AROUND_ZERO):
        origin, genes = genes, jnp.zeros_like(genes)
    # evosax's own jit would keep the numbers of sigma's schedule to itself, and each sigma would need a compilation.
    with jax.disable_jit(built.setup.separable):
        inner = quirks.init(built.es, built.params(), key, genes, built.setup.sigma(0))
    inner = quirks.without_noise(inner)
    if built.setup.separable:
        inner = inner.replace(best_solution=None)  # no candidate is ever stored
    inner = jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), inner)  # weak types cost a compilation
    return AdapterState(layout, inner, jnp.int32(0), origin, quirks.mean_step_size(inner), jnp.int32(0))


def _ask(built: Built, key: Array, state: AdapterState) -> tuple[Candidates | Array, AdapterState]:
    if built.setup.separable:
        return jax.random.split(key, built.setup.population // 2), state
    vectors, inner = built.es.ask(key, state.evosax, built.params())
    if quirks.keeps_population(built.setup.algorithm):
        # evosax wants the first population scored beforehand. Here the first generation does that.
        unscored = state.evosax.population, state.evosax
        vectors, inner = select(state.generation == 0, unscored, (vectors, inner))
    noise = {name: getattr(inner, name) for name in quirks.noise_fields(inner)}
    inner = with_dtypes_of(state.evosax, quirks.without_noise(inner))
    return Candidates(vectors, noise), state._replace(evosax=inner)


def _decode(state: AdapterState, member: Candidates) -> Genome:
    return _genome(state, member.vectors)


def decode_pair(state: AdapterState, key: Array, sign: Array) -> Genome:
    return separable.decode(state.layout, state.evosax, key, sign)


def _genome(state: AdapterState, vector: Array) -> Genome:
    """The genome that one of evosax's vectors, `[n]`, stands for."""
    return state.layout.unflatten(vector if state.origin is None else state.origin + vector)


def _tell(built: Built, key: Array, state: AdapterState, members: Candidates | Array, fitness: Array) -> AdapterState:
    """The next state, given each candidate's `fitness`, `[P]`. Higher is better."""
    setup, old, generation = built.setup, state.evosax, state.generation
    keeps_population = quirks.keeps_population(setup.algorithm)

    new = _update_by_evosax(built, key, old, members, quirks.losses(built.es, old, fitness))
    if not keeps_population:
        new = _schedule_the_mean(setup, generation, old, new)
    skipped = _says_nothing(built, fitness)
    new = select(skipped, old, new)
    if keeps_population:
        new = select(generation == 0, _score_first_population(built, key, members, fitness), new)
    if hasattr(new, "std") and "std_schedule" in quirks.arguments(setup.algorithm):
        new = _keep_sigma_on_schedule(built, generation, new, skipped)
    elif hasattr(new, "std"):
        new = _scale_adapted_sigma(setup, state, new, fitness)

    new = with_dtypes_of(old, new.replace(generation_counter=old.generation_counter + 1))
    return state._replace(
        evosax=new, generation=generation + 1, level=quirks.mean_step_size(new), leader=_best_search(setup, fitness)
    )


def _update_by_evosax(
    built: Built, key: Array, old: EvosaxState, members: Candidates | Array, losses: Array
) -> EvosaxState:
    if not isinstance(members, Candidates):
        return separable.tell(built.es, built.params(), key, members, losses, old)
    new, _ = built.es.tell(key, members.vectors, losses, old.replace(**members.noise), built.params())
    new = quirks.without_noise(new)
    if isinstance(built.es, SV_ES):  # each of its searches has a best solution of its own
        return new
    # evosax picks the best candidate by index, which sends the whole population to every device. A product does not.
    best = jnp.dot(jax.nn.one_hot(losses.argmin(), len(losses)), members.vectors, precision="highest")
    return new.replace(best_solution=jnp.where(losses.min() < old.best_fitness, best, old.best_solution))


def _schedule_the_mean(setup: Setup, generation: Array, old: EvosaxState, new: EvosaxState) -> EvosaxState:
    """Takes the scheduled share of the mean's step, and decays the mean as AdamW does."""
    rate = share = setup.learning_rate(generation)
    if setup.optimizer:  # it has applied the first generation's step size already
        share = rate / setup.learning_rate(0)
    step = new.mean - old.mean
    return new.replace(mean=new.mean + (share - 1) * step - rate * setup.weight_decay * old.mean)


def _says_nothing(built: Built, fitness: Array) -> Array:
    """Whether all candidates tie, as silent networks do. Such a generation must not move or shrink the search."""
    if isinstance(built.es, quirks.UNSKIPPABLE):
        return jnp.bool_(False)
    return (fitness == fitness[0]).all()


def _score_first_population(built: Built, key: Array, members: Candidates | Array, fitness: Array) -> EvosaxState:
    """The state that evosax would have begun with, had the first population's fitness been known."""
    assert isinstance(members, Candidates)
    return quirks.without_noise(built.es.init(key, members.vectors, -fitness, built.params()))


def _keep_sigma_on_schedule(built: Built, generation: Array, new: EvosaxState, skipped: Array) -> EvosaxState:
    """evosax follows the schedule by itself, except in a skipped generation and in SV_Open_ES."""
    due = quirks.std_unit(built.setup.algorithm, built.es.num_dims) * built.setup.sigma(generation)
    return new.replace(std=jnp.where(skipped | isinstance(built.es, SV_ES), due, new.std))


def _scale_adapted_sigma(setup: Setup, state: AdapterState, new: EvosaxState, fitness: Array) -> EvosaxState:
    """Multiplies an adapted sigma by the schedule, and holds its mean while most candidates tie.

    Ranks among ties are random. Adaptation takes them for failure or success, and sigma would collapse or explode.
    """
    half = len(fitness) // 2
    most_tie = (fitness == jnp.sort(fitness)[half]).sum() > half  # a value that most share is the median
    undo_adaptation = jnp.where(most_tie, state.level / jnp.maximum(quirks.mean_step_size(new), 1e-30), 1.0)
    scheduled = setup.sigma(state.generation + 1) / setup.sigma(state.generation)
    return quirks.scale_step_sizes(new, undo_adaptation * scheduled)


def _best_search(setup: Setup, fitness: Array) -> Array:
    """Of the searches that share the population, the one with the highest mean fitness."""
    by_search = fitness.reshape(quirks.searches(setup.algorithm, setup.settings), -1)
    return by_search.mean(1).argmax().astype(jnp.int32)


STATES, TEMPORARIES = 2, 3  # the state before and after; arrays as large as the largest that live at once


def _check_memory(name: str, generation: Callable[[Array], AdapterState], size: int, population: int) -> None:
    """`generation(key)` makes a first state and updates it, for a genome of `size` parameters."""
    traced = jax.make_jaxpr(generation)(jax.ShapeDtypeStruct((2,), "uint32"))

    def bytes_on_a_device(array: ShapedArray) -> float:
        """The devices share an array that has a row for each candidate."""
        return _bytes(array) / (len(devices.local()) if array.shape[:1] == (population,) else 1)

    largest = max(_arrays(traced.jaxpr), key=bytes_on_a_device)
    state_bytes = sum(_bytes(array) for array in traced.out_avals if isinstance(array, ShapedArray))
    needed = STATES * state_bytes + TEMPORARIES * bytes_on_a_device(largest)
    if largest.shape.count(size) > 1:
        mend = "Use --strategy sep_cma_es or cr_fm_nes, or lower network.hidden."
    else:
        mend = "Use --strategy pgpe or open_es, or lower strategy.population or network.hidden."
    sides = " x ".join(f"{side:,}" for side in largest.shape)
    devices.require_memory(needed, f"{name} on {size:,} parameters", f"It makes an array of {sides}. {mend}")


def _bytes(array: ShapedArray) -> int:
    return math.prod(array.shape) * array.dtype.itemsize


def _arrays(jaxpr: Jaxpr) -> Iterator[ShapedArray]:
    for equation in jaxpr.eqns:
        yield from (variable.aval for variable in equation.outvars if isinstance(variable.aval, ShapedArray))
        for inner in jaxprs_in_params(equation.params):
            yield from _arrays(inner)


OWN = "own."  # marks a setting as the class's own, which may be named like an argument of `from_evosax`

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def from_evosax(
    algorithm: type,
    /,
    *,
    population: int = 128,
    sigma: float | Schedule = 0.2,
    learning_rate: float | Schedule | None = None,
    optimizer: str | None = None,
    weight_decay: float = 0.0,
    separable: bool = False,
    **settings: Any,
) -> Strategy:
    """The strategy that runs an evosax class, or a subclass of one, on flat genomes.

    Args:
        algorithm: the class.
        population: candidates in a generation.
        sigma: each gene's deviation at the start. A schedule scales a sigma that the algorithm adapts.
        learning_rate: the optimiser's step size; without an optimiser, the share of the mean's step that is taken.
        optimizer: adam or sgd, where the algorithm takes one.
        weight_decay: the mean's pull towards zero, as in AdamW.
        separable: the algorithm samples `mean ± std * z`, and its `_tell` treats each gene on its own. Its noise is
            then drawn again from keys, and its candidates are never stored.
        settings: arguments of its constructor, fields of its `Params`, and `elite_ratio`.
    """
    if not (isinstance(algorithm, type) and issubclass(algorithm, EvolutionaryAlgorithm)):
        raise UsageError(f"from_evosax takes a class of evosax's, such as evosax.algorithms.SNES, not {algorithm!r}.")
    settings = {name.removeprefix(OWN): value for name, value in settings.items()}
    quirks.check_population(algorithm, population, separable, settings)
    check_number("strategy.weight_decay", weight_decay)
    check_number("strategy.elite_ratio", settings.get("elite_ratio", 1), high=1, strict=True)
    if quirks.keeps_population(algorithm) and (learning_rate is not None or weight_decay):
        raise UsageError(f"{algorithm.__name__} has no mean to step, so it takes no learning_rate or weight_decay.")

    default_rate = 1.0
    if "optimizer" in quirks.arguments(algorithm):
        default_optimizer, default_rate = quirks.default_optimizer(algorithm)
        optimizer = optimizer or default_optimizer
        check_choice("strategy.optimizer", optimizer, OPTIMIZERS)
    elif optimizer is not None:
        raise UsageError(f"{algorithm.__name__} takes no optimizer.")

    setup = Setup(
        algorithm=algorithm,
        population=population,
        sigma=_as_schedule("sigma", sigma),
        learning_rate=_as_schedule("learning_rate", default_rate if learning_rate is None else learning_rate),
        optimizer=optimizer,
        weight_decay=weight_decay,
        separable=separable,
        settings=settings,
    )
    return _strategy(setup, logs_rate=optimizer is not None or learning_rate is not None)


def _strategy(setup: Setup, logs_rate: bool) -> Strategy:
    """evosax's object needs the genome's size, so it is built on first use, and once for each layout."""

    @functools.cache
    def built(layout: Layout) -> Built:
        return _build(setup, layout.size)

    @functools.cache
    def check_memory(layout: Layout) -> None:
        def generation(words: Array) -> AdapterState:
            key = jax.random.wrap_key_data(words)
            state = _first_state(built(layout), key, layout, jnp.zeros(layout.size))
            members, state = ask(key, state)
            return tell(key, state, members, jnp.zeros(setup.population))

        _check_memory(setup.algorithm.__name__, generation, layout.size, setup.population)

    @_in_32_bits
    def init(key: Array, genome: Genome) -> AdapterState:
        layout = Layout.of(genome)
        check_memory(layout)
        return _first_state(built(layout), key, layout, layout.flatten(genome).astype(jnp.float32))

    @_in_32_bits
    def ask(key: Array, state: AdapterState) -> tuple[Candidates | Array, AdapterState]:
        return _ask(built(state.layout), key, state)

    @_in_32_bits
    def tell(key: Array, state: AdapterState, members: Candidates | Array, fitness: Array) -> AdapterState:
        return _tell(built(state.layout), key, state, members, jnp.asarray(fitness, jnp.float32))

    @_in_32_bits
    def mean(state: AdapterState) -> Genome:
        return _genome(state, quirks.centre(built(state.layout).es, state.evosax, state.leader))

    @_in_32_bits
    def metrics(state: AdapterState) -> dict[str, Array]:
        found = {}
        if logs_rate:
            found["learning_rate"] = setup.learning_rate(state.generation - 1)
        if (sigma := quirks.reported_sigma(built(state.layout).es, state.evosax)) is not None:
            found["sigma"] = sigma
        return found

    decode = decode_pair if setup.separable else _decode
    return Strategy(init, ask, tell, mean, decode=decode, mirrored=setup.separable, metrics=metrics)


def _as_schedule(name: str, value: float | Schedule) -> Schedule:
    given = value if callable(value) else schedule(value, 1.0, 1, name=name)
    return lambda generation: jnp.asarray(given(generation), jnp.float32)


def _in_32_bits(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """evosax states no dtypes. Under JAX_ENABLE_X64 its state would be a mix, and would fit no stored checkpoint."""

    @functools.wraps(function)
    def narrowed(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        with jax.enable_x64(False):
            return function(*arguments, **keywords)

    return narrowed


POPULATION, SIGMA, HORIZON = 128, 0.2, 1000
# Set from `population`, `sigma` and `horizon`; and a path, which evosax would unpickle.
HIDDEN = {"population_size", "std_init", "radius_max", "scale_factor", "num_generations", "params_path"}
# The type of a setting, by its annotation, which may be a string.
NUMBERS: dict[object, type] = {bool: bool, int: int, int | None: int, float: float}
NUMBERS |= {"bool": bool, "int": int, "float": float}


def registry() -> dict[str, type]:
    return {name.lower(): algorithm for name, algorithm in ea.algorithms.items()}


@functools.cache
def factory(algorithm: type) -> Callable[..., Strategy]:
    """A function like those in strategies/: its arguments are the settings, and its docstring explains them."""
    known, shared = quirks.arguments(algorithm), _shared(algorithm)
    settings = shared | {name: own for name, own in _own(algorithm).items() if name not in {*HIDDEN, *shared}}

    def make(**given: Any) -> Strategy:
        chosen = {name: setting.default for name, setting in settings.items()} | given
        chosen = {name: value for name, value in chosen.items() if value is not None}
        for name, value in chosen.items():
            if isinstance(value, float):
                check_number(f"strategy.{name}", value, low=-np.inf)
        horizon = chosen.pop("horizon", HORIZON)
        chosen = {name if name in shared else OWN + name: value for name, value in chosen.items()}
        for name in ("sigma", "learning_rate"):
            if f"{name}_decay" in shared:
                chosen[name] = schedule(chosen[name], chosen.pop(f"{name}_decay"), horizon, name=name)
        if "num_generations" in known:
            chosen["num_generations"] = horizon + 1
        return from_evosax(algorithm, **chosen)

    parameters = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=setting.default, annotation=setting.kind)
        for name, setting in settings.items()
    ]
    make.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    summary = (algorithm.__doc__ or algorithm.__name__).strip().partition("\n")[0]
    make.__doc__ = "\n".join([summary, "", "Args:", *(f"    {name}: {s.help}" for name, s in settings.items())])
    return make


def _shared(algorithm: type) -> dict[str, Setting]:
    """The settings that are ours, and mean the same for every algorithm that has them."""
    known = quirks.arguments(algorithm)
    found = {
        "population": Setting(int, POPULATION, "candidates in a generation."),
        "sigma": Setting(float, SIGMA, "the deviation of mutations at the start."),
    }
    if "std_schedule" in known:
        found["sigma_decay"] = Setting(float, 1.0, "the share of sigma that is left at the horizon.")
    # A subclass with a learning_rate of its own keeps that name.
    if "optimizer" in known and "learning_rate" not in known and not quirks.keeps_population(algorithm):
        optimizer, rate = quirks.default_optimizer(algorithm)
        found |= {
            "optimizer": Setting(Literal["adam", "sgd"], optimizer, "what turns the gradient into a step."),
            "learning_rate": Setting(float, rate, "the optimiser's step size at the start."),
            "learning_rate_decay": Setting(float, 1.0, "the share of the step size that is left at the horizon."),
            "weight_decay": Setting(float, 0.0, "the pull towards zero, as in AdamW."),
        }
    if {"std_schedule", "optimizer", "num_generations"} & set(known):
        found["horizon"] = Setting(int, HORIZON, "the generations that the schedules span (those of the run).")
    return found


def _own(algorithm: type) -> dict[str, Setting]:
    """The plain numbers among the constructor's arguments and the `Params`. None leaves a default as it is."""
    found: dict[str, Setting] = {}
    for name, parameter in quirks.arguments(algorithm).items():
        kind = NUMBERS.get(parameter.annotation)
        default = quirks.searches(algorithm, {}) if name == "num_populations" else parameter.default
        if name not in HIDDEN and (kind or type(default) in (*NUMBERS, str)):
            found[name] = Setting(kind or type(default), default, "an argument of the algorithm's constructor.")
    if any(setting.default is REQUIRED for setting in found.values()):
        return found  # there is no instance to ask for its Params
    constant = schedule(SIGMA, 1.0, 1)
    setup = Setup(algorithm=algorithm, population=POPULATION, sigma=constant, learning_rate=constant, settings={})
    sample = _build(setup, size=8)
    es, params = sample.es, sample.fixed_params
    if es.elite_ratio < 1 and not isinstance(es, ea.CMA_ES | ea.CR_FM_NES | ea.MR15_GA):  # these fix or ignore it
        found["elite_ratio"] = Setting(float, es.elite_ratio, "the share of the population that is selected.")
    for field in dataclasses.fields(params):
        value = getattr(params, field.name)
        if isinstance(value, int | float | np.ndarray | np.generic) and np.ndim(value) == 0:
            found.setdefault(field.name, Setting(NUMBERS.get(field.type, float), None, "a field of its Params."))
    return found
