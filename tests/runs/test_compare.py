import csv
import json
import os
from unittest import mock
from xml.etree import ElementTree

import markdown
import numpy as np
import pytest
import tomli_w
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.axes import Axes
from PIL import Image

from neuroevo import cli
from neuroevo.reports import tables
from neuroevo.runs import compare, groups


def store(place, seed=0, score=None, curve=(1, 2, 3), rate=0.1, top=None, result=None, **network):
    """A run's folder, unfinished unless it has a score."""
    place.mkdir(parents=True)
    network = {"hidden": [64], "neuron": "gone.py:neuron"} | network
    config = {"format": 1, "seed": seed, "task": {"name": "t"}, "network": network, "strategy": {"name": "open_es"}}
    (place / "config.toml").write_text(tomli_w.dumps(config | (top or {})))
    lines = [{"generation": g, "fitness_mean": x, "validation_score": x} for g, x in enumerate(curve, 1)]
    lines = [line | {"generations_per_second": 4} for line in lines]
    (place / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines) + '{"generat')
    if score is not None:
        usual = {"format": 1, "test_score": score, "validation_score": 3, "test_firing_rate": rate, "seconds": 2}
        (place / "result.json").write_text(json.dumps(usual | (result or {})))
    return place


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def rows(*arguments, flags=()):
    assert cli.main(["compare", *flags, "--csv", "t.csv", "--", *map(str, arguments)]) == 0
    with open("t.csv", newline="") as file:
        return list(csv.DictReader(file))


def test_seeds_share_a_row_and_only_differing_settings_show(tmp_path, capsys):
    for seed, score in enumerate([-1, -2, -6]):
        store(tmp_path / "small" / f"seed-{seed}", seed, score, rate=seed / 10)
    store(tmp_path / "a", 0, 7, hidden=[128, 64], rate=None)
    store(tmp_path / "b", 1, curve=[None, 9, 5], hidden=[128, 64])
    store(tmp_path / "new", curve=[], ticks=4)
    small, large, new = rows("small", "a", "b", "new", tmp_path / "a")
    assert list(small)[:4] == ["run", "network.hidden", "network.ticks", "seeds"]
    assert (small["run"], small["seeds"], small["test_score"]) == ("small", "3", "-3.0")
    assert (float(small["test_std"]), float(small["firing_rate"])) == pytest.approx((7**0.5, 0.1))
    assert [large[k] for k in ("network.hidden", "seeds", "finished", "test_score", "test_std", "firing_rate")] == [
        "128 64", "2", "1", "7.0", "", ""
    ]  # fmt: skip
    assert (large["validation_score"], new["validation_score"], new["test_score"]) == ("6.0", "", "")
    printed = capsys.readouterr().out.splitlines()
    assert "-3 +- 2.6" in printed[1] and "2 (1 unfinished)" in printed[2]


def test_settings_that_follow_the_strategy_get_no_columns(tmp_path, capsys):
    def strategy(name, generations, **settings):
        return {"format": 2, "generations": generations, "strategy": {"name": name, **settings}}

    store(tmp_path / "a", 0, 1, top=strategy("open_es", 300, sigma=0.1, learning_rate=0.2), ticks=2)
    store(tmp_path / "b", 0, 2, top=strategy("open_es", 300, sigma=0.1, learning_rate=0.2), ticks=4)
    store(tmp_path / "c", 0, 3, top=strategy("gradient", 600, slope=5, learning_rate=0.01), ticks=2, hidden=[256])
    assert {"strategy.slope", "strategy.sigma", "generations"} <= set(rows("a", "b", "c")[0])
    table, others = capsys.readouterr().out.split("\n\n")
    assert table.splitlines()[0].partition("seconds")[2].split() == ["network.ticks", "strategy"]
    assert others.splitlines()[1:] == [
        "  open_es: network.hidden=64, strategy.learning_rate=0.2, generations=300",
        "  gradient: network.hidden=256, strategy.learning_rate=0.01, generations=600",
    ]


def test_a_setting_that_an_older_run_lacks_shows_only_if_it_is_used(tmp_path):
    store(tmp_path / "old", 0, 1)
    store(tmp_path / "new", 0, 1, top={"prune": 0.0, "fan_in": 8}, chip="none")
    assert list(rows("old", "new")[0])[:3] == ["run", "fan_in", "seeds"]


def test_a_table_goes_into_a_pipe_without_replacing_it(tmp_path):
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)) as reader:
        assert cli.main(["compare", str(store(tmp_path / "a")), "--csv", "pipe"]) == 0
        assert reader.read().startswith("run,seeds,") and (tmp_path / "pipe").is_fifo()


def test_repeats_and_other_starting_points_are_no_further_seeds(tmp_path):
    assert len(rows(store(tmp_path / "a", 0, 1), store(tmp_path / "b", 0, 1))) == 2
    for seed, content in enumerate([b"one", b"one", b"two"]):
        (store(tmp_path / f"s{seed}", seed, 1, top={"init": "init.npz"}) / "init.npz").write_bytes(content)
    assert [row["seeds"] for row in rows("s0", "s1", "s2")] == ["2", "1"]


def test_users_text_stays_text(tmp_path, capsys):
    store(tmp_path / "@a", 0, 1, note='=SUM(1,"2")', gain=-1.5)
    store(tmp_path / "b", 0, 1, note="$\\nope{$ <b>\n\x1b[2J")
    first, _ = rows("@a", "b")
    assert (first["run"], first["network.note"], first["network.gain"]) == ("'@a", '\'=SUM(1,"2")', "-1.5")
    assert "\x1b" not in capsys.readouterr().out
    assert cli.main(["compare", "@a", "b", "--plot", "p.svg"]) == 0
    assert any("$\\nope{$ <b>" in text for text in ElementTree.parse("p.svg").getroot().itertext())


def test_curves_are_the_mean_and_deviation_of_the_seeds_that_got_that_far(tmp_path):
    places = [store(tmp_path / f"r{i}", i, curve=c) for i, c in enumerate([(1, 2, 7), (3, None), (8, 6)])]
    expected = [[1, 2, 3], [4, 4, 7], [13**0.5, 8**0.5, 0], [3, 2, 1]]
    np.testing.assert_allclose(compare.curve(*groups.group(places), "fitness_mean"), expected)

    places.append(store(tmp_path / "empty", curve=[], ticks=3))
    for name in ("p.png", "p.PDF"):
        assert cli.main(["compare", *map(str, places), "--plot", name]) == 0
    assert (tmp_path / "p.PDF").read_bytes().startswith(b"%PDF") and b"/Type3" not in (tmp_path / "p.PDF").read_bytes()
    pixels = np.asarray(Image.open("p.png").convert("RGB")).astype(int)
    band = 255 - 0.2 * (255 - np.array([0x00, 0x72, 0xB2]))
    assert (np.abs(pixels - band).max(-1) < 2).mean() > 0.05


def test_intervals_are_students_and_time_is_without_start_up(tmp_path):
    for seed, score in enumerate([1, 2, 6]):
        store(tmp_path / "a" / f"seed-{seed}", seed, score, result={"seconds": 2 if seed else 60})
    (row,) = rows("a")
    half = 4.303 * 7**0.5 / 3**0.5  # from a table of t, at two degrees of freedom
    assert (float(row["test_low"]), float(row["test_high"])) == pytest.approx((3 - half, 3 + half), abs=0.001)
    assert float(row["seconds"]) == 3 / 4


@pytest.fixture
def study(tmp_path):
    """Widths with their score and accumulates. 16 is worse than 8 in both, and 64 is from before costs were stored."""
    for width, score, cost in ((8, 5, 10), (16, 4, 20), (32, 9, 400), (128, 9, 900), (64, 10, None)):
        result = (
            {"effective_acs": cost, "connection_sparsity": 1 - cost / 1000, "test_metrics": {"landed": 0.5}}
            if cost
            else {}
        )
        for seed in (0, 1):
            store(
                tmp_path / "all" / "deep" / f"w{width}" / f"seed-{seed}",
                seed,
                score + seed,
                result=result,
                hidden=[width],
            )
    (tmp_path / "all" / "deep" / "loop").symlink_to(tmp_path / "all")
    (tmp_path / "all" / "notes").mkdir()
    (tmp_path / "all" / "notes" / "config.toml").write_text("no run")


@pytest.mark.parametrize(
    ("against", "front"),
    [
        ("effective_acs", ["8", "32"]),
        ("connection-sparsity", ["8", "32"]),  # more of it is better
        ("network.hidden", ["8", "32", "64"]),
        ("network.neuron", []),
    ],
)
def test_a_folder_of_runs_against_a_cost_or_setting(study, against, front, capsys):
    found = rows("all", flags=["--against", against, "--plot", "p.svg"])
    assert [(row["network.hidden"], row["task/landed"]) for row in found] == [
        ("8", "0.5"), ("16", "0.5"), ("32", "0.5"), ("64", ""), ("128", "0.5")
    ]  # fmt: skip
    assert [row["network.hidden"] for row in found if row["pareto"] == "True"] == front
    assert ("Pareto front" in set(ElementTree.parse("p.svg").getroot().itertext())) == bool(front)
    assert ("w64" in capsys.readouterr().err) == ("." not in against)


@pytest.mark.parametrize("against", ["synapses", "prune"])
def test_the_front_of_pruned_runs(tmp_path, against):
    for prune, synapses, score in [(0.0, 100, 8), (0.5, 50, 9), (0.9, 10, 5)]:
        store(tmp_path / "all" / str(prune), score=score, top={"prune": prune}, result={"synapses": synapses})
    assert [row["pareto"] for row in rows("all", flags=["--against", against])] == ["False", "True", "True"]


@pytest.mark.parametrize(
    ("against", "score", "front"),
    [
        ("min:time", "score", [1, 2]),
        ("max:task/time", "test_score", [2, 3]),
        ("footprint", "min:task/time", [3, 1]),
        ("task/time", "test_score", []),
        ("footprint", "task/time", []),
        ("network.gain", "test_score", []),
    ],
)
def test_the_front_of_a_metric_runs_the_way_that_the_user_says(tmp_path, against, score, front, capsys):
    for time, test_score, footprint in [(1, 5, 20), (2, 9, 30), (3, 7, 10)]:
        result = {"test_metrics": {"time": time}, "footprint": footprint}
        store(tmp_path / str(time), score=test_score, result=result, gain=time)
    with mock.patch("matplotlib.axes.Axes.plot", autospec=True, side_effect=Axes.plot) as plot:
        found = rows(1, 2, 3, flags=["--against", against, "--score", score, "--plot", "p.svg"])
    assert [int(row["run"]) for row in found if row["pareto"] == "True"] == sorted(front)
    assert ("min:" in capsys.readouterr().err) == (not front)
    if against == "footprint" and front:  # the line starts at the smallest footprint
        assert [call.args[1:] for call in plot.call_args_list if "drawstyle" in call.kwargs] == [([10, 20], [3, 1])]


@pytest.mark.parametrize(
    ("source", "column", "shown"),
    [
        ("task.train", "task.train", "a.csv#"),
        ("task.name", "task", "t#"),
        ("task.name imports b.py", "task imports b.py", "#"),
    ],
)
def test_runs_on_other_contents_of_one_file_share_no_row(tmp_path, source, column, shown):
    for seed, digest in enumerate(["aaaaaaaa", "bbbbbbbb", "aaaaaaaa"]):
        place = store(tmp_path / f"s{seed}", seed, seed, top={"task": {"name": "t", "train": "a.csv"}})
        files = {source: {"path": "/a", "from_run": "../a", "sha256": digest}}
        (place / "sources.json").write_text(json.dumps({"format": 2, "files": files}))
    found = [(row[column], row["seeds"]) for row in rows("s0", "s1", "s2")]
    assert found == [(shown + "aaaaaa", "2"), (shown + "bbbbbb", "1")]
    assert column not in rows("s0", "s2")[0]


def test_validation_scores_under_unlike_spike_costs_are_shown_without_them(tmp_path):
    store(tmp_path / "free", 0, 1)
    store(tmp_path / "paid", 0, 1, top={"spike_cost": 8.0}, result={"validation_firing_rate": 0.25})
    assert [row["validation_score"] for row in rows("free", "paid")] == ["3.0", "5.0"]
    assert rows("paid")[0]["validation_score"] == "3.0"
    store(tmp_path / "old", 0, 1, top={"spike_cost": 8.0}, result={"test_firing_rate": 0.5})  # as format 2 has it
    assert rows("free", "old")[1]["validation_score"] == "7.0"


def test_labels_of_folders_name_the_rows_in_them(study, tmp_path):
    store(tmp_path / "other", 0, 1, ticks=9)
    labels = [row["label"] for row in rows("other", "all", flags=["--labels", "theirs", "ours"])]
    assert labels[:3] == ["theirs", "ours: network.hidden = 8", "ours: network.hidden = 16"]


@given(st.text("ab |\\`*_[]()<>&#;!$~@:-", min_size=1).map(str.strip))
def test_a_markdown_cell_is_shown_as_it_was_given(label):
    source = tables.markdown([tables.Column("a", [label]), tables.Column("b", ["1"], True)])
    cells = ElementTree.fromstring(markdown.markdown(source, extensions=["tables"])).findall(".//td")
    assert [(cell.text or "", len(cell)) for cell in cells] == [(label, 0), ("1", 0)]


def test_tables_for_a_paper(tmp_path):
    store(tmp_path / "a", 0, -1.5, result={"footprint": 12345})
    flags = ["--labels", "[50%] a_b & \\input{x}--$", "--latex", "t.tex", "--markdown", "t.md"]
    rows("a", flags=[*flags, "--columns", "test_score", "footprint", "network.hidden"])
    lines = [" ".join(line.split()) for line in (tmp_path / "t.tex").read_text().splitlines()]
    assert lines[0] == r"\begin{tabular}{lrrrl}" and lines[-1] == r"\end{tabular}"
    assert lines[4] == r"{[}50\%{]} a\_b \& \textbackslash{}input\{x\}-{}-\$ & 1 & $-$1.5 & 12,345 & 64 \\"
    assert "| 12,345 " in (tmp_path / "t.md").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere"], "no run folder"),
        (["a", "--plot", "p.jpg"], ".svg"),
        (["a", "--csv", "no/t.csv"], "no/t.csv"),
        (["a", "--against", "footprnt"], "Did you mean 'footprint'"),
        (["a", "--against", "footprint"], "neuroevo resume"),
        (["a", "--labels", "x", "y"], "one for each"),
    ],
)
def test_mistakes_are_named(arguments, message, tmp_path, capsys):
    store(tmp_path / "a")
    assert cli.main(["compare", *arguments]) == 2
    assert message in capsys.readouterr().err


def test_rows_are_named_by_what_was_asked_for_and_not_by_what_follows(tmp_path, capsys):
    small, large = ({"strategy": {"name": "open_es", "sigma": sigma}} for sigma in (0.2, 0.3))
    store(tmp_path / "a", score=1, top=small, result={"synapses": 777})
    store(tmp_path / "b", score=2, top=large | {"prune": 0.5, "mismatch": 0.1}, result={"synapses": 333})
    store(tmp_path / "c", score=3, top=large, hidden=[8])
    a, b, c = groups.group(tmp_path / name for name in "abc")
    assert sorted(groups.telling([a, b])) == ["mismatch", "prune"] and groups.telling([a, c]) == ["network.hidden"]
    rows("a", "b", flags=["--against", "synapses"])
    assert "777" in capsys.readouterr().out


def test_a_file_that_is_no_setting_can_tell_rows_apart():
    found = [groups.Group({"task imports b.py": digest}, {}, {}) for digest in ("#a", "#b")]
    assert groups.telling(found) == ["task imports b.py"]
