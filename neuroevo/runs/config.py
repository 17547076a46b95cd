"""Config files: TOML with the settings of a run at the top, then [task], [network] and [strategy]."""

import dataclasses
import os
import re
import tomllib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import tomli_w

from neuroevo.base import plugins, settings
from neuroevo.base.errors import UsageError, unknown
from neuroevo.engine import catalog
from neuroevo.engine.experiment import Experiment, Options
from neuroevo.formats import files
from neuroevo.model.network import Network

SECTIONS = ("task", "network", "strategy")
PYTHON = "<python>"  # stands for what a Python program built, and a file cannot say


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


def load(path: Path, moved: Mapping[str, str] = {}) -> dict[str, Any]:
    """The settings to run, with paths taken from the file's own folder, and those that have `moved` replaced."""
    content, base = read(path), path.resolve().parent
    content.pop("format", None)
    known = [*settings.describe(Options), *SECTIONS]
    for key in content:
        if key not in known:
            raise UsageError(f"{path}: {misplaced('key', key, known)}")

    def anchor_code(value: Any) -> Any:
        if isinstance(value, list):
            return [anchor_code(item) for item in value]
        if not plugins.is_file(value):
            return value
        file, name = plugins.locate(base / os.path.expanduser(value))
        return moved.get(str(file), str(file)) + (name and f":{name}")

    def anchor(table: dict[str, Any], function: Callable[..., Any]) -> None:
        for name, setting in settings.describe(function).items():
            value = table.get(name)
            if isinstance(value, str) and value not in ("none", PYTHON) and Path in settings.options(setting.kind):
                table[name] = base / os.path.expanduser(moved.get(value, value))

    for section, key in (("task", "name"), ("strategy", "name"), ("network", "neuron")):
        if key in content[section]:
            content[section][key] = anchor_code(content[section][key])
    anchor(content, Options)
    anchor(content["network"], Network)
    if content["task"].get("name", PYTHON) != PYTHON:
        anchor(content["task"], catalog.task_factory(content["task"]["name"]))
    return content


def misplaced(kind: str, name: str, known: Iterable[str], dashes: str = "") -> UsageError:
    """The error for an unknown name at the top level, which is often one of a section's."""
    default = catalog.strategy_factory(catalog.DEFAULT_STRATEGY)
    for section, function in (("network", Network), ("strategy", default)):
        if name in settings.describe(function):
            return UsageError(f"unknown {kind} {dashes + name!r}. Did you mean '{dashes}{section}.{name}'?")
    return unknown(kind, dashes + name, [dashes + (x.replace("_", "-") if dashes else x) for x in known])


def _plain(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    if isinstance(value, Path):
        return str(value)
    return "none" if value is None else value if isinstance(value, bool | int | float | str) else PYTHON


def _table(values: Mapping[str, Any], given: Mapping[str, Any] = {}) -> dict[str, Any]:
    """TOML has no null. A default of None is left out, and so is a default that TOML cannot hold."""
    plain = {name: _plain(value) for name, value in values.items() if value is not None or name in given}
    return {name: value for name, value in plain.items() if name in given or not made_in_python(value)}


def made_in_python(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(made_in_python, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and value == PYTHON


def describe(experiment: Experiment) -> dict[str, Any]:
    """Every resolved setting."""
    network = {field.name: getattr(experiment.network, field.name) for field in dataclasses.fields(Network)}
    neuron = network["neuron"]
    each = [
        plugins.absolute(n) if plugins.is_file(n) else n for n in (neuron if isinstance(neuron, tuple) else [neuron])
    ]
    network["neuron"] = each if isinstance(neuron, tuple) else each[0]
    content = _table(dataclasses.asdict(experiment.options))
    for section in SECTIONS:
        if section == "network":
            content[section] = _table(network, {name: x for name, x in network.items() if x is not None})
        elif origin := getattr(experiment, section)._origin:
            content[section] = {"name": origin.name, **_table(origin.settings, origin.given)}
        else:
            content[section] = {"name": PYTHON}
    return content


def comparable(content: Mapping[str, Any]) -> dict[str, Any]:
    """The settings by their full names, without the folders in paths, which may differ between hosts."""
    flat = {name: value for name, value in content.items() if name not in SECTIONS}
    flat |= {f"{section}.{name}": value for section in SECTIONS for name, value in content[section].items()}
    return {name: re.sub(r"'[^']*/", "'", repr(value)) for name, value in flat.items()}


def write(path: Path, content: Mapping[str, Any]) -> None:
    files.write(path, tomli_w.dumps({"format": files.FORMAT, **content}))
