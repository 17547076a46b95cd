"""A C file in the making: numbers and users' text as C, tables of constants, and the `Source` that collects them."""

import math
import re
import textwrap
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from importlib import resources
from typing import NamedTuple

import numpy as np

Lines = list[str]

WIDTH = 120
MARK = "/* Written by neuroevo"  # how each of our files begins

INTEGERS = tuple(map(np.dtype, ("uint8", "int8", "uint16", "int16", "int32", "uint32")))
WORTH_PACKING = 16  # bytes that a table must save, to pay for the code that unpacks an entry

SIZES = {"float": 4, "uint32_t": 4, "int32_t": 4, "uint16_t": 2, "int16_t": 2, "uint8_t": 1}

# A product and a sum are fused where the policy fuses them, and nowhere else.
PRAGMAS = """\
/* Each operation must round as it is written, so do not compile this with -ffast-math. */
#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC optimize("fp-contract=off", "no-tree-loop-distribute-patterns") /* the second: call no memset */
#else
#pragma STDC FP_CONTRACT OFF
#endif"""

AVR_FLASH = 64_000  # bytes of constants that an AVR's `__flash` reaches


def packaged(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text()


def literal(value: float | np.generic) -> str:
    """A float32 in the fewest digits that give it back, or a whole number."""
    if not isinstance(value, float | np.floating):
        if isinstance(value, np.uint32):
            return f"{value}u"
        return "INT32_MIN" if value == -(2**31) else str(int(value))
    single = np.float32(value)
    if not np.isfinite(single):
        return f"from_bits({int(single.view(np.uint32)):#x}u)"
    usual = single == 0 or 1e-4 <= abs(single) < 1e9
    return (np.format_float_positional if usual else np.format_float_scientific)(single, trim="0") + "f"


def whole_type(largest: int) -> str:
    """The type for whole numbers up to this magnitude. An int may have only 16 bits."""
    return "int" if largest < 2**15 else "int32_t"


def rom(size: int) -> Lines:
    """Defines ROM, which marks constants, for a program with so many bytes of them. An AVR would copy them to RAM."""
    on_avr = ["#define ROM __flash /* on an AVR, constants stay in flash */"]
    if size > AVR_FLASH:
        on_avr.append(f'#error "These are {size} bytes of constants, and an AVR reaches {AVR_FLASH} in its flash."')
    is_avr = "defined(__FLASH) && !defined(__STRICT_ANSI__) && !defined(__cplusplus)"
    return [f"#if {is_avr}", *on_avr, "#else", "#define ROM", "#endif"]


def quoted(text: object) -> str:
    """A string literal of the text's UTF-8. It cannot end a comment, splice a line or form a trigraph."""
    raw = str(text).encode(errors="replace").decode("latin-1")
    unsafe = r'[^ -~]|["\\]|(?<=/)\*|\*(?=/)|(?<=\?)\?'
    return '"' + re.sub(unsafe, lambda found: f"\\{ord(found[0]):03o}", raw) + '"'


def identifiers(texts: Iterable[object]) -> list[str]:
    """For each text, its own word of letters, digits and underscores, to stand after a prefix."""
    words: dict[str, None] = {}
    for position, text in enumerate(texts):
        letters = (c for c in unicodedata.normalize("NFD", str(text)) if not unicodedata.combining(c))  # no accents
        word = "_".join(re.findall(r"[A-Za-z0-9]+", "".join(letters)))[:40] or str(position)
        while word in words:
            word += f"_{position}"
        words[word] = None
    return list(words)


def comment(text: str) -> Lines:
    """Our own words. A user's go through `quoted` first."""
    first, *rest = textwrap.wrap(text, WIDTH - 10, break_long_words=False, break_on_hyphens=False)
    lines = [f"/* {first}", *(f" * {line}" for line in rest)]
    return [*lines[:-1], lines[-1] + " */"]


def indented(lines: Sequence[str]) -> Lines:
    return [line and f"    {line}" for line in lines]


def block(head: str, body: Sequence[str]) -> Lines:
    return [f"{head} {{", *indented(body), "}"]


def loop(index: str, count: int | str, body: Sequence[str], start: int | str = 0) -> Lines:
    return block(f"for (Index {index} = {start}; {index} < {count}; {index}++)", body)


def function(signature: str, body: Sequence[str]) -> Lines:
    return [signature, "{", *indented(body), "}"]


def initialised(declaration: str, entries: Iterable[str]) -> Lines:
    listed = ", ".join(entries)
    if len(declaration) + len(listed) + 6 <= WIDTH:
        return [f"{declaration} = {{{listed}}};"]
    return [f"{declaration} = {{", *indented(textwrap.wrap(listed, WIDTH - 4, break_on_hyphens=False)), "};"]


def paragraphs(parts: Iterable[Sequence[str]]) -> str:
    return "\n\n".join("\n".join(part) for part in parts if part) + "\n"


class Table(NamedTuple):
    lines: Lines  # its definition
    size: int  # in bytes
    at: Callable[[str], str]  # from the C of an index to the C of that entry: a float, or a whole number
    entries: int


def table(name: str, values: np.ndarray) -> Table:
    """`values`, float32 or whole numbers, in row-major order. Where all are the same, nothing is stored."""
    values = np.ascontiguousarray(values).ravel()
    is_float = values.dtype.kind == "f"
    if len(np.unique(values.view(np.uint32) if is_float else values)) == 1:
        return Table([], 0, lambda index: literal(values[0]), values.size)
    return _floats(name, values) if is_float else _integers(name, values.astype(np.int64))


def smallest_integer(low: int, high: int) -> np.dtype:
    return next(dtype for dtype in INTEGERS if np.iinfo(dtype).min <= low and high <= np.iinfo(dtype).max)


def _plain(name: str, kind: str, values: np.ndarray, spell: Callable[..., str] = literal) -> Table:
    lines = initialised(f"static const ROM {kind} {name}[{values.size}]", map(spell, values))
    return Table(lines, values.nbytes, lambda index: f"{name}[{index}]", values.size)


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
    return packed._replace(at=lambda index: f"(unpack({name}, {index}, {bits}){origin})", entries=values.size)


class Signal(NamedTuple):
    """An array that one part of a step hands to the next."""

    name: str  # in C
    size: int
    binary: bool  # uint8_t of 0 or 1, and else float
    finite: bool = True  # whatever the input

    @property
    def kind(self) -> str:
        return "uint8_t" if self.binary else "float"


class Field(NamedTuple):
    kind: str
    name: str
    shape: tuple[int, ...]
    rest: str  # its value after a reset
    note: str

    @property
    def declaration(self) -> str:
        return f"{self.kind} {self.name}{''.join(f'[{n}]' for n in self.shape)}; /* {self.note} */"


class Source:
    def __init__(self, name: str) -> None:
        self.name, self.state = name, f"{name}_state"
        self.fields: list[Field] = []
        self.parts: list[Lines] = []
        self.constant_bytes = self.stack_bytes = 0
        self.longest = 0  # the most entries of an array. No index, nor any part of one, is larger

    def add(self, stored: Table) -> Callable[[str], str]:
        self.parts.append(stored.lines)
        self.constant_bytes += stored.size
        self.longest = max(self.longest, stored.entries)
        return stored.at

    def table(self, name: str, values: np.ndarray) -> Callable[[str], str]:
        """Defines constants, and gives the C of the entry at an index."""
        return self.add(table(name, values))

    def field(self, kind: str, name: str, shape: tuple[int, ...], note: str, rest: str = "0") -> str:
        self.fields.append(Field(kind, name, shape, rest, note))
        self.longest = max(self.longest, math.prod(shape))
        return f"state->{name}"

    def local(self, kind: str, name: str, size: int) -> str:
        """The declaration of an array on the stack."""
        self.stack_bytes += SIZES[kind] * size
        self.longest = max(self.longest, size)
        return f"{kind} {name}[{size}];"

    def function(self, note: str, signature: str, body: Sequence[str]) -> None:
        """Defines a function. One of its parameters may go unused, as where every weight of a matrix is zero."""
        parameters = re.findall(r"(\w+)[,)]", signature.partition("(")[2])
        code = "\n".join(body)
        idle = [f"(void){name};" for name in parameters if not re.search(rf"\b{name}\b", code)]
        self.parts.append([*(comment(note) if note else []), *function(signature, [*idle, *body])])

    @property
    def ordered_fields(self) -> list[Field]:
        """The widest first, so that there is no padding between them."""
        return sorted(self.fields, key=lambda field: -SIZES[field.kind])

    @property
    def state_bytes(self) -> int:
        return 4 * math.ceil(sum(SIZES[field.kind] * math.prod(field.shape) for field in self.fields) / 4)

    def reset(self, but: Sequence[str] = ()) -> Lines:
        """The statements that put the state at rest, `but` for some fields. An initialiser would need memset."""
        by_shape: dict[tuple[int, ...], list[Field]] = {}
        for field in self.fields:
            if field.name not in but:
                by_shape.setdefault(field.shape, []).append(field)
        lines = []
        for shape, fields in by_shape.items():
            indices = "ij"[: len(shape)]
            body = [f"state->{field.name}{''.join(f'[{i}]' for i in indices)} = {field.rest};" for field in fields]
            for index, count in reversed(list(zip(indices, shape, strict=True))):
                body = loop(index, count, body)
            lines += body
        return lines

    def text(self, opening: Lines) -> str:
        code = paragraphs(self.parts)
        index = f"typedef {whole_type(self.longest)} Index; /* counts the entries of any array here */"
        return (
            paragraphs(
                [opening, [PRAGMAS], rom(self.constant_bytes), [index], *([routine] for routine in routines(code))]
            )
            + "\n"
            + code
        )


def routines(code: str) -> list[str]:
    """Those in routines.c that the code calls, directly or not. An unused one would draw a warning."""
    needed: list[str] = []
    for routine in reversed(packaged("routines.c").strip().split("\n\n")):
        defined = re.search(r"^static \w+ (\w+)\(", routine, re.MULTILINE)
        if defined and re.search(rf"\b{defined[1]}\(", code):
            needed.insert(0, routine)
            code += routine
    return needed
