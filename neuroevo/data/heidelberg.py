"""Reads the HDF5 layout of the Spiking Heidelberg data sets, through `hdf5_worker.py`."""

import dataclasses
import io
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from neuroevo.base.errors import UsageError, require
from neuroevo.data.events import Events, bin_events
from neuroevo.data.examples import Examples
from neuroevo.data.recipe import Recipe

PATIENCE = 5.0  # seconds of processor time for one example, which takes well under a millisecond


def read_heidelberg(path: Path, like: Recipe) -> Examples:
    require("h5py", "h5")
    command = [sys.executable, "-P", str(Path(__file__).with_name("hdf5_worker.py")), str(path), str(PATIENCE)]
    # The buffers of many BLAS threads would use up the worker's memory limit.
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OPENBLAS_NUM_THREADS": "1"}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as worker:

        def receive() -> np.ndarray:
            assert worker.stdout is not None
            size = int.from_bytes(worker.stdout.read(8))
            data = worker.stdout.read(size) if size < 2**31 else b""
            if not data or len(data) != size:
                raise UsageError(f"{path}: the file is damaged. The HDF5 library crashed or hung on it.")
            array = np.load(io.BytesIO(data), allow_pickle=False)
            if array.ndim == 0:
                raise UsageError(f"{path}: {array}")
            return array

        def read() -> Iterator[Events]:
            return ((receive(), receive()) for _ in labels)

        try:
            labels = receive()
            examples = bin_events(read, len(labels), str(path), like)
        finally:
            worker.kill()
    return dataclasses.replace(examples, y=labels)
