"""A script that streams a Spiking Heidelberg file's arrays to `heidelberg.py`, in a process of its own.

One damaged byte can make the HDF5 library crash, spin for ever or ask for gigabytes, none of which Python can catch.
It sends the labels, then each example's times and units, round and round until it is stopped. A failure is sent
as a 0-dimensional string. It imports nothing of neuroevo, to start fast.
"""

import contextlib
import io
import os
import signal
import sys
from collections.abc import Iterator

import h5py
import numpy as np

LAYOUT = ("spikes/times", "spikes/units", "labels")


class LayoutError(Exception):
    pass


def arrays(path: str) -> Iterator[np.ndarray]:
    with h5py.File(path, "r") as file:
        for name in LAYOUT:
            if not isinstance(file.get(name), h5py.Dataset) or not file[name].shape:
                raise LayoutError(f"there is no array {name}. The layout is {', '.join(LAYOUT)}.")
        times, units, labels = (file[name] for name in LAYOUT)
        if not len(times) == len(units) == len(labels) > 0:
            found = ", ".join(f"{name} has {len(file[name]):,}" for name in LAYOUT)
            raise LayoutError(f"every array needs one row an example, but {found}.")
        # Strings come as objects, which would need a pickle.
        yield np.array(labels[:].tolist()) if labels.dtype == object else labels[:]
        while True:
            for i in range(len(times)):
                yield np.atleast_1d(times[i])
                yield np.atleast_1d(units[i])


def send(array: np.ndarray) -> None:
    data = io.BytesIO()
    np.save(data, array, allow_pickle=False)
    sys.stdout.buffer.write(data.tell().to_bytes(8) + data.getvalue())
    sys.stdout.buffer.flush()


def main(path: str, patience: float) -> None:
    def rearm() -> None:
        # Processor time, so that a slow disk or a full pipe never counts as a hang.
        if hasattr(signal, "setitimer"):
            signal.setitimer(signal.ITIMER_PROF, patience)

    with contextlib.suppress(ImportError, ValueError, OSError):
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_DATA, (2**30 + os.path.getsize(path),) * 2)
    try:
        rearm()
        for array in arrays(path):
            send(array)
            rearm()
    except LayoutError as error:
        send(np.array(str(error)))
    except Exception as error:  # h5py maps the library's failures onto most of Python's exceptions
        send(np.array(f"not an HDF5 file, or a damaged one ({error})."))


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]))
