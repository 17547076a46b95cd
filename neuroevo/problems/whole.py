"""An episode as one kernel call: all of a step but the layers is traced into the two programs of the episode op."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr

from neuroevo.kernels import episode, scalar
from neuroevo.kernels.cell import Cell
from neuroevo.kernels.layer import Unsupported
from neuroevo.model import inputs as front
from neuroevo.model.decoding import Decoding
from neuroevo.model.net import Activity, Net, layers_for
from neuroevo.problems.environment import Environment, Report, Tree, report
from neuroevo.problems.stepwise import anywhere, episode_keys

# Noise is drawn for a window of steps at a time, so that a high limit on steps costs neither memory nor time.
LONGEST_WINDOW, SHORTEST_WINDOW = 1024, 8
NOISE_AT_ONCE = 2**15  # numbers, for all episodes of a candidate


class Kind(NamedTuple):
    """All that the choice of a path depends on, of a net."""

    backend: str
    cells: tuple[Cell, ...]
    sizes: tuple[int, ...]
    ticks: int
    encoder: str
    decoding: Decoding | None = None

    @classmethod
    def of(cls, net: Net) -> "Kind":
        sizes = tuple(layer.bias.size for layer in net._layers)
        return cls(net._backend, net._cells, sizes, net._ticks, net._encoder, net._decoding)


class _World(NamedTuple):
    alive: Array  # first, as the op asks
    steps: Array
    reward: Array  # sums over the episode so far
    metrics: dict[str, Array]
    moments: front.Moments
    events: Array
    shift: Array  # these three are the net's, and never change
    scale: Array
    offset: Array
    encoder: front.EncoderState
    state: Tree
    observation: Tree


class Plan(NamedTuple):
    spec: episode.Spec
    noise: scalar.Noise
    world: _World  # its shapes and types


def planner(env: Environment) -> Callable[[Kind], Plan | str]:
    """A cached function that gives a plan for whole episodes, or the reason why there is none."""
    programs = functools.cache(functools.partial(_programs, env))

    @functools.cache
    def plan(kind: Kind) -> Plan | str:
        try:
            episode.check(kind.backend)
            # A jaxpr remembers its mesh, and these serve under any.
            with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
                world, x, sense, act, noise = programs(kind.decoding or env.decoding, kind.encoder, kind.ticks)
            spec = episode.Spec(kind.cells, kind.sizes, kind.ticks, env.outputs, x, sense, act)
            episode.check(kind.backend, spec)
        except Unsupported as reason:
            return str(reason)
        return Plan(spec, noise, world)

    return plan


def _programs(
    env: Environment, decoding: Decoding, encoder: str, ticks: int
) -> tuple[_World, jax.ShapeDtypeStruct, scalar.Program, scalar.Program, scalar.Noise]:
    def sense(world: _World) -> tuple[_World, Array]:
        x, valid = decoding.flatten(world.observation)[None], np.ones(1, bool)
        sensed = front.sense(encoder, ticks, world.shift, world.scale, world.encoder, x, valid)
        moments, events = front.merge(world.moments, sensed.moments), world.events + sensed.events
        return world._replace(moments=moments, events=events, encoder=sensed.encoder), sensed.x[0]

    def act(key: Array, world: _World, readout: Array) -> _World:
        new = env.step(key, world.state, world.observation, decoding.act(readout + world.offset))
        metrics = {name: total + new.metrics[name] for name, total in world.metrics.items()}
        world = world._replace(alive=~new.done, steps=world.steps + 1, reward=world.reward + new.reward)
        return world._replace(metrics=metrics, state=new.state, observation=new.observation)

    def floats(*shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, np.float32)

    key, number, vector = jax.eval_shape(jax.random.key, 0), floats(), floats(env.inputs)
    world = _World(
        jax.ShapeDtypeStruct((), bool),  # type: ignore[arg-type]
        *(number, number, dict.fromkeys(env.metrics, number)),  # type: ignore[arg-type]
        *(front.Moments(vector, vector, vector, number), floats(front.encoded_channels(encoder, env.inputs))),  # type: ignore[arg-type]
        *(vector, vector, floats(env.outputs)),  # type: ignore[arg-type]
        jax.eval_shape(functools.partial(front.encoder_state, encoder, env.inputs), key),
        *env.start,
    )
    for _ in range(2):  # as in JAX's loops, a Python number from `reset` takes the type that `step` gives it
        acting, after = jax.make_jaxpr(act, return_shape=True)(key, world, floats(env.outputs))
        if _types(after) == _types(world):
            break
        world = jax.tree.map(_promoted, world, after)
    else:
        raise Unsupported("step changes the type of its state")
    acts, noise = _translated("step", acting, keyed=True)
    sensing, (_, x) = jax.make_jaxpr(sense, return_shape=True)(world)
    return world, x, _translated("the observation's encoding", sensing)[0], acts, noise


def _types(tree: Tree) -> list[np.dtype]:
    return [leaf.dtype for leaf in jax.tree.leaves(tree)]


def _promoted(old: jax.ShapeDtypeStruct, new: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    return old if old.dtype == new.dtype else jax.ShapeDtypeStruct(old.shape, jnp.result_type(old, new))


def _translated(subject: str, closed: ClosedJaxpr, keyed: bool = False) -> tuple[scalar.Program, scalar.Noise]:
    try:
        return scalar.translate(closed, keyed=keyed)
    except Unsupported as reason:
        raise Unsupported(f"{subject} {reason}") from None


def run(env: Environment, plan: Plan, net: Net, key: Array, together: int = 1) -> Report:
    """One episode, of `together` that the caller maps over."""
    reset_key, net_key, step_key = episode_keys(key)
    rest, zero = net.reset(net_key), np.float32(0)
    offset = np.zeros(env.outputs, np.float32) if net._offset is None else net._offset
    sums = zero, zero, dict.fromkeys(env.metrics, zero), rest.inputs, rest.input_events
    world = _World(np.True_, *sums, net._shift, net._scale, offset, rest.encoder, *env.reset(reset_key))  # type: ignore[arg-type]
    world = jax.tree.map(lambda x, like: x if x.dtype == like.dtype else x.astype(like.dtype), world, plan.world)
    state = episode.State(rest.layers, scalar.pack(world))
    layers = layers_for(net, plan.spec.x.dtype == bool)

    window = env.steps
    if plan.noise.size:
        room = NOISE_AT_ONCE // (together * plan.noise.largest)
        window = min(env.steps, LONGEST_WINDOW, max(SHORTEST_WINDOW, room))

    def advance(first: Array | np.int32, state: episode.State) -> episode.State:
        noise = None
        if plan.noise.size:
            times = first + jnp.arange(window, dtype=jnp.int32)
            noise = jax.vmap(lambda time: plan.noise.draw(jax.random.fold_in(step_key, time)))(times)
        length = np.int32(window) if window == env.steps else jnp.minimum(window, env.steps - first)
        return episode.run(net._backend, plan.spec, layers, state, episode.Inputs(noise, length))  # type: ignore[arg-type]

    if window == env.steps:
        state = advance(np.int32(0), state)
    else:
        _, state = jax.lax.while_loop(
            lambda loop: (loop[0] < env.steps) & anywhere(loop[1].world[0] != 0),
            lambda loop: (loop[0] + window, advance(*loop)),
            (jnp.int32(0), state),
        )
    _, steps, reward, metrics, moments, events = scalar.unpack(state.world, tuple(plan.world[:6]))
    return report(reward, metrics, Activity(tuple(layer.counts for layer in state.layers), steps, moments, events))
