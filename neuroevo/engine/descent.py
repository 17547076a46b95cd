"""A generation of gradient descent: one update, from the gradients of a few batches."""

import functools
import warnings

import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters.partial_eval import dce_jaxpr

from neuroevo.base import devices
from neuroevo.base.errors import UsageError
from neuroevo.engine import firing
from neuroevo.engine.generation import Diagnostics, Generation, Progress, Results
from neuroevo.engine.summary import summarise
from neuroevo.kernels import cell, surrogate
from neuroevo.model import net
from neuroevo.model.actions import Discrete
from neuroevo.model.network import layers
from neuroevo.problems.task import Data, judge
from neuroevo.search.descent import Descent, Steering, norm
from neuroevo.search.strategy import Genome, tunable

# The firing penalty is `weight * (rate / target - FREE)^2`. Its weight rises until the rate is at the target.
FREE = 0.9
FIRST_WEIGHT = 0.1  # as a share of the fitness's size
RISE, FALL = 0.2, 0.02  # the most by which the weight's logarithm moves in an update
PRESSURES = (-5.0, 25.0)  # the range of that logarithm, from the first weight's
GENTLEST_PRESSURE = -2.0  # its limit under a target that is not strict
# The readout's gradient passes through no loop of neurons. A hidden one that is this much longer has exploded there.
EXPLODED = 100.0
STEEPER, GENTLER, STEEPEST = 0.1, 0.002, 4.0  # the same, for the logarithm of the factor on the slope
EVOLVE_INSTEAD = "Evolve it instead, as with --strategy open_es."


class GradientDescent(Generation):
    members = "batch", "batches"
    strategy: Descent

    def advance(
        self, key: Array, progress: Progress, data: Data, level: Array | None = None
    ) -> tuple[Progress, Diagnostics]:
        task_key = jax.random.split(jax.random.wrap_key_data(key), 3)[1]  # the one that evolution gives the task
        self._require_smooth_neurons()
        self._require_gradient(task_key, progress, data, level)
        shared, batches = (task_key, progress, data, level), jnp.arange(self.strategy.batches, dtype=jnp.int32)
        results, gradients = devices.spread(self._differentiate, shared, batches, self.mesh, self.chunk)
        results, gradients = self.gathered(results), jax.lax.with_sharding_constraint(gradients, self.everywhere)
        search = self.strategy.update(progress.search, gradients, self._steered(progress, results, gradients))
        after, diagnostics = self.conclude(progress, search, results, *summarise(results.scores))
        metrics = diagnostics.metrics | {"slope": self._slope(progress)}
        return after, diagnostics._replace(metrics=metrics, tied=jnp.bool_(False))  # batches are not compared

    def population(self, progress: Progress) -> int:
        return self.strategy.batches

    def _differentiate(
        self, shared: tuple[Array, Progress, Data, Array | None], batch: Array
    ) -> tuple[Results, Genome]:
        key, progress, data, level = shared

        def objective(genome: Genome) -> tuple[Array, Results]:
            candidate = self._net(genome, progress, level, self.backend)
            results = self.results_of(judge(self.task, candidate, jax.random.fold_in(key, batch), data))
            excess = jnp.maximum(self._rate_over_target(results) - FREE, 0)
            size = 1 + jnp.abs(jax.lax.stop_gradient(results.values[0]))
            weight = FIRST_WEIGHT * size * jnp.exp(progress.search.steering.pressure)
            return results.values[0] - weight * excess**2, results

        gradient, results = jax.grad(objective, has_aux=True)(progress.search.mean)
        # A score that is not finite can have a finite gradient, which means nothing.
        return results, jax.tree.map(lambda x: jnp.where(jnp.isfinite(results.values[0]), x, jnp.nan), gradient)

    def _steered(self, progress: Progress, results: Results, gradients: Genome) -> Steering:
        """The next update's weight of the firing penalty, and slope of the surrogate."""
        pressure, steepening = progress.search.steering
        pressure += jnp.clip(jnp.nan_to_num(jnp.nanmean(self._rate_over_target(results)) - 1), -FALL, RISE)
        steepening += jnp.where(jax.vmap(self._exploded)(gradients).any(), STEEPER, -GENTLER)
        most = PRESSURES[1] if self.strict_firing else GENTLEST_PRESSURE
        return Steering(jnp.clip(pressure, PRESSURES[0], most), jnp.clip(steepening, 0, STEEPEST))

    def _exploded(self, gradient: Genome) -> Array:
        readout = {name: x for name, x in gradient.items() if self.coding.genes[name].layer is None}
        if not readout:
            return jnp.bool_(False)
        return (norm(readout) > 0) & ~(norm(gradient) <= EXPLODED * norm(readout))  # and so true of a NaN

    def _slope(self, progress: Progress) -> Array:
        slope = tunable(self.strategy.slope)
        return slope + (1 + slope) * jnp.expm1(progress.search.steering.steepening)  # a slope of zero can rise too

    def _net(self, genome: Genome, progress: Progress, level: Array | None, backend: str) -> net.Net:
        """The net of this genome, with the strategy's surrogate."""
        plain = self.net(self.weights(genome, progress), level, backend)
        return net.for_training(plain, self._slope(progress), self.strategy.truncation)

    def _rate_over_target(self, results: Results) -> Array:
        """The firing rate as a multiple of its target, or zero where there is none."""
        if self.firing_target is None or "firing_rate" not in results.metrics:
            return jnp.zeros(results.values.shape[:-1], jnp.float32)
        return firing.spiking_rate(self.network, results.columns) / tunable(self.firing_target)

    def _require_smooth_neurons(self) -> None:
        """A layer's spikes must pass a gradient if anything in it or before it learns."""
        learning = [row.layer for row in map(self.coding.genes.__getitem__, self.coding.evolving)]
        first = min((index for index in learning if index is not None), default=len(self.network.hidden))
        for index, layer in list(enumerate(layers(self.network)))[first:]:
            if not surrogate.passes_gradient(cell.trace(layer.neuron, self.network.dt)):
                raise UsageError(
                    f"the output of layer {index}'s neuron has no gradient. Write its spike as "
                    "ne.spike(v - threshold) in place of a comparison, or use --strategy open_es."
                )

    def _require_gradient(self, key: Array, progress: Progress, data: Data, level: Array | None) -> None:
        """Refuses a task through which no gradient flows. It looks at the traced code, and runs nothing."""

        def fitness(genome: Genome) -> Array:
            return judge(self.task, self._net(genome, progress, level, "xla"), key, data).score

        def gradient(seed: Array) -> Genome:
            return jax.vjp(fitness, progress.search.mean)[1](seed)[0]

        try:
            closed, shapes = jax.make_jaxpr(gradient, return_shape=True)(jnp.float32(1))
        except (ValueError, TypeError, NotImplementedError) as error:
            jax.eval_shape(fitness, progress.search.mean)  # a mistake in the task itself is reported as such
            reason = " ".join(str(error).split()).partition(". ")[0][:200].rstrip(".")
            raise UsageError(f"JAX can take no gradient of this task: {reason}. {EVOLVE_INSTEAD}") from error

        def depends_on_fitness(name: str) -> bool:
            return dce_jaxpr(closed.jaxpr, [other == name for other in shapes])[1][0]

        self._judge_reach([name for name in shapes if not depends_on_fitness(name)])

    def _judge_reach(self, unreached: list[str]) -> None:
        if len(unreached) == len(self.coding.evolving):
            raise UsageError(f"this task gives no gradient: {self._why_no_gradient()}. {EVOLVE_INSTEAD}")
        if unreached:
            names = ", ".join(unreached)
            _warn(f"no gradient reaches {names}, so the first values stay. Evolution can learn them, as with --init.")

    def _why_no_gradient(self) -> str:
        actions = self.task.decoding.actions
        if isinstance(actions, Discrete):
            return "its actions are discrete, and a choice has no derivative"
        if actions is not None:
            return "its reward is no differentiable function of the actions, as when it counts steps or successes"
        return "its fitness is no differentiable function of the net's output, as when it counts errors"


@functools.cache
def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=1)
