"""Begins runs."""

import contextlib
import dataclasses
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, overload

import numpy as np

from neuroevo.base import settings
from neuroevo.base.errors import UsageError
from neuroevo.cluster import collectives
from neuroevo.engine.experiment import Experiment, Options
from neuroevo.engine.resolution import Layer, merge, resolve
from neuroevo.formats import files, policy_file
from neuroevo.model.network import Network
from neuroevo.problems.task import Task
from neuroevo.reports import console, terminal
from neuroevo.runs import config as configs
from neuroevo.runs import fingerprints, folder, prepared, result, stored
from neuroevo.runs.callback import Callback
from neuroevo.runs.folder import CONFIG, Run
from neuroevo.runs.loop import Caller, Training
from neuroevo.runs.signals import Signals
from neuroevo.search.strategy import Strategy


@overload
def evolve(
    task: Task | str,
    network: Network | None = ...,
    strategy: Strategy | str | None = ...,
    *,
    seeds: Sequence[int],
    **options: Any,
) -> list[Run]: ...
@overload
def evolve(
    task: Task | str,
    network: Network | None = ...,
    strategy: Strategy | str | None = ...,
    *,
    seeds: None = ...,
    **options: Any,
) -> Run: ...
def evolve(
    task: Task | str,
    network: Network | None = None,
    strategy: Strategy | str | None = None,
    *,
    out: str | Path | None = None,
    quiet: bool = False,
    seeds: Sequence[int] | None = None,
    callback: Callback | None = None,
    **options: Any,
) -> Run | list[Run]:
    """Evolves a network for a task.

    Args:
        task: a task, or the name or file of one.
        network: the settings to change. The others come from the policy of `init`, or else from the task's tuning.
        strategy: a strategy, or the name or file of one.
        out: the run's folder; by default a new one under runs/.
        quiet: print nothing.
        seeds: run each of these into a sub-folder, with one compilation.
        callback: `callback(report)` is called in each generation. See "Watching a run" in docs/runs.md.
        options: the settings at the top of a config file, such as generations, seed, minutes, target and backend.
            `init` may also be a run or a policy.

    Returns:
        The run, or with `seeds` a list of runs.
    """
    caller, options = python_caller(quiet, callback), options_given(options)
    if seeds is not None and "seed" in options:
        raise UsageError("give seed or seeds, not both.")
    seeds = seeds_given(seeds)
    experiment = resolve_new({"task": task, "network": network, "strategy": strategy, **options})
    places = begin(experiment, None if out is None else Path(out), seeds, caller)
    runs = [folder.load(place, neuron=experiment.network.neuron, chip=experiment.network.chip) for place in places]
    return runs[0] if seeds is None else runs


def python_caller(quiet: bool, callback: Callback | None) -> Caller:
    if callback is not None and not callable(callback):
        raise UsageError(f"callback must be a function of one report, but is a {type(callback).__name__}.")
    return Caller(time.monotonic(), quiet, callback)


def options_given(options: Mapping[str, Any]) -> dict[str, Any]:
    """None lifts an optional setting, as `none` does after a flag. For any other, it means "not given"."""
    required = [field.name for field in dataclasses.fields(Options) if type(None) not in settings.options(field.type)]
    return {name: value for name, value in options.items() if value is not None or name not in required}


def seeds_given(seeds: Any) -> Sequence[int] | None:
    """From Python they may also come as a range or an array."""
    return settings.convert("seeds", list(seeds) if np.ndim(seeds) == 1 else seeds, Sequence[int], None)


def resolve_new(*layers: Layer) -> Experiment:
    """`resolve`, where `init` may also be a run. A run's folder knows the files of its own code, unlike its policy."""
    given = merge(*layers)
    if isinstance(given.get("init"), Run):
        return resolve(given, {"init": given["init"].policy})
    if isinstance(given.get("init"), str | Path | settings.Words):
        place = settings.convert("init", given["init"], Path, None)
        if place is not None and (place / CONFIG).is_file():
            return resolve({"network": stored.own_code(place)}, given)
        if place is not None and place.is_dir() and not (place / folder.POLICY).exists():
            folder.require_run(place)
    return resolve(given)


def begin(experiment: Experiment, out: Path | None, seeds: Sequence[int] | None, caller: Caller) -> list[Path]:
    """A new run, or with `seeds` one for each in a sub-folder. Nothing is written until all has been checked."""
    checked = seeds_to_run(experiment, seeds)
    collectives.require_same({"the list of seeds": checked}, prepared.SAME_COMMAND)
    collectives.first(lambda: folder.require_unused(out) if out else None)
    ready = prepared.prepare(experiment, caller.quiet)
    root = Path(collectives.first(lambda: str(out or folder.new_name(task_name(experiment)))))
    places = {(folder.of_seed(root, seed) if seeds else root): seed for seed in checked}

    def claim() -> None:
        for place, seed in places.items():
            locks.enter_context(folder.locked(place))
            folder.require_unused(place)
            write_settings(place, ready.experiment.with_options(seed=seed), Path.cwd())

    with contextlib.ExitStack() as locks:
        collectives.first(claim)
        train(ready, places, root, caller)
    return list(places)


def seeds_to_run(experiment: Experiment, seeds: Sequence[int] | None) -> list[int]:
    """`seeds`, checked, or else the experiment's own."""
    if seeds is None:
        return [experiment.options.seed]
    if not seeds or len(set(seeds)) != len(seeds):
        raise UsageError(f"--seeds has {'a seed twice' if seeds else 'no seed'}: {list(seeds)}.")
    for seed in seeds:
        experiment.with_options(seed=seed)  # refuses one that is out of range
    return list(seeds)


def task_name(experiment: Experiment) -> str:
    """For the name of a new folder."""
    origin = experiment.task._origin
    return origin.name if origin else "task"


def write_settings(place: Path, experiment: Experiment, directory: Path) -> None:
    """All that a resume needs, for a task built in `directory`. config.toml is last: it makes the folder a run."""
    config = configs.describe(experiment)
    if experiment.start is not None:
        policy_file.save(experiment.start, place / configs.INIT)
    if isinstance(experiment.network.mask, Mapping):
        files.write_npz(place / configs.MASK, experiment.network.mask)
    fingerprints.record(place, config, experiment.task, directory)
    configs.write(place / CONFIG, config)


def train(ready: prepared.Prepared, seeds: Mapping[Path, int], root: Path, caller: Caller) -> None:
    """Runs each folder to its end. `root` is the one folder, or that which holds those of several seeds."""
    command, scores = stored.resume_command(root, configs.describe(ready.experiment)), []
    with Signals() as signals:
        for place, seed in seeds.items():
            seeded = ready._replace(experiment=ready.experiment.with_options(seed=seed))
            scores.append(Training(seeded, place, caller).run(signals, command)["test_score"])
            caller = caller._replace(began=time.monotonic())
    if root not in seeds:
        collectives.first(lambda: _summarise(root, result.of_seeds(list(seeds.values()), scores), caller.quiet))


def _summarise(root: Path, summary: Mapping[str, Any], quiet: bool) -> None:
    files.write_json(root / folder.SUMMARY, summary)
    count = sum(score is not None for score in summary["test_scores"])
    if not quiet:
        score = console.number(summary["test_mean"], summary["test_std"])
        terminal.say(f"test score over {count} seeds: {score} (mean +- standard deviation)")
