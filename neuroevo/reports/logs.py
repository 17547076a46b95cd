"""metrics.jsonl and TensorBoard's event files. Both only grow, so a checkpoint needs just their lengths."""

import contextlib
import json
import math
import os
import struct
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.record_writer import masked_crc32c

from neuroevo.runs.folder import METRICS

EVENTS = "events.out.tfevents."


def plain(value: Any) -> Any:
    """A number for JSON, which has no NaN."""
    value = value.item() if hasattr(value, "item") else value
    return None if isinstance(value, float) and not math.isfinite(value) else value


class Logs(contextlib.AbstractContextManager["Logs"]):
    """Cuts the logs back to `lengths`, which is what they were at `generation`, and appends from there.

    Events are written directly, not through tensorboardX's queue, which loses its content when the process is killed.
    """

    def __init__(self, folder: Path, lengths: Mapping[str, int], generation: int) -> None:
        for path in [*folder.glob(EVENTS + "*"), *folder.glob(METRICS)]:
            if path.name not in lengths:
                path.unlink()
            elif path.stat().st_size > lengths[path.name]:
                os.truncate(path, lengths[path.name])
        self.older = dict(lengths)
        self.metrics = (folder / METRICS).open("ab", buffering=0)
        self.events = (folder / f"{EVENTS}{time.time_ns() // 10**9}.{generation:09}.{time.time_ns() % 10**9:09}").open(
            "ab", buffering=0
        )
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
        """Makes the logs safe on disk, and gives their lengths."""
        for file in (self.metrics, self.events):
            os.fsync(file.fileno())
        return self.older | {Path(file.name).name: file.tell() for file in (self.metrics, self.events)}

    def __exit__(self, *_: object) -> None:
        self.metrics.close()
        self.events.close()


def _append(file: Any, data: bytes) -> None:
    try:
        while data:
            data = data[file.write(data) :]
    except OSError as error:
        raise OSError(error.errno, error.strerror, file.name) from None
