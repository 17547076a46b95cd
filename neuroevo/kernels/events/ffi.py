"""Compiles generated code and calls it through XLA's foreign function interface, once for all axes of any `vmap`."""

import contextlib
import ctypes
import functools
import hashlib
import math
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from ctypes import c_int, c_int64, c_size_t, c_uint32, c_void_p
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import llvmlite.binding as llvm
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import batching, mlir
from jax.tree_util import PyTreeDef
from llvmlite import ir

from neuroevo.base import cache, traces
from neuroevo.base.version import VERSION
from neuroevo.kernels.cell import outside_transforms
from neuroevo.kernels.events import helping
from neuroevo.kernels.events.code import (
    ELEMENTS,
    F32,
    I8,
    I32,
    I64,
    LLVM_LOCK,
    POINTER,
    Buffer,
    Code,
    Tree,
    Value,
    aligned,
    copy,
    is_buffer,
    leaves,
    machine,
)
from neuroevo.kernels.layer import Unsupported

GROUP = 4  # the most examples that take turns

# `with group() as (operands, results, scratch)` opens a loop over the examples of a group.
Group = Callable[[], contextlib.AbstractContextManager[tuple[Any, Any, Buffer]]]


class Traversal(NamedTuple):
    """How a call walks its batch."""

    turns: int = GROUP  # examples that take turns, so that the core need not wait for one's spikes and their rows
    skimmed: tuple[int, ...] = ()  # operands of which little is read, whatever their size


class Whole(NamedTuple):
    """A call's operands and results as trees of Buffers that keep their batch axes, of size 1 where one is shared."""

    batch: tuple[int, ...]
    operands: Any
    results: Any
    scratch: Buffer
    counter: Value | None  # where cores help each other, the one from which they draw this call's items

    @contextlib.contextmanager
    def items(self, code: Code, count: int) -> Iterator[Value]:
        """A loop over those of `count` items of work that fall to this core."""
        if self.counter is None:
            with code.loop(count) as item:
                yield item
            return
        head, body, end = (code.append_basic_block() for _ in range(3))
        code.branch(head)
        code.position_at_end(head)
        item = helping.draw(code, self.counter)
        code.cbranch(code.icmp_unsigned("<", item, I64(count)), body, end)
        code.position_at_end(body)
        yield item
        code.branch(head)
        code.position_at_end(end)


@contextlib.contextmanager
def groups(code: Code, whole: Whole, traversal: Traversal, scratch: int) -> Iterator[Group]:
    """Opens the loop over all groups. Each example gets this many words of `whole.scratch`."""
    batch, rank = whole.batch, len(whole.batch)
    read = [x for k, x in enumerate(leaves(whole.operands)) if k not in traversal.skimmed]

    def traffic(axis: int) -> int:
        return sum(math.prod(x.shape[rank:]) for x in read if x.shape[axis] > 1)

    # The axis along which most data changes goes outermost, so that the inner ones find it in the cache.
    order = sorted((axis for axis in range(rank) if batch[axis] > 1), key=traffic, reverse=True)
    size = max(n for n in range(1, traversal.turns + 1) if batch[order[-1]] % n == 0) if order else 1
    with whole.items(code, math.prod(batch) // size) as item:
        first = _position(code, batch, order, code.mul(item, I64(size)))

        @contextlib.contextmanager
        def group() -> Iterator[tuple[Any, Any, Buffer]]:
            with code.loop(size) as member:
                position = [code.plus(i, member) if order[-1:] == [axis] else i for axis, i in enumerate(first)]
                own = code.row(Buffer(whole.scratch.pointer, I32, (GROUP, aligned(scratch))), member)
                yield _pick(code, whole.operands, position), _pick(code, whole.results, position), own

        yield group


def _position(code: Code, batch: tuple[int, ...], order: Sequence[int], number: Value) -> list[Value]:
    """The index along each axis of an example, where examples are numbered along these axes, the last one fastest."""
    position: list[Value] = [0] * len(batch)
    for axis in reversed(order):
        position[axis], number = code.urem(number, I64(batch[axis])), code.udiv(number, I64(batch[axis]))
    return position


def _pick(code: Code, tree: Tree, position: Sequence[Value]) -> Tree:
    return jax.tree.map(lambda x: code.row(x, *position), tree, is_leaf=is_buffer)


Signature = tuple[tuple[tuple[int, ...], str], ...]  # the shapes and types of arrays

API_VERSION = (0, 3)
METADATA_EXTENSION, INTERNAL_ERROR = 1, 13
STRUCTS: dict[str, Any] = {}  # the leading fields of XLA_FFI_NAME in xla/ffi/api/c_api.h


def _struct(name: str, **fields: Any) -> Any:
    STRUCTS[name] = type(name, (ctypes.Structure,), {"_fields_": [("struct_size", c_size_t), *fields.items()]})
    return STRUCTS[name]


Extension = _struct("Extension_Base", type=c_int, next=c_void_p)
Version = _struct("Api_Version", extension_start=c_void_p, major_version=c_int, minor_version=c_int)
Metadata = _struct("Metadata", api_version=Version, traits=c_uint32)
Tensor = _struct("Buffer", extension_start=c_void_p, dtype=c_int, data=c_void_p, rank=c_int64, dims=c_void_p)
Args = _struct("Args", extension_start=c_void_p, size=c_int64, types=c_void_p, args=c_void_p)
Rets = _struct("Rets", extension_start=c_void_p, size=c_int64, types=c_void_p, rets=c_void_p)
Frame = _struct("CallFrame", extension_start=c_void_p, api=c_void_p, ctx=c_void_p, stage=c_int, args=Args, rets=Rets)
Api = _struct("Api", extension_start=c_void_p, api_version=Version, internal_api=c_void_p)  # then Error_Create
NewError = _struct("Error_Create_Args", extension_start=c_void_p, message=c_void_p, errc=c_int)


def installed_header() -> str:
    """Without comments, and with the one struct that later versions renamed under its older name."""
    path = Path(jax.ffi.include_dir()) / "xla/ffi/api/c_api.h"
    text = re.sub(r"//.*", "", path.read_text()) if path.exists() else ""
    return re.sub(r"\bXLA_FFI_InternalExtension\b", "XLA_FFI_Extension_Base", text)


@functools.cache
def check_abi() -> None:
    """Raises Unsupported unless the installed header starts each struct with the fields declared above."""
    header = installed_header()
    if f"#define XLA_FFI_API_MAJOR {API_VERSION[0]}\n" not in header:
        raise Unsupported(f"JAX {jax.__version__} has an unknown foreign function interface")
    for name, struct in STRUCTS.items():
        body = re.search(rf"struct XLA_FFI_{name} {{(.*?)}}", header, re.DOTALL)
        ours = [field for field, _ in struct._fields_]
        if not body or re.findall(r"(\w+);", body[1])[: len(ours)] != ours:
            raise Unsupported(f"JAX {jax.__version__} has an unknown layout of XLA_FFI_{name}")


Emitter = Callable[[Code, Any, Any], None]  # takes the code, `static`, and a Group or a Whole


@dataclass(frozen=True)
class Kernel:
    """A function of one example. The call loops it over `batch`, and never copies an operand that examples share."""

    emit: Emitter
    static: Hashable
    operands: PyTreeDef
    results: PyTreeDef
    outputs: Signature  # the shape and type of each result, for one example
    updated: int  # this many leading operands are updated in place, as the leading results
    scratch: int  # 4-byte words for each example
    traversal: Traversal
    batch: tuple[int, ...] = ()
    grouped: bool = True  # or else `emit` gets the Whole, and walks the batch itself
    helped: bool = False  # whether other cores may take some of its items: see `helping.py`
    pure: bool = True  # or else XLA may neither merge two calls nor move one out of a loop


def call(
    emit: Emitter,
    static: Hashable,
    operands: Any,
    results: Any,
    *,
    scratch: int,
    updated: int = 0,
    grouped: bool = True,
    helped: bool = False,
    pure: bool = True,
    traversal: Traversal = Traversal(),  # noqa: B008 (it is immutable)
) -> Any:
    """Runs `emit`'s code on a tree of arrays. `results` is a tree of `ShapeDtypeStruct`s or arrays."""
    check_abi()
    (arrays, operand_tree), (likes, result_tree) = jax.tree.flatten(operands), jax.tree.flatten(results)
    outputs = tuple((like.shape, like.dtype.name) for like in likes)
    kernel = Kernel(
        emit, static, operand_tree, result_tree, outputs, updated, scratch, traversal, (), grouped, helped, pure
    )
    return jax.tree.unflatten(result_tree, _primitive.bind(*arrays, kernel=kernel)[:-1])


def _shapes(*operands: Any, kernel: Kernel) -> list[Any]:
    results = [jax.core.ShapedArray(kernel.batch + shape, jnp.dtype(dtype)) for shape, dtype in kernel.outputs]
    return [*results, jax.core.ShapedArray((GROUP if kernel.grouped else 1, aligned(kernel.scratch)), jnp.int32)]


def _batch(operands: Sequence[Any], axes: Sequence[int | None], *, kernel: Kernel) -> tuple[Any, Any]:
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    moved = [x[None] if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(operands, axes, strict=True)]
    moved[: kernel.updated] = [jnp.broadcast_to(x, (size, *x.shape[1:])) for x in moved[: kernel.updated]]
    results = _primitive.bind(*moved, kernel=replace(kernel, batch=(size, *kernel.batch)))
    return results, [0] * len(kernel.outputs) + [None]


def _lower(context: Any, *operands: Any, kernel: Kernel) -> Any:
    """Compiles here, not while tracing: only now are all batch axes known, and they become constants."""
    name = _register(kernel, _signature(context.avals_in))
    aliases = {i: i for i in range(kernel.updated)}
    return jax.ffi.ffi_lowering(name, operand_output_aliases=aliases, has_side_effect=not kernel.pure)(
        context, *operands
    )


def _meaning(equation: JaxprEqn) -> tuple[str, int]:
    kernel = equation.params["kernel"]
    return _register(kernel, _signature([x.aval for x in equation.invars])), kernel.updated


def _signature(avals: Sequence[Any]) -> Signature:
    return tuple((aval.shape, aval.dtype.name) for aval in avals)


_primitive = Primitive("events")
_primitive.multiple_results = True
_primitive.def_impl(jax.jit(lambda *x, kernel: _primitive.bind(*x, kernel=kernel), static_argnames="kernel"))
_primitive.def_abstract_eval(_shapes)
batching.primitive_batchers[_primitive] = _batch
mlir.register_lowering(_primitive, _lower, platform="cpu")
traces.MEANINGS[_primitive] = _meaning

_engines: dict[str, llvm.ExecutionEngine] = {}  # XLA keeps the function pointers for good, so their code must stay
_sources: dict[str, str] = {}  # of the kernels that are not compiled yet


def _register(kernel: Kernel, signature: Signature) -> str:
    """Has a kernel compiled for these operands, and gives the name under which XLA will know it."""
    name = _generate(kernel, signature)
    if name not in _engines:
        traces.before_compiling(functools.partial(_load, name))
    return name


@functools.cache
def _generate(kernel: Kernel, signature: Signature) -> str:
    source = str(_module(kernel, signature))
    name = "neuroevo_events_" + hashlib.sha256(source.encode()).hexdigest()[:24]
    if name not in _engines:
        _sources[name] = source
    return name


def _load(name: str) -> None:
    with LLVM_LOCK:
        if name not in _engines:
            engine = _compile(_sources[name])
            handler = jax.ffi.pycapsule(engine.get_function_address("handler"))
            jax.ffi.register_ffi_target(name, handler, platform="cpu")
            _engines[name] = engine
            del _sources[name]


def _compile(source: str) -> llvm.ExecutionEngine:
    """Loads the source's machine code, from the cache if it is there."""
    cpu, features, *_ = machine()
    target = llvm.Target.from_default_triple().create_target_machine(cpu=cpu, features=features, opt=2, jit=True)
    inputs = source, llvm.get_process_triple(), cpu, features, llvm.llvm_version_info, VERSION
    name = f"kernel-{hashlib.sha256(repr(inputs).encode()).hexdigest()}"
    code = cache.fetch(name, lambda: target.emit_object(_optimised(source, target)))
    helping.link()
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine


def _optimised(source: str, target: llvm.TargetMachine) -> llvm.ModuleRef:
    module = llvm.parse_assembly(source)
    module.triple, module.data_layout = llvm.get_process_triple(), str(target.target_data)
    tuning = llvm.create_pipeline_tuning_options(speed_level=1)
    tuning.loop_vectorization = tuning.slp_vectorization = False  # the code is vectors already
    tuning.loop_unrolling = False  # a list is short, and each remainder loop is one more mispredicted branch
    passes = llvm.create_pass_builder(target, tuning)
    passes.getModulePassManager().run(module, passes)
    return module


def _module(kernel: Kernel, signature: Signature) -> ir.Module:
    module = ir.Module()
    handler = ir.Function(module, ir.FunctionType(POINTER, [POINTER]), "handler")
    code, frame = Code(handler.append_basic_block()), handler.args[0]
    body = handler.append_basic_block()
    code.branch(body)
    code.position_at_end(body)

    def at(pointer: Value, offset: int) -> Value:
        return code.gep(pointer, [I64(offset)], source_etype=I8)

    def get(pointer: Value, offset: int, kind: Any = POINTER) -> Value:
        return code.load(at(pointer, offset), typ=kind)

    # At registration XLA calls once to ask for our version.
    extension = get(frame, Frame.extension_start.offset)
    with code.if_then(code.icmp_unsigned("!=", extension, POINTER(None)), likely=False):
        asks = code.icmp_signed("==", get(extension, Extension.type.offset, I32), I32(METADATA_EXTENSION))
        with code.if_then(asks):
            metadata = get(extension, ctypes.sizeof(Extension))
            version = at(metadata, Metadata.api_version.offset)
            code.store(I64(ctypes.sizeof(Version)), version)
            code.store(I32(API_VERSION[0]), at(version, Version.major_version.offset))
            code.store(I32(API_VERSION[1]), at(version, Version.minor_version.offset))
            code.store(I32(0), at(metadata, Metadata.traits.offset))
            code.ret(POINTER(None))
    with code.if_then(code.icmp_unsigned("<", get(frame, 0, I64), I64(ctypes.sizeof(Frame))), likely=False):
        text = bytearray(b"unknown XLA call frame: use --backend xla\0")
        message = code.variable(ir.ArrayType(I8, len(text))(text))
        fields = [I64(ctypes.sizeof(NewError)), POINTER(None), POINTER(None), I32(INTERNAL_ERROR)]
        error = code.variable(ir.Constant.literal_struct(fields))
        code.store(message, code.gep(error, [I32(0), I32(2)]))
        create = ir.FunctionType(POINTER, [error.type]).as_pointer()
        code.ret(code.call(get(get(frame, Frame.api.offset), ctypes.sizeof(Api), create), [error]))

    work = _work(module, kernel, signature)
    scratch = _array(code, frame, Frame.rets.offset + Rets.rets.offset, len(kernel.outputs))
    if kernel.helped:
        helping.emit(code, frame, lambda frame, counter: code.call(work, [frame, counter, scratch]))
    else:
        code.call(work, [frame, I64.as_pointer()(None), scratch])
    code.ret(POINTER(None))
    return module


def _array(code: Code, frame: Value, table: int, i: int) -> Value:
    """The address of a call's operand or result. `table` is where its frame points to their list."""
    for offset in (table, i * ctypes.sizeof(c_void_p), Tensor.data.offset):
        frame = code.load(code.gep(frame, [I64(offset)], source_etype=I8), typ=POINTER)
    return frame


def _work(module: ir.Module, kernel: Kernel, signature: Signature) -> ir.Function:
    """The kernel itself, as a function of a call's frame, its counter, and scratch memory."""
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [POINTER, I64.as_pointer(), POINTER]), "work")
    function.linkage = "internal"
    function.attributes.add("noinline")
    code, (frame, counter, scratch) = Code(function.append_basic_block()), function.args
    function.attributes.alignstack = 64  # or else a vector that is spilled may lie across two cache lines
    scratch.add_attribute("noalias")
    body = function.append_basic_block()
    code.branch(body)
    code.position_at_end(body)

    def tree(structure: PyTreeDef, table: int, described: Sequence[tuple[tuple[int, ...], str]]) -> Tree:
        arrays = [
            Buffer(_array(code, frame, table, i), ELEMENTS[kind], shape) for i, (shape, kind) in enumerate(described)
        ]
        return jax.tree.unflatten(structure, arrays)

    operands = tree(kernel.operands, Frame.args.offset + Args.args.offset, signature)
    outputs = [(kernel.batch + shape, kind) for shape, kind in kernel.outputs]
    results = tree(kernel.results, Frame.rets.offset + Rets.rets.offset, outputs)
    whole = Whole(kernel.batch, operands, results, Buffer(scratch, I32, ()), counter if kernel.helped else None)
    if kernel.grouped:
        with groups(code, whole, kernel.traversal, kernel.scratch) as group:
            kernel.emit(code, kernel.static, group)
    else:
        kernel.emit(code, kernel.static, whole)
    code.ret_void()
    return function


class Batch:
    """The episodes of a call in one order, in which those with the same weights follow each other."""

    def __init__(self, code: Code, whole: Whole, weights: Tree) -> None:
        self.code, self.shape = code, whole.batch
        axes = [axis for axis, size in enumerate(self.shape) if size > 1]
        varying = [axis for axis in axes if any(x.shape[axis] > 1 for x in leaves(weights))]
        self.order = varying + [axis for axis in axes if axis not in varying]
        self.size = math.prod(self.shape)
        self.sharing = self.size // math.prod(self.shape[axis] for axis in varying)  # episodes of one candidate

    def pick(self, tree: Tree, episode: Value) -> Tree:
        """That episode's part of each buffer."""
        return _pick(self.code, tree, _position(self.code, self.shape, self.order, episode))


@functools.cache
def check_installation() -> None:
    """Compiles, registers and calls a small kernel: only that shows whether jaxlib and the system accept our code."""
    check_abi()
    given = np.array([1, 2, 4], np.float32)
    try:
        with outside_transforms():
            result = np.asarray(call(_emit_copy, None, given, given, scratch=1, grouped=False))
    except (RuntimeError, OSError) as error:
        reason = str(error).partition("\n")[0][:200]
        raise Unsupported(f"JAX {jax.__version__} does not take its native code ({reason})") from error
    if not np.array_equal(result, given):
        raise Unsupported(f"its native code gives wrong results under JAX {jax.__version__}")


def _emit_copy(code: Code, static: None, whole: Whole) -> None:
    copy(code, whole.operands, whole.results, whole.results.shape[0])


class _Addresses(NamedTuple):
    function: int
    sent: int
    answers: tuple[int, ...]


class HostCall:
    """A call from compiled code to Python. It fills `sent`, calls `function()`, and gives what `answer` then holds.

    It costs a few microseconds. JAX's own callbacks cost several times that, and slow down the launch of their program.

    `sent` is a float32 vector, and `answer` a pytree of contiguous float32 arrays. `function` must not raise. This
    object must live as long as any program that it was traced into.
    """

    def __init__(self, function: Callable[[], None], sent: np.ndarray, answer: Any) -> None:
        self._function, self._sent, self._answer = ctypes.CFUNCTYPE(None)(function), sent, answer

    def __call__(self, sent: Array, after: Array) -> Any:
        """XLA takes the call for a pure function. So in a loop `after`, which is not read, must be of its carry."""
        function = ctypes.cast(self._function, ctypes.c_void_p).value or 0
        answers = tuple(leaf.ctypes.data for leaf in jax.tree.leaves(self._answer))
        addresses = _Addresses(function, self._sent.ctypes.data, answers)
        return call(_emit_host_call, addresses, (sent, after), self._answer, scratch=1, grouped=False)


def _emit_host_call(code: Code, addresses: _Addresses, whole: Whole) -> None:
    def at(address: int, like: Buffer) -> Buffer:
        return Buffer(code.inttoptr(I64(address), POINTER), F32, like.shape)

    sent = whole.operands[0]
    copy(code, sent, at(addresses.sent, sent), math.prod(sent.shape))
    code.call(code.inttoptr(I64(addresses.function), ir.FunctionType(ir.VoidType(), []).as_pointer()), [])
    for address, answer in zip(addresses.answers, leaves(whole.results), strict=True):
        copy(code, at(address, answer), answer, math.prod(answer.shape))
