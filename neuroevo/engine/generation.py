"""What every way of learning shares: its state, its start, the centre that it offers, and what a generation reports.

`evolution.py` and `descent.py` each add how one generation changes that state.
"""

import abc
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.sharding import NamedSharding, PartitionSpec
from jax.stages import Lowered

from neuroevo.base import devices as hardware
from neuroevo.base.errors import UsageError
from neuroevo.engine import figures
from neuroevo.engine.summary import Summary
from neuroevo.model import costs, inputs
from neuroevo.model.faults import NO_FAULTS, Faults, build
from neuroevo.model.genome import Coding, Frame
from neuroevo.model.net import Activity, Net
from neuroevo.model.network import Network
from neuroevo.model.parameters import Params, Role
from neuroevo.model.policy import Policy
from neuroevo.model.thinning import ThinningCoding
from neuroevo.problems import levels
from neuroevo.problems.task import Data, Outcome, Task, same_structure, seen_on
from neuroevo.search.goals import Goals
from neuroevo.search.strategy import Genome, SearchState, Strategy, tunable

SATURATED = 0.9  # spikes a tick
OBSERVERS = 16  # members of the population whose inputs count towards the running statistics

Scalar = Any  # a JAX array inside a compiled generation, and a Python number after it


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

    @property
    def scores(self) -> Array:
        """With NaN for each that is not finite."""
        return jnp.where(jnp.isfinite(self.values[..., 0]), self.values[..., 0], jnp.nan)

    @property
    def columns(self) -> dict[str, Array]:
        """The metrics by name."""
        return dict(zip(self.metrics, self.values[..., 1:].T, strict=True))


class Diagnostics(NamedTuple):
    """What one generation found.

    Attributes:
        metrics: scalars for the logs. They include "fitness_mean", "fitness_std" and, if known, "firing_rate".
        evaluations: how many networks were evaluated.
        steps: the mean number of input steps that each of them took, or None if the task does not say.
        tied: whether all had the same fitness, so that nothing could be learnt.
        diverged: whether the new state is not finite. Such a state is never saved.
    """

    metrics: dict[str, Scalar]
    evaluations: Scalar
    steps: Scalar | None
    tied: Scalar
    diverged: Scalar


class Generation(abc.ABC):
    """A way of learning, as the pure functions `start`, `advance` and `centre`. Their keys are uint32[2].

    Attributes:
        members: what it calls the things that a generation evaluates, as one and as several.
    """

    members: tuple[str, str]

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
        strict_firing: bool = True,
        goals: Goals = Goals(),  # noqa: B008 (it is immutable)
        chunk: int | None = None,
        start: Policy | None = None,
        prunable: bool = False,
        faults: Faults = NO_FAULTS,
    ) -> None:
        self.task, self.network, self.strategy, self.backend = task, network, strategy, backend
        self.spike_cost, self.firing_target, self.strict_firing = spike_cost, firing_target, strict_firing
        self.chunk, self.starting_policy, self.prunable = chunk, start, prunable
        self.faults, self.goals = faults, goals
        self.coding = (ThinningCoding if figures.counts_synapses(goals) else Coding)(network, task.inputs, task.outputs)
        self.mesh = hardware.mesh(hardware.available() if devices is None else devices)
        self.everywhere = NamedSharding(self.mesh, PartitionSpec())
        self.training_data = None if task.data is None else task.data["train"]

    def start(
        self, key: Array, shifts: Array | None = None, given: dict[str, Array] | None = None
    ) -> tuple[Progress, Array]:
        """A search that has seen no inputs yet, and the key for a trial generation that gathers their statistics.

        `shifts` has a number for each hidden layer, which is added to the genes of its biases. The `given` parameters
        take the place of fresh ones.
        """
        start_key, trial_key = jax.random.split(jax.random.wrap_key_data(key))
        network_key, search_key = jax.random.split(start_key)
        params = self.coding.fresh(network_key) if self.starting_policy is None else self.starting_policy.params
        if shifts is not None:
            biases = [row for row in self.coding.genes.values() if row.role is Role.BIAS and row.layer is not None]
            params = {**params, **{row.name: params[row.name] + row.scale * shifts[row.layer] for row in biases}}
        genome, frame = self.coding.encode({**params, **(given or {})}, prunable=self.prunable)
        search = jax.tree.map(_strongly_typed, self.strategy.init(search_key, genome))
        return Progress(search, frame, inputs.no_moments(self.task.inputs)), jax.random.key_data(trial_key)

    @abc.abstractmethod
    def advance(
        self, key: Array, progress: Progress, data: Data, level: Array | None = None
    ) -> tuple[Progress, Diagnostics]:
        """One generation. The training split and a curriculum's level are arguments, so that no jit bakes them in."""

    @abc.abstractmethod
    def population(self, progress: Progress) -> int:
        """How many networks a generation evaluates. `progress` may hold shapes alone."""

    def centre(self, progress: Progress, data: Data) -> Weights:
        return self.offered(self.strategy.mean(progress.search), progress, data)

    def offered(self, genome: Genome, progress: Progress, data: Data) -> Weights:
        """The network to validate, with the task's calibration folded into its readout."""
        params = self.coding.decode(genome, progress.frame)
        weights, calibrate = Weights(params, *self._normalisation(progress)), self.task.calibrate
        if calibrate is None:
            return weights

        def calibrated(weights: Weights, data: Data) -> Any:
            return calibrate(self.net(weights, None, self.backend), data)

        factor, offset = hardware.alike(calibrated, self.mesh)(weights, data)
        readout = {name: factor * params[name] for name in ("readout.weight", "readout.bias", "readout.offset")}
        readout["readout.offset"] += offset
        return weights._replace(params=params | readout)

    def policy(self, centre: Weights) -> Policy:
        params, shift, scale = jax.device_get(centre)
        return Policy(
            self.network, params, shift=shift, scale=scale, decoding=self.task.decoding, seen=seen_on(self.task)
        )

    def lower(self) -> Lowered:
        """`advance`, lowered for its devices with nothing allocated. They may be devices that are only described."""
        key = np.zeros(2, np.uint32)
        shapes = jax.eval_shape(lambda key, data: (key, self.start(key)[0], data), key, self.training_data)
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=self.everywhere), shapes)
        return jax.jit(self.advance, out_shardings=self.everywhere).lower(*shapes)

    def weights(self, genome: Genome, progress: Progress) -> Weights:
        params = self.coding.decode(genome, progress.frame)
        if self.starting_policy is None:  # it is zero, and adding it would cost a pass over every readout
            del params["readout.offset"]
        return Weights(params, *self._normalisation(progress))

    def net(self, weights: Weights, level: Array | None, backend: str) -> Net:
        return levels.at(build(self.network, *weights, backend=backend, faults=self.faults), level)

    def _normalisation(self, progress: Progress) -> tuple[Array, Array]:
        if self.starting_policy is not None:  # its weights were made for its own normalisation
            return jnp.asarray(self.starting_policy.shift), jnp.asarray(self.starting_policy.scale)
        return inputs.normalisation(progress.inputs, self.network.input_scale)

    def results_of(self, outcome: Outcome, weights: Weights | None = None) -> Results:
        """`weights` are needed where the run has goals."""
        score, own, activity = outcome
        metrics = {f"task/{name}": value for name, value in own.items()}
        if self.goals and weights is not None:
            params, tally = figures.rounded(self.task, self.network, weights.params), activity and costs.tally(activity)
            metrics |= figures.of_costs(self.goals, self.task, self.network, params, weights.scale, tally)
        if activity is None:
            if self.spike_cost:
                raise UsageError("a spike cost needs the firing rate. Return `activity` among the task's metrics.")
            return Results(jnp.stack([score, *metrics.values()]), None, tuple(metrics))
        metrics |= _firing_metrics(activity, self.network.ticks)
        seen = inputs.pool(activity.inputs)
        seen = seen._replace(samples=jnp.where(jnp.isfinite(score), seen.samples, 0.0))
        values = jnp.stack([score - tunable(self.spike_cost) * metrics["firing_rate"], *metrics.values()])
        return Results(values, ravel_pytree(seen)[0], tuple(metrics))

    def gathered(self, results: Results) -> Results:
        """Gives every device all results, so that what follows is the same on any number of them."""
        results = replace(results, inputs=None if results.inputs is None else results.inputs[:OBSERVERS])
        return jax.lax.with_sharding_constraint(results, self.everywhere)

    def conclude(
        self, progress: Progress, search: SearchState, results: Results, summary: Summary
    ) -> tuple[Progress, Diagnostics]:
        """The end of a generation that has made this new `search`. `summary` is that of its scores."""
        search, count = jax.tree.map(_strongly_typed, search), len(results.values)
        metrics = dict(zip(results.metrics, jnp.nanmean(results.values[:, 1:], axis=0), strict=True))
        steps = metrics.pop("steps", None)
        metrics |= {
            "fitness_mean": summary.mean,
            "fitness_max": summary.highest,
            "fitness_std": summary.std,
            "non_finite": count - summary.known.astype(jnp.int32),
        }
        metrics |= self.strategy.metrics(search) if self.strategy.metrics else {}
        diagnostics = Diagnostics(
            metrics,
            evaluations=jnp.int32(count),
            steps=steps,
            tied=(summary.lowest == summary.highest) & (not self.goals),
            diverged=_diverged(progress.search, search, self.strategy.mean(search), is_large=bool(self.goals)),
        )
        return Progress(search, progress.frame, _with_inputs(progress.inputs, results.inputs)), diagnostics


def _firing_metrics(activity: Activity, ticks_a_step: int) -> dict[str, Array]:
    steps = activity.steps.sum()
    ticks = jnp.maximum(steps, 1) * ticks_a_step
    rates = [counts.reshape(-1, counts.shape[-1]).sum(0) / ticks for counts in activity.counts]
    metrics = {"firing_rate": jnp.concatenate(rates).mean(), "steps": steps}
    for i, rate in enumerate(rates):
        shares = {"firing_rate": rate, "silent": rate == 0, "saturated": rate > SATURATED}
        metrics |= {f"layer{i}/{name}": share.mean(dtype=jnp.float32) for name, share in shares.items()}
    return metrics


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


def _diverged(before: SearchState, after: SearchState, centre: Params, *, is_large: bool) -> Array:
    """A centre that is not finite, or a new NaN in a state that is not large. Some hold NaN from the start."""
    if not same_structure(before, after):
        raise UsageError("a strategy's tell must return a state of the same structure as its init does.")
    signs = [~jnp.isfinite(x) for x in jax.tree.leaves(centre)]
    for old, new in zip(jax.tree.leaves(before), jax.tree.leaves(after), strict=True):
        if jnp.issubdtype(new.dtype, jnp.floating) and not is_large:
            signs.append(jnp.isnan(new) & ~jnp.isnan(old))
    return jnp.concatenate([x.ravel() for x in signs]).sum(dtype=jnp.float32) > 0  # one kernel, and not one a leaf
