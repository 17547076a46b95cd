"""One spelling and one order for class labels."""

import math
import re
import unicodedata
from collections.abc import Iterable
from typing import Any

import numpy as np

Label = int | float | str

MISSING = ("", "?", "nan")
_NUMBER = re.compile(r"[+-]?(\d{1,99}(\.\d{0,99})?|\.\d{1,99})(e[+-]?\d{1,3})?", re.ASCII | re.IGNORECASE)
_WHOLE = re.compile(r"\+?(-?\d+)(\.0*)?", re.ASCII)


class Written(float):
    """A number from a file that remembers how it was written. The training file may tell "1.10" from "1.1"."""

    text: str

    def __str__(self) -> str:
        return self.text


def spelling(value: object) -> str | None:
    """A label as text, which is the same for 1, 1.0, "+1" and b"1.0". None if it is missing."""
    if value is None:
        return None
    if isinstance(value, bool | np.bool_):
        return str(int(value))
    # Going through text gives float32's 0.1 the same value as float64's and the string's.
    text = (value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)).strip()
    if text.lower() in MISSING:
        return None
    if whole := _WHOLE.fullmatch(text):
        return "0" if whole[1] == "-0" else whole[1]
    return text


def as_label(value: object) -> Label | None:
    """The plain Python form of a label: a number, if it reads as one. None if it is missing."""
    text = spelling(value)
    if text is None or not _NUMBER.fullmatch(text) or math.isinf(number := float(text)):
        return text
    if text.lstrip("+-").isdigit():
        return int(text)  # exact beyond 2**53
    return int(number) if number.is_integer() else number


def lookalikes(words: Iterable[str]) -> tuple[str, str] | None:
    """Two different spellings of one number, if there are any."""
    seen: dict[Label | None, str] = {}
    for word in words:
        if (other := seen.setdefault(as_label(word), word)) != word:
            return other, word
    return None


def misspellings(words: Iterable[str]) -> tuple[str, str] | None:
    """Two words that differ only in case, in a final full stop or in the form of their letters, if there are any."""
    seen: dict[str, str] = {}
    for word in words:
        plain = unicodedata.normalize("NFKC", word).casefold().rstrip(".")
        if len(plain) > 1 and (other := seen.setdefault(plain, word)) != word:  # a and A may well be two classes
            return other, word
    return None


def from_text(words: Iterable[str]) -> np.ndarray:
    """A file's labels as objects: numbers where they read as numbers, unless two spellings would then be one."""
    spelled = [spelling(word) for word in words]
    if lookalikes(filter(None, spelled)):
        return np.array(spelled, object)
    labels = [as_label(word) for word in spelled]
    for i, (label, word) in enumerate(zip(labels, spelled, strict=True)):
        if isinstance(label, int | float) and word and str(label) != word and abs(label) < 2**53:
            labels[i] = written = Written(label)
            written.text = word
    return np.array(labels, object)


def natural_order(labels: Iterable[Label]) -> tuple[Label, ...]:
    """Numbers by value, then names, with "class2" before "class10"."""

    def key(label: Label) -> tuple[Any, ...]:
        if not isinstance(label, str):
            return (0, label)
        parts = re.split(r"([0-9]{1,99})", label.casefold())
        return (1, [int(part) if i % 2 else part for i, part in enumerate(parts)], label)

    return tuple(sorted(set(labels), key=key))


def listing(labels: Iterable[Label]) -> str:
    ordered = natural_order(labels)
    return ", ".join(f"{label!r:.40}" for label in ordered[:12]) + (", ..." if len(ordered) > 12 else "")
