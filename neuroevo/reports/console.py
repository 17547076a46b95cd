"""What a run prints: what it read and built, its progress, warnings about its health, and its result."""

import contextlib
import math
import threading
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
from tqdm import tqdm

from neuroevo.base import advice, plugins
from neuroevo.base.errors import warn
from neuroevo.engine import pruning
from neuroevo.engine.experiment import Experiment
from neuroevo.engine.learner import Learner
from neuroevo.kernels.rules import RULES
from neuroevo.model.actions import Continuous
from neuroevo.model.faults import Faults
from neuroevo.model.network import CHIPS, Network, layers, max_delays, plastic_matrices
from neuroevo.problems.task import SPLITS, Task, is_data_set
from neuroevo.reports.terminal import live, printable, quoted, say

LINE_SECONDS = 5.0
OF_ARCHIVES = ("members", "hypervolume", "coverage")
PATIENCE = 10  # generations of a population that cannot learn before a warning
SLOW_SECONDS = 20.0  # of the first generation, before a warning


@contextlib.contextmanager
def if_slow(learner: Learner) -> Iterator[None]:
    """Around the making of the first state: says what the wait is for, if it is long."""
    work, less = f"one generation of {learner.population:,} candidates", "--strategy.population"
    if learner.breeds:
        work, less = "breeding the first neurons", "--network.hidden"
    message = (
        f"{work} has taken {SLOW_SECONDS:g} s so far. If that is not what you "
        f"meant, stop with Ctrl-C, and lower {less} or the task's size."
    )
    timer = threading.Timer(SLOW_SECONDS, warn, [message])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def number(value: float | None, spread: float | None = None) -> str:
    return "none" if value is None else f"{value:.5g}" + ("" if spread is None else f" +- {spread:.2g}")


class Progress(contextlib.AbstractContextManager["Progress"]):
    """A bar on a terminal or in a notebook, and elsewhere a plain line now and then."""

    def __init__(self, first: int, total: int, quiet: bool) -> None:
        self.first, self.total, self.quiet = first, total, quiet
        self.began, self.shown, self.validation = time.monotonic(), -LINE_SECONDS, ""
        layout = "{n_fmt}/{total_fmt} |{bar}| {desc}"
        self.bar = tqdm(total=total, initial=first, bar_format=layout, file=live(), disable=quiet or not live())

    def update(self, line: Mapping[str, Any]) -> None:
        generation, elapsed = line["generation"], time.monotonic() - self.began
        if "validation_score" in line:
            self.validation = f"  validation {number(line['validation_score'])}"
            self.validation += "".join(f"  {name} {number(line[name])}" for name in OF_ARCHIVES if name in line)
        speed = (generation - self.first) / max(elapsed, 1e-9)
        left = tqdm.format_interval((self.total - generation) / speed)
        level = f" at level {line['level']:.2g}" if line.get("level", 1) < 1 else ""
        text = f"fitness {number(line['fitness_mean'])}{level}{self.validation}  {speed:.3g} gen/s  {left} left"
        if not self.bar.disable:
            self.bar.set_description_str(text, refresh=False)
            self.bar.update()
        elif not self.quiet and (elapsed - self.shown >= LINE_SECONDS or generation == self.total):
            self.shown = elapsed
            say(f"generation {generation}/{self.total}  {text}")

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Around work that comes once, and so says nothing of the speed."""
        began = time.monotonic()
        yield
        self.began += time.monotonic() - began

    def __exit__(self, *_: object) -> None:
        self.bar.close()


class Health:
    """Warns once of each thing that keeps a population from learning."""

    def __init__(self) -> None:
        self.streaks: dict[str, int] = {}
        self.has_had_differences = self.has_had_gradient = False
        self.best = -math.inf

    def watch(self, line: Mapping[str, Any], tied: bool) -> None:
        rate, failed = line["firing_rate"], line["fitness_mean"] is None
        self.has_had_differences |= not tied and not failed
        self.best = self.best if failed else max(self.best, line["fitness_mean"])
        # A solved task ties too, but at the best fitness that there has been.
        stuck = tied and not failed and (not self.has_had_differences or line["fitness_mean"] < self.best)
        silent = rate is not None and rate < 1e-5  # mutations still raise a stray spike in a silenced network
        dropped = line.get("dropped") == 1
        flat = line.get("gradient_norm") == 0 and not dropped
        self.has_had_gradient |= bool(line.get("gradient_norm"))
        symptoms = {
            "almost no neuron fires. Raise --network.gain, or lower --network.threshold or any --spike-cost": silent,
            "nearly every neuron fires at every tick. Lower --network.gain": (rate or 0) > 0.95,
            "no candidate has a finite fitness. Look for NaN in the task, or an overflow in the network": failed,
            "no gradient has been finite, so nothing is learnt. Look for sqrt, log or a division at zero in the task, "
            "or set --strategy.truncation": dropped and not failed,
            "the gradient has been zero, so nothing is learnt. Make the fitness depend more smoothly on the network, "
            "or use --strategy open_es": flat and not self.has_had_gradient,
            "all candidates are tied, so there is nothing to select. Raise --strategy.sigma or --network.gain, or "
            "make the reward depend more smoothly on the network": stuck and not silent,
        }
        for message, present in symptoms.items():
            streak = self.streaks.get(message, 0)
            self.streaks[message] = streak + 1 if present or streak >= PATIENCE else 0
            if self.streaks[message] == PATIENCE:
                warn(f"for {PATIENCE} generations, {message}.")


def test(result: Mapping[str, Any], sample: str = "") -> str:
    """The figures of a test, from their entries in result.json. `sample` says what the score is a mean over."""
    name = {"balanced_accuracy": "(balanced accuracy)", "r2": "(R2)"}.get(result.get("score_name", ""))
    if result["test_stderr"] == 0:  # two equal scores do not make a certain one, so say how many there were
        sample = sample or f"in all of {result['test_count']:,} cases"
    score = number(result["test_score"], result["test_stderr"] or None)
    parts = [" ".join(filter(None, ["test score", score, name, sample]))]
    if result["test_balanced_accuracy"] is not None and name is None:
        parts.append(f"balanced accuracy {number(result['test_balanced_accuracy'])}")
    lines = [", ".join([*parts, f"firing rate {number(result['test_firing_rate'])}"])]
    if "test_linear_score" in result:
        constant, linear = number(result["test_constant_score"]), number(result["test_linear_score"])
        lines.append(f"to compare: a constant answer scores {constant}, and a linear model {linear}")
    if "test_idle_score" in result:
        lines.append(f"to compare: a network whose outputs are all zero scores {number(result['test_idle_score'])}")
    if own := result["test_metrics"]:
        lines.append("the task's metrics: " + ", ".join(f"{printable(name)} {number(x)}" for name, x in own.items()))
    return "\n".join([*lines, *_costs(result)])


def _costs(result: Mapping[str, Any]) -> list[str]:
    size = f"footprint {result['footprint']:,} bytes, connection sparsity {result['connection_sparsity']:.3g}"
    dense = f"{result['dense_operations']:,} dense operations"
    if result["activation_sparsity"] is None:
        return [size, f"a step: {dense}"]
    effective = f"{result['effective_acs']:,.1f} accumulates, {result['effective_macs']:,.1f} multiply-accumulates"
    return [f"{size}, activation sparsity {result['activation_sparsity']:.3g}", f"a step: {effective}, {dense}"]


def summary(folder: Path, result: Mapping[str, Any]) -> str:
    reasons = {"minutes": "out of time", "target": "target reached", "patience": "no progress", "callback": "as asked"}
    reasons["converged"] = "it had stopped improving"
    early = f" ({reasons[result['stopped']]})" if result["stopped"] in reasons else ""
    generations = "1 generation" if result["generations"] == 1 else f"{result['generations']} generations"
    validated = number(result["validation_score"])
    return (
        f"{_archive(result)}{test(result)}\n"
        f"{generations}{early} in {result['seconds']:.1f} s on {result['backend']}; "
        f"the champion is from generation {result['champion_generation']}, and validated at {validated}\n"
        f"saved in {folder}. To see its curves: tensorboard --logdir {quoted(folder)}"
    )


def _archive(result: Mapping[str, Any]) -> str:
    if "members" not in result:
        return ""
    listed = f"{_count(result['members'], 'member')}, listed in archive.csv"
    if "test_hypervolume" in result:
        corner = ", ".join(f"{printable(name)} {number(x)}" for name, x in result["reference"].items())
        found = f"a front of {listed}; test hypervolume {number(result['test_hypervolume'])} from ({corner})"
    else:
        coverage = f"{result['validation_coverage']:.1%} of the cells, and {result['test_coverage']:.1%} in the test"
        found = f"a repertoire of {listed}; they fill {coverage}; test QD score {number(result['test_qd_score'])}"
    return f"{found}\nthe champion, which validated with the best score: "


def how_to_go_on(resume_command: str, generations: int) -> str:
    """For a run that has spent its budget."""
    in_python = resume_command.endswith(")") and resume_command.startswith("ne.")
    command = (
        f"{resume_command[:-1]}, generations={generations})"
        if in_python
        else f"{resume_command} --generations {generations}"
    )
    return advice.worded(f"it has spent its budget of generations, and was still improving. To go on: {command}")


RECURRENCE = {"full": "recurrent ", "self": "self-recurrent ", "none": ""}


def describe(experiment: Experiment, learner: Learner) -> str:
    task, options, origin = experiment.task, experiment.options, experiment.strategy._origin
    search = f"{origin.name if origin else 'your strategy'}, {_count(learner.population, *learner.generation.members)}"
    if options.firing_target is not None:
        search += f", {'firing under' if options.strict_firing else 'preferring to fire under'} "
        search += f"{100 * options.firing_target:.3g}%"
    if options.prune_until is not None:
        search += f", pruning to {_limits(experiment)}"
    length = "up to " * options.stop_early + _count(options.generations, "generation")
    lines = [
        f"task: {_task(task)}",
        f"network: {_network(experiment.network, task)}; {_count(learner.parameters, 'parameter')} to learn",
        f"search: {search}, {length}, on {options.backend}",
    ]
    if options.backend.startswith("pallas") and jax.default_backend() == "cpu":
        lines[-1] += " (interpreted on the CPU, which is slow: JAX sees no GPU or TPU)"
    if learner.breeds:
        lines.append("start: the last layer's neurons are bred on the training set, before the first generation")
    if options.faults:
        lines.append(f"faults: training, validation and test are{under(options.faults)}")
    if options.objectives:
        lines.append(
            f"front: {', '.join(('more ' if x.sign > 0 else 'less ') + x.name for x in options.goals.objectives)}"
        )
    if options.descriptors:
        axes = " x ".join(f"{x.name} ({x.cells:,} from {x.low:g} to {x.high:g})" for x in options.goals.descriptors)
        lines.append(f"repertoire: {_count(options.goals.cells, 'cell')}, {axes}")
    if options.curriculum == "schedule":
        lines.append(
            f"curriculum: the level rises to 1 over {_count(options.curriculum_generations or 0, 'generation')}"
        )
    elif options.curriculum == "score":
        rises = _count(options.curriculum_steps or 0, "step")
        lines.append(f"curriculum: the level rises to 1 in {rises}, each at a score of {options.curriculum_score:g}")
    if episodes := learner.evaluator.describe():
        lines.append(f"episodes: {episodes}")
    return "\n".join(map(printable, lines))


def under(faults: Faults) -> str:
    """Words to append, if there are any faults."""
    shares = {"mismatch": faults.mismatch, "dead neurons": faults.dead}
    return " under " * bool(faults) + " and ".join(f"{100 * x:.3g}% {name}" for name, x in shares.items() if x)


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
    if task.decoding.balanced:
        answers += " that count alike, however rare"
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
    if network.plasticity is not None:
        rule = network.plasticity if network.plasticity in RULES else "your rule"
        text += f", {rule} on {' and '.join(plastic_matrices(network).values())}"
    if network.chip is not None:
        text += (
            f", as {network.chip if network.chip in CHIPS else 'your chip'} runs it on the {network.encoder} encoder"
        )
    return text
