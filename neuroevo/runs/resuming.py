"""Resumes runs, after checking that they are still what their checkpoints were made with."""

import contextlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from neuroevo.base import settings
from neuroevo.base.errors import UsageError
from neuroevo.base.settings import SECTIONS
from neuroevo.cluster import collectives
from neuroevo.engine.experiment import Experiment, Options
from neuroevo.engine.resolution import Layer, resolve
from neuroevo.problems.task import Task
from neuroevo.reports.terminal import quoted
from neuroevo.runs import checkpoint, fingerprints, folder, prepared, start, stored
from neuroevo.runs import config as configs
from neuroevo.runs.callback import Callback
from neuroevo.runs.folder import CONFIG, SWEEP, Run
from neuroevo.runs.loop import Caller
from neuroevo.search.strategy import Strategy

CHANGEABLE = ("generations", "minutes", "target", "patience", "checkpoint_seconds", "backend", "chunk")
Flat = Mapping[str, Any]  # settings, as `config.comparable` gives them
Saved = tuple[checkpoint.Counters, dict[str, Any] | None] | None  # what `checkpoint.peek` gives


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
    options = changed_options(first, changes)
    saved: dict[Path, Saved] = {}  # in the first process

    def claim() -> None:
        for place in places:
            locks.enter_context(folder.locked(place))
            saved[place] = checkpoint.peek(place)
            _require_checkpoint(place, saved[place], options.get("generations"))

    def check() -> None:
        for place, seed in seeds.items():
            used = configs.describe(experiment.with_options(seed=seed))
            _require_alike(place, first)
            _require_unedited(place, saved[place], used, allow_changes or isinstance(changes.get("task"), Task))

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
        collectives.first(lambda: _require_population(first, saved[first], ready.learner.population))
        collectives.first(amend)
        start.train(ready, seeds, root, caller)
    return experiment


def changed_options(place: Path, changes: Layer) -> dict[str, Any]:
    options = settings.check("", Options, {name: x for name, x in changes.items() if name not in SECTIONS})
    if fixed := [name for name in options if name not in CHANGEABLE]:
        raise UsageError(f"a resumed run keeps its {fixed[0]}. To change it, start anew with --init {quoted(place)}.")
    return options


def require_fit(place: Path, ready: prepared.Prepared, task_may_change: bool) -> int:
    """All checks of one run's checkpoint against what is to go on with it. Gives its generation."""
    saved = checkpoint.peek(place)
    _require_checkpoint(place, saved, ready.experiment.options.generations)
    _require_unedited(place, saved, configs.describe(ready.experiment), task_may_change)
    _require_population(place, saved, ready.learner.population)
    return saved[0].generation if saved else 0


def stored_experiment(
    place: Path, changes: Layer, allow_changes: bool, make_task: Callable[[Path, Any], Task] = stored.task
) -> Experiment:
    config = stored.config(place, changes)
    if missing := " and ".join(stored.built_in_python(config)):
        command = stored.resume_command(place, configs.read(place / CONFIG))
        raise UsageError(f"the {missing} of {place} came from Python, so only Python can resume it: {command}")
    if not allow_changes:
        tables: Layer = {section: config[section] if isinstance(config[section], dict) else {} for section in SECTIONS}
        require_same_files(place, tables)
    task = make_task(place, config["task"])
    if not allow_changes:
        require_same_data(place, task)
    # The stored settings are complete, so what the task suggests today plays no part.
    return resolve(config, {"task": task}, tuned=False)


def require_same_files(place: Path, config: Layer) -> None:
    for key, path in fingerprints.changed_files(place, config).items():
        raise _changed(f"{path} ({key})")


def require_same_data(place: Path, task: Task) -> None:
    if fingerprints.data_changed(place, task):
        raise _changed(f"the data of {task._origin.name}" if task._origin else "the task's data")


def _changed(what: str) -> UsageError:
    return UsageError(
        f"{what} has changed since the run began. Restore it, or go on with --allow-changes (allow_changes=True)."
    )


def _require_checkpoint(place: Path, found: Saved, asked: int | None) -> None:
    """Refuses to start again over a run's work, or to end before the generation that it had reached."""
    result = folder.read_result(place)
    if found is None and folder.has_progress(place):
        raise checkpoint.lost(place)
    reached = max(found[0].generation if found else 0, result.get("generations", 0) if result else 0)
    total = configs.read(place / CONFIG).get("generations", reached) if asked is None else asked
    if isinstance(total, int) and 0 < total < reached:
        raise UsageError(f"{place} is at generation {reached} already. --generations is the total to reach.")


def _require_alike(place: Path, first: Path) -> None:
    """The seeds of one folder run with the settings of the first."""
    own, shared = (configs.comparable(configs.upgraded(configs.read(x / CONFIG))) for x in (place, first))
    for name in _differences(own, shared):
        if name != "seed":
            raise UsageError(
                f"{name} is {own[name]} in {place}, but {shared[name]} in {first}. Resume each on its own."
            )


def _require_unedited(place: Path, found: Saved, used: Mapping[str, Any], task_may_change: bool) -> None:
    """Compares the settings that are about to be `used` with those that the checkpoint was made with."""
    if found is None:
        return
    now, before = configs.comparable(used), found[1] or _format_1_settings(place)
    both_files = {key.removesuffix(".name") for key, _ in fingerprints.named_files(used, fingerprints.directory(place))}
    both_files &= {key.removesuffix(".name") for key in fingerprints.read(place)["files"]}
    for name in _differences(now, before):
        of_task = name.partition(".")[0] == "task"
        renamed = name in both_files and str(now[name]).partition(".py:")[2] == str(before[name]).partition(".py:")[2]
        unknown = configs.PYTHON in f"{now[name]} {before[name]}"  # an object cannot be compared
        if not (renamed or unknown or (of_task and task_may_change)):
            raise _edited(place, name, now[name], before[name])


def _differences(a: Flat, b: Flat) -> list[str]:
    return [name for name in a if name in b and name not in CHANGEABLE and str(a[name]) != str(b[name])]


def _format_1_settings(place: Path) -> Flat:
    """Its checkpoints hold none. The config can have been edited, but a result shows the seed."""
    content = configs.upgraded(configs.read(place / CONFIG))
    if result := folder.read_result(place):
        content["seed"] = result["seed"]
    return {name: value for name, value in configs.comparable(content).items() if not name.startswith("network.")}


def _require_population(place: Path, found: Saved, population: int) -> None:
    """For strategies from Python and checkpoints of format 1, whose settings are not stored."""
    counters, _ = found or (checkpoint.Counters(), None)
    if counters.evaluations != counters.generation * population:
        raise _edited(place, "strategy.population", population, counters.evaluations // counters.generation)


def _edited(place: Path, name: str, now: object, before: object) -> UsageError:
    if name.partition(".")[0] == "task":
        mend = "go on with --allow-changes"
    else:
        mend = f"start a new run with --init {quoted(place)}"
    return UsageError(f"{name} is now {now}, but {place} was run with {before}. Put it back, or {mend}.")
