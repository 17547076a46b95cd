"""An array of constants in the fewest bytes that hold it exactly."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from neuroevo.formats.c.text import Lines, initialised, literal

INTEGERS = tuple(map(np.dtype, ("uint8", "int8", "uint16", "int16", "int32", "uint32")))
WORTH_PACKING = 16  # bytes that a table must save, to pay for the code that unpacks an entry


class Table(NamedTuple):
    lines: Lines  # its definition
    size: int  # in bytes
    at: Callable[[str], str]  # from the C of an index to the C of that entry: a float, or a whole number


def table(name: str, values: np.ndarray) -> Table:
    """`values`, float32 or whole numbers, in row-major order. Where all are the same, nothing is stored."""
    values = np.ascontiguousarray(values).ravel()
    is_float = values.dtype.kind == "f"
    if len(np.unique(values.view(np.uint32) if is_float else values)) == 1:
        return Table([], 0, lambda index: literal(values[0]))
    return _floats(name, values) if is_float else _integers(name, values.astype(np.int64))


def smallest_integer(low: int, high: int) -> np.dtype:
    return next(dtype for dtype in INTEGERS if np.iinfo(dtype).min <= low and high <= np.iinfo(dtype).max)


def _plain(name: str, kind: str, values: np.ndarray, spell: Callable[..., str] = literal) -> Table:
    lines = initialised(f"static const {kind} {name}[{values.size}]", map(spell, values))
    return Table(lines, values.nbytes, lambda index: f"{name}[{index}]")


def _read_as(stored: Table, form: str) -> Table:
    return stored._replace(at=lambda index: form.format(stored.at(index)))


def _floats(name: str, values: np.ndarray) -> Table:
    bits = values.view(np.uint32)
    if not np.isfinite(values).all():
        return _read_as(_plain(name, "uint32_t", bits, hex), "from_bits({})")
    if 2 * values.size >= WORTH_PACKING:
        if np.abs(values).max() < 2**15 and (values == np.round(values)).all():
            return _read_as(_integers(name, values.astype(np.int64)), "(float){}")
        if not (bits & 0xFFFF).any():  # bfloat16
            halves = _plain(name, "uint16_t", (bits >> 16).astype(np.uint16), hex)
            return _read_as(halves, "from_bits((uint32_t){} << 16)")
    return _plain(name, "float", values)


def _integers(name: str, values: np.ndarray) -> Table:
    low, high = int(values.min()), int(values.max())
    dtype, bits = smallest_integer(low, high), max(1, (high - low).bit_length())
    size = -(-values.size * bits // 8) + 1  # `unpack` reads two bytes
    if bits > 7 or size + WORTH_PACKING > values.size * dtype.itemsize or max(-low, high) >= 2**15:
        return _plain(name, f"{dtype}_t", values.astype(dtype))
    stream = np.unpackbits((values - low).astype(np.uint8)[:, None], axis=1, count=bits, bitorder="little")
    packed = _plain(name, "uint8_t", np.append(np.packbits(stream, bitorder="little"), np.uint8(0)), "{:#04x}".format)
    origin = f" {'-' if low < 0 else '+'} {abs(low)}" if low else ""
    return packed._replace(at=lambda index: f"(unpack({name}, {index}, {bits}){origin})")
