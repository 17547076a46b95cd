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
    of_batch: Callable[[Array, Split], Measured]  # for fitness
    of_split: Callable[[Array, Split], Measured]  # for validation and the test
    fit: Fit | None


def for_classes(loss: str | Loss, decoding: Decoding, calibrate: bool) -> Objective:
    """`y` indexes `decoding.labels`."""
    unrolled = decoding.readout == "steps" and len(decoding.labels or ()) <= FEW_CLASSES
    entropy, error = (_unrolled_cross_entropy, _unrolled_error) if unrolled else (_cross_entropy, _error)
    chosen = _choose(loss, {"cross_entropy": entropy, "bounded": functools.partial(_bounded, entropy), "error": error})
    if decoding.balanced:
        measure = functools.partial(_measure_balanced, chosen, error)
        return Objective("balanced_accuracy", measure, measure, _fit_balanced if calibrate else None)
    measure = functools.partial(_measure_classes, chosen, error)
    return Objective("accuracy", measure, measure, fit_logits if calibrate else None)


def for_values(loss: str | Loss, decoding: Decoding, calibrate: bool) -> Objective:
    """`y` is standardised by `decoding.offset` and `decoding.spread`."""
    chosen = _choose(loss, {"mse": _squared_error, "mae": _absolute_error})
    of_batch, of_split = (functools.partial(measure, chosen) for measure in (_measure_values, _measure_r2))
    return Objective("r2", of_batch, of_split, fit_values if calibrate and decoding.readout != "steps" else None)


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


def _measure_classes(loss: Loss, error: Loss, logits: Array, split: Split) -> Measured:
    """The metrics "label" and "prediction" index the classes. An unlabelled step has the label -1."""
    labels = split.y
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


def _measure_balanced(loss: Loss, error: Loss, logits: Array, split: Split) -> Measured:
    """As `_measure_classes`, with each class that occurs counting alike."""
    plain = _measure_classes(loss, error, logits, split)
    labels = split.y.reshape(len(logits), -1)
    steps = logits.reshape(*labels.shape, -1)
    members = jax.nn.one_hot(labels, steps.shape[-1], dtype=jnp.float32)  # a row of zeros for -1
    counts = members.sum(1)
    sizes = jnp.maximum(counts.sum(0), 1)
    present = jnp.count_nonzero(counts.sum(0))

    def over_classes(function: Loss) -> Array:
        """`[N]`, whose mean is that of the classes' means, and whose standard error is that mean's."""
        values = jax.vmap(jax.vmap(function))(steps, jnp.maximum(labels, 0))
        totals = (jnp.where(labels >= 0, values, 0.0)[..., None] * members).sum(1)
        means = totals.sum(0) / sizes
        return (means.sum() + len(labels) * ((totals - means * counts) / sizes).sum(1)) / present

    return Measured(over_classes(loss), 1 - over_classes(error), plain.metrics | {"accuracy": plain.scores})


def _measure_values(loss: Loss, outputs: Array, split: Split) -> Measured:
    """A batch is too small to have a variance of its own, so its score rests on the training set's, which is 1."""

    def average(function: Loss) -> Array:
        if outputs.ndim == 2:
            return jax.vmap(function)(outputs, split.y)
        valid = jnp.arange(split.y.shape[1]) < split.lengths[:, None]
        return jax.vmap(jax.vmap(function))(outputs, split.y).mean(1, where=valid)

    return Measured(average(loss), 1 - average(_squared_error), {})


def _measure_r2(loss: Loss, outputs: Array, split: Split) -> Measured:
    """Scores whose mean is R², averaged over the targets, and whose standard error is that of R².

    R² is 1 - the squared error / the squared distance from the targets' own mean. This is its ratio estimator. A target
    that does not vary has no R², and keeps the variance of the training set.
    """
    y, guess = (x.reshape(len(x), -1, x.shape[-1]) for x in (split.y, outputs))
    valid = (jnp.arange(y.shape[1]) < split.lengths[:, None])[..., None]
    varies = y.max((0, 1), where=valid, initial=-jnp.inf) > y.min((0, 1), where=valid, initial=jnp.inf)
    errors = ((guess - y) ** 2).sum(1, where=valid)
    distances = jnp.where(varies, (y - y.mean((0, 1), where=valid)) ** 2, 1.0).sum(1, where=valid)
    ratio = errors.sum(0) / distances.sum(0)
    scores = 1 - ratio - (errors - ratio * distances) / distances.mean(0)
    return _measure_values(loss, outputs, split)._replace(scores=scores.mean(1))


def class_weights(labels: Array, classes: int) -> Array:
    """For each of the labels, 1 / the count of its class. 0 for -1."""
    counts = jax.nn.one_hot(labels.ravel(), classes, dtype=jnp.float32).sum(0)
    return jnp.where(labels >= 0, 1 / jnp.maximum(counts, 1)[labels], 0.0)


def evenly_by_weight(weights: Array, count: int) -> Array:
    """So many indices into `weights`, each about as often as its weight asks."""
    so_far = jnp.cumsum(weights)
    return jnp.minimum(jnp.searchsorted(so_far, (np.arange(count) + 0.5) / count * so_far[-1]), len(weights) - 1)


def _fit_balanced(logits: Array, labels: Array) -> tuple[Array, Array]:
    """`fit_logits` for classes that are equally common. Examples with one label come in such a mix already."""
    if labels.ndim == 1:
        return fit_logits(logits, labels)
    weights = class_weights(labels, logits.shape[-1]).ravel()
    rows = evenly_by_weight(weights, min(labels.size, len(labels) * FITTED_STEPS))
    return fit_logits(logits.reshape(labels.size, -1)[rows], labels.ravel()[rows])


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
