"""Resumes runs, after checking that they are still what their checkpoints were made with."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from neuroevo.base import settings
from neuroevo.base.errors import UsageError
from neuroevo.base.settings import SECTIONS
from neuroevo.cluster import collectives
from neuroevo.engine.experiment import Experiment
from neuroevo.engine.resolution import Layer, resolve
from neuroevo.problems.task import Task
from neuroevo.runs import checkpoint, consistency, fingerprints, folder, prepared, start, stored
from neuroevo.runs import config as configs
from neuroevo.runs.callback import Callback
from neuroevo.runs.folder import CONFIG, SWEEP, Run
from neuroevo.runs.loop import Caller
from neuroevo.search.strategy import Strategy


def resume(
    folder: str | Path,
    *,
    task: Task | str | None = None,
    strategy: Strategy | str | None = None,
    neuron: Any = None,
    chip: Any = None,
    allow_changes: bool = False,
    quiet: bool = False,
    callback: Callback | None = None,
    **options: Any,
) -> Any:
    """Goes on with a run exactly where it was.

    Args:
        folder: a run, the folder of several seeds, or a sweep.
        task: needed if it was built in Python, or if its file has moved. The champion is scored again on it.
        strategy: likewise.
        neuron: likewise.
        chip: likewise.
        allow_changes: go on although a file, the data or a setting of the task has changed.
        quiet: print nothing.
        callback: as for `evolve`.
        options: may change generations, minutes, target, patience, checkpoint_seconds, backend and chunk.

    Returns:
        The run, a list of runs for a folder of seeds, or for a sweep what `sweep` returns.
    """
    network = {name: code for name, code in (("neuron", neuron), ("chip", chip)) if code is not None}
    changes = {"task": task, "network": network, "strategy": strategy, **start.options_given(options)}
    root, caller = Path(folder), start.python_caller(quiet, callback)
    if (root / SWEEP).is_file():
        from neuroevo.runs import sweeping  # which is built on this module

        return sweeping.for_python(sweeping.proceed(root, changes, allow_changes, caller))
    return _load(root, proceed(root, changes, allow_changes, caller))


def _load(root: Path, experiment: Experiment) -> Run | list[Run]:
    neuron, chip = experiment.network.neuron, experiment.network.chip
    if places := folder.seed_folders(root):
        return [folder.load(place, neuron=neuron, chip=chip) for place in places]
    return folder.load(root, neuron=neuron, chip=chip)


def proceed(root: Path, changes: Layer, allow_changes: bool, caller: Caller) -> Experiment:
    """Resumes a run, or all the seeds in a folder."""
    places = folder.seed_folders(root) or [root]
    first = places[0]
    folder.require_run(first)
    options = consistency.changed_options(first, changes)
    task_may_change = allow_changes or isinstance(changes.get("task"), Task)
    saved: dict[Path, checkpoint.Header | None] = {}

    # The first process alone reads checkpoints and writes files, in these three.
    def claim() -> None:
        for place in places:
            locks.enter_context(folder.locked(place))
            saved[place] = checkpoint.peek(place)
            consistency.require_checkpoint(place, saved[place], options.get("generations"))

    def check() -> None:
        for place, seed in seeds.items():
            consistency.require_alike(place, first)
            consistency.require_unedited(place, saved[place], experiment.with_options(seed=seed), task_may_change)

    def amend() -> None:
        for place, seed in seeds.items():
            start.write_settings(place, ready.experiment.with_options(seed=seed), fingerprints.directory(place))
        if root not in places:  # it is written again when all have finished
            (root / folder.SUMMARY).unlink(missing_ok=True)

    with contextlib.ExitStack() as locks:
        collectives.first(claim)
        experiment = stored_experiment(first, changes, allow_changes)
        seeds = {place: settings.convert("seed", configs.read(place / CONFIG).get("seed", 0), int) for place in places}
        collectives.first(check)
        ready = prepared.prepare(experiment, caller.quiet)
        collectives.first(lambda: consistency.require_population(first, saved[first], ready.learner.population))
        collectives.first(amend)
        start.train(ready, seeds, root, caller)
    return experiment


def stored_experiment(
    place: Path, changes: Layer, allow_changes: bool, make_task: Callable[[Path, Any], Task] = stored.task
) -> Experiment:
    """The run's experiment under the user's `changes`. `make_task` gets the folder and the task's settings."""
    config = stored.config(place, changes)
    if missing := " and ".join(stored.built_in_python(config)):
        command = stored.resume_command(place, configs.read(place / CONFIG))
        raise UsageError(f"the {missing} of {place} came from Python, so only Python can resume it: {command}")
    if not allow_changes:
        tables: Layer = {section: config[section] if isinstance(config[section], dict) else {} for section in SECTIONS}
        consistency.require_same_files(place, tables)
    task = make_task(place, config["task"])
    if not allow_changes:
        consistency.require_same_data(place, task)
    # The stored settings are complete, so what the task suggests today plays no part.
    return resolve(config, {"task": task}, tuned=False)
