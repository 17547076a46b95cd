"""Evolve spiking neural networks in JAX. The names in `__init__.pyi` are the public interface; all else is internal."""

import ast
import importlib
from pathlib import Path
from types import FunctionType
from typing import Any

from neuroevo.base.errors import with_short_tracebacks
from neuroevo.base.version import VERSION

__version__ = VERSION

# A name's module is imported on first use, so that `neuroevo --help` waits for no JAX.
_MODULES = {
    name.name: statement.module
    for statement in ast.parse(Path(__file__).with_suffix(".pyi").read_bytes()).body
    if isinstance(statement, ast.ImportFrom)
    for name in statement.names
}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'neuroevo' has no attribute {name!r}")
    found = getattr(importlib.import_module(_MODULES[name]), name)
    # The functions of these two folders are called inside networks, where nothing may stand between.
    if isinstance(found, FunctionType) and not _MODULES[name].startswith(("neuroevo.base", "neuroevo.kernels")):
        found = globals()[name] = with_short_tracebacks(found)
        found.__module__ = __name__  # where pickle looks for it
    return found


def __dir__() -> list[str]:
    return __all__
