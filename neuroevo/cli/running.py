"""`neuroevo run` and `neuroevo resume`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from neuroevo import catalog, cli, settings
from neuroevo.cli import flags
from neuroevo.errors import UsageError, unknown
from neuroevo.experiment import Options
from neuroevo.network import Network
from neuroevo.runs import config as configs
from neuroevo.runs import folder, start

RUN_USAGE = """usage: neuroevo run TASK [flags]

TASK is a built-in name (see `neuroevo list`), file.py, file.py:function or a .toml config. With a TASK, or with
--strategy NAME, --help also shows their flags. A task's tuned settings replace some of the defaults below."""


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


def _take(given: dict[str, Any], own: Any, others: Sequence[str]) -> dict[str, Any]:
    """Removes the command's own flags from `given`, after checking that the rest are among `others`."""
    known = settings.describe(own)
    for name in given:
        if name not in (*known, *others, *flags.SECTIONS):
            raise unknown("flag", f"--{name}", [f"--{x.replace('_', '-')}" for x in (*known, *others, "strategy")])
    return settings.resolved(own, settings.check("", own, {name: given.pop(name) for name in known if name in given}))


def _split(arguments: Sequence[str]) -> tuple[str | None, dict[str, Any], bool]:
    target = arguments[0] if arguments and not arguments[0].startswith("-") else None
    given = flags.parse([word for word in arguments[target is not None :] if word not in ("-h", "--help")])
    return target, given, bool({"-h", "--help"} & set(arguments))


def run_command(arguments: Sequence[str]) -> None:
    target, given, wants_help = _split(arguments)
    if target is None and not wants_help:
        raise UsageError("name a task first, as in: neuroevo run swingup. `neuroevo list` shows the built-in ones.")
    own = _take(given, _run_flags, list(settings.describe(Options)))
    if "name" in given["strategy"]:
        given["strategy"]["name"] = settings.convert("--strategy", given["strategy"]["name"], str)
    config = _merge(target, given)
    task, network, strategy = (config.pop(section) for section in flags.SECTIONS)
    if wants_help:
        print(_help(task, network, strategy, config))
        return
    if own["seeds"] and "seed" in given:
        raise UsageError("give --seed or --seeds, not both.")
    experiment = start.prepare(catalog.task(task.pop("name"), **task), network, strategy, config)
    start.begin(experiment, _nearby(own["out"]), own["seeds"], cli.BEGAN, own["quiet"])


def _nearby(path: Path | None) -> Path | None:
    return path.relative_to(Path.cwd()) if path and path.is_relative_to(Path.cwd()) else path


def _merge(target: str | None, given: dict[str, Any]) -> dict[str, Any]:
    """Flags on top of a config file, if the target is one."""
    if "name" in given["task"]:
        raise UsageError("--task.name is no flag. Name the task first, as in: neuroevo run swingup")
    if not (target and target.lower().endswith(".toml")):
        return given | {"task": given["task"] | ({"name": target} if target else {})}
    config = configs.load(Path(target))
    if "name" not in config["task"]:
        raise UsageError(f'{target} names no task. Add, for example: [task] name = "swingup"')
    name = config["strategy"].get("name", catalog.DEFAULT_STRATEGY)
    if given["strategy"].get("name", name) != name:  # another strategy's settings mean nothing to this one
        config["strategy"] = {key: value for key, value in config["strategy"].items() if key == "population"}
    config |= {key: config[key] | value if key in flags.SECTIONS else value for key, value in given.items()}
    if configs.made_in_python(config):
        raise UsageError(f"{target} has parts that were built in Python ({configs.PYTHON}). Run it from Python.")
    return config


def _help(task: dict[str, Any], network: dict[str, Any], strategy: dict[str, Any], options: dict[str, Any]) -> str:
    name = strategy.get("name", catalog.DEFAULT_STRATEGY)
    parts = [RUN_USAGE, f"run:\n{flags.listing('', _run_flags, {})}\n{flags.listing('', Options, options)}"]
    if "name" in task:
        parts.append(f"task {task['name']}:\n{flags.listing('task', catalog.task_factory(task['name']), task)}")
    parts.append(f"network:\n{flags.listing('network', Network, network)}")
    parts.append(f"--strategy {name}:\n{flags.listing('strategy', catalog.strategy_factory(name), strategy)}")
    return "\n\n".join(parts)


def resume_command(arguments: Sequence[str]) -> None:
    target, given, wants_help = _split(arguments)
    if wants_help:
        print("usage: neuroevo resume DIR [flags]\n\nWithout a flag, a setting stays as the run has it.\n")
        print(flags.listing("", _resume_flags, {}))
        print(flags.listing("", Options, dict.fromkeys(start.CHANGEABLE), only=start.CHANGEABLE))
        return
    if target is None:
        raise UsageError("name the run's folder first, as in: neuroevo resume runs/NAME")
    own = _take(given, _resume_flags, start.CHANGEABLE)
    if any([given.pop(section) for section in flags.SECTIONS]):
        raise UsageError(
            f"a run keeps its task, network and strategy. To change them, start anew with --init {target}."
        )
    seeds = folder.seed_folders(Path(target))
    start.proceed(seeds or [Path(target)], given, {}, own["allow_changes"], cli.BEGAN, own["quiet"], bool(seeds))
