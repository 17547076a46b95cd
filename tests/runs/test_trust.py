"""The code that a folder names runs only if this user has run it before, or names it."""

import json
import py_compile
import shutil
import sys
import time
from pathlib import Path

import pytest
from run_helpers import TINY, neuroevo

import neuroevo as ne
from neuroevo.runs import config, stored

MARK = "open({!r}, 'a').close()\n"  # a line of code that shows that it ran
NEURON = """import neuroevo as ne
cell = ne.Neuron(lambda params, state, current, dt: ({"v": current}, ne.spike(current - 1.0)), state={"v": 0.0})
"""


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A project with a run, whose task imports a neighbour. The record of its maker is in `state`."""
    home = tmp_path_factory.mktemp("made")
    (home / "project").mkdir()
    (home / "project/task.py").write_text("import trust_helper\n" + TINY.read_text())
    (home / "project/trust_helper.py").write_text("GAIN = 1\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(home / "state"))
        patch.chdir(home / "project")
        assert neuroevo("run", "task.py", "--generations", 1, "--out", "run", "--quiet") == 0
    return home / "project", (home / "project").rename(home / "gone")


@pytest.fixture(autouse=True)
def received(original, tmp_path, monkeypatch):
    """A copy of that project in `sent`, and a user who has run nothing."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    shutil.copytree(original[1], "sent")
    yield
    sys.modules.pop("trust_helper", None)


def as_its_maker(original, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(shutil.copytree(original[0].with_name("state"), Path.cwd() / "own")))


def marked(file, code=""):
    """Makes a file that leaves the file `ran` behind."""
    Path(file).write_text(MARK.format(str(Path("ran").resolve())) + code)


def set_in_config(section, **values):
    content = config.read(Path("sent/run/config.toml"))
    content["task"].pop("gain", None)
    content[section] |= values
    config.write(Path("sent/run/config.toml"), content)


def opened(run="sent/run", **task):
    """The task, as `eval` makes it."""
    return stored.retest(Path(run), {"task": task, "network": {}}, episodes=1, seed=0).task


@pytest.mark.parametrize(
    ("section", "setting", "commands"),
    [
        ("task", "name", ["eval", "resume"]),
        ("task", "env", ["eval", "resume"]),
        ("strategy", "name", ["resume"]),
        ("network", "neuron", ["eval", "resume", "export", "init"]),
        ("network", "plasticity", ["eval", "resume", "export", "init"]),
        ("network", "chip", ["eval", "resume", "export", "init"]),
    ],
)
def test_no_command_runs_a_strangers_file(section, setting, commands, capsys):
    set_in_config("task", name="gymnasium" if setting == "env" else "cartpole")
    set_in_config(section, **{setting: "theirs.py:cell"})
    marked("sent/run/theirs.py", NEURON)
    words = {
        "eval": ["eval", "sent/run"],
        "resume": ["resume", "sent/run", "--allow-changes"],
        "export": ["export", "sent/run", "out.c", "--self-test"],
        "init": ["run", "cartpole", "--init", "sent/run"],
    }
    for command in commands:
        assert neuroevo(*words[command]) == 2
        assert "theirs.py, which you have not run before" in capsys.readouterr().err
    assert neuroevo("compare", "sent/run") == 0 and ne.load("sent/run").policy.inputs == 2
    assert not Path("ran").exists()


def test_a_module_that_a_config_names_is_not_imported():
    set_in_config("task", name="gymnasium", env="this:CartPole-v1")
    with pytest.raises(ne.UsageError, match="would run the module this"):
        opened()


def test_a_strangers_run_opens_without_code_and_with_a_file_that_is_named_once():
    assert neuroevo("export", "sent/run", "out.nir") == 0
    with pytest.raises(ne.UsageError, match=r"--task \S+sent/task\.py"):
        opened()
    assert opened(name="sent/task.py").inputs == opened().inputs == 2
    marked("sent/trust_helper.py")  # the next version that they send
    with pytest.raises(ne.UsageError, match="have not run before"):
        opened()
    assert not Path("ran").exists()


def test_ones_own_project_needs_no_step_after_it_was_copied(original, monkeypatch):
    as_its_maker(original, monkeypatch)
    assert opened().inputs == 2


@pytest.mark.parametrize("file", ["task.py", "trust_helper.py", "colorama.py", "optional/__init__.py"])
def test_a_copy_of_ones_own_project_with_other_code_in_it_is_refused(file, original, monkeypatch):
    as_its_maker(original, monkeypatch)
    Path("sent/optional").mkdir()
    marked(Path("sent", file))
    with pytest.raises(ne.UsageError, match="have not run before"):
        opened()
    assert not Path("ran").exists()


def test_bytecode_does_not_stand_in_for_a_known_neighbour(original, monkeypatch):
    as_its_maker(original, monkeypatch)
    marked("other.py")
    cached = f"sent/__pycache__/trust_helper.{sys.implementation.cache_tag}.pyc"
    py_compile.compile("other.py", cached, invalidation_mode=py_compile.PycInvalidationMode.UNCHECKED_HASH)
    assert opened().inputs == 2 and not Path("ran").exists()


def test_an_edit_of_ones_own_task_needs_no_step_but_runs_only_if_it_may(original, monkeypatch, capsys):
    as_its_maker(original, monkeypatch)
    project = Path(shutil.copytree("sent", original[0]))  # back where it was made
    try:
        marked(project / "trust_helper.py")
        assert neuroevo("resume", project / "run") == 2
        assert "has changed since the run began" in capsys.readouterr().err and not Path("ran").exists()
        with pytest.warns(UserWarning, match="trust_helper.py changed"):
            opened(project / "run")
        assert Path("ran").exists()
    finally:
        shutil.rmtree(project)


def test_a_run_of_format_2_is_ones_own_only_where_its_files_were_written(monkeypatch):
    sources = Path("sent/run/sources.json")
    sources.write_text(json.dumps(json.loads(sources.read_text()) | {"format": 2}))
    for path in Path("sent/run").glob("events.*"):
        path.unlink()
    time.sleep(0.15)  # the task's file is older than the run
    seconds, nanoseconds = divmod(time.time_ns(), 10**9)
    Path(f"sent/run/events.out.tfevents.{seconds}.000000000.{nanoseconds:09}.config").touch()
    assert opened().inputs == 2
    shutil.copytree("sent", "copy")
    shutil.rmtree("sent")
    with pytest.raises(ne.UsageError, match="have not run before"):
        opened("copy/run")
