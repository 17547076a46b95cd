"""A stored run's settings, task and champion, found again after files have moved."""

import contextlib
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from neuroevo.base import plugins, settings
from neuroevo.base.errors import UsageError
from neuroevo.engine import catalog
from neuroevo.engine.resolution import Layer, make_task, merge
from neuroevo.model.network import Network
from neuroevo.model.policy import Policy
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
    found = code_of(network).items()
    return {name: code for name, code in found if _names_a_file(code) and not configs.made_in_python(code)}


def champion(place: Path, moved: Mapping[str, Any]) -> Policy:
    """With the user's neuron and chip from the files that the config names. `moved` names either again."""
    moved = settings.check("network", Network, moved)
    stated = folder.read_settings(place)
    for name, code in code_of(stated["network"]).items():
        if name not in moved and configs.made_in_python(code):
            raise UsageError(f"the {name} of {place} was built in Python: use ne.load(folder, {name}=...).policy.")
    policy = folder.load(place, **own_code(place) | moved).policy
    for name, code in moved.items():
        used = getattr(policy.network, name)
        if not _names_a_file(used) and set(_each(used)) != set(_each(code)):
            raise UsageError(
                f"{place} has no {name} of your own to name again. For a network with another {name}, evolve on "
                f"with --init {terminal.quoted(place)} and --network.{name}."
            )
    if isinstance(stated.get("prune_until"), int) and not (place / folder.RESULT).exists():
        warnings.warn(f"{place} has not finished, so its champion may not be pruned in full yet.", stacklevel=1)
    return policy


def _each(code: Any) -> Sequence[Any]:
    """A neuron is one for all layers, or one for each."""
    return code if isinstance(code, list | tuple) else [code]


def _names_a_file(code: Any) -> bool:
    return any(map(plugins.is_file, _each(code)))


def built_in_python(config: Mapping[str, Any]) -> list[str]:
    """The arguments of `ne.resume` that only a program can give."""
    parts = {"task": config["task"], "strategy": config["strategy"]}
    parts |= code_of(config["network"])
    return [name for name, part in parts.items() if configs.made_in_python(part)]


def resume_command(place: Path, config: Mapping[str, Any]) -> str:
    if python := built_in_python(config):
        return f"ne.resume({str(place)!r}, {', '.join(f'{name}=...' for name in python)})"
    return f"neuroevo resume {terminal.quoted(place)}"
