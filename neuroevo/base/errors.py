"""The error that users can mend, and the checks that raise it. Imports nothing heavy."""

import difflib
import functools
import importlib
import inspect
import math
import numbers
import os
import sysconfig
import traceback
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from types import FrameType, ModuleType, TracebackType
from typing import Any

from neuroevo.base import advice

PACKAGE = Path(__file__).parents[1]
NOT_USERS = [PACKAGE, PACKAGE.parent / "tasks", PACKAGE.parent / "strategies"]
NOT_USERS += [Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib", "scripts")]
TRACED = (
    "a value that is only known while the network runs was used where Python needs it at once, as in `if`, `while`, "
    "`and`, `float()`, `range()` or a NumPy or math function. Use jnp.where(condition, a, b) or jax.lax.cond for a "
    "choice, & and | for logic, and jax.numpy in place of numpy and math. A simulator in plain Python needs none of "
    "that: neuroevo run gymnasium --task.env file.py:make, or ne.simulator in Python."
)


class Explained(BaseException):
    """Its message says all that a user needs."""

    def __str__(self) -> str:
        return advice.worded(super().__str__())

    def _render_traceback_(self) -> list[str]:
        """What IPython shows: the user's own lines, and the message."""
        frames = traceback.extract_tb(self.__traceback__ if wants_traceback() else users_part(self))
        return [*(text.rstrip() for text in frames.format()), f"{type(self).__name__}: {self}"]


class UsageError(Explained, ValueError):
    """A mistake in a setting, a file or a user's function. The message names the cause and the fix."""


class RunError(Explained, RuntimeError):
    """A run cannot go on. The message says what is saved, and what to change."""


class SimulatorError(RunError):
    """A simulator raised, hung or killed its worker. The message has its own traceback."""


class Interrupted(Explained, KeyboardInterrupt):
    """A signal ended the run, and its state is saved."""

    def __init__(self, message: str, number: int) -> None:
        super().__init__(message)
        self.number = number


def wants_traceback() -> bool:
    return bool(os.environ.get("NEUROEVO_TRACEBACK"))


def _is_users(frame: FrameType) -> bool:
    name = frame.f_code.co_filename
    return not (name.startswith(("<frozen", "<string")) or any(map(Path(name).is_relative_to, NOT_USERS)))


def users_part(error: BaseException) -> TracebackType | None:
    """The error's traceback, with only the lines in the user's own files and cells."""
    entries, entry, kept = [], error.__traceback__, None
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    for entry in reversed(entries):
        if _is_users(entry.tb_frame):
            kept = TracebackType(kept, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return kept


def is_about_tracing(error: BaseException) -> bool:
    return type(error).__name__.startswith(("Tracer", "Concretization"))


def with_short_tracebacks(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a public function. The traceback of a user's mistake then has none of the calls inside neuroevo."""

    @functools.wraps(function)
    def public(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        try:
            return function(*args, **kwargs)
        except (Exception, Explained) as error:
            own = users_part(error)
            if not wants_traceback() and (isinstance(error, Explained) or (own and is_about_tracing(error))):
                if is_about_tracing(error) and TRACED not in getattr(error, "__notes__", ()):
                    error.add_note(TRACED)
                error.__traceback__ = own
            raise

    return public


def warn(message: str) -> None:
    """Python shows the line that a warning is charged to, so it is charged to the user's."""
    frames = [frame for frame, _ in traceback.walk_stack(inspect.currentframe())]
    level = next((i for i, frame in enumerate(frames, 1) if _is_users(frame)), 1)
    warnings.warn(advice.worded(message), stacklevel=level)


def first_line(error: BaseException) -> str:
    """The start of another's error, short enough to quote in a message. It is empty if the error says nothing."""
    lines = str(error).strip().splitlines()
    return lines[0][:400] if lines else ""


def unknown(kind: str, name: object, known: Iterable[str]) -> UsageError:
    """The error for a name that is not among `known`, with the nearest one suggested."""
    choices = list(known)
    close = difflib.get_close_matches(str(name).lower(), choices, n=1)
    if close:
        return UsageError(f"unknown {kind} {name!r}. Did you mean {close[0]!r}?")
    return UsageError(f"unknown {kind} {name!r}. Choose from: {', '.join(choices) or '(there are none)'}.")


def check_choice(name: str, value: object, choices: Iterable[str]) -> None:
    choices = list(choices)
    if value not in choices:
        raise unknown(name, value, choices)


def check_count(name: str, value: Any, *, low: int = 1, high: int = 2**31 - 1) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not low <= int(value) <= high:
        raise UsageError(f"{name} must be a whole number from {low:,} to {high:,}, but is {value!r}.")


def check_number(name: str, value: Any, *, low: float = 0.0, high: float = math.inf, strict: bool = False) -> None:
    """`value` is finite and lies in [low, high], or in (low, high] if `strict`."""
    real = isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)
    if not real or not low <= value <= high or (strict and value == low):
        bounds = []
        if low > -math.inf:
            bounds.append(f" {'above' if strict else 'of at least'} {low:g}")
        if high < math.inf:
            bounds.append(f" at most {high:g}")
        raise UsageError(f"{name} must be a finite number{' and'.join(bounds)}, but is {value!r}.")


def require(module: str, extra: str) -> ModuleType:
    """Imports an optional dependency, or says how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UsageError(
            f"this needs the {error.name} package. In neuroevo's checkout, run: pip install '.[{extra}]'"
        ) from None
