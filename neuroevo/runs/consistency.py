"""Checks that a run which goes on is still the run that began: its settings, its files, its data and its checkpoint."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from neuroevo.base import settings
from neuroevo.base.errors import UsageError
from neuroevo.base.settings import SECTIONS
from neuroevo.engine.experiment import Experiment, Options
from neuroevo.engine.resolution import Layer
from neuroevo.formats import policy_file
from neuroevo.model.network import as_dict
from neuroevo.problems.task import Task
from neuroevo.reports.terminal import quoted
from neuroevo.runs import checkpoint, fingerprints, folder, stored
from neuroevo.runs import config as configs
from neuroevo.runs.checkpoint import Header
from neuroevo.runs.prepared import Prepared

CHANGEABLE = ("generations", "minutes", "target", "patience", "checkpoint_seconds", "backend", "chunk")
Flat = Mapping[str, Any]  # settings, as `config.comparable` gives them


def changed_options(place: Path, changes: Layer) -> dict[str, Any]:
    """The options among the user's `changes`, converted. Those that a resume must keep are refused."""
    options = settings.check("", Options, {name: x for name, x in changes.items() if name not in SECTIONS})
    if fixed := [name for name in options if name not in CHANGEABLE]:
        raise UsageError(f"a resumed run keeps its {fixed[0]}. To change it, start anew with --init {quoted(place)}.")
    return options


def require_same_files(place: Path, config: Layer) -> None:
    for key, path in fingerprints.changed_files(place, config).items():
        raise _changed(f"{path} ({key})")


def require_same_data(place: Path, task: Task) -> None:
    if fingerprints.data_changed(place, task):
        raise _changed(f"the data of {task._origin.name}" if task._origin else "the task's data")


def require_fit(place: Path, ready: Prepared, task_may_change: bool) -> int:
    """All checks of one run's checkpoint against what is to go on with it. Gives the checkpoint's generation."""
    saved = checkpoint.peek(place)
    require_checkpoint(place, saved, ready.experiment.options.generations)
    require_unedited(place, saved, ready.experiment, task_may_change)
    require_population(place, saved, ready.learner.population)
    return saved.counters.generation if saved else 0


def require_checkpoint(place: Path, saved: Header | None, generations: int | None) -> None:
    """Refuses to start again over a run's work, or to end too early. Without `generations`, the config's count."""
    if saved is None and folder.has_progress(place):
        raise checkpoint.lost(place)
    total = folder.read_settings(place).get("generations") if generations is None else generations
    if isinstance(total, int) and total > 0:  # any other is refused when the settings are resolved
        require_not_beyond(place, total, saved)


def require_not_beyond(place: Path, generations: int, saved: Header | None = None) -> None:
    """Refuses to end before the generation of the run's result, or of the checkpoint `saved`."""
    reached = (folder.read_result(place) or {}).get("generations", 0)
    if saved is not None:
        reached = max(reached, saved.counters.generation)
    if reached > generations:
        raise UsageError(f"{place} is at generation {reached} already. --generations is the total to reach.")


def require_alike(place: Path, first: Path) -> None:
    """The seeds of one folder run with the settings of the first."""
    own, shared = _stored(place), _stored(first)
    for name in _differences(own, shared, ("seed", *CHANGEABLE)):
        raise UsageError(f"{name} is {own[name]} in {place}, but {shared[name]} in {first}. Resume each on its own.")


def require_unedited(place: Path, saved: Header | None, experiment: Experiment, task_may_change: bool) -> None:
    """Compares the settings that are about to be used with those that the checkpoint was made with."""
    if saved is None:
        return
    used = configs.describe(experiment)
    now, before = configs.comparable(used), saved.settings or _format_1_settings(place)
    # A file that has a fingerprint is checked by its content, so it may have another name.
    named_now = {key for key, _ in fingerprints.named_files(used, fingerprints.directory(place))}
    fingerprinted = {key.removesuffix(".name") for key in named_now & set(fingerprints.read(place)["files"])}
    for name in _differences(now, before, CHANGEABLE):
        if name in fingerprinted and _function_name(now[name]) == _function_name(before[name]):
            continue
        if configs.PYTHON in f"{now[name]} {before[name]}":  # an object cannot be compared
            continue
        if not (task_may_change and _is_of_task(name)):
            raise _edited(place, name, now[name], before[name])


def require_population(place: Path, saved: Header | None, population: int) -> None:
    """For strategies from Python and checkpoints of format 1, whose settings are not stored."""
    if saved is None:
        return
    evaluations, generation = saved.counters.evaluations, saved.counters.generation
    if evaluations != generation * population:
        raise _edited(place, "strategy.population", population, evaluations // generation)


def difference(place: Path, experiment: Experiment, free: Collection[str]) -> str | None:
    """In words, how the experiment departs from the run's config.toml, but for the seed and the `free` settings."""
    now, before = configs.comparable(configs.describe(experiment)), _stored(place)
    for name in _differences(now, before, ("seed", *free)):
        return f"{name} is now {now[name]}, but {place} has {before[name]}"
    if experiment.start is not None:
        copy = policy_file.load_policy(place / configs.INIT, **stored.code_of(as_dict(experiment.network)))
        ours, theirs = map(policy_file.arrays_of, (experiment.start, copy))
        if not all(np.array_equal(x, theirs.get(name, ()), equal_nan=True) for name, x in ours.items()):
            return f"the policy of init is not the one that {place} began with"
    return None


def _stored(place: Path) -> Flat:
    return configs.comparable(folder.read_settings(place))


def _differences(a: Flat, b: Flat, free: Collection[str]) -> list[str]:
    return [name for name in a if name in b and name not in free and str(a[name]) != str(b[name])]


def _format_1_settings(place: Path) -> Flat:
    """Its checkpoints hold none. The config can have been edited, but a result shows the seed."""
    found = {name: value for name, value in _stored(place).items() if not name.startswith("network.")}
    if result := folder.read_result(place):
        found["seed"] = result["seed"]
    return found


def _function_name(setting: object) -> str:
    """Of "file.py:name". It is empty for any other file."""
    return str(setting).partition(".py:")[2]


def _is_of_task(name: str) -> bool:
    return name.partition(".")[0] == "task"


def _changed(what: str) -> UsageError:
    return UsageError(
        f"{what} has changed since the run began. Restore it, or go on with --allow-changes (allow_changes=True)."
    )


def _edited(place: Path, name: str, now: object, before: object) -> UsageError:
    mend = "go on with --allow-changes" if _is_of_task(name) else f"start a new run with --init {quoted(place)}"
    return UsageError(f"{name} is now {now}, but {place} was run with {before}. Put it back, or {mend}.")
