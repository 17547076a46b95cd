"""The loop around the generation step: validation, logs, checkpoints and stopping."""

import contextlib
import dataclasses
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

import neuroevo
from neuroevo.errors import RunError
from neuroevo.runs import board, checkpoint, cluster, console, files, policy_file
from neuroevo.runs import config as configs
from neuroevo.runs.checkpoint import Checkpoint, Ledger
from neuroevo.runs.folder import CONFIG, POLICY, RESULT
from neuroevo.runs.logs import Logs, plain
from neuroevo.runs.programs import Programs
from neuroevo.scoring import Score, stream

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
def _signals() -> Iterator[list[int]]:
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
        self.options, self.writes = self.experiment.options, cluster.is_first()
        self.quiet = quiet or not self.writes
        self.ledger, self.champion, self.validation = Ledger(), None, None
        saved = checkpoint.load(folder, programs.like[1], repair=self.writes)
        if saved:
            self.ledger, self.state = saved.ledger, self.evolution._restore(saved.progress)
            if saved.champion:
                self.champion = policy_file.from_arrays(
                    self.experiment.network, self.experiment.task.decoding, saved.champion
                )
        else:
            self.state = self.evolution.init(jax.random.wrap_key_data(stream(seed, 0)))
        self.earlier_seconds = self.ledger.seconds

    def run(self) -> dict[str, Any] | None:
        """Returns the result, in the process that writes."""
        ledger, health = self.ledger, console.Health()
        with contextlib.ExitStack() as stack:
            caught = stack.enter_context(_signals())
            if self.writes:
                (self.folder / RESULT).unlink(missing_ok=True)
                self.logs = stack.enter_context(Logs(self.folder, ledger.logs, ledger.generation))
                if not ledger.generation:
                    self.logs.summaries(0, board.opening(configs.read(self.folder / CONFIG)))
                    if self.experiment.start:  # so that evolving it further cannot end in something worse
                        self.validate()
            saved = pictured = time.monotonic()
            with console.Progress(ledger.generation, self.options.generations, self.quiet) as progress:
                while not (stopped := cluster.first_decision(self.reason_to_stop(caught), bool(caught))):
                    line, tied = self.generation()
                    if not self.writes:
                        continue
                    self.logs.line(line)
                    self.logs.summaries(ledger.generation, board.scalars(line))
                    progress.update(line)
                    health.watch(line, tied)
                    if self.champion and self.validation is not None and time.monotonic() - pictured > PICTURE_SECONDS:
                        self.logs.summaries(
                            ledger.generation, board.champion(self.experiment, self.champion, self.validation)
                        )
                        pictured, self.validation = time.monotonic(), None
                    if ledger.generation == 1 or time.monotonic() - saved >= self.options.checkpoint_seconds:
                        self.save()
                        saved = time.monotonic()
            if self.writes:
                self.save()
            if stopped == "signal":
                message = f"stopped after generation {ledger.generation}. To go on: {self.resume_command()}"
                raise Interrupted(message, caught[0] if caught else signal.SIGTERM)
            return self.finish(stopped) if self.writes else None

    def resume_command(self) -> str:
        if configs.made_in_python(configs.describe(self.experiment)["task"]):
            return f"ne.resume({str(self.folder)!r}, task=...)"
        return f"neuroevo resume {console.quoted(self.folder)}"

    def reason_to_stop(self, caught: list[int]) -> str | None:
        options, ledger = self.options, self.ledger
        if ledger.generation >= options.generations:
            return "generations"
        if (
            options.target is not None
            and ledger.validation_score is not None
            and ledger.validation_score >= options.target
        ):
            return "target"
        if options.minutes and ledger.generation and time.monotonic() - self.began >= 60 * options.minutes:
            return "minutes"
        return "signal" if caught else None

    def seconds(self) -> float:
        return self.earlier_seconds + time.monotonic() - self.began

    def generation(self) -> tuple[dict[str, Any], bool]:
        """One generation's line of metrics, and whether all its candidates tied."""
        ledger, before = self.ledger, time.monotonic()
        state, info = self.evolution.step(stream(self.seed, ledger.generation + 1), self.state)
        info = {name: plain(value) for name, value in jax.device_get(info).items()}
        if info.pop("diverged"):
            raise RunError(
                f"the strategy's state turned non-finite in generation {ledger.generation + 1}. The last checkpoint in "
                f"{self.folder} is intact. Lower --strategy.learning_rate or --strategy.sigma."
            )
        self.state, ledger.generation = state, ledger.generation + 1
        population, steps, tied = info.pop("evaluations"), info.pop("steps", None), info.pop("tied")
        ledger.evaluations += population
        line = {"generation": ledger.generation, "seconds": 0.0, "evaluations": ledger.evaluations, "firing_rate": None}
        speed = 1 / (time.monotonic() - before)
        line |= info | {"generations_per_second": speed}
        if steps:
            line["steps_per_second"] = speed * steps * population
        if ledger.generation % self.options.validate_every == 0:
            line |= self.validate()
        return line | {"seconds": self.seconds()}, tied

    def validate(self) -> dict[str, Any]:
        """Scores the search's centre, which becomes the champion unless an earlier one was better."""
        policy = self.evolution.policy(self.state)
        if not self.writes:
            return {}
        score = self.score(policy, "validation")
        value = score - self.options.spike_cost * (score.firing_rate or 0.0)
        best = self.ledger.validation_score
        if best is None or (math.isfinite(value) and value >= best):
            self.ledger.validation_score, self.ledger.champion_generation = plain(value), self.ledger.generation
            self.champion, self.validation = policy, score
        return {"validation_score": plain(value), "synaptic_operations": plain(score.synaptic_operations)}

    def score(self, policy: Any, split: str) -> Score:
        return self.scorer(policy, split, self.seed, getattr(self.options, f"{split}_episodes"))

    def save(self) -> None:
        self.ledger.logs, self.ledger.seconds = self.logs.sync(), self.seconds()
        champion = policy_file.arrays_of(self.champion) if self.champion else {}
        checkpoint.save(self.folder, Checkpoint(self.ledger, self.state.progress, champion))
        policy_file.save(self.champion or self.evolution.policy(self.state), self.folder / POLICY)

    def finish(self, stopped: str) -> dict[str, Any]:
        """Comes after the last checkpoint, so that a run which is extended is the same as one that never stopped."""
        ledger = self.ledger = dataclasses.replace(self.ledger)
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
            "devices": f"{jax.device_count()} x {device.device_kind}",
            "versions": {"neuroevo": neuroevo.__version__, "python": platform.python_version()}
            | {name: importlib.metadata.version(name) for name in ("jax", "jaxlib", "evosax", "numpy", "llvmlite")},
        }
        self.logs.summaries(ledger.generation, board.closing(configs.read(self.folder / CONFIG), result))
        files.write_json(self.folder / RESULT, result)
        if not self.quiet:
            print(console.summary(self.folder, result), flush=True)
        return result
