"""The cache of machine code on disk, for XLA's programs and the CPU's kernels. The command turns it on.

What is read from here is run, so only this user may be able to write it. A cache never fails a run: an entry that
cannot be read or written is compiled again.
"""

import contextlib
import hashlib
import math
import os
import stat
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jax.stages import Lowered

MOST_BYTES = 2**28  # beyond this, the entries that were used longest ago are deleted
SUFFIX = "-cache"
CHECKSUM_BYTES = 32


class Cache:
    """Bytes by key, in a file each. The two methods are those that JAX asks of its cache."""

    def __init__(self, folder: Path) -> None:
        self._path = folder  # JAX reads this name
        self._until_trim = 0  # bytes

    def get(self, key: str) -> bytes | None:
        with contextlib.suppress(OSError), self._file(key).open("rb") as file:
            if not _is_private(os.fstat(file.fileno())):
                return None
            checksum, content = file.read(CHECKSUM_BYTES), file.read()
            if checksum == _checksum(key, content):
                with contextlib.suppress(OSError):
                    os.utime(file.name)
                return content
        return None

    def put(self, key: str, content: bytes) -> None:
        """Replaces the entry in one step, so that another process reads all of the old one or of the new."""
        with contextlib.suppress(OSError):
            handle, partial = tempfile.mkstemp(SUFFIX, dir=self._path)  # private whatever the umask
            with os.fdopen(handle, "wb") as file:
                file.write(_checksum(key, content) + content)
            os.replace(partial, self._file(key))
        self._until_trim -= len(content)
        if self._until_trim < 0:
            self._until_trim = MOST_BYTES // 16
            self._trim(MOST_BYTES - self._until_trim)

    def _file(self, key: str) -> Path:
        return self._path / f"{key}.neuroevo{SUFFIX}"

    def _trim(self, room: int) -> None:
        entries = {}
        for path in self._path.glob(f"*{SUFFIX}"):
            with contextlib.suppress(OSError):  # another process may be trimming too
                entries[path] = path.stat()
        for path in sorted(entries, key=lambda path: -entries[path].st_mtime_ns):
            room -= entries[path].st_size
            if room < 0:
                with contextlib.suppress(OSError):
                    path.unlink()


_current: Cache | None = None


def fetch(key: str, compile: Callable[[], bytes]) -> bytes:
    """What `compile` gives. The key must cover all that this depends on."""
    content = get(key)
    if not content:
        put(key, content := compile())
    return content


def get(key: str) -> bytes | None:
    return _current.get(key) if _current else None


def put(key: str, content: bytes) -> None:
    if _current:
        _current.put(key, content)


def keeps_programs() -> bool:
    """Whether XLA's programs go here."""
    import jax

    is_ours = _current is not None and "JAX_COMPILATION_CACHE_DIR" not in os.environ
    return is_ours and jax.config.values["jax_enable_compilation_cache"]


def without_jax(lowered: "Lowered") -> contextlib.AbstractContextManager[object]:
    """Inside this, JAX's cache neither keeps nor finds this program, which has a key of its own.

    A program that was loaded is stored again without its machine code, and fails only when it is run. So the text gets
    a mark, which no entry of JAX's has.
    """
    from jax._src import config
    from jaxlib.mlir import ir

    module: Any = lowered.compiler_ir()
    module.operation.attributes["neuroevo.keyed_by_trace"] = ir.UnitAttr.get(module.context)
    return config.persistent_cache_min_compile_time_secs(math.inf)


def turn_on() -> None:
    """NEUROEVO_CACHE names the folder, or none if it is empty. A folder that was named for JAX stays JAX's to keep."""
    global _current
    folder = _private_folder()
    if folder is None:
        return
    _current = cache = Cache(folder)

    # JAX imports etils, which is slow, only so that its cache may be in a cloud's bucket.
    with contextlib.nullcontext() if "JAX_COMPILATION_CACHE_DIR" in os.environ else _hidden("etils"):
        import jax
    from jax._src import compilation_cache

    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")  # it only costs time
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        # JAX's own files follow the umask, have no checksum, and are never replaced.
        compilation_cache.get_file_cache = lambda path: (cache, path)  # type: ignore[assignment,return-value]
        jax.config.update("jax_compilation_cache_dir", str(folder))


@contextlib.contextmanager
def _hidden(package: str) -> Iterator[None]:
    """Inside this, it cannot be imported, unless it was before."""
    sys.modules.setdefault(package, None)  # type: ignore[arg-type]
    try:
        yield
    finally:
        if sys.modules[package] is None:
            del sys.modules[package]


def _private_folder() -> Path | None:
    named = os.environ.get("NEUROEVO_CACHE")
    if named == "":
        return None
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = Path(named or Path(home, "neuroevo")).absolute()
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if named is None and _is_own(folder.stat()):
            folder.chmod(0o700)
        if _is_private(folder.stat()):
            return folder
    except OSError:  # such as a home that is read-only
        return None
    message = f"other users can write to {folder}, so it is not used as a cache, and every run compiles anew."
    warnings.warn(f"{message} Set NEUROEVO_CACHE to a folder that only you can write to.", stacklevel=1)
    return None


def _is_own(status: os.stat_result) -> bool:
    return os.name != "posix" or status.st_uid == os.geteuid()


def _is_private(status: os.stat_result) -> bool:
    """Windows has no such modes. There, the user's own folder keeps others out."""
    return os.name != "posix" or (_is_own(status) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH))


def _checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()
