"""Flags whose names come from function signatures, such as --task.steps. `settings.py` converts their values."""

import re
import textwrap
from collections.abc import Callable, Collection, Sequence
from typing import Any

from neuroevo.base import settings
from neuroevo.base.errors import UsageError, unknown
from neuroevo.base.settings import Words

SECTIONS = ("task", "network", "strategy")


def parse(arguments: Sequence[str]) -> dict[str, Any]:
    """Flags in the form of a config: `--a 1 --task.b 2 3` gives {"a": ("1",), "task": {"b": ("2", "3")}, ...}."""
    groups: list[list[str]] = []
    for word in arguments:
        if re.match(r"--?[a-zA-Z]", word) and word.lower() != "-inf":
            groups.append(word.lstrip("-").split("=", 1))
        elif groups:
            groups[-1].append(word)
        else:
            raise UsageError(f"unexpected argument {word!r}. Settings are flags, as in --generations 100.")
    parsed: dict[str, Any] = {section: {} for section in SECTIONS}
    for flag, *words in groups:
        section, _, name = ("strategy.name" if flag == "strategy" else flag).rpartition(".")
        if name.startswith("no-") and not words:
            name, words = name[3:], ["false"]
        if section and section not in SECTIONS:
            raise unknown("flag", f"--{flag}", [f"--{known}.{name}" for known in SECTIONS])
        if not section and name in SECTIONS:
            raise UsageError(f"--{name} needs a setting's name, as in --{name}.NAME VALUE. --help lists them.")
        (parsed[section] if section else parsed)[name.replace("-", "_")] = Words(words)
    return parsed


def listing(section: str, function: Callable[..., Any], values: dict[str, Any], only: Collection[str] = ()) -> str:
    """The help for a function's settings. `values` replace its defaults."""
    lines = []
    for name, setting in settings.describe(function).items():
        if only and name not in only:
            continue
        value = values.get(name, setting.default)
        shown = " ".join(map(str, value)) if isinstance(value, tuple | list) else str(value)
        shown = "(required)" if value is settings.REQUIRED else "" if value is None else shown
        shown = {"False": "" if not section else "false", "True": "true"}.get(shown, shown)
        flag = f"  --{section + '.' if section else ''}{name.replace('_', '-')} {shown}"
        lines.append(
            textwrap.fill(setting.help, 120, initial_indent=f"{flag:<37} ", subsequent_indent=" " * 38) or flag
        )
    return "\n".join(lines)
