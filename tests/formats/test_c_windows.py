"""A policy with a window, and its C, on a stream that is never reset."""

import dataclasses

import numpy as np
import pytest
from c_helpers import build, execute, need_multiply_add, random_inputs, random_policy, run_c

import neuroevo as ne
from neuroevo.data import Recipe
from neuroevo.model.decoding import Decoding

slow = pytest.mark.slow
WINDOW = 7
CLASSES, VALUES = {"labels": ("a", "b", "c")}, {"offset": (1.0, 2.0, 3.0), "spread": (0.3, 7.0, 11.0)}


@pytest.mark.exact
@pytest.mark.parametrize(
    ("readout", "outputs", "settings"),
    [
        ("mean", CLASSES, {}),
        pytest.param("mean", VALUES, {"encoder": "delta", "max_delay": 3}, marks=slow),
        pytest.param("max", CLASSES, {"neuron": "alif"}, marks=slow),
        pytest.param("last", VALUES, {"encoder": "rate"}, marks=slow),
    ],
)
def test_a_stream_gets_the_answer_to_its_last_whole_window(readout, outputs, settings, tmp_path):
    need_multiply_add()
    recipe = Recipe(recordings=True, window=WINDOW, time="t */", interval=0.0199999999)
    decoding = Decoding(readout=readout, spikes=False, recipe=recipe, **outputs)
    policy = random_policy(hidden=(12,), precision="int8", decoding=decoding, **settings)
    x = random_inputs(policy)[10 : 10 + 6 * WINDOW + 3]
    state, answers, ready = policy.reset(), [], []
    for row in x:
        state, answer = policy.step(state, row)
        answers.append(np.asarray(answer))
        ready.append(bool(state.ready))
    answers = np.array(answers)
    assert np.flatnonzero(ready).tolist() == list(range(WINDOW - 1, len(x), WINDOW))
    assert np.array_equal(answers[WINDOW - 1 :], np.repeat(answers[ready], WINDOW, 0)[: len(x) - WINDOW + 1])
    assert len(np.unique(answers[ready])) > 12
    if policy.network.encoder != "rate":  # its noise is drawn otherwise there
        as_values = dataclasses.replace(policy, decoding=dataclasses.replace(decoding, labels=None))
        assert answers[ready] == pytest.approx(as_values.predict(x[:-3].reshape(6, WINDOW, -1)), rel=1e-5, abs=1e-5)

    ne.to_c(policy, tmp_path / "net.c", self_test=x)
    assert "#define NET_INTERVAL 0.02f\n" in (tmp_path / "net.h").read_text()
    found, results = run_c(tmp_path, x)
    assert np.array_equal(found, answers)
    assert np.array_equal(results, answers.argmax(1) * bool(policy.labels))
    assert execute(build(tmp_path, "net.c", "net_test.c")).startswith(b"0 of 45 steps differ")


@slow
@pytest.mark.parametrize("stepwise", [False, True])
def test_the_self_test_of_a_task_gives_its_test_score(stepwise, tmp_path):
    need_multiply_add()
    rng = np.random.default_rng(0)
    x = [rng.normal(size=(length, 5)) for length in rng.integers(3, 9, 200)]
    task = ne.classification(train=(x, [each[:, :3].argmax(1) if stepwise else each[0, :3].argmax() for each in x]))
    policy = random_policy(hidden=(12,), decoding=task.decoding)
    ne.to_c(policy, tmp_path / "net.c", self_test=task, precision="int4")
    said = execute(build(tmp_path, "net.c", "net_test.c")).decode()
    assert said.startswith(f"0 of {task.data['test'].lengths.sum()} steps differ")
    assert f"accuracy {ne.evaluate(policy.rounded('int4'), task):.4f}" in said
    assert "int4 weights" in (tmp_path / "net.h").read_text()
    with pytest.raises(ne.UsageError, match="the policy's columns and classes"):
        ne.to_c(random_policy(hidden=(12,)), tmp_path / "net.c", self_test=task)
