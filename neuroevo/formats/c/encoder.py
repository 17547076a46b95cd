"""From a step's inputs to what the first layer gets in each tick: `model/inputs.py` in C."""

from typing import NamedTuple

import jax
import numpy as np

from neuroevo.base.errors import UsageError
from neuroevo.formats.c import expressions
from neuroevo.formats.c.source import Lines, Signal, Source, literal, loop
from neuroevo.kernels.scalar import keys
from neuroevo.model import fit, inputs
from neuroevo.model.policy import Policy

SAFE_SHIFT = 1e30  # no float overflows when this is taken off it


class Encoding(NamedTuple):
    """Statements that may use `state`, `input` and, in a tick, `tick`."""

    once: Lines  # before a step's ticks
    each_tick: Lines  # empty where the signal is held through the step
    signal: Signal


def encode(source: Source, policy: Policy) -> Encoding:
    encoder, size, spikes = policy.network.encoder, policy.inputs, bool(policy.decoding.spikes)
    if policy.network.chip is not None:
        fit.check_input(encoder, spikes)
    if spikes:
        centred = "flushed(input[i]) > 0.0f"
    else:
        shift = source.table("input_shift", policy.shift)("i")
        centred = f"is_finite(input[i]) ? flushed(flushed(input[i]) - {shift}) : 0.0f"
    if encoder == "current":  # its scale is in the weights
        signal = Signal("x", size, spikes, finite=np.abs(policy.shift).max() < SAFE_SHIFT)
        return Encoding([source.local(signal.kind, "x", size), *loop("i", size, [f"x[i] = {centred};"])], [], signal)

    z = f"({centred}) * {source.table('input_scale', policy.scale)('i')}"
    if encoder == "delta":
        return _delta(source, size, z)
    if encoder == "count":
        return _count(source, size, z)
    assert encoder in ("rate", "latency")
    if spikes:  # True is the highest level, and False is silence
        declared, signal = source.local("float", "x", size), Signal("x", size, False)
        if encoder == "rate":
            return Encoding([declared, *loop("i", size, [f"x[i] = {z};"])], [], signal)
        return Encoding([declared], loop("i", size, [f"x[i] = tick == 0 ? {z} : 0.0f;"]), signal)

    note = "From 0 to 1: how high a normalised input stands among the usual ones."
    expressions.define(source, "level_of", note, inputs.level_of)
    if encoder == "rate":
        return _rate(source, size, f"level_of({z})")
    return _latency(source, size, f"level_of({z})", policy.network.ticks)


def delayed(source: Source, encoding: Encoding, delays: np.ndarray) -> Encoding:
    """With each channel arriving so many ticks later."""
    if not delays.any():
        return encoding
    signal, length = encoding.signal, int(delays.max()) + 1
    past = source.field(signal.kind, "past", (length, signal.size), "the encoded inputs of the last ticks, in a ring")
    now = source.field("int32_t", "now", (), "this tick's place in the ring")
    arrive = [
        f"int32_t then = {now} - {source.table('input_delay', delays.astype(int))('i')};",
        f"{past}[{now}][i] = {signal.name}[i];",
        f"arrived[i] = {past}[then < 0 ? then + {length} : then][i];",
    ]
    each_tick = [*encoding.each_tick, *loop("i", signal.size, arrive), f"{now} = ({now} + 1) % {length};"]
    once = [*encoding.once, source.local(signal.kind, "arrived", signal.size)]
    return Encoding(once, each_tick, signal._replace(name="arrived"))


def _rate(source: Source, size: int, level: str) -> Encoding:
    if not keys.supported(jax.random.key(0).dtype):
        raise UsageError("the rate encoder's C draws JAX's default random numbers. Export it with those set.")
    key = source.field("uint32_t", "key", (2,), "seeds the rate encoder; you may set it after a reset")
    once = [
        source.local("float", "level", size),
        source.local("uint8_t", "x", size),
        source.local("uint32_t", "key", 2),
    ]
    once += [
        f"threefry({key}, 1, key);",
        f"threefry({key}, 0, {key});",
        *loop("i", size, [f"level[i] = {level};"]),
    ]
    fires = f"x[i] = uniform(key, (uint32_t)tick * {size} + (uint32_t)i) < level[i];"
    return Encoding(once, loop("i", size, [fires]), Signal("x", size, True))


def _latency(source: Source, size: int, level: str, ticks: int) -> Encoding:
    once = [source.local("int16_t", "due", size), source.local("uint8_t", "x", size)]
    due = [
        f"int32_t at = to_int((1.0f - {level}) * {ticks}.0f);",
        f"due[i] = (int16_t)(at < {ticks} ? at : {ticks - 1});",
    ]
    each_tick = loop("i", size, ["x[i] = due[i] == tick;"])
    return Encoding([*once, *loop("i", size, due)], each_tick, Signal("x", size, True))


def _delta(source: Source, size: int, z: str) -> Encoding:
    reached = source.field("float", "reached", (size,), "the level that the delta code has reached") + "[i]"
    step = literal(inputs.DELTA_STEP)
    once = [source.local("float", "z", size), source.local("uint8_t", "x", 2 * size)]
    follow = [
        f"x[i] = z[i] - {reached} >= {step};",
        f"x[{size} + i] = {reached} - z[i] >= {step};",
        f"if (x[i]) {reached} += {step};",
        f"if (x[{size} + i]) {reached} -= {step};",
    ]
    once += loop("i", size, [f"z[i] = {z};"])
    return Encoding(once, loop("i", size, follow), Signal("x", 2 * size, True))


def _count(source: Source, size: int, z: str) -> Encoding:
    most = literal(float(inputs.MOST_COUNTED))
    rates = [
        f"float z = {z} * {literal(inputs.COUNTS_A_DEVIATION)};",
        f"rate[i] = clipped(z, 0.0f, {most});",
        f"rate[{size} + i] = clipped(-z, 0.0f, {most});",
    ]
    once = [source.local("float", "rate", 2 * size), source.local("float", "x", 2 * size), *loop("i", size, rates)]
    count = "x[i] = nearest((float)(tick + 1) * rate[i]) - nearest((float)tick * rate[i]);"
    return Encoding(once, loop("i", 2 * size, [count]), Signal("x", 2 * size, False))
