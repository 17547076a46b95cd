"""Stored runs in groups of seeds, and their figures. It reads no policy, and runs no stored code."""

import hashlib
import math
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from neuroevo.runs import config as configs
from neuroevo.runs import folder

CONFIDENCE = 0.95
OF_RESULT = {"firing_rate": "test_firing_rate", "balanced_accuracy": "test_balanced_accuracy"}
Interval = tuple[float, float]


class Seed(NamedTuple):
    folder: Path
    history: list[dict[str, Any]]
    result: dict[str, Any] | None

    def figure(self, name: str) -> float | None:
        """An entry of result.json, or "task/NAME". A run that has not finished has only its best validation so far."""
        if self.result is None:
            return max(self.logged(name), default=None) if name == "validation_score" else None
        if name == "seconds":  # the result's own has start-up in it for some seeds, and not for others
            return sum(1 / speed for speed in self.logged("generations_per_second") if speed) or None
        if name.startswith("task/"):
            return self.result.get("test_metrics", {}).get(name.removeprefix("task/"))
        return self.result.get(OF_RESULT.get(name, name))

    def logged(self, name: str) -> list[float]:
        return [line[name] for line in self.history if line.get(name) is not None]


class Group(NamedTuple):
    """Runs that differ in their seed alone."""

    settings: dict[str, Any]
    runs: dict[Any, Seed]

    @property
    def name(self) -> str:
        places = [run.folder for run in self.runs.values()]
        if len(places) == 1:
            return str(places[0])
        if set(places) == set(folder.seed_folders(places[0].parent)):
            return str(places[0].parent)
        return f"{places[0]} and {len(places) - 1} more"

    def values(self, name: str) -> list[float]:
        """A figure, for each seed that has it."""
        return [value for run in self.runs.values() if (value := run.figure(name)) is not None]

    def mean(self, name: str) -> float | None:
        return mean(self.values(name))


def group(folders: Iterable[Path]) -> list[Group]:
    """Each folder is a run, or has runs somewhere below it."""
    places = {run.resolve(): run for given in folders for run in folder.runs_under(given) or [given]}
    groups: list[Group] = []
    for place in places.values():
        folder.require_run(place)
        settings = configs.flatten(folder.read_settings(place))
        seed = settings.pop("seed", 0)
        for name, copy in (("init", configs.INIT), ("network.mask", configs.MASK)):  # every run calls its copy so
            if settings.get(name) == copy and (place / copy).is_file():
                settings[name] = f"{copy}#{hashlib.sha256((place / copy).read_bytes()).hexdigest()[:6]}"
        # The same seed again is a repeat or another task built in Python, and in neither case a further sample.
        home = next((g for g in groups if g.settings == settings and seed not in g.runs), None)
        if home is None:
            groups.append(home := Group(settings, {}))
        home.runs[seed] = Seed(place, folder.read_history(place), folder.read_result(place))
    return groups


def mean(values: Sequence[float]) -> float | None:
    return statistics.fmean(values) if values else None


def deviation(values: Sequence[float]) -> float | None:
    return statistics.stdev(values) if len(values) > 1 else None


def interval(values: Sequence[float]) -> Interval | None:
    """Student's confidence interval for the mean of all seeds, from these. One seed gives none."""
    if len(values) < 2:
        return None
    from scipy.special import stdtrit  # slow to import

    quantile = float(stdtrit(len(values) - 1, (1 + CONFIDENCE) / 2))
    centre, half = statistics.fmean(values), quantile * statistics.stdev(values) / math.sqrt(len(values))
    return centre - half, centre + half


def pareto(points: Sequence[tuple[float, float]]) -> list[bool]:
    """For each (cost, score): whether no other is as good in both, and better in one."""
    return [
        not any(other != (cost, score) and other[0] <= cost and other[1] >= score for other in points)
        for cost, score in points
    ]
