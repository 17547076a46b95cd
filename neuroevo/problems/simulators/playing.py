"""A network's episode inside a worker: one compiled loop, which calls the simulator at each step.

Calling a compiled step from a Python loop would cost more than most simulators' own step.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.buffer_callback import buffer_callback
from jax.flatten_util import ravel_pytree

from neuroevo.model import net as nets
from neuroevo.model import space_coding
from neuroevo.model.decoding import Decoding
from neuroevo.model.net import NetState, Output
from neuroevo.model.network import Network
from neuroevo.model.parameters import Params
from neuroevo.problems.simulators.game import Game
from neuroevo.problems.simulators.messages import OURS, PHASE, Played

Weights = tuple[Params, np.ndarray, np.ndarray]  # parameters, shift and scale
Seeds = np.ndarray  # uint32[3]: the simulator's seed, and the words of the key for the net's encoder
Traces = tuple[tuple[Array, ...], tuple[Array, ...]]  # each layer's spikes, and its voltage


class Setup(NamedTuple):
    """All that is compiled in."""

    network: Network
    backend: str
    decoding: Decoding


class Recording(NamedTuple):
    """Each has a row for each step, or for each tick."""

    spikes: tuple[np.ndarray, ...]
    voltage: tuple[np.ndarray, ...]
    observations: np.ndarray  # packed
    actions: np.ndarray  # packed
    rewards: np.ndarray


class Player:
    """Plays networks of one architecture on one simulator."""

    def __init__(self, game: Game, setup: Setup) -> None:
        self.game, self.setup = game, setup
        self._loop = jax.jit(self._episode, static_argnames="record")
        self._seed = self._limit = 0
        self._error: BaseException | None = None
        self._ended = False
        self._steps: list[Any] = []

    def play(self, weights: Weights, seeds: Seeds, limit: int) -> Played:
        activity = self._run(weights, seeds, limit, record=False)
        return Played(self.game.reward, self.game.metrics(), not self._ended, activity)

    def record(self, weights: Weights, seeds: Seeds, limit: int) -> Recording:
        self._run(weights, seeds, limit, record=True)
        steps, self._steps = self._steps, []
        return jax.tree.map(lambda *rows: np.concatenate(rows), *steps)

    def _run(self, weights: Weights, seeds: Seeds, limit: int, record: bool) -> np.ndarray:
        self._seed, self._limit, self._error, self._ended = int(seeds[0]), limit, None, False
        activity = np.asarray(self._loop(weights, seeds, record=record))
        self.game.pulse[PHASE] = OURS
        if self._error is not None:
            raise self._error
        return activity

    def _episode(self, weights: Weights, seeds: Array, record: bool) -> Array:
        """The loop carries what the simulator last said: its observation, and then 1 if the episode goes on."""
        network, backend, decoding = self.setup
        net, space = nets.build(network, *weights, backend=backend), self.game.observations

        def simulator(function: Callable[..., None], *arguments: Any) -> Array:
            said = jax.ShapeDtypeStruct((space.size + 1,), jnp.float32)
            return buffer_callback(function, said, has_side_effect=True)(*arguments)

        def step(carry: tuple[NetState, Array]) -> tuple[NetState, Array]:
            state, said = carry
            x = decoding.flatten(space_coding.unpack(space, said[:-1]))
            state, output = nets.advance(net, state, x[None], None, record)
            action = space_coding.pack(decoding.act(output.readout[0]))
            return state, simulator(self._step_and_record, action, _traces(output)) if record else simulator(
                self._step, action
            )

        start = net.reset(jax.random.wrap_key_data(seeds[1:])), simulator(self._reset, seeds)
        state, _ = jax.lax.while_loop(lambda carry: carry[1][-1] > 0, step, start)
        return ravel_pytree(state.activity)[0].astype(jnp.float32)

    # XLA calls these three. An exception that passed through it would lose its traceback, so it ends the episode.

    def _reset(self, _: object, said: Any, seeds: Any) -> None:
        said = np.asarray(said)
        try:
            self.game.reset(self._seed)
            said[:-1], said[-1] = self.game.observation, 1
        except BaseException as error:
            self._error, said[-1] = error, 0

    def _step(self, _: object, said: Any, action: Any) -> None:
        game, said = self.game, np.asarray(said)
        try:
            self._ended = game.step(game.to_action(np.asarray(action)))
            said[:-1], said[-1] = game.observation, not self._ended and game.length < self._limit
        except BaseException as error:
            self._error, said[-1] = error, 0

    def _step_and_record(self, context: object, said: Any, action: Any, traces: Traces) -> None:
        observation = self.game.observation.copy()
        self._step(context, said, action)
        if self._error is None:
            spikes, voltage = jax.tree.map(np.array, traces)
            rows = observation[None], np.array(action)[None], np.float32([self.game.last_reward])
            self._steps.append(Recording(spikes, voltage, *rows))


def _traces(output: Output) -> Traces:
    assert output.spikes is not None and output.voltage is not None
    return output.spikes, output.voltage
