"""Any MuJoCo Playground environment as a task."""

import difflib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

import neuroevo as ne


def playground(*, env: str = "CartpoleBalance", steps: int | None = None, episodes: int = 1) -> ne.Task:
    """Control a MuJoCo Playground environment, such as CartpoleBalance or CheetahRun.

    Args:
        env: a name in Playground's registry. Its robots download their models on first use.
        steps: the limit on the number of actions in an episode. By default the environment's own.
        episodes: episodes that each candidate plays in a generation.
    """
    registry = ne.require("mujoco_playground", "playground").registry
    try:
        config = registry.get_default_config(env)
    except ValueError:
        names = {name.lower(): name for name in registry.ALL_ENVS}
        close = difflib.get_close_matches(env.lower(), names, n=1)
        hint = f"Did you mean {names[close[0]]!r}?" if close else f"Choose from: {', '.join(names.values())}."
        raise ne.UsageError(f"unknown Playground environment {env!r}. {hint}") from None
    if "impl" in config:
        config.impl = "jax"  # the default, Warp, is made for NVIDIA GPUs and sizes its buffers for one batch size
    try:
        world = registry.load(env, config)
    except Exception as error:  # a failed download, or a model that the installed MuJoCo does not accept
        raise ne.UsageError(f"Playground could not load {env}: {type(error).__name__}: {error}") from error

    def observe(state: Any) -> Any:
        # The other entries are privileged: they are meant for a critic, and a real robot would not have them.
        return state.obs["state"] if isinstance(state.obs, Mapping) and "state" in state.obs else state.obs

    def reset(key: jax.Array) -> tuple[Any, Any]:
        state = world.reset(key)
        return state, observe(state)

    def step(key: jax.Array, state: Any, action: jax.Array) -> tuple[Any, Any, jax.Array, jax.Array]:
        state = jax.tree.map(lambda x: x, state)  # a copy: Playground writes into its input's dicts
        reward, done = jnp.zeros(()), jnp.zeros((), bool)
        for _ in range(config.action_repeat):
            state = world.step(state, action)
            reward, done = jnp.where(done, reward, reward + state.reward), done | (state.done > 0)
        return state, observe(state), reward, done

    if steps is None:
        steps = config.episode_length // config.action_repeat
    return ne.control(reset, step, actions=ne.Continuous(world.action_size), steps=steps, episodes=episodes)
