"""Your own data files as a task. docs/data.md describes the formats."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import neuroevo as ne


def dataset(
    *,
    train: Path,
    test: Path | None = None,
    validation: Path | None = None,
    label: str | int | None = None,
    regression: bool | None = None,
    example: str | int | None = None,
    time: str | int | None = None,
    group: str | int | None = None,
    ignore: Sequence[str | int] | None = None,
    keep: Sequence[str | int] | None = None,
    decimal: Literal["point", "comma"] | None = None,
    missing: Sequence[str | float] | None = None,
    window: int | None = None,
    stride: int | None = None,
    layout: Literal["channels_last", "channels_first", "series", "flat", "frames"] | None = None,
    batch: int | None = None,
    readout: Literal["mean", "max", "last"] = "mean",
    noise: float | None = None,
    class_weight: Literal["auto", "balanced", "none"] = "auto",
    steps: int = 100,
    bin_width: float | None = None,
    channels: int | None = None,
    start: Literal["zero", "first"] | None = None,
) -> ne.Task:
    """Learn the classes or targets in your own .csv, .xlsx, .parquet, .npz, .mat, .ts or Spiking Heidelberg .h5 files.

    Args:
        train: the file to train on, or a folder with a table for each recording.
        test: the file or folder for the final score. By default, the test arrays of `train`, or 20% of it.
        validation: the file that picks the champion. By default, the validation arrays of `train`, or 15% of it.
        label: the column of labels or targets: its name, its number from 0, first or last. Or file, or folder.
        regression: the labels are numbers to predict, not classes. By default, only if the file says so.
        example: in a table with a row for each step, the column that names the example.
        time: the column that orders such steps. In another table it orders the examples, and the latest are held out.
        group: the column of groups, such as subjects, that must not straddle the splits.
        ignore: columns that are no inputs.
        keep: columns that are inputs although they look like ids, subjects, times or the label again, or all.
        decimal: the decimal mark of a table whose numbers do not show it.
        missing: what a table writes for a missing cell, such as -999. NA and the like are then categories or labels.
        window: cut recordings into examples of so many steps. By default a folder's are cut, unless they are trials.
        stride: the steps from one window's start to the next. By default, as many as a window has.
        layout: what an example's numbers are. A series has one channel, flat is one step, and frames are a step each.
        batch: examples that each candidate sees in a generation. By default 32, or 8 to 64 where that suits.
        readout: how an output is reduced over time.
        noise: noise on analog training inputs, as a share of their deviation. By default, more for fewer examples.
        class_weight: balanced makes every class count alike, also in the score. By default it is, if a class is rare.
        steps: for .h5 files, the number of bins.
        bin_width: for .h5 files, a bin's length in seconds. By default the bins span the events of `train`.
        channels: for .h5 files, the number of inputs. By default the highest unit plus one.
        start: for .h5 files, whether a recording starts at time zero or at its first event. By default the times tell.
    """
    examples = ne.read_examples(
        train,
        label=label,
        example=example,
        time=time,
        group=group,
        ignore=ignore or (),
        keep=keep or (),
        decimal=decimal,
        missing=missing,
        window=window,
        stride=stride,
        layout=layout,
        steps=steps,
        bin_width=bin_width,
        channels=channels,
        start=start,
    )
    others = {
        split: path and ne.read_examples(path, like=examples, split=split)
        for split, path in (("test", test), ("validation", validation))
    }
    settings: dict[str, Any] = {"train": examples, **others, "batch": batch, "readout": readout, "noise": noise}
    if not (examples.regression if regression is None else regression):
        return ne.classification(**settings, class_weight=class_weight)
    if class_weight == "balanced":
        raise ne.UsageError("task.class_weight weighs classes, and a regression has none. Leave it out.")
    return ne.regression(**settings)
