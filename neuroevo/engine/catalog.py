"""Tasks and strategies by name or by file."""

import copy
import dataclasses
import importlib
import inspect
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from neuroevo.base import devices, plugins
from neuroevo.base import settings as checked
from neuroevo.base.errors import UsageError, unknown
from neuroevo.problems.task import Task
from neuroevo.search import descent
from neuroevo.search.strategy import Strategy

DEFAULT_STRATEGY = "open_es"
GRADIENT = "gradient"  # no plug-in: the engine has to differentiate the task for it
MAKERS = {"Strategy", "from_evosax", "mirrored_es", "strategy"}  # a function that calls one makes a strategy


def task(name: str | Path, /, **settings: Any) -> Task:
    """A built-in task, or the one in `file.py` or `file.py:function`."""
    return _make("task", Task, name, task_factory(name), settings)


def strategy(name: str | Path | type = DEFAULT_STRATEGY, /, **settings: Any) -> Strategy:
    """A built-in strategy, one of evosax's by its lower-case name or class, or the one in `file.py[:name]`."""
    factory = strategy_factory(name)
    if isinstance(name, type):  # no config file can name it
        return factory(**checked.check("strategy", factory, settings))
    return _make("strategy", Strategy, name, factory, settings)


def task_factory(name: str | Path) -> Callable[..., Any]:
    devices.claim_cores()  # the file may start JAX
    builtin = plugins.builtin("tasks")
    if not plugins.is_file(name) and name not in builtin:
        raise _unknown_task(str(name), list(builtin))
    found = plugins.find(builtin.get(str(name), name), "task", lambda x: inspect.isfunction(x) or isinstance(x, Task))
    return (lambda: found) if isinstance(found, Task) else found


def _unknown_task(name: str, builtin: list[str]) -> UsageError:
    """A data file or a simulator's id is no task, but a setting of one."""
    if re.search(r"-v\d+$", name):
        return UsageError(f"unknown task {name!r}. For a simulator, use the task gymnasium, with --task.env {name}.")
    if Path(name).suffix and os.path.isfile(name):
        return UsageError(f"unknown task {name!r}. For a data file, use the task dataset, with --task.train {name}.")
    if os.path.isdir(name):
        return UsageError(f"unknown task {name!r}. For recordings, use the task dataset, with --task.train {name}.")
    return unknown("task", name, builtin)


def strategy_names() -> list[str]:
    """The evosax algorithms that no built-in file replaces. This imports evosax, which starts JAX."""
    return sorted(set(_adapter().registry()) - set(plugins.builtin("strategies")))


def strategy_factory(name: str | Path | type) -> Callable[..., Any]:
    devices.claim_cores()
    builtin = plugins.builtin("strategies")
    if _is_algorithm(name):
        return _adapter().factory(name)
    if not isinstance(name, str | Path):
        raise UsageError(f"a strategy is a name, a .py file or a subclass of an evosax algorithm, not {name!r}.")
    if name == GRADIENT:
        return descent.gradient
    if plugins.is_file(name) or name in builtin:
        return _strategy_in(builtin.get(str(name), name))
    if name not in strategy_names():
        raise unknown("strategy", str(name), [*builtin, GRADIENT, *strategy_names()])
    return _adapter().factory(_adapter().registry()[name])


def _adapter() -> Any:
    return importlib.import_module("neuroevo.search.evosax")  # slow, so only on demand


def _is_algorithm(found: Any) -> bool:
    return isinstance(found, type) and any(base.__module__ == "evosax.algorithms.base" for base in found.__mro__)


def _strategy_in(reference: str | Path) -> Callable[..., Any]:
    """A file may build one form from another. So a factory is preferred to a record, and a record to a class."""
    path, name = plugins.locate(reference)
    module = plugins.load(path, "strategy")
    members = {key: value for key, value in vars(module).items() if not key.startswith("_")}
    own = [value for value in members.values() if getattr(value, "__module__", None) == module.__name__]

    def is_factory(found: Any) -> bool:
        if not inspect.isfunction(found):
            return False
        return found.__name__ in (path.stem, "strategy") or bool(MAKERS & set(found.__code__.co_names))

    forms: list[Callable[[Any], bool]] = [is_factory, lambda found: isinstance(found, Strategy), _is_algorithm]
    records = [value for value in members.values() if isinstance(value, Strategy)]
    accepts = next((form for form in forms if any(map(form, own + records))), None)
    if not name and accepts is None and {"ask", "tell"} & set(members):
        return lambda: _from_functions(path, members)
    found = plugins.find(
        reference,
        "strategy",
        accepts if accepts and not name else lambda x: inspect.isfunction(x) or any(form(x) for form in forms),
    )
    if isinstance(found, Strategy):
        return lambda: found
    return _adapter().factory(found) if _is_algorithm(found) else found


def _from_functions(path: Path, members: dict[str, Any]) -> Strategy:
    for name, form in (("init", "key, genome"), ("ask", "key, state"), ("tell", "key, state, population, fitness")):
        if not callable(members.get(name)):
            raise UsageError(f"{path.name} defines no {name}({form}). A strategy needs init, ask and tell.")

    def mean(state: Any) -> Any:
        centre = state.get("mean", state) if isinstance(state, dict) else getattr(state, "mean", None)
        if not (isinstance(centre, dict) and all("." in str(key) for key in centre)):  # as in layer0.input
            raise UsageError(f"cannot find the genome in the state of {path.name}. Define mean(state) to return it.")
        return centre

    parts: dict[str, Any] = {"mean": mean} | members
    return Strategy(**{field.name: parts[field.name] for field in dataclasses.fields(Strategy) if field.name in parts})


def _make(kind: str, record: type, name: str | Path, factory: Callable[..., Any], given: dict[str, Any]) -> Any:
    if "name" in checked.describe(factory):
        raise UsageError(f"a {kind}'s function cannot have an argument called `name`: config files use it. Rename it.")
    given = checked.check(kind, factory, given)
    made: Any = factory(**given)
    if not isinstance(made, record):
        message = f"the {kind} {name} must return a ne.{record.__name__}, but returns {type(made).__name__}."
        if record is Task and hasattr(made, "reset") and hasattr(made, "step"):
            message += f" For a simulator, use the task gymnasium, with --task.env {name}."
        raise UsageError(message)
    name = plugins.absolute(name) if plugins.is_file(name) else str(name)
    made = copy.copy(made)  # a file may give the same record every time
    object.__setattr__(made, "_origin", checked.Origin(name, given, checked.resolved(factory, given)))
    return made
