"""From what the user named to a simulator, inside a worker."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from neuroevo.base import plugins
from neuroevo.base.errors import UsageError, require
from neuroevo.problems.simulators.messages import Source

Env = Any  # any object with Gymnasium's interface
EXTRAS = {"box2d": "box2d", "mujoco": "mujoco", "pygame": "classic-control"}  # Gymnasium's, by what is missing
IDLE_WRAPPERS = ("TimeLimit", "OrderEnforcing")  # a worker counts the steps itself, and always resets first


def make(source: Source, rendering: bool) -> Env:
    env: Any = source.env
    arguments = dict(source.arguments)
    if plugins.is_file(env):
        env = _find(env)
    elif _is_registered(env):
        return _registered(env, arguments | ({"render_mode": "rgb_array"} if rendering else {}), source.steps)
    if is_instance(env):
        if arguments:
            raise UsageError("task.arguments are for a function that makes the simulator, but it is made already.")
        made = env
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


def bare(env: Env, source: Source) -> Env:
    """Without the wrappers that `gymnasium.make` put around it, which cost time at every step."""
    while _is_registered(source.env) and type(env).__name__ in IDLE_WRAPPERS:
        env = env.env
    return env


def _is_registered(env: object) -> bool:
    return (isinstance(env, str) and not plugins.is_file(env)) or type(env).__name__ == "EnvSpec"


def is_instance(found: object) -> bool:
    return not isinstance(found, type) and hasattr(found, "reset") and hasattr(found, "step")


def _find(reference: str) -> Any:
    """Without a name after the file's: `make`, or else the one class with a `step`, or the one function."""
    path, name = plugins.locate(reference)
    module = plugins.load(path, "simulator")
    if name or (callable(getattr(module, "make", None)) and module.make.__module__ == module.__name__):
        return plugins.find(f"{path}:{name or 'make'}", "simulator", lambda x: callable(x) or is_instance(x))
    own = [x for x in vars(module).values() if isinstance(x, type) and x.__module__ == module.__name__]
    if any(hasattr(x, "step") for x in own):
        return plugins.find(path, "simulator", lambda x: isinstance(x, type) and hasattr(x, "step"))
    return plugins.find(path, "simulator", inspect.isfunction)


def _registered(env: Any, arguments: dict[str, Any], steps: int | None) -> Env:
    gymnasium = require("gymnasium", "gymnasium")
    try:
        return gymnasium.make(env, max_episode_steps=steps, disable_env_checker=True, **arguments)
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
