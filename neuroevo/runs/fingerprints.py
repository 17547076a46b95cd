"""sources.json: fingerprints of the files, data and Python objects that a run rests on, so that a change is noticed."""

import functools
import hashlib
import os
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from neuroevo.base import plugins
from neuroevo.base.settings import SECTIONS
from neuroevo.data.sources import files_in
from neuroevo.formats import files
from neuroevo.model import parameters
from neuroevo.model.network import Network
from neuroevo.model.policy import Policy
from neuroevo.problems.task import SPLITS, Task, data_set, judge
from neuroevo.runs import config as configs
from neuroevo.search.strategy import Strategy

NAME = "sources.json"
COARSEST_CLOCK = 2.0  # seconds between two times that a file system can store
PARTIAL = "partial:"  # begins the fingerprint of a program that also runs plain Python, which no trace shows


def record(
    folder: Path, config: Mapping[str, Any], data: str | None, directory: Path, programs: Mapping[str, str]
) -> None:
    """`data` and `programs` are fingerprints. `directory` is the working directory that the task was built in."""

    def place(path: Path) -> dict[str, str]:
        return {"path": str(path), "from_run": os.path.relpath(path, folder.resolve())}

    copies = {configs.INIT: config["init"], configs.MASK: config["network"]["mask"]}
    content = {
        "working_directory": place(directory),
        "files": {key: place(path) | {"sha256": of_file(path)} for key, path in _named_files(config, directory)},
        "data": data,
        "programs": dict(programs),
        "traced_by": _tracer() if programs else None,
        "copies": [name for name, setting in copies.items() if setting == name],
    }
    files.write_json(folder / NAME, content)


def read(folder: Path) -> dict[str, Any]:
    empty = {"working_directory": {"path": ".", "from_run": "."}, "files": {}, "data": None, "programs": {}}
    return empty | (files.read_json(folder / NAME) if (folder / NAME).exists() else {})


def contents(folder: Path) -> dict[str, str]:
    """Every fingerprint of a run: its files by their setting, and "data", "task" and "strategy" where it has those."""
    stored = read(folder)
    found = {key: entry["sha256"] for key, entry in stored["files"].items()} | stored["programs"]
    return found | ({"data": stored["data"]} if stored["data"] else {})


def directory(folder: Path) -> Path:
    """Where the run's task was built."""
    found = _find(folder, read(folder)["working_directory"])
    return found.resolve() if found.is_dir() else Path.cwd()


def moved(folder: Path) -> dict[str, str]:
    """Today's path of each file that the run rests on."""
    return {entry["path"]: str(_find(folder, entry)) for entry in read(folder)["files"].values()}


def _find(folder: Path, entry: Mapping[str, str]) -> Path:
    """Where it was, or else where it is if it has moved along with the run."""
    old, new = Path(entry["path"]), (folder / entry["from_run"]).resolve()
    return new if new.exists() and not old.exists() else old


def files_of(folder: Path, config: Mapping[str, Any]) -> dict[str, tuple[Path, bool]]:
    """By their setting, the files of `config` that the run has a fingerprint of, and whether each has changed."""
    known = read(folder)["files"]
    named = _named_files(config, directory(folder))
    return {key: (path, known[key]["sha256"] != of_file(path)) for key, path in named if key in known}


def _named_files(config: Mapping[str, Any], directory: Path) -> Iterator[tuple[str, Path]]:
    """A user's code with the neighbours that it imports, masks, and whatever setting of the task names a file."""
    for section in SECTIONS:
        for key, values in config[section].items():
            may_be_data = (key == "mask" and values != configs.MASK) or (section == "task" and key != "name")
            is_there = os.path.exists if key in SPLITS else os.path.isfile  # a split may be a folder of recordings
            for i, value in enumerate(values if isinstance(values, list | tuple) else [values]):
                name = f"{section}.{key}" + (f".{i}" if i else "")
                if plugins.is_file(value) and (path := plugins.locate(value)[0]).is_file():
                    yield name, path
                    for found in plugins.neighbours(path):
                        yield f"{name} imports {found.relative_to(path.parent).as_posix()}", found
                elif may_be_data and isinstance(value, str | Path) and is_there(directory / value):
                    yield name, directory / value


def of_file(path: Path) -> str:
    """A file is read once, however many runs rest on it. Its times tell of a change, unless they are too recent."""
    if path.is_dir():  # of recordings, whose names may be their labels
        listed = [(file.relative_to(path).as_posix(), of_file(file)) for file in files_in(path)[0]]
        return hashlib.sha256(ascii(listed).encode()).hexdigest()
    status = path.stat()
    if time.time() - status.st_ctime < COARSEST_CLOCK:
        return _read_digest.__wrapped__(path)
    return _read_digest(path, status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@functools.lru_cache(maxsize=256)
def _read_digest(path: Path, *version: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def of_data(task: Task) -> str | None:
    """This also notices the files that a user's task opens by itself."""
    if task.data is None:
        return None
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(data.as_given() if (data := data_set(task)) else task.data):
        digest.update(_bytes_of(leaf))
    return digest.hexdigest()


def data_changed(folder: Path, task: Task) -> bool:
    """False also where the run has no fingerprint of its data to compare."""
    return read(folder)["data"] not in (None, of_data(task))


def _bytes_of(array: Any) -> memoryview:
    is_key = isinstance(array, jax.Array) and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
    return np.ascontiguousarray(jax.random.key_data(array) if is_key else array).reshape(-1).view(np.uint8).data


def stored_programs(folder: Path) -> dict[str, str]:
    """None can be compared with today's if another version of JAX or of neuroevo traced them."""
    stored = read(folder)
    return stored["programs"] if stored["programs"] and stored["traced_by"] == _tracer() else {}


@functools.cache
def _tracer() -> str:
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join([jax.__version__.encode(), *map(Path.read_bytes, sources)])).hexdigest()


def of_task(task: Task, network: Network) -> str:
    """Of what it computes with these neurons. This stands in for the file and settings that a Python object lacks."""
    if task.simulator is not None:
        return f"{PARTIAL}{task.simulator.episodes} episodes of {task.simulator.steps} steps"
    rows = parameters.table(network, task.inputs, task.outputs).values()
    weights = {row.name: np.ones(row.shape, np.float32) for row in rows if row.role is parameters.Role.WEIGHT}
    policy = Policy(network, weights, decoding=task.decoding)

    def scores(key: jax.Array, data: Any) -> list[jax.Array]:
        net = policy.net(backend="xla")
        return [judge(task, net, key, data, final=final).score for final in (False, True)]

    return _of_trace(scores, task.data and task.data["train"])


def of_strategy(strategy: Strategy) -> str:
    def generation(key: jax.Array, genome: Any) -> Any:
        members, state = strategy.ask(key, strategy.init(key, genome))
        member, signs = jax.tree.map(lambda x: x[0], members), [jnp.float32(1)] * strategy.mirrored
        fitness = jnp.zeros(len(jax.tree.leaves(members)[0]) * (1 + strategy.mirrored))
        candidate = strategy.decode(state, member, *signs) if strategy.decode else member
        return candidate, strategy.mean(strategy.tell(key, state, members, fitness))

    shapes = {"layer0.input": (2, 3), "layer0.recurrent": (3, 3), "layer0.bias": (3,), "readout.weight": (3, 2)}
    try:
        return _of_trace(generation, {name: np.zeros(shape, np.float32) for name, shape in shapes.items()})
    except (KeyError, TypeError, ValueError, IndexError):  # it was written for one network, and fits no other genome
        return PARTIAL


def _of_trace(function: Callable[[jax.Array, Any], Any], argument: Any) -> str:
    digest, is_partial = hashlib.sha256(), False
    for part in _parts(jax.make_jaxpr(function)(jax.eval_shape(jax.random.key, 0), argument)):
        digest.update(part.encode() if isinstance(part, str) else part)
        is_partial |= isinstance(part, str) and part.endswith("_callback")
    return PARTIAL * is_partial + digest.hexdigest()


def _parts(value: Any) -> Iterator[str | memoryview]:
    """All that a jaxpr computes, without the names and addresses that differ between two processes."""
    if isinstance(value, ClosedJaxpr) and value.jaxpr is not value:
        yield from _parts([value.consts, value.jaxpr])
    elif isinstance(value, Jaxpr):
        yield from _parts(getattr(value, "consts", ()))
        made = [*value.constvars, *value.invars, *(x for equation in value.eqns for x in equation.outvars)]
        numbers = {x: f"{number}:{x.aval.str_short()}" for number, x in enumerate(made)}
        for equation in value.eqns:
            operands = [x.val if isinstance(x, Literal) else numbers[x] for x in equation.invars]
            params = [each for each in sorted(equation.params.items()) if each[0] != "name"]
            yield equation.primitive.name
            yield from _parts([operands, params])
        yield from _parts([x.val if isinstance(x, Literal) else numbers[x] for x in value.outvars])
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _parts(item)
    elif hasattr(value, "__array__") and not isinstance(value, type):
        yield _bytes_of(value)
    elif value is None or isinstance(value, str | int | float | np.dtype):
        yield repr(value)
