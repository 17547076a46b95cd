"""`ne.evolve`, `ne.resume` and `ne.sweep`. Each turns its arguments or a folder into jobs for the driver."""

import dataclasses
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, overload

import numpy as np

from neuroevo.base import settings
from neuroevo.base.errors import UsageError, warn
from neuroevo.base.settings import SECTIONS
from neuroevo.engine.experiment import Experiment, Options
from neuroevo.engine.layers import Layer, merge
from neuroevo.engine.resolution import resolve
from neuroevo.model.network import Network
from neuroevo.problems.task import Task
from neuroevo.reports.terminal import quoted
from neuroevo.runs import config as configs
from neuroevo.runs import fingerprints, folder, stored
from neuroevo.runs import sweep as sweeps
from neuroevo.runs.callback import Callback
from neuroevo.runs.compare import Several
from neuroevo.runs.driver import CHANGEABLE, Driver, Job
from neuroevo.runs.folder import CONFIG, Run
from neuroevo.runs.grid import Grid
from neuroevo.runs.loop import Caller
from neuroevo.runs.sweep import Plan, Point, Sweep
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
        out: the run's folder; by default a new one under runs/. If it holds this very run, as when a notebook's cell
            is run again, that run is finished if need be, and returned. Any other run in it is refused.
        quiet: print nothing.
        seeds: run each of these into a sub-folder, with one compilation.
        callback: `callback(report)` is called in each generation. See "Watching a run" in docs/runs.md.
        options: the settings at the top of a config file, such as generations, seed, minutes, target and backend.
            `init` may also be a run or a policy, and `member` picks one of that run's front or repertoire.

    Returns:
        The run, or with `seeds` a list of runs.
    """
    caller, options, seeds = _caller(quiet, callback), _options(options), _seeds(seeds)
    if seeds is not None and "seed" in options:
        raise UsageError("give seed or seeds, not both.")
    experiment = stored.resolve_new({"task": task, "network": network, "strategy": strategy, **options}, quiet=quiet)
    return _runs(begin(experiment, None if out is None else Path(out), seeds, caller, may_repeat=out is not None))


def resume(
    folder: str | Path,
    *,
    task: Task | str | None = None,
    strategy: Strategy | str | None = None,
    neuron: Any = None,
    chip: Any = None,
    plasticity: Any = None,
    allow_changes: bool = False,
    quiet: bool = False,
    callback: Callback | None = None,
    **options: Any,
) -> Any:
    """Goes on with a run exactly where it was.

    Args:
        folder: a run, the folder of several seeds, or a sweep.
        task: needed if it was built in Python, or if its file has moved.
        strategy: likewise.
        neuron: likewise.
        chip: likewise.
        plasticity: likewise.
        allow_changes: go on although the task, its data or a file has changed. The champion is scored again.
        quiet: print nothing.
        callback: as for `evolve`.
        options: may change generations, minutes, target, patience, checkpoint_seconds, backend and chunk.

    Returns:
        The run, a list of runs for a folder of seeds, or for a sweep what `sweep` returns.
    """
    own = {"neuron": neuron, "chip": chip, "plasticity": plasticity}
    network = {name: code for name, code in own.items() if code is not None}
    changes = {"task": task, "network": network, "strategy": strategy, **_options(options)}
    driver = go_on(Path(folder), changes, allow_changes, _caller(quiet, callback))
    return _points(driver) if isinstance(driver, Sweep) else _runs(driver)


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
        allow_changes: go on although the task, its data or a file has changed. All champions are scored again.
        quiet: print nothing.
        callback: as for `evolve`, in every run.
        options: as for `evolve`.

    Returns:
        The points, with the best mean validation score first. Each has `settings`, `folder`, `validation_score`,
        `test_score`, `runs`, `results` and `failures`.
    """
    caller, options, seeds = _caller(quiet, callback), _options(options), _seeds(seeds)
    if not isinstance(vary, Mapping):
        raise UsageError("vary must be a dict of lists, such as {'strategy.sigma': [0.1, 0.2]}.")
    grid = Grid(vary.items(), {"task": task, "network": network, "strategy": strategy}, options)
    return _points(begin_sweep(grid, None if out is None else Path(out), seeds, allow_changes, caller))


def begin(
    experiment: Experiment, out: Path | None, seeds: Sequence[int] | None, caller: Caller, *, may_repeat: bool = False
) -> Driver:
    """Makes a new run, or with `seeds` one for each in a sub-folder."""
    places = {seed: folder.of_seed(Path(), seed) if seeds else Path() for seed in _seeds_to_run(experiment, seeds)}
    driver = Driver(
        out, [Job(place, seed, experiment, Path.cwd()) for seed, place in places.items()], caller, may_repeat=may_repeat
    )
    driver.drive()
    return driver


def begin_sweep(
    grid: Grid, out: Path | None, seeds: Sequence[int] | None, allow_changes: bool, caller: Caller
) -> Sweep:
    """Makes a new sweep, or goes on with the one in `out`."""
    if seeds is not None and "seed" in grid.above:
        raise UsageError("give --seed or --seeds, not both.")
    experiments = {}
    for point in grid.points:
        with sweeps.naming(point):
            experiments[point] = grid.experiment(point, caller.quiet)
    plan = Plan(grid.shown(), _seeds_to_run(next(iter(experiments.values())), seeds))
    jobs = [Job(place, seed, experiments[point], Path.cwd()) for point, seed, place in plan.runs()]
    driver = Sweep(out, jobs, caller, allow_changes=allow_changes, plan=plan)
    driver.drive()
    return driver


def go_on(root: Path, changes: Layer, allow_changes: bool, caller: Caller) -> Driver:
    """Resumes a run, the seeds in a folder or a sweep, under the user's `changes`."""
    options = settings.check("", Options, {name: x for name, x in changes.items() if name not in SECTIONS})
    if fixed := [name for name in options if name not in CHANGEABLE]:
        raise UsageError(f"a resumed run keeps its {fixed[0]}. To change it, start anew with --init {quoted(root)}.")
    tasks: dict[str, Task] = {}  # points with the same settings of the task share one

    def jobs_in(places: Sequence[Path]) -> list[Job]:
        """These runs differ in their seed alone, so the first has the experiment of all."""
        config = stored.config(places[0], changes, runs=SECTIONS, may_be_edited=allow_changes)
        if missing := " and ".join(stored.built_in_python(config)):
            command = stored.resume_command(root, configs.read(places[0] / CONFIG))
            raise UsageError(f"the {missing} of {root} came from Python, and must be passed again: {command}")
        if (key := repr(config["task"])) not in tasks:
            tasks[key] = stored.task(places[0], config["task"])
        task = stored.as_it_was_split(places[0], tasks[key], config["network"], allow_changes)
        # The stored settings are complete, so what the task suggests today plays no part.
        experiment = resolve(config, {"task": task}, tuned=False)
        seeds = [settings.convert("seed", configs.read(place / CONFIG).get("seed", 0), int) for place in places]
        found = zip(places, seeds, strict=True)
        return [Job(place.relative_to(root), seed, experiment, fingerprints.directory(place)) for place, seed in found]

    if not (root / folder.SWEEP).is_file():
        places = folder.seed_folders(root) or [root]
        folder.require_resumable(places[0])
        driver = Driver(root, jobs_in(places), caller, True, allow_changes)
    else:
        plan, jobs = sweeps.read_plan(root, merge(changes)), []
        for point in plan.points:
            with sweeps.naming(point):
                jobs += jobs_in([folder.of_seed(root / point, seed) for seed in plan.seeds])
        driver = Sweep(root, jobs, caller, True, allow_changes, plan=plan)
    driver.drive()
    return driver


def _caller(quiet: bool, callback: Callback | None) -> Caller:
    if callback is not None and not callable(callback):
        raise UsageError(f"callback must be a function of one report, but is a {type(callback).__name__}.")
    return Caller(time.monotonic(), quiet, callback)


def _options(options: Mapping[str, Any]) -> dict[str, Any]:
    """None lifts an optional setting, as `none` does after a flag. For any other, it means "not given"."""
    for name in options.keys() - {*settings.describe(Options), "member"}:
        raise configs.misplaced("setting", name, settings.describe(Options))
    required = [field.name for field in dataclasses.fields(Options) if type(None) not in settings.options(field.type)]
    return {name: value for name, value in options.items() if value is not None or name not in required}


def _seeds(seeds: Any) -> Sequence[int] | None:
    """From Python they may also come as a range or an array."""
    return settings.convert("seeds", list(seeds) if np.ndim(seeds) == 1 else seeds, Sequence[int], None)


def _seeds_to_run(experiment: Experiment, seeds: Sequence[int] | None) -> list[int]:
    """`seeds`, checked, or else the experiment's own."""
    if seeds is None:
        return [experiment.options.seed]
    if not seeds or len(set(seeds)) != len(seeds):
        raise UsageError(f"--seeds has {'a seed twice' if seeds else 'no seed'}: {list(seeds)}.")
    for seed in seeds:
        experiment.with_options(seed=seed)  # refuses one that is out of range
    return list(seeds)


def _runs(driver: Driver) -> Run | list[Run]:
    runs = [folder.load(driver.root / job.folder, **stored.code_of(job.shared.network)) for job in driver.jobs]
    return runs[0] if driver.jobs[0].folder == Path() else Several(runs)


def _points(driver: Sweep) -> list[Point]:
    """A program gets the points even if some runs failed, and then a warning too."""
    if message := driver.failures():
        warn(message)
    return Several(driver.points)
