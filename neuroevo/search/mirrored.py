"""OpenAI's ES with a population of keys: noise is drawn where it is used, and never stored or sent.

Its steps equal those of evosax's Open_ES with optax's AdamW. They are written out here because importing those two
would be a fifth of the wait for a default run's first generation.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from neuroevo.base.devices import population_sum
from neuroevo.base.errors import UsageError, check_choice, check_count, check_number
from neuroevo.base.noise import normal, quick_normal
from neuroevo.kernels.layer import LowRank
from neuroevo.search.strategy import Genome, Layout, Schedule, Strategy, tunable

Noise = dict[str, Array | tuple[Array, Array]]  # for each parameter an array, or two factors of one
Sampler = Callable[..., Array]  # like `normal`

NOISES: dict[str, Sampler] = {"quick": quick_normal, "exact": normal}
MAX_RANK = 64
READOUT = ("readout.weight", "readout.bias")
BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8  # Adam's
COMPARED_IN_PAIRS = 1024  # candidates, up to which that ranks them as fast as sorting, and compiles far faster
SUMMED_AT_ONCE = 2**18  # numbers of noise that a CPU draws and sums while they are in its cache


class Moments(NamedTuple):
    count: Array  # type: ignore[assignment]
    mu: Array
    nu: Array


class Counter(NamedTuple):
    count: Array  # type: ignore[assignment]


class Search(NamedTuple):
    """Checkpoints store it under these names, which are those of evosax's and optax's states."""

    generation_counter: Array
    mean: Array
    std: Array
    opt_state: tuple[Moments, None, Counter]  # of Adam, the weight decay, and the step size's schedule


class MirroredState(NamedTuple):
    layout: Layout
    evosax: Search
    average: Array | None = None  # of the recent means


def mirrored_es(
    *,
    population: int,
    sigma: Schedule,
    learning_rate: Schedule,
    weight_decay: float = 0.0,
    rank: int | None = None,
    noise: str = "exact",
    average: float = 0.0,
    retreat: float = 0.0,
) -> Strategy:
    """Open_ES with mirrored pairs and centred ranks.

    Args:
        population: candidates in a generation; even.
        sigma: the noise's deviation, by generation.
        learning_rate: Adam's step size, by generation.
        weight_decay: the pull towards zero, as in AdamW.
        rank: perturb each matrix by a product of two thin factors, which the kernels never multiply out.
        noise: exact for `ne.normal`, or quick for nearly normal values that take a fraction of the time.
        average: the centre that it offers is the mean over about this last share of the generations so far.
        retreat: the share by which the readout shrinks when all candidates are tied.
    """
    check_count("strategy.population", population, low=2, high=2**24)
    if population % 2:
        raise UsageError(
            f"strategy.population must be even, as candidates come in mirrored pairs. Try {population + 1}."
        )
    check_number("strategy.weight_decay", weight_decay)
    if rank is not None:
        check_count("strategy.rank", rank, high=MAX_RANK)
    check_choice("strategy.noise", noise, NOISES)
    check_number("strategy.average", average, high=1)
    check_number("strategy.retreat", retreat, high=1)
    draw = functools.partial(_noise, NOISES[noise], rank)

    def init(key: Array, genome: Genome) -> MirroredState:
        layout = Layout.of(genome)
        with jax.enable_x64(False):  # a schedule states no type, and a checkpoint must fit in either mode
            zero, zeros, std = jnp.int32(0), jnp.zeros(layout.size), sigma(0)
        adam = Moments(zero, zeros, zeros), None, Counter(zero)
        centre = layout.flatten(genome)
        return MirroredState(layout, Search(zero, centre, std, adam), centre if average else None)

    def ask(key: Array, state: MirroredState) -> tuple[Array, MirroredState]:
        return jax.random.split(key, population // 2), state

    def decode(state: MirroredState, key: Array, sign: Array) -> Genome:
        genome, step = state.layout.unflatten(state.evosax.mean), sign * state.evosax.std
        for name, z in draw(state.layout, key).items():
            genome[name] = LowRank(genome[name], z[0], step * z[1]) if isinstance(z, tuple) else genome[name] + step * z
        return genome

    def tell(key: Array, state: MirroredState, keys: Array, fitness: Array) -> MirroredState:
        (layout, old, averaged), fitness = state, jnp.asarray(fitness, jnp.float32)
        weighted_sum = functools.partial(_weighted_noise, functools.partial(draw, layout), layout)
        with jax.enable_x64(False):
            plus, minus = jnp.split(_centred_ranks(-fitness), 2)
            # The update is linear in the noise, so one member that is the weighted sum stands for all.
            member = old.mean + old.std * layout.flatten(population_sum(weighted_sum, keys, plus - minus))
            gradient = jnp.dot(jnp.ones(1), (member[None] - old.mean) / old.std) / (population * old.std)
            step, moments = _adam(gradient, old.opt_state[0])
            if weight_decay:
                step += weight_decay * old.mean
            moved = old.mean + jnp.float32(-1 * learning_rate(old.generation_counter)) * step
            std = sigma(old.generation_counter)
        # A population that is all tied says nothing, and weight decay alone would let the network fall silent.
        stays = _with_smaller_readout(layout, old.mean, 1 - tunable(retreat)) if retreat else old.mean
        centre = jnp.where(fitness.min() == fitness.max(), stays, moved)
        adam = moments, None, Counter(moments.count)
        if averaged is not None:
            averaged += (centre - averaged) / (1 + tunable(average) * old.generation_counter.astype(jnp.float32))
        return MirroredState(layout, Search(old.generation_counter + 1, centre, std, adam), averaged)

    def mean(state: MirroredState) -> Genome:
        return state.layout.unflatten(state.evosax.mean if state.average is None else state.average)

    def metrics(state: MirroredState) -> dict[str, Array]:
        return {"sigma": state.evosax.std, "learning_rate": learning_rate(state.evosax.generation_counter - 1)}

    return Strategy(init, ask, tell, mean, decode=decode, mirrored=True, metrics=metrics)


def _with_smaller_readout(layout: Layout, centre: Array, factor: Array) -> Array:
    """Luck can drive a readout so far that no mutation changes a choice, and the search would stay there for good.

    A smaller one makes the same choices, but mutations can turn them again.
    """
    genome = layout.unflatten(centre)
    return layout.flatten({name: factor * x if name in READOUT else x for name, x in genome.items()})


def _adam(gradient: Array, old: Moments) -> tuple[Array, Moments]:
    """Kingma and Ba's step, for a step size of 1."""
    count = old.count + 1
    mu, nu = (1 - BETA1) * gradient + BETA1 * old.mu, (1 - BETA2) * gradient**2 + BETA2 * old.nu
    return mu / (1 - BETA1**count) / (jnp.sqrt(nu / (1 - BETA2**count)) + EPSILON), Moments(count, mu, nu)


def _centred_ranks(losses: Array) -> Array:
    """From -0.5 for the lowest to 0.5 for the highest. Ties share the mean of their ranks, and NaN is the highest."""
    losses = jnp.where(jnp.isnan(losses), jnp.inf, losses)
    if len(losses) <= COMPARED_IN_PAIRS:
        others = losses[:, None]
        ranks = (((others < losses) * 1.0 + (others <= losses)).sum(0) - 1) / 2
    else:
        ranks = jax.scipy.stats.rankdata(losses) - 1
    return ranks / (len(losses) - 1) - 0.5


def _noise(sample: Sampler, rank: int | None, layout: Layout, key: Array) -> Noise:
    """Unit noise for each parameter; for a matrix, if there is a rank, two factors whose product is."""
    noise: Noise = {}
    start = 0
    for name, shape in layout.shapes:
        if rank and len(shape) == 2 and min(shape) > rank:
            left = sample(key, (shape[0], rank), start=start)
            noise[name] = left, sample(key, (rank, shape[1]), start=start + left.size) / math.sqrt(rank)
        else:
            noise[name] = sample(key, shape, start=start)
        start += sum(part.size for part in jax.tree.leaves(noise[name]))
    return noise


def _weighted_noise(draw: Callable[[Array], Noise], layout: Layout, keys: Array, weights: Array) -> Genome:
    """The sum of each key's noise times its weight, a few keys at a time."""
    each = sum(x.size for x in jax.tree.leaves(jax.eval_shape(draw, keys[0])))
    limit = max(1, SUMMED_AT_ONCE // each) if jax.default_backend() == "cpu" else max(1, 2**28 // each)
    size = next(size for size in range(min(limit, len(keys)), 0, -1) if len(keys) % size == 0)

    def add(total: Genome, chunk: tuple[Array, Array]) -> tuple[Genome, None]:
        keys, w = chunk
        for name, z in jax.vmap(draw)(keys).items():
            if isinstance(z, tuple):
                total[name] += jnp.einsum("pir,prn->in", w[:, None, None] * z[0], z[1], precision="highest")
            else:
                total[name] += w[0] * z[0] if size == 1 else jnp.tensordot(w, z, 1, precision="highest")
        return total, None

    zeros = {name: jnp.zeros(shape, jnp.float32) for name, shape in layout.shapes}
    return jax.lax.scan(add, zeros, (keys.reshape(-1, size), weights.reshape(-1, size)))[0]
