"""Reads .npz files. Unlike `np.load`, it verifies every checksum and never allocates on a header's word."""

import io
import math
import zipfile
from pathlib import Path

import numpy as np

from neuroevo.base.errors import UsageError
from neuroevo.data.examples import Examples, check_fits, from_arrays


def read_npz(path: Path) -> Examples:
    try:
        with zipfile.ZipFile(path) as archive:
            members = {}
            for member in archive.infolist():
                # The index has no checksum, and damage to it must not hide an optional array.
                archive.open(member).close()
                if b"PK\1\2" in member.comment + member.extra:
                    raise zipfile.BadZipFile("its index runs into itself")
                members[member.filename.removesuffix(".npy")] = member
            arrays = {}
            for name in ("x", "y", "lengths"):
                if found := members.get(name) or members.get(name.upper()):
                    check_fits(found.file_size, str(path), f"the array {name}")
                    arrays[name] = _parse(archive.read(found), f"{path}: the array {name}")
    except UsageError:
        raise
    except Exception as error:  # zipfile, three decompressors and NumPy's header parser each have their own
        raise UsageError(f"{path}: not an .npz file, or a damaged one ({error}).") from None
    if "x" not in arrays or ("y" not in arrays and len(members) > len(arrays)):
        raise UsageError(
            f"{path}: needs arrays named x and y, but has {', '.join(members) or 'none'}. "
            "Save it with np.savez(path, x=..., y=...)."
        )
    return from_arrays(arrays["x"], arrays.get("y"), str(path), arrays.get("lengths"))


def _parse(data: bytes, place: str) -> np.ndarray:
    stream, npy = io.BytesIO(data), np.lib.format
    header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    shape, fortran, dtype = header(stream)
    if dtype.hasobject:
        raise UsageError(
            f"{place} holds pickled Python objects, which are never loaded. "
            "Save labels with y.astype(str), and unequal series as a padded x with an array named lengths."
        )
    if math.prod(shape) * dtype.itemsize != len(data) - stream.tell():
        raise ValueError(f"an array of shape {shape} has {len(data) - stream.tell():,} bytes")
    return np.frombuffer(data, dtype, offset=stream.tell()).reshape(shape, order="F" if fortran else "C")
