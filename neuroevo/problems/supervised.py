"""Classification and regression: tasks over a data set that lives on the device."""

import functools
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from neuroevo.base import noise as gaussian
from neuroevo.base.errors import UsageError, check_choice, check_count, check_number
from neuroevo.data import Examples, Recipe, splits
from neuroevo.data.examples import within
from neuroevo.data.labels import Label, listing
from neuroevo.data.matching import channel_means
from neuroevo.data.splits import Division, Pool
from neuroevo.model import matching
from neuroevo.model.batches import Split, as_split, respond
from neuroevo.model.decoding import Decoding
from neuroevo.model.faults import draw_faults, map_examples
from neuroevo.model.net import Activity, Net
from neuroevo.model.policy import Policy
from neuroevo.problems import baselines, objectives
from neuroevo.problems.defaults import SMALLEST_BATCH, batch_for, for_data, noise_for, without_outliers
from neuroevo.problems.objectives import Loss
from neuroevo.problems.task import DataSet, Episode, ForPolicy, Purpose, Task, data_set

Source = Any  # `(x, y)`, or anything else that `splits.collect` reads
Result = tuple[Array, dict[str, Array | Activity]]  # a fitness or scores, and metrics

CALIBRATION_EXAMPLES = 2048  # at most, for a policy
BLOCK = 2**20  # values of the training set that are copied at once
RARE, STRAY = 0.25, 5  # a class is rare with under this share of the mean count, and at least so many labels


class Settings(NamedTuple):
    """The arguments of `classification` and `regression`, but for the data."""

    batch: int | None = None
    readout: str = "mean"
    loss: str | Loss | None = None
    noise: float | None = None
    calibrate: bool = True
    class_weight: str = "auto"
    defaults: Mapping[str, Any] | None = None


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
    class_weight: Literal["auto", "balanced", "none"] | None = "auto",
    defaults: Mapping[str, Any] | None = None,
) -> Task:
    """A task whose fitness is minus the loss on a batch, and whose score is accuracy.

    Args:
        train: `(x, y)`, with x `[N, C]`, `[N, T, C]` or a list of `[T_i, C]`; boolean x means spikes. y has a
            label for each example, or for each step, where -1, NaN or None marks a step without one.
        test: likewise, or the share of `train` to split off (0.2).
        validation: likewise (0.15).
        batch: examples in each generation: by default 32, or down to 8 of long series with a label for each step.
        readout: how a sequence's readouts pool: mean, max or last. With a label for each step they do not.
        loss: cross_entropy, bounded, error, or a function of one example's `(logits, class index)`. By default
            cross_entropy, or bounded with a label for each step.
        noise: the deviation of noise added to analog training inputs, as a share of each channel's own
            (by default, more for fewer examples).
        calibrate: fit the level and scale of the outputs to each batch before the loss, and those of a policy to the
            training set. A mutation shifts all examples' outputs by far more than they differ, and this removes that.
        class_weight: with "balanced" every class counts alike, and the score is balanced accuracy. With "none" every
            example does. By default classes are balanced if one has under a quarter of the mean count.
        defaults: tuned settings, as for `ne.Task`.
    """
    check_choice("class_weight", class_weight or "none", ("auto", "balanced", "none"))
    settings = Settings(batch, readout, loss, noise, calibrate, class_weight or "none", defaults)
    return _new_task(train, validation, test, settings, classes=True)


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
    score is R².
    """
    settings = Settings(batch, readout, loss, noise, calibrate, "none", defaults)
    return _new_task(train, validation, test, settings, classes=False)


def _new_task(train: Source, validation: Source, test: Source, settings: Settings, *, classes: bool) -> Task:
    check_choice("readout", settings.readout, ("mean", "max", "last"))
    pool = splits.collect(train, validation, test, classes=classes)
    division = splits.divide(pool)
    decoding = _decoding(division.sets["train"], pool.labels, settings)
    return _task(pool, division, decoding, settings, functools.partial(_for_policy, pool, settings, decoding))


def _decoding(train: Examples, labels: tuple[Label, ...] | None, settings: Settings) -> Decoding:
    """What the outputs of a network that learns from these examples mean."""
    y = np.asarray(train.y)
    decoding = Decoding(
        labels=labels,
        readout="steps" if y.ndim == (2 if labels else 3) else settings.readout,
        bin_width=train.bin_width,
        spikes=bool(train.spikes),
        recipe=train.recipe,
    )
    if labels:
        balanced = _is_uneven(y) if settings.class_weight == "auto" else settings.class_weight == "balanced"
        return replace(decoding, balanced=balanced)
    targets = (y[within(train.lengths, y.shape[1])] if y.ndim == 3 else y).astype(float)
    spread = np.where(targets.std(0) > 0, targets.std(0), 1.0)
    return replace(decoding, offset=tuple(targets.mean(0).tolist()), spread=tuple(spread.tolist()))


def _is_uneven(y: np.ndarray) -> bool:
    """Whether a class is so rare that a network could gain by ignoring it. A few stray labels make no class."""
    counts = np.bincount(y[y >= 0])
    return bool(((counts >= STRAY) & (counts < RARE * counts.mean())).any())


def for_testing(policy: Policy, examples: Examples) -> Task:
    """A task that only scores `policy` on `examples`. It needs no training set: the policy has its labels."""
    own, settings = policy.decoding, Settings(batch=1, noise=0.0, calibrate=False)
    examples = splits.prepare_test(examples, own.recipe or examples.recipe, policy.inputs, own.labels)
    pool = splits.collect_test(examples, own.labels)
    task = _for_policy(pool, settings, _decoding(examples, own.labels, settings), policy, "score")
    assert task._data_set is not None
    gone = "the run's validation examples are gone with their file. Name it again with --task.train FILE."
    return replace(task, _data_set=task._data_set._replace(spent={**task._data_set.spent, "validation": gone}))


def adapted(task: Task, policy: Policy, purpose: Purpose) -> Task:
    """A data task made again for a policy: with its columns, and without its training examples in a held-out set.

    Any other task is returned as it is.

    Args:
        purpose: to "score" it or "resume" its run, the task also takes its classes and units. To "start" a new run from
            it, the task keeps its own.
    """
    data = data_set(task)
    if data is None or data.for_policy is None or task.decoding is not data.fields["decoding"]:
        return task
    seen = policy.seen
    if policy.decoding == task.decoding and seen is not None and seen.has_layout_of(data.seen):
        result = replace(task, _data_set=data._replace(seen=seen, for_policy=None))
    else:
        changes = {name: getattr(task, name) for name, made in data.fields.items() if getattr(task, name) is not made}
        result = replace(data.for_policy(policy, purpose), **changes)
    object.__setattr__(result, "_origin", task._origin)
    return result


def _for_policy(pool: Pool, settings: Settings, usual: Decoding, policy: Policy, purpose: Purpose) -> Task:
    """`usual` is the decoding that the task has for a fresh network."""
    own, train = policy.decoding, pool.train
    keeps_outputs = purpose != "start" and own != matching.BARE
    if keeps_outputs:
        matching.require_same_purpose(usual, own)
        if own.labels is None and len(usual.offset) != policy.outputs:
            raise UsageError(f"the policy predicts {policy.outputs} targets, but the task has {len(usual.offset)}.")
    if own.recipe is not None and purpose != "score":
        _require_no_other_columns(train, own.recipe)
    labels = own.labels if keeps_outputs else pool.labels
    view = splits.framed(pool, _recipe_for(train, own), policy.inputs if own.recipe else train.channels, labels)
    if policy.seen is None or policy.seen.is_recorded:
        division = splits.divide_after(pool, view, policy.seen, trains=purpose != "score")
    else:
        division = _without_record(pool, view, own, purpose, lost=policy.seen.lost)

    decoding = _decoding(division.sets["train"], labels, settings)
    if keeps_outputs:
        balanced = own.balanced if settings.class_weight == "auto" else decoding.balanced
        decoding = replace(decoding, balanced=balanced, offset=own.offset, spread=own.spread)
    if purpose == "score" and keeps_outputs:
        decoding = replace(decoding, readout=own.readout, spikes=decoding.spikes if own.spikes is None else own.spikes)
    elif purpose == "score":  # its bare readout is what `predict` gives
        decoding = replace(decoding, offset=own.offset, spread=own.spread)
    return _task(pool, division, decoding, settings, None)


def _recipe_for(train: Examples, own: Decoding) -> Recipe:
    """How the task's data was read, with the channels of the policy."""
    if own.recipe is None:
        return train.recipe
    columns, bin_width = own.recipe.columns or train.recipe.columns, own.bin_width or train.bin_width
    return replace(train.recipe, columns=columns, bin_width=bin_width, origin=own.origin, fill=own.recipe.fill)


def _require_no_other_columns(train: Examples, recipe: Recipe) -> None:
    known = {column.name.casefold() for column in recipe.columns or ()}
    if known and (others := [each.name for each in train.recipe.columns or () if each.name.casefold() not in known]):
        raise UsageError(
            f"{train.source} has columns that are no inputs of the policy: {listing(others)}. Its own are "
            f"{listing(known)}. Rename them, leave them out with --task.ignore, or start a run without that policy."
        )


def _without_record(pool: Pool, view: Pool, own: Decoding, purpose: Purpose, *, lost: bool) -> Division:
    """For a policy that has learnt from examples, but cannot say which.

    On the data of its run they follow from the split of then. Its means of the training set show whether these are.
    """
    with warnings.catch_warnings(record=True) as said:
        division = splits.divide_as_before(pool, view)
    train, has_own_test = division.sets["train"], "test" in pool.files
    same_data = _has_means_of(train, own)
    if same_data is None:  # to score a policy on new data, one may give it for both splits
        same_data = not lost and not (purpose == "score" and has_own_test and division.spent)
    if same_data:
        for warning in said:
            warnings.warn(warning.message, stacklevel=1)
        return division
    division = splits.divide_after(pool, view, None, trains=purpose != "score")
    if has_own_test:
        return division
    reason = (
        f"{train.source} is not the data of the policy's run, and the policy is from a release that kept no record of "
        "its examples, so a test set that is split off could hold some that it was trained on. Restore that data, or "
        "give new examples with --task.test FILE (test= in Python)."
    )
    return division._replace(spent={"test": reason})


def _has_means_of(train: Examples, own: Decoding) -> bool | None:
    """Whether the means that a policy keeps of its training set are those of these examples. None if it keeps none."""
    pairs = []
    if own.recipe is not None and own.recipe.fill is not None:  # filling gaps with a mean does not change it
        pairs.append((channel_means(train), own.recipe.fill))
    if own.labels is None and np.asarray(train.y).dtype.kind == "f":
        pairs.append((_decoding(train, None, Settings()).offset, own.offset))
    if not pairs:
        return None
    return all(len(found) == len(stored) and np.allclose(found, stored, 1e-5, 1e-7) for found, stored in pairs)


def _standardised(examples: Examples, decoding: Decoding) -> Examples:
    y = (np.asarray(examples.y) - np.array(decoding.offset)) / np.array(decoding.spread)
    return replace(examples, y=y.astype(np.float32))


def _by_rows(pool: Pool) -> dict[str, tuple[Any, ...]]:
    """What a run folder keeps a digest of, to notice other data. No rule for splits and no policy bears on it."""
    sets, gaps = splits.sets_by_rows(pool)
    if pool.labels is None:
        decoding = _decoding(sets["train"], None, Settings())
        sets = {name: _standardised(examples, decoding) for name, examples in sets.items()}
    return {name: (*as_split(examples), gaps.get(name)) for name, examples in sets.items()}


def _task(pool: Pool, division: Division, decoding: Decoding, settings: Settings, for_policy: ForPolicy | None) -> Task:
    sets = division.sets
    if decoding.labels:
        loss = settings.loss or ("bounded" if decoding.readout == "steps" else "cross_entropy")
        objective, outputs = objectives.for_classes(loss, decoding, settings.calibrate), len(decoding.labels)
    else:
        sets = {name: _standardised(examples, decoding) for name, examples in sets.items()}
        objective = objectives.for_values(settings.loss or "mse", decoding, settings.calibrate)
        outputs = np.asarray(sets["train"].y).shape[-1]
    as_read, train = sets["train"], without_outliers(sets["train"])
    batch = batch_for(train, decoding.readout) if settings.batch is None else settings.batch
    check_count("batch", batch, high=10**6)
    noise = noise_for(train) if settings.noise is None else settings.noise
    check_number("noise", noise)
    deviation = noise * _deviation(train) if noise and not train.spikes else None
    channels = train.channels
    fit = objective.fit if min(batch, len(train)) >= SMALLEST_BATCH else None
    # Where a class is rare, most batches would lack it, and no weight could help. So each class is drawn equally often.
    draws_classes = decoding.balanced and decoding.readout != "steps"

    def one(net: Net, example: Split, key: Array | None = None) -> tuple[Array, Activity]:
        pooled, output = respond(net if key is None else draw_faults(net, key), decoding, channels, example, key)
        return pooled, output.activity

    def fitness(net: Net, key: Array, split: Split) -> Result:
        rows_key, noise_key, encoder_key = jax.random.split(key, 3)
        count = len(split.x)
        if draws_classes:
            rows = jax.random.choice(
                rows_key, count, (min(batch, count),), p=objectives.class_weights(split.y, outputs)
            )
        else:  # with many examples, repeats are rare and a shuffle of them all is expensive
            rows = jax.random.choice(rows_key, count, (min(batch, count),), replace=count > 16 * batch)
        split = jax.tree.map(lambda x: x[rows], split)
        if deviation is not None:
            split = split._replace(x=_add_noise(noise_key, split.x, deviation))
        pooled, activity = jax.vmap(one, (None, 0, 0))(net, split, jax.random.split(encoder_key, len(split.x)))
        factor, offset = fit(pooled, split.y) if fit else (1.0, 0.0)
        losses, scores, _ = objective.of_batch(factor * pooled + offset, split)
        return -losses.mean(), {objective.name: scores.mean(), "activity": activity}

    def score(net: Net, key: Array, split: Split) -> Result:
        pooled, activity = map_examples(one, net, split, key)
        losses, scores, metrics = objective.of_split(pooled, split)
        return scores, {**metrics, "loss": losses, "activity": activity}

    def calibrate(net: Net, split: Split) -> tuple[Array, Array]:
        assert fit is not None
        rows: Array | slice = slice(None, None, -(-len(split.x) // CALIBRATION_EXAMPLES))
        if draws_classes:
            count = min(2 * len(split.x), CALIBRATION_EXAMPLES)
            rows = objectives.evenly_by_weight(objectives.class_weights(split.y, outputs), count)
        some = jax.tree.map(lambda x: x[rows], split)
        return fit(map_examples(lambda net, example: one(net, example)[0], net, some), some.y)

    def record(net: Net, key: Array, split: Split) -> Episode:
        row = jax.random.randint(key, (), 0, len(split.x), jnp.int32)
        example = jax.tree.map(lambda x: x[row], split)
        output = respond(net, decoding, channels, example, record=True)[1]
        return Episode(example.lengths, output.spikes or (), output.voltage or ())

    task = Task(
        fitness,
        inputs=channels,
        outputs=outputs,
        data={name: as_split(examples) for name, examples in (sets | {"train": train}).items()},
        score=score,
        defaults=settings.defaults,
        decoding=decoding,
        record=record,
        calibrate=calibrate if fit else None,
        _suggest=functools.partial(for_data, train, decoding.readout, batch),
        _settled={
            "batch": int(batch),
            "noise": float(noise),
            "class_weight": "balanced" if decoding.balanced else "none",
            **{name: steps for name in ("window", "stride") if (steps := getattr(train.recipe, name))},
        },
    )
    fields = {name: value for name, value in vars(task).items() if not name.startswith("_")}
    data = DataSet(
        score=objective.name,
        usual=settings.calibrate and settings.loss in (None, "cross_entropy", "bounded", "mse"),
        seen=division.seen,
        clusters=division.clusters,
        spent=division.spent,
        baselines=functools.cache(lambda: baselines.scores(as_read, sets["test"], objective.name)),
        as_given=functools.partial(_by_rows, pool),
        fields=fields,
        for_policy=for_policy,
    )
    return replace(task, _data_set=data)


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
