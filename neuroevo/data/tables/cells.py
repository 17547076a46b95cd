"""What the text of a cell means: a number, a word, or nothing."""

import math
import re
import unicodedata
from collections.abc import Iterable, Sequence

import numpy as np

from neuroevo.data.examples import FLOAT32_MAX
from neuroevo.data.recipe import Decimal

NO_LABEL = frozenset(
    {"", "?", "nan", "na", "n/a", "<na>", "null", "#n/a", "#nv", "#div/0!", "#value!", "#num!", "#ref!"}
)
MISSING = NO_LABEL | {"none", "-", "--", "\N{EN DASH}", "\N{EM DASH}", "."}
TRUTH = {"true": 1.0, "false": 0.0}

_USUAL_GAPS = dict.fromkeys(("", "?", "NA", "N/A", "#N/A"), "nan")
_SIGNS = str.maketrans({"\N{MINUS SIGN}": "-", "\N{EN DASH}": "-", "\N{RIGHT SINGLE QUOTATION MARK}": "'"})
_UNITS = re.compile(r" ?[$€£¥%] ?")
_NUMBER = {
    mark: re.compile(rf"[+-]?(?=[{point}]?\d)(\d*|[1-9]\d{{0,2}}([{other} ']\d{{3}})+)([{point}]\d*)?([eE][+-]?\d+)?")
    for mark, point, other in (("point", ".", ","), ("comma", ",", "."))
}
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DAY = rf"\d{{1,4}}[-./]\d\d?[-./]\d{{1,4}}|\d\d?\.?[- ]{_MONTH}[- ]\d{{2,4}}|{_MONTH} \d\d?,? \d{{4}}"
_DATE = re.compile(rf"({_DAY})([ t]\d\d?:\d\d.*)?", re.IGNORECASE)


def tidy(text: str) -> str:
    """One form for text that looks the same: without outer spaces, and with one kind of space and of accent."""
    return unicodedata.normalize("NFC", " ".join(text.replace("\0", "").replace("\ufeff", "").split()))


def number(text: str, mark: Decimal) -> float | None:
    """The value of a cell: NaN if it is missing, and None if it is no number that float32 holds."""
    text = tidy(text)
    if text.lower() in MISSING:
        return math.nan
    if text.lower() in TRUTH:
        return TRUTH[text.lower()]
    digits = _UNITS.sub("", unicodedata.normalize("NFKC", text).translate(_SIGNS), count=1)
    if digits[:1] == "(" and digits[-1:] == ")":  # as accountants write a negative number
        digits = "-" + digits[1:-1]
    elif digits[-1:] == "-":
        digits = "-" + digits[:-1]
    if not _NUMBER[mark].fullmatch(digits):
        return None
    value = float(re.sub("[, ']", "", digits) if mark == "point" else re.sub("[. ']", "", digits).replace(",", "."))
    if abs(value) > FLOAT32_MAX:
        return None
    return value / 100 if "%" in text else value


def blanked(cells: Sequence[str], missing: Sequence[str], mark: Decimal) -> list[str]:
    """The cells, with "" for each that is one of `missing`: the same text in any case, or the same number."""
    words = {tidy(word).casefold() for word in missing}
    values = {number(word, "point" if "," not in word else mark) for word in missing if is_number(word)} - {None}
    gaps = {cell for cell in set(cells) if tidy(cell).casefold() in words or (values and number(cell, mark) in values)}
    return ["" if cell in gaps else cell for cell in cells]


def plain_numbers(cells: Sequence[str], mark: Decimal) -> np.ndarray | None:
    """As `number` for each cell, but fast; or None, unless every cell is plainly a number or missing."""
    joined = "\n".join(cells)
    if "_" in joined or (mark == "comma" and "." in joined):  # Python's float would take both
        return None
    words = joined.replace(",", ".").split("\n") if mark == "comma" else cells
    if len(words) != len(cells):
        return None
    for attempt in (words, map(_USUAL_GAPS.get, words, words)):
        try:
            values = np.fromiter(map(float, attempt), np.float64, len(cells))
        except ValueError:
            continue
        return None if (np.abs(values) > FLOAT32_MAX).any() else values
    return None


def is_number(text: str) -> bool:
    """With either decimal mark."""
    value = number(text, "point")
    if value is None:
        value = number(text, "comma")
    return value is not None and not math.isnan(value)


def is_word(text: str) -> bool:
    return number(text, "point") is None and number(text, "comma") is None


def is_date(text: str) -> bool:
    """Such as 2026-03-01, 1.3.26, 1 Mar 2026 or March 1, 2026, with or without a time of day."""
    return _DATE.fullmatch(text) is not None


def decimal_evidence(cells: Iterable[str]) -> tuple[set[Decimal], str | None]:
    """The decimal marks that these cells show, and a cell such as 1,234 whose value depends on the mark."""
    shown: set[Decimal] = set()
    ambiguous = None
    for cell in cells:
        if "," not in cell and "." not in cell:
            continue
        with_point, with_comma = number(cell, "point"), number(cell, "comma")
        if (with_point is None) != (with_comma is None):
            shown.add("comma" if with_point is None else "point")
            break
        if with_point is not None and not math.isnan(with_point):
            ambiguous = ambiguous or cell
    return shown, ambiguous
