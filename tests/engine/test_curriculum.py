import dataclasses
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from run_helpers import FIXTURES, TINY, compiling_once, crash_after, ended, history, neuroevo, outcome, pair, result

import neuroevo as ne
from neuroevo.engine import programs
from neuroevo.engine.resolution import resolve
from neuroevo.problems import levels

LEVELLED = FIXTURES / "levelled.py"
BY_SCORE = ["--curriculum-score", 0.5, "--curriculum-steps", 4]
# The score is 1 less the level, so levels up to 0.5 are passed, each at its first validation.
LEVELS_BY_SCORE = [0, 0, 0.25, 0.25, 0.5, 0.5] + [0.75] * 6


def column(folder, name):
    return [line[name] for line in history(folder) if name in line]


@pytest.mark.parametrize(
    ("step", "takes"),
    [
        (lambda key, state, action, level: 0, True),
        (lambda key, state, action, *, level: 0, True),
        (jax.jit(lambda key, state, action, level: 0), True),
        (lambda key, level, action: 0, False),  # the state of a tank
        (lambda key, state, action, level=3: 0, False),
        (functools.partial(lambda key, state, action, level: 0, level=3), False),
        (lambda *level: 0, False),
    ],
)
def test_only_an_argument_that_nothing_else_fills_is_the_level(step, takes):
    assert levels.takes_level(step, 3) is takes


def ramp():
    """The state starts at 8 times the level, and each of 3 steps adds the level. The reward is the new state."""

    def step(key, x, action, level):
        return x + level, x, x + level, False

    return ne.control(lambda key, level: (8 * level, level), step, actions=ne.Discrete(2), steps=3)


@pytest.mark.parametrize("backend", ["events", *(pytest.param(b, marks=pytest.mark.slow) for b in ("xla", "pallas"))])
def test_reset_and_step_read_the_level(backend):
    task, network = ramp(), ne.Network(hidden=(4,), recurrence="none")
    policy = ne.Policy(
        network, {"layer0.input": np.ones((1, 4)), "readout.weight": np.ones((4, 2))}, decoding=task.decoding
    )
    assert (task.why_stepwise(network, backend) is None) == (backend != "xla")
    assert ne.evaluate(policy, task, episodes=2, backend=backend, level=0.25) == 30 * 0.25
    assert ne.evaluate(policy, task, episodes=2, backend=backend) == 30
    if backend == "xla":
        assert ne.rollout(policy, task, backend=backend, level=0.5).rewards.tolist() == [4.5, 5, 5.5]


@pytest.mark.slow
def test_a_loop_of_ones_own_sets_the_level_through_a_wrapped_fitness():
    inner = ramp()
    task = dataclasses.replace(inner, fitness=lambda net, key: -inner.fitness(net, key)[0])
    init, step = ne.evolution(task, ne.Network(hidden=(4,)), ne.strategy("open_es", population=4))
    state, key = init(jax.random.key(0)), jax.random.key(1)
    assert [step(key, state, **at)[1]["fitness_mean"] for at in ({"level": 0.5}, {})] == [-15, -30]


def test_by_score_the_level_rises_stalls_and_is_resumed_exactly(tmp_path, capsys):
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    with compiling_once(), mock.patch.object(programs, "_trace", wraps=programs._trace) as traced:
        assert neuroevo("run", LEVELLED, *BY_SCORE, "--out", whole) == 0
        assert traced.call_count <= 4  # start, generation, centre and score, for all levels
        with crash_after(6):
            neuroevo("run", LEVELLED, *BY_SCORE, "--checkpoint-seconds", 0, "--out", parts)
        assert neuroevo("resume", parts) == 0
    assert column(whole, "level") == column(whole, "task/seen") == LEVELS_BY_SCORE
    assert column(whole, "level_score") == [1, 0.75, 0.5, 0.25, 0.25, 0.25]
    assert {*column(whole, "validation_score"), result(whole)["validation_score"], result(whole)["test_score"]} == {0}
    assert result(whole)["level"] == 0.75 and "ended at level 0.75" in capsys.readouterr().err
    assert outcome(parts) == outcome(whole)


@pytest.mark.slow
def test_a_schedule_keeps_its_pace_when_the_run_is_extended_and_patience_waits_for_it(tmp_path):
    with compiling_once():
        assert neuroevo("run", LEVELLED, "--generations", 8, "--out", tmp_path) == 0
        assert neuroevo("resume", tmp_path, "--generations", 10) == 0
        assert column(tmp_path, "task/seen") == [0, 0.25, 0.5, 0.75] + [1] * 6
        assert neuroevo("run", LEVELLED, *BY_SCORE, "--patience", 4, "--out", tmp_path / "stalled") == 0
    assert result(tmp_path / "stalled")["generations"] == 10  # the last rise followed generation 6


@pytest.mark.parametrize(
    ("tuning", "given", "expected"),
    [
        ({}, {}, ("schedule", 50, None, None)),
        ({}, {"curriculum": "none"}, (None, None, None, None)),
        ({}, {"curriculum_score": -3}, ("score", None, -3, 10)),
        ({"curriculum_score": 2}, {}, ("score", None, 2, 10)),
        ({"curriculum_score": 2}, {"curriculum_generations": 7}, ("schedule", 7, None, None)),
        ({"curriculum": None}, {}, (None, None, None, None)),
    ],
)
def test_the_user_chooses_the_curriculum_before_the_task_does(tuning, given, expected):
    task = ne.Task(lambda net, key, level: level, inputs=1, outputs=1, defaults=tuning)
    options = dataclasses.asdict(resolve({"task": task, "generations": 100, "backend": "xla", **given}).options)
    assert tuple(value for name, value in options.items() if name.startswith("curriculum")) == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([TINY, "--curriculum-score", 1], "no levels"),
        ([LEVELLED, "--curriculum", "score"], "needs --curriculum-score"),
        ([LEVELLED, "--curriculum", "easy"], "schedule or score"),
        ([LEVELLED, "--curriculum-generations", 0], "curriculum_generations"),
    ],
)
def test_a_wrong_curriculum_makes_no_run(arguments, message, tmp_path, capsys):
    assert neuroevo("run", *arguments, "--out", tmp_path / "run") != 0
    assert message in capsys.readouterr().err and not (tmp_path / "run").exists()


def test_a_level_is_refused_where_it_means_nothing():
    policy = ne.Policy(ne.Network(hidden=(1,), recurrence="none"), {"layer0.input": [[1]], "readout.weight": [[1]]})
    for fitness, level in ((lambda net, key: jnp.float32(0), 0.5), (lambda net, key, level: level, 2)):
        with pytest.raises(ne.UsageError, match="level"):
            ne.evaluate(policy, ne.Task(fitness, inputs=1, outputs=1), backend="xla", level=level)


@pytest.mark.slow
def test_every_process_is_at_the_same_level(tmp_path):
    with pair("run", LEVELLED, *BY_SCORE, "--out", tmp_path) as processes:
        assert [ended(process)[0] for process in processes] == [0, 0]
    assert column(tmp_path, "task/seen") == LEVELS_BY_SCORE  # a mean over the candidates of both
