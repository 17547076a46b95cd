"""Tasks and strategies by name or by file."""

import dataclasses
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

from neuroevo import devices, plugins
from neuroevo import settings as checked
from neuroevo.errors import UsageError, unknown
from neuroevo.problem import Task
from neuroevo.search import Strategy

DEFAULT_STRATEGY = "open_es"


def task(name: str | Path, /, **settings: Any) -> Task:
    """A built-in task, or the one in `file.py` or `file.py:function`."""
    return _make("task", Task, name, task_factory(name), settings)


def strategy(name: str | Path = DEFAULT_STRATEGY, /, **settings: Any) -> Strategy:
    """A built-in strategy, one of evosax's by its lower-case name, or the one in `file.py` or `file.py:name`."""
    return _make("strategy", Strategy, name, strategy_factory(name), settings)


def task_factory(name: str | Path) -> Callable[..., Any]:
    devices.claim_cores()  # the file may start JAX
    builtin = plugins.builtin("tasks")
    if not plugins.is_file(name) and name not in builtin:
        raise unknown("task", str(name), builtin)
    found = plugins.find(builtin.get(str(name), name), "task", lambda x: inspect.isfunction(x) or isinstance(x, Task))
    return (lambda: found) if isinstance(found, Task) else found


def strategy_factory(name: str | Path) -> Callable[..., Any]:
    devices.claim_cores()
    builtin = plugins.builtin("strategies")
    if not plugins.is_file(name) and name not in builtin:
        raise unknown("strategy", str(name), builtin)
    return plugins.find(builtin.get(str(name), name), "strategy", inspect.isfunction)


def _make(kind: str, record: type, name: str | Path, factory: Callable[..., Any], given: dict[str, Any]) -> Any:
    if "name" in checked.describe(factory):
        raise UsageError(f"a {kind}'s function cannot have an argument called `name`: config files use it. Rename it.")
    given = checked.check(kind, factory, given)
    made: Any = factory(**given)
    if not isinstance(made, record):
        raise UsageError(f"the {kind} {name} must return a ne.{record.__name__}, but returns {type(made).__name__}.")
    name = plugins.absolute(name) if plugins.is_file(name) else str(name)
    return dataclasses.replace(made, _origin=checked.Origin(name, given, checked.resolved(factory, given)))  # type: ignore[type-var]
