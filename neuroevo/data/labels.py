"""One spelling and one order for class labels."""

import math
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

Label = int | float | str

MISSING = ("", "?", "nan")
_NUMBER = re.compile(r"[+-]?(\d{1,99}(\.\d{0,99})?|\.\d{1,99})(e[+-]?\d{1,3})?", re.ASCII | re.IGNORECASE)


def as_label(value: Any) -> Label | None:
    """The plain Python form of a label, so that 1, 1.0, "1" and b"1.0" are equal. None if it is missing."""
    if value is None:
        return None
    if isinstance(value, bool | np.bool_):
        return int(value)
    # Going through text gives float32's 0.1 the same value as float64's and the string's.
    text = (value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)).strip()
    if text.lower() in MISSING:
        return None
    if not _NUMBER.fullmatch(text) or math.isinf(number := float(text)):
        return text
    if text.lstrip("+-").isdigit():
        return int(text)  # exact beyond 2**53
    return int(number) if number.is_integer() else number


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
