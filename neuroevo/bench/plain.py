"""The baseline: what a JAX user writes without this toolkit, evosax's Open_ES around vmap(scan)."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from neuroevo.bench import workloads
from neuroevo.bench.workloads import Workload


def _tick(weights: Any, neurons: tuple[Array, Array], current: Array) -> tuple[Array, Array]:
    v = 0.9 * neurons[0] + current + neurons[1] @ weights["rec"]
    fired = (v > 1).astype(jnp.float32)
    return v * (1 - fired), fired


def _control(shape: Workload) -> Callable[[Any, Array], Array]:
    def episode(weights: Any, key: Array) -> Array:
        def step(carry: Any, _: None) -> Any:
            world, neurons = carry
            current, total = workloads.sense(world) @ weights["in"], jnp.zeros(shape.hidden)
            for _tick_index in range(shape.ticks):
                neurons = _tick(weights, neurons, current)
                total += neurons[1]
            world, reward = workloads.swing(world, (total @ weights["out"])[0] / shape.ticks)
            return (world, neurons), reward

        silent = (jnp.zeros(shape.hidden),) * 2
        return jax.lax.scan(step, (workloads.hanging(key), silent), length=shape.steps)[1].sum()

    return lambda weights, key: jax.vmap(episode, (None, 0))(weights, jax.random.split(key, shape.batch)).mean()


def _classification(shape: Workload) -> Callable[[Any, Array], Array]:
    x, y = map(jnp.asarray, workloads.spike_trains(shape))

    def fitness(weights: Any, key: Array) -> Array:
        def step(carry: Any, spikes: Array) -> Any:
            neurons = _tick(weights, carry[:2], spikes.astype(jnp.float32) @ weights["in"])  # type: ignore[arg-type]
            return (*neurons, carry[2] + neurons[1]), None

        rows = jax.random.randint(key, (shape.batch,), 0, len(x))
        total = jax.lax.scan(step, (jnp.zeros((shape.batch, shape.hidden)),) * 3, x[rows].swapaxes(0, 1))[0][2]
        return -optax.softmax_cross_entropy_with_integer_labels(total @ weights["out"] / shape.steps, y[rows]).mean()

    return fitness


def phases(shape: Workload) -> tuple[Any, Callable[..., Any], Callable[..., Any], Callable[..., Any]]:
    """The first state, then ask, evaluate and tell."""
    from evosax.algorithms import Open_ES  # starts JAX's back end, so not before the devices are set up

    sizes = {"in": (shape.inputs, shape.hidden), "rec": (shape.hidden,) * 2, "out": (shape.hidden, shape.outputs)}
    zeros = {name: jnp.zeros(size) for name, size in sizes.items()}
    es = Open_ES(shape.population, zeros, optimizer=optax.adam(0.01), std_schedule=optax.constant_schedule(0.05))
    fitness, params = (_control if shape.closed_loop else _classification)(shape), es.default_params
    return (
        es.init(jax.random.key(0), zeros, params),
        lambda key, state: es.ask(key, state, params),
        lambda key, state, population: jax.vmap(fitness, (0, None))(population, key),
        lambda key, state, population, scores: es.tell(key, population, -scores, state, params)[0],
    )
