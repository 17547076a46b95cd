"""Works through the runs of a sweep, one after another. One that fails does not stop the others."""

import contextlib
import sys
import time
import traceback
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from neuroevo.base.errors import Interrupted, RunError, UsageError, first_line
from neuroevo.cluster.launchers import ArrayTask
from neuroevo.formats import files
from neuroevo.reports import console, terminal
from neuroevo.runs import config as configs
from neuroevo.runs import consistency, folder, grid, prepared, ranking, result, start
from neuroevo.runs.callback import Report
from neuroevo.runs.loop import Caller, Training
from neuroevo.runs.ranking import Plan, Point
from neuroevo.runs.signals import Abandoned, Signals


class Job(NamedTuple):
    """A run that has yet to finish."""

    point: str
    seed: int
    ready: prepared.Prepared  # checked, and not compiled
    directory: Path  # that its task was built in

    def place(self, root: Path) -> Path:
        return folder.of_seed(root / self.point, self.seed)

    def seeded(self) -> prepared.Prepared:
        return self.ready._replace(experiment=self.ready.experiment.with_options(seed=self.seed))


@contextlib.contextmanager
def editing(root: Path) -> Iterator[None]:
    """Around writes to what the processes of a sweep share. Each waits for its turn."""
    root.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(root / ".sweep.lock"):
        yield


@dataclass
class Queue:
    """A sweep that has been checked and laid out.

    Attributes:
        jobs: `run` empties it, so that what a point has put on the devices is freed after its last run.
        code: for each point, the user's neuron and chip, which `ne.load` needs.
    """

    root: Path
    plan: Plan
    jobs: list[Job]
    code: Mapping[str, Mapping[str, Any]]
    caller: Caller
    allow_changes: bool
    resume_command: str

    def run(self, part: ArrayTask) -> list[Point]:
        """Runs this process's share of the jobs, and ranks all points."""
        runs = [(point, seed) for point in self.plan.points for seed in self.plan.seeds]
        own = set(grid.share(runs, part.position, part.tasks))
        self.jobs = jobs = [job for job in self.jobs if (job.point, job.seed) in own]
        # What was running when the sweep died may have killed it, so that point waits until the others are done.
        cut_off = {job.point for job in jobs if (job.place(self.root) / folder.LOCK).exists()}
        jobs.sort(key=lambda job: job.point in cut_off)
        total = len(jobs)
        where = f" in task {part.position + 1} of {part.tasks}" if part.tasks > 1 else ""
        self.say(f"{len(self.plan.points)} x {len(self.plan.seeds)} runs (points x seeds), {total} to go{where}")
        with Signals() as signals:
            while jobs:
                if number := signals.first():
                    raise Interrupted(f"stopped between two runs. To go on: {self.resume_command}", number)
                job = jobs.pop(0)
                self.say(f"{total - len(jobs)}/{total}  {job.point}  seed {job.seed}: {self.attempt(job, signals)}")
        return self.rank()

    def say(self, line: str) -> None:
        if not self.caller.quiet:
            terminal.say(terminal.printable(line))

    def attempt(self, job: Job, signals: Signals) -> str:
        """Runs a job, unless another process has it. Gives what came of it, in words."""
        place = job.place(self.root)
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(folder.locked(place))
            except folder.Busy:
                return "left to another process"
            try:
                done = self.train(job, signals)
            except Exception as error:
                kind = "" if isinstance(error, UsageError | RunError) else f"{type(error).__name__}: "
                reason = kind + first_line(error)
                if (place / folder.RESULT).exists():  # it could not be extended, and stays as it was
                    warnings.warn(terminal.printable(reason), stacklevel=1)
                    return "left as it was"
                files.write(place / folder.FAILURE, f"{terminal.printable(reason)}\n\n{traceback.format_exc()}")
                return f"failed: {reason}"
        return f"validation {console.number(done['validation_score'])}"

    def train(self, job: Job, signals: Signals) -> dict[str, Any]:
        place, ready = job.place(self.root), job.seeded()
        is_current = configs.text(configs.describe(ready.experiment)).encode() == (place / folder.CONFIG).read_bytes()
        if is_current and (done := folder.read_result(place)):  # by another process, since this one looked
            return done
        first = consistency.require_fit(place, ready, self.allow_changes)
        try:
            with signals.abandoning(True):
                prepared.compiled(ready, quiet=True)
        except Abandoned as stop:
            raise Abandoned(f"stopped. To go on: {self.resume_command}", stop.number) from None
        if self.allow_changes or not is_current:
            folder.reopen(place)  # first, or a kill could leave the old result under the new settings
            start.write_settings(place, ready.experiment, job.directory)
        hidden = self.caller.quiet or not sys.stderr.isatty()
        with console.Progress(first, ready.experiment.options.generations, hidden) as progress:
            progress.bar.leave = False

            def watch(report: Report) -> object:
                progress.update(report.metrics)
                return self.caller.callback and self.caller.callback(report)

            return Training(ready, place, Caller(time.monotonic(), True, watch)).run(signals, self.resume_command)

    def rank(self) -> list[Point]:
        with editing(self.root):
            found = [ranking.read_point(self.root, self.plan, name, self.code[name]) for name in self.plan.points]
            points = ranking.ranked(found)
            for point in points:
                if len(point.results) == len(self.plan.seeds):
                    scores = [each["test_score"] for each in point.results.values()]
                    files.write_json(point.folder / folder.SUMMARY, result.of_seeds(self.plan.seeds, scores))
            files.write(self.root / ranking.TABLE, ranking.spreadsheet(points))
        if not self.caller.quiet:
            terminal.say(f"\n{ranking.table(self.root, self.plan, points)}\n")
            self.say(
                f"saved in {self.root}. For costs, tables and plots: neuroevo compare {terminal.quoted(self.root)}"
            )
        return points
