"""What a data set suggests for gradient descent, in place of the settings that suit evolution. Shapes alone decide."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from neuroevo.data import Examples

EPOCHS = 40
FEWEST, MOST = 600, 5000  # updates
WORK = 6e10  # multiply-adds that the forward passes of one core may take, unless a run has the fewest updates
UPDATE_COST = 50  # of a neuron in a tick, in multiply-adds
VALIDATIONS = 20
SHRINKAGE = 100  # the weight decay times the updates. With it, little is left of the random start by the end


def for_data(train: Examples, batch: int, ticks: int, own: Mapping[str, Any] | None) -> dict[str, Any]:
    """A layer of settings over the task's tuning. It leaves alone what the task's author has set in `own`."""
    batch, steps, own = min(batch, len(train)), train.x.shape[1], own or {}
    # A gradient's noise does not grow with the number of parameters, as that of evolution does. So time sets the size.
    if steps == 1:
        hidden, recurrent = 256, False
    else:
        hidden, recurrent = 128 if len(train) >= 2000 and train.channels >= 64 else 64, True
    work = batch * steps * hidden * (train.channels + ticks * (hidden * recurrent + UPDATE_COST))
    updates = int(np.clip(round(min(EPOCHS * len(train) / (2 * batch), WORK / work), -2), FEWEST, MOST))

    layer: dict[str, Any] = {"network": {"hidden": (hidden,), "recurrence": "full" if recurrent else "none"}}
    if "generations" not in own:
        layer |= {"generations": updates, "validate_every": updates // VALIDATIONS}
    layer = {name: value for name, value in layer.items() if name not in own}
    return layer | {"strategy": {"name": "gradient", "weight_decay": round(SHRINKAGE / updates, 3)}}
