"""Assembles PTX, and reads from the machine code (SASS) what a kernel and each of its loops cost."""

import collections
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

SHORTEST_LOOP = 20  # Shorter ones copy memory or wait.


class Loop(NamedTuple):
    first: int  # the positions of its first and last instruction
    last: int
    instructions: int  # in one usual pass; see `usual_pass`
    barriers: int  # on any path
    mix: collections.Counter  # of the usual pass, by instruction name

    def __str__(self):
        mix = " ".join(f"{name}:{count}" for name, count in self.mix.most_common(10))
        return f"loop {self.first}-{self.last}: {self.instructions} instructions, {self.barriers} barriers ({mix})"


class Assembly(NamedTuple):
    registers: int  # of a thread
    spilled_bytes: int
    loops: list[Loop]  # in the order of their ends, so an inner loop comes before the one around it
    listing: str


class Instruction(NamedTuple):
    name: str
    conditional: bool
    target: int | None  # of a branch


def assemble(ptx):
    """Needs ptxas and nvdisasm on the PATH."""
    architecture = re.search(r"\.target (\w+)", ptx)[1]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(ptx)
        tool = dict(cwd=folder, capture_output=True, text=True, check=True)
        report = subprocess.run(["ptxas", "-v", f"-arch={architecture}", "kernel.ptx", "-o", "cubin"], **tool).stderr
        listing = subprocess.run(["nvdisasm", "-c", "-hex", "cubin"], **tool).stdout
    registers, spilled = re.search(r"Used (\d+) reg", report)[1], re.findall(r"(\d+) bytes spill stores", report)
    return Assembly(int(registers), sum(map(int, spilled)), loops(parse(listing)), listing)


def parse(listing):
    lines, labels = [], {}
    for label, line in re.findall(r"^(\.L_x_\d+):|^\s+/\*[0-9a-f]{4,}\*/\s+(.*?);", listing, re.M):
        if label:
            labels[label] = len(lines)
        else:
            lines.append(line)

    def instruction(line):
        guard, name, operands = re.match(r"(@\S+\s+)?(\w+)\S*(.*)", line).groups()
        target = labels[re.search(r"\.L_x_\d+", operands)[0]] if name == "BRA" else None
        return Instruction(name, bool(guard) or "," in operands, target)

    return [instruction(line) for line in lines]


def loops(code):
    """A loop ends in a branch backwards. One pass holds several steps if the compiler has unrolled it."""
    found = []
    for last, instruction in enumerate(code):
        first = instruction.target
        if first is not None and last - first >= SHORTEST_LOOP:
            mix = collections.Counter(each.name for each in usual_pass(code, first, last))
            barriers = sum(each.name == "BAR" for each in code[first:last])
            found.append(Loop(first, last, mix.total(), barriers, mix))
    return found


def usual_pass(code, first, last):
    """The instructions of one pass. A loop inside counts once.

    A conditional branch forwards is taken only if it skips a call, a loop or a store, as it does around the slow
    paths of division and sine, and around saving the state of an example that has ended.
    """
    position = first
    while position <= last:
        here = code[position]
        yield here
        forwards = here.target is not None and position < here.target <= last
        taken = forwards and (not here.conditional or is_rare(code, position + 1, here.target))
        position = here.target if taken else position + 1


def is_rare(code, start, stop):
    stretch = enumerate(code[start:stop], start)
    return any(each.name in ("CALL", "STG") or (each.target is not None and each.target < at) for at, each in stretch)
