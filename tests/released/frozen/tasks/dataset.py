"""Your own data files as a task. docs/data.md describes the formats."""

from pathlib import Path
from typing import Any, Literal

import neuroevo as ne


def dataset(
    *,
    train: Path,
    test: Path | None = None,
    validation: Path | None = None,
    batch: int = 32,
    readout: Literal["mean", "max", "last"] = "mean",
    noise: float | None = None,
    steps: int = 100,
    bin_width: float | None = None,
    channels: int | None = None,
) -> ne.Task:
    """Classify the examples of your own .npz, .ts or Spiking Heidelberg .h5 files.

    Args:
        train: the file to train on.
        test: the file for the final score. By default, 20% of `train` are split off.
        validation: the file that picks the champion. By default, 15% of `train` are split off.
        batch: examples that each candidate sees in a generation.
        readout: how a class's output is reduced over time.
        noise: noise on analog training inputs, as a share of their deviation. By default, more for fewer examples.
        steps: for .h5 files, the number of bins.
        bin_width: for .h5 files, a bin's length in seconds. By default the bins span the events of `train`.
        channels: for .h5 files, the number of inputs. By default the highest unit plus one.
    """
    examples = ne.read_examples(train, steps=steps, bin_width=bin_width, channels=channels)

    def read(path: Path | None) -> Any:
        return path and ne.read_examples(path, steps=steps, bin_width=examples.bin_width, channels=channels)

    return ne.classification(
        train=examples, test=read(test), validation=read(validation), batch=batch, readout=readout, noise=noise
    )
