"""Runs and tasks in one process share compiled programs, and nothing else."""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import chex
import jax
import numpy as np
import pytest
from run_helpers import TINY, outcome

import neuroevo as ne
from neuroevo.base import devices
from neuroevo.engine import evaluators, resolution
from neuroevo.engine.programs import Program
from neuroevo.runs import prepared

TASK = """import neuroevo as ne
{}
def t():
    {}
    return ne.Task(lambda net, key: 0.0, inputs=helper.SIZE, outputs=1)
"""


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in ("helper", "sizes", "helper.inner"):
        sys.modules.pop(name, None)


def project(name, files, top="import helper", inside="pass"):
    for file, text in {"t.py": TASK.format(top, inside), **files}.items():
        Path(name, file).parent.mkdir(parents=True, exist_ok=True)
        Path(name, file).write_text(text)
    return f"{name}/t.py"


def test_each_task_gets_its_own_neighbours():
    a = project("A", {"helper.py": "from sizes import SIZE", "sizes.py": "SIZE = 1"})
    b = project("B", {"helper.py": "from sizes import SIZE", "sizes.py": "SIZE = 2"})
    c = project("C", {"helper/__init__.py": "from helper.inner import SIZE", "helper/inner.py": "SIZE = 3"})
    assert [ne.task(file).inputs for file in (a, b, c, a)] == [1, 2, 3, 1]
    Path("A/sizes.py").write_text("SIZE = 44")
    assert [ne.task(file).inputs for file in (a, b)] == [44, 2]


def test_a_late_import_that_would_get_anothers_module_is_refused():
    a, b = (project(name, {"helper.py": f"SIZE = {size}"}, "", "import helper") for name, size in ("A1", "B2"))
    assert ne.task(a).inputs == 1
    with pytest.raises(ne.UsageError, match=r"A.helper\.py. Move that import"):
        ne.task(b)


def test_a_neighbour_cannot_hide_a_library():
    files = {"helper.py": "import chex\nSIZE = len(chex.__name__)", "chex.py": "raise SystemExit"}
    assert ne.task(project("A", files)).inputs == 4


@pytest.mark.slow
def test_two_runs_in_threads_are_each_the_run_alone():
    task, network = ne.task("cartpole", steps=37), ne.Network(hidden=7)

    def run(seed, name):
        options = {"generations": 20, "test_episodes": 128, "backend": "events", "quiet": True}
        return outcome(ne.evolve(task, network, ne.strategy(population=8), seed=seed, out=name, **options).folder)

    with mock.patch("neuroevo.reports.tensorboard.champion", return_value=[]):
        with ThreadPoolExecutor(2) as pool:
            together = list(pool.map(run, (0, 1), "ab"))
        assert together == list(map(run, (0, 1), "cd"))
    assert together[0] != together[1]


@pytest.mark.parametrize("strategy", ["open_es", pytest.param("pgpe", marks=pytest.mark.slow)])
def test_another_sigma_step_size_cost_or_length_needs_no_compilation(strategy):
    def run(name, search, **options):
        return ne.evolve(TINY, strategy=ne.strategy(strategy, **search), out=name, quiet=True, **options).history

    first = run("a", {}, generations=2, firing_target=0.1)
    with mock.patch.object(devices, "compile_for", side_effect=AssertionError("compiled")):
        second = run("b", {"sigma": 0.1, "learning_rate": 0.01}, generations=3, spike_cost=2.0, firing_target=0.3)
    assert (first[0]["learning_rate"], second[0]["learning_rate"]) == pytest.approx((0.2, 0.01))
    assert second[0]["sigma"] < 0.11 < first[0]["sigma"]


def test_a_loop_of_ones_own_traces_its_generation_once():
    tiny = ne.task(TINY)
    chex.clear_trace_counter()
    task = ne.Task(chex.assert_max_traces(tiny.fitness, n=1), inputs=2, outputs=1, defaults=tiny.defaults)
    init, step = ne.evolution(task, backend="xla")
    state = init(jax.random.key(0))
    for key in jax.random.split(jax.random.key(1), 3):
        state, info = step(key, state)
    assert info["evaluations"] == 8


def learner_of(strategy, task="cartpole", **options):
    task = ne.task(task, steps=20) if task == "cartpole" else task
    settings = {"task": task, "network": ne.Network(hidden=7), "strategy": strategy, "firing_target": None, **options}
    learner = prepared.trace(resolution.resolve(settings))[0]
    return learner, learner.init(3)


def in_groups(learner, state, sizes):
    """The state after these groups of generations, and the diagnostics of each generation."""
    found = []
    for size in sizes:
        state, more = learner.advance(state, 3, range(len(found) + 1, len(found) + 1 + size))
        found += more
    return state, found


@pytest.mark.parametrize("strategy", ["open_es", pytest.param("gradient", marks=pytest.mark.slow)])
def test_results_do_not_depend_on_how_generations_are_grouped(strategy):
    if strategy == "gradient":
        x = np.random.default_rng(0).normal(size=(60, 12, 3))
        learner, start = learner_of(strategy, ne.classification(train=(x, x[:, 0].argmax(1))))
    else:
        learner, start = learner_of(ne.strategy(strategy, population=16))
    count = evaluators.MOST_GENERATIONS + 2
    alone = in_groups(learner, start, [1] * count)
    assert len({diagnostics.metrics["fitness_mean"] for diagnostics in alone[1]}) > 5
    for sizes in ([count, 2], [3, 1, 7, count - 11]):  # a dispatch takes no more than it has room for
        chex.assert_trees_all_equal(in_groups(learner, start, sizes), alone)


def test_a_generation_that_diverges_within_a_group_comes_alone_after_the_sound_ones():
    def tell(key, state, members, fitness):
        genome, count = state
        return jax.tree.map(lambda x: x + jax.numpy.where(count == 3, np.nan, 1.0), genome), count + 1

    def ask(key, state):
        return jax.tree.map(lambda x: jax.numpy.stack([x, -x]), state[0]), state

    strategy = ne.Strategy(lambda key, genome: (genome, 0), ask, tell, lambda state: state[0])
    learner, start = learner_of(strategy, ne.task(TINY), backend="xla")
    state, found = learner.advance(start, 3, range(1, 9))
    chex.assert_trees_all_equal((state, found), in_groups(learner, start, [1, 1, 1]))
    assert [diagnostics.diverged for diagnostics in found] == [False] * 3 and state.search[1] == 3
    assert [diagnostics.diverged for diagnostics in learner.advance(state, 3, range(4, 9))[1]] == [True]


def test_programs_that_differ_only_in_an_unused_argument_both_run():
    for unused in (np.zeros(3, np.float32), np.zeros((), np.float32)):
        program = Program(lambda x, _: 2 * x, devices.mesh(devices.local()))
        assert program(np.float32(4), unused) == 8
