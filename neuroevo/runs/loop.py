"""The loop around a learner's step: validation, logs, checkpoints and stopping."""

import contextlib
import functools
import signal
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax

from neuroevo.base.errors import Interrupted, RunError, SimulatorError
from neuroevo.cluster import collectives
from neuroevo.engine import curriculum
from neuroevo.engine.curriculum import Stage
from neuroevo.engine.learner import LearnerState
from neuroevo.engine.scoring import Score, stream
from neuroevo.formats import files, policy_file
from neuroevo.model.policy import Policy
from neuroevo.problems.levels import FULL
from neuroevo.reports import console, terminal
from neuroevo.reports.logs import Logs, plain
from neuroevo.runs import callback as callbacks
from neuroevo.runs import champion as champions
from neuroevo.runs import checkpoint, folder, result, snapshot, stopping
from neuroevo.runs import config as configs
from neuroevo.runs.champion import Entry
from neuroevo.runs.checkpoint import Checkpoint, Counters
from neuroevo.runs.prepared import Prepared
from neuroevo.runs.reporting import Line, Reporter, line_of
from neuroevo.runs.signals import Abandoned, Signals
from neuroevo.runs.snapshot import Snapshot


class Caller(NamedTuple):
    """What the command or program that started the run brings to it."""

    began: float  # by `time.monotonic`
    quiet: bool = False
    callback: callbacks.Callback | None = None


class Training:
    """One seed in one folder, from its newest checkpoint or else from the start.

    Every process runs the learner. The first alone validates and writes.
    """

    def __init__(self, prepared: Prepared, place: Path, caller: Caller) -> None:
        self.experiment, self.learner, self.scorer = prepared
        self.place, self.caller, self.options = place, caller, self.experiment.options
        self.config, self.writes = configs.describe(self.experiment), collectives.is_first()
        self.quiet, self.health = caller.quiet or not self.writes, console.Health()
        self.finished = Snapshot()
        self.centre: Policy | None = None  # the learner's, when it was last asked
        self.logs_are_open = self.asked_to_stop = False
        self.earlier_seconds, self.saved_at = 0.0, time.monotonic()

    def run(self, signals: Signals, resume_command: str) -> dict[str, Any]:
        """Returns the result."""
        alone = jax.process_count() == 1  # a process that left in mid-generation would leave the others waiting
        with contextlib.ExitStack() as stack:
            if (simulator := self.experiment.task.simulator) is not None:
                stack.enter_context(self.explaining_failures(signals, resume_command))
                stack.enter_context(simulator.workers)
            try:
                with signals.abandoning(alone):
                    self.begin(stack)
                    stopped = self.evolve(signals)
            except Abandoned as stop:
                self.save()
                raise Abandoned(self.farewell(resume_command), stop.number) from None
            except Exception as error:
                if not isinstance(error, OSError):  # or saving is what failed
                    self.save()
                raise
            self.centre = self.learner.policy(self.finished.state)
            collectives.first(self.save)
            if stopped == "signal":
                raise Interrupted(self.farewell(resume_command), signals.first() or signal.SIGTERM)
            try:
                with signals.abandoning(alone):
                    return collectives.first(lambda: self.finish(stopped))
            except Abandoned as stop:
                raise Abandoned(self.farewell(resume_command), stop.number) from None

    @contextlib.contextmanager
    def explaining_failures(self, signals: Signals, resume_command: str) -> Iterator[None]:
        try:
            yield
        except SimulatorError as error:
            if number := signals.first():  # a batch system signals every process, and so ends the workers
                raise Interrupted(self.farewell(resume_command), number) from None
            raise SimulatorError(f"{error}\nThe run {self.farewell(resume_command)}") from None

    def farewell(self, resume_command: str) -> str:
        return f"stopped after generation {self.finished.generation}. To go on: {resume_command}"

    def begin(self, stack: contextlib.ExitStack) -> None:
        found: list[Checkpoint | None] = []
        shapes = self.learner.state_shapes
        collectives.everyone(lambda: found.append(checkpoint.load(self.place, shapes, repair=self.writes)))
        (saved,) = found
        counters = Counters() if saved is None else saved.counters
        collectives.require_same({"the saved generation": counters.generation}, f"All must see the same {self.place}.")
        if saved is None:
            with console.if_slow(self.learner.population):
                state = self.learner.init(stream(self.options.seed, 0))
        else:
            state = self.learner.restore(saved.state)
        self.finished = Snapshot(counters.generation, counters.evaluations, state, None, Stage(*counters.stage))
        self.earlier_seconds = counters.seconds
        if saved is not None or self.experiment.start is not None:
            self.centre = self.learner.policy(state)
        collectives.first(lambda: self.open(stack, saved))

    def open(self, stack: contextlib.ExitStack, saved: Checkpoint | None) -> None:
        champion = None
        if saved is not None and saved.champion:
            champion = snapshot.stored_champion(saved, self.experiment, self.score)
        elif self.experiment.start is not None:  # so that evolving it further cannot end in something worse
            champion = champions.choose(self.experiment, None, self.validate(0))
        self.finished = self.finished._replace(champion=champion)
        folder.reopen(self.place)
        lengths = {} if saved is None else saved.counters.logs
        logs = stack.enter_context(Logs(self.place / folder.METRICS, lengths, self.finished.generation))
        self.reporter, self.logs_are_open = Reporter(self.experiment, self.config, logs), True

    def evolve(self, signals: Signals) -> str:
        """Runs generations until there is a reason to stop, and returns it."""
        with console.Progress(self.finished.generation, self.options.generations, self.quiet) as self.progress:
            reasons = collectives.everyone(functools.partial(self.reason_to_stop, signals))
            while not any(reasons):
                reasons = collectives.everyone(functools.partial(self.conclude, signals, *self.step()))
                if self.options.curriculum:  # the first process alone knows the validation scores
                    stage = Stage(*collectives.first(lambda: self.finished.stage))
                    self.finished = self.finished._replace(stage=stage)
        return next(filter(None, reasons))  # the first process's, or a signal to any

    def step(self) -> tuple[Snapshot, Line, bool]:
        """Runs a generation. Gives what follows it, its metrics, and whether all candidates were tied."""
        before, began = self.finished, time.monotonic()
        generation, level = before.generation + 1, curriculum.level(self.options, before.stage)
        state, diagnostics = self.learner.step(stream(self.options.seed, generation), before.state, level)
        if diagnostics.diverged:
            raise RunError(
                f"the strategy's state turned non-finite in generation {generation}. The last checkpoint in "
                f"{self.place} is intact. Start anew with a lower --strategy.learning-rate or --strategy.sigma."
            )
        after = before._replace(
            generation=generation, evaluations=before.evaluations + diagnostics.evaluations, state=state
        )
        line = line_of(after, diagnostics, level, time.monotonic() - began)
        # It takes every process to compute the centre, so a callback in the first could not ask for it later.
        for_callback = self.caller.callback is not None and jax.process_count() > 1
        if generation == 1 or self.options.validates(generation) or for_callback:
            self.centre = self.learner.policy(state)
        return after, line, bool(diagnostics.tied)

    def conclude(self, signals: Signals, after: Snapshot, line: Line, tied: bool) -> str | None:
        if self.writes:
            self.health.watch(line, tied)
            self.record(after, line)
        else:
            self.finished = after
        return self.reason_to_stop(signals)

    def record(self, after: Snapshot, line: Line) -> None:
        generation = after.generation
        if self.options.validates(generation):
            entry = self.validate(generation)
            after = after._replace(champion=champions.choose(self.experiment, after.champion, entry))
            line |= self.validation_metrics(entry, line.get("level"))
        stage = curriculum.following(self.options, after.stage, generation, line.get("level_score"))
        after = after._replace(stage=stage)
        line["seconds"] = self.seconds()
        if self.caller.callback is not None:
            line |= self.call_back(self.caller.callback, after.state, line)
        self.reporter.generation(line, after, self.centre, self.progress)
        self.finished = after
        self.reporter.draw_if_due(after)
        due = generation == 1 or time.monotonic() - self.saved_at >= self.options.checkpoint_seconds
        if due and not self.rule_to_stop():  # a stop saves anyway, and the checkpoint before should be an older one
            self.save()

    def validation_metrics(self, entry: Entry, level: float | None) -> Line:
        operations = entry.validation.synaptic_operations
        metrics = {"validation_score": plain(entry.value), "synaptic_operations": plain(operations)}
        if level is not None:
            at_level = entry.validation if level == FULL else self.score(entry.policy, level=level)
            metrics["level_score"] = plain(float(at_level))
        return metrics

    def call_back(self, callback: callbacks.Callback, state: LearnerState, line: Line) -> Line:
        @functools.cache
        def current_policy() -> Policy:
            return self.centre if self.centre and jax.process_count() > 1 else self.learner.policy(state)

        logged, self.asked_to_stop = callbacks.call(callback, callbacks.Report(line, self.options.seed, current_policy))
        return logged

    def reason_to_stop(self, signals: Signals) -> str | None:
        rule = self.rule_to_stop() if self.writes else None
        return rule or ("signal" if signals.first() else None)

    def rule_to_stop(self) -> str | None:
        seconds = time.monotonic() - self.caller.began
        return stopping.rule(self.options, self.finished, seconds=seconds, asked=self.asked_to_stop)

    def seconds(self) -> float:
        return self.earlier_seconds + time.monotonic() - self.caller.began

    def validate(self, generation: int) -> Entry:
        assert self.centre is not None
        return champions.enter(self.experiment, self.centre, generation, self.score(self.centre))

    def score(self, policy: Policy, split: str = "validation", level: float = FULL) -> Score:
        episodes = self.options.test_episodes if split == "test" else self.options.validation_episodes
        return self.scorer(policy, split, self.options.seed, episodes, level)

    def save(self) -> None:
        """Uses no device, since they may be busy with a generation that was abandoned."""
        if not self.logs_are_open or self.centre is None:
            return
        content = snapshot.to_checkpoint(self.finished, self.seconds(), self.reporter.logs.sync())
        checkpoint.save(self.place, content, configs.comparable(self.config))
        champion = self.finished.champion
        policy_file.save(champion.entry.policy if champion else self.centre, self.place / folder.POLICY)
        self.saved_at = time.monotonic()

    def finish(self, stopped: str) -> dict[str, Any]:
        """Comes after the last checkpoint, so that a run which is extended is the same as one that never stopped."""
        generation, champion = self.finished.generation, self.finished.champion
        if champion is None or not self.options.validates(generation):
            champion = champions.choose(self.experiment, champion, self.validate(generation))
            self.finished = self.finished._replace(champion=champion)
        result.warn_if_unfinished(self.options, self.finished)
        policy_file.save(champion.entry.policy, self.place / folder.POLICY)
        test = self.score(champion.entry.policy, "test")
        self.reporter.draw(self.finished)
        run = result.of_run(self.options, self.finished, self.learner.parameters, stopped, self.seconds())
        content = result.of_test(test) | run | result.of_machine()
        assert self.centre is not None
        self.reporter.close(content, self.centre)
        files.write_json(self.place / folder.RESULT, content)
        if not self.quiet:
            terminal.say(console.summary(self.place, content))
        return content
