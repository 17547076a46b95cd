"""A network's episode inside a worker: one compiled loop, which calls the simulator at each step.

Calling a compiled step from a Python loop would cost more than most simulators' own step.
"""

import functools
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.buffer_callback import buffer_callback
from jax.flatten_util import ravel_pytree

from neuroevo.kernels import layer
from neuroevo.model import net as nets
from neuroevo.model.faults import Faulty, draw_faults
from neuroevo.model.inputs import EncoderState
from neuroevo.model.net import NetState
from neuroevo.problems.simulators import networks
from neuroevo.problems.simulators.driver import Driver
from neuroevo.problems.simulators.messages import OURS, PHASE, Played, Seeds
from neuroevo.problems.simulators.networks import Form, Setup, Tree

HostCall = Callable[[Array, Array], Tree]  # as `kernels.events.host.Call`
TRIAL_STEPS = 16


class Recording(NamedTuple):
    spikes: tuple[np.ndarray, ...]  # for each layer, [T * ticks, N]
    voltage: tuple[np.ndarray, ...]
    observations: np.ndarray  # [T, size]
    actions: np.ndarray  # [T, size]
    rewards: np.ndarray


class Carry(NamedTuple):
    """A net's state, and the driver's `latest`."""

    layers: tuple[layer.State, ...]
    encoder: EncoderState
    counters: Array
    latest: Array


class Player:
    """Plays networks of one architecture on one simulator. Only a `recording` player can `record`.

    Many simulators must stay in the thread that made them. XLA keeps to the caller's thread only while it has little to
    do side by side, so the net comes ready built, gets any faults in a program of their own, and is loaded in one go.
    Where XLA strays even so, steps are relayed.
    """

    def __init__(self, driver: Driver, setup: Setup, recording: bool) -> None:
        self.driver, self.setup, self.recording = driver, setup, recording
        layers = tuple(jax.ShapeDtypeStruct((setup.network.ticks, size), np.float32) for size in setup.network.hidden)
        self._traces = Form.of((layers, layers))
        self._sent = np.zeros(driver.actions.size + (self._traces.size if recording else 0), np.float32)
        self._action = self._sent[: driver.actions.size]
        self._rows: list[tuple[np.ndarray, np.ndarray, float]] = []
        self._step = self._step_and_record if recording else functools.partial(driver.step_from, self._action)
        self._on_call = self._step
        self._call = _host_call(setup.backend, lambda: self._on_call(), self._sent, driver.latest)

        start = functools.partial(networks.start, setup)
        sent = Form.of(jax.eval_shape(start, setup.weights.shapes()))

        def drawn(vector: Array, key: Array) -> networks.Start:
            start = sent.tree(vector)
            return start._replace(net=draw_faults(start.net, jax.random.wrap_key_data(key)))

        self._shapes = jax.eval_shape(drawn, np.zeros(sent.size, np.float32), np.zeros(2, np.uint32))
        self._draw = (
            jax.jit(lambda *given: networks.pack(drawn(*given))) if isinstance(self._shapes.net, Faulty) else None
        )
        floats = Form.of(jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, np.float32), self._shapes))
        self._vector = np.zeros(floats.size, np.float32)
        loaded = floats.tree(self._vector), driver.latest  # views, which see what is written later
        self._load = _host_call(setup.backend, lambda: None, np.zeros(2, np.float32), loaded)
        space = setup.decoding.observation_space
        self._origin = None if space is None else space.origins
        self._program = jax.jit(self._episode)
        self._is_relayed = self._strays()

    def play(self, vector: np.ndarray, seeds: Seeds, limit: int) -> Played:
        """`vector` is from `networks.vector`."""
        driver = self.driver
        self._vector[:] = vector if self._draw is None else self._draw(vector, seeds[1:])
        driver.origin = self._origin
        driver.reset(int(seeds[0]), limit)
        found = self._relayed(seeds) if self._is_relayed else self._run(seeds, self._step)
        driver.heartbeat[PHASE] = OURS
        if driver.error is not None:
            raise driver.error
        return Played(np.nan if found[-1] else driver.reward, driver.metrics(), not driver.ended, found[:-1])

    def record(self, vector: np.ndarray, seeds: Seeds, limit: int) -> Recording:
        self._rows.clear()
        self.play(vector, seeds, limit)
        observations, sent, rewards = (np.array(column, np.float32) for column in zip(*self._rows, strict=True))
        actions, traces = np.split(sent, [self.driver.actions.size], axis=1)
        spikes, voltage = jax.tree.map(lambda x: x.reshape(-1, x.shape[-1]), self._traces.tree(traces))
        return Recording(spikes, voltage, observations, actions, rewards)

    def _run(self, seeds: Seeds, on_call: Callable[[], None]) -> np.ndarray:
        self._on_call = on_call
        return np.asarray(self._program(seeds[1:]))

    def _strays(self) -> bool:
        """Whether XLA calls from another thread, in a short episode without the simulator. This also compiles."""
        threads = []

        def note() -> None:
            threads.append(threading.get_ident())
            self.driver.latest[-1] = len(threads) < TRIAL_STEPS

        self.driver.latest[-1] = 1
        self._run(np.zeros(3, np.uint32), note)
        return set(threads) != {threading.get_ident()}

    def _relayed(self, seeds: Seeds) -> np.ndarray:
        """The program runs in another thread, and asks this one for each step."""
        asked, done = SimpleQueue[bool](), SimpleQueue[None]()

        def ask() -> None:
            asked.put(True)
            done.get()

        with ThreadPoolExecutor(1) as other:
            activity = other.submit(self._run, seeds, ask)
            activity.add_done_callback(lambda _: asked.put(False))
            while asked.get():
                done.put(self._step())
            return activity.result()

    def _step_and_record(self) -> None:
        observation = self.driver.observation.copy()
        self.driver.step_from(self._action)
        self._rows.append((observation, self._sent.copy(), self.driver.last_reward))

    def _episode(self, key: Array) -> Array:
        """One vector: the net's activity, and then how many of its plastic matrices are spoilt."""
        unread = key.astype(jnp.float32)  # so that the call is no constant
        start, latest = self._load(unread, unread)
        net, layers, counters = jax.tree.map(lambda x, like: x.astype(like.dtype), start, self._shapes)
        decoding, rest = self.setup.decoding, net.reset(jax.random.wrap_key_data(key))
        unravel = ravel_pytree(networks.counters(rest))[1]

        def state_of(carry: Carry) -> NetState:
            return unravel(carry.counters)._replace(layers=carry.layers, encoder=carry.encoder)

        def step(carry: Carry) -> Carry:
            x = decoding.flatten(self.driver.observations.unpack(carry.latest[:-1]))
            state, output = nets.advance(net, state_of(carry), x[None], None, self.recording)
            action = decoding.act(output.readout[0], exact=self.recording and nets.is_exact(net))
            sent = networks.pack((action, output.spikes, output.voltage))
            counters = ravel_pytree(networks.counters(state))[0]
            return Carry(state.layers, state.encoder, counters, self._call(sent, carry.latest))

        last = jax.lax.while_loop(
            lambda carry: carry.latest[-1] > 0, step, Carry(layers, rest.encoder, counters, latest)
        )
        return networks.pack((state_of(last).activity, sum(layer.spoilt(last.layers))))


def _host_call(backend: str, function: Callable[[], None], sent: np.ndarray, answer: Tree) -> HostCall:
    if backend == "events":
        from neuroevo.kernels.events import ffi

        return ffi.HostCall(function, sent, answer)

    def call(_: object, result: Any, argument: Any, after: Any) -> None:  # where generated code cannot run
        sent[:] = np.asarray(argument)
        function()
        jax.tree.map(lambda target, source: np.copyto(np.asarray(target), source), result, answer)

    return buffer_callback(call, answer)
