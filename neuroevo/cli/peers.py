"""The flags that make a command one of several processes, and how a command's process ends."""

import contextlib
import os
import traceback
from collections.abc import Iterator
from typing import Any

from neuroevo.base import settings
from neuroevo.cli import failures
from neuroevo.cluster import join
from neuroevo.runs.signals import Abandoned

Peers = dict[str, Any]  # the value of each of `flags`


def flags(*, coordinator: str | None = None, processes: int | None = None, rank: int | None = None) -> None:
    """
    coordinator: HOST:PORT where the process with rank 0 listens.
    processes: how many there are; 1 to run alone inside a SLURM step.
    rank: this one's number, from 0.
    """


def take(given: dict[str, Any]) -> Peers:
    """Removes the flags for several processes from `given`, and converts them."""
    words = {name: given.pop(name) for name in settings.describe(flags) if name in given}
    return settings.resolved(flags, settings.check("", flags, words))


@contextlib.contextmanager
def joined(peers: Peers) -> Iterator[None]:
    """Joins the other processes, if there are any. Whatever then goes wrong in this one, it does not wait for them."""
    membership = join.find_membership(peers, os.environ)
    if membership is None:
        with alone():
            yield
        return
    try:
        join.join(membership)
        yield
    except (Exception, KeyboardInterrupt) as error:
        if join.lost_peer(error) and not os.environ.get("NEUROEVO_TRACEBACK"):
            join.leave(1, lost=True)
        try:
            status = failures.report(error)
        except BaseException:
            traceback.print_exc()
            status = 1
        join.leave(status)


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Ends the process at once where a signal has given up on a generation. JAX's own exit would wait for it."""
    try:
        yield
    except Abandoned as stop:
        os._exit(failures.report(stop))
