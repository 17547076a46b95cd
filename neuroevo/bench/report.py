"""Works through the report's cases within a time budget, and rewrites the file after each.

This process never starts JAX's back end: it would claim most of a GPU's memory, which the worker needs.
"""

import contextlib
import fnmatch
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import neuroevo as ne
from neuroevo.bench import cases, tables
from neuroevo.bench.cases import Case
from neuroevo.bench.worker import GRACE_SECONDS, Outcome, Worker

SHARES = 12  # a case is stopped when it has had its shares of the budget; most take far less
LEAST_SHARE_SECONDS = 40.0  # or compiling would be taken for a hang
CLOSING_SECONDS = 2 * GRACE_SECONDS + 4  # for starting this process, and stopping the last worker
PATIENCE = 2  # pallas cases that may time out before the others that use it go last


def write(path: Path, minutes: float, only: Sequence[str], tell: Callable[[str], None]) -> list[Outcome]:
    """Writes Markdown, or JSON if `path` ends in .json, and gives every case's outcome.

    Args:
        path: the report's file.
        minutes: the budget for all cases.
        only: if not empty, the cases whose names start with one of these patterns.
        tell: is given a line after each case.
    """
    deadline = time.monotonic() + 60 * minutes - CLOSING_SECONDS
    share = max(60 * minutes / SHARES, LEAST_SHARE_SECONDS)
    _require_writable(path)
    with contextlib.closing(Worker(_one_device(os.environ))) as worker:
        examined = worker.call(cases.examine, max(min(3 * share, deadline - time.monotonic()), 1.0))
        if examined.status != "done":
            _save(path, None, {("device",): examined})
            return [examined]
        chosen = select(cases.plan(examined.value), only)
        outcomes = {case.path: Outcome("not reached") for case in chosen}
        _save(path, examined.value, outcomes)
        for count, (case, outcome) in enumerate(work_through(chosen, worker, share, deadline), 1):
            outcomes[case.path] = outcome
            _save(path, examined.value, outcomes)
            tell(f"{count}/{len(chosen)} {case.name}: {outcome.status} in {outcome.seconds:.1f} s")
    return list(outcomes.values())


def work_through(plan: Sequence[Case], worker: Worker, share: float, deadline: float) -> Iterator[tuple[Case, Outcome]]:
    """Runs cases in order, each for at most its shares of `share` seconds, until `time.monotonic()` is `deadline`."""
    waiting, hangs = list(plan), 0
    while waiting and (left := deadline - time.monotonic()) > 0:
        if hangs >= PATIENCE:  # a kernel that always hangs must not use up the time of the other back ends
            waiting.sort(key=lambda case: case.pallas)
        case = waiting.pop(0)
        limit = case.shares * share
        outcome = worker.call(case.call, min(limit, left))
        if outcome.status == "timed out" and left < limit:
            return  # the budget ended, through no fault of this case
        if outcome.status == "timed out" and case.pallas:
            hangs += 1
        yield case, outcome


def select(plan: Sequence[Case], patterns: Sequence[str]) -> list[Case]:
    def matches(case: Case, pattern: str) -> bool:
        return fnmatch.fnmatchcase(case.name, f"{pattern}*")

    for pattern in patterns:
        if not any(matches(case, pattern) for case in plan):
            examples = {case.path[0]: case.name for case in reversed(plan)}
            raise ne.UsageError(f"no case's name starts with {pattern!r}. Some are: {', '.join(examples.values())}.")
    return [case for case in plan if not patterns or any(matches(case, pattern) for pattern in patterns)]


def _one_device(environment: Mapping[str, str]) -> dict[str, str]:
    """The baseline uses one device, so the rest must too. And a compilation cache would falsify the start-up times."""
    first_gpu = environment.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    own = {"CUDA_VISIBLE_DEVICES": first_gpu, "JAX_NUM_CPU_DEVICES": "1", "JAX_ENABLE_COMPILATION_CACHE": "false"}
    return {**environment, **own}


def _require_writable(path: Path) -> None:
    if path.exists() and not path.is_file():
        raise ne.UsageError(f"{path} is no plain file. Give --report a file's name, such as report.md.")
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise ne.UsageError(f"cannot write {path}: {path.parent} is no writable folder. Choose another --report.")


def _save(path: Path, machine: cases.Machine | None, outcomes: tables.Outcomes) -> None:
    """Replaces the file in one step, so that it is whole whenever the command is stopped."""
    render = tables.as_json if path.suffix.lower() == ".json" else tables.as_markdown
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text(render(machine, outcomes), encoding="utf-8")
    partial.replace(path)
