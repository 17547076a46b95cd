"""The loop around a learner's step: validation, logs, checkpoints and stopping."""

import contextlib
import functools
import signal
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import jax

from neuroevo.base.errors import Interrupted, RunError, SimulatorError
from neuroevo.cluster import collectives
from neuroevo.engine import curriculum
from neuroevo.engine.curriculum import Stage
from neuroevo.engine.learner import Diagnostics, LearnerState
from neuroevo.engine.scoring import Score, stream
from neuroevo.formats import files, policy_file
from neuroevo.model import trimming
from neuroevo.model.policy import Policy
from neuroevo.problems.levels import FULL
from neuroevo.reports import console, terminal
from neuroevo.reports.logs import Logs, plain
from neuroevo.runs import callback as callbacks
from neuroevo.runs import champion as champions
from neuroevo.runs import checkpoint, folder, result
from neuroevo.runs import config as configs
from neuroevo.runs.champion import Champion, Entry
from neuroevo.runs.checkpoint import Checkpoint, Counters
from neuroevo.runs.prepared import Prepared
from neuroevo.runs.signals import Abandoned, Signals

if TYPE_CHECKING:
    from neuroevo.reports.board import Board

PICTURE_SECONDS = 120.0  # between the champion's panels in TensorBoard
Line = dict[str, Any]  # of metrics.jsonl


class Caller(NamedTuple):
    """What the command or program that started the run brings to it."""

    began: float  # by `time.monotonic`
    quiet: bool = False
    callback: callbacks.Callback | None = None


class Finished(NamedTuple):
    """The run after a whole generation. It is replaced in one go, so it can be saved whatever interrupts the next."""

    generation: int
    evaluations: int
    state: LearnerState
    champion: Champion | None  # None before the first validation, and in every process but the first
    stage: Stage  # of the curriculum, for the next generation


class Training:
    """One seed in one folder, from its newest checkpoint or else from the start.

    Every process runs the learner. The first alone validates and writes.
    """

    def __init__(self, prepared: Prepared, place: Path, caller: Caller) -> None:
        self.experiment, self.learner, self.scorer = prepared
        self.place, self.caller, self.options = place, caller, self.experiment.options
        self.config, self.writes = configs.describe(self.experiment), collectives.is_first()
        self.quiet, self.health = caller.quiet or not self.writes, console.Health()
        self.finished = Finished(0, 0, None, None, Stage())
        self.centre: Policy | None = None  # the learner's, when it was last asked
        self.logs_are_open = self.asked_to_stop = False
        self.earlier_seconds = 0.0
        self.saved_at = self.pictured_at = time.monotonic()
        self.pictured: Entry | None = None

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
        self.finished = Finished(counters.generation, counters.evaluations, state, None, Stage(*counters.stage))
        self.earlier_seconds = counters.seconds
        if saved is not None or self.experiment.start is not None:
            self.centre = self.learner.policy(state)
        collectives.first(lambda: self.open(stack, saved))

    def open(self, stack: contextlib.ExitStack, saved: Checkpoint | None) -> None:
        if saved is not None and saved.champion:
            self.finished = self.finished._replace(champion=self.stored_champion(saved))
        elif self.experiment.start is not None:  # so that evolving it further cannot end in something worse
            self.finished = self.finished._replace(champion=champions.choose(self.experiment, None, self.validate(0)))
        folder.reopen(self.place)
        lengths = {} if saved is None else saved.counters.logs
        self.logs = stack.enter_context(Logs(self.place / folder.METRICS, lengths, self.finished.generation))
        self.logs_are_open = True

    @functools.cached_property
    def board(self) -> "Board":
        with self.progress.paused():  # it is slow to import, and the first generation need not wait for it
            from neuroevo.reports.board import Board

        return Board(self.logs, self.experiment, configs.text(self.config), configs.flatten(self.config))

    def stored_champion(self, saved: Checkpoint) -> Champion:
        """Scored again, on the same episodes. If the task has changed in any way, its old scores mean nothing."""
        counters = saved.counters
        assert counters.champion_generation is not None
        policy = policy_file.from_arrays(self.experiment.network, self.experiment.task.decoding, saved.champion)
        entry = champions.enter(self.experiment, policy, counters.champion_generation, self.score(policy, "validation"))
        if counters.best_validation is None or plain(entry.value) != counters.validation_score:
            return Champion(entry, entry.value, counters.generation)
        return Champion(entry, counters.best_validation, counters.best_generation or counters.champion_generation)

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

    def step(self) -> tuple[Finished, Line, bool]:
        """Runs a generation. Gives what follows it, its metrics, and whether all candidates were tied."""
        before, began = self.finished, time.monotonic()
        generation = before.generation + 1
        key, level = stream(self.options.seed, generation), curriculum.level(self.options, before.stage)
        if self.options.curriculum and self.learner.step_at:
            state, diagnostics = self.learner.step_at(key, before.state, level)
            diagnostics.metrics["level"] = level
        else:
            state, diagnostics = self.learner.step(key, before.state)
        if diagnostics.diverged:
            raise RunError(
                f"the strategy's state turned non-finite in generation {generation}. The last checkpoint in "
                f"{self.place} is intact. Start anew with a lower --strategy.learning-rate or --strategy.sigma."
            )
        after = before._replace(
            generation=generation, evaluations=before.evaluations + diagnostics.evaluations, state=state
        )
        line = _line(after, diagnostics, time.monotonic() - began)
        # It takes every process to compute the centre, so a callback in the first could not ask for it later.
        for_callback = self.caller.callback is not None and jax.process_count() > 1
        if generation == 1 or self.validates(generation) or for_callback:
            self.centre = self.learner.policy(state)
        return after, line, bool(diagnostics.tied)

    def conclude(self, signals: Signals, after: Finished, line: Line, tied: bool) -> str | None:
        if self.writes:
            self.health.watch(line, tied)
            self.record(after, line)
        else:
            self.finished = after
        return self.reason_to_stop(signals)

    def record(self, after: Finished, line: Line) -> None:
        generation = after.generation
        if self.validates(generation):
            entry = self.validate(generation)
            after = after._replace(champion=champions.choose(self.experiment, after.champion, entry))
            line["validation_score"] = plain(entry.value)
            line["synaptic_operations"] = plain(entry.validation.synaptic_operations)
            if self.options.curriculum:
                at_level = (
                    entry.validation if line["level"] == FULL else self.score(entry.policy, "validation", line["level"])
                )
                line["level_score"] = plain(float(at_level))
        after = after._replace(
            stage=curriculum.following(self.options, after.stage, generation, line.get("level_score"))
        )
        line["seconds"] = self.seconds()
        if self.caller.callback is not None:
            line |= self.call_back(self.caller.callback, after.state, line)
        self.logs.line(line)
        self.progress.update(line)
        self.board.generation(line, self.centre, after.champion and plain(after.champion.entry.value))
        self.finished = after
        if time.monotonic() - self.pictured_at > PICTURE_SECONDS:
            self.draw()
        due = generation == 1 or time.monotonic() - self.saved_at >= self.options.checkpoint_seconds
        if due and not self.rule_to_stop():  # a stop saves anyway, and the checkpoint before should be an older one
            self.save()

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
        options, (generation, _, _, champion, stage) = self.options, self.finished
        if champion and not champion.entry.sparse_enough:  # it only stands in, and can reach no target
            champion = None
        if champion and options.target is not None and champion.entry.value >= options.target:
            return "target"
        if generation >= options.generations:
            return "generations"
        if self.asked_to_stop:
            return "callback"
        progressed = max(champion.best_generation if champion else generation, stage.generation)
        stalled = options.patience and generation - progressed >= options.patience
        if stalled and self.validates(generation):
            return "patience"
        if options.minutes and generation and time.monotonic() - self.caller.began >= 60 * options.minutes:
            return "minutes"
        return None

    def seconds(self) -> float:
        return self.earlier_seconds + time.monotonic() - self.caller.began

    def validates(self, generation: int) -> bool:
        return generation % self.options.validate_every == 0

    def validate(self, generation: int) -> Entry:
        assert self.centre is not None
        return champions.enter(self.experiment, self.centre, generation, self.score(self.centre, "validation"))

    def score(self, policy: Policy, split: str, level: float = FULL) -> Score:
        episodes = self.options.test_episodes if split == "test" else self.options.validation_episodes
        return self.scorer(policy, split, self.options.seed, episodes, level)

    def draw(self) -> None:
        """The champion's panels, unless TensorBoard has them."""
        generation, _, _, champion, _ = self.finished
        if champion and champion.entry is not self.pictured:
            policy, _, validation, *_ = self.pictured = champion.entry
            self.board.pictures(generation, policy, validation)
            self.pictured_at = time.monotonic()

    def save(self) -> None:
        """Uses no device, since they may be busy with a generation that was abandoned."""
        if not self.logs_are_open or self.centre is None:
            return
        generation, evaluations, state, champion, stage = self.finished
        counters = Counters(generation, self.seconds(), evaluations, stage=stage, logs=self.logs.sync())
        if champion:
            counters.champion_generation, counters.best_generation = champion.entry.generation, champion.best_generation
            counters.validation_score, counters.best_validation = map(
                plain, (champion.entry.value, champion.best_value)
            )
        arrays = policy_file.arrays_of(champion.entry.policy) if champion else {}
        checkpoint.save(self.place, Checkpoint(counters, state, arrays), configs.comparable(self.config))
        policy_file.save(champion.entry.policy if champion else self.centre, self.place / folder.POLICY)
        self.saved_at = time.monotonic()

    def finish(self, stopped: str) -> dict[str, Any]:
        """Comes after the last checkpoint, so that a run which is extended is the same as one that never stopped."""
        generation, evaluations, _, champion, stage = self.finished
        if champion is None or not self.validates(generation):
            champion = champions.choose(self.experiment, champion, self.validate(generation))
            self.finished = self.finished._replace(champion=champion)
        if not champion.entry.sparse_enough:
            message = f"pruning ends in generation {self.options.prune_until}, so the champion is not yet as sparse"
            warnings.warn(f"{message} as was asked. Resume the run to finish it.", stacklevel=1)
        policy_file.save(champion.entry.policy, self.place / folder.POLICY)
        test = self.score(champion.entry.policy, "test")
        self.draw()
        content = {
            **result.of_test(test),
            "validation_score": plain(champion.entry.value),
            "parameters": self.learner.parameters,
            "synapses": trimming.synapses(champion.entry.policy),
            "evaluations": evaluations,
            "generations": generation,
            "champion_generation": champion.entry.generation,
            "stopped": stopped,
            "seed": self.options.seed,
            "seconds": self.seconds(),
            "backend": self.options.backend,
            **result.of_machine(),
        }
        if self.options.curriculum:
            content["level"] = level = curriculum.level(self.options, stage)
            if level < FULL:
                message = f"the curriculum ended at level {level:.3g}, but the champion is chosen and tested at 1."
                warnings.warn(message, stacklevel=1)
        assert self.centre is not None
        self.board.close(content, self.centre)
        files.write_json(self.place / folder.RESULT, content)
        if not self.quiet:
            terminal.say(console.summary(self.place, content))
        return content


def _line(after: Finished, diagnostics: Diagnostics, seconds: float) -> Line:
    line = {"generation": after.generation, "seconds": 0.0, "evaluations": after.evaluations, "firing_rate": None}
    line |= {name: plain(value) for name, value in diagnostics.metrics.items()}
    line["generations_per_second"] = 1 / seconds
    if steps := plain(diagnostics.steps):
        line["steps_per_second"] = steps * diagnostics.evaluations / seconds
    return line
