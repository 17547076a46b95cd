"""From the readout to an action, a class or a value: `model/decoding.py` in C."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from neuroevo.formats.c import expressions
from neuroevo.formats.c.source import Lines, Source, block, comment, literal, loop, whole_type
from neuroevo.model import space_coding, windows
from neuroevo.model.actions import Continuous, Discrete, squash, squash_limits
from neuroevo.model.decoding import Decoding
from neuroevo.model.policy import Policy
from neuroevo.model.precision import is_integer
from neuroevo.model.spaces import Space

MOST_CHOICES = 2**31  # combinations that an int32_t can number


class Decoded(NamedTuple):
    lines: Lines  # the end of the step, which fills `output` and returns
    meaning: str  # of the output and the result, for the header
    others: Sequence[str] = ()  # the header's declarations of further functions


def is_mixed(decoding: Decoding) -> bool:
    """Whether a simulator's actions are neither all choices nor all numbers between two bounds."""
    return decoding.actions is None and decoding.action_space is not None


def is_regression(decoding: Decoding) -> bool:
    units = (decoding.offset, decoding.spread) != ((0.0,), (1.0,))
    return decoding.actions is None and decoding.labels is None and (units or decoding.readout != "steps")


def output_size(policy: Policy) -> int:
    space = policy.decoding.action_space
    return space.size if space and is_mixed(policy.decoding) else policy.outputs


def first_choices(decoding: Decoding) -> list[int]:
    """What each choice counts from."""
    assert isinstance(decoding.actions, Discrete)
    if decoding.action_space is None:
        return [0] * np.size(decoding.actions.count)
    return [int(low) for leaf in decoding.action_space.leaves for low in leaf.low]


def result_type(policy: Policy) -> str:
    """Of a step's result, and of a choice."""
    decoding, largest = policy.decoding, policy.outputs
    if isinstance(decoding.actions, Discrete):
        combinations = math.prod(np.ravel(decoding.actions.count).tolist())
        largest += max(map(abs, first_choices(decoding)))
        largest = max(largest, combinations if combinations < MOST_CHOICES else 0)
    return whole_type(largest)


def decode(source: Source, policy: Policy, only_spikes: bool) -> Decoded:
    """A network that has `only_spikes` cannot overflow its readout."""
    size, decoding, actions = policy.outputs, policy.decoding, policy.decoding.actions
    readout, offset = "state->readout[i]", policy.params["readout.offset"]
    if offset.any():
        readout += f" + {source.table('readout_offset', offset)('i')}"
    if decoding.action_space is not None and is_mixed(decoding):
        return _mixed(source, decoding.action_space, size, readout)
    if actions is None:
        value = _units(source, decoding, size, floored=is_integer(policy.network.precision) and not only_spikes)
        return (_windows if decoding.window else _values)(source, decoding, size, readout, value)
    if isinstance(actions, Continuous):
        expressions.define(source, "squash", "An action: the readout's tanh, between its bounds.", squash)
        limits = _limits(source, "action", squash_limits(actions), size)
        lines = loop("i", size, [f"output[i] = squash({readout}, {limits});"])
        return Decoded([*lines, "return 0;"], "`output` gets the action. The result is 0.")
    lines, firsts = loop("i", size, [f"output[i] = {readout};"]), first_choices(decoding)
    if isinstance(actions.count, int):
        meaning = f"`output` gets the readout. The result is the action, from {firsts[0]} to {firsts[0] + size - 1}."
        return Decoded([*lines, f"return {_choice('output', 0, size, firsts[0])};"], meaning)
    return _choices(source, actions.count, firsts, lines, result_type(policy))


def _limits(source: Source, prefix: str, limits: Sequence[np.ndarray], size: int) -> str:
    """The arguments for entry i."""
    names = ("centre", "reach", "least", "most", "low", "high", "whole")
    return ", ".join(
        source.table(f"{prefix}_{name}", np.broadcast_to(x, size))("i") for name, x in zip(names, limits, strict=False)
    )


def _choice(readout: str, start: int, count: int, first: int = 0) -> str:
    """The C of a choice among `count` entries of the array `readout` from `start` on. It counts from `first`."""
    entries = f"{readout} + {start}" if start else readout
    place = f"largest({entries}, {count})"
    return f"({whole_type(abs(first) + count)}){place} + {first}" if first else place


def _choices(source: Source, counts: Sequence[int], firsts: Sequence[int], lines: Lines, kind: str) -> Decoded:
    parts = list(zip([0, *itertools.accumulate(counts)], counts, strict=False))
    signature = f"void {source.name}_choices(const float *output, {kind} *choices)"
    source.function(
        "", signature, [f"choices[{k}] = {_choice('output', *part, firsts[k])};" for k, part in enumerate(parts)]
    )
    listed = ", ".join(map(str, counts))
    ranges = ", ".join(f"{first} to {first + count - 1}" for first, count in zip(firsts, counts, strict=True))
    others = [*comment(f"The {len(counts)} choices of a step's output: {ranges}."), f"{signature};"]
    if math.prod(counts) >= MOST_CHOICES:
        return Decoded([*lines, "return 0;"], "`output` gets the readout. The result is 0.", others)
    numbered = [f"result = result * {count} + {_choice('output', start, count)};" for start, count in parts]
    meaning = f"`output` gets the readout. The result numbers the choices, like the entries of an array [{listed}]."
    return Decoded([*lines, f"{kind} result = 0;", *numbered, "return result;"], meaning, others)


def _mixed(source: Source, space: Space, size: int, readout: str) -> Decoded:
    expressions.define(source, "in_box", "An action from a box, which may lack a bound.", space_coding.in_box)
    lines = [source.local("float", "readout", size), *loop("i", size, [f"readout[i] = {readout};"])]
    place = start = 0  # in the output, and in the readout
    for index, leaf in enumerate(space.leaves):
        if leaf.kind == "box":
            limits = _limits(source, f"action{index}", space_coding.box_limits(leaf), leaf.size)
            lines += loop("i", leaf.size, [f"output[{place} + i] = in_box(readout[{start} + i], {limits});"])
            place, start = place + leaf.size, start + leaf.size
            continue
        for low, count in zip(leaf.low, leaf.counts, strict=True):
            lines.append(f"output[{place}] = (float)({_choice('readout', start, count, int(low))});")
            place, start = place + 1, start + count
    return Decoded([*lines, "return 0;"], "`output` gets every number of the action, choices too. The result is 0.")


def _values(source: Source, decoding: Decoding, size: int, readout: str, value: Callable[[str], str]) -> Decoded:
    regression = is_regression(decoding)
    meaning = "`output` gets the readout"
    if regression and decoding.needs_float64:
        meaning += ". The result is 0."
    elif regression:
        meaning += ", in the units of the targets. The result is 0."
    elif decoding.readout == "steps":
        meaning += ". The result is the class: the place of its largest entry."
    else:
        meaning += ". The result is the class of all steps since the reset."
    body, counted, others = [f"output[i] = {value(readout)};"], list[str](), list[str]()
    result = ["return 0;" if regression else f"return largest(output, {size});"]
    if decoding.readout in ("mean", "max"):
        pooled = source.field("float", "pooled", (size,), "over the steps since the reset") + "[i]"
        steps = source.field("uint32_t", "steps", (), "since the reset")
        counted = [f"if ({steps} < UINT32_MAX) {steps}++;"]
        if decoding.readout == "mean":
            update, final = f"{pooled} += now;", f"{pooled} / (float){steps}"
        else:
            update, final = f"if ({steps} == 0 || now > {pooled} || now != now) {pooled} = now;", pooled
        body = [f"float now = {readout};", update, f"output[i] = {value('now')};"]
        signature = f"void {source.name}_pooled(const {source.state} *state, float *output)"
        source.function("", signature, loop("i", size, [f"output[i] = {value(final)};"]))
        note = f"The answer to a whole sequence: the {decoding.readout} of the readouts since the reset, as an output."
        others = [*comment(note), f"{signature};"]
        if not regression:
            result = [source.local("float", "pooled", size), f"{source.name}_pooled(state, pooled);"]
            result.append(f"return largest(pooled, {size});")
    return Decoded([*loop("i", size, body), *counted, *result], meaning, others)


def _windows(source: Source, decoding: Decoding, size: int, readout: str, value: Callable[[str], str]) -> Decoded:
    """`model/windows.py` in C."""
    rest = source.reset(but=["key"])
    steps = source.field("uint32_t", "steps", (), "of the present window, so far")
    pooled = source.field("float", "pooled", (size,), "over those steps") + "[i]"
    answer = source.field("float", "answer", (size,), "to the last whole window") + "[i]"
    answered = source.field("uint8_t", "answered", (), "whether there has been one")
    so_far = {"mean": f"{pooled} + now", "max": f"now > {pooled} || now != now ? now : {pooled}"}
    body = [
        f"float now = {readout};",
        f"{pooled} = {steps} == 0 ? now : {so_far.get(decoding.readout, 'now')};",
        f"if (last) {answer} = {pooled} * {literal(windows.share(decoding))};",
        f"else if (!{answered}) {answer} = now;",
        f"output[i] = {value(answer)};",
    ]
    lines = [
        f"int last = {steps} == {source.name.upper()}_WINDOW - 1;",
        *loop("i", size, body),
        f"{steps} = last ? 0 : {steps} + 1;",
        *block("if (last)", [f"{answered} = 1;", *rest]),
        "return 0;" if is_regression(decoding) else f"return largest(output, {size});",
    ]
    signature = f"int {source.name}_ready(const {source.state} *state)"
    source.function("", signature, [f"return {answered} && {steps} == 0;"])
    in_units = "value" if is_regression(decoding) and not decoding.needs_float64 else "pooled readout"
    meaning = (
        f"Call it for ever: the network starts anew after each window. `output` gets the {in_units} of the last whole "
        f"window, or of this step before there is one. The result is {'0' if is_regression(decoding) else 'its class'}."
    )
    return Decoded(
        lines, meaning, [*comment("Whether the last step ended a window, so that its answer is new."), f"{signature};"]
    )


def _units(source: Source, decoding: Decoding, size: int, *, floored: bool) -> Callable[[str], str]:
    """From the C of readout i to that of its value. If `floored`, minus infinity becomes the lowest float."""
    floor = f"clipped({{}}, {literal(np.finfo(np.float32).min)}, {literal(np.inf)})" if floored else "{}"
    if decoding.needs_float64 or (decoding.offset, decoding.spread) == ((0.0,), (1.0,)):
        return floor.format
    offset, spread = (
        source.table(f"target_{name}", np.broadcast_to(np.float32(getattr(decoding, name)), size))("i")
        for name in ("offset", "spread")
    )
    return lambda readout: f"flushed({offset} + {floor.format(f'flushed({spread} * ({readout}))')})"
