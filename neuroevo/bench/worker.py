"""Makes calls in a process of its own, so that one that crashes or hangs costs only its time."""

import contextlib
import faulthandler
import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from typing import Any, Literal, NamedTuple

GRACE_SECONDS = 2.0  # for a worker that is out of time to say where it is stuck
DETAIL_CHARACTERS = 2000


class Outcome(NamedTuple):
    status: Literal["done", "compiled", "failed", "crashed", "timed out", "not reached"]
    seconds: float = 0.0
    value: Any = None  # what the call returned
    detail: str = ""  # the error, the worker's last output, or the warnings of a call that is done


class Worker:
    """Starts on the first call, and again after any that may have left the device unusable."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        # It imports from wherever this process does, which may be a checkout that is not installed.
        self._environment = {**environment, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        self._process: subprocess.Popen[bytes] | None = None

    def call(self, function: Callable[[], object] | None, seconds: float) -> Outcome:
        """Returns within about `seconds`, whatever `function` does. It and its result must survive pickling.

        If the result is a function, the status is "compiled", and the worker keeps that function for `call(None)`.
        """
        began = time.monotonic()
        process = self._process or self._start()
        self._output.truncate(0)
        with contextlib.suppress(EOFError, OSError):  # the worker has died
            self._connection.send((function, seconds))
            if self._connection.poll(seconds + GRACE_SECONDS):
                outcome, usable = self._connection.recv()
                if not usable:
                    self.close()
                return outcome._replace(seconds=time.monotonic() - began)
        spent = time.monotonic() - began
        self._output.seek(0)
        output = _shortened(self._output.read().decode(errors="replace"))
        self.close()
        if spent >= seconds:
            return Outcome("timed out", spent, detail=f"It was stopped after {seconds:.0f} s.\n{output}")
        return Outcome("crashed", spent, detail=f"The process ended with status {process.returncode}.\n{output}")

    def _start(self) -> "subprocess.Popen[bytes]":
        self._connection, theirs = multiprocessing.Pipe()
        self._output = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115 (`close` ends it with the process)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", f"from {__name__} import serve; serve({theirs.fileno()})"],
                env=self._environment,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
            )
        return self._process

    def interrupt(self) -> None:
        """Ends a call that another thread is waiting for."""
        if process := self._process:
            process.kill()

    def close(self) -> None:
        if self._process is None:
            return
        self._process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # a process that is stuck in a driver outlives a kill
            self._process.wait(GRACE_SECONDS)
        self._connection.close()
        self._output.close()
        self._process = None


def _shortened(text: str) -> str:
    half = DETAIL_CHARACTERS // 2
    return text.strip() if len(text) <= 2 * half else f"{text[:half].strip()}\n...\n{text[-half:].strip()}"


def _attempt(function: Callable[[], object]) -> tuple[Outcome, bool]:
    """The outcome, and whether this process can go on. After a kernel's fault, a GPU refuses all further work."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore", DeprecationWarning)
        try:
            value = function()
        except Exception as error:
            faulted = type(error).__name__ == "JaxRuntimeError" and "RESOURCE_EXHAUSTED" not in str(error)
            return Outcome("failed", detail=_shortened(f"{type(error).__name__}: {error}")), not faulted
    return Outcome("done", value=value, detail=_shortened("\n".join(str(entry.message) for entry in caught))), True


def serve(descriptor: int) -> None:
    """The worker's side. It ends when the other side closes, or by itself when a call is out of time."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to answer
    faulthandler.enable()
    with Connection(descriptor) as connection, contextlib.suppress(EOFError, BrokenPipeError):
        kept: Any = None
        while True:
            function, seconds = connection.recv()
            faulthandler.dump_traceback_later(seconds, exit=True)
            outcome, usable = _attempt(function or kept)
            kept = outcome.value if callable(outcome.value) else None
            connection.send((outcome._replace(status="compiled", value=None) if kept else outcome, usable))
            del outcome
            faulthandler.cancel_dump_traceback_later()
            gc.collect()  # frees the last call's device memory
