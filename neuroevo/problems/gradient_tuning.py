"""What a data set suggests for gradient descent, in place of the settings that suit evolution. Shapes alone decide."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from neuroevo.data import Examples

HIDDEN = 128  # a gradient's noise does not grow with the number of parameters, as that of evolution does
EPOCHS = 60
WORK = 2e7  # ticks that a run spends on one of its two batches, where that does not cut it below the fewest updates
UPDATES = (600, 6000)
VALIDATIONS = 25


def for_data(train: Examples, batch: int, ticks: int, own: Mapping[str, Any] | None) -> dict[str, Any]:
    """A layer of settings over the task's tuning. It leaves out what the task's author has set in `own`."""
    batch, steps = min(batch, len(train)), train.x.shape[1]
    work = batch * steps * (ticks + train.channels / 128)
    updates = int(np.clip(round(min(EPOCHS * len(train) / (2 * batch), WORK / work), -2), *UPDATES))
    own = own or {}
    layer: dict[str, Any] = {"generations": updates, "validate_every": updates // VALIDATIONS}
    if "generations" in own:
        layer = {}
    if "network" not in own or (isinstance(own["network"], Mapping) and "hidden" not in own["network"]):
        layer["network"] = {"hidden": (HIDDEN if steps * ticks <= 200 else HIDDEN // 2,)}
    return {name: value for name, value in layer.items() if name == "network" or name not in own}
