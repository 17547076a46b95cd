"""QTDB's heartbeats, with the labels that the published accuracy counts. qtdb.toml runs it."""

from pathlib import Path

import numpy as np
from scipy.io import loadmat

import neuroevo as ne

FIRST_SCORED = 10


def read(path: Path) -> tuple[np.ndarray, np.ndarray]:
    if not path.is_file():
        raise ne.UsageError(f"{path} does not exist. Name QTDB's two files with --task.train and --task.test.")
    content = loadmat(path)
    labels = content["y"].argmax(-1)  # so a step without a label is of class 0
    labels[:, :FIRST_SCORED] = -1
    return content["x"].astype(np.float32), labels


def qtdb(*, train: Path, test: Path, batch: int = 8, noise: float = 0.0) -> ne.Task:
    """Name the part of the heartbeat in each step of an ECG.

    Args:
        train: QTDB_train.mat.
        test: QTDB_test.mat.
        batch: traces in a batch.
        noise: on the training inputs, as a share of their deviation.
    """
    return ne.classification(
        train=read(train),
        test=read(test),
        validation=0.1,
        batch=batch,
        loss="cross_entropy",
        noise=noise,
        calibrate=False,
    )
