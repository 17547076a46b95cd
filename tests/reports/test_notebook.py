"""Runs as a notebook shows them, and cells that are run again."""

import base64
import io
import re
import shutil
import sys

import pandas as pd
import pytest
from PIL import Image
from run_helpers import FIXTURES, TINY, after_generation, compiling_once

import neuroevo as ne
from neuroevo.reports import notebook, plots
from neuroevo.reports.tables import Column
from neuroevo.runs.compare import Several

STORED = FIXTURES / "format2"
NASTY = "<img src=x onerror=alert(1)> $a$"


def cells(page):
    return [re.findall(r"<t[dh] [^>]*>(.*?)</t[dh]>", row) for row in re.findall("<tr>(.*?)</tr>", page)]


def picture(page):
    (content,) = re.findall(r'<img src="data:image/\w+;base64,([^"]*)"', page)
    return Image.open(io.BytesIO(base64.b64decode(content)))


def test_a_run_shows_its_score_and_curves_and_users_text_stays_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = ne.load(shutil.copytree(STORED / "control", NASTY))
    page = run._repr_html_()
    row = dict(zip(*cells(page), strict=True))
    assert float(row["test score"]) == pytest.approx(run.result["test_score"], rel=1e-4)
    assert row["run"] == "&lt;img src=x onerror=alert(1)&gt; $a$" and picture(page).width > 500
    assert len(repr(run)) < 150 and NASTY in repr(run)
    shutil.rmtree(run.folder)
    assert run._repr_html_() is None and Several([run])._repr_html_() is None


def test_without_matplotlib_a_long_table_still_shows_its_start(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    page = notebook.table_and_figure([Column("n", list(map(str, range(30))))], lambda x: plots.curves({}, ["a"], x))
    assert len(cells(page)) == 1 + 12 and "and 18 more" in page and "[view]" in page


def test_a_comparison_takes_runs_and_folders_and_saves_each_kind_of_file(tmp_path):
    runs = [ne.load(place) for place in sorted((STORED / "sweep").glob("*/seed-0"))]
    found = ne.compare(runs, against="firing_rate")
    assert list(found.table["test_score"]) == [run.result["test_score"] for run in runs]
    assert found.table.drop(columns="run").equals(ne.compare(STORED / "sweep", against="firing_rate").table.iloc[:, 1:])
    for name, mark in {"a.csv": "test_score", "a.md": "| test score", "a.tex": "tabular", "a.svg": "<svg"}.items():
        found.save(tmp_path / name)
        assert mark in (tmp_path / name).read_text()
    assert list(pd.read_csv(tmp_path / "a.csv")["strategy.sigma"]) == [0.1, 0.4]
    with pytest.raises(ne.UsageError, match="kind of file"):
        found.save(tmp_path / "a.docx")
    with pytest.raises(ne.UsageError, match="not a Policy"):
        ne.compare(runs[0].policy)


@pytest.mark.slow
def test_the_pictures_of_an_episode(tmp_path):
    policy, task = ne.load_policy(FIXTURES / "xylo" / "cartpole.npz"), ne.task("cartpole", steps=20)
    assert picture(ne.video(policy, task)._repr_html_()).n_frames > 1
    ne.raster(policy, task).save(tmp_path / "spikes.svg")
    assert 'id="layer0"' in (tmp_path / "spikes.svg").read_text()
    with pytest.raises(ne.UsageError, match="a policy and then a task"):
        ne.raster(ne.load(STORED / "control"), task)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def test_a_cell_that_is_run_again_finishes_its_run_and_then_changes_nothing(tmp_path):
    def cell(**changes):
        return ne.evolve(**{"task": str(TINY), "out": tmp_path, "quiet": True} | changes)

    def stop():
        raise KeyboardInterrupt

    with compiling_once():
        with after_generation(4, stop), pytest.raises(KeyboardInterrupt):
            cell()
        first = cell()
        assert [line["generation"] for line in first.history] == list(range(1, 13))
        before = contents(tmp_path)
        assert cell().result == first.result
        for change in ({"seed": 1}, {"generations": 13}, {"seeds": [0]}, {"task": ne.task(str(TINY), gain=2.0)}):
            with pytest.raises(ne.UsageError, match="another --out"):
                cell(**change)
    assert contents(tmp_path) == before


@pytest.mark.slow
def test_a_cell_whose_reward_was_edited_does_not_get_the_old_run(tmp_path):
    def cell(goal):
        task = ne.Task(lambda net, key: -abs(net(ne.normal(key, (2, 1))).readout.sum() - goal), inputs=1, outputs=1)
        return ne.evolve(task, ne.Network(hidden=(2,)), generations=2, seeds=[0, 1], backend="xla", out=tmp_path)

    runs = cell(1.0)
    assert cells(runs._repr_html_())[1][1] == "2"
    assert [run.result for run in cell(1.0)] == [run.result for run in runs]
    with pytest.raises(ne.UsageError, match="what the task computes has changed"):
        cell(2.0)
