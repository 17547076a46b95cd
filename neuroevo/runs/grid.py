"""A sweep's grid: its points, the names of their folders, and the experiment at each."""

import collections
import contextlib
import hashlib
import itertools
import math
import os
import re
from collections.abc import Hashable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from neuroevo.base import settings
from neuroevo.base.errors import UsageError, unknown
from neuroevo.base.settings import SECTIONS, Setting, Words
from neuroevo.engine import catalog
from neuroevo.engine.experiment import Experiment, Options
from neuroevo.engine.layers import Layer, Table, make_task, merge
from neuroevo.model.network import Network
from neuroevo.problems.task import Task
from neuroevo.runs import config as configs
from neuroevo.runs import stored

MOST_POINTS = 10_000
LONGEST_VALUE, LONGEST_NAME = 32, 200  # characters in a folder's name


class Choice(NamedTuple):
    """One of the values of a setting that is varied."""

    value: Any  # as it was given: the `Words` after a flag, or a Python value
    shown: Any  # a number, a boolean, a text or a list of those
    name: str  # for a folder


Choices = dict[str, Choice]  # a point of the grid: by each key, its value there


def _key(text: object) -> str:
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


class Grid:
    """Every combination of some values, and the experiment at each. Points share their task and back end if they can.

    Args:
        vary: each key, with its values.
        below: settings that give way to a point's task or strategy, as a config's do to a flag's.
        above: settings that hold for whichever task and strategy a point has.

    Attributes:
        points: by the name of their folders. The last key changes fastest.
    """

    def __init__(self, vary: Iterable[tuple[str, Any]], below: Layer, above: Layer) -> None:
        self.below, self.above, self.values = below, above, _values(vary)
        if not merge(below)["task"] and "task" not in self.values:
            raise UsageError("name a task first, as in: neuroevo sweep cartpole --vary strategy.sigma 0.1 0.2")
        axes = {key: self._choices(key) for key in self.values}
        combinations = [dict(zip(axes, chosen, strict=True)) for chosen in itertools.product(*axes.values())]
        self.points = {_folder_name(choices): choices for choices in combinations}
        self._tasks: dict[Hashable, Task] = {}
        self._backends: dict[Hashable, str] = {}

    def shown(self) -> dict[str, dict[str, Any]]:
        """The values at each point, as JSON holds them."""
        return {name: {key: x.shown for key, x in choices.items()} for name, choices in self.points.items()}

    def experiment(self, point: str, quiet: bool = True) -> Experiment:
        choices = self.points[point]
        given = self._settings(choices)
        of_task = tuple(choice.name for key, choice in choices.items() if key.partition(".")[0] == "task")
        if of_task not in self._tasks:
            self._tasks[of_task] = make_task(given["task"])
        # On an accelerator `auto` costs a trial, whose outcome does not depend on a sigma or a cost.
        shaping = tuple(
            choice.name
            for key, choice in choices.items()
            if key.startswith(("task", "network")) or not isinstance(choice.shown, float)
        )
        known = {"backend": self._backends[shaping]} if shaping in self._backends else {}
        experiment = stored.resolve_new(given, {"task": self._tasks[of_task]}, known, quiet=quiet)
        self._backends[shaping] = experiment.options.backend
        return experiment

    def _choices(self, key: str) -> list[Choice]:
        section, _, name = key.rpartition(".")
        # Only a task's or a strategy's setting can be a text that looks like a number, such as 007.
        tables = self._tables(section) if section in ("task", "strategy") else []
        kinds = [known[name].kind for table in tables if name in (known := _known(section, table))]
        choices = []
        for index, value in enumerate(self.values[key]):
            shown = _shown(_parsed(value, kinds) if isinstance(value, Words) else value, index)
            choices.append(Choice(value, shown, _harmless(text(shown))))
        names = collections.Counter(choice.name.lower() for choice in choices)  # some file systems ignore case
        if twice := [choice.shown for choice in choices if names[choice.name.lower()] > 1]:
            raise UsageError(f"{key} has the value {twice[0]!r} twice. Remove one.")
        return choices

    def _tables(self, section: str) -> list[Any]:
        """The settings of each task, or of each strategy, that a point may have."""
        names = [{section: _name(value)} for value in self.values.get(section, [])] or [{}]
        return [merge(self.below, name, self.above)[section] for name in names]

    def _settings(self, choices: Choices) -> Table:
        """A strategy is not given the settings that only the other strategies of the grid have."""
        names: Table = {key: _name(choices[key].value) for key in ("task", "strategy") if key in choices}
        given = merge(self.below, names, self.above)
        if "strategy" in names and isinstance(given["strategy"], dict):
            own = {*_known("strategy", given["strategy"])}
            foreign = {name for table in self._tables("strategy") for name in _known("strategy", table)} - own
            given["strategy"] = {name: value for name, value in given["strategy"].items() if name not in foreign}
        for key, choice in choices.items():
            section, _, name = key.rpartition(".")
            if section:
                given[section] = _settings_of(given[section], section, key)
                given[section][name] = _listed(choice.value, _known(section, given[section]).get(name))
            elif key not in names:
                given[key] = choice.value
        return given


def _values(vary: Iterable[tuple[str, Any]]) -> dict[str, list[Any]]:
    found: dict[str, list[Any]] = {}
    for flag, values in vary:
        key = _key(flag)
        if key in found:
            raise UsageError(f"{key} is varied twice. Give all of its values at once.")
        if isinstance(values, str | Mapping) or not isinstance(values, Iterable) or not (values := list(values)):
            raise UsageError(f"{key} needs a list of values, as in --vary {key} A B, or vary={{{key!r}: [A, B]}}.")
        found[key] = values
    if not found:
        raise UsageError("name a setting to vary and its values, as in: --vary strategy.sigma 0.1 0.2")
    if (count := math.prod(map(len, found.values()))) > MOST_POINTS:
        raise UsageError(f"the grid has {count:,} points, and a sweep takes up to {MOST_POINTS:,}. Split it.")
    return found


def _parsed(word: Words, kinds: Iterable[Any]) -> Any:
    """A number or a boolean where the word spells one, unless a setting of one of these `kinds` takes it as text."""
    for kind in kinds:
        with contextlib.suppress(UsageError):  # the point will say so
            value = settings.convert("", word, kind)
            if isinstance(value[0] if isinstance(value, tuple | list) else value, str | Path):
                return word[0]
    return settings.convert("", word, Any)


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


def _name(value: Any) -> Any:
    return value[0] if isinstance(value, Words) else value


def _settings_of(part: Any, section: str, key: str) -> Table:
    if isinstance(part, dict):
        return dict(part)
    if part._origin is None:
        raise UsageError(
            f"a {section} that was built in Python has no {key} to vary. Make one for each value, and vary {section!r}."
        )
    return {"name": part._origin.name, **part._origin.given}


def _known(section: str, part: Any) -> dict[str, Setting]:
    """The settings that a section takes, given its table or its object."""
    if section == "network":
        return settings.describe(Network)
    name = part.get("name", catalog.DEFAULT_STRATEGY) if isinstance(part, dict) else part._origin and part._origin.name
    factory = catalog.task_factory if section == "task" else catalog.strategy_factory
    return settings.describe(factory(name)) if name else {}


def _listed(value: Any, setting: Setting | None) -> Any:
    """For a setting that takes a list, the one word "64,32" or "64 32" stands for two."""
    if not (isinstance(value, Words) and setting and settings.is_list(setting.kind)) or os.path.isfile(value[0]):
        return value
    return Words(value[0].replace(",", " ").split())
