"""A generation of evolution: ask the strategy for candidates, evaluate them on every device, and tell it."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from neuroevo import kernels
from neuroevo.base import devices
from neuroevo.base.errors import UsageError
from neuroevo.engine import figures, firing
from neuroevo.engine.generation import Diagnostics, Generation, Progress, Results, Weights
from neuroevo.engine.summary import Summary, summarise
from neuroevo.problems.task import Data, data_set, judge
from neuroevo.search.goals import SCORE, Columns
from neuroevo.search.strategy import Population, takes_columns

Found = TypeVar("Found")


class Evolution(Generation):
    """Where workers evaluate the candidates, `ask` and `tell` are called apart, in place of `advance`."""

    members = "candidate", "candidates"

    def advance(
        self, key: Array, progress: Progress, data: Data, level: Array | None = None
    ) -> tuple[Progress, Diagnostics]:
        def evaluate(shared: tuple[Array, Progress, Data, Array | None], member: Population) -> Results:
            key, progress, data, level = shared

            def measure(weights: Weights) -> Results:
                return self.results_of(judge(self.task, self.net(weights, level, self.backend), key, data), weights)

            return self.candidates(measure, progress, member)

        ask_key, task_key, tell_key = jax.random.split(jax.random.wrap_key_data(key), 3)
        population, progress = self.ask(ask_key, progress)
        if map_chunks := kernels.map_chunks(self.backend):
            population = devices.on_every_core(population, self.mesh)
        results = devices.spread(
            evaluate, (task_key, progress, data, level), population, self.mesh, self.chunk, map_chunks
        )
        return self.tell(tell_key, progress, population, results)

    def population(self, progress: Progress) -> int:
        members = jax.eval_shape(lambda progress: self.ask(jax.random.key(0), progress)[0], progress)
        return jax.tree.leaves(members)[0].shape[0] * (2 if self.strategy.mirrored else 1)

    def ask(self, key: Array, progress: Progress) -> tuple[Population, Progress]:
        population, search = self.strategy.ask(key, progress.search)
        sizes = {jnp.shape(leaf)[:1] for leaf in jax.tree.leaves(population)}
        if len(sizes) != 1 or () in sizes:
            raise UsageError("a strategy's ask must return (population, state), with one leading axis on every leaf.")
        return population, progress._replace(search=search)

    def candidates(self, function: Callable[[Weights], Found], progress: Progress, member: Population) -> Found:
        """`function` of the network that one member stands for. A mirrored pair gives a leading axis: plus, minus."""
        strategy = self.strategy

        def candidate(*sign: Array) -> Found:
            genome = strategy.decode(progress.search, member, *sign) if strategy.decode else member
            return function(self.weights(genome, progress))

        # Under this vmap, whatever does not depend on the sign is computed once for the pair.
        return jax.vmap(candidate)(jnp.array([1, -1], jnp.float32)) if strategy.mirrored else candidate()

    def tell(
        self, key: Array, progress: Progress, population: Population, results: Results
    ) -> tuple[Progress, Diagnostics]:
        """`results` has a row for each member, as `candidates` gives it."""
        results = self.gathered(results)
        if self.strategy.mirrored:  # all plus candidates, then all minus candidates
            results = jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(-1, *x.shape[2:]), results)
        if self.firing_target is not None and "firing_rate" in results.metrics:
            rates = firing.spiking_rate(self.network, results.columns)
            summary, of_rates = summarise(results.scores, rates)
            fitness = results.scores - firing.penalty(rates, self.firing_target, summary, of_rates, self.strict_firing)
        else:
            fitness, (summary,) = results.scores, summarise(results.scores)
        with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
            more = {"columns": self._columns(results)} if takes_columns(self.strategy) else {}
            search = self.strategy.tell(key, progress.search, population, _failures_last(fitness, summary), **more)
        return self.conclude(progress, search, results, summary)

    def _columns(self, results: Results) -> Columns:
        measured = results.columns
        own = {name.removeprefix("task/"): x for name, x in measured.items() if name.startswith("task/")}
        found = own | measured | figures.of_metrics(self.goals, own, "fitness") | {SCORE: results.scores}
        data = data_set(self.task)
        if data and data.score in own and SCORE in [axis.name for axis in self.goals.descriptors]:
            found[SCORE] = own[data.score]  # the cells are in the units of the score, and the fitness is a loss
        return Columns(found, self.goals)


def _failures_last(fitness: Array, scores: Summary) -> Array:
    """Replaces what is not finite by a value a little below the worst. One NaN would ruin most strategies."""
    finite = jnp.isfinite(fitness)
    low = jnp.where(finite, fitness, scores.highest).min()
    worst = jnp.nan_to_num(low - 0.01 * (scores.highest - low) - 1e-6 * jnp.abs(low) - 1e-30)
    return jnp.where(finite, fitness, worst)
