"""`neuroevo compare`."""

from collections.abc import Sequence
from pathlib import Path

from neuroevo import cli
from neuroevo.formats import files
from neuroevo.runs import compare


def compare_command(arguments: Sequence[str]) -> None:
    parser = cli.Parser("compare", epilog="Runs that differ in their seed alone share a row.")
    parser.add_argument("folders", type=Path, nargs="+", metavar="DIR", help="a run, or the folder of a --seeds run")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw learning curves, as .png, .svg or .pdf")
    parser.add_argument("--csv", type=Path, metavar="FILE", help="write the table")
    given = parser.strict(arguments)
    groups = compare.group(given.folders)
    picture = given.plot and compare.plot(groups, given.plot.suffix)
    print(compare.table(groups))
    if given.csv:
        files.write(given.csv, compare.spreadsheet(groups))
    if picture:
        files.write(given.plot, picture)
