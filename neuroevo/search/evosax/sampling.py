"""The adapter's `init`, `ask` and `decode`: from a genome to evosax's state, and from that state to candidates."""

import jax
import jax.numpy as jnp
from jax import Array

from neuroevo.search.evosax import quirks, separable
from neuroevo.search.evosax.building import Built
from neuroevo.search.evosax.records import AdapterState, Candidates, select, with_dtypes_of
from neuroevo.search.flat import Layout
from neuroevo.search.strategy import Genome


def first_state(built: Built, key: Array, layout: Layout, genes: Array) -> AdapterState:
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


def ask(built: Built, key: Array, state: AdapterState) -> tuple[Candidates | Array, AdapterState]:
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


def decode(state: AdapterState, member: Candidates) -> Genome:
    return genome(state, member.vectors)


def decode_pair(state: AdapterState, key: Array, sign: Array) -> Genome:
    return separable.decode(state.layout, state.evosax, key, sign)


def genome(state: AdapterState, vector: Array) -> Genome:
    """The genome that one of evosax's vectors, `[n]`, stands for."""
    return state.layout.unflatten(vector if state.origin is None else state.origin + vector)
