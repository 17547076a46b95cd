"""Loads tasks, strategies and neurons by path. The built-in ones go through the same loader as users' files.

A file's neighbours are the modules that it imports from its own folder. They need care, because Python keeps one module
for each name: of two files in different folders that each import their own helper.py, the second would get the first's.
"""

import ast
import contextlib
import functools
import hashlib
import importlib.machinery
import importlib.util
import site
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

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
    with contextlib.nullcontext() if _is_builtin(path) else _importable(path):
        exec(code, vars(module))
    return module


def _is_builtin(path: Path) -> bool:
    return path.parent in (folder("tasks"), folder("strategies"))


def load(path: Path, kind: str) -> ModuleType:
    _require_file(path, kind)
    with _loading:
        imported = () if _is_builtin(path) else tuple(file.read_bytes() for file in neighbours(path))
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


LIBRARIES = [Path(sysconfig.get_path(name)).resolve() for name in ("stdlib", "purelib", "platlib")]
LIBRARIES += [Path(site.getusersitepackages()), Path(__file__).resolve().parents[1]]

_imported: dict[Path, bytes] = {}  # what each neighbour's file held when it was last imported


class Neighbour(NamedTuple):
    files: tuple[Path, ...]  # one for a module, and all of a package's
    late: bool  # whether a function imports it, and so may do that after the file has been loaded


def neighbours(path: Path) -> list[Path]:
    """The Python files in its own folder that the file `path` imports, directly or through each other."""
    return sorted(file for neighbour in _find_neighbours(path).values() for file in neighbour.files)


@contextlib.contextmanager
def _importable(path: Path) -> Iterator[None]:
    """While the file `path` runs, an import of one of its neighbours gets that one, as it is on disk now."""
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # last, so that a brax.py there cannot hide the real brax
    importlib.invalidate_caches()
    found = _find_neighbours(path)
    taken = {name: other for name in found if (other := _provider(name)) and other.parent != path.parent}
    for name, other in taken.items():
        if found[name].late:
            raise UsageError(
                f"{path} imports its own {name} inside a function, where Python would give it {other}. "
                "Move that import to the top of the file, or rename one of the two."
            )
    contents = {file: file.read_bytes() for neighbour in found.values() for file in neighbour.files}
    edited = any(_imported.get(file, content) != content for file, content in contents.items())
    _imported.update(contents)
    # Neighbours that import a taken one must not be shared either, so then all are imported afresh.
    finder, others = _Finder(path.parent, set(found)), _forget(set(found) if taken or edited else set())
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
        _forget(set(taken))
        sys.modules.update({name: module for name, module in others.items() if _top(name) in taken})


class _Finder(NamedTuple):
    folder: Path
    names: set[str]

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        return importlib.machinery.PathFinder.find_spec(name, [str(self.folder)]) if name in self.names else None


def _top(name: str) -> str:
    return name.partition(".")[0]


def _forget(names: set[str]) -> dict[str, ModuleType]:
    """Takes these modules and their submodules out of Python's table."""
    return {name: sys.modules.pop(name) for name in list(sys.modules) if _top(name) in names}


def _provider(name: str) -> Path | None:
    """The file or folder that `import name` would give now. It is "built-in" for those that have none."""
    try:
        spec = importlib.util.find_spec(name)
    except ValueError:  # a module that was made by hand
        return None
    if spec is None:
        return None
    folders = list(spec.submodule_search_locations or ())
    if folders or spec.has_location:
        return Path(folders[0] if folders else str(spec.origin)).resolve()
    return LIBRARIES[0] / "built-in"


def _find_neighbours(path: Path) -> dict[str, Neighbour]:
    found: dict[str, Neighbour] = {}
    pending = [(path, False)]
    while pending:
        file, file_is_late = pending.pop()
        for name, late in _imports(file):
            late = late or file_is_late
            if name in found and (found[name].late or not late):
                continue
            package, module = path.parent / name, path.parent / f"{name}.py"
            is_package = (package / "__init__.py").is_file() or (package.is_dir() and not module.is_file())
            own = sorted(package.rglob("*.py")) if is_package else [module] * module.is_file()
            provider = _provider(name) if own and own != [path] else LIBRARIES[0]
            if provider is None or not any(map(provider.is_relative_to, LIBRARIES)):
                found[name] = Neighbour(tuple(own), late)
                pending += [(file, late) for file in own]
    return found


def _imports(file: Path) -> Iterator[tuple[str, bool]]:
    """Each top-level name that the file imports, and whether it does so inside a function."""
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):  # importing it will say so, with the line
        return
    functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)]
    inside = {node for function in functions for node in ast.walk(function)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((_top(alias.name), node in inside) for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield _top(node.module), node in inside
