"""The TPU kernel, through Mosaic.

A candidate's weights and a block of its state stay in VMEM, while chunks of time pass through on the grid's last
axis. A block spans its array or is a multiple of (8, 128), so nothing is padded outside the kernel.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from neuroevo.kernels import episode
from neuroevo.kernels.layer import Inputs, Layer, Spec, State, Trace, Unsupported
from neuroevo.kernels.pallas import launch
from neuroevo.kernels.pallas.blocks import Blocks, Memory, Options, Shapes, measure, measure_episodes

MATRIX_ROWS = 128  # that keep a matrix unit busy
MIB = 2**20
VMEM = {"TPU v5 lite": 128 * MIB, "TPU v5e": 128 * MIB, "TPU v6": 128 * MIB, "TPU v5": 64 * MIB, "TPU7": 64 * MIB}
OTHER_VMEM = 16 * MIB
CHUNK = 4 * MIB  # long enough to hide a transfer's latency; the first chunk's transfer overlaps with nothing


def _load(ref: Any, index: tuple[Any, ...], mask: Array) -> Array:
    """Past an array's end a block holds rubbish, which is safe to read. Masks have the layout of 32-bit values."""
    value = ref[index]
    if value.dtype == jnp.int8:
        return jnp.where(mask, value.astype(jnp.int32), 0)
    wide = value.astype(jnp.float32) if value.dtype == jnp.bfloat16 else value
    return jnp.where(mask, wide, 0).astype(value.dtype)


def _store(ref: Any, index: tuple[Any, ...], value: Array, mask: Array) -> None:
    ref[index] = value  # only the part inside the array is copied out


def choose(spec: Spec, shapes: Shapes, vmem: int, options: Options, operands: tuple[Layer, State, Inputs]) -> Blocks:
    neurons = shapes.neurons if shapes.joined else min(shapes.neurons, max(options.neurons or 512, 128))
    rows, fixed, per_step = _fit_rows(
        lambda rows: launch.place(spec, shapes, Blocks(rows, neurons, 1), *operands), shapes, vmem, options
    )
    steps = options.steps or max(min(CHUNK, vmem - fixed) // per_step, 1)
    # Memory pads the last axis to 128, which would make the input of a rank-1 perturbation 128 times its size.
    can_flip = shapes.steps > 1 and (rows == shapes.rows or rows % 128 == 0)
    return Blocks(rows, neurons, min(steps, shapes.steps), flip_below=min(rows, 128) // 2 if can_flip else 0)


def _fit_rows(place: Callable[[int], Any], shapes: Shapes, vmem: int, options: Options) -> tuple[int, int, int]:
    """The most rows whose arrays fit, and their footprint."""
    rows = min(shapes.rows, max(options.rows or MATRIX_ROWS, 8))
    while True:
        fixed, per_step = _footprint(place(rows))
        if fixed + per_step <= vmem:
            return rows, fixed, per_step
        if rows <= 8 or options.rows:
            needed, given = (fixed + per_step) // MIB, vmem // MIB
            raise Unsupported(f"its weights and one step need about {needed} MiB of VMEM, and this TPU has {given}")
        rows = max(rows // 16, 1) * 8


def _footprint(arrays: Any) -> tuple[int, int]:
    """An estimate of the bytes of VMEM that a program needs in any case, and of those for each step of a chunk."""
    fixed = per_step = 0
    for placed in jax.tree.leaves(arrays):
        *lead, down, across = (axis.block for axis in placed.axes)
        size = math.prod(lead) * pl.cdiv(down, 8) * 8 * pl.cdiv(across, 128) * 128 * 4
        if any(axis.split == "steps" for axis in placed.axes):
            per_step += 2 * size  # two buffers
            fixed += 2 * size // math.prod(lead)  # one tick's value and its bfloat16 parts
        else:
            fixed += (2 if lead else 4) * size  # two buffers, and for a matrix its parts
    return fixed, per_step


def candidates(neurons: int, rows: int, full: bool) -> list[str]:
    heights = [r for r in (8, 32, 128) if r == 8 or r < 4 * rows]
    widths = [""] if full else [f",neurons={n}" for n in (128, 512, 1024) if n == 128 or n < 2 * neurons]
    return [f"rows={r}{width},steps={steps}" for r in heights for width in widths for steps in (8, 64)]


def episode_candidates(neurons: int, rows: int) -> list[str]:
    return [f"rows={r}" for r in (8, 32)]


def run(
    spec: Spec, options: Options, device_kind: str, interpret: Any, layer: Layer, state: State, inputs: Inputs
) -> tuple[State, Trace]:
    vmem, shapes = _vmem(device_kind), measure(spec, layer, state, inputs)
    blocks = choose(spec, shapes, vmem, options, (layer, state, inputs))
    placed = launch.place(spec, shapes, blocks, layer, state, inputs)
    return launch.launch(spec, shapes, blocks, Memory(_load, _store), placed, **_settings(shapes, vmem, interpret))


def run_episodes(
    spec: episode.Spec, options: Options, device_kind: str, interpret: Any, *operands: Any
) -> episode.State:
    vmem, shapes = _vmem(device_kind), measure_episodes(spec, *operands[:2])

    def blocks(rows: int) -> Blocks:
        return Blocks(rows, max(spec.sizes), 1)

    def place(rows: int) -> Any:
        return launch.place_episodes(spec, shapes, blocks(rows), *operands)

    rows = _fit_rows(place, shapes[0], vmem, options)[0]
    settings = _settings(shapes[0], vmem, interpret)
    return launch.launch_episodes(spec, shapes, blocks(rows), Memory(_load, _store), place(rows), **settings)


def _vmem(device_kind: str) -> int:
    size = next((size for name, size in VMEM.items() if device_kind.startswith(name)), OTHER_VMEM)
    return size * 7 // 8  # the compiler keeps some for itself


def _settings(shapes: Shapes, vmem: int, interpret: Any) -> dict[str, Any]:
    semantics: Any = ("parallel",) * (len(shapes.grid) + 2) + ("arbitrary",)
    params = pltpu.CompilerParams(dimension_semantics=semantics, vmem_limit_bytes=vmem)
    return {"compiler_params": params, "interpret": interpret}
