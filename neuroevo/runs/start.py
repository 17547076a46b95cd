"""Begins and resumes runs."""

import contextlib
import dataclasses
import statistics
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from neuroevo.base import settings
from neuroevo.base.errors import UsageError, check_choice
from neuroevo.cluster import collectives
from neuroevo.engine import catalog
from neuroevo.engine.experiment import Experiment, Options, resolve
from neuroevo.formats import files, policy_file
from neuroevo.model.network import Network
from neuroevo.model.policy import Policy
from neuroevo.problems.task import Task
from neuroevo.reports import console
from neuroevo.runs import checkpoint, folder, sources
from neuroevo.runs import config as configs
from neuroevo.runs.folder import CONFIG, Run
from neuroevo.runs.programs import Programs
from neuroevo.runs.train import Training, signals
from neuroevo.search.strategy import Strategy

CHANGEABLE = ("generations", "minutes", "target", "checkpoint_seconds", "backend", "chunk")  # on resuming
SAME_COMMAND = "Start the same command in every process."


def evolve(
    task: Task | str,
    network: Network | None = None,
    strategy: Strategy | str | None = None,
    *,
    out: str | Path | None = None,
    quiet: bool = False,
    **options: Any,
) -> Run:
    """Evolves a network for a task, in the folder `out` (by default a new one under runs/).

    `options` are the settings at the top of a config file: generations, seed, backend, spike_cost, init (which may be
    a Policy), minutes, target, validate_every, validation_episodes, test_episodes, checkpoint_seconds and chunk.
    """
    began, options = time.monotonic(), {name: value for name, value in options.items() if value is not None}
    experiment = prepare(task, network, strategy, options)
    return _opened(begin(experiment, None if out is None else Path(out), None, began, quiet), experiment)


def resume(
    folder: str | Path,
    *,
    task: Task | None = None,
    strategy: Strategy | None = None,
    neuron: Any = None,
    allow_changes: bool = False,
    quiet: bool = False,
    **options: Any,
) -> Run:
    """Goes on with a run exactly where it was. Pass again whatever was built in Python: task, strategy, neuron.

    `options` may change generations, minutes, target, checkpoint_seconds, backend and chunk.
    """
    given = {"task": task, "strategy": strategy, "neuron": neuron}
    options = {name: value for name, value in options.items() if value is not None}
    return _opened(Path(folder), proceed([Path(folder)], options, given, allow_changes, time.monotonic(), quiet))


def _opened(place: Path, experiment: Experiment) -> Run:
    return folder.load(place, neuron=experiment.network.neuron)


def prepare(task: Any, network: Any, strategy: Any, options: Mapping[str, Any]) -> Experiment:
    """Resolves an experiment, and reads the policy that it starts from."""
    options = dict(options)
    start = options.pop("init", None)
    if not isinstance(start, Policy | None):
        path = settings.convert("init", start, Path, None)
        given = dict(vars(network)) if isinstance(network, Network) else dict(network or {})
        given = settings.check("network", Network, {name: given[name] for name in ("neuron", "dt") if name in given})
        start = path and _read_start(path, given)
    return resolve(task, network, strategy, options, start)


def _read_start(path: Path, network: Mapping[str, Any]) -> Policy:
    if path.suffix.lower() == ".nir":
        from neuroevo.formats.nir import from_nir

        return from_nir(path, dt=network.get("dt"))
    return policy_file.load_policy(path, neuron=network.get("neuron"))


def begin(experiment: Experiment, out: Path | None, seeds: Sequence[int] | None, began: float, quiet: bool) -> Path:
    """A new run, or with `seeds` one for each in a sub-folder. Nothing is written until all has been checked."""
    if seeds is not None and len(set(seeds)) != len(seeds):
        raise UsageError(f"--seeds has a seed twice: {list(seeds)}.")
    variants = [dataclasses.replace(experiment.options, seed=seed) for seed in seeds or [experiment.options.seed]]
    collectives.require_same({"the list of seeds": [options.seed for options in variants]}, SAME_COMMAND)
    collectives.first(lambda: folder.require_unused(out) if out else None)
    programs = _compiled(experiment)
    experiment, origin = programs.experiment, experiment.task._origin
    root = Path(collectives.first(lambda: str(out or folder.new_name(origin.name if origin else "task"))))
    places = {(root / f"seed-{options.seed}" if seeds else root): options.seed for options in variants}

    def claim() -> None:
        for place, seed in places.items():
            locks.enter_context(folder.locked(place))
            folder.require_unused(place)
            _describe(place, experiment._replace(options=dataclasses.replace(experiment.options, seed=seed)))

    with contextlib.ExitStack() as locks:
        collectives.first(claim)
        _train(programs, places, bool(seeds), began, quiet)
    return root


def _compiled(experiment: Experiment) -> Programs:
    """One experiment's programs in every process. `auto` may rest on a timing, so the first one's back end holds."""
    backend = collectives.first(lambda: experiment.options.backend)
    experiment = experiment._replace(options=dataclasses.replace(experiment.options, backend=backend))
    collectives.require_same(configs.comparable(configs.describe(experiment)), SAME_COMMAND)
    programs = Programs(experiment)
    collectives.everyone(programs.compile)
    return programs


def _describe(place: Path, experiment: Experiment) -> None:
    """Writes what a resume needs. config.toml comes last, and makes the folder a run."""
    config = configs.describe(experiment)
    sources.record(place, config, experiment.task, Path.cwd())
    if experiment.start:
        policy_file.save(experiment.start, place / "init.npz")
        config = {"init": "init.npz"} | config
    if isinstance(experiment.network.mask, Mapping):
        np.savez(place / "mask.npz", **experiment.network.mask)  # type: ignore[arg-type]
        config["network"]["mask"] = "mask.npz"
    configs.write(place / CONFIG, config)


def stored_config(place: Path) -> dict[str, Any]:
    """A run's settings, with the files that moved along with it found again."""
    folder.require_run(place)
    return configs.load(place / CONFIG, sources.moved(place))


def stored_task(place: Path, config: Mapping[str, Any], mend: str) -> Task:
    if configs.made_in_python(config["task"]):
        raise UsageError(f"the task of {place} was built in Python, so only Python can pass it again: {mend}")
    if "name" not in config["task"]:
        raise UsageError(f"{place / CONFIG} names no task. Restore it from a copy.")
    given = dict(config["task"])
    with contextlib.chdir(sources.directory(place)):  # the task may open files by relative paths
        return catalog.task(given.pop("name"), **given)


def proceed(
    places: Sequence[Path],
    changes: Mapping[str, Any],
    given: Mapping[str, Any],
    allow_changes: bool,
    began: float,
    quiet: bool,
    together: bool = False,
) -> Experiment:
    """Resumes runs that differ in their seed alone."""
    for name in changes:
        check_choice("setting for a resumed run", name, CHANGEABLE)
    changes, first = settings.check("", Options, changes), places[0]
    folder.require_run(first)

    def claim() -> None:
        for place in places:
            locks.enter_context(folder.locked(place))
            if "generations" in changes and (reached := checkpoint.generation(place)) > changes["generations"] > 0:
                raise UsageError(f"{place} is at generation {reached} already. --generations is the total to reach.")

    def amend() -> None:
        new = {name: getattr(programs.experiment.options, name) for name in changes}
        for place in places:
            if changes:
                stored = configs.read(place / CONFIG) | new
                configs.write(place / CONFIG, {name: value for name, value in stored.items() if value is not None})
            if allow_changes:
                sources.record(place, config, programs.experiment.task, sources.directory(place))

    with contextlib.ExitStack() as locks:
        collectives.first(claim)
        config = stored_config(first)
        programs = _compiled(_stored_experiment(first, config, changes, given, allow_changes))
        seeds = {place: configs.read(place / CONFIG).get("seed", 0) for place in places}
        collectives.first(amend)
        _train(programs, seeds, together, began, quiet)
    return programs.experiment


def _stored_experiment(
    place: Path, config: Mapping[str, Any], changes: Mapping[str, Any], given: Mapping[str, Any], allow_changes: bool
) -> Experiment:
    if not allow_changes:
        sources.check_files(place, config)
    missing = [name for name in _built_in_python(config) if given.get(name) is None]
    if missing:
        raise UsageError(
            f"the {' and '.join(missing)} of {place} came from Python, so only Python can resume it: "
            + _resume_command(place, config)
        )
    task = given.get("task") or stored_task(place, config, "")
    if not isinstance(task, Task):
        raise UsageError(f"the task must be a ne.Task, but is a {type(task).__name__}. If it makes one, call it.")
    if not allow_changes:
        sources.check_data(place, task)
    python = {name: given[name] for name in _built_in_python(config)}
    network = config["network"] | ({"neuron": python["neuron"]} if "neuron" in python else {})
    options = {name: value for name, value in config.items() if name not in configs.SECTIONS} | dict(changes)
    # The stored settings are complete, so what the task suggests today plays no part.
    task = dataclasses.replace(task, defaults=None)
    return prepare(task, network, python.get("strategy", config["strategy"]), options)


def _built_in_python(config: Mapping[str, Any]) -> list[str]:
    parts = {"task": config["task"], "strategy": config["strategy"], "neuron": config["network"].get("neuron")}
    return [name for name, part in parts.items() if configs.made_in_python(part)]


def _resume_command(place: Path, config: Mapping[str, Any]) -> str:
    if python := _built_in_python(config):
        return f"ne.resume({str(place)!r}, {', '.join(f'{name}=...' for name in python)})"
    return f"neuroevo resume {console.quoted(place)}"


def _train(programs: Programs, seeds: Mapping[Path, int], together: bool, began: float, quiet: bool) -> None:
    first, scores = next(iter(seeds)), []
    command = _resume_command(first.parent if together else first, configs.describe(programs.experiment))
    with signals() as caught:
        for place, seed in seeds.items():
            scores.append(Training(programs, place, seed, began, quiet).run(caught, command)["test_score"])
            began = time.monotonic()
    if together:
        collectives.first(lambda: _summarise(first.parent, list(seeds.values()), scores, quiet))


def _summarise(place: Path, seeds: list[int], scores: list[float | None], quiet: bool) -> None:
    finite = [score for score in scores if score is not None]
    mean, spread = statistics.mean(finite) if finite else None, statistics.stdev(finite) if finite[1:] else None
    summary = {"seeds": seeds, "test_scores": scores, "test_mean": mean, "test_std": spread}
    files.write_json(place / "summary.json", summary)
    if not quiet:
        print(f"test score over {len(finite)} seeds: {console.number(mean, spread)} (mean +- standard deviation)")
