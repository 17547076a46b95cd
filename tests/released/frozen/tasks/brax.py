"""Any Brax environment as a task."""

import difflib
from typing import Any, Literal

import jax

import neuroevo as ne


def brax(
    *,
    env: str = "inverted_pendulum",
    physics: Literal["generalized", "spring", "positional", "mjx"] = "generalized",
    steps: int = 1000,
    episodes: int = 1,
) -> ne.Task:
    """Control a Brax environment, such as inverted_pendulum or ant.

    Args:
        env: a name in Brax's registry.
        physics: Brax's pipeline. Scores from different pipelines cannot be compared.
        steps: the limit on an episode's length.
        episodes: episodes that each candidate plays in a generation.
    """
    envs = ne.require("brax.envs", "brax")
    names = list(envs._envs)  # Brax has no public list
    if env not in names:
        close = difflib.get_close_matches(env.lower(), names, n=1)
        hint = f"Did you mean {close[0]!r}?" if close else f"Choose from: {', '.join(names)}."
        raise ne.UsageError(f"unknown Brax environment {env!r}. {hint}")
    try:
        world = envs.get_environment(env, backend=physics)  # bare: `envs.create` would reset by itself
    except ValueError as error:
        raise ne.UsageError(f"Brax cannot run {env} with task.physics {physics!r}: {error}") from None

    def reset(key: jax.Array) -> tuple[Any, Any]:
        state = world.reset(key)
        return state, state.obs

    def step(key: jax.Array, state: Any, action: jax.Array) -> tuple[Any, Any, jax.Array, jax.Array]:
        try:
            state = world.step(jax.tree.map(lambda x: x, state), action)  # a copy: Brax writes into its input's dicts
        except TypeError as error:  # parts of Brax call what JAX has dropped
            raise ne.UsageError(f"Brax cannot run {env} with JAX {jax.__version__}: {error}") from error
        return state, state.obs, state.reward, state.done > 0

    # Environments whose motors have another range scale [-1, 1] to it themselves.
    actions = ne.Continuous(world.action_size)
    return ne.control(reset, step, actions=actions, steps=steps, episodes=episodes, defaults={"generations": 100})
