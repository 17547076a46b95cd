"""evosax's algorithms as strategies. Importing this starts JAX's back end, so it claims the cores first."""

from neuroevo.base import devices

devices.claim_cores()

from neuroevo.search.evosax.bridge import from_evosax  # noqa: E402
from neuroevo.search.evosax.flags import factory, registry  # noqa: E402

__all__ = ["factory", "from_evosax", "registry"]
