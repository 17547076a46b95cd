"""Hands a run's values to its log file and to TensorBoard."""

import functools
import time
from typing import TYPE_CHECKING, Any

from neuroevo.engine.experiment import Experiment
from neuroevo.engine.learner import Diagnostics
from neuroevo.model.policy import Policy
from neuroevo.reports import console
from neuroevo.reports.logs import Logs, plain
from neuroevo.runs import config as configs
from neuroevo.runs.champion import Entry
from neuroevo.runs.snapshot import Snapshot

if TYPE_CHECKING:
    from neuroevo.reports.tensorboard import Board

PICTURE_SECONDS = 120.0  # between the champion's panels in TensorBoard
Line = dict[str, Any]  # of metrics.jsonl


def line_of(after: Snapshot, diagnostics: Diagnostics, level: float | None, seconds: float) -> Line:
    """The metrics of a generation that took this long."""
    line = {"generation": after.generation, "seconds": 0.0, "evaluations": after.evaluations, "firing_rate": None}
    line |= {name: plain(value) for name, value in diagnostics.metrics.items()}
    if level is not None:
        line["level"] = level
    line["generations_per_second"] = 1 / seconds
    if steps := plain(diagnostics.steps):
        line["steps_per_second"] = steps * diagnostics.evaluations / seconds
    return line


class Reporter:
    """Only the first process has one."""

    def __init__(self, experiment: Experiment, config: dict[str, Any], logs: Logs) -> None:
        self.experiment, self.config, self.logs = experiment, config, logs
        self._pictured: Entry | None = None
        self._pictured_at = time.monotonic()

    @functools.cached_property
    def _board(self) -> "Board":
        from neuroevo.reports.tensorboard import Board  # slow to import, and the first generation need not wait

        return Board(self.logs, self.experiment, configs.text(self.config), configs.flatten(self.config))

    def generation(self, line: Line, after: Snapshot, centre: Policy | None, progress: console.Progress) -> None:
        self.logs.line(line)
        progress.update(line)
        with progress.paused():  # the first time, this imports it
            board = self._board
        board.generation(line, centre, after.champion and plain(after.champion.entry.value))

    def draw_if_due(self, snapshot: Snapshot) -> None:
        if time.monotonic() - self._pictured_at > PICTURE_SECONDS:
            self.draw(snapshot)

    def draw(self, snapshot: Snapshot) -> None:
        """The champion's panels, unless TensorBoard has them."""
        entry = snapshot.champion and snapshot.champion.entry
        if entry and entry is not self._pictured:
            self._pictured = entry
            self._board.pictures(snapshot.generation, entry.policy, entry.validation)
            self._pictured_at = time.monotonic()

    def close(self, result: dict[str, Any], centre: Policy) -> None:
        self._board.close(result, centre)
