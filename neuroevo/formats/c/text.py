"""Pieces of C: numbers, names, users' text, and blocks."""

import re
import textwrap
import unicodedata
from collections.abc import Iterable, Sequence
from importlib import resources

import numpy as np

Lines = list[str]

WIDTH = 120
MARK = "/* Written by neuroevo"  # how each of our files begins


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
    return block(f"for (int {index} = {start}; {index} < {count}; {index}++)", body)


def function(signature: str, body: Sequence[str]) -> Lines:
    return [signature, "{", *indented(body), "}"]


def initialised(declaration: str, entries: Iterable[str]) -> Lines:
    listed = ", ".join(entries)
    if len(declaration) + len(listed) + 6 <= WIDTH:
        return [f"{declaration} = {{{listed}}};"]
    return [f"{declaration} = {{", *indented(textwrap.wrap(listed, WIDTH - 4, break_on_hyphens=False)), "};"]


def paragraphs(parts: Iterable[Sequence[str]]) -> str:
    return "\n\n".join("\n".join(part) for part in parts if part) + "\n"
