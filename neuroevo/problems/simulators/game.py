"""The user's simulator inside a worker: stepping it, and checking what it gives. It needs no JAX."""

import copy
import pickle
import random
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from neuroevo.base.errors import UsageError
from neuroevo.model import spaces
from neuroevo.model.spaces import Space, Value
from neuroevo.problems.simulators import making
from neuroevo.problems.simulators.making import Env
from neuroevo.problems.simulators.messages import BEATS, MAKING, MOST_METRICS, OURS, PHASE, STEPPING, Source, Survey

INTERFACE = ("reset", "step", "observation_space", "action_space")
TRIAL_STEPS = 30  # of each episode of a survey
FRAME_PIXELS = 1000  # a larger frame is thinned before it is sent
NUMBERS = (float, int, np.floating, np.integer, np.bool_)


class Game:
    """One simulator.

    Attributes:
        said: float32: all numbers of the latest observation, and then 1 if the episode goes on.
        observation: the first part of that.
        limit: the simulator's own on an episode's steps, if it states one.
        ended: whether the simulator has ended the episode.
        error: what `step_from` caught.
    """

    def __init__(self, source: Source, pulse: memoryview, *, rendering: bool = False) -> None:
        self.source, self.pulse, self.rendering, self.used = source, pulse, rendering, False
        self.env = self._make()
        self.observations = spaces.describe(self.env.observation_space, "observation")
        self.actions = spaces.describe(self.env.action_space, "action")
        self.said = np.zeros(self.observations.size + 1, np.float32)
        self.observation = self.said[:-1]
        self._slots = self.observations.split(self.observations.cut(self.observation, _size, _shaped))
        self._array_shape = self.observations.shape if self.observations.is_leaf else None
        self._to_action = _converter(self.actions)

    def _make(self) -> Env:
        self.pulse[PHASE] = MAKING
        _seed_globals(0)
        env = making.make(self.source, self.rendering)
        self.pulse[PHASE] = OURS
        if missing := [name for name in INTERFACE if getattr(env, name, None) is None]:
            raise UsageError(
                f"the simulator, a {type(env).__name__}, has no {missing[0]}. Give it Gymnasium's interface."
            )
        self.limit: int | None = getattr(getattr(env, "spec", None), "max_episode_steps", None)
        return making.bare(env, self.source)

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()

    def reset(self, seed: int, limit: int) -> None:
        if self.source.fresh and self.used:
            self.close()
            with warnings.catch_warnings(action="ignore"):
                self.env = self._make()
        self.used, self.reward, self.length, self._steps = True, 0.0, 0, limit
        self.ended, self.last_reward = False, 0.0
        self.error: BaseException | None = None
        self._sums: dict[str, float] = {}
        self._info: Mapping[str, Any] = {}
        _seed_globals(seed)
        self.pulse[BEATS] += 1
        self.pulse[PHASE] = STEPPING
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
        self._observe(result[0])
        self.said[-1] = 1

    def step(self, action: Value) -> None:
        """This runs at every step, so it checks only once something has gone wrong."""
        self.pulse[BEATS] += 1
        result = self.env.step(action)
        try:
            observation, reward, terminated, truncated, info = result
            self.last_reward = reward = float(reward.item() if type(reward) is np.ndarray else reward)
            self.length += 1
            if terminated or truncated or self.length >= self._steps:
                self.said[-1], self.ended, self._info = 0, bool(terminated or truncated), info
            if info:
                self._add(info)
        except (TypeError, ValueError, AttributeError):
            raise UsageError(
                "the simulator's step must return (observation, reward, terminated, truncated, info), with one number, "
                f"two booleans and a dict, but returns {_shown(result)}."
            ) from None
        self.reward += reward
        if type(observation) is np.ndarray and observation.shape == self._array_shape:
            self._slots[0][...] = observation
        else:
            self._observe(observation)

    def step_from(self, numbers: np.ndarray) -> None:
        """`step`, for compiled code: the action is float32 `[size]`, and an exception ends the episode."""
        try:
            self.step(self._to_action(numbers))
        except BaseException as error:
            self.error, self.said[-1] = error, 0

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


def survey(source: Source, pulse: memoryview) -> Survey:
    """Tries the simulator with random actions, so that a mistake in it shows before any long work."""
    game = Game(source, pulse)
    space = game.env.action_space
    space.seed(0)
    actions = [space.sample() for _ in range(TRIAL_STEPS)]

    def course(game: Game, seed: int) -> bytes:
        game.reset(seed, game.limit or TRIAL_STEPS)
        seen = [game.observation.copy()]
        for action in actions:
            game.step(copy.deepcopy(action))
            seen.append(game.observation.copy())
            if not game.said[-1]:
                break
        return pickle.dumps((np.array(seen), game.reward))

    first, _, again = course(game, 0), course(game, 1), course(game, 0)
    modes = [*(getattr(game.env, "metadata", None) or {}).get("render_modes", ()), getattr(game.env, "render_mode", "")]
    game.close()
    repeats = first == again
    if not repeats and not making.is_instance(source.env):
        with warnings.catch_warnings(action="ignore"):
            game = Game(source, pulse)
        repeats = first == course(game, 0)
        game.close()
    return Survey(game.observations, game.actions, game.limit, "rgb_array" in modes, repeats, first != again)


def _seed_globals(seed: int) -> None:
    """Many simulators ignore their seed, and draw from these."""
    random.seed(seed)
    np.random.seed(seed)


def _size(leaf: Space) -> int:
    return leaf.size


def _shaped(leaf: Space, piece: np.ndarray) -> np.ndarray:
    return piece.reshape(leaf.shape)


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
    return lambda vector: space.cut(vector, _size, lambda leaf, piece: converters[id(leaf)](piece))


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
