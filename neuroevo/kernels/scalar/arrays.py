"""JAX's primitives on whole arrays. An array is a NumPy array of `Scalar`s, so that moving entries costs nothing."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.lax import GatherScatterMode

from neuroevo.kernels.layer import Unsupported
from neuroevo.kernels.scalar.elementwise import ELEMENTWISE, cast, choose, compare, held_as
from neuroevo.kernels.scalar.functions import clip, is_nan
from neuroevo.kernels.scalar.program import BOOL, FLOAT, INT, Scalar, apply, constant, select

Scalars = np.ndarray  # of dtype object


def each(function: Callable[..., Any], *arrays: Any) -> Scalars:
    """`function` of each entry, with broadcasting."""
    arrays = np.broadcast_arrays(*(np.asarray(x, object) for x in arrays))
    result = np.empty(arrays[0].size, object)
    result[:] = list(map(function, *(x.flat for x in arrays)))
    return result.reshape(arrays[0].shape)


def constants(values: Any, dtype: Any) -> Scalars:
    values = np.asarray(values).astype(held_as(dtype))
    result = np.empty(values.size, object)
    result[:] = [Scalar("constant", values.dtype, value=value) for value in values.flat]
    return result.reshape(values.shape)


def _along(function: Callable[[list[Scalar]], Any], x: Scalars, axes: Sequence[int]) -> Scalars:
    """Reduces the axes by a function of their entries."""
    x = np.moveaxis(x, axes, range(-len(axes), 0))
    result = np.empty(x.shape[: x.ndim - len(axes)], object)
    for index in np.ndindex(result.shape):
        result[index] = function(list(x[(*index, ...)].flat))
    return result


def _reduce(name: str, empty: int, x: Scalars, *, axes: Sequence[int], result: Any) -> Scalars:
    nothing = constant(empty, held_as(result.dtype))
    return _along(lambda entries: functools.reduce(ELEMENTWISE[name], entries or [nothing]), x, axes)


def _accumulate(name: str, x: Scalars, *, axis: int, reverse: bool) -> Scalars:
    rows = list(np.moveaxis(x[..., None], axis, 0))[:: -1 if reverse else 1]
    totals = list(itertools.accumulate(rows, functools.partial(each, ELEMENTWISE[name])))
    return np.stack(totals[:: -1 if reverse else 1], axis)[..., 0] if totals else x


def _best(better: str, x: Scalars, *, axes: Sequence[int], index_dtype: Any) -> Scalars:
    def position(entries: list[Scalar]) -> Scalar:
        best, place = entries[0], constant(0, held_as(index_dtype))
        for i, entry in enumerate(entries[1:], 1):
            wins = ELEMENTWISE[better](entry, best)
            if entry.dtype.kind == "f":  # the first NaN wins
                wins |= is_nan(entry) & ~is_nan(best)
            best, place = select(wins, entry, best), select(wins, i, place)
        return place

    return _along(position, x, axes)


def _dot(a: Scalars, b: Scalars, *, dimension_numbers: Any, precision: Any, result: Any) -> Scalars:
    if not isinstance(precision, tuple | None):  # an algorithm, which rounds the operands
        raise Unsupported(f"uses `dot_general` with the precision {precision}")

    def arranged(x: Scalars, summed: tuple[int, ...], batch: tuple[int, ...]) -> Scalars:
        x = np.moveaxis(each(lambda entry: cast(entry, result.dtype), x), batch + summed, range(len(batch + summed)))
        sizes = np.split(x.shape, [len(batch), len(batch + summed)])
        return x.reshape([int(part.prod()) for part in sizes])

    left, right = (arranged(x, tuple(s), tuple(n)) for x, s, n in zip((a, b), *dimension_numbers, strict=True))
    times, plus = ("and", "or") if result.dtype == BOOL else ("mul", "add")
    products = each(ELEMENTWISE[times], left[..., None], right[:, :, None])
    return _reduce(plus, 0, products, axes=[1], result=result).reshape(result.shape)


def _sorted(columns: Sequence[Scalars], axis: int, before: Callable[..., Scalar]) -> list[Scalars]:
    """Sorts arrays together by swapping neighbours, which keeps equal entries in their order."""
    table = np.moveaxis(np.stack(columns, -1), axis % columns[0].ndim, -2).copy()
    for index in np.ndindex(table.shape[:-2]):
        rows = table[index]
        for end in range(1, len(rows)):
            for i in range(end, 0, -1):
                swap = before(rows[i], rows[i - 1])
                rows[[i - 1, i]] = each(select, swap, rows[[i, i - 1]], rows[[i - 1, i]])
    return [np.moveaxis(table[..., k], -1, axis) for k in range(len(columns))]


def _sort(*operands: Scalars, dimension: int, num_keys: int) -> list[Scalars]:
    def less(a: Scalar, b: Scalar) -> Scalar:  # NaN goes last
        return (a < b) | (is_nan(b) & ~is_nan(a)) if a.dtype.kind == "f" else compare("lt", a, b)

    def before(first: Scalars, second: Scalars) -> Scalar:
        answer = constant(False, BOOL)
        for k in reversed(range(num_keys)):
            answer = less(first[k], second[k]) | (~less(second[k], first[k]) & answer)
        return answer

    return _sorted(operands, dimension, before)


def _top(x: Scalars, *, k: int, axis: int = -1) -> list[Scalars]:
    places = constants(np.indices(x.shape)[axis], INT)
    ordered = _sorted([x, places], axis, lambda a, b: ELEMENTWISE["lt_to"](b[0], a[0]))
    return [np.take(column, range(k), axis) for column in ordered]


def _broadcast(x: Scalars, *, shape: Sequence[int], broadcast_dimensions: Sequence[int]) -> Scalars:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    x = x.transpose(np.argsort(broadcast_dimensions))
    return np.broadcast_to(x.reshape([sizes.get(axis, 1) for axis in range(len(shape))]), shape)


def _reshape(x: Scalars, *, new_sizes: Sequence[int], dimensions: Sequence[int] | None) -> Scalars:
    return (x if dimensions is None else x.transpose(dimensions)).reshape(new_sizes)


def _slice(x: Scalars, *, start_indices: Any, limit_indices: Any, strides: Any) -> Scalars:
    window: Any = (*map(slice, start_indices, limit_indices, strides or [1] * x.ndim), ...)
    return x[window]


def _pad(x: Scalars, filling: Scalars, *, padding_config: Any, result: Any) -> Scalars:
    padded = np.full(result.shape, filling.item(), object)
    for index in np.ndindex(x.shape):
        place = tuple(low + i * (between + 1) for i, (low, _, between) in zip(index, padding_config, strict=True))
        if all(0 <= i < size for i, size in zip(place, result.shape, strict=True)):
            padded[place] = x[index]
    return padded


def _platform(*, platforms: Sequence[Any]) -> Scalars:
    """Which branch of a `lax.platform_dependent` is for this platform."""
    own = {"cuda", "rocm"} if jax.default_backend() == "gpu" else {jax.default_backend()}
    return constants([names is None or not own.isdisjoint(names) for names in platforms].index(True), INT)


# A rule takes arrays. Its keyword-only arguments are the parameters of the primitive that it knows, and `result`, which
# has the shape and dtype of the first result.
RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("copy", "stop_gradient", "name", "sharding_constraint", "pvary"), lambda x: x),
    **dict.fromkeys(("optimization_barrier", "device_put"), lambda *x: list(x)),
    "squeeze": lambda x, *, dimensions: x.squeeze(tuple(dimensions)),
    "reshape": _reshape,
    "broadcast_in_dim": _broadcast,
    "slice": _slice,
    "pad": _pad,
    "transpose": lambda x, *, permutation: x.transpose(permutation),
    "rev": lambda x, *, dimensions: np.flip(x, tuple(dimensions)),
    "tile": lambda x, *, reps: np.tile(x, reps),
    "concatenate": lambda *x, dimension: np.concatenate(x, dimension),
    "stack": lambda *x, axis: np.stack(x, axis),
    "unstack": lambda x, *, axis: [np.take(x, i, axis) for i in range(x.shape[axis])],
    "split": lambda x, *, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis),
    "iota": lambda *, dimension, shape, dtype: constants(np.indices(shape)[dimension], dtype),
    "empty": lambda *, shape, dtype: constants(np.zeros(shape), dtype),
    "platform_index": _platform,
    "reduce_sum": functools.partial(_reduce, "add", 0),
    "reduce_prod": functools.partial(_reduce, "mul", 1),
    "reduce_and": functools.partial(_reduce, "and", -1),
    **{f"reduce_{name}": functools.partial(_reduce, name, 0) for name in ("or", "xor", "max", "min")},
    "cumsum": functools.partial(_accumulate, "add"),
    "cumprod": functools.partial(_accumulate, "mul"),
    **{f"cum{name}": functools.partial(_accumulate, name) for name in ("max", "min")},
    "argmax": functools.partial(_best, "gt"),
    "argmin": functools.partial(_best, "lt"),
    "dot_general": _dot,
    "sort": _sort,
    "top_k": _top,
}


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
        new = block if combine is None else each(ELEMENTWISE[combine], x[window], block)
        x[window] = each(select, wanted & apply("eq", position, i), new, x[window])


def _dynamic_slice(x: Scalars, *starts: Scalars, slice_sizes: Sequence[int]) -> Scalars:
    return _read(x, [start.item() for start in starts], slice_sizes)


def _dynamic_update_slice(x: Scalars, block: Scalars, *starts: Scalars) -> Scalars:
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
    x: Scalars, indices: Scalars, *, dimension_numbers: Any, slice_sizes: Any, mode: Any, fill_value: Any, result: Any
) -> Scalars:
    numbers, gathered = dimension_numbers, np.empty(result.shape, object)
    blocks = np.moveaxis(gathered, numbers.offset_dims, range(-len(numbers.offset_dims), 0))
    batching = numbers.operand_batching_dims, numbers.start_indices_batching_dims
    for place, starts in _starts(x.ndim, indices, numbers.start_index_map, *batching):
        block = _read(x, starts, slice_sizes)
        if mode == GatherScatterMode.FILL_OR_DROP:
            filling = constant(fill_value, held_as(result.dtype))
            block = each(select, _inside(x.shape, starts, slice_sizes), block, filling)
        blocks[place] = block.reshape(blocks[place].shape)
    return gathered


def _scatter(
    combine: str | None, x: Scalars, indices: Scalars, updates: Scalars, *, dimension_numbers: Any, mode: Any
) -> Scalars:
    numbers, x = dimension_numbers, x.copy()
    blocks = np.moveaxis(updates, numbers.update_window_dims, range(-len(numbers.update_window_dims), 0))
    batching = numbers.operand_batching_dims, numbers.scatter_indices_batching_dims
    for place, starts in _starts(x.ndim, indices, numbers.scatter_dims_to_operand_dims, *batching):
        block = np.expand_dims(blocks[place], (*numbers.inserted_window_dims, *numbers.operand_batching_dims))
        wanted = constant(True, BOOL) if mode == GatherScatterMode.CLIP else _inside(x.shape, starts, block.shape)
        _write(x, block, starts, wanted, combine)
    return x


COMBINED = ("add", "sub", "mul", "min", "max")  # how a scatter can combine an update with what is there
INDEXING: dict[str, Callable[..., Any]] = {
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
    "gather": _gather,
    "scatter": functools.partial(_scatter, None),
    **{f"scatter-{name}": functools.partial(_scatter, name) for name in COMBINED},
}


def _batched(function: Callable[..., list[Scalars]]) -> Callable[..., list[Scalars]]:
    @functools.wraps(function)  # for its signature
    def rule(*matrices: Scalars, **params: Any) -> list[Scalars]:
        batch = matrices[0].shape[:-2]
        results = [function(*(matrix[index] for matrix in matrices), **params) for index in np.ndindex(batch)]
        return [np.stack(parts).reshape(batch + parts[0].shape) for parts in zip(*results, strict=True)]

    return rule


def _lu(matrix: Scalars) -> list[Scalars]:
    """Elimination with the largest entry of each column as its pivot: the factors, the pivots and the rows' order."""
    rows = np.concatenate([matrix, constants(np.arange(len(matrix))[:, None], INT)], 1)
    pivots = constants(np.arange(min(matrix.shape)), INT)
    for k in range(len(pivots)):
        largest, others = abs(rows[k, k]), range(k + 1, len(rows))
        for i in others:
            larger = abs(rows[i, k]) > largest
            largest, pivots[k] = select(larger, abs(rows[i, k]), largest), select(larger, i, pivots[k])
        for i in others:
            rows[[k, i]] = each(select, apply("eq", pivots[k], i), rows[[i, k]], rows[[k, i]])
        for i in others:
            rows[i, k] = select(apply("eq", rows[k, k], 0), rows[i, k], rows[i, k] / rows[k, k])
            rows[i, k + 1 : -1] -= rows[k, k + 1 : -1] * rows[i, k]
    return [rows[:, :-1], pivots, rows[:, -1]]


def _triangular_solve(
    a: Scalars, b: Scalars, *, left_side: bool, lower: bool, transpose_a: bool, unit_diagonal: bool
) -> list[Scalars]:
    if transpose_a == left_side:
        a, lower = a.T, not lower
    x = (b if left_side else b.T).copy()
    order = range(len(a)) if lower else range(len(a))[::-1]
    for solved, i in enumerate(order):
        for j in order[:solved]:
            x[i] -= x[j] * a[i, j]
        if not unit_diagonal:
            x[i] /= a[i, i]
    return [x if left_side else x.T]


def _cholesky(a: Scalars) -> list[Scalars]:
    lower = constants(np.zeros(a.shape), FLOAT)
    for j in range(len(a)):
        for i in range(j, len(a)):
            rest = a[i, j] - sum(lower[i, :j] * lower[j, :j], constant(0, FLOAT))
            lower[i, j] = apply("sqrt", rest) if i == j else rest / lower[j, j]
    return [each(select, lower[-1, -1] > 0, lower, math.nan)]


ALGEBRA: dict[str, Callable[..., Any]] = {
    "lu": _batched(_lu),
    "triangular_solve": _batched(_triangular_solve),
    "cholesky": _batched(_cholesky),
}
