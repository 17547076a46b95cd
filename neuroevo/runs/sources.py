"""sources.json: fingerprints of the files and data that a run rests on, so that a resume notices a change."""

import hashlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from neuroevo import plugins
from neuroevo.errors import UsageError
from neuroevo.problem import Task
from neuroevo.runs import files

NAME = "sources.json"


def _named_files(config: Mapping[str, Any]) -> Iterator[tuple[str, Path]]:
    for section in ("task", "network", "strategy"):
        for key, values in config[section].items():
            for i, value in enumerate(values if isinstance(values, list) else [values]):
                code = plugins.is_file(value)
                if (
                    isinstance(value, str | Path)
                    and (code or key != "name")
                    and (code or section == "task" or key == "mask")
                ):
                    path = plugins.locate(value)[0] if code else Path(value)
                    if os.path.isfile(path):
                        yield f"{section}.{key}" + (f".{i}" if i else ""), path


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _data_digest(task: Task) -> str:
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(task.data):
        digest.update(np.ascontiguousarray(leaf).view(np.uint8))
    return digest.hexdigest()


def record(folder: Path, config: Mapping[str, Any], task: Task) -> None:
    # Data that a named task makes follows from its files and settings, and its layout may differ between releases.
    data = None if task._origin or task.data is None else _data_digest(task)
    found = {
        key: {"path": str(path), "from_run": os.path.relpath(path, folder.resolve()), "sha256": _digest(path)}
        for key, path in _named_files(config)
    }
    files.write_json(folder / NAME, {"working_directory": os.getcwd(), "files": found, "data": data})


def read(folder: Path) -> dict[str, Any]:
    empty = {"working_directory": ".", "files": {}, "data": None}
    return empty | (files.read_json(folder / NAME) if (folder / NAME).exists() else {})


def moved(folder: Path) -> dict[str, str]:
    """The new path of each file that has moved along with the run."""
    places = {entry["path"]: (folder / entry["from_run"]).resolve() for entry in read(folder)["files"].values()}
    return {old: str(new) for old, new in places.items() if not os.path.exists(old) and new.is_file()}


def check_files(folder: Path, config: Mapping[str, Any]) -> None:
    known = read(folder)["files"]
    for key, path in _named_files(config):
        if key in known and known[key]["sha256"] != _digest(path):
            raise _changed(f"{path} ({key})")


def check_data(folder: Path, task: Task) -> None:
    digest = read(folder)["data"]
    if digest and not task._origin and digest != _data_digest(task):
        raise _changed("the task's data")


def _changed(what: str) -> UsageError:
    return UsageError(f"{what} has changed since this run began. Restore it, or go on with --allow-changes.")
