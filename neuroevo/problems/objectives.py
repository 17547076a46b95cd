"""What a supervised task measures of a batch's outputs: its loss and score, and the calibration that suits it.

Shapes: N examples, T steps, O outputs. Outputs are `[N, O]`, or `[N, T, O]` with a label or target for each step.
"""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from neuroevo.base.errors import UsageError, check_choice
from neuroevo.model.batches import Split
from neuroevo.model.decoding import Decoding

Loss = Callable[[Array, Array], Array]  # of one example's, or one step's, outputs [O] and its class index or target
Fit = Callable[[Array, Array], tuple[Array, Array]]  # from outputs and y to the factor and offsets [O] that suit them

SPREAD = 3.0  # the root mean square of calibrated logits
FITTED_STEPS = 64  # for each example on average: more steps make calibration dearer, and hardly better
FEW_CLASSES = 16


class Measured(NamedTuple):
    losses: Array  # [N]
    scores: Array  # [N]
    metrics: dict[str, Array]


class Objective(NamedTuple):
    name: str  # of the score
    measure: Callable[[Array, Split, Decoding], Measured]  # the decoding is the one that the outputs are meant in
    fit: Fit | None


def for_classes(loss: str | Loss, decoding: Decoding, calibrate: bool) -> Objective:
    """`y` indexes `decoding.labels`."""
    unrolled = decoding.readout == "steps" and len(decoding.labels or ()) <= FEW_CLASSES
    entropy, error = (_unrolled_cross_entropy, _unrolled_error) if unrolled else (_cross_entropy, _error)
    chosen = _choose(loss, {"cross_entropy": entropy, "bounded": functools.partial(_bounded, entropy), "error": error})
    measure = functools.partial(_measure_classes, chosen, error, decoding)
    return Objective("accuracy", measure, fit_logits if calibrate else None)


def for_values(loss: str | Loss, decoding: Decoding, calibrate: bool) -> Objective:
    """`y` is standardised by `decoding.offset` and `decoding.spread`."""
    chosen = _choose(loss, {"mse": _squared_error, "mae": _absolute_error})
    measure = functools.partial(_measure_values, chosen, decoding)
    return Objective("r2", measure, fit_values if calibrate and decoding.readout != "steps" else None)


def _choose(loss: str | Loss, known: Mapping[str, Loss]) -> Loss:
    if not callable(loss):
        check_choice("loss", loss, known)
        return known[loss]

    def checked(outputs: Array, y: Array) -> Array:
        value = jnp.asarray(loss(outputs, y), jnp.float32)
        if value.ndim:
            raise UsageError(f"loss must return a scalar for one example, but returns shape {list(value.shape)}.")
        return value

    return checked


def _cross_entropy(logits: Array, label: Array) -> Array:
    return jax.nn.logsumexp(logits) - jnp.where(jnp.arange(logits.size) == label, logits, 0.0).sum()


def _unrolled_cross_entropy(logits: Array, label: Array) -> Array:
    """With no reduction over the short axis of classes, XLA vectorises over the steps, several times as fast."""
    each = [logits[i] for i in range(logits.size)]
    largest = jax.lax.stop_gradient(functools.reduce(jnp.maximum, each))
    total = sum(jnp.exp(logit - largest) for logit in each)
    own = sum(jnp.where(label == i, logit, 0.0) for i, logit in enumerate(each))
    return largest + jnp.log(total) - own


def _bounded(cross_entropy: Loss, logits: Array, label: Array) -> Array:
    """2 (1 - √p), for the right class's probability p. Steps that no network gets right cannot outweigh the others."""
    return 2 - 2 * jnp.exp(-cross_entropy(logits, label) / 2)


def _error(logits: Array, label: Array) -> Array:
    return (jnp.argmax(logits) != label).astype(jnp.float32)


def _unrolled_error(logits: Array, label: Array) -> Array:
    largest, chosen = logits[0], jnp.int32(0)
    for i in range(1, logits.size):
        largest, chosen = jnp.maximum(largest, logits[i]), jnp.where(logits[i] > largest, i, chosen)
    return (chosen != label).astype(jnp.float32)


def _squared_error(prediction: Array, target: Array) -> Array:
    return ((prediction - target) ** 2).mean()


def _absolute_error(prediction: Array, target: Array) -> Array:
    return jnp.abs(prediction - target).mean()


def _measure_classes(loss: Loss, error: Loss, task: Decoding, logits: Array, split: Split, used: Decoding) -> Measured:
    """The metrics "label" and "prediction" index `used.labels`. An unlabelled step has the label -1."""
    assert task.labels and used.labels
    labels = split.y
    if used.labels != task.labels:
        places = jnp.array([used.labels.index(label) for label in task.labels], jnp.int32)
        labels = jnp.where(labels < 0, -1, places[labels])
    metrics = {"label": labels.ravel(), "prediction": jnp.argmax(logits, -1).ravel()}
    if labels.ndim == 1:
        return Measured(jax.vmap(loss)(logits, labels), 1 - jax.vmap(error)(logits, labels), metrics)

    def over_steps(function: Loss) -> Array:
        return _pool_steps(jax.vmap(jax.vmap(function))(logits, jnp.maximum(labels, 0)), labels >= 0)

    return Measured(over_steps(loss), 1 - over_steps(error), metrics)


def _pool_steps(values: Array, counted: Array) -> Array:
    """From `[N, T]` to `[N]`, whose mean is that of all counted steps, and whose standard error is that mean's.

    An example's steps are not independent, so this is the ratio estimator of cluster sampling.
    """
    totals, counts = jnp.where(counted, values, 0.0).sum(1), counted.sum(1, dtype=jnp.float32)
    mean = totals.sum() / counts.sum()
    return mean + (totals - mean * counts) / counts.mean()


def _measure_values(loss: Loss, task: Decoding, outputs: Array, split: Split, used: Decoding) -> Measured:
    if (used.offset, used.spread) != (task.offset, task.spread):
        factor = np.divide(used.spread, task.spread)
        gap = np.subtract(used.offset, task.offset) / task.spread
        outputs = outputs * factor.astype(np.float32) + gap.astype(np.float32)

    def average(function: Loss) -> Array:
        if task.readout != "steps":
            return jax.vmap(function)(outputs, split.y)
        valid = jnp.arange(split.y.shape[1]) < split.lengths[:, None]
        return jax.vmap(jax.vmap(function))(outputs, split.y).mean(1, where=valid)

    return Measured(average(loss), 1 - average(_squared_error), {})


def fit_logits(logits: Array, labels: Array) -> tuple[Array, Array]:
    """Scales logits to one spread, and shifts each class's until it is predicted about as often as it occurs."""
    labelled = None
    if labels.ndim == 2:
        logits, labels = _sample_steps(logits, labels)
        labelled = labels[:, None] >= 0
    mean = logits.mean(0, where=labelled)
    factor = SPREAD * jax.lax.rsqrt(((logits - mean) ** 2).mean(where=labelled) + 1e-6)
    counts = jax.nn.one_hot(labels, len(mean), dtype=jnp.float32).sum(0) + 0.5
    offset = jnp.log(counts / counts.sum()) - factor * mean
    predicted = jax.nn.softmax(factor * logits + offset).sum(0, where=labelled) + 0.5
    return factor, offset + jnp.log(counts / predicted)


def _sample_steps(logits: Array, labels: Array) -> tuple[Array, Array]:
    """From `[N, T, O]` and `[N, T]` to rows that are spread evenly over the labelled steps. Spare rows get -1."""
    size = len(labels) * FITTED_STEPS
    logits, labels = logits.reshape(labels.size, -1), labels.ravel()
    if labels.size <= size:
        return logits, labels
    labelled_so_far = jnp.cumsum(labels >= 0)
    count = labelled_so_far[-1]
    # The golden ratio moves each row within its stretch, so that no period in the labels can match the spacing.
    positions = np.float32(np.arange(size) + 0.99 * (np.arange(size) * 0.618034 % 1))
    ranks = jnp.where(count > size, positions * (count / size), np.arange(size)).astype(jnp.int32)
    rows = jnp.minimum(jnp.searchsorted(labelled_so_far, ranks + 1), labels.size - 1)
    return logits[rows], jnp.where(ranks < count, labels[rows], -1)


def fit_values(values: Array, targets: Array) -> tuple[Array, Array]:
    """Least squares, with a factor that is never negative."""
    centred = values - values.mean(0)
    factor = jnp.maximum((centred * targets).mean() / ((centred**2).mean() + 1e-6), 1e-3)
    return factor, targets.mean(0) - factor * values.mean(0)
