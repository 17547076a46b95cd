"""Block shapes: what a rule is told, what it decides, and the options that override it."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax

from neuroevo.base.errors import UsageError, check_choice
from neuroevo.kernels import episode
from neuroevo.kernels.layer import Inputs, Layer, LowRank, Quantised, Spec, State
from neuroevo.kernels.pallas.batching import batch_shape
from neuroevo.kernels.pallas.sharing import PerRow

INTERPRETERS = ("gpu", "tpu", "gpu-checked", "tpu-checked")


class Options(NamedTuple):
    """None leaves the choice to the rule. Each kernel ignores the other's options."""

    rows: int | None = None  # examples or episodes in a block
    neurons: int | None = None  # neurons updated at a time; a TPU takes all of a fully recurrent layer
    depth: int | None = None  # GPU: rows in one tile of a matrix that is not held on chip
    resident: int | None = None  # GPU: the most weights of one matrix to hold on chip
    warps: int | None = None  # GPU
    stages: int | None = None  # GPU: tiles in flight
    steps: int | None = None  # TPU: steps in a chunk of time
    interpret: str | None = None  # one of INTERPRETERS: interpret that kernel, whatever the device


def parse(text: str) -> Options:
    values: dict[str, Any] = {}
    for item in filter(None, map(str.strip, text.split(","))):
        name, _, value = map(str.strip, item.partition("="))
        check_choice("pallas option", name, Options._fields)
        if name in values:
            raise UsageError(f"the pallas option {name} is given twice.")
        if name == "interpret":
            check_choice("pallas interpreter", value, INTERPRETERS)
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
