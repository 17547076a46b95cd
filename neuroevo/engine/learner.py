"""What the run loop drives: a way of learning, compiled for one experiment."""

import functools
from collections.abc import Sequence

import jax
import numpy as np

from neuroevo.base import devices
from neuroevo.cluster import collectives
from neuroevo.engine import breeding, firing, for_archive
from neuroevo.engine.descent import GradientDescent
from neuroevo.engine.evaluators import Evaluator, KeyWords
from neuroevo.engine.evolution import Evolution
from neuroevo.engine.experiment import Experiment, require_memory
from neuroevo.engine.generation import Diagnostics, Generation, Progress
from neuroevo.engine.programs import Program
from neuroevo.engine.readout import ReadoutFit
from neuroevo.engine.scoring import stream
from neuroevo.model.policy import Policy
from neuroevo.search.descent import Descent
from neuroevo.search.strategy import Strategy

LearnerState = Progress  # a checkpoint stores each of its arrays under its path, so the paths must not change

# The way of learning for each kind of strategy. The first that fits is taken.
WAYS: dict[type[Strategy], type[Generation]] = {Descent: GradientDescent, Strategy: Evolution}


def generation_of(experiment: Experiment, over: Sequence[jax.Device] | None = None) -> Generation:
    options = experiment.options
    way = next(way for kind, way in WAYS.items() if isinstance(experiment.strategy, kind))
    return way(
        experiment.task,
        experiment.network,
        for_archive.searching(experiment.strategy, options),
        backend=options.backend,
        devices=over,
        spike_cost=options.spike_cost,
        firing_target=options.firing_target,
        strict_firing=options.strict_firing,
        goals=options.goals,
        chunk=options.chunk,
        start=experiment.start,
        prunable=options.prune_until is not None,
        faults=options.faults,
    )


class Learner:
    """Making one traces, and so checks, the user's functions. Every process calls its methods, in the same order.

    Attributes:
        state_shapes: a state with a `ShapeDtypeStruct` for each array.
        parameters: how many numbers it learns.
        population: how many networks a generation evaluates.
        counts_spikes: whether the task tells it the firing rate.
        fit: gives a policy a fitted readout, if the run does that.
        breeds: whether `init` breeds the last layer's neurons.
    """

    def __init__(self, experiment: Experiment, evaluator: Evaluator) -> None:
        options = experiment.options
        self.experiment, self.evaluator = experiment, evaluator
        self.generation = generation = generation_of(experiment, evaluator.generation_devices())
        self._data = functools.cache(lambda: devices.replicate(generation.training_data, generation.mesh))
        self._start = Program(generation.start, generation.mesh, quickly=evaluator.quickly)
        self._centre = Program(generation.centre, generation.mesh, quickly=evaluator.quickly)
        self._run = evaluator.generations(generation, self._data, has_level=options.curriculum is not None)
        self.fit = (
            ReadoutFit(experiment.task, experiment.network, evaluator.backend, options.faults)
            if options.fit_readout
            else None
        )
        self.breeds = options.fit_readout and experiment.start is None and breeding.is_possible(generation.coding)
        layers = len(experiment.network.hidden)
        self._no_shifts = None if options.firing_target is None else np.zeros(layers, np.float32)
        self._data_shapes = jax.eval_shape(lambda data: data, generation.training_data)

        self.state_shapes: LearnerState = self._start.trace(stream(0, 0), self._no_shifts)[0]
        self._start.compile(stream(0, 0), self._no_shifts)  # on another core, while this one traces
        self.counts_spikes = self._run.trace(self.state_shapes).steps is not None
        self._centre.trace(self.state_shapes, self._data_shapes)
        self.parameters, self.population = generation.coding.size, generation.population(self.state_shapes)

    def start_compiling(self) -> None:
        """Begins the slow preparation, in the background."""
        self._centre.compile(self.state_shapes, self._data_shapes)
        self._run.compile(self.state_shapes)

    def check_memory(self) -> None:
        """Waits for the compiler, and refuses what cannot fit."""
        require_memory(devices.planned_bytes(self._run.compile(self.state_shapes).result()))

    def init(self, seed: int) -> LearnerState:
        """The first state. Trial generations find the scale of the inputs, and biases that suit the firing target.

        Where the readout is fitted, the last layer's neurons are then bred.
        """
        state, trial_key = self._start(stream(seed, 0), self._no_shifts)
        if self.experiment.start is not None:
            return state
        seen, target = self._trial(trial_key, state)[0].inputs, self.experiment.options.firing_target

        def started(shifts: np.ndarray | None, *given: breeding.Neurons) -> LearnerState:
            return self._start(stream(seed, 0), shifts, *given)[0]._replace(inputs=seen)

        def rates_with(shifts: np.ndarray) -> list[float]:
            metrics = self._trial(trial_key, started(shifts))[1][0].metrics
            return [metrics[f"layer{i}/firing_rate"] for i in range(len(shifts))]

        shifts, fit, coding = self._no_shifts, self.fit, self.generation.coding
        if target is not None and self.counts_spikes:
            shifts = firing.starting_shifts(rates_with, self.experiment.network, target)
        if fit is None or not self.breeds:
            return started(shifts)
        fresh = self.policy(started(shifts))
        # Hosts may round differently, and all must start from one network.
        neurons = collectives.first(
            lambda: {name: x.tolist() for name, x in breeding.bred(fresh, fit, coding, target, seed).items()}
        )
        return started(shifts, {name: np.array(x, np.float32) for name, x in neurons.items()})

    def advance(
        self, state: LearnerState, seed: int, generations: range, levels: Sequence[float] | None = None
    ) -> tuple[LearnerState, list[Diagnostics]]:
        """Runs the first of these generations, and as many more as it can take together. `levels` is a curriculum's.

        A generation that diverges comes alone, so that the state before it can be saved.
        """
        keys = [stream(seed, number) for number in generations]
        after, found = self._run(state, keys, levels)
        sound = next((i for i, diagnostics in enumerate(found) if diagnostics.diverged), len(found))
        if sound == len(found) or len(found) == 1:
            return after, found
        return self._run(state, keys[: max(sound, 1)], levels)

    def policy(self, state: LearnerState) -> Policy:
        """The network that it would offer now."""
        return self.generation.policy(self._centre(state, self._data()))

    def restore(self, state: LearnerState) -> LearnerState:
        """A state from the NumPy arrays of a checkpoint."""
        return devices.replicate(state, self.generation.mesh)

    def _trial(self, key: KeyWords, state: LearnerState) -> tuple[LearnerState, list[Diagnostics]]:
        return self._run(state, [np.asarray(key)], None if self.experiment.options.curriculum is None else [0.0])
