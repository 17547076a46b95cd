"""`neuroevo bench`."""

from collections.abc import Sequence
from json import dumps
from pathlib import Path

import jax

import neuroevo as ne
from neuroevo.base import devices
from neuroevo.base.errors import RunError, UsageError, check_choice, check_count, check_number
from neuroevo.bench import comparison
from neuroevo.bench import report as reports
from neuroevo.bench.comparison import Comparison, Row
from neuroevo.bench.timing import Effort, Window
from neuroevo.bench.workloads import WORKLOADS
from neuroevo.engine import backend_choice
from neuroevo.model import backends as choice
from neuroevo.reports import terminal

REPORT_FLAGS = ("report", "minutes", "only")
SHORTEST_DEFAULT_RUN = 300  # generations
COLUMNS = {  # key: heading, factor, format
    "seconds": ("ms", 1e3, ".2f"),
    "speedup": ("speed-up", 1, ".2f"),
    "firing_rate": ("firing %", 100, ".1f"),
    "step_seconds": ("step ms", 1e3, ".2f"),
    "search_seconds": ("search ms", 1e3, ".2f"),
    "steps_per_second": ("M steps/s", 1e-6, ".2f"),
    "start_seconds": ("start s", 1, ".1f"),
    "agreement": ("agree %", 100, ".1f"),
}


def bench_command(
    *workloads: str,
    strategies: Sequence[str] = ("open_es", "low_rank_es"),
    backends: Sequence[str] | None = None,
    seeds: Sequence[int] = (0, 1, 2),
    window: Sequence[int] = (20, 60),
    rates: Sequence[float] | None = None,
    population: int | None = None,
    batch: int | None = None,
    steps: int | None = None,
    repeats: int = 3,
    blocks: bool = False,
    check: bool = False,
    baseline: bool = True,
    split: bool = True,
    json: bool = False,
    report: Path | None = None,
    minutes: float = 8.0,
    only: Sequence[str] | None = None,
) -> None:
    """Times the generations of default runs beside a plain evosax program.

    The workloads are control-64, control-256, spikes-128 and spikes-700 (all four), and indrnn.

    Args:
        strategies: the strategies to time.
        backends: the back ends to time (auto).
        seeds: a figure is the median over these.
        window: time from the end of one of these generations to the end of the other.
        rates: firing targets, in place of the default one.
        population: in place of the workload's.
        batch: in place of the workload's.
        steps: in place of the workload's.
        repeats: the fewest timed calls of anything that is not a run.
        blocks: time one generation with each block shape of the pallas kernel.
        check: check one generation of pallas against xla, and time both.
        baseline: leave the plain evosax program out.
        split: do not time the search, which is ask and tell, on its own.
        json: print a JSON object a line.
        report: check and time every kernel on an accelerator, into this Markdown or .json file.
        minutes: the report's time budget.
        only: the report's cases whose names start with these words. * matches anything.
    """
    _refuse_idle_flags(dict(locals()))
    if report:
        _report(report, minutes, only or ())
        return
    if len(window) != 2:
        raise UsageError("--window takes two generations, as in --window 20 60.")
    sizes = {"population": population, "batch": batch, "steps": steps}
    wanted = Comparison(
        strategies,
        backends or (("pallas", "xla") if check else ("auto",)),
        seeds,
        Window(*window),
        rates or (),
        {name: size for name, size in sizes.items() if size is not None},
        Effort(repeats),
        blocks,
        check,
        baseline,
        split,
    )
    _check(wanted, workloads)
    _compare(wanted, workloads or tuple(WORKLOADS), json)


def _refuse_idle_flags(arguments: dict[str, object]) -> None:
    defaults = {"workloads": (), **(bench_command.__kwdefaults__ or {})}
    for name, value in arguments.items():
        if value == defaults[name]:
            continue
        flag = f"--no-{name}" if defaults[name] is True else f"--{name}"
        if name == "workloads":
            flag = "a workload"
        if arguments["report"] and name not in REPORT_FLAGS:
            raise UsageError(f"the report has cases of its own, so it does not take {flag}. Choose with --only.")
        if not arguments["report"] and name in REPORT_FLAGS:
            raise UsageError(f"{flag} belongs to the report. Add --report FILE.")


def _check(wanted: Comparison, workloads: Sequence[str]) -> None:
    """Refuses a wrong flag before anything is timed."""
    for name in workloads:
        check_choice("workload", name, [*WORKLOADS, "indrnn"])
    for name, size in {**wanted.sizes, "repeats": wanted.effort.calls}.items():
        check_count(f"--{name}", size, high=10**6)
    for seed in wanted.seeds:
        check_count("--seeds", seed, low=0, high=2**32 - 1)
    check_count("the first of --window", wanted.window.first, high=SHORTEST_DEFAULT_RUN - 1)
    check_count("the last of --window", wanted.window.last, low=wanted.window.first + 1, high=SHORTEST_DEFAULT_RUN)
    for rate in wanted.rates:
        check_number("--rates", rate, high=0.9, strict=True)
    for strategy in wanted.strategies:
        ne.strategy(strategy, population=wanted.sizes.get("population", 64))
    for backend in set(wanted.backends) - {"auto"}:
        choice.choose(backend, ne.Network())


def _compare(wanted: Comparison, workloads: Sequence[str], as_json: bool) -> None:
    present = devices.available()
    machine = {"devices": f"{len(present)} x {present[0].device_kind}", "jax": jax.__version__}
    columns = [key for key in COLUMNS if key != "agreement" or wanted.check]
    if not as_json:
        print(f"{machine['devices']}, JAX {machine['jax']}; {_caption(wanted, workloads)}")
        print(_aligned("workload", "strategy", [COLUMNS[key][0] for key in columns], "back end"), flush=True)
    wrong = set()
    for name in workloads:
        for row in comparison.rows(wanted, name):
            print(dumps(row | machine) if as_json else _line(row, columns), flush=True)
            if row.get("agreement", 1.0) < backend_choice.ENOUGH:
                wrong.add(row["backend"])
    if wrong:
        raise RunError(f"{' and '.join(sorted(wrong))} disagrees with the reference on this device. Use --backend xla.")


def _caption(wanted: Comparison, workloads: Sequence[str]) -> str:
    if set(workloads) == {"indrnn"}:
        return "the median time of a sequence, by hand and through the internal layer op"
    if not wanted.of_runs:
        return "the median time of a first generation"
    runs, seeds = "runs with a firing target" if wanted.rates else "default runs", ", ".join(map(str, wanted.seeds))
    return f"generations {wanted.window.first} to {wanted.window.last} of {runs}, the median of seeds {seeds}"


def _line(row: Row, columns: Sequence[str]) -> str:
    cells = [format(row[key] * COLUMNS[key][1], COLUMNS[key][2]) if key in row else "-" for key in columns]
    target = f", target {row['firing_target']:g}" if "firing_target" in row else ""
    return _aligned(row["workload"], row.get("strategy", ""), cells, row["backend"] + target)


def _aligned(workload: str, strategy: str, cells: Sequence[str], backend: str) -> str:
    return f"{workload:<12}{strategy:<12}" + "".join(f"{cell:>11}" for cell in cells) + f"  {backend}"


def _report(path: Path, minutes: float, only: Sequence[str]) -> None:
    check_number("--minutes", minutes, low=0.25, high=24 * 60)
    outcomes = reports.write(path, minutes, only, terminal.say)
    if not any(outcome.status == "done" for outcome in outcomes):
        raise RunError(f"no case ran to its end. {path} says why.")
    terminal.say(f"{reports.summary(outcomes)} The report is in {path}.")
