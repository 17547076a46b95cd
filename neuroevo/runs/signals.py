"""Signals as requests to save and stop."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

from neuroevo.base.errors import Interrupted
from neuroevo.reports import terminal

SIGPIPE = 13
GRACE_SECONDS = 5.0  # how long a signal waits for the generation in progress
ALWAYS = ("SIGINT", "SIGTERM")
# A lost terminal, and what batch systems send before a time limit. `nohup`, or a program's own handler, comes first.
IF_UNHANDLED = ("SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU")


class Abandoned(Interrupted):
    """A signal did not wait for the work in progress, which the devices may still be doing."""


class Signals(contextlib.AbstractContextManager["Signals"]):
    """Collects signals while it is open. Only the main thread gets any."""

    def __init__(self) -> None:
        self.caught: list[int] = []
        self._handlers: dict[int, Any] = {}
        self._timer: threading.Timer | None = None
        self._may_abandon = False

    def __enter__(self) -> "Signals":
        if threading.current_thread() is threading.main_thread():
            for name in filter(signal.Signals.__members__.get, (*ALWAYS, *IF_UNHANDLED)):
                number = signal.Signals[name]
                if name in ALWAYS or signal.getsignal(number) == signal.SIG_DFL:
                    self._handlers[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer.join()
        for number, handler in self._handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)

    def first(self) -> int | None:
        """The signal that asks the run to stop, if there is one. A closed output counts as SIGPIPE."""
        if self.caught:
            return self.caught[0]
        return SIGPIPE if terminal.closed() else None

    @contextlib.contextmanager
    def abandoning(self, allowed: bool) -> Iterator[None]:
        """In here, a signal that has waited for GRACE_SECONDS, or comes again, raises `Abandoned`."""
        self._may_abandon = allowed
        try:
            yield
        finally:
            self._may_abandon = False

    def _handle(self, number: int, _: object) -> None:
        if number in self.caught and self._may_abandon:
            self._may_abandon = False
            raise Abandoned("stopped", number)
        if number in self.caught and number == signal.SIGINT:
            raise KeyboardInterrupt
        self.caught.append(number)
        if self._timer is None:
            self._timer = threading.Timer(GRACE_SECONDS, self._repeat, [number])
            self._timer.start()

    def _repeat(self, number: int) -> None:
        if self._may_abandon:
            signal.raise_signal(number)
