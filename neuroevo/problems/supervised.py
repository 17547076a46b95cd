"""Classification and regression: tasks over a data set that lives on the device."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from neuroevo.base import noise as gaussian
from neuroevo.base.errors import UsageError, check_choice, check_count, check_number
from neuroevo.data import Examples, prepare_splits
from neuroevo.model.batches import Split, as_split, map_examples, respond
from neuroevo.model.decoding import Decoding
from neuroevo.model.net import Net
from neuroevo.problems import tuning
from neuroevo.problems.task import Episode, Task

Loss = Callable[[Array, Array], Array]
SPREAD = 3.0  # the root mean square of calibrated logits
SMALLEST_BATCH, CALIBRATION_EXAMPLES = 8, 2048  # for calibrating a candidate, and at most for a policy


class Objective(NamedTuple):
    name: str  # of the score
    measure: Callable[[Array, Split], tuple[Array, Array, dict[str, Array]]]  # an example's loss, score and metrics
    fit: Callable[[Array, Array], tuple[Array, Array]] | None  # the factor and offsets that suit outputs to targets


def _cross_entropy(logits: Array, label: Array) -> Array:
    return jax.nn.logsumexp(logits) - jnp.where(jnp.arange(logits.size) == label, logits, 0.0).sum()


def _error(logits: Array, label: Array) -> Array:
    return (jnp.argmax(logits) != label).astype(jnp.float32)


def _fit_logits(logits: Array, labels: Array) -> tuple[Array, Array]:
    """Scales logits to one spread, and shifts each class's until it is predicted about as often as it occurs."""
    mean = logits.mean(0)
    factor = SPREAD * jax.lax.rsqrt(((logits - mean) ** 2).mean() + 1e-6)
    counts = jax.nn.one_hot(labels, len(mean)).sum(0) + 0.5
    offset = jnp.log(counts / counts.sum()) - factor * mean
    return factor, offset + jnp.log(counts / (jax.nn.softmax(factor * logits + offset).sum(0) + 0.5))


def _fit_values(values: Array, targets: Array) -> tuple[Array, Array]:
    """Least squares, with a factor that is never negative."""
    centred = values - values.mean(0)
    factor = jnp.maximum((centred * targets).mean() / ((centred**2).mean() + 1e-6), 1e-3)
    return factor, targets.mean(0) - factor * values.mean(0)


CLASS_LOSSES: dict[str, Loss] = {"cross_entropy": _cross_entropy, "error": _error}
VALUE_LOSSES: dict[str, Loss] = {"mse": lambda a, b: ((a - b) ** 2).mean(), "mae": lambda a, b: jnp.abs(a - b).mean()}


def classification(
    *,
    train: Any,
    test: Any = None,
    validation: Any = None,
    batch: int = 32,
    readout: str = "mean",
    loss: str | Loss = "cross_entropy",
    noise: float | None = None,
    calibrate: bool = True,
    defaults: Mapping[str, Any] | None = None,
) -> Task:
    """A task whose fitness is minus the loss on a batch, and whose score is accuracy.

    Args:
        train: `(x, y)`, with x `[N, C]`, `[N, T, C]` or a list of `[T_i, C]`; boolean x means spikes.
        test: likewise, or the share of `train` to split off (0.2).
        validation: likewise (0.15).
        batch: examples in each generation.
        readout: how a sequence's readouts pool: mean, max or last.
        loss: cross_entropy, error, or a function of one example's `(logits, class index)`.
        noise: the deviation of noise added to analog training inputs, as a share of each channel's own
            (by default, more for fewer examples).
        calibrate: fit the level and scale of the outputs to each batch before the loss, and those of a policy to the
            training set. A mutation shifts all examples' outputs by far more than they differ, and this removes that.
        defaults: tuned settings, as for `ne.Task`.
    """
    check_choice("readout", readout, ("mean", "max", "last"))
    splits, labels = prepare_splits(train, validation, test, classes=True)
    assert labels is not None
    chosen = _loss(loss, CLASS_LOSSES)

    def measure(logits: Array, example: Split) -> tuple[Array, Array, dict[str, Array]]:
        extra = {"label": example.y, "prediction": jnp.argmax(logits)}
        return chosen(logits, example.y), 1 - _error(logits, example.y), extra

    decoding = Decoding(labels=tuple(labels), readout=readout)
    objective = Objective("accuracy", measure, _fit_logits if calibrate else None)
    return _task(splits, len(labels), decoding, objective, batch, noise, defaults)


def regression(
    *,
    train: Any,
    test: Any = None,
    validation: Any = None,
    batch: int = 32,
    readout: str = "mean",
    loss: str | Loss = "mse",
    noise: float | None = None,
    calibrate: bool = True,
    defaults: Mapping[str, Any] | None = None,
) -> Task:
    """Like `classification`, for targets `[N]`, `[N, O]`, or one for each step, `[N, T, O]`.

    Targets are standardised, and `loss` is mse, mae or a function of `(prediction, target)` in those units. The
    score is 1 - squared error / the variance of the training targets.
    """
    check_choice("readout", readout, ("mean", "max", "last"))
    splits, _ = prepare_splits(train, validation, test, classes=False)
    targets, chosen = np.asarray(splits["train"].y, float), _loss(loss, VALUE_LOSSES)
    if targets.ndim == 3:
        readout, targets = "steps", targets[np.arange(targets.shape[1]) < splits["train"].lengths[:, None]]
    offset, spread = targets.mean(0), np.where(targets.std(0) > 0, targets.std(0), 1.0)

    splits = {
        name: replace(split, y=((split.y - offset) / spread).astype(np.float32)) for name, split in splits.items()
    }

    def measure(prediction: Array, example: Split) -> tuple[Array, Array, dict[str, Array]]:
        target = example.y

        def average(function: Loss) -> Array:
            if readout != "steps":
                return function(prediction, target)
            return jax.vmap(function)(prediction, target).mean(where=jnp.arange(len(target)) < example.lengths)

        return average(chosen), 1 - average(VALUE_LOSSES["mse"]), {}

    decoding = Decoding(readout=readout, offset=tuple(offset.tolist()), spread=tuple(spread.tolist()))
    objective = Objective("r2", measure, _fit_values if calibrate and readout != "steps" else None)
    return _task(splits, len(offset), decoding, objective, batch, noise, defaults)


def _loss(loss: str | Loss, known: Mapping[str, Loss]) -> Loss:
    if callable(loss):
        return loss
    check_choice("loss", loss, known)
    return known[loss]


def _task(
    splits: Mapping[str, Examples],
    outputs: int,
    decoding: Decoding,
    objective: Objective,
    batch: int,
    noise: float | None,
    defaults: Mapping[str, Any] | None,
) -> Task:
    check_count("batch", batch, high=10**6)
    train = splits["train"]
    noise = tuning.noise_for(train) if noise is None else noise
    check_number("noise", noise)
    channels, deviation = train.channels, None
    if noise and not train.spikes:
        deviation = noise * train.x[np.arange(train.x.shape[1]) < train.lengths[:, None]].std(0, dtype=float)

    fit = objective.fit if min(batch, len(train)) >= SMALLEST_BATCH else None

    def one(net: Net, example: Split, key: Array | None = None) -> tuple[Array, Any]:
        pooled, output = respond(net, decoding, channels, example, key)
        return pooled, output.activity

    def measure(pooled: Array, split: Split) -> tuple[Array, Array, dict[str, Array]]:
        losses, scores, metrics = jax.vmap(objective.measure)(pooled, split)
        if losses.ndim > 1:
            raise UsageError(f"loss must return a scalar for one example, but returns shape {list(losses.shape[1:])}.")
        return losses, scores, metrics

    def fitness(net: Net, key: Array, split: Split) -> Any:
        rows_key, noise_key, encoder_key = jax.random.split(key, 3)
        count = len(split.x)  # with many examples, repeats are rare and a shuffle of them all is dear
        rows = jax.random.choice(rows_key, count, (min(batch, count),), replace=count > 16 * batch)
        split = jax.tree.map(lambda x: x[rows], split)
        if deviation is not None:
            # Each example gets its own level, so that clean inputs are among those that the network learns.
            levels = np.linspace(0, np.sqrt(3), len(split.x) + 2)[1:-1, None, None] * deviation
            z = gaussian.normal(noise_key, (len(split.x), split.x.shape[1] + 1, channels))
            # One part holds through an example: pooling over time would average the other away.
            split = split._replace(x=split.x + np.float32(levels) * (z[:, 1:] + 0.5 * z[:, :1]))
        pooled, activity = jax.vmap(one, (None, 0, 0))(net, split, jax.random.split(encoder_key, len(split.x)))
        factor, offset = fit(pooled, split.y) if fit else (1.0, 0.0)
        losses, scores, _ = measure(factor * pooled + offset, split)
        return -losses.mean(), {objective.name: scores.mean(), "activity": activity}

    def score(net: Net, key: Array, split: Split) -> Any:
        pooled, activity = map_examples(lambda example: one(net, example), split)
        losses, scores, metrics = measure(pooled, split)
        return scores, metrics | {"loss": losses, "activity": activity}

    def calibrate(net: Net, split: Split) -> tuple[Array, Array]:
        assert fit is not None
        some = jax.tree.map(lambda x: x[:: -(-len(x) // CALIBRATION_EXAMPLES)], split)
        return fit(map_examples(lambda example: one(net, example)[0], some), some.y)

    def record(net: Net, key: Array, split: Split) -> Episode:
        row = jax.random.randint(key, (), 0, len(split.x))
        example = jax.tree.map(lambda x: x[row], split)
        output = respond(net, decoding, channels, example, record=True)[1]
        return Episode(example.lengths, output.spikes or (), output.voltage or ())

    return Task(
        fitness,
        inputs=channels,
        outputs=outputs,
        data={name: as_split(examples) for name, examples in splits.items()},
        score=score,
        defaults=tuning.overlay(tuning.for_data(train, outputs, batch, decoding.readout), defaults),
        decoding=replace(decoding, bin_width=train.bin_width),
        record=record,
        calibrate=calibrate if fit else None,
    )
