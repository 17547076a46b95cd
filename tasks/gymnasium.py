"""Any simulator with Gymnasium's interface as a task."""

import ast
from collections.abc import Callable, Sequence
from typing import Any

import neuroevo as ne


def gymnasium(
    *,
    env: Callable[..., Any] | str = "CartPole-v1",
    arguments: Sequence[str] = (),
    steps: int | None = None,
    episodes: int = 1,
    workers: int | None = None,
    timeout: float = 60.0,
) -> ne.Task:
    """Control a simulator that is no JAX function: one of Gymnasium's, or your own.

    Args:
        env: an id such as LunarLander-v3, or file.py:make for a function or class that makes the simulator.
        arguments: for making it, each as NAME=VALUE.
        steps: the limit on an episode's length. By default the simulator's own, or else 1,000.
        episodes: episodes that each candidate plays in a generation.
        workers: processes that step simulators. By default one for each core.
        timeout: the seconds that one reset or step may take before it counts as a hang.
    """
    given = dict(map(_argument, arguments))
    return ne.simulator(env, arguments=given, steps=steps, episodes=episodes, workers=workers, timeout=timeout)


def _argument(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not (equals and name.isidentifier()):
        raise ne.UsageError(f"task.arguments takes NAME=VALUE, as in continuous=true, but has {text!r}.")
    try:
        return name, ast.literal_eval(value.capitalize() if value in ("true", "false", "none") else value)
    except (ValueError, SyntaxError):
        return name, value
