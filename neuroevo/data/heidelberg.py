"""Reads the HDF5 layout of the Spiking Heidelberg data sets."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

from neuroevo.data.events import Events, bin_events
from neuroevo.data.examples import Examples, check_fits, per_example
from neuroevo.errors import UsageError, require

LAYOUT = ("spikes/times", "spikes/units", "labels")


def read_heidelberg(path: Path, *, steps: int, bin_width: float | None, channels: int | None) -> Examples:
    h5py = require("h5py", "h5")
    try:
        with h5py.File(path, "r") as file:
            for name in LAYOUT:
                if not isinstance(file.get(name), h5py.Dataset) or not file[name].shape:
                    raise UsageError(f"{path}: there is no array {name}. The layout is {', '.join(LAYOUT)}.")
            times, units, labels = (file[name] for name in LAYOUT)
            if not len(times) == len(units) == len(labels) > 0:
                found = ", ".join(f"{name} has {len(file[name]):,}" for name in LAYOUT)
                raise UsageError(f"{path}: every array needs one row an example, but {found}.")
            check_fits(len(times) * steps + labels.nbytes, str(path), f"{len(times):,} examples")

            def read() -> Iterator[Events]:
                return ((times[i], units[i]) for i in range(len(times)))

            y = per_example(labels[:], len(times), str(path))
            examples = bin_events(read, len(times), str(path), steps=steps, bin_width=bin_width, channels=channels)
            return dataclasses.replace(examples, y=y)
    except UsageError:
        raise
    except Exception as error:  # h5py maps the library's failures onto most of Python's exceptions
        raise UsageError(f"{path}: not an HDF5 file, or a damaged one ({error}).") from None
