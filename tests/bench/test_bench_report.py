"""`neuroevo bench --report`: its worker, its budget, and a rehearsal on a CPU."""

import contextlib
import json
import math
import os
import signal
import threading
import time
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
from run_helpers import ended, python

import neuroevo as ne
from neuroevo.bench import cases, parity, report
from neuroevo.bench.cases import Machine
from neuroevo.bench.timing import Speed
from neuroevo.bench.worker import Outcome, Worker

GPU = Machine("a card", "gpu", 8, "pallas", dict.fromkeys(cases.WORKLOADS, ("pallas:rows=1",)), ["scan", "unrolled"])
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


def test_a_worker_keeps_a_compiled_case_until_it_is_its_turn():
    with contextlib.closing(Worker(os.environ)) as worker:
        assert worker.call(partial(partial, int, "7"), 60)[::2] == ("compiled", None)
        assert worker.call(None, 60)[::2] == ("done", 7)


class Simulated:
    """A crew, its workers and a clock. Calls of one wave begin together, and timing takes 2 s."""

    def __init__(self, first_seconds, later_seconds, hangs=lambda case: False, crowded=False):
        self.seconds, self.hangs, self.crowded = (first_seconds, later_seconds), hangs, crowded
        self.now, self.mode, self.lock = 15.0, None, threading.Lock()  # the device has been examined by now

    def monotonic(self):
        return self.now

    def workers(self, mode, count):
        self.wave = SimpleNamespace(began=self.now, seconds=self.seconds[mode == self.mode], size=count, busy=count)
        self.mode = mode
        return [self] * count

    def call(self, case, limit):
        with self.lock:
            if case is None:
                assert self.wave.busy == 0, "a case is timed while another compiles"
                self.now += min(2, limit)
                return Outcome("done" if limit >= 2 else "timed out")
            self.wave.busy -= 1
            if self.crowded and self.wave.size > 1:
                return Outcome("failed", detail="RESOURCE_EXHAUSTED: out of memory")
            seconds = math.inf if self.hangs(case) else self.wave.seconds
            self.now = max(self.now, self.wave.began + min(seconds, limit))
            return Outcome("timed out" if seconds > limit else "compiled" if case.path[0] == "speed" else "done")

    def statuses(self):
        """Of the cases that are reached in 8 minutes."""
        plan = [case._replace(call=case) for case in cases.plan(GPU)]
        with mock.patch.object(report, "time", self):
            found = {case.name: outcome.status for case, outcome in report.work_through(plan, self, 8, 120, 472)}
        assert self.now <= 472
        return found


PARITIES = [f"parity/{name}" for name in parity.KINDS]
KERNELS, BASELINES = (
    [f"speed/{name}/{shape.population}/{program}" for name, shape in cases.WORKLOADS.items()]
    for program in ("pallas/open_es", "baseline")
)


def test_parity_and_the_four_workloads_are_reached_even_if_every_case_compiles_for_100_seconds():
    statuses = Simulated(100, 100).statuses()
    assert {statuses.get(name) for name in PARITIES + KERNELS + BASELINES} == {"done"}
    assert len(statuses) < len(cases.plan(GPU))


def test_parity_comes_first_and_allows_no_other_kernel_than_mosaics(monkeypatch):
    monkeypatch.setattr(cases.jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(cases.mosaic, "why_not", lambda: None)
    monkeypatch.setattr(parity, "check", lambda kind, shape, backend: backend)
    machine = cases.examine()
    first = cases.plan(machine)[: len(PARITIES)]
    assert [(case.name, case.call()) for case in first] == [(name, "pallas:kernel=mosaic") for name in PARITIES]
    assert "Mosaic GPU" in machine.description


def test_one_kernel_that_hangs_costs_no_other_case():
    statuses = Simulated(100, 70, hangs=lambda case: case.name == PARITIES[0]).statuses()
    assert [name for name in PARITIES + KERNELS + BASELINES if statuses.get(name) != "done"] == PARITIES[:1]


def test_kernels_that_always_hang_leave_the_others_their_time():
    statuses = Simulated(10, 5, hangs=lambda case: case.pallas).statuses()
    assert {statuses.get(case.name) for case in cases.plan(GPU) if not case.pallas} == {"done"}
    assert {statuses.get(case.name) for case in cases.plan(GPU) if case.pallas} == {"timed out", None}


def test_a_case_that_finds_no_room_beside_others_is_run_again_alone():
    statuses = Simulated(10, 10, crowded=True).statuses()
    assert {statuses.get(name) for name in PARITIES + KERNELS + BASELINES} == {"done"}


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
    with pytest.raises(ne.UsageError, match=PARITIES[0]):
        report.select(cases.plan(GPU), ["partiy"])


def test_the_tables_give_ratios_the_best_blocks_and_every_trouble():
    def took(seconds):
        return Outcome("done", 1.0, Speed("", seconds, 3.0))

    outcomes = {
        ("parity", "spikes"): Outcome("done", 1.0, parity.Parity(0.5, 1.0, float("nan"), 9)),
        ("speed", "w", "8", "pallas", "open_es"): took(0.002),
        ("speed", "w", "8", "baseline"): took(0.01),
        ("speed", "w", "16", "baseline"): Outcome("failed", 1.0, detail="RESOURCE_EXHAUSTED"),
        ("speed", "w", "16", "xla", "open_es"): took(0.004),
        ("blocks", "w", "8", "pallas:rows=1"): Outcome("crashed"),
        ("blocks", "w", "8", "pallas:rows=4"): took(0.001),
        ("run", "swingup"): Outcome("not reached"),
    }
    text = report.as_markdown(GPU, outcomes)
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
    assert json.loads(report.as_json(GPU, outcomes))["cases"]["parity/spikes"]["measured"]["spikes"] is None


@pytest.mark.slow
def test_a_rehearsal_writes_every_section_as_it_goes_and_the_parent_holds_no_device(tmp_path):
    path = tmp_path / "report.md"
    only = ["parity/analog", "speed/control-64/4/[bp]", "blocks/control-64/*rows=1,*warps=4", "run/swingup"]
    only += ["indrnn/scan", "indrnn/pallas:rows=1,neurons=128"]
    with python("-c", PARENT, "bench", "--report", path, "--minutes", 60, "--only", *only) as child:
        first = child.stdout.readline()
        assert first.startswith("1/9 parity/analog: done"), first + child.stdout.read()
        assert "| analog | passed |" in path.read_text() and "not reached" in path.read_text()
        status, output = ended(child)
    text = path.read_text()
    assert status == 0 and "Cases: 9 done." in text, output + text
    assert "rehearsal" in text and text.count("\n## ") >= 5
