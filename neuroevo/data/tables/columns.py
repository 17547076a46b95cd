"""Collects a column's cells, a batch at a time, in about the memory that their values need."""

import collections
import datetime
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from neuroevo.base.errors import UsageError
from neuroevo.data.examples import as_float32, is_narrow, origin_between, warn
from neuroevo.data.labels import as_label, from_text, listing, natural_order
from neuroevo.data.recipe import Column, Decimal
from neuroevo.data.tables.cells import NO_LABEL, TRUTH, number, plain_numbers, tidy

MAX_CATEGORIES = 100
MAX_CLASSES = 2**16
FEW = 10  # values that may be categories however few the rows are


class Inputs:
    """A column of inputs. Whether it holds numbers or categories is settled when all of it is read.

    Args:
        known: the training file's column of this name, which settles that.
        exact: keeps float64, for an origin to be subtracted.
    """

    def __init__(self, name: str, mark: Decimal, known: Column | None, exact: bool) -> None:
        self.name, self.mark, self.known, self.exact = name, mark, known, exact
        self.batches: list[tuple[np.ndarray | None, np.ndarray | None]] = []  # numbers or NaN; indices of words or -1
        self.words: dict[str, int] = {}
        self.first_word = ""  # with its place, for messages
        self.rows = self.missing = self.wordy = 0
        self.low, self.high = math.inf, -math.inf

    def add(self, cells: Sequence[str], lines: list[int], source: str) -> None:
        if self.known is None and len(self.words) > MAX_CATEGORIES and self._mostly_words():
            self.batches.clear()  # free text
            return
        values, codes = plain_numbers(cells, self.mark), None
        if values is None:
            values, codes = self._sort_out(cells, lines, source)
        wordy, gaps = 0 if codes is None else int((codes >= 0).sum()), int(np.isnan(values).sum())
        self.rows, self.wordy, self.missing = self.rows + len(cells), self.wordy + wordy, self.missing + gaps - wordy
        if gaps == len(cells) and codes is not None:
            self.batches.append((None, codes))
            return
        low, high = np.fmin.reduce(values), np.fmax.reduce(values)
        self.low, self.high = float(np.fmin(self.low, low)), float(np.fmax(self.high, high))
        self.batches.append((values if self.exact or is_narrow(low, high) else as_float32(values), codes))

    def _sort_out(self, cells: Sequence[str], lines: list[int], source: str) -> tuple[np.ndarray, np.ndarray | None]:
        meanings = {cell: number(cell, self.mark) for cell in dict.fromkeys(cells)}
        words = [cell for cell, value in meanings.items() if value is None]
        values = np.array([meanings[cell] for cell in cells], np.float64)  # None becomes NaN
        if not words:
            return values, None
        self.first_word = self.first_word or f"{source}, line {lines[cells.index(words[0])]}: {words[0]!r:.40}"
        index = {cell: self.words.setdefault(tidy(cell), len(self.words)) for cell in words}
        return values, np.fromiter(map(index.get, cells, itertools.repeat(-1)), np.int32, len(cells))

    def _mostly_words(self) -> bool:
        return self.wordy > 0.9 * (self.rows - self.missing)

    def is_empty(self) -> bool:
        return self.missing == self.rows

    def is_free_text(self) -> bool:
        """Names, dates or remarks, which seldom repeat."""
        return self._mostly_words() and len(self.words) > min(MAX_CATEGORIES, max(FEW, self.wordy / 2))

    def numbers(self) -> np.ndarray:
        """All that it holds, without its words and gaps."""
        return np.concatenate([[], *(values[~np.isnan(values)] for values, _ in self.batches if values is not None)])

    def origin(self) -> float:
        return float(origin_between(np.array(self.low), np.array(self.high)))

    def require_numbers(self) -> None:
        if self.words:
            raise UsageError(
                f"{self.first_word} in the column {self.name!r} is not a finite number with a decimal {self.mark}. "
                "Mend the cell or leave it empty, or leave the column out with --task.ignore."
            )

    def settle(self, source: str) -> Column:
        if self.known is not None:
            if self.known.categories is None:
                self.require_numbers()
            return self.known
        if not self.words:
            return Column(self.name)
        values = np.unique(self.numbers())
        if len(values) > FEW or len(self.words) > MAX_CATEGORIES or ((values % 1).any() and not self._mostly_words()):
            self.require_numbers()
        if len(values):
            warn(self.first_word, f"stands among numbers, so the column {self.name!r} is read as categories.")
        return Column(self.name, tuple(map(str, natural_order([*self.words, *map(_as_category, values)]))))

    def _placed(self, places: np.ndarray | None) -> Iterator[tuple[np.ndarray, np.ndarray | None, np.ndarray | None]]:
        """Gives up each batch, with the rows of x that it belongs in."""
        first = 0
        self.batches.reverse()
        while self.batches:
            values, codes = self.batches.pop()
            size = max(len(part) for part in (values, codes) if part is not None)
            yield np.arange(first, first + size) if places is None else places[first : first + size], values, codes
            first += size

    def write_numbers(self, target: np.ndarray, places: np.ndarray | None, origin: float) -> None:
        """Moves the column into `target` [rows of x]."""
        for rows, values, _ in self._placed(places):
            assert values is not None
            target[rows] = as_float32(values.astype(np.float64) - origin)

    def write_categories(
        self, target: np.ndarray, places: np.ndarray | None, categories: tuple[str, ...], source: str
    ) -> None:
        """Moves the column into `target` [rows of x, categories], as one-hot rows. A missing cell's row is zeros."""
        position, unknown = {category: i for i, category in enumerate(categories)}, set()

        def channels_of(words: Sequence[str]) -> np.ndarray:
            unknown.update(word for word in words if word not in position)
            return np.array([*(position.get(word, -1) for word in words), -1])

        of_words = channels_of(list(self.words))
        for rows, values, codes in self._placed(places):
            channels = np.full(len(rows), -1) if codes is None else of_words[codes]
            if values is not None:
                present = ~np.isnan(values)
                distinct, index = np.unique(values[present], return_inverse=True)
                channels[present] = channels_of([_as_category(value) for value in distinct])[index]
            target[rows[channels >= 0], channels[channels >= 0]] = 1
        if unknown:
            warn(source, f"the column {self.name!r} has {listing(unknown)}, unknown in training and read as missing.")


def _as_category(value: float) -> str:
    return str(as_label(np.float32(value)))


class Names:
    """A column that names examples or groups."""

    def __init__(self) -> None:
        self.index: dict[str, int] = collections.defaultdict(itertools.count().__next__)
        self.batches: list[np.ndarray] = []
        self.first_gap: int | None = None

    def add(self, cells: Sequence[str], lines: list[int], source: str) -> None:
        self.batches.append(np.fromiter(map(self.index.__getitem__, cells), np.int32, len(cells)))
        if self.first_gap is None and "" in self.index:
            self.first_gap = lines[cells.index("")]

    def values(self, source: str, name: str) -> np.ndarray:
        """Each row's name, as text."""
        if self.first_gap is not None:
            raise UsageError(f"{source}, line {self.first_gap}: the cell in the column {name!r} is empty. Fill it in.")
        return np.array([tidy(word) for word in self.index], object)[np.concatenate(self.batches)]


class Labels:
    """A column of labels or targets. Its text is kept until there are too many values for classes."""

    def __init__(self, mark: Decimal) -> None:
        self.mark = mark
        self.names = Names()
        self.numbers: list[np.ndarray] = []

    def add(self, cells: Sequence[str], lines: list[int], source: str) -> None:
        if self.numbers:
            self.numbers.append(self._parse(cells, f"{source}, near line {lines[0]}"))
            return
        self.names.add(cells, lines, source)
        if len(self.names.index) > MAX_CLASSES:
            self.numbers = [self._parse(list(self.names.index), source)[np.concatenate(self.names.batches)]]
            self.names = Names()

    def _parse(self, cells: Sequence[str], place: str) -> np.ndarray:
        if (values := plain_numbers(cells, self.mark)) is not None:
            return values
        parsed = [number(cell, self.mark) for cell in cells]
        if None in parsed:
            word = cells[parsed.index(None)]
            raise UsageError(f"{place}: the label {word!r:.40} is no number, and there are too many to be classes.")
        return np.array(parsed)

    def values(self) -> np.ndarray | None:
        """Each row's label, which is None or NaN if it is missing. None if all are."""
        if self.numbers:
            return np.concatenate(self.numbers)
        words = [tidy(word) for word in self.names.index]
        values = [number(word, self.mark) for word in words]
        if None not in values and not all(value is not None and math.isnan(value) for value in values):
            words = [self._as_number(word, value) for word, value in zip(words, values, strict=True)]
        words = ["" if word.lower() in NO_LABEL else word for word in words]
        return from_text(words)[np.concatenate(self.names.batches)] if any(words) else None

    def _as_number(self, word: str, value: float | None) -> str:
        """With a decimal point and nothing but digits, yet as written where that is so: 1.10 may be a name."""
        if word.lower() in TRUTH:
            return word.lower()
        written = word.replace(",", ".") if self.mark == "comma" else word
        return written if as_label(written) == value else str(value)


class Times:
    """A column that orders the steps: numbers, or ISO dates or times."""

    def __init__(self, mark: Decimal) -> None:
        self.mark = mark
        self.batches: list[np.ndarray] = []
        self.problem = ""

    def add(self, cells: Sequence[str], lines: list[int], source: str) -> None:
        if self.problem:
            return
        values = plain_numbers(cells, self.mark)
        if values is None:
            parsed = {cell: self._parse(cell.strip()) for cell in set(cells)}
            values = np.array([parsed[cell] for cell in cells])
        if np.isnan(values).any():
            row = np.isnan(values).argmax()
            self.problem = f"the time {cells[row]!r:.40} in line {lines[row]} is no number and no ISO date"
        self.batches.append(values)

    def _parse(self, cell: str) -> float:
        if (value := number(cell, self.mark)) is not None:
            return value
        try:
            moment = datetime.datetime.fromisoformat(f"1970-01-01 {cell}" if cell[2:3] == ":" else cell)
        except ValueError:
            return math.nan
        return moment.replace(tzinfo=moment.tzinfo or datetime.UTC).timestamp()

    def values(self, source: str) -> np.ndarray | None:
        if self.problem:
            warn(source, f"{self.problem}, so the steps keep the order of their rows.")
            return None
        return np.concatenate(self.batches)
