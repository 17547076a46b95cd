"""Several processes as one run, on JAX's distributed runtime."""

import jax
import numpy as np
from jax.experimental import multihost_utils

DECISIONS = (None, "generations", "target", "minutes", "signal")


def is_first() -> bool:
    return jax.process_index() == 0


def first_decision(reason: str | None, signalled: bool) -> str | None:
    """Whether to stop, the same in every process: the first one's reason, or a signal to any."""
    if jax.process_count() == 1:
        return reason
    votes = multihost_utils.process_allgather(np.array([DECISIONS.index(reason), signalled], np.int32))
    return DECISIONS[votes[0, 0]] or ("signal" if votes[:, 1].any() else None)
