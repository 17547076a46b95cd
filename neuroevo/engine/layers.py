"""Layers of settings, and the one way in which they are merged.

A layer is laid out like a config file, and may leave out anything. In place of a section's table it may hold a name, a
file or a record.
"""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from neuroevo.base.errors import UsageError
from neuroevo.base.settings import SECTIONS
from neuroevo.engine import catalog
from neuroevo.model import network as networks
from neuroevo.model.network import Network
from neuroevo.problems.task import Task
from neuroevo.search.descent import Descent
from neuroevo.search.strategy import Strategy

Layer = Mapping[str, Any]
Table = dict[str, Any]  # the settings of one section


def merge(*layers: Layer) -> Table:
    """The user's layers as one, which has every section."""
    return functools.reduce(_override, map(with_tables, layers))


def make_task(section: Task | Table) -> Task:
    if isinstance(section, Task):
        return section
    values = dict(section)
    return catalog.task(values.pop("name"), **values)


def tuning_of(task: Task, own: Strategy | Table) -> Table:
    """The task's tuning for the user's strategy. Gradient descent has no use for the step sizes of evolution."""
    tuning = with_tables(task.defaults or {})
    names_one = isinstance(own, Strategy) or "name" in own
    if not is_gradient(own if names_one else tuning["strategy"]):
        return tuning
    if is_gradient(tuning["strategy"]):
        return merge(tuning, task.gradient_defaults or {}, {"strategy": tuning["strategy"]})
    return merge(tuning | {"strategy": catalog.GRADIENT}, task.gradient_defaults or {})


def is_gradient(strategy: Strategy | Table) -> bool:
    return isinstance(strategy, Descent) if isinstance(strategy, Strategy) else strategy.get("name") == catalog.GRADIENT


def with_tables(layer: Layer) -> Table:
    """The layer with a table for each section, but for a task or strategy that exists only as a Python object."""
    task, network, strategy = (layer.get(section) for section in SECTIONS)
    if isinstance(network, Network):
        network = networks.given(network)
    if isinstance(strategy, Strategy) and strategy._origin is not None:  # it is made again, with the task's tuning
        strategy = {"name": strategy._origin.name, **strategy._origin.given}
    if not isinstance(network, Mapping | None):
        raise UsageError(f"the network must be a ne.Network, but is a {type(network).__name__}.")
    tables = {"task": _table(task, Task), "network": dict(network or {}), "strategy": _table(strategy, Strategy)}
    return {**layer, **tables}


def _table(section: object, record: type) -> Any:
    if isinstance(section, record):
        return section
    if isinstance(section, str | Path):
        return {"name": section}
    if isinstance(section, Mapping | None):
        return dict(section or {})
    kind, found = record.__name__, type(section).__name__
    mend = "If it makes one, call it."
    if record is Task and hasattr(section, "reset") and hasattr(section, "step"):
        mend = "For a simulator, pass ne.simulator(env)."
    if record is Task and found == "Examples":
        mend = "Pass ne.classification(train=examples), or ne.regression."
    raise UsageError(f"the {kind.lower()} must be a ne.{kind}, but is a {found}. {mend}")


def _override(lower: Table, upper: Table) -> Table:
    merged = lower | upper
    if "generations" in upper and "stop_early" in lower:  # whoever names a number of generations gets them all
        merged["stop_early"] = upper.get("stop_early", False)
    for section in SECTIONS:
        below, above = lower[section], upper[section]
        if not (isinstance(below, dict) and isinstance(above, dict)):  # an object has no settings to merge
            merged[section] = above or below
            continue
        if section == "strategy" and _names_another(below, above):
            below = {name: value for name, value in below.items() if name == "population" and not is_gradient(above)}
        merged[section] = below | above
    return merged


def _names_another(below: Table, above: Table) -> bool:
    """Whether `above` picks another strategy, to which the settings `below` mean nothing. A file may have moved."""
    old = str(below.get("name", catalog.DEFAULT_STRATEGY))
    return Path(str(above.get("name", old))).name != Path(old).name
