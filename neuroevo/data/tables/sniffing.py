"""Works out from the start of a file how its table is written: the separator, the header and the decimal marks."""

import csv
import itertools
import os
import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from neuroevo.base.errors import UsageError
from neuroevo.data.examples import warn
from neuroevo.data.recipe import Decimal, Recipe
from neuroevo.data.tables.cells import decimal_evidence, tidy
from neuroevo.data.tables.header import TOP_ROWS, Row, find_header
from neuroevo.data.text import open_text

SEPARATORS = ("\t", ";", ",", "|", " ")  # of two that suit equally, the first: commas may be decimal marks
SAMPLE_CHARACTERS, SAMPLE_ROWS = 2**21, 1000
SAMPLE_CELLS = 2**18
MAX_CELLS = 250_000_000


class Shape(NamedTuple):
    separator: str
    header: list[str] | None  # as it is written
    names: list[str]  # of the columns, all different. One without a name has its number
    unnamed: set[str]
    first_line: int  # of the data
    marks: list[Decimal]
    sample: list[tuple[str, ...]]  # each column's first cells
    rows: int  # in the whole file, roughly


def sniff(path: Path, like: Recipe) -> Shape:
    text, share = _start_of(path)
    separator = max(SEPARATORS, key=lambda separator: _suitability(text, separator))
    rows = _parse(text, separator, SAMPLE_ROWS)
    if not rows:
        raise UsageError(f"{path}: the file is empty, or is no table.")
    at, first = find_header(rows, like)
    if first == len(rows):
        raise UsageError(f"{path}: there are no rows of data below {separator.join(rows[-1].cells)!r:.60}.")
    header, body = None if at is None else rows[at].cells, [row.cells for row in rows[first:]]
    if at is not None and first > at + 1:
        warn(str(path), f"line {rows[at + 1].line} is skipped. It is below the header, but holds no numbers.")
    body = [cells for cells in body if len(cells) > 1] or body  # without notes
    given = _given_names(header, body)
    width = len(given)
    sample = [cells[:-1] for cells in itertools.zip_longest(*body, given, fillvalue="")][:width]
    names = _distinct([name or str(i) for i, name in enumerate(given)])
    estimate = int(text.count("\n") / share)
    check_size(estimate, width, path)
    return Shape(
        separator=separator,
        header=header,
        names=names,
        unnamed={name for name, written in zip(names, given, strict=True) if not written},
        first_line=rows[first].line,
        marks=_decimal_marks(sample, names, separator, like, path),
        sample=sample,
        rows=estimate,
    )


def check_size(rows: int, width: int, path: Path) -> None:
    if rows * width > MAX_CELLS:
        raise UsageError(
            f"{path}: about {rows:,} rows of {width:,} columns are more than the {MAX_CELLS:,} cells that a table "
            "may have. Use fewer rows, or save the arrays as an .npz file."
        )


def _start_of(path: Path) -> tuple[str, float]:
    """The first whole lines, and the share of the file that they are."""
    with open_text(path) as file:
        text = file.read(SAMPLE_CHARACTERS)
        position = os.lseek(file.fileno(), 0, os.SEEK_CUR)  # in the file as it is on disk, packed or not
    share = position / max(path.stat().st_size, 1)
    if text.startswith(("PK\3\4", "\xd0\xcf\x11")) or text[:1000].count("\0") > min(len(text), 1000) / 10:
        raise UsageError(f"{path}: this is not text in UTF-8, or in UTF-16 with a byte order mark. Save it as CSV.")
    if len(text) < SAMPLE_CHARACTERS:
        return text, 1.0
    if "\n" not in text:
        raise UsageError(f"{path}: its first line has more than {SAMPLE_CHARACTERS:,} characters. Use an .npz file.")
    return text[: text.rindex("\n") + 1], share


def _parse(text: str, separator: str, limit: int) -> list[Row]:
    """The first rows that are not empty, as far as they parse."""
    reader = csv.reader((line[0] for line in re.finditer(r".*\n?", text)), delimiter=separator, skipinitialspace=True)
    rows: list[Row] = []
    line = 1
    try:
        for cells in reader:
            if "".join(cells).strip():
                rows.append(Row(line, cells))
            line = reader.line_num + 1
            if len(rows) == limit or (len(rows) >= 2 * TOP_ROWS and len(rows) * len(cells) > SAMPLE_CELLS):
                break
    except csv.Error:
        pass  # with the right separator, reading the whole file reports it
    return rows


def _extent(cells: list[str]) -> int:
    """The number of cells, without empty ones at the end."""
    return next((i for i in range(len(cells), 0, -1) if cells[i - 1].strip()), 0)


def _suitability(text: str, separator: str) -> tuple[bool, bool, int]:
    """The right separator cuts the rows, and gives the longest run of rows of one width, header included.

    Spaces are a last resort, since text has them too.
    """
    widths = [len(row.cells) for row in _parse(text, separator, 2 * TOP_ROWS)] or [0]
    usual = Counter(widths[len(widths) // 2 :]).most_common(1)[0][0]
    longest = max(len(list(run)) for width, run in itertools.groupby(widths) if width == usual)
    return usual > 1, separator != " ", longest


def _given_names(header: list[str] | None, body: list[list[str]]) -> list[str]:
    """One for each column, and empty where the header has none."""
    extent = max(map(_extent, body))
    if header is None:
        return [""] * extent
    names = [tidy(cell) for cell in header]
    names[0] = names[0].lstrip("# ") or names[0]  # as NumPy writes a header
    if names[0] == "#" and _extent(names) == extent + 1:
        names = names[1:]
    if all(_extent(cells) == len(names) + 1 for cells in body):  # R's header has no cell for the row names
        names = ["", *names]
    return names[: max(extent, _extent(names))]


def _distinct(names: list[str]) -> list[str]:
    """A name that is taken gets a number after it."""
    taken: set[str] = set()
    result = []
    for name in names:
        candidates = itertools.chain([name], (f"{name}.{i}" for i in itertools.count(1)))
        result.append(next(candidate for candidate in candidates if candidate.casefold() not in taken))
        taken.add(result[-1].casefold())
    return result


def _decimal_marks(
    sample: list[tuple[str, ...]], names: list[str], separator: str, like: Recipe, path: Path
) -> list[Decimal]:
    """Each column's, as its own numbers show it, or else as the other columns' do."""
    evidence = [decimal_evidence(cells) for cells in sample]
    shown = {mark for marks, _ in evidence for mark in marks}
    usual = like.decimal or (next(iter(shown)) if len(shown) == 1 else None)
    result = []
    for name, (marks, ambiguous) in zip(names, evidence, strict=True):
        # Where commas or tabs separate the cells, 1.234 is hardly ever a thousand.
        if usual is None and not marks and ambiguous and (separator == ";" or "," in ambiguous):
            raise UsageError(
                f"{path}: in the column {name!r}, {ambiguous.strip()} may have a decimal mark or a thousands "
                "separator. Give the decimal mark, as --task.decimal comma or --task.decimal point."
            )
        result.append(next(iter(marks), usual or "point"))
    return result
