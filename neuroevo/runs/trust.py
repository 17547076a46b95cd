"""Which code a stored run may run. A folder can come from anyone, and its config.toml can name any Python file.

Each user has a record of the code that they have run, with a small file for each entry.
"""

import contextlib
import hashlib
import importlib.machinery
import importlib.util
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from neuroevo.base import migrations, plugins
from neuroevo.base.errors import UsageError
from neuroevo.base.settings import SECTIONS
from neuroevo.reports import terminal
from neuroevo.runs import config as configs
from neuroevo.runs import fingerprints

Code = Path | str  # a file, or the name of a module


def remember(config: Mapping[str, Any], directory: Path, place: Path | None = None) -> None:
    """Notes that the user runs the code that these settings name, and with `place` that this run is their own."""
    with contextlib.suppress(OSError):  # without a home to write to, they have to name the code again
        for _, code in _named(config, [directory], {}):
            content = _content(code)
            _write(_entry(content, code))
            if isinstance(code, Path):
                _write(_entry(content), "\n".join(_read(_entry(content)) | _modules_beside(code)))
                if place is not None:
                    _write(_own_entry(place, code))


def require(place: Path, config: Mapping[str, Any], may_be_edited: bool) -> None:
    """Refuses the code that a stored run's `config` names, unless this user has run it before.

    With `may_be_edited`, the files of the user's own runs may have changed since.
    """
    for flag, code in _named(config, [place, fingerprints.directory(place)], fingerprints.moved(place)):
        content = _content(code)
        if _entry(content, code).exists() or _is_of_an_earlier_release(place, code):
            continue
        unknown = "which you have not run before"
        if isinstance(code, Path):
            # A file inside the folder may have come back with it from somebody else.
            if _own_entry(place, code).exists() and not code.is_relative_to(place.resolve()):
                if may_be_edited:
                    continue
                raise changed(f"{code} ({flag}), or a file that it imports,")
            if _entry(content).exists():  # the user ran it in another folder
                others = sorted(_modules_beside(code) - _read(_entry(content)))
                if not others and _forget_bytecode(code):
                    continue
                unknown = (
                    f"beside which lies code that you have not run before ({', '.join(others or ['__pycache__'])})"
                )
        what = code if isinstance(code, Path) else f"the module {code}"
        value = terminal.quoted(code) if isinstance(code, Path) else f"{code}:ID"
        raise UsageError(
            terminal.printable(
                f"{place} would run {what}, {unknown}. Read that code. If you trust it, name it once in `eval` or "
                f"`resume`, as in --{flag} {value}, or in Python as an argument of ne.resume."
            )
        )


def changed(what: str) -> UsageError:
    return UsageError(
        f"{what} has changed since the run began. Restore it, or go on with --allow-changes (allow_changes=True)."
    )


def _named(config: Mapping[str, Any], bases: list[Path], moved: Mapping[str, str]) -> Iterator[tuple[str, Code]]:
    """All code that a setting may stand for. A path may be from any of the `bases`, and its file may have `moved`."""

    def texts(value: Any) -> Iterator[str]:
        if isinstance(value, str | Path):
            yield str(value)
        elif isinstance(value, list | tuple | dict):
            for item in value.values() if isinstance(value, dict) else value:
                yield from texts(item)

    for section in SECTIONS:
        for key, value in config[section].items() if isinstance(config.get(section), dict) else ():
            for text in texts(value):
                if plugins.is_file(text):
                    written = [str(plugins.locate(base / os.path.expanduser(text))[0]) for base in bases]
                    for name in dict.fromkeys([*written, *(moved.get(x, x) for x in (*written, text))]):
                        if (file := Path(name)).is_file() and not _is_built_in(file := file.resolve()):
                            yield configs.flag(section, key), file
                elif key == "env" and ":" in text:  # Gymnasium imports the first part of "module:id"
                    yield configs.flag(section, key), text.partition(":")[0]


def _is_built_in(file: Path) -> bool:
    return file.parent in (plugins.folder("tasks"), plugins.folder("strategies"))


def _files(code: Code) -> list[Path]:
    return [code, *plugins.neighbours(code)] if isinstance(code, Path) else []


def _content(code: Code) -> list[str]:
    """That of a file includes the neighbours that it imports."""
    return [fingerprints.of_file(file) for file in _files(code)]


def _is_of_an_earlier_release(place: Path, code: Code) -> bool:
    stored_format = fingerprints.read(place).get("format", migrations.FORMAT)
    return migrations.ran_here(place / fingerprints.NAME, stored_format, _files(code))


def _modules_beside(file: Path) -> set[str]:
    """What else Python could import while the file's folder is on its path, as libraries do with optional modules."""
    suffixes = tuple(importlib.machinery.all_suffixes())
    found = (path for pattern in ("*", "*/*") for path in file.parent.glob(pattern) if path.name.endswith(suffixes))
    names = {path.relative_to(file.parent).parts[0] for path in found if path != file}
    return {name for name in names if re.fullmatch(r"\w+(\..*)?", name)} - {"__pycache__"}


def _forget_bytecode(file: Path) -> bool:
    """Python would run cached bytecode in place of the neighbours that were checked. It makes the cache again."""
    try:
        for neighbour in plugins.neighbours(file):
            Path(importlib.util.cache_from_source(neighbour)).unlink(missing_ok=True)
    except OSError:
        return False
    return True


def _own_entry(place: Path, file: Path) -> Path:
    sources = place / fingerprints.NAME
    return _entry(place.resolve(), file, sources.exists() and fingerprints.of_file(sources))


def _entry(*key: object) -> Path:
    home = Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"))
    return home / "neuroevo" / "code" / hashlib.sha256(ascii([str(part) for part in key]).encode()).hexdigest()


def _read(entry: Path) -> set[str]:
    return set(entry.read_text("utf-8", "replace").splitlines()) if entry.exists() else set()


def _write(entry: Path, text: str = "") -> None:
    entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    entry.write_text(text, "utf-8", "replace")
