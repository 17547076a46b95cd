"""Writing to a terminal that may have gone. Imports nothing heavy."""

import contextlib
import os
import shlex
import sys
from pathlib import Path
from typing import TextIO

_closed: list[TextIO] = []


def say(text: str, stream: TextIO | None = None) -> None:
    """Prints, by default to stdout. Losing the reader, as after `| head` or with a terminal, is no error."""
    stream = stream or sys.stdout
    try:
        print(text, file=stream, flush=True)
    except OSError:
        _closed.append(stream)
        with contextlib.suppress(OSError):  # what is still buffered must not fail again at exit
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def live() -> TextIO | None:
    """Where a line can be redrawn in place: a notebook's output or a terminal. None if there is neither."""
    if type(sys.stdout).__module__.startswith("ipykernel"):
        return sys.stdout
    return sys.stderr if sys.stderr.isatty() else None


def closed() -> bool:
    """Whether stdout has lost its reader."""
    return sys.stdout in _closed


def printable(value: object) -> str:
    """Users' text, with whatever could steer a terminal escaped."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(value))


def quoted(path: Path) -> str:
    """A path to paste into a shell."""
    return shlex.quote(f"./{path}" if str(path).startswith("-") else str(path))
