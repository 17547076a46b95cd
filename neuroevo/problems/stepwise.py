"""An episode, one step at a time. It runs any task on any back end, gives gradients, and defines what is correct."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from neuroevo.kernels import surrogate
from neuroevo.model.net import Net, NetState, advance, is_exact
from neuroevo.problems.environment import Environment, Report, Tree, episode_keys, report
from neuroevo.problems.task import Episode

STRIDE = 16  # steps that an accelerator takes before it asks whether all episodes have ended, which stalls it


class _Loop(NamedTuple):
    time: Array
    state: Tree
    observation: Tree
    net: NetState
    alive: Array
    reward: Array  # sums over the episode so far
    metrics: dict[str, Array]


@jax.custom_batching.custom_vmap
def anywhere(flag: Array) -> Array:
    """True if `flag` is, in any lane of any enclosing vmap. A loop on it needs no select on its whole carry."""
    return flag


@anywhere.def_vmap
def _anywhere_in_batch(size: int, batched: list[bool], flag: Array) -> tuple[Array, bool]:
    return anywhere(flag.any(0)), False


def _start(env: Environment, net: Net, key: Array) -> tuple[_Loop, Array]:
    reset_key, net_key, step_key = episode_keys(key)
    zero = jnp.float32(0)
    sums = dict.fromkeys(env.metrics, zero)
    first = env.reset(reset_key, env.level_of(net))
    return _Loop(jnp.int32(0), *first, net.reset(net_key), jnp.bool_(True), zero, sums), step_key


def _proceed(env: Environment, net: Net, key: Array, loop: _Loop, record: bool = False) -> tuple[_Loop, Any]:
    decoding = net._decoding or env.decoding
    if truncation := net._cells[0].truncation:  # the environment carries a gradient through time, as neurons do
        state, observation = surrogate.cut((loop.state, loop.observation), loop.time % truncation == 0)
        loop = loop._replace(state=state, observation=observation)
    net_state, output = advance(net, loop.net, decoding.flatten(loop.observation)[None], loop.alive, record)
    action = decoding.act(output.readout[0], exact=record and is_exact(net))
    new = env.step(jax.random.fold_in(key, loop.time), loop.state, loop.observation, action, env.level_of(net))
    # `where`, not a product: a finished environment may give NaN.
    sums = jax.tree.map(lambda total, x: total + jnp.where(loop.alive, x, 0.0), loop[-2:], (new.reward, new.metrics))
    alive = loop.alive & ~new.done & (loop.time + 1 < env.steps)
    recorded = output.spikes, output.voltage, loop.state, loop.observation, action, new.reward
    return _Loop(loop.time + 1, new.state, new.observation, net_state, alive, *sums), recorded


def _full_length(env: Environment, net: Net, key: Array, length: int, record: bool = False) -> tuple[_Loop, Any]:
    loop, key = _start(env, net, key)
    return jax.lax.scan(lambda loop, _: _proceed(env, net, key, loop, record), loop, length=length)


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
    return report(loop.reward, loop.metrics, loop.net.activity)


def differentiable(env: Environment, net: Net, key: Array) -> Report:
    """Takes every step, since a loop that stops early has no reverse-mode gradient."""
    loop, _ = _full_length(env, replace(net, _backend="xla"), key, env.steps)  # the one with a forward mode
    return report(loop.reward, loop.metrics, loop.net.activity)


def record(env: Environment, net: Net, key: Array, limit: int) -> Episode:
    loop, (spikes, voltage, *rest) = _full_length(env, net, key, min(env.steps, limit), record=True)
    spikes, voltage = jax.tree.map(lambda x: x.reshape(-1, x.shape[-1]), (spikes, voltage))
    return Episode(loop.net.steps, spikes, voltage, *rest)
