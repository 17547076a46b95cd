"""Begins and resumes sweeps: checks every point, and lays out an ordinary run for each of its seeds."""

import contextlib
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from neuroevo.base.errors import UsageError
from neuroevo.cluster import launchers
from neuroevo.engine.experiment import Experiment
from neuroevo.engine.resolution import Layer, merge
from neuroevo.formats import files
from neuroevo.model.network import Network, as_dict
from neuroevo.problems.task import Task
from neuroevo.reports import terminal
from neuroevo.runs import config as configs
from neuroevo.runs import consistency, fingerprints, folder, grid, prepared, ranking, resuming, start, stored
from neuroevo.runs.callback import Callback
from neuroevo.runs.folder import CONFIG, RESULT, SWEEP
from neuroevo.runs.loop import Caller
from neuroevo.runs.queue import Job, Queue, editing
from neuroevo.runs.ranking import Plan, Point
from neuroevo.search.strategy import Strategy

OF_THE_MACHINE = ("backend", "chunk", "checkpoint_seconds")  # a sweep that is started again may have others


def sweep(
    task: Task | str | None = None,
    network: Network | None = None,
    strategy: Strategy | str | None = None,
    *,
    vary: Mapping[str, Iterable[Any]],
    seeds: Sequence[int] | None = None,
    out: str | Path | None = None,
    allow_changes: bool = False,
    quiet: bool = False,
    callback: Callback | None = None,
    **options: Any,
) -> list[Point]:
    """Makes a run for each combination of some settings, and each seed. The same call again goes on where it stopped.

    Args:
        task: as for `evolve`, like the next two.
        network: see `task`.
        strategy: see `task`.
        vary: the values of each setting, as in `{"strategy.sigma": [0.1, 0.2], "network.hidden": [32, (32, 16)]}`.
            The keys "task" and "strategy" take names, files or objects.
        seeds: of the runs at each point.
        out: the sweep's folder; by default a new one under runs/.
        allow_changes: go on although a file or the data has changed.
        quiet: print nothing.
        callback: as for `evolve`, in every run.
        options: as for `evolve`.

    Returns:
        The points, with the best mean validation score first. Each has `settings`, `folder`, `validation_score`,
        `test_score`, `runs`, `results` and `failures`.
    """
    caller, options = start.python_caller(quiet, callback), start.options_given(options)
    if not isinstance(vary, Mapping):
        raise UsageError("vary must be a dict of lists, such as {'strategy.sigma': [0.1, 0.2]}.")
    seeds = start.seeds_given(seeds)
    resolver = grid.Resolver({"task": task, "network": network, "strategy": strategy}, options)
    root = None if out is None else Path(out)
    return for_python(begin(grid.points(vary.items()), resolver, seeds, root, allow_changes, caller))


def for_python(points: list[Point]) -> list[Point]:
    """A program gets the points even if some runs failed, and then a warning too."""
    if message := failures(points):
        warnings.warn(message, stacklevel=3)
    return points


def failures(points: Sequence[Point]) -> str | None:
    """What to tell the user of the runs that failed, if any did."""
    failed = [(folder.of_seed(point.folder, seed), why) for point in points for seed, why in point.failures.items()]
    if not failed:
        return None
    place, reason = failed[0]
    which = "1 run failed" if len(failed) == 1 else f"{len(failed)} runs failed. The first"
    return terminal.printable(f"{which}: {reason} See {place / folder.FAILURE}. A resume tries again.")


def begin(
    points: Mapping[str, grid.Choices],
    resolver: grid.Resolver,
    seeds: Sequence[int] | None,
    out: Path | None,
    allow_changes: bool,
    caller: Caller,
) -> list[Point]:
    """Begins a sweep, or goes on with the one in `out`. Nothing is written until every point has been checked."""
    part = _own_part()
    if part.tasks > 1 and out is None:
        raise UsageError("the tasks of a SLURM array need one folder to share. Name it with --out.")
    if seeds is not None and "seed" in resolver.above:
        raise UsageError("give --seed or --seeds, not both.")
    if not merge(resolver.below)["task"] and "task" not in next(iter(points.values())):
        raise UsageError("name a task first, as in: neuroevo sweep cartpole --vary strategy.sigma 0.1 0.2")
    queue = _new_queue(points, resolver, seeds, out, allow_changes, caller)
    resolver.tasks.clear()  # the jobs alone hold a task, so it goes when they are done
    return queue.run(part)


def _new_queue(
    points: Mapping[str, grid.Choices],
    resolver: grid.Resolver,
    seeds: Sequence[int] | None,
    out: Path | None,
    allow_changes: bool,
    caller: Caller,
) -> Queue:
    experiments = {}
    for name, choices in points.items():
        with _naming(name):
            experiments[name] = resolver(choices, points.values())
    first = next(iter(experiments.values()))
    plan = Plan({name: grid.shown(choices) for name, choices in points.items()}, start.seeds_to_run(first, seeds))
    if out is not None:
        _require_room(out, plan)
    jobs = [job for name in points for job in _jobs_at(name, experiments[name], plan, out, allow_changes)]

    root = out or folder.new_name(f"{start.task_name(first)}-sweep")
    with editing(root):
        _require_room(root, plan)
        files.write_json(root / SWEEP, plan._asdict())
        _lay_out(root, jobs)
    code = {name: stored.code_of(as_dict(experiment.network)) for name, experiment in experiments.items()}
    return Queue(root, plan, jobs, code, caller, allow_changes, _command(root, configs.describe(first)))


def _jobs_at(point: str, experiment: Experiment, plan: Plan, out: Path | None, allow_changes: bool) -> list[Job]:
    """For the seeds that have no result. Those that have begun must have begun with this experiment."""
    places = {} if out is None else plan.places(out, point)
    begun = [place for place in places if (place / CONFIG).is_file()]
    finished = [places[place] for place in begun if (place / RESULT).exists()]
    todo, jobs = [seed for seed in plan.seeds if seed not in finished], []
    # A finished point is traced only if it seems to differ, since checking may settle a setting.
    if todo or any(consistency.difference(place, experiment, OF_THE_MACHINE) for place in begun):
        with _naming(point):
            ready = prepared.checked(experiment)
        experiment, jobs = ready.experiment, [Job(point, seed, ready, Path.cwd()) for seed in todo]
    for place in begun:
        _require_as_begun(place, experiment, allow_changes)
    return jobs


def proceed(root: Path, changes: Layer, allow_changes: bool, caller: Caller) -> list[Point]:
    """Goes on with the runs that have not finished, or that `changes` give another rule to stop by."""
    part = _own_part()
    return _stored_queue(root, changes, allow_changes, caller).run(part)


def _stored_queue(root: Path, changes: Layer, allow_changes: bool, caller: Caller) -> Queue:
    plan = ranking.read_plan(root)
    for section in ("task", "strategy"):
        given = merge(changes)[section]
        if section in next(iter(plan.points.values())) and (not isinstance(given, dict) or "name" in given):
            raise UsageError(f"this sweep varies its {section}, so one cannot serve all. Start it again as it began.")
    tasks: dict[str, Task] = {}

    def shared_task(place: Path, section: Task | dict[str, Any]) -> Task:
        if repr(section) not in tasks:
            tasks[repr(section)] = stored.task(place, section)
        return tasks[repr(section)]

    jobs, code = [], {}
    for name in plan.points:
        places = plan.places(root, name)
        if missing := [place for place in places if not (place / CONFIG).is_file()]:
            raise UsageError(f"{missing[0]} has no {CONFIG}. Give the command that began the sweep again.")
        first = next(iter(places))
        options = consistency.changed_options(first, changes)
        todo = [place for place in places if not (place / RESULT).exists() or _stops_otherwise(place, options)]
        code[name] = stored.code_of(merge({"network": stored.own_code(first)}, changes)["network"])
        if todo:
            with _naming(name):
                ready = prepared.checked(resuming.stored_experiment(todo[0], changes, allow_changes, shared_task))
            for place in todo:
                _require_resumable(place, ready.experiment)
            jobs += [Job(name, places[place], ready, fingerprints.directory(place)) for place in todo]
    return Queue(root, plan, jobs, code, caller, allow_changes, _command(root, configs.read(first / CONFIG)))


def _own_part() -> launchers.ArrayTask:
    part = launchers.array_task(os.environ)
    if jax.distributed.is_initialized():
        raise UsageError("each run of a sweep has one process. Divide it by a SLURM array, and join no processes.")
    return part


@contextlib.contextmanager
def _naming(point: str) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        error.args = (f"at {point}: {error}",)
        raise
    except Exception:
        warnings.warn(f"the point {point} cannot run, so the sweep does not start.", stacklevel=1)
        raise


def _require_room(root: Path, plan: Plan) -> None:
    """The folder is free, or holds a sweep that this one includes."""
    try:
        folder.require_unused(root)
    except UsageError:
        if not (root / SWEEP).is_file():
            raise
        before = ranking.read_plan(root)
        lacking = [name for name in before.points if name not in plan.points]
        lacking += [f"seed {seed}" for seed in before.seeds if seed not in plan.seeds]
        if lacking:
            raise UsageError(
                f"{root} holds another sweep, with {lacking[0]}. A grid may grow, but not shrink. Choose another --out."
            ) from None


def _require_as_begun(place: Path, experiment: Experiment, allow_changes: bool) -> None:
    """One table must not mix two versions of a setting, a file or the data."""
    if difference := consistency.difference(place, experiment, OF_THE_MACHINE):
        raise UsageError(f"{difference}. Put it back, choose another --out, or go on with `neuroevo resume`.")
    if not allow_changes:
        consistency.require_same_files(place, configs.describe(experiment))
        consistency.require_same_data(place, experiment.task)


def _require_resumable(place: Path, experiment: Experiment) -> None:
    """A run that has not begun has no checkpoint to hold it to its point."""
    if difference := consistency.difference(place, experiment, consistency.CHANGEABLE):
        raise UsageError(f"{difference}. A sweep keeps its settings: put it back, or start another.")
    consistency.require_not_beyond(place, experiment.options.generations)


def _stops_otherwise(place: Path, options: Mapping[str, Any]) -> bool:
    """Whether the `options` of a resume give the run another rule to stop by."""
    before = folder.read_settings(place)
    rules = {name: "none" if value is None else value for name, value in options.items() if name not in OF_THE_MACHINE}
    return any(before.get(name) != value for name, value in rules.items())


def _lay_out(root: Path, jobs: Iterable[Job]) -> None:
    """From here on each is a run, which `resume` can go on with."""
    for job in jobs:
        place = job.place(root)
        if not (place / CONFIG).is_file():
            folder.require_unused(place)
            place.mkdir(parents=True, exist_ok=True)
            start.write_settings(place, job.seeded().experiment, job.directory)


def _command(root: Path, config: Mapping[str, Any]) -> str:
    return "call ne.sweep again" if stored.built_in_python(config) else stored.resume_command(root, config)
