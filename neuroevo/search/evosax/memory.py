"""Refuses an algorithm that cannot fit, from the shapes in its traced generation, before anything is allocated."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params

from neuroevo.base import devices

STATES, TEMPORARIES = 2, 3  # the state before and after; arrays as large as the largest that live at once


def check(name: str, generation: Callable[[Any], Any], size: int, population: int) -> None:
    """`generation(key)` makes a first state and updates it, for a genome of `size` parameters."""
    traced = jax.make_jaxpr(generation)(jax.ShapeDtypeStruct((2,), "uint32"))
    local = devices.local()
    # Every device holds the whole state, and a share of what has a row for each candidate.
    arrays = [(_bytes(x) / (len(local) if x.shape[:1] == (population,) else 1), x) for x in _arrays(traced.jaxpr)]
    share, largest = max(arrays, key=lambda pair: pair[0])
    each = STATES * sum(map(_bytes, traced.out_avals)) + TEMPORARIES * share
    if largest.shape.count(size) > 1:
        mend = "Use --strategy sep_cma_es or cr_fm_nes, or lower network.hidden."
    else:
        mend = "Use --strategy pgpe or open_es, or lower strategy.population or network.hidden."
    sides = " x ".join(f"{side:,}" for side in largest.shape)
    devices.require_memory(each, f"{name} on {size:,} parameters", f"It makes an array of {sides}. {mend}")


def _bytes(array: Any) -> int:
    return math.prod(array.shape) * array.dtype.itemsize


def _arrays(jaxpr: Any) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        yield from (variable.aval for variable in equation.outvars if hasattr(variable.aval, "dtype"))
        for inner in jaxprs_in_params(equation.params):
            yield from _arrays(inner)
