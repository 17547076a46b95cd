"""Sweeps: their grid, their runs, and what survives a kill or a failure."""

import csv
import dataclasses
import json
import os
import shutil
import signal
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from run_helpers import TINY, compiling_once, ended, neuroevo, outcome, python, result

import neuroevo as ne
from neuroevo.base.settings import Words
from neuroevo.cluster import launchers
from neuroevo.runs import folder, prepared, sweep
from neuroevo.runs.grid import Grid

pytestmark = pytest.mark.filterwarnings("ignore:for 10 generations")  # four neurons may well be silent
SIGMAS = (0.4, 0.05)
GRID = ["--vary", "strategy.sigma", *SIGMAS, "--seeds", 0, 1]
RUNS = [f"strategy.sigma={sigma}/seed-{seed}" for sigma in SIGMAS for seed in (0, 1)]


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)


@pytest.fixture(scope="module", autouse=True)
def quickly():
    with compiling_once(), mock.patch("neuroevo.reports.tensorboard.champion", return_value=[]):
        yield


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """A sweep that nothing disturbed."""
    return ne.sweep(TINY, vary={"strategy.sigma": SIGMAS}, seeds=[0, 1], out=tmp_path_factory.mktemp("s"), quiet=True)


def assert_same(root, whole):
    home = whole[0].folder.parent
    assert [outcome(Path(root, run)) for run in RUNS] == [outcome(home / run) for run in RUNS]
    assert Path(root, "ranking.csv").read_text() == (home / "ranking.csv").read_text()


def test_each_run_is_the_one_that_run_would_make(whole):
    alone = ne.evolve(TINY, strategy=ne.strategy(sigma=0.05), seed=1, out="alone", quiet=True)
    (point,) = [point for point in whole if point.settings == {"strategy.sigma": 0.05}]
    assert outcome(point.runs[1].folder) == outcome(alone.folder) and point.runs[1].config == alone.config
    assert point.validation_score == pytest.approx(sum(x.result["validation_score"] for x in point.runs) / 2)
    assert whole[0].validation_score > whole[1].validation_score


def test_the_ranking_ignores_the_test_and_puts_points_that_lack_a_seed_last():
    def point(name, *validation, test):
        results = {i: {"validation_score": x, "test_score": test} for i, x in enumerate(validation)}
        return sweep.Point({}, Path(name), results, {})

    points = [
        point("none", test=0),
        point("lucky", 9, test=9),
        point("low", -3, -1, test=9),
        point("high", -1, 0, test=0),
    ]
    assert [x.folder.name for x in sweep.ranked(points)] == ["high", "low", "lucky", "none"]


def test_a_failure_stops_no_other_run_and_a_resume_tries_it_again(whole, capsys):
    def fail(report):
        if report.seed == 0 and report.generation == 6 and report.metrics["sigma"] > 0.1:
            raise KeyError("broken")

    with pytest.warns(UserWarning, match="1 run failed: KeyError: 'broken'"):
        _, failed = ne.sweep(TINY, vary={"strategy.sigma": SIGMAS}, seeds=[0, 1], out="s", callback=fail)
    assert (list(failed.failures), list(failed.results)) == ([0], [1])
    assert "2 (1 failed)" in capsys.readouterr().out
    finished = Path("s", RUNS[1], "result.json").read_text()
    assert neuroevo("resume", "s") == 0
    assert_same("s", whole)
    assert Path("s", RUNS[1], "result.json").read_text() == finished and not Path("s", RUNS[0], "failure.txt").exists()


def in_an_array(monkeypatch, task):
    for name, value in {"ID": task, "COUNT": 4, "MIN": 1, "MAX": 4}.items():
        monkeypatch.setenv(f"SLURM_ARRAY_TASK_{name}", str(value))


def test_a_task_of_an_array_begins_at_its_own_stretch_and_leaves_no_run_undone(whole, monkeypatch, capsys):
    in_an_array(monkeypatch, 4)
    with folder.locked(Path("s", RUNS[1])):  # as the second task would
        assert neuroevo("sweep", TINY, *GRID, "--out", "s") == 0
    lines = [line for line in capsys.readouterr().out.splitlines() if "/4 " in line]
    assert "=0.05  seed 1: validation" in lines[0] and "left to another process" in lines[3]
    assert [Path("s", run, "result.json").exists() for run in RUNS] == [1, 0, 1, 1]
    in_an_array(monkeypatch, 1)
    assert neuroevo("sweep", TINY, *GRID, "--out", "s") == 0
    assert_same("s", whole)


def stop_at(generation):
    return lambda report: report.generation == generation and signal.raise_signal(signal.SIGTERM)


def lengths(root):
    return [(folder.read_result(Path(root, run)) or {}).get("generations") for run in RUNS]


def test_an_extension_that_is_stopped_is_finished_by_a_plain_resume(whole):
    shutil.copytree(whole[0].folder.parent, "s")
    with pytest.raises(KeyboardInterrupt):
        ne.resume("s", generations=14, callback=stop_at(14), quiet=True)
    assert lengths("s") == [14, None, None, None] and not Path("s/ranking.csv").exists()
    ne.resume("s", quiet=True)
    assert lengths("s") == [14] * 4


def test_runs_of_unlike_lengths_are_not_ranked(whole, capsys):
    shutil.copytree(whole[0].folder.parent, "s")
    ne.resume("s/strategy.sigma=0.4", generations=13, quiet=True)
    assert neuroevo("resume", "s") == neuroevo("sweep", TINY, *GRID, "--out", "s") == 2
    assert "generations is 12 at strategy.sigma=0.05, but 13 at" in capsys.readouterr().err
    assert neuroevo("resume", "s", "--generations", 13) == 0 and lengths("s") == [13] * 4
    assert neuroevo("resume", "s", "--strategy.sigma", 0.4) == 2
    assert "varies its strategy.sigma" in capsys.readouterr().err


@pytest.mark.slow
def test_a_sweep_with_another_python_task_is_refused_or_scored_again():
    def sweep_of(gain, **options):
        task = dataclasses.replace(ne.task(TINY, gain=gain))  # which no config can name
        return ne.sweep(task, vary={"strategy.sigma": [0.4]}, generations=2, out="s", quiet=True, **options)[0]

    first = sweep_of(1.0)
    assert sweep_of(1.0).results == first.results
    with pytest.raises(ne.UsageError, match="what the task computes has changed"):
        sweep_of(5.0)
    assert sweep_of(5.0, allow_changes=True).test_score < 5 * first.test_score < 0


def test_unlike_spike_costs_are_left_out_of_the_ranking():
    points = ne.sweep(TINY, vary={"spike_cost": [0, 50]}, generations=2, out="s", quiet=True)
    for point in points:
        plain = ne.evaluate(point.runs[0].policy, ne.task(TINY), split="validation", episodes=128, backend="xla")
        assert plain.firing_rate > 0.001 and point.validation_score == pytest.approx(plain)


@pytest.mark.parametrize("key", ["task", "task.label", "task.class_weight"])
def test_each_problem_has_its_own_ranks(key):
    def point(value, score):
        return sweep.Point({key: value}, Path(), {0: {"validation_score": score}}, {})

    rows = sweep._ranks([point("a", 1), point("a", 2), point("b", 400), point("b", 300)])
    assert [(rank, x.validation_score) for rank, x in rows] == [(1, 2), (2, 1), (1, 400), (2, 300)]


@pytest.mark.slow
def test_a_large_grid_traces_a_few_points_before_its_first_run():
    vary = {"strategy.sigma": np.linspace(0.1, 0.4, 6), "spike_cost": np.linspace(0, 1, 5)}
    with mock.patch.object(prepared, "trace", wraps=prepared.trace) as traced, pytest.raises(KeyboardInterrupt):
        ne.sweep(TINY, vary=vary, out="s", callback=stop_at(1), quiet=True)
    assert traced.call_count <= 4 and len(folder.runs_under(Path("s"))) == 30


def test_text_that_looks_like_a_number_stays_text():
    Path("mine.py").write_text(TINY.read_text().replace("gain: float = 1.0", "gain: float = 1.0, tag: str = 'a'"))
    vary = [("task.tag", [Words([x]) for x in ("1.10", "1.1", "007", "true")]), ("task.gain", [Words(["1.10"])])]
    grid = Grid(vary, {"task": "mine.py"}, {})
    assert list(grid.points)[:3] == [f"task.tag={x},task.gain=1.1" for x in ("1.10", "1.1", "007")]
    for point, shown in grid.shown().items():
        used = grid.experiment(point).task._origin.settings
        assert shown == {"task.tag": used["tag"], "task.gain": used["gain"]}


@pytest.mark.slow
def test_a_sweep_may_grow_and_be_extended_but_not_change(whole, capsys):
    shutil.copytree(whole[0].folder.parent, "s")
    for flags, message in (
        ([*GRID, "--strategy.population", 4], "strategy.population is now 4"),
        (GRID[:-1], "holds another sweep, with seed 1"),
    ):
        assert neuroevo("sweep", TINY, *flags, "--out", "s") == 2
        assert message in capsys.readouterr().err
    with folder.locked(Path("s/strategy.sigma=0.4/seed-2")):
        assert neuroevo("sweep", TINY, *GRID, 2, "--out", "s") == 0
    printed = capsys.readouterr().out
    assert "2 to go" in printed and "left to another process" in printed and "3 (1 unfinished)" in printed
    for flags, message in ((["--task.gain", 2], "task.gain is now 2"), (["--generations", 5], "generation 12 already")):
        assert neuroevo("resume", "s", *flags) == 2
        assert message in capsys.readouterr().err
    ne.resume("s", generations=13, quiet=True)
    assert [result(place)["generations"] for place in folder.runs_under(Path("s"))] == [13] * 6


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "name a setting to vary"),
        ("--vary strategy.sigma", "needs a list of values"),
        ("--vary --strategy.sigma 1 2", "without its dashes"),
        ("--vary sigma 1 2", "Did you mean 'strategy.sigma'"),
        ("--vary strategy.sigmaa 1 2", "Did you mean 'strategy.sigma'"),
        ("--vary strategy.sigma 0.1 0.10", "twice"),
        ("--vary strategy.sigma 1 --vary strategy.sigma 2", "varied twice"),
        ("--vary strategy.sigma 1 2 --strategy.sigma 3", "flag of its own"),
        ("--vary strategy.sigma 0.1 -1", "at strategy.sigma=-1: strategy.sigma must be"),
        ("--vary network.hidden 4,4 4,0", "at network.hidden=4+0: network.hidden must be"),
        ("--vary strategy open_es gradient --strategy.sigmaa 1", "Did you mean 'strategy.sigma'"),
        ("--vary seed 1 2", "--seeds"),
        ("--vary task.gain 1 2 --processes 2", "SLURM array"),
    ],
)
def test_a_mistake_at_any_point_is_refused_before_anything_is_written(flags, message, capsys):
    assert neuroevo("sweep", TINY, *flags.split(), "--out", "s") == 2
    assert message in capsys.readouterr().err and not Path("s").exists()


def test_points_share_their_task_and_flags_hold_for_every_strategy():
    vary = [("strategy", [Words(["open_es"]), Words(["ars"])]), ("task.gain", [1, 2])]
    grid = Grid(vary, {"task": ne.task(TINY)}, {"strategy": {"sigma": 0.125}})
    found = list(map(grid.experiment, grid.points))
    assert [(x.strategy._origin.name, x.task._origin.settings["gain"]) for x in found] == [
        ("open_es", 1), ("open_es", 2), ("ars", 1), ("ars", 2)
    ]  # fmt: skip
    assert {x.strategy._origin.settings["sigma"] for x in found} == {0.125} and found[0].task is found[2].task
    own = ne.Task(lambda net, key: 0.0, inputs=1, outputs=1)
    with pytest.raises(ne.UsageError, match="built in Python"):
        ne.sweep(own, vary={"task.gain": [1, 2]})


def test_a_flag_holds_for_those_of_the_varied_strategies_that_have_it():
    flags = {"strategy": {"population": 6, "slope": 3, "learning_rate": 0.125}}
    grid = Grid([("strategy", ["open_es", "gradient"])], {"task": TINY}, flags)
    evolution, gradient = (grid.experiment(point).strategy._origin.settings for point in grid.points)
    assert (evolution["population"], gradient["slope"]) == (6, 3)
    assert evolution["learning_rate"] == gradient["learning_rate"] == 0.125


@given(st.lists(st.text("a/.\\\n$ ,é", max_size=300), min_size=1, max_size=4, unique=True))
def test_any_values_get_folders_of_their_own(values):
    names = Grid([("task.file", values)], {"task": TINY}, {}).points
    assert len(names) == len(values)
    assert all(Path(name).name == name and name.isascii() and len(name) < 255 and "$" not in name for name in names)


@given(st.integers(1, 12), st.integers(0, 5), st.integers(1, 3))
def test_each_task_of_an_even_array_has_a_place_of_its_own(count, first, step):
    for position, number in enumerate(range(first, first + count * step, step)):
        values = {"ID": number, "COUNT": count, "MIN": first, "STEP": step}
        assert launchers.array_task({f"SLURM_ARRAY_TASK_{x}": str(y) for x, y in values.items()}) == (position, count)


@pytest.mark.parametrize(("generation", "finished"), [(6, 0), (12, 1)])
def test_a_signal_stops_the_whole_sweep(generation, finished):
    with pytest.raises(KeyboardInterrupt, match=r"To go on: neuroevo resume s$"):
        ne.sweep(TINY, vary={"strategy.sigma": SIGMAS}, out="s", callback=stop_at(generation), quiet=True)
    assert len(list(Path("s").glob("*/*/result.json"))) == finished


KILLED = f"""
import os, signal, neuroevo as ne
def kill(report):
    if (report.seed, report.generation) == (1, 6):
        os.kill(os.getpid(), signal.SIGKILL)
ne.sweep({str(TINY)!r}, vary={{"strategy.sigma": {SIGMAS}}}, seeds=[0, 1], out="killed", callback=kill)
"""


@pytest.mark.slow
def test_a_sweep_that_is_killed_half_way_gives_the_same_table(whole, capsys):
    def table(out):
        assert neuroevo("sweep", TINY, *GRID, "--out", out) == 0
        return capsys.readouterr().out.split("\n\n")[1]

    cache = {"JAX_COMPILATION_CACHE_DIR": os.environ["NEUROEVO_CACHE"]}
    with python("-c", KILLED, **cache) as child:
        assert ended(child)[0] == -signal.SIGKILL
    assert len(list(Path("killed").glob("*/*/result.json"))) == 1 and Path("killed", RUNS[1], "checkpoint.npz").exists()
    assert table("killed") == table(whole[0].folder.parent)
    assert_same("killed", whole)
    with open("killed/ranking.csv", newline="") as file:
        best = next(csv.DictReader(file))
    assert json.loads(Path("killed", best["folder"], "summary.json").read_text())["seeds"] == [0, 1]
