"""Finds the running statistics in a step, such as each input's mean, which the lanes of a warp can share out.

Nothing in an episode reads them, and every input's are computed alike. So one lane keeps each input's, and the warp
updates them all with the instructions and registers of one.
"""

import functools
from collections.abc import Collection, Sequence
from typing import NamedTuple

from neuroevo.kernels.scalar.program import Program, Scalar, assemble, reachable


class Tally(NamedTuple):
    program: Program  # from a lane's own words and those that it reads, to its own
    lanes: tuple[tuple[int, ...], ...]  # for each lane, the positions of those inputs in the world

    @property
    def words(self) -> list[int]:
        """Those that it changes, lane after lane."""
        return [word for lane in self.lanes for word in lane[: len(self.program.outputs)]]


@functools.lru_cache(maxsize=32)
def split(sense: Program, act: Program, most_lanes: int) -> tuple[Program, list[Tally]]:
    """The tallies that save instructions, and a `sense` that leaves their words as they are."""
    inputs, outputs = _expressions(sense)

    def without(words: Collection[int]) -> Program:
        return assemble(inputs, [inputs[i] if i in words else x for i, x in enumerate(outputs)])

    alike: dict[Program, list[tuple[int, ...]]] = {}
    for own in _unread_groups(sense, act):
        results = [outputs[i] for i in own]
        words = *own, *(i for i in _reads(results) if i not in own)
        alike.setdefault(assemble([inputs[i] for i in words], results), []).append(words)

    found, rest, moved = [], sense, set[int]()
    for program, lanes in alike.items():
        for first in range(0, len(lanes), most_lanes):
            tally = Tally(program, tuple(lanes[first : first + most_lanes]))
            shorter = without({*moved, *tally.words})
            choices = sum(not act.keeps(word) for lane in tally.lanes for word in lane)  # made anew in each step
            if _operations(shorter) + _operations(program) + choices < _operations(rest):
                found.append(tally)
                rest, moved = shorter, {*moved, *tally.words}
    return rest, found


def _unread_groups(sense: Program, act: Program) -> list[list[int]]:
    """The words that `sense` alone changes and no other word depends on, in groups that depend on each other."""
    reads = [set(_reads([x])) for x in _expressions(sense)[1]]
    unread = {i for i in range(1, len(sense.inputs)) if act.keeps(i) and not sense.keeps(i)}  # the first ends the loop
    unread -= set(_reads([x for i, x in enumerate(_expressions(act)[1]) if not act.keeps(i)]))
    while needed := {i for reader, words in enumerate(reads) if reader not in unread for i in words & unread}:
        unread -= needed
    groups: list[set[int]] = []
    for i in sorted(unread):
        own = {i} | reads[i] & unread
        groups = [*(x for x in groups if not x & own), own.union(*(x for x in groups if x & own))]
    return sorted(map(sorted, groups))


def _expressions(program: Program) -> tuple[list[Scalar], list[Scalar]]:
    inputs = [Scalar("input", dtype, value=i) for i, dtype in enumerate(program.inputs)]
    return inputs, program.run(
        lambda step, args: Scalar(step.op, step.dtype, tuple(args), step.value), inputs.__getitem__
    )


def _reads(results: Sequence[Scalar]) -> list[int]:
    return [x.value for x in reachable(results) if x.op == "input"]


def _operations(program: Program) -> int:
    return sum(step.op not in ("input", "constant") for step in program.instructions)
