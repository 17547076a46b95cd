"""The error that users can mend, and the checks that raise it. Imports nothing heavy."""

import difflib
import importlib
import math
import numbers
from collections.abc import Iterable
from types import ModuleType
from typing import Any


class UsageError(ValueError):
    """A mistake in a setting, a file or a user's function. The message names the cause and the mend."""


class RunError(RuntimeError):
    """A run cannot go on. The message says what is saved, and what to change."""


class SimulatorError(RunError):
    """A simulator raised, hung or killed its worker. The message has its own traceback."""


class Interrupted(KeyboardInterrupt):
    """A signal ended the run, and its state is saved."""

    def __init__(self, message: str, number: int) -> None:
        super().__init__(message)
        self.number = number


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
