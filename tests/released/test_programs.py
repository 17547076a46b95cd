"""The release's tasks, strategies and examples run as a user's files, and answer as they did."""

import runpy
import shlex
import shutil
import sys

import examples
import jax
import numpy as np
import pytest

import neuroevo as ne
from released import FROZEN, probes, recorded
from released.test_interface import SHIPPED, experiment_of

ANSWERS = recorded("answers")


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    """The working directory, from which Python imports as it does for a script."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("reach", None)


def users_copy(folder, name):
    """Under another name, since a brax.py would hide Brax."""
    return f"{shutil.copy(FROZEN / folder / f'{name}.py', f'my_{name}.py')}:{name}"


def trace_a_generation(task):
    return jax.eval_shape(ne.evolution(task, backend="xla").init, jax.random.key(0))


@pytest.mark.slow
@pytest.mark.parametrize("name", probes.TASKS)
def test_a_task_file(name):
    task = ne.task(users_copy("tasks", name), **probes.TASKS[name])
    assert probes.fitness(task) == pytest.approx(ANSWERS[f"task {name}"], rel=1e-3)
    trace_a_generation(task)  # with the settings that the file suggests


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "package"), [("gymnax", "gymnax"), ("brax", "brax"), ("playground", "mujoco_playground")]
)
def test_an_adapters_file(name, package):
    pytest.importorskip(package)
    trace_a_generation(ne.task(users_copy("tasks", name), steps=5))


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(SHIPPED))
def test_a_strategy_file(name):
    strategy = ne.strategy(users_copy("strategies", name), population=16)
    np.testing.assert_allclose(probes.centre_on_a_sphere(strategy), ANSWERS[f"strategy {name}"], atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("page", ["README", "export", "networks", "runs", "strategies", "tasks"])
def test_the_examples_of_a_page(page, tmp_path):
    """In this process, so that they share its imports and its compiled code."""
    found = examples.read(FROZEN / "manual" / f"{page}.md")
    assert found.program or found.commands
    found.save_files(tmp_path)
    (tmp_path / "page.py").write_text(found.program)
    runpy.run_path("page.py", run_name="__main__")
    for command in found.commands:
        program, *arguments = shlex.split(command)
        assert program == "neuroevo"
        probes.neuroevo(*arguments)


def test_the_config_file_of_the_manual(tmp_path):
    examples.read(FROZEN / "manual" / "README.md").save_files(tmp_path)
    (config,) = examples.read(FROZEN / "manual" / "cli.md").configs
    (tmp_path / "run.toml").write_text(config)
    experiment = experiment_of("run.toml")
    assert (experiment.options.generations, experiment.options.validate_every) == (500, 20)
    assert (experiment.task.inputs, experiment.network.hidden) == (2, (128, 64))
