"""Values that depend on no argument but the key. JAX computes them outside the program, once for all candidates."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from neuroevo.kernels.scalar import words

_serials = itertools.count()


@dataclass(frozen=True, eq=False)
class Call:
    """A function of earlier hoisted values and of NumPy arrays, which gives a list of arrays."""

    function: Callable[..., Sequence[Array]] | None  # None gives the key
    args: Sequence["Hoisted | np.ndarray"] = ()
    cause: str = ""  # why it could not be worked out at once, if it needs no key
    serial: int = field(default_factory=_serials.__next__)


@dataclass(frozen=True, eq=False)
class Hoisted:
    call: Call
    index: int  # among the call's results
    aval: Any


@dataclass(frozen=True, eq=False)
class Noise:
    """The hoisted entries that a program reads, after its other inputs."""

    entries: Sequence[tuple[Hoisted, Sequence[int]]]  # places in the value's words

    @property
    def size(self) -> int:
        return sum(len(places) for _, places in self.entries)

    @property
    def largest(self) -> int:
        """The most numbers that an array holds on the way to them."""
        return max([self.size, *(value.aval.size for value in self._values())])

    @property
    def cause(self) -> str:
        return next((value.call.cause for value in self._values() if value.call.cause), "uses random numbers")

    def _values(self) -> Iterator[Hoisted]:
        seen, waiting = set(), [value for value, _ in self.entries]
        while waiting:
            value = waiting.pop()
            if value not in seen:
                seen.add(value)
                waiting += [arg for arg in value.call.args if isinstance(arg, Hoisted)]
                yield value

    def draw(self, key: Array) -> Array:
        """The entries for one key, as words `[size]`."""
        results: dict[Call, Sequence[Array]] = {}

        def read(value: Hoisted | np.ndarray) -> Any:
            return results[value.call][value.index] if isinstance(value, Hoisted) else value

        for call in sorted({value.call for value in self._values()}, key=lambda call: call.serial):
            results[call] = [key] if call.function is None else call.function(*map(read, call.args))
        parts = [(words.pack(read(value)), places) for value, places in self.entries]
        return jnp.concatenate([x if len(places) == len(x) else x[np.array(places)] for x, places in parts])


def evaluator(jaxpr: Any, equation: Any, variables: Sequence[Any]) -> Callable[..., Sequence[Array]]:
    """One equation of `jaxpr`, as a function of the values of these variables."""
    alone = jaxpr.replace(constvars=[], invars=list(variables), eqns=[equation], outvars=list(equation.outvars))
    return lambda *values: jax.core.eval_jaxpr(alone, [], *values)
