"""`neuroevo run` and `neuroevo resume`."""

import contextlib
import os
import traceback
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from neuroevo import cli
from neuroevo.base import plugins, settings
from neuroevo.base.errors import UsageError
from neuroevo.base.settings import SECTIONS
from neuroevo.cli import failures, flags
from neuroevo.cluster import joining
from neuroevo.engine import catalog
from neuroevo.engine.experiment import Options
from neuroevo.engine.resolution import Table, merge, resolve
from neuroevo.model.network import Network
from neuroevo.runs import config as configs
from neuroevo.runs import fingerprints, folder, resuming, start
from neuroevo.runs.loop import Caller
from neuroevo.runs.signals import Abandoned

RUN_USAGE = """usage: neuroevo run TASK [flags]

TASK is file.py, file.py:function, a .toml config, or one of: {tasks}.
--strategy takes file.py or a name from `neuroevo list`.
With a TASK or a --strategy, --help shows their flags and tuned values."""
RESUME_USAGE = """usage: neuroevo resume DIR [flags]

Without a flag, a setting stays as the run has it. A file that has moved is named again by its flag, as in
--task FILE, --strategy FILE, --network.neuron FILE or --task.train FILE."""


def run_command(
    target: str | None = None,
    /,
    *,
    out: Path | None = None,
    seeds: Sequence[int] | None = None,
    quiet: bool = False,
    help: bool = False,
    **given: Any,
) -> None:
    """
    out: the run's folder (a new one under runs/).
    seeds: run each of these seeds in a sub-folder, with one compilation.
    quiet: print nothing but warnings and errors.
    """
    if "name" in given["task"] or (target is None and not help):
        raise UsageError("name a task first, as in: neuroevo run swingup. `neuroevo list` shows the built-in ones.")
    peers = take_peers(given, ["out", "seeds", "quiet", *settings.describe(Options)])
    if help:
        print(_run_help(merge(target_settings(target), given)))
        return
    if seeds and "seed" in given:
        raise UsageError("give --seed or --seeds, not both.")
    with _among_peers(peers):  # before any user's file is loaded, which may start JAX
        config = merge(target_settings(target), given)
        if configs.made_in_python(config):
            raise UsageError(f"{target} has parts that were built in Python ({configs.PYTHON}). Run it from Python.")
        start.begin(start.resolve_new(config), nearby(out), seeds, Caller(cli.BEGAN, quiet))


def resume_command(
    place: str | None = None, /, *, allow_changes: bool = False, quiet: bool = False, help: bool = False, **given: Any
) -> None:
    """
    allow_changes: go on although a file, the data or a setting of the task has changed.
    quiet: print nothing but warnings and errors.
    """
    if help:
        own = flags.listing("", resume_command, {}, only=("allow_changes", "quiet"))
        options = flags.listing("", Options, dict.fromkeys(resuming.CHANGEABLE), only=resuming.CHANGEABLE)
        print(RESUME_USAGE, "", own, options, flags.listing("", _peer_flags, {}), sep="\n")
        return
    if place is None:
        raise UsageError("name the run's folder first, as in: neuroevo resume runs/NAME")
    peers = take_peers(given, ["allow_changes", "quiet", *settings.describe(Options)])
    if (Path(place) / folder.SWEEP).is_file():
        from neuroevo.cli import sweeping  # which is built on this module

        sweeping.resume(Path(place), given, peers, allow_changes, quiet)
        return
    with _among_peers(peers):
        resuming.proceed(Path(place), given, allow_changes, Caller(cli.BEGAN, quiet))


def _peer_flags(*, coordinator: str | None = None, processes: int | None = None, rank: int | None = None) -> None:
    """
    coordinator: HOST:PORT where the process with rank 0 listens.
    processes: how many there are; 1 to run alone inside a SLURM step.
    rank: this one's number, from 0.
    """


def take_peers(given: Table, known: Collection[str]) -> dict[str, Any]:
    """Removes the flags for several processes from `given`, after checking that the rest are `known`."""
    peers = settings.describe(_peer_flags)
    for name in given:
        if name not in (*known, *peers, *SECTIONS):
            raise configs.misplaced("flag", name, [*known, *peers, "strategy"], "--")
    words = {name: given.pop(name) for name in peers if name in given}
    return settings.resolved(_peer_flags, settings.check("", _peer_flags, words))


@contextlib.contextmanager
def _among_peers(peers: dict[str, Any]) -> Iterator[None]:
    """Joins the other processes, if there are any. Whatever then goes wrong in this one, it does not wait for them."""
    membership = joining.find_membership(peers, os.environ)
    if membership is None:
        with not_waiting_for_devices():
            yield
        return
    try:
        joining.join(membership)
        yield
    except (Exception, KeyboardInterrupt) as error:
        if joining.lost_peer(error) and not os.environ.get("NEUROEVO_TRACEBACK"):
            joining.leave(1, lost=True)
        try:
            status = failures.report(error)
        except BaseException:
            traceback.print_exc()
            status = 1
        joining.leave(status)


@contextlib.contextmanager
def not_waiting_for_devices() -> Iterator[None]:
    """JAX's own exit would wait for the generation that a signal has given up on."""
    try:
        yield
    except Abandoned as stop:
        os._exit(failures.report(stop))


def nearby(path: Path | None) -> Path | None:
    return path.relative_to(Path.cwd()) if path and path.is_relative_to(Path.cwd()) else path


def target_settings(target: str | None) -> Table:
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
            tuned = configs.describe(resolve(config, {"backend": "xla", "init": None}))
            config = tuned | {"backend": config.get("backend", "auto")}
    search = config["strategy"].get("name", catalog.DEFAULT_STRATEGY)
    own = flags.listing("", run_command, {}, only=("out", "seeds", "quiet"))
    parts = {
        "run": own + "\n" + flags.listing("", Options, config),
        f"task {name}": factory and flags.listing("task", factory, config["task"]),
        "network": flags.listing("network", Network, config["network"]),
        f"--strategy {search}": flags.listing("strategy", catalog.strategy_factory(search), config["strategy"]),
        "several processes (found by itself under srun and mpirun)": flags.listing("", _peer_flags, {}),
    }
    usage = RUN_USAGE.format(tasks=", ".join(plugins.builtin("tasks")))
    return "\n\n".join([usage, *(f"{title}:\n{text}" for title, text in parts.items() if text)])
