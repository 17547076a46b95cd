"""The program of a worker process, and of the guard that cleans up after it. `pool.py` starts it."""

import contextlib
import ctypes
import faulthandler
import gc
import importlib
import os
import pickle
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from neuroevo.base.errors import UsageError
from neuroevo.problems.simulators import messages, survey
from neuroevo.problems.simulators.driver import Driver
from neuroevo.problems.simulators.messages import MAKING, OURS, PHASE, Failure, Played, Seeds, Source
from neuroevo.problems.simulators.survey import Survey

if TYPE_CHECKING:
    from neuroevo.problems.simulators.playing import Player, Recording

SET_CHILD_SUBREAPER = 36  # of Linux's prctl
KEPT = 4  # compiled networks
PACKAGE = str(Path(__file__).parents[2]) + os.sep


class Service:
    """What a run can ask for. A source or a setup comes pickled, so that one that is known costs nothing."""

    def __init__(self, source: bytes, heartbeat: memoryview) -> None:
        self.pickled, self.heartbeat = source, heartbeat
        self.driver: Driver | None = None
        self.players: dict[tuple[bytes, bool], Player] = {}

    def survey(self) -> Survey:
        return survey.survey(self._source(), self.heartbeat)

    def play(self, setup: bytes, vector: np.ndarray, seeds: Seeds, limit: int) -> Played:
        return self._player(setup, recording=False).play(vector, seeds, limit)

    def record(self, setup: bytes, vector: np.ndarray, seeds: Seeds, limit: int) -> "Recording":
        return self._player(setup, recording=True).record(vector, seeds, limit)

    def film(self, seed: int, actions: np.ndarray, steps: Sequence[int]) -> list[np.ndarray]:
        if sys.platform == "linux" and not (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")):
            os.environ.setdefault("MUJOCO_GL", "egl")
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
        os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
        return self._driver(rendering=True).film(seed, actions, steps)

    def _source(self) -> Source:
        self.heartbeat[PHASE] = MAKING  # unpickling imports the user's modules
        return pickle.loads(self.pickled)

    def _driver(self, rendering: bool = False) -> Driver:
        if self.driver is None:
            with warnings.catch_warnings(action="ignore"):  # the survey has shown them, once
                self.driver = Driver(self._source(), self.heartbeat, rendering=rendering)
        return self.driver

    def _player(self, setup: bytes, recording: bool) -> "Player":
        if (setup, recording) not in self.players:
            playing = _import_playing()
            if len(self.players) >= KEPT:
                del self.players[next(iter(self.players))]
            self.players[setup, recording] = playing.Player(self._driver(), pickle.loads(setup), recording)
            gc.freeze()  # or the collector would walk all of JAX, again and again, for the simulator's garbage
        return self.players[setup, recording]


def _import_playing() -> Any:
    """JAX on one core and in this thread, which is the one that many simulators insist on."""
    jax = importlib.import_module("jax")
    with contextlib.suppress(RuntimeError):  # it has started already
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", 1)
        jax.config.update("jax_cpu_enable_async_dispatch", False)
    jax.config.update("jax_enable_compilation_cache", False)  # a program that calls Python cannot be kept
    return importlib.import_module("neuroevo.problems.simulators.playing")


def _failure(error: BaseException) -> Failure:
    if isinstance(error, UsageError):
        return Failure(True, error.args[0])  # the process that started it words the advice
    report = traceback.TracebackException.from_exception(error)
    theirs = [frame for frame in report.stack if not frame.filename.startswith(PACKAGE)]
    report.stack = traceback.StackSummary.from_list(theirs or report.stack)
    return Failure(False, "".join(report.format()).rstrip())


def main(lifeline_descriptor: int, *descriptors: int) -> None:
    """Splits into the worker and its guard. The worker could not clean up after itself: it may be stuck or dead."""
    lifeline = Connection(lifeline_descriptor)
    if sys.platform == "linux":  # orphans below this process become its children, so that none can slip away
        ctypes.CDLL(None).prctl(SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    if worker := os.fork():
        for descriptor in descriptors:
            os.close(descriptor)
        _guard(worker, lifeline)
    lifeline.close()
    _serve(*descriptors)


def _guard(worker: int, lifeline: Connection) -> None:
    """Once the worker or the run has ended, however that happens, kills all that the simulator has started.

    It sends the run the worker's process id, and later its exit status.
    """
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)

    psutil = importlib.import_module("psutil")

    def kill_descendants() -> None:
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                process.kill()

    def watch_the_run() -> None:
        lifeline.poll(None)  # the run sends nothing, so this returns when its end closes
        kill_descendants()

    threading.Thread(target=watch_the_run, daemon=True).start()
    with contextlib.suppress(ConnectionError):
        lifeline.send(worker)
        while (ended := os.wait())[0] != worker:
            continue
        lifeline.send(os.waitstatus_to_exitcode(ended[1]))
    with contextlib.suppress(ChildProcessError):  # none is left
        while True:
            kill_descendants()
            os.wait()
    os.killpg(0, signal.SIGKILL)  # this process too. On macOS, orphans are found only by their process group


def _serve(connection_descriptor: int, heartbeat_descriptor: int, stack_descriptor: int) -> NoReturn:
    for descriptor in (connection_descriptor, heartbeat_descriptor, stack_descriptor):
        os.set_inheritable(descriptor, False)
    faulthandler.enable(stack_descriptor, all_threads=False)
    faulthandler.register(signal.SIGQUIT, stack_descriptor, all_threads=False)
    connection = Connection(connection_descriptor)
    service = Service(connection.recv_bytes(), messages.heartbeat(heartbeat_descriptor))
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            method, arguments = connection.recv()
            try:
                answer = getattr(service, method)(*arguments)
            except BaseException as error:
                answer = _failure(error)
            service.heartbeat[PHASE] = OURS
            sys.stdout.flush()
            connection.send_bytes(pickle.dumps(answer, pickle.HIGHEST_PROTOCOL))
    if service.driver is not None:
        service.driver.close()
    sys.stdout.flush()
    os._exit(0)  # a thread of the simulator's might never end
