"""An episode as one kernel call: all of a step but the layers is traced into the two programs of the episode op."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr

from neuroevo.kernels import axons, episode, layer, scalar
from neuroevo.kernels.cell import Cell, without_mesh
from neuroevo.kernels.layer import Unsupported
from neuroevo.model import inputs as front
from neuroevo.model.decoding import Decoding
from neuroevo.model.inputs import InputLine
from neuroevo.model.net import Activity, Net, by_layer, layers_for
from neuroevo.problems.environment import Environment, Level, Report, Sums, Tree, episode_keys, own_key, report
from neuroevo.problems.stepwise import anywhere

# Noise is drawn for a window of steps at a time, so that a high limit on steps costs neither memory nor time.
ONE_WINDOW = 1024  # up to this many steps are one window, if there is room, which spares compiling a loop
LONGEST_WINDOW, SHORTEST_WINDOW = 256, 8
NOISE_AT_ONCE = 2**15  # numbers, for all episodes of a candidate
PROMOTIONS = 3  # times that `step` is traced, at most, until its state keeps its types


class Kind(NamedTuple):
    """All that the choice of a path depends on, of a net."""

    backend: str
    cells: tuple[Cell, ...]
    sizes: tuple[int, ...]
    ticks: int
    encoder: str
    input_delay: int = 0  # the longest
    decoding: Decoding | None = None

    @classmethod
    def of(cls, net: Net) -> "Kind":
        sizes = tuple(weights.bias.size for weights in net._layers)
        input_delay = 0 if net._line is None else net._line.longest
        return cls(net._backend, net._cells, sizes, net._ticks, net._encoder, input_delay, net._decoding)


class _World(NamedTuple):
    alive: Array  # first, as the op asks
    sums: Sums
    moments: front.Moments
    events: Array
    shift: Array  # these five are the net's, and never change
    scale: Array
    offset: Array
    level: Level
    line: InputLine | None
    encoder: front.EncoderState
    past: Array | None
    state: Tree
    observation: Tree


class Plan(NamedTuple):
    spec: episode.Spec
    world: _World  # its shapes and types
    start: Callable[..., episode.Words]  # (key, index, the leaves of what never changes) -> the world, the steps' key
    draw: Callable[..., episode.Words] | None  # (the steps' key, time) -> a step's noise
    largest: int  # the most numbers that a draw holds at once


def planner(env: Environment) -> Callable[[Kind], Plan | str]:
    """A cached function that gives a plan for whole episodes, or the reason why there is none."""

    @functools.cache
    def plan(kind: Kind) -> Plan | str:
        try:
            episode.check(kind.backend)
            with without_mesh():
                return _plan(env, kind)
        except Unsupported as reason:
            return str(reason)

    return plan


def _like(*shape: int, dtype: type = np.float32) -> Any:
    return jax.ShapeDtypeStruct(shape, dtype)


def _plan(env: Environment, kind: Kind) -> Plan:
    decoding = kind.decoding or env.decoding
    channels, line = front.encoded_channels(kind.encoder, env.inputs), None
    if kind.input_delay:
        line = InputLine(_like(channels), kind.input_delay, kind.ticks, kind.encoder)
    fixed, structure = jax.tree.flatten([_like(env.inputs), _like(env.inputs), _like(env.outputs), env.level, line])

    def begin(key: Array, *fixed: Array) -> tuple[_World, Array]:
        shift, scale, offset, level, line = jax.tree.unflatten(structure, fixed)
        reset_key, net_key, step_key = episode_keys(key)
        sums = Sums.start(env), front.no_moments(env.inputs), jnp.zeros(channels, np.float32)
        encoder = front.encoder_state(kind.encoder, env.inputs, net_key)
        past, first = None if line is None else line.rest(), env.reset(reset_key, level)
        return _World(jnp.bool_(True), *sums, shift, scale, offset, level, line, encoder, past, *first), step_key

    def sense(world: _World) -> tuple[_World, Array]:
        x, valid = decoding.flatten(world.observation)[None], jnp.ones(1, bool)
        sensed = front.sense(kind.encoder, kind.ticks, world.shift, world.scale, world.encoder, x, valid)
        moments, events = front.merge(world.moments, sensed.moments), world.events + sensed.events
        past, x = (None, sensed.x) if world.line is None else world.line.run(world.past, sensed.x, 1)
        return world._replace(moments=moments, events=events, encoder=sensed.encoder, past=past), x[0]

    def act(key: Array, world: _World, readout: Array) -> _World:
        new = env.step(key, world.state, world.observation, decoding.act(readout + world.offset), world.level)
        return world._replace(alive=~new.done, sums=world.sums.add(new), state=new.state, observation=new.observation)

    world, _ = jax.eval_shape(begin, env.key, *fixed)
    for _ in range(PROMOTIONS):  # as in JAX's loops, a Python number from `reset` takes the type that `step` gives it
        acting, after = jax.make_jaxpr(act, return_shape=True)(env.key, world, _like(env.outputs))
        if _types(after) == _types(world):
            break
        world = jax.tree.map(_promoted, world, after)
    else:
        raise Unsupported("step changes the type of its state")
    acts, noise = _translated("step", acting, keyed=True)
    sensing, (_, x) = jax.make_jaxpr(sense, return_shape=True)(world)
    senses, _ = _translated("reading the observation", sensing)
    spec = episode.Spec(kind.cells, kind.sizes, kind.ticks, env.outputs, x, senses, acts)
    episode.check(kind.backend, spec)

    @functools.cache
    def starter(indexed: bool) -> Callable[..., episode.Words]:
        def start(key: Array, index: Array, *fixed: Array) -> episode.Words:
            first, step_key = begin(own_key(key, index if indexed else None), *fixed)
            first = jax.tree.map(lambda x, like: x if x.dtype == like.dtype else x.astype(like.dtype), first, world)
            return [scalar.pack(first), *([scalar.pack(step_key)] if noise.size else [])]

        return episode.prepare(kind.backend, start, env.key, _like(dtype=np.int32), *fixed)

    def start(key: Array, index: Array | None, *fixed: Array) -> episode.Words:
        return starter(index is not None)(key, np.int32(0) if index is None else index, *fixed)

    def draw(key: Array, time: Array) -> episode.Words:
        return [noise.draw(jax.random.fold_in(scalar.unpack(key, env.key), time))]

    if not noise.size:
        return Plan(spec, world, start, None, 0)
    key = jax.eval_shape(scalar.pack, env.key)
    return Plan(spec, world, start, episode.prepare(kind.backend, draw, key, _like(dtype=np.int32)), noise.largest)


def _types(tree: Tree) -> list[np.dtype]:
    return [leaf.dtype for leaf in jax.tree.leaves(tree)]


def _promoted(old: jax.ShapeDtypeStruct, new: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    return old if old.dtype == new.dtype else jax.ShapeDtypeStruct(old.shape, jnp.result_type(old, new))


def _translated(subject: str, closed: ClosedJaxpr, keyed: bool = False) -> tuple[scalar.Program, scalar.Noise]:
    try:
        return scalar.translate(closed, keyed=keyed)
    except Unsupported as reason:
        raise Unsupported(f"{subject} {reason}") from None


def run(env: Environment, plan: Plan, net: Net, key: Array, index: Array | None, together: int) -> Report:
    """The episode of `own_key(key, index)`, as one of `together` that the caller maps over."""
    offset = np.zeros(env.outputs, np.float32) if net._offset is None else net._offset
    fixed = jax.tree.leaves([net._shift, net._scale, offset, env.level_of(net), net._line])
    world, *step_key = plan.start(key, index, *fixed)
    layers = layers_for(net, plan.spec.x.dtype == bool)
    rest = tuple(map(layer.rest, net._cells, layers))
    state = episode.State(rest, world)

    window = env.steps
    if plan.draw:
        room = max(SHORTEST_WINDOW, NOISE_AT_ONCE // (together * plan.largest))
        if env.steps > min(room, ONE_WINDOW):
            window = min(room, LONGEST_WINDOW)

    def advance(first: Any, length: Any, state: episode.State) -> episode.State:
        noise = None
        if plan.draw:
            (noise,) = jax.vmap(plan.draw, (None, 0))(*step_key, first + jnp.arange(window, dtype=np.int32))
        return episode.run(net._backend, plan.spec, layers, state, episode.Inputs(noise, length))

    if window == env.steps:
        state = advance(0, np.int32(window), state)
    else:
        _, state = jax.lax.while_loop(
            lambda loop: (loop[0] < env.steps) & anywhere(loop[1].world[0] != 0),
            lambda loop: (loop[0] + window, advance(loop[0], jnp.minimum(window, env.steps - loop[0]), loop[1])),
            (jnp.int32(0), state),
        )
    _, sums, moments, events = scalar.unpack(state.world, tuple(plan.world[:4]))
    steps, reward, metrics = sums.totals()
    counts = tuple(after.counts for after in map(axons.count_as_fired, net._cells, rest, state.layers))
    return report(reward, metrics, Activity(by_layer(net._joined, counts), steps, moments, events), state.layers)
