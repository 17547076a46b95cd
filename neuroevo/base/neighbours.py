"""The modules that a user's file imports from its own folder.

Python keeps one module for each name, so of two files in different folders that each import their own helper.py, the
second would get the first one's.
"""

import ast
import contextlib
import importlib.machinery
import importlib.util
import site
import sys
import sysconfig
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from neuroevo.base.errors import UsageError

LIBRARIES = [Path(sysconfig.get_path(name)).resolve() for name in ("stdlib", "purelib", "platlib")]
LIBRARIES += [Path(site.getusersitepackages()), Path(__file__).resolve().parents[1]]

_imported: dict[Path, bytes] = {}  # what each neighbour's file held when it was last imported


class Neighbour(NamedTuple):
    files: tuple[Path, ...]  # one for a module, and all of a package's
    late: bool  # whether a function imports it, and so may do that after the file has been loaded


def files(path: Path) -> list[Path]:
    """The Python files in its own folder that the file `path` imports, directly or through each other."""
    return sorted(file for neighbour in _find(path).values() for file in neighbour.files)


@contextlib.contextmanager
def importable(path: Path) -> Iterator[None]:
    """While the file `path` runs, an import of one of its neighbours gets that one, as it is on disk now."""
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # last, so that a brax.py there cannot hide the real brax
    importlib.invalidate_caches()
    found = _find(path)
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


def _find(path: Path) -> dict[str, Neighbour]:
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
