"""Makes a `Table` of text as people and spreadsheets save it: with titles, notes, any separator or decimal mark.

pandas parses the rows. This file tells from the top of the text how to call it. It also takes out the lines that are
no rows, and checks the width of the others, since pandas would fill up a short row without a word.
"""

import csv
import functools
import io
import itertools
import re
from array import array
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import NamedTuple, TextIO

import numpy as np
import pandas as pd

from neuroevo.base.errors import UsageError
from neuroevo.data.cells import is_number, is_word, number, read_cells, tidy
from neuroevo.data.examples import FLOAT32_MAX, check_fits, warn
from neuroevo.data.recipe import Decimal, Recipe
from neuroevo.data.tables import LABEL_NAMES, Table

SEPARATORS = ("\t", ";", ",", "|", " ")  # of two that suit equally, the first: commas may be decimal marks
TOTALS = ("total", "totals", "grand total", "sum", "average", "mean")
USUAL_GAPS = ["", "?", "NA", "N/A", "#N/A", "NaN", "nan"]  # which pandas may take for missing among numbers
TOP_CHARACTERS, TOP_ROWS = 2**19, 1000  # from which the form of a table is told
HEADER_ROWS = 50  # among which the header is looked for
PIECE, PIECE_PER_COLUMN = 2**20, 2**13  # characters that are parsed at once, since each call costs time for each column

Opener = Callable[[], AbstractContextManager[TextIO]]


class Row(NamedTuple):
    line: int  # on which it starts
    cells: list[str]


class Dialect(NamedTuple):
    separator: str
    quote: str
    unquote: bool  # whether single quotes around a cell are taken off, whatever `quote` is

    def split(self, lines: Iterable[str], *, strict: bool = False) -> Iterator[list[str]]:
        """Each row's cells. A cell in quotes may span several lines."""
        clean = (line.replace("\ufeff", "").replace("\0", "") for line in lines)
        for cells in csv.reader(
            clean, delimiter=self.separator, quotechar=self.quote, skipinitialspace=True, strict=strict
        ):
            yield [_unquoted(cell) if "'" in cell else cell for cell in cells] if self.unquote else cells


class Form(NamedTuple):
    """How a table is written."""

    dialect: Dialect
    header: list[list[str]]  # its rows as they are written
    first_line: int  # of the data
    marks: list[Decimal]
    numeric: set[int]  # the columns that begin with numbers and no words


def text_as_table(opener: Opener, source: str, like: Recipe, classes: Collection[str] | None = None) -> Table:
    """`classes` has the training set's labels that are words."""
    with opener() as file:
        lines = [*itertools.islice(file, 2 * HEADER_ROWS), *file.readlines(TOP_CHARACTERS)]
        size = file.seek(0, io.SEEK_END)
    start = "".join(lines[:20])[:1000]
    if start.startswith(("PK\3\4", "\xd0\xcf\x11", "PAR1")) or start.count("\0") > len(start) / 10:
        raise UsageError(f"{source}: this is not text in UTF-8, or in UTF-16 with a byte order mark. Save it as CSV.")
    # A policy whose own names have single quotes around them needs them in later files too.
    known = [*(classes or ()), *(word for channel in like.channel_names for word in channel if word)]
    unquote = all(_unquoted(word) == word for word in known)
    quotes = "\"'" if unquote and any("'" in line for line in lines[:TOP_ROWS]) else '"'
    dialects = [Dialect(separator, quote, unquote) for quote in quotes for separator in SEPARATORS]
    dialect = max(dialects, key=lambda dialect: _suitability(lines, dialect))
    rows = _top_rows(lines, dialect, TOP_ROWS)
    if not rows:
        raise UsageError(f"{source}: the file is empty, or is no table.")
    heading, main, first = _find_header(rows, like)
    if first == len(rows):
        raise UsageError(f"{source}: there are no rows of data below {dialect.separator.join(rows[-1].cells)!r:.60}.")
    if heading and first > main + 1:
        warn(source, f"line {rows[main + 1].line} holds no numbers, so it is read as part of the header.")

    body = [row.cells for row in rows[first:]]
    body = [cells for cells in body if len(cells) > 1] or body  # without notes
    names = [_given_names(rows[i].cells, body) for i in heading]
    width = len(names[heading.index(main)]) if heading else max(map(_extent, body))
    count = size * len(lines) // sum(map(len, lines))
    check_fits(count * width * 6, source, f"about {count:,} rows")  # more than 4 bytes: it is first read as float64
    names = [_fitted(row, width) for row in names]
    top = [list(cells) for cells in zip(*(_fitted(cells, width) for cells in body), strict=True)]
    main = heading.index(main) if heading else 0
    marks = _decimal_marks(top, names[main] if names else range(width), dialect, like, source)
    numeric = {i for i, cells in enumerate(top) if any(map(is_number, cells)) and not any(map(is_word, cells[:100]))}
    form = Form(dialect, [rows[i].cells for i in heading], rows[first].line, marks, numeric)
    return Table(source, names, main, marks, top, functools.partial(_read, opener, form, source))


def _unquoted(cell: str) -> str:
    match = re.fullmatch(r"\s*'(.*)'\s*", cell, re.DOTALL)
    return match[1].replace("''", "'") if match else cell


def _extent(cells: list[str]) -> int:
    """The number of cells, without empty ones at the end."""
    return next((i for i in range(len(cells), 0, -1) if cells[i - 1].strip()), 0)


def _fitted(cells: list[str], width: int) -> list[str]:
    return cells[:width] + [""] * (width - len(cells))


# The form of the table, from its top


def _top_rows(lines: list[str], dialect: Dialect, limit: int) -> list[Row]:
    """The first rows that are not empty, as far as they parse."""
    rows: list[Row] = []
    line = 1
    try:
        for cells in dialect.split(lines):
            if _extent(cells):
                rows.append(Row(line, cells))
            line += 1 + sum(cell.count("\n") for cell in cells)
            if len(rows) == limit:
                break
    except csv.Error:
        pass  # with the right dialect, reading the whole file reports it
    return rows


def _suitability(lines: list[str], dialect: Dialect) -> tuple[bool, bool, int]:
    """The right dialect cuts the rows, and gives the longest run of rows of one width, header included.

    Spaces are a last resort, since text has them too.
    """
    widths = [len(row.cells) for row in _top_rows(lines, dialect, 2 * HEADER_ROWS)] or [0]
    usual = Counter(widths[len(widths) // 2 :]).most_common(1)[0][0]
    longest = max(len(list(run)) for width, run in itertools.groupby(widths) if width == usual)
    return usual > 1, dialect.separator != " ", longest


def _given_names(header: list[str], body: list[list[str]]) -> list[str]:
    """One for each column, and empty where the header has none."""
    extent, names = max(map(_extent, body)), [tidy(cell) for cell in header]
    names[0] = names[0].lstrip("# ") or names[0]  # as NumPy writes a header
    if names[0] == "#" and _extent(names) == extent + 1:
        names = names[1:]
    if all(_extent(cells) == len(names) + 1 for cells in body):  # R's header has no cell for the row names
        names = ["", *names]
    return names[: max(extent, _extent(names))]


def _decimal_marks(
    top: list[list[str]], names: Iterable[object], dialect: Dialect, like: Recipe, source: str
) -> list[Decimal]:
    """Each column's, as its own numbers show it, or else as the other columns' do."""
    evidence = [_decimal_evidence(cells) for cells in top]
    shown = {mark for mark, _ in evidence if mark}
    usual = like.decimal or (shown.pop() if len(shown) == 1 else None)
    for name, (mark, ambiguous) in zip(names, evidence, strict=True):
        # Where commas or tabs separate the cells, 1.234 is hardly ever a thousand.
        if not (usual or mark) and ambiguous and (dialect.separator == ";" or "," in ambiguous):
            raise UsageError(
                f"{source}: in the column {name!r}, {ambiguous.strip()} may have a decimal mark or a thousands "
                "separator. Give the decimal mark, as --task.decimal comma or --task.decimal point."
            )
    return [mark or usual or "point" for mark, _ in evidence]


def _decimal_evidence(cells: list[str]) -> tuple[Decimal | None, str | None]:
    """The decimal mark that these cells show, or else a cell such as 1,234 whose value depends on the mark."""
    ambiguous = None
    for cell in cells:
        if ("," in cell or "." in cell) and is_number(cell):
            if number(cell, "point") is None or number(cell, "comma") is None:
                return "comma" if number(cell, "point") is None else "point", None
            ambiguous = ambiguous or cell
    return None, ambiguous


def _find_header(rows: list[Row], like: Recipe) -> tuple[range, int, int]:
    """The indices of the header's rows, of the main one among them, and of the first row of data.

    The main row is the best one above the data that looks like a header: by the names asked for, and then by its
    filled cells.
    """
    top = _Top([row.cells for row in rows], like)
    best, best_rank = None, (0, 0)
    for i, row in enumerate(rows[:HEADER_ROWS]):
        if not top.is_full(i):
            continue
        rank = (top.names_asked_for(i), top.filled(i))
        if (best is not None and top.has_numbers(i) and rank[0] <= best_rank[0]) or not top.is_heading(i):
            break
        # Of two equals the second has the units, unless the first is a comment or stands apart.
        after_title = best is not None and (rows[best].cells[0].startswith("#") or row.line > rows[i - 1].line + 1)
        if rank > best_rank or (rank == best_rank and after_title and top.numeric):
            best, best_rank = i, rank
    if best is None:
        return range(0), 0, next((i for i in range(len(rows)) if not top.is_title(i)), len(rows))
    highest = best
    while highest and rows[highest - 1].line == rows[highest].line - 1 and top.filled(highest - 1) > 1:
        highest -= 1
    first = next((i for i in range(best + 1, len(rows)) if not top.is_units(i)), len(rows))
    return range(highest, first), best, first


class _Top:
    """Judges a row against the lower half of the top rows, which is surely data."""

    def __init__(self, table: list[list[str]], like: Recipe) -> None:
        self.table = table
        lower = table[len(table) // 2 :]
        self.width = Counter(map(len, lower)).most_common(1)[0][0]
        lower = lower[:: max(1, len(lower) * self.width // 4000)]  # so many cells tell what a column mostly has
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
        return not self.is_full(i) and is_word(self.table[i][0]) and not any(self.table[i][2:])

    def is_units(self, i: int) -> bool:
        """Words or dashes where numbers belong, and nothing that the rows below have too."""
        if self.has_numbers(i) or not any(self.where_numbers_belong(i)) or i + 1 == len(self.table):
            return False
        return all(self.is_alone(i, j) for j, cell in enumerate(self.table[i]) if is_word(cell))


# The rows


def _read(opener: Opener, form: Form, source: str, types: Mapping[int, str], ragged: bool) -> pd.DataFrame:
    """All rows, indexed by their lines. A column is of float64 unless `types` or its words need another type."""
    text = {i for i, kind in types.items() if kind == "object"}
    columns = range(len(form.marks))
    usual_mark = Counter(form.marks).most_common(1)[0][0]
    parsed = [i for i in form.numeric if i not in text and form.marks[i] == usual_mark]
    options = {
        "dtype": dict.fromkeys(set(columns).difference(parsed), object),
        "na_values": dict.fromkeys(parsed, USUAL_GAPS),
        "decimal": "." if usual_mark == "point" else ",",
        "sep": form.dialect.separator,
        "header": None,
        "keep_default_na": False,
        "skipinitialspace": True,
        "skip_blank_lines": False,
        "low_memory": False,
    }
    # Numbers grow in place, so that no second copy of the table is made.
    lines, numbers = array("q"), {i: array(np.dtype(types.get(i, float)).char) for i in form.numeric - text}
    others: dict[int, list[pd.Series]] = {i: [] for i in columns}
    notes: list[int] = []
    with opener() as file:
        for data, own_lines in _pieces(file, form, ragged, source, notes):
            rows = pd.read_csv(io.BytesIO(data), **options)
            rows.index += len(lines)
            lines.frombytes(own_lines.tobytes())
            for i, column in rows.items():
                if i in numbers:
                    values, words = _numbers_and_words(column, form.marks[i])
                    numbers[i].frombytes(values.astype(numbers[i].typecode, copy=False).tobytes())
                    others[i] += [] if words is None else [words]
                else:
                    others[i].append(column)
    if not lines:
        raise UsageError(f"{source}: there are no rows below the header.")
    arrays = {i: _joined(numbers.get(i), others.pop(i), len(lines)) for i in columns}
    index = pd.Index(np.frombuffer(lines, np.int64), name="line", copy=False)
    frame = pd.DataFrame({i: pd.Series(a, index, a.dtype, copy=False) for i, a in arrays.items()}, copy=False)
    last = arrays[0][-1]
    if len(frame) > 1 and tidy(str(last)).casefold().rstrip(":") in TOTALS and (arrays[0] == last).sum() == 1:
        frame, notes = frame[:-1], [*notes, lines[-1]]
    if notes:
        listed = ", ".join(map(str, notes[:5])) + (", ..." if len(notes) > 5 else "")
        warn(source, f"lines that look like notes or totals are skipped: {listed}.")
    return frame


def _joined(numbers: array | None, pieces: list[pd.Series], rows: int) -> np.ndarray:
    """A column, from its numbers and from the pieces that have its other cells."""
    column = np.empty(rows, object) if numbers is None else np.frombuffer(numbers, numbers.typecode)
    for words in pieces:
        column = column.astype(object, copy=False)
        column[words.index] = words
    return column


def _numbers_and_words(column: pd.Series, mark: Decimal) -> tuple[np.ndarray, pd.Series | None]:
    """A piece of a column of numbers as float64, and the cells in it that are words, if there are any."""
    if column.dtype.kind in "biuf" and not (np.abs(values := column.to_numpy(np.float64)) > FLOAT32_MAX).any():
        return values, None
    cells = read_cells(column, "", mark)
    return cells.values, column[cells.codes >= 0] if cells.words else None


def _pieces(
    file: TextIO, form: Form, ragged: bool, source: str, notes: list[int]
) -> Iterator[tuple[bytes, np.ndarray]]:
    """The rows of data as CSV in which each is as wide as the table, and their lines.

    With `ragged`, a row may end early. The lines of skipped notes are added to `notes`.
    """
    separator, width = form.dialect.separator, len(form.marks)
    above = [file.readline().lstrip("\ufeff") for _ in range(form.first_line - 1)]
    header = [text for text in above if next(form.dialect.split([text]), None) in form.header]
    line = form.first_line
    while text := file.read(max(PIECE, PIECE_PER_COLUMN * width)) + file.readline():
        text = text.removesuffix("\n") + "\n"
        data = text.encode()
        end = line + int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))  # far faster than str.count
        is_odd = any(odd in text for odd in ("\ufeff", "\0", *header))
        if not is_odd and _has_plain_rows(data, form.dialect, end - line, width):
            yield data, np.arange(line, end)
            line = end
            continue
        rows, lines = [], []
        try:
            # The last row may have a quoted cell that goes on in the file.
            for cells in form.dialect.split(itertools.chain(io.StringIO(text), file), strict=True):
                if cells not in form.header:  # files that were joined repeat it
                    whole = len(cells) == width and cells[-1].strip()
                    if row := cells if whole else _fitted_row(cells, width, ragged, source, line, notes):
                        rows.append(row)
                        lines.append(line)
                line += 1 + "".join(cells).count("\n")
                if line >= end:
                    break
        except csv.Error as error:
            raise UsageError(f"{source}, line {line}: the quotation marks do not pair up ({error}).") from None
        if rows:
            csv.writer(written := io.StringIO(), delimiter=separator, quoting=csv.QUOTE_ALL).writerows(rows)
            yield written.getvalue().encode(), np.array(lines, np.int64)


def _has_plain_rows(data: bytes, dialect: Dialect, lines: int, width: int) -> bool:
    """Whether each line is a row of `width` cells that pandas reads rightly as it stands. As a rule they all are."""
    codes = np.frombuffer(data, np.uint8)
    ends = np.flatnonzero((codes == ord(dialect.separator)) | (codes == ord("\n")))  # of the cells
    if len(ends) != width * lines or (codes[ends[width - 1 :: width]] != ord("\n")).any():
        return False
    if b'"' in data:  # no separator or line break may stand between a pair of quotes
        cells = np.searchsorted(ends, np.flatnonzero(codes == ord('"')))
        if dialect.quote != '"' or not np.array_equal(cells[::2], cells[1::2]):
            return False
    if b"'" in data and re.search(rb"(^|[\s,;|\"])'", data):
        return False
    if dialect.separator == " ":
        return bool((np.diff(ends, prepend=-1) > 1).all())
    before_last = codes[ends[width - 1 :: width] - 1], codes[ends[width - 1 :: width] - 2]
    ends_empty = np.isin(before_last[0], list(f"{dialect.separator} \n".encode())) | (before_last[1] == ord('"'))
    return not (np.diff(ends.reshape(-1, width)[ends_empty]) <= 3).all(1).any()  # such a line may be empty, or a note


def _fitted_row(cells: list[str], width: int, ragged: bool, source: str, line: int, notes: list[int]) -> list[str]:
    """A row that ends in an empty cell or has another width, with `width` cells. It has none if it is no row."""
    extent = _extent(cells)
    if not extent:
        return []
    is_comment = cells[0].startswith("#") and len(cells) != width
    if (is_comment or (extent == 1 and (width > 2 or len(cells) < width))) and is_word(cells[0]):
        notes.append(line)
        return []
    if extent > width:
        raise UsageError(
            f"{source}, line {line} has {len(cells)} cells, but the table has {width} columns. "
            "A cell with the separator in it needs quotation marks."
        )
    if len(cells) < width and not ragged:
        raise UsageError(f"{source}, line {line} has only {len(cells)} of the table's {width} cells. Is it cut short?")
    return _fitted(cells, width)
