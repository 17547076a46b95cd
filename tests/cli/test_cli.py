"""The command line: help, precedence, and what a mistake gets."""

import json
from pathlib import Path
from unittest import mock

import pytest
from run_helpers import TINY, Crash, after_generation, compiling_once, neuroevo, outcome, result

import neuroevo as ne
from neuroevo.base import settings
from neuroevo.engine.programs import Program
from neuroevo.runs import start

CONTROL = """import jax.numpy as jnp
import neuroevo as ne
def reset(key):
    return jnp.zeros(2), jnp.zeros(2)
def step(key, state, action):
    {}
def mine():
    return ne.control(reset, step, actions=ne.Continuous(1))
"""
OLD_GYM = """from gymnasium import spaces
class Tank:
    observation_space = action_space = spaces.Discrete(2)
    def reset(self):
        return 0
    def step(self, action):
        return 0, 1.0, False, {}
def make():
    return Tank()
"""
FREE = """import jax.numpy as jnp
import neuroevo as ne
def mine():
    return ne.Task(
        {}, inputs=2, outputs=1
    )
"""


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("NEUROEVO_TRACEBACK", raising=False)


@pytest.fixture
def refusal(capsys):
    """The message of a command that must exit with 2, before it compiles a generation or makes a folder."""

    def compile_only_the_first_state(program, *_):
        assert program._function.__name__ == "start"  # a small program, which is compiled while the task is traced

    def run(*arguments):
        with mock.patch.object(Program, "compile", compile_only_the_first_state):
            assert neuroevo(*arguments) == 2
        message = capsys.readouterr().err
        assert message.startswith("error: ") and message.count("\n") <= 2 and not Path("runs").exists()
        return message

    return run


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("rnu", "Did you mean 'run'?"),
        ("run", "name a task"),
        ("run cartpol", "Did you mean 'cartpole'?"),
        ("run missing.py", "missing.py does not exist"),
        ("run missing.toml", "cannot read the config missing.toml"),
        ("run LunarLander-v3", "gymnasium, with --task.env LunarLander-v3"),
        ("run dataset", "task.train is required: the file to train on, or a folder"),
        ("run TINY --network.prune 0.5", "Did you mean '--prune'?"),
        ("run dataset --task.train missing.npz", "missing.npz"),
        ("run TINY --generation 5", "Did you mean '--generations'?"),
        ("run TINY --population 8", "Did you mean '--strategy.population'?"),
        ("run TINY --hidden 8", "Did you mean '--network.hidden'?"),
        ("run TINY --netwrk.hidden 8", "Did you mean '--network.hidden'?"),
        ("run TINY --task.gian 2", "Did you mean 'task.gain'?"),
        ("run TINY --strategy opn_es", "Did you mean 'open_es'?"),
        ("run TINY --network.neuron liff", "Did you mean 'lif'?"),
        ("run TINY --backend event", "Did you mean 'events'?"),
        ("run TINY --generations", "generations needs a value"),
        ("run TINY --generations 1.5", "must be a whole number"),
        ("run TINY --generations 0", "generations must be a whole number from 1"),
        ("run TINY --minutes nan", "minutes must be a finite number"),
        ("run TINY --network.hidden -4", "network.hidden must be"),
        ("run TINY --strategy.population 99999999999", "strategy.population must be"),
        ("run TINY --network.hidden" + " 65536" * 32, "GB of memory"),
        ("run TINY --seed 1 --seeds 1 2", "not both"),
        ("run TINY --seeds 1 1", "a seed twice"),
        ("run TINY --init missing.npz", "missing.npz does not exist"),
        ("run TINY --out TINY", "is a file"),
        ("run TINY --out TINY/below", "no writable folder"),
        ("run TINY --rank 1", "Add --coordinator and --processes"),
        ("resume", "name the run's folder"),
        ("resume nowhere", "no run folder"),
        ("eval nowhere", "no run folder"),
        ("eval nowhere --episode 5", "Did you mean '--episodes'?"),
    ],
)
def test_a_mistake_in_the_command(refusal, command, expected):
    assert expected in refusal(*(word.replace("TINY", str(TINY)) for word in command.split()))


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("run flowers.csv", "dataset, with --task.train flowers.csv"),
        ("run tank.py:make", "gymnasium, with --task.env tank.py:make"),
        ("run gymnasium --task.env tank.py:make", "reset must take seed="),
        ("run gymnasium --task.env tank.py:make --task.arguments leak=1", "unexpected keyword argument 'leak'."),
        ("eval all", "name one, such as all/first."),
        ("run TINY --init all", "It holds runs: name one"),
        ("export all/first/metrics.jsonl policy.c", "name the folder, all/first."),
    ],
)
def test_a_file_in_the_wrong_role_gets_the_way_to_use_it(refusal, command, expected):
    Path("all/first").mkdir(parents=True)
    for name in ("flowers.csv", "all/first/config.toml", "all/first/metrics.jsonl", "all/first/policy.npz"):
        Path(name).touch()
    Path("tank.py").write_text(OLD_GYM)
    assert expected in refusal(*(word.replace("TINY", str(TINY)) for word in command.split()))


def test_an_object_in_the_wrong_role_gets_the_way_to_use_it():
    with pytest.raises(ne.UsageError, match=r"pass ne\.simulator\(env\)"):
        ne.evolve(mock.Mock(["reset", "step"]))
    for function in (ne.to_chip, ne.save_policy):
        with pytest.raises(ne.UsageError, match=f"{function.__name__} takes a policy"):
            function("runs/first", "out.npz")


@pytest.mark.slow
def test_pruning_is_named_at_the_start_and_by_the_export_of_an_unfinished_run(capsys):
    with after_generation(5, mock.Mock(side_effect=Crash)), pytest.raises(Crash):
        neuroevo("run", TINY, "--fan-in", 2, "--checkpoint-seconds", 0, "--out", "cut")
    assert "pruning to a fan-in of 2, " in capsys.readouterr().out
    assert neuroevo("export", "cut", "cut.nir") == 0
    assert "may not be pruned in full" in capsys.readouterr().err


def test_help_has_all_lines_of_a_setting_and_no_more():
    def task(*, wind=1.0, steps=2):
        """Args:
        wind: its speed,
            in knots.
        steps: how many.
        """

    assert [each.help for each in settings.describe(task).values()] == ["its speed, in knots.", "how many."]


@pytest.mark.parametrize(
    ("template", "code", "expected"),
    [
        (CONTROL, "return state, state, 1.0", "step must return (state, observation, reward, done)"),
        (CONTROL, "return state, state[:1], 1.0, False", "reset gives the observation float32[2]"),
        (CONTROL, "return state, state, state, False", "reward must be a scalar"),
        (CONTROL, "return state, state, 1.0 if action[0] > 0 else 0.0, False", "jnp.where"),
        (CONTROL, "return state @ jnp.ones(3)", "line 6: return state @ jnp.ones(3)"),
        (CONTROL, "return (state", "line 6: return (state"),
        (FREE, "lambda net, key: net(jnp.ones((3, 5)))", "takes an input of shape [T, 2]"),
        (FREE, "lambda net, key: net(jnp.ones((3, 2))).readout", "must be a scalar"),
        (FREE, "lambda net, key: None", "must be a number"),
        (FREE, "lambda net: 0.0", "(net, key)"),
        (FREE, "lambda net, key: undefined", "line 5: lambda net, key: undefined"),
        ("def mine():\n    {}", "return 3", "must return a ne.Task"),
    ],
)
def test_a_mistake_in_a_task(refusal, template, code, expected):
    Path("mine.py").write_text(template.format(code))
    assert expected in refusal("run", "mine.py", "--backend", "xla")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("generatons = 3", "Did you mean 'generations'?"),
        ("population = 8", "Did you mean 'strategy.population'?"),
        ("[netwrok]", "Did you mean 'network'?"),
        ("[network]\nhiden = [4]", "Did you mean 'network.hidden'?"),
        ("generations = true", "must be a whole number"),
        ("generations = ", "not valid TOML"),
        ("format = 99", "Upgrade neuroevo"),
    ],
)
def test_a_mistake_in_a_config(refusal, text, expected):
    Path("run.toml").write_text(f"task = '{TINY}'\n{text}")
    assert expected in refusal("run", "run.toml")


def test_flags_beat_the_config_which_beats_the_task():
    Path("sub").mkdir()
    Path("sub/mine.py").write_bytes(TINY.read_bytes())
    text = 'generations = 7\nseed = 3\n[task]\nname = "mine.py"\n[network]\nhidden = [5, 6]\ngain = 2'
    Path("sub/run.toml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    with mock.patch.object(start, "begin") as begin:
        assert neuroevo("run", "sub/run.toml", "--seed=4", "--network.gain", 3) == 0
    network, options = begin.call_args[0][0].network, begin.call_args[0][0].options
    assert (network.dt, network.ticks, network.hidden, network.gain) == (1, 1, (5, 6), 3)
    assert (options.validation_episodes, options.validate_every, options.generations, options.seed) == (128, 4, 7, 4)


def test_a_runs_config_repeats_it_and_eval_repeats_its_test(capsys):
    with compiling_once():
        assert neuroevo("run", TINY, "--seed", 5, "--quiet") == 0
        (run,) = Path("runs").iterdir()
        assert capsys.readouterr().out == ""
        assert neuroevo("run", run / "config.toml", "--out", "again", "--quiet") == 0
    assert outcome(Path("again")) == outcome(run)
    scores = []
    for flags in ([], ["--task.gain", 3, "--episodes", 5]):
        assert neuroevo("eval", run, "--json", "--backend", "xla", *flags) == 0
        scores.append(json.loads(capsys.readouterr().out))
    assert scores[0]["test_score"] == result(run)["test_score"] == ne.load(run).result["test_score"]
    assert scores[1]["test_count"] == 5 and scores[1]["test_score"] < scores[0]["test_score"]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["run"], ["cartpole", "--network.hidden", "--strategy.sigma", "--coordinator", "--seeds"]),
        (["run", TINY], ["--task.gain 1.0", "scales the target", "--generations 12", "--strategy.population 8"]),
        (["run", "dataset"], ["--task.train (required)"]),
        (["run", "--strategy", "low_rank_es"], ["--strategy.rank"]),
        (["resume"], ["--allow-changes", "--generations", "--rank"]),
    ],
)
def test_help(capsys, arguments, expected):
    assert neuroevo(*arguments, "--help") == 0
    shown = capsys.readouterr().out
    assert [text for text in expected if text not in shown] == []
