"""The Bernoulli bandit of Duan et al., "RL²", in which a network must learn during each episode."""

import jax
import jax.numpy as jnp
from jax import Array

import neuroevo as ne


def bandit(*, arms: int = 5, pulls: int = 100, episodes: int = 32) -> ne.Task:
    """Find the arm that pays most often. Each episode has new odds, so the network must learn as it plays.

    It observes which arm it has just pulled, and whether that paid.

    Args:
        arms: each pays 1 with its own chance, which is drawn evenly from 0 to 1.
        pulls: the steps of an episode.
        episodes: episodes for each candidate in a generation.
    """
    if arms < 2 or pulls < 1:
        raise ne.UsageError("bandit needs arms >= 2 and pulls >= 1.")

    def reset(key: Array) -> tuple[Array, Array]:
        return jax.random.uniform(key, (arms,)), jnp.zeros(arms + 1)

    def step(key: Array, chances: Array, arm: Array) -> tuple[Array, Array, Array, bool]:
        pulled = jax.nn.one_hot(arm, arms)
        reward = jnp.where(jax.random.uniform(key) < (pulled * chances).sum(), 1.0, 0.0)
        return chances, jnp.append(pulled, reward), reward, False

    tuned = {
        "network": {"hidden": (16,), "recurrence": "none", "ticks": 2, "plasticity": "modulated"},
        "firing_target": None,  # a synapse only shows what it has learnt when its neuron fires
        "generations": 600,
        "validate_every": 50,
        "validation_episodes": 4096,  # the odds of one episode move its score by 17
        "test_episodes": 16384,
    }
    return ne.control(
        reset,
        step,
        actions=ne.Discrete(arms),
        steps=pulls,
        episodes=episodes,
        defaults=tuned,
        input_names=[*(f"pulled {arm}" for arm in range(arms)), "paid"],
        output_names=[f"pull {arm}" for arm in range(arms)],
    )
