"""What the cells of a table's column mean: numbers, words, labels, times, or nothing."""

import dataclasses
import math
import re
import unicodedata
from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd

from neuroevo.base.errors import UsageError
from neuroevo.data.examples import FLOAT32_MAX, warn
from neuroevo.data.labels import from_text, spelling
from neuroevo.data.recipe import Decimal

MAY_BE_CLASSES = frozenset({"na", "n/a", "null"})
NO_LABEL = frozenset({"", "?", "nan", "<na>", "#n/a", "#nv", "#div/0!", "#value!", "#num!", "#ref!", "#name?"})
MISSING = NO_LABEL | MAY_BE_CLASSES | {"none", "-", "--", "\N{EN DASH}", "\N{EM DASH}", "."}
TRUTH = {"true": 1.0, "false": 0.0}

_SIGNS = str.maketrans({"\N{MINUS SIGN}": "-", "\N{EN DASH}": "-", "\N{RIGHT SINGLE QUOTATION MARK}": "'"})
_UNITS = re.compile(r" ?[$€£¥%] ?")
_PLAIN = re.compile(r"-?[0-9]{1,30}(\.[0-9]*)?")
_NUMBER = {
    mark: re.compile(rf"[+-]?(?=[{point}]?\d)(\d*|[1-9]\d{{0,2}}([{other} ']\d{{3}})+)([{point}]\d*)?([eE][+-]?\d+)?")
    for mark, point, other in (("point", ".", ","), ("comma", ",", "."))
}
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DAY = rf"\d{{1,4}}[-./]\d\d?[-./]\d{{1,4}}|\d\d?\.?[- ]{_MONTH}[- ]\d{{2,4}}|{_MONTH} \d\d?,? \d{{4}}"
_DATE = re.compile(rf"({_DAY})(,?[ t]\d\d?:\d\d.*)?", re.IGNORECASE)
_MOMENT = re.compile(rf"({_DAY})?,?[ t]?(?:(\d+):(\d\d)(?::(\d\d))?(?:[.,](\d+))? ?([ap]m)?)?", re.IGNORECASE)


def tidy(text: str) -> str:
    """One form for text that looks the same: without outer spaces, and with one kind of space and of accent."""
    return unicodedata.normalize("NFC", " ".join(text.replace("\u200b", "").split()))


def digits(text: str, mark: Decimal) -> str | None:
    """A number as Python writes it, without its currency or thousands separators. None if the text is no number."""
    text = _UNITS.sub("", unicodedata.normalize("NFKC", text).translate(_SIGNS), count=1)
    if text[:1] == "(" and text[-1:] == ")":  # as accountants write a negative number
        text = "-" + text[1:-1]
    elif text[-1:] == "-":
        text = "-" + text[:-1]
    if not _NUMBER[mark].fullmatch(text):
        return None
    return re.sub("[, ']", "", text) if mark == "point" else re.sub("[. ']", "", text).replace(",", ".")


def number(text: str, mark: Decimal) -> float | None:
    """The value of a cell: NaN if it is missing, and None if it is no number that float32 holds."""
    if mark == "point" and _PLAIN.fullmatch(text):
        return float(text)
    text = tidy(text).lower()
    if text in MISSING or text in TRUTH:
        return TRUTH.get(text, math.nan)
    plain = digits(text, mark)
    if plain is None or abs(float(plain)) > FLOAT32_MAX:
        return None
    return float(plain) / 100 if "%" in text else float(plain)


def is_word(text: str) -> bool:
    """Neither missing nor a number, with either decimal mark."""
    return number(text, "point") is None and number(text, "comma") is None


def is_number(text: str) -> bool:
    return not is_word(text) and tidy(text).lower() not in MISSING


def is_date(text: str) -> bool:
    """Such as 2026-03-01, 1.3.26, 1 Mar 2026 or March 1, 2026, with or without a time of day."""
    return _DATE.fullmatch(text) is not None


def is_time(text: str) -> bool:
    """A date, a time of day, or both."""
    return is_date(text) or _MOMENT.fullmatch(text) is not None


@dataclasses.dataclass(frozen=True, eq=False)
class Cells:
    """A column, sorted into numbers and words.

    Attributes:
        values: [rows], with NaN where a cell is a word or is missing.
        words: the different words, in the order in which they appear.
        codes: [rows]: each cell's index in `words`, or -1. It is empty if there are no words.
    """

    name: str
    values: np.ndarray
    words: Sequence[str] = ()
    codes: np.ndarray = dataclasses.field(default_factory=lambda: np.empty(0, int))

    @property
    def numbers(self) -> np.ndarray:
        return self.values[~np.isnan(self.values)]

    @property
    def is_text(self) -> bool:
        """Whether more than nine in ten of the filled cells are words."""
        return bool(self.words and np.count_nonzero(self.codes >= 0) > 9 * len(self.numbers))

    @property
    def keys(self) -> np.ndarray:
        """[rows]: numbers that are equal where the cells are, and NaN where a cell is missing."""
        if not self.words:
            return self.values
        return np.where(self.codes >= 0, self.codes + np.nanmax(self.values, initial=0) + 1.0, self.values)


def read_cells(
    column: pd.Series, name: str, mark: Decimal, missing: Sequence[str] | None = None, *, categories: bool = False
) -> Cells:
    """Looks at each different cell once.

    `missing` is the user's list of missing cells. NA and the like are then words, if the column has other words
    too or is known to hold `categories`.
    """
    if column.dtype.kind in "biuf":
        values = column.to_numpy(np.float32 if column.dtype == np.float32 else np.float64, na_value=np.nan)
        if not (np.abs(values) > FLOAT32_MAX).any():
            gaps = _missing_numbers(missing, mark)
            return Cells(name, np.where(np.isin(values, gaps), np.nan, values) if gaps else values)
    codes, texts = _different_texts(column, mark)
    if len(texts) > 1000 and all(map(is_word, texts[:: len(texts) // 500])):  # free text, too much to look through
        return Cells(name, np.full(len(codes), np.nan), texts, codes)
    texts = _blanked(texts, missing, mark)
    meanings = [number(text, mark) for text in texts]
    usual_are_words = missing is not None and (categories or None in meanings)
    words: dict[str, int] = {}
    word_codes = np.full(len(texts) + 1, -1, np.int32)  # the last is for an empty cell, whose code is -1
    for i, (text, meaning) in enumerate(zip(texts, meanings, strict=True)):
        if meaning is None or (usual_are_words and math.isnan(meaning) and tidy(text)):
            word_codes[i] = words.setdefault(tidy(text), len(words))
    values = np.array([*meanings, None], np.float64)[codes]
    return Cells(name, values, list(words), word_codes[codes]) if words else Cells(name, values)


def _different_texts(column: pd.Series, mark: Decimal) -> tuple[np.ndarray, list[str]]:
    """The different cells as a file would have them, and each row's index among them, which is -1 for none."""
    codes, cells = pd.factorize(column.astype(str) if column.dtype.kind == "M" else column, size_hint=1000)
    point = "." if mark == "point" else ","
    return codes, [str(cell).replace(".", point) if isinstance(cell, float) else str(cell) for cell in cells.tolist()]


def _missing_numbers(missing: Sequence[str] | None, mark: Decimal) -> list[float]:
    values = (number(word, mark if "," in word else "point") for word in missing or () if is_number(word))
    return [value for value in values if value is not None]


def _blanked(texts: list[str], missing: Sequence[str] | None, mark: Decimal) -> list[str]:
    """With "" for each text that is one of `missing`: the same word in any case, or the same number."""
    if not missing:
        return texts
    words, values = {tidy(word).casefold() for word in missing}, _missing_numbers(missing, mark)
    return ["" if tidy(text).casefold() in words or number(text, mark) in values else text for text in texts]


def read_names(column: pd.Series) -> np.ndarray:
    """[rows]: the name of each row's example or group, as text. It is "" where the cell is empty."""
    codes, cells = pd.factorize(column)
    names = [tidy(cell) if isinstance(cell, str) else spelling(cell) for cell in cells.tolist()]
    return np.array([*names, ""], object)[codes]


def read_labels(
    column: pd.Series, mark: Decimal, missing: Sequence[str] | None, classes: Collection[str] | None, source: str
) -> np.ndarray | None:
    """[rows]: labels or targets, with None or NaN for a missing one. None if all are missing.

    `classes` has the training set's labels that are words. It is None if this is the training set.
    """
    if column.dtype.kind == "f":
        values = np.where(column.isin(_missing_numbers(missing, mark)), np.nan, column.to_numpy(na_value=np.nan))
        return None if np.isnan(values).all() else values
    codes, texts = _different_texts(column, mark)
    words = [tidy(text) for text in _blanked(texts, missing, mark)]
    if any(map(is_number, words)) and all(number(word, mark) is not None for word in words):
        words = [_as_number(word, mark) for word in words]
    elif missing is None:
        words = ["" if word.lower() in NO_LABEL else word for word in words]
        if classes is None:
            _check_doubtful_classes(pd.Series(np.bincount(codes[codes >= 0]), words), source)
        else:
            words = ["" if word.lower() in MAY_BE_CLASSES and word not in classes else word for word in words]
    return from_text([*words, ""])[codes] if any(words) else None


def _as_number(word: str, mark: Decimal) -> str:
    """A label with all of its digits as they are written: 1.10 may be a name, and float64 holds only 15."""
    if word.lower() in TRUTH:
        return word.lower()
    plain = digits(word, mark)
    return str(number(word, mark)) if plain is None or "%" in word else plain


def _check_doubtful_classes(counts: pd.Series, source: str) -> None:
    """NA may be North America. It is a class if it has about as many rows as the others; else only the user knows."""
    counts = counts.drop("", errors="ignore").groupby(level=0).sum()
    doubtful = counts.index.str.lower().isin(MAY_BE_CLASSES)
    for word, count in counts[doubtful].items():
        if count == 1 or 2 * count < counts[~doubtful].min():
            raise UsageError(
                f"{source}: the label {word!r}, in {count:,} of {counts.sum():,} rows, may be a class or a missing "
                f"label. If it is a class, give --task.missing ''. To leave those rows out, give --task.missing {word}."
            )
        warn(source, f"the label {word!r} is read as a class. To leave its rows out, give --task.missing {word}.")


def read_times(cells: Cells) -> list[np.ndarray]:
    """Each way to read a column as times [rows], with NaN for a missing one. Dates become seconds since 1970.

    There are two ways if every date is one like 01/02/2024, and none if some cell is no time.
    """
    if not cells.words:
        return [cells.values.astype(np.float64)]
    if len(cells.numbers) or not re.search(r"\d[-./: ]", cells.words[0]):
        return []
    readings = _parse_dates(cells.words, ["ISO8601"]) if re.match(r"\d{4}-", cells.words[0]) else []
    return [np.append(seconds, np.nan)[cells.codes] for seconds in readings or _parse_moments(cells.words)]


def _parse_moments(words: Sequence[str]) -> list[np.ndarray]:
    """For words that have a day, a time of day, or both."""
    days, clock = [], []
    for word in words:
        if not (match := _MOMENT.fullmatch(word)):
            return []
        day, hour, minute, second, fraction, half = match.groups("")
        hours = int(hour) % 12 + 12 * (half.lower() == "pm") if half else int(hour or 0)
        days.append(day)
        clock.append(3600 * hours + 60 * int(minute or 0) + float(f"{second}.{fraction}0"))
    if not any(days):
        return [np.array(clock)]
    if re.search("[a-z]", days[0], re.IGNORECASE):  # the month has a name
        forms = ["mixed"]
    else:
        between = days[0].lstrip("0123456789")[:1]
        orders = {".": ["Ymd", "dmY", "dmy"], "/": ["Ymd", "dmY", "dmy", "mdY", "mdy"]}
        everywhere = ["Ymd", "ymd", "dmY", "dmy", "mdY", "mdy"]
        forms = [between.join(f"%{part}" for part in order) for order in orders.get(between, everywhere)]
    return [seconds + clock for seconds in _parse_dates(days, forms)]


def _parse_dates(words: Sequence[str], forms: list[str]) -> list[np.ndarray]:
    """Seconds since 1970, for each of the forms that all words have."""
    parsed = (pd.to_datetime(list(words), format=form, utc=True, errors="coerce") for form in forms)
    epoch = pd.Timestamp(0, tz="UTC")
    return [(dates - epoch).total_seconds().to_numpy() for dates in parsed if not dates.hasnans]
