"""What the episode kernel's parts share: the lanes of a vector, loops over them, and the episode that each one has."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

import jax

from neuroevo.kernels.episode import Spec
from neuroevo.kernels.events import ffi
from neuroevo.kernels.events.code import BIT, I64, Buffer, Code, Value
from neuroevo.kernels.events.memory import Tree, is_buffer, leaves

Collect = Callable[[Value, Buffer], None]  # takes a lane and its readout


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


class Batch:
    """The episodes of a call in one order, in which those with the same weights follow each other."""

    def __init__(self, code: Code, whole: ffi.Whole, weights: Tree) -> None:
        self.code, self.shape = code, whole.batch
        axes = [axis for axis, size in enumerate(self.shape) if size > 1]
        varying = [axis for axis in axes if any(x.shape[axis] > 1 for x in leaves(weights))]
        self.order = varying + [axis for axis in axes if axis not in varying]
        self.size = math.prod(self.shape)
        self.sharing = self.size // math.prod(self.shape[axis] for axis in varying)  # episodes of one candidate

    def pick(self, tree: Tree, episode: Value) -> Tree:
        """That episode's part of each buffer."""
        code, position = self.code, {}
        for axis in reversed(self.order):
            position[axis] = code.urem(episode, I64(self.shape[axis]))
            episode = code.udiv(episode, I64(self.shape[axis]))
        indices = [position.get(axis, 0) for axis in range(len(self.shape))]
        return jax.tree.map(lambda x: code.row(x, *indices), tree, is_leaf=is_buffer)


class Lanes(NamedTuple):
    """What a network's code is given."""

    width: int  # the number of lanes
    batch: Batch
    layers: Tree  # of all episodes
    states: Tree
    episodes: Buffer  # [width] int64: the one that each lane has
    memory: Buffer  # the network's own


class Network(Protocol):
    """Emits the layers' part of the kernel. A mask has a bit for each lane."""

    def __init__(self, code: Code, spec: Spec, lanes: Lanes) -> None: ...

    @staticmethod
    def words(spec: Spec, layers: Tree, count: int) -> int:
        """The memory that it needs for this many lanes."""

    def enter(self, lane: Value, episode: Value, others: Value) -> None:
        """The lane takes up an episode. `others` is the mask of the other lanes that have one."""

    def leave(self, lane: Value, episode: Value) -> None:
        """The episode has ended, and its state has to be in the results."""

    def step(self, occupied: Value, x: Buffer, collect: Collect) -> None:
        """One step of each lane in the mask, from the floats x `[H * I, lanes]`."""
