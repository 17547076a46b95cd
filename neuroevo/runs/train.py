"""The loop around the generation step: validation, logs, checkpoints and stopping."""

import contextlib
import importlib.metadata
import math
import platform
import signal
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from neuroevo.base.errors import RunError
from neuroevo.base.version import VERSION
from neuroevo.cluster import collectives
from neuroevo.engine.scoring import Score, stream
from neuroevo.formats import files, policy_file
from neuroevo.model.policy import Policy
from neuroevo.reports import board, console
from neuroevo.reports.logs import Logs, plain
from neuroevo.runs import checkpoint
from neuroevo.runs import config as configs
from neuroevo.runs.checkpoint import Checkpoint, Ledger
from neuroevo.runs.folder import CONFIG, POLICY, RESULT
from neuroevo.runs.programs import Programs

PICTURE_SECONDS = 120.0  # between the champion's panels in TensorBoard


class Interrupted(KeyboardInterrupt):
    """A signal ended the run, and its state is saved."""

    def __init__(self, message: str, number: int) -> None:
        super().__init__(message)
        self.number = number


def report(test: Score) -> dict[str, Any]:
    return {
        "test_score": plain(float(test)),
        "test_stderr": plain(test.stderr),
        "test_count": test.count,
        "test_firing_rate": plain(test.firing_rate),
        "synaptic_operations": plain(test.synaptic_operations),
    }


@contextlib.contextmanager
def signals() -> Iterator[list[int]]:
    """Collects Ctrl-C and SIGTERM. A second Ctrl-C does not wait."""
    caught: list[int] = []

    def handle(number: int, _: Any) -> None:
        if number == signal.SIGINT and number in caught:
            raise KeyboardInterrupt
        caught.append(number)

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield caught
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)


class Training:
    """One seed in one folder, from its newest checkpoint or else from the start. Only the first process writes."""

    def __init__(self, programs: Programs, folder: Path, seed: int, began: float, quiet: bool) -> None:
        self.experiment, self.evolution, self.scorer = programs.experiment, programs.evolution, programs.scorer
        self.folder, self.seed, self.began = folder, seed, began
        self.options, self.writes = self.experiment.options, collectives.is_first()
        self.quiet, self.health = quiet or not self.writes, console.Health()
        self.champion: Policy | None = None
        self.validation: Score | None = None  # the champion's, until TensorBoard has shown it

        found: list[Checkpoint | None] = []
        collectives.everyone(lambda: found.append(checkpoint.load(folder, programs.like[1], repair=self.writes)))
        self.ledger = found[0].ledger if found[0] else Ledger()
        collectives.require_same({"the saved generation": self.ledger.generation}, f"All must see the same {folder}.")
        if saved := found[0]:
            self.state = self.evolution._restore(saved.progress)
            if saved.champion:
                network, decoding = self.experiment.network, self.experiment.task.decoding
                self.champion = policy_file.from_arrays(network, decoding, saved.champion)
        else:
            self.state = self.evolution.init(jax.random.wrap_key_data(jax.numpy.asarray(stream(seed, 0))))
        self.centre = self.evolution.policy(self.state)
        self.earlier_seconds = self.ledger.seconds
        self.saved = self.pictured = time.monotonic()

    def run(self, caught: list[int], resume_command: str) -> dict[str, Any]:
        """Returns the result. All processes run what spans devices, and the first does the rest."""
        with contextlib.ExitStack() as stack:
            collectives.first(lambda: self.open(stack))
            with console.Progress(self.ledger.generation, self.options.generations, self.quiet) as self.progress:
                stopped = self.vote(None, caught)
                while not stopped:
                    stopped = self.vote(self.generation(), caught)
            self.centre = self.evolution.policy(self.state)
            collectives.first(self.save)
            if stopped == "signal":
                message = f"stopped after generation {self.ledger.generation}. To go on: {resume_command}"
                raise Interrupted(message, caught[0] if caught else signal.SIGTERM)
            return collectives.first(lambda: self.finish(stopped))

    def open(self, stack: contextlib.ExitStack) -> None:
        (self.folder / RESULT).unlink(missing_ok=True)
        self.logs = stack.enter_context(Logs(self.folder, self.ledger.logs, self.ledger.generation))
        if not self.ledger.logs:
            self.logs.summaries(0, board.opening(configs.read(self.folder / CONFIG)))
            if self.experiment.start:  # so that evolving it further cannot end in something worse
                self.validate()

    def vote(self, line: dict[str, Any] | None, caught: list[int]) -> str | None:
        """Records a generation. Then all processes get one reason to stop: the first one's, or a signal to any."""

        def own() -> str | None:
            if self.writes and line:
                self.record(line)
            return (self.writes and self.reason_to_stop()) or ("signal" if caught else None)

        return next(filter(None, collectives.everyone(own)), None)

    def record(self, line: dict[str, Any]) -> None:
        generation = self.ledger.generation
        self.health.watch(line, line.pop("tied"))
        if generation % self.options.validate_every == 0:
            line |= self.validate()
        line["seconds"] = self.seconds()
        self.logs.line(line)
        self.logs.summaries(generation, board.scalars(line))
        self.progress.update(line)
        if self.champion and self.validation is not None and time.monotonic() - self.pictured > PICTURE_SECONDS:
            self.logs.summaries(generation, board.champion(self.experiment, self.champion, self.validation))
            self.pictured, self.validation = time.monotonic(), None
        due = generation == 1 or time.monotonic() - self.saved >= self.options.checkpoint_seconds
        if due and not self.reason_to_stop():  # a stop saves anyway, and the checkpoint before should be an older one
            self.save()

    def reason_to_stop(self) -> str | None:
        options, generation, best = self.options, self.ledger.generation, self.ledger.validation_score
        if options.target is not None and best is not None and best >= options.target:
            return "target"
        if generation >= options.generations:
            return "generations"
        if options.minutes and generation and time.monotonic() - self.began >= 60 * options.minutes:
            return "minutes"
        return None

    def seconds(self) -> float:
        return self.earlier_seconds + time.monotonic() - self.began

    def generation(self) -> dict[str, Any]:
        """Runs one, and gives its metrics."""
        ledger, before = self.ledger, time.monotonic()
        state, arrays = self.evolution.step(stream(self.seed, ledger.generation + 1), self.state)
        info = {name: plain(value) for name, value in jax.device_get(arrays).items()}
        if info.pop("diverged"):
            raise RunError(
                f"the strategy's state turned non-finite in generation {ledger.generation + 1}. The last checkpoint in "
                f"{self.folder} is intact. Start anew with a lower --strategy.learning-rate or --strategy.sigma."
            )
        self.state, ledger.generation = state, ledger.generation + 1
        population, steps = info.pop("evaluations"), info.pop("steps", None)
        ledger.evaluations += population
        line = {"generation": ledger.generation, "seconds": 0.0, "evaluations": ledger.evaluations, "firing_rate": None}
        speed = 1 / (time.monotonic() - before)
        line |= info | {"generations_per_second": speed}
        if steps:
            line["steps_per_second"] = speed * steps * population
        if ledger.generation % self.options.validate_every == 0:
            self.centre = self.evolution.policy(self.state)
        return line

    def validate(self) -> dict[str, Any]:
        """Scores the search's centre, which becomes the champion unless an earlier one was better.

        On a data set it has to be better by over a standard error: among many looks at a few examples, one is lucky.
        """
        score = self.score(self.centre, "validation")
        value = score - self.options.spike_cost * (score.firing_rate or 0.0)
        best, doubt = self.ledger.best_validation, (score.stderr or 0.0) if self.experiment.task.data else 0.0
        if best is None or (math.isfinite(value) and value + doubt + 1e-9 >= best):
            self.ledger.best_validation = plain(value if best is None else max(value, best))
            self.ledger.validation_score, self.ledger.champion_generation = plain(value), self.ledger.generation
            self.champion, self.validation = self.centre, score
        return {"validation_score": plain(value), "synaptic_operations": plain(score.synaptic_operations)}

    def score(self, policy: Policy, split: str) -> Score:
        return self.scorer(policy, split, self.seed, getattr(self.options, f"{split}_episodes"))

    def save(self) -> None:
        self.ledger.logs, self.ledger.seconds = self.logs.sync(), self.seconds()
        champion = policy_file.arrays_of(self.champion) if self.champion else {}
        checkpoint.save(self.folder, Checkpoint(self.ledger, self.state.progress, champion))
        policy_file.save(self.champion or self.centre, self.folder / POLICY)
        self.saved = time.monotonic()

    def finish(self, stopped: str) -> dict[str, Any]:
        """Comes after the last checkpoint, so that a run which is extended is the same as one that never stopped."""
        ledger = self.ledger
        if ledger.generation % self.options.validate_every:
            self.validate()
        assert self.champion is not None
        policy_file.save(self.champion, self.folder / POLICY)
        test = self.score(self.champion, "test")
        validation = self.score(self.champion, "validation") if self.validation is None else self.validation
        self.logs.summaries(ledger.generation, board.champion(self.experiment, self.champion, validation))
        device = jax.devices()[0]
        result = {
            **report(test),
            "validation_score": ledger.validation_score,
            "parameters": self.evolution._coding.size,
            "evaluations": ledger.evaluations,
            "generations": ledger.generation,
            "champion_generation": ledger.champion_generation,
            "stopped": stopped,
            "seed": self.seed,
            "seconds": self.seconds(),
            "backend": self.options.backend,
            "processes": jax.process_count(),
            "devices": f"{jax.device_count()} x {device.device_kind}",
            "versions": {"neuroevo": VERSION, "python": platform.python_version()}
            | {name: importlib.metadata.version(name) for name in ("jax", "jaxlib", "evosax", "numpy", "llvmlite")},
        }
        self.logs.summaries(ledger.generation, board.closing(configs.read(self.folder / CONFIG), result))
        files.write_json(self.folder / RESULT, result)
        if not self.quiet:
            print(console.summary(self.folder, result), flush=True)
        return result
