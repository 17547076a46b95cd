"""Compiled programs, shared by every run of the process that lowers to the same code."""

import collections
import hashlib
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.stages import Compiled, Lowered, Traced
from jax.tree_util import PyTreeDef

from neuroevo.base import devices

Tree = Any  # a pytree of arrays, or of their shapes and types
KEPT = 32  # compiled programs; the oldest goes first

# XLA compiles on this thread, one program after another, while Python lowers the next.
_compiler = ThreadPoolExecutor(1, "neuroevo-compiler")
# The devices of one program wait for each other, so two programs at once could each hold a device that the other needs.
_running = threading.Lock()


class _Version(NamedTuple):
    """A function, traced for one set of argument shapes."""

    traced: Traced
    constants: Tree  # its first argument
    results: Tree  # their shapes


class _Known(NamedTuple):
    """A program that was sent to the compiler. An equal jaxpr need not be lowered, nor an equal text compiled."""

    context: tuple[Any, ...]  # all but the code that it depends on
    jaxpr: ClosedJaxpr
    digest: bytes | None  # of its lowered text; None if that does not say all
    executable: Future[Compiled]


_known: collections.deque[_Known] = collections.deque(maxlen=KEPT)


class Program:
    """Like `jax.jit(function)`, with every argument and result on all devices of `mesh`.

    The float32 arrays that the function closes over become arguments. So two functions that differ only in those,
    such as the generations of two runs with different sigmas, are one compiled program.
    """

    def __init__(self, function: Callable[..., Tree], mesh: Mesh, *, quickly: bool = False) -> None:
        self._function, self._mesh, self._quickly = function, mesh, quickly
        self._versions: dict[Hashable, _Version] = {}
        self._executables: dict[Hashable, Future[Compiled]] = {}

    def trace(self, *arguments: Tree) -> Tree:
        """The shapes of the results. Nothing is compiled, so a mistake in a user's function shows at once."""
        return self._version(_signature(arguments)).results

    def compile(self, *arguments: Tree) -> Future[Compiled]:
        """Starts compiling in the background. A call waits for it."""
        return self._executable(_signature(arguments))

    def __call__(self, *arguments: Tree) -> Tree:
        signature = _signature(arguments)
        executable, constants = self._executable(signature).result(), self._version(signature).constants
        with _running:
            return jax.block_until_ready(executable(constants, *arguments))

    def _version(self, signature: Any) -> _Version:
        if signature not in self._versions:
            structure, leaves = signature
            shapes = jax.tree.unflatten(structure, [jax.ShapeDtypeStruct(*leaf) for leaf in leaves])
            self._versions[signature] = _trace(self._function, shapes, self._mesh)
        return self._versions[signature]

    def _executable(self, signature: Hashable) -> Future[Compiled]:
        if signature not in self._executables:
            self._executables[signature] = self._lower(signature)
        return self._executables[signature]

    def _lower(self, signature: Hashable) -> Future[Compiled]:
        traced, constants, results = self._version(signature)
        structures = signature, len(constants), jax.tree.structure(results)
        context = self._mesh, self._quickly, structures, dict(jax.config.values)
        usable = [x for x in list(_known) if x.context == context and not _failed(x.executable)]
        for earlier in usable:
            if same_trace(earlier.jaxpr, traced.jaxpr):
                return earlier.executable
        lowered = traced.lower()
        digest = _digest(lowered)
        executable = next((x.executable for x in usable if digest and x.digest == digest), None)
        executable = executable or _compiler.submit(devices.compile_for, lowered, self._mesh, self._quickly)
        _known.append(_Known(context, traced.jaxpr, digest, executable))
        return executable


def _failed(executable: Future[Compiled]) -> bool:
    return executable.done() and executable.exception() is not None


def _digest(lowered: Lowered) -> bytes | None:
    text = lowered.as_text()
    if "_callback" in text:  # the text does not say which Python function is called back
        return None
    return hashlib.sha256(text.encode()).digest()


def _signature(arguments: Tree) -> Hashable:
    leaves, structure = jax.tree.flatten(arguments)
    return structure, tuple((kind.shape, kind.dtype) for kind in map(jax.typeof, leaves))


def _trace(function: Callable[..., Tree], shapes: Tree, mesh: Mesh) -> _Version:
    closed, results = jax.make_jaxpr(function, return_shape=True)(*shapes)
    # A library that is first imported in this trace may leave an array behind, which no later trace has.
    used = {id(x) for equation in closed.jaxpr.eqns for x in equation.invars} | set(map(id, closed.jaxpr.outvars))
    floats = [i for i, value in enumerate(closed.consts) if getattr(value, "dtype", None) == np.float32]
    lifted = [i for i in floats if id(closed.jaxpr.constvars[i]) in used]

    def program(constants: list[jax.Array], *arguments: Tree) -> Tree:
        values = dict(enumerate(closed.consts)) | dict(zip(lifted, constants, strict=True))
        leaves = jax.core.eval_jaxpr(closed.jaxpr, list(values.values()), *jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(results), leaves)

    everywhere = NamedSharding(mesh, PartitionSpec())
    constants = devices.replicate([np.asarray(closed.consts[i]) for i in lifted], mesh)
    traced = jax.jit(program, in_shardings=everywhere, out_shardings=everywhere).trace(constants, *shapes)
    return _Version(traced, constants, results)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Stacked:
    """The scalars of a tree, as one vector for each type. They are slow to read back one by one."""

    vectors: dict[str, Array]
    types: tuple[str, ...] = field(metadata={"static": True})  # of each leaf
    structure: PyTreeDef = field(metadata={"static": True})


def stack(tree: Tree) -> Stacked:
    """For the end of a compiled program."""
    leaves, structure = jax.tree.flatten(jax.tree.map(jnp.asarray, tree))
    types = tuple(leaf.dtype.name for leaf in leaves)
    vectors = {name: jnp.stack([x.reshape(()) for x in leaves if x.dtype.name == name]) for name in sorted(set(types))}
    return Stacked(vectors, types, structure)


def numbers(stacked: Stacked, row: int | tuple[()] = ()) -> Tree:
    """The tree with Python numbers. Where the vectors have a leading axis, it is the tree of that `row`."""
    values = {name: iter(np.asarray(vector)[row].tolist()) for name, vector in stacked.vectors.items()}
    return jax.tree.unflatten(stacked.structure, [next(values[name]) for name in stacked.types])


def outline(stacked: Stacked) -> Tree:
    """The tree with a type's name in place of each scalar. `stacked` may hold shapes alone."""
    return jax.tree.unflatten(stacked.structure, stacked.types)


def scan_some(
    step: Callable[[Tree, Tree], tuple[Tree, Tree]], state: Tree, rows: Tree, count: Array
) -> tuple[Tree, Tree]:
    """Like `jax.lax.scan(step, state, rows)`, on the first `count` rows. The other rows of the result are zero.

    `count` is no part of the compiled program, so a step gives the same bits however many others go with it.
    """
    closed, shapes = jax.make_jaxpr(step, return_shape=True)(state, jax.tree.map(lambda x: x[0], rows))

    def one(index: Array, carry: tuple[Tree, Tree]) -> tuple[Tree, Tree]:
        arguments = jax.tree.leaves((carry[0], jax.tree.map(lambda x: x[index], rows)))
        leaves = jax.core.eval_jaxpr(closed.jaxpr, closed.consts, *arguments)
        state, result = jax.tree.unflatten(jax.tree.structure(shapes), leaves)
        return state, jax.tree.map(lambda results, x: results.at[index].set(x), carry[1], result)

    length = len(jax.tree.leaves(rows)[0])
    results = jax.tree.map(lambda x: jnp.zeros((length, *x.shape), x.dtype), shapes[1])
    return jax.lax.fori_loop(np.int32(0), count, one, (state, results))


DERIVATIVE_RULES = {"custom_jvp_call": "jvp_jaxpr_fun"}  # new objects in every trace, and no part of what is compiled


def same_trace(a: Any, b: Any) -> bool:
    """For jaxprs, arrays, other parameters of primitives, and lists or tuples of those. In doubt, it says no.

    Comparing two traces takes a small part of the time of lowering one.
    """
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if isinstance(a, ClosedJaxpr) and a.jaxpr is not a:
        return same_trace(a.consts, b.consts) and same_trace(a.jaxpr, b.jaxpr)
    if isinstance(a, Jaxpr):
        return same_trace(getattr(a, "consts", ()), getattr(b, "consts", ())) and _same_jaxpr(a, b)
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(same_trace, a, b))
    if isinstance(a, float):
        return repr(a) == repr(b)  # tells 0.0 from -0.0, and takes NaN for itself
    if isinstance(a, np.ndarray | np.generic | jax.Array) or hasattr(a, "__array__"):
        return _same_array(a, b)
    try:
        return bool(a == b)
    except (TypeError, ValueError):  # a record that holds arrays
        return False


def _same_array(a: Any, b: Any) -> bool:
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    if jax.dtypes.issubdtype(a.dtype, jax.dtypes.prng_key):
        a, b = jax.random.key_data(a), jax.random.key_data(b)
    return np.asarray(a).tobytes() == np.asarray(b).tobytes()


def _same_jaxpr(a: Jaxpr, b: Jaxpr) -> bool:
    twin: dict[Var, Var] = {}  # for each variable of `a`, that of `b`

    def define(ours: list[Var], theirs: list[Var]) -> bool:
        twin.update(zip(ours, theirs, strict=False))
        return [x.aval for x in ours] == [x.aval for x in theirs]

    def reads_alike(x: Var | Literal, y: Var | Literal) -> bool:
        if isinstance(x, Literal):
            return isinstance(y, Literal) and x.aval == y.aval and same_trace(x.val, y.val)
        return twin[x] is y

    def read(ours: Any, theirs: Any) -> bool:
        return len(ours) == len(theirs) and all(map(reads_alike, ours, theirs))

    if len(a.eqns) != len(b.eqns) or not define(a.constvars, b.constvars) or not define(a.invars, b.invars):
        return False
    for x, y in zip(a.eqns, b.eqns, strict=True):
        if not (read(x.invars, y.invars) and _same_operation(x, y) and define(x.outvars, y.outvars)):
            return False
    return read(a.outvars, b.outvars)


def _same_operation(a: JaxprEqn, b: JaxprEqn) -> bool:
    if a.primitive is not b.primitive or a.params.keys() != b.params.keys() or a.ctx != b.ctx:
        return False
    ignored = DERIVATIVE_RULES.get(a.primitive.name)
    return all(same_trace(value, b.params[name]) for name, value in a.params.items() if name != ignored)
