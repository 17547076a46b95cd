"""The GPU kernel, through Triton. Nothing else in the package depends on Triton.

A program keeps its block of the state in registers for the whole sequence. A matrix that fits stays on chip beside
it, and a larger one is read in tiles on every tick. Masks do the padding, so weights are never copied.
"""

import dataclasses
import importlib
from typing import Any, NamedTuple

import jax
from jax.experimental import pallas as pl

from neuroevo.kernels.layer import Inputs, Layer, Spec, State, Trace, Unsupported
from neuroevo.kernels.pallas import launch
from neuroevo.kernels.pallas.blocks import Blocks, Options, Shapes, measure, power_of_two
from neuroevo.kernels.pallas.windows import Memory

MATRIX_ROWS = 16  # the least that a matrix unit takes
MOST_OUTPUTS = 4096
TILE_BYTES = 16  # of shared memory for each weight of a tile: those in flight, and the parts of the one in use


class Card(NamedTuple):
    cores: int
    shared_kib: int


CARDS = {"A100": Card(108, 163), "H100": Card(132, 227), "H200": Card(132, 227), "B200": Card(148, 227)}
OTHER_CARD = Card(64, 99)  # no card that Triton supports has less shared memory


def choose(spec: Spec, shapes: Shapes, card: Card, options: Options, operands: Any) -> tuple[Blocks, int]:
    """The blocks, and the warps that work on each. The sizes here are the largest that keep values in registers."""
    everything, outputs = power_of_two(shapes.neurons), power_of_two(shapes.outputs)
    if outputs > MOST_OUTPUTS:
        raise Unsupported(f"a GPU block holds at most {MOST_OUTPUTS:,} outputs")
    matrix_unit = options.rows >= MATRIX_ROWS if options.rows else shapes.rows >= MATRIX_ROWS // 2 and outputs <= 256
    least = 16 if matrix_unit else 1
    if shapes.full:
        neurons = everything if everything <= (256 if matrix_unit else 1024) else (128 if matrix_unit else 512)
    else:
        neurons = 128 if shapes.inputs or shapes.outputs or matrix_unit else 32
    neurons = max(min(options.neurons or neurons, everything), least)
    panel = neurons if shapes.full and neurons < everything else 0
    width = max(neurons, outputs)

    if matrix_unit:
        rows = options.rows or _matrix_rows(shapes, card, neurons, width)
        warps = options.warps or _clip(rows * width // 256, 4, 8)
        depth = max(options.depth or 16, 16)
    else:
        rows = options.rows or min(power_of_two(shapes.rows), _clip(256 // width, 1, 4))
        work = rows * width * (everything if shapes.full else 16 if shapes.inputs or shapes.outputs else 1)
        warps = options.warps or _clip(work // 1024, 1, 8)
        depth = options.depth or _clip(1024 * warps // (rows * width), 1, 64)
    blocks = Blocks(rows, everything if panel else neurons, shapes.steps, matrix_unit, True, 0, depth, panel)

    if not matrix_unit:
        resident = 2048 * warps // rows  # in registers
    elif panel:
        resident = 0  # no matrix outlives its panel
    else:
        layer = launch.place(spec, shapes, blocks, *operands)[0][0]
        resident = _largest_resident(layer, rows, card.shared_kib * 1024 - TILE_BYTES * depth * width)
    return dataclasses.replace(blocks, resident=options.resident or resident), warps


def _largest_resident(layer: Any, rows: int, budget: int) -> int:
    """Fills shared memory with matrices, the smallest first. A float32 takes 6 bytes there, as three bfloat16."""
    sizes = []
    for placed in jax.tree.leaves((layer.input, layer.recurrent, layer.readout)):
        pre, post = (axis.block for axis in placed.axes)
        if pre > 1:  # its left operand passes through shared memory too
            sizes.append(
                (pre * max(post, rows), pre * (post * (6 if placed.array.dtype == "float32" else 2) + 2 * rows))
            )
    fitting = (limit for limit, _ in sizes if sum(cost for size, cost in sizes if size <= limit) <= budget)
    return max(fitting, default=0)


def _matrix_rows(shapes: Shapes, card: Card, neurons: int, width: int) -> int:
    """More rows share each weight that is read, but fewer make more programs, for cores that would be idle."""
    values = 4096 if shapes.full and neurons < shapes.neurons else 2048  # panels keep no state in registers
    rows = _clip(min(power_of_two(shapes.rows), values // width), MATRIX_ROWS, 64)
    others = shapes.candidates * (1 if shapes.full else pl.cdiv(shapes.neurons, neurons))
    while rows > MATRIX_ROWS and others * pl.cdiv(shapes.rows, rows) < card.cores * 3 // 4:
        rows //= 2
    return rows


def _clip(size: int, low: int, high: int) -> int:
    """`size`, rounded down to a power of two and brought between the bounds."""
    return min(max(power_of_two(size + 1) // 2, low), high)


def candidates(neurons: int, rows: int, full: bool) -> list[str]:
    everything, most = power_of_two(neurons), power_of_two(rows)
    few = [(r, n) for r in (1, 4) if r <= most <= 16 for n in ((128, 1024) if full else (4, 32, 128))]
    many = [(r, n) for r in (16, 32, 64) if most >= 4 and r <= max(most, 16) for n in (64, 128, 256) if r * n <= 8192]
    shapes = dict.fromkeys((r, min(n, everything)) for r, n in few + many)
    return [f"rows={r},neurons={n}{warps}" for r, n in shapes for warps in ([",warps=4", ",warps=8"] if full else [""])]


def run(
    spec: Spec, options: Options, device_kind: str, interpret: Any, layer: Layer, state: State, inputs: Inputs
) -> tuple[State, Trace]:
    try:
        triton = importlib.import_module("jax.experimental.pallas.triton")
    except ImportError as error:
        raise Unsupported("this version of JAX has no Triton") from error
    shapes = measure(spec, layer, state, inputs)
    card = next((card for name, card in CARDS.items() if name in device_kind), OTHER_CARD)
    blocks, warps = choose(spec, shapes, card, options, (layer, state, inputs))

    def load(ref: Any, index: tuple[Any, ...], mask: Any) -> Any:
        if not isinstance(interpret, bool):
            raise Unsupported("the checking interpreter has no masks, so every size must fill its block")
        return triton.load(ref.at[index], mask=mask, other=0)

    memory = Memory(load, lambda ref, index, value, mask: triton.store(ref.at[index], value, mask=mask))
    settings = {"interpret": interpret}
    if not interpret:
        memory = memory._replace(barrier=triton.debug_barrier)
        settings = {"compiler_params": triton.CompilerParams(num_warps=warps, num_stages=options.stages or 3)}
    placed = launch.place(spec, shapes, blocks, layer, state, inputs)
    return launch.launch(spec, shapes, blocks, memory, placed, **settings)
