"""evosax's algorithms as strategies. Importing this starts JAX's back end, so it claims the cores first.

`adapter` makes the `Strategy`, and `quirks` holds all that differs from one algorithm to the next.
"""

from neuroevo.base import devices

devices.claim_cores()

from neuroevo.search.evosax.adapter import (  # noqa: E402
    factory,
    from_evosax,
    registry,
)

__all__ = ["factory", "from_evosax", "registry"]
