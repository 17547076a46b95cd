"""A generation on a simulator: ask and tell are compiled, and between them worker processes play the episodes."""

import functools
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.stages import Compiled

from neuroevo.cluster import collectives
from neuroevo.engine import programs
from neuroevo.engine.generation import Generation, Progress, Weights
from neuroevo.engine.learner import Diagnostics, KeyWords
from neuroevo.engine.programs import Program
from neuroevo.problems.simulators import networks
from neuroevo.problems.simulators import simulator as simulators
from neuroevo.problems.simulators.messages import Played
from neuroevo.problems.simulators.networks import Form, Setup
from neuroevo.problems.task import Outcome
from neuroevo.search.strategy import Population

AT_ONCE = 2**24  # numbers of candidates' weights that exist at a time


class Advance:
    """Stands in for the one program of a JAX task's generation.

    The generation has one device, and every host does the same ask and tell. So neither the number of cores nor that
    of hosts enters a sum, and the result is the same for any.
    """

    def __init__(self, generation: Generation) -> None:
        task, network = generation.task, generation.network
        assert task.simulator is not None
        self._generation, self._simulator = generation, task.simulator
        self._setup: Setup | None = None  # tracing `_weights` finds it
        self._activity = simulators.activity_form(network, task.inputs, task.outputs)
        self._signs = 2 if generation.strategy.mirrored else 1
        self._ask, self._decode, self._tell = (
            Program(function, generation.mesh, quickly=True) for function in (self._asked, self._weights, self._told)
        )

    def trace(self, key: KeyWords, progress: Progress, *_: object) -> tuple[Progress, programs.Stacked]:
        return [program.trace(*shapes) for program, shapes in self._stages(key, progress)][-1]

    def compile(self, key: KeyWords, progress: Progress, *_: object) -> Future[Compiled]:
        return [program.compile(*shapes) for program, shapes in self._stages(key, progress)][-1]

    def __call__(self, key: KeyWords, progress: Progress, *_: object) -> tuple[Progress, Diagnostics]:
        population, progress = self._ask(key, progress)
        shape = self._shape(population)
        played = self._play(key, progress, population)
        with np.errstate(all="ignore"):
            scores = np.reshape([episode.reward for episode in played], shape).mean(-1).astype(np.float32)
            finite = {name: x[np.isfinite(x)] for name, x in simulators.metrics_of(played).items()}
            metrics = {f"task/{name}": float(x.mean()) for name, x in finite.items() if x.size}
        activity = np.array([episode.activity for episode in played], np.float32).reshape(*shape, -1)
        progress, stacked = self._tell(key, progress, population, scores, activity)
        diagnostics = programs.numbers(stacked)
        return progress, diagnostics._replace(metrics=diagnostics.metrics | metrics)

    def _stages(self, key: KeyWords, progress: Progress) -> list[tuple[Program, tuple[Any, ...]]]:
        """Each program, with the shapes of its arguments."""
        population, progress = self._ask.trace(key, progress)
        shape = self._shape(population)
        scores = jax.ShapeDtypeStruct(shape[:-1], np.float32)
        activity = jax.ShapeDtypeStruct((*shape, self._activity.size), np.float32)
        return [
            (self._ask, (key, progress)),
            (self._decode, (progress, population, np.int32(0))),
            (self._tell, (key, progress, population, scores, activity)),
        ]

    def _shape(self, population: Population) -> tuple[int, int, int]:
        """The episodes of a generation, by member, by sign and by seed."""
        return jax.tree.leaves(population)[0].shape[0], self._signs, self._simulator.episodes

    def _play(self, key: KeyWords, progress: Progress, population: Population) -> list[Played]:
        """All episodes in that order. Hosts take turns at them."""
        rank, hosts = jax.process_index(), jax.process_count()
        seeds = [simulators.seeds(key, index) for index in range(self._simulator.episodes)]
        games = ((weights, each) for weights in self._candidates(progress, population) for each in seeds)
        own = (game for index, game in enumerate(games) if index % hosts == rank)
        assert self._setup is not None
        play = functools.partial(self._simulator.play, self._setup, own)
        if hosts == 1:
            return play()
        shares = collectives.everyone(lambda: [x._replace(activity=x.activity.tolist()) for x in play()])
        return [Played(*shares[index % hosts][index // hosts]) for index in range(sum(map(len, shares)))]

    def _candidates(self, progress: Progress, population: Population) -> Iterator[np.ndarray]:
        members, first = self._shape(population)[0], 0
        while first < members:
            vectors = np.asarray(self._decode(progress, population, np.int32(first)))[: members - first]
            yield from vectors.reshape(-1, vectors.shape[-1])
            first += len(vectors)

    def _asked(self, key: Array, progress: Progress) -> tuple[Population, Progress]:
        return self._generation.ask(_keys(key)[0], progress)

    def _weights(self, progress: Progress, population: Population, first: Array) -> Array:
        """Of some members from `first` on, as vectors: `[members, size]`, or `[members, 2, size]` if mirrored."""
        generation, members = self._generation, self._shape(population)[0]
        size = sum(int(np.prod(row.shape)) for row in generation.coding.genes.values())
        count = min(members, generation.chunk or max(1, AT_ONCE // (size * self._signs)))
        chosen = jax.tree.map(lambda x: x[jnp.minimum(first + jnp.arange(count), members - 1)], population)

        def vector(weights: Weights) -> Array:
            # With an offset it is like a policy, and a worker compiles one program for both.
            params = {"readout.offset": jnp.zeros(generation.task.outputs, np.float32)} | weights.params
            whole = params, weights.shift, weights.scale
            self._setup = Setup(generation.network, generation.backend, generation.task.decoding, Form.of(whole))
            return networks.vector(generation.network, generation.backend, whole)

        return jax.vmap(lambda member: generation.candidates(vector, progress, member))(chosen)

    def _told(
        self, key: Array, progress: Progress, population: Population, scores: Array, activity: Array
    ) -> tuple[Progress, programs.Stacked]:
        generation = self._generation
        results = jax.vmap(jax.vmap(generation.results_of))(Outcome(scores, {}, self._activity.tree(activity)))
        if not generation.strategy.mirrored:
            results = jax.tree.map(lambda x: x[:, 0], results)
        progress, diagnostics = generation.tell(_keys(key)[1], progress, population, generation.in_order(results))
        return progress, programs.stack(diagnostics)


def _keys(words: Array) -> Array:
    return jax.random.split(jax.random.wrap_key_data(words))
