"""NAME_test.c: an episode's inputs, what the policy answers to them, and a program that compares."""

import dataclasses
import math
import string
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from neuroevo.base.errors import UsageError
from neuroevo.data.examples import within
from neuroevo.formats.c import decoder
from neuroevo.formats.c.source import Source, initialised, literal, packaged, rom
from neuroevo.model import precision, space_coding, windows
from neuroevo.model.actions import Discrete
from neuroevo.model.batches import Split
from neuroevo.model.decoding import Decoding
from neuroevo.model.net import Net, is_exact
from neuroevo.model.policy import Policy

Recording = Any  # an episode from `ne.rollout`, observations with a first axis of steps, or a task with a test set

TOLERANCE = 1e-5  # of a float network's output, against its size or 1


class Expected(NamedTuple):
    inputs: np.ndarray  # [T, inputs], as the C takes them
    outputs: np.ndarray  # [T, outputs]
    results: np.ndarray  # [T]
    resets: np.ndarray  # bool [T]: the steps before which the state is reset
    labels: np.ndarray  # [T]: the right class, where a step's result counts for the score, and else -1


def expected(policy: Policy, recording: Recording) -> Expected:
    """What the policy itself makes of a recording, in the terms of the C interface."""
    if hasattr(recording, "fitness"):
        x, resets, labels = _test_set(policy, recording)
    else:
        x = _inputs(policy, recording)
        resets, labels = np.arange(len(x)) == 0, np.full(len(x), -1)
    return Expected(x, *_answers(policy, x, resets), resets, labels)


def joined(split: Split, channels: int) -> np.ndarray:
    """The examples, one after the other, as `[T, channels]`."""
    x = np.asarray(split.x)[within(np.asarray(split.lengths), split.x.shape[1])]
    return np.unpackbits(x, axis=1, count=channels, bitorder="little") if x.dtype == np.uint8 else x


def _test_set(policy: Policy, task: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Windows follow each other with no reset, as they do in firmware."""

    def meaning(decoding: Decoding) -> object:
        return decoding.recipe and (decoding.recipe.channel_names, decoding.origin, decoding.labels, decoding.window)

    if not meaning(task.decoding) or meaning(task.decoding) != meaning(policy.decoding) or task.inputs != policy.inputs:
        raise UsageError(
            "a task serves as the self-test only if it is a data set with the policy's columns and classes."
        )
    split = Split(*map(np.asarray, task.data["test"]))
    x, ends = joined(split, policy.inputs).astype(np.float32), np.cumsum(split.lengths)
    resets, labels = np.zeros(len(x), bool), np.full(len(x), -1)
    resets[0 if policy.window else ends - split.lengths] = True
    if policy.labels and split.y.ndim == 1:
        labels[ends - 1] = split.y
    elif policy.labels:
        labels = split.y[within(split.lengths, split.y.shape[1])]
    return x, resets, labels


def _answers(policy: Policy, x: np.ndarray, resets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The outputs and the results."""
    decoding = policy.decoding
    if decoding.needs_float64:
        decoding = dataclasses.replace(decoding, offset=(0.0,), spread=(1.0,))

    @jax.jit
    def replay(net: Net, x: Array, resets: Array) -> tuple[Array, Array]:
        rest = windows.reset(net, decoding, policy.outputs)

        def step(state: windows.State, given: tuple[Array, Array]) -> tuple[windows.State, tuple[Array, Array]]:
            row, reset = given
            state, readout = windows.step(net, decoding, windows.either(reset, rest, state), decoding.cast(row))
            return state, (readout, _numbers(decoding.act(readout, exact=is_exact(net))))

        return jax.lax.scan(step, rest, (x, resets))[1]

    readouts, answers = map(np.asarray, replay(policy.net(), x, resets))
    nothing = np.zeros(len(x), int)
    if isinstance(decoding.actions, Discrete):
        counts, choices = decoding.actions.count, answers.astype(int)
        if isinstance(counts, int):
            return readouts, choices[:, 0]
        if math.prod(counts) >= decoder.MOST_CHOICES:
            return readouts, nothing
        strides = [math.prod(counts[k + 1 :]) for k in range(len(counts))]
        return readouts, (choices - decoder.first_choices(decoding)) @ strides
    if decoding.actions or decoder.is_mixed(decoding) or decoder.is_regression(policy.decoding):
        return answers, nothing
    if decoding.readout in ("mean", "max") and not decoding.window:
        sequences = np.split(readouts, np.flatnonzero(resets)[1:])
        readouts = np.concatenate([_pooled_so_far(each, decoding.readout) for each in sequences])
    return answers, readouts.argmax(1)


def _pooled_so_far(readouts: np.ndarray, how: str) -> np.ndarray:
    if how == "max":
        return np.maximum.accumulate(readouts)
    return np.cumsum(readouts, 0) / np.arange(1, len(readouts) + 1, dtype=np.float32)[:, None]


def _numbers(action: Any) -> Array:
    return jnp.concatenate([jnp.ravel(leaf).astype(jnp.float32) for leaf in jax.tree.leaves(action)])


def _inputs(policy: Policy, recording: Recording) -> np.ndarray:
    """`[T, inputs]` float32, with any origin taken off."""
    observations = getattr(recording, "observations", recording)
    mend = f"Give an episode from ne.rollout on a control task, or inputs [steps, {policy.inputs}]."
    if isinstance(observations, list):
        try:
            observations = jax.tree.map(lambda *steps: np.stack(steps), *observations)
        except (TypeError, ValueError):
            raise UsageError(f"the self-test has no steps, or steps of several shapes. {mend}") from None
    leaves = [np.asarray(leaf) for leaf in jax.tree.leaves(observations)]
    if not leaves or any(leaf.dtype.kind not in "biuf" or not leaf.ndim or not leaf.size for leaf in leaves):
        raise UsageError(f"the self-test needs observations with a first axis of steps. {mend}")
    space, size = policy.decoding.observation_space, sum(leaf[0].size for leaf in leaves)
    if len({len(leaf) for leaf in leaves}) > 1 or size not in (policy.inputs, space and space.size):
        raise UsageError(f"the self-test has observations of shape {[list(leaf.shape) for leaf in leaves]}. {mend}")
    if isinstance(observations, np.ndarray | Array) and size == policy.inputs:
        x = np.asarray(observations, float).reshape(-1, size)
        return (x - (policy.decoding.origin or 0.0)).astype(np.float32)
    if space is not None:
        observations = space_coding.from_origin(space, observations)
    return np.asarray(jax.vmap(policy.decoding.flatten)(observations), np.float32)


def program(source: Source, stem: str, policy: Policy, wanted: Expected) -> str:
    def words(array: str, values: np.ndarray) -> str:
        bits = np.ascontiguousarray(values, np.float32).view(np.uint32).ravel()
        return "\n".join(initialised(f"static const ROM uint32_t {array}[{bits.size}]", map(hex, bits)))

    def whole(array: str, kind: str, values: np.ndarray) -> str:
        return "\n".join(initialised(f"static const ROM {kind} {array}[{len(values)}]", map(str, values.astype(int))))

    tables = [words("inputs", wanted.inputs), words("outputs", wanted.outputs)]
    tables += [whole("results", "int32_t", wanted.results), whole("labels", "int32_t", wanted.labels)]
    tables += [whole("resets", "uint8_t", wanted.resets)]
    return fill(
        "selftest.c",
        source.name,
        stem,
        policy,
        rom="\n".join(rom(source.constant_bytes + 4 * sum(array.size for array in wanted))),
        steps=len(wanted.inputs),
        tolerance=literal(0.0 if precision.is_integer(policy.network.precision) else TOLERANCE),
        labelled=np.count_nonzero(wanted.labels >= 0),
        tables="\n".join(tables),
    )


def fill(template: str, name: str, stem: str, policy: Policy, **values: object) -> str:
    """One of this package's files, for the export whose files begin with `stem` and whose C names with `name`."""
    names = {"name": name, "NAME": name.upper(), "stem": stem, "result": decoder.result_type(policy)}
    return string.Template(packaged(template)).substitute(names, **values)
