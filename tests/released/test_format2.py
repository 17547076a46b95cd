"""Runs of format 2 open whole, score as they did, and go on as they would have. fixtures/make_runs.py wrote them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import neuroevo as ne
from neuroevo.formats import files
from neuroevo.runs import checkpoint
from released import probes
from released.test_stored_runs import assert_close

STORED = Path(__file__).parents[1] / "fixtures" / "format2"
CONTINUED = json.loads((STORED / "continued.json").read_text())  # for each run, the metrics three generations on


def assert_within(stored, today):
    """Today's tables may have more keys than the stored ones."""
    if isinstance(stored, dict):
        for name, value in stored.items():
            assert_within(value, today[name])
    elif isinstance(stored, list):
        for pair in zip(stored, today, strict=True):
            assert_within(*pair)
    else:
        assert stored == today


@pytest.mark.parametrize("name", CONTINUED)
def test_a_run_opens_whole(name):
    run = ne.load(STORED / name)
    assert run.result == json.loads((run.folder / "result.json").read_text())
    assert [line["generation"] for line in run.history] == [1, 2, 3, 4]
    assert checkpoint.peek(run.folder).counters.generation == 4


@pytest.mark.parametrize("name", ["control/policy.npz", "table/policy.npz", "chip.npz", "simulator.npz"])
def test_a_policy_opens_whole(name, tmp_path):
    ne.save_policy(ne.load_policy(STORED / name), tmp_path / "policy.npz")  # it lacks whatever was not read
    meta, arrays = files.read_archive(STORED / name, "policy")
    meta_again, arrays_again = files.read_archive(tmp_path / "policy.npz", "policy")
    assert_within({part: meta[part] for part in ("network", "decoding")}, meta_again)
    np.testing.assert_equal({name: arrays_again[name] for name in arrays}, arrays)


def test_the_runs_hold_what_format_2_added():
    control, table = ne.load(STORED / "control"), ne.load(STORED / "table")
    weights = control.policy.params["layer0.input"]
    steps = 7 * weights / np.abs(weights).max()
    np.testing.assert_allclose(steps, steps.round(), atol=1e-5)  # int4
    assert control.result["connection_sparsity"] >= 0.5 and control.policy.params["layer0.delay"].any()
    assert checkpoint.peek(control.folder).counters.stage[0] == 2
    columns = {column.name: column.categories for column in table.policy.decoding.recipe.columns}
    assert sorted(columns["colour"]) == ["blue", "green", "red"] and table.policy.labels == ("apple", "lime", "plum")
    assert ne.load_policy(STORED / "chip.npz").network.chip == "xylo"
    blackjack = ne.load_policy(STORED / "simulator.npz").decoding.observation_space
    assert [list(leaf.counts) for leaf in blackjack.leaves] == [[32], [11], [2]]


@pytest.mark.slow
@pytest.mark.parametrize("name", CONTINUED)
def test_a_run_scores_and_goes_on_as_it_did(name, tmp_path):
    run = shutil.copytree(STORED, tmp_path / "moved") / name
    result = ne.load(run).result
    figures = ("test_score", "test_firing_rate", "synaptic_operations", "footprint")
    assert_close(probes.evaluated(run), {figure: result[figure] for figure in figures})
    assert_close(probes.resumed(run)[-1], CONTINUED[name])
