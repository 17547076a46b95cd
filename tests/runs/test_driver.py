"""A run's folder when the world has changed: nothing is lost, and no stale number is reported."""

import dataclasses
import functools
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from run_helpers import TINY, Crash, after_generation, compiling_once, history, neuroevo, outcome, python, result

import neuroevo as ne
from neuroevo.runs import checkpoint, fingerprints, signals, trust

RUN = Path("run")


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with compiling_once():
        yield


def finished(*flags, task=TINY, out=RUN):
    assert neuroevo("run", task, "--out", out, "--quiet", *flags) == 0
    return Path(out)


def contents(run):
    return {path.name: path.read_bytes() for path in run.iterdir() if path.name != ".lock"}


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def refused(capsys, *arguments):
    """The message of a command that must leave the run as it is."""
    before = contents(RUN)
    assert neuroevo(*arguments) == 2
    assert contents(RUN) == before
    return capsys.readouterr().err


def test_a_run_without_its_checkpoints_is_not_started_again(capsys):
    (finished() / checkpoint.NEWEST).unlink()  # the one before is of generation 1
    assert "at generation 12 already" in refused(capsys, "resume", RUN, "--generations", 2)
    (RUN / checkpoint.PREVIOUS).unlink()
    for flags in ([], ["--generations", 2], ["--generations", 20]):
        assert "--init run" in refused(capsys, "resume", RUN, *flags)


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("seed = 0", "seed = 1", "seed is now 1"),
        ("population = 8", "population = 16", "strategy.population is now 16"),
        ("sigma = 0.4", "sigma = 0.3", "strategy.sigma is now 0.3"),
        ("tau = 10.0", "tau = 50.0", "network.tau is now 50"),
        ("validation_episodes = 128", "validation_episodes = 4", "validation_episodes is now 4"),
    ],
)
def test_an_edited_setting_is_named_and_refused(capsys, old, new, named):
    edit(finished() / "config.toml", old, new)
    assert named in refused(capsys, "resume", RUN, "--allow-changes")


def test_a_flag_cannot_change_what_a_run_keeps(capsys):
    finished()
    assert "network.hidden is now 8" in refused(capsys, "resume", RUN, "--network.hidden", 8)
    assert "keeps its seed" in refused(capsys, "resume", RUN, "--seed", 8)
    assert "--allow-changes" in refused(capsys, "resume", RUN, "--task.gain", 8)


@pytest.mark.slow
def test_a_run_of_format_1_shows_an_edited_seed_or_population(capsys):
    for old, new, named in (
        ("seed = 0", "seed = 1", "seed is now 1"),
        ("population = 16", "population = 4", "is now 4"),
    ):
        shutil.rmtree(RUN, ignore_errors=True)
        shutil.copytree(TINY.with_name("format1") / "control", RUN)
        edit(RUN / "config.toml", old, new)
        assert named in refused(capsys, "resume", RUN)


def test_none_lifts_a_rule_in_python_too():
    assert result(finished("--target=-1e9"))["stopped"] == "target"
    assert ne.resume(RUN, quiet=True).result["generations"] == 4
    assert ne.resume(RUN, target=None, generations=None, quiet=True).result["generations"] == 12


@pytest.mark.parametrize("how", ["flag", "python"])
def test_the_champion_is_scored_again_on_a_harder_task(how):
    easy = result(finished())
    harder = ne.task(TINY, gain=5.0)
    if how == "flag":
        assert neuroevo("resume", RUN, "--task.gain", 5, "--allow-changes", "--generations", 16) == 0
    else:
        with pytest.raises(ne.UsageError, match=r"task\.gain is now 5"):
            ne.resume(RUN, task=harder, generations=16)
        ne.resume(RUN, task=harder, generations=16, allow_changes=True)
    run = ne.load(RUN)
    expected = ne.evaluate(run.policy, harder, split="validation", episodes=128, backend="xla")
    assert run.result["validation_score"] == pytest.approx(expected)
    assert expected < 5 * easy["validation_score"] < 0
    assert run.config["task"]["gain"] == 5
    assert json.loads((RUN / "result.previous.json").read_text()) == easy


@pytest.mark.slow
def test_eval_names_a_changed_data_file_and_needs_none_for_another_test_file(capsys):
    x, new = np.split(np.random.default_rng(0).normal(size=(48, 2)), [41])
    np.savez("data.npz", x=x[:40], y=x[:40, 0] > 0)
    np.savez("new.npz", x=new, y=new[:, 0] > 0)
    small = ["--network.hidden", 4, "--network.ticks", 1, "--strategy.population", 4, "--backend", "xla"]
    finished("--task.train", "data.npz", "--generations", 1, *small, task="dataset")
    assert neuroevo("eval", RUN, "--backend", "xla") == 0
    assert capsys.readouterr().err == ""
    np.savez("data.npz", x=x, y=x[:, 0] > 0)
    assert neuroevo("eval", RUN, "--backend", "xla") == 0
    warning = capsys.readouterr().err
    assert "data.npz changed" in warning

    Path("data.npz").unlink()
    assert neuroevo("eval", RUN, "--task.test", "new.npz", "--backend", "xla", "--json") == 0
    report = json.loads(capsys.readouterr().out)
    assert report["test_count"] == 7
    assert report["test_score"] == pytest.approx(np.mean(ne.load(RUN).policy.predict(new) == (new[:, 0] > 0)))


@pytest.mark.parametrize(
    ("damage", "kept"),
    [
        (lambda text: text[:-20], 11),
        (lambda text: text.replace(b"\n", b"\r\n"), 12),
        (lambda text: text.replace(b'{"generation": 5', b"\0\0"), 11),
    ],
)
def test_a_damaged_metrics_file_stays_readable(damage, kept, capsys):
    path = finished() / "metrics.jsonl"
    path.write_bytes(damage(path.read_bytes()))
    assert neuroevo("resume", RUN, "--generations", 14) == 0
    generations = [line["generation"] for line in history(RUN)]
    assert generations == sorted(set(generations)) and generations[kept:] == [13, 14]
    assert ("lacks 1 of" in capsys.readouterr().err) == (kept < 12)


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGUSR1])
def test_a_hang_up_saves(number):
    before = signal.signal(number, signal.SIG_DFL)
    with after_generation(5, lambda: signal.raise_signal(number)):
        assert neuroevo("run", TINY, "--out", RUN) == 128 + number
    assert checkpoint.peek(RUN)[0].generation == 5
    signal.signal(number, signal.SIG_IGN)  # as under nohup
    with after_generation(7, lambda: signal.raise_signal(number)):
        assert neuroevo("resume", RUN) == 0
    signal.signal(number, before)


def test_a_closed_output_saves(monkeypatch, capsys):
    reader, writer = os.pipe()
    with os.fdopen(writer, "w") as pipe, after_generation(4, lambda: os.close(reader)):
        monkeypatch.setattr("neuroevo.reports.console.LINE_SECONDS", 0)
        monkeypatch.setattr(sys, "stdout", pipe)
        assert neuroevo("run", TINY, "--out", RUN) == 128 + signal.SIGPIPE
    assert 5 <= checkpoint.peek(RUN)[0].generation <= 8  # a group of generations ends by the next validation
    assert "neuroevo resume run" in capsys.readouterr().err


@pytest.mark.slow
def test_a_signal_does_not_wait_for_a_generation_without_end():
    slow = "x = jax.lax.fori_loop(0, 2**30, lambda i, x: jnp.sin(x) + net(x).readout, x); out = net(x)"
    Path("slow.py").write_text("import jax\n" + TINY.read_text().replace("out = net(x)", slow))
    with python("-m", "neuroevo", "run", "slow.py", "--out", RUN) as child:
        assert child.stdout.readline().startswith("task: 2 inputs")
        while not (RUN / "config.toml").exists():
            time.sleep(0.1)
        time.sleep(3)
        child.terminate()
        try:
            output = child.communicate(timeout=signals.GRACE_SECONDS + 60)[0]
        except subprocess.TimeoutExpired:
            pytest.fail("the run ignored SIGTERM")
    assert child.returncode == 128 + signal.SIGTERM and "neuroevo resume run" in output


def test_a_moved_task_file_is_named_again(capsys):
    finished("--generations", 6, "--strategy.horizon", 12, task=shutil.copy(TINY, "mine.py"))
    Path("mine.py").rename("renamed.py")
    assert "--task FILE" in refused(capsys, "resume", RUN)
    assert neuroevo("eval", RUN, "--task", "renamed.py", "--backend", "xla") == 0
    assert neuroevo("resume", RUN, "--task", "renamed.py", "--generations", 9) == 0
    assert neuroevo("resume", RUN, "--generations", 12) == 0
    assert outcome(RUN) == outcome(finished(out="alone"))


def python_task(reward=1.0, steps=3, table=(1.0, 2.0), plain_python=False):
    def reset(key):
        return jnp.zeros(()), jnp.ones(1)

    def step(key, state, action):
        late = jnp.where(state > 100, jax.jit(lambda i: jnp.array(table)[i])(state.astype(int) % 2), 0.0)  # never paid
        paid = jax.pure_callback(lambda x: np.float32(reward) + 0 * x, state, state, vmap_method="expand_dims")
        return state + 1, jnp.ones(1), (paid if plain_python else reward) + late + action[0], False

    return ne.control(reset, step, actions=ne.Continuous(1), steps=steps, episodes=1)


SMALL = {"network": ne.Network(hidden=2, ticks=1), "generations": 2, "backend": "xla", "out": RUN, "quiet": True}


def python_strategy(sigma=0.1):
    return ne.mirrored_es(population=4, sigma=ne.schedule(sigma, 0.5, 3), learning_rate=ne.schedule(0.1, 0.5, 3))


@pytest.mark.slow
def test_a_python_task_or_strategy_that_computes_something_else_is_refused():
    ne.evolve(python_task(), strategy=python_strategy(), **SMALL)
    before = contents(RUN)
    for other in (python_task(reward=1.001), python_task(steps=4), python_task(table=(1.0, 3.0))):
        with pytest.raises(ne.UsageError, match="what the task computes has changed"):
            ne.resume(RUN, task=other, strategy=python_strategy())
    with pytest.raises(ne.UsageError, match="what the strategy computes has changed"):
        ne.resume(RUN, task=python_task(), strategy=python_strategy(0.2))
    assert contents(RUN) == before
    assert ne.resume(RUN, task=python_task(), strategy=python_strategy(), generations=3).result["generations"] == 3


@pytest.mark.slow
@pytest.mark.parametrize("why", ["plain Python", "another version"])
def test_without_a_fingerprint_the_champions_score_shows_another_reward(why, monkeypatch):
    make = functools.partial(python_task, plain_python=why == "plain Python")
    ne.evolve(make(), strategy=ne.strategy(population=4), **SMALL)
    if why == "another version":
        monkeypatch.setattr(fingerprints, "_tracer", lambda: "later")
    with pytest.raises(ne.UsageError, match="the champion's score on this task has changed"):
        ne.resume(RUN, task=make(reward=1.1))
    assert ne.resume(RUN, task=make(), generations=3).result["generations"] == 3


@pytest.mark.slow
def test_another_process_gives_the_same_fingerprints():
    program = f"""import sys; sys.path[:0] = {sys.path!r}
from test_driver import *
print(fingerprints.of_task(python_task(), SMALL["network"]), fingerprints.of_strategy(python_strategy()))"""
    with python("-c", program) as child:
        printed = child.communicate()[0].split()
    assert printed == [
        fingerprints.of_task(python_task(), SMALL["network"]),
        fingerprints.of_strategy(python_strategy()),
    ]


def test_changed_data_from_python_is_refused():
    def task(value):
        data = [np.float32([value])] * 3
        return ne.Task(lambda net, key, x: net(x[None]).readout.sum(), inputs=1, outputs=1, data=data)

    ne.evolve(task(1), strategy=ne.strategy(population=4), **SMALL)
    with pytest.raises(ne.UsageError, match="the task's data has changed"):
        ne.resume(RUN, task=task(2))


@pytest.mark.parametrize("name", ["init.npz", "mask.npz", "sources.json", "ranking.csv", "failure.txt"])
@pytest.mark.parametrize("command", [["run"], ["sweep", "--vary", "strategy.sigma", 0.1]])
def test_a_users_file_with_one_of_our_names_is_not_replaced(name, command, capsys):
    RUN.mkdir()
    (RUN / name).write_text('{"format": 1}')
    assert f"already holds {name}" in refused(capsys, command[0], TINY, *command[1:], "--out", RUN)


def test_what_a_killed_start_left_is_replaced_and_a_users_config_is_not(capsys):
    finished("--generations", 1, "--init", finished("--generations", 1, out="first"), out="second")
    RUN.mkdir()
    shutil.copy("second/config.toml", RUN)
    assert "no run has begun" in refused(capsys, "resume", RUN)
    (RUN / "config.toml").unlink()
    for name in ("sources.json", "init.npz"):
        shutil.copy(Path("second", name), RUN)
    (RUN / "mask.npz").write_text("mine")
    assert "already holds mask.npz" in refused(capsys, "run", TINY, "--out", RUN)
    (RUN / "mask.npz").unlink()
    finished("--generations", 1)


def test_eval_takes_a_file_for_a_task_from_python(capsys):
    run = ne.evolve(dataclasses.replace(ne.task(TINY)), generations=1, out=RUN, quiet=True)
    assert "--task FILE" in refused(capsys, "eval", RUN)
    assert neuroevo("eval", RUN, "--task", TINY, "--json", "--backend", "xla") == 0
    assert json.loads(capsys.readouterr().out)["test_score"] == run.result["test_score"]


def lose(name):
    return lambda run: (run / name).unlink(missing_ok=True)


def cut(name):
    return lambda run: (run / name).exists() and (run / name).write_bytes((run / name).read_bytes()[:-30])


MISHAPS = {
    "lose the checkpoint": lose(checkpoint.NEWEST),
    "lose the one before": lose(checkpoint.PREVIOUS),
    "cut the checkpoint": cut(checkpoint.NEWEST),
    "cut the metrics": cut("metrics.jsonl"),
}
EVENTS = st.one_of(
    st.tuples(st.just("resume"), st.integers(1, 16), st.none() | st.integers(1, 16), st.booleans()),
    st.tuples(st.sampled_from([*MISHAPS, "move", "edit the seed", "edit the task", "eval"])),
)


@pytest.mark.slow
@settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(events=st.lists(EVENTS, min_size=3, max_size=7))
def test_no_sequence_of_events_loses_a_result_or_reports_a_stale_one(tmp_path_factory, capsys, events):
    home = tmp_path_factory.mktemp("project") / "a"
    home.mkdir()
    finished("--generations", 4, "--strategy.horizon", 12, task=shutil.copy(TINY, home), out=home / "run")
    gain = resumed_with = 1.0  # in the task's file, and in the last resume that was let through
    last_result = result(home / "run")

    def true_score(policy, split, gain):
        return pytest.approx(ne.evaluate(policy, TASKS[gain], split=split, episodes=128, backend="xla"), rel=1e-5)

    for kind, *details in events:
        run, status = home / "run", None
        before = contents(run)
        if kind == "resume":
            generations, killed_at, allow = details
            try:
                with after_generation(killed_at, kill):
                    status = neuroevo("resume", run, "--generations", generations, *["--allow-changes"] * allow)
            except Crash:
                status = "killed"
            assert status in (0, 2, "killed")
            if status == 2:
                assert contents(run) == before
            else:
                assert allow or gain == resumed_with
                resumed_with = gain
        elif kind == "eval":
            capsys.readouterr()
            assert neuroevo("eval", run, "--json", "--backend", "xla") == 0
            printed = capsys.readouterr()
            assert ("tiny.py changed" in printed.err) == (gain != resumed_with)
            if ne.load(run).config["seed"] == 0:
                assert json.loads(printed.out)["test_score"] == true_score(ne.load(run).policy, "test", gain)
        elif kind == "move":
            home = home.rename(home.with_name(home.name + "a"))
            trust.remember({"task": {"name": "tiny.py"}}, home, home / "run")  # as if the user had run it there
        elif kind == "edit the seed":
            text = (run / "config.toml").read_text()
            (run / "config.toml").write_text(
                text.replace("seed = 0", "seed = 5") if "seed = 0" in text else text.replace("seed = 5", "seed = 0")
            )
        elif kind == "edit the task":
            gain = 4 - gain
            (home / "tiny.py").write_text(
                TINY.read_text().replace("- gain * x", "- 3 * x" if gain == 3 else "- gain * x")
            )
        else:
            MISHAPS[kind](run)

        run = home / "run"
        if status == 0:
            assert result(run)["generations"] >= last_result["generations"]
            last_result = result(run)
            assert [line["generation"] for line in history(run)] == sorted({x["generation"] for x in history(run)})
        # The last result is there with its own policy, and is true of it, whether or not the run has gone on since.
        suffix = "" if (run / "result.json").exists() else ".previous"
        assert json.loads((run / f"result{suffix}.json").read_text()) == last_result
        policy = ne.load_policy(run / f"policy{suffix}.npz")
        if status == 0:
            assert last_result["test_score"] == true_score(policy, "test", gain)
            assert last_result["validation_score"] == true_score(policy, "validation", gain)


TASKS = {gain: ne.task(TINY, gain=gain) for gain in (1.0, 3.0)}


def kill():
    raise Crash
