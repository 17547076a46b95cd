import csv
import json
from xml.etree import ElementTree

import numpy as np
import pytest
import tomli_w
from PIL import Image

from neuroevo import cli
from neuroevo.runs import compare


def store(place, seed=0, score=None, curve=(1, 2, 3), rate=0.1, top=None, **network):
    """A run's folder, unfinished unless it has a score."""
    place.mkdir(parents=True)
    network = {"hidden": [64], "neuron": "gone.py:neuron"} | network
    config = {"format": 1, "seed": seed, "task": {"name": "t"}, "network": network, "strategy": {"name": "open_es"}}
    (place / "config.toml").write_text(tomli_w.dumps(config | (top or {})))
    lines = [{"generation": g, "fitness_mean": x, "validation_score": x} for g, x in enumerate(curve, 1)]
    (place / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines) + '{"generat')
    if score is not None:
        result = {"format": 1, "test_score": score, "validation_score": 3, "test_firing_rate": rate, "seconds": 2}
        (place / "result.json").write_text(json.dumps(result))
    return place


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def rows(*arguments):
    assert cli.main(["compare", "--csv", "t.csv", "--", *map(str, arguments)]) == 0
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
    np.testing.assert_allclose(compare.curve(*compare.group(places), "fitness_mean"), expected)

    places.append(store(tmp_path / "empty", curve=[], ticks=3))
    for name in ("p.png", "p.PDF"):
        assert cli.main(["compare", *map(str, places), "--plot", name]) == 0
    assert (tmp_path / "p.PDF").read_bytes().startswith(b"%PDF") and b"/Type3" not in (tmp_path / "p.PDF").read_bytes()
    pixels = np.asarray(Image.open("p.png").convert("RGB")).astype(int)
    band = 255 - 0.2 * (255 - np.array([0x00, 0x72, 0xB2]))
    assert (np.abs(pixels - band).max(-1) < 2).mean() > 0.05


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["nowhere"], "no run folder"), (["a", "--plot", "p.jpg"], ".svg"), (["a", "--csv", "no/t.csv"], "no/t.csv")],
)
def test_mistakes_are_named(arguments, message, tmp_path, capsys):
    store(tmp_path / "a")
    assert cli.main(["compare", *arguments]) == 2
    assert message in capsys.readouterr().err
