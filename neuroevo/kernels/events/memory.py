"""A kernel's memory: blocks of scratch cut into named arrays, and trees that have a `Buffer` for each array."""

import math
from collections.abc import Hashable, Mapping
from typing import Any

import jax
from llvmlite import ir

from neuroevo.kernels.events.code import F32, I8, I64, Buffer, Code, Value, aligned, machine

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
