"""One generation as one compiled program: ask, evaluate on every device, tell."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.sharding import NamedSharding, PartitionSpec

from neuroevo.base import devices as hardware
from neuroevo.base.errors import UsageError
from neuroevo.model import inputs, net
from neuroevo.model.genome import Coding, Frame
from neuroevo.model.network import Network
from neuroevo.model.policy import Policy
from neuroevo.problems.task import Task, judge, same_structure
from neuroevo.search.strategy import Strategy

SATURATED = 0.9  # spikes a tick
OBSERVERS = 16  # members of the population whose inputs count towards the running statistics


class Progress(NamedTuple):
    """All that changes in a run, and what a checkpoint holds of it."""

    search: Any
    frame: Frame
    inputs: inputs.Moments


class State(NamedTuple):
    progress: Progress
    data: Any  # the training split travels here, so that no jit around `step` can bake it in


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Results:
    """Of one candidate, or with a leading axis of all. Two arrays, so that devices exchange no more than two."""

    values: Array  # the score, then the metrics
    inputs: Array | None  # the moments, flattened
    metrics: tuple[str, ...] = field(metadata={"static": True})


class Evolution:
    """The pure functions of an experiment. It unpacks as `init, step`."""

    def __init__(
        self,
        task: Task,
        network: Network,
        strategy: Strategy,
        *,
        backend: str,
        devices: Sequence[Any] | None = None,
        spike_cost: float = 0.0,
        chunk: int | None = None,
        start: Policy | None = None,
    ) -> None:
        self._task, self._network, self._strategy, self._backend = task, network, strategy, backend
        self._spike_cost, self._chunk, self._start = spike_cost, chunk, start
        self._coding = Coding(network, task.inputs, task.outputs)
        self._mesh = hardware.mesh(hardware.available() if devices is None else devices)
        self._everywhere = NamedSharding(self._mesh, PartitionSpec())
        self._blank = jax.jit(self._first_progress, out_shardings=self._everywhere)
        self._advance: Any = jax.jit(self._generation, out_shardings=self._everywhere)
        self._centre = jax.jit(self._centre_parameters, out_shardings=self._everywhere)

    def __iter__(self) -> Iterator[Callable[..., Any]]:
        return iter((self.init, self.step))

    def init(self, key: Array) -> State:
        """A fresh search. One generation runs and is thrown away but for its input statistics."""
        start_key, trial_key = jax.random.split(key)
        state = State(self._blank(start_key), self._data())
        if self._start is not None:
            return state
        seen = self.step(trial_key, state)[0].progress.inputs
        return state._replace(progress=state.progress._replace(inputs=seen))

    def step(self, key: Any, state: State) -> tuple[State, dict[str, Array]]:
        """One generation, and its metrics as scalars."""
        if not isinstance(state, State):
            raise UsageError("step takes the key first, then the state that init gave: step(key, state).")
        words = jax.random.key_data(key) if jnp.issubdtype(key.dtype, jax.dtypes.prng_key) else key
        progress, info = self._advance(words, *state)
        return State(progress, state.data), info

    def policy(self, state: State) -> Policy:
        """The centre of the search."""
        params, (shift, scale) = jax.device_get(self._centre(*state))
        return Policy(self._network, params, shift=shift, scale=scale, decoding=self._task.decoding)

    def _shapes(self) -> tuple[Any, Progress, Any]:
        """The arguments of the generation, with nothing allocated or compiled."""
        key, data = np.zeros(2, np.uint32), self._task.data and self._task.data["train"]
        shapes = jax.eval_shape(lambda *x: x, key, jax.eval_shape(self._blank, jax.random.key(0)), data)
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=self._everywhere), shapes)

    def _lower(self) -> Any:
        """Traces the generation, and so checks the task and the strategy."""
        return self._advance.lower(*self._shapes())

    def _compile(self, lowered: Any) -> int:
        """Gives the bytes that each device needs. From here on `step` cannot be traced."""
        self._advance = hardware.compile_patiently(lowered)
        return hardware.planned_bytes(self._advance)

    def _restore(self, progress: Progress) -> State:
        return State(hardware.replicate(progress, self._mesh), self._data())

    def _data(self) -> Any:
        return None if self._task.data is None else hardware.replicate(self._task.data["train"], self._mesh)

    def _first_progress(self, key: Array) -> Progress:
        network_key, search_key = jax.random.split(key)
        params = self._coding.fresh(network_key) if self._start is None else self._start.params
        genome, frame = self._coding.encode(params)
        # Weakly typed leaves would turn strong in the first step, and cost a second compilation.
        search = jax.tree.map(_strong, self._strategy.init(search_key, genome))
        return Progress(search, frame, inputs.no_moments(self._task.inputs))

    def _normalisation(self, progress: Progress) -> tuple[Any, Any]:
        if self._start is not None:  # its weights were made for its own normalisation
            return self._start.shift, self._start.scale
        return inputs.normalisation(progress.inputs)

    def _centre_parameters(self, progress: Progress, data: Any) -> Any:
        params = self._coding.decode(self._strategy.mean(progress.search), progress.frame)
        normalisation, calibrate = self._normalisation(progress), self._task.calibrate
        if calibrate:
            factor, offset = jax.shard_map(  # every device does the same, since a kernel cannot be split for it
                lambda weights, data: calibrate(net.build(self._network, *weights, backend=self._backend), data),
                mesh=self._mesh,
                in_specs=PartitionSpec(),
                out_specs=PartitionSpec(),
                check_vma=False,
            )((params, *normalisation), data)
            params |= {f"readout.{name}": factor * params[f"readout.{name}"] for name in ("weight", "bias", "offset")}
            params["readout.offset"] += offset
        return params, normalisation

    def _generation(self, key: Array, progress: Progress, data: Any) -> tuple[Progress, dict[str, Array]]:
        ask_key, task_key, tell_key = jax.random.split(jax.random.wrap_key_data(key), 3)
        population, progress = self._ask(ask_key, progress)
        return self._tell(tell_key, progress, population, self._evaluate(task_key, progress, population, data))

    def _ask(self, key: Array, progress: Progress) -> tuple[Any, Progress]:
        population, search = self._strategy.ask(key, progress.search)
        sizes = {jnp.shape(leaf)[:1] for leaf in jax.tree.leaves(population)}
        if len(sizes) != 1 or () in sizes:
            raise UsageError("a strategy's ask must return (population, state), with one leading axis on every leaf.")
        return population, progress._replace(search=search)

    def _evaluate(self, key: Array, progress: Progress, population: Any, data: Any) -> Results:
        strategy = self._strategy

        def member(fixed: Any, member: Any) -> Results:
            key, progress, data = fixed
            shift, scale = self._normalisation(progress)

            def candidate(*sign: Array) -> Results:
                genome = strategy.decode(progress.search, member, *sign) if strategy.decode else member
                params = self._coding.decode(genome, progress.frame)
                if self._start is None:  # it is zero, and adding it would cost a pass over every readout
                    del params["readout.offset"]
                return self._measure(net.build(self._network, params, shift, scale, backend=self._backend), key, data)

            # Under this vmap, whatever does not depend on the sign is computed once for the pair.
            return jax.vmap(candidate)(jnp.array([1, -1], jnp.float32)) if strategy.mirrored else candidate()

        results = hardware.spread(member, (key, progress, data), population, self._mesh, self._chunk)
        results = replace(results, inputs=None if results.inputs is None else results.inputs[:OBSERVERS])
        # Every device gets all results, so that what follows is the same on any number of them.
        results = jax.lax.with_sharding_constraint(results, self._everywhere)
        if strategy.mirrored:
            results = jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(-1, *x.shape[2:]), results)
        return results

    def _measure(self, candidate: net.Net, key: Array, data: Any) -> Results:
        score, own, activity = judge(self._task, candidate, key, data)
        metrics = {f"task/{name}": value for name, value in own.items()}
        if activity is None:
            if self._spike_cost:
                raise UsageError("a spike cost needs the firing rate. Return `activity` among the task's metrics.")
            return Results(jnp.stack([score, *metrics.values()]), None, tuple(metrics))
        steps = activity.steps.sum()
        ticks = jnp.maximum(steps, 1) * self._network.ticks
        rates = [counts.reshape(-1, counts.shape[-1]).sum(0) / ticks for counts in activity.counts]
        metrics |= {"firing_rate": jnp.concatenate(rates).mean(), "steps": steps}
        for i, rate in enumerate(rates):
            shares = {"firing_rate": rate, "silent": rate == 0, "saturated": rate > SATURATED}
            metrics |= {f"layer{i}/{name}": share.mean(dtype=jnp.float32) for name, share in shares.items()}
        seen = inputs.pool(activity.inputs)
        seen = seen._replace(samples=jnp.where(jnp.isfinite(score), seen.samples, 0.0))
        values = jnp.stack([score - self._spike_cost * metrics["firing_rate"], *metrics.values()])
        return Results(values, ravel_pytree(seen)[0], tuple(metrics))

    def _tell(self, key: Array, progress: Progress, population: Any, results: Results) -> tuple[Progress, Any]:
        finite = jnp.isfinite(results.values[:, 0])
        scores = jnp.where(finite, results.values[:, 0], jnp.nan)
        low, high = jnp.nanmin(scores), jnp.nanmax(scores)
        worst = jnp.nan_to_num(low - 0.01 * (high - low) - 1e-6 * jnp.abs(low) - 1e-30)
        with jax.sharding.use_abstract_mesh(self._mesh.abstract_mesh):
            search = self._strategy.tell(key, progress.search, population, jnp.where(finite, scores, worst))
        search = jax.tree.map(_strong, search)

        moments = progress.inputs
        if results.inputs is not None:
            seen = inputs.merge(moments, inputs.pool(jax.vmap(ravel_pytree(moments)[1])(results.inputs)))
            sound = jnp.isfinite(seen.squares).all()
            moments = jax.tree.map(lambda new, old: jnp.where(sound, new, old), seen, moments)

        info = {
            "fitness_mean": jnp.nanmean(scores),
            "fitness_max": high,
            "fitness_std": jnp.nanstd(scores),
            "non_finite": (~finite).sum(),
            "evaluations": jnp.int32(finite.size),
            "tied": low == high,
            "diverged": _diverged(progress.search, search, self._strategy.mean(search)),
        }
        info |= zip(results.metrics, jnp.nanmean(results.values[:, 1:], axis=0), strict=True)
        info |= self._strategy.metrics(search) if self._strategy.metrics else {}
        return Progress(search, progress.frame, moments), info


def _strong(x: Any) -> Array:
    x = jnp.asarray(x)
    return x.astype(x.dtype) if jax.typeof(x).weak_type else x


def _diverged(before: Any, after: Any, centre: Any) -> Array:
    """A centre that is not finite, or a new NaN anywhere. Some states hold NaN or infinity from the start."""
    if not same_structure(before, after):
        raise UsageError("a strategy's tell must return a state of the same structure as its init does.")
    pairs = [pair for pair in zip(*map(jax.tree.leaves, (before, after)), strict=True) if pair[1].dtype == jnp.float32]
    signs = [(jnp.isnan(new) & ~jnp.isnan(old)).any() for old, new in pairs]
    return jnp.stack(signs + [~jnp.isfinite(x).all() for x in jax.tree.leaves(centre)]).any()
