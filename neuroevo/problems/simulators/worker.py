"""The program of a worker process. `pool.py` starts it, with a connection, a pulse and a file for its last words."""

import contextlib
import faulthandler
import gc
import importlib
import os
import pickle
import signal
import sys
import traceback
import warnings
from collections.abc import Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from neuroevo.base.errors import UsageError
from neuroevo.problems.simulators import game, messages
from neuroevo.problems.simulators.messages import MAKING, OURS, PHASE, Failure, Played, Seeds, Source, Survey

if TYPE_CHECKING:
    from neuroevo.problems.simulators.playing import Player, Recording

SHOW_STACK = signal.SIGQUIT
KEPT = 4  # compiled networks
PACKAGE = str(Path(__file__).parents[2]) + os.sep


class Service:
    """What a run can ask for. A source or a setup comes pickled, so that one that is known costs nothing."""

    def __init__(self, source: bytes, pulse: memoryview) -> None:
        self.pickled, self.pulse = source, pulse
        self.game: game.Game | None = None
        self.players: dict[tuple[bytes, bool], Player] = {}

    def survey(self) -> Survey:
        return game.survey(self._source(), self.pulse)

    def play(self, setup: bytes, vector: np.ndarray, seeds: Seeds, limit: int) -> Played:
        return self._player(setup, recording=False).play(vector, seeds, limit)

    def record(self, setup: bytes, vector: np.ndarray, seeds: Seeds, limit: int) -> "Recording":
        return self._player(setup, recording=True).record(vector, seeds, limit)

    def film(self, seed: int, actions: np.ndarray, steps: Sequence[int]) -> list[np.ndarray]:
        if sys.platform == "linux" and not (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")):
            os.environ.setdefault("MUJOCO_GL", "egl")
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
        os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
        return self._game(rendering=True).film(seed, actions, steps)

    def _source(self) -> Source:
        self.pulse[PHASE] = MAKING  # unpickling imports the user's modules
        return pickle.loads(self.pickled)

    def _game(self, rendering: bool = False) -> game.Game:
        if self.game is None:
            with warnings.catch_warnings(action="ignore"):  # the survey has shown them, once
                self.game = game.Game(self._source(), self.pulse, rendering=rendering)
        return self.game

    def _player(self, setup: bytes, recording: bool) -> "Player":
        if (setup, recording) not in self.players:
            playing = _import_playing()
            if len(self.players) >= KEPT:
                del self.players[next(iter(self.players))]
            self.players[setup, recording] = playing.Player(self._game(), pickle.loads(setup), recording)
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
        return Failure(True, str(error))
    report = traceback.TracebackException.from_exception(error)
    theirs = [frame for frame in report.stack if not frame.filename.startswith(PACKAGE)]
    report.stack = traceback.StackSummary.from_list(theirs or report.stack)
    return Failure(False, "".join(report.format()).rstrip())


def main(connection_descriptor: int, pulse_descriptor: int, stack_descriptor: int) -> None:
    for descriptor in (connection_descriptor, pulse_descriptor, stack_descriptor):
        os.set_inheritable(descriptor, False)
    faulthandler.enable(stack_descriptor, all_threads=False)
    faulthandler.register(SHOW_STACK, stack_descriptor, all_threads=False)
    connection = Connection(connection_descriptor)
    service = Service(connection.recv_bytes(), messages.pulse(pulse_descriptor))
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            method, arguments = connection.recv()
            try:
                answer = getattr(service, method)(*arguments)
            except BaseException as error:
                answer = _failure(error)
            service.pulse[PHASE] = OURS
            sys.stdout.flush()
            connection.send_bytes(pickle.dumps(answer, pickle.HIGHEST_PROTOCOL))
    if service.game is not None:
        service.game.close()
    sys.stdout.flush()
    os._exit(0)  # a thread of the simulator's might never end
