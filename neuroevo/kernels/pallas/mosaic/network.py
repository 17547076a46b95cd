"""What both kernels share: how threads divide a layer among them, its products, and its neurons.

Everything has two stages. Outside the kernel, XLA pads and reorders an array so that each thread finds its entries side
by side, and the kernel then needs no masks. The first stage returns the second as a `Partial`, which is a pytree. So
its arrays become operands of the kernel, and in there it is called with refs in their place.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from neuroevo.kernels.cell import Cell, rounded
from neuroevo.kernels.layer import Layer, LowRank, Quantised, State
from neuroevo.kernels.pallas.mosaic import threads
from neuroevo.kernels.pallas.mosaic.programs import each

# Forming a low-rank matrix once is cheaper than two more products in every tick, unless it is large and its rank low.
LARGEST_FORMED, HIGHEST_RANK = 64 * 64, 4

Values = list[Array]  # a thread's columns in its first row, then in its second...
Product = Callable[[Any], Values]  # from a source, in the form that the layout gives it, to `source @ matrix`


def padded(array: Array, axis: int, multiple: int) -> Array:
    widths = [(0, 0)] * array.ndim
    widths[axis] = 0, -array.shape[axis] % multiple
    return jnp.pad(array, widths)


def packed(numbers: Array, bits: int) -> Array:
    """Whole numbers as int32 words of `32 // bits` each, along the last axis. The first is in the lowest bits."""
    numbers = (numbers.astype(np.int32) & (2**bits - 1)).reshape(*numbers.shape[:-1], -1, 32 // bits)
    return (numbers << np.arange(0, 32, bits, dtype=np.int32)).sum(-1, dtype=np.int32)


@dataclass(frozen=True)
class Layout:
    """A block works on `height` rows, which are episodes or examples.

    The threads that share a row are its `places`. Each has a run of neighbouring columns, in each of its `rows()`.
    """

    height: int
    places: int
    multiple: int  # a thread's number of columns is a multiple of this

    def place(self) -> Array:
        """This thread's position among those that share its rows."""
        raise NotImplementedError

    def rows(self) -> list[threads.Index]:
        """This thread's rows, counted through all blocks."""
        raise NotImplementedError

    def matrix(self, matrix: Array, binary: bool) -> Partial:
        """Gives the product with a plain matrix. `binary` says that the source holds only 0 and 1."""
        raise NotImplementedError

    def thin(self, matrix: Array, binary: bool) -> Partial:
        """As `matrix`, for a few columns, all of which each thread gets. The product has a list for each."""
        raise NotImplementedError

    def columns(self, array: Array) -> Array:
        """`[..., width]` as `[..., places, a thread's columns]`."""
        return padded(array, -1, self.places * self.multiple).reshape(*array.shape[:-1], self.places, -1)

    def table(self, array: Array) -> Array:
        """`[..., rows, width]` in the form that `read` and `write` take."""
        return self.columns(padded(array, -2, self.height))

    def vector(self, ref: Any, *lead: Any) -> Values:
        """This thread's entries of `columns` that are the same for all rows."""
        return threads.load(ref, *lead, self.place()) * len(self.rows())

    def read(self, ref: Any, *lead: Any) -> Values:
        return [value for row in self.rows() for value in threads.load(ref, *lead, row, self.place())]

    def write(self, ref: Any, values: Values, *lead: Any) -> None:
        own = ref.shape[-1]
        for i, row in enumerate(self.rows()):
            threads.store(ref, values[i * own : (i + 1) * own], *lead, row, self.place())


def untabled(table: Array, rows: int, width: int) -> Array:
    """Undoes `Layout.table`."""
    return table.reshape(*table.shape[:-2], -1)[..., :rows, :width]


def formed(weights: Any) -> Any:
    """Low-rank weights as one matrix. Other weights stay as they are."""
    if not isinstance(weights, LowRank):
        return weights
    base, left, right = weights
    if isinstance(base, Quantised):
        base = base.integers * base.scale
    return base + (left[:, :, None] * right).sum(1)


def simplified(weights: Any) -> Any:
    """The weights, of low rank only where that pays."""
    if isinstance(weights, LowRank):
        (pre, rank), post = weights.left.shape, weights.right.shape[1]
        if pre * post > LARGEST_FORMED and rank <= HIGHEST_RANK:
            return weights
    return formed(weights)


def product(layout: Layout, weights: Any, plain: Callable[[Array], Partial], binary: bool = True) -> Partial:
    """Gives the product with weights of any kind, where `plain` does that for a plain matrix."""

    def quantised(whole_numbers: Partial, scale_ref: Any) -> Product:
        multiply, scale = whole_numbers(), threads.load(scale_ref)

        def apply(source: Any) -> Values:
            sums = multiply(source)
            return each(lambda total, scale: rounded(total.astype(np.float32) * scale), sums, scale * len(sums))

        return apply

    def low_rank(base: Partial, left: Partial, right_ref: Any) -> Product:
        by_base, by_left = base(), left()
        right = [layout.vector(right_ref, i) for i in range(right_ref.shape[0])]
        return lambda source: combine(by_left(source), right, by_base(source))

    if isinstance(weights, LowRank):
        base = product(layout, weights.base, plain)
        return Partial(low_rank, base, layout.thin(weights.left, binary), layout.columns(weights.right))
    if isinstance(weights, Quantised):
        return Partial(quantised, plain(weights.integers), weights.scale)
    return plain(weights)


def combine(factors: Sequence[Values], vectors: Sequence[Values], start: Values | None = None) -> Values:
    """`start` plus each vector times its factor. A factor has one value for each of the thread's rows."""

    def total(start: Array | None, factors: tuple[Array, ...], vectors: tuple[Array, ...]) -> Array:
        terms = list(map(operator.mul, factors, vectors))
        return functools.reduce(lambda total, term: term + total, terms if start is None else [start, *terms])

    return each(total, start, tuple(by_row(factor, len(vectors[0])) for factor in factors), tuple(vectors))


def by_row(values: Values, count: int) -> Values:
    """From one value for each of the thread's rows, to `count` that have it in every column."""
    return [value for value in values for _ in range(count // len(values))]


def add(a: Values, b: Values) -> Values:
    return each(operator.add, a, b)


def times(cell: Cell, a: Array, b: Array) -> Array:
    """`a * b`, which in an integer network is rounded before anything is added to it."""
    return a * b if cell.fuses else rounded(a * b)


def neurons(layout: Layout, cell: Cell, layer: Layer) -> Partial:
    """Gives `fire(state, drive)`, which takes the neurons through a tick, and returns their state and their output.

    Feedback through a matrix is left to the caller.
    """
    own_weight = layer.recurrent if getattr(layer.recurrent, "ndim", 2) == 1 else None
    # The neurons that pad a layer have weights of zero, which silence a spike but not a NaN.
    is_real = None if cell.binary else jnp.ones_like(layer.bias)

    def tick(parameters: Any, state: State, drive: Array) -> tuple[State, Array]:
        coefficients, own_weight, is_real = parameters
        current = drive if state.feedback is None else drive + state.feedback
        after, output = cell.update(coefficients, state.cell, current)
        if is_real is not None:
            output = jnp.where(is_real != 0, output, 0.0)
        feedback = None if own_weight is None else times(cell, output, own_weight)
        fired = output if cell.binary else jnp.where(output != 0, 1.0, 0.0)
        return State(after, feedback, state.counts + fired, None), output

    def load(ref: Any) -> Callable[[State, Values], tuple[State, Values]]:
        parameters = jax.tree.unflatten(structure, [layout.vector(ref, i) for i in range(len(vectors))])
        return functools.partial(each, tick, parameters)

    # As one array they need one address, and not two registers each.
    vectors, structure = jax.tree.flatten((tuple(layer.coefficients), own_weight, is_real))
    return Partial(load, layout.columns(jnp.stack(vectors)) if vectors else None)


def recurrent_matrix(layer: Layer) -> Any:
    """None unless the recurrence is full."""
    return None if getattr(layer.recurrent, "ndim", 2) == 1 else simplified(layer.recurrent)


def integrate(cell: Cell, readout: Values, current: Values, bias: Values, decay: Values) -> Values:
    """The readout after one more tick."""

    def tick(readout: Array, current: Array, bias: Array, decay: Array) -> Array:
        return times(cell, decay, readout) + (current + bias)

    return each(tick, readout, current, bias, decay)
