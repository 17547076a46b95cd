"""Config files: TOML with the settings of a run at the top, then [task], [network] and [strategy]."""

import dataclasses
import difflib
import os
import tomllib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import tomli_w

from neuroevo.base import migrations, plugins, settings
from neuroevo.base.errors import UsageError, unknown
from neuroevo.base.settings import SECTIONS
from neuroevo.engine import catalog
from neuroevo.engine.experiment import Experiment, Options
from neuroevo.engine.layers import Table
from neuroevo.formats import files
from neuroevo.model import network as networks
from neuroevo.model.network import Network

PYTHON = "<python>"  # stands for what a Python program built, and a file cannot say
INIT, MASK = "init.npz", "mask.npz"  # a run's own copies of its starting policy, and of a mask that was no file

# Settings of a built-in task that change no result, and so may differ between hosts and on a resume.
OF_THE_HOST = {"gymnasium": ("task.workers", "task.timeout")}


def read(path: Path) -> dict[str, Any]:
    """The file as it stands, with every section present."""
    try:
        raw = path.read_bytes()
        content = tomllib.loads(raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"))
    except OSError as error:
        raise UsageError(f"cannot read the config {path}: {error.strerror}. Check the path.") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML: {error}.") from None
    if "\\x00" in repr(content):
        raise UsageError(f"{path} has a null character in a name or value. Remove it.")
    files.check_format(path, {"format": content.get("format", files.FORMAT)})
    for section in SECTIONS:
        value = content.setdefault(section, {})
        if isinstance(value, str) and section != "network":
            content[section] = {"name": value}
        elif not isinstance(value, dict):
            raise UsageError(f"{path}: `{section}` must be a table, as in [{section}].")
        if not isinstance(content[section].get("name", ""), str):
            raise UsageError(f"{path}: {section}.name must be a name or a file, in quotes.")
    return content


def load(path: Path, moved: Mapping[str, str] = {}, *, run_code: bool = True) -> dict[str, Any]:
    """The settings to run, with paths taken from the file's own folder, and those that have `moved` replaced.

    Only the task's function can tell which of its settings are paths. Without `run_code` its file is not run, and
    they stay as they are written.
    """
    content, base = migrations.config(read(path)), path.resolve().parent
    known = [*settings.describe(Options), *SECTIONS]
    for key in content:
        if key not in known:
            raise UsageError(f"{path}: {misplaced('key', key, known)}")
    for section, key in (("task", "name"), ("strategy", "name"), *(("network", name) for name in networks.CODE)):
        if key in content[section]:
            content[section][key] = _located(content[section][key], base, moved)
    content = with_paths(content, Options, base, moved)
    content["network"] = with_paths(content["network"], Network, base, moved)
    task = content["task"]
    if run_code and task.get("name", PYTHON) != PYTHON:
        content["task"] = with_paths(task, catalog.task_factory(task["name"]), base, moved)
    return content


def with_paths(table: Table, function: Callable[..., Any], base: Path, moved: Mapping[str, str]) -> Table:
    """The settings of `function`, with a full path for each that names a file."""
    found = dict(table)
    for name, setting in settings.describe(function).items():
        value = table.get(name)
        if isinstance(value, str) and value not in ("none", PYTHON) and Path in settings.options(setting.kind):
            found[name] = base / os.path.expanduser(moved.get(value, value))
        elif isinstance(value, str) and settings.is_code(setting.kind):
            found[name] = _located(value, base, moved)
    return found


def _located(code: Any, base: Path, moved: Mapping[str, str]) -> Any:
    if isinstance(code, list):
        return [_located(item, base, moved) for item in code]
    if not plugins.is_file(code):
        return code
    file, name = plugins.locate(base / os.path.expanduser(code))
    return moved.get(str(file), str(file)) + (name and f":{name}")


def misplaced(kind: str, name: str, known: Iterable[str], dashes: str = "") -> UsageError:
    """The error for an unknown name at the top level, which is often one of a section's."""
    default = catalog.strategy_factory(catalog.DEFAULT_STRATEGY)
    for section, function in (("network", Network), ("strategy", default)):
        if name in settings.describe(function):
            return UsageError(f"unknown {kind} {dashes + name!r}. Did you mean '{dashes}{section}.{name}'?")
    choices = [dashes + (x.replace("_", "-") if dashes else x) for x in known]
    if dashes and not difflib.get_close_matches(dashes + name, choices):
        return UsageError(
            f"unknown {kind} '--{name}'. If it is the task's, write --task.{name}. --help lists them all."
        )
    return unknown(kind, dashes + name, choices)


def _plain(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    if isinstance(value, Path):
        return str(value)
    return "none" if value is None else value if isinstance(value, bool | int | float | str) else PYTHON


def _table(values: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """A default that TOML cannot hold is left out, since its function supplies it again."""
    plain = {name: _plain(value) for name, value in values.items()}
    return {name: value for name, value in plain.items() if name in given or not made_in_python(value)}


def made_in_python(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(made_in_python, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and value == PYTHON


def describe(experiment: Experiment) -> dict[str, Any]:
    """Every setting, as config.toml holds it. TOML has no null, so None is "none"."""
    content = {name: _plain(value) for name, value in dataclasses.asdict(experiment.options).items()}
    if experiment.start is not None:
        content["init"] = INIT
    task, strategy = (_section(part._origin) for part in (experiment.task, experiment.strategy))
    if not plugins.is_file(task["name"]):  # in a user's file, a setting of the same name may mean something else
        task |= {name: x for name, x in experiment.task._settled.items() if task.get(name) in ("none", "auto")}
    return content | {"task": task, "network": _network(experiment.network), "strategy": strategy}


def _section(origin: settings.Origin | None) -> dict[str, Any]:
    return {"name": PYTHON} if origin is None else {"name": origin.name, **_table(origin.settings, origin.given)}


def _network(network: Network) -> dict[str, Any]:
    def located(neuron: Any) -> Any:
        if isinstance(neuron, tuple):
            return tuple(map(located, neuron))
        return plugins.absolute(neuron) if plugins.is_file(neuron) else neuron

    values = networks.as_dict(network) | {name: located(getattr(network, name)) for name in networks.CODE}
    if isinstance(network.mask, Mapping):
        values["mask"] = MASK
    return {name: _plain(value) for name, value in values.items()}


def flatten(content: Mapping[str, Any]) -> dict[str, bool | int | float | str]:
    """Each setting under the name of its flag, as a number, a boolean or the words that would follow the flag."""

    def cell(value: Any) -> bool | int | float | str:
        if isinstance(value, list):
            return " ".join(map(str, value))
        return value if isinstance(value, int | float) else str(value)

    flat = {flag(section, name): value for section in SECTIONS for name, value in content[section].items()}
    flat |= {name: value for name, value in content.items() if name not in SECTIONS}
    return {name: cell(value) for name, value in flat.items()}


def flag(section: str, name: str) -> str:
    return section if name == "name" else f"{section}.{name}"


def comparable(content: Mapping[str, Any]) -> dict[str, Any]:
    """`flatten`, with each absolute path cut down to its file's name. Folders differ between hosts, and move."""

    def short(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: short(item) for name, item in value.items()}
        if isinstance(value, list):
            return [short(item) for item in value]
        return os.path.basename(value) if isinstance(value, str) and os.path.isabs(value) else value

    flat = flatten(short(dict(content)))
    return {name: value for name, value in flat.items() if name not in OF_THE_HOST.get(str(flat.get("task")), ())}


def text(content: Mapping[str, Any]) -> str:
    return tomli_w.dumps({"format": files.FORMAT, **content})


def write(path: Path, content: Mapping[str, Any]) -> None:
    files.write(path, text(content))
