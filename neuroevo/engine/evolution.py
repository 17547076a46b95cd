"""Evolution in its two uses: as a learner for the run loop, and as pure functions for a loop of the user's own."""

import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from neuroevo.base import devices
from neuroevo.base.errors import UsageError
from neuroevo.engine import firing, programs
from neuroevo.engine.descent import Update
from neuroevo.engine.experiment import Experiment, require_memory
from neuroevo.engine.generation import Generation, Progress
from neuroevo.engine.learner import Diagnostics, KeyWords, Learner
from neuroevo.engine.programs import Program, kernels_do_the_work
from neuroevo.engine.resolution import resolve
from neuroevo.model.network import Network
from neuroevo.model.policy import Policy
from neuroevo.problems.levels import FULL
from neuroevo.problems.task import Data, Task, has_levels, require_levels
from neuroevo.search.descent import Descent
from neuroevo.search.strategy import Strategy

if TYPE_CHECKING:
    from neuroevo.engine.simulating import Advance


def _generation(experiment: Experiment) -> Generation:
    options = experiment.options
    kind = Update if isinstance(experiment.strategy, Descent) else Generation
    return kind(
        experiment.task,
        experiment.network,
        experiment.strategy,
        backend=options.backend,
        devices=None if experiment.task.simulator is None else devices.local()[:1],
        spike_cost=options.spike_cost,
        firing_target=options.firing_target,
        chunk=options.chunk,
        start=experiment.start,
        prunable=options.prune_until is not None,
    )


class _Advance(Program):
    """A generation as one program. Tracing it gives stacked diagnostics, and calling it gives Python numbers."""

    def __init__(self, generation: Generation, quickly: bool) -> None:
        def advance(*arguments: Any) -> tuple[Progress, programs.Stacked]:
            progress, diagnostics = generation.advance(*arguments)
            return progress, programs.stack(diagnostics)

        super().__init__(advance, generation.mesh, quickly=quickly)

    def __call__(self, *arguments: Any) -> tuple[Progress, Diagnostics]:
        progress, diagnostics = super().__call__(*arguments)
        return progress, programs.numbers(diagnostics)


def _advance(generation: Generation, quickly: bool) -> "_Advance | Advance":
    if generation.task.simulator is None:
        return _Advance(generation, quickly)
    from neuroevo.engine.simulating import Advance

    return Advance(generation)


def learner(experiment: Experiment) -> Learner:
    """Evolution with each generation as one compiled program. Making it traces, and so checks, the user's functions."""
    generation = _generation(experiment)
    quickly = kernels_do_the_work(experiment.task, experiment.network, experiment.options.backend)
    start, centre = (Program(each, generation.mesh, quickly=quickly) for each in (generation.start, generation.centre))
    advance = _advance(generation, quickly)
    any_key = np.zeros(2, np.uint32)
    data_shapes = jax.eval_shape(lambda data: data, generation.training_data)
    network, target = experiment.network, experiment.options.firing_target
    no_shifts = None if target is None else np.zeros(len(network.hidden), np.float32)
    first_level = None if experiment.options.curriculum is None else np.float32(0)
    state_shapes, _ = start.trace(any_key, no_shifts)
    _, diagnostics = advance.trace(any_key, state_shapes, data_shapes, first_level)
    centre.trace(state_shapes, data_shapes)
    counts_spikes = programs.outline(diagnostics).steps is not None

    @functools.cache
    def data() -> Data:
        return devices.replicate(generation.training_data, generation.mesh)

    def start_compiling() -> None:
        start.compile(any_key, no_shifts)
        advance.compile(any_key, state_shapes, data_shapes, first_level)
        centre.compile(state_shapes, data_shapes)

    def check_memory() -> None:
        require_memory(devices.planned_bytes(advance.compile(any_key, state_shapes, data_shapes, first_level).result()))

    def step(key: KeyWords, state: Progress, level: ArrayLike | None) -> tuple[Progress, Diagnostics]:
        return advance(key, state, data(), None if level is None else np.asarray(level, np.float32))

    def init(key: KeyWords) -> Progress:
        state, trial_key = start(key, no_shifts)
        if experiment.start is not None:
            return state
        seen = step(trial_key, state, first_level)[0].inputs  # a trial is thrown away, but for what it measures

        def shifted(shifts: np.ndarray) -> Progress:
            return start(key, shifts)[0]._replace(inputs=seen)

        def rates_with(shifts: np.ndarray) -> list[float]:
            metrics = step(trial_key, shifted(shifts), first_level)[1].metrics
            return [metrics[f"layer{i}/firing_rate"] for i in range(len(shifts))]

        if target is None or not counts_spikes:
            return state._replace(inputs=seen)
        return shifted(firing.starting_shifts(rates_with, network, target))

    return Learner(
        start_compiling=start_compiling,
        check_memory=check_memory,
        init=init,
        step=step,
        policy=lambda state: generation.policy(centre(state, data())),
        restore=lambda state: devices.replicate(state, generation.mesh),
        state_shapes=state_shapes,
        parameters=generation.coding.size,
        population=generation.population(state_shapes),
        counts_spikes=counts_spikes,
    )


class State(NamedTuple):
    progress: Progress
    data: Data  # the training split travels here, so that no jit around `step` can bake it in


class Evolution:
    """What `ne.evolution` returns. It unpacks as `init, step`."""

    def __init__(self, generation: Generation) -> None:
        def advance(key: Array, *rest: Any) -> tuple[Progress, Diagnostics]:
            return generation.advance(_words(key), *rest)

        self._generation = generation
        self._start, self._advance, self._centre = (
            jax.jit(function, out_shardings=generation.everywhere)
            for function in (generation.start, advance, generation.centre)
        )

    def __iter__(self) -> Iterator[Callable[..., Any]]:
        return iter((self.init, self.step))

    def init(self, key: Array) -> State:
        """A fresh search. One generation runs and is thrown away but for its input statistics."""
        progress, _ = self._start(_words(key))
        trial_key = jax.random.split(key)[1]  # the same, but placed as `step` gets keys: it compiles once
        data = devices.replicate(self._generation.training_data, self._generation.mesh)
        tried, _ = self._advance(trial_key, progress, data, self._level(None))
        return State(progress._replace(inputs=tried.inputs), data)

    def step(self, key: Array, state: State, *, level: ArrayLike | None = None) -> tuple[State, dict[str, Array]]:
        """One generation, and its metrics as scalars. `level` is a curriculum's, and by default the full one."""
        if not isinstance(state, State):
            raise UsageError("step takes the key first, then the state that init gave: step(key, state).")
        progress, diagnostics = self._advance(key, *state, self._level(level))
        flags = {name: x for name, x in diagnostics._asdict().items() if name != "metrics" and x is not None}
        return State(progress, state.data), flags | diagnostics.metrics

    def policy(self, state: State) -> Policy:
        """The centre of the search."""
        return self._generation.policy(self._centre(*state))

    def _level(self, level: ArrayLike | None) -> Array | None:
        if level is None:
            return jnp.float32(FULL) if has_levels(self._generation.task) else None
        require_levels(self._generation.task)
        return jnp.asarray(level, jnp.float32)


def _words(key: Array) -> Array:
    return jax.random.key_data(key) if jnp.issubdtype(key.dtype, jax.dtypes.prng_key) else key


def evolution(
    task: Task,
    network: Network | None = None,
    strategy: Strategy | str | None = None,
    *,
    backend: str = "auto",
    spike_cost: float = 0.0,
) -> Evolution:
    """Pure `init(key) -> state` and `step(key, state) -> (state, info)`, as a pair that also has `policy(state)`."""
    given = {"task": task, "network": network, "strategy": strategy, "backend": backend, "spike_cost": spike_cost}
    return Evolution(_generation(resolve(given, {"firing_target": None, "curriculum": None})))
