"""Collects a column of inputs, a batch of cells at a time, in about the memory that their values need."""

import itertools
import math
from array import array
from collections.abc import Iterator, Sequence

import numpy as np

from neuroevo.base.errors import UsageError
from neuroevo.data.examples import as_float32, is_narrow, origin_between, row_blocks, warn
from neuroevo.data.labels import as_label, listing, misspellings, natural_order
from neuroevo.data.recipe import Column, Decimal
from neuroevo.data.tables.cells import MISSING, blanked, is_date, number, plain_numbers, tidy

MAX_CATEGORIES = 100
FEW = 10  # values that may be categories however few the rows are


class Inputs:
    """A column of inputs. Whether it holds numbers or categories is settled when all of it is read.

    Args:
        known: the training file's column of this name, which settles that.
        exact: keeps float64, for an origin to be subtracted.
        gaps: the user's words for a missing cell. The usual ones are then categories, unless they stand among numbers.
    """

    def __init__(self, name: str, mark: Decimal, known: Column | None, exact: bool, gaps: Sequence[str] | None) -> None:
        self.name, self.mark, self.known, self.exact, self.gaps = name, mark, known, exact, gaps
        self.values = array("d" if exact else "f")  # NaN where a cell is no number
        self.codes = array("i")  # each cell's index in `words`, or -1. It ends with the last batch that had a word
        self.words: dict[str, int] = {}
        self.first_word = ""  # with its place, for messages
        self.rows = self.missing = self.wordy = 0
        self.low, self.high = math.inf, -math.inf

    def add(self, cells: Sequence[str], lines: list[int], source: str) -> None:
        if self.known is None and len(self.words) > MAX_CATEGORIES and self._mostly_words():
            return  # free text
        if self.gaps is not None:
            cells = blanked(cells, self.gaps, self.mark)
        values, wordy = plain_numbers(cells, self.mark), 0
        if values is None or (self.gaps is not None and np.isnan(values).sum() > cells.count("")):
            values, codes = self._sort_out(cells, lines, source)
            if wordy := int((codes >= 0).sum()):
                self.codes.extend(itertools.repeat(-1, self.rows - len(self.codes)))
                self.codes.frombytes(codes.tobytes())
        self.rows += len(cells)
        self.wordy += wordy
        self.missing += int(np.isnan(values).sum()) - wordy
        low, high = np.fmin.reduce(values), np.fmax.reduce(values)
        self.low, self.high = float(np.fmin(self.low, low)), float(np.fmax(self.high, high))
        # If the whole column turns out to need an origin, every batch is narrow.
        if self.values.typecode == "f" and is_narrow(low, high) and not low == high == float(np.float32(low)):
            self.values = array("d", self.values)
        self.values.frombytes(values.astype(self.values.typecode).tobytes())

    def _sort_out(self, cells: Sequence[str], lines: list[int], source: str) -> tuple[np.ndarray, np.ndarray]:
        meanings = {cell: number(cell, self.mark) for cell in dict.fromkeys(cells)}
        words = [cell for cell, value in meanings.items() if value is None or self._may_be_category(cell)]
        values = np.array([meanings[cell] for cell in cells], np.float64)  # None becomes NaN
        if not self.first_word and (word := next((cell for cell in words if meanings[cell] is None), None)):
            self.first_word = f"{source}, line {lines[cells.index(word)]}: {word!r:.40}"
        index = {cell: self.words.setdefault(tidy(cell), len(self.words)) for cell in words}
        return values, np.fromiter(map(index.get, cells, itertools.repeat(-1)), np.int32, len(cells))

    def _may_be_category(self, cell: str) -> bool:
        return self.gaps is not None and tidy(cell).lower() in MISSING - {""}

    def finish(self) -> None:
        """If NA and the like are the only words in a column of numbers, they can only be gaps."""
        if not self.first_word and not (self.known and self.known.categories):
            self.missing += self.wordy
            self.words, self.codes, self.wordy = {}, array("i"), 0

    def _mostly_words(self) -> bool:
        return self.wordy > 0.9 * (self.rows - self.missing)

    def is_empty(self) -> bool:
        return self.missing == self.rows

    def is_free_text(self) -> bool:
        """Names or remarks, which seldom repeat. Dates may repeat, but later rows will have others."""
        if not self._mostly_words() or len(self.words) <= FEW:
            return False
        return len(self.words) > min(MAX_CATEGORIES, self.wordy / 2) or all(map(is_date, self.words))

    def numbers(self) -> np.ndarray:
        """All that it holds, without its words and gaps."""
        values = np.asarray(self.values)
        return values[~np.isnan(values)]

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
        if pair := misspellings(self.words):
            warn(source, f"in the column {self.name!r}, {pair[0]!r} and {pair[1]!r} are two categories.")
        return Column(self.name, tuple(map(str, natural_order([*self.words, *map(_as_category, values)]))))

    def _give_up(self, places: np.ndarray | None) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """The rows of x, the values and the codes, a block at a time. Their memory is freed at the end."""
        values, codes = np.asarray(self.values), np.asarray(self.codes)
        self.values, self.codes = array("f"), array("i")
        for block in row_blocks(values.shape):
            rows = np.arange(block.start, block.stop) if places is None else places[block]
            yield rows, values[block], codes[block]

    def write_numbers(self, target: np.ndarray, places: np.ndarray | None, origin: float) -> None:
        """Moves the column into `target` [rows of x]."""
        for rows, values, _ in self._give_up(places):
            target[rows] = as_float32(values.astype(np.float64) - origin)

    def write_categories(
        self, target: np.ndarray, places: np.ndarray | None, categories: tuple[str, ...], source: str
    ) -> None:
        """Moves the column into `target` [rows of x, categories], as one-hot rows. A missing cell's row is zeros."""
        position = {category: i for i, category in enumerate(categories)}
        unknown: set[str] = set()

        def channels_of(words: Sequence[str]) -> np.ndarray:
            unknown.update(word for word in words if word not in position)
            return np.array([*(position.get(word, -1) for word in words), -1])

        of_words = channels_of(list(self.words))
        for rows, values, codes in self._give_up(places):
            channels, present = np.full(len(rows), -1), ~np.isnan(values)
            channels[: len(codes)] = of_words[codes]
            distinct, index = np.unique(values[present], return_inverse=True)
            channels[present] = channels_of([_as_category(value) for value in distinct])[index]
            target[rows[channels >= 0], channels[channels >= 0]] = 1
        if unknown:
            warn(source, f"the column {self.name!r} has {listing(unknown)}, unknown in training and read as missing.")


def _as_category(value: float) -> str:
    return str(as_label(np.float32(value)))
