"""Streams a table's rows of data in batches, and skips the rows that are none."""

import csv
from collections.abc import Iterator
from pathlib import Path

from neuroevo.base.errors import UsageError
from neuroevo.data.examples import warn
from neuroevo.data.tables.cells import is_word, tidy
from neuroevo.data.tables.sniffing import Shape, check_size
from neuroevo.data.text import open_text

BATCH_CELLS = 2**14  # few enough to stay in the processor's cache
FEWEST_ROWS = 128
TOTALS = ("total", "totals", "grand total", "sum", "average", "mean")

Batch = tuple[list[tuple[str, ...]], list[int]]  # each column's cells, and each row's line


def read_rows(path: Path, shape: Shape, *, ragged: bool) -> Iterator[Batch]:
    """With `ragged`, a row may end early."""
    width, header = len(shape.names), shape.header
    size, count = max(FEWEST_ROWS, BATCH_CELLS // width), 0
    rows: list[list[str]] = []
    lines: list[int] = []
    notes: list[int] = []
    with open_text(path) as file:
        for _ in range(shape.first_line - 1):
            file.readline()
        reader = csv.reader(file, delimiter=shape.separator, skipinitialspace=True, strict=True)
        line = shape.first_line - 1
        try:
            for cells in reader:
                line = shape.first_line - 1 + reader.line_num
                if cells == header:  # files that were joined repeat it
                    continue
                if len(cells) != width or not cells[-1]:
                    if not "".join(cells).strip():
                        continue
                    if _is_note(cells, width):
                        notes.append(line)
                        continue
                    cells = _fit(cells, width, ragged, f"{path}, line {line}")
                if len(rows) == size:  # only now, so that the last batch has the last row
                    check_size(count := count + size, width, path)
                    yield list(zip(*rows, strict=True)), lines
                    rows, lines = [], []
                rows.append(cells)
                lines.append(line)
        except csv.Error as error:
            raise UsageError(f"{path}, line {line + 1}: the quotation marks do not pair up ({error}).") from None
    if rows and tidy(rows[-1][0]).casefold().rstrip(":") in TOTALS and _is_alone(rows, shape):
        rows.pop()
        notes.append(lines.pop())
    if notes:
        listed = ", ".join(map(str, notes[:5])) + (", ..." if len(notes) > 5 else "")
        warn(str(path), f"lines that look like notes or totals are skipped: {listed}.")
    if rows:
        yield list(zip(*rows, strict=True)), lines


def _is_note(cells: list[str], width: int) -> bool:
    if cells[0].startswith("#") and len(cells) != width and is_word(cells[0]):
        return True
    return (width > 2 or len(cells) < width) and not "".join(cells[1:]).strip() and is_word(cells[0])


def _is_alone(rows: list[list[str]], shape: Shape) -> bool:
    """Whether the last row's first cell is a value that no other row at hand has."""
    word = rows[-1][0]
    return len(rows) > 1 and shape.sample[0].count(word) <= 1 and all(row[0] != word for row in rows[:-1])


def _fit(cells: list[str], width: int, ragged: bool, place: str) -> list[str]:
    if "".join(cells[width:]).strip():
        raise UsageError(
            f"{place} has {len(cells)} cells, but the table has {width} columns. "
            "A cell with the separator in it needs quotation marks."
        )
    if len(cells) < width and not ragged:
        raise UsageError(f"{place} has only {len(cells)} of the table's {width} cells. Is the row cut short?")
    return cells[:width] + [""] * (width - len(cells))
