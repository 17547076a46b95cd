"""Runs a kernel's PTX on a CPU, so that layouts, inline PTX and barriers are checked as a GPU would get them.

All threads of all blocks advance together, and a register is a NumPy array with an entry for each. These raise `Fault`:
- an access that is misaligned or outside its array, and a store to an input
- a read of shared memory that nothing has written
- a race in shared memory, which is a write and another thread's access with no barrier between them
- a barrier or a warp's joint instruction that only some of its threads reach

It cannot see faults of ptxas, which comes after PTX, or races in global memory.
"""

import functools
import math
import re
from collections import ChainMap
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from ptx_arithmetic import PRED, TYPES, U32, meaning, unsigned, with_carry

WARP = 32
REGION = 1 << 40  # Every array in global memory starts at a multiple of this, so an address tells its array.
UNWRITTEN = 0xFF  # Registers and outputs start with these bytes, which are NaN as floats.
JOINT = ("shfl", "vote", "redux", "mma", "elect")  # A warp's threads run these together.
NO_EFFECT = ("fence", "membar", "prefetch", "griddepcontrol")


class Fault(AssertionError):
    """The kernel did something whose result a GPU does not define."""


class Launch(NamedTuple):
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    shared_bytes: int


class Statement(NamedTuple):
    text: str
    guard: str | None
    opcode: str
    operands: list[list[str]]  # An operand such as {a, b} or a|p has several names.
    scope: ChainMap  # Registers and labels by name. Inline PTX declares its own, between braces.


class Instruction(NamedTuple):
    text: str
    execute: Callable | None  # of a mask of threads, which is True for all
    guard: Callable | None = None
    target: int | None = None  # of a branch
    together: int = 0  # the number of threads that must arrive before any goes on


def run(ptx, launch, arrays, writable):
    """`arrays` are the kernel's parameters. Those that `writable` marks are changed in place."""
    with np.errstate(all="ignore"):
        Machine(ptx, launch, arrays, writable).run()


class Machine:
    def __init__(self, ptx, launch, arrays, writable):
        self.block_size, blocks = math.prod(launch.block), math.prod(launch.grid)
        self.size = blocks * self.block_size
        block, thread = np.divmod(np.arange(self.size), self.block_size)
        self.thread = thread
        self.shared = SharedMemory(block, thread, launch.shared_bytes)
        self.arrays = [None, *(array.reshape(-1).view(np.uint8) for array in arrays)]
        self.writable = [False, *writable]
        self.local = np.zeros((self.size, 0), np.uint8)
        self.names = {"%laneid": thread % WARP, "%carry": 0 * thread}
        for name, index, shape in (("tid", thread, launch.block), ("ctaid", block, launch.grid)):
            for axis, value, extent in zip("xyz", np.unravel_index(index, shape, order="F"), shape, strict=True):
                self.names |= {f"%{name}.{axis}": value, f"%n{name}.{axis}": np.full(self.size, extent)}
        self.names = {name: value.astype(np.uint64) for name, value in self.names.items()}
        ptx = re.sub(r"//.*|^\s*\.(loc|file|pragma)\b.*", "", ptx, flags=re.M)
        self.declare_variables(ptx)
        statements = self.parse(ptx)
        self.end = len(statements)
        self.statements, self.instruction = statements, functools.cache(self.decode)

    def declare_variables(self, ptx):
        """Gives each variable's name its address."""
        pattern = r"\.(shared|local|global|const)\s+\.align \d+ \.b8\s+([\w$]+)(?:\[(\d*)\])?(?:\s*=\s*\{(.*?)\})?"
        for space, name, size, values in re.findall(pattern, ptx, re.S):
            address = 0
            if space == "local":
                self.local = np.full((self.size, int(size)), UNWRITTEN, np.uint8)
            elif space != "shared":
                table = [int(value) for value in values.split(",") if value]
                address = len(self.arrays) * REGION
                self.arrays.append(np.array(table + [0] * (int(size or 0) - len(table)), np.uint8))
                self.writable.append(False)
            self.names[name] = np.full(self.size, address, np.uint64)

    def parse(self, ptx):
        scope, statements = ChainMap(self.names), []
        body = ptx[ptx.index("{", ptx.index(".entry")) :]
        for token in re.findall(r"[{}]|[\w$]+:(?!:)|[^\s;][^;]*", body):
            if token == "{":
                scope = scope.new_child()
            elif token == "}":
                scope = scope.parents
                if len(scope.maps) == 1:
                    return statements
            elif token.endswith(":"):
                scope[token[:-1]] = len(statements)
            elif declared := re.fullmatch(r"\.reg\s*\.(\w+)\s+(.*)", token, re.S):
                for name, count in re.findall(r"([%\w$]+)(?:<(\d+)>)?", declared[2]):
                    names = [f"{name}{number}" for number in range(int(count))] if count else [name]
                    scope.update(dict.fromkeys(names, TYPES[declared[1]]))
            elif not token.startswith("."):
                guard, opcode, rest = re.fullmatch(r"(?:@(\S+)\s+)?([\w.:]+)\s*(.*)", token, re.S).groups()
                operands = [
                    re.findall(r"\[.*?\]|[^\s,{}|]+", each) for each in re.findall(r"\s*(\{.*?\}|[^,]+)", rest, re.S)
                ]
                statements.append(Statement(" ".join(token.split()), guard, opcode, operands, scope))
        raise ValueError("the kernel has no end")

    def register(self, scope, name):
        """Allocates on first use: a kernel declares more registers than it uses."""
        if isinstance(dtype := scope[name], np.dtype):
            owner = next(names for names in scope.maps if name in names)
            fresh = np.full(self.size * dtype.itemsize, UNWRITTEN, np.uint8).view(unsigned(dtype))
            owner[name] = np.zeros(self.size, bool) if dtype == PRED else fresh
        return scope[name]

    def source(self, scope, name, dtype):
        """A constant, or a view of a register's low bytes."""
        if name in scope:
            register = self.register(scope, name)
            return register.view(dtype)[:: register.itemsize // dtype.itemsize]
        if re.match(r"0[fFdD]", name):
            return np.full(self.size, int(name[2:], 16), unsigned(dtype)).view(dtype)
        if not re.match(r"-?\d", name):
            raise NotImplementedError
        if "." in name:
            return np.full(self.size, float(name), dtype)
        value = int(name.rstrip("U"), 0) % 2 ** (8 * dtype.itemsize)
        return np.full(self.size, value, bool if dtype == PRED else unsigned(dtype)).view(dtype)

    def destination(self, scope, name, dtype):
        """A view of a register. If it is wider than the type, assigning to it extends the value."""
        if name == "_":
            return np.empty(self.size, dtype)
        register = self.register(scope, name)
        return register.view(dtype if register.itemsize == dtype.itemsize else f"{dtype.kind}{register.itemsize}")

    def decode(self, index):
        """Only instructions that are reached are decoded, so a rare path may hold ones that are not known."""
        statement = self.statements[index]
        try:
            instruction = self.unguarded(statement)
        except (NotImplementedError, KeyError, IndexError) as error:
            raise NotImplementedError(f"the emulator does not know `{statement.text}`") from error
        if statement.guard is None:
            return instruction
        flag = self.source(statement.scope, statement.guard.lstrip("!"), PRED)
        return instruction._replace(guard=(lambda: ~flag) if statement.guard.startswith("!") else flag.copy)

    def unguarded(self, statement):
        text, _, opcode, operands, scope = statement
        name = opcode.partition(".")[0]
        if name in ("bra", "ret", "exit"):
            return Instruction(text, None, target=scope[operands[0][0]] if name == "bra" else self.end)
        if name in NO_EFFECT:
            return Instruction(text, None)
        if name in ("bar", "barrier") and "sync" in opcode:
            count = WARP if "warp" in opcode else int(operands[1][0]) if len(operands) > 1 else self.block_size
            return Instruction(text, functools.partial(self.shared.synchronise, count), together=count)
        if name in ("ld", "st"):
            return Instruction(text, self.access(statement))
        if name in JOINT and name != "mma" and operands[-1][0].lower() not in ("-1", "0xffffffff"):
            raise NotImplementedError
        return Instruction(text, self.computation(statement), together=WARP * (name in JOINT))

    def computation(self, statement):
        _, _, opcode, operands, scope = statement
        outputs, inputs = operands[0], [name for operand in operands[1:] for name in operand]
        kind = TYPES.get(opcode.rpartition(".")[2])
        if opcode == "elect.sync":
            function, results, sources = lambda _: (0, self.thread % WARP == 0), [U32, PRED], [U32]
        elif opcode.startswith("cvta.") and "shared" not in opcode:
            function, results, sources = meaning("mov.u64", 1)
        elif opcode.startswith("mov.") and len(outputs) > 1:
            part = np.dtype(f"u{kind.itemsize // len(outputs)}")
            results, sources = [part] * len(outputs), [kind]
            function = lambda whole: whole.copy().view(part).reshape(self.size, -1).T  # noqa: E731
        elif opcode.startswith("mov.") and len(inputs) > 1:
            results, sources = [kind], [np.dtype(f"u{kind.itemsize // len(inputs)}")] * len(inputs)
            function = lambda *parts: np.stack(parts, 1).view(kind)[:, 0]  # noqa: E731
        elif ".cc" in opcode or opcode.startswith(("addc.", "subc.", "madc.")):
            outputs, inputs = [*outputs, "%carry"], [*inputs, "%carry"]
            function, results, sources = with_carry(opcode, len(inputs))
        else:
            function, results, sources = meaning(opcode, len(inputs))
        values = [self.source(scope, name, dtype) for name, dtype in zip(inputs, sources, strict=True)]
        targets = [self.destination(scope, name, dtype) for name, dtype in zip(outputs, results, strict=False)]

        def execute(mask):
            found = function(*values)
            for target, value in zip(targets, found if len(results) > 1 else [found], strict=False):
                np.copyto(target, value, casting="unsafe", where=mask)

        return execute

    def access(self, statement):
        _, _, opcode, operands, scope = statement
        words = re.split(r"[.:]+", opcode)
        kind, storing = TYPES[words[-1]], words[0] == "st"
        (address,), names = operands[:2] if storing else operands[1::-1]
        base, _, offset = address.strip("[]").replace(" ", "").partition("+")
        if "param" in words:
            target, region = self.destination(scope, names[0], kind), int(base.rpartition("_")[2]) + 1
            return lambda mask: np.copyto(target, region * REGION, where=mask)
        if "shared" in words:
            move, start = self.shared.move, self.source(scope, base, U32)
        else:
            move, start = (
                self.move_local if "local" in words else self.move_global,
                self.source(scope, base, TYPES["s64"]),
            )
        width = kind.itemsize * len(names)
        registers = [(self.source if storing else self.destination)(scope, name, kind) for name in names]

        def execute(mask):
            threads = np.arange(self.size) if mask is True else np.flatnonzero(mask)
            first = (start[threads] + np.array(int(offset or "0", 0)).astype(start.dtype)).astype(np.int64)
            if (first % width).any():
                raise Fault("a misaligned access")
            places = first[:, None] + np.arange(width)
            if storing:
                move(threads, places, np.stack(registers, 1)[threads].view(np.uint8))
            else:
                for register, value in zip(registers, move(threads, places).view(kind).T, strict=True):
                    register[threads] = value

        return execute

    def move_global(self, threads, places, values=None):
        """Loads the bytes at [threads, width] places, or stores `values` there."""
        regions, found = (places[:, 0] + REGION // 2) // REGION, np.empty(places.shape, np.uint8)
        for region in np.unique(regions):
            chosen = regions == region
            inside = places[chosen] - region * REGION
            if not 0 < region < len(self.arrays) or inside.min() < 0 or inside.max() >= self.arrays[region].size:
                raise Fault(f"an access outside parameter {region - 1}, at bytes {inside.min()} to {inside.max()}")
            if values is None:
                found[chosen] = self.arrays[region][inside]
            elif self.writable[region]:
                self.arrays[region][inside] = values[chosen]
            else:
                raise Fault(f"a store to parameter {region - 1}, which is an input")
        if values is not None and (self.move_global(threads, places) != values).any():
            raise Fault("a race: threads store different values to one place")
        return found

    def move_local(self, threads, places, values=None):
        if places.min() < 0 or places.max() >= self.local.shape[1]:
            raise Fault("an access outside local memory")
        if values is not None:
            self.local[threads[:, None], places] = values
        return self.local[threads[:, None], places]

    def run(self):
        """Threads that branch apart are kept by their next instruction. The earliest go first, so they meet again."""
        waiting = {0: np.ones(self.size, bool)}
        while waiting:
            for index in sorted(waiting):
                instruction = self.instruction(index)
                ready = complete_groups(waiting[index], instruction.together)
                if ready.any():
                    break
            else:
                raise Fault(f"only some of the threads reach `{instruction.text}`")
            left = waiting.pop(index) & ~ready
            if left.any():
                waiting[index] = left
            for following, mask in self.advance(index, ready, waiting):
                if following < self.end and mask.any():
                    waiting[following] = waiting.get(following, False) | mask

    def advance(self, index, threads, waiting):
        """Runs these threads up to where they branch or must wait for others. Gives where they go on."""
        everyone = True if threads.all() else threads
        while True:
            text, execute, guard, target, together = self.instruction(index)
            mask = guard() & everyone if guard else everyone
            if target is not None:
                return (target, threads & mask), (index + 1, threads & ~np.asarray(mask))
            if execute and (not guard or mask.any()):
                try:
                    if guard and (complete_groups(mask, together) != mask).any():
                        raise Fault("only some of the threads take part")
                    execute(mask)
                except Fault as fault:
                    raise Fault(f"{fault}, in `{text}`") from None
            index += 1
            if index == self.end or index in waiting or (everyone is not True and self.instruction(index).together):
                return ((index, threads),)


def complete_groups(mask, size):
    """The threads of `mask` whose whole group of `size` neighbours is in it."""
    return np.repeat(mask.reshape(-1, size).all(1), size) if size else mask


class SharedMemory:
    """Each block's bytes, with who last touched each and when. Time counts accesses and barriers."""

    def __init__(self, block, thread, size):
        blocks, warps = block.max() + 1, thread.max() // WARP + 1
        self.block, self.thread, self.now = block, thread, 0
        self.bytes = np.zeros((blocks, size), np.uint8)
        self.writer, self.written_at = np.zeros((2, blocks, size), np.int32)
        self.read_at = np.zeros((blocks, size, warps), np.int32)
        self.met_at = np.zeros((blocks, warps, warps), np.int32)  # the last barrier that two warps shared

    def synchronise(self, count, mask):
        self.now += 1
        blocks, warps, _ = self.met_at.shape
        arrived = np.broadcast_to(mask, self.thread.shape)[::WARP].reshape(blocks, warps, 1)
        group = np.arange(warps) * WARP // count
        self.met_at[arrived & (group[:, None] == group)] = self.now

    def move(self, threads, places, values=None):
        self.now += 1
        if places.max() >= self.bytes.shape[1]:
            raise Fault("an access outside shared memory")
        block, thread = self.block[threads, None], self.thread[threads, None]
        at, warp = (block, places), thread // WARP
        writer, written_at = self.writer[at], self.written_at[at]
        if ((writer != thread) & (written_at > self.met_at[block, warp, writer // WARP])).any():
            raise Fault("a race: no barrier lies between another thread's write and this access")
        if values is None:
            if not written_at.all():
                raise Fault("a read of shared memory that nothing has written")
            self.read_at[block, places, warp] = self.now
            return self.bytes[at]
        other_warp = warp[..., None] != np.arange(self.met_at.shape[1])
        if (other_warp & (self.read_at[at] > self.met_at[block, warp])).any():
            raise Fault("a race: no barrier lies between another warp's read and this write")
        self.bytes[at], self.writer[at], self.written_at[at] = values, thread, self.now
        if (self.bytes[at] != values).any():
            raise Fault("a race: threads store different values to one place")
        return values
