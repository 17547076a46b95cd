"""Loads tasks, strategies and neurons by path. The built-in ones go through the same loader as users' files."""

import ast
import contextlib
import functools
import hashlib
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from neuroevo.base import neighbours
from neuroevo.base.errors import UsageError, unknown

_loading = threading.RLock()  # a file may load another


def folder(name: str) -> Path:
    """`tasks` or `strategies`: inside the package when installed from a wheel, beside it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    return package / "builtin" / name if (package / "builtin").is_dir() else package.parent / name


def builtin(name: str) -> dict[str, Path]:
    return {path.stem: path for path in sorted(folder(name).glob("[!_]*.py"))}


def summary(path: Path) -> str:
    """The first line of the docstring of the function named like the file, without running the file."""
    tree = ast.parse(path.read_bytes())
    nodes: list[Any] = [node for node in tree.body if isinstance(node, ast.FunctionDef) and node.name == path.stem]
    return next(filter(None, map(ast.get_docstring, [*nodes, tree])), "").partition("\n")[0]


def is_file(reference: object) -> bool:
    return isinstance(reference, str | Path) and (str(reference).endswith(".py") or ".py:" in str(reference))


def locate(reference: str | Path) -> tuple[Path, str]:
    """Splits `file.py:name` into an absolute path and the name, which may be empty."""
    text = str(reference)
    file, _, name = (text, "", "") if text.endswith(".py") else text.rpartition(":")
    return Path(file).expanduser().resolve(), name


def absolute(reference: str | Path) -> str:
    path, name = locate(reference)
    return f"{path}:{name}" if name else str(path)


def existing(reference: str | Path, kind: str) -> str:
    """The reference with a full path, if its file exists. `kind` says what the file defines, for the message."""
    _require_file(locate(reference)[0], kind)
    return absolute(reference)


def _require_file(path: Path, kind: str) -> None:
    if not path.is_file():
        raise UsageError(f"the {kind} file {path} does not exist. Check the path.")


@functools.cache
def _run(path: Path, source: bytes, imported: tuple[bytes, ...]) -> ModuleType:
    """A file runs again when it has changed, or one of the neighbours that it `imported` has."""
    digest = hashlib.sha256(b"".join([bytes(path), source, *imported])).hexdigest()
    module = ModuleType(f"neuroevo_plugin_{digest[:12]}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # dataclasses look their module up
    code = compile(source, str(path), "exec")
    with contextlib.nullcontext() if _is_builtin(path) else neighbours.importable(path):
        exec(code, vars(module))
    return module


def _is_builtin(path: Path) -> bool:
    return path.parent in (folder("tasks"), folder("strategies"))


def load(path: Path, kind: str) -> ModuleType:
    _require_file(path, kind)
    with _loading:
        imported = () if _is_builtin(path) else tuple(file.read_bytes() for file in neighbours.files(path))
        return _run(path, path.read_bytes(), imported)


def find(reference: str | Path, kind: str, accepts: Callable[[Any], bool]) -> Any:
    """The object that `file.py:name` names. Without a name: the one named like the file, or the only one."""
    path, name = locate(reference)
    module = load(path, kind)
    found = {key: value for key, value in vars(module).items() if not key.startswith("_") and accepts(value)}
    own = [key for key, value in found.items() if not callable(value) or value.__module__ == module.__name__]
    if name:
        if name not in found:
            raise unknown(f"{kind} in {path.name}:", name, own)
        return found[name]
    named = [key for key in own if key in (path.stem, kind)]
    annotated = [key for key in own if _returns(found[key], kind)]
    for choices in (named[:1], annotated, own):
        if len(choices) == 1:
            return found[choices[0]]
    if not own:
        raise UsageError(f"{path} defines no {kind}. See the manual for how to write one.")
    raise UsageError(f"{path.name} has several candidates ({', '.join(own)}). Name one, as in {path.name}:{own[-1]}.")


def _returns(function: object, kind: str) -> bool:
    """Whether it is annotated to return a class named like `kind`. The annotation may be a string."""
    annotation = getattr(function, "__annotations__", {}).get("return")
    return str(annotation).strip("'>").lower().endswith(kind)
