"""Works through the report's cases within a time budget, and rewrites its file after each.

Compiling takes most of the time, so cases go in waves, with a worker process for each case of a wave. This process
never starts JAX's back end: it would claim most of a GPU's memory, which the workers need.
"""

import collections
import contextlib
import fnmatch
import itertools
import json
import math
import os
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from pathlib import Path

import neuroevo as ne
from neuroevo.bench import cases
from neuroevo.bench.cases import Case, Machine, Mode
from neuroevo.bench.worker import GRACE_SECONDS, Outcome, Worker
from neuroevo.engine.backend_choice import ENOUGH, Parity
from neuroevo.formats import files

CASE_SHARE = 1 / 4  # of the budget, after which a case is stopped
LEAST_CASE_SECONDS = 120.0  # or compiling would be taken for a hang
CLOSING_SECONDS = 2 * GRACE_SECONDS + 4  # for starting this process, and stopping the last workers
PATIENCE = 2  # waves in which a pallas case may time out before the others that use it go last
CROWDED = ("RESOURCE_EXHAUSTED", "Unable to initialize backend")  # errors that other workers may have caused
REHEARSAL = (
    "**A rehearsal on a CPU.** Sizes are tiny and pallas is interpreted, so no time or score here means anything."
)

Outcomes = Mapping[tuple[str, ...], Outcome]  # by each case's path
Row = Sequence[str]
ABSENT = Outcome("not reached")


class Crew:
    """The workers for the present mode. Those of the mode before are closed, which frees the device's memory."""

    def __init__(self) -> None:
        self._mode: Mode | None = None
        self._workers: list[Worker] = []

    def workers(self, mode: Mode, count: int) -> list[Worker]:
        if mode != self._mode:
            self.close()
            self._mode = mode
        self._workers += [Worker(_environment(mode)) for _ in range(count - len(self._workers))]
        return self._workers[:count]

    def close(self) -> None:
        while self._workers:
            self._workers.pop().close()


def write(path: Path, minutes: float, only: Sequence[str], tell: Callable[[str], None]) -> list[Outcome]:
    """Writes Markdown, or JSON if `path` ends in .json, and gives every case's outcome.

    Args:
        path: the report's file.
        minutes: the budget for all cases.
        only: if not empty, the cases whose names start with one of these patterns.
        tell: is given a line after each case.
    """
    deadline = time.monotonic() + 60 * minutes - CLOSING_SECONDS
    limit = max(60 * minutes * CASE_SHARE, LEAST_CASE_SECONDS)
    _require_writable(path)
    with contextlib.closing(Crew()) as crew:
        examined = crew.workers("untimed", 1)[0].call(cases.examine, min(limit, deadline - time.monotonic()))
        if examined.status != "done":
            _save(path, None, {("device",): examined})
            return [examined]
        machine = examined.value
        chosen = select(cases.plan(machine), only)
        chosen = [case._replace(call=partial(cases.on_platform, machine.platform, case.call)) for case in chosen]
        outcomes = {case.path: ABSENT for case in chosen}
        _save(path, machine, outcomes)
        with contextlib.closing(work_through(chosen, crew, machine.workers, limit, deadline)) as results:
            for case, outcome in results:
                outcomes[case.path] = outcome
                _save(path, machine, outcomes)
                count = sum(each is not ABSENT for each in outcomes.values())
                tell(f"{count}/{len(chosen)} {case.name}: {outcome.status} in {outcome.seconds:.1f} s")
    return list(outcomes.values())


def work_through(
    plan: Sequence[Case], crew: Crew, width: int, limit: float, deadline: float
) -> Generator[tuple[Case, Outcome], None, None]:
    """Runs waves of up to `width` cases, each for at most `limit` seconds, until `time.monotonic()` is `deadline`."""
    waiting, hangs = list(plan), 0
    while waiting and time.monotonic() < deadline:
        if hangs >= PATIENCE:  # a kernel that always hangs must not use up the time of the other back ends
            waiting.sort(key=lambda case: case.pallas)
        mode, alike = next(itertools.groupby(waiting, lambda case: case.mode))
        wave = list(alike)[: 1 if mode == "alone" else width]
        waiting, hung = waiting[len(wave) :], False
        for case, outcome in _run_wave(wave, crew.workers(mode, len(wave)), limit, deadline):
            if outcome.status == "timed out" and time.monotonic() >= deadline:
                continue  # the budget ended, through no fault of this case
            hung |= outcome.status == "timed out" and case.pallas
            if len(wave) > 1 and outcome.status == "failed" and any(text in outcome.detail for text in CROWDED):
                place = next((i for i, other in enumerate(waiting) if other.mode == "alone"), len(waiting))
                waiting.insert(place, case._replace(mode="alone"))
            yield case, outcome
        hangs += hung


def _run_wave(
    wave: Sequence[Case], workers: Sequence[Worker], limit: float, deadline: float
) -> Iterator[tuple[Case, Outcome]]:
    """Starts the cases together. When all have compiled, those that are to be timed get the device in turn."""
    compiled, seconds = [], min(limit, deadline - time.monotonic())
    with ThreadPoolExecutor(len(wave)) as threads:
        pairs = zip(wave, workers, strict=True)
        calls = {threads.submit(worker.call, case.call, seconds): (case, worker) for case, worker in pairs}
        try:
            for call in as_completed(calls):
                (case, worker), outcome = calls[call], call.result()
                if outcome.status == "compiled":
                    compiled.append((case, worker, outcome))
                else:
                    yield case, outcome
        except BaseException:  # such as Ctrl-C, which must not wait for the calls
            for worker in workers:
                worker.interrupt()
            raise
    for case, worker, first in compiled:
        if (left := deadline - time.monotonic()) > 0:
            outcome = worker.call(None, min(limit, left))
            detail = f"{first.detail}\n{outcome.detail}".strip()
            yield case, outcome._replace(seconds=first.seconds + outcome.seconds, detail=detail)


def select(plan: Sequence[Case], patterns: Sequence[str]) -> list[Case]:
    def matches(case: Case, pattern: str) -> bool:
        return fnmatch.fnmatchcase(case.name, f"{pattern}*")

    for pattern in patterns:
        if not any(matches(case, pattern) for case in plan):
            examples = {case.path[0]: case.name for case in reversed(plan)}
            raise ne.UsageError(f"no case's name starts with {pattern!r}. Some are: {', '.join(examples.values())}.")
    return [case for case in plan if not patterns or any(matches(case, pattern) for pattern in patterns)]


def _environment(mode: Mode) -> dict[str, str]:
    """The baseline uses one device, so the rest must too. And a compilation cache would falsify the start-up times."""
    first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    own = {"CUDA_VISIBLE_DEVICES": first_gpu, "JAX_NUM_CPU_DEVICES": "1", "JAX_ENABLE_COMPILATION_CACHE": "false"}
    if mode != "alone":
        own["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    if mode == "untimed":  # XLA would compile and time many variants of each matrix product
        own["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_gpu_autotune_level=0".strip()
    return {**os.environ, **own}


def _require_writable(path: Path) -> None:
    if path.exists() and not path.is_file():
        raise ne.UsageError(f"{path} is no plain file. Give --report a file's name, such as report.md.")
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise ne.UsageError(f"cannot write {path}: {path.parent} is no writable folder. Choose another --report.")


def _save(path: Path, machine: Machine | None, outcomes: Outcomes) -> None:
    """Replaces the file in one step, so that it is whole whenever the command is stopped."""
    render = as_json if path.suffix.lower() == ".json" else as_markdown
    files.write(path, render(machine, outcomes))


def summary(outcomes: Iterable[Outcome]) -> str:
    counts = collections.Counter(map(_status, outcomes))
    return "Cases: " + ", ".join(f"{count} {status}" for status, count in counts.items()) + "."


def _status(outcome: Outcome) -> str:
    if isinstance(outcome.value, Parity) and not outcome.value.sound:
        return "DISAGREED"
    return outcome.status


def as_json(machine: Machine | None, outcomes: Outcomes) -> str:
    def entry(outcome: Outcome) -> dict[str, object]:
        measured = outcome.value._asdict() if outcome.value else {}
        finite = {key: None if isinstance(x, float) and not math.isfinite(x) else x for key, x in measured.items()}
        return {"status": _status(outcome), "seconds": outcome.seconds, "detail": outcome.detail, "measured": finite}

    head = {"machine": machine.description, "rehearsal": machine.rehearsal} if machine else {}
    return json.dumps({**head, "cases": {"/".join(path): entry(x) for path, x in outcomes.items()}}, indent=2) + "\n"


def as_markdown(machine: Machine | None, outcomes: Outcomes) -> str:
    parts = ["# neuroevo on " + (machine.description if machine else "a device that did not start")]
    if machine and machine.rehearsal:
        parts.append(REHEARSAL)
    parts.append(summary(outcomes.values()))
    for title, rows in (
        (
            "Parity with xla\n\nThe trial that `auto` makes, of each candidate's score and each neuron's spike count. "
            f"Rounding can move a spike, so a kernel passes if {ENOUGH:.0%} of each agree.",
            _parities,
        ),
        (
            "Generation times\n\n`run` is generations 20 to 60 of a default run, with its validation and logs. The "
            "other rows are a first generation, called on its own. The baseline is Open_ES on vmap(scan). At a "
            "workload's own population, programs were compiled side by side, and then timed one at a time.",
            _speeds,
        ),
        (
            "Other kernels and block shapes\n\nA generation of open_es, the fastest first. `pallas` is the default.",
            _blocks,
        ),
        ("IndRNN\n\nh = relu(x + u h) on 1,000 features, by hand and through the layer op.", _recurrences),
        ("Default runs\n\nThe time to a validation score counts from the end of the first generation.", _runs),
    ):
        heading, *body = rows(outcomes)
        if body:
            lines = (f"| {' | '.join(row)} |" for row in (heading, ["---"] * len(heading), *body))
            parts += [f"## {title}", "\n".join(lines)]
    notes = [
        f"### {'/'.join(path)}: {outcome.status}\n\n" + "\n".join(f"    {line}" for line in outcome.detail.splitlines())
        for path, outcome in outcomes.items()
        if outcome.detail
    ]
    if notes:
        parts += ["## Errors and warnings", *notes]
    return "\n\n".join(parts) + "\n"


def _section(outcomes: Outcomes, name: str) -> dict[tuple[str, ...], Outcome]:
    return {path[1:]: outcome for path, outcome in outcomes.items() if path[0] == name}


def _figure(value: float | None, style: str) -> str:
    return "-" if value is None else format(value, style)


def _cell(outcome: Outcome, field: str, style: str) -> str:
    return _figure(getattr(outcome.value, field, None), style)


def _milliseconds(outcome: Outcome) -> str:
    return f"{1e3 * outcome.value.seconds:,.3f}" if outcome.value else outcome.status


def _speedup(outcome: Outcome, over: Outcome) -> str:
    return f"{over.value.seconds / outcome.value.seconds:.2f}x" if outcome.value and over.value else "-"


def _measured(outcome: Outcome, over: Outcome) -> Row:
    others = ("firing_rate", ".1%"), ("fitness_mean", ".4g"), ("start_seconds", ".1f")
    return _milliseconds(outcome), _speedup(outcome, over), *(_cell(outcome, *column) for column in others)


def _parities(outcomes: Outcomes) -> Iterator[Row]:
    yield "kernel", "verdict", "agreement", "spikes", "on xla"
    for (kind,), outcome in _section(outcomes, "parity").items():
        verdict = _status(outcome)
        if verdict == "done":
            verdict = "passed, with a warning below" if outcome.detail else "passed"
        spikes = (_cell(outcome, name, ",.0f") for name in ("spikes", "reference_spikes"))
        yield kind, verdict, _cell(outcome, "agreement", ".1%"), *spikes


def _speeds(outcomes: Outcomes) -> Iterator[Row]:
    yield "workload", "population", "program", "ms", "over the baseline", "firing rate", "mean fitness", "start-up s"
    speeds = _section(outcomes, "speed")
    for path in sorted(speeds, key=lambda path: (path[0], int(path[1]), path[2:])):
        workload, population, *program = path
        baseline = speeds.get((workload, population, "baseline"), ABSENT)
        yield workload, population, ", ".join(program), *_measured(speeds[path], baseline)


def _blocks(outcomes: Outcomes) -> Iterator[Row]:
    yield "workload", "--backend", "ms", "over the rule", "firing rate", "mean fitness", "start-up s"
    blocks = _section(outcomes, "blocks")
    for shape in dict.fromkeys(path[:2] for path in blocks):
        rule = outcomes.get(("speed", *shape, "pallas", "open_es"), ABSENT)
        timed = {"pallas": rule} | {path[2]: outcome for path, outcome in blocks.items() if path[:2] == shape}
        for backend in sorted(timed, key=lambda backend: getattr(timed[backend].value, "seconds", math.inf)):
            yield shape[0], f"`{backend}`", *_measured(timed[backend], rule)


def _recurrences(outcomes: Outcomes) -> Iterator[Row]:
    yield "method", "ms", "over scan", "start-up s"
    scan = outcomes.get(("indrnn", "scan"), ABSENT)
    for (method,), outcome in _section(outcomes, "indrnn").items():
        yield method, _milliseconds(outcome), _speedup(outcome, scan), _cell(outcome, "start_seconds", ".1f")


def _runs(outcomes: Outcomes) -> Iterator[Row]:
    yield "task", "test score", "firing rate", "generations", "back end", "start-up s", "whole run s", "time to"
    for (task,), outcome in _section(outcomes, "run").items():
        if not (run := outcome.value):
            yield task, outcome.status, *["-"] * 6
            continue
        result = run.result
        yield (
            task,
            _figure(result["test_score"], ".4g"),
            _figure(result["test_firing_rate"], ".1%"),
            f"{result['generations']}" + (", cut short" if result["stopped"] == "minutes" else ""),
            result["backend"],
            f"{run.start_seconds:.1f}",
            f"{result['seconds']:.1f}",
            f"{run.goal:g}: " + ("never" if run.goal_seconds is None else f"{run.goal_seconds:.1f} s"),
        )
