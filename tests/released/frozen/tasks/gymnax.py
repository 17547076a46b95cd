"""Any gymnax environment as a task."""

import difflib
from typing import Any

import jax
import numpy as np

import neuroevo as ne


def gymnax(*, env: str = "CartPole-v1", steps: int | None = None, episodes: int = 4) -> ne.Task:
    """Control a gymnax environment, such as Acrobot-v1 or Breakout-MinAtar.

    Args:
        env: a name in gymnax's registry.
        steps: the limit on an episode's length. By default the environment's own.
        episodes: episodes that each candidate plays in a generation.
    """
    package = ne.require("gymnax", "gymnax")
    spaces = ne.require("gymnax.environments.spaces", "gymnax")
    if env not in package.registered_envs:
        names = {name.lower(): name for name in package.registered_envs}
        close = difflib.get_close_matches(env.lower(), names, n=1)
        hint = f"Did you mean {names[close[0]]!r}?" if close else f"Choose from: {', '.join(names.values())}."
        raise ne.UsageError(f"unknown gymnax environment {env!r}. {hint}")
    try:
        world, params = package.make(env)
    except OSError as error:
        raise ne.UsageError(f"gymnax could not fetch the data of {env}: {error}") from None
    if steps is not None:
        params = params.replace(max_steps_in_episode=steps)

    space, seen = world.action_space(params), world.observation_space(params)
    actions: ne.Discrete | ne.Continuous
    if isinstance(space, spaces.Discrete):
        actions = ne.Discrete(int(space.n))
    elif isinstance(space, spaces.Box):
        low, high = (tuple(np.broadcast_to(bound, space.shape).ravel().tolist()) for bound in (space.low, space.high))
        actions = ne.Continuous(len(low), low=low, high=high)
    else:
        raise ne.UsageError(f"{env} has a {type(space).__name__} action space, but only Discrete and Box will do.")

    def encode(observation: Any) -> Any:
        # The number of a state is a name, not a magnitude.
        return jax.nn.one_hot(observation, seen.n) if isinstance(seen, spaces.Discrete) else observation

    def reset(key: jax.Array) -> tuple[Any, Any]:
        observation, state = world.reset(key, params)
        return state, encode(observation)

    def step(key: jax.Array, state: Any, action: jax.Array) -> tuple[Any, Any, jax.Array, jax.Array]:
        observation, state, reward, terminated, truncated, _ = world.step(
            key, state, action.reshape(space.shape), params
        )
        # gymnax starts the next episode by itself, so either flag has to end this one.
        return state, encode(observation), reward.reshape(()), (terminated | truncated).reshape(())

    return ne.control(reset, step, actions=actions, steps=int(params.max_steps_in_episode), episodes=episodes)
