"""Compiled programs, shared by every run of the process that lowers to the same code."""

import collections
import contextlib
import functools
import hashlib
import os
import sys
import threading
import zlib
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import jaxlib
import numpy as np
from jax import Array
from jax.experimental.serialize_executable import deserialize_and_load, serialize
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.stages import Compiled, Lowered, Traced
from jax.tree_util import PyTreeDef

from neuroevo.base import cache, devices, traces
from neuroevo.base.version import VERSION

Tree = Any  # a pytree of arrays, or of their shapes and types
KEPT = 32  # compiled programs; the oldest goes first

# Kernels and programs are compiled on this thread, one after another, while Python traces or lowers the next.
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
    identity: traces.Identity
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
            self._executables[signature] = self._find(signature)
        return self._executables[signature]

    def _find(self, signature: Hashable) -> Future[Compiled]:
        """In this process by its trace, on disk by its trace, in this process by its text, or else by compiling."""
        traced, _, results = self._version(signature)
        structures = jax.tree.structure(traced.args_info), jax.tree.structure(results)
        # The lowered text leaves out arguments that are not used, but a call checks their shapes too.
        context = self._mesh, self._quickly, signature, structures, dict(jax.config.values)
        usable = [x for x in list(_known) if x.context == context and not _failed(x.executable)]
        kernels: list[Future[object]] = []  # are compiled while Python goes on
        with traces.handing_over(lambda work: kernels.append(_compiler.submit(work))):
            identity = traces.identify(traces.live(traced.jaxpr))
            if earlier := next((x for x in usable if x.identity.matches(identity)), None):
                return earlier.executable
            key, digest = _key_on_disk(identity, self._mesh, self._quickly), None
            if key and (content := cache.get(key)):
                make = functools.partial(self._load, content, key, traced, structures)
            else:
                lowered = traced.lower()
                digest = _digest(lowered)
                make = functools.partial(self._compile, lowered, key if digest else None)

        def after_kernels() -> Compiled:
            for kernel in kernels:
                kernel.result()
            return make()

        executable = next((x.executable for x in usable if digest and x.digest == digest), None)
        executable = executable or _compiler.submit(after_kernels)
        _known.append(_Known(context, identity, digest, executable))
        return executable

    def _compile(self, lowered: Lowered, key: str | None) -> Compiled:
        with cache.without_jax(lowered) if key else contextlib.nullcontext():
            compiled = devices.compile_for(lowered, self._mesh, self._quickly)
        if key:  # now, since a program that sorts cannot be stored once it has run
            with contextlib.suppress(Exception):  # a cache never fails a run
                cache.put(key, zlib.compress(serialize(compiled)[0], 1))
        return compiled

    def _load(self, content: bytes, key: str, traced: Traced, structures: tuple[PyTreeDef, PyTreeDef]) -> Compiled:
        own = list(self._mesh.devices.flat)
        try:
            return deserialize_and_load(zlib.decompress(content), *structures, own[0].client, own)
        except Exception:  # a cache never fails a run
            return self._compile(traced.lower(), key)


def _key_on_disk(identity: traces.Identity, mesh: Mesh, quickly: bool) -> str | None:
    """Covers all that the machine code depends on. Other programs are left to JAX, which knows them by their text."""
    own = list(mesh.devices.flat)
    if identity.opaque or own[0].platform != "cpu" or not cache.keeps_programs():
        return None
    try:
        processor = jaxlib.xla_client.get_topology_for_devices(own).fingerprint()
    except (AttributeError, jax.errors.JaxRuntimeError):  # it is no public part of JAX
        return None
    versions = VERSION, sys.version, jax.__version__, jaxlib.__version__, own[0].client.platform_version
    settings = os.environ.get("XLA_FLAGS"), sorted(jax.config.values.items()), devices.options_for(mesh, quickly)
    return f"program-{traces.identify([identity.digest, mesh, processor, versions, repr(settings)]).digest}"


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
