"""A C file in the making: its constants, its functions, the fields of its state, and the memory that they take."""

import math
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from neuroevo.formats.c import tables, text
from neuroevo.formats.c.text import Lines

SIZES = {"float": 4, "uint32_t": 4, "int32_t": 4, "uint16_t": 2, "int16_t": 2, "uint8_t": 1}

# A product and a sum are fused where the policy fuses them, and nowhere else.
PRAGMAS = """\
/* Each operation must round as it is written, so do not compile this with -ffast-math. */
#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC optimize("fp-contract=off", "no-tree-loop-distribute-patterns") /* the second: call no memset */
#else
#pragma STDC FP_CONTRACT OFF
#endif"""


class Signal(NamedTuple):
    """An array that one part of a step hands to the next."""

    name: str  # in C
    size: int
    binary: bool  # uint8_t of 0 or 1, and else float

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

    def add(self, table: tables.Table) -> Callable[[str], str]:
        self.parts.append(table.lines)
        self.constant_bytes += table.size
        return table.at

    def table(self, name: str, values: np.ndarray) -> Callable[[str], str]:
        """Defines constants, and gives the C of the entry at an index."""
        return self.add(tables.table(name, values))

    def field(self, kind: str, name: str, shape: tuple[int, ...], note: str, rest: str = "0") -> str:
        self.fields.append(Field(kind, name, shape, rest, note))
        return f"state->{name}"

    def local(self, kind: str, name: str, size: int) -> str:
        """The declaration of an array on the stack."""
        self.stack_bytes += SIZES[kind] * size
        return f"{kind} {name}[{size}];"

    def function(self, note: str, signature: str, body: Sequence[str]) -> None:
        """Defines a function. One of its parameters may go unused, as where every weight of a matrix is zero."""
        parameters = re.findall(r"(\w+)[,)]", signature.partition("(")[2])
        code = "\n".join(body)
        idle = [f"(void){name};" for name in parameters if not re.search(rf"\b{name}\b", code)]
        self.parts.append([*(text.comment(note) if note else []), *text.function(signature, [*idle, *body])])

    @property
    def ordered_fields(self) -> list[Field]:
        """The widest first, so that there is no padding between them."""
        return sorted(self.fields, key=lambda field: -SIZES[field.kind])

    @property
    def state_bytes(self) -> int:
        return 4 * math.ceil(sum(SIZES[field.kind] * math.prod(field.shape) for field in self.fields) / 4)

    def reset(self) -> Lines:
        """The statements that put the state at rest. An initialiser would need memset."""
        by_shape: dict[tuple[int, ...], list[Field]] = {}
        for field in self.fields:
            by_shape.setdefault(field.shape, []).append(field)
        lines = []
        for shape, fields in by_shape.items():
            indices = "ij"[: len(shape)]
            body = [f"state->{field.name}{''.join(f'[{i}]' for i in indices)} = {field.rest};" for field in fields]
            for index, count in reversed(list(zip(indices, shape, strict=True))):
                body = text.loop(index, count, body)
            lines += body
        return lines

    def text(self, opening: Lines) -> str:
        code = text.paragraphs(self.parts)
        return text.paragraphs([opening, [PRAGMAS], *([routine] for routine in routines(code))]) + "\n" + code


def routines(code: str) -> list[str]:
    """Those in routines.c that the code calls, directly or not. An unused one would draw a warning."""
    needed: list[str] = []
    for routine in reversed(text.packaged("routines.c").strip().split("\n\n")):
        defined = re.search(r"^static \w+ (\w+)\(", routine, re.MULTILINE)
        if defined and re.search(rf"\b{defined[1]}\(", code):
            needed.insert(0, routine)
            code += routine
    return needed
