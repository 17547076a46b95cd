"""Wang et al. 2023, "Evolving connectivity for recurrent spiking neural networks" (arXiv 2305.17650).

Each synapse is one bit, and the search is over the probabilities of the bits. The first half of a layer excites and
the second inhibits. Inputs come as [x, -x], and a bias as the inputs [1, -1], so each of these has two synapses.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

import neuroevo as ne

Genome = dict[str, Array]
MARGIN = 0.001  # no bit becomes certain


class State(NamedTuple):
    p: Genome  # [synapses of a weight, ...its shape]
    fixed: Genome  # time constants and thresholds, which are no synapses
    adam: optax.OptState
    generation: Array


def signs(name: str, shape: tuple[int, ...]) -> Array:
    """What each synapse of a weight adds to it, in the shape of its probabilities."""
    if name == "layer0.input" or name.endswith("bias"):
        return jnp.stack([jnp.ones(shape), -jnp.ones(shape)], dtype=jnp.float32)
    excites = jnp.indices(shape)[0] < shape[0] / 2
    return jnp.where(excites, 1.0, -1.0).astype(jnp.float32)[None]


def draw(p: Genome, key: Array) -> Genome:
    """The bits of the candidate that `key` stands for."""
    bits, start = {}, 0
    for name, chance in sorted(p.items()):
        bits[name] = ne.normal(key, chance.shape, start=start) < jax.scipy.special.ndtri(chance)
        start += chance.size
    return bits


def check_dense(genome: Genome) -> None:
    """The genes of a sparse matrix are a list, which does not tell whose synapses they are."""
    for name, genes in genome.items():
        layer, _, part = name.partition(".")
        neurons = genome[f"{layer}.input"].shape[1:] if f"{layer}.input" in genome else None
        if part in ("input", "recurrent", "weight") and genes.ndim == 1 and genes.shape != neurons:
            raise ne.UsageError("connectivity chooses the synapses itself. Leave out network.density and network.mask.")


def connectivity(
    *,
    population: int = 256,
    learning_rate: float = 0.05,
    learning_rate_decay: float = 0.3,
    gain: float = 1.5,
    horizon: int = 1000,
) -> ne.Strategy:
    """Evolving Connectivity: networks of one-bit synapses under Dale's law.

    Args:
        population: candidates in a generation.
        learning_rate: Adam's step size on the probabilities at the start.
        learning_rate_decay: the share of the step size that is left at the horizon.
        gain: the weight of a synapse, in deviations of a fresh network's weights.
        horizon: the generations that the cosine schedule spans (those of the run).
    """
    if not 2 <= population <= 2**24:
        raise ne.UsageError(f"strategy.population must be from 2 to {2**24:,}, but is {population}.")
    if not 0 < gain < math.inf:
        raise ne.UsageError(f"strategy.gain must be a finite number above 0, but is {gain}.")
    rate = ne.schedule(learning_rate, learning_rate_decay, horizon, name="learning_rate")
    adam = optax.adam(rate)

    def weights(bits: Genome) -> Genome:
        return {name: gain * (signs(name, x.shape[1:]) * x).sum(0) for name, x in bits.items()}

    def init(key: Array, genome: Genome) -> State:
        check_dense(genome)
        synaptic = [name for name in genome if name.partition(".")[2] in ("input", "recurrent", "weight", "bias")]
        if not synaptic:
            raise ne.UsageError("connectivity evolves only synapses. Add weights to network.evolve.")
        bits = {name: signs(name, genome[name].shape) * genome[name][None] > 0 for name in synaptic}
        # Every bit starts at even odds, unless the start (from --init) is a one-bit network already.
        errors = jnp.stack([jnp.abs(x - genome[name]).max() for name, x in weights(bits).items()])
        certainty = jnp.where(errors.max() < 1e-3, 0.45, MARGIN)
        p = {name: (0.5 + jnp.where(x, certainty, -certainty)).astype(jnp.float32) for name, x in bits.items()}
        return State(p, {name: x for name, x in genome.items() if name not in p}, adam.init(p), jnp.int32(0))

    def ask(key: Array, state: State) -> tuple[Array, State]:
        return jax.random.split(key, population), state

    def decode(state: State, key: Array) -> Genome:
        return state.fixed | weights(draw(state.p, key))

    def tell(key: Array, state: State, keys: Array, fitness: Array) -> State:
        def add(total: Genome, chunk: tuple[Array, Array]) -> tuple[Genome, None]:
            bits = jax.vmap(draw, (None, 0))(state.p, chunk[0])
            return {name: x + jnp.tensordot(chunk[1], bits[name].astype(x.dtype), 1) for name, x in total.items()}, None

        def weighted_bits(keys: Array, ranks: Array) -> Genome:
            size, zeros = math.gcd(len(keys), 16), {name: jnp.zeros(p.shape, p.dtype) for name, p in state.p.items()}
            return jax.lax.scan(add, zeros, (keys.reshape(-1, size), ranks.reshape(-1, size)))[0]

        # The gradient is the mean of rank x (bit - p), and centred ranks sum to zero, so p drops out.
        ranks = (jax.scipy.stats.rankdata(-fitness).astype(jnp.float32) - (population + 1) / 2) / (population - 1)
        steps, moments = adam.update(ne.population_sum(weighted_bits, keys, ranks / population), state.adam)
        p = jax.tree.map(lambda p, step: jnp.clip(p + step, MARGIN, 1 - MARGIN), state.p, steps)
        return State(p, state.fixed, moments, state.generation + 1)

    def mean(state: State) -> Genome:
        return state.fixed | weights({name: p > 0.5 for name, p in state.p.items()})

    def metrics(state: State) -> dict[str, Array]:
        p = jnp.concatenate([p.ravel() for p in state.p.values()])
        return {"sigma": gain * jnp.sqrt(p * (1 - p)).mean(), "learning_rate": rate(state.generation - 1)}

    return ne.Strategy(init, ask, tell, mean, decode=decode, metrics=metrics)
