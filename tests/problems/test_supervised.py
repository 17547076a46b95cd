"""Data tasks against values worked out by hand, and against what `predict` gives."""

import dataclasses
import math

import jax
import numpy as np
import pytest

import neuroevo as ne
from neuroevo.data.recipe import Column, Recipe
from neuroevo.model.decoding import Decoding
from neuroevo.problems import objectives, supervised

RELAY = ne.Network(hidden=3, neuron="relu", recurrence="none", ticks=1, readout_tau=0.0)


def relay(task, **changes):
    """Output i is the input i of the same step, where that is positive."""
    params = {"layer0.input": np.eye(task.inputs, 3), "readout.weight": np.eye(3, task.outputs)}
    return ne.Policy(RELAY, params, decoding=dataclasses.replace(task.decoding, **changes))


def whole(kind, x, y, **settings):
    return kind(train=(x, y), validation=0, test=(x, y), **settings)


@pytest.mark.parametrize("readout, expected", [("mean", [-2, 2]), ("max", [-1, 3]), ("last", [-2, 1])])
def test_pooling_leaves_out_the_padding(readout, expected):
    steps = np.float32([[-3, 2], [-1, 3], [-2, 1], [0, 0]])
    assert jax.jit(Decoding(readout=readout).pool)(steps, 3).tolist() == pytest.approx(expected)


def test_the_calibration_of_values_is_least_squares():
    fit, values = jax.jit(objectives.fit_values), np.float32([[1], [2], [3], [4]])
    factor, offset = fit(values, np.float32([[0], [0], [1], [3]]))
    assert (factor, *offset) == pytest.approx((1, -1.5), rel=1e-5)
    assert fit(values, -values)[0] == pytest.approx(1e-3)


def test_the_calibration_of_logits_by_hand():
    """Centred, the logits are +-0.5, so the factor is 6. Three of four labels are class 0."""
    logits, labels = np.float32([[11, 0], [11, 0], [10, 1], [10, 1]]), np.int32([0, 0, 0, 1])
    first = 2 / (1 + math.exp(-6) * 1.5 / 3.5) + 2 / (1 + math.exp(6) * 1.5 / 3.5)  # predicted, under the prior
    expected = [math.log(0.7 * 3.5 / (first + 0.5)) - 63, math.log(0.3 * 1.5 / (4.5 - first)) - 3]
    as_steps = np.append(logits, [[99, -99]] * 2, 0).reshape(2, 3, 2), np.append(labels, [-1, -1]).reshape(2, 3)
    rare = np.pad(logits[None], ((0, 0), (101, 95), (0, 0))), np.pad(labels, (101, 95), constant_values=-1)[None]
    for given in ((logits, labels), as_steps, rare):
        factor, offset = jax.jit(objectives.fit_logits)(*given)
        assert (factor, *offset) == pytest.approx((6, *expected), rel=1e-4)


@pytest.mark.slow
def test_calibration_on_long_series_is_not_fooled_by_a_period():
    labels = np.tile(np.int32([0, 0, 0, 1]), (8, 64))
    _, offset = jax.jit(objectives.fit_logits)(np.zeros((8, 256, 2), "f"), labels)
    np.testing.assert_allclose(np.exp(offset), [0.75, 0.25], atol=0.02)


@pytest.mark.slow
def test_a_policy_has_the_calibration_folded_in():
    x = np.random.default_rng(0).normal(size=(40, 2))
    y = 50 + 4 * x[:, 0]
    network = dataclasses.replace(RELAY, evolve="input")  # so that the readout starts at random
    evolution = ne.evolution(whole(ne.regression, x, y), network, ne.strategy(population=2), backend="xla")
    for seed in range(3):
        guess = evolution.policy(evolution.init(jax.random.key(seed))).predict(x)[:, 0]
        slope = np.polyfit(guess, y, 1)[0]
        assert guess.mean() == pytest.approx(y.mean())
        assert slope < 0 or slope == pytest.approx(1, rel=1e-3)  # the factor is never negative
        if slope > 0:
            return
    pytest.fail("no policy had a positive slope")


def test_a_regression_is_scored_in_the_policys_units_and_by_its_pooling():
    x = np.random.default_rng(0).random((12, 4, 1))
    y = x.max(1)[:, 0]
    policy = relay(whole(ne.regression, x, y, readout="max"), offset=(0.0,), spread=(1.0,))
    np.testing.assert_allclose(policy.predict(x)[:, 0], y, rtol=1e-6)
    other = 2 * y + 100
    score = ne.evaluate(policy, whole(ne.regression, x, other, readout="last"), backend="xla")
    assert score == pytest.approx(1 - np.mean((y - other) ** 2) / other.var(), rel=1e-5)


def test_a_classifier_is_scored_by_its_own_labels():
    policy = relay(whole(ne.classification, np.eye(3), list("abc")), labels=("c", "a", "b"))
    x, y = np.eye(3)[[0, 0, 0, 1, 2, 2]], np.array(list("ccccbc"))
    assert "".join(policy.predict(x)) == "cccabb"
    score = ne.evaluate(policy, whole(ne.classification, x, y), backend="xla")
    assert (score, score.balanced_accuracy) == pytest.approx((4 / 6, (3 / 5 + 1) / 2))
    assert sorted(score.metrics["label"]) == [0] * 5 + [2]
    for task, message in (
        (whole(ne.classification, np.eye(3), list("abd")), "the task has 'd'"),
        (whole(ne.regression, np.eye(3), np.eye(3)), "gives a label for each example, but the task needs values"),
    ):
        with pytest.raises(ne.UsageError, match=message):
            ne.evaluate(policy, task)


@pytest.mark.slow
def test_values_that_float32_cannot_tell_apart(tmp_path):
    x = 1.7e9 + np.arange(12.0)[:, None]
    task = whole(ne.regression, x, x)
    start = 1.7e9 - task.decoding.origin[0]
    ne.save_policy(dataclasses.replace(relay(task, offset=(1.7e9,), spread=(1.0,)), shift=start), tmp_path / "a.npz")
    policy = ne.load_policy(tmp_path / "a.npz")
    np.testing.assert_array_equal(policy.predict(x), x)
    assert policy.step(policy.reset(), x[5])[1] == x[5]
    assert ne.evaluate(policy, whole(ne.regression, x + 300, x + 300)) == pytest.approx(1)
    with pytest.raises(ne.UsageError, match="float64"):
        policy.step(policy.reset(), np.float32(x[5]))


def test_evaluate_fills_missing_cells_as_predict_does(tmp_path):
    def task(rows):
        (tmp_path / "a.csv").write_text("a,y\n" + rows)
        table = ne.read_examples(tmp_path / "a.csv")
        return table, ne.regression(train=table, validation=table, test=table)

    with pytest.warns(UserWarning, match="missing cells"):
        policy, (table, other) = relay(task("1,-1\n3,1\n")[1]), task("10,-1\n,1\n")
    assert policy.predict(table).ravel().tolist() == [10, 2]
    assert ne.evaluate(policy, other) == pytest.approx(1 - (11**2 + 1**2) / 2)


def test_other_columns_are_refused():
    task = whole(ne.regression, np.eye(2), [0, 1])
    ours, theirs = (Recipe(columns=tuple(map(Column, names))) for names in ("ab", "ba"))
    swapped = dataclasses.replace(task, decoding=dataclasses.replace(task.decoding, recipe=theirs))
    with pytest.raises(ne.UsageError, match="column 'b' where the policy has 'a'"):
        ne.evaluate(relay(task, recipe=ours), swapped)


def test_other_bins_are_refused():
    task = whole(ne.classification, np.eye(3, dtype=bool), list("abc"))
    coarse = dataclasses.replace(task, decoding=dataclasses.replace(task.decoding, bin_width=0.02))
    with pytest.raises(ne.UsageError, match=r"bin_width=0\.01"):
        ne.evaluate(relay(task, bin_width=0.01), coarse)


@pytest.mark.slow
def test_booleans_and_numbers_mean_the_same_to_a_policy():
    policy = dataclasses.replace(relay(whole(ne.regression, np.eye(3), np.eye(3))), shift=-1.0)
    np.testing.assert_array_equal(policy.predict(np.eye(3, dtype=bool)), policy.predict(np.eye(3)))


@pytest.mark.slow
def test_each_example_has_its_own_encoder_noise_wherever_it_stands():
    rng = np.random.default_rng(0)
    x = [1e-6 * rng.normal(size=(length, 1)) for length in [4, 6] * 10]  # all at the level one half
    y = rng.normal(size=20)
    task = whole(ne.regression, x, y)
    policy = dataclasses.replace(relay(task), network=dataclasses.replace(RELAY, encoder="rate"))
    together = policy.predict(x)[:, 0]
    assert len(set(together[::2])) > 2
    np.testing.assert_array_equal(policy.predict([x[8], x[2], x[0]])[:, 0], together[[8, 2, 0]])
    assert ne.evaluate(policy, task, seed=5) == pytest.approx(1 - np.mean((together - y) ** 2) / y.var(), rel=1e-5)


def test_a_class_for_each_step():
    x = [np.eye(2)[steps] for steps in ([0, 1, 1, 0], [1, 1], [0, 0, 0])]
    y = [["a", "b", None, "b"], ["b", None], ["a", "a", "b"]]
    task = whole(ne.classification, x, y)
    policy = relay(task)
    assert ["".join(row) for row in policy.predict(x)] == ["abba", "bb", "aaa"]
    score = ne.evaluate(policy, task, backend="xla")
    assert (score, score.balanced_accuracy, score.count) == pytest.approx((5 / 7, (1 + 2 / 4) / 2, 3))
    pairs = sorted(zip(score.metrics["label"], score.metrics["prediction"], strict=True))
    assert pairs == [(0, 0)] * 3 + [(1, 0)] * 2 + [(1, 1)] * 2
    right, wrong = math.e / (1 + math.e), 1 / (1 + math.e)  # the label's probability
    assert score.metrics["loss"].mean() == pytest.approx(2 - 2 * (5 * right**0.5 + 2 * wrong**0.5) / 7)
    entropy = ne.evaluate(policy, whole(ne.classification, x, y, loss="cross_entropy"), backend="xla").metrics["loss"]
    assert entropy.mean() == pytest.approx(math.log(1 + math.e) - 5 / 7)
    residuals = np.array([2, 1, 2]) - 5 / 7 * np.array([3, 1, 3])  # correct steps, less those expected
    assert score.stderr == pytest.approx(math.sqrt((residuals**2).sum() / 2 / 3) / (7 / 3))


@pytest.mark.slow
def test_a_class_for_each_step_is_learnt():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(80, 8, 1))
    y = np.where(rng.random((80, 8)) < 0.3, -1, x[..., 0] > 0)
    task = ne.classification(train=(x[:60], y[:60]), test=(x[60:], y[60:]), batch=8)
    init, step = evolution = ne.evolution(task, ne.Network(hidden=8), ne.strategy(population=16), backend="xla")
    state = init(jax.random.key(0))
    for key in jax.random.split(jax.random.key(1), 40):
        state, _ = step(key, state)
    policy = evolution.policy(state)
    assert ne.evaluate(policy, task) == pytest.approx((policy.predict(x[60:]) == y[60:])[y[60:] >= 0].mean())
    assert ne.evaluate(policy, task) > 0.85


def test_the_deviation_of_the_training_set_leaves_out_the_padding(monkeypatch):
    monkeypatch.setattr(supervised, "BLOCK", 20)
    x = [np.random.default_rng(n).normal(1000, (1, 2), (n, 2)).astype("f") for n in (3, 5, 1, 4, 2)]
    examples = supervised.prepare_splits((x, np.arange(5.0)), 0, (x, np.arange(5.0)), classes=False)[0]["train"]
    np.testing.assert_allclose(supervised._deviation(examples), np.concatenate(x).std(0, dtype=float))
