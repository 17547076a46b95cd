"""Classification and regression: tasks over a data set that lives on the device."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from neuroevo.base import noise as gaussian
from neuroevo.base.errors import check_choice, check_count, check_number
from neuroevo.data import Examples, prepare_splits, prepare_test
from neuroevo.model.batches import Split, as_task_data, map_examples, refilled, respond
from neuroevo.model.decoding import Decoding
from neuroevo.model.net import Activity, Net
from neuroevo.model.policy import Policy
from neuroevo.problems import gradient_tuning, objectives, traits, tuning
from neuroevo.problems.objectives import Loss, Objective
from neuroevo.problems.task import SPLITS, Episode, Task

Source = Any  # `(x, y)`, or anything else that `prepare_splits` reads
Result = tuple[Array, dict[str, Array | Activity]]  # a fitness or scores, and metrics

CALIBRATION_EXAMPLES = 2048  # at most, for a policy
BLOCK = 2**20  # values of the training set that are copied at once


def classification(
    *,
    train: Source,
    test: Source = None,
    validation: Source = None,
    batch: int | None = None,
    readout: str = "mean",
    loss: str | Loss | None = None,
    noise: float | None = None,
    calibrate: bool = True,
    defaults: Mapping[str, Any] | None = None,
) -> Task:
    """A task whose fitness is minus the loss on a batch, and whose score is accuracy.

    Args:
        train: `(x, y)`, with x `[N, C]`, `[N, T, C]` or a list of `[T_i, C]`; boolean x means spikes. y has a
            label for each example, or for each step, where -1, NaN or None marks a step without one.
        test: likewise, or the share of `train` to split off (0.2).
        validation: likewise (0.15).
        batch: examples in each generation: by default 32, or from 8 to 64 where that suits the data.
        readout: how a sequence's readouts pool: mean, max or last. With a label for each step they do not.
        loss: cross_entropy, bounded, error, or a function of one example's `(logits, class index)`. By default
            cross_entropy, or bounded with a label for each step.
        noise: the deviation of noise added to analog training inputs, as a share of each channel's own
            (by default, more for fewer examples).
        calibrate: fit the level and scale of the outputs to each batch before the loss, and those of a policy to the
            training set. A mutation shifts all examples' outputs by far more than they differ, and this removes that.
        defaults: tuned settings, as for `ne.Task`.
    """
    check_choice("readout", readout, ("mean", "max", "last"))
    splits, labels = prepare_splits(train, validation, test, classes=True)
    assert labels is not None
    if np.asarray(splits["train"].y).ndim == 2:
        readout = "steps"
    decoding = Decoding(labels=tuple(labels), readout=readout)
    if loss is None:
        loss = "bounded" if readout == "steps" else "cross_entropy"
    objective = objectives.for_classes(loss, decoding, calibrate)
    return _task(splits, len(labels), decoding, objective, batch, noise, defaults)


def regression(
    *,
    train: Source,
    test: Source = None,
    validation: Source = None,
    batch: int | None = None,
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
    targets = np.asarray(splits["train"].y, float)
    if targets.ndim == 3:
        readout, targets = "steps", targets[np.arange(targets.shape[1]) < splits["train"].lengths[:, None]]
    offset, spread = targets.mean(0), np.where(targets.std(0) > 0, targets.std(0), 1.0)
    decoding = Decoding(readout=readout, offset=tuple(offset.tolist()), spread=tuple(spread.tolist()))
    splits = {name: _standardised(split, decoding) for name, split in splits.items()}
    objective = objectives.for_values(loss, decoding, calibrate)
    return _task(splits, len(offset), decoding, objective, batch, noise, defaults)


def for_testing(policy: Policy, examples: Examples) -> Task:
    """A task that only scores `policy` on `examples`. It needs no training set: the policy has its labels."""
    decoding = policy.decoding
    examples = prepare_test(examples, decoding.recipe or examples.recipe, policy.inputs, decoding.labels)
    if decoding.labels:
        objective = objectives.for_classes("cross_entropy", decoding, calibrate=False)
    else:
        objective = objectives.for_values("mse", decoding, calibrate=False)
        examples = _standardised(examples, decoding)
    return _task(dict.fromkeys(SPLITS, examples), policy.outputs, decoding, objective, 1, 0.0, None)


def _standardised(examples: Examples, decoding: Decoding) -> Examples:
    y = (np.asarray(examples.y) - np.array(decoding.offset)) / np.array(decoding.spread)
    return replace(examples, y=y.astype(np.float32))


def _task(
    splits: Mapping[str, Examples],
    outputs: int,
    decoding: Decoding,
    objective: Objective,
    batch: int | None,
    noise: float | None,
    defaults: Mapping[str, Any] | None,
) -> Task:
    train = splits["train"]
    found = traits.measure(train)
    batch = tuning.batch_for(train, found) if batch is None else batch
    check_count("batch", batch, high=10**6)
    noise = tuning.noise_for(train, found) if noise is None else noise
    check_number("noise", noise)
    deviation = noise * _deviation(train) if noise and not train.spikes else None
    decoding = replace(decoding, bin_width=train.bin_width, spikes=bool(train.spikes), recipe=train.recipe)
    channels = train.channels
    fit = objective.fit if min(batch, len(train)) >= tuning.SMALLEST_BATCH else None

    def used(net: Net) -> Decoding:
        return net._decoding or decoding

    def one(net: Net, example: Split, key: Array | None = None) -> tuple[Array, Activity]:
        pooled, output = respond(net, used(net), channels, example, key)
        return pooled, output.activity

    def fitness(net: Net, key: Array, split: Split) -> Result:
        rows_key, noise_key, encoder_key = jax.random.split(key, 3)
        count = len(split.x)  # with many examples, repeats are rare and a shuffle of them all is dear
        rows = jax.random.choice(rows_key, count, (min(batch, count),), replace=count > 16 * batch)
        split = jax.tree.map(lambda x: x[rows], split)
        if deviation is not None:
            split = split._replace(x=_add_noise(noise_key, split.x, deviation))
        pooled, activity = jax.vmap(one, (None, 0, 0))(net, split, jax.random.split(encoder_key, len(split.x)))
        factor, offset = fit(pooled, split.y) if fit else (1.0, 0.0)
        losses, scores, _ = objective.measure(factor * pooled + offset, split, used(net))
        return -losses.mean(), {objective.name: scores.mean(), "activity": activity}

    def score(net: Net, key: Array, split: Split) -> Result:
        split = refilled(split, used(net))
        pooled, activity = map_examples(lambda example: one(net, example), split)
        losses, scores, metrics = objective.measure(pooled, split, used(net))
        return scores, {**metrics, "loss": losses, "activity": activity}

    def calibrate(net: Net, split: Split) -> tuple[Array, Array]:
        assert fit is not None
        stride = -(-len(split.x) // CALIBRATION_EXAMPLES)
        some = jax.tree.map(lambda x: x[::stride], split)
        return fit(map_examples(lambda example: one(net, example)[0], some), some.y)

    def record(net: Net, key: Array, split: Split) -> Episode:
        row = jax.random.randint(key, (), 0, len(split.x), jnp.int32)
        example = jax.tree.map(lambda x: x[row], split)
        output = respond(net, used(net), channels, example, record=True)[1]
        return Episode(example.lengths, output.spikes or (), output.voltage or ())

    general = tuning.for_data(train, found, outputs, batch, decoding.readout)
    return Task(
        fitness,
        inputs=channels,
        outputs=outputs,
        data={name: as_task_data(examples) for name, examples in splits.items()},
        score=score,
        defaults=tuning.overlay(general, defaults),
        gradient_defaults=gradient_tuning.for_data(train, batch, general["network"]["ticks"], defaults),
        decoding=decoding,
        record=record,
        calibrate=calibrate if fit else None,
        _hints=tuning.hints_for(train, found),
        _settled={"batch": int(batch), "noise": float(noise)},
    )


def _add_noise(key: Array, x: Array, deviation: np.ndarray) -> Array:
    """x `[N, T, C]` with Gaussian noise, whose level has the root mean square `deviation` `[C]`."""
    count, steps, channels = x.shape
    # Each example gets its own level, so that clean inputs are among those that the network learns.
    levels = np.linspace(0, np.sqrt(3), count + 2)[1:-1, None, None] * deviation
    z = gaussian.normal(key, (count, steps + 1, channels))
    # One part holds through an example: pooling over time would average the other away.
    return x + levels.astype(np.float32) * (z[:, 1:] + 0.5 * z[:, :1])


def _deviation(examples: Examples) -> np.ndarray:
    """Each channel's standard deviation, without padding. It copies a block of examples at a time."""
    rows, steps = max(1, BLOCK // examples.x[0].size), np.arange(examples.x.shape[1])

    def blocks() -> Iterator[np.ndarray]:
        for start in range(0, len(examples), rows):
            valid = steps < examples.lengths[start : start + rows, None]
            yield examples.x[start : start + rows][valid].astype(float)

    count = examples.lengths.sum()
    mean = sum(block.sum(0) for block in blocks()) / count
    return np.sqrt(sum(((block - mean) ** 2).sum(0) for block in blocks()) / count)
