"""NAME.h: the interface, with the names of the inputs and outputs."""

import math
from collections.abc import Iterator, Sequence

from neuroevo.formats.c import decoder
from neuroevo.formats.c.decoder import Decoded
from neuroevo.formats.c.source import MARK, Lines, Source, comment, identifiers, indented, literal, paragraphs, quoted
from neuroevo.model.actions import Continuous, Discrete, squash_limits
from neuroevo.model.decoding import Decoding
from neuroevo.model.policy import Policy
from neuroevo.model.spaces import Space


def signatures(name: str, policy: Policy) -> tuple[str, str]:
    return (
        f"void {name}_reset({name}_state *state)",
        f"{decoder.result_type(policy)} {name}_step({name}_state *state, const float *input, float *output)",
    )


def header(source: Source, policy: Policy, decoded: Decoded) -> str:
    prefix, network, decoding = source.name.upper(), policy.network, policy.decoding
    reset, step = signatures(source.name, policy)
    sizes = " and ".join(map(str, network.hidden))
    about = f"{sizes} hidden neurons, {network.precision} weights, {network.ticks} ticks a step"
    fields = [field.declaration for field in source.ordered_fields]
    struct = ["typedef struct {", *indented(fields), f"}} {source.state};"]
    given = (
        "spikes: each is 1 if it is above 0"
        if decoding.spikes
        else "raw values: one that is not finite counts as its mean"
    )
    if decoding.bin_width:
        given += f". A step stands for {decoding.bin_width:g} units of the events' time"
    when = "once, before the first step" if decoding.window else "before each episode, series or row of a table"
    return paragraphs(
        [
            [f"{MARK}: {about}. */", f"#ifndef {prefix}_NEUROEVO_H", f"#define {prefix}_NEUROEVO_H"],
            ["#include <stdint.h>"],
            ["#ifdef __cplusplus", 'extern "C" {', "#endif"],
            [f"#define {prefix}_INPUTS {policy.inputs}", f"#define {prefix}_OUTPUTS {decoder.output_size(policy)}"],
            [f"#define {prefix}_WINDOW {decoding.window} /* steps */"] if decoding.window else [],
            _interval(prefix, decoding),
            _inputs(prefix, decoding),
            _outputs(prefix, decoding, policy.outputs),
            _doubles(prefix, decoding, policy.outputs),
            ["/* All that the network remembers. Each copy that runs needs its own. */", *struct],
            [f"/* Puts the network at rest. Call it {when}. */", f"{reset};"],
            [*comment(f"One step. `input` has {given}. {decoded.meaning}"), f"{step};"],
            decoded.others,
            ["#ifdef __cplusplus", "}", "#endif", "#endif"],
        ]
    )


def _interval(prefix: str, decoding: Decoding) -> Lines:
    if decoding.recipe is None or decoding.recipe.interval is None:
        return []
    note = f"The time between two steps in training, in the unit of the column {quoted(decoding.recipe.time)}."
    value = literal(float(f"{decoding.recipe.interval:.6g}"))
    return [f"/* {note} For dates, in seconds. */", f"#define {prefix}_INTERVAL {value}"]


def _places(note: str, prefix: str, entries: Sequence[tuple[str, int, str]]) -> Lines:
    """A constant for each name, place and remark. The name itself follows in a comment."""
    words = identifiers(name.upper() for name, _, _ in entries)
    defines = [
        f"#define {prefix}_{word} {place} /* {quoted(name)}{remark} */"
        for word, (name, place, remark) in zip(words, entries, strict=True)
    ]
    return [*comment(note), *defines] if entries else []


def _inputs(prefix: str, decoding: Decoding) -> Lines:
    entries: list[tuple[str, int, str]] = []
    for column in (decoding.recipe.columns if decoding.recipe else None) or ():
        for category in column.categories or (None,):
            if category is None:
                entries.append((column.name, len(entries), ""))
            else:
                entries.append((f"{column.name}={category}", len(entries), ": 1 for this category, and else 0"))
    start = 0
    for index, leaf in enumerate(decoding.observation or ()):
        remark = f": of shape {list(leaf.shape)}" if leaf.shape else ""
        space = decoding.observation_space.leaves[index] if decoding.observation_space else None
        if space is not None and space.kind == "discrete":
            ranges = (f"{int(low)} to {int(high)}" for low, high in zip(space.low, space.high, strict=True))
            remark = f": for the values {', then '.join(ranges)}"
        entries.append((".".join(leaf.name) or "observation", start, remark))
        start += math.prod(leaf.shape)
    note = "Where each input stands."
    if decoding.observation_space is not None and decoding.observation_space.has_choices:
        note += " A discrete entry has an input for each of its values: 1 for the one that it has, and else 0."
    return _places(note, f"{prefix}_IN", entries)


def _leaves(space: Space, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Space]]:
    if space.is_leaf:
        yield ".".join(path) or "action", space
    for position, part in enumerate(space.parts):
        yield from _leaves(part, (*path, space.names[position] if space.names else str(position)))


def _outputs(prefix: str, decoding: Decoding, size: int) -> Lines:
    if decoding.labels:
        entries = [(str(label), place, "") for place, label in enumerate(decoding.labels)]
        labels = [f"    {quoted(label)}, \\" for label in decoding.labels]
        listed = ["", "/* Initialises an array of their labels. */", f"#define {prefix}_LABELS {{ \\", *labels, "}"]
        return [*_places("The classes.", f"{prefix}_OUT", entries), *listed]
    if decoding.action_space is not None and not isinstance(decoding.actions, Discrete):
        entries, start = [], 0
        for name, leaf in _leaves(decoding.action_space):
            entries.append((name, start, f": of shape {list(leaf.shape)}"))
            start += leaf.size
        return _places("Where each part of the action stands.", f"{prefix}_OUT", entries)
    if isinstance(decoding.actions, Continuous):
        *_, least, most = (x.repeat(size) if x.ndim == 0 else x for x in squash_limits(decoding.actions))
        entries = [(f"action {i}", i, f": from {least[i]!s} to {most[i]!s}") for i in range(size)]
        return _places("Where each output stands.", f"{prefix}_OUT", entries)
    if decoding.recipe and decoding.recipe.label and size == 1:
        return _places("Where the output stands.", f"{prefix}_OUT", [(decoding.recipe.label, 0, "")])
    return []


def _doubles(prefix: str, decoding: Decoding, size: int) -> Lines:
    """What a float cannot hold is left to the caller."""

    def define(name: str, values: Sequence[float]) -> str:
        return f"#define {prefix}_{name} {{{', '.join(repr(float(value)) for value in values)}}}"

    lines = []
    if decoding.origin is not None:
        lines += comment("These inputs are too large for a float. Subtract this origin from them first, in double.")
        lines.append(define("ORIGIN", decoding.origin))
    if decoding.needs_float64:
        lines += comment("The targets are too large for a float. A value is offset + spread * output, in double.")
        for name, values in (("OFFSET", decoding.offset), ("SPREAD", decoding.spread)):
            lines.append(define(name, values * (size // len(values))))
    return lines
