"""The two ways in: a file, or Python objects."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from neuroevo.base.errors import UsageError, check_count, check_number
from neuroevo.data.events import MAX_CHANNELS
from neuroevo.data.examples import Examples, from_arrays, per_example
from neuroevo.data.heidelberg import read_heidelberg
from neuroevo.data.npz import read_npz
from neuroevo.data.tonic import from_dataset
from neuroevo.data.ts import read_ts

STEPS = 100


def read_examples(
    path: str | os.PathLike[str], *, steps: int = STEPS, bin_width: float | None = None, channels: int | None = None
) -> Examples:
    """Reads an .npz, a .ts or a Spiking Heidelberg .h5 file, to pass as a split or to `policy.predict`.

    The options apply to the events of an .h5 file. No event is lost: one whose bin is taken moves to its channel's
    next free bin, and an example grows beyond `steps` if that is what it takes.

    Args:
        steps: the number of bins.
        bin_width: a bin's length in seconds. By default the file's last event falls in the last bin.
            Read a test file with `bin_width=train.bin_width`.
        channels: by default, the highest unit in the file plus one.
    """
    check_count("steps", steps)
    if bin_width is not None:
        check_number("bin_width", bin_width, strict=True)
    if channels is not None:
        check_count("channels", channels, high=MAX_CHANNELS)
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"path must name a file, but is {path!r:.60}.")
    file = Path(os.path.expanduser(path))
    try:
        if not file.is_file():
            raise UsageError(f"{file}: {'this is not a file' if file.exists() else 'there is no such file'}.")
        match file.suffix.lower():
            case ".npz":
                return read_npz(file)
            case ".ts":
                return read_ts(file)
            case ".h5" | ".hdf5" | ".hdf":
                return read_heidelberg(file, steps=steps, bin_width=bin_width, channels=channels)
    except OSError as error:
        raise UsageError(f"{file}: cannot be read ({error.strerror}).") from None
    hint = " Unpack it first." if file.suffix.lower() in (".gz", ".zip") else ""
    raise UsageError(f"{file}: a data file's name must end in .npz, .ts or .h5.{hint}")


def as_examples(split: Any, name: str, *, bin_width: float | None = None) -> Examples:
    """Checks a split and keeps its rows in order. `name` stands for it in messages.

    A split is an `Examples`, a tonic data set, or `(x, y)`, where x is [N, C], [N, T, C], a list of [T_i, C] or
    either of the former, and y may be None. `bin_width` applies to a data set of raw events.
    """
    if isinstance(split, Examples):
        if len(split) == 0:
            raise UsageError(f"{split.source}: there are no examples.")
        return split
    if _is_dataset(split):
        return from_dataset(split, name, steps=STEPS, bin_width=bin_width)
    if not isinstance(split, tuple | list) or len(split) != 2:
        found = type(split).__name__ + (f" of {len(split)}" if isinstance(split, tuple | list) else "")
        hint = " Read a file with ne.read_examples(path)." if isinstance(split, str | os.PathLike) else ""
        raise UsageError(f"{name} must be a pair (x, y) or a tonic data set, but is a {found}.{hint}")
    x, y = split
    if isinstance(x, Examples) or _is_dataset(x):
        examples = as_examples(x, name, bin_width=bin_width)
        return dataclasses.replace(examples, y=per_example(y, len(examples), name))
    return from_arrays(x, y, name)


def _is_dataset(value: Any) -> bool:
    plain = isinstance(value, tuple | list | str | bytes | range | Mapping) or hasattr(value, "__array__")
    return not plain and hasattr(value, "__getitem__") and hasattr(value, "__len__")
