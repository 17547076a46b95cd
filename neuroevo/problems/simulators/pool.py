"""Worker processes, and what becomes of a run when one of them fails."""

import contextlib
import json
import os
import pickle
import select
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable
from multiprocessing import Pipe
from pathlib import Path
from typing import Any, Self

from neuroevo.base.errors import SimulatorError, UsageError
from neuroevo.problems.simulators import messages
from neuroevo.problems.simulators.messages import BEATS, MAKING, OURS, PHASE, STEPPING, Failure, Request
from neuroevo.problems.simulators.worker import PACKAGE

POLL_SECONDS = 0.25
CLOSING_SECONDS = 2.0  # for a simulator's `close`
GUARD_SECONDS = 20.0  # for a guard to clean up. It may not have started yet
GRACE_SECONDS = {STEPPING: 0.0, MAKING: 30.0, OURS: 600.0}  # beyond the timeout: imports and compiling take their time
# The worker takes the run's own import path, so that it finds the same modules.
PROGRAM = (
    "import json, sys; sys.path[:], descriptors = json.loads(sys.argv.pop()); "
    "from neuroevo.problems.simulators.worker import main; main(*descriptors)"
)
ONE_THREAD = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "PJRT_NPROC")
DEFAULTS = dict.fromkeys(ONE_THREAD, "1") | {"PYTHONHASHSEED": "0", "PYGAME_HIDE_SUPPORT_PROMPT": "1"}


class Worker:
    """One process, below its guard. They have a process group of their own, so Ctrl-C reaches the run alone."""

    def __init__(self, source: bytes, directory: Path) -> None:
        self._unsent: bytes | None = source
        self._stack = tempfile.TemporaryFile()  # noqa: SIM115 (`kill` closes it)
        self.connection, far_end = Pipe()
        self._lifeline, guards_end = Pipe()
        with far_end, guards_end, tempfile.TemporaryFile() as shared:
            shared.truncate(messages.HEARTBEAT_BYTES)
            self.heartbeat = messages.heartbeat(shared.fileno())
            descriptors = guards_end.fileno(), far_end.fileno(), shared.fileno(), self._stack.fileno()
            paths = [*(os.path.abspath(path) for path in sys.path), str(Path(PACKAGE).parent)]
            self.guard = subprocess.Popen(
                [sys.executable, "-P", "-c", PROGRAM, json.dumps([paths, descriptors])],
                stdin=subprocess.DEVNULL,
                cwd=directory,
                env=DEFAULTS | dict(os.environ),
                pass_fds=descriptors,
                process_group=0,
            )
        self._reported: list[int] = []
        self._last_heartbeat, self._quiet_seconds = (0, OURS), 0.0

    def send(self, request: Request) -> None:
        self._quiet_seconds = 0.0
        try:
            if self._unsent is not None:
                self.connection.send_bytes(self._unsent)
                self._unsent = None
            self.connection.send_bytes(pickle.dumps(request, pickle.HIGHEST_PROTOCOL))
        except ConnectionError:
            raise self._death() from None

    def receive(self) -> Any:
        try:
            answer = self.connection.recv()
        except (EOFError, ConnectionError):
            raise self._death() from None
        if isinstance(answer, Failure):
            raise UsageError(answer.text) if answer.usage else SimulatorError(f"the simulator raised:\n{answer.text}")
        return answer

    def check(self, seconds: float, timeout: float) -> None:
        """Raises if the worker is dead, or has been in one call for too long. `seconds` have passed since the last."""
        if self.guard.poll() is not None:  # a child of the simulator's may hold the connection open
            raise self._death()
        heartbeat = self.heartbeat[BEATS], self.heartbeat[PHASE]
        self._quiet_seconds = self._quiet_seconds + seconds if heartbeat == self._last_heartbeat else 0.0
        self._last_heartbeat, limit = heartbeat, timeout + GRACE_SECONDS[heartbeat[1]]
        if self._quiet_seconds > limit:
            for pid in self._reports(1):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGQUIT)  # it writes its stack
            time.sleep(2 * POLL_SECONDS)
            raise SimulatorError(
                f"the simulator hangs: it has not answered for {limit:g} s. If it is only slow, raise --task.timeout."
                + self._last_words()
            )

    def _reports(self, count: int) -> list[int]:
        """The guard's first so many, as far as they come in time: the worker's process id, and its exit status."""
        with contextlib.suppress(EOFError, ConnectionError):
            while len(self._reported) < count and self._lifeline.poll(CLOSING_SECONDS):
                self._reported.append(self._lifeline.recv())
        return self._reported[:count]

    def _death(self) -> SimulatorError:
        reports = self._reports(2)
        status = reports[1] if len(reports) == 2 else self.guard.poll()
        if status is None:
            cause = "it closed its connection"
        elif status >= 0:
            cause = f"it exited with status {status}"
        else:
            cause = f"it got {next((known.name for known in signal.Signals if known == -status), f'signal {-status}')}"
        if status == -signal.SIGKILL:
            cause += ". If memory ran out, lower --task.workers"
        return SimulatorError(f"the simulator's worker process died: {cause}.{self._last_words()}")

    def _last_words(self) -> str:
        """The stack that `faulthandler` wrote, as far as it is the simulator's."""
        self._stack.seek(0)
        lines = self._stack.read().decode(errors="replace").splitlines()
        frames = [line for line in lines if line.startswith("  File ")]
        ours = next((i for i, line in enumerate(frames) if PACKAGE in line), len(frames))
        return "\nIt was at (most recent call last):\n" + "\n".join(reversed(frames[:ours] or frames)) if frames else ""

    def kill(self) -> None:
        self._lifeline.close()  # the guard now kills the worker, and all that it has started
        try:
            self.guard.wait(GUARD_SECONDS)
        except subprocess.TimeoutExpired:
            os.killpg(self.guard.pid, signal.SIGKILL)  # the guard is not reaped yet, so the number is still ours
            self.guard.wait()
        self.connection.close()
        self._stack.close()


class Pool(contextlib.AbstractContextManager["Pool"]):
    """Up to `size` workers. They start when there is work, and end with the outermost `with`, or with a failure."""

    def __init__(self, source: bytes, directory: Path, size: int, timeout: float) -> None:
        self.source, self.directory, self.size, self.timeout = source, directory, size, timeout
        self._workers: list[Worker] = []
        self._depth, self._lock = 0, threading.RLock()

    def __enter__(self) -> Self:
        with self._lock:
            self._depth += 1
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._depth -= 1
            if not self._depth:
                self._stop(CLOSING_SECONDS)

    def map(self, requests: Iterable[Request]) -> list[Any]:
        """The answers, in order. Each worker takes the next request as soon as it is free."""
        with self, self._lock:
            try:
                return self._serve(requests)
            except BaseException:
                self._stop(0.0)
                raise

    def _serve(self, requests: Iterable[Request]) -> list[Any]:
        answers: dict[int, Any] = {}
        busy: dict[int, tuple[Worker, int]] = {}  # by the descriptor of their connection
        waiting = select.poll()
        idle, checked_at = self._workers[::-1], time.monotonic()

        def collect() -> None:
            nonlocal checked_at
            for descriptor, _ in waiting.poll(1000 * POLL_SECONDS):
                waiting.unregister(descriptor)
                worker, index = busy.pop(descriptor)
                answers[index] = worker.receive()
                idle.append(worker)
            if (seconds := time.monotonic() - checked_at) >= POLL_SECONDS:
                checked_at += seconds
                for worker, _ in busy.values():  # a longer gap means that the whole run was suspended
                    worker.check(min(seconds, 4 * POLL_SECONDS), self.timeout)

        for index, request in enumerate(requests):
            if not idle and len(self._workers) < self.size:
                self._workers.append(Worker(self.source, self.directory))
                idle.append(self._workers[-1])
            while not idle:
                collect()
            worker = idle.pop()
            worker.send(request)
            busy[worker.connection.fileno()] = worker, index
            waiting.register(worker.connection, select.POLLIN)
        while busy:
            collect()
        return [answers[index] for index in range(len(answers))]

    def _stop(self, seconds: float) -> None:
        """Gives the simulators that long to close."""
        workers, self._workers, deadline = self._workers, [], time.monotonic() + seconds
        with contextlib.ExitStack() as stack:
            for worker in workers:
                stack.callback(worker.kill)
                worker.connection.close()
            for worker in workers:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    worker.guard.wait(max(0.0, deadline - time.monotonic()))
