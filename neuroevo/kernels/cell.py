"""A neuron in the form that kernels take: coefficients computed once, and a scalar update for each tick."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

from neuroevo.base import hoisting
from neuroevo.base.errors import UsageError
from neuroevo.kernels.neurons import Neuron, Values

SCALAR = jax.ShapeDtypeStruct((), jnp.float32)
ROUNDED_MARK = "neuroevo.rounded"
Amend = Callable[[JaxprEqn, list[Array], list[Array]], list[Array]]


@jax.jit
def rounded(product: Array) -> Array:
    """The same value, in a form that no compiler can merge with a later sum into one fused multiply-add."""
    with jax.named_scope(ROUNDED_MARK):
        return jax.lax.max(product, jnp.finfo(jnp.float32).min)


def is_marked(equation: JaxprEqn, primitive: str, mark: str) -> bool:
    """Whether the equation applies this primitive, and was traced directly inside `jax.named_scope(mark)`.

    A mark lets us find our own functions in a user's trace. Unlike a new primitive, it needs no rule in any compiler.
    """
    return equation.primitive.name == primitive and str(equation.source_info.name_stack).rstrip(")").endswith(mark)


@dataclass(frozen=True)
class Cell:
    """Equal cells compute the same thing: `source` is the text of their update."""

    source: str
    rest: tuple[float, ...]  # the state at rest; the first entry is the voltage
    jaxpr: ClosedJaxpr = field(compare=False)  # scalars: (*coefficients, *state, current) -> (*state, output)
    early: Callable[[Values], list[Array]] = field(compare=False)
    fuses: bool = True  # whether a product and a sum may become one multiply-add, here and in the rest of the layer
    trains: bool = False  # whether it is a `surrogate.for_training` cell, whose gradient is taken in reverse mode only
    truncation: int | None = None  # no gradient passes through the neurons' state into a step that is a multiple of it
    accumulator: tuple[int, float, float] | None = None  # a chip's: the state that events add to, and its bounds
    rule: "Cell | None" = None  # how the layer's plastic synapses change: see `rules.trace`
    chooses: bool = False  # whether the rule sees the readout as a choice: see `layer.py`

    @functools.cached_property
    def binary(self) -> bool:
        """Whether the output is sure to be 0 or 1, so that a product with it is a sum of rows."""
        return _binary_results(self.jaxpr.jaxpr)[-1]

    @functools.cached_property
    def unfused(self) -> "Cell":
        """This cell with each product rounded before it is added to. Compilers differ in which ones they would fuse."""
        with plain_tracing():
            jaxpr = jax.make_jaxpr(functools.partial(evaluate, self.jaxpr, _round_product))(*self.jaxpr.in_avals)
        return replace(self, source=f"{jaxpr}{jaxpr.consts}", jaxpr=jaxpr, fuses=False)

    def coefficients(self, params: Values, size: int) -> tuple[Array, ...]:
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


def without_mesh() -> contextlib.AbstractContextManager[object]:
    """A jaxpr remembers the mesh that it was traced under. One that is traced in here serves under any."""
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ()))


@contextlib.contextmanager
def outside_transforms() -> Iterator[None]:
    """Leaves any enclosing `jit`, `grad`, `vmap` or `shard_map`, so that results are arrays and not tracers."""
    with jax.core.eval_context(), without_mesh(), jax.disable_jit(False), jax.transfer_guard("allow"):
        yield


@contextlib.contextmanager
def plain_tracing() -> Iterator[None]:
    """A cell serves under any mesh, and is always float32."""
    with without_mesh(), jax.enable_x64(False):
        yield


@functools.lru_cache(maxsize=128)
def trace(neuron: Neuron, dt: float) -> Cell:
    """Traces and checks a neuron's step, for ticks of `dt` ms."""
    with plain_tracing():
        return _trace(neuron, dt)


def state_names(state: Mapping[str, float]) -> list[str]:
    """A neuron's state variables in the order of its cell's, which has the voltage first."""
    return sorted(state, key=lambda name: name != "v")


def _trace(neuron: Neuron, dt: float) -> Cell:
    names = state_names(neuron.state)

    def step(params: Values, values: Sequence[Array]) -> list[Array]:
        result: Any = neuron.step(params, dict(zip(names, values, strict=False)), values[-1], dt)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], Mapping)):
            raise UsageError("a neuron's step must return (state, output), with the state as a dict.")
        if set(result[0]) != set(names):
            raise UsageError(f"the neuron declares the state {names}, but its step returns {list(result[0])}.")
        results = [jnp.asarray(value, jnp.float32) for value in (*(result[0][name] for name in names), result[1])]
        if any(value.shape for value in results):
            raise UsageError("a neuron's step must be elementwise: given scalars, it has to return scalars.")
        return results

    return staged(step, neuron.params, tuple(float(neuron.state[name]) for name in names), 1)


def staged(
    step: Callable[[Values, Sequence[Array]], list[Array]], names: Iterable[str], rest: tuple[float, ...], inputs: int
) -> Cell:
    """`step(params, [*state, *inputs])` in two stages: what follows from the parameters alone, and the rest."""
    params, values = dict.fromkeys(names, SCALAR), [SCALAR] * (len(rest) + inputs)
    stages = hoisting.split(step, cast(Values, params), cast(Sequence[Array], values))
    passed = jax.eval_shape(stages.early, params)

    # Kernels take float32 vectors alone, so anything else crosses as its entries in float32.
    def early(params: Values) -> list[Array]:
        return [entry for value in stages.early(params) for entry in jnp.ravel(value).astype(jnp.float32)]

    def late(coefficients: Sequence[Array], values: Sequence[Array]) -> list[Array]:
        entries = iter(coefficients)
        restored = [
            jnp.stack([next(entries) for _ in range(like.size)]).reshape(like.shape) if like.shape else next(entries)
            for like in passed
        ]
        return stages.late([v.astype(like.dtype) for v, like in zip(restored, passed, strict=True)], values)

    jaxpr = jax.make_jaxpr(late)([SCALAR] * sum(like.size for like in passed), values)
    return Cell(f"{jaxpr}{jaxpr.consts}", rest, jaxpr, early)


def _round_product(equation: JaxprEqn, operands: list[Array], results: list[Array]) -> list[Array]:
    if equation.primitive.name in ("mul", "square", "integer_pow") and results[0].dtype == jnp.float32:
        return [rounded(results[0])]
    return results


def evaluate(closed: ClosedJaxpr, amend: Amend, *arguments: Array) -> list[Array]:
    """The jaxpr's results, where `amend(equation, operands, results)` has the last word on those of each equation."""
    jaxpr = closed.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *arguments], strict=True))

    def read(variable: Var | Literal) -> Array:
        return variable.val if isinstance(variable, Literal) else values[variable]

    for equation in jaxpr.eqns:
        operands = [read(variable) for variable in equation.invars]
        if equation.primitive.name == "jit":
            results = evaluate(equation.params["jaxpr"], amend, *operands)
        else:
            used = [v for v in equation.invars if not isinstance(v, Literal)]
            alone = jaxpr.replace(constvars=[], invars=used, eqns=[equation], outvars=equation.outvars)
            results = jax.core.eval_jaxpr(alone, [], *map(read, used))
        values.update(zip(equation.outvars, amend(equation, operands, results), strict=True))
    return [read(variable) for variable in jaxpr.outvars]


def _binary_results(jaxpr: Jaxpr, arguments: Sequence[bool] = ()) -> list[bool]:
    """Which results are sure to be 0 or 1, given the arguments that are. In doubt, it says no."""
    known = {value for value, binary in zip(jaxpr.invars, arguments, strict=False) if binary}

    def is_binary(value: Var | Literal) -> bool:
        if isinstance(value, Literal):
            return bool(value.val in (0, 1))
        return value in known or getattr(value.aval, "dtype", None) == jnp.bool_

    for equation in jaxpr.eqns:
        name, given = equation.primitive.name, [is_binary(value) for value in equation.invars]
        if name in ("jit", "custom_jvp_call"):
            results = _binary_results(next(jaxprs_in_params(equation.params)), given)
        elif name == "select_n":
            results = [all(given[1:])]
        elif name == "max":  # as in `rounded`
            first, floor = given[0], equation.invars[1]
            results = [first and (given[1] or (isinstance(floor, Literal) and bool(floor.val <= 0)))]
        else:
            results = [name in ("convert_element_type", "mul") and all(given)]
        known.update(value for value, binary in zip(equation.outvars, results, strict=False) if binary)
    return [is_binary(value) for value in jaxpr.outvars]
