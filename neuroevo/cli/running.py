"""`neuroevo run` and `neuroevo resume`."""

import contextlib
import os
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from neuroevo import cli
from neuroevo.base import plugins, settings
from neuroevo.base.errors import UsageError
from neuroevo.cli import failures, flags
from neuroevo.cluster import joining
from neuroevo.engine import catalog
from neuroevo.engine.experiment import Options, resolve
from neuroevo.model.network import Network
from neuroevo.runs import config as configs
from neuroevo.runs import folder, sources, start

RUN_USAGE = """usage: neuroevo run TASK [flags]

TASK is file.py, file.py:function, a .toml config, or one of: {tasks}.
--strategy takes file.py or a name from `neuroevo list`.
With a TASK or a --strategy, --help shows their flags and tuned values."""


def _run_flags(*, out: Path | None = None, seeds: Sequence[int] | None = None, quiet: bool = False) -> None:
    """
    out: the run's folder (a new one under runs/).
    seeds: run each of these seeds in a sub-folder, with one compilation.
    quiet: print nothing but warnings and errors.
    """


def _resume_flags(*, allow_changes: bool = False, quiet: bool = False) -> None:
    """
    allow_changes: go on although a task or data file has changed.
    quiet: print nothing but warnings and errors.
    """


def _peer_flags(*, coordinator: str | None = None, processes: int | None = None, rank: int | None = None) -> None:
    """
    coordinator: HOST:PORT where the process with rank 0 listens.
    processes: how many there are; 1 to run alone inside a SLURM step.
    rank: this one's number, from 0.
    """


def _take(given: dict[str, Any], own: Callable[..., None], others: Sequence[str]) -> list[dict[str, Any]]:
    """Removes the command's own flags and the peers' from `given`, after checking that the rest are among `others`."""
    known = [*settings.describe(own), *settings.describe(_peer_flags), *others, "strategy"]
    for name in given:
        if name not in (*known, *flags.SECTIONS):
            raise configs.misplaced("flag", name, known, "--")
    taken = {f: {name: given.pop(name) for name in settings.describe(f) if name in given} for f in (own, _peer_flags)}
    return [settings.resolved(function, settings.check("", function, words)) for function, words in taken.items()]


@contextlib.contextmanager
def _among_peers(peers: dict[str, Any]) -> Iterator[None]:
    """Joins the other processes, if there are any. Whatever then goes wrong in this one, it does not wait for them."""
    membership = joining.find_membership(peers, os.environ)
    if membership is None:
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


def _split(arguments: Sequence[str]) -> tuple[str | None, dict[str, Any], bool]:
    target = arguments[0] if arguments and not arguments[0].startswith("-") else None
    given = flags.parse([word for word in arguments[target is not None :] if word not in ("-h", "--help")])
    return target, given, bool({"-h", "--help"} & set(arguments))


def run_command(arguments: Sequence[str]) -> None:
    target, given, wants_help = _split(arguments)
    if target is None and not wants_help:
        raise UsageError("name a task first, as in: neuroevo run swingup. `neuroevo list` shows the built-in ones.")
    own, peers = _take(given, _run_flags, list(settings.describe(Options)))
    if "name" in given["strategy"]:
        given["strategy"]["name"] = settings.convert("--strategy", given["strategy"]["name"], str)
    if wants_help:
        print(_help(_merge(target, given)))
        return
    if own["seeds"] and "seed" in given:
        raise UsageError("give --seed or --seeds, not both.")
    with _among_peers(peers):  # before any user's file is loaded, which may start JAX
        config = _merge(target, given)
        task, network, strategy = (config.pop(section) for section in flags.SECTIONS)
        experiment = start.prepare(catalog.task(task.pop("name"), **task), network, strategy, config)
        start.begin(experiment, _nearby(own["out"]), own["seeds"], cli.BEGAN, own["quiet"])


def _nearby(path: Path | None) -> Path | None:
    return path.relative_to(Path.cwd()) if path and path.is_relative_to(Path.cwd()) else path


def _merge(target: str | None, given: dict[str, Any]) -> dict[str, Any]:
    """Flags on top of a config file, if the target is one."""
    if "name" in given["task"]:
        raise UsageError("--task.name is no flag. Name the task first, as in: neuroevo run swingup")
    if target and (Path(target) / folder.CONFIG).is_file() and target not in plugins.builtin("tasks"):
        raise UsageError(f"{target} is a run. Go on with `neuroevo resume`, or repeat it by its {folder.CONFIG}.")
    if not (target and target.lower().endswith(".toml")):
        return given | {"task": given["task"] | ({"name": target} if target else {})}
    home = Path(target).parent
    config = configs.load(Path(target), sources.moved(home) if (home / folder.METRICS).exists() else {})
    if "name" not in config["task"]:
        raise UsageError(f'{target} names no task. Add, for example: [task] name = "swingup"')
    name = config["strategy"].get("name", catalog.DEFAULT_STRATEGY)
    if given["strategy"].get("name", name) != name:  # another strategy's settings mean nothing to this one
        config["strategy"] = {key: value for key, value in config["strategy"].items() if key == "population"}
    config |= {key: config[key] | value if key in flags.SECTIONS else value for key, value in given.items()}
    if configs.made_in_python(config):
        raise UsageError(f"{target} has parts that were built in Python ({configs.PYTHON}). Run it from Python.")
    return config


def _help(config: dict[str, Any]) -> str:
    task, network, strategy = (config.pop(section) for section in flags.SECTIONS)
    name = task.pop("name", None)
    factory = name and catalog.task_factory(name)
    if name:
        with contextlib.suppress(UsageError):  # tuned values need the task itself, which may lack a required setting
            made = catalog.task(name, **task)
            tuned = configs.describe(resolve(made, network, strategy, config | {"backend": "xla", "init": None}))
            network, strategy = tuned["network"], tuned["strategy"]
            config = tuned | {"backend": config.get("backend", "auto")}
    search = strategy.get("name", catalog.DEFAULT_STRATEGY)
    parts = {
        "run": flags.listing("", _run_flags, {}) + "\n" + flags.listing("", Options, config),
        f"task {name}": factory and flags.listing("task", factory, task),
        "network": flags.listing("network", Network, network),
        f"--strategy {search}": flags.listing("strategy", catalog.strategy_factory(search), strategy),
        "several processes (found by itself under srun)": flags.listing("", _peer_flags, {}),
    }
    usage = RUN_USAGE.format(tasks=", ".join(plugins.builtin("tasks")))
    return "\n\n".join([usage, *(f"{title}:\n{text}" for title, text in parts.items() if text)])


def resume_command(arguments: Sequence[str]) -> None:
    target, given, wants_help = _split(arguments)
    if wants_help:
        print("usage: neuroevo resume DIR [flags]\n\nWithout a flag, a setting stays as the run has it.\n")
        print(flags.listing("", _resume_flags, {}))
        print(flags.listing("", Options, dict.fromkeys(start.CHANGEABLE), only=start.CHANGEABLE))
        print(flags.listing("", _peer_flags, {}))
        return
    if target is None:
        raise UsageError("name the run's folder first, as in: neuroevo resume runs/NAME")
    own, peers = _take(given, _resume_flags, start.CHANGEABLE)
    if any([given.pop(section) for section in flags.SECTIONS]):
        raise UsageError(
            f"a run keeps its task, network and strategy. To change them, start anew with --init {target}."
        )
    seeds = folder.seed_folders(Path(target))
    with _among_peers(peers):
        start.proceed(seeds or [Path(target)], given, {}, own["allow_changes"], cli.BEGAN, own["quiet"], bool(seeds))
