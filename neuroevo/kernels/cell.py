"""A neuron in the form that kernels take: coefficients computed once, and a scalar update for each tick."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, jaxprs_in_params

from neuroevo.base import hoisting
from neuroevo.base.errors import UsageError
from neuroevo.kernels.neurons import Neuron

SCALAR = jax.ShapeDtypeStruct((), jnp.float32)


@dataclass(frozen=True)
class Cell:
    """Equal cells compute the same thing: `source` is the text of their update."""

    source: str
    rest: tuple[float, ...]  # the state at rest; the first entry is the voltage
    jaxpr: ClosedJaxpr = field(compare=False)  # scalars: (*coefficients, *state, current) -> (*state, output)
    early: Callable[[Any], list[Array]] = field(compare=False)

    @functools.cached_property
    def binary(self) -> bool:
        """Whether the output is sure to be 0 or 1, so that a product with it is a sum of rows."""
        return _binary_results(self.jaxpr.jaxpr)[-1]

    def coefficients(self, params: Mapping[str, Array], size: int) -> tuple[Array, ...]:
        """What the update needs of the parameters, such as decays: `[N]` float32 each."""
        return tuple(jax.vmap(self.early, axis_size=size)(dict(params)))

    def update(
        self, coefficients: Sequence[Array], state: Sequence[Array], current: Array
    ) -> tuple[tuple[Array, ...], Array]:
        """One tick. Coefficients broadcast to the shape of `current`; returns the new state and the output."""
        function: Any = functools.partial(jax.core.eval_jaxpr, self.jaxpr.jaxpr, self.jaxpr.consts)
        for _ in current.shape:
            function = jax.vmap(function)
        *state, output = function(*(jnp.broadcast_to(c, current.shape) for c in coefficients), *state, current)
        return tuple(state), output


@functools.lru_cache(maxsize=128)
def trace(neuron: Neuron, dt: float) -> Cell:
    """Traces and checks a neuron's step. A jaxpr remembers its mesh, and this one serves under any, so it gets none."""
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        return _trace(neuron, dt)


def _trace(neuron: Neuron, dt: float) -> Cell:
    names = sorted(neuron.state, key=lambda name: name != "v")

    def step(params: Mapping[str, Array], values: Sequence[Array]) -> list[Array]:
        result: Any = neuron.step(params, dict(zip(names, values, strict=False)), values[-1], dt)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], Mapping)):
            raise UsageError("a neuron's step must return (state, output), with the state as a dict.")
        if set(result[0]) != set(names):
            raise UsageError(f"the neuron declares the state {names}, but its step returns {list(result[0])}.")
        results = [jnp.asarray(value, jnp.float32) for value in (*(result[0][name] for name in names), result[1])]
        if any(value.shape for value in results):
            raise UsageError("a neuron's step must be elementwise: given scalars, it has to return scalars.")
        return results

    params, values = dict.fromkeys(neuron.params, SCALAR), [SCALAR] * (len(names) + 1)
    stages = hoisting.split(step, params, values)
    passed = jax.eval_shape(stages.early, params)

    # Kernels take float32 vectors alone, so anything else crosses as its entries in float32.
    def early(params: Mapping[str, Array]) -> list[Array]:
        return [entry for value in stages.early(params) for entry in jnp.ravel(value).astype(jnp.float32)]

    def late(coefficients: Sequence[Array], values: Sequence[Array]) -> list[Array]:
        entries = iter(coefficients)
        restored = [
            jnp.stack([next(entries) for _ in range(like.size)]).reshape(like.shape) if like.shape else next(entries)
            for like in passed
        ]
        return stages.late([v.astype(like.dtype) for v, like in zip(restored, passed, strict=True)], values)

    jaxpr = jax.make_jaxpr(late)([SCALAR] * sum(like.size for like in passed), values)
    return Cell(f"{jaxpr}{jaxpr.consts}", tuple(float(neuron.state[name]) for name in names), jaxpr, early)


def _binary_results(jaxpr: Jaxpr, arguments: Sequence[bool] = ()) -> list[bool]:
    """Which results are sure to be 0 or 1, given the arguments that are. In doubt, it says no."""
    known = {value for value, binary in zip(jaxpr.invars, arguments, strict=False) if binary}

    def is_binary(value: Any) -> bool:
        return bool(value.val in (0, 1)) if isinstance(value, Literal) else value in known or value.aval.dtype == bool

    for equation in jaxpr.eqns:
        name, given = equation.primitive.name, [is_binary(value) for value in equation.invars]
        if name in ("jit", "custom_jvp_call"):
            results = _binary_results(next(jaxprs_in_params(equation.params)), given)
        elif name == "select_n":
            results = [all(given[1:])]
        else:
            results = [name in ("convert_element_type", "mul") and all(given)]
        known.update(value for value, binary in zip(equation.outvars, results, strict=False) if binary)
    return [is_binary(value) for value in jaxpr.outvars]
