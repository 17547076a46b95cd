"""Reading and writing at indices that are computed: each possible place is compared with the index."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from jax.lax import GatherScatterMode

from neuroevo.kernels.scalar.arrays import Scalars, each
from neuroevo.kernels.scalar.elementwise import PLAIN, cast, choose, held_as
from neuroevo.kernels.scalar.functions import clip
from neuroevo.kernels.scalar.program import BOOL, INT, Scalar, apply, constant, select

Window = tuple[Any, ...]  # an index that cuts a block out of an array


def _windows(shape: Sequence[int], starts: Sequence[Scalar], sizes: Sequence[int]) -> tuple[Scalar, list[Window]]:
    """The blocks that these starts can mean, once moved into the array, and the position of the one that they do."""
    position, choices = constant(0, INT), []
    for length, start, size in zip(shape, starts, sizes, strict=True):
        start = cast(clip(start, 0, length - size), INT)
        if start.known or length == size:
            firsts: Sequence[int] = [int(start.value) if start.known else 0]
        else:
            firsts, position = range(length - size + 1), position * (length - size + 1) + start
        choices.append([slice(first, first + size) for first in firsts])
    return position, [(*window, ...) for window in itertools.product(*choices)]


def _inside(shape: Sequence[int], starts: Sequence[Scalar], sizes: Sequence[int]) -> Scalar:
    tests = [(start >= 0) & (start <= n - size) for n, start, size in zip(shape, starts, sizes, strict=True)]
    return functools.reduce(operator.and_, tests, constant(True, BOOL))


def _read(x: Scalars, starts: Sequence[Scalar], sizes: Sequence[int]) -> Scalars:
    position, windows = _windows(x.shape, starts, sizes)
    blocks = np.stack([x[window] for window in windows], -1)
    result = np.empty(sizes, object)
    for index in np.ndindex(result.shape):
        result[index] = choose(position, blocks[index])
    return result


def _write(x: Scalars, block: Scalars, starts: Sequence[Scalar], wanted: Scalar, combine: str | None = None) -> None:
    position, windows = _windows(x.shape, starts, block.shape)
    for i, window in enumerate(windows):
        new = block if combine is None else each(PLAIN[combine], x[window], block)
        x[window] = each(select, wanted & apply("eq", position, i), new, x[window])


def _dynamic_slice(x: Scalars, *starts: Scalars, slice_sizes: Sequence[int], **_: Any) -> Scalars:
    return _read(x, [start.item() for start in starts], slice_sizes)


def _dynamic_update_slice(x: Scalars, block: Scalars, *starts: Scalars, **_: Any) -> Scalars:
    x = x.copy()
    _write(x, block, [start.item() for start in starts], constant(True, BOOL))
    return x


def _starts(
    rank: int, indices: Scalars, indexed: Sequence[int], batched: Sequence[int], batch_axes: Sequence[int]
) -> Iterator[tuple[Window, list[Scalar]]]:
    """For each row of `indices`, its place there and where it starts along each axis of the operand."""
    for place in np.ndindex(indices.shape[:-1]):
        starts = dict(zip(indexed, indices[place], strict=True))
        starts |= {axis: constant(place[source], INT) for axis, source in zip(batched, batch_axes, strict=True)}
        yield (*place, ...), [starts.get(axis, constant(0, INT)) for axis in range(rank)]


def _gather(
    x: Scalars, indices: Scalars, *, dimension_numbers: Any, slice_sizes: Any, mode: Any, result: Any, **params: Any
) -> Scalars:
    numbers, gathered = dimension_numbers, np.empty(result.shape, object)
    blocks = np.moveaxis(gathered, numbers.offset_dims, range(-len(numbers.offset_dims), 0))
    batching = numbers.operand_batching_dims, numbers.start_indices_batching_dims
    for place, starts in _starts(x.ndim, indices, numbers.start_index_map, *batching):
        block = _read(x, starts, slice_sizes)
        if mode == GatherScatterMode.FILL_OR_DROP:
            filling = constant(params["fill_value"], held_as(result.dtype))
            block = each(select, _inside(x.shape, starts, slice_sizes), block, filling)
        blocks[place] = block.reshape(blocks[place].shape)
    return gathered


def _scatter(
    combine: str | None, x: Scalars, indices: Scalars, updates: Scalars, *, dimension_numbers: Any, mode: Any, **_: Any
) -> Scalars:
    numbers, x = dimension_numbers, x.copy()
    blocks = np.moveaxis(updates, numbers.update_window_dims, range(-len(numbers.update_window_dims), 0))
    batching = numbers.operand_batching_dims, numbers.scatter_indices_batching_dims
    for place, starts in _starts(x.ndim, indices, numbers.scatter_dims_to_operand_dims, *batching):
        block = np.expand_dims(blocks[place], (*numbers.inserted_window_dims, *numbers.operand_batching_dims))
        wanted = constant(True, BOOL) if mode == GatherScatterMode.CLIP else _inside(x.shape, starts, block.shape)
        _write(x, block, starts, wanted, combine)
    return x


RULES: dict[str, Callable[..., Any]] = {
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
    "gather": _gather,
    "scatter": functools.partial(_scatter, None),
    **{f"scatter-{name}": functools.partial(_scatter, name) for name in ("add", "sub", "mul", "min", "max")},
}
