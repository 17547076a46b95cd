"""A run's front or repertoire as files, and as `run.archive`."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from neuroevo.base.errors import UsageError, check_count, warn
from neuroevo.engine import archive as archives
from neuroevo.engine.archive import Archive, Table
from neuroevo.engine.experiment import Options
from neuroevo.formats import files
from neuroevo.model.policy import Policy
from neuroevo.reports import archive_plots, console, notebook, plots, tables
from neuroevo.reports.logs import plain
from neuroevo.search.goals import SCORE, Goals

if TYPE_CHECKING:
    import pandas

ARCHIVE, TABLE = "archive.npz", "archive.csv"


@dataclass(frozen=True)
class Member:
    """One network of a front or a repertoire."""

    number: int
    test: dict[str, float]  # by the names of the objectives or descriptors, and "score". NaN until the run has finished
    validation: dict[str, float]  # which won it its place
    generation: int
    _archive: Archive = field(repr=False, compare=False)
    _champion: Policy = field(repr=False, compare=False)

    @functools.cached_property
    def policy(self) -> Policy:
        return self._archive.policy(self.number, self._champion)

    def result(self) -> dict[str, Any]:
        """Its figures, named like those of a run's champion."""
        splits = {"test": self.test, "validation": self.validation}
        found = {f"{split}_{name}": plain(x) for split, values in splits.items() for name, x in values.items()}
        return {"member": self.number} | found


class Stored:
    """The content of an archive.npz."""

    def __init__(self, goals: Goals, archive: Archive, test: Table | None) -> None:
        self.goals, self.archive, self.is_tested = goals, archive, test is not None
        self.test = test or {name: np.full_like(x, np.nan) for name, x in archive.values.items()}

    @classmethod
    def read(cls, folder: Path) -> "Stored":
        meta, arrays = files.read_archive(folder / ARCHIVE, "archive")
        goals = Goals.parse(meta["objectives"], meta["descriptors"])
        test = dict(zip(goals.names, arrays["test"], strict=True)) if "test" in arrays else None
        return cls(goals, Archive.from_arrays(goals, arrays), test)

    def write(self, folder: Path, options: Options) -> None:
        meta = {"objectives": options.objectives, "descriptors": options.descriptors}
        test = {"test": np.array(list(self.test.values()))} if self.is_tested else {}
        files.write(folder / ARCHIVE, files.archive("archive", meta, self.archive.to_arrays() | test))
        columns = self.columns()
        cells = ([None if np.isnan(x) else x for x in column] for column in columns.values())
        files.write(folder / TABLE, tables.spreadsheet([columns, *zip(*cells, strict=True)]))

    def columns(self) -> Table:
        """Those of archive.csv."""
        values, generations = self.archive.values, self.archive.generations
        found = {f"validation_{name}": x for name, x in values.items()}
        if self.goals.descriptors:
            places = np.unravel_index(self.goals.cell(values), self.goals.shape)
            found |= {f"cell_{axis.name}": x for axis, x in zip(self.goals.descriptors, places, strict=True)}
        first, last = {"member": np.arange(len(generations))}, found | {"generation": generations}
        return first | {f"task/{name}" if name in first | last else name: x for name, x in self.test.items()} | last

    def result(self, reference: np.ndarray | None = None) -> dict[str, Any]:
        """For result.json. Runs are compared from one `reference`."""
        goals, archive = self.goals, self.archive
        reference = archive.reference(goals) if reference is None else reference
        found: dict[str, Any] = {"members": len(archive.generations)}
        for split, values in (("validation", archive.values), ("test", self.test)):
            found |= {f"{split}_{name}": plain(x) for name, x in archives.summary(goals, values, reference).items()}
        axes = goals.objectives or [("score", 1)]
        return found | {"reference": {x[0]: plain(x[1] * y) for x, y in zip(axes, reference, strict=True)}}

    def drawn(self) -> archive_plots.Drawn:
        return archive_plots.Drawn(self.archive.values, self.test if self.is_tested else None)


class Members(Sequence[Member]):
    """What `run.archive` gives: a list of the members. It shows in a notebook as a table with a figure."""

    def __init__(self, folder: Path, champion: Policy) -> None:
        self._stored, self._champion = Stored.read(folder), champion

    def __len__(self) -> int:
        return len(self._stored.archive.generations)

    def __getitem__(self, index: Any) -> Any:
        numbers, archive = range(len(self))[index], self._stored.archive
        if isinstance(numbers, range):
            return [self[number] for number in numbers]
        test, validation = (
            {name: float(x[numbers]) for name, x in each.items()} for each in (self._stored.test, archive.values)
        )
        return Member(numbers, test, validation, int(archive.generations[numbers]), archive, self._champion)

    @property
    def table(self) -> "pandas.DataFrame":
        """archive.csv."""
        import pandas

        return pandas.DataFrame(self._stored.columns())

    def figure(self) -> notebook.Picture:
        """The front, or the repertoire's heat map."""
        return notebook.Picture(self._draw, plots.FORMATS)

    def __repr__(self) -> str:
        return f"Archive({len(self):,} members, by {', '.join(axis.name for axis in self._stored.goals.axes)})"

    def _repr_html_(self) -> str:
        split, values = (
            ("test", self._stored.test) if self._stored.is_tested else ("validation", self._stored.archive.values)
        )
        columns = {"member": np.arange(len(self))} | {f"{split} {name}": x for name, x in values.items()}
        shown = [
            tables.Column(name, list(map(console.number, x.tolist())), numeric=True) for name, x in columns.items()
        ]
        return notebook.table_and_figure(shown, self._draw)

    def _draw(self, suffix: str) -> bytes:
        return archive_plots.draw(self._stored.goals, {"": [self._stored.drawn()]}, suffix)


def warn_of_mistakes(goals: Goals, values: Table, *, is_last: bool) -> None:
    """Where the members' values show that the goals were probably not meant so."""
    if not len(values[SCORE]):
        warn(f"the archive is empty: no network has had a finite value for each of {', '.join(goals.names)}.")
    for name, low, high, _ in goals.descriptors if is_last else ():
        if 2 * np.sum((values[name] < low) | (values[name] > high)) > len(values[name]):
            seen = f"{values[name].min():.3g} to {values[name].max():.3g}"
            warn(f"most members lie outside the range {low:g} to {high:g} of {name!r}. Theirs is {seen}.")


def policy_of(folder: Path, champion: Policy, member: int | None) -> Policy:
    """That of a member of the run in `folder`, or without one the champion."""
    if member is None:
        return champion
    if not (folder / ARCHIVE).exists():
        raise UsageError(
            f"{folder} has no members: only a run with --objectives or --descriptors does. Leave --member out."
        )
    members = Members(folder, champion)
    check_count("member", member, low=0, high=len(members) - 1)
    return members[member].policy


def from_one_reference(folders: Sequence[Path]) -> dict[Path, dict[str, Any]]:
    """The figures of these finished runs' archives. Those with the same goals are measured from the same point."""
    found = {folder: Stored.read(folder) for folder in folders if (folder / ARCHIVE).exists()}

    def reference(goals: Goals) -> np.ndarray:
        return np.min([x.archive.reference(goals) for x in found.values() if x.goals == goals], axis=0)

    return {folder: stored.result(reference(stored.goals)) for folder, stored in found.items()}
