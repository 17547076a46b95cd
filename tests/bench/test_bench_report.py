"""`neuroevo bench --report`: its worker, its budget, and a rehearsal on a CPU."""

import contextlib
import json
import os
import signal
import time
from functools import partial
from unittest import mock

import pytest
from run_helpers import ended, python

import neuroevo as ne
from neuroevo.bench import cases, parity, report, tables
from neuroevo.bench.cases import Machine
from neuroevo.bench.timing import Speed
from neuroevo.bench.worker import Outcome, Worker

GPU = Machine("a card", False, dict.fromkeys(cases.WORKLOADS, ("pallas:rows=1", "pallas:rows=4")), ["scan", "unrolled"])
PARENT = """
import sys, jax
from neuroevo import cli

jax.config.update("jax_platforms", "absent")  # so that starting a back end in this process fails
sys.exit(cli.main(sys.argv[1:]))
"""


def test_an_error_a_crash_and_a_hang_are_recorded_and_the_rest_go_on():
    calls = [
        os.getpid,
        partial(int, "one"),
        os.getpid,
        partial(signal.raise_signal, signal.SIGKILL),
        os.getpid,
        partial(time.sleep, 600),
        os.getpid,
        partial(signal.raise_signal, signal.SIGSTOP),  # not even its own watchdog runs
        os.getpid,
    ]
    with contextlib.closing(Worker(os.environ)) as worker, mock.patch("neuroevo.bench.worker.GRACE_SECONDS", 1.0):
        outcomes = [worker.call(call, 0.2 if index in (5, 7) else 60) for index, call in enumerate(calls)]
    assert [x.status for x in outcomes[1::2]] == ["failed", "crashed", "timed out", "timed out"]
    assert [x.status for x in outcomes[::2]] == 5 * ["done"]
    first, error, second, crash, _, hang, *_, last = outcomes
    assert "in _attempt" in hang.detail  # where it was stuck
    assert "ValueError: invalid literal" in error.detail and "status -9" in crash.detail
    assert os.getpid() != first.value == second.value != last.value
    for process in (first.value, last.value):
        with pytest.raises(ProcessLookupError):
            os.kill(process, 0)


class Simulated:
    """A worker and a clock. A case's call gives the seconds that it would take."""

    now = 0.0

    def monotonic(self):
        return self.now

    def call(self, function, seconds):
        self.now += min(function(), seconds)
        return Outcome("done" if function() < seconds else "timed out")


def test_a_kernel_that_always_hangs_leaves_the_others_their_time_within_the_budget(monkeypatch):
    monkeypatch.setattr(report, "time", worker := Simulated())
    plan = [case._replace(call=partial(float, "inf" if case.pallas else 5)) for case in cases.plan(GPU)]
    statuses = {case: outcome.status for case, outcome in report.work_through(plan, worker, 40, deadline=472)}
    assert worker.now == 472
    assert all(statuses[case] == "done" for case in plan if not case.pallas)
    assert {statuses.get(case) for case in plan if case.pallas} == {"timed out", None}


def test_the_plan_times_every_program_on_every_workload_up_to_16384():
    names = [case.name for case in cases.plan(GPU)]
    assert len(set(names)) == len(names)
    for workload in ("control-64", "control-256", "spikes-128", "spikes-700"):
        for program in ("pallas/open_es", "xla/open_es", "baseline"):
            assert f"speed/{workload}/16384/{program}" in names
    assert [case.name for case in report.select(cases.plan(GPU), ["run", "*unrolled"])] == [
        "run/swingup",
        "run/yinyang",
        "indrnn/unrolled",
    ]
    with pytest.raises(ne.UsageError, match="parity/episodes"):
        report.select(cases.plan(GPU), ["partiy"])


def test_the_tables_give_ratios_the_best_blocks_and_every_trouble():
    def took(seconds):
        return Outcome("done", 1.0, Speed("", seconds, 3.0))

    outcomes = {
        ("parity", "spikes"): Outcome("done", 1.0, parity.Parity("pallas", 0.5, float("nan"), 0.1)),
        ("speed", "w", "8", "pallas", "open_es"): took(0.002),
        ("speed", "w", "8", "baseline"): took(0.01),
        ("speed", "w", "16", "baseline"): Outcome("failed", 1.0, detail="RESOURCE_EXHAUSTED"),
        ("speed", "w", "16", "xla", "open_es"): took(0.004),
        ("blocks", "w", "8", "pallas:rows=1"): Outcome("crashed"),
        ("blocks", "w", "8", "pallas:rows=4"): took(0.001),
        ("run", "swingup"): Outcome("not reached"),
    }
    text = tables.as_markdown(GPU, outcomes)
    lines = [
        "| spikes | DISAGREED | 50.0% |",
        "| w | 8 | pallas, open_es | 2.000 | 5.00x |",
        "| w | 16 | baseline | failed | - |",
        "| w | 16 | xla, open_es | 4.000 | - |",
        "| w | `pallas:rows=4` | 1.000 | 2.00x |",
        "| w | `pallas` | 2.000 | 1.00x |",
        "| w | `pallas:rows=1` | crashed |",
        "| swingup | not reached |",
        "    RESOURCE_EXHAUSTED",
    ]
    assert sorted(lines, key=text.index) == lines
    assert json.loads(tables.as_json(GPU, outcomes))["cases"]["parity/spikes"]["measured"]["firing_rate"] is None


@pytest.mark.slow
def test_a_rehearsal_writes_every_section_as_it_goes_and_the_parent_holds_no_device(tmp_path):
    path = tmp_path / "report.md"
    only = ["parity/spikes", "speed/control-64/4/[bp]", "blocks/control-64/*rows=1,*warps=4", "run/swingup"]
    only += ["indrnn/scan", "indrnn/pallas:rows=1,neurons=128"]
    with python("-c", PARENT, "bench", "--report", path, "--minutes", 60, "--only", *only) as child:
        first = child.stdout.readline()
        assert first.startswith("1/7 parity/spikes: done"), first + child.stdout.read()
        assert "| spikes | passed |" in path.read_text() and "not reached" in path.read_text()
        status, output = ended(child)
    text = path.read_text()
    assert status == 0 and "Cases: 7 done." in text, output + text
    assert "rehearsal" in text and text.count("\n## ") >= 5
