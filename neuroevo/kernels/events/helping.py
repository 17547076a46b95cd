"""Lets a core that has finished its call of a kernel take work from the other cores' calls of that kernel.

Each core is a JAX device, and without this all would wait for the last chunk of the population to end. All are
threads of one process. A call numbers its items of work, and posts its arguments and a counter at a seat that all can
see. Whoever draws a number does that item, in its own scratch memory, and writes into the call's results. An item is
the same instructions on any core, so no result shows who computed it.
"""

import ctypes
import os
from collections.abc import Callable

import llvmlite.binding as llvm
from llvmlite import ir

from neuroevo.kernels.events.code import I32, I64, POINTER, Buffer, Code, Value

SEATS = 256  # calls at one time. Any further one works alone
STATE, FRAME, COUNTER, STAMP, FIELDS = 0, 1, 2, 3, 16  # a seat's int64s, which fill two cache lines
TAKEN, OPEN, HELPER = 1, 2, 4  # a seat's state is two flags, and then the number of its helpers
PATIENCE = 2**17  # looks at a seat, some 50 microseconds, before the owner naps between looks
NAP, SHARED = "neuroevo_nap", "neuroevo_counters"
COUNTERS = 2**16  # that all kernels share, for `taking.py`
WAITING = 0  # this one is not zero while whole chunks wait for a core. Taking one of those is better than helping

Work = Callable[[Value, Value], None]  # emits the loop over a call's items, given its frame and its counter


_counters = (ctypes.c_int32 * COUNTERS)()


def link() -> None:
    """Tells LLVM the system's function for a short sleep, and where the counters are."""
    nap = ctypes.CDLL("kernel32").Sleep if os.name == "nt" else ctypes.CDLL(None).usleep
    llvm.add_symbol(NAP, ctypes.cast(nap, ctypes.c_void_p).value)
    llvm.add_symbol(SHARED, ctypes.addressof(_counters))


def counter(code: Code, number: Value) -> Value:
    """The address of one of the COUNTERS."""
    counters = code.module.globals.get(SHARED) or ir.GlobalVariable(code.module, ir.ArrayType(I32, COUNTERS), SHARED)
    return code.gep(counters, [I32(0), number])


def draw(code: Code, counter: Value) -> Value:
    """The next number, from 0 on."""
    return code.atomic_rmw("add", counter, I64(1), "monotonic")


def emit(code: Code, frame: Value, work: Work) -> None:
    """Does this call's work, then helps the calls that began before that was done, and waits for its own helpers."""
    stored = ir.GlobalVariable(code.module, ir.ArrayType(I64, (SEATS + 1) * FIELDS), "seats")
    stored.initializer, stored.linkage, stored.align = stored.value_type(None), "private", 64
    seats = Buffer(code.bitcast(stored, POINTER), I64, (SEATS + 1, FIELDS))

    def field(seat: Value, name: int) -> Value:
        return code.bitcast(code.address(code.row(seats, seat), name), I64.as_pointer())

    def change(seat: Value, operation: str, value: int) -> Value:
        return code.atomic_rmw(operation, field(seat, STATE), I64(value), "acq_rel")

    def look(pointer: Value) -> Value:
        return code.load_atomic(pointer, "acquire", 8, typ=I64)

    def has(state: Value, flags: int) -> Value:
        return code.icmp_unsigned("!=", code.and_(state, I64(flags)), I64(0))

    clock, end = field(SEATS, STAMP), code.append_basic_block()
    with code.loop(SEATS) as own, code.if_then(code.not_(has(change(own, "or", TAKEN), TAKEN))):
        code.store(code.ptrtoint(frame, I64), field(own, FRAME))
        code.store(I64(0), field(own, COUNTER))
        code.store(draw(code, clock), field(own, STAMP))
        change(own, "or", OPEN)
        work(frame, field(own, COUNTER))
        change(own, "and", ~OPEN)

        now = look(clock)  # a later call is of a core that is ahead of this one
        idle = code.icmp_signed("==", code.load_atomic(counter(code, I32(WAITING)), "monotonic", 4, typ=I32), I32(0))
        with code.if_then(idle), code.loop(SEATS, start=1) as distance:
            other = code.urem(code.add(own, distance), I64(SEATS))
            with code.if_then(has(look(field(other, STATE)), OPEN)):
                still_open = has(change(other, "add", HELPER), OPEN)  # if so, its owner now waits for us
                with code.if_then(still_open), code.if_then(code.icmp_signed("<", look(field(other, STAMP)), now)):
                    work(code.inttoptr(code.load(field(other, FRAME)), POINTER), field(other, COUNTER))
                change(other, "sub", HELPER)

        nap = ir.Function(code.module, ir.FunctionType(ir.VoidType(), [I32]), NAP)
        with code.loop(2**62) as looks:
            with code.if_then(code.not_(has(look(field(own, STATE)), -HELPER))):
                change(own, "and", ~TAKEN)
                code.branch(end)
            with code.if_then(code.icmp_signed(">", looks, I64(PATIENCE))):  # the helper may be waiting for a core
                code.call(nap, [I32(0 if os.name == "nt" else 1)])
    work(frame, code.variable(I64(0)))
    code.branch(end)
    code.position_at_end(end)
