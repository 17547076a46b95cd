"""Turns an evosax class into a `Strategy`."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from evosax.algorithms.base import EvolutionaryAlgorithm
from jax import Array

from neuroevo.base.errors import UsageError, check_choice, check_number
from neuroevo.search.evosax import building, memory, quirks, sampling, updates
from neuroevo.search.evosax.building import Built
from neuroevo.search.evosax.records import AdapterState, Candidates, Setup
from neuroevo.search.flat import Layout
from neuroevo.search.strategy import Genome, Schedule, Strategy, schedule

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
        check_choice("strategy.optimizer", optimizer, building.OPTIMIZERS)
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
        return building.build(setup, layout.size)

    @functools.cache
    def check_memory(layout: Layout) -> None:
        def generation(words: Array) -> AdapterState:
            key = jax.random.wrap_key_data(words)
            state = sampling.first_state(built(layout), key, layout, jnp.zeros(layout.size))
            members, state = ask(key, state)
            return tell(key, state, members, jnp.zeros(setup.population))

        memory.check(setup.algorithm.__name__, generation, layout.size, setup.population)

    @_in_32_bits
    def init(key: Array, genome: Genome) -> AdapterState:
        layout = Layout.of(genome)
        check_memory(layout)
        return sampling.first_state(built(layout), key, layout, layout.flatten(genome).astype(jnp.float32))

    @_in_32_bits
    def ask(key: Array, state: AdapterState) -> tuple[Candidates | Array, AdapterState]:
        return sampling.ask(built(state.layout), key, state)

    @_in_32_bits
    def tell(key: Array, state: AdapterState, members: Candidates | Array, fitness: Array) -> AdapterState:
        return updates.tell(built(state.layout), key, state, members, jnp.asarray(fitness, jnp.float32))

    @_in_32_bits
    def mean(state: AdapterState) -> Genome:
        return sampling.genome(state, quirks.centre(built(state.layout).es, state.evosax, state.leader))

    @_in_32_bits
    def metrics(state: AdapterState) -> dict[str, Array]:
        found = {}
        if logs_rate:
            found["learning_rate"] = setup.learning_rate(state.generation - 1)
        if (sigma := quirks.reported_sigma(built(state.layout).es, state.evosax)) is not None:
            found["sigma"] = sigma
        return found

    decode = sampling.decode_pair if setup.separable else sampling.decode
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
