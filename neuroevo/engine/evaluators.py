"""The two ways in which networks are run on a task: inside compiled programs, or by a simulator's worker processes.

`for_task` chooses between them, and nothing else needs to know which one a task has.
"""

import abc
import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.stages import Compiled
from jax.typing import ArrayLike

from neuroevo.base import devices
from neuroevo.base.errors import UsageError, unknown
from neuroevo.cluster import collectives
from neuroevo.engine import figures, programs
from neuroevo.engine.evolution import Evolution
from neuroevo.engine.generation import Diagnostics, Generation, Progress, Weights
from neuroevo.engine.programs import Program
from neuroevo.model import backends, costs, parameters
from neuroevo.model.costs import Tally
from neuroevo.model.decoding import Decoding
from neuroevo.model.faults import NO_FAULTS, Faults, build, draw_faults
from neuroevo.model.net import Net
from neuroevo.model.network import Network
from neuroevo.problems import levels
from neuroevo.problems.simulators import networks
from neuroevo.problems.simulators import simulator as simulators
from neuroevo.problems.simulators.messages import Played
from neuroevo.problems.simulators.networks import Form, Setup
from neuroevo.problems.task import Data, Episode, Outcome, Task, data_set, has_levels, judge
from neuroevo.search.goals import COSTS, SCORE, Goals
from neuroevo.search.strategy import Population

KeyWords = np.ndarray  # a random key as uint32[2]
# A policy as a program's argument: params, shift, scale, any level, and its decoding if that is not the task's.
Operands = tuple[Mapping[str, ArrayLike], ArrayLike, ArrayLike, ArrayLike | None, *tuple[Decoding, ...]]

MOST_GENERATIONS = 50  # in one dispatch
KEYS_A_CALL = 128  # fixed, so that validation and test share one compiled program
NETWORKS_A_CALL, KEYS_FOR_EACH = 24, 16  # likewise, where many networks are scored
MOST_STEPS, MOST_VALUES = 20_000, 2**26  # of a recording that cannot be cut short
WEIGHTS_AT_ONCE = 2**24  # numbers of candidates' weights that are made for the workers at a time


class Scored(NamedTuple):
    """For each example or key. The examples' tally is summed already."""

    scores: Array | np.ndarray
    metrics: Mapping[str, Array | np.ndarray]
    tally: Tally | None


class Generations(Protocol):
    """Runs the generations of one learner."""

    def trace(self, progress: Progress) -> Diagnostics:
        """Calls the user's functions on shapes alone. The result says only which diagnostics there are."""

    def compile(self, progress: Progress) -> Future[Compiled]:
        """Starts compiling in the background."""

    def __call__(
        self, progress: Progress, keys: Sequence[KeyWords], levels: Sequence[float] | None
    ) -> tuple[Progress, list[Diagnostics]]:
        """A generation for each key and level, or for as many of the first ones as gain from going together."""


class Evaluator(abc.ABC):
    """Runs networks of one architecture on one task.

    Attributes:
        quickly: whether XLA's own code does so little of the work that it needs no thorough optimisation.
        why_no_gradient: the reason why nothing that it runs can be differentiated, if that is so.
    """

    quickly: bool
    why_no_gradient: str | None = None

    def __init__(self, task: Task, network: Network, backend: str, faults: Faults = NO_FAULTS) -> None:
        self.task, self.network, self.backend, self.faults = task, network, backend, faults

    @staticmethod
    @abc.abstractmethod
    def choose_backend(name: str, task: Task, network: Network, trial: backends.Trial | None = None) -> str:
        """`name`, checked, or the back end that `auto` stands for."""

    @abc.abstractmethod
    def generation_devices(self) -> Sequence[jax.Device]:
        """The devices of all processes that share a generation."""

    @abc.abstractmethod
    def generations(self, generation: Generation, data: Callable[[], Data], has_level: bool) -> Generations:
        """`data()` gives the training split, on the generation's devices."""

    @abc.abstractmethod
    def sample(self, operands: Operands, key: KeyWords, split: str, episodes: int) -> tuple[Scored, bool]:
        """One network's scores with their tally summed, and whether they are of examples and not of keys."""

    @abc.abstractmethod
    def record(self, operands: Operands, key: Array, limit: int | None) -> Episode:
        """One episode, of at most `limit` steps if the task can cut it short."""

    @abc.abstractmethod
    def describe(self) -> str | None:
        """How its episodes run, for the opening lines of a run."""

    @staticmethod
    @abc.abstractmethod
    def kept_ready(task: Task) -> contextlib.AbstractContextManager[object]:
        """Inside this, whatever is slow to start stays alive between calls."""

    def means(self, weights: Weights, count: int, key: KeyWords, split: str, episodes: int) -> Scored:
        """Of many networks, of which the first `count` matter: the score and metrics as (mean, standard error)."""

        def one(index: int) -> Scored:
            params, shift, scale = jax.tree.map(lambda x: x[index], weights)
            operands = params, shift, scale, _full_level(self.task)
            scored = self.sample(operands, key, split, episodes)[0]
            if scored.tally is None and self.task.score is not None:
                scored = scored._replace(tally=self.tally_of_fitness(operands, key, split))
            return _averaged(scored, axis=0)

        each = [one(index) for index in range(count)]
        names = {name for scored in each for name in scored.metrics}  # a simulator may leave some out
        each = [x._replace(metrics={name: x.metrics.get(name, np.full(2, np.nan)) for name in names}) for x in each]
        return jax.tree.map(lambda *x: np.array(x, np.float32)[np.arange(len(weights.shift)) % count], *each)

    def check(self, goals: Goals) -> None:  # noqa: B027 (a simulator was tried when its task was made)
        """Shows a mistake in the task's score now, and not after a run. It must have the metrics of `goals`."""

    def start_compiling(self) -> None:  # noqa: B027 (workers compile for themselves)
        """Prepares `sample` in the background."""

    def tally_of_fitness(self, operands: Operands, key: KeyWords, split: str) -> Tally | None:
        """What the net does in the task's fitness, for a score that returns no activity."""
        return None


def _averaged(scored: Scored, axis: int) -> Scored:
    """Over the episodes or examples: each mean and its standard error, on a last axis. A metric's NaNs are left out."""

    def of(values: Any, skipped: Any = False) -> np.ndarray:
        known = np.ma.masked_array(np.atleast_1d(values), skipped, float)
        error = known.std(axis) / np.sqrt(np.maximum(known.count(axis) - 1, 1))
        return np.stack([np.ma.filled(x, np.nan) for x in (known.mean(axis), error)], axis=-1)

    return Scored(of(scored.scores), {name: of(x, np.isnan(x)) for name, x in scored.metrics.items()}, scored.tally)


def _full_level(task: Task) -> np.float32 | None:
    return np.float32(levels.FULL) if has_levels(task) else None


def for_task(task: Task) -> type[Evaluator]:
    return InPrograms if task.simulator is None else ByWorkers


def has_episodes(task: Task) -> bool:
    """Whether its evaluator can `record`."""
    return task.record is not None or task.simulator is not None


class InPrograms(Evaluator):
    """For a task written in JAX. One policy is scored on the devices of this process."""

    def __init__(self, task: Task, network: Network, backend: str, faults: Faults = NO_FAULTS) -> None:
        super().__init__(task, network, backend, faults)
        self.quickly = backend == "events" and not (task.why_stepwise and task.why_stepwise(network, backend))
        self.mesh = devices.mesh(devices.local())
        self.program = Program(self._scores, self.mesh, quickly=self.quickly)
        self.many_program = Program(self._many_scores, self.mesh, quickly=self.quickly)
        self.fitness_program = Program(self._fitness_tally, self.mesh, quickly=self.quickly)
        self.data = functools.cache(lambda split: task.data and devices.replicate(task.data[split], self.mesh))

    @staticmethod
    def choose_backend(name: str, task: Task, network: Network, trial: backends.Trial | None = None) -> str:
        return backends.choose(name, network, trial)

    def generation_devices(self) -> Sequence[jax.Device]:
        return devices.available()

    def generations(self, generation: Generation, data: Callable[[], Data], has_level: bool) -> Generations:
        return _OneProgram(generation, data, has_level, self.quickly)

    def sample(self, operands: Operands, key: KeyWords, split: str, episodes: int) -> tuple[Scored, bool]:
        def part(first: int) -> dict[str, Scored]:
            return jax.device_get(self.program(key, np.int32(first), operands, self.data(split)))

        first = part(0)
        if "examples" in first:
            return first["examples"], True
        parts = [first, *map(part, range(KEYS_A_CALL, episodes, KEYS_A_CALL))]
        scored = jax.tree.map(lambda *x: np.concatenate(x)[:episodes], *parts)["keys"]
        return scored._replace(tally=jax.tree.map(lambda x: x.sum(0, dtype=float), scored.tally)), False

    def means(self, weights: Weights, count: int, key: KeyWords, split: str, episodes: int) -> Scored:
        arguments = weights, _full_level(self.task)
        lacks_spikes = self.task.data is None and self.many_program.trace(key, np.int32(0), *arguments).tally is None
        if self.task.data is not None or (lacks_spikes and self.task.score is not None):
            return super().means(weights, count, key, split, episodes)
        parts = [self.many_program(key, np.int32(first), *arguments) for first in range(0, episodes, KEYS_FOR_EACH)]
        scored = jax.tree.map(lambda *x: np.concatenate(x, axis=1)[:, :episodes], *parts)
        return _averaged(scored._replace(tally=jax.tree.map(lambda x: x.sum(1, dtype=float), scored.tally)), axis=1)

    def tally_of_fitness(self, operands: Operands, key: KeyWords, split: str) -> Tally | None:
        for name in (split, "train"):
            try:
                return jax.device_get(self.fitness_program(key, operands, self.data(name)))
            except (TypeError, ValueError, LookupError, AttributeError, AssertionError):
                continue  # a fitness has to suit the training split alone, and only in a run
        return None

    def record(self, operands: Operands, key: Array, limit: int | None) -> Episode:
        recorder = _recorder(self.task, self.network, self.backend, self.faults, limit)
        arguments = operands, key, *([self.task.data["validation"]] if self.task.data else [])
        if limit is not None:
            shapes = jax.eval_shape(recorder, *arguments)
            count = shapes.spikes[0].shape[0] // self.network.ticks
            if count > MOST_STEPS or sum(x.size for x in jax.tree.leaves(shapes)) > MOST_VALUES:
                raise UsageError(f"an episode of {count:,} steps is too large to record. Give the task fewer steps.")
        length, spikes, voltage, *steps = jax.device_get(recorder(*arguments))
        length = int(length)
        spikes, voltage = jax.tree.map(lambda x: x[: length * self.network.ticks], (spikes, voltage))
        return Episode(length, spikes, voltage, *jax.tree.map(lambda x: x[:length], steps))  # type: ignore[arg-type]

    def describe(self) -> str | None:
        if self.task.why_stepwise is None:
            return None
        reason = self.task.why_stepwise(self.network, self.backend)
        return f"step by step, which is slower: {reason}" if reason else "whole, in one kernel"

    def check(self, goals: Goals) -> None:
        for split in ("validation", "test"):
            for scored in self.program.trace(*self._shapes(split)).values():
                figures.of_metrics(goals, scored.metrics, "score too")

    def start_compiling(self) -> None:
        self.program.compile(*self._shapes("validation"))

    @staticmethod
    def kept_ready(task: Task) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def _shapes(self, split: str) -> tuple[np.ndarray, np.int32, Operands, Data]:
        """The program's arguments, for a policy that has the task's decoding."""
        rows = parameters.table(self.network, self.task.inputs, self.task.outputs)
        params = {name: np.broadcast_to(np.float32(0), row.shape) for name, row in rows.items()}
        vector = np.zeros(self.task.inputs, np.float32)
        operands = params, vector, vector, _full_level(self.task)
        return np.zeros(2, np.uint32), np.int32(0), operands, self.task.data and self.task.data[split]

    def _scores(self, words: Array, first: Array, operands: Operands, data: Data) -> dict[str, Scored]:
        one = functools.partial(self._one, final=True)
        # A user's own score has one device for all its examples, so under faults it needs many keys.
        data_task = data_set(self.task)
        one_device = self.faults and not (data_task and self.task.score is data_task.fields["score"])
        if self.task.data is not None and self.task.score is not None and not one_device:
            whole = devices.alike(one, self.mesh)((operands, data), jax.random.wrap_key_data(words))
            if whole.scores.ndim:  # a score for each example: the split is the sample, and one key is enough
                return {"examples": whole}

        def of_key(fixed: tuple[Operands, Data], key: Array) -> Scored:
            scores, metrics, tally = one(fixed, key)
            if not scores.ndim:
                return Scored(scores, metrics, tally)
            means = {name: x.mean() for name, x in metrics.items() if name not in ("label", "prediction")}
            return Scored(scores.mean(), means, tally)

        return {"keys": devices.spread(of_key, (operands, data), _keys(words, first), self.mesh)}

    def _many_scores(self, words: Array, first: Array, weights: Weights, level: Array | None) -> Scored:
        def of_network(fixed: tuple[Array, Array | None], own: Any) -> Scored:
            keys, level = fixed
            operands = own.params, own.shift, own.scale, level
            return jax.vmap(functools.partial(self._one, (operands, None), final=True))(keys)

        return devices.spread(of_network, (_keys(words, first)[:KEYS_FOR_EACH], level), weights, self.mesh)

    def _one(self, fixed: tuple[Operands, Data], key: Array, *, final: bool) -> Scored:
        operands, data = fixed
        net = _net(self.network, self.backend, self.faults, operands)
        score, metrics, activity = judge(self.task, net, key, data, final=final)
        return Scored(score, metrics, None if activity is None else costs.tally(activity))

    def _fitness_tally(self, words: Array, operands: Operands, data: Data) -> Tally | None:
        one = functools.partial(self._one, final=False)
        tallies = devices.spread(one, (operands, data), _keys(words, 0), self.mesh).tally
        return jax.tree.map(lambda x: x.sum(0), tallies)


def _keys(words: Array, first: Array | int) -> Array:
    key = jax.random.wrap_key_data(words)
    return jax.vmap(functools.partial(jax.random.fold_in, key))(first + np.arange(KEYS_A_CALL))


def _net(network: Network, backend: str, faults: Faults, operands: Operands) -> Net:
    params, shift, scale, level, *decoding = operands
    net = levels.at(build(network, params, shift, scale, backend=backend, faults=faults), level)
    return dataclasses.replace(net, _decoding=decoding[0]) if decoding else net


@functools.lru_cache(maxsize=4)
def _recorder(task: Task, network: Network, backend: str, faults: Faults, limit: int | None) -> jax.stages.Wrapped:
    assert task.record is not None
    function = task.record
    if limit is not None and "limit" in inspect.signature(function).parameters:
        function = functools.partial(function, limit=limit)

    def record(operands: Operands, key: Array, *data: Data) -> Episode:
        net = draw_faults(_net(network, backend, faults, operands), key)
        return levels.call(function, net, key, *data, level=net._level)

    return jax.jit(record)


class _OneProgram:
    """Many generations in one dispatch, so that neither Python nor a read from the devices comes between them."""

    def __init__(self, generation: Generation, data: Callable[[], Data], has_level: bool, quickly: bool) -> None:
        def run(progress: Progress, data: Data, rows: Any, count: Array) -> tuple[Progress, programs.Stacked]:
            def one(progress: Progress, row: tuple[Array, Array | None]) -> tuple[Progress, programs.Stacked]:
                progress, diagnostics = generation.advance(row[0], progress, data, row[1])
                return progress, programs.stack(diagnostics)

            return programs.scan_some(one, progress, rows, count)

        self._program, self._data = Program(run, generation.mesh, quickly=quickly), data
        data_shapes = jax.eval_shape(lambda data: data, generation.training_data)
        self._shapes = data_shapes, *self._rows([np.zeros(2, np.uint32)], [0.0] if has_level else None)

    def trace(self, progress: Progress) -> Diagnostics:
        return programs.outline(self._program.trace(progress, *self._shapes)[1])

    def compile(self, progress: Progress) -> Future[Compiled]:
        return self._program.compile(progress, *self._shapes)

    def __call__(
        self, progress: Progress, keys: Sequence[KeyWords], levels: Sequence[float] | None
    ) -> tuple[Progress, list[Diagnostics]]:
        rows, count = self._rows(keys, levels)
        progress, stacked = self._program(progress, self._data(), rows, count)
        return progress, [programs.numbers(stacked, row) for row in range(count)]

    @staticmethod
    def _rows(keys: Sequence[KeyWords], levels: Sequence[float] | None) -> tuple[Any, np.int32]:
        """Arrays of one length for any number of generations, and how many of their rows count."""
        all_keys = np.resize(np.array(keys), (MOST_GENERATIONS, 2))
        all_levels = None if levels is None else np.resize(np.array(levels, np.float32), MOST_GENERATIONS)
        return (all_keys, all_levels), np.int32(min(len(keys), MOST_GENERATIONS))


class ByWorkers(Evaluator):
    """For a simulator that is no JAX function."""

    quickly = True
    why_no_gradient = "its simulator is no JAX function"

    @staticmethod
    def choose_backend(name: str, task: Task, network: Network, trial: backends.Trial | None = None) -> str:
        return _simulator(task).backend(name, network)

    def generation_devices(self) -> Sequence[jax.Device]:
        """Every host does the same ask and tell, on one device. So no number of cores or hosts enters a sum."""
        return devices.local()[:1]

    def generations(self, generation: Generation, data: Callable[[], Data], has_level: bool) -> Generations:
        assert isinstance(generation, Evolution)
        return _AroundWorkers(generation)

    def sample(self, operands: Operands, key: KeyWords, split: str, episodes: int) -> tuple[Scored, bool]:
        played = _simulator(self.task).sample(*self._unpacked(operands), key, episodes)
        activity = jax.tree.map(lambda x: x.astype(float), played.activity)
        return Scored(played.rewards, played.metrics, costs.tally(activity)), False

    def record(self, operands: Operands, key: Array, limit: int | None) -> Episode:
        simulator, words = _simulator(self.task), np.asarray(jax.random.key_data(key))
        if limit is not None:
            simulator = dataclasses.replace(simulator, steps=min(simulator.steps, limit))
        return Episode(*simulator.rollout(*self._unpacked(operands), words))

    def describe(self) -> str | None:
        steps, workers = _simulator(self.task).steps, _simulator(self.task).workers.size
        return f"of up to {steps:,} step{'s' * (steps > 1)}, in {workers:,} worker{'s' * (workers > 1)}"

    @staticmethod
    def kept_ready(task: Task) -> contextlib.AbstractContextManager[object]:
        return _simulator(task).workers

    def _unpacked(self, operands: Operands) -> tuple[Setup, networks.Weights]:
        """What a worker compiles for a policy, and the policy's parameters, shift and scale."""
        params, shift, scale, _, *own = operands
        weights, decoding = (dict(params), shift, scale), own[0] if own else self.task.decoding
        return Setup(self.network, self.backend, self.faults, decoding, Form.of(weights)), weights


def _simulator(task: Task) -> simulators.Simulator:
    assert task.simulator is not None
    return task.simulator


class _AroundWorkers:
    """One generation at a time: ask and tell are compiled, and between them the workers play the episodes."""

    def __init__(self, generation: Evolution) -> None:
        task, network = generation.task, generation.network
        self._generation, self._simulator = generation, _simulator(task)
        self._setup: Setup | None = None  # tracing `_weights` finds it
        self._activity = simulators.activity_form(network, task.inputs, task.outputs)
        self._metrics = list(figures.metric_names(generation.goals).values())  # those that a strategy is told
        self._signs = 2 if generation.strategy.mirrored else 1
        self._ask, self._decode, self._tell = (
            Program(function, generation.mesh, quickly=True) for function in (self._asked, self._weights, self._told)
        )

    def trace(self, progress: Progress) -> Diagnostics:
        return programs.outline([program.trace(*shapes) for program, shapes in self._stages(progress)][-1][1])

    def compile(self, progress: Progress) -> Future[Compiled]:
        return [program.compile(*shapes) for program, shapes in self._stages(progress)][-1]

    def __call__(
        self, progress: Progress, keys: Sequence[KeyWords], levels: Sequence[float] | None
    ) -> tuple[Progress, list[Diagnostics]]:
        key = keys[0]
        population, progress = self._ask(key, progress)
        shape = self._shape(population)
        played = self._play(key, progress, population)
        with np.errstate(all="ignore"):
            scores = np.reshape([episode.reward for episode in played], shape).mean(-1).astype(np.float32)
            finite = {name: x[np.isfinite(x)] for name, x in simulators.metrics_of(played).items()}
            metrics = {f"task/{name}": float(x.mean()) for name, x in finite.items() if x.size}
        activity = np.array([episode.activity for episode in played], np.float32).reshape(*shape, -1)
        named = {name: _candidates_means(played, name, shape) for name in self._metrics}
        progress, stacked = self._tell(key, progress, population, scores, named, activity)
        diagnostics = programs.numbers(stacked)
        return progress, [diagnostics._replace(metrics=diagnostics.metrics | metrics)]

    def _stages(self, progress: Progress) -> list[tuple[Program, tuple[Any, ...]]]:
        """Each program, with the shapes of its arguments."""
        key = np.zeros(2, np.uint32)
        population, progress = self._ask.trace(key, progress)
        shape = self._shape(population)
        scores = jax.ShapeDtypeStruct(shape[:-1], np.float32)
        activity = jax.ShapeDtypeStruct((*shape, self._activity.size), np.float32)
        return [
            (self._ask, (key, progress)),
            (self._decode, (progress, population, np.int32(0))),
            (self._tell, (key, progress, population, scores, dict.fromkeys(self._metrics, scores), activity)),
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
        return self._generation.ask(_ask_and_tell_keys(key)[0], progress)

    def _weights(self, progress: Progress, population: Population, first: Array) -> Array:
        """Of some members from `first` on, as vectors: `[members, size]`, or `[members, 2, size]` if mirrored."""
        generation, members = self._generation, self._shape(population)[0]
        size = sum(int(np.prod(row.shape)) for row in generation.coding.genes.values())
        count = min(members, generation.chunk or max(1, WEIGHTS_AT_ONCE // (size * self._signs)))
        chosen = jax.tree.map(lambda x: x[jnp.minimum(first + jnp.arange(count), members - 1)], population)

        def vector(weights: Weights) -> Array:
            # With an offset it is like a policy, and a worker compiles one program for both.
            params = {"readout.offset": jnp.zeros(generation.task.outputs, np.float32)} | weights.params
            whole = params, weights.shift, weights.scale
            decoding = generation.task.decoding
            self._setup = Setup(generation.network, generation.backend, generation.faults, decoding, Form.of(whole))
            return networks.vector(self._setup, whole)

        return jax.vmap(lambda member: generation.candidates(vector, progress, member))(chosen)

    def _told(
        self,
        key: Array,
        progress: Progress,
        population: Population,
        scores: Array,
        named: dict[str, Array],
        activity: Array,
    ) -> tuple[Progress, programs.Stacked]:
        generation = self._generation

        def weights_of(member: Population) -> Weights:
            weights = generation.candidates(lambda weights: weights, progress, member)
            return weights if generation.strategy.mirrored else jax.tree.map(lambda x: x[None], weights)

        weights = jax.vmap(weights_of)(population) if generation.goals else None
        results = jax.vmap(jax.vmap(generation.results_of))(
            Outcome(scores, named, self._activity.tree(activity)), weights
        )
        if not generation.strategy.mirrored:
            results = jax.tree.map(lambda x: x[:, 0], results)
        progress, diagnostics = generation.tell(_ask_and_tell_keys(key)[1], progress, population, results)
        return progress, programs.stack(diagnostics)


def _candidates_means(played: Sequence[Played], name: str, shape: tuple[int, int, int]) -> np.ndarray:
    """Of a metric, over each candidate's episodes."""
    known = simulators.metrics_of(played)
    if name not in known:
        raise unknown("objective or descriptor", name, [SCORE, *known, *COSTS])
    return np.ma.masked_invalid(known[name].reshape(shape)).mean(-1).astype(np.float32).filled(np.nan)


def _ask_and_tell_keys(words: Array) -> Array:
    return jax.random.split(jax.random.wrap_key_data(words))
