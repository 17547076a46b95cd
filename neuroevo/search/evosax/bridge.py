"""Turns an evosax class into a `Strategy`."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from evosax.algorithms.base import EvolutionaryAlgorithm
from evosax.algorithms.distribution_based.sv.base import SV_ES
from evosax.algorithms.population_based.base import PopulationBasedAlgorithm
from jax import Array

from neuroevo.base.errors import UsageError, check_choice, check_number
from neuroevo.search.evosax import memory, quirks
from neuroevo.search.evosax import separable as keyed
from neuroevo.search.flat import Layout
from neuroevo.search.strategy import Genome, Schedule, Strategy, schedule

OWN = "own."  # marks a setting as the class's own, which may be named like an argument of `from_evosax`


class Search(NamedTuple):
    layout: Layout
    evosax: Any
    generation: Array
    origin: Array | None  # what is added to the vectors of an algorithm that searches around zero
    level: Array  # the mean step size after the last `tell`
    leader: Array  # of several searches, the one whose last generation did best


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
    known, bred = quirks.arguments(algorithm), issubclass(algorithm, PopulationBasedAlgorithm)
    if bred and (learning_rate is not None or weight_decay):
        raise UsageError(f"{algorithm.__name__} has no mean to step, so it takes no learning_rate or weight_decay.")
    if optimizer is not None and "optimizer" not in known:
        raise UsageError(f"{algorithm.__name__} takes no optimizer.")
    usual, usual_rate = quirks.default_optimizer(algorithm) if "optimizer" in known else (None, 1.0)
    spread = _as_schedule("sigma", sigma)
    rate = _as_schedule("learning_rate", usual_rate if learning_rate is None else learning_rate)
    if usual:
        check_choice("strategy.optimizer", optimizer or usual, quirks.OPTIMIZERS)

    @functools.cache
    def built(layout: Layout) -> tuple[Any, Any]:
        with jax.ensure_compile_time_eval():
            own = {"optimizer": quirks.OPTIMIZERS[optimizer or usual](float(rate(0)))} if usual else {}
        return quirks.build(algorithm, layout.size, population, spread, own | settings, average_ties=separable)

    @functools.cache
    def check_memory(layout: Layout) -> None:
        def generation(words: Array) -> Search:
            key = jax.random.wrap_key_data(words)
            members, search = ask(key, first(key, layout, jnp.zeros(layout.size, jnp.float32)))
            return tell(key, search, members, jnp.zeros(population, jnp.float32))

        memory.check(algorithm.__name__, generation, layout.size, population)

    def init(key: Array, genome: Genome) -> Search:
        layout = Layout.of(genome)
        check_memory(layout)
        return first(key, layout, layout.flatten(genome))

    def first(key: Array, layout: Layout, genes: Array) -> Search:
        origin = genes if issubclass(algorithm, quirks.AROUND_ZERO) else None
        state = quirks.start(*built(layout), key, genes if origin is None else jnp.zeros_like(genes), spread(0))
        state = state.replace(best_solution=None) if separable else _without_scratch(state)
        strong = jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), state)  # weak types cost a compilation
        return Search(layout, strong, jnp.int32(0), origin, quirks.level(strong), jnp.int32(0))

    def ask(key: Array, search: Search) -> tuple[Any, Search]:
        if separable:
            return jax.random.split(key, population // 2), search
        es, params = built(search.layout)
        vectors, state = es.ask(key, search.evosax, params)
        if bred:  # the first generation scores the founders
            vectors, state = _choose(
                search.generation == 0, (search.evosax.population, search.evosax), (vectors, state)
            )
        # What `ask` notes for each candidate travels with the population, and stays out of checkpoints.
        notes = {name: getattr(state, name) for name in quirks.scratch(state)}
        return (vectors, notes), search._replace(evosax=_like(search.evosax, _without_scratch(state)))

    def decode(search: Search, member: Any, *sign: Array) -> Genome:
        return keyed.decode(search.layout, search.evosax, member, *sign) if separable else _genome(search, member[0])

    def tell(key: Array, search: Search, members: Any, fitness: Array) -> Search:
        (es, params), old, now = built(search.layout), search.evosax, search.generation
        losses = quirks.loss(es, old, fitness)
        if separable:
            new = keyed.tell(es, params, key, members, losses, old)
        else:
            new = _without_scratch(es.tell(key, members[0], losses, old.replace(**members[1]), params)[0])
            if not isinstance(es, SV_ES):  # evosax indexes its record holder, which sends the population to all devices
                best = jnp.dot(jax.nn.one_hot(losses.argmin(), population), members[0], precision="highest")
                new = new.replace(best_solution=jnp.where(losses.min() < old.best_fitness, best, old.best_solution))
        if not bred:
            share = rate(now) / rate(0) if usual else rate(now)  # the optimiser has the first step size built in
            new = new.replace(mean=new.mean + (share - 1) * (new.mean - old.mean) - rate(now) * weight_decay * old.mean)
        # A generation in which all tie says nothing, and must not move or shrink the search.
        tied = (fitness == fitness[0]).all() & (not isinstance(es, quirks.UNROLLED))
        new = _choose(tied, old, new)
        if bred:
            new = _choose(now == 0, _without_scratch(es.init(key, members[0], -fitness, params)), new)
        if "std_schedule" in known and hasattr(new, "std"):  # SV_Open_ES never consults its schedule
            due = quirks.std_unit(algorithm, es.num_dims) * spread(now)
            new = new.replace(std=jnp.where(tied | isinstance(es, SV_ES), due, new.std))
        elif hasattr(new, "std"):
            # Where most tie, adaptation follows chance or reads failure, and would collapse or explode.
            plateau = (fitness == jnp.sort(fitness)[population // 2]).sum() > population // 2
            undone = jnp.where(plateau, search.level / jnp.maximum(quirks.level(new), 1e-30), 1.0)
            new = quirks.rescaled(new, undone * (spread(now + 1) / spread(now)))
        new = _like(old, new.replace(generation_counter=old.generation_counter + 1))
        leader = fitness.reshape(quirks.groups(algorithm, settings), -1).mean(1).argmax().astype(jnp.int32)
        return search._replace(evosax=new, generation=now + 1, level=quirks.level(new), leader=leader)

    def mean(search: Search) -> Genome:
        return _genome(search, quirks.centre(built(search.layout)[0], search.evosax, search.leader))

    def metrics(search: Search) -> dict[str, Array]:
        found = {"learning_rate": rate(search.generation - 1)} if usual or learning_rate is not None else {}
        deviation = quirks.deviation(built(search.layout)[0], search.evosax)
        return found if deviation is None else found | {"sigma": deviation}

    return Strategy(init, ask, tell, mean, decode=decode, mirrored=separable, metrics=metrics)


def _as_schedule(name: str, value: float | Schedule) -> Schedule:
    made = value if callable(value) else schedule(value, 1.0, 1, name=name)
    return lambda generation: jnp.asarray(made(generation), jnp.float32)


def _genome(search: Search, vector: Array) -> Genome:
    return search.layout.unflatten(vector if search.origin is None else search.origin + vector)


def _without_scratch(state: Any) -> Any:
    return state.replace(**dict.fromkeys(quirks.scratch(state)))


def _choose(condition: Array, yes: Any, no: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), yes, no)


def _like(old: Any, new: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.asarray(b, a.dtype), old, new)
