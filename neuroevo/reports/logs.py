"""metrics.jsonl and TensorBoard's event files. Both only grow, and a resume cuts them back to its checkpoint."""

import contextlib
import json
import math
import os
import struct
import time
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.record_writer import masked_crc32c

from neuroevo.formats import files

EVENTS = "events.out.tfevents."


def plain(value: Any) -> Any:
    """A number for JSON, which has no NaN."""
    value = value.item() if hasattr(value, "item") else value
    return None if isinstance(value, float) and not math.isfinite(value) else value


def read_metrics(path: Path) -> list[dict[str, Any]]:
    """The lines of a metrics file, but for a last one that is being written. Damaged ones cost a warning."""
    *lines, _unfinished = (path.read_bytes() if path.exists() else b"").split(b"\n")
    parsed = [_parse(line) for line in lines if line.strip()]
    if damaged := parsed.count(None):
        warnings.warn(f"{path} has {damaged} damaged line{'s' * (damaged > 1)}, left out here.", stacklevel=1)
    return [line for line in parsed if line is not None]


def _parse(line: bytes) -> dict[str, Any] | None:
    try:
        content = json.loads(line)
    except ValueError:
        return None
    return content if isinstance(content, dict) and isinstance(content.get("generation"), int) else None


def _cut_metrics(path: Path, generation: int) -> None:
    """Keeps the whole lines up to `generation`. It goes by their content, as the file may have been cut or edited."""
    kept = [line for line in read_metrics(path) if line["generation"] <= generation]
    if len(kept) < generation:
        lost = generation - len(kept)
        warnings.warn(f"{path} lacks {lost:,} of the first {generation:,} generations. The run is whole.", stacklevel=1)
    files.write(path, "".join(json.dumps(line) + "\n" for line in kept))


class Logs(contextlib.AbstractContextManager["Logs"]):
    """Cuts the logs back to `generation`, when the event files beside `metrics` had these `lengths`, and appends.

    Events are written directly, not through tensorboardX's queue, which loses its content when the process is killed.
    """

    def __init__(self, metrics: Path, lengths: Mapping[str, int], generation: int) -> None:
        _cut_metrics(metrics, generation)
        for path in metrics.parent.glob(EVENTS + "*"):
            if path.name not in lengths:
                path.unlink()
            elif path.stat().st_size > lengths[path.name]:
                os.truncate(path, lengths[path.name])
        self.older = dict(lengths)
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)
        self.metrics = metrics.open("ab", buffering=0)
        self.events = metrics.with_name(f"{EVENTS}{seconds}.{generation:09}.{nanoseconds:09}").open("ab", buffering=0)
        self._event(file_version="brain.Event:2")
        # A TensorBoard that is open already has read what was just cut. This tells it to forget that.
        self._event(step=generation + bool(generation), session_log=SessionLog(status=SessionLog.START))

    def line(self, metrics: Mapping[str, Any]) -> None:
        _append(self.metrics, json.dumps(metrics).encode() + b"\n")

    def summaries(self, generation: int, values: Iterable[Any]) -> None:
        self._event(step=generation, summary=Summary(value=list(values)))

    def _event(self, **fields: Any) -> None:
        data = Event(wall_time=time.time(), **fields).SerializeToString()
        size = struct.pack("<Q", len(data))
        _append(self.events, b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in (size, data)))

    def sync(self) -> dict[str, int]:
        """Makes the logs safe on disk, and gives the lengths of the event files."""
        for file in (self.metrics, self.events):
            os.fsync(file.fileno())
        return self.older | {Path(self.events.name).name: self.events.tell()}

    def __exit__(self, *_: object) -> None:
        self.metrics.close()
        self.events.close()


def _append(file: Any, data: bytes) -> None:
    try:
        while data:
            data = data[file.write(data) :]
    except OSError as error:
        raise OSError(error.errno, error.strerror, file.name) from None
