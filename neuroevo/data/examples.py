"""The record that every source of data becomes, and what all readers share."""

import contextlib
import dataclasses
import gzip
import io
import math
import os
import subprocess
import sys
import zlib
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from neuroevo.base import errors
from neuroevo.base.errors import UsageError
from neuroevo.base.machine import require_memory
from neuroevo.data.recipe import Recipe

FLOAT32_MAX = float(np.finfo(np.float32).max)
ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "latin_1"]
COPIES = 3  # as read, as split, and on the device
BLOCKS = 20  # of time, into which recordings are divided if they are too few to be held out whole
BLOCK = 2**16  # numbers that are worked on at once, so that no temporary array is large


@dataclasses.dataclass(frozen=True, eq=False)
class Examples:
    """N examples, padded with zeros to the longest.

    Attributes:
        x: float32 [N, T, C], or spikes as uint8 [N, T, ceil(C / 8)] from `np.packbits(bitorder="little")`.
            A value that a text file lacks is NaN until the splits are made.
        lengths: int32 [N], each at least 1.
        y: labels or targets, one entry an example, or None.
        source: the name that messages use.
        recipe: how x was made.
        groups: [N]. Examples of one group stay in one split.
        times: float64 [N], if the examples are ordered in time. The latest are then held out.
        regression: whether the file says that y holds targets, not classes.
        held_out: the "test" and "validation" examples that the same file has.
        where: records [N] that say where a series or a window is from, with those that apply of the fields "file",
            "group", "example", "start" and "time". The start is a row of its file, counted from 0, with that time.
        mixed: bool [N], for windows: whether y is not the same in all steps. Such a window has no class.
        blocks: [N, 2], for windows whose classes are in too few groups: the first and last of the `BLOCKS` in each.
    """

    x: np.ndarray
    lengths: np.ndarray
    channels: int
    spikes: bool
    y: np.ndarray | None
    source: str
    recipe: Recipe = dataclasses.field(default_factory=Recipe)
    groups: np.ndarray | None = None
    regression: bool = False
    held_out: Mapping[str, "Examples"] = dataclasses.field(default_factory=dict)
    times: np.ndarray | None = None
    where: np.ndarray | None = None
    mixed: np.ndarray | None = None
    blocks: np.ndarray | None = None

    def __repr__(self) -> str:
        steps = " to ".join(map(str, sorted({min(self.lengths, default=0), max(self.lengths, default=0)})))
        sizes = f"steps={steps}, channels={self.channels}, spikes={self.spikes}, labelled={self.y is not None}"
        return f"Examples({len(self):,} from {self.source!r}, {sizes})"

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def bin_width(self) -> float | None:
        """The seconds that a step stands for, if the spikes were binned from events."""
        return self.recipe.bin_width

    def take(self, indices: ArrayLike | slice) -> "Examples":
        """The chosen rows, in the order given."""
        rows = np.atleast_1d(np.arange(len(self))[indices if isinstance(indices, slice) else np.asarray(indices)])
        arrays = {name: array[rows] for name, array in vars(self).items() if isinstance(array, np.ndarray)}
        return dataclasses.replace(self, **arrays)  # type: ignore[arg-type]


def warn(source: str, message: str) -> None:
    """Says what was assumed about the data, or what looks like a mistake in it."""
    errors.warn(f"{source}: {message}")


def check_fits(kept: float, source: str, what: str) -> None:
    """Refuses data of `kept` bytes, before they are allocated, if loading it would not fit in memory."""
    require_memory(COPIES * kept, f"{source}: loading {what}", "Use fewer examples, steps or channels.")


def row_blocks(shape: Sequence[int]) -> Iterator[slice]:
    """Slices of the first axis with about `BLOCK` numbers in each."""
    rows = max(1, BLOCK // max(1, math.prod(shape[1:])))
    return (slice(first, min(first + rows, shape[0])) for first in range(0, shape[0], rows))


def within(lengths: np.ndarray, steps: int) -> np.ndarray:
    """bool [N, steps]: the steps that are not padding."""
    return np.arange(steps) < lengths[:, None]


def padded_shape(lengths: np.ndarray, width: int, itemsize: int, source: str) -> tuple[int, int, int]:
    """[N, T, width] for examples of these lengths, if that fits in memory."""
    shape = (len(lengths), int(lengths.max()), width)
    what = f"{shape[0]:,} examples, padded to the {shape[1]:,} steps of example {lengths.argmax()},"
    check_fits(math.prod(shape) * itemsize, source, what)
    return shape


def pad(rows: Sequence[np.ndarray], source: str) -> tuple[np.ndarray, np.ndarray]:
    """Stacks rows of [T_i, C] into [N, T, C], and gives their lengths."""
    lengths = np.array([len(row) for row in rows], np.int32)
    padded = np.zeros(padded_shape(lengths, rows[0].shape[1], rows[0].itemsize, source), rows[0].dtype)
    for target, row in zip(padded, rows, strict=True):
        target[: len(row)] = row
    return padded, lengths


def number_as_they_appear(values: Iterable[Hashable]) -> np.ndarray:
    """int32: 0 for each value that equals the first, 1 for the next different one, and so on."""
    given = list(values)
    number = {value: i for i, value in enumerate(dict.fromkeys(given))}
    return np.fromiter(map(number.__getitem__, given), np.int32, len(given))


def pack(spikes: np.ndarray) -> np.ndarray:
    return np.packbits(spikes, axis=-1, bitorder="little")


def numbers(value: object, source: str, place: str) -> np.ndarray:
    """`value` as a boolean or real array. None and masked entries become NaN."""
    try:
        if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
            return np.ma.filled(value.astype(np.float64), np.nan)
        array = np.asarray(value)
        if array.dtype.kind in "biuf":
            return array
        if array.dtype.kind in "OV" and not array.dtype.names:  # JAX's bfloat16 is of kind V
            return array.astype(np.float64)
    except (TypeError, ValueError, OverflowError) as error:
        raise UsageError(f"{source}: {place} must be a rectangular array of numbers ({error}).") from None
    held = array.dtype.name
    if array.dtype.kind in "US":
        held = "text. For columns of text give a DataFrame, or read a table with ne.read_examples"
    raise UsageError(f"{source}: {place} must hold real numbers or booleans, but holds {held}.")


def as_float32(array: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore", invalid="ignore"):
        result = array.astype(np.float32)
        result += np.float32(0)  # -0.0 becomes 0.0: rows are ordered by their bytes
    return result


def unusable(value: float, place: str) -> UsageError:
    """The error for a value that is not finite in float32."""
    cause = "a missing value (NaN)" if np.isnan(value) else f"{value}, which is not finite in float32"
    return UsageError(f"{place} (counting from 0) is {cause}. Fill it in, or drop the example.")


def is_narrow(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Whether float32 has fewer than about 200 values between these bounds."""
    with np.errstate(invalid="ignore", over="ignore"):
        return high - low < 2.0**-16 * np.abs(low)


def origin_between(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """What to subtract from each channel with these bounds so that float32 tells its values apart. As a rule, 0."""
    with np.errstate(invalid="ignore", over="ignore"):
        varies = high - low > 2.0**-44 * np.abs(low)  # by more than float64's own rounding
        return np.where(varies & is_narrow(low, high) & np.isfinite(as_float32(high)), (low + high) / 2, 0.0)


def stored_origin(origin: np.ndarray) -> tuple[float, ...] | None:
    return tuple(origin.tolist()) if origin.any() else None


def interpolate(series: np.ndarray) -> None:
    """Bridges the gaps in each channel of one example [T, C] with straight lines, in place. The ends are held."""
    missing = np.isnan(series)
    for channel in np.flatnonzero(missing.any(0) & ~missing.all(0)):
        gaps, known = np.flatnonzero(missing[:, channel]), np.flatnonzero(~missing[:, channel])
        series[gaps, channel] = np.interp(gaps, known, series[known, channel])


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[io.TextIOWrapper]:
    """A text file, which may be packed as .gz. Any line ending reads as a newline."""
    from charset_normalizer import from_bytes

    try:
        with gzip.GzipFile(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            # ASCII reads the same in each encoding, so a large table of numbers need not be held in memory.
            data = b"".join(piece for piece in iter(lambda: file.read(2**14), b"") if not piece.isascii())
            # A table is no prose, so the library's statistics are off: the first encoding that fits is taken.
            match = from_bytes(data, cp_isolation=ENCODINGS, steps=1, chunk_size=0, language_threshold=2)[0]
            file.seek(0)
            with io.TextIOWrapper(file, match.encoding) as text:
                yield text
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UsageError(f"{path}: not a .gz file, or a damaged one ({error}).") from None
    except UnicodeError as error:
        raise UsageError(f"{path}: the text is damaged ({error}). Save it again as UTF-8.") from None


def try_apart(script: str, path: Path, kind: str, *arguments: object) -> None:
    """Lets a Python `script` read a file in a process of its own first, since damage can crash or hang a library."""
    command = [sys.executable, "-P", "-c", script, str(path), *map(str, arguments)]
    # The buffers of many BLAS threads would use up a limit on the script's memory.
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OPENBLAS_NUM_THREADS": "1"}
    trial = subprocess.run(command, env=env, capture_output=True, text=True, errors="replace", check=False)
    if trial.returncode:
        cause = trial.stderr.strip().split("\n")[-1] if trial.returncode == 1 else "its reader crashed or hung"
        raise UsageError(f"{path}: not {kind}, or a damaged one ({cause}).")
