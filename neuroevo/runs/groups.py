"""Stored runs in groups of seeds: their figures, and the settings that tell them apart. It runs no stored code."""

import hashlib
import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from neuroevo.base import migrations
from neuroevo.reports import console
from neuroevo.runs import config as configs
from neuroevo.runs import fingerprints, folder, members

CONFIDENCE = 0.95
OF_RESULT = {"firing_rate": "test_firing_rate", "balanced_accuracy": "test_balanced_accuracy"}
Interval = tuple[float, float]


class Seed(NamedTuple):
    folder: Path
    history: list[dict[str, Any]]
    result: dict[str, Any] | None
    spike_cost: float = 0.0  # to add back to its validation score, beside runs that paid another

    def figure(self, name: str) -> float | None:
        """An entry of result.json, or "task/NAME". A run that has not finished has only its best validation so far."""
        if name == "validation_score" and self.spike_cost:
            result = self.result or {}
            paid, rate = result.get(name), migrations.validation_firing_rate(result)
            return None if paid is None or rate is None else paid + self.spike_cost * rate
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
    """Runs that differ in their seed alone: they have the same settings, on the same contents of their files."""

    settings: dict[str, Any]
    runs: dict[Any, Seed]
    contents: dict[str, str]  # a digest of each file and data set that the runs rest on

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
        contents = _contents(place, settings)
        # The same seed again is a repeat, and no further sample.
        alike = (g for g in groups if g.settings == settings and seed not in g.runs)
        home = next((g for g in alike if g.contents | contents == contents | g.contents), None)
        if home is None:
            groups.append(home := Group(settings, {}, {}))
        home.contents.update(contents)
        home.runs[seed] = Seed(place, folder.read_history(place), folder.read_result(place))
    _show_contents(groups)
    finished = {run.folder: run.result for g in groups for run in g.runs.values() if run.result}
    for place, figures in members.from_one_reference(list(finished)).items():
        finished[place].update(figures)
    if len({g.settings.get("spike_cost", 0) for g in groups}) > 1:
        for g in groups:
            g.runs.update({seed: x._replace(spike_cost=g.settings.get("spike_cost", 0)) for seed, x in g.runs.items()})
    return groups


def _contents(place: Path, settings: Mapping[str, Any]) -> dict[str, str]:
    """By the setting that names it, or else by what it is."""
    found = {name.replace(".name", "", 1): digest for name, digest in fingerprints.contents(place).items()}
    for name, copy in (("init", configs.INIT), ("network.mask", configs.MASK)):  # every run calls its copy so
        if settings.get(name) == copy and (place / copy).is_file():
            found[name] = hashlib.sha256((place / copy).read_bytes()).hexdigest()
    return found


def _show_contents(groups: Sequence[Group]) -> None:
    """Where one name stands for several contents, each group's setting gets the start of its digest: a.csv#3f9c1e."""
    for name in dict.fromkeys(name for g in groups for name in g.contents):
        known = [g for g in groups if name in g.contents]
        # What is no setting, such as a file that the task imports, shows only between rows that look the same.
        meanings = {(g.settings.get(name, repr(g.settings)), g.contents[name]) for g in known}
        if len(meanings) > len({shown for shown, _ in meanings}):
            for g in known:
                g.settings[name] = f"{g.settings.get(name, '')}#{g.contents[name][:6]}"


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


class Figure(NamedTuple):
    title: str  # in a table
    axis: str  # in a plot


FIGURES = {
    "validation_score": Figure("validation", "Validation score"),
    "test_score": Figure("test score", "Test score"),
    "test_hypervolume": Figure("hypervolume", "Test hypervolume"),
    "test_coverage": Figure("coverage", "Test coverage"),
    "test_qd_score": Figure("QD score", "Test QD score"),
    "members": Figure("members", "Members"),
    "firing_rate": Figure("firing rate", "Firing rate (spikes per neuron per tick)"),
    "synaptic_operations": Figure("synaptic operations", "Synaptic operations per step"),
    "seconds": Figure("seconds", "Seconds in generations"),
    "footprint": Figure("footprint (bytes)", "Footprint (bytes)"),
    "connection_sparsity": Figure("connection sparsity", "Connection sparsity"),
    "activation_sparsity": Figure("activation sparsity", "Activation sparsity"),
    "effective_acs": Figure("ACs", "Accumulates per step"),
    "effective_macs": Figure("MACs", "Multiply-accumulates per step"),
    "dense_operations": Figure("dense", "Dense operations per step"),
    "balanced_accuracy": Figure("balanced accuracy", "Balanced accuracy"),
    "synapses": Figure("synapses", "Synapses"),
    "parameters": Figure("parameters", "Parameters learnt"),
    "evaluations": Figure("evaluations", "Evaluations"),
}


def mean_cell(name: str, values: Sequence[float], *, with_deviation: bool = False) -> str:
    """The mean over seeds of the figure `name`."""
    average = mean(values)
    if average is None:
        return "-"
    if not name.endswith("_score"):
        return f"{average:,.0f}" if abs(average) >= 100 else f"{average:.3g}"
    spread = deviation(values)
    if spread is None or not with_deviation:
        return console.number(average)
    two_digits = float(f"{spread:.2g}")
    return f"{console.number(average)} +- {two_digits:g}"


def interval_cell(values: Sequence[float]) -> str:
    bounds = interval(values)
    return " to ".join(map(console.number, bounds)) if bounds else "-"


def seeds_cell(places: Sequence[Path]) -> str:
    """How many runs there are, and how many of them have no result."""
    without_result = [place for place in places if not (place / folder.RESULT).exists()]
    failed = sum(folder.read_failure(place) is not None for place in without_result)
    counts = {"failed": failed, "unfinished": len(without_result) - failed}
    notes = ", ".join(f"{count} {word}" for word, count in counts.items() if count)
    return f"{len(places)} ({notes})" if notes else str(len(places))


# These name what is learnt, and how. Most other settings have defaults that follow them.
LEADING = ("task", "task.train", "task.env", "strategy")
# No default sets these, and each changes what a run is.
ASKED_FOR = (
    *("objectives", "descriptors", "prune", "fan_in", "fan_out", "mismatch", "dead", "spike_cost", "init"),
    *("network.plasticity", "network.chip"),
)
# Defaults follow from each other in this order, so a setting that comes earlier is more likely the cause.
CAUSES_FIRST = {"task": -2, "network": -1, "strategy": 1}  # by section; any other name has 0
OFF = {"none", 0}  # a run that is older than a setting lacks it, which means the same


def differing(groups: Sequence[Group]) -> list[str]:
    """All that differ, in the order of a config."""

    def differs(name: str) -> bool:
        values = _values(groups, name)
        if len(values) > 1:
            return True
        return any(name not in g.settings for g in groups) and not values <= OFF

    return list(filter(differs, dict.fromkeys(name for g in groups for name in g.settings)))


def varied(groups: Sequence[Group]) -> list[str]:
    """The task and the strategy if they differ, and whatever differs between two groups that share both."""
    within = {name for alike in _by_task_and_strategy(groups) for name in differing(alike)}
    return [name for name in differing(groups) if name in LEADING or name in within]


def following(groups: Sequence[Group]) -> dict[str, dict[str, Any]]:
    """For each task and strategy, its values of the settings that differ only along with those two.

    A setting that only one task or strategy has is no difference between them, and is left out.
    """
    shown = varied(groups)
    leading = [name for name in shown if name in LEADING]
    others = [name for name in differing(groups) if name not in shown and len(_values(groups, name)) > 1]
    found = {}
    for group, *_ in _by_task_and_strategy(groups):
        title = ", ".join(str(group.settings[name]) for name in leading if name in group.settings)
        if own := {name: group.settings[name] for name in others if name in group.settings}:
            found[title] = own
    return found


def telling(groups: Sequence[Group]) -> list[str]:
    """A few settings that together tell all groups apart, causes before their effects. None, if no settings do."""

    def distinct(names: Sequence[str]) -> int:
        return len({tuple(map(g.settings.get, names)) for g in groups})

    def place(name: str) -> tuple[bool, bool, bool, int]:
        section = CAUSES_FIRST.get(name.partition(".")[0], 0) if "." in name else 0
        return name not in LEADING, name not in ASKED_FOR, name == "strategy.horizon", section

    chosen: list[str] = []
    for name in sorted(differing(groups), key=place):
        if name in ASKED_FOR or distinct([*chosen, name]) > distinct(chosen):
            chosen.append(name)
    return chosen if distinct(chosen) == len(groups) else []


def described(groups: Sequence[Group]) -> list[str]:
    """A name for each group, from the settings that tell them apart, or else from its folder."""
    names = telling(groups)
    texts = [", ".join(f"{name} = {g.settings[name]}" for name in names if name in g.settings) for g in groups]
    return texts if all(texts) else [g.name for g in groups]


def _values(groups: Sequence[Group], name: str) -> set[Any]:
    return {g.settings[name] for g in groups if name in g.settings}


def _by_task_and_strategy(groups: Sequence[Group]) -> list[list[Group]]:
    found: dict[tuple[Any, ...], list[Group]] = {}
    for group in groups:
        found.setdefault(tuple(map(group.settings.get, LEADING)), []).append(group)
    return list(found.values())
