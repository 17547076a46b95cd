"""Finds the header and the first row of data among a table's top rows, which may be titles, notes or units."""

import itertools
from collections import Counter
from typing import NamedTuple

from neuroevo.data.recipe import Recipe
from neuroevo.data.tables.cells import is_number, is_word, number, tidy

LABEL_NAMES = ("label", "labels", "class", "target", "y")
TOP_ROWS = 50  # among which the header is looked for
PROBED_CELLS = 4000  # enough to tell what most of a column's cells are


class Row(NamedTuple):
    line: int  # on which it starts
    cells: list[str]


def find_header(rows: list[Row], like: Recipe) -> tuple[int | None, int]:
    """The index of the header, if there is one, and of the first row of data.

    The header is the best row above the data that looks like one: by the names asked for, and then by its filled cells.
    """
    top = Top([row.cells for row in rows], like)
    best, best_rank = None, (0, 0)
    for i, row in enumerate(rows[:TOP_ROWS]):
        if not top.is_full(i):
            continue
        rank = (top.names_asked_for(i), top.filled(i))
        if best is not None and top.has_numbers(i) and rank[0] <= best_rank[0]:
            break
        if not top.is_heading(i):
            break
        # Of two equals the second has the units, unless the first is a comment or stands apart.
        after_title = best is not None and (rows[best].cells[0].startswith("#") or row.line > rows[i - 1].line + 1)
        if rank > best_rank or (rank == best_rank and after_title and top.numeric):
            best, best_rank = i, rank
    if best is None:
        return None, next((i for i in range(len(rows)) if not top.is_title(i)), len(rows))
    return best, next((i for i in range(best + 1, len(rows)) if not top.is_units(i)), len(rows))


class Top:
    """Judges a row against the lower half of the sample, which is surely data."""

    def __init__(self, table: list[list[str]], like: Recipe) -> None:
        self.table = table
        lower = table[len(table) // 2 :]
        self.width = Counter(map(len, lower)).most_common(1)[0][0]
        lower = lower[:: max(1, len(lower) * self.width // PROBED_CELLS)]
        columns = list(itertools.zip_longest(*lower, fillvalue=""))
        self.used = sum(any(cells) for cells in columns)
        self.numeric = [j for j, cells in enumerate(columns) if sum(map(is_number, cells)) > sum(map(is_word, cells))]
        asked = [like.label, like.example, like.time, like.group, *(column.name for column in like.columns or ())]
        self.asked = {name.casefold() for name in asked if name and is_word(name)} | set(LABEL_NAMES)

    def filled(self, i: int) -> int:
        return sum(map(bool, self.table[i][: self.width]))

    def is_full(self, i: int) -> bool:
        return 2 * self.filled(i) > self.used

    def where_numbers_belong(self, i: int) -> list[str]:
        return [self.table[i][j] for j in self.numeric if j < len(self.table[i])]

    def has_numbers(self, i: int) -> bool:
        return any(map(is_number, self.where_numbers_belong(i)))

    def is_alone(self, i: int, j: int) -> bool:
        """Whether the cell is not repeated below it, as a value would be, but in a repeat of the whole row."""
        own = self.table[i]
        return all(row[j : j + 1] != own[j : j + 1] or row == own for row in self.table[i + 1 :])

    def names_asked_for(self, i: int) -> int:
        named = [j for j, cell in enumerate(self.table[i]) if tidy(cell).casefold() in self.asked]
        return sum(self.is_alone(i, j) for j in named[:3])

    def is_heading(self, i: int) -> bool:
        if self.names_asked_for(i):
            return True
        if not self.numeric:
            return 2 * sum(self.is_alone(i, j) for j in range(len(self.table[i]))) > len(self.table[i])
        cells = [cell for cell in self.where_numbers_belong(i) if cell]
        if len(cells) > 2 and cells == [str(j) for j in range(len(cells))]:  # as pandas names columns
            return self.table[i] not in self.table[i + 1 :]
        words = sum(map(is_word, cells))
        values = [number(cell.replace(",", "."), "point") or 0.0 for cell in cells if is_number(cell)]
        # Years or wavelengths may name columns. Among other numbers, a word is a slip in a row of data.
        return words > 0 and (words >= len(values) or values == sorted(set(values)))

    def is_title(self, i: int) -> bool:
        return not self.is_full(i) and is_word(self.table[i][0]) and len(set(self.table[i][2:]) - {""}) == 0

    def is_units(self, i: int) -> bool:
        """Words or dashes where numbers belong, and nothing that the rows below have too."""
        if self.has_numbers(i) or not any(self.where_numbers_belong(i)) or i + 1 == len(self.table):
            return False
        return all(self.is_alone(i, j) for j, cell in enumerate(self.table[i]) if is_word(cell))
