"""`ne.evolution`: pure functions for a loop of the user's own."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from neuroevo.base import devices
from neuroevo.base.errors import UsageError
from neuroevo.engine.generation import Diagnostics, Generation, Progress
from neuroevo.engine.learner import generation_of
from neuroevo.engine.resolution import resolve
from neuroevo.model.network import Network
from neuroevo.model.policy import Policy
from neuroevo.problems.levels import FULL
from neuroevo.problems.task import Data, Task, has_levels, require_levels
from neuroevo.search.strategy import Strategy


class State(NamedTuple):
    progress: Progress
    data: Data  # the training split travels here, so that no jit around `step` can bake it in


class OwnLoop:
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
    mismatch: float = 0.0,
    dead: float = 0.0,
) -> OwnLoop:
    """Pure `init(key) -> state` and `step(key, state) -> (state, info)`, as a pair that also has `policy(state)`."""
    given = {"task": task, "network": network, "strategy": strategy, "backend": backend, "spike_cost": spike_cost}
    given |= {"mismatch": mismatch, "dead": dead, "firing_target": None, "curriculum": None, "fit_readout": False}
    return OwnLoop(generation_of(resolve(given, trying=None)))
