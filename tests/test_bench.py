import json

import pytest

from neuroevo.cli import main


def rows(capsys, command):
    assert main(["bench", *command.split(), "--repeats", "1", "--json"]) == 0
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


@pytest.mark.slow
def test_a_workload_beside_the_baseline(capsys):
    plain, ours = rows(
        capsys, "control-64 --population 4 --steps 20 --strategies open_es --backends events --rates 0.1"
    )
    assert ours["speedup"] == pytest.approx(plain["seconds"] / ours["seconds"])
    assert ours["steps_per_second"] == pytest.approx(4 * 4 * 20 / ours["seconds"])
    assert 0.1 <= ours["firing_rate"] < 0.11
    assert {"ask_seconds", "evaluation_seconds", "tell_seconds", "peak_bytes"} <= set(plain) & set(ours)


@pytest.mark.slow
def test_the_accelerator_check_and_indrnn_label_interpreted_timings(capsys):
    kernel, _ = rows(capsys, "control-64 --check --no-baseline --population 2 --steps 2 --strategies open_es")
    assert kernel["backend"] == "pallas (interpreted)"
    assert kernel["agreement"] > 0.99
    assert {"scan", "unrolled 8 steps", "events", "pallas (interpreted)"} < {
        r["backend"] for r in rows(capsys, "indrnn --steps 8")
    }


def test_an_unknown_workload_is_named(capsys):
    assert main(["bench", "control-65"]) == 2
    assert "Did you mean 'control-64'" in capsys.readouterr().err
