"""Watching and stopping a run from Python."""

from pathlib import Path

import numpy as np
import pytest
from run_helpers import TINY, compiling_once, outcome

import neuroevo as ne


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with compiling_once():
        yield


def test_a_callback_sees_each_generation_logs_and_stops():
    centres = {}

    def watch(report):
        centres[report.generation] = report.policy
        report.log("twice", np.float32(2) * report.generation)
        return report.generation == 8 and "validation_score" in report.metrics

    run = ne.evolve(TINY, callback=watch, out="run", quiet=True)
    assert [line["callback/twice"] for line in run.history] == list(range(2, 17, 2))
    assert run.result["stopped"] == "callback"
    np.testing.assert_equal(run.policy.params, centres[run.result["champion_generation"]].params)


def test_a_callback_that_raises_loses_nothing():
    with pytest.raises(ZeroDivisionError):
        ne.evolve(TINY, callback=lambda report: 1 / (report.generation - 8), out="run", quiet=True)
    resumed = []
    ne.resume("run", callback=lambda report: resumed.append(report.generation), quiet=True)
    zero, one = ne.evolve(TINY, seeds=range(2), out="seeds", quiet=True)
    assert resumed == [8, 9, 10, 11, 12]
    assert outcome(Path("run")) == outcome(zero.folder) != outcome(one.folder)


@pytest.mark.slow
def test_patience_counts_from_the_best_validation():
    run = ne.evolve(
        TINY,
        strategy=ne.strategy(learning_rate=3.0),
        generations=999,
        patience=8,
        firing_target=None,
        out="run",
        quiet=True,
    )
    scores = {line["generation"]: line["validation_score"] for line in run.history if "validation_score" in line}
    assert (run.result["stopped"], run.result["generations"]) == ("patience", max(scores, key=scores.get) + 8)
