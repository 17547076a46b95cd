"""Classification and regression: tasks over a data set that lives on the device."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from neuroevo import noise as gaussian
from neuroevo.data import Examples, prepare_splits
from neuroevo.decoding import Decoding
from neuroevo.errors import UsageError, check_choice, check_count, check_number
from neuroevo.net import Net, Output
from neuroevo.problem import Episode, Task

Loss = Callable[[Array, Array], Array]
SCORED_AT_ONCE = 4096  # steps; bounds the memory that scoring a whole split needs


class Split(NamedTuple):
    x: Any  # float32 [N, T, C], or spikes packed 8 to a byte: uint8 [N, T, ceil(C / 8)]
    lengths: Any
    y: Any


def as_split(examples: Examples) -> Split:
    return Split(examples.x, examples.lengths, examples.y)


def respond(
    net: Net, decoding: Decoding, channels: int, example: Split, key: Array | None = None, record: bool = False
) -> tuple[Array, Output]:
    """The pooled readout for one example, and all that the net gave."""
    x = example.x
    if x.dtype == jnp.uint8:
        x = jnp.unpackbits(x, axis=-1, count=channels, bitorder="little").astype(bool)
    output = net(x, length=example.lengths, key=key, record=record)
    return decoding.pool(output.readout, example.lengths), output


def map_examples(function: Callable[[Split], Any], split: Split) -> Any:
    count, steps = split.x.shape[:2]
    rounds = -(-count * steps // SCORED_AT_ONCE)
    size = -(-count // rounds)
    # Whole batches only: a smaller last one would be compiled separately.
    rows = jnp.minimum(jnp.arange(-(-count // size) * size), count - 1).reshape(-1, size)
    results = jax.lax.map(lambda chosen: jax.vmap(function)(jax.tree.map(lambda x: x[chosen], split)), rows)
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:count], results)


def _cross_entropy(logits: Array, label: Array) -> Array:
    return jax.nn.logsumexp(logits) - jnp.where(jnp.arange(logits.size) == label, logits, 0.0).sum()


def _error(logits: Array, label: Array) -> Array:
    return (jnp.argmax(logits) != label).astype(jnp.float32)


CLASS_LOSSES: dict[str, Loss] = {"cross_entropy": _cross_entropy, "error": _error}
VALUE_LOSSES: dict[str, Loss] = {"mse": lambda a, b: ((a - b) ** 2).mean(), "mae": lambda a, b: jnp.abs(a - b).mean()}


def classification(
    *,
    train: Any,
    test: Any = None,
    validation: Any = None,
    batch: int = 64,
    readout: str = "mean",
    loss: str | Loss = "cross_entropy",
    noise: float = 0.0,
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
        noise: the deviation of noise added to analog training inputs, as a share of each channel's own.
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
    return _task(splits, len(labels), decoding, measure, "accuracy", batch, noise, defaults)


def regression(
    *,
    train: Any,
    test: Any = None,
    validation: Any = None,
    batch: int = 64,
    readout: str = "mean",
    loss: str | Loss = "mse",
    noise: float = 0.0,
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

    def measure(prediction: Array, example: Split) -> tuple[Array, Array, dict[str, Array]]:
        target = (example.y - offset.astype(np.float32)) / spread.astype(np.float32)

        def average(function: Loss) -> Array:
            if readout != "steps":
                return function(prediction, target)
            return jax.vmap(function)(prediction, target).mean(where=jnp.arange(len(target)) < example.lengths)

        return average(chosen), 1 - average(VALUE_LOSSES["mse"]), {}

    decoding = Decoding(readout=readout, offset=tuple(offset.tolist()), spread=tuple(spread.tolist()))
    return _task(splits, len(offset), decoding, measure, "r2", batch, noise, defaults)


def _loss(loss: str | Loss, known: Mapping[str, Loss]) -> Loss:
    if callable(loss):
        return loss
    check_choice("loss", loss, known)
    return known[loss]


def _general_defaults(train: Examples) -> dict[str, Any]:
    """Settings from the data's shape alone."""
    steps = float(train.lengths.mean())
    ticks = 1 if train.spikes and steps > 1 else int(np.clip(round(24 / steps), 1, 12))
    return {"network": {"ticks": ticks}, "generations": 500}


def _task(
    splits: Mapping[str, Examples],
    outputs: int,
    decoding: Decoding,
    measure: Callable[[Array, Split], tuple[Array, Array, dict[str, Array]]],
    score_name: str,
    batch: int,
    noise: float,
    defaults: Mapping[str, Any] | None,
) -> Task:
    check_count("batch", batch, high=10**6)
    check_number("noise", noise)
    train = splits["train"]
    channels, deviation = train.channels, None
    if noise and not train.spikes:
        deviation = noise * train.x[np.arange(train.x.shape[1]) < train.lengths[:, None]].std(0, dtype=float)

    def one(net: Net, example: Split, key: Array | None = None) -> tuple[Array, Array, dict[str, Any]]:
        pooled, output = respond(net, decoding, channels, example, key)
        loss, score, extra = measure(pooled, example)
        if jnp.shape(loss):
            raise UsageError(f"loss must return a scalar for one example, but returns shape {list(jnp.shape(loss))}.")
        return loss, score, extra | {"activity": output.activity}

    def fitness(net: Net, key: Array, split: Split) -> Any:
        rows_key, noise_key, encoder_key = jax.random.split(key, 3)
        count = len(split.x)
        if batch < count:  # with many examples, repeats are rare and a shuffle of them all is dear
            rows = jax.random.choice(rows_key, count, (batch,), replace=count > 16 * batch)
            split = jax.tree.map(lambda x: x[rows], split)
        if deviation is not None:
            split = split._replace(x=split.x + deviation.astype(np.float32) * gaussian.normal(noise_key, split.x.shape))
        loss, score, extra = jax.vmap(one, (None, 0, 0))(net, split, jax.random.split(encoder_key, len(split.x)))
        return -loss.mean(), {score_name: score.mean(), "activity": extra["activity"]}

    def score(net: Net, key: Array, split: Split) -> Any:
        loss, scores, extra = map_examples(lambda example: one(net, example), split)
        return scores, extra | {"loss": loss}

    def record(net: Net, key: Array, split: Split) -> Episode:
        row = jax.random.randint(key, (), 0, len(split.x))
        example = jax.tree.map(lambda x: x[row], split)
        output = respond(net, decoding, channels, example, record=True)[1]
        return Episode(example.lengths, output.spikes or (), output.voltage or ())

    general, own = _general_defaults(train), dict(defaults or {})
    return Task(
        fitness,
        inputs=channels,
        outputs=outputs,
        data={name: as_split(examples) for name, examples in splits.items()},
        score=score,
        defaults=general | own | {"network": general["network"] | dict(own.get("network", {}))},
        decoding=replace(decoding, bin_width=train.bin_width),
        record=record,
    )
