"""Searches on small landscapes and on a tiny network, for the tests of strategies."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

import neuroevo as ne

GENOME = {"layer0.bias": np.float32([0.4, -0.5, 1]), "layer0.input": np.float32([[0.5, -1, 0.3], [1, 0.2, -0.7]])}
SIGMA, GENERATIONS = 0.2, 40
START = np.concatenate([x.ravel() for x in GENOME.values()])
TARGET = START + np.float32([1, -1, 1, -1, 1, 1, -1, 1, -1]) / 2
TINY = ne.Network(hidden=(4,), ticks=1)


class Trace(NamedTuple):
    state: object
    spread: np.ndarray  # of the candidates, by generation
    centre: np.ndarray
    metrics: dict


def searcher(strategy, steepness=1):
    """`run(landscape)`, for a sphere, whole ties, and ties of all but a few that are worse or better."""

    @jax.jit
    def step(generation, state, landscape):
        ask_key, tell_key, luck = jax.random.split(jax.random.fold_in(jax.random.key(0), generation), 3)
        members, state = strategy.ask(ask_key, state)
        x = candidates(strategy, state, members)
        few = jax.random.uniform(luck, (len(x),)) < 0.1
        fitness = jnp.stack(
            [-steepness * ((x - TARGET[None]) ** 2).sum(1), jnp.full(len(x), 3.0), 3.0 - few, 3.0 + few]
        )
        state = strategy.tell(tell_key, state, members, fitness[landscape])
        return state, (x.std(0).mean(), flat(strategy.mean(state)), strategy.metrics(state) if strategy.metrics else {})

    first = jax.jit(strategy.init)(jax.random.key(1), GENOME)

    def run(landscape, state=first, generations=range(GENERATIONS)):
        rows = []
        for generation in generations:
            state, row = step(generation, state, ["sphere", "tied", "few worse", "few better"].index(landscape))
            rows.append(jax.device_get(row))
        return Trace(state, *jax.tree.map(lambda *x: np.array(x), *rows))

    return first, run, step


def error(trace):
    return ((trace.centre[-1] - TARGET) ** 2).sum()


def reaching(broken=False):
    """A readout of 1 is best. If `broken`, candidates that read out below zero score NaN or infinity."""

    def fitness(net, key):
        y = net(jnp.linspace(-2, 2, 6).reshape(3, 2)).readout.mean()
        return jnp.where(broken & (y < 0), jnp.where(y < -0.02, jnp.inf, jnp.nan), -((y - 1) ** 2))

    return ne.Task(fitness, inputs=2, outputs=1)


def history(evolution, generations, seed=0):
    state, rows = evolution.init(jax.random.key(seed)), []
    for generation in range(generations):
        state, row = evolution.step(jax.random.key(generation), state)
        rows.append(jax.device_get(row))
    return state, jax.tree.map(lambda *x: np.array(x), *rows)


def candidates(strategy, state, members):
    """The population as `[P, genes]`, in the order in which `tell` takes its fitness."""

    def one(member, *sign):
        genome = strategy.decode(state, member, *sign) if strategy.decode else member
        return flat(genome)

    if not strategy.mirrored:
        return jax.vmap(one)(members)
    both = jax.vmap(jax.vmap(one, (0, None)), (None, 0))(members, jnp.float32([1, -1]))
    return both.reshape(-1, both.shape[-1])


def flat(genome):
    dense = {name: x.base + x.left @ x.right if isinstance(x, ne.LowRank) else x for name, x in genome.items()}
    return ravel_pytree(dense)[0]
