"""`neuroevo compare`."""

from collections.abc import Sequence
from pathlib import Path

from neuroevo.formats import files
from neuroevo.reports import tables
from neuroevo.runs.compare import compare


def compare_command(
    dir: str,
    /,
    *more: str,
    plot: Path | None = None,
    against: str | None = None,
    score: str = "test_score",
    labels: Sequence[str] = (),
    columns: Sequence[str] = (),
    csv: Path | None = None,
    markdown: Path | None = None,
    latex: Path | None = None,
) -> None:
    """Sets runs side by side. DIR is a run, or has runs below it. Runs that differ in their seed alone share a row.

    Args:
        plot: draw into this .png, .svg or .pdf file: learning curves, or with --against the score against that.
        against: a cost, such as effective_acs or footprint, or a setting, such as network.hidden. With min: or max:
            before it, less or more of it counts as better. A metric of the task needs one of the two for a front.
        score: the figure that is set against it, and gets a confidence interval. It takes min: and max: too.
        labels: a name for each row, or for each DIR.
        columns: the costs, metrics and settings for the table to show.
        csv: write all figures into this file.
        markdown: write the table into this file.
        latex: likewise.
    """
    found = compare(dir, *more, labels=labels, columns=columns, against=against, score=score)
    picture = plot and found.plot(plot.suffix)
    print(found.text())
    if csv:
        files.write(csv, found.spreadsheet())
    if markdown:
        files.write(markdown, tables.markdown(found.document()))
    if latex:
        files.write(latex, tables.latex(found.document()))
    if plot and picture:
        files.write(plot, picture)
