"""Makes a stored run's settings, task and champion again, also after files have moved, and tests the champion again."""

import contextlib
import math
import os
import signal
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from neuroevo.base import plugins, settings
from neuroevo.base.errors import Interrupted, UsageError, warn
from neuroevo.cluster import collectives
from neuroevo.data import read_examples
from neuroevo.data.seen import NOWHERE, Seen
from neuroevo.engine import catalog, warm_start
from neuroevo.engine.experiment import Experiment
from neuroevo.engine.layers import Layer, Table, make_task, merge
from neuroevo.engine.resolution import resolve
from neuroevo.engine.scoring import Score, evaluate
from neuroevo.formats import files, policy_file
from neuroevo.model.network import CODE, Network
from neuroevo.model.policy import Policy
from neuroevo.problems import supervised
from neuroevo.problems.task import Task, data_set, is_data_set, seen_on
from neuroevo.reports import terminal
from neuroevo.runs import checkpoint, fingerprints, folder, members, trust
from neuroevo.runs import config as configs
from neuroevo.runs.folder import CONFIG

FAULTS = ("mismatch", "dead")
ROUNDING = 1e-3  # the share by which a score may differ on another processor


def config(place: Path, changes: Layer, *, runs: Collection[str] = ("task",), may_be_edited: bool = True) -> Table:
    """The run's settings under the user's `changes`. The code of the sections that the caller `runs` must be trusted.

    This is the only way from a folder to its code.
    """
    folder.require_run(place)
    changes, moved = merge(changes), fingerprints.moved(place)
    content = configs.load(place / CONFIG, moved, run_code=False)
    if "name" not in content["task"]:
        raise UsageError(f"{place / CONFIG} names no task. Restore it from a copy.")
    unnamed = {section: _not_in(changes[section], content[section]) for section in runs}
    collectives.first(lambda: trust.require(place, unnamed, may_be_edited))
    trust.remember(changes, Path.cwd())
    if configs.read(place / CONFIG)["network"].get("mask") == configs.MASK and (place / configs.MASK).is_file():
        with np.load(place / configs.MASK, allow_pickle=False) as masks:
            content["network"]["mask"] = dict(masks)
    merged = merge(content, changes)
    if "task" in runs and isinstance(merged["task"], dict) and not configs.made_in_python(merged["task"]):
        name = merged["task"].pop("name")
        if plugins.is_file(name):
            name, file = plugins.absolute(name), plugins.locate(name)[0]
            if not file.is_file():
                raise UsageError(f"the task file {file} is gone. If it has moved, name it again with --task FILE.")
        # Paths in flags are from here, while those that are stored are from the run's folder.
        factory = catalog.task_factory(name)
        values = configs.with_paths(content["task"], factory, place.resolve(), moved) | changes["task"]
        del values["name"]
        merged["task"] = {"name": name} | settings.check("task", factory, values)
    return merged


def _not_in(given: object, stored: Table) -> Table:
    """The stored settings of a section that stay in use. An object that is given replaces them all."""
    return {name: x for name, x in stored.items() if name not in given} if isinstance(given, dict) else {}


def task(place: Path, section: Task | Table) -> Task:
    with _working_in(fingerprints.directory(place)):  # the task may open files by relative paths
        return make_task(section)


@contextlib.contextmanager
def _working_in(directory: Path) -> Iterator[None]:
    """An interactive Python imports from the working directory. That must not become a stranger's folder."""
    if directory == Path.cwd():
        yield
        return
    relative = {i: entry for i, entry in enumerate(sys.path) if not os.path.isabs(entry)}
    pinned = {os.path.abspath(entry): entry for entry in relative.values()}
    sys.path[:] = [os.path.abspath(entry) if i in relative else entry for i, entry in enumerate(sys.path)]
    try:
        with contextlib.chdir(directory):
            yield
    finally:
        for full, entry in pinned.items():
            sys.path[sys.path.index(full)] = entry


def resolve_new(*layers: Layer, quiet: bool = True) -> Experiment:
    """`resolve`, where `init` may also be a run. A run's folder knows the files of its own code, unlike its policy."""
    given = merge(*layers)
    member = settings.convert("member", given.pop("member", None), int, None)

    def trying(line: str) -> None:
        if not quiet and collectives.is_first():
            terminal.say(line)

    def from_run(place: Path, champion: Policy) -> Experiment:
        start = with_record(place, members.policy_of(place, champion, member))
        return resolve(_with_window(given, start.window), {"init": start})

    if isinstance(given.get("init"), folder.Run):
        return from_run(given["init"].folder, given["init"].policy)
    if isinstance(given.get("init"), str | Path | settings.Words):
        place = settings.convert("init", given["init"], Path, None)
        if place is not None and (place / CONFIG).is_file():
            named = {name: code for name, code in given["network"].items() if name in CODE}
            given = merge({"network": own_code(place, named)}, given)
            policy = warm_start.read(place, settings.check("network", Network, given["network"]))
            assert policy is not None
            return from_run(place, policy)
        if place is not None and place.is_dir() and not (place / folder.POLICY).exists():
            folder.require_run(place)
    if member is not None:
        raise UsageError("a member is one network of an earlier run. Give the folder of that run as --init.")
    try:
        return resolve(given, trying=trying)
    except KeyboardInterrupt:
        raise Interrupted("stopped before the run began, so there is nothing to resume", signal.SIGINT) from None


def _with_window(given: Table, window: int | None) -> Table:
    """A folder of recordings is cut as the starting policy's were, unless the user says how."""
    task = given["task"]
    if not (window and isinstance(task, dict) and task.get("name") == "dataset") or {"window", "layout"} & task.keys():
        return given
    train = settings.convert("task.train", task.get("train"), Path, None)
    return given | {"task": task | {"window": window}} if train and train.is_dir() else given


def code_of(network: Network) -> Table:
    """The arguments that `ne.load` needs for a run of this network."""
    return {name: getattr(network, name) for name in CODE}


def own_code(place: Path, named: Mapping[str, Any]) -> Table:
    """The run's settings of `CODE` where they name files, but for those that the user has `named`."""
    network = config(place, {"network": named}, runs=["network"])["network"]
    found = {name: network.get(name) for name in CODE if name not in named}
    return {name: code for name, code in found.items() if _names_a_file(code) and not configs.made_in_python(code)}


def champion(place: Path, moved: Mapping[str, Any], member: int | None = None) -> Policy:
    """Or else a `member`. The user's own code comes from the config's files, unless `moved` names it.

    `place` may also be the file of a policy.
    """
    moved = settings.check("network", Network, moved)
    if place.suffix.lower() == ".npz" or place.is_file():
        return members.policy_of(place, policy_file.load_policy(place, **moved), member)
    code, stated = own_code(place, moved), folder.read_settings(place)
    for name in CODE:
        if name not in moved and configs.made_in_python(stated["network"].get(name)):
            raise UsageError(
                f"the {name} of {place} was built in Python. Name a file that defines it with --network.{name} FILE, "
                f"or use ne.load(folder, {name}=...).policy."
            )
    policy = folder.load(place, member=member, **code | moved).policy
    for name, given in moved.items():
        used = getattr(policy.network, name)
        if not _names_a_file(used) and set(_each(used)) != set(_each(given)):
            raise UsageError(
                f"{place} has no {name} of your own to name again. For a network with another {name}, evolve on "
                f"with --init {terminal.quoted(place)} and --network.{name}."
            )
    if isinstance(stated.get("prune_until"), int) and not (place / folder.RESULT).exists():
        warn(f"{place} has not finished, so its champion may not be pruned in full yet.")
    return policy


def champion_as_scored(place: Path, moved: Mapping[str, Any], member: int | None = None) -> Policy:
    """`champion`, for a use that tests nothing. A neuron, chip or rule that has been edited makes another network."""
    policy = champion(place, moved, member)
    if place.is_dir():
        code = {"task": {}, "network": own_code(place, moved), "strategy": {}}
        if edited := [path for path, changed in fingerprints.files_of(place, code).values() if changed]:
            raise UsageError(
                f"{edited[0]} has changed since {place} was run, so this may be another network than the one that was "
                "tested. Restore the file. To use it as it is now, name it again by its flag, which --help lists."
            )
    return policy


def with_record(place: Path, policy: Policy, task: Task | None = None) -> Policy:
    """The run's `policy`. If it has no record of its examples, with one that is made from the run's data files.

    `task` is one that stands for the run's own, whose data may have changed.
    """
    if policy.seen is None or policy.seen.is_recorded:
        return policy
    lost = task is not None and fingerprints.data_changed(place, task)
    if configs.read(place / CONFIG)["task"].get("name") == "dataset":
        section = config(place, {})["task"]
        found = fingerprints.files_of(place, {"task": section, "network": {}, "strategy": {}})
        lost = any(changed for key, (_, changed) in found.items() if key != "task.test")
        if not lost:
            with contextlib.suppress(UsageError):  # a file may be gone
                return replace(policy, seen=seen_on(supervised.adapted(make_task(section), policy, "resume")))
    return replace(policy, seen=Seen(lost=lost))


def as_it_was_split(place: Path, task: Task, network: Table, may_differ: bool) -> Task:
    """A data task with the columns, classes and splits that the run has had so far, which its policy knows."""
    if data_set(task) is None or not (place / folder.POLICY).exists():
        return task
    if not may_differ and fingerprints.data_changed(place, task):
        return task  # the driver refuses it
    try:
        policy = policy_file.load_policy(place, **code_of(Network(**settings.check("network", Network, network))))
    except UsageError:
        if may_differ:
            raise
        return task  # the checkpoint has the champion too, and the resume writes it again
    return supervised.adapted(task, with_record(place, policy, task), "resume")


def _each(code: Any) -> Sequence[Any]:
    """A neuron is one for all layers, or one for each."""
    return code if isinstance(code, list | tuple) else [code]


def _names_a_file(code: Any) -> bool:
    return any(map(plugins.is_file, _each(code)))


def built_in_python(config: Mapping[str, Any]) -> list[str]:
    """The arguments of `ne.resume` that stand for what no config can hold."""
    parts = {"task": config["task"], "strategy": config["strategy"]}
    parts |= {name: config["network"].get(name) for name in CODE}
    return [name for name, part in parts.items() if configs.made_in_python(part)]


def resume_command(place: Path, config: Mapping[str, Any]) -> str:
    if python := built_in_python(config):
        return f"ne.resume({str(place)!r}, {', '.join(f'{name}=...' for name in python)})"
    return f"neuroevo resume {terminal.quoted(place)}"


def scores_as_before(place: Path, task: Task, network: Network) -> bool | None:
    """Whether the champion gets the figures on `task` that the run stored of it. None if there are none yet.

    This shows a change where no fingerprint can: in a simulator, or in a run that has no fingerprint to compare.
    """
    stated, result, saved = folder.read_settings(place), folder.read_result(place), checkpoint.peek(place)
    validated = saved and saved.counters.champion_generation
    lines = [line for line in folder.read_history(place) if line["generation"] == validated]
    if result is not None:
        split, before = "test", result
    elif folder.has_last_result(place):
        split, before = "test", files.read_json(place / folder.LAST_RESULT)
    elif lines and "validation_score" in lines[0]:
        split, before = "validation", lines[0]
    else:
        return None
    policy = folder.load(place, **code_of(network)).policy
    backend = stated["backend"] if jax.default_backend() == "cpu" and "pallas" not in stated["backend"] else "auto"

    def figures() -> dict[str, float | None]:
        episodes, faults = stated[f"{split}_episodes"], {name: stated.get(name, 0.0) for name in FAULTS}
        score = evaluate(policy, task, split=split, episodes=episodes, seed=stated["seed"], backend=backend, **faults)
        cost = stated["spike_cost"] * (score.firing_rate or 0.0) * (split == "validation")
        found = {"count": score.count, "firing_rate": score.firing_rate, "score": score - cost}
        return {f"{split}_{name}": x for name, x in found.items()} | {"synaptic_operations": score.synaptic_operations}

    try:
        task = supervised.adapted(task, policy, "score")
        now = figures()
    except UsageError:  # the champion does not even fit the task
        return False
    data = data_set(task)
    if data and policy.seen and not policy.seen.is_recorded and NOWHERE in data.seen.layout:
        return None  # its release also counted the examples that repeat training ones, so the figures cannot agree
    # Rounding may turn one example of a classifier. A regression is known by its other figures.
    slack = 0.0 if not is_data_set(task) else 1.01 / (now[f"{split}_count"] or 1) if task.decoding.labels else math.inf
    for name, value in now.items():
        margin = slack if name.endswith("_score") else 0.0
        if before.get(name) is not None and not math.isclose(
            before[name],
            math.nan if value is None else value,
            rel_tol=ROUNDING * (name != "test_count"),
            abs_tol=margin,
        ):
            return None if task.simulator and figures() != now else False  # some simulators never repeat an episode
    return True


class Retest(NamedTuple):
    """A test of a stored champion that is ready to be run."""

    policy: Policy
    task: Task
    episodes: int
    seed: int
    changed: list[str]  # the files or the data that are not what the run was made with
    faults: dict[str, Any]  # the arguments of that kind for `evaluate`

    def score(self, backend: str) -> Score:
        return evaluate(self.policy, self.task, episodes=self.episodes, seed=self.seed, backend=backend, **self.faults)


def retest(place: Path, changes: Table, *, episodes: int | None, seed: int | None, member: int | None = None) -> Retest:
    """`changes` has the user's settings of the task, and any file of `CODE` that has moved."""
    settings = config(place, changes)
    section, asked = settings["task"], changes["task"]
    if built := [configs.flag("task", name) for name, value in section.items() if configs.made_in_python(value)]:
        raise UsageError(
            f"the {built[0]} of {place} was built in Python. Name a file that makes it with --{built[0]} FILE, or "
            "call ne.evaluate(ne.load(folder).policy, task)."
        )
    policy = champion(place, changes["network"], member)
    if section["name"] == "dataset" and not all(section[x].exists() for x in ("train", "validation") if section.get(x)):
        if not section.get("test"):
            raise UsageError(
                f"the test set of {place} is split off {section['train']}, and a file of that run is gone. "
                "Name it again with --task.train FILE, or test on another with --task.test FILE."
            )
        made, whole = supervised.for_testing(policy, read_examples(section["test"], like=policy, split="test")), False
    else:
        made, whole = task(place, section), asked.keys() <= {"name", "train"}
        policy = with_record(place, policy, made)

    found = fingerprints.files_of(place, settings | {"strategy": {}})
    # Where the user gives another test file, that is the point of the command.
    changed = [str(path) for key, (path, new) in found.items() if new and not (key == "task.test" and "test" in asked)]
    data = fingerprints.read(place)["data"]
    may_differ = whole and not changed and data != fingerprints.of_data(made)
    if may_differ and (data or scores_as_before(place, made, policy.network) is False):
        changed = [f"the data of {section['name']}"]
    if changed:
        what = " and ".join(changed)
        warn(f"{what} changed after the run began. This is not the test that the run reported.")
    episodes = settings.get("test_episodes", 1000) if episodes is None else episodes
    faults = {name: settings.get(name, 0.0) for name in FAULTS}
    return Retest(policy, made, episodes, settings.get("seed", 0) if seed is None else seed, changed, faults)
