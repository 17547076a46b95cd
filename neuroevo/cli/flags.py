"""Every flag comes from a function's signature: a command's own, or a task's, as in --task.steps.

A command's positional-only arguments are its words, and its keyword arguments are its flags. With `**`, it also takes
the settings of a run, in the form of a config. `base/settings.py` converts the values.
"""

import inspect
import re
import textwrap
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from neuroevo.base import settings
from neuroevo.base.errors import UsageError, unknown
from neuroevo.base.settings import SECTIONS, Setting, Words

Command = Callable[..., None]
Parameter = inspect.Parameter
Repeated = Sequence[Words]  # the type of a flag that may come several times: the words after each


def call(name: str, command: Command, arguments: Sequence[str]) -> None:
    """Runs a command. One that has a flag `help` writes its own."""
    parameters = list(inspect.signature(command).parameters.values())
    kinds = {parameter.kind for parameter in parameters}
    takes_settings = Parameter.VAR_KEYWORD in kinds
    own = flags_of(command)
    words, repeats = _split(["--help" if word == "-h" else word for word in arguments], own)
    given = {flag: each[-1] for flag, each in repeats.items()}
    if "help" in given and "help" not in own:
        print(_help(name, command, own))
        return
    values: dict[str, Any] = {}
    for flag in [flag for flag in own if flag in given]:
        kind, default, _ = own[flag]
        last = given.pop(flag)
        values[flag] = repeats[flag] if kind == Repeated else settings.convert(f"--{flag}", last, kind, default)
    if given and not takes_settings:
        raise unknown_flag(next(iter(given)), own)
    expected = [p for p in parameters if p.kind is p.POSITIONAL_ONLY]
    if missing := [p.name.upper() for p in expected[len(words) :] if p.default is p.empty]:
        raise UsageError(f"{' and '.join(missing)} must be given. See: neuroevo {name} --help")
    if len(words) > len(expected) and Parameter.VAR_POSITIONAL not in kinds:
        raise UsageError(f"unexpected argument {words[len(expected)]!r}. See: neuroevo {name} --help")
    config = _as_config(given) if takes_settings else {}
    command(*words, **values, **config)


def flags_of(command: Command) -> dict[str, Setting]:
    """The command's own, by the names of its arguments."""
    parameters = inspect.signature(command).parameters
    described = settings.describe(command).items()
    return {name: setting for name, setting in described if parameters[name].kind is Parameter.KEYWORD_ONLY}


def unknown_flag(name: str, known: Collection[str]) -> UsageError:
    return unknown("flag", _spelt(name), map(_spelt, known))


def _spelt(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _split(arguments: Sequence[str], own: Mapping[str, Setting]) -> tuple[list[str], dict[str, Repeated]]:
    """The words that belong to no flag, and those that follow each flag, for each time that it comes."""
    loose: list[str] = []
    given: dict[str, list[list[str]]] = {}
    flag = None
    for index, word in enumerate(arguments):
        if word == "--":
            loose += arguments[index + 1 :]
            break
        if re.match(r"--?[a-zA-Z]", word) and word.lower() != "-inf":
            spelling, *attached = word.lstrip("-").split("=", 1)
            flag = spelling.replace("-", "_")
            section, dot, name = flag.rpartition(".")
            if spelling.rpartition(".")[2].startswith("no-") and not attached:  # --no-x stands for --x false
                given[section + dot + name.removeprefix("no_")], flag = [["false"]], None
            else:
                given.setdefault(flag, []).append(attached)
        elif flag is not None and _takes(own.get(flag), given[flag][-1], word):
            given[flag][-1].append(word)
        else:
            loose.append(word)
    return loose, {name: list(map(Words, each)) for name, each in given.items()}


def _takes(setting: Setting | None, so_far: Sequence[str], word: str) -> bool:
    """Whether a flag takes one more word. A run's setting takes all, since its type may not be known yet."""
    if setting is None or settings.is_list(setting.kind):
        return True
    return not so_far and (setting.kind is not bool or word.lower() in settings.TRUTH)


def _as_config(given: Mapping[str, Words]) -> dict[str, Any]:
    """`--a 1 --task.b 2 3` gives {"a": ("1",), "task": {"b": ("2", "3")}, ...}."""
    config: dict[str, Any] = {section: {} for section in SECTIONS}
    for flag, words in given.items():
        section, _, name = (f"{flag}.name" if flag in ("task", "strategy") else flag).rpartition(".")
        if section and section not in SECTIONS:
            raise unknown_flag(flag, [f"{known}.{name}" for known in SECTIONS])
        if flag == "network":
            raise UsageError("--network needs a setting's name, as in --network.NAME VALUE. --help lists them.")
        if section:
            config[section][name] = settings.convert(f"--{section}", words, str) if name == "name" else words
        else:
            config[name] = words
    return config


def _help(name: str, command: Command, own: Collection[str]) -> str:
    usage = f"usage: neuroevo {name}"
    for parameter in inspect.signature(command).parameters.values():
        if parameter.kind is Parameter.POSITIONAL_ONLY:
            usage += f" {parameter.name.upper()}"
        elif parameter.kind is Parameter.VAR_POSITIONAL:
            usage += f" {parameter.name.upper()}..."
    description = (inspect.getdoc(command) or "").partition("Args:")[0].strip()
    if not own:
        return f"{usage}\n\n{description}"
    return f"{usage} [flags]\n\n{description}\n\n{listing('', command, {}, only=own)}"


def listing(section: str, function: Callable[..., Any], values: Mapping[str, Any], only: Collection[str] = ()) -> str:
    """The help for a function's settings. `values` replace its defaults."""
    lines = []
    for name, setting in settings.describe(function).items():
        if only and name not in only:
            continue
        value, meaning = values.get(name, setting.default), setting.help
        if not section and isinstance(value, bool):  # a switch
            flag, meaning = (_spelt(f"no-{name}"), f"turns off: {meaning}") if value else (_spelt(name), meaning)
        else:
            flag = f"{_spelt(f'{section}.{name}' if section else name)} {_shown(value)}"
        text = textwrap.fill(meaning, 120, initial_indent=f"  {flag:<35} ", subsequent_indent=" " * 38)
        lines.append(text or f"  {flag}")
    return "\n".join(lines)


def _shown(value: object) -> str:
    if isinstance(value, tuple | list):
        return " ".join(map(str, value))
    if value is settings.REQUIRED:
        return "(required)"
    if isinstance(value, bool):
        return str(value).lower()
    return "" if value is None else str(value)
