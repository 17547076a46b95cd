"""`neuroevo compare`."""

from pathlib import Path

from neuroevo.formats import files
from neuroevo.runs import compare


def compare_command(dir: str, /, *more: str, plot: Path | None = None, csv: Path | None = None) -> None:
    """Sets runs, or folders of seeds, side by side. Runs that differ in their seed alone share a row.

    Args:
        plot: draw learning curves into this .png, .svg or .pdf file.
        csv: write the table into this file.
    """
    groups = compare.group(map(Path, (dir, *more)))
    picture = plot and compare.plot(groups, plot.suffix)
    print(compare.table(groups))
    if csv:
        files.write(csv, compare.spreadsheet(groups))
    if plot and picture:
        files.write(plot, picture)
