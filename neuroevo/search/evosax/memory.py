"""Refuses an algorithm that cannot fit, from the shapes in its traced generation, before anything is allocated."""

import math
from collections.abc import Callable, Iterator

import jax
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Jaxpr, jaxprs_in_params

from neuroevo.base import devices
from neuroevo.search.evosax.records import AdapterState

STATES, TEMPORARIES = 2, 3  # the state before and after; arrays as large as the largest that live at once


def check(name: str, generation: Callable[[Array], AdapterState], size: int, population: int) -> None:
    """`generation(key)` makes a first state and updates it, for a genome of `size` parameters."""
    traced = jax.make_jaxpr(generation)(jax.ShapeDtypeStruct((2,), "uint32"))

    def bytes_on_a_device(array: ShapedArray) -> float:
        """The devices share an array that has a row for each candidate."""
        return _bytes(array) / (len(devices.local()) if array.shape[:1] == (population,) else 1)

    largest = max(_arrays(traced.jaxpr), key=bytes_on_a_device)
    state_bytes = sum(_bytes(array) for array in traced.out_avals if isinstance(array, ShapedArray))
    needed = STATES * state_bytes + TEMPORARIES * bytes_on_a_device(largest)
    if largest.shape.count(size) > 1:
        mend = "Use --strategy sep_cma_es or cr_fm_nes, or lower network.hidden."
    else:
        mend = "Use --strategy pgpe or open_es, or lower strategy.population or network.hidden."
    sides = " x ".join(f"{side:,}" for side in largest.shape)
    devices.require_memory(needed, f"{name} on {size:,} parameters", f"It makes an array of {sides}. {mend}")


def _bytes(array: ShapedArray) -> int:
    return math.prod(array.shape) * array.dtype.itemsize


def _arrays(jaxpr: Jaxpr) -> Iterator[ShapedArray]:
    for equation in jaxpr.eqns:
        yield from (variable.aval for variable in equation.outvars if isinstance(variable.aval, ShapedArray))
        for inner in jaxprs_in_params(equation.params):
            yield from _arrays(inner)
