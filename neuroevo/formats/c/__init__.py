"""A policy as C99 that needs no library and no allocation.

`exporting` is the way in. `encoder`, `network` and `decoder` each write their part of a step into a `Source`, and round
as the `events` kernel does. Neurons and other traced functions become C in `expressions`, and matrices in `synapses`.
"""

from neuroevo.formats.c.exporting import check_name, to_c

__all__ = ["check_name", "to_c"]
