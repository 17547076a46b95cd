"""Recognises an environment that is not written in JAX, from the way in which tracing it fails."""

import contextlib
import traceback
from collections.abc import Iterator
from types import FrameType, ModuleType

import jax

from neuroevo.base.errors import UsageError, first_line

NOT_THE_USERS = ("jax", "jaxlib", "numpy", "neuroevo", "contextlib")
ADVICE = (
    "ne.control compiles reset and step, so they cannot hand their values to NumPy or other plain Python. "
    "Give the simulator Gymnasium's interface, and it runs as it is: neuroevo run gymnasium --task.env file.py:make, "
    "or ne.simulator(make). Or write it with jax.numpy, which is much faster."
)


@contextlib.contextmanager
def pointing_to_simulators() -> Iterator[None]:
    """Around the tracing of `reset` or `step`."""
    try:
        yield
    except (TypeError, AssertionError, jax.errors.JAXIndexError) as error:
        used = {name for frame, _ in traceback.walk_tb(error.__traceback__) for name in _packages(frame)}
        is_plain = bool(used & {"numpy", "math", "random"}) and "jax" not in used
        if not (is_plain or isinstance(error, jax.errors.TracerArrayConversionError)):
            raise
        reason = first_line(error) or type(error).__name__
        raise UsageError(f"{ADVICE} ({reason})").with_traceback(error.__traceback__) from None


def _packages(frame: FrameType) -> set[str]:
    """Those that a function of the user's names."""
    if str(frame.f_globals.get("__name__")).partition(".")[0] in NOT_THE_USERS:
        return set()
    named = (frame.f_globals.get(name) for name in frame.f_code.co_names)
    return {found.__name__.partition(".")[0] for found in named if isinstance(found, ModuleType)}
