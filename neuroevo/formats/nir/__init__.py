"""NIR, the graph format that spiking simulators and chips share. The `nir` package is imported only on use.

`exporting` writes a policy as a graph. `importing` goes the other way in four steps: `reading` opens the file,
`nesting` flattens its subgraphs, `wiring` finds the layers and their weights, and `neurons` converts the units.
"""

from neuroevo.formats.nir.exporting import check_neurons, to_nir
from neuroevo.formats.nir.importing import from_nir

__all__ = ["check_neurons", "from_nir", "to_nir"]
