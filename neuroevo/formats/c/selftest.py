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
from neuroevo.formats.c import decoder
from neuroevo.formats.c.source import Source, initialised, literal, packaged, rom
from neuroevo.model import precision, space_coding
from neuroevo.model.actions import Discrete
from neuroevo.model.net import Net, NetState, is_exact
from neuroevo.model.policy import Policy

Recording = Any  # an episode from `ne.rollout`, or observations with a first axis of steps

TOLERANCE = 1e-5  # of a float network's output, against its size or 1


class Expected(NamedTuple):
    inputs: np.ndarray  # [T, inputs], as the C takes them
    outputs: np.ndarray  # [T, outputs]
    results: np.ndarray  # [T]


def expected(policy: Policy, recording: Recording) -> Expected:
    """What the policy itself makes of a recording, in the terms of the C interface."""
    decoding, x = policy.decoding, _inputs(policy, recording)
    if decoding.needs_float64:
        decoding = dataclasses.replace(decoding, offset=(0.0,), spread=(1.0,))

    @jax.jit
    def replay(net: Net, x: Array) -> tuple[Array, Array]:
        def step(state: NetState, row: Array) -> tuple[NetState, tuple[Array, Array]]:
            state, readout = net.step(state, decoding.cast(row))
            return state, (readout, _numbers(decoding.act(readout, exact=is_exact(net))))

        return jax.lax.scan(step, net.reset(), x)[1]

    readouts, answers = map(np.asarray, replay(policy.net(), x))
    nothing = np.zeros(len(x), int)
    if isinstance(decoding.actions, Discrete):
        counts, choices = decoding.actions.count, answers.astype(int)
        if isinstance(counts, int):
            return Expected(x, readouts, choices[:, 0])
        if math.prod(counts) >= decoder.MOST_CHOICES:
            return Expected(x, readouts, nothing)
        strides = [math.prod(counts[k + 1 :]) for k in range(len(counts))]
        return Expected(x, readouts, (choices - decoder.first_choices(decoding)) @ strides)
    if decoding.actions or decoder.is_mixed(decoding) or decoder.is_regression(policy.decoding):
        return Expected(x, answers, nothing)
    if decoding.readout == "mean":
        readouts = np.cumsum(readouts, 0) / np.arange(1, len(x) + 1, dtype=np.float32)[:, None]
    if decoding.readout == "max":
        readouts = np.maximum.accumulate(readouts)
    return Expected(x, answers, readouts.argmax(1))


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

    results = initialised(f"static const ROM int32_t results[{len(wanted.results)}]", map(str, wanted.results))
    return fill(
        "selftest.c",
        source.name,
        stem,
        policy,
        rom="\n".join(rom(source.constant_bytes + 4 * sum(array.size for array in wanted))),
        steps=len(wanted.inputs),
        tolerance=literal(0.0 if precision.is_integer(policy.network.precision) else TOLERANCE),
        tables="\n".join([words("inputs", wanted.inputs), words("outputs", wanted.outputs), *results]),
    )


def fill(template: str, name: str, stem: str, policy: Policy, **values: object) -> str:
    """One of this package's files, for the export whose files begin with `stem` and whose C names with `name`."""
    names = {"name": name, "NAME": name.upper(), "stem": stem, "result": decoder.result_type(policy)}
    return string.Template(packaged(template)).substitute(names, **values)
