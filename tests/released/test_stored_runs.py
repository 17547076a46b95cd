"""Runs that the release wrote open whole, score as they did, and go on as the release would have gone on."""

import json

import numpy as np
import pytest

import neuroevo as ne
from released import probes, recorded
from released.test_interface import experiment_of

ANSWERS = recorded("answers")
# Another processor rounds differently. A lost moment of Adam's or another key moves these metrics by over 1%.
CLOSE = {"rel": 2e-3, "abs": 1e-5}


@pytest.fixture(params=probes.stored_runs())
def run(request, tmp_path):
    return probes.copy_of(probes.stored_runs()[request.param], tmp_path)


def assert_close(found, expected):
    """Today's records may have more keys than the release's."""
    assert {name: found.get(name) for name in expected} == pytest.approx(expected, **CLOSE)


def test_it_opens_whole(run):
    opened = ne.load(run)
    assert opened.result == json.loads((run / "result.json").read_text())
    assert opened.history == list(map(json.loads, (run / "metrics.jsonl").read_text().splitlines()))
    assert opened.policy.network.hidden == tuple(opened.config["network"]["hidden"])
    with np.load(run / "policy.npz") as stored:
        arrays = {name: stored[name] for name in stored if name.startswith(("layer", "readout"))}
    assert "layer0.input" in arrays
    np.testing.assert_equal({name: opened.policy.params[name] for name in arrays}, arrays)


def test_its_config_describes_its_network_again(run):
    network, stored = experiment_of(run / "config.toml").network, ne.load(run).policy.network
    for name in ("hidden", "neuron", "recurrence", "reset", "ticks", "dt", "readout_tau", "encoder", "precision"):
        assert getattr(network, name) == getattr(stored, name), name


def test_runs_are_compared_and_exported(tmp_path):
    runs = probes.stored_runs()
    table = probes.neuroevo("compare", *runs.values(), "--csv", tmp_path / "table.csv")
    assert len((tmp_path / "table.csv").read_text().splitlines()) == 1 + len(runs), table
    probes.neuroevo("export", runs["continued"], tmp_path / "a.nir", "--no-readout", "--dt", 0.1)
    assert ne.from_nir(tmp_path / "a.nir").network.neuron == "cuba"


@pytest.mark.slow
def test_it_scores_and_goes_on_as_it_did(run):
    assert_close(probes.evaluated(run), ANSWERS[f"evaluated {run.name}"])
    before = ne.load(run).history
    for found, expected in zip(probes.resumed(run), ANSWERS[f"resumed {run.name}"], strict=True):
        assert_close(found, expected)
    assert ne.load(run).history[: len(before)] == before
