"""Reads .npz files. Unlike `np.load`, it verifies every checksum and never allocates on a header's word."""

import math
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np

from neuroevo.base.errors import UsageError
from neuroevo.data.arrays import Blocks
from neuroevo.data.examples import Examples, check_fits, row_blocks
from neuroevo.data.named import read_archive
from neuroevo.data.recipe import Recipe


def read_npz(path: Path, like: Recipe, split: str) -> Examples:
    try:
        with zipfile.ZipFile(path) as file:
            return read_archive(Npz(file, str(path)), str(path), like, split)
    except (UsageError, Warning, MemoryError):
        raise
    except Exception as error:  # zipfile, three decompressors and NumPy's header parser each have their own
        raise UsageError(f"{path}: not an .npz file, or a damaged one ({error}).") from None


class Npz:
    """An open .npz file, as an `Archive`."""

    def __init__(self, file: zipfile.ZipFile, source: str) -> None:
        self.file, self.source = file, source
        self.members = {member.filename.removesuffix(".npy"): member for member in file.infolist()}
        self.names = list(self.members)
        for member in file.infolist():
            # The index has no checksum, and damage to it must not hide an optional array.
            file.open(member).close()
            if b"PK\1\2" in member.comment + member.extra:
                raise zipfile.BadZipFile("its index runs into itself")

    def whole(self, name: str, count: int | None) -> np.ndarray:
        check_fits(self.members[name].file_size, self.source, f"the array {name}")
        with self.file.open(self.members[name]) as stream:
            shape, fortran, dtype = self._header(stream, name)
            return np.frombuffer(stream.read(), dtype).reshape(shape, order="F" if fortran else "C")

    def inputs(self, name: str, labels: str | None) -> Blocks:
        with self.file.open(self.members[name]) as stream:
            shape, fortran, dtype = self._header(stream, name)
        if fortran:  # its rows are spread through the whole file
            return Blocks.of(self.whole(name, None))

        def read() -> Iterator[np.ndarray]:
            with self.file.open(self.members[name]) as stream:
                self._header(stream, name)
                for rows in row_blocks(shape):
                    size = (rows.stop - rows.start, *shape[1:])
                    yield np.frombuffer(stream.read(math.prod(size) * dtype.itemsize), dtype).reshape(size)

        return Blocks(shape, dtype, read)

    def _header(self, stream: IO[bytes], name: str) -> tuple[tuple[int, ...], bool, np.dtype]:
        """The shape, whether the order is Fortran's, and the type."""
        npy = np.lib.format
        header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        shape, fortran, dtype = header(stream)
        if dtype.hasobject:
            raise UsageError(
                f"{self.source}: the array {name} holds pickled Python objects, which are never loaded. "
                "Save labels with y.astype(str), and unequal series as a padded x with an array named lengths."
            )
        size = self.members[name].file_size - stream.tell()
        if math.prod(shape) * dtype.itemsize != size:
            raise ValueError(f"an array of shape {shape} has {size:,} bytes")
        return shape, fortran, dtype
