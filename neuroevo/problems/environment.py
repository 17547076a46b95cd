"""A user's `reset` and `step`, checked and brought into one form."""

import contextlib
import functools
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FrameType, ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from neuroevo.base.errors import UsageError, first_line
from neuroevo.kernels import layer
from neuroevo.model.actions import Continuous, Discrete
from neuroevo.model.decoding import Decoding
from neuroevo.model.net import Activity, Net
from neuroevo.problems import levels
from neuroevo.problems.task import number, same_structure

Tree = Any  # any pytree of arrays
Level = Array | None  # of a curriculum; None where neither `reset` nor `step` takes one
Report = tuple[Array, dict[str, Array | Activity]]  # an episode's return, and its metrics


PLAIN_STEPS = 4096  # up to this many steps, a plain float32 sum is good to about 1 part in 20,000


class Transition(NamedTuple):
    state: Tree
    observation: Tree
    reward: Array  # float32
    done: Array  # bool
    metrics: dict[str, Array]  # float32


class Environment(NamedTuple):
    reset: Callable[[Array, Level], tuple[Tree, Tree]]  # key, level -> state, observation
    step: Callable[[Array, Tree, Tree, Array, Level], Transition]  # takes key, state, observation, action, level
    decoding: Decoding
    steps: int  # the longest episode
    inputs: int
    outputs: int
    key: jax.ShapeDtypeStruct  # the kind that both were traced with
    start: tuple[Tree, Tree]  # the shapes and types of what `reset` gives
    metrics: tuple[str, ...]
    level: jax.ShapeDtypeStruct | None  # its shape and type, if it is read

    def level_of(self, net: Net) -> Level:
        return None if self.level is None else levels.or_full(net._level)


class Sums(NamedTuple):
    """An episode's number of steps, its return and its metrics, summed so far.

    A plain float32 sum of a million rewards of 0.1 is 100,958. So from step PLAIN_STEPS on, `recent` moves to `earlier`
    after each step, and keeps only what that addition rounded away. This is Kahan's summation.
    """

    recent: tuple[Array, Array, dict[str, Array]]
    earlier: tuple[Array, Array, dict[str, Array]] | None  # None if no episode can be that long

    @classmethod
    def start(cls, env: Environment) -> "Sums":
        zeros = jnp.float32(0), jnp.float32(0), dict.fromkeys(env.metrics, jnp.float32(0))
        return cls(zeros, zeros if env.steps > PLAIN_STEPS else None)

    def add(self, new: Transition, alive: Array | bool = True) -> "Sums":
        # `where`, not a product: a finished environment may give NaN.
        step = jnp.float32(1), new.reward, new.metrics
        recent = jax.tree.map(lambda total, x: total + jnp.where(alive, x, 0.0), self.recent, step)
        if self.earlier is None:
            return Sums(recent, None)
        is_long = self.earlier[0] + recent[0] >= PLAIN_STEPS
        earlier = jax.tree.map(lambda old, x: old + jnp.where(is_long, x, 0.0), self.earlier, recent)

        def left_over(x: Array, old: Array, new: Array) -> Array:
            return jnp.where(jnp.isfinite(new), x - (new - old), 0.0)

        return Sums(jax.tree.map(left_over, recent, self.earlier, earlier), earlier)

    def totals(self) -> tuple[Array, Array, dict[str, Array]]:
        return self.recent if self.earlier is None else jax.tree.map(jnp.add, self.earlier, self.recent)


def checked(
    reset: Callable[..., Any], step: Callable[..., Any], actions: Continuous | Discrete, steps: int
) -> Environment:
    """Traces both functions once, so that a mistake in them shows at once."""
    reads_level = levels.takes_level(reset, 1) or levels.takes_level(step, 3)
    level = jax.ShapeDtypeStruct((), jnp.float32) if reads_level else None
    reset, take = jax.jit(functools.partial(_reset, reset)), jax.jit(functools.partial(_step, step))
    key = jax.eval_shape(jax.random.key, 0)
    with _pointing_to_simulators():
        start = jax.eval_shape(reset, key, level)
    decoding = Decoding.for_control(actions, start[1])
    x = jax.eval_shape(decoding.flatten, start[1])
    action = jax.eval_shape(decoding.act, jax.ShapeDtypeStruct((actions.outputs,), jnp.float32))
    with _pointing_to_simulators():
        metrics = tuple(jax.eval_shape(take, key, *start, action, level).metrics)
    return Environment(reset, take, decoding, steps, x.size, actions.outputs, key, start, metrics, level)


def own_key(key: Array, index: Array | None) -> Array:
    """The key of one of several episodes. With JAX's default keys it is `split(key, count)[index]`."""
    return key if index is None else jax.random.fold_in(key, index)


def episode_keys(key: Array) -> tuple[Array, Array, Array]:
    """For `reset`, for the net's encoder, and the one into which each step's time is folded."""
    reset_key, net_key, step_key = jax.random.split(key, 3)
    return reset_key, net_key, step_key


def report(reward: Array, metrics: Mapping[str, Array], activity: Activity, layers: Sequence[layer.State]) -> Report:
    """`layers` are the states at the episode's end."""
    for is_spoilt in layer.spoilt(layers):
        reward = jnp.where(is_spoilt, jnp.nan, reward)
    return reward, {"episode_length": activity.steps, **metrics, "activity": activity}


def _reset(reset: Callable[..., Any], key: Array, level: Level) -> tuple[Tree, Tree]:
    result = levels.call(reset, key, level=level)
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise UsageError(f"reset must return (state, observation), but returns {_describe(result)}.")
    state, observation = jax.tree.map(jnp.asarray, result)
    return state, observation


def _step(
    step: Callable[..., Any], key: Array, state: Tree, observation: Tree, action: Array, level: Level
) -> Transition:
    copy = jax.tree.map(lambda x: x, state)  # some steps write into their dict
    result = levels.call(step, key, copy, action, level=level)
    if not isinstance(result, tuple | list) or len(result) not in (4, 5):
        raise UsageError(f"step must return (state, observation, reward, done), but returns {_describe(result)}.")
    metrics = result[4] if len(result) == 5 else {}
    if not isinstance(metrics, Mapping):
        raise UsageError("step's fifth value must be a dict of metrics. For `done`, return terminated | truncated.")
    return Transition(
        _like("state", result[0], state),
        _like("observation", result[1], observation),
        number("step's reward", result[2]),
        number("step's done", result[3]) != 0,
        {str(name): number(f"step's metric {name!r}", value) for name, value in metrics.items()},
    )


def _like(what: str, new: Tree, old: Tree) -> Tree:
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


def _describe(result: object) -> str:
    if isinstance(result, tuple | list):
        return f"{len(result)} values"
    return "nothing" if result is None else "one value"


NOT_THE_USERS = ("jax", "jaxlib", "numpy", "neuroevo", "contextlib")
ADVICE = (
    "ne.control compiles reset and step, so they cannot hand their values to NumPy or other plain Python. "
    "Give the simulator Gymnasium's interface, and it runs as it is: neuroevo run gymnasium --task.env file.py:make, "
    "or ne.simulator(make). Or write it with jax.numpy, which is much faster."
)


@contextlib.contextmanager
def _pointing_to_simulators() -> Iterator[None]:
    """Around the tracing of `reset` or `step`."""
    try:
        yield
    except (TypeError, AssertionError, jax.errors.JAXIndexError) as error:
        used = {name for frame, _ in traceback.walk_tb(error.__traceback__) for name in _packages(frame)}
        is_plain = bool(used & {"numpy", "math", "random"}) and "jax" not in used
        if not (is_plain or isinstance(error, jax.errors.TracerArrayConversionError)):
            raise
        reason = first_line(error) or type(error).__name__
        raise UsageError(f"{ADVICE} ({reason})").with_traceback(error.__traceback__) from None


def _packages(frame: FrameType) -> set[str]:
    """Those that a function of the user's names."""
    if str(frame.f_globals.get("__name__")).partition(".")[0] in NOT_THE_USERS:
        return set()
    named = (frame.f_globals.get(name) for name in frame.f_code.co_names)
    return {found.__name__.partition(".")[0] for found in named if isinstance(found, ModuleType)}
