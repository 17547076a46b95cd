"""What a sweep's folder holds, and its points in the order of their validation scores."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from neuroevo.base.errors import UsageError
from neuroevo.formats import files
from neuroevo.reports import tables
from neuroevo.reports.tables import Column
from neuroevo.runs import folder, grid, groups
from neuroevo.runs.folder import SWEEP, Run

TABLE = "ranking.csv"


class Plan(NamedTuple):
    """sweep.json."""

    points: dict[str, dict[str, Any]]  # by the name of its folder, the values of the settings that vary
    seeds: list[int]

    def places(self, root: Path, point: str) -> dict[Path, int]:
        """The folders of a point's runs, with the seed of each."""
        return {folder.of_seed(root / point, seed): seed for seed in self.seeds}


def read_plan(root: Path) -> Plan:
    content = files.read_json(root / SWEEP)
    points, seeds = content.get("points"), content.get("seeds")
    is_sound = isinstance(points, dict) and isinstance(seeds, list) and points and seeds
    if not is_sound or any(Path(name).name != name or "=" not in name for name in content["points"]):
        raise UsageError(f"{root / SWEEP} is damaged. Restore it from a copy.")
    return Plan(content["points"], content["seeds"])


@dataclass(frozen=True)
class Point:
    """One combination of a sweep's settings, with all of its seeds.

    Attributes:
        settings: the value of each setting that was varied.
        folder: holds a run for each seed.
        results: result.json of each seed that has finished.
        failures: the reason, for each seed that has failed.
    """

    settings: dict[str, Any]
    folder: Path
    results: dict[int, dict[str, Any]] = field(repr=False)
    failures: dict[int, str]
    _code: Mapping[str, Any] = field(default_factory=dict, repr=False)

    @property
    def validation_score(self) -> float | None:
        """The mean over the seeds that have finished. Points are ranked by it."""
        return groups.mean(_values(self, "validation_score"))

    @property
    def test_score(self) -> float | None:
        """Likewise a mean, which nothing was chosen on."""
        return groups.mean(_values(self, "test_score"))

    @property
    def runs(self) -> list[Run]:
        """Those that have finished."""
        return [folder.load(folder.of_seed(self.folder, seed), **self._code) for seed in self.results]


def _values(point: Point, name: str) -> list[float]:
    return [result[name] for result in point.results.values() if result[name] is not None]


def read_point(root: Path, plan: Plan, name: str, code: Mapping[str, Any]) -> Point:
    """`code` has the user's neuron and chip, for `ne.load`."""
    places = plan.places(root, name)
    results = {seed: result for place, seed in places.items() if (result := folder.read_result(place))}
    reasons = {seed: folder.read_failure(place) for place, seed in places.items() if seed not in results}
    failures = {seed: reason for seed, reason in reasons.items() if reason is not None}
    return Point(plan.points[name], root / name, results, failures, code)


def ranked(points: Sequence[Point]) -> list[Point]:
    """The best first, and ties in the grid's order. A point that lacks a seed goes after all that have more."""
    return sorted(points, key=lambda x: (-len(_values(x, "validation_score")), -(x.validation_score or 0)))


def table(root: Path, plan: Plan, points: Sequence[Point]) -> str:
    """It holds no times, so it is the same however the sweep was interrupted or divided."""

    def scores(name: str) -> list[str]:
        return [groups.mean_cell(name, _values(point, name), with_deviation=True) for point in points]

    return tables.text(
        [
            Column("rank", ["-" if x.validation_score is None else str(i) for i, x in enumerate(points, 1)]),
            *(Column(key, [grid.text(point.settings[key]) for point in points]) for key in points[0].settings),
            Column("seeds", [groups.seeds_cell(list(plan.places(root, x.folder.name))) for x in points]),
            Column("validation", scores("validation_score")),
            Column("test score", scores("test_score")),
        ]
    )


def spreadsheet(points: Sequence[Point]) -> str:
    rows: list[list[Any]] = [
        ["rank", *points[0].settings, "finished", "failed", "validation_score", "test_score", "folder"]
    ]
    for rank, point in enumerate(points, 1):
        values = [grid.text(x) if isinstance(x, list) else x for x in point.settings.values()]
        numbers = [len(point.results), len(point.failures), point.validation_score, point.test_score]
        rows.append([None if point.validation_score is None else rank, *values, *numbers, point.folder.name])
    return tables.spreadsheet(rows)
