"""One program's view of an array, which hides the part of a block that lies past the array's end."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl


class Axis(NamedTuple):
    size: int
    block: int
    split: str = ""  # the grid axis that steps through the blocks, if there is one


ONE = Axis(1, 1)


class Memory(NamedTuple):
    """How a platform reaches a block that is only partly inside its array."""

    load: Callable[[Any, tuple[Any, ...], Array], Array]  # (ref, index, mask): zero where the mask is false
    store: Callable[[Any, tuple[Any, ...], Array, Array], None]  # (ref, index, value, mask)
    barrier: Callable[[], None] = lambda: None  # orders the reads and writes of a program's threads


@dataclass(frozen=True)
class Window:
    """Values are 2-D, over the last two axes. Earlier axes take one index each."""

    ref: Any
    axes: tuple[Axis, ...]
    position: Mapping[str, Array]  # this program's index along each grid axis
    memory: Memory
    column: bool = False  # a matrix whose few columns are stored as rows
    flipped: bool = False  # stored with its last two axes swapped; it is used whole and unmasked
    offset: Any = 0  # where a panel starts along the last axis

    def read(self, *lead: Any, down: Any = None, across: Any = None) -> Array:
        """The block, or the tile of it that the `pl.ds` slices `down` and `across` select."""
        if self.flipped:
            return self.ref[lead].T
        index, mask = self._locate(lead, down, across)
        return self.ref[index] if mask is None else self.memory.load(self.ref, index, mask)

    def write(self, value: Array, *lead: Any, across: Any = None) -> None:
        index, mask = self._locate(lead, None, across)
        if self.flipped:
            self.ref[lead] = value.T
        elif mask is None:
            self.ref[index] = value
        else:
            self.memory.store(self.ref, index, value, mask)

    def inside(self) -> Array | None:
        """Where the block lies within the array; None if it does everywhere."""
        return self._locate((), None, None)[1]

    def panel(self, start: Array, width: int) -> "Window":
        """Narrows the last axis, if it counts the neurons that values go to."""
        if self.column or self.axes[-1].split != "neurons":
            return self
        return replace(self, axes=(*self.axes[:-1], Axis(self.axes[-1].size, width)), offset=start)

    @property
    def shape(self) -> tuple[int, int]:
        return self.axes[-2].block, self.axes[-1].block

    def _locate(self, lead: tuple[Any, ...], *given: Any) -> tuple[tuple[Any, ...], Array | None]:
        whole: Any = pl.ds(0, self.shape[0]), pl.ds(self.offset, self.shape[1])
        tiles = [everything if tile is None else tile for tile, everything in zip(given, whole, strict=True)]
        masks = []
        for side, (axis, tile) in enumerate(zip(self.axes[-2:], tiles, strict=True)):
            if axis.size % axis.block:
                start = tile.start + (self.position[axis.split] * axis.block if axis.split else 0)
                masks.append(jax.lax.broadcasted_iota(jnp.int32, [t.size for t in tiles], side) < axis.size - start)
        index = (*(jnp.int32(at) for at in lead), *tiles)  # the interpreter's masked load fails on a Python int
        return index, functools.reduce(jnp.logical_and, masks) if masks else None
