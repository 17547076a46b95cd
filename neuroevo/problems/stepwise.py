"""An episode, one step at a time. It runs any task on any back end, gives gradients, and defines what is correct."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from neuroevo.kernels import surrogate
from neuroevo.model.net import Net, NetState, advance, is_exact
from neuroevo.problems.environment import Environment, Report, Sums, Transition, Tree, episode_keys, report
from neuroevo.problems.task import Episode

STRIDE = 16  # steps that an accelerator takes before it asks whether all episodes have ended, which stalls it


class _Loop(NamedTuple):
    time: Array
    state: Tree
    observation: Tree
    net: NetState
    alive: Array
    sums: Sums


@jax.custom_batching.custom_vmap
def anywhere(flag: Array) -> Array:
    """True if `flag` is, in any lane of any enclosing vmap. A loop on it needs no select on its whole carry."""
    return flag


@anywhere.def_vmap
def _anywhere_in_batch(size: int, batched: list[bool], flag: Array) -> tuple[Array, bool]:
    return anywhere(flag.any(0)), False


def _start(env: Environment, net: Net, key: Array) -> tuple[_Loop, Array]:
    reset_key, net_key, step_key = episode_keys(key)
    first = env.reset(reset_key, env.level_of(net))
    return _Loop(jnp.int32(0), *first, net.reset(net_key), jnp.bool_(True), Sums.start(env)), step_key


def _proceed(
    env: Environment, net: Net, key: Array, loop: _Loop, *, record: bool = False, for_gradient: bool = False
) -> tuple[_Loop, Any]:
    decoding, state, observation = net._decoding or env.decoding, loop.state, loop.observation
    if truncation := net._cells[0].truncation:  # the environment carries a gradient through time, as neurons do
        state, observation = surrogate.cut((state, observation), loop.time % truncation == 0)
    x = decoding.flatten(observation)
    if for_gradient:  # the gradient of the input weights is a product with x, which is NaN if x is
        x = jnp.where(loop.alive, x, jnp.zeros_like(x))
    net_state, output = advance(net, loop.net, x[None], loop.alive, record)
    action = decoding.act(output.readout[0], exact=record and is_exact(net))

    def step(state: Tree, observation: Tree, action: Array) -> Transition:
        return env.step(jax.random.fold_in(key, loop.time), state, observation, action, env.level_of(net))

    new = (functools.partial(_guarded, step, loop.alive) if for_gradient else step)(state, observation, action)
    alive = loop.alive & ~new.done & (loop.time + 1 < env.steps)
    recorded = output.spikes, output.voltage, state, observation, action, new.reward
    return _Loop(loop.time + 1, new.state, new.observation, net_state, alive, loop.sums.add(new, loop.alive)), recorded


def _guarded(step: Callable[..., Transition], alive: Array, *given: Tree) -> Transition:
    """`step(*given)`, with a gradient only for what counts: nothing after the end, and no state that comes with `done`.

    The derivative of those may be NaN, which a weight of zero does not remove. So the gradient is cut before the step,
    and the last step has its reward from a copy whose state is never used.
    """
    last = step(*surrogate.cut(given, ~alive))
    new = step(*surrogate.cut(given, ~alive | last.done))
    scores = (last.reward, last.metrics), (new.reward, new.metrics)
    reward, metrics = jax.tree.map(functools.partial(jnp.where, last.done), *scores)
    return new._replace(reward=reward, metrics=metrics)


def _full_length(env: Environment, net: Net, key: Array, length: int, **options: bool) -> tuple[_Loop, Any]:
    loop, key = _start(env, net, key)
    return jax.lax.scan(lambda loop, _: _proceed(env, net, key, loop, **options), loop, length=length)


def _report(loop: _Loop) -> Report:
    steps, reward, metrics = loop.sums.totals()
    return report(reward, metrics, loop.net.activity._replace(steps=steps), loop.net.layers)


def run(env: Environment, net: Net, key: Array, stride: int | None = None) -> Report:
    """Stops once all episodes of any enclosing vmap have ended, which it asks every `stride` steps."""
    if stride is None:
        stride = 1 if jax.default_backend() == "cpu" else min(STRIDE, env.steps)
    loop, key = _start(env, net, key)

    def one(loop: _Loop) -> _Loop:
        return _proceed(env, net, key, loop)[0]

    def several(loop: _Loop) -> _Loop:
        return jax.lax.fori_loop(0, stride, lambda _, loop: one(loop), loop)

    loop = jax.lax.while_loop(lambda loop: anywhere(loop.alive), one if stride == 1 else several, loop)
    return _report(loop)


def differentiable(env: Environment, net: Net, key: Array) -> Report:
    """Takes every step, since a loop that stops early has no reverse-mode gradient."""
    net = replace(net, _backend="xla")  # the one with a forward mode
    loop, _ = _full_length(env, net, key, env.steps, for_gradient=True)
    return _report(loop)


def record(env: Environment, net: Net, key: Array, limit: int) -> Episode:
    loop, (spikes, voltage, *rest) = _full_length(env, net, key, min(env.steps, limit), record=True)
    spikes, voltage = jax.tree.map(lambda x: x.reshape(-1, x.shape[-1]), (spikes, voltage))
    return Episode(loop.net.steps, spikes, voltage, *rest)
