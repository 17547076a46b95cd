"""The user's simulator inside a worker: making it, stepping it, and checking what it gives. It needs no JAX."""

import contextlib
import copy
import functools
import inspect
import itertools
import random
import sys
import types
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from neuroevo.base import plugins
from neuroevo.base.errors import UsageError, require
from neuroevo.model import spaces
from neuroevo.model.spaces import Space, Value
from neuroevo.problems.simulators.messages import BEATS, MAKING, MOST_METRICS, OURS, PHASE, STEPPING, Source

INTERFACE = ("reset", "step", "observation_space", "action_space")
GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
SEARCHED_ITEMS = 1000  # of a list or dict, in the search for those
FRAME_PIXELS = 1000  # a larger frame is thinned before it is sent
NUMBERS = (float, int, np.floating, np.integer, np.bool_)

Env = Any  # any object with Gymnasium's interface
EXTRAS = {"box2d": "box2d", "mujoco": "mujoco", "pygame": "classic-control"}  # Gymnasium's, by what is missing


class Driver:
    """Plays episodes on one simulator.

    Attributes:
        latest: float32: all numbers of the latest observation, and then 1 if the episode goes on.
        observation: the first part of that.
        given: the same observation, as the simulator gave it.
        origin: what is taken off its numbers in float64, where float32 could not tell them apart.
        limit: the simulator's own on an episode's steps, if it states one.
        ended: whether the simulator has ended the episode.
        error: what `step_from` caught.
    """

    def __init__(self, source: Source, heartbeat: memoryview, *, rendering: bool = False) -> None:
        self.source, self.heartbeat, self.rendering, self.used = source, heartbeat, rendering, False
        self._make()
        self.observations = spaces.describe(self.env.observation_space, "observation")
        self.actions = spaces.describe(self.env.action_space, "action")
        self.latest = np.zeros(self.observations.size + 1, np.float32)
        self.observation = self.latest[:-1]
        self.origin: np.ndarray | None = None
        self._slots = self.observations.split(self.observations.unpack(self.observation))
        self._array_shape = self.observations.shape if self.observations.is_leaf else None
        self._to_action = _converter(self.actions)

    def _make(self) -> None:
        self.heartbeat[PHASE] = MAKING
        seed_globals(0)
        env = make(self.source, self.rendering)
        self.heartbeat[PHASE] = OURS
        if missing := [name for name in INTERFACE if getattr(env, name, None) is None]:
            raise UsageError(
                f"the simulator, a {type(env).__name__}, has no {missing[0]}. Give it Gymnasium's interface."
            )
        self.limit = _take_over_limits(env, self.source.steps)
        while _is_wrapper(env, "TimeLimit", "OrderEnforcing"):  # they cost time, and a driver does their work
            env = env.env
        self.env = env
        if self.source.primed:
            self._reset(0)
        self._generators = _generators_in(env)

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()

    def reset(self, seed: int, limit: int) -> None:
        if self.source.fresh and self.used:
            self.close()
            with warnings.catch_warnings(action="ignore"):
                self._make()
        self.used, self.reward, self.length, self._steps = True, 0.0, 0, limit
        self.ended, self.last_reward = False, 0.0
        self.error: BaseException | None = None
        self._sums: dict[str, float] = {}
        self._info: Mapping[str, Any] = {}
        _seed_generators(self._generators, seed)
        seed_globals(seed)
        self._observe(self._reset(seed))
        self.latest[-1] = 1

    def _reset(self, seed: int) -> Value:
        self.heartbeat[BEATS] += 1
        self.heartbeat[PHASE] = STEPPING
        try:
            result = self.env.reset(seed=seed)
        except TypeError as error:
            if "unexpected keyword argument 'seed'" not in str(error):
                raise
            raise UsageError(
                f"the simulator's reset must take seed= and return (observation, info), as in Gymnasium: {error}."
            ) from None
        if not (isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], Mapping)):
            raise UsageError("the simulator's reset(seed=...) must return (observation, info), as in Gymnasium.")
        return result[0]

    def step(self, action: Value) -> None:
        """This runs at every step, so it checks only once something has gone wrong."""
        self.heartbeat[BEATS] += 1
        result = self.env.step(action)
        try:
            observation, reward, terminated, truncated, info = result
            self.last_reward = reward = float(reward.item() if type(reward) is np.ndarray else reward)
            self.length += 1
            if terminated or truncated or self.length >= self._steps:
                self.latest[-1], self.ended, self._info = 0, bool(terminated or truncated), info
            if info:
                self._add(info)
        except (TypeError, ValueError, AttributeError):
            raise UsageError(
                "the simulator's step must return (observation, reward, terminated, truncated, info), with one number, "
                f"two booleans and a dict, but returns {_shown(result)}."
            ) from None
        self.reward += reward
        if type(observation) is np.ndarray and observation.shape == self._array_shape and self.origin is None:
            self._slots[0][...] = self.given = observation
        else:
            self._observe(observation)

    def step_from(self, numbers: np.ndarray) -> None:
        """`step`, for compiled code: the action is float32 `[size]`, and an exception ends the episode."""
        try:
            self.step(self._to_action(numbers))
        except BaseException as error:
            self.error, self.latest[-1] = error, 0

    def _add(self, info: Mapping[str, Any]) -> None:
        sums = self._sums
        for name, value in info.items():
            if isinstance(value, NUMBERS):
                sums[name] = sums.get(name, 0.0) + float(value)
            elif type(value) is np.ndarray and _is_number(value):
                sums[name] = sums.get(name, 0.0) + value.item()

    def _observe(self, observation: Value) -> None:
        try:
            for slot, value in zip(self._slots, self.observations.split(observation), strict=True):
                if value is None:  # NumPy would take it for NaN
                    raise TypeError
                slot[...] = np.asarray(value).reshape(slot.shape)
        except (LookupError, TypeError, ValueError):
            raise UsageError(
                f"the simulator gives the observation {_shown(observation)}, which does not fit its observation_space, "
                f"{str(self.env.observation_space)[:300]}."
            ) from None
        self.given = observation
        if self.origin is not None:
            self.observation[:] = self.observations.numbers(observation) - self.origin

    def metrics(self) -> dict[str, float]:
        """Of an episode that is over: the sum of each number in `info`, and its last value."""
        sums = dict(list(self._sums.items())[:MOST_METRICS])
        last = {name: self._info[name] for name in sums if self._info and _is_number(self._info.get(name))}
        return {
            **{str(name): total for name, total in sums.items()},
            **{f"{name}_last": float(np.asarray(value).item()) for name, value in last.items()},
            "episode_length": float(self.length),
        }

    def film(self, seed: int, actions: np.ndarray, steps: Sequence[int]) -> list[np.ndarray]:
        """Plays an episode's actions `[T, size]` again, and gives the frame before each of `steps`."""
        frames = []
        self.reset(seed, len(actions))
        for step, action in enumerate(actions):
            if step in steps:
                frame = np.asarray(self.env.render())
                if frame.ndim != 3:
                    raise UsageError("the simulator's render must return an image, with render_mode='rgb_array'.")
                stride = -(-max(frame.shape) // FRAME_PIXELS)
                frames.append(frame[::stride, ::stride, :3].copy())
            self.step(self._to_action(action))
            if self.ended:
                break
        return frames


def seed_globals(seed: int) -> None:
    """Many simulators ignore their seed, and draw from these."""
    random.seed(seed)
    np.random.seed(seed)


def _generators_in(env: Env) -> list[Any]:
    """The random generators that a simulator holds, however deeply, or that its classes and their modules hold."""
    found, seen, waiting = [], {}, [env]
    while waiting:
        item = waiting.pop()
        if id(item) in seen or isinstance(item, type | types.ModuleType):
            continue
        seen[id(item)] = item  # kept alive, so that no other object gets its id
        if isinstance(item, GENERATORS):
            found.append(item)
        elif isinstance(item, dict | list | tuple):
            waiting += itertools.islice(item.values() if isinstance(item, dict) else item, SEARCHED_ITEMS)
        elif inspect.isroutine(item):
            waiting += [getattr(item, "__self__", None), *_generators_around(item)]
        else:
            kind: type = type(item)
            waiting += [*getattr(item, "__dict__", {}).values(), *_generators_of_class(kind)]
    return found


@functools.cache
def _generators_of_class(kind: type) -> list[Any]:
    members = [member for base in kind.__mro__ for member in vars(base).values()]
    own = [member for member in members if isinstance(member, GENERATORS)]
    return own + [generator for member in members for generator in _generators_around(member)]


def _generators_around(function: Any) -> list[Any]:
    """Those among the globals and the closure that a function uses."""
    if not inspect.isfunction(function):
        return []
    visible = [function.__globals__.get(name) for name in function.__code__.co_names]
    with contextlib.suppress(ValueError):  # an empty cell
        visible += [cell.cell_contents for cell in function.__closure__ or ()]
    return [value for value in visible if isinstance(value, GENERATORS)]


def _seed_generators(generators: Sequence[Any], seed: int) -> None:
    """One that was seeded only in `__init__` would make an episode depend on those that the worker played before."""
    for number, generator in enumerate(generators, 1):
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)([seed, number]).state
        else:
            generator.seed(int(np.random.SeedSequence([seed, number]).generate_state(1)[0]))


def _converter(space: Space) -> Callable[[np.ndarray], Value]:
    """From float32 `[size]` to a new member of the space."""
    if space.kind == "discrete" and not space.shape:
        return lambda vector: int(vector.item())
    if space.is_leaf:
        shape, dtype = space.shape, np.dtype(space.dtype)
        if len(shape) == 1:
            return lambda vector: vector.astype(dtype)
        return lambda vector: vector.astype(dtype).reshape(shape)
    converters = {id(leaf): _converter(leaf) for leaf in space.leaves}
    return lambda vector: space.cut(vector, lambda leaf: leaf.size, lambda leaf, piece: converters[id(leaf)](piece))


def _is_number(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return value.size == 1 and value.dtype.kind in "biuf"
    return isinstance(value, NUMBERS)


def _shown(value: object) -> str:
    if isinstance(value, np.ndarray):
        return f"{value.dtype}{list(value.shape)}"
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{name}: {_shown(x)}" for name, x in list(value.items())[:8]) + "}"
    if isinstance(value, tuple | list):
        return "(" + ", ".join(map(_shown, value[:8])) + (", ...)" if len(value) > 8 else ")")
    return type(value).__name__


def make(source: Source, rendering: bool) -> Env:
    env: Any = source.env
    arguments = dict(source.arguments)
    if plugins.is_file(env):
        env = _find(env)
    elif isinstance(env, str) or type(env).__name__ == "EnvSpec":
        return _registered(env, arguments | ({"render_mode": "rgb_array"} if rendering else {}), source.steps)
    if _is_instance(env):
        if arguments:
            raise UsageError("task.arguments are for a function that makes the simulator, but it is made already.")
        # A copy, so that it can be made anew. One that a file holds may have parts that cannot be copied.
        made = env if plugins.is_file(source.env) else copy.deepcopy(env)
    else:
        if rendering and "render_mode" in inspect.signature(env).parameters:
            arguments["render_mode"] = "rgb_array"
        _check_arguments(env, arguments)
        made = env(**arguments)
    inner = getattr(made, "unwrapped", made)
    if rendering and getattr(inner, "render_mode", None) != "rgb_array":
        inner.render_mode = "rgb_array"
    return made


def _check_arguments(maker: Callable[..., Env], arguments: Mapping[str, object]) -> None:
    try:
        signature = inspect.signature(maker)
    except (TypeError, ValueError):  # compiled code may have none
        return
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise UsageError(f"task.arguments do not fit the simulator's {signature}: {error}.") from None


def _take_over_limits(env: Env, steps: int | None) -> int | None:
    """The limit that a simulator's wrappers or its spec state. The user's `steps` replace it."""
    stated, inner = [], env
    while inner is not None:
        if _is_wrapper(inner, "TimeLimit", inherited=True):
            stated.append(inner._max_episode_steps)
            if steps not in (None, inner._max_episode_steps):
                inner._max_episode_steps = sys.maxsize
        inner = inner.env if _is_wrapper(inner, "Wrapper", inherited=True) else None
    return min(stated, default=getattr(getattr(env, "spec", None), "max_episode_steps", None))


def _is_wrapper(env: Env, *names: str, inherited: bool = False) -> bool:
    """Whether it is one of these classes of Gymnasium's, which need not be installed."""
    kinds = type(env).__mro__ if inherited else [type(env)]
    return any(kind.__name__ in names and kind.__module__.startswith("gym") for kind in kinds)


def _is_instance(found: object) -> bool:
    return not isinstance(found, type) and hasattr(found, "reset") and hasattr(found, "step")


def _find(reference: str) -> Any:
    """Without a name after the file's: `make`, or else the one class with a `step`, or the one function."""
    path, name = plugins.locate(reference)
    module = plugins.load(path, "simulator")
    if name or (callable(getattr(module, "make", None)) and module.make.__module__ == module.__name__):
        return plugins.find(f"{path}:{name or 'make'}", "simulator", lambda x: callable(x) or _is_instance(x))
    own = [x for x in vars(module).values() if isinstance(x, type) and x.__module__ == module.__name__]
    if any(hasattr(x, "step") for x in own):
        return plugins.find(path, "simulator", lambda x: isinstance(x, type) and hasattr(x, "step"))
    return plugins.find(path, "simulator", inspect.isfunction)


def _registered(env: Any, arguments: dict[str, Any], steps: int | None) -> Env:
    gymnasium = require("gymnasium", "gymnasium")
    arguments = {"disable_env_checker": True} | arguments | ({"max_episode_steps": steps} if steps else {})
    try:
        return gymnasium.make(env, **arguments)
    except TypeError as error:
        if "unexpected keyword argument" not in str(error):
            raise
        raise UsageError(f"task.arguments do not fit the simulator: {error}.") from None
    except (gymnasium.error.Error, ImportError) as error:
        extra = next((extra for word, extra in EXTRAS.items() if word in str(error).lower()), None)
        if extra and isinstance(error, gymnasium.error.DependencyNotInstalled | ModuleNotFoundError):
            raise UsageError(
                f"{getattr(env, 'id', env)} needs more packages: pip install 'gymnasium[{extra}]'"
            ) from None
        raise UsageError(
            f"Gymnasium cannot make {getattr(env, 'id', env)!r}: {error} "
            "task.env takes a registered id, package:id for one that a package registers, or file.py:make."
        ) from None
