"""The adapter's `tell`: evosax's own update, then one small step for each thing that it lacks."""

import jax
import jax.numpy as jnp
from evosax.algorithms.distribution_based.sv.base import SV_ES
from jax import Array

from neuroevo.search.evosax import quirks, separable
from neuroevo.search.evosax.building import Built
from neuroevo.search.evosax.records import AdapterState, Candidates, EvosaxState, Setup, select, with_dtypes_of


def tell(built: Built, key: Array, state: AdapterState, members: Candidates | Array, fitness: Array) -> AdapterState:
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
