"""Reads MATLAB's .mat files, through SciPy."""

import math
import subprocess
import sys
from pathlib import Path

import numpy as np

from neuroevo.base.errors import UsageError
from neuroevo.data.arrays import Blocks
from neuroevo.data.examples import Examples, check_fits, numbers
from neuroevo.data.named import read_archive
from neuroevo.data.recipe import Recipe

COMPRESSED = (15).to_bytes(4)  # the type of a compressed variable, in one of the two byte orders


def read_mat(path: Path, like: Recipe, split: str) -> Examples:
    if _crashes_scipy(path):
        raise UsageError(f"{path}: the file is damaged. SciPy's reader crashed on it.")
    return read_archive(Mat(path), str(path), like, split)


def _crashes_scipy(path: Path) -> bool:
    """Tries a file in a process of its own, unless it is compressed, and so has checksums against damage."""
    with path.open("rb") as file:
        first_type = file.read(132)[128:]
    if first_type in (b"", COMPRESSED, COMPRESSED[::-1]):
        return False
    command = [sys.executable, "-P", "-c", "import sys, scipy.io; scipy.io.loadmat(sys.argv[1])", str(path)]
    return subprocess.run(command, capture_output=True, check=False).returncode not in (0, 1)


class Mat:
    """A .mat file's variables, as an `Archive`. A struct's fields are variables too."""

    def __init__(self, path: Path) -> None:
        import scipy.io  # slow to import

        self.source = str(path)
        try:
            listed = scipy.io.whosmat(path)
            for name, shape, kind in listed:
                check_fits(math.prod(shape) * (1 if kind == "logical" else 4), self.source, f"the array {name}")
            loaded = scipy.io.loadmat(path)
        except UsageError:
            raise
        except NotImplementedError:
            raise UsageError(f"{path} is in MATLAB's format 7.3. Save it again with save(..., '-v7').") from None
        except Exception as error:  # SciPy answers damage with many kinds of error
            raise UsageError(f"{path}: not a .mat file, or a damaged one ({error}).") from None
        self.arrays: dict[str, np.ndarray] = {}
        for name, _, kind in listed:
            if (value := loaded.get(name)) is None:
                continue
            if kind == "struct" and value.size == 1:
                prefix = f"{name}." if len(listed) > 1 else ""
                self.arrays |= {prefix + field: _dense(value[field].item()) for field in value.dtype.names or ()}
            else:
                self.arrays[name] = _dense(value).astype(bool) if kind == "logical" else _dense(value)
        self.names = list(self.arrays)

    def whole(self, name: str, count: int | None) -> np.ndarray:
        array = self.arrays[name]
        if array.ndim > 1 and len(array) != count and array.shape[-1] == count:
            array = np.moveaxis(array, -1, 0)
        if array.dtype != object:
            return array
        cells = [_dense(cell) for cell in array.ravel()]
        if all(cell.size == 1 for cell in cells):
            return np.array([cell.item() for cell in cells], object)
        return np.fromiter((cell.reshape(-1, 1) if 1 in cell.shape else cell for cell in cells), object, len(cells))

    def inputs(self, name: str, labels: str | None) -> Blocks | list[np.ndarray]:
        array = self.arrays[name]
        if array.dtype == object:
            return _series([numbers(_dense(cell), self.source, f"a cell of {name}") for cell in array.ravel()])
        y = self.arrays[labels] if labels else array
        counts = {y.size} if y.size == max(y.shape) else {len(y), y.shape[-1]}
        if len(array) not in counts and array.shape[-1] in counts:  # MATLAB's toolboxes put examples last
            array = np.moveaxis(array, -1, 0)
        return Blocks.of(array)


def _dense(value: np.ndarray) -> np.ndarray:
    return np.asarray(value.toarray() if hasattr(value, "toarray") else value)


def _series(cells: list[np.ndarray]) -> list[np.ndarray]:
    """[T_i, C] from cells of either that or [C, T_i]: time is the axis whose size varies."""
    if all(cell.ndim == 2 for cell in cells) and len({len(cell) for cell in cells}) == 1:
        varies = len({cell.shape[1] for cell in cells}) > 1
        return [cell.T for cell in cells] if varies else cells
    return cells
