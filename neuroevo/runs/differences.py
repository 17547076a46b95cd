"""The settings in which groups of runs differ, and which of them a reader needs in order to tell the groups apart."""

from collections.abc import Sequence
from typing import Any

from neuroevo.runs.groups import Group

# These name what is learnt, and how. Most other settings have defaults that follow them.
LEADING = ("task", "task.train", "task.env", "strategy")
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
    """A few settings that together tell all groups apart. There are none if no settings do."""

    def distinct(names: Sequence[str]) -> int:
        return len({tuple(map(g.settings.get, names)) for g in groups})

    chosen: list[str] = []
    # The horizon comes last, since it mostly follows from the generations.
    for name in sorted(differing(groups), key=lambda name: (name not in LEADING, name == "strategy.horizon")):
        if distinct([*chosen, name]) > distinct(chosen):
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
