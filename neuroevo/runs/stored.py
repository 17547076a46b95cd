"""A stored run's settings and task, found again after files have moved."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from neuroevo.base import plugins, settings
from neuroevo.base.errors import UsageError
from neuroevo.engine import catalog
from neuroevo.engine.resolution import Layer, make_task, merge
from neuroevo.problems.task import Task
from neuroevo.reports import terminal
from neuroevo.runs import config as configs
from neuroevo.runs import fingerprints, folder
from neuroevo.runs.folder import CONFIG

CODE = ("neuron", "chip")  # the settings of a network that may be a user's code


def config(place: Path, changes: Layer) -> dict[str, Any]:
    """The run's settings, under the user's `changes`."""
    folder.require_run(place)
    changes, raw = merge(changes), configs.read(place / CONFIG)
    if "name" not in raw["task"]:
        raise UsageError(f"{place / CONFIG} names no task. Restore it from a copy.")
    task = _task_name(place, raw["task"]["name"], changes["task"])
    content = configs.load(place / CONFIG, fingerprints.moved(place), task)
    if raw["network"].get("mask") == configs.MASK and (place / configs.MASK).is_file():
        with np.load(place / configs.MASK, allow_pickle=False) as masks:
            content["network"]["mask"] = dict(masks)
    merged = merge(content, changes)
    if isinstance(merged["task"], dict) and not configs.made_in_python(merged["task"]):
        # Paths in flags are from here, while the task is built where the run began.
        name, values = content["task"]["name"], {k: x for k, x in merged["task"].items() if k != "name"}
        merged["task"] = {"name": name} | settings.check("task", catalog.task_factory(name), values)
    return merged


def _task_name(place: Path, stored: str, given: Task | Mapping[str, Any]) -> str | None:
    """What replaces the stored name, if anything does."""
    if isinstance(given, Task):
        return configs.PYTHON
    if "name" in given:
        return plugins.absolute(given["name"]) if plugins.is_file(given["name"]) else given["name"]
    if plugins.is_file(stored):
        file = str(plugins.locate(place / stored)[0])
        if not Path(fingerprints.moved(place).get(file, file)).is_file():
            raise UsageError(f"the task file {file} is gone. If it has moved, name it again with --task FILE.")
    return None


def task(place: Path, section: Task | dict[str, Any]) -> Task:
    directory = fingerprints.directory(place)  # the task may open files by relative paths
    with contextlib.nullcontext() if directory == Path.cwd() else contextlib.chdir(directory):
        return make_task(section)


def code_of(network: Mapping[str, Any]) -> dict[str, Any]:
    """Of a network's settings, those that `ne.load` needs again."""
    return {name: network.get(name) for name in CODE}


def own_code(place: Path) -> dict[str, Any]:
    """The run's settings of `neuron` and `chip`, where they name files."""
    network = configs.load(place / CONFIG, fingerprints.moved(place), configs.PYTHON)["network"]

    def names_files(code: Any) -> bool:
        is_file = any(map(plugins.is_file, code if isinstance(code, list) else [code]))
        return is_file and not configs.made_in_python(code)

    return {name: network[name] for name in CODE if names_files(network.get(name))}


def built_in_python(config: Mapping[str, Any]) -> list[str]:
    """The arguments of `ne.resume` that only a program can give."""
    parts = {"task": config["task"], "strategy": config["strategy"]}
    parts |= code_of(config["network"])
    return [name for name, part in parts.items() if configs.made_in_python(part)]


def resume_command(place: Path, config: Mapping[str, Any]) -> str:
    if python := built_in_python(config):
        return f"ne.resume({str(place)!r}, {', '.join(f'{name}=...' for name in python)})"
    return f"neuroevo resume {terminal.quoted(place)}"
