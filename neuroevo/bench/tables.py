"""The report as text."""

import collections
import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

from neuroevo.bench import parity
from neuroevo.bench.cases import Machine
from neuroevo.bench.worker import Outcome

Outcomes = Mapping[tuple[str, ...], Outcome]  # by each case's path
Row = Sequence[str]
ABSENT = Outcome("not reached")
REHEARSAL = (
    "**A rehearsal on a CPU.** Sizes are tiny and pallas is interpreted, so no time or score here means anything."
)


def summary(outcomes: Iterable[Outcome]) -> str:
    counts = collections.Counter(map(_status, outcomes))
    return "Cases: " + ", ".join(f"{count} {status}" for status, count in counts.items()) + "."


def _status(outcome: Outcome) -> str:
    if isinstance(outcome.value, parity.Parity) and not outcome.value.sound:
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
    parts.append(f"{summary(outcomes.values())} They took {sum(x.seconds for x in outcomes.values()):.0f} s.")
    for title, rows in (
        (
            f"Parity with xla\n\nA candidate agrees if its fitness is within {parity.TOLERANCE:.0%} of the "
            f"population's deviation. Rounding can move a spike, so a kernel passes if {parity.ENOUGH:.0%} do.",
            _parities,
        ),
        ("Generation times\n\nThe first generation of each workload. The baseline is Open_ES on vmap(scan).", _speeds),
        ("Block shapes\n\nA generation of open_es, the fastest first. `pallas` is the rule's own choice.", _blocks),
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
    yield "kernel", "verdict", "candidates that agree", "firing rate", "on xla"
    for (kind,), outcome in _section(outcomes, "parity").items():
        verdict = _status(outcome)
        if verdict == "done":
            verdict = "passed, with a warning below" if outcome.detail else "passed"
        shares = (_cell(outcome, name, ".1%") for name in ("agreement", "firing_rate", "reference_firing_rate"))
        yield kind, verdict, *shares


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
