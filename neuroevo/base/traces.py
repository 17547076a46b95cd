"""Names a trace by all that it computes, so that a compiled program is found again without lowering it.

The user's functions are traced in every run, so no edit of a file, a helper or data can go unnoticed. What this module
cannot see into, such as a callback or a primitive from outside JAX, it never guesses at: it lists it as `opaque`.
"""

import contextlib
import contextvars
import dataclasses
import enum
import functools
import hashlib
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Primitive
from jax.interpreters.partial_eval import dce_jaxpr
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

# For each of our primitives, a function that gives all that an equation of it is lowered from, beside its operands.
MEANINGS: dict[Primitive, Callable[[JaxprEqn], object]] = {}
# New objects in every trace, and no part of what is compiled.
DERIVATIVE_RULES = {"custom_jvp_call": {"jvp_jaxpr_fun"}, "custom_vjp_call": {"fwd_jaxpr_thunk", "bwd", "out_trees"}}
# The `repr` of these says all. The second kind are JAX's, which it does not export.
PLAIN = type(None), int, float, complex, str, bytes, enum.Enum, PartitionSpec, AbstractMesh
PLAIN_BY_NAME = {"UnspecifiedValue", "JaxprEqnContext", "ManualAxisType"}


class Identity(NamedTuple):
    digest: str
    opaque: list[object]  # the rest, which only this process can compare

    def matches(self, other: "Identity") -> bool:
        """In doubt, it says no."""
        try:
            return self.digest == other.digest and self.opaque == other.opaque
        except (TypeError, ValueError):  # a record that holds arrays
            return False


def identify(value: object) -> Identity:
    """For jaxprs, arrays, other parameters of primitives, and containers of those."""
    reader = _Reader()
    return Identity(_hash(reader.text(value).encode()), reader.opaque)


def live(closed: ClosedJaxpr) -> object:
    """Without what no result depends on, which is never lowered."""
    return closed.consts, dce_jaxpr(closed.jaxpr, [True] * len(closed.jaxpr.outvars), instantiate=True)[0]


def _hash(content: Any) -> str:
    return hashlib.sha256(content).hexdigest()


def _is_of_jax(thing: object) -> bool:
    return (getattr(thing, "__module__", None) or "").startswith(("jax.", "jaxlib."))


@functools.cache
def _is_primitive_of_jax(primitive: Primitive) -> bool:
    """Another's rule for lowering may have been edited."""
    if primitive not in _primitives_of_jax():
        _primitives_of_jax.cache_clear()  # its module may have been imported since
    return primitive in _primitives_of_jax()


@functools.cache
def _primitives_of_jax() -> set[Primitive]:
    modules = [vars(module) for name, module in list(sys.modules.items()) if name.startswith("jax._src.") and module]
    return {x for names in modules for name, x in list(names.items()) if name[-2:] == "_p" and isinstance(x, Primitive)}


class _Reader:
    def __init__(self) -> None:
        self.opaque: list[object] = []
        self._read: dict[int, tuple[str, object]] = {}  # by id. It keeps each object, so that no id is used again

    def text(self, value: Any) -> str:
        if id(value) not in self._read:
            try:
                self._read[id(value)] = self._text(value), value
            except AttributeError:  # a later JAX may lay its objects out in another way
                self._read[id(value)] = self._unknown(value), value
        return self._read[id(value)][0]

    def _text(self, value: Any) -> str:
        kind, text = type(value), self.text
        if isinstance(value, PLAIN) or (kind.__name__ in PLAIN_BY_NAME and _is_of_jax(kind)):
            return repr(value)
        if isinstance(value, list | tuple):
            return f"{kind.__name__}({','.join(map(text, value))})"
        if isinstance(value, frozenset | set):
            return text(sorted(map(text, value)))
        if isinstance(value, Mapping):
            return text(list(value.items()))
        if isinstance(value, ClosedJaxpr) and value.jaxpr is not value:
            return text((value.consts, value.jaxpr))
        if isinstance(value, Jaxpr):
            return _hash("\n".join(self._lines(value)).encode())
        if kind is jax.core.ShapedArray:
            return text((value.shape, value.dtype, value.weak_type, value.sharding, value.memory_space))
        if isinstance(value, NamedSharding):
            return text((value.mesh, value.spec, value.memory_kind))
        if isinstance(value, Mesh):
            return text((value.abstract_mesh, [device and device.id for device in value.devices.flat]))
        if isinstance(value, np.dtype):
            return repr(value)
        if kind.__name__ == "KeyTy":  # the type of a random key
            return text(value._impl)
        if isinstance(value, np.ndarray | np.generic | jax.Array) and not isinstance(value, jax.core.Tracer):
            is_key = isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
            content = np.asarray(jax.random.key_data(jnp.asarray(value)) if is_key else value)
            return text((value.shape, value.dtype, _hash(content.tobytes())))
        if isinstance(value, Primitive) and _is_primitive_of_jax(value):
            return value.name
        if dataclasses.is_dataclass(kind) and _is_of_jax(kind) and "pallas" not in kind.__module__:
            return text((kind.__name__, [getattr(value, field.name) for field in dataclasses.fields(kind)]))
        if kind.__module__ == "jax._src.flattree":  # a loop's structure, in later versions
            return text((kind.__name__, value.__dict__))
        if callable(value) and _is_of_jax(value) and (name := _name_in_its_module(value)):
            return name
        return self._unknown(value)

    def _unknown(self, value: object) -> str:
        self.opaque.append(value)
        return f"?{len(self.opaque)}"

    def _lines(self, jaxpr: Jaxpr) -> Iterator[str]:
        text, numbers = self.text, dict[Any, str]()

        def define(variables: Any) -> str:
            for variable in variables:
                numbers[variable] = f"%{len(numbers)}"
            return ",".join(text(variable.aval) for variable in variables)

        def read(atoms: Any) -> str:
            return ",".join(text((x.aval, x.val)) if isinstance(x, Literal) else numbers[x] for x in atoms)

        yield from (text(getattr(jaxpr, "consts", ())), define(jaxpr.constvars), define(jaxpr.invars))
        for equation in jaxpr.eqns:
            yield f"{self._operation(equation)} {text(equation.ctx)} {read(equation.invars)} {define(equation.outvars)}"
        yield read(jaxpr.outvars)

    def _operation(self, equation: JaxprEqn) -> str:
        primitive = equation.primitive
        if primitive in MEANINGS:
            return self.text((primitive.name, MEANINGS[primitive](equation)))
        ignored = DERIVATIVE_RULES.get(primitive.name, ())
        params = (f"{name}={self.text(x)}" for name, x in equation.params.items() if name not in ignored)
        return f"{self.text(primitive)}[{','.join(params)}]"


def _name_in_its_module(function: Any) -> str | None:
    """A function that has none may close over anything."""
    module, name = function.__module__, function.__name__
    return f"{module}.{name}" if getattr(sys.modules.get(module), name, None) is function else None


Work = Callable[[], object]
_handler: contextvars.ContextVar[Callable[[Work], object] | None] = contextvars.ContextVar("handler", default=None)


def before_compiling(work: Work) -> None:
    """For a primitive's meaning or lowering: `work` has to be done before XLA compiles or loads the program."""
    if handler := _handler.get():
        handler(work)
    else:
        work()


@contextlib.contextmanager
def handing_over(handler: Callable[[Work], object]) -> Iterator[None]:
    """Inside this, `before_compiling` gives its work to `handler`, and does not wait."""
    token = _handler.set(handler)
    try:
        yield
    finally:
        _handler.reset(token)
