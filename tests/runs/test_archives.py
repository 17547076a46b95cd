"""Runs that keep a Pareto front or a repertoire."""

import csv
import dataclasses
import json
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from run_helpers import FIXTURES, compiling_once, crash_after, ended, history, neuroevo, outcome, pair, result

import neuroevo as ne
from neuroevo.engine import archive as archives
from neuroevo.model import trimming
from neuroevo.search.goals import Goals

ECHO = FIXTURES / "echo.py"
KNOWN = Path(ne.__file__).parent / "bench" / "scripts" / "archives.py"
FRONT, GRID = ("--objectives", "score", "min:size"), ("--descriptors", "level:-1:1:5", "firing_rate:0:1:4")


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def front(tmp_path_factory):
    folder = tmp_path_factory.mktemp("front") / "run"
    with compiling_once():
        assert neuroevo("run", ECHO, *FRONT, "--out", folder) == 0
    return folder


def rows(folder):
    with (Path(folder) / "archive.csv").open() as file:
        return [{name: float(x) for name, x in row.items()} for row in csv.DictReader(file)]


def test_members_do_not_dominate_each_other_and_the_best_is_the_champion(front):
    found = rows(front)
    assert [row["member"] for row in found] == list(range(len(found))) and len(found) > 1
    for name in ("validation_score", "validation_size"):  # a worse score must buy a smaller size
        assert (np.diff([row[name] for row in found]) < 0).all()
    assert result(front)["test_score"] == pytest.approx(found[0]["score"], rel=1e-5)
    volumes = [line["hypervolume"] for line in history(front) if "hypervolume" in line]
    assert len(volumes) == 4 and volumes == sorted(volumes) and volumes[-1] > 0


def test_a_member_is_tested_as_eval_tests_it(front, capsys):
    last = rows(front)[-1]
    assert neuroevo("eval", front, "--member", int(last["member"]), "--json") == 0
    tested = json.loads(capsys.readouterr().out)
    assert (tested["test_score"], tested["test_metrics"]["size"]) == pytest.approx((last["score"], last["size"]), 1e-5)
    assert ne.load(front).archive[-1].test == pytest.approx({"score": last["score"], "size": last["size"]})
    assert last["score"] != last["validation_score"]
    assert ne.load(front, member=int(last["member"])).result["test_score"] == pytest.approx(last["score"])


@pytest.mark.slow
def test_a_metric_that_only_training_has_is_refused_before_a_folder_is_made():
    x = np.random.default_rng(0).normal(size=(40, 3))
    with pytest.raises(ne.UsageError, match=r"'accuracy'.*'score'"):
        ne.evolve(ne.classification(train=(x, x[:, 0] > 0)), objectives=["accuracy", "synapses"], out="run", quiet=True)
    assert not Path("run").exists()


def test_a_front_resumes_bit_for_bit(front):
    with compiling_once():
        with crash_after(11):
            neuroevo("run", ECHO, *FRONT, "--out", "run", "--checkpoint-seconds", 0)
        assert np.isnan(ne.load("run").archive[0].test["score"])
        assert neuroevo("resume", "run") == 0
    assert outcome(Path("run")) == outcome(front)
    assert (Path("run") / "archive.npz").read_bytes() == (front / "archive.npz").read_bytes()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--descriptors", "level:0:1:100000", "size:0:1:100000"), "10,000,000,000 cells"),
        ((*FRONT, "--strategy", "gradient"), "follows one loss"),
        ((*FRONT, "--prune", 0.5), "make synapses one of those"),
        (("--objectives", "score", "sise"), "Did you mean 'size'"),
        (("--strategy", "nsga2"), "two or more --objectives"),
        ((*FRONT, "--strategy", "map_elites"), "one or more --descriptors"),
        (("--member", 1), "--init"),
    ],
)
def test_mistakes_are_refused_before_a_folder_is_made(flags, message, capsys):
    assert neuroevo("run", ECHO, *flags, "--out", "run") == 2
    assert message in capsys.readouterr().err and not Path("run").exists()


def test_a_member_that_does_not_exist(front, capsys):
    assert neuroevo("eval", front, "--member", 999) == 2
    assert str(len(rows(front)) - 1) in capsys.readouterr().err


def test_a_cell_goes_to_a_network_that_surely_belongs_there():
    goals = Goals.parse(None, ["x:0:2:2"])
    values = {"x": np.float32([0.5, 0.95, 1.05, 1.5, np.nan]), "score": np.float32([1, 2, 9, 3, 99])}
    errors = {"x": np.full(5, 0.1), "score": np.zeros(5)}
    assert archives._places(goals, values, errors).tolist() == [0, 2]  # but the best of all stays
    assert archives.summary(goals, values, np.zeros(1)) == {"coverage": 1.0, "qd_score": 11.0}


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [GRID, (*GRID, "--strategy", "map_elites"), (*GRID, "--strategy", "ga"), (*FRONT, "--strategy", "nsga2")]
    + [(*FRONT, "--strategy", name) for name in ("snes", "low_rank_es")],
    ids=lambda flags: f"{flags[0][2:]}-{flags[-1]}",
)
def test_a_longer_run_is_the_same_as_one_that_never_stopped(flags):
    flags = ("run", ECHO, *flags, *(("--strategy.horizon", 5) if flags[-1] not in ("nsga2", "map_elites") else ()))
    with compiling_once():
        assert neuroevo(*flags, "--generations", 20, "--out", "whole") == 0
        assert neuroevo(*flags, "--generations", 11, "--out", "run") == 0
        before = Path("run/archive.csv").read_text()
        assert neuroevo("resume", "run", "--generations", 20) == 0
    assert outcome(Path("run")) == outcome(Path("whole")) and rows("run") == rows("whole")
    assert Path("run/archive.previous.csv").read_text() == before
    for row in rows("run") if GRID[1] in flags else ():
        assert row["cell_level"] == np.clip((row["validation_level"] + 1) // 0.4, 0, 4)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float32", "int3"])
def test_costs_are_those_of_a_test_and_a_network_can_shrink(precision):
    network, task = ne.Network(hidden=(6, 5), precision=precision), ne.task(ECHO)
    names = ["synapses", "footprint", "effective_acs", "synaptic_operations", "activation_sparsity"]
    run = ne.evolve(task, network, objectives=["score", *names], generations=160, quiet=True)
    for member in (run.archive[0], run.archive[-1]):
        score = ne.evaluate(member.policy, task, episodes=40, backend="xla")
        true = {**score.costs, "synapses": trimming.synapses(member.policy), "score": float(score)}
        true["synaptic_operations"] = score.synaptic_operations
        assert member.test == pytest.approx({name: true[name] for name in member.test}, rel=1e-4)
    for name in ("synapses", "footprint"):
        assert run.archive.table[name].min() < 0.7 * run.archive.table[name].max()


@pytest.mark.slow
def test_goals_that_miss_are_pointed_out():
    with pytest.warns(UserWarning, match="the archive is empty"):
        assert len(ne.evolve(ECHO, objectives=["score", "never"], quiet=True).archive) == 0
    with pytest.warns(UserWarning, match="outside the range 10 to 20"):
        run = ne.evolve(ECHO, descriptors=["generation:10:20:3"], quiet=True)
    (row,) = rows(run.folder)  # the metric keeps a column beside ours of that name
    assert (row["task/generation"], row["generation"]) == pytest.approx(
        (run.archive[0].test["generation"], run.archive[0].generation)
    )


@pytest.mark.slow
def test_a_strategy_of_ones_own_gets_the_columns():
    inner = ne.strategy("open_es", population=16, horizon=40)

    def tell(key, state, population, fitness, columns):
        return inner.tell(key, state, population, -jnp.abs(columns["level"] - 1))

    run = ne.evolve(ECHO, strategy=dataclasses.replace(inner, tell=tell), generations=40, quiet=True)
    assert run.history[-1]["task/level"] == pytest.approx(1, abs=0.3) and run.archive is None


@pytest.mark.slow
def test_members_are_exported_evolved_on_compared_and_drawn(front, capsys):
    member = ne.load(front).archive[1].policy
    assert neuroevo("run", ECHO, "--init", front, "--member", 1, "--out", "on") == 0
    np.testing.assert_array_equal(
        ne.load_policy("on/init.npz").params["readout.weight"], member.params["readout.weight"]
    )
    assert neuroevo("sweep", ECHO, "--init", front, "--member", 1, "--vary", "generations", 1, "--out", "grid") == 0
    assert Path("grid/generations=1/seed-0/init.npz").read_bytes() == Path("on/init.npz").read_bytes()
    assert neuroevo("export", front, "member.c", "--member", 1) == 0 and neuroevo("export", front, "best.c") == 0
    assert Path("member.c").read_text().replace("member", "best") != Path("best.c").read_text()
    assert neuroevo("run", ECHO, *FRONT, "--seeds", 1, 2, "--strategy", "nsga2", "--out", "seeds") == 0
    found = ne.compare([front, "seeds"])
    corner = {
        name: f(result(x)["reference"][name] for x in (front, *Path("seeds").glob("seed-*")))
        for name, f in (("score", min), ("size", max))
    }
    lines = sorted((corner["size"] - row["size"], row["score"] - corner["score"]) for row in rows(front))
    widths, heights = np.maximum(lines, 0).T
    area = np.diff(widths, prepend=0) @ np.maximum.accumulate(heights[::-1])[::-1]
    assert found.table["test_hypervolume"][0] == pytest.approx(area, rel=1e-4)
    assert b"(test; less is better)" in found.plot(".svg") and "<img" in ne.load(front).archive._repr_html_()
    events = b"".join(path.read_bytes() for path in front.glob("*tfevents*"))
    assert b"images/archive" in events and b"fitness/hypervolume" in events


@pytest.mark.slow
@pytest.mark.parametrize(
    "goals", [{"objectives": ["score", "effective_acs"]}, {"descriptors": ["score:0:1:4"]}], ids=str
)
def test_a_data_set(goals):
    x = np.random.default_rng(0).normal(size=(200, 3))
    task = ne.classification(train=(x, x[:, 0] > 0))
    run = ne.evolve(task, ne.Network(hidden=8), ne.strategy(population=16), generations=100, quiet=True, **goals)
    assert run.result["test_score"] > 0.75
    for member in (run.archive[0], run.archive[-1]):
        assert member.test["score"] == pytest.approx(float(ne.evaluate(member.policy, task)))


@pytest.mark.slow
def test_a_simulator():
    task = ne.simulator(f"{FIXTURES / 'simulators.py'}:Reach", workers=1)
    options = {"generations": 9, "validation_episodes": 3, "test_episodes": 4, "quiet": True}
    search = ne.strategy(population=4)
    run = ne.evolve(task, ne.Network(hidden=4), search, objectives=["score", "min:time", "synapses"], **options)
    score = ne.evaluate(run.archive[-1].policy, task, episodes=4)
    expected = {
        "score": score,
        "time": score.metrics["time"].mean(),
        "synapses": trimming.synapses(run.archive[-1].policy),
    }
    assert run.archive[-1].test == pytest.approx(expected)
    with pytest.raises(ne.UsageError, match="Did you mean 'time'"):
        ne.evolve(task, ne.Network(hidden=4), search, objectives=["score", "tme"], **options)


@pytest.mark.slow
def test_two_processes_keep_one_repertoire():
    with pair("run", ECHO, *GRID, "--out", "run") as processes:
        assert [ended(each)[0] for each in processes] == [0, 0]
    assert len(rows("run")) == result(Path("run"))["members"] > 1


@pytest.mark.slow
def test_a_spiking_network_finds_every_treasure(optimised):
    run = ne.evolve(f"{KNOWN}:treasure", generations=1000, quiet=True)
    assert [member.test["score"] for member in run.archive] == [124, 74, 50, 24, 16, 8, 5, 3, 2, 1]
    assert run.result["test_hypervolume"] == 1155
