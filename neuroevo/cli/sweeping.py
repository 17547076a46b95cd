"""`neuroevo sweep`, and `neuroevo resume` of one."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from neuroevo import cli
from neuroevo.base.errors import RunError, UsageError
from neuroevo.base.settings import Words
from neuroevo.cli import flags, peers, running
from neuroevo.cli.peers import Peers
from neuroevo.engine.resolution import Table
from neuroevo.runs import config as configs
from neuroevo.runs import grid, sweeping
from neuroevo.runs.loop import Caller
from neuroevo.runs.ranking import Point

USAGE = """usage: neuroevo sweep TASK --vary KEY VALUE... [--vary ...] [flags]

Makes a run for each combination of the values and each seed, and ranks them by validation score.
The same command again goes on where it stopped. TASK and all other flags are those of `neuroevo run`.

    neuroevo sweep cartpole --vary strategy.sigma 0.1 0.2 --vary network.hidden 16 32,16 --seeds 0 1 2 --out runs/grid
"""
OWN = ("vary", "seeds", "out", "allow_changes", "quiet")


def sweep_command(
    target: str | None = None,
    /,
    *,
    vary: flags.Repeated = (),
    seeds: Sequence[int] | None = None,
    out: Path | None = None,
    allow_changes: bool = False,
    quiet: bool = False,
    help: bool = False,
    **given: Any,
) -> None:
    """
    vary: a flag of `run` without its dashes, and its values. A value that is a list has commas: 64,32.
    seeds: of the runs at each point.
    out: the sweep's folder (a new one under runs/).
    allow_changes: go on although a file or the data has changed.
    quiet: print nothing but warnings and errors.
    """
    if help:
        print(USAGE, flags.listing("", sweep_command, {}, only=OWN), sep="\n")
        return
    running.require_known(given, OWN)
    _require_alone(peers.take(given))
    if not all(vary):
        raise UsageError("--vary needs a setting without its dashes, and then values: --vary strategy.sigma 0.1 0.2")
    if "name" in given["task"]:
        raise UsageError("name the task first, as in: neuroevo sweep cartpole --vary strategy.sigma 0.1 0.2")
    points = grid.points((key, [Words([word]) for word in words]) for key, *words in vary)
    if both := [key for key in configs.flatten(given) if key in next(iter(points.values()))]:
        raise UsageError(f"{both[0]} is varied, and has a flag of its own too. Remove one of them.")
    config = running.target_settings(target)
    if configs.made_in_python(config):
        raise UsageError(f"{target} has parts that were built in Python ({configs.PYTHON}). Sweep it from Python.")
    with peers.alone():
        resolver, caller = grid.Resolver(config, given), Caller(cli.BEGAN, quiet)
        _conclude(sweeping.begin(points, resolver, seeds, running.nearby(out), allow_changes, caller))


def resume(root: Path, changes: Table, others: Peers, allow_changes: bool, caller: Caller) -> None:
    _require_alone(others)
    with peers.alone():
        _conclude(sweeping.proceed(root, changes, allow_changes, caller))


def _require_alone(others: Peers) -> None:
    if others["coordinator"] is not None or others["processes"] not in (None, 1):
        raise UsageError("each run of a sweep has one process. To divide a sweep, start it in a SLURM array.")


def _conclude(points: Sequence[Point]) -> None:
    if message := sweeping.failures(points):
        raise RunError(message)
