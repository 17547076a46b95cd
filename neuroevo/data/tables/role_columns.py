"""Collects the columns that are no inputs, a batch of cells at a time: names of examples or groups, labels, times."""

import collections
import itertools
import math
from array import array
from collections.abc import Sequence

import numpy as np

from neuroevo.base.errors import UsageError
from neuroevo.data.examples import warn
from neuroevo.data.labels import as_label, from_text
from neuroevo.data.recipe import Decimal
from neuroevo.data.tables.cells import NO_LABEL, TRUTH, blanked, number, plain_numbers, tidy
from neuroevo.data.text import iso_seconds

MAX_CLASSES = 2**16


class Names:
    """A column that names examples or groups."""

    def __init__(self) -> None:
        self.index: dict[str, int] = collections.defaultdict(itertools.count().__next__)
        self.codes = array("i")
        self.first_gap: int | None = None

    def add(self, cells: Sequence[str], lines: list[int], source: str) -> None:
        self.codes.extend(map(self.index.__getitem__, cells))
        if self.first_gap is None and "" in self.index:
            self.first_gap = lines[cells.index("")]

    def values(self, source: str, name: str) -> np.ndarray:
        """Each row's name, as text."""
        if self.first_gap is not None:
            raise UsageError(f"{source}, line {self.first_gap}: the cell in the column {name!r} is empty. Fill it in.")
        return np.array([tidy(word) for word in self.index], object)[np.asarray(self.codes)]


class Labels:
    """A column of labels or targets. Its text is kept until there are too many values for classes."""

    def __init__(self, mark: Decimal, gaps: Sequence[str] | None) -> None:
        self.mark, self.gaps = mark, gaps
        self.names = Names()
        self.numbers: list[np.ndarray] = []

    def add(self, cells: Sequence[str], lines: list[int], source: str) -> None:
        if self.gaps is not None:
            cells = blanked(cells, self.gaps, self.mark)
        if self.numbers:
            self.numbers.append(self._parse(cells, f"{source}, near line {lines[0]}"))
            return
        self.names.add(cells, lines, source)
        if len(self.names.index) > MAX_CLASSES:
            self.numbers = [self._parse(list(self.names.index), source)[np.asarray(self.names.codes)]]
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
        if self.gaps is None:
            words = ["" if word.lower() in NO_LABEL else word for word in words]
        return from_text(words)[np.asarray(self.names.codes)] if any(words) else None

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
            return iso_seconds(f"1970-01-01 {cell}" if cell[2:3] == ":" else cell)
        except ValueError:
            return math.nan

    def values(self, source: str) -> np.ndarray | None:
        if self.problem:
            warn(source, f"{self.problem}, so the steps keep the order of their rows.")
            return None
        return np.concatenate(self.batches)
