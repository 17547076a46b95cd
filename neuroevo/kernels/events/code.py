"""A thin layer over llvmlite's builder: loops, portable vectors, arrays, and scratch memory cut into named arrays."""

import contextlib
import functools
import hashlib
import math
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import llvmlite.binding as llvm
from llvmlite import ir

Value = Any  # an LLVM value; a Python int serves wherever an index is meant

BIT, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F32, POINTER = ir.FloatType(), ir.PointerType()
ELEMENTS = {"float32": F32, "bfloat16": I16, "int32": I32, "bool": I8, "int8": I8, "uint16": I16}
LLVM_LOCK = threading.RLock()  # LLVM's state is global, so one thread at a time may use `llvmlite.binding`


class Machine(NamedTuple):
    cpu: str
    features: str
    lanes: int  # floats in a vector register
    accumulators: int  # vector registers that a row sum may fill
    compresses: bool  # whether one instruction moves a vector's chosen entries to its front


def machine() -> Machine:
    """The processor that code is written for."""
    return _host()


@functools.cache
def _host() -> Machine:
    with LLVM_LOCK:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        cpu = llvm.get_host_cpu_name()
        try:
            features = llvm.get_host_cpu_features().flatten()
        except RuntimeError:  # some Arm systems name their CPU alone
            features = ""
    has = features.split(",")
    registers = (16, 24) if "+avx512f" in has else (8, 12) if "+avx" in has else (4, 12 if "+sse2" in has else 24)
    return Machine(cpu, features, *registers, "+avx512f" in has)


class Buffer(NamedTuple):
    """A row-major array in memory."""

    pointer: Value
    element: Any
    shape: tuple[int, ...]


def index(value: Value) -> Value:
    return I64(value) if isinstance(value, int) else value


def aligned(words: int) -> int:
    """Rounded up to whole cache lines."""
    return -(-words // 16) * 16


def constant(value: float, width: int, element: Any = F32) -> Value:
    return ir.VectorType(element, width)([value] * width)


class Code(ir.IRBuilder):
    def plus(self, a: Value, b: Value) -> Value:
        return a + b if isinstance(a, int) and isinstance(b, int) else self.add(index(a), index(b))

    def variable(self, value: Value) -> Value:
        """A stack slot that holds `value`. LLVM turns it into a register."""
        with self.goto_entry_block():
            slot = self.alloca(value.type)
        self.store(value, slot)
        return slot

    def table(self, content: bytes, align: int) -> Value:
        """A pointer to constant bytes. The module holds equal ones once."""
        name = f"table_{align}_{hashlib.sha256(content).hexdigest()[:16]}"
        if name not in self.module.globals:
            stored = ir.GlobalVariable(self.module, ir.ArrayType(I8, len(content)), name)
            stored.initializer = stored.value_type(bytearray(content))
            stored.global_constant, stored.linkage, stored.align = True, "private", align
        return self.module.globals[name]

    @contextlib.contextmanager
    def loop(self, stop: Value, start: Value = 0, step: int = 1) -> Iterator[Value]:
        counter = self.variable(index(start))
        head, body, end = (self.append_basic_block() for _ in range(3))
        self.branch(head)
        self.position_at_end(head)
        value = self.load(counter)
        self.cbranch(self.icmp_signed("<", value, index(stop)), body, end)
        self.position_at_end(body)
        yield value
        self.store(self.add(value, I64(step), flags=["nsw"]), counter)
        self.branch(head)
        self.position_at_end(end)

    def blocks(self, size: int, block: int, body: Callable[[Value, int], None]) -> None:
        """Calls `body(offset, width)` to cover `size` entries: a loop over whole blocks, then the rest."""
        whole = size // block * block
        if whole:
            with self.loop(whole, step=block) as offset:
                body(offset, block)
        if size > whole:
            body(whole, size - whole)

    def vectors(self, start: Value, size: int, lanes: int | None = None) -> list[tuple[Value, int]]:
        """The offsets and widths of the vectors that cover `size` entries. The last may be short, never padded."""
        lanes = lanes or machine().lanes
        return [(self.plus(start, offset), min(lanes, size - offset)) for offset in range(0, size, lanes)]

    def address(self, buffer: Buffer, offset: Value) -> Value:
        return self.gep(buffer.pointer, [index(offset)], inbounds=True, source_etype=buffer.element)

    def row(self, buffer: Buffer, *indices: Value) -> Buffer:
        """`buffer[indices]`. An axis of size 1 broadcasts."""
        for i in indices:
            size, *rest = buffer.shape
            pointer = buffer.pointer if size == 1 else self.address(buffer, self.mul(index(i), I64(math.prod(rest))))
            buffer = Buffer(pointer, buffer.element, tuple(rest))
        return buffer

    def scalar(self, buffer: Buffer, offset: Value = 0) -> Value:
        return self.load(self.address(buffer, offset), typ=buffer.element)

    def read(self, buffer: Buffer, offset: Value, width: int) -> Value:
        """A vector from memory, with bfloat16 widened to float32."""
        value = self.load(self.address(buffer, offset), typ=ir.VectorType(buffer.element, width), align=1)
        if buffer.element is I16:
            bits = self.shl(self.zext(value, ir.VectorType(I32, width)), constant(16, width, I32))
            return self.bitcast(bits, ir.VectorType(F32, width))
        return value

    def write(self, buffer: Buffer, offset: Value, value: Value) -> None:
        self.store(value, self.address(buffer, offset), align=1)

    def clear(self, buffer: Buffer) -> None:
        self.blocks(
            math.prod(buffer.shape), machine().lanes, lambda at, width: self.write(buffer, at, constant(0, width))
        )

    def splat(self, value: Value, width: int) -> Value:
        first = self.insert_element(ir.VectorType(value.type, 1)(ir.Undefined), value, I32(0))
        return self.shuffle_vector(first, first, constant(0, width, I32))

    def part(self, vector: Value, start: int, width: int) -> Value:
        """`vector[start : start + width]`."""
        return self.shuffle_vector(vector, vector, ir.VectorType(I32, width)(list(range(start, start + width))))

    def intrinsic(self, name: str, *arguments: Value) -> Value:
        """Calls `llvm.NAME`, overloaded on the type of its first argument, which is also its result's."""
        kind = arguments[0].type
        full = f"llvm.{name}." + (
            f"v{kind.count}{kind.element.intrinsic_name}" if isinstance(kind, ir.VectorType) else str(kind)
        )
        signature = ir.FunctionType(kind, [argument.type for argument in arguments])
        return self.call(self.module.globals.get(full) or ir.Function(self.module, signature, full), arguments)

    def multiply_add(self, a: Value, b: Value, c: Value) -> Value:
        return self.intrinsic("fmuladd", a, b, c)

    def mask(self, flags: Sequence[Value]) -> Value:
        """Packs vectors of bits, 64 in all at most, into one word, the first flag lowest."""
        word, shift = I64(0), 0
        for vector in flags:
            bits = self.zext(self.bitcast(vector, ir.IntType(vector.type.count)), I64)
            word, shift = self.or_(word, self.shl(bits, I64(shift))), shift + vector.type.count
        return word


SLACK = aligned(1)

Layout = Mapping[Hashable, tuple[int, ...]]  # the shape of each array in a block of memory, in 4-byte words
Block = dict[Hashable, Buffer]
Tree = Any  # with a Buffer in place of each array


def words(layout: Layout) -> int:
    return sum(aligned(math.prod(shape)) for shape in layout.values())


def carve(code: Code, memory: Buffer, layout: Layout, block: Value = 0) -> Block:
    """The float arrays of one of several blocks that lie end to end."""
    start = code.row(Buffer(memory.pointer, F32, (0, words(layout))), block)
    buffers, offset = {}, 0
    for name, shape in layout.items():
        buffers[name] = Buffer(code.address(start, offset), F32, shape)
        offset += aligned(math.prod(shape))
    return buffers


def on_cache_line(code: Code, memory: Buffer) -> Buffer:
    """The memory from its first whole cache line on, which skips fewer than SLACK words. XLA promises no such start."""
    gap = code.and_(code.neg(code.ptrtoint(memory.pointer, I64)), I64(4 * SLACK - 1))
    return Buffer(code.address(typed(memory, I8), gap), F32, ())


def typed(buffer: Buffer, element: ir.Type) -> Buffer:
    return buffer._replace(element=element)


def copy(code: Code, source: Buffer, target: Buffer, size: int) -> None:
    code.blocks(size, machine().lanes, lambda at, width: code.write(target, at, code.read(source, at, width)))


def leaves(tree: Tree) -> list[Buffer]:
    return jax.tree.leaves(tree, is_leaf=is_buffer)


def is_buffer(node: object) -> bool:
    return isinstance(node, Buffer)


@contextlib.contextmanager
def repeat(code: Code, count: int) -> Iterator[Value]:
    """A loop, unless it would run once."""
    with code.loop(count) if count != 1 else contextlib.nullcontext(0) as i:
        yield i


@contextlib.contextmanager
def each_bit(code: Code, mask: Value) -> Iterator[Value]:
    """A loop over the positions of the set bits of an int64, which has at least one."""
    remaining = code.variable(mask)
    body, end = code.append_basic_block(), code.append_basic_block()
    code.branch(body)
    code.position_at_end(body)
    bits = code.load(remaining)
    yield code.intrinsic("cttz", bits, BIT(1))
    bits = code.and_(bits, code.sub(bits, I64(1)))
    code.store(bits, remaining)
    code.cbranch(code.icmp_unsigned("!=", bits, I64(0)), body, end)
    code.position_at_end(end)
