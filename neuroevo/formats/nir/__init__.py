"""NIR, the graph format that spiking simulators and chips share. The `nir` package is imported only on use.

`exporting` writes a policy as a graph, unless `refusals` objects. `importing` goes the other way in five steps:
`reading` opens the file, `nesting` flattens its subgraphs, `wiring` finds the layers and their weights, `neurons`
converts the units, and `timing` places the delays. `tools` knows where other programs depart from NIR's equations,
and `recognising` knows their files.
"""

from neuroevo.formats.nir.exporting import to_nir
from neuroevo.formats.nir.importing import from_nir
from neuroevo.formats.nir.refusals import check_model

__all__ = ["check_model", "from_nir", "to_nir"]
