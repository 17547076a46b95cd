"""Tests a stored run's champion again, on its own task or a changed one."""

import warnings
from pathlib import Path
from typing import NamedTuple

from neuroevo.base.errors import UsageError
from neuroevo.data import read_examples
from neuroevo.engine.resolution import Table
from neuroevo.engine.scoring import Score, evaluate
from neuroevo.model.policy import Policy
from neuroevo.problems import supervised
from neuroevo.problems.task import Task
from neuroevo.runs import config as configs
from neuroevo.runs import fingerprints, stored


class Retest(NamedTuple):
    """A test that is ready to be run."""

    policy: Policy
    task: Task
    episodes: int
    seed: int
    changed: list[str]  # the files that are not what the run was made with

    def score(self, backend: str) -> Score:
        return evaluate(self.policy, self.task, episodes=self.episodes, seed=self.seed, backend=backend)


def retest(place: Path, changes: Table, *, episodes: int | None, seed: int | None) -> Retest:
    """`changes` has the user's settings of the task, and the file of a neuron or chip that has moved."""
    config = stored.config(place, changes)
    if configs.made_in_python(config["task"]):
        raise UsageError(
            f"the task of {place} was built in Python, so only Python can pass it again: "
            "ne.evaluate(ne.load(folder).policy, task)"
        )
    policy, section = stored.champion(place, changes["network"]), config["task"]
    if section["name"] == "dataset" and not _has_training_files(section):
        if not section.get("test"):
            raise UsageError(
                f"the test set of {place} is split off {section['train']}, and a file of that run is gone. "
                "Name it again with --task.train FILE, or test on another with --task.test FILE."
            )
        task = supervised.for_testing(policy, read_examples(section["test"], like=policy, split="test"))
    else:
        task = stored.task(place, section)
    return Retest(
        policy,
        task,
        episodes=config.get("test_episodes", 1000) if episodes is None else episodes,
        seed=config.get("seed", 0) if seed is None else seed,
        changed=_warn_of_changes(place, config, changes["task"], task),
    )


def _has_training_files(dataset: Table) -> bool:
    return all(dataset[split].is_file() for split in ("train", "validation") if dataset.get(split))


def _warn_of_changes(place: Path, config: Table, asked: Table, task: Task) -> list[str]:
    files = fingerprints.changed_files(place, config | {"strategy": {}})
    if "test" in asked:  # another test file is the point of the command
        files.pop("task.test", None)
    changed = list(map(str, files.values()))
    if not changed and not asked and fingerprints.data_changed(place, task):
        changed = [f"the data of {config['task']['name']}"]
    if changed:
        effect = "This is not the test that the run reported."
        if task.data is not None and config["task"].get("test") is None:
            effect = (
                "A test set that is split off the data is then drawn anew. It may hold examples that the champion "
                "was trained on, so this score can be too high. Restore the data, or test on a file of its own."
            )
        warnings.warn(f"{' and '.join(changed)} changed after the run began. {effect}", stacklevel=1)
    return changed
