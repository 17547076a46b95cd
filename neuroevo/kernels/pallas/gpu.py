"""The GPU kernel, through Triton. Nothing else in the package depends on Triton.

A program keeps its block of the state in registers for the whole sequence. A matrix that fits stays on chip beside
it, and a larger one is read in tiles on every tick. Masks do the padding, so weights are never copied.
"""

import importlib
from typing import Any, NamedTuple

from jax.experimental import pallas as pl

from neuroevo.kernels.layer import Inputs, Layer, Spec, State, Trace, Unsupported
from neuroevo.kernels.pallas import launch
from neuroevo.kernels.pallas.blocks import Blocks, Options, Shapes, measure, power_of_two
from neuroevo.kernels.pallas.windows import Memory

MATRIX_ROWS = 16  # the least that a matrix unit takes
WIDEST = 8192  # the most neurons or outputs that one program holds


class Card(NamedTuple):
    cores: int
    shared_kib: int


CARDS = {"A100": Card(108, 163), "H100": Card(132, 227), "H200": Card(132, 227), "B200": Card(148, 227)}
OTHER_CARD = Card(64, 99)  # no card that Triton supports has less shared memory


def choose(shapes: Shapes, device_kind: str, options: Options) -> tuple[Blocks, int]:
    """The blocks, and the warps that work on each."""
    card = next((card for name, card in CARDS.items() if name in device_kind), OTHER_CARD)
    neurons, outputs = power_of_two(shapes.neurons), power_of_two(shapes.outputs)
    if not shapes.full:
        neurons = min(neurons, options.neurons or 128)
    width = max(neurons, outputs)
    if width > WIDEST:
        raise Unsupported(f"a GPU block holds at most {WIDEST:,} fully recurrent neurons, or outputs")

    rows = options.rows or _rows(shapes, card, neurons, width)
    matrix_unit = rows >= MATRIX_ROWS
    if matrix_unit:
        neurons, width = max(neurons, 16), max(width, 16)
        warps = options.warps or _clip(rows * width // 256, 4, 8 if width <= 512 else 16)
        depth = max(options.depth or _clip(card.shared_kib * 64 // width, 16, 32), 16)
        resident = 32 * 32 * warps
    else:
        warps = options.warps or _clip(rows * width * (width if shapes.full else 16) // 1024, 1, 8)
        depth = options.depth or _clip(32 * 32 * warps // (rows * width), 1, 64)
        resident = 64 * 32 * warps // rows
    return Blocks(rows, neurons, shapes.steps, matrix_unit, True, options.resident or resident, depth), warps


def _rows(shapes: Shapes, card: Card, neurons: int, width: int) -> int:
    if shapes.rows < MATRIX_ROWS // 2 or width > 1024:
        return min(power_of_two(shapes.rows), _clip(256 // width, 1, 4))
    rows = _clip(min(power_of_two(shapes.rows), 4096 // width), MATRIX_ROWS, 64)
    others = shapes.candidates * pl.cdiv(shapes.neurons, neurons)
    while rows > MATRIX_ROWS and others * pl.cdiv(shapes.rows, rows) < card.cores * 3 // 4:
        rows //= 2
    return rows


def _clip(size: int, low: int, high: int) -> int:
    """`size`, rounded down to a power of two and brought between the bounds."""
    return min(max(power_of_two(size + 1) // 2, low), high)


def candidates(neurons: int, rows: int, full: bool) -> list[str]:
    width, most = power_of_two(neurons), power_of_two(rows)
    heights = [r for r in (1, 4) if r <= most and rows < 32]
    heights += [r for r in (16, 32, 64) if r <= max(most, 16) and rows >= 4]
    if full:
        fitting = [r for r in heights if r * width <= 16384] or [1]
        return [f"rows={r},warps={warps}" for r in fitting for warps in (4, 8, 16)]
    widths = sorted({min(width, n) for n in (4, 32, 128, 256)})
    return [f"rows={r},neurons={n}" for r in heights for n in widths if r < MATRIX_ROWS or n >= min(width, 16)]


def run(
    spec: Spec, options: Options, device_kind: str, interpret: Any, layer: Layer, state: State, inputs: Inputs
) -> tuple[State, Trace]:
    try:
        triton = importlib.import_module("jax.experimental.pallas.triton")
    except ImportError as error:
        raise Unsupported("this version of JAX has no Triton") from error
    shapes = measure(spec, layer, state, inputs)
    blocks, warps = choose(shapes, device_kind, options)
    memory = Memory(
        load=lambda ref, index, mask: triton.load(ref.at[index], mask=mask, other=0),
        store=lambda ref, index, value, mask: triton.store(ref.at[index], value, mask=mask),
    )
    settings = {"interpret": interpret}
    if not interpret:
        memory = memory._replace(barrier=triton.debug_barrier)
        settings = {"compiler_params": triton.CompilerParams(num_warps=warps, num_stages=options.stages or 2)}
    placed = launch.place(spec, shapes, blocks, layer, state, inputs)
    return launch.launch(spec, shapes, blocks, memory, placed, **settings)
