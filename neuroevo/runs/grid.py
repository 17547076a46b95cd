"""A sweep's grid: its points, the names of their folders, and the experiment at each."""

import hashlib
import itertools
import math
import os
import re
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from neuroevo.base import settings
from neuroevo.base.errors import UsageError, unknown
from neuroevo.base.settings import SECTIONS, Words
from neuroevo.engine import catalog
from neuroevo.engine.experiment import Experiment, Options
from neuroevo.engine.resolution import Layer, Table, make_task, merge
from neuroevo.model.network import Network
from neuroevo.problems.task import Task
from neuroevo.runs import config as configs
from neuroevo.runs import start

MOST_POINTS = 10_000
LONGEST_VALUE, LONGEST_NAME = 32, 200  # characters in a folder's name


class Choice(NamedTuple):
    """One of the values of a setting that is varied."""

    value: Any  # as it was given: the `Words` after a flag, or a Python value
    shown: Any  # a number, a boolean, a text or a list of those
    name: str  # for a folder


Choices = dict[str, Choice]  # a point of the grid: by each key, its value there


def key_of(text: object) -> str:
    """A flag without its dashes, in the spelling of a config."""
    key = str(text).lstrip("-").replace("-", "_")
    section, dot, name = key.partition(".")
    if "=" in key:
        raise UsageError(f"{text!r} is no setting. Put spaces between it and its values: --vary strategy.sigma 0.1 0.2")
    if key in ("seed", "seeds"):
        raise UsageError("seeds are not ranked against each other. Give them with --seeds (seeds=[...]).")
    if dot and section not in SECTIONS:
        raise unknown("setting", key, [f"{known}.{name}" for known in SECTIONS])
    if not dot and key not in (known := [*settings.describe(Options), "task", "strategy"]):
        raise configs.misplaced("setting", key, known)
    return section if name == "name" else key


def points(vary: Iterable[tuple[str, Any]]) -> dict[str, Choices]:
    """Every combination, by the name of its folder. The last key changes fastest."""
    axes: dict[str, list[Choice]] = {}
    for text, values in vary:
        key = key_of(text)
        if key in axes:
            raise UsageError(f"{key} is varied twice. Give all of its values at once.")
        if isinstance(values, str | Mapping) or not isinstance(values, Iterable) or not (values := list(values)):
            raise UsageError(f"{key} needs a list of values, as in --vary {key} A B, or vary={{{key!r}: [A, B]}}.")
        axes[key] = [_choice(value, index) for index, value in enumerate(values)]
        names = [choice.name.lower() for choice in axes[key]]  # some file systems ignore case
        if twice := [choice.shown for choice in axes[key] if names.count(choice.name.lower()) > 1]:
            raise UsageError(f"{key} has the value {twice[0]!r} twice. Remove one.")
    if not axes:
        raise UsageError("name a setting to vary and its values, as in: --vary strategy.sigma 0.1 0.2")
    if (count := math.prod(map(len, axes.values()))) > MOST_POINTS:
        raise UsageError(f"the grid has {count:,} points, and a sweep takes up to {MOST_POINTS:,}. Split it.")
    combinations = [dict(zip(axes, chosen, strict=True)) for chosen in itertools.product(*axes.values())]
    return {_folder_name(choices): choices for choices in combinations}


def _choice(value: Any, index: int) -> Choice:
    shown = _shown(settings.convert("", value, Any) if isinstance(value, Words) else value, index)
    return Choice(value, shown, _harmless(text(shown)))


def _shown(value: Any, index: int) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return [_shown(item, index) for item in value]
    if isinstance(value, bool | int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if value is None or isinstance(value, str | float | Path):
        return "none" if value is None else str(value)
    return f"{type(value).__name__}{index}"  # an object has no name but its place in the list


def text(shown: Any) -> str:
    """A value as it would follow --vary."""
    if isinstance(shown, list):
        return ",".join(map(text, shown))
    if isinstance(shown, float):
        return f"{shown:.12g}"
    return str(shown).lower() if isinstance(shown, bool) else str(shown)


def _harmless(value: str) -> str:
    """Letters, digits and a few signs. A value that has to lose any other is told from its like by a hash."""
    if len(value) <= LONGEST_VALUE and re.fullmatch(r"[\w.+-]+(,[\w.+-]+)*", value, re.ASCII):
        name = value.replace(",", "+")
        return f"{name}_" if name.endswith(".py") else name  # a folder is not to be taken for a file of code
    stem = re.sub(r"[^\w.+-]+", "_", os.path.basename(value), flags=re.ASCII)
    return f"{stem[: LONGEST_VALUE - 9]}-{_hash(value)}"


def _folder_name(choices: Choices) -> str:
    name = ",".join(f"{_harmless(key)}={choice.name}" for key, choice in choices.items())
    return name if len(name) <= LONGEST_NAME else f"{name[: LONGEST_NAME - 9]}-{_hash(name)}"


def _hash(value: str) -> str:
    return hashlib.sha256(os.fsencode(value)).hexdigest()[:8]


class Resolver:
    """Gives the experiment at a point. Points share their task and their back end where they can.

    Args:
        below: settings that give way to a point's task or strategy, as a config's do to a flag's.
        above: settings that hold for whichever task and strategy a point has.
    """

    def __init__(self, below: Layer, above: Layer) -> None:
        self.below, self.above = below, above
        self.tasks: dict[Hashable, Task] = {}
        self.backends: dict[Hashable, str] = {}

    def __call__(self, choices: Choices, grid: Iterable[Choices] = ()) -> Experiment:
        """The experiment at the point `choices`, which is one of `grid`."""
        given = self._settings(choices, grid)
        of_task = tuple(choice.name for key, choice in choices.items() if key.partition(".")[0] == "task")
        if of_task not in self.tasks:
            self.tasks[of_task] = make_task(given["task"])
        # On an accelerator `auto` costs a trial, whose outcome does not depend on a sigma or a cost.
        shaping = tuple(
            choice.name
            for key, choice in choices.items()
            if key.startswith(("task", "network")) or not isinstance(choice.shown, float)
        )
        known = {"backend": self.backends[shaping]} if shaping in self.backends else {}
        experiment = start.resolve_new(given, {"task": self.tasks[of_task]}, known)
        self.backends[shaping] = experiment.options.backend
        return experiment

    def _settings(self, choices: Choices, grid: Iterable[Choices]) -> Table:
        """A strategy is not given the settings that only the others of the `grid` have."""
        names: Table = {key: _name(choices[key].value) for key in ("task", "strategy") if key in choices}
        given = merge(self.below, names, self.above)
        if "strategy" in names and isinstance(given["strategy"], dict):
            foreign = _strategy_settings(grid) - _strategy_settings([choices])
            given["strategy"] = {name: value for name, value in given["strategy"].items() if name not in foreign}
        for key, choice in choices.items():
            section, _, name = key.rpartition(".")
            if section:
                given[section] = _settings_of(given[section], section, key)
                given[section][name] = _listed(choice.value, _function(section, given[section]), name)
            elif key not in names:
                given[key] = _listed(choice.value, Options, name)
        return given


def _name(value: Any) -> Any:
    return value[0] if isinstance(value, Words) else value


def _strategy_settings(grid: Iterable[Choices]) -> set[str]:
    """Those of all the strategies that these points give by a name or a file."""
    names = {name for choices in grid if isinstance(name := _name(choices["strategy"].value), str | Path)}
    return {setting for name in names for setting in settings.describe(catalog.strategy_factory(name))}


def _settings_of(part: Any, section: str, key: str) -> Table:
    if isinstance(part, dict):
        return dict(part)
    if part._origin is None:
        raise UsageError(
            f"a {section} that was built in Python has no {key} to vary. Make one for each value, and vary {section!r}."
        )
    return {"name": part._origin.name, **part._origin.given}


def _function(section: str, table: Table) -> Callable[..., Any]:
    if section == "network":
        return Network
    if section == "task":
        return catalog.task_factory(table["name"])
    return catalog.strategy_factory(table.get("name", catalog.DEFAULT_STRATEGY))


def _listed(value: Any, function: Callable[..., Any], name: str) -> Any:
    """For a setting that takes a list, the one word "64,32" or "64 32" stands for two."""
    setting = settings.describe(function).get(name)
    if not (isinstance(value, Words) and setting and settings.is_list(setting.kind)) or os.path.isfile(value[0]):
        return value
    return Words(value[0].replace(",", " ").split())


def shown(choices: Choices) -> dict[str, Any]:
    return {key: choice.shown for key, choice in choices.items()}


def share(items: Sequence[Any], index: int, count: int) -> Sequence[Any]:
    """One of `count` stretches of nearly equal length. Neighbours have most to gain from one compilation."""
    return items[math.ceil(index * len(items) / count) : math.ceil((index + 1) * len(items) / count)]
