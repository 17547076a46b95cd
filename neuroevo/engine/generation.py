"""One generation as pure functions: ask, evaluate on every device, tell."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.sharding import NamedSharding, PartitionSpec
from jax.stages import Lowered

from neuroevo.base import devices as hardware
from neuroevo.base.errors import UsageError
from neuroevo.engine import firing
from neuroevo.engine.learner import Diagnostics
from neuroevo.engine.summary import Summary, summarise
from neuroevo.model import inputs, net
from neuroevo.model.genome import Coding, Frame
from neuroevo.model.net import build
from neuroevo.model.network import Network
from neuroevo.model.parameters import Params, Role
from neuroevo.model.policy import Policy
from neuroevo.problems import levels
from neuroevo.problems.task import Data, Outcome, Task, judge, same_structure
from neuroevo.search.strategy import Population, SearchState, Strategy, tunable

SATURATED = 0.9  # spikes a tick
OBSERVERS = 16  # members of the population whose inputs count towards the running statistics

Found = TypeVar("Found")


class Progress(NamedTuple):
    """All that changes in a run. The fields' names are keys in checkpoints."""

    search: SearchState
    frame: Frame
    inputs: inputs.Moments


class Weights(NamedTuple):
    """A network's parameters, and the normalisation of its inputs."""

    params: Params
    shift: Array
    scale: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Results:
    """Of one candidate, or with a leading axis of all. Two arrays, so that devices exchange no more than two."""

    values: Array  # the score, then the metrics
    inputs: Array | None  # the moments, flattened
    metrics: tuple[str, ...] = field(metadata={"static": True})


class Generation:
    """The pure functions of an evolution: `start`, `advance` and `centre`. Their keys are uint32[2].

    Where a simulator evaluates the candidates, `ask`, `results_of`, `in_order` and `tell` are called one by one.
    """

    def __init__(
        self,
        task: Task,
        network: Network,
        strategy: Strategy,
        *,
        backend: str,
        devices: Sequence[jax.Device] | None = None,
        spike_cost: float = 0.0,
        firing_target: float | None = None,
        chunk: int | None = None,
        start: Policy | None = None,
        prunable: bool = False,
    ) -> None:
        self.task, self.network, self.strategy, self.backend = task, network, strategy, backend
        self.spike_cost, self.firing_target = spike_cost, firing_target
        self.chunk, self.starting_policy, self.prunable = chunk, start, prunable
        self.coding = Coding(network, task.inputs, task.outputs)
        self.mesh = hardware.mesh(hardware.available() if devices is None else devices)
        self.everywhere = NamedSharding(self.mesh, PartitionSpec())
        self.training_data = None if task.data is None else task.data["train"]

    def start(self, key: Array, shifts: Array | None = None) -> tuple[Progress, Array]:
        """A search that has seen no inputs yet, and the key for a trial generation that gathers their statistics.

        `shifts` has a number for each hidden layer, which is added to the genes of its biases.
        """
        start_key, trial_key = jax.random.split(jax.random.wrap_key_data(key))
        network_key, search_key = jax.random.split(start_key)
        params = self.coding.fresh(network_key) if self.starting_policy is None else self.starting_policy.params
        if shifts is not None:
            biases = [row for row in self.coding.genes.values() if row.role is Role.BIAS and row.layer is not None]
            params = {**params, **{row.name: params[row.name] + row.scale * shifts[row.layer] for row in biases}}
        genome, frame = self.coding.encode(params, prunable=self.prunable)
        search = jax.tree.map(_strongly_typed, self.strategy.init(search_key, genome))
        return Progress(search, frame, inputs.no_moments(self.task.inputs)), jax.random.key_data(trial_key)

    def advance(
        self, key: Array, progress: Progress, data: Data, level: Array | None = None
    ) -> tuple[Progress, Diagnostics]:
        """One generation. The training split and a curriculum's level are arguments, so that no jit bakes them in."""
        ask_key, task_key, tell_key = jax.random.split(jax.random.wrap_key_data(key), 3)
        population, progress = self.ask(ask_key, progress)
        results = self._evaluate(task_key, progress, population, data, level)
        return self.tell(tell_key, progress, population, results)

    def centre(self, progress: Progress, data: Data) -> Weights:
        """The centre of the search, with the task's calibration folded into its readout."""
        params = self.coding.decode(self.strategy.mean(progress.search), progress.frame)
        weights, calibrate = Weights(params, *self._normalisation(progress)), self.task.calibrate
        if calibrate is None:
            return weights

        def calibrated(weights: Weights, data: Data) -> Any:
            return calibrate(build(self.network, *weights, backend=self.backend), data)

        factor, offset = hardware.alike(calibrated, self.mesh)(weights, data)
        readout = {name: factor * params[name] for name in ("readout.weight", "readout.bias", "readout.offset")}
        readout["readout.offset"] += offset
        return weights._replace(params=params | readout)

    def policy(self, centre: Weights) -> Policy:
        params, shift, scale = jax.device_get(centre)
        return Policy(self.network, params, shift=shift, scale=scale, decoding=self.task.decoding)

    def population(self, progress: Progress) -> int:
        """How many candidates a generation has. `progress` may hold shapes alone."""
        members = jax.eval_shape(lambda progress: self.ask(jax.random.key(0), progress)[0], progress)
        return jax.tree.leaves(members)[0].shape[0] * (2 if self.strategy.mirrored else 1)

    def lower(self) -> Lowered:
        """`advance`, lowered for its devices with nothing allocated. They may be devices that are only described."""
        key = np.zeros(2, np.uint32)
        shapes = jax.eval_shape(lambda key, data: (key, self.start(key)[0], data), key, self.training_data)
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=self.everywhere), shapes)
        return jax.jit(self.advance, out_shardings=self.everywhere).lower(*shapes)

    def candidates(self, function: Callable[[Weights], Found], progress: Progress, member: Population) -> Found:
        """`function` of the network that one member stands for. A mirrored pair gives a leading axis: plus, minus."""
        strategy = self.strategy
        shift, scale = self._normalisation(progress)

        def candidate(*sign: Array) -> Found:
            genome = strategy.decode(progress.search, member, *sign) if strategy.decode else member
            params = self.coding.decode(genome, progress.frame)
            if self.starting_policy is None:  # it is zero, and adding it would cost a pass over every readout
                del params["readout.offset"]
            return function(Weights(params, shift, scale))

        # Under this vmap, whatever does not depend on the sign is computed once for the pair.
        return jax.vmap(candidate)(jnp.array([1, -1], jnp.float32)) if strategy.mirrored else candidate()

    def _normalisation(self, progress: Progress) -> tuple[Array, Array]:
        if self.starting_policy is not None:  # its weights were made for its own normalisation
            return jnp.asarray(self.starting_policy.shift), jnp.asarray(self.starting_policy.scale)
        return inputs.normalisation(progress.inputs, self.network.input_scale)

    def ask(self, key: Array, progress: Progress) -> tuple[Population, Progress]:
        population, search = self.strategy.ask(key, progress.search)
        sizes = {jnp.shape(leaf)[:1] for leaf in jax.tree.leaves(population)}
        if len(sizes) != 1 or () in sizes:
            raise UsageError("a strategy's ask must return (population, state), with one leading axis on every leaf.")
        return population, progress._replace(search=search)

    def _evaluate(
        self, key: Array, progress: Progress, population: Population, data: Data, level: Array | None = None
    ) -> Results:
        def evaluate_member(shared: tuple[Array, Progress, Data, Array | None], member: Population) -> Results:
            key, progress, data, level = shared

            def measure(weights: Weights) -> Results:
                return self._measure(levels.at(build(self.network, *weights, backend=self.backend), level), key, data)

            return self.candidates(measure, progress, member)

        results = hardware.spread(evaluate_member, (key, progress, data, level), population, self.mesh, self.chunk)
        return self.in_order(results)

    def in_order(self, results: Results) -> Results:
        """From a row for each member to a row for each candidate, as `tell` takes them."""
        results = replace(results, inputs=None if results.inputs is None else results.inputs[:OBSERVERS])
        # Every device gets all results, so that what follows is the same on any number of them.
        results = jax.lax.with_sharding_constraint(results, self.everywhere)
        if self.strategy.mirrored:  # all plus candidates, then all minus candidates
            results = jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(-1, *x.shape[2:]), results)
        return results

    def _measure(self, candidate: net.Net, key: Array, data: Data) -> Results:
        return self.results_of(judge(self.task, candidate, key, data))

    def results_of(self, outcome: Outcome) -> Results:
        score, own, activity = outcome
        metrics = {f"task/{name}": value for name, value in own.items()}
        if activity is None:
            if self.spike_cost:
                raise UsageError("a spike cost needs the firing rate. Return `activity` among the task's metrics.")
            return Results(jnp.stack([score, *metrics.values()]), None, tuple(metrics))
        metrics |= _firing_metrics(activity, self.network.ticks)
        seen = inputs.pool(activity.inputs)
        seen = seen._replace(samples=jnp.where(jnp.isfinite(score), seen.samples, 0.0))
        values = jnp.stack([score - tunable(self.spike_cost) * metrics["firing_rate"], *metrics.values()])
        return Results(values, ravel_pytree(seen)[0], tuple(metrics))

    def tell(
        self, key: Array, progress: Progress, population: Population, results: Results
    ) -> tuple[Progress, Diagnostics]:
        finite = jnp.isfinite(results.values[:, 0])
        scores = jnp.where(finite, results.values[:, 0], jnp.nan)
        each = dict(zip(results.metrics, results.values[:, 1:].T, strict=True))
        if self.firing_target is not None and "firing_rate" in each:
            rates = firing.spiking_rate(self.network, each)
            summary, of_rates = summarise(scores, rates)
            fitness = scores - firing.penalty(rates, self.firing_target, summary, of_rates)
        else:
            fitness, (summary,) = scores, summarise(scores)
        with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
            search = self.strategy.tell(key, progress.search, population, _failures_last(fitness, summary))
        search = jax.tree.map(_strongly_typed, search)

        metrics = dict(zip(results.metrics, jnp.nanmean(results.values[:, 1:], axis=0), strict=True))
        steps = metrics.pop("steps", None)
        metrics |= {
            "fitness_mean": summary.mean,
            "fitness_max": summary.highest,
            "fitness_std": summary.std,
            "non_finite": finite.size - summary.known.astype(jnp.int32),
        }
        metrics |= self.strategy.metrics(search) if self.strategy.metrics else {}
        diagnostics = Diagnostics(
            metrics,
            evaluations=jnp.int32(finite.size),
            steps=steps,
            tied=summary.lowest == summary.highest,
            diverged=_diverged(progress.search, search, self.strategy.mean(search)),
        )
        return Progress(search, progress.frame, _with_inputs(progress.inputs, results.inputs)), diagnostics


def _firing_metrics(activity: net.Activity, ticks_a_step: int) -> dict[str, Array]:
    steps = activity.steps.sum()
    ticks = jnp.maximum(steps, 1) * ticks_a_step
    rates = [counts.reshape(-1, counts.shape[-1]).sum(0) / ticks for counts in activity.counts]
    metrics = {"firing_rate": jnp.concatenate(rates).mean(), "steps": steps}
    for i, rate in enumerate(rates):
        shares = {"firing_rate": rate, "silent": rate == 0, "saturated": rate > SATURATED}
        metrics |= {f"layer{i}/{name}": share.mean(dtype=jnp.float32) for name, share in shares.items()}
    return metrics


def _failures_last(fitness: Array, scores: Summary) -> Array:
    """Replaces what is not finite by a value a little below the worst. One NaN would ruin most strategies."""
    finite = jnp.isfinite(fitness)
    low = jnp.where(finite, fitness, scores.highest).min()
    worst = jnp.nan_to_num(low - 0.01 * (scores.highest - low) - 1e-6 * jnp.abs(low) - 1e-30)
    return jnp.where(finite, fitness, worst)


def _with_inputs(moments: inputs.Moments, flattened: Array | None) -> inputs.Moments:
    """The running statistics with those of some candidates added, unless that overflows."""
    if flattened is None:
        return moments
    unflatten = ravel_pytree(moments)[1]
    merged = inputs.merge(moments, inputs.pool(jax.vmap(unflatten)(flattened)))
    sound = jnp.isfinite(merged.squares).all()
    return jax.tree.map(lambda new, old: jnp.where(sound, new, old), merged, moments)


def _strongly_typed(x: Any) -> Array:
    """A weakly typed leaf would turn strong in the first step, and cost a second compilation."""
    x = jnp.asarray(x)
    return x.astype(x.dtype) if jax.typeof(x).weak_type else x


def _diverged(before: SearchState, after: SearchState, centre: Params) -> Array:
    """A centre that is not finite, or a new NaN anywhere. Some states hold NaN or infinity from the start."""
    if not same_structure(before, after):
        raise UsageError("a strategy's tell must return a state of the same structure as its init does.")
    signs = [~jnp.isfinite(x) for x in jax.tree.leaves(centre)]
    for old, new in zip(jax.tree.leaves(before), jax.tree.leaves(after), strict=True):
        if jnp.issubdtype(new.dtype, jnp.floating):
            signs.append(jnp.isnan(new) & ~jnp.isnan(old))
    return jnp.concatenate([x.ravel() for x in signs]).sum(dtype=jnp.float32) > 0  # one kernel, and not one a leaf
