"""How results show in a notebook: a short table above a figure. Whatever a cell of the table holds stays text."""

import base64
import functools
import html
from collections.abc import Callable, Sequence
from pathlib import Path

from neuroevo.base.errors import UsageError, check_choice
from neuroevo.formats import files
from neuroevo.reports import tables

MOST_ROWS = 12
Draw = Callable[[str], bytes]  # gives the content of a picture file with this suffix


def table_and_figure(columns: Sequence[tables.Column], draw: Draw) -> str:
    """For a `_repr_html_`. Where the figure cannot be drawn, as without matplotlib, a line says why."""
    rows = len(columns[0].cells)
    table = tables.html([column._replace(cells=column.cells[:MOST_ROWS]) for column in columns])
    more = f"<p>and {rows - MOST_ROWS:,} more</p>" if rows > MOST_ROWS else ""
    try:
        figure = _image(draw(".png"), ".png")
    except UsageError as error:
        figure = f"<p>No figure: {html.escape(str(error))}</p>"
    # The classes keep a notebook from reading the text between two $ as mathematics.
    return f'<div class="tex2jax_ignore mathjax_ignore"><div style="overflow-x: auto">{table}</div>{more}{figure}</div>'


def _image(content: bytes, suffix: str) -> str:
    source = f"data:image/{suffix[1:]};base64,{base64.b64encode(content).decode()}"
    return f'<img src="{source}" alt="a figure" style="max-width: min(100%, 760px)">'


class Picture:
    """A picture or a video. It shows in a notebook, and can be saved."""

    def __init__(self, draw: Draw, suffixes: Sequence[str]) -> None:
        """It shows as the first of the `suffixes`. That is drawn at once, so that a mistake shows at once."""
        self._draw, self._suffixes = functools.cache(draw), suffixes
        self._draw(suffixes[0])

    def save(self, path: str | Path) -> None:
        """Writes a file, in the format that its suffix names."""
        check_choice("kind of file", suffix := Path(path).suffix.lower(), self._suffixes)
        files.write(Path(path), self._draw(suffix))

    def __repr__(self) -> str:
        return f"Picture(to save as {' or '.join(self._suffixes)})"

    def _repr_html_(self) -> str:
        return _image(self._draw(self._suffixes[0]), self._suffixes[0])
