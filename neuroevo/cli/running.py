"""`neuroevo run` and `neuroevo resume`."""

import contextlib
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from neuroevo import cli
from neuroevo.base import plugins, settings
from neuroevo.base.errors import UsageError
from neuroevo.base.settings import SECTIONS
from neuroevo.cli import flags, peers
from neuroevo.engine import catalog
from neuroevo.engine.experiment import Options
from neuroevo.engine.resolution import Table, merge, resolve
from neuroevo.model.network import Network
from neuroevo.runs import config as configs
from neuroevo.runs import fingerprints, folder, resuming, start
from neuroevo.runs.consistency import CHANGEABLE
from neuroevo.runs.loop import Caller

RUN_USAGE = """usage: neuroevo run TASK [flags]

TASK is file.py, file.py:function, a .toml config, or one of: {tasks}.
--strategy takes file.py or a name from `neuroevo list`.
With a TASK or a --strategy, --help shows their flags and tuned values."""
RESUME_USAGE = """usage: neuroevo resume DIR [flags]

Without a flag, a setting stays as the run has it. A file that has moved is named again by its flag, as in
--task FILE, --strategy FILE, --network.neuron FILE or --task.train FILE."""
RUN_FLAGS, RESUME_FLAGS = ("out", "seeds", "quiet"), ("allow_changes", "quiet")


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
    require_known(given, RUN_FLAGS)
    others = peers.take(given)
    if help:
        print(_run_help(merge(target_settings(target), given)))
        return
    if seeds and "seed" in given:
        raise UsageError("give --seed or --seeds, not both.")
    with peers.joined(others):  # before any user's file is loaded, which may start JAX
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
        own = flags.listing("", resume_command, {}, only=RESUME_FLAGS)
        options = flags.listing("", Options, dict.fromkeys(CHANGEABLE), only=CHANGEABLE)
        print(RESUME_USAGE, "", own, options, flags.listing("", peers.flags, {}), sep="\n")
        return
    if place is None:
        raise UsageError("name the run's folder first, as in: neuroevo resume runs/NAME")
    require_known(given, RESUME_FLAGS)
    others, caller = peers.take(given), Caller(cli.BEGAN, quiet)
    if (Path(place) / folder.SWEEP).is_file():
        from neuroevo.cli import sweeping  # which is built on this module

        sweeping.resume(Path(place), given, others, allow_changes, caller)
        return
    with peers.joined(others):
        resuming.proceed(Path(place), given, allow_changes, caller)


def require_known(given: Table, own: Collection[str]) -> None:
    """Refuses a flag without a section that is no option of a run. The command's `own` serve as suggestions."""
    known = [*own, *settings.describe(Options), *settings.describe(peers.flags)]
    for name in given:
        if name not in (*known, *SECTIONS):
            raise configs.misplaced("flag", name, [*known, "strategy"], "--")
    for name in given["network"]:
        if name in known and name not in settings.describe(Network):
            raise UsageError(f"unknown flag '--network.{name}'. Did you mean '--{name.replace('_', '-')}'?")


def nearby(path: Path | None) -> Path | None:
    """Relative to the working directory if it lies in there, so that messages name it as the user did."""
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
    own = flags.listing("", run_command, {}, only=RUN_FLAGS)
    parts = {
        "run": own + "\n" + flags.listing("", Options, config),
        f"task {name}": factory and flags.listing("task", factory, config["task"]),
        "network": flags.listing("network", Network, config["network"]),
        f"--strategy {search}": flags.listing("strategy", catalog.strategy_factory(search), config["strategy"]),
        "several processes (found by itself under srun and mpirun)": flags.listing("", peers.flags, {}),
    }
    usage = RUN_USAGE.format(tasks=", ".join(plugins.builtin("tasks")))
    return "\n\n".join([usage, *(f"{title}:\n{text}" for title, text in parts.items() if text)])
