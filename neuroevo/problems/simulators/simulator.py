"""A simulator as a run sees it: networks go in, and episodes come out."""

import functools
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from neuroevo.base.errors import UsageError, require, warn
from neuroevo.model import backends, parameters
from neuroevo.model.net import Activity, build
from neuroevo.model.network import Network
from neuroevo.model.spaces import Space, Value
from neuroevo.problems.simulators import networks
from neuroevo.problems.simulators.messages import MOST_METRICS, Played, Request, Seeds
from neuroevo.problems.simulators.networks import Form, Setup, Weights
from neuroevo.problems.simulators.pool import Pool
from neuroevo.problems.simulators.survey import Survey

FRAMES = 80  # of a recorded episode


class Episodes(NamedTuple):
    """Every array has a row for each episode."""

    rewards: np.ndarray
    metrics: dict[str, np.ndarray]
    activity: Activity


@dataclass(eq=False)
class Simulator:
    """Plays episodes in worker processes.

    Attributes:
        workers: inside `with workers:` they stay alive between calls.
        survey: what the simulator is like.
        steps: the longest episode.
        episodes: those of each candidate in each generation.
        limit_is_a_guess: whether neither the user nor the simulator has stated `steps`.
    """

    workers: Pool
    survey: Survey
    steps: int
    episodes: int
    limit_is_a_guess: bool

    def play(self, setup: Setup, episodes: Iterable[tuple[np.ndarray, Seeds]]) -> list[Played]:
        """An episode for each net and seeds. Its course follows from those alone, whichever worker plays it."""
        sent = _pickled_once(setup)
        played = self.workers.map(Request("play", (sent, vector, seeds, self.steps)) for vector, seeds in episodes)
        if self.limit_is_a_guess and any(episode.cut for episode in played):
            self.limit_is_a_guess = False
            warn(
                f"an episode was cut off after {self.steps:,} steps, as the simulator states no limit. "
                "Set one with --task.steps."
            )
        return played

    def sample(self, setup: Setup, weights: Weights, key: np.ndarray, episodes: int) -> Episodes:
        """One network on the first `episodes` of a key, which is uint32[2]."""
        vector = _vector(setup, weights)
        form = activity_form(setup.network, len(weights[1]), self.survey.actions.outputs)
        wanted = ((vector, seeds(key, index)) for index in range(episodes))
        played = self.play(setup, wanted)
        activity = form.tree(np.array([episode.activity for episode in played]))
        return Episodes(np.array([episode.reward for episode in played]), metrics_of(played), activity)

    def rollout(self, setup: Setup, weights: Weights, key: np.ndarray) -> tuple:
        """The first episode of a key, as the fields of an `Episode`."""
        own = seeds(key, 0)
        request = Request("record", (_pickled_once(setup), _vector(setup, weights), own, self.steps))
        spikes, voltage, observations, actions, rewards = self.workers.map([request])[0]
        film, length = Film(self, own, actions), rewards.size
        states = np.array([Moment(film, step) for step in range(length)], object)
        if (space := setup.decoding.observation_space) is not None and space.origins is not None:
            observations = observations + space.origins
        seen, done = _unpacked(self.survey.observations, observations), _unpacked(self.survey.actions, actions)
        return length, spikes, voltage, states, seen, done, rewards

    def backend(self, name: str, network: Network) -> str:
        """The workers' back end. They run on CPUs, whatever this process has."""
        if str(name).startswith("pallas"):
            raise UsageError("a simulator's networks run beside it on the CPU. Use --backend auto, events or xla.")
        if jax.default_backend() != "cpu" and name in ("auto", "events"):
            return "xla" if name == "auto" and backends.is_ordered(network) else "events"
        return backends.choose(name, network)

    def film(self, seeds: Seeds, actions: np.ndarray, steps: Sequence[int]) -> list[np.ndarray]:
        """In a worker of its own, since drawing is slow and may crash on a machine without a screen."""
        pool = Pool(self.workers.source, self.workers.directory, 1, self.workers.timeout)
        return pool.map([Request("film", (int(seeds[0]), actions, steps))])[0]


class Film:
    """The frames of a recorded episode. They are drawn when the first one is wanted."""

    def __init__(self, simulator: Simulator, seeds: Seeds, actions: np.ndarray) -> None:
        self._draw = functools.partial(simulator.film, seeds, actions)
        self.choose(np.unique(np.linspace(0, len(actions) - 1, FRAMES).round().astype(int)).tolist())

    def choose(self, steps: Sequence[int]) -> None:
        """Sets which steps are drawn."""
        self._steps = np.array(steps)
        self._frames = functools.cache(lambda: self._draw(list(steps)))

    def frame(self, step: int) -> np.ndarray:
        """The nearest one that was drawn."""
        frames = self._frames()
        return frames[min(int(np.abs(self._steps - step).argmin()), len(frames) - 1)]


@dataclass(frozen=True)
class Moment:
    """Stands for the simulator's state before a step. The task's `render` takes it."""

    film: Film
    step: int


def seeds(key: np.ndarray, index: int) -> Seeds:
    """For one of the episodes of a key, which is uint32[2]."""
    drawn = np.random.SeedSequence([*map(int, key), index]).generate_state(3)
    drawn[0] >>= 1  # some simulators take a signed 32-bit seed
    return drawn


def metrics_of(played: Sequence[Played]) -> dict[str, np.ndarray]:
    """For each episode. It is NaN where one had no such number."""
    names = sorted({name for episode in played for name in episode.metrics}, key=lambda x: (x != "episode_length", x))
    kept = names[: 1 + 2 * MOST_METRICS]  # the length, and for each number its sum and its last value
    return {name: np.array([episode.metrics.get(name, np.nan) for episode in played]) for name in kept}


@functools.lru_cache(maxsize=8)
def activity_form(network: Network, inputs: int, outputs: int) -> Form:
    """Of one episode."""
    rows = parameters.table(network, inputs, outputs)
    params = {name: jax.ShapeDtypeStruct(row.shape, np.float32) for name, row in rows.items()}
    vector = np.zeros(inputs, np.float32)
    return Form.of(jax.eval_shape(lambda x: build(network, x, vector, vector, backend="xla").reset().activity, params))


def _unpacked(space: Space, rows: np.ndarray) -> Value:
    """Members of the space, with a leading axis on every leaf, from `[T, size]`."""
    return space.cut(rows, lambda leaf: leaf.size, lambda leaf, x: x.reshape(-1, *leaf.shape).astype(leaf.dtype))


def _vector(setup: Setup, weights: Weights) -> np.ndarray:
    return np.asarray(jax.jit(networks.vector, static_argnums=0)(setup, weights))


@functools.lru_cache(maxsize=8)
def _pickled_once(setup: Setup) -> bytes:
    """A worker knows a setup by these bytes, and pickling it again might give others."""
    return pickled(setup, "network")


def pickled(value: object, what: str) -> bytes:
    """With the code of all that a worker could not import: a script's, a notebook's, or that of a task's own file."""
    cloudpickle = require("cloudpickle", "gymnasium")
    for name in [name for name in sys.modules if name.startswith("neuroevo_plugin_")]:
        cloudpickle.register_pickle_by_value(sys.modules[name])
    try:
        return cloudpickle.dumps(value)
    except Exception as error:
        raise UsageError(
            f"the {what} cannot be sent to a worker process ({error}). Pass a function that makes it, or file.py:make."
        ) from None
