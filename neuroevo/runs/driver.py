"""Brings run folders to their experiments. A new run, a resume, several seeds and a sweep all go this one way.

It compares each folder that has begun with its experiment, tries the experiments, writes the settings, and then runs
what is unfinished. Nothing is written before the first two steps have passed.
"""

import contextlib
import dataclasses
import statistics
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from neuroevo.base.errors import UsageError
from neuroevo.cluster import collectives
from neuroevo.engine.experiment import Experiment
from neuroevo.formats import files, policy_file
from neuroevo.model import network as networks
from neuroevo.reports import console, terminal
from neuroevo.reports.terminal import quoted
from neuroevo.runs import checkpoint, fingerprints, folder, groups, prepared, stored, trust
from neuroevo.runs import config as configs
from neuroevo.runs.folder import CONFIG
from neuroevo.runs.loop import Caller, Training
from neuroevo.runs.signals import Signals

STOPPING = ("generations", "stop_early", "minutes", "target", "patience")  # a resume may change these
OF_THE_MACHINE = ("checkpoint_seconds", "backend", "chunk")  # these may differ whenever a run goes on
CHANGEABLE = (*STOPPING, *OF_THE_MACHINE)


class Job(NamedTuple):
    """One run to make."""

    folder: Path  # from the root: ".", "seed-0" or "POINT/seed-0"
    seed: int
    shared: Experiment  # the seeds of a point share this object, and so one compilation
    directory: Path  # the working directory that its task was built in

    @property
    def experiment(self) -> Experiment:
        return self.shared.with_options(seed=self.seed)


@dataclasses.dataclass
class Driver:
    """Makes one run, or one for each seed, and ends with the first that fails. `Sweep` changes some of its steps.

    Attributes:
        out: the folder of all jobs. Without one, a new one is made under runs/.
        resuming: whether the jobs were read from their folders.
        allow_changes: whether a file, the data or a setting of the task may have changed.
        may_repeat: whether folders that hold these very jobs are taken as they are, though the jobs are new.
    """

    out: Path | None
    jobs: Sequence[Job]
    caller: Caller
    resuming: bool = False
    allow_changes: bool = False
    may_repeat: bool = False

    def __post_init__(self) -> None:
        self.root, self.locks = self.out or Path(), contextlib.ExitStack()
        self._answers: dict[Hashable, Any] = {}

    def drive(self) -> None:
        """Every process calls this. The first alone reads and writes the folders."""
        if self.out is not None:
            collectives.first(self.check)
            if collectives.first(self.has_nothing_to_do):
                return
        self.rehearse()
        self.root = Path(collectives.first(lambda: str(self.out or folder.new_name(self.title()))))
        with self.locks:
            collectives.first(self.lay_out)
            with Signals() as signals:
                self.work(signals)
            collectives.first(self.conclude)

    def check(self) -> None:
        """Refuses what `lay_out` would, before the long work of compiling."""
        self.may_repeat &= all((self.root / job.folder / CONFIG).is_file() for job in self.jobs)
        if not (self.resuming or self.may_repeat):
            folder.require_unused(self.root)
        for job in self.jobs:
            if (self.root / job.folder / CONFIG).is_file():
                with folder.locked(self.root / job.folder):
                    self.is_outdated(job)

    def has_nothing_to_do(self) -> bool:
        is_done = self.may_repeat and all((self.root / job.folder / folder.RESULT).exists() for job in self.jobs)
        if is_done and not self.caller.quiet:
            terminal.say(f"{terminal.printable(self.root)} already holds this run, and it has finished.")
        return is_done

    def rehearse(self) -> None:
        """Compiles the experiment, which shows a mistake in the user's functions or a lack of memory."""
        collectives.require_same({"the list of seeds": [job.seed for job in self.jobs]}, prepared.SAME_COMMAND)
        self.ready = prepared.compiled(prepared.checked(self.jobs[0].shared), self.caller.quiet)
        self.jobs = [job._replace(shared=self.ready.experiment) for job in self.jobs]

    def title(self) -> str:
        origin = self.jobs[0].shared.task._origin
        return origin.name if origin else "task"

    def lay_out(self) -> None:
        """Claims the folders and checks them again, since another process may have used them in the meantime."""
        outdated = []
        for job in self.jobs:
            place = self.root / job.folder
            self.locks.enter_context(folder.locked(place))
            if not (self.resuming or self.may_repeat):
                folder.require_unused(place)
            elif self.is_outdated(job):
                outdated.append(place)
            self.require_fit(job, self.ready)
        for place in outdated:  # first, or a kill could leave an old result under the new settings
            folder.reopen(place)
        for job in self.jobs:
            self.write_settings(job)
        if self.jobs[0].folder != Path():
            folder.remove_summary(self.root)

    def work(self, signals: Signals) -> None:
        caller = self.caller
        for job in self.jobs:
            self.train(job, self.ready, caller, signals)
            caller = caller._replace(began=time.monotonic())

    def train(self, job: Job, ready: prepared.Prepared, caller: Caller, signals: Signals) -> dict[str, Any]:
        seeded = ready._replace(experiment=ready.experiment.with_options(seed=job.seed))
        return Training(seeded, self.root / job.folder, caller).run(signals, self.resume_command())

    def resume_command(self) -> str:
        return stored.resume_command(self.root, configs.describe(self.jobs[0].shared))

    def conclude(self) -> None:
        if self.jobs[0].folder == Path():
            return
        summary = write_summary(self.root, [job.seed for job in self.jobs])
        count = sum(score is not None for score in summary["test_scores"])
        if not self.caller.quiet:
            score = console.number(summary["test_mean"], summary["test_std"])
            terminal.say(f"test score over {count} seeds: {score} (mean +- standard deviation)")

    def write_settings(self, job: Job, *, with_programs: bool = True) -> None:
        """All that a resume needs. sources.json lists our files, so it is first. config.toml makes the run."""
        place, experiment = self.root / job.folder, job.experiment
        config, is_new = configs.describe(experiment), not (place / CONFIG).exists()
        programs = self._programs(job, _from_python(config)) if with_programs else {}
        place.mkdir(parents=True, exist_ok=True)
        fingerprints.record(place, config, self._data(job), job.directory, programs)
        if is_new and experiment.start is not None:
            policy_file.save_policy(experiment.start, place / configs.INIT)
        if is_new and isinstance(experiment.network.mask, Mapping):
            files.write_npz(place / configs.MASK, experiment.network.mask)
        configs.write(place / CONFIG, config)
        trust.remember(config, job.directory, place)

    def require_fit(self, job: Job, ready: prepared.Prepared) -> int:
        """Refuses a checkpoint that the learner cannot go on from. Gives its generation."""
        place = self.root / job.folder
        saved = checkpoint.peek(place, like=ready.learner.state_shapes)
        if saved is None:
            return 0
        evaluations, generation = saved.counters.evaluations, saved.counters.generation
        if evaluations != generation * ready.learner.population:
            raise self._edited(place, "strategy.population", ready.learner.population, evaluations // generation)
        return generation

    def is_outdated(self, job: Job, *, look_closely: bool = True) -> bool:
        """Whether the run was made for something else than its job, in a way that is allowed. Any other is refused.

        This is the one comparison of a folder with an experiment. Without `look_closely`, the checkpoint of a run that
        has finished and seems up to date is not read.
        """
        place, config = self.root / job.folder, configs.describe(job.experiment)
        before = configs.comparable(folder.read_settings(place))
        outdated = self._has_other_settings(place, config, before)
        if look_closely or outdated or not (place / folder.RESULT).exists():
            # The config may have been edited, but the checkpoint and the result know what they were made with.
            outdated |= self._has_other_settings(place, config, _made_with(place, config["generations"]))
        if not self.resuming:
            _require_same_copies(place, job.experiment)
        if what := next(self._changes(job, config), None):
            if self.may_repeat:
                raise UsageError(f"{what} has changed since {place} was run. Choose another --out, or leave it out.")
            if not self.allow_changes:
                raise trust.changed(what)
            outdated = True
        return outdated

    def _has_other_settings(self, place: Path, config: Mapping[str, Any], before: Mapping[str, Any]) -> bool:
        now, found = configs.comparable(config), False
        for name in sorted(now, key=lambda name: name == "strategy.horizon"):  # it follows from the generations
            if name not in before or name in OF_THE_MACHINE or str(now[name]) == str(before[name]):
                continue
            if _means_the_same(place, config, name, now[name], before[name]):
                continue
            if not (self.resuming if name in STOPPING else self.allow_changes and name.partition(".")[0] == "task"):
                raise self._edited(place, name, now[name], before[name])
            found = True
        return found

    def _edited(self, place: Path, name: str, now: object, before: object) -> UsageError:
        if self.may_repeat and name in ("generations", "strategy.horizon"):  # after a resume, no value fits both
            mend = f"Choose another --out, open that run with ne.load({str(place)!r}), or go on with `neuroevo resume`"
            return UsageError(f"{name} is now {now}, but {place} was run with {before}. {mend}.")
        if name.partition(".")[0] == "task" and not self.may_repeat:
            mend = "go on with --allow-changes (allow_changes=True)"
        elif self.resuming:
            mend = f"start a new run with --init {quoted(place)}"
        else:
            mend = "choose another --out. `neuroevo resume` goes on with the stored settings"
        return UsageError(f"{name} is now {now}, but {place} was run with {before}. Put it back, or {mend}.")

    def _changes(self, job: Job, config: Mapping[str, Any]) -> Iterator[str]:
        """The files, the data and the objects from Python that are not what the run was made with."""
        place, task, network = self.root / job.folder, job.shared.task, job.shared.network
        for key, (path, changed) in fingerprints.files_of(place, config).items():
            if changed:
                yield f"{path} ({key})"

        def scores_differ() -> bool:
            return self._once(("scores", task), lambda: stored.scores_as_before(place, task, network)) is False

        data = fingerprints.read(place)["data"]
        if data != self._data(job) and (data or scores_differ()):
            yield f"the data of {task._origin.name}" if task._origin else "the task's data"
        parts = _from_python(config) | _from_python(folder.read_settings(place))
        before = fingerprints.stored_programs(place)
        for part, now in self._programs(job, parts & before.keys()).items():
            if now != before[part]:
                yield f"what the {part} computes"
        is_unproven = "task" in parts and before.get("task", fingerprints.PARTIAL).startswith(fingerprints.PARTIAL)
        if is_unproven and scores_differ():
            yield "the champion's score on this task"

    def _data(self, job: Job) -> str | None:
        return self._once(("data", job.shared.task), lambda: fingerprints.of_data(job.shared.task))

    def _programs(self, job: Job, parts: set[str]) -> dict[str, str]:
        task, network, strategy = job.shared.task, job.shared.network, job.shared.strategy
        found = {}
        if "task" in parts:
            found["task"] = self._once((task, network), lambda: fingerprints.of_task(task, network))
        if "strategy" in parts:
            found["strategy"] = self._once(strategy, lambda: fingerprints.of_strategy(strategy))
        return found

    def _once(self, question: Hashable, answer: Callable[[], Any]) -> Any:
        """Many runs share one task, and these answers take time. None is no answer, and is asked again."""
        if self._answers.get(question) is None:
            self._answers[question] = answer()
        return self._answers[question]


def write_summary(root: Path, seeds: list[int]) -> dict[str, Any]:
    """Of a folder whose seeds have all finished."""
    scores = [files.read_json(folder.of_seed(root, seed) / folder.RESULT)["test_score"] for seed in seeds]
    finite = [score for score in scores if score is not None]
    mean = statistics.mean(finite) if finite else None
    summary = {"seeds": seeds, "test_scores": scores, "test_mean": mean, "test_std": groups.deviation(finite)}
    files.write_json(root / folder.SUMMARY, summary)
    return summary


def _from_python(config: Mapping[str, Any]) -> set[str]:
    """The programs that no config describes. A neuron or a chip is part of the task's."""
    return {"strategy" if name == "strategy" else "task" for name in stored.built_in_python(config)}


def _made_with(place: Path, generations: int) -> dict[str, Any]:
    """The settings that the run's work was done with. It refuses to start again over that work, or to end too early."""
    saved, finished = checkpoint.peek(place), folder.read_result(place) or {}
    if saved is None and folder.has_progress(place):
        raise checkpoint.lost(place)
    reached = max(finished.get("generations", 0), saved.counters.generation if saved else 0)
    if reached > generations:
        raise UsageError(f"{place} is at generation {reached} already. --generations is the total to reach.")
    settings = {name: x for name, x in (saved.settings if saved else {}).items() if name not in STOPPING}
    return settings | ({"seed": finished["seed"]} if finished else {})


def _means_the_same(place: Path, config: Mapping[str, Any], name: str, now: object, before: object) -> bool:
    """Whether two values of a setting differ in their spelling alone."""
    if configs.PYTHON in str(before):  # what was built in Python is compared by what it computes
        return True
    if name == "firing_target":  # it is turned off once the task is seen to count no spikes
        return all(line["firing_rate"] is None for line in folder.read_history(place))
    if name.removeprefix("network.") in networks.NEURON_SETTINGS:  # it is "none" where no neuron has the parameter
        return now == "none"
    # A file that has a fingerprint is compared by its content, so it may have another name.
    has_fingerprint = not fingerprints.files_of(place, config).keys().isdisjoint({name, f"{name}.name"})
    return has_fingerprint and str(now).partition(".py:")[2] == str(before).partition(".py:")[2]


def _require_same_copies(place: Path, experiment: Experiment) -> None:
    """A config only says that there is a starting policy or a mask. The run has a copy of each."""
    copies: list[tuple[str, Mapping[str, Any], Mapping[str, Any]]] = []
    if experiment.start is not None:
        copy = policy_file.load_policy(place / configs.INIT, **stored.code_of(experiment.network))
        copies.append(("the policy of init", policy_file.arrays_of(experiment.start), policy_file.arrays_of(copy)))
    if isinstance(experiment.network.mask, Mapping):
        with np.load(place / configs.MASK, allow_pickle=False) as masks:
            copies.append(("network.mask", experiment.network.mask, dict(masks)))
    for what, ours, theirs in copies:
        if not all(np.array_equal(x, theirs.get(name, ()), equal_nan=True) for name, x in ours.items()):
            raise UsageError(f"{what} is not the one that {place} began with. Put it back, or choose another --out.")
