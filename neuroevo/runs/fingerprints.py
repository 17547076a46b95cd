"""sources.json: fingerprints of the files and data that a run rests on, so that a resume notices a change."""

import functools
import hashlib
import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from neuroevo.base import plugins
from neuroevo.base.settings import SECTIONS
from neuroevo.formats import files
from neuroevo.problems.task import Task
from neuroevo.runs.config import MASK

NAME = "sources.json"
COARSEST_CLOCK = 2.0  # seconds between two times that a file system can store


def named_files(config: Mapping[str, Any], directory: Path) -> Iterator[tuple[str, Path]]:
    """Code with the neighbours that it imports, masks, and whatever setting of the task names a file."""
    for section in SECTIONS:
        for key, values in config[section].items():
            may_be_data = (key == "mask" and values != MASK) or (section == "task" and key != "name")
            for i, value in enumerate(values if isinstance(values, list | tuple) else [values]):
                name = f"{section}.{key}" + (f".{i}" if i else "")
                if plugins.is_file(value) and (path := plugins.locate(value)[0]).is_file():
                    yield name, path
                    for found in plugins.neighbours(path):
                        yield f"{name} imports {found.relative_to(path.parent).as_posix()}", found
                elif may_be_data and isinstance(value, str | Path) and os.path.isfile(directory / value):
                    yield name, directory / value


def _digest(path: Path) -> str:
    """A file is read once, however many runs rest on it. Its times tell of a change, unless they are too recent."""
    status = path.stat()
    if time.time() - status.st_ctime < COARSEST_CLOCK:
        return _read_digest.__wrapped__(path)
    return _read_digest(path, status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@functools.lru_cache(maxsize=256)
def _read_digest(path: Path, *version: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _data_digest(task: Task) -> str:
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(task.data):
        is_key = isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        digest.update(
            np.ascontiguousarray(jax.random.key_data(leaf) if is_key else leaf).reshape(-1).view(np.uint8).data
        )
    return digest.hexdigest()


def record(folder: Path, config: Mapping[str, Any], task: Task, directory: Path) -> None:
    """`directory` is the working directory that the task was built in."""

    def place(path: Path) -> dict[str, str]:
        return {"path": str(path), "from_run": os.path.relpath(path, folder.resolve())}

    # A built-in task's data follows from its files and settings, and its layout may differ between releases.
    builtin = task._origin and not plugins.is_file(task._origin.name)
    content = {
        "working_directory": place(directory),
        "files": {key: place(path) | {"sha256": _digest(path)} for key, path in named_files(config, directory)},
        "data": None if builtin or task.data is None else _data_digest(task),
    }
    files.write_json(folder / NAME, content)


def read(folder: Path) -> dict[str, Any]:
    empty = {"working_directory": {"path": ".", "from_run": "."}, "files": {}, "data": None}
    return empty | (files.read_json(folder / NAME) if (folder / NAME).exists() else {})


def contents(folder: Path) -> dict[str, str]:
    """The digest of each file that the run rests on, by its setting, and of its data."""
    stored = read(folder)
    digests = {name: entry["sha256"] for name, entry in stored["files"].items()} | {"data": stored["data"]}
    return {name: digest for name, digest in digests.items() if digest}


def _find(folder: Path, entry: Mapping[str, str]) -> Path:
    """Where it was, or else where it is if it has moved along with the run."""
    old, new = Path(entry["path"]), (folder / entry["from_run"]).resolve()
    return new if new.exists() and not old.exists() else old


def directory(folder: Path) -> Path:
    found = _find(folder, read(folder)["working_directory"])
    return found.resolve() if found.is_dir() else Path.cwd()


def moved(folder: Path) -> dict[str, str]:
    """Today's path of each file that the run rests on."""
    return {entry["path"]: str(_find(folder, entry)) for entry in read(folder)["files"].values()}


def changed_files(folder: Path, config: Mapping[str, Any]) -> dict[str, Path]:
    """The files of `config`, by their setting, that are not what the run was made with. Their place is no matter."""
    known = read(folder)["files"]
    named = named_files(config, directory(folder))
    return {key: path for key, path in named if key in known and known[key]["sha256"] != _digest(path)}


def data_changed(folder: Path, task: Task) -> bool:
    """This notices the files that a user's task opens by itself."""
    digest = read(folder)["data"]
    return bool(digest) and digest != _data_digest(task)
