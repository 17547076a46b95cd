"""The figures that objectives and descriptors name, of one network, inside a compiled program."""

from collections.abc import Mapping

import jax.numpy as jnp
from jax import Array

from neuroevo.base.errors import UsageError, unknown
from neuroevo.model import costs, parameters, precision, trimming
from neuroevo.model.costs import Candidate, Tally
from neuroevo.model.network import Network
from neuroevo.model.parameters import Params, formed
from neuroevo.problems.task import Task
from neuroevo.search.goals import COSTS, SCORE, Goals

OF_SPIKES = ("firing_rate", "activation_sparsity")  # the costs that no synapse enters


def counts_synapses(goals: Goals) -> bool:
    return any(name in COSTS and name not in OF_SPIKES for name in goals.names)


def metric_names(goals: Goals) -> dict[str, str]:
    """For each name that is a metric of the task, what the task calls it. `task/score` is a metric called score."""
    return {name: name.removeprefix("task/") for name in goals.names if name != SCORE and name not in COSTS}


def of_metrics(goals: Goals, metrics: Mapping[str, Array], source: str) -> dict[str, Array]:
    """`source` is the task's function that gave the metrics."""
    for name, own in metric_names(goals).items():
        if own not in metrics:
            error = unknown("objective or descriptor", name, [SCORE, *metrics, *COSTS])
            raise UsageError(f"{error} (A metric must come from the task's {source}. What a run tests is 'score'.)")
    return {name: metrics[own] for name, own in metric_names(goals).items()}


def of_costs(
    goals: Goals, task: Task, network: Network, params: Params, scale: Array, tally: Tally | None
) -> dict[str, Array]:
    """The weights in `params` count as they are, so round them first."""
    names = [name for name in goals.names if name in COSTS]
    if not names:
        return {}
    whole = {name: formed(x) for name, x in params.items()}
    candidate = Candidate(network, whole, scale, task.decoding, task.inputs, task.outputs)
    found = costs.figures(candidate, trimming.needed_among(network, whole), tally)
    if missing := [name for name in names if name not in found]:
        raise UsageError(f"{missing[0]} is counted from the spikes. Return `activity` among the task's metrics.")
    return {name: jnp.asarray(found[name], jnp.float32) for name in names}


def rounded(task: Task, network: Network, params: Params) -> Params:
    """With the zeros that an integer precision makes. For a chip, which has a grid for each neuron, it is a guess."""
    if not precision.is_integer(network.precision):
        return params
    names = [row.name for row in parameters.weight_rows(network, task.inputs, task.outputs)]
    return params | {x: precision.for_kernels(formed(params[x]), network.precision, spikes=False) for x in names}  # type: ignore[return-value]
