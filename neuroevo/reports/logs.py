"""metrics.jsonl and TensorBoard's event files. Both only grow, and a resume cuts them back to its checkpoint."""

import contextlib
import json
import math
import os
import re
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

from neuroevo.base.errors import warn
from neuroevo.formats import files

EVENTS, PREFACE = "events.out.tfevents.", ".config"
# The names that `Logs.open_events` gives. Other programs put their host's name after the time.
OUR_EVENTS = re.compile(r"events\.out\.tfevents\.\d+\.\d{9,10}\.\d{9}(\.log|\.config)?")


def plain(value: Any) -> Any:
    """A number for JSON, which has no NaN."""
    value = value.item() if hasattr(value, "item") else value
    return None if isinstance(value, float) and not math.isfinite(value) else value


def read_metrics(path: Path) -> list[dict[str, Any]]:
    """The lines of a metrics file, but for a last one that is being written. Damaged ones cost a warning."""
    *lines, _unfinished = (path.read_bytes() if path.exists() else b"").split(b"\n")
    parsed = [_parse(line) for line in lines if line.strip()]
    if damaged := parsed.count(None):
        noun = "line" if damaged == 1 else "lines"
        warn(f"{path} has {damaged} damaged {noun}, left out here.")
    return [line for line in parsed if line is not None]


def _parse(line: bytes) -> dict[str, Any] | None:
    try:
        content = json.loads(line)
    except ValueError:
        return None
    return content if isinstance(content, dict) and isinstance(content.get("generation"), int) else None


def _write_metrics(path: Path, lines: list[dict[str, Any]]) -> None:
    files.write(path, "".join(json.dumps(line) + "\n" for line in lines))


def _cut_metrics(path: Path, generation: int, validated: bool) -> None:
    """Keeps the whole lines up to `generation`. It goes by their content, as the file may have been cut or edited."""
    kept = [line for line in read_metrics(path) if line["generation"] <= generation]
    if len(kept) < generation:
        lost = generation - len(kept)
        warn(f"{path} lacks {lost:,} of the first {generation:,} generations. The run is whole.")
    if kept and kept[-1]["generation"] == generation and not validated:
        kept[-1].pop("validation_score", None)
    _write_metrics(path, kept)


def _event_files(folder: Path) -> list[Path]:
    """Those that a run wrote. A callback or another program may keep its own in the same folder."""
    return [path for path in folder.iterdir() if OUR_EVENTS.fullmatch(path.name)]


class Logs(contextlib.AbstractContextManager["Logs"]):
    """Cuts the logs back to `generation`, when the event files beside `metrics` had these `lengths`, and appends.

    Unless that generation is one to be `validated`, its validation score came from the run's end, and goes too.
    """

    def __init__(self, metrics: Path, lengths: Mapping[str, int], generation: int, *, validated: bool = True) -> None:
        _cut_metrics(metrics, generation, validated)
        for path in _event_files(metrics.parent):
            if path.suffix == PREFACE:
                continue
            if path.name not in lengths:
                path.unlink()
            elif path.stat().st_size > lengths[path.name]:
                os.truncate(path, lengths[path.name])
        self.folder, self.generation, self.older = metrics.parent, generation, dict(lengths)
        self._metrics = metrics.open("ab", buffering=0)
        self._events: BinaryIO | None = None

    def line(self, metrics: Mapping[str, Any]) -> None:
        _append(self._metrics, json.dumps(metrics).encode() + b"\n")

    def add_to_line(self, generation: int, metrics: Mapping[str, Any]) -> None:
        """For the end of a run: it replaces the file, so no line can follow."""
        path = Path(self._metrics.name)
        _write_metrics(path, [x | dict(metrics) if x["generation"] == generation else x for x in read_metrics(path)])

    def open_events(self, preface: bytes) -> None:
        """`preface` gets a file of its own, which the next resume replaces: it is for what a resume may change."""
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)
        name = f"{EVENTS}{seconds}.{self.generation:09}.{nanoseconds:09}"  # TensorBoard reads in the order of names
        for path in _event_files(self.folder):
            if path.suffix == PREFACE:
                path.unlink()
        self._preface = self.folder / f"{name}{PREFACE}"
        self.write_preface(preface)
        self._events = (self.folder / f"{name}.log").open("ab", buffering=0)

    def write_preface(self, preface: bytes) -> None:
        with self._preface.open("wb", buffering=0) as file:
            _append(file, preface)

    def events(self, records: bytes) -> None:
        _append(self._events, records)

    def sync(self) -> dict[str, int]:
        """Makes the logs safe on disk, and gives the lengths of the event files."""
        os.fsync(self._metrics.fileno())
        if self._events is None:
            return self.older
        os.fsync(self._events.fileno())
        return self.older | {Path(self._events.name).name: self._events.tell()}

    def __exit__(self, *_: object) -> None:
        self._metrics.close()
        if self._events is not None:
            self._events.close()


def _append(file: Any, data: bytes) -> None:
    try:
        while data:
            data = data[file.write(data) :]
    except OSError as error:
        raise OSError(error.errno, error.strerror, file.name) from None
