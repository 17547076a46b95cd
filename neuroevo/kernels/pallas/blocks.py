"""Block shapes: what a rule is told and decides, the options that override it, and a window on one block."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from neuroevo.base.errors import UsageError, check_choice
from neuroevo.kernels import episode
from neuroevo.kernels.layer import Inputs, Layer, LowRank, Quantised, Spec, State
from neuroevo.kernels.pallas.batching import PerRow, batch_shape

CHOICES = {"kernel": ("mosaic", "triton"), "interpret": ("gpu", "tpu", "gpu-checked", "tpu-checked")}


class Options(NamedTuple):
    """None leaves the choice to the rule. The block shapes are for TPUs and Triton, and each ignores the other's."""

    kernel: str | None = None  # which of the two GPU kernels
    rows: int | None = None  # examples or episodes in a block
    neurons: int | None = None  # neurons updated at a time; a TPU takes all of a fully recurrent layer
    depth: int | None = None  # Triton: rows in one tile of a matrix that is not held on chip
    resident: int | None = None  # Triton: the most weights of one matrix to hold on chip
    warps: int | None = None  # Triton
    stages: int | None = None  # Triton: tiles in flight
    steps: int | None = None  # TPU: steps in a chunk of time
    interpret: str | None = None  # interpret Triton's kernel or the TPU's, whatever the device


def parse(text: str) -> Options:
    values: dict[str, Any] = {}
    for item in filter(None, map(str.strip, text.split(","))):
        name, _, value = map(str.strip, item.partition("="))
        check_choice("pallas option", name, Options._fields)
        if name in values:
            raise UsageError(f"the pallas option {name} is given twice.")
        if name in CHOICES:
            check_choice("pallas interpreter" if name == "interpret" else "pallas kernel", value, CHOICES[name])
            values[name] = value
            continue
        number = int(value) if value.isdecimal() and len(value) < 10 else 0
        any_count, most = name in ("resident", "stages", "steps"), 32 if name in ("warps", "stages") else 2**24
        if not 1 <= number <= most or not (any_count or number == power_of_two(number)):
            kind = "a whole number" if any_count else "a power of two"
            raise UsageError(f"the pallas option {name} must be {kind} from 1 to {most:,}, but is {value!r}.")
        values[name] = number
    return Options(**values)


def power_of_two(size: int) -> int:
    """The least that is no smaller than `size`."""
    return 1 << max(size - 1, 0).bit_length()


@dataclass(frozen=True)
class Shapes:
    """The sizes of one call. `inputs` and `outputs` are 0 without x and without a readout."""

    grid: tuple[int, ...]
    rows: int
    steps: int
    held: int
    ticks: int
    inputs: int
    neurons: int
    outputs: int
    full: bool  # whether the recurrence is a matrix
    integer: bool  # whether that matrix is of whole numbers
    joined: bool  # whether one program must own every neuron: for that matrix, or to round a readout's sum only once

    @property
    def candidates(self) -> int:
        return math.prod(self.grid)


def measure(spec: Spec, layer: Layer, state: State, inputs: Inputs) -> Shapes:
    """Reads the sizes of folded arrays."""
    steps, held = jax.tree.leaves((inputs.x, inputs.drive))[0].shape[-4:-2]
    grid = batch_shape(layer, state.counts.ndim - 2)
    return _shapes(layer, state, grid, steps, held, spec.ticks, 0 if inputs.x is None else inputs.x.shape[-1])


def measure_episodes(spec: episode.Spec, layers: tuple[Layer, ...], state: episode.State) -> list[Shapes]:
    """The sizes of one step of each layer."""
    grid = batch_shape(layers, state.world.ndim - 2)
    fed = [spec.x.shape, *((spec.ticks, size) for size in spec.sizes[:-1])]
    return [
        _shapes(layer, before, grid, 1, held, spec.ticks, inputs)
        for layer, before, (held, inputs) in zip(layers, state.layers, fed, strict=True)
    ]


def _shapes(
    layer: Layer, state: State, grid: tuple[int, ...], steps: int, held: int, ticks: int, inputs: int
) -> Shapes:
    recurrent: Any = layer.recurrent.base if isinstance(layer.recurrent, LowRank) else layer.recurrent
    full = recurrent is not None and not isinstance(recurrent, PerRow) and len(recurrent.shape) == len(grid) + 2
    return Shapes(
        grid=grid,
        rows=state.counts.shape[-2],
        steps=steps,
        held=held,
        ticks=ticks,
        inputs=inputs,
        neurons=state.counts.shape[-1],
        outputs=0 if state.readout is None else state.readout.shape[-1],
        full=full,
        integer=isinstance(recurrent, Quantised),
        joined=full or (layer.readout is not None and isinstance(layer.readout.weight, Quantised)),
    )


@dataclass(frozen=True)
class Blocks:
    """What one program of the grid works on. A block may reach past the end of its array."""

    rows: int
    neurons: int
    steps: int
    matrix_unit: bool = True  # or else multiply and sum
    pad: bool = False  # whether every side of a value must be a power of two
    resident: float = math.inf
    depth: int = 0
    panel: int = 0  # if set, the state stays in memory, and this many neurons are updated at a time
    flip_below: int = 0  # a sequence that is narrower than this is stored with its rows last

    def side(self, size: int) -> int:
        """The block of an axis that is not split over the grid."""
        if not self.pad or size == 1:
            return size
        return max(power_of_two(size), 16 if self.matrix_unit else 1)  # narrower dots have gone wrong on GPUs

    def streams(self, pre: int, post: int) -> bool:
        """Whether a matrix with this block is read a tile at a time on every use, rather than held on chip."""
        return pre > self.depth and pre * max(post, self.rows) > self.resident


def for_layer(blocks: Blocks, shapes: Shapes) -> Blocks:
    """The blocks of one layer of an episode, whose program holds all neurons of all layers."""
    return replace(blocks, neurons=blocks.side(shapes.neurons))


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
