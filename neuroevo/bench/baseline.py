"""The baseline: what a JAX user writes without this toolkit, evosax's Open_ES around vmap(scan) under one jit.

Its products are dense and its episodes run their full length, so its time follows from the shapes alone.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from neuroevo.bench import timing, workloads
from neuroevo.bench.workloads import Workload

Weights = dict[str, Array]
Fitness = Callable[[Weights, Array], Array]


class Neurons(NamedTuple):
    voltage: Array
    spikes: Array


Carry = tuple[Array, Neurons, Array | None]  # the world, the neurons, and what plastic synapses have learnt


def _tick(weights: Weights, neurons: Neurons, current: Array) -> Neurons:
    voltage = 0.9 * neurons.voltage + current + neurons.spikes @ weights["recurrent"]
    spikes = (voltage > 1).astype(jnp.float32)
    return Neurons(voltage * (1 - spikes), spikes)


def _hebb(weights: Weights, learnt: Array, rates: Array) -> Array:
    pre, post = rates[:, None], rates
    change = (weights["a"] * post + weights["b"]) * pre + (weights["c"] * post + weights["d"])
    return jnp.clip(0.99 * learnt + 0.5 * change, -4, 4)


def _control(shape: Workload) -> Fitness:
    def episode(weights: Weights, key: Array) -> Array:
        def step(carry: Carry, _: None) -> tuple[Carry, Array]:
            world, neurons, learnt = carry
            now = weights if learnt is None else weights | {"recurrent": weights["recurrent"] + 0.1 * learnt}
            current, counts = workloads.sense(world) @ weights["input"], jnp.zeros(shape.hidden)
            for _tick_index in range(shape.ticks):
                neurons = _tick(now, neurons, current)
                counts += neurons.spikes
            world, reward = workloads.swing(world, (counts @ weights["output"])[0] / shape.ticks)
            return (world, neurons, None if learnt is None else _hebb(weights, learnt, counts / shape.ticks)), reward

        zeros = jnp.zeros(shape.hidden)
        learnt = jnp.zeros_like(weights["recurrent"]) if shape.plastic else None
        _, rewards = jax.lax.scan(step, (workloads.hanging(key), Neurons(zeros, zeros), learnt), length=shape.steps)
        return rewards.sum()

    return lambda weights, key: jax.vmap(episode, (None, 0))(weights, jax.random.split(key, shape.batch)).mean()


def _classification(shape: Workload) -> Fitness:
    x, y = map(jnp.asarray, workloads.spike_trains(shape))

    def fitness(weights: Weights, key: Array) -> Array:
        def step(carry: tuple[Neurons, Array], spikes: Array) -> tuple[tuple[Neurons, Array], None]:
            neurons, counts = carry
            neurons = _tick(weights, neurons, spikes.astype(jnp.float32) @ weights["input"])
            return (neurons, counts + neurons.spikes), None

        rows, zeros = jax.random.choice(key, len(x), (shape.batch,)), jnp.zeros((shape.batch, shape.hidden))
        (_, counts), _ = jax.lax.scan(step, (Neurons(zeros, zeros), zeros), x[rows].swapaxes(0, 1))
        logits = counts @ weights["output"] / shape.steps
        return -optax.softmax_cross_entropy_with_integer_labels(logits, y[rows]).mean()

    return fitness


def fitness_of(shape: Workload) -> Fitness:
    return _control(shape) if shape.closed_loop else _classification(shape)


def compiled(shape: Workload, effort: timing.Effort) -> timing.Timer:
    """A generation: ask, evaluation and tell together."""
    from evosax.algorithms import Open_ES  # starts JAX's back end, so not before the devices are set up

    zeros = {
        "input": jnp.zeros((shape.inputs, shape.hidden)),
        "recurrent": jnp.zeros((shape.hidden, shape.hidden)),
        "output": jnp.zeros((shape.hidden, shape.outputs)),
    }
    if shape.plastic:
        zeros |= dict.fromkeys("abcd", zeros["recurrent"])
    es = Open_ES(shape.population, zeros, optimizer=optax.adam(0.01), std_schedule=optax.constant_schedule(0.05))
    fitness, params = fitness_of(shape), es.default_params

    @jax.jit
    def generation(key: Array, state: object) -> object:
        ask_key, task_key, tell_key = jax.random.split(key, 3)
        population, state = es.ask(ask_key, state, params)
        scores = jax.vmap(fitness, (0, None))(population, task_key)
        return es.tell(tell_key, population, -scores, state, params)[0]

    key, state = jax.random.key(1), es.init(jax.random.key(0), zeros, params)
    return timing.compiled("baseline", lambda: generation(key, state), effort)
