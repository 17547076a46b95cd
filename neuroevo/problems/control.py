"""Control tasks: a network in a loop with an environment."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from neuroevo.base import devices
from neuroevo.base.errors import UsageError, check_count
from neuroevo.model.decoding import Continuous, Decoding, Discrete, flatten
from neuroevo.model.net import Net, NetState, advance
from neuroevo.problems import tuning
from neuroevo.problems.task import Episode, Task, number, same_structure


class _Loop(NamedTuple):
    time: Array
    world: Any
    observation: Any
    net: NetState
    alive: Array
    reward: Array  # sums over the episode so far
    metrics: dict[str, Array]


@jax.custom_batching.custom_vmap
def _anywhere(flag: Array) -> Array:
    """True if `flag` is, in any lane of any enclosing vmap. A loop on it needs no select on its whole carry."""
    return flag


@_anywhere.def_vmap
def _anywhere_in_batch(size: int, batched: list[bool], flag: Array) -> tuple[Array, bool]:
    return _anywhere(flag.any(0)), False


def control(
    reset: Callable[[Array], Any],
    step: Callable[[Array, Any, Array], Any],
    *,
    actions: Continuous | Discrete,
    steps: int = 1000,
    episodes: int = 4,
    render: Callable[[Any], Any] | None = None,
    defaults: Mapping[str, Any] | None = None,
) -> Task:
    """A task whose fitness is the mean return of some episodes.

    Args:
        reset: `reset(key) -> (state, observation)`. Both are any pytree.
        step: `step(key, state, action) -> (state, observation, reward, done)`. A fifth value, a dict of scalars,
            is summed over the episode and logged.
        actions: `ne.Continuous(size)` or `ne.Discrete(count)`.
        steps: the longest episode.
        episodes: episodes for each candidate in each generation.
        render: draws a state as a uint8 image `[height, width, 3]`, with NumPy values.
        defaults: tuned settings, as for `ne.Task`.
    """
    devices.claim_cores()
    check_count("steps", steps, high=10**9)
    check_count("episodes", episodes, high=10**6)
    if not isinstance(actions, Continuous | Discrete):
        raise UsageError(f"actions must be ne.Continuous(size) or ne.Discrete(count), but is {actions!r}.")
    decoding = Decoding(actions=actions)
    outputs = actions.count if isinstance(actions, Discrete) else actions.size
    reset, step = jax.jit(functools.partial(_reset, reset)), jax.jit(functools.partial(_step, step))

    def probe() -> Any:
        world, observation = reset(jax.random.key(0))
        return flatten(observation), step(jax.random.key(0), world, observation, decoding.act(jnp.zeros(outputs)))[4]

    flat, metric_shapes = jax.eval_shape(probe)

    def start(net: Net, key: Array) -> tuple[_Loop, Array]:
        world_key, net_key, step_key = jax.random.split(key, 3)
        zero = jnp.float32(0)
        sums = dict.fromkeys(metric_shapes, zero)
        world, observation = reset(world_key)
        return _Loop(jnp.int32(0), world, observation, net.reset(net_key), jnp.bool_(True), zero, sums), step_key

    def proceed(net: Net, key: Array, loop: _Loop, record: bool = False) -> tuple[_Loop, Any]:
        state, output = advance(net, loop.net, flatten(loop.observation)[None], loop.alive, record)
        action = decoding.act(output.readout[0])
        key = jax.random.fold_in(key, loop.time)
        world, observation, reward, done, metrics = step(key, loop.world, loop.observation, action)
        # `where`, not a product: a finished environment may give NaN.
        sums = jax.tree.map(lambda total, x: total + jnp.where(loop.alive, x, 0.0), loop[-2:], (reward, metrics))
        recorded = output.spikes, output.voltage, loop.world, loop.observation, action, reward
        return _Loop(loop.time + 1, world, observation, state, loop.alive & ~done, *sums), recorded

    def report(loop: _Loop) -> Any:
        return loop.reward, {"episode_length": loop.net.steps, **loop.metrics, "activity": loop.net.activity}

    @jax.custom_jvp
    def episode(net: Net, key: Array) -> Any:
        loop, key = start(net, key)
        return report(
            jax.lax.while_loop(lambda x: (x.time < steps) & _anywhere(x.alive), lambda x: proceed(net, key, x)[0], loop)
        )

    def full_length(net: Net, key: Array, length: int = steps, record: bool = False) -> tuple[_Loop, Any]:
        loop, key = start(net, key)
        return jax.lax.scan(lambda x, _: proceed(net, key, x, record), loop, length=length)

    @episode.defjvp
    def _(primals: Any, tangents: Any) -> Any:  # a while loop has no reverse-mode gradient
        return jax.jvp(lambda net: report(full_length(net, primals[1])[0]), primals[:1], tangents[:1])

    def fitness(net: Net, key: Array) -> Any:
        returns, metrics = jax.vmap(episode, (None, 0))(net, jax.random.split(key, episodes))
        return returns.mean(), {name: x if name == "activity" else x.mean() for name, x in metrics.items()}

    def record(net: Net, key: Array, limit: int = steps) -> Episode:
        loop, (spikes, voltage, *rest) = full_length(net, key, min(steps, limit), record=True)
        spikes, voltage = jax.tree.map(lambda x: x.reshape(-1, x.shape[-1]), (spikes, voltage))
        return Episode(loop.net.steps, spikes, voltage, *rest)

    return Task(
        fitness,
        inputs=flat.size,
        outputs=outputs,
        score=episode,
        render=render,
        defaults=tuning.overlay(tuning.CONTROL, defaults),
        decoding=decoding,
        record=record,
    )


def _reset(reset: Callable[[Array], Any], key: Array) -> tuple[Any, Any]:
    result = reset(key)
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise UsageError(f"reset must return (state, observation), but returns {_describe(result)}.")
    return tuple(jax.tree.map(jnp.asarray, result))  # type: ignore[return-value]


def _step(step: Callable[..., Any], key: Array, world: Any, observation: Any, action: Array) -> Any:
    result = step(key, jax.tree.map(lambda x: x, world), action)  # a copy, as some steps write into their dict
    if not isinstance(result, tuple | list) or len(result) not in (4, 5):
        raise UsageError(f"step must return (state, observation, reward, done), but returns {_describe(result)}.")
    metrics = result[4] if len(result) == 5 else {}
    if not isinstance(metrics, Mapping):
        raise UsageError("step's fifth value must be a dict of metrics. For `done`, return terminated | truncated.")
    return (
        _like("state", result[0], world),
        _like("observation", result[1], observation),
        number("step's reward", result[2]),
        number("step's done", result[3]) != 0,
        {str(name): number(f"step's metric {name!r}", value) for name, value in metrics.items()},
    )


def _like(what: str, new: Any, old: Any) -> Any:
    """`new`, checked to have the form of what reset gave."""
    new = jax.tree.map(jnp.asarray, new)
    same = same_structure(new, old) and all(
        a.shape == b.shape and (a.dtype == b.dtype or b.weak_type or jnp.issubdtype(b.dtype, jnp.floating))
        for a, b in zip(jax.tree.leaves(new), jax.tree.leaves(old), strict=True)
    )
    if not same:
        first, second = (str(jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", t))[:300] for t in (old, new))
        raise UsageError(
            f"reset gives the {what} {first}, but step gives {second}. Make them alike. "
            "(A continuous action is a vector: action[0] is a scalar.)"
        )
    return jax.tree.map(lambda a, b: a if a.dtype == b.dtype or b.weak_type else a.astype(b.dtype), new, old)


def _describe(result: Any) -> str:
    return f"{len(result)} values" if isinstance(result, tuple | list) else "nothing" if result is None else "one value"
