"""Brings what an earlier release stored into today's form. No other module knows an old format.

Format 1 is that of commit 0f0fbe4, and format 2 that of f24d67d. Each function takes plain tables and arrays as they
were read, and gives new ones. The files themselves stay as they are, until a resume writes them again.
"""

import os
import re
import tempfile
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

FORMAT = 3  # of every file that we write
Table = dict[str, Any]
Arrays = dict[str, np.ndarray]

# The settings that configs lack which are older than a format, with the values that keep such a run what it was.
# Each entry has the format, the section ("" is the top), the task or strategy that it is for (None is any), and values.
ADDED: list[tuple[int, str, str | None, Table]] = [
    (2, "", None, dict.fromkeys(("firing_target", "init", "minutes", "target", "patience", "chunk"), "none")),
    (2, "network", None, {"input_scale": "each", "precision": "float32"}),
    (2, "strategy", "open_es", {"noise": "exact"}),
    (2, "strategy", "low_rank_es", {"noise": "exact"}),
    (3, "", None, {"stop_early": False, "fit_readout": False}),
    (
        3,
        "network",
        None,
        {"plasticity": "none", "plastic": ["readout"], "coefficients": "each", "readout_post": "value"},
    ),
    (3, "strategy", "open_es", {"average": 0.0, "retreat": 0.0}),
    (3, "strategy", "low_rank_es", {"average": 0.0, "retreat": 0.0}),
    (3, "task", "dataset", {"class_weight": "none", "keep": ["all"]}),
]
HAD_A_VERSION = ("dataset", "randman")  # tasks whose setting `version` chose how the data was made
WORKED_OUT = ("batch", "noise")  # before format 3, `dataset` stored "none" in place of the values that it chose
LONGEST_BIN = 100.0  # seconds. Format 1 stored no unit, and the bins of tonic's data sets in microseconds


def config(content: Mapping[str, Any]) -> Table:
    """The settings of a config file that has every section. One that a user wrote has no format."""
    stored = content.get("format", FORMAT)
    upgraded = {name: dict(x) if isinstance(x, dict) else x for name, x in content.items() if name != "format"}
    for since, section, owner, values in ADDED:
        table = upgraded[section] if section else upgraded
        if stored < since and owner in (None, table.get("name")):
            table |= values | table
    task = upgraded["task"]
    if task.get("name") in HAD_A_VERSION and task.pop("version", None) == 1 and "format" not in content:
        warnings.warn("task.version is gone: this run gets its data as all new runs do. Remove it.", stacklevel=1)
    if task.get("name") == "dataset" and stored < 3:
        upgraded["task"] = {name: x for name, x in task.items() if not (name in WORKED_OUT and x == "none")}
    return upgraded


def archive(meta: Table, arrays: Arrays) -> tuple[Table, Arrays]:
    """A policy or a checkpoint. `meta["format"]` stays that of the file."""
    if meta["format"] == FORMAT:
        return meta, arrays
    return (_policy if meta["kind"] == "policy" else _checkpoint)(meta, arrays)


def _checkpoint(meta: Table, arrays: Arrays) -> tuple[Table, Arrays]:
    settings = dict(meta.get("settings", {}))  # format 1 has none
    if settings.get("task") == "dataset":
        for name in WORKED_OUT:
            if settings.get(f"task.{name}") == "none":
                del settings[f"task.{name}"]
    return meta | {"settings": settings}, arrays


def _policy(meta: Table, arrays: Arrays) -> tuple[Table, Arrays]:
    upgraded = decoding(meta["decoding"])
    if meta["format"] == 1 and meta["network"]["encoder"] in ("rate", "latency"):
        shift, scale = arrays["input.shift"], arrays["input.scale"]
        # Only boolean inputs have one scale and no shift. These encoders took them for the numbers 0 and 1.
        if not shift.any() and np.ptp(scale) == 0 and scale[0] > 1:
            upgraded["spikes"] = False
    # A policy of a data set cannot say which examples it has seen.
    unrecorded: Table = {"seen": {}} if upgraded.get("recipe") is not None else {}
    return meta | {"decoding": upgraded} | unrecorded, arrays


def decoding(stored: Mapping[str, Any]) -> Table:
    """A policy's decoding of any format, as policy files and our NIR graphs hold it."""
    upgraded = dict(stored)
    is_of_data = stored.get("labels") or stored.get("readout", "steps") != "steps" or stored.get("bin_width")
    is_of_data = is_of_data or (list(stored.get("offset", [0])), list(stored.get("spread", [1]))) != ([0], [1])
    if "recipe" not in stored and is_of_data:  # format 1 had no recipes
        upgraded["recipe"] = {"version": 1, "bin_width": stored.get("bin_width")}
    if upgraded.get("recipe") is None:
        return upgraded
    recipe = upgraded["recipe"] = dict(upgraded["recipe"])
    if recipe.pop("version", None) == 1 and (width := recipe.get("bin_width")):
        seconds = width / 1e6 if width >= LONGEST_BIN else width
        upgraded["bin_width"] = recipe["bin_width"] = seconds
        recipe["start"] = recipe.get("start") or "zero"
    return upgraded


def validation_firing_rate(result: Mapping[str, Any]) -> float | None:
    """Of a result.json. Before format 3 it had only the test's rate, which is that of the same champion."""
    return result.get("validation_firing_rate", result.get("test_firing_rate"))


def ran_here(sources: Path, stored_format: int, code: Iterable[Path]) -> bool:
    """Whether this user made the run beside `sources` on this machine, with these `code` files as they are now.

    Before format 3, no record was kept of the code that a user had run. But the name of a run's event file has the
    time at which it was made, and the system stamps each file with the time of its last change. Copying or unpacking
    a file renews that stamp, and no archive can set it. The two times thus agree only where the run was made.
    """
    matches = [re.match(r"events\.out\.tfevents\.(\d+)\.\d+\.(\d{9})", path.name) for path in sources.parent.iterdir()]
    named = [(int(match[1]) + int(match[2]) / 1e9, sources.parent / match.string) for match in matches if match]
    if stored_format >= 3 or not named or os.name != "posix":
        return False
    began, events = max(named, key=lambda each: (each[0], each[1].suffix == ".config"))
    # Format 2 wrote a .config file at that moment. Format 1 wrote sources.json before it compiled.
    stamp, seconds = (events, 1) if events.suffix == ".config" else (sources, 60)
    # Whoever formats a drive can set any time, so only the drives of the system count.
    places = (os.path.expanduser("~"), tempfile.gettempdir(), __file__)
    drives = {os.stat(place).st_dev for place in places if os.path.exists(place)}
    return (
        stamp.lstat().st_uid == os.getuid()
        and stamp.lstat().st_dev in drives
        and abs(stamp.lstat().st_ctime - began) < seconds
        and began < events.lstat().st_ctime + 0.1  # the stamps come from a coarser clock
        and all(file.stat().st_ctime < began - 0.1 and file.stat().st_dev in drives for file in code)
    )
