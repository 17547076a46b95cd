"""evosax's algorithms as strategies. Importing this starts JAX's back end, so it claims the cores first.

`bridge` checks the settings and makes the `Strategy`, whose functions are in `sampling` and `updates`. `building`
constructs evosax's object, and `quirks` holds all that differs from one algorithm to the next.
"""

from neuroevo.base import devices

devices.claim_cores()

from neuroevo.search.evosax.bridge import from_evosax  # noqa: E402
from neuroevo.search.evosax.flags import factory, registry  # noqa: E402

__all__ = ["factory", "from_evosax", "registry"]
