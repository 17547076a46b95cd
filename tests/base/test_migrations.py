"""What earlier releases stored opens whole, scores as it did, and goes on as it would have.

Each release wrote its own folder under fixtures/, with make_runs.py. They are never written again.
"""

import json
import shutil

import numpy as np
import pytest
from run_helpers import FIXTURES, neuroevo
from stored_runs import evaluated, printed, resumed

import neuroevo as ne
from neuroevo.base import migrations
from neuroevo.runs import checkpoint, config

# For each run that can go on, its metrics three generations further.
CONTINUED = {
    f"{path.parent.name}/{name}": metrics
    for path in sorted(FIXTURES.glob("format*/continued.json"))
    for name, metrics in json.loads(path.read_text()).items()
}
RUNS = sorted(str(path.parent.relative_to(FIXTURES)) for path in FIXTURES.glob("format*/**/config.toml"))
POLICIES = [f"{run}/policy.npz" for run in RUNS] + [f"format{n}/{x}.npz" for n in (2, 3) for x in ("chip", "simulator")]
# Another processor rounds differently. A lost moment of Adam's or another key moves these metrics by over 1%.
CLOSE = {"rel": 2e-3, "abs": 1e-5}


def copy_of(name, place):
    """A stored run, moved together with its data."""
    release, _, run = name.partition("/")
    return shutil.copytree(FIXTURES / release, place / release) / run


def as_written(path):
    """The description and the arrays of a policy file, read without neuroevo."""
    with np.load(path) as file:
        arrays = dict(file)
    return json.loads(arrays.pop("meta").tobytes()), arrays


def assert_within(stored, today):
    """Today's tables may have more keys than the stored ones."""
    if isinstance(stored, dict):
        for name in stored.keys() - {"version"}:
            assert_within(stored[name], today[name])
    elif isinstance(stored, list):
        for pair in zip(stored, today, strict=True):
            assert_within(*pair)
    else:
        assert stored == today


@pytest.mark.parametrize("name", RUNS)
def test_a_run_opens_whole(name):
    run = ne.load(FIXTURES / name)
    assert run.result == json.loads((run.folder / "result.json").read_text())
    assert run.history == list(map(json.loads, (run.folder / "metrics.jsonl").read_text().splitlines()))
    assert run.policy.network.hidden == tuple(run.config["network"]["hidden"])
    assert checkpoint.peek(run.folder).counters.generation == run.result["generations"]


@pytest.mark.parametrize("name", POLICIES)
def test_a_policy_opens_whole(name, tmp_path):
    ne.save_policy(ne.load_policy(FIXTURES / name), tmp_path / "policy.npz")  # it lacks whatever was not read
    (meta, arrays), (meta_again, arrays_again) = as_written(FIXTURES / name), as_written(tmp_path / "policy.npz")
    for part in ("network", "decoding"):
        assert_within({name: value for name, value in meta[part].items() if value is not None}, meta_again[part])
    np.testing.assert_equal({name: arrays_again[name] for name in arrays}, arrays)
    assert meta_again["format"] == migrations.FORMAT


def test_the_runs_hold_what_format_2_added():
    control, table = ne.load(FIXTURES / "format2/control"), ne.load(FIXTURES / "format2/table")
    weights = control.policy.params["layer0.input"]
    steps = 7 * weights / np.abs(weights).max()
    np.testing.assert_allclose(steps, steps.round(), atol=1e-5)  # int4
    assert control.result["connection_sparsity"] >= 0.5 and control.policy.params["layer0.delay"].any()
    assert checkpoint.peek(control.folder).counters.stage[0] == 2
    columns = {column.name: column.categories for column in table.policy.decoding.recipe.columns}
    assert sorted(columns["colour"]) == ["blue", "green", "red"] and table.policy.labels == ("apple", "lime", "plum")
    assert ne.load_policy(FIXTURES / "format2/chip.npz").network.chip == "xylo"
    blackjack = ne.load_policy(FIXTURES / "format2/simulator.npz").decoding.observation_space
    assert [list(leaf.counts) for leaf in blackjack.leaves] == [[32], [11], [2]]


def test_the_runs_hold_what_format_3_added():
    front, repertoire, plastic, windows = (
        ne.load(FIXTURES / "format3" / name) for name in ("front", "repertoire", "plastic", "windows")
    )
    for run in (front, repertoire):
        assert len(run.archive) == run.result["members"] == len((run.folder / "archive.csv").read_text().split()) - 1
        assert all(member.policy.network.hidden == (5,) for member in run.archive)
    assert (plastic.policy.network.plasticity, plastic.config["mismatch"]) == ("modulated", 0.1)
    assert (windows.policy.network.neuron, windows.policy.window) == ("rf", 12)


def test_runs_of_all_formats_are_compared_and_exported(tmp_path):
    runs = [FIXTURES / name for name in CONTINUED]
    table = printed("compare", *runs, "--csv", tmp_path / "table.csv")
    assert len((tmp_path / "table.csv").read_text().splitlines()) == 1 + len(runs), table
    printed("export", FIXTURES / "format1/continued", tmp_path / "a.nir", "--no-readout", "--dt", 0.1)
    assert ne.from_nir(tmp_path / "a.nir").network.neuron == "cuba"


@pytest.mark.slow
@pytest.mark.parametrize("name", CONTINUED)
def test_a_run_scores_and_goes_on_as_it_did(name, tmp_path):
    run = copy_of(name, tmp_path)
    before = ne.load(run)
    history, flags = before.history, ["--task", run.with_name("rings.py")] * (run.name == "own")
    report, figures = evaluated(run, *flags), ("test_score", "test_count", "test_firing_rate", "synaptic_operations")
    assert report["changed"] == []
    if name in ("format2/table", "format2/unset"):  # three of their twelve test rows repeat the inputs of earlier ones
        assert (before.result["test_count"], report["test_count"]) == (12, 9)
    else:
        assert [report[x] for x in figures] == pytest.approx([before.result[x] for x in figures], **CLOSE)
    metrics = resumed(run, *flags)
    assert {x: metrics.get(x) for x in CONTINUED[name]} == pytest.approx(CONTINUED[name], **CLOSE)
    assert ne.load(run).history[: len(history)] == history and ne.load(run).config["format"] == migrations.FORMAT
    if run.name == "unset":  # 39 rows of 4 channels to train on, by the rules of that release
        stored = ne.load(run).config["task"]
        assert (stored["batch"], stored["noise"]) == (32, pytest.approx(0.07 * 4 * (4 / (4 + 39)) ** 0.5))


def test_a_config_of_format_1_keeps_the_defaults_of_its_day():
    settings = config.load(FIXTURES / "format1/control/config.toml")
    assert (settings["firing_target"], settings["strategy"]["noise"]) == ("none", "exact")
    assert "firing_target" not in migrations.config({"task": {}, "network": {}, "strategy": {}})


def test_a_users_config_may_still_have_a_version(tmp_path):
    (tmp_path / "two.toml").write_text("[task]\nname = 'randman'\nversion = 2")
    assert config.load(tmp_path / "two.toml")["task"] == {"name": "randman"}
    (tmp_path / "one.toml").write_text("[task]\nname = 'randman'\nversion = 1")
    with pytest.warns(UserWarning, match="task.version is gone"):
        assert config.load(tmp_path / "one.toml")["task"] == {"name": "randman"}


@pytest.mark.parametrize(("stored", "seconds"), [(0.014, 0.014), (14000.0, 0.014)])
def test_a_bin_width_of_format_1_is_in_seconds(stored, seconds):
    upgraded = migrations.decoding({"labels": [0, 1], "readout": "mean", "bin_width": stored})
    assert (upgraded["bin_width"], upgraded["recipe"]) == (seconds, {"bin_width": seconds, "start": "zero"})
    assert "recipe" not in migrations.decoding({"actions": {"count": 2}, "readout": "steps", "offset": [0.0]})


@pytest.mark.parametrize(("scale", "spikes"), [([3.0, 3.0], False), ([3.0, 2.0], None)])
def test_a_rate_encoder_of_format_1_takes_spikes_as_numbers(scale, spikes):
    meta = {"format": 1, "kind": "policy", "network": {"encoder": "rate"}, "decoding": {}}
    upgraded, _ = migrations.archive(meta, {"input.shift": np.zeros(2), "input.scale": np.array(scale)})
    assert upgraded["decoding"].get("spikes") is spikes


def test_a_run_whose_data_would_now_differ_opens_and_counts_as_changed(tmp_path, capsys):
    run = copy_of("format1/randman", tmp_path)  # its manifolds were smoother than today's
    assert evaluated(run)["changed"] == ["the data of randman"]
    assert neuroevo("resume", run, "--generations", 5) == 2
    assert "the data of randman has changed" in capsys.readouterr().err and ne.load(run).config["format"] == 1


@pytest.mark.slow
def test_such_a_run_goes_on_if_that_is_allowed(tmp_path):
    run = copy_of("format1/randman", tmp_path)
    assert resumed(run, "--allow-changes")["generation"] == 7
    assert evaluated(run)["changed"] == []


@pytest.mark.slow
def test_a_sweep_of_format_2_is_ranked_as_it_was_and_goes_on(tmp_path):
    root = copy_of("format2/sweep", tmp_path)
    ranking = (root / "ranking.csv").read_text()
    printed("resume", root)
    assert (root / "ranking.csv").read_text() == ranking and not list(root.glob("*/*/result.previous.json"))
    assert [point.results[0]["generations"] for point in ne.resume(root, generations=5, quiet=True)] == [5, 5]
