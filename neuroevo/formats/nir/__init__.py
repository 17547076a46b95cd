"""NIR, the graph format that spiking simulators and chips share. The `nir` package is imported only on use.

`writer` makes a graph from a policy, and `reader` a policy from a graph. For that, `graph` finds the layers and their
weights, and `delays` places the delays. `tools` knows where other programs depart from NIR's equations.
"""

from neuroevo.formats.nir.reader import from_nir
from neuroevo.formats.nir.writer import check_model, to_nir

__all__ = ["check_model", "from_nir", "to_nir"]
