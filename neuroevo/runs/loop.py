"""The loop around a learner: validation, logs, checkpoints and stopping."""

import contextlib
import functools
import signal
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import jax

from neuroevo.base.errors import Interrupted, RunError, SimulatorError
from neuroevo.cluster import collectives
from neuroevo.engine import archive as archives
from neuroevo.engine import curriculum
from neuroevo.engine.archive import Archive
from neuroevo.engine.curriculum import Stage
from neuroevo.engine.experiment import Experiment
from neuroevo.engine.generation import Diagnostics
from neuroevo.engine.learner import LearnerState
from neuroevo.engine.scoring import Score
from neuroevo.formats import files, policy_file
from neuroevo.model.policy import Policy
from neuroevo.problems.levels import FULL
from neuroevo.reports import console, terminal
from neuroevo.reports.logs import Logs, plain
from neuroevo.runs import callback as callbacks
from neuroevo.runs import champion as champions
from neuroevo.runs import checkpoint, folder, members, result
from neuroevo.runs import config as configs
from neuroevo.runs.champion import Entry, Snapshot
from neuroevo.runs.checkpoint import Checkpoint, Counters
from neuroevo.runs.prepared import Prepared
from neuroevo.runs.signals import Abandoned, Signals
from neuroevo.search.goals import SCORE

if TYPE_CHECKING:
    from neuroevo.reports.tensorboard import Board

Line = dict[str, Any]  # of metrics.jsonl
TOGETHER_SECONDS = 0.25  # of generations that run in one dispatch. Signals, limits and logs wait for no more than that
PICTURE_SECONDS = 10.0, 120.0  # between the champion's panels in TensorBoard: at first, and at most


class Caller(NamedTuple):
    """What the command or program that started the run brings to it."""

    began: float  # by `time.monotonic`
    quiet: bool = False
    callback: callbacks.Callback | None = None


class Stretch(NamedTuple):
    """Generations that ran together, and are not logged yet."""

    after: Snapshot
    lines: list[Line]
    tied: list[bool]  # for each, whether all candidates were


class Loop:
    """A learner's generations, and the validations that choose its champion. It writes nothing."""

    what_is_saved = ""  # for the message of a failure

    def __init__(self, prepared: Prepared, caller: Caller) -> None:
        self.experiment, self.learner, self.scorer, self.archivist = prepared
        self.caller, self.options = caller, self.experiment.options
        # So that evolving further cannot end in something worse than a network that is good from the start.
        # With an archive, this also shows at once if the score lacks a metric.
        self.start_competes = any(x is not None for x in (self.experiment.start, self.learner.fit, self.archivist))
        self.finished = Snapshot()
        self.centre: Policy | None = None  # the learner's, when it was last asked
        self.asked_to_stop, self.together = False, 1  # how many generations the next dispatch may take
        self.earlier_seconds = 0.0

    def champion(self) -> Policy:
        """Runs from the start to the end in this process alone, with no logs, checkpoints or test."""
        self.finished = Snapshot(state=self.learner.init(self.options.seed))
        if self.start_competes:
            self.centre = self.learner.policy(self.state)
            self.finished = self.validated(self.finished)[0]
        while not self.rule_to_stop():
            after = self.advance(self.options.validate_every).after
            self.finished = self.validated(after)[0] if self.options.validates(after.generation) else after
        if not self.options.validates(self.finished.generation):
            self.centre = self.learner.policy(self.state)
            self.finished = self.validated(self.finished)[0]
        assert self.finished.champion is not None
        return self.finished.champion.entry.policy

    @property
    def state(self) -> LearnerState:
        assert self.finished.state is not None
        return self.finished.state

    def advance(self, most: int) -> Stretch:
        """Runs up to so many generations, and none beyond the next validation or the end."""
        before, options, began = self.finished, self.options, time.monotonic()
        validation = (before.generation // options.validate_every + 1) * options.validate_every
        generations = range(before.generation + 1, min(before.generation + most, validation, options.generations) + 1)
        stages = curriculum.stages(options, before.stage, generations)
        levels = [level for stage in stages if (level := curriculum.level(options, stage)) is not None]
        state, found = self.learner.advance(self.state, options.seed, generations, levels or None)
        if found[0].diverged:
            raise RunError(
                f"the strategy's state turned non-finite in generation {generations[0]}.{self.what_is_saved} "
                "Start anew with a lower --strategy.learning-rate or --strategy.sigma."
            )
        each, evaluations, lines = (time.monotonic() - began) / len(found), before.evaluations, []
        for generation, stage, diagnostics in zip(generations, stages, found, strict=False):
            evaluations += diagnostics.evaluations
            lines.append(_line(generation, evaluations, diagnostics, curriculum.level(options, stage), each))
            lines[-1]["seconds"] = self.seconds() - each * (len(found) - len(lines))
        # A callback sees each generation, and may stop the run after it.
        has_callback = self.caller.callback is not None
        self.together = 1 if has_callback else max(1, int(min(TOGETHER_SECONDS, options.checkpoint_seconds) / each))
        # It takes every process to compute the centre, so a callback in the first could not ask for it later.
        if generation == 1 or options.validates(generation) or (has_callback and jax.process_count() > 1):
            self.centre = self.learner.policy(state)
        after = before._replace(generation=generation, evaluations=evaluations, state=state, stage=stage)
        return Stretch(after, lines, [bool(diagnostics.tied) for diagnostics in found])

    def rule_to_stop(self) -> str | None:
        seconds = time.monotonic() - self.caller.began
        return champions.reason_to_stop(self.options, self.finished, seconds=seconds, asked=self.asked_to_stop)

    def seconds(self) -> float:
        return self.earlier_seconds + time.monotonic() - self.caller.began

    def validated(self, now: Snapshot, *, is_last: bool = False) -> tuple[Snapshot, Entry]:
        """`now` with its champion and any archive brought up to date, and the policy that competed."""
        assert now.state is not None
        if self.archivist:
            archive = self.archivist.updated(now.archive, now.state, self.options.seed, now.generation, whole=is_last)
            now = now._replace(archive=archive)
            if now.generation:  # a fresh network does nothing, and may well have no value
                members.warn_of_mistakes(self.options.goals, archive.values, is_last=is_last)
        entry = self.validate(now.generation, now.archive)
        return now._replace(champion=champions.choose(self.experiment, now.champion, entry)), entry

    def validate(self, generation: int, archive: Archive | None = None) -> Entry:
        """The centre of the search, or the member of an archive that has the best score."""
        assert self.centre is not None
        if archive is not None and len(archive.generations):
            best = int(archive.values[SCORE].argmax())
            policy = archive.policy(best, self.centre)
            return champions.enter(self.experiment, policy, int(archive.generations[best]), self.score(policy))
        entry = champions.enter(self.experiment, self.centre, generation, self.score(self.centre))
        if self.learner.fit is None:
            return entry
        fitted = self.learner.fit(self.centre)
        return champions.better_readout(entry, champions.enter(self.experiment, fitted, generation, self.score(fitted)))

    def score(self, policy: Policy, split: str = "validation", level: float = FULL) -> Score:
        episodes = self.options.test_episodes if split == "test" else self.options.validation_episodes
        return self.scorer(policy, split, self.options.seed, episodes, level)


class Training(Loop):
    """One seed in one folder, from its newest checkpoint or else from the start.

    Every process runs the learner. The first alone validates and writes.
    """

    def __init__(self, prepared: Prepared, place: Path, caller: Caller) -> None:
        super().__init__(prepared, caller)
        self.place, self.what_is_saved = place, f" The last checkpoint in {place} is intact."
        self.config, self.writes = configs.describe(self.experiment), collectives.is_first()
        self.quiet, self.health = caller.quiet or not self.writes, console.Health()
        self.reporter: Reporter | None = None  # only the first process has one
        self.saved_at = time.monotonic()

    def run(self, signals: Signals, resume_command: str) -> dict[str, Any]:
        """Returns the result."""
        alone = jax.process_count() == 1  # a process that left in mid-generation would leave the others waiting
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.explaining_failures(signals, resume_command))
            stack.enter_context(self.learner.evaluator.kept_ready(self.experiment.task))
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
            self.centre = self.learner.policy(self.state)
            collectives.first(self.save)
            if stopped == "signal":
                with contextlib.suppress(Abandoned), signals.abandoning(alone):
                    self.draw_early()
                raise Interrupted(self.farewell(resume_command), signals.first() or signal.SIGTERM)
            try:
                with signals.abandoning(alone):
                    return collectives.first(lambda: self.finish(stopped, resume_command))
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
            with console.if_slow(self.learner):
                state = self.learner.init(self.options.seed)
        else:
            state = self.learner.restore(saved.state)
        self.finished = Snapshot(counters.generation, counters.evaluations, state, None, Stage(*counters.stage))
        self.earlier_seconds = counters.seconds
        if saved is not None or self.start_competes:
            self.centre = self.learner.policy(state)
        collectives.first(lambda: self.open(stack, saved))

    def open(self, stack: contextlib.ExitStack, saved: Checkpoint | None) -> None:
        if saved is not None and saved.champion:
            self.finished = self.finished._replace(
                champion=champions.stored_champion(saved, self.experiment, self.score)
            )
        elif self.start_competes:
            self.finished = self.validated(self.finished._replace(generation=0))[0]
        if saved is not None and saved.archive and self.archivist:
            archive = self.archivist.revalidated(
                Archive.from_arrays(self.options.goals, saved.archive), self.options.seed
            )
            self.finished = self.finished._replace(archive=archive)
        folder.reopen(self.place)
        lengths, generation = {} if saved is None else saved.counters.logs, self.finished.generation
        logs = Logs(self.place / folder.METRICS, lengths, generation, validated=self.options.validates(generation))
        self.reporter = Reporter(self.experiment, self.config, stack.enter_context(logs))

    def evolve(self, signals: Signals) -> str:
        """Runs generations until there is a reason to stop, and returns it."""
        with console.Progress(self.finished.generation, self.options.generations, self.quiet) as self.progress:
            votes = collectives.everyone(functools.partial(self.vote, signals))
            while not any(reason for reason, _ in votes):
                stretch = self.advance(min(together for _, together in votes))
                votes = collectives.everyone(functools.partial(self.conclude, signals, stretch))
                if self.options.curriculum:  # the first process alone knows the validation scores
                    stage = Stage(*collectives.first(lambda: self.finished.stage))
                    self.finished = self.finished._replace(stage=stage)
        return next(reason for reason, _ in votes if reason)  # the first process's, or a signal to any

    def conclude(self, signals: Signals, stretch: Stretch) -> tuple[str | None, int]:
        if self.writes:
            for line, tied in zip(stretch.lines, stretch.tied, strict=True):
                self.health.watch(line, tied)
            self.record(stretch.after, stretch.lines)
        else:
            self.finished = stretch.after
        return self.vote(signals)

    def record(self, after: Snapshot, lines: list[Line]) -> None:
        assert self.reporter is not None and after.state is not None
        generation, state, last = after.generation, after.state, lines[-1]
        if self.options.validates(generation):
            after, entry = self.validated(after)
            last |= self.validation_metrics(entry, last.get("level")) | self.archive_metrics(after.archive)
        after = after._replace(
            stage=curriculum.following(self.options, after.stage, generation, last.get("level_score"))
        )
        last["seconds"] = self.seconds()
        if self.caller.callback is not None:
            last |= self.call_back(self.caller.callback, state, last)
        for line in lines:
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

    def archive_metrics(self, archive: Archive | None) -> Line:
        if archive is None:
            return {}
        found = archives.summary(self.options.goals, archive.values, archive.reference(self.options.goals))
        return {"members": len(archive.generations)} | {name: plain(x) for name, x in found.items()}

    def call_back(self, callback: callbacks.Callback, state: LearnerState, line: Line) -> Line:
        @functools.cache
        def current_policy() -> Policy:
            return self.centre if self.centre and jax.process_count() > 1 else self.learner.policy(state)

        logged, self.asked_to_stop = callbacks.call(callback, callbacks.Report(line, self.options.seed, current_policy))
        return logged

    def vote(self, signals: Signals) -> tuple[str | None, int]:
        """This process's reason to stop, if it has one, and the most generations that it would run before the next."""
        rule = self.rule_to_stop() if self.writes else None
        return rule or ("signal" if signals.first() else None), min(self.together, self.options.validate_every)

    def save(self) -> None:
        """Uses no device, since they may be busy with a generation that was abandoned."""
        if self.reporter is None or self.centre is None:
            return
        content = champions.to_checkpoint(self.finished, self.seconds(), self.reporter.logs.sync())
        checkpoint.save(self.place, content, configs.comparable(self.config))
        champion = self.finished.champion
        policy_file.save_policy(champion.entry.policy if champion else self.centre, self.place / folder.POLICY)
        if self.finished.archive:
            members.Stored(self.options.goals, self.finished.archive, None).write(self.place, self.options)
        self.saved_at = time.monotonic()

    def draw_early(self) -> None:
        """Pictures for a run that a signal has stopped. Before the first validation, they are of the centre."""
        if self.reporter is None or not self.finished.generation:
            return
        with contextlib.suppress(SimulatorError):  # a batch system signals the workers too
            champion = self.finished.champion
            self.reporter.draw(self.finished, champion.entry if champion else self.validate(self.finished.generation))

    def finish(self, stopped: str, resume_command: str) -> dict[str, Any]:
        """Comes after the last checkpoint, so that a run which is extended is the same as one that never stopped."""
        assert self.reporter is not None and self.centre is not None
        generation, last = self.finished.generation, {}
        if self.finished.champion is None or self.archivist or not self.options.validates(generation):
            self.finished, entry = self.validated(self.finished, is_last=True)
            if not self.options.validates(generation):
                last = {"validation_score": plain(entry.value)}
                self.reporter.logs.add_to_line(generation, last)
        champion = self.finished.champion
        assert champion is not None
        result.warn_if_unfinished(self.options, self.finished)
        policy_file.save_policy(champion.entry.policy, self.place / folder.POLICY)
        test = self.score(champion.entry.policy, "test")
        self.reporter.draw(self.finished, champion.entry)
        of_archive = self.test_members()
        run = result.of_run(self.options, self.finished, self.learner.parameters, stopped, self.seconds())
        task = self.experiment.task
        idle = result.of_doing_nothing(task, champion.entry.policy, functools.partial(self.score, split="test"))
        content = result.of_test(test) | result.of_baselines(task) | idle | of_archive | run | result.of_machine()
        self.reporter.board.close(content, last, self.centre)
        files.write_json(self.place / folder.RESULT, content)
        if not self.quiet:
            terminal.say(console.summary(self.place, content))
            was_improving = champions.last_progress(champion) > 0.75 * generation
            if stopped == "generations" and self.options.stop_early and was_improving:
                terminal.say(console.how_to_go_on(resume_command, 2 * generation))
        return content

    def test_members(self) -> dict[str, Any]:
        """Writes their files, and gives their part of the result."""
        if self.archivist is None or (archive := self.finished.archive) is None:
            return {}
        test, _ = self.archivist.measured(archive.policies, "test", self.options.seed)
        stored = members.Stored(self.options.goals, archive, test)
        stored.write(self.place, self.options)
        return stored.result()


def _line(generation: int, evaluations: int, diagnostics: Diagnostics, level: float | None, seconds: float) -> Line:
    """The metrics of a generation that took this long."""
    line = {"generation": generation, "seconds": 0.0, "evaluations": evaluations, "firing_rate": None}
    line |= {name: plain(value) for name, value in diagnostics.metrics.items()}
    if level is not None:
        line["level"] = level
    line["generations_per_second"] = 1 / seconds
    if steps := plain(diagnostics.steps):
        line["steps_per_second"] = steps * diagnostics.evaluations / seconds
    return line


class Reporter:
    """Hands a run's values to its log file, its progress bar and TensorBoard."""

    def __init__(self, experiment: Experiment, config: dict[str, Any], logs: Logs) -> None:
        self.experiment, self.config, self.logs = experiment, config, logs
        self._pictured: Entry | None = None
        self._pictured_at, self._picture_gap = time.monotonic(), PICTURE_SECONDS[0]

    @functools.cached_property
    def board(self) -> "Board":
        from neuroevo.reports.tensorboard import Board  # slow to import, and the first generation need not wait

        return Board(self.logs, self.experiment, configs.text(self.config), configs.flatten(self.config))

    def generation(self, line: Line, after: Snapshot, centre: Policy | None, progress: console.Progress) -> None:
        self.logs.line(line)
        progress.update(line)
        with progress.paused():  # the first time, this imports it
            board = self.board
        board.generation(line, centre, after.champion and plain(after.champion.entry.value))

    def draw_if_due(self, snapshot: Snapshot) -> None:
        if snapshot.champion and time.monotonic() - self._pictured_at > self._picture_gap:
            self.draw(snapshot, snapshot.champion.entry)

    def draw(self, now: Snapshot, entry: Entry) -> None:
        """The panels of a validated policy, unless TensorBoard has them, and that of any archive."""
        if now.archive:
            self.board.archive(now.generation, now.archive.values)
        if entry is not self._pictured:
            self.board.pictures(now.generation, entry.policy, entry.validation)
        if now.archive or entry is not self._pictured:
            self._pictured = entry
            self._pictured_at, self._picture_gap = time.monotonic(), min(2 * self._picture_gap, PICTURE_SECONDS[1])
