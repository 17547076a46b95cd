"""The level of a curriculum, as a task sees it: a float32 from 0, the easiest, to 1, the task itself.

It travels with the net, so it also reaches a task through a fitness that wraps another's.
"""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from neuroevo.model.net import Net

FULL = 1.0


def takes_level(function: Callable[..., Any] | None, arguments: int) -> bool:
    """Whether `function` still needs an argument `level` after its usual `arguments`.

    One with a default does not count: that is how closures and `functools.partial` bind a setting of the same name.
    """
    if function is None:
        return False
    try:
        signature = inspect.signature(function)
        filled = signature.bind_partial(*[None] * arguments).arguments
    except (TypeError, ValueError):  # calling it will say what is wrong
        return False
    level = signature.parameters.get("level")
    if level is None or level.kind not in (level.POSITIONAL_OR_KEYWORD, level.KEYWORD_ONLY):
        return False
    return level.default is level.empty and "level" not in filled


def call(function: Callable[..., Any], *arguments: Any, level: Array | None) -> Any:
    """`function(*arguments)`, with the level if it takes one. None is the full level."""
    if takes_level(function, len(arguments)):
        return function(*arguments, level=or_full(level))
    return function(*arguments)


def or_full(level: Array | None) -> Array:
    return jnp.float32(FULL) if level is None else level


def at(net: Net, level: ArrayLike | None) -> Net:
    """The net, to be judged at this level."""
    return net if level is None else replace(net, _level=jnp.asarray(level, jnp.float32))
