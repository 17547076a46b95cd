"""Whether a back end gives each candidate the fitness that `xla` gives it, for each kind of kernel."""

import dataclasses
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import neuroevo as ne
from neuroevo.bench import timing, workloads
from neuroevo.bench.workloads import Workload

# A threshold amplifies rounding, so a rare candidate differs on a sound kernel too, and more do the longer they run.
CANDIDATES, STEPS = 32, 16
TOLERANCE = 0.02  # of the deviation of fitness among candidates
ROUNDING = 1e-6  # what is allowed where candidates hardly differ
ENOUGH = 0.9  # the share of candidates that must agree


class Parity(NamedTuple):
    backend: str
    agreement: float  # the share of candidates within TOLERANCE
    firing_rate: float
    reference_firing_rate: float

    @property
    def sound(self) -> bool:
        return self.agreement >= ENOUGH


def _analog(shape: Workload) -> ne.Task:
    x = np.random.default_rng(0).normal(size=(4 * shape.outputs + shape.batch, shape.steps, shape.inputs))
    return ne.classification(train=(x.astype(np.float32), np.arange(len(x)) % shape.outputs), batch=shape.batch)


def _early_ends(shape: Workload) -> ne.Task:
    """Noisy pushes, until the cart is too fast."""

    def reset(key: Array) -> tuple[Array, Array]:
        world = workloads.hanging(key)
        return world, workloads.sense(world)

    def step(key: Array, world: Array, action: Array) -> tuple[Array, Array, Array, Array]:
        world, _ = workloads.swing(world, action[0] + 0.3 * jax.random.normal(key))
        return world, workloads.sense(world), 1 + world[1], jnp.abs(world[1]) > 0.5

    return ne.control(reset, step, actions=ne.Continuous(1), steps=shape.steps, episodes=shape.batch)


def _single_steps(shape: Workload) -> ne.Task:
    """A loop of the user's own, which launches the layer's kernel once a step."""

    def fitness(net: Any, key: Array) -> tuple[Array, dict[str, Any]]:
        def sequence(x: Array) -> tuple[Any, Array]:
            return jax.lax.scan(net.step, net.reset(), x)

        state, readout = jax.vmap(sequence)(jax.random.normal(key, (shape.batch, shape.steps, shape.inputs)))
        return readout.mean(), {"activity": state.activity}

    return ne.Task(fitness, inputs=shape.inputs, outputs=shape.outputs)


class Kind(NamedTuple):
    """A kind of kernel, and the settings that lead to it."""

    workload: str  # whose shapes it takes
    task: Callable[[Workload], ne.Task] = workloads.task
    strategy: str = "open_es"
    network: Mapping[str, Any] = MappingProxyType({"precision": "float32"})


INT8 = {"precision": "int8"}
KINDS = {  # The report takes them in this order. Integer weights are the default for most networks.
    "int8": Kind("spikes-128", network=INT8),
    "episodes-int8-early-ends": Kind("control-256", _early_ends, network=INT8),
    "low-rank-int8": Kind("spikes-700", strategy="low_rank_es", network=INT8),
    "episodes": Kind("control-64"),
    "spikes": Kind("spikes-128"),
    "low-rank": Kind("spikes-700", strategy="low_rank_es"),
    "analog": Kind("spikes-128", _analog),
    "bfloat16": Kind("spikes-700", network={"precision": "bfloat16"}),
    "single-steps": Kind("control-64", _single_steps),
    "episodes-low-rank": Kind("control-256", strategy="low_rank_es"),
    "wide-layers": Kind("spikes-128", network={"hidden": (300, 100), "neuron": "alif", "recurrence": ("full", "self")}),
}


def check(kind: Kind, shape: Workload, backend: str) -> Parity:
    """One generation of a few short-lived candidates on `backend` and on `xla`, from the same state and key."""
    shape = shape._replace(population=min(shape.population, CANDIDATES), steps=min(shape.steps, STEPS))
    task, network = kind.task(shape), dataclasses.replace(workloads.network(shape), **kind.network)
    search = _reporting_fitness(ne.strategy(kind.strategy, population=shape.population), shape.population)
    init, reference_step = ne.evolution(task, network, search, backend="xla")
    _, step = ne.evolution(task, network, search, backend=backend)
    workloads.warn_if_stepwise(task, network, backend)
    key, state = jax.random.key(1), init(jax.random.key(0))
    expected, got = (jax.device_get(generation(key, state)[1]) for generation in (reference_step, step))

    reference, own = (np.array([info[f"fitness{i}"] for i in range(shape.population)]) for info in (expected, got))
    agreement = np.isclose(own, reference, rtol=ROUNDING, atol=ROUNDING + TOLERANCE * reference.std()).mean()
    if got["non_finite"] != expected["non_finite"]:  # `tell` is given a finite value in their place
        agreement = 0.0
    return Parity(timing.label(backend), float(agreement), float(got["firing_rate"]), float(expected["firing_rate"]))


class _Reporting(NamedTuple):
    search: Any
    fitness: Array


def _reporting_fitness(strategy: ne.Strategy, population: int) -> ne.Strategy:
    """A strategy with the same candidates, which learns nothing and has each one's fitness among its metrics."""
    decode = strategy.decode

    def ask(key: Array, state: _Reporting) -> tuple[Any, _Reporting]:
        members, search = strategy.ask(key, state.search)
        return members, _Reporting(search, state.fitness)

    return ne.Strategy(
        init=lambda key, genome: _Reporting(strategy.init(key, genome), jnp.zeros(population, jnp.float32)),
        ask=ask,
        tell=lambda key, state, members, fitness: _Reporting(state.search, fitness),
        mean=lambda state: strategy.mean(state.search),
        decode=None if decode is None else lambda state, *member: decode(state.search, *member),
        mirrored=strategy.mirrored,
        metrics=lambda state: {f"fitness{i}": state.fitness[i] for i in range(population)},
    )
