"""Users' data, from files and arrays to checked, padded splits. It needs no JAX.

Shapes: N examples, T steps, C channels, O targets, K classes.
"""

from neuroevo.data.examples import Examples
from neuroevo.data.matching import prepare_inputs
from neuroevo.data.recipe import Recipe
from neuroevo.data.sources import as_examples, read_examples
from neuroevo.data.splits import prepare_test

__all__ = ["Examples", "Recipe", "as_examples", "prepare_inputs", "prepare_test", "read_examples"]
