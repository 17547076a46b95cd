"""Control tasks: a network in a loop with an environment."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from neuroevo.base import devices
from neuroevo.base.errors import UsageError, check_count
from neuroevo.model.actions import Continuous, Discrete
from neuroevo.model.faults import draw_faults
from neuroevo.model.net import Net, cells_of, sizes_of
from neuroevo.model.network import Network, max_delays
from neuroevo.problems import environment, stepwise, whole
from neuroevo.problems.defaults import for_control
from neuroevo.problems.environment import Report, own_key
from neuroevo.problems.task import Episode, Task


def control(
    reset: Callable[..., Any],
    step: Callable[..., Any],
    *,
    actions: Continuous | Discrete,
    steps: int = 1000,
    episodes: int = 4,
    render: Callable[[Any], Any] | None = None,
    defaults: Mapping[str, Any] | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
) -> Task:
    """A task whose fitness is the mean return of some episodes.

    Where `step` is arithmetic on small arrays, each episode runs whole in one kernel, and otherwise step by step.
    The task's `why_stepwise` tells which.

    For a curriculum, `reset` or `step` takes one more argument, `level`, which rises from 0 to 1 during a run.

    Args:
        reset: `reset(key) -> (state, observation)`. Both are any pytree.
        step: `step(key, state, action) -> (state, observation, reward, done)`. A fifth value, a dict of scalars,
            is summed over the episode and logged.
        actions: `ne.Continuous(size)`, `ne.Discrete(count)`, or `ne.Discrete((3, 2))` for several choices in a step.
        steps: the longest episode.
        episodes: episodes for each candidate in each generation.
        render: draws a state as a uint8 image `[height, width, 3]`, with NumPy values.
        defaults: tuned settings, as for `ne.Task`.
        input_names: a name for each number of the flattened observation, for `ne.show`.
        output_names: likewise for each continuous action, or for each choice.
    """
    devices.claim_cores()
    check_count("steps", steps, high=10**9)
    check_count("episodes", episodes, high=10**6)
    if not isinstance(actions, Continuous | Discrete):
        raise UsageError(f"actions must be ne.Continuous(size) or ne.Discrete(count), but is {actions!r}.")
    env = environment.checked(reset, step, actions, steps)
    plan = whole.planner(env)

    @jax.custom_jvp
    def episode(net: Net, key: Array, index: Array | None) -> Report:
        net = draw_faults(net, own_key(key, index))
        found = plan(whole.Kind.of(net))
        if isinstance(found, str) or key.dtype != env.key.dtype:
            return stepwise.run(env, net, own_key(key, index))
        return whole.run(env, found, net, key, index, together=1 if index is None else episodes)

    @episode.defjvp
    def _(primals: tuple[Net, Array, Array | None], tangents: tuple[Net, ...]) -> tuple[Report, Report]:
        key = own_key(*primals[1:])
        return jax.jvp(lambda net: stepwise.differentiable(env, draw_faults(net, key), key), primals[:1], tangents[:1])

    def fitness(net: Net, key: Array) -> Report:
        returns, metrics = jax.vmap(episode, (None, None, 0))(net, _typed(key), jnp.arange(episodes, dtype=np.int32))
        return returns.mean(), {name: x.mean() if isinstance(x, Array) else x for name, x in metrics.items()}

    def score(net: Net, key: Array) -> Report:
        return episode(net, _typed(key), None)

    def record(net: Net, key: Array, limit: int = steps) -> Episode:
        return stepwise.record(env, net, key, limit)

    def why_stepwise(network: Network, backend: str) -> str | None:
        sizes, input_delay = sizes_of(network, env.outputs), max_delays(network)[0]
        found = plan(whole.Kind(backend, cells_of(network), sizes, network.ticks, network.encoder, input_delay))
        return found if isinstance(found, str) else None

    return Task(
        fitness,
        inputs=env.inputs,
        outputs=env.outputs,
        score=score,
        render=render,
        defaults=defaults,
        input_names=input_names,
        output_names=output_names,
        decoding=env.decoding,
        record=record,
        why_stepwise=why_stepwise,
        _suggest=functools.partial(for_control, steps * episodes, env.inputs + env.outputs),
        _passes_level=env.level is not None,
    )


def _typed(key: Array) -> Array:
    return jax.random.wrap_key_data(key) if key.dtype == np.uint32 else key
