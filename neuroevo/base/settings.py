"""A function's keyword arguments as settings. Flags, config files and Python all go through these checks."""

import dataclasses
import inspect
import os
import re
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from neuroevo.base import plugins
from neuroevo.base.errors import UsageError, unknown

SECTIONS = ("task", "network", "strategy")  # of a config, and the prefixes of flags
REQUIRED = inspect.Parameter.empty
TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
KINDS = {int: "a whole number", float: "a number", bool: "true or false", str: "a word", Path: "a path"}


class Words(tuple[str, ...]):
    """What followed a flag, not yet converted."""


class Origin(NamedTuple):
    """How a task or strategy was made, so that a config file can make it again."""

    name: str
    given: dict[str, Any]
    settings: dict[str, Any]  # with the defaults


class Setting(NamedTuple):
    kind: Any
    default: Any
    help: str


def describe(function: Callable[..., Any]) -> dict[str, Setting]:
    """Each argument's type (from its annotation, or else its default), default, and line in the docstring."""
    signature = inspect.signature(function.__init__ if inspect.isclass(function) else function)
    doc = inspect.getdoc(function) or ""
    try:
        hints = typing.get_type_hints(function)
    except (NameError, TypeError):
        hints = {}
    found = {}
    for name, parameter in signature.parameters.items():
        if name == "self" or parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
            continue
        if isinstance(parameter.annotation, dataclasses.InitVar):
            continue
        kind = parameter.annotation
        if kind is parameter.empty or isinstance(kind, str):
            kind = _kind_of(parameter.default)
        found[name] = Setting(hints.get(name, kind), parameter.default, _help_for(name, doc))
    return found


def _help_for(name: str, doc: str) -> str:
    """What follows `name: ` in a docstring, with the lines below it that are indented further."""
    entry = re.search(rf"^( *){name}: (.+(?:\n\1 +\S.*)*)", doc, re.MULTILINE)
    return " ".join(entry[2].split()) if entry else ""


def _kind_of(default: Any) -> Any:
    if isinstance(default, tuple | list):
        return Sequence[Any]
    return type(default) if type(default) in KINDS else Any


def check(section: str, function: Callable[..., Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """`given`, with each value converted to the type that `function` takes."""
    known = describe(function)
    prefix = f"{section}." if section else ""
    for name in given:
        if name not in known:
            raise unknown("setting", prefix + name, [prefix + other for other in known])
    for name, setting in known.items():
        if setting.default is REQUIRED and name not in given:
            meaning = f": {setting.help.rstrip('.')}" if setting.help else ""
            raise UsageError(f"{prefix}{name} is required{meaning}. Give it as --{prefix}{name} VALUE.")
    return {name: convert(prefix + name, value, known[name].kind, known[name].default) for name, value in given.items()}


def resolved(function: Callable[..., Any], given: Mapping[str, Any]) -> dict[str, Any]:
    return {name: given.get(name, setting.default) for name, setting in describe(function).items()}


def convert(name: str, value: Any, kind: Any, default: Any = REQUIRED) -> Any:
    """`value`, or the `Words` of a flag, as the first type of `kind` that it fits."""
    kinds = options(kind)
    if default is None or type(None) in kinds:  # first, or "none" would pass for a word
        kinds = [type(None), *kinds]
    for option in kinds:
        try:
            return _convert(value, option)
        except (ValueError, OverflowError):
            continue
    shown = " ".join(value) if isinstance(value, Words) else value
    raise UsageError(f"{name} must be {wording(kind)}, but is {shown!r}." if shown != "" else f"{name} needs a value.")


def options(kind: Any) -> list[Any]:
    return list(typing.get_args(kind)) if typing.get_origin(kind) in (typing.Union, types.UnionType) else [kind]


def is_list(kind: Any) -> bool:
    return any((typing.get_origin(option) or option) in (tuple, list, Sequence) for option in options(kind))


def is_code(kind: Any) -> bool:
    """Whether the setting takes a function. It may then name one, as file.py:name."""
    return any((typing.get_origin(option) or option) is Callable for option in options(kind))


def wording(kind: Any) -> str:
    words: list[str] = []
    for option in options(kind):
        origin, arguments = typing.get_origin(option), typing.get_args(option)
        if origin is Literal:
            words += map(str, arguments)
        elif origin in (tuple, list, Sequence):
            words.append(f"a list (each {wording(arguments[0])})")
        elif option in KINDS:
            words.append(KINDS[option])
    return " or ".join(words) or "a value"


def _convert(value: Any, kind: Any) -> Any:
    """Raises ValueError if the value is not of this kind."""
    origin, arguments = typing.get_origin(kind) or kind, typing.get_args(kind)
    if origin in (tuple, list, Sequence):
        items = _convert_items(value, arguments)
        return items if origin is list else tuple(items)
    if isinstance(value, Words):
        value = _parse(value, kind)
    if kind is type(None) and isinstance(value, str) and value == "none":  # TOML has no null
        return None
    if origin is Literal:
        by_text = {str(choice): choice for choice in arguments}
        return by_text[str(value)] if str(value) in by_text else arguments[arguments.index(value)]
    if hasattr(value, "item") and getattr(value, "shape", None) == ():
        value = value.item()
    if origin is Callable and plugins.is_file(value):
        return plugins.absolute(value)
    if kind is Path and isinstance(value, str | Path) and value:
        return Path(os.path.expanduser(value)).resolve()
    if kind is float and type(value) is int:
        return float(value)
    if kind in (*KINDS, type(None)):
        if not isinstance(value, kind) or (kind is int and isinstance(value, bool)):
            raise ValueError
    elif (
        origin is not Any
        and isinstance(origin, type)
        and type(value) in (*KINDS, list, dict)
        and not isinstance(value, origin)
    ):
        raise ValueError  # a plain value where an object is due; other objects are the function's own business
    return value


def _convert_items(value: Any, kinds: tuple[Any, ...]) -> list[Any]:
    """`kinds` are the arguments of a type such as `list[int]`, `tuple[int, ...]` or `tuple[int, str]`."""
    if isinstance(value, Words):
        if not value:
            raise ValueError
        value = [Words([word]) for word in value]
    items = value if isinstance(value, list | tuple) else [value]
    if len(kinds) < 2 or ... in kinds:  # one kind for any number of items
        kinds = (kinds[0] if kinds else Any,) * len(items)
    return [convert("", item, kind) for item, kind in zip(items, kinds, strict=True)]


def _parse(words: Words, kind: Any) -> Any:
    if kind is bool and not words:
        return True
    if kind is Any and len(words) != 1:
        return tuple(_parse(Words([word]), Any) for word in words) if words else True
    (word,) = words
    if kind is bool:
        return TRUTH.get(word.lower(), word)
    if kind in (type(None), Any) and word.lower() == "none":
        return None
    if kind is Any and word.lower() in ("true", "false"):
        return TRUTH[word.lower()]
    for number in (int, float):
        if kind in (number, Any):
            try:
                return number(word)
            except ValueError:
                continue
    return word
