"""The product of a layer's events and a matrix. It reads only the rows of the events, in ascending order."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from neuroevo.formats.c import tables, text
from neuroevo.formats.c.source import Signal, Source
from neuroevo.formats.c.text import Lines, literal
from neuroevo.kernels.layer import Quantised, Weights
from neuroevo.model import precision
from neuroevo.model.policy import Policy

WORTH_LISTING = 16  # bytes that a list of synapses must save, to pay for its longer code


class Matrix(NamedTuple):
    """The weights `values * step * rows[:, None]`, multiplied in that order."""

    values: np.ndarray  # [pre, post]: whole numbers if there is a step, and else float32
    step: np.float32 | None = None
    rows: np.ndarray | None = None
    whole_sums: bool = False  # whether the step multiplies each sum, and not each weight

    def weight(self, value: str) -> str:
        """The C of a weight before its row's factor, from that of its stored value."""
        return value if self.step is None or self.whole_sums else f"(float){value} * {literal(self.step)}"


def matrix(policy: Policy, name: str, weights: Weights) -> Matrix:
    """The built net's `weights` for the parameter `name`. Where it holds an integer matrix as floats, this does not."""
    if isinstance(weights, Quantised):
        return Matrix(np.asarray(weights.integers), np.float32(weights.scale), whole_sums=True)
    floats = np.atleast_2d(np.asarray(weights, np.float32))
    if policy.network.chip is not None:
        return _shifted(floats)
    if precision.is_integer(policy.network.precision):
        whole, step = precision.grid(policy.params, name, policy.network.precision)
        whole = whole.reshape(floats.shape)
        if np.array_equal(whole * step, floats):
            return Matrix(whole, step)
        if len(whole) == policy.inputs and np.array_equal(whole * step * policy.scale[:, None], floats):
            return Matrix(whole, step, policy.scale)
    return Matrix(floats)


def _shifted(floats: np.ndarray) -> Matrix:
    """A chip's weights are small whole numbers times a power of two."""
    whole = floats.astype(np.int64)
    step = int(np.gcd.reduce(whole, axis=None))
    return Matrix(whole // step, np.float32(step)) if step and (whole == floats).all() else Matrix(floats)


def define_saturating(source: Source, name: str, weights: Matrix, events: Signal, low: float, high: float) -> None:
    """Defines `name(x, y)`, which adds `x @ weights` to y one event at a time, and keeps each sum within the bounds."""

    def add(post: str, weight: str) -> str:
        return f"y[{post}] = clipped(y[{post}] + (float)x[pre] * ({weight}), {literal(low)}, {literal(high)});"

    body = _rows(source, name, weights, events, add) if weights.values.any() else []
    note = f"y += x W, saturating at each event. W has {np.count_nonzero(weights.values)} synapses."
    source.function(note, f"static void {name}(const {events.kind} *x, float *y)", body)


def define(source: Source, name: str, weights: Matrix, events: Signal, bias: np.ndarray | None = None) -> None:
    """Defines `name(x, y)`, which sets y to `x @ weights + bias`."""
    pre, post = weights.values.shape
    synapses = np.count_nonzero(weights.values)
    result = "y[i]"
    if not synapses:
        body, result = [], "0.0f"
    elif weights.whole_sums:
        largest = int(np.abs(weights.values.astype(np.int64)).sum(0).max())
        kind = "int16_t" if largest < 2**15 else "int32_t"
        body = [source.local(kind, "sum", post), *text.loop("i", post, ["sum[i] = 0;"])]
        body += _rows(source, name, weights, events, lambda post, weight: f"sum[{post}] += {weight};")
        assert weights.step is not None
        result = f"(float)sum[i] * {literal(weights.step)}"
    else:
        update = "y[{0}] += {1};" if events.binary else "y[{0}] = fused(x[pre], {1}, y[{0}]);"
        body = [*text.loop("i", post, ["y[i] = 0.0f;"]), *_rows(source, name, weights, events, update.format)]
    if bias is not None and bias.any():
        result += f" + {source.table(f'{name}_bias', bias)('i')}"
    if result != "y[i]":
        body += text.loop("i", post, [f"y[i] = {result};"])
    formula = "x W" if bias is None else "x W + bias"
    note = f"y = {formula}, where W is {pre} by {post} and has {synapses} synapses."
    source.function(note, f"static void {name}(const {events.kind} *x, float *y)", body)


def _rows(source: Source, name: str, weights: Matrix, events: Signal, add: Callable[[str, str], str]) -> Lines:
    """Adds the row of each event, from the whole matrix or from a list of its synapses, whichever is smaller."""
    values, (pre, post) = weights.values, weights.values.shape
    factor = "" if weights.rows is None else f" * {source.table(f'{name}_scale', weights.rows)('pre')}"
    whole = tables.table(f"{name}_weights", values)
    listed = [
        tables.table(f"{name}_starts", np.cumsum([0, *np.count_nonzero(values, axis=1)])),
        tables.table(f"{name}_targets", np.nonzero(values)[1]),
        tables.table(f"{name}_weights", values[values != 0]),
    ]
    if sum(table.size for table in listed) + WORTH_LISTING <= whole.size:
        start, target, value = map(source.add, listed)
        body = [f"int post = {target('k')};", add("post", weights.weight(value("k")) + factor)]
        row = text.loop("k", f"(int){start('pre + 1')}", body, start=start("pre"))
    else:
        value = source.add(whole)
        row = text.loop("post", post, [add("post", weights.weight(value(f"pre * {post} + post")) + factor)])
    silent = "!x[pre]" if events.binary else "is_zero(x[pre])"
    return text.loop("pre", pre, [f"if ({silent}) continue;", *row])
