"""Begins and resumes runs."""

import contextlib
import dataclasses
import statistics
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from neuroevo import catalog, settings
from neuroevo.errors import UsageError, check_choice
from neuroevo.experiment import Experiment, Options, resolve
from neuroevo.network import Network
from neuroevo.policy import Policy
from neuroevo.problem import Task
from neuroevo.runs import cluster, console, files, folder, policy_file, sources
from neuroevo.runs import config as configs
from neuroevo.runs.folder import CONFIG, POLICY, Run
from neuroevo.runs.programs import Programs
from neuroevo.runs.train import Training
from neuroevo.search import Strategy

CHANGEABLE = ("generations", "minutes", "target", "checkpoint_seconds", "backend", "chunk")  # on resuming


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
    return policy_file.load_policy(path / POLICY if path.is_dir() else path, neuron=network.get("neuron"))


def begin(experiment: Experiment, out: Path | None, seeds: Sequence[int] | None, began: float, quiet: bool) -> Path:
    """A new run, or with `seeds` one for each in a sub-folder. Nothing is written until all has been checked."""
    if seeds is not None and len(set(seeds)) != len(seeds):
        raise UsageError(f"--seeds has a seed twice: {list(seeds)}.")
    variants = [dataclasses.replace(experiment.options, seed=seed) for seed in seeds or [experiment.options.seed]]
    if out is not None and cluster.is_first():
        folder.require_unused(out)
    programs = Programs(experiment)
    programs.compile()
    origin = experiment.task._origin
    if out is None:
        out = folder.new_name(origin.name if origin else "task") if cluster.is_first() else Path("runs", "unwritten")
    places = {(out / f"seed-{options.seed}" if seeds else out): options for options in variants}
    with contextlib.ExitStack() as locks:
        if cluster.is_first():
            for place, options in places.items():
                locks.enter_context(folder.locked(place))
                folder.require_unused(place)
                _describe(place, experiment._replace(options=options))
        _train(programs, {place: options.seed for place, options in places.items()}, bool(seeds), began, quiet)
    return out


def _describe(place: Path, experiment: Experiment) -> None:
    """Writes what a resume needs. config.toml comes last, and makes the folder a run."""
    config = configs.describe(experiment)
    if experiment.start:
        policy_file.save(experiment.start, place / "init.npz")
        config = {"init": "init.npz"} | config
    if isinstance(experiment.network.mask, Mapping):
        np.savez(place / "mask.npz", **experiment.network.mask)  # type: ignore[arg-type]
        config["network"]["mask"] = "mask.npz"
    sources.record(place, config, experiment.task)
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
    directory = Path(sources.read(place)["working_directory"])
    with contextlib.chdir(directory if directory.is_dir() else "."):  # the task may open files by relative paths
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
    config = stored_config(first)
    with contextlib.ExitStack() as locks:
        for place in places if cluster.is_first() else ():
            locks.enter_context(folder.locked(place))
        if not allow_changes:
            sources.check_files(first, config)
        task = given.get("task") or stored_task(first, config, f"ne.resume({str(first)!r}, task=...)")
        if not allow_changes:
            sources.check_data(first, task)
        for name, table, key in (("strategy", config, "strategy"), ("neuron", config["network"], "neuron")):
            if configs.made_in_python(table.get(key)):
                if given.get(name) is None:
                    raise UsageError(
                        f"the {name} of {first} was built in Python: ne.resume({str(first)!r}, {name}=...)"
                    )
                table[key] = given[name]
        options = {name: value for name, value in config.items() if name not in configs.SECTIONS} | changes
        # The stored settings are complete, so what the task suggests today plays no part.
        experiment = prepare(dataclasses.replace(task, defaults=None), config["network"], config["strategy"], options)
        programs = Programs(experiment)
        programs.compile()
        seeds = {}
        for place in places:
            stored = configs.read(place / CONFIG)
            seeds[place] = stored.get("seed", 0)
            if cluster.is_first() and changes:
                new = {name: getattr(experiment.options, name) for name in changes}
                configs.write(place / CONFIG, {k: v for k, v in (stored | new).items() if v is not None})
            if cluster.is_first() and allow_changes:
                sources.record(place, config, task)
        _train(programs, seeds, together, began, quiet)
    return experiment


def _train(programs: Programs, seeds: Mapping[Path, int], together: bool, began: float, quiet: bool) -> None:
    results = []
    for place, seed in seeds.items():
        results.append(Training(programs, place, seed, began, quiet).run())
        began = time.monotonic()
    if together and cluster.is_first():
        scores = [result["test_score"] for result in results if result and result["test_score"] is not None]
        summary = {
            "seeds": list(seeds.values()),
            "test_scores": [result and result["test_score"] for result in results],
            "test_mean": statistics.mean(scores) if scores else None,
            "test_std": statistics.stdev(scores) if len(scores) > 1 else None,
        }
        files.write_json(next(iter(seeds)).parent / "summary.json", summary)
        if not quiet:
            mean = console.number(summary["test_mean"], summary["test_std"])  # type: ignore[arg-type]
            print(f"test score over {len(seeds)} seeds: {mean} (mean +- standard deviation)")
