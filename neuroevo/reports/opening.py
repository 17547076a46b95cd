"""What a run says before it begins: what it read, and what it built. A misread file or shape shows here."""

import jax

from neuroevo.base import plugins
from neuroevo.engine import pruning
from neuroevo.engine.experiment import Experiment
from neuroevo.engine.learner import Learner
from neuroevo.model.actions import Continuous
from neuroevo.model.network import CHIPS, Network, layers, max_delays
from neuroevo.problems.task import SPLITS, Task, is_data_set
from neuroevo.reports.terminal import printable
from neuroevo.search.descent import Descent

RECURRENCE = {"full": "recurrent ", "self": "self-recurrent ", "none": ""}


def describe(experiment: Experiment, learner: Learner) -> str:
    task, options, origin = experiment.task, experiment.options, experiment.strategy._origin
    members = ("batch", "batches") if isinstance(experiment.strategy, Descent) else ("candidate",)
    search = f"{origin.name if origin else 'your strategy'}, {_count(learner.population, *members)}"
    if options.firing_target is not None:
        search += f", firing under {100 * options.firing_target:.3g}%"
    if options.prune_until is not None:
        search += f", pruning to {_limits(experiment)}"
    lines = [
        f"task: {_task(task)}",
        f"network: {_network(experiment.network, task)}; {_count(learner.parameters, 'parameter')} to learn",
        f"search: {search}, {_count(options.generations, 'generation')}, on {options.backend}",
    ]
    if options.curriculum == "schedule":
        lines.append(
            f"curriculum: the level rises to 1 over {_count(options.curriculum_generations or 0, 'generation')}"
        )
    elif options.curriculum == "score":
        rises = _count(options.curriculum_steps or 0, "step")
        lines.append(f"curriculum: the level rises to 1 in {rises}, each at a score of {options.curriculum_score:g}")
    if (simulator := task.simulator) is not None:
        lines.append(
            f"episodes: of up to {_count(simulator.steps, 'step')}, in {_count(simulator.workers.size, 'worker')}"
        )
    if task.why_stepwise is not None:
        reason = task.why_stepwise(experiment.network, options.backend)
        lines.append(
            f"episodes: step by step, which is slower: {reason}" if reason else "episodes: whole, in one kernel"
        )
    return "\n".join(map(printable, lines))


def _count(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def _limits(experiment: Experiment) -> str:
    options, limits = experiment.options, []
    if options.prune:
        limits.append(f"{pruning.final_limits(experiment).total:,} synapses or fewer")
    if options.fan_in:
        limits.append(f"a fan-in of {options.fan_in:,}")
    if options.fan_out:
        limits.append(f"a fan-out of {options.fan_out:,}")
    return " and ".join(limits)


def _task(task: Task) -> str:
    actions = task.decoding.actions
    if is_data_set(task):
        return _data_set(task)
    if actions is None:
        return f"{_count(task.inputs, 'input')}, {_count(task.outputs, 'output')}"
    if isinstance(actions, Continuous):
        return f"{_count(task.inputs, 'observation')}, {_count(actions.size, 'continuous action')}"
    choices = " x ".join(map(str, jax.tree.leaves(actions.count)))
    return f"{_count(task.inputs, 'observation')}, {choices} discrete actions"


def _data_set(task: Task) -> str:
    train, labels = task.data["train"], task.decoding.labels
    training, validation, test = (len(task.data[split].x) for split in SPLITS)
    shortest, longest = int(train.lengths.min()), int(train.lengths.max())
    steps = _count(longest, "step") if shortest == longest else f"{shortest:,} to {longest:,} steps"
    channels = _count(task.inputs, "channel") + (" of spikes" if train.x.dtype == "uint8" else "")
    columns = task.decoding.recipe and task.decoding.recipe.columns
    if columns and len(columns) < task.inputs:  # a column of text has a channel for each category
        channels += f" from {_count(len(columns), 'column')}"
    if task.decoding.bin_width is not None:
        channels += f" in bins of {1000 * task.decoding.bin_width:.4g} ms"
    answers = _count(task.outputs, "target") if labels is None else _count(len(labels), "class", "classes")
    if task.decoding.readout == "steps":
        answers += " for each step"
    examples = f"{_count(training, 'example')} to train on, {validation:,} to validate and {test:,} to test"
    return f"{examples}; {steps}, {channels}, {answers}"


def _network(network: Network, task: Task) -> str:
    neurons = network.neuron if isinstance(network.neuron, tuple) else (network.neuron,)
    parts = [_count(task.inputs, "input")]
    for i, layer in enumerate(layers(network)):
        neuron = neurons[i % len(neurons)]
        name = neuron if isinstance(neuron, str) and not plugins.is_file(neuron) else "own"
        parts.append(_count(layer.size, f"{RECURRENCE[layer.recurrence]}{name} neuron"))
    parts.append(_count(task.outputs, "output"))
    text = f"{' -> '.join(parts)}; {_count(network.ticks, 'tick')} a step, {network.precision} weights"
    if longest := max(max_delays(network)):
        text += f", delays of up to {_count(longest, 'tick')}"
    if network.chip is not None:
        text += (
            f", as {network.chip if network.chip in CHIPS else 'your chip'} runs it on the {network.encoder} encoder"
        )
    return text
