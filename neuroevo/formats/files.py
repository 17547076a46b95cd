"""Writes that leave either the old file or the new one, and archives of named arrays with no pickle."""

import contextlib
import io
import json
import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from neuroevo.base import migrations
from neuroevo.base.errors import UsageError
from neuroevo.base.migrations import FORMAT


def write(path: Path, content: bytes | str, *, keep_as: Path | None = None) -> None:
    """Replaces a file atomically. With `keep_as`, the old one moves there once the new one is safe on disk."""
    data = content.encode() if isinstance(content, str) else content
    partial = path.parent / f".{path.name}.partial"
    try:
        if path.is_char_device() or path.is_fifo():  # such as /dev/null, which must not give way to a plain file
            path.write_bytes(data)
            return
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if keep_as and path.exists():
            path.replace(keep_as)
        partial.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise OSError(error.errno, error.strerror, str(path)) from None


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    write(path, json.dumps({"format": FORMAT, **content}, indent=2, allow_nan=False) + "\n")


def write_npz(path: Path, arrays: Mapping[str, Any]) -> None:
    """A plain .npz file, as users and other programs write them. Ours with a format are an `archive`."""
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    write(path, buffer.getvalue())


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        mend = "Restore it from a copy, or delete it: a resume writes it again."
        raise UsageError(f"cannot read {path}: {error}. {mend}") from None
    return check_format(path, content)


class NewerFormat(UsageError):
    """The file is sound, and needs a later release."""


def check_format(path: Path, content: Any) -> dict[str, Any]:
    version = content.get("format") if isinstance(content, dict) else None
    if type(version) is not int or version < 1:
        raise UsageError(f"{path} has no valid format version, so neuroevo did not write it.")
    if version > FORMAT:
        raise NewerFormat(f"{path} has format {version}, and this release reads up to {FORMAT}. Upgrade neuroevo.")
    return content


def archive(kind: str, meta: Mapping[str, Any], arrays: Mapping[str, ArrayLike]) -> bytes:
    """An .npz file with a JSON entry named "meta". Equal content gives equal bytes."""
    text = json.dumps({"format": FORMAT, "kind": kind, "arrays": list(arrays), **meta})
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as bundle:
        for name, value in {"meta": np.frombuffer(text.encode(), np.uint8), **arrays}.items():
            with bundle.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as entry:
                np.lib.format.write_array(entry, np.asarray(value), allow_pickle=False)
    return buffer.getvalue()


def read_archive(path: Path, kind: str) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    if not path.is_file():
        raise UsageError(f"the {kind} file {path} does not exist. Check the path.")
    try:
        with zipfile.ZipFile(path) as bundle:

            def entry(name: str) -> np.ndarray:  # read whole, so that the checksum is verified before parsing
                return np.lib.format.read_array(io.BytesIO(bundle.read(f"{name}.npy")), allow_pickle=False)

            meta = check_format(path, json.loads(entry("meta").tobytes()))
            if meta["kind"] != kind:
                raise UsageError(f"{path} is a {meta['kind']} file, not a {kind} file.")
            return migrations.archive(meta, {name: entry(name) for name in meta["arrays"]})
    except UsageError:
        raise
    except Exception as error:  # zipfile and NumPy answer damage with a dozen kinds of error
        raise UsageError(f"{path} is damaged, or is no {kind} file ({error}). Restore it from a copy.") from None
