"""`neuroevo run`, `resume` and `sweep`, and the flags that make a command one of several processes."""

import contextlib
import os
import traceback
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from neuroevo import cli
from neuroevo.base import plugins, settings
from neuroevo.base.errors import RunError, UsageError, wants_traceback
from neuroevo.base.settings import SECTIONS, Words
from neuroevo.cli import failures, flags
from neuroevo.cluster import collectives, join
from neuroevo.engine import catalog
from neuroevo.engine.experiment import Options
from neuroevo.engine.layers import Table, merge
from neuroevo.engine.resolution import resolve
from neuroevo.model.network import Network
from neuroevo.runs import config as configs
from neuroevo.runs import fingerprints, folder, start, stored
from neuroevo.runs.driver import CHANGEABLE, Driver
from neuroevo.runs.grid import Grid
from neuroevo.runs.loop import Caller
from neuroevo.runs.signals import Abandoned
from neuroevo.runs.sweep import Sweep

RUN_USAGE = """usage: neuroevo run TASK [flags]

TASK is file.py, file.py:function, a .toml config, or one of: {tasks}.
--strategy takes file.py or a name from `neuroevo list`.
With a TASK or a --strategy, --help shows their flags and tuned values."""
RESUME_USAGE = """usage: neuroevo resume DIR [flags]

Without a flag, a setting stays as the run has it. A file that has moved is named again by its flag, as in
--task FILE, --strategy FILE, --network.neuron FILE or --task.train FILE."""
SWEEP_USAGE = """usage: neuroevo sweep TASK --vary KEY VALUE... [--vary ...] [flags]

Makes a run for each combination of the values and each seed, and ranks them by validation score.
The same command again goes on where it stopped. TASK and all other flags are those of `neuroevo run`.

    neuroevo sweep cartpole --vary strategy.sigma 0.1 0.2 --vary network.hidden 16 32,16 --seeds 0 1 2 --out runs/grid
"""
RUN_FLAGS, RESUME_FLAGS = ("out", "seeds", "member", "quiet"), ("allow_changes", "quiet")
SWEEP_FLAGS = ("vary", "seeds", "out", "member", "allow_changes", "quiet")
Peers = dict[str, Any]  # the value of each of `peer_flags`


def run_command(
    target: str | None = None,
    /,
    *,
    out: Path | None = None,
    seeds: Sequence[int] | None = None,
    member: int | None = None,
    quiet: bool = False,
    help: bool = False,
    **given: Any,
) -> None:
    """
    out: the run's folder (a new one under runs/).
    seeds: run each of these seeds in a sub-folder, with one compilation.
    member: start from this member of the front or repertoire of --init.
    quiet: print nothing but warnings and errors.
    """
    if "name" in given["task"] or (target is None and not help):
        raise UsageError("name a task first, as in: neuroevo run swingup. `neuroevo list` shows the built-in ones.")
    _require_known(given, RUN_FLAGS)
    others = _take_peers(given)
    if help:
        print(_run_help(merge(_target_settings(target), given)))
        return
    if seeds and "seed" in given:
        raise UsageError("give --seed or --seeds, not both.")
    with _joined(others):  # before any user's file is loaded, which may start JAX
        config = merge(_target_settings(target), given)
        if configs.made_in_python(config):
            raise UsageError(f"{target} has parts that were built in Python ({configs.PYTHON}). Run it from Python.")
        if place := _nearby(out):  # before any trial
            collectives.first(lambda: folder.require_unused(place))
        start.begin(stored.resolve_new(config, {"member": member}, quiet=quiet), place, seeds, Caller(cli.BEGAN, quiet))


def resume_command(
    place: str | None = None, /, *, allow_changes: bool = False, quiet: bool = False, help: bool = False, **given: Any
) -> None:
    """
    allow_changes: go on although a file, the data or a setting of the task has changed.
    quiet: print nothing but warnings and errors.
    """
    if help:
        own = flags.listing("", resume_command, {}, only=RESUME_FLAGS)
        options = flags.listing("", Options, dict.fromkeys(CHANGEABLE), only=CHANGEABLE)
        print(RESUME_USAGE, "", own, options, flags.listing("", peer_flags, {}), sep="\n")
        return
    if place is None:
        raise UsageError("name the run's folder first, as in: neuroevo resume runs/NAME")
    _require_known(given, RESUME_FLAGS)
    others, caller = _take_peers(given), Caller(cli.BEGAN, quiet)
    if is_sweep := (Path(place) / folder.SWEEP).is_file():
        _require_alone(others)
    with _alone() if is_sweep else _joined(others):
        _report_failures(start.go_on(Path(place), given, allow_changes, caller))


def sweep_command(
    target: str | None = None,
    /,
    *,
    vary: flags.Repeated = (),
    seeds: Sequence[int] | None = None,
    out: Path | None = None,
    member: int | None = None,
    allow_changes: bool = False,
    quiet: bool = False,
    help: bool = False,
    **given: Any,
) -> None:
    """
    vary: a flag of `run` without its dashes, and its values. A value that is a list has commas: 64,32.
    seeds: of the runs at each point.
    out: the sweep's folder (a new one under runs/).
    member: start from this member of the front or repertoire of --init.
    allow_changes: go on although a file, the data or a setting of the task has changed.
    quiet: print nothing but warnings and errors.
    """
    if help:
        print(SWEEP_USAGE, flags.listing("", sweep_command, {}, only=SWEEP_FLAGS), sep="\n")
        return
    _require_known(given, SWEEP_FLAGS)
    _require_alone(_take_peers(given))
    if not all(vary):
        raise UsageError("--vary needs a setting without its dashes, and then values: --vary strategy.sigma 0.1 0.2")
    if "name" in given["task"]:
        raise UsageError("name the task first, as in: neuroevo sweep cartpole --vary strategy.sigma 0.1 0.2")
    config = _target_settings(target)
    if configs.made_in_python(config):
        raise UsageError(f"{target} has parts that were built in Python ({configs.PYTHON}). Sweep it from Python.")
    grid = Grid([(key, [Words([word]) for word in words]) for key, *words in vary], config, given | {"member": member})
    if both := [key for key in configs.flatten(given) if key in grid.values]:
        raise UsageError(f"{both[0]} is varied, and has a flag of its own too. Remove one of them.")
    with _alone():
        _report_failures(start.begin_sweep(grid, _nearby(out), seeds, allow_changes, Caller(cli.BEGAN, quiet)))


def _require_alone(others: Peers) -> None:
    if others["coordinator"] is not None or others["processes"] not in (None, 1):
        raise UsageError("each run of a sweep has one process. To divide a sweep, start it in a SLURM array.")


def _report_failures(driver: Driver) -> None:
    if isinstance(driver, Sweep) and (message := driver.failures()):
        raise RunError(message)


def _require_known(given: Table, own: Collection[str]) -> None:
    """Refuses a flag without a section that is no option of a run. The command's `own` serve as suggestions."""
    known = [*own, *settings.describe(Options), *settings.describe(peer_flags)]
    for name in given:
        if name not in (*known, *SECTIONS):
            raise configs.misplaced("flag", name, [*known, "strategy"], "--")
    for name in given["network"]:
        if name in known and name not in settings.describe(Network):
            raise UsageError(f"unknown flag '--network.{name}'. Did you mean '--{name.replace('_', '-')}'?")


def _nearby(path: Path | None) -> Path | None:
    """Relative to the working directory if it lies in there, so that messages name it as the user did."""
    return path.relative_to(Path.cwd()) if path and path.is_relative_to(Path.cwd()) else path


def _target_settings(target: str | None) -> Table:
    """The settings that the command's first word stands for: a task, or all that a config file has."""
    if target is None:
        return {}
    if (Path(target) / folder.CONFIG).is_file() and target not in plugins.builtin("tasks"):
        raise UsageError(f"{target} is a run. Go on with `neuroevo resume`, or repeat it by its {folder.CONFIG}.")
    if not target.lower().endswith(".toml"):
        return {"task": target}
    home = Path(target).parent
    config = configs.load(Path(target), fingerprints.moved(home) if (home / folder.METRICS).exists() else {})
    if "name" not in config["task"]:
        raise UsageError(f'{target} names no task. Add, for example: [task] name = "swingup"')
    return config


def _run_help(config: Table) -> str:
    name = config["task"].get("name")
    factory = name and catalog.task_factory(name)
    if name:
        with contextlib.suppress(UsageError):  # tuned values need the task itself, which may lack a required setting
            tuned = configs.describe(resolve(config, {"backend": "xla", "init": None}, trying=None))
            config = tuned | {"backend": config.get("backend", "auto")}
    search = config["strategy"].get("name", catalog.DEFAULT_STRATEGY)
    own = flags.listing("", run_command, {}, only=RUN_FLAGS)
    parts = {
        "run": own + "\n" + flags.listing("", Options, config),
        f"task {name}": factory and flags.listing("task", factory, config["task"]),
        "network": flags.listing("network", Network, config["network"]),
        f"--strategy {search}": flags.listing("strategy", catalog.strategy_factory(search), config["strategy"]),
        "several processes (found by itself under srun and mpirun)": flags.listing("", peer_flags, {}),
    }
    usage = RUN_USAGE.format(tasks=", ".join(plugins.builtin("tasks")))
    return "\n\n".join([usage, *(f"{title}:\n{text}" for title, text in parts.items() if text)])


def peer_flags(*, coordinator: str | None = None, processes: int | None = None, rank: int | None = None) -> None:
    """
    coordinator: HOST:PORT where the process with rank 0 listens.
    processes: how many there are; 1 to run alone inside a SLURM step.
    rank: this one's number, from 0.
    """


def _take_peers(given: dict[str, Any]) -> Peers:
    """Removes the flags for several processes from `given`, and converts them."""
    words = {name: given.pop(name) for name in settings.describe(peer_flags) if name in given}
    return settings.resolved(peer_flags, settings.check("", peer_flags, words))


@contextlib.contextmanager
def _joined(peers: Peers) -> Iterator[None]:
    """Joins the other processes, if there are any. Whatever then goes wrong in this one, it does not wait for them."""
    membership = join.find_membership(peers, os.environ)
    if membership is None:
        with _alone():
            yield
        return
    try:
        join.join(membership)
        yield
    except (Exception, KeyboardInterrupt) as error:
        if join.lost_peer(error) and not wants_traceback():
            join.leave(1, lost=True)
        try:
            status = failures.report(error)
        except BaseException:
            traceback.print_exc()
            status = 1
        join.leave(status)


@contextlib.contextmanager
def _alone() -> Iterator[None]:
    """Ends the process at once where a signal has given up on a generation. JAX's own exit would wait for it."""
    try:
        yield
    except Abandoned as stop:
        os._exit(failures.report(stop))
