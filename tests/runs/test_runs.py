"""Runs resume exactly, stop when told to, and lose nothing that they have saved."""

import json
import re
import shutil
import signal
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from run_helpers import (
    TINY,
    after_generation,
    compiling_once,
    crash_after,
    ended,
    history,
    neuroevo,
    outcome,
    python,
    result,
)
from tensorboard.backend.event_processing.event_file_loader import EventFileLoader
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

import neuroevo as ne
from neuroevo.base import plugins
from neuroevo.base.errors import RunError
from neuroevo.formats import files
from neuroevo.reports import console
from neuroevo.runs import checkpoint, folder, prepared, stored

ALL = list(range(1, 13))  # the tiny task's generations


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with compiling_once():
        yield


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """A run that nothing disturbed."""
    out = tmp_path_factory.mktemp("alone")
    with compiling_once():
        assert neuroevo("run", TINY, "--out", out) == 0
    return out


def saved_generation(run):
    return checkpoint.peek(run)[0].generation


def crashed(generation, *flags, task=TINY, out="run"):
    with crash_after(generation):
        neuroevo("run", task, "--out", out, *flags)
    return Path(out)


def test_the_validation_at_a_runs_end_is_logged_until_it_goes_on(alone):
    run = ne.evolve(str(TINY), out="run", quiet=True, callback=lambda report: report.generation == 1)
    (line,) = run.history
    assert line["validation_score"] == run.result["validation_score"]
    (event,) = EventAccumulator("run").Reload().Tensors("fitness/validation_score")
    assert (event.step, *event.tensor_proto.float_val) == (1, np.float32(line["validation_score"]))
    assert outcome(ne.resume("run", quiet=True).folder) == outcome(alone)


def test_a_run_resumes_bit_for_bit_with_each_generation_logged_once(alone):
    run = crashed(6)  # the only checkpoint is of generation 1
    watching = EventAccumulator(str(run)).Reload()
    with crash_after(9):
        neuroevo("resume", run, "--checkpoint-seconds", 0)
    for name in ("metrics.jsonl", max(run.glob("events.*")).name):  # writes that a kill tore
        with (run / name).open("ab") as file:
            file.write(b'{"generation": 1')
    assert neuroevo("resume", run) == 0
    assert outcome(run) == outcome(alone)
    assert [line["generation"] for line in history(run)] == ALL
    events = [event for path in sorted(run.glob("events.*")) for event in EventFileLoader(str(path)).Load()]
    assert [event.step for event in events for value in event.summary.value if value.tag == "fitness/mean"] == ALL
    for board in (watching, EventAccumulator(str(run))):
        assert [event.step for event in board.Reload().Tensors("fitness/mean")] == ALL


def test_an_extended_run_is_one_that_never_stopped(alone, capsys):
    assert neuroevo("run", TINY, "--out", "run", "--generations", 6, "--strategy.horizon", 12) == 0
    assert neuroevo("resume", "run", "--generations", 12) == 0
    assert outcome(Path("run")) == outcome(alone)
    assert neuroevo("resume", "run", "--generations", 5) == 2
    assert "at generation 12 already" in capsys.readouterr().err
    assert ne.load("run").config["generations"] == 12


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_prints_the_resume_command(alone, capsys, number):
    with after_generation(5, lambda: signal.raise_signal(number)):
        assert neuroevo("run", TINY, "--out", "my run") == 128 + number
    assert "neuroevo resume 'my run'" in capsys.readouterr().out
    assert saved_generation(Path("my run")) == 5
    assert neuroevo("resume", "my run") == 0
    assert outcome(Path("my run")) == outcome(alone)


def test_a_damaged_checkpoint_falls_back_to_the_one_before(alone, capsys):
    run = crashed(7, "--checkpoint-seconds", 0)
    both = shutil.copytree(run, Path("both"))
    for path in (run / checkpoint.NEWEST, both / checkpoint.NEWEST, both / checkpoint.PREVIOUS):
        path.write_bytes(path.read_bytes()[:-200])
    assert neuroevo("resume", run) == 0
    assert "is damaged. Going back to generation 6" in capsys.readouterr().err
    assert outcome(run) == outcome(alone)
    assert neuroevo("resume", both) == 2
    assert "every checkpoint" in capsys.readouterr().err
    assert len(history(both)) == 7


def test_a_checkpoint_is_read_by_name_and_must_fit():
    run = crashed(2)
    like = prepared.trace(stored.resolve_new({"task": TINY}))[0].state_shapes
    before = checkpoint.load(run, like, repair=False)
    meta, arrays = files.read_archive(run / checkpoint.NEWEST, "checkpoint")
    reverse = dict(reversed(arrays.items()))
    (run / checkpoint.NEWEST).write_bytes(
        files.archive("checkpoint", {"ledger": meta["ledger"], "settings": {}}, reverse)
    )
    jax.tree.map(np.testing.assert_array_equal, checkpoint.load(run, like, repair=False).state, before.state)
    wider = jax.tree.map(lambda x: jax.ShapeDtypeStruct((*x.shape, 2), x.dtype), like)
    with pytest.raises(ne.UsageError, match="does not fit the run's settings"):
        checkpoint.load(run, wider, repair=False)


def test_a_project_moves_with_its_run(alone, tmp_path, monkeypatch):
    Path("old").mkdir()
    crashed(3, task=shutil.copy(TINY, "old"), out="old/run")
    Path("old").rename("new")
    monkeypatch.chdir(alone)
    assert neuroevo("resume", tmp_path / "new/run") == 0
    assert outcome(tmp_path / "new/run") == outcome(alone)
    assert neuroevo("run", tmp_path / "new/run/config.toml", "--out", tmp_path / "again") == 0
    assert outcome(tmp_path / "again") == outcome(alone)


def test_changed_files_are_named(tmp_path, monkeypatch, capsys):
    source = "import numpy as np\n" + TINY.read_text().replace("gain: float = 1.0", "gain=1.0, notes='notes.txt'")
    source = source.replace("fitness(net, key)", "fitness(net, key, data)")
    Path("mine.py").write_text(source.replace("inputs=2,", "inputs=2, data=[np.loadtxt('data.txt')] * 3,"))
    Path("notes.txt").write_text("1\n")
    Path("data.txt").write_text("1\n")
    run = crashed(2, task="mine.py").resolve()
    monkeypatch.chdir(run)
    for name, named in (("mine.py", "mine.py (task)"), ("notes.txt", "notes.txt"), ("data.txt", "the data of")):
        text = (tmp_path / name).read_text()
        (tmp_path / name).write_text(text + "2\n")
        assert neuroevo("resume", run) == 2
        assert re.search(re.escape(named) + ".* has changed", capsys.readouterr().err)
        (tmp_path / name).write_text(text)
    (tmp_path / "notes.txt").write_text("2\n")
    with crash_after(3):
        neuroevo("resume", run, "--allow-changes")
    with crash_after(4):  # the change is now the run's own
        neuroevo("resume", run)


def test_a_run_is_never_overwritten_nor_shared(alone, capsys):
    before = outcome(alone)
    assert neuroevo("run", TINY, "--out", alone) == 2
    assert "already holds a run" in capsys.readouterr().err
    with folder.locked(alone):
        assert neuroevo("resume", alone, "--generations", 20) == 2
    assert "another process is running" in capsys.readouterr().err
    assert outcome(alone) == before


def test_stopping_rules(alone):
    target = history(alone)[3]["validation_score"]
    assert neuroevo("run", TINY, "--out", "a", "--target", repr(target)) == 0
    assert (result(Path("a"))["stopped"], len(history(Path("a")))) == ("target", 4)
    assert neuroevo("resume", "a", "--target", "none") == 0
    assert outcome(Path("a")) == outcome(alone)
    assert neuroevo("run", TINY, "--out", "b", "--minutes", 1e-9) == 0
    assert (result(Path("b"))["stopped"], len(history(Path("b")))) == ("minutes", 1)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_loses_nothing(alone, capsys):
    with after_generation(5, lambda: Path("run/.checkpoint.npz.partial").symlink_to("/dev/full")):
        assert neuroevo("run", TINY, "--out", "run", "--checkpoint-seconds", 0) == 1
    assert "the disk is full: cannot write run/checkpoint.npz" in capsys.readouterr().err
    assert saved_generation(Path("run")) == 5
    assert neuroevo("resume", "run") == 0
    assert outcome(Path("run")) == outcome(alone)


def test_python_parts_a_tied_population_and_divergence(capsys):
    task = ne.Task(lambda net, key: 1.0, inputs=1, outputs=1)
    doomed = ne.Strategy(
        init=lambda key, genome: (genome, 0),
        ask=lambda key, state: (jax.tree.map(lambda x: jnp.stack([x, x]), state[0]), state),
        tell=lambda key, state, *_: (state[0], state[1] + 1),
        mean=lambda state: jax.tree.map(lambda x: jnp.where(state[1] > 11, jnp.nan, x), state[0]),
    )
    with pytest.warns(UserWarning, match="tied"), pytest.raises(RunError, match="non-finite in generation 12"):
        ne.evolve(task, ne.Network(hidden=(2,)), doomed, out="run", backend="xla", checkpoint_seconds=0)
    assert saved_generation(Path("run")) == 11
    assert neuroevo("resume", "run") == 2
    assert "ne.resume('run', task=..., strategy=...)" in capsys.readouterr().err
    run = ne.resume("run", task=task, strategy=doomed, generations=11)
    assert run.result["test_score"] == 1
    assert all(np.isfinite(x).all() for x in run.policy.params.values())


@pytest.mark.parametrize(
    ("rate", "fitness", "advice"), [(0, 1, "no neuron"), (1e-6, 1, "no neuron"), (1, 1, "every"), (0.1, None, "NaN")]
)
def test_a_sick_population_gets_one_warning(rate, fitness, advice):
    health = console.Health()
    with pytest.warns(UserWarning, match=advice) as caught:
        for _ in range(3 * console.PATIENCE):
            health.watch({"firing_rate": rate, "fitness_mean": fitness}, tied=False)
    assert len(caught) == 1


def test_a_tie_is_a_fault_unless_it_is_at_the_best_fitness(recwarn):
    for tied_at, warnings in ((1.0, 0), (0.25, 1)):
        health = console.Health()
        health.watch({"firing_rate": 0.1, "fitness_mean": 0.5}, tied=False)
        for _ in range(console.PATIENCE):
            health.watch({"firing_rate": 0.1, "fitness_mean": tied_at}, tied=True)
        assert len(recwarn) == warnings


def test_seeds_compile_once_and_resume_together(alone, capsys):
    with mock.patch.object(prepared, "trace", wraps=prepared.trace) as built:
        with after_generation(5, lambda: signal.raise_signal(signal.SIGTERM)):
            assert neuroevo("run", TINY, "--out", "runs", "--seeds", 3, 0) == 128 + signal.SIGTERM
        assert capsys.readouterr().out.endswith("neuroevo resume runs\n")
        with mock.patch("jax._src.compiler.compile_or_get_cached", side_effect=AssertionError("compiled")):
            assert neuroevo("resume", "runs") == 0
    assert built.call_count == 2
    assert outcome(Path("runs/seed-0")) == outcome(alone) != outcome(Path("runs/seed-3"))
    scores = [result(Path(f"runs/seed-{seed}"))["test_score"] for seed in (0, 3)]
    summary = json.loads(Path("runs/summary.json").read_text())
    assert [summary["test_mean"], summary["test_std"]] == pytest.approx([np.mean(scores), np.std(scores, ddof=1)])


def test_init_starts_from_a_champion_and_spike_cost_spares_the_test(alone):
    source = shutil.copytree(alone, Path("source"))
    flags = ["--init", source, "--spike-cost", 2, "--generations", 1, "--strategy.learning-rate", 1e-12]
    assert neuroevo("run", TINY, "--out", "run", *flags) == 0
    shutil.rmtree(source)
    run, before = ne.load("run"), result(alone)
    assert stored.config(run.folder, {})["init"].is_file()
    for name, value in ne.load(alone).policy.params.items():
        np.testing.assert_allclose(run.policy.params[name], value, atol=1e-6)
    assert run.result["test_score"] == pytest.approx(before["test_score"])
    cost = before["validation_score"] - run.result["validation_score"]
    assert cost == pytest.approx(2 * before["test_firing_rate"], rel=0.5) and cost > 0


@pytest.mark.slow
@pytest.mark.parametrize("strategy", sorted(plugins.builtin("strategies").keys() - {"map_elites", "nsga2"}))
def test_every_strategy_resumes_bit_for_bit(strategy):
    assert neuroevo("run", TINY, "--strategy", strategy, "--out", "alone") == 0
    run = crashed(3, "--strategy", strategy)
    with crash_after(7):
        neuroevo("resume", run, "--checkpoint-seconds", 0)
    assert neuroevo("resume", run) == 0
    assert outcome(run) == outcome(Path("alone"))


@pytest.mark.slow
def test_real_kills():
    with python(Path(__file__).parents[1] / "by_hand" / "check_kill_and_resume.py", "--kills", 2) as child:
        status, output = ended(child)
    assert status == 0 and "the same, bit for bit" in output, output
