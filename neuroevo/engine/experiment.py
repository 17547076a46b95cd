"""Resolves settings into an experiment. Precedence: defaults < the task's settings < what the user gave."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from neuroevo.base import devices, settings
from neuroevo.base.errors import UsageError, check_count, check_number
from neuroevo.engine import catalog
from neuroevo.engine.generation import Evolution
from neuroevo.kernels.neurons import MODELS
from neuroevo.model import backends
from neuroevo.model import network as networks
from neuroevo.model.batches import Split
from neuroevo.model.genome import Coding
from neuroevo.model.net import build
from neuroevo.model.network import Network
from neuroevo.model.policy import Policy
from neuroevo.problems.task import Task, judge
from neuroevo.search.strategy import Strategy

COPIES = 6  # of the genome on each device, at the least: the state before and after, and a candidate


@dataclass(frozen=True, kw_only=True)
class Options:
    """The settings of a run that are neither its task's, its network's nor its strategy's.

    Args:
        generations: how many generations to run.
        seed: all randomness follows from it.
        backend: auto, xla, pallas or events.
        spike_cost: subtracts this times the firing rate from fitness and validation, never from the test score.
        init: start from the policy of this run folder, policy.npz or .nir file.
        minutes: stop after this long.
        target: stop when the validation score reaches this.
        validate_every: generations between validations.
        validation_episodes: episodes that choose the champion.
        test_episodes: episodes that test it.
        checkpoint_seconds: time between checkpoints.
        chunk: members of the population that a device evaluates at once (by default, what fits).
    """

    generations: int = 300
    seed: int = 0
    backend: str = "auto"
    spike_cost: float = 0.0
    init: Path | None = None
    minutes: float | None = None
    target: float | None = None
    validate_every: int = 10
    validation_episodes: int = 128
    test_episodes: int = 1000
    checkpoint_seconds: float = 30.0
    chunk: int | None = None

    def __post_init__(self) -> None:
        for name in ("generations", "validate_every"):
            check_count(name, getattr(self, name), high=10**9)
        for name in ("validation_episodes", "test_episodes"):
            check_count(name, getattr(self, name), high=10**7)
        check_count("seed", self.seed, low=0, high=2**32 - 1)
        check_number("spike_cost", self.spike_cost)
        check_number("checkpoint_seconds", self.checkpoint_seconds)
        if self.minutes is not None:
            check_number("minutes", self.minutes, strict=True)
        if self.target is not None:
            check_number("target", self.target, low=float("-inf"))
        if self.chunk is not None:
            check_count("chunk", self.chunk)


class Experiment(NamedTuple):
    task: Task
    network: Network
    strategy: Strategy
    options: Options  # its back end is chosen
    start: Policy | None

    def evolution(self) -> Evolution:
        options = {name: getattr(self.options, name) for name in ("backend", "spike_cost", "chunk")}
        return Evolution(self.task, self.network, self.strategy, start=self.start, **options)


def evolution(
    task: Task,
    network: Network | None = None,
    strategy: Strategy | str | None = None,
    *,
    backend: str = "auto",
    spike_cost: float = 0.0,
) -> Evolution:
    """Pure `init(key) -> state` and `step(key, state) -> (state, info)`, as a pair that also has `policy(state)`."""
    return resolve(task, network, strategy, {"backend": backend, "spike_cost": spike_cost}).evolution()


def resolve(
    task: Any, network: Any, strategy: Any, options: Mapping[str, Any], start: Policy | None = None
) -> Experiment:
    """`network` and `strategy` are records, or dicts of settings; a strategy's may have a "name"."""
    task = catalog.task(task) if isinstance(task, str | Path) else task
    if not isinstance(task, Task):
        raise UsageError(f"the task must be a ne.Task, but is a {type(task).__name__}. If it makes one, call it.")
    tuned = dict(task.defaults or {})
    tuned_network, tuned_strategy = tuned.pop("network", {}), tuned.pop("strategy", {})
    chosen = Options(**settings.check("", Options, tuned | dict(options)))
    network = _network(tuned_network if start is None else vars(start.network), network)
    if start is not None:
        start = _fit(start, task, network)
    require_memory(4 * COPIES * Coding(network, task.inputs, task.outputs).size)
    strategy = _strategy(tuned_strategy, strategy, chosen.generations)
    load = _load(task, network) if chosen.backend == "auto" and jax.default_backend() != "cpu" else {}
    backend = backends.choose(chosen.backend, network, task.inputs, task.outputs, **load)
    return Experiment(task, network, strategy, replace(chosen, backend=backend), start)


def require_memory(each: int) -> None:
    """Refuses a run that needs more bytes on each device than there are."""
    mend = "Lower network.hidden, strategy.population or the task's batch, or use --strategy low_rank_es."
    devices.require_memory(each, "this run", mend)


def _network(tuned: Any, given: Any) -> Network:
    base, own = (networks.given(x) if isinstance(x, Network) else dict(x or {}) for x in (tuned, given))
    base = {name: value for name, value in base.items() if not name.startswith("_")}
    own = settings.check("network", Network, own)
    neurons = own.get("neuron", ())
    if any(neuron not in MODELS["zero"] for neuron in (neurons if isinstance(neurons, tuple) else [neurons])):
        base = {name: value for name, value in base.items() if name not in networks.NEURON_SETTINGS}  # it has its own
    return Network(**settings.check("network", Network, base) | own)


def _strategy(tuned: Any, given: Any, generations: int) -> Strategy:
    """A task's settings hold for the strategy that it names, or without a name for any that has them."""
    tuned, given = _as_settings(tuned), _as_settings(given)
    if isinstance(given, Strategy) or isinstance(tuned, Strategy):
        return given if isinstance(given, Strategy) else _strategy({}, given, generations) if given else tuned
    meant = tuned.pop("name", None)
    name = given.pop("name", meant or catalog.DEFAULT_STRATEGY)
    known = settings.describe(catalog.strategy_factory(name))
    if name != meant:
        tuned = {key: value for key, value in tuned.items() if key in known and (key == "population" or not meant)}
    return catalog.strategy(name, **({"horizon": generations} if "horizon" in known else {}) | tuned | given)


def _as_settings(strategy: Any) -> Any:
    if isinstance(strategy, Strategy):
        return strategy if strategy._origin is None else {"name": strategy._origin.name, **strategy._origin.given}
    return {"name": strategy} if isinstance(strategy, str | Path) else dict(strategy or {})


def _fit(start: Policy, task: Task, network: Network) -> Policy:
    if (start.inputs, start.outputs) != (task.inputs, task.outputs):
        raise UsageError(
            f"the policy of --init has {start.inputs} inputs and {start.outputs} outputs, but the task has "
            f"{task.inputs} and {task.outputs}. Start from a policy of a task with the same sizes."
        )
    try:
        return Policy(network, start.params, shift=start.shift, scale=start.scale, decoding=task.decoding)
    except UsageError as error:
        raise UsageError(f"the policy of --init does not fit: {error} Leave the network's shape as it was.") from None


def _load(task: Task, network: Network) -> dict[str, int]:
    """On how many rows of how many steps the task calls one candidate, as far as shapes tell."""
    data = task.data and task.data["train"]

    def activity(key: jax.Array, data: Any) -> Any:
        params = Coding(network, task.inputs, task.outputs).fresh(key)
        net = build(network, params, np.zeros(task.inputs), np.ones(task.inputs), backend="xla")
        return judge(task, net, key, data).activity

    seen = jax.eval_shape(activity, jax.random.key(0), data)
    return {"rows": seen.steps.size if seen else 1, "steps": data.x.shape[1] if isinstance(data, Split) else 1}
