"""A table as plain text, CSV, Markdown, HTML or LaTeX. Whatever a cell holds stays text in each of them."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from html import escape
from typing import NamedTuple

from neuroevo.reports.terminal import printable

MARKDOWN = str.maketrans(
    {"&": "&amp;", "<": "&lt;", ">": "&gt;"}
    | {c: f"\\{c}" for c in "`*_[]|"}
    | {c: f"&#{ord(c)};" for c in "\\$~@"}  # not every dialect lets a backslash escape these
)
LATEX = str.maketrans(
    {c: f"\\{c}" for c in "#$%&_{}"}
    | {c: f"{{{c}}}" for c in "[]*"}  # at the start of a row, they would be an argument of the \\ before
    | {"\\": r"\textbackslash{}", "^": r"\textasciicircum{}", "~": r"\textasciitilde{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "`": r"\textasciigrave{}", '"': r"\texttt{\char34}"}
)


class Column(NamedTuple):
    title: str
    cells: Sequence[str]
    numeric: bool = False  # then its cells are our own figures, and are set flush right in a document


def _rows(columns: Iterable[Sequence[str]]) -> list[list[str]]:
    """With each column's cells at one width."""
    padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
    return [list(row) for row in zip(*padded, strict=True)]


def _texts(column: Column) -> list[str]:
    return [printable(cell) for cell in (column.title, *column.cells)]


def text(columns: Sequence[Column]) -> str:
    return "\n".join("  ".join(row).rstrip() for row in _rows(map(_texts, columns)))


def markdown(columns: Sequence[Column]) -> str:
    head, *body = _rows([cell.translate(MARKDOWN) for cell in _texts(column)] for column in columns)
    ends = [":" if column.numeric else "-" for column in columns]  # a colon sets the column flush right
    rule = [end.rjust(max(len(title), 3), "-") for title, end in zip(head, ends, strict=True)]
    return "".join(f"| {' | '.join(row)} |\n" for row in (head, rule, *body))


def html(columns: Sequence[Column]) -> str:
    def cells(column: Column) -> list[str]:
        style = f'style="text-align: {"right; white-space: nowrap" if column.numeric else "left"}"'
        title, *rest = map(escape, _texts(column))
        rest = [cell.replace("+-", "&plusmn;") if column.numeric else cell for cell in rest]
        return [f"<th {style}>{title}</th>", *(f"<td {style}>{cell}</td>" for cell in rest)]

    head, *body = (f"<tr>{''.join(row)}</tr>" for row in zip(*map(cells, columns), strict=True))
    return f"<table><thead>{head}</thead><tbody>{''.join(body)}</tbody></table>"


def latex(columns: Sequence[Column]) -> str:
    """A tabular that needs no package."""

    def cells(column: Column) -> list[str]:
        title, *rest = (re.sub("-(?=-)", "-{}", cell.translate(LATEX)) for cell in _texts(column))
        return [title, *(re.sub(r"(?<!e)-(?=\d)", "$-$", cell) if column.numeric else cell for cell in rest)]

    head, *body = (" & ".join(row) + r" \\" for row in _rows(map(cells, columns)))
    layout = "".join("r" if column.numeric else "l" for column in columns)
    lines = [rf"\begin{{tabular}}{{{layout}}}", r"\hline", head, r"\hline", *body, r"\hline", r"\end{tabular}"]
    return "\n".join(lines) + "\n"


def spreadsheet(rows: Iterable[Iterable[object]]) -> str:
    def inert(value: object) -> object:
        """Spreadsheets run text that starts like a formula, unless an apostrophe comes first."""
        if not isinstance(value, str):
            return value
        is_formula = value.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{printable(value)}" if is_formula else printable(value)

    csv.writer(buffer := io.StringIO()).writerows(map(inert, row) for row in rows)
    return buffer.getvalue()
