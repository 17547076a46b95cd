"""Input spikes outside a layer's time loop: their list, and their product with a matrix."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from neuroevo.base.hoisting import per_example
from neuroevo.kernels import xla
from neuroevo.kernels.events import ffi, packing, sparse
from neuroevo.kernels.events.code import I32, I64, Code, Value
from neuroevo.kernels.events.ffi import Group, Traversal
from neuroevo.kernels.layer import LowRank, Quantised, SpikeList, Undelayed, Weights

Matrix = Array | Quantised


def can_list(x: Array) -> bool:
    return x.dtype == bool and x.shape[-1] <= 2**16 and 0 < x.size < 2**31


def list_spikes(x: Array) -> SpikeList:
    """The spikes of x `[T, H, I]`."""
    rows = x.reshape(-1, x.shape[-1])
    starts = jax.ShapeDtypeStruct((len(rows) + 1,), jnp.int32)
    channels = jax.ShapeDtypeStruct((x.size + sparse.BURST,), jnp.uint16)
    return SpikeList(*ffi.call(_emit_list, None, rows, (starts, channels), scratch=1))


def _emit_list(code: Code, static: None, group: Group) -> None:
    with group() as (x, (starts, channels), _):
        total = code.variable(I64(0))
        code.write(starts, 0, I32(0))
        with code.loop(x.shape[0]) as row:
            rest = channels._replace(pointer=code.address(channels, code.load(total)))
            code.store(code.add(code.load(total), sparse.nonzero(code, code.row(x, row), rest).count), total)
            code.write(starts, code.plus(row, 1), code.trunc(code.load(total), I32))


def list_delayed(undelayed: Undelayed, ticks: int) -> SpikeList:
    """The spikes that arrive in `ticks` ticks. Candidates share a list of each channel's, and sort them by arrival."""
    rows, channels = undelayed.sent.shape
    by_channel = list_spikes(undelayed.sent.T[:, None])
    shifts = undelayed.delays.astype(jnp.int32) - (rows - ticks)
    starts = jax.ShapeDtypeStruct((ticks + 1,), jnp.int32)
    room = jax.ShapeDtypeStruct((ticks * channels + sparse.BURST,), jnp.uint16)
    return SpikeList(*ffi.call(_emit_sort, None, (by_channel, shifts), (starts, room), scratch=1))


def _emit_sort(code: Code, static: None, group: Group) -> None:
    """A counting sort. Entry t + 1 of `starts` counts tick t's spikes, and then points to the place for its next."""
    with group() as ((by_channel, shifts), (starts, channels), _):
        ticks = starts.shape[0] - 1

        @contextlib.contextmanager
        def each_arrival() -> Iterator[tuple[Value, Value]]:
            with code.loop(shifts.shape[0]) as channel:
                sent, shift = sparse.listed(code, by_channel, channel), code.sext(code.scalar(shifts, channel), I64)
                assert sent.indices is not None
                with code.loop(sent.count) as spike:
                    tick = code.add(code.zext(code.scalar(sent.indices, spike), I64), shift)
                    with code.if_then(code.icmp_unsigned("<", tick, I64(ticks))):  # a negative one is large
                        entry = code.plus(tick, 1)
                        before = code.scalar(starts, entry)
                        code.write(starts, entry, code.add(before, I32(1)))
                        yield channel, before

        code.clear(starts)
        with each_arrival():
            pass
        total = code.variable(I32(0))
        with code.loop(ticks + 1) as entry:
            count, so_far = code.scalar(starts, entry), code.load(total)
            code.write(starts, entry, so_far)
            code.store(code.add(so_far, count), total)
        with each_arrival() as (channel, place):
            code.write(channels, code.zext(place, I64), code.trunc(channel, channels.element))


def project(x: Array, weights: Weights) -> Array:
    """`x @ weights`, for x `[T, H, I]`."""
    ffi.check_installation()
    if not can_list(x) or isinstance(weights, LowRank):
        return per_example(xla.project, x, weights)
    return per_example(_project, (x, list_spikes(x)), weights)


@jax.custom_jvp
def _project(spikes: tuple[Array, SpikeList], matrix: Matrix) -> Array:
    x, listed = spikes
    return _product(listed, matrix).reshape(*x.shape[:-1], -1)


@_project.defjvp
def _project_jvp(primals: tuple[Any, Matrix], tangents: tuple[Any, Matrix]) -> tuple[Array, Array]:
    (x, _), matrix = primals
    return jax.jvp(lambda matrix: xla.project(x, matrix), (matrix,), (tangents[1],))


@jax.custom_batching.custom_vmap
def _product(listed: SpikeList, matrix: Matrix) -> Array:
    """`product`, for lists with any leading axes."""
    function = product
    for _ in listed.starts.shape[:-1]:
        function = jax.vmap(function, (0, None))
    return function(listed, matrix)


@_product.def_vmap
def _product_batch(size: int, batched: list[Any], listed: SpikeList, matrix: Matrix) -> tuple[Array, bool]:
    if not any(jax.tree.leaves(batched[1])):
        return _product(listed, matrix), True
    if batched[0].starts or isinstance(matrix, Quantised):
        axes = jax.tree.map(lambda varies: 0 if varies else None, tuple(batched))
        return jax.vmap(_product.fun, axes)(listed, matrix), True
    # Candidates that share the spikes become columns of one matrix, so that one walk of the list serves all.
    wide = _product(listed, jnp.moveaxis(matrix, 0, 1).reshape(matrix.shape[1], -1))
    return jnp.moveaxis(wide.reshape(*wide.shape[:-1], size, -1), -2, 0), True


def product(listed: SpikeList, matrix: Matrix) -> Array:
    """For each listed row of spikes, the sum of the matrix's rows that it names: `[T * H, N]`."""
    result = jax.ShapeDtypeStruct((len(listed.starts) - 1, matrix.shape[1]), jnp.float32)
    operands, traversal = (listed, packing.operands(matrix)), Traversal(turns=1, skimmed=(0, 1))
    return ffi.call(_emit_product, None, operands, result, scratch=1, traversal=traversal)


def _emit_product(code: Code, static: None, group: Group) -> None:
    with group() as ((listed, matrix), result, _), code.loop(result.shape[0]) as row:
        sums = code.row(result, row)
        events = sparse.listed(code, listed, row)
        sparse.multiply(code, events, [(matrix, lambda offset, vector: code.write(sums, offset, vector))])
