"""A sweep: the driver for a grid of runs, in which one that fails does not stop the others, and their ranking."""

import contextlib
import dataclasses
import functools
import os
import time
import traceback
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import jax

from neuroevo.base import advice, migrations
from neuroevo.base.errors import Interrupted, RunError, UsageError, first_line, warn
from neuroevo.base.settings import SECTIONS
from neuroevo.cluster import launchers
from neuroevo.formats import files
from neuroevo.reports import console, tables, terminal
from neuroevo.reports.tables import Column
from neuroevo.runs import config as configs
from neuroevo.runs import folder, grid, groups, prepared, stored
from neuroevo.runs.callback import Report
from neuroevo.runs.driver import STOPPING, Driver, Job, write_summary
from neuroevo.runs.folder import CONFIG, FAILURE, RESULT, SWEEP, Run
from neuroevo.runs.loop import Caller
from neuroevo.runs.signals import Abandoned, Signals

# Scores are ranked against each other only where these are the same. The last ones change what a data set's score is.
PROBLEMS = ("task", "task.env", "task.train", "task.label", "task.regression", "task.class_weight")


class Plan(NamedTuple):
    """sweep.json."""

    points: dict[str, dict[str, Any]]  # by the name of its folder, the values of the settings that vary
    seeds: list[int]

    def runs(self) -> list[tuple[str, int, Path]]:
        """The point, the seed and the folder of each run."""
        return [(point, seed, folder.of_seed(Path(point), seed)) for point in self.points for seed in self.seeds]


def read_plan(root: Path, changes: Mapping[str, Any] | None = None) -> Plan:
    """With the `changes` of a resume, the sweep must be whole, and must not vary any of them."""
    content = files.read_json(root / SWEEP)
    points, seeds = content.get("points"), content.get("seeds")
    is_sound = isinstance(points, dict) and isinstance(seeds, list) and points and seeds
    if not is_sound or any(Path(name).name != name or "=" not in name for name in content["points"]):
        raise UsageError(f"{root / SWEEP} is damaged. Restore it from a copy.")
    plan = Plan(content["points"], content["seeds"])
    if changes is None:
        return plan
    for key in next(iter(plan.points.values())):
        section, _, name = (f"{key}.name" if key in SECTIONS else key).rpartition(".")
        given = changes[section] if section else changes
        if not isinstance(given, dict) or name in given:
            raise UsageError(f"this sweep varies its {key}, so one cannot serve all. Start it again as it began.")
    if missing := [root / place for _, _, place in plan.runs() if not (root / place / CONFIG).is_file()]:
        raise UsageError(f"{missing[0]} has no {CONFIG}. Give the command that began the sweep again.")
    return plan


@contextlib.contextmanager
def naming(point: str) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        error.args = (f"at {point}: {error}",)
        raise
    except Exception:
        warn(f"the point {point} cannot run, so the sweep does not start.")
        raise


@dataclasses.dataclass(frozen=True)
class Point:
    """One combination of a sweep's settings, with all of its seeds.

    Attributes:
        settings: the value of each setting that was varied.
        folder: holds a run for each seed.
        results: result.json of each seed that has finished.
        failures: the reason, for each seed that has failed.
    """

    settings: dict[str, Any]
    folder: Path
    results: dict[int, dict[str, Any]] = dataclasses.field(repr=False)
    failures: dict[int, str]
    _code: Mapping[str, Any] = dataclasses.field(default_factory=dict, repr=False)  # for `ne.load`
    _refund: float = dataclasses.field(default=0.0, repr=False)  # its spike cost, if other points have another

    @property
    def validation_score(self) -> float | None:
        """The mean over the seeds that have finished, by which points are ranked. Unlike spike costs are left out."""
        return groups.mean(self._scores("validation_score"))

    @property
    def test_score(self) -> float | None:
        """The mean over the seeds that have finished. It plays no part in the ranking."""
        return groups.mean(self._scores("test_score"))

    @property
    def runs(self) -> list[Run]:
        """Those that have finished."""
        return [folder.load(folder.of_seed(self.folder, seed), **self._code) for seed in self.results]

    def _scores(self, name: str) -> list[float]:
        results = [result for result in self.results.values() if result[name] is not None]
        if name == "validation_score" and self._refund:
            return [x[name] + self._refund * (migrations.validation_firing_rate(x) or 0.0) for x in results]
        return [result[name] for result in results]


def ranked(points: Sequence[Point]) -> list[Point]:
    """The best first, and ties in the grid's order. A point that lacks a seed goes after all that have more."""
    return sorted(points, key=lambda x: (-len(x._scores("validation_score")), -(x.validation_score or 0)))


@dataclasses.dataclass
class Sweep(Driver):
    """Any number of processes may drive one sweep. Each takes the runs that are unfinished, and that no other is in."""

    plan: Plan = dataclasses.field(kw_only=True)

    def drive(self) -> None:
        self.part = launchers.array_task(os.environ)
        if jax.distributed.is_initialized():
            raise UsageError("each run of a sweep has one process. Divide it by a SLURM array, and join no processes.")
        if self.part.tasks > 1 and self.out is None:
            raise UsageError("in a SLURM array, name the sweep's folder with --out. Tasks with the same one share it.")
        if self.resuming:
            self._require_one_length()
        super().drive()

    @functools.cached_property
    def turn(self) -> filelock.BaseFileLock:
        """Held around all that the processes share. Each waits for its turn."""
        return filelock.FileLock(self.root / ".sweep.lock")

    def check(self) -> None:
        self._outdated()

    def _outdated(self) -> list[Job]:
        """The jobs whose folders are not laid out for them yet. The root is free, or has a sweep within this one."""
        try:
            for place in (self.root, *(self.root / job.folder for job in self.jobs)):
                folder.require_unused(place)
            return list(self.jobs)
        except UsageError:
            if not (self.root / SWEEP).is_file():
                raise
        with self.turn:
            before = read_plan(self.root)
            lacking = [name for name in before.points if name not in self.plan.points]
            if lacking := lacking + [f"seed {seed}" for seed in before.seeds if seed not in self.plan.seeds]:
                raise UsageError(
                    f"{self.root} holds another sweep, with {lacking[0]}. A grid may grow, but not shrink. "
                    "Choose another --out."
                )
            return list(filter(self._needs_settings, self.jobs))

    def _needs_settings(self, job: Job) -> bool:
        place = self.root / job.folder
        if not (place / CONFIG).is_file():
            folder.require_unused(place)
            return True
        if not self.is_outdated(job, look_closely=False):
            return False
        with folder.locked(place):  # refuses if a process is running in it, which would undo the change
            return True

    def _require_one_length(self) -> None:
        """Points that began with the same rules to stop by must still have, or the longest runs would win."""
        first: dict[str, Job] = {}
        for job in self.jobs:
            values = self.plan.points[job.folder.parent.name]
            # These settings are the rules, or may have chosen them. A horizon is the length that a run began with.
            kind = [x for key, x in values.items() if key.startswith("task") or key in ("strategy", "init", *STOPPING)]
            kind.append(configs.describe(job.shared)["strategy"].get("horizon"))
            other = first.setdefault(repr(kind), job)
            for name in STOPPING:
                if (ours := getattr(job.shared.options, name)) != (theirs := getattr(other.shared.options, name)):
                    raise UsageError(
                        f"{name} is {ours} at {job.folder.parent}, but {theirs} at {other.folder.parent}, so their "
                        f"scores cannot be ranked. Give all the same with --{name}."
                    )

    def rehearse(self) -> None:
        """Traces a few points that together have each value. Of numbers, the least and the greatest stand for all."""
        untried: set[tuple[str, str]] = set()
        for key in next(iter(self.plan.points.values())):
            values = [point[key] for point in self.plan.points.values()]
            are_numbers = all(isinstance(value, int | float) for value in values)
            untried |= {(key, repr(value)) for value in ([min(values), max(values)] if are_numbers else values)}
        for job in self.jobs:
            point = job.folder.parent.name
            own = {(key, repr(value)) for key, value in self.plan.points[point].items()}
            if own & untried and not (self.out and (self.out / job.folder / RESULT).exists()):
                untried -= own
                with naming(point):
                    prepared.checked(job.shared, runs_next=False)

    def title(self) -> str:
        return f"{super().title()}-sweep"

    def lay_out(self) -> None:
        """All runs get their new settings before any goes on, so a sweep that is stopped has no stale result."""
        self.root.mkdir(parents=True, exist_ok=True)
        with self.turn:
            jobs = self._outdated()
            if not self.resuming:
                files.write_json(self.root / SWEEP, self.plan._asdict())
            if jobs:
                (self.root / folder.RANKING).unlink(missing_ok=True)
            for job in jobs:
                place = self.root / job.folder
                folder.reopen(place)
                folder.remove_summary(place.parent)
                self.write_settings(job, with_programs=folder.has_progress(place))  # a new run traces in its turn

    def work(self, signals: Signals) -> None:
        # A task of an array begins at a stretch of its own, since neighbours have most to gain from one compilation.
        first = self.part.position * len(self.jobs) // self.part.tasks
        jobs = [x for x in (*self.jobs[first:], *self.jobs[:first]) if not (self.root / x.folder / RESULT).exists()]
        # What was running when the sweep died may have killed it, so that point waits until the others are done.
        cut_off = {job.folder.parent for job in jobs if (self.root / job.folder / folder.LOCK).exists()}
        jobs.sort(key=lambda job: job.folder.parent in cut_off)
        failed_before = {job.folder for job in jobs if (self.root / job.folder / FAILURE).exists()}
        self._say(f"{len(self.plan.points)} x {len(self.plan.seeds)} runs (points x seeds), {len(jobs)} to go")
        self._latest: tuple[Job, prepared.Prepared] | None = None
        for count, job in enumerate(jobs, 1):
            if number := signals.first():
                raise Interrupted(f"stopped between two runs. To go on: {self.resume_command()}", number)
            outcome = self._attempt(job, job.folder in failed_before, signals)
            self._say(f"{count}/{len(jobs)}  {job.folder.parent}  seed {job.seed}: {outcome}")

    def _attempt(self, job: Job, failed_before: bool, signals: Signals) -> str:
        """Runs a job, unless another process has taken it. Gives what came of it, in words."""
        place = self.root / job.folder
        with contextlib.ExitStack() as stack:
            try:
                with self.turn:  # so that no other process is laying the sweep out anew
                    stack.enter_context(folder.locked(place))
            except folder.Busy:
                return "left to another process"
            stated, wanted = folder.read_settings(place), configs.describe(job.shared)
            has_ended = (place / RESULT).exists() or ((place / FAILURE).exists() and not failed_before)
            if has_ended or any(stated[name] != wanted[name] for name in STOPPING):
                return "taken by another process"
            (place / FAILURE).unlink(missing_ok=True)
            try:
                return f"validation {console.number(self._run(job, signals)['validation_score'])}"
            except Exception as error:
                kind = "" if isinstance(error, UsageError | RunError) else f"{type(error).__name__}: "
                reason = terminal.printable(kind + first_line(error))
                files.write(place / FAILURE, f"{reason}\n\n{traceback.format_exc()}")
                return f"failed: {reason}"

    def _run(self, job: Job, signals: Signals) -> dict[str, Any]:
        if self._latest is None or self._latest[0].shared is not job.shared:
            self._latest = None  # frees what the last point has put on the devices
            try:
                with signals.abandoning(True):
                    self._latest = job, prepared.compiled(prepared.checked(job.shared), quiet=True)
            except Abandoned as stop:
                raise Abandoned(f"stopped. To go on: {self.resume_command()}", stop.number) from None
        ready = self._latest[1]
        first = self.require_fit(job, ready)
        self.write_settings(job._replace(shared=ready.experiment))
        hidden = self.caller.quiet or not terminal.live()
        with console.Progress(first, ready.experiment.options.generations, hidden) as progress:
            progress.bar.leave = False

            def watch(report: Report) -> object:
                progress.update(report.metrics)
                return self.caller.callback and self.caller.callback(report)

            return self.train(job, ready, Caller(time.monotonic(), True, watch), signals)

    def resume_command(self) -> str:
        is_from_python = stored.built_in_python(configs.describe(self.jobs[0].shared))
        return "call ne.sweep again" if is_from_python else super().resume_command()

    def _say(self, line: str) -> None:
        if not self.caller.quiet:
            terminal.say(terminal.printable(line))

    def conclude(self) -> None:
        experiments = {job.folder.parent.name: job.shared for job in self.jobs}
        costs_differ = len({experiment.options.spike_cost for experiment in experiments.values()}) > 1
        points = []
        with self.turn:
            for name, experiment in experiments.items():
                places = {seed: folder.of_seed(self.root / name, seed) for seed in self.plan.seeds}
                results = {seed: result for seed, place in places.items() if (result := folder.read_result(place))}
                failures = {seed: why for seed, place in places.items() if (why := folder.read_failure(place))}
                code, refund = stored.code_of(experiment.network), experiment.options.spike_cost * costs_differ
                points.append(Point(self.plan.points[name], self.root / name, results, failures, code, refund))
                if len(results) == len(places):
                    write_summary(self.root / name, self.plan.seeds)
            self.points, rows = ranked(points), _ranks(points)
            files.write(self.root / folder.RANKING, _spreadsheet(rows))
        if not self.caller.quiet:
            terminal.say(f"\n{_table(rows, self.plan.seeds)}\n")
        command = advice.worded(f"neuroevo compare {terminal.quoted(self.root)}")
        self._say(f"saved in {self.root}. For costs, tables and plots: {command}")

    def failures(self) -> str | None:
        """What to tell the user of the runs that failed, if any did."""
        failed = [(folder.of_seed(x.folder, seed), why) for x in self.points for seed, why in x.failures.items()]
        if not failed:
            return None
        place, reason = failed[0]
        which = "1 run failed" if len(failed) == 1 else f"{len(failed)} runs failed. The first"
        return terminal.printable(f"{which}: {reason} See {place / FAILURE}. A resume tries again.")


Ranks = list[tuple[int | None, Point]]


def _ranks(points: Sequence[Point]) -> Ranks:
    """Each point with its rank among those of its own problem. One without a score has none."""
    problems: dict[str, list[Point]] = {}
    for point in points:
        problems.setdefault(repr([point.settings.get(key) for key in PROBLEMS]), []).append(point)
    rows = [row for alike in problems.values() for row in enumerate(ranked(alike), 1)]
    return [(None if point.validation_score is None else rank, point) for rank, point in rows]


def _table(rows: Ranks, seeds: Sequence[int]) -> str:
    """It holds no times, so it is the same however the sweep was interrupted or divided."""
    points = [point for _, point in rows]

    def scores(name: str) -> list[str]:
        return [groups.mean_cell(name, point._scores(name), with_deviation=True) for point in points]

    has_refund = any(point._refund for point in points)
    return tables.text(
        [
            Column("rank", [str(rank or "-") for rank, _ in rows]),
            *(Column(key, [grid.text(point.settings[key]) for point in points]) for key in points[0].settings),
            Column("seeds", [groups.seeds_cell([folder.of_seed(x.folder, seed) for seed in seeds]) for x in points]),
            Column("validation" + " without spike cost" * has_refund, scores("validation_score")),
            Column("test score", scores("test_score")),
        ]
    )


def _spreadsheet(rows: Ranks) -> str:
    lines: list[list[Any]] = [
        ["rank", *rows[0][1].settings, "finished", "failed", "validation_score", "test_score", "folder"]
    ]
    for rank, point in rows:
        values = [grid.text(x) if isinstance(x, list) else x for x in point.settings.values()]
        numbers = [len(point.results), len(point.failures), point.validation_score, point.test_score]
        lines.append([rank, *values, *numbers, point.folder.name])
    return tables.spreadsheet(lines)
