"""Opens a .nir file."""

from pathlib import Path
from typing import Any

from neuroevo.base.errors import UsageError, require
from neuroevo.formats.nir.nodes import Graph


def read_graph(path: Path) -> Graph:
    """The graph as the file has it, without nir's check of shapes.

    Tools leave stale shapes in their Input and Output nodes, and `nir.read` would check subgraphs even if told not to.
    `wiring` checks the shapes of the weights themselves.
    """
    nir, h5py = require("nir", "nir"), require("h5py", "nir")
    if not path.is_file():
        raise UsageError(f"the NIR file {path} does not exist. Check the path.")
    try:
        with h5py.File(path, "r") as file:
            return nir.dict2NIRNode(_unchecked(nir.serialization.hdf2dict(file["node"])))
    except Exception as error:  # h5py and nir answer damage with many kinds of error
        raise UsageError(f"{path} is damaged, or is no NIR file ({error!r}).") from None


def _unchecked(stored: dict[str, Any]) -> dict[str, Any]:
    if stored["type"] != "NIRGraph":
        return stored
    nodes = {name: _unchecked(node) for name, node in stored["nodes"].items()}
    return stored | {"nodes": nodes, "type_check": False}
