"""The older GPU kernel, through Triton, which JAX 0.12.2 has removed. Nothing else in the package depends on Triton.

A program keeps its block of the state in registers for the whole sequence. A matrix that fits stays on chip beside
it, and a larger one is read in tiles on every tick. Masks do the padding, so weights are never copied.
"""

import dataclasses
import importlib.util
from typing import Any, NamedTuple

import jax
from jax.experimental import pallas as pl

from neuroevo.kernels import episode
from neuroevo.kernels.layer import Inputs, Layer, Spec, State, Trace, Unsupported
from neuroevo.kernels.pallas import launch
from neuroevo.kernels.pallas.blocks import Blocks, Memory, Options, Shapes, measure, measure_episodes, power_of_two

MODULE = "jax.experimental.pallas.triton"
MATRIX_ROWS = 16  # the least that a matrix unit takes
MATRIX_WIDTH = 256  # the most neurons whose state stays in registers, in a block of that many rows
MOST_OUTPUTS = 4096
TILE_BYTES = 16  # of shared memory for each weight of a tile: those in flight, and the parts of the one in use


def is_installed() -> bool:
    return importlib.util.find_spec(MODULE) is not None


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
    matrix_unit = _uses_matrix_unit([shapes], options, outputs)
    least = 16 if matrix_unit else 1
    if shapes.joined:
        fits = everything <= (MATRIX_WIDTH if matrix_unit else 1024)
        neurons = everything if fits else (128 if matrix_unit else 512)
    else:
        neurons = 128 if shapes.inputs or shapes.outputs or matrix_unit else 32
    neurons = max(min(options.neurons or neurons, everything), least)
    panel = neurons if shapes.joined and neurons < everything else 0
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
        resident = _largest_resident([layer], rows, card.shared_kib * 1024 - TILE_BYTES * depth * width)
    return dataclasses.replace(blocks, resident=options.resident or resident), warps


def choose_episodes(
    spec: episode.Spec, shapes: list[Shapes], card: Card, options: Options, operands: Any
) -> tuple[Blocks, int]:
    """As `choose`. A tick must wait for the one before it, so a block is small, and has as few warps as hold it."""
    width = power_of_two(max(*spec.sizes, spec.outputs))
    matrix_unit = _uses_matrix_unit(shapes, options, width)
    if matrix_unit:
        rows = options.rows or MATRIX_ROWS
        warps = options.warps or _clip(rows * width // 256, 1, 8)
        depth = max(options.depth or 16, 16)
    else:
        rows = options.rows or min(power_of_two(shapes[0].rows), _clip(256 // width, 1, 4))
        dense = len(shapes) > 1 or shapes[0].full
        warps = options.warps or _clip(rows * width * (width if dense else 16) // 1024, 1, 8)
        depth = options.depth or _clip(1024 * warps // (rows * width), 1, 64)
    blocks = Blocks(rows, width, 1, matrix_unit, True, 0, depth)
    if matrix_unit:
        layers = launch.place_episodes(spec, shapes, blocks, *operands)[0][0]
        resident = _largest_resident(layers, rows, card.shared_kib * 1024 - TILE_BYTES * depth * width)
    else:
        resident = 2048 * warps // rows  # in registers
    return dataclasses.replace(blocks, resident=options.resident or resident), warps


def _uses_matrix_unit(shapes: list[Shapes], options: Options, width: int) -> bool:
    """Integer weights need so little of it that a single row is enough."""
    if options.rows:
        return options.rows >= MATRIX_ROWS
    return width <= MATRIX_WIDTH and any(layer.rows >= MATRIX_ROWS // 2 or layer.integer for layer in shapes)


def _largest_resident(layers: Any, rows: int, budget: int) -> int:
    """Fills shared memory with matrices, the smallest first. A float32 takes 6 bytes there, as three bfloat16."""
    sizes = []
    for placed in jax.tree.leaves([(layer.input, layer.recurrent, layer.readout) for layer in layers]):
        pre, post = placed.axes[0].block, placed.axes[-1].block
        if len(placed.axes) == 2 and pre > 1 and placed.axes[0].split != "rows":
            weight_bytes = 6 if placed.array.dtype == "float32" else 2
            operand_bytes = 2 * rows * pre  # the left operand passes through shared memory too
            sizes.append((pre * max(post, rows), pre * post * weight_bytes + operand_bytes))
    fitting = (limit for limit, _ in sizes if sum(cost for size, cost in sizes if size <= limit) <= budget)
    return max(fitting, default=0)


def _matrix_rows(shapes: Shapes, card: Card, neurons: int, width: int) -> int:
    """More rows share each weight that is read, but fewer make more programs, for cores that would be idle."""
    values = 4096 if shapes.joined and neurons < shapes.neurons else 2048  # panels keep no state in registers
    rows = _clip(min(power_of_two(shapes.rows), values // width), MATRIX_ROWS, 64)
    others = shapes.candidates * (1 if shapes.joined else pl.cdiv(shapes.neurons, neurons))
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


def episode_candidates(neurons: int, rows: int) -> list[str]:
    heights = sorted({1, min(power_of_two(rows), 4), MATRIX_ROWS if neurons <= MATRIX_WIDTH else 1})
    return [f"rows={r},warps={warps}" for r in heights for warps in ((2, 4, 8) if neurons <= 64 else (8, 16))]


def run(
    spec: Spec, options: Options, device_kind: str, interpret: Any, layer: Layer, state: State, inputs: Inputs
) -> tuple[State, Trace]:
    shapes = measure(spec, layer, state, inputs)
    blocks, warps = choose(spec, shapes, _card(device_kind), options, (layer, state, inputs))
    memory, settings = _compiler(shapes, warps, options, interpret)
    placed = launch.place(spec, shapes, blocks, layer, state, inputs)
    return launch.launch(spec, shapes, blocks, memory, placed, **settings)


def run_episodes(
    spec: episode.Spec, options: Options, device_kind: str, interpret: Any, *operands: Any
) -> episode.State:
    shapes = measure_episodes(spec, *operands[:2])
    blocks, warps = choose_episodes(spec, shapes, _card(device_kind), options, operands)
    memory, settings = _compiler(shapes[0], warps, options, interpret)
    placed = launch.place_episodes(spec, shapes, blocks, *operands)
    return launch.launch_episodes(spec, shapes, blocks, memory, placed, **settings)


def _card(device_kind: str) -> Card:
    return next((card for name, card in CARDS.items() if name in device_kind), OTHER_CARD)


def _compiler(shapes: Shapes, warps: int, options: Options, interpret: Any) -> tuple[Memory, dict[str, Any]]:
    """How the kernel reaches memory, and the settings of its `pallas_call`."""
    if not is_installed():
        raise Unsupported("this version of JAX has no Triton")
    triton = importlib.import_module(MODULE)
    checked = not isinstance(interpret, bool)

    def load(ref: Any, index: tuple[Any, ...], mask: Any) -> Any:
        if checked:
            raise Unsupported("the checking interpreter has no masks, so every size must fill its block")
        return triton.load(ref.at[index], mask=mask, other=0)

    memory = Memory(load, lambda ref, index, value, mask: triton.store(ref.at[index], value, mask=mask))
    if checked:  # it would run the grid in order, and so never see a race
        from jax.experimental.pallas import tpu

        semantics: Any = ("parallel",) * (len(shapes.grid) + len(launch.SPLITS))
        return memory, {"interpret": interpret, "compiler_params": tpu.CompilerParams(dimension_semantics=semantics)}
    if interpret:
        return memory, {"interpret": True}
    params = triton.CompilerParams(num_warps=warps, num_stages=options.stages or 3)
    return memory._replace(barrier=triton.debug_barrier), {"compiler_params": params}
