"""Users' data, from files and arrays to checked, padded splits. NumPy only.

Shapes: N examples, T steps, C channels, O targets.
"""

from neuroevo.data.examples import Examples
from neuroevo.data.sources import as_examples, read_examples
from neuroevo.data.splits import prepare_splits

__all__ = ["Examples", "as_examples", "prepare_splits", "read_examples"]
