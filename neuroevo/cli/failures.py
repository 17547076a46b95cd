"""Turns an exception into a short message and an exit status."""

import errno
import os
import re
import sys
import traceback
from pathlib import Path
from typing import Any

from neuroevo.base import errors
from neuroevo.base.errors import RunError, UsageError, first_line
from neuroevo.reports import terminal

SIGNATURE = r"\(\) (takes .* positional|missing \d+ required)"
CALLS = "A task's fitness takes (net, key), or with data (net, key, data). For a strategy's, see help(ne.Strategy)."


def show_warning(message: Any, *_: Any, **__: Any) -> None:
    terminal.say(f"warning: {message}", sys.stderr)


def _users_line(error: BaseException) -> str:
    """The innermost place in the user's own files, if the error passed through any."""
    if isinstance(error, SyntaxError):
        return f"\n  at {error.filename}, line {error.lineno}: {(error.text or '').strip()}"
    for frame in reversed(traceback.extract_tb(errors.users_part(error))):
        if Path(frame.filename).is_file():
            return f"\n  at {frame.filename}, line {frame.lineno}: {frame.line}"
    return ""


def report(error: BaseException) -> int:
    """2 for a user's mistake, 1 for a run that failed, 128 + the signal for one that was stopped."""
    if errors.wants_traceback():
        raise error
    if isinstance(error, KeyboardInterrupt):
        terminal.say(str(error) or "stopped", sys.stderr if terminal.closed() else sys.stdout)
        return 128 + getattr(error, "number", 2)
    if isinstance(error, BrokenPipeError):  # as after `| head`; the flush at exit must not fail again
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + 13
    place, name, status = _users_line(error), type(error).__name__, 2
    if isinstance(error, UsageError):
        message = str(error)
    elif isinstance(error, RunError):
        message, status = str(error), 1
    elif isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        message = (
            f"the disk is full: cannot write {error.filename}. What was saved is intact. Free some space, then resume."
        )
        status = 1
    elif isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error):
        message, status = "out of memory. Lower network.hidden, strategy.population, the batch or --chunk.", 1
    elif isinstance(error, OSError) and error.filename:
        message = f"cannot use {error.filename}: {error.strerror}."
    elif place and errors.is_about_tracing(error):
        message = errors.TRACED
    elif isinstance(error, TypeError) and not place and re.search(SIGNATURE, str(error)):
        message = f"{error}. {CALLS}"
    elif place:
        message = f"{name}: {first_line(error)}"
    else:
        raise error  # ours, so the whole story is wanted
    terminal.say(f"error: {message}{place}", sys.stderr)
    return status
