"""Evolve spiking neural networks in JAX. The names in `__init__.pyi` are the public interface; all else is internal."""

import ast
import importlib
from pathlib import Path
from typing import Any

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
    return getattr(importlib.import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return __all__
