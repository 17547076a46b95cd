"""Data tasks against values worked out by hand, and against what `predict` gives."""

import dataclasses
import math

import jax
import numpy as np
import pytest
from split_helpers import prepare_splits
from stored_runs import evaluated, printed

import neuroevo as ne
from neuroevo.data import as_examples, splits
from neuroevo.data.recipe import Column, Recipe
from neuroevo.data.seen import TEST, Seen
from neuroevo.engine import warm_start
from neuroevo.model.decoding import Decoding
from neuroevo.problems import objectives, supervised
from neuroevo.problems.task import data_set, seen_on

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
    with pytest.raises(ne.UsageError, match="other columns"):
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
    examples = prepare_splits((x, np.arange(5.0)), 0, (x, np.arange(5.0)), classes=False)[0]["train"]
    np.testing.assert_allclose(supervised._deviation(examples), np.concatenate(x).std(0, dtype=float))


def trained(policy, task):
    """As if it came from a run on the task."""
    return dataclasses.replace(policy, seen=seen_on(task))


def table(path, columns, rows=slice(None), **options):
    cells = zip(*(np.asarray(values)[rows] for values in columns.values()), strict=True)
    path.write_text("\n".join(",".join(map(str, row)) for row in (columns, *cells)))
    return ne.read_examples(path, **options)


@pytest.mark.parametrize("stepwise", [False, True])
def test_the_score_of_a_regression_is_r2(stepwise):
    r2_score = pytest.importorskip("sklearn.metrics").r2_score
    rng = np.random.default_rng(0)
    x = [rng.random((1 + stepwise * (i % 3), 2)) * (1 + 3 * (i < 30)) for i in range(60)]  # the test varies less
    y = [(row + rng.normal(0.1, [0.1, 0.3], row.shape))[slice(None) if stepwise else 0] for row in x]
    task = ne.regression(train=(x[:30], y[:30]), test=(x[30:], y[30:]))
    score = ne.evaluate(relay(task, offset=(0.0,), spread=(1.0,)), task, backend="xla")
    assert (score.name, score) == ("r2", pytest.approx(r2_score(np.vstack(y[30:]), np.vstack(x[30:])), abs=1e-5))
    others = [[j for j in range(30, 60) if j != i] for i in range(30, 60)]
    jackknife = [r2_score(*(np.vstack([each[j] for j in rows]) for each in (y, x))) for rows in others]
    assert score.stderr == pytest.approx(np.std(jackknife) * math.sqrt(29), rel=0.15)


def test_the_error_bar_counts_groups():
    y = np.arange(40) % 2
    right = np.arange(40) % 10 < np.repeat([10, 9, 5, 8], 10)
    x = np.eye(2)[np.where(right, y, 1 - y)] * np.linspace(1, 2, 40)[:, None] ** 0.5
    test = dataclasses.replace(as_examples((x, y), "test"), groups=np.arange(40) // 10)
    task = ne.classification(train=(9 * np.eye(2), [0, 1]), test=test)
    score = ne.evaluate(relay(task), task, backend="xla")
    assert (score, score.stderr) == pytest.approx((0.8, np.std([1, 0.9, 0.5, 0.8], ddof=1) / 2))


def test_a_policy_is_not_tested_on_what_it_learnt_from(tmp_path):
    x, y = np.random.default_rng(0).random((61, 2)), np.arange(61) % 2
    first = ne.classification(train=(x[:60], y[:60]))
    ne.save_policy(trained(relay(first), first), tmp_path / "policy.npz")
    policy, old = ne.load_policy(tmp_path), first.data["test"]
    expected = np.append(policy.predict(old.x), policy.predict(x[60:])) == np.append(old.y, y[60])
    with pytest.warns(UserWarning, match="48 of 61 test examples are ones that the policy was trained or chosen on"):
        score = ne.evaluate(policy, whole(ne.classification, x, y))
    assert (score.count, score) == (13, pytest.approx(expected.mean()))
    with pytest.raises(ne.UsageError, match="all test examples are ones that the policy was trained"):
        ne.evaluate(policy, whole(ne.classification, first.data["train"].x, first.data["train"].y))
    with pytest.raises(ne.UsageError, match="all test examples are in the training"):
        ne.evolve(whole(ne.classification, x, y), out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_policy_with_no_record_is_tested_on_the_split_of_its_release_or_not_at_all(tmp_path):
    rng = np.random.default_rng(0)
    columns = {"a": rng.random(90), "b": rng.random(90), "label": np.arange(90) % 2}
    rows = np.arange(100) % 80  # twenty of them twice
    data = table(tmp_path / "a.csv", columns, rows)
    then = splits.sets_by_rows(splits.collect(data, None, None, classes=True))[0]
    task = ne.classification(train=data)
    policy = dataclasses.replace(relay(task, recipe=then["train"].recipe), seen=Seen())
    with pytest.warns(UserWarning, match="left out"):
        resumed = supervised.adapted(task, policy, "resume")
    np.testing.assert_array_equal(resumed.data["train"].x, then["train"].x)
    fresh = set(then["test"].x[:, 0, 0]) - {*then["train"].x[:, 0, 0], *then["validation"].x[:, 0, 0]}
    assert set(resumed.data["test"].x[:, 0, 0]) == fresh and len(fresh) < len(then["test"])
    again = supervised.adapted(task, trained(policy, resumed), "resume")
    np.testing.assert_equal(again.data, resumed.data)
    with pytest.raises(ne.UsageError, match=r"kept no record.*--task\.test FILE"):
        ne.evaluate(policy, ne.classification(train=table(tmp_path / "a.csv", columns, [*rows, 85])))


def test_columns_are_matched_by_name(tmp_path):
    rng = np.random.default_rng(0)
    a, b, site = rng.random(40), rng.random(40), rng.choice(["Bern", "Ulm"], 40)
    columns = {"a": a, "b": b, "site": site, "label": (b > a).astype(int)}
    first = ne.classification(train=table(tmp_path / "a.csv", columns))
    policy = trained(relay(first), first)
    turned = {"more": rng.random(40)} | dict(reversed(columns.items()))
    other = ne.classification(train=table(tmp_path / "b.csv", turned))
    score = ne.evaluate(policy, other)
    assert (score, score.count) == (1, 8)
    with pytest.raises(ne.UsageError, match=r"no inputs of the policy: 'more'.*--task\.ignore"):
        supervised.adapted(other, policy, "start")
    start = supervised.adapted(
        ne.classification(train=table(tmp_path / "b.csv", turned, ignore="more")), policy, "start"
    )
    np.testing.assert_equal(*({name: sorted(s.x.tolist()) for name, s in t.data.items()} for t in (start, first)))


def test_a_starting_policy_keeps_its_classes_by_name():
    policy = relay(whole(ne.classification, np.eye(3), ["cat", "dog", "fox"]))
    for labels, answers in ((["cat", "dog", "bat"], ["cat", "dog"]), (["fox", "dog", "ant", "bee"], ["dog", "fox"])):
        task = whole(ne.classification, np.eye(4, 3), labels + labels[:1] * (4 - len(labels)))
        with pytest.warns(UserWarning, match="does not know the classes '(bat|ant)'"):
            start = warm_start.fit(policy, supervised.adapted(task, policy, "start"), RELAY)
        assert start.labels == tuple(sorted(labels))
        assert start.predict(np.eye(3)[[policy.labels.index(name) for name in answers]]).tolist() == answers
    with pytest.raises(ne.UsageError, match=r"but the task has 'ant', 'bee'.*--init"):
        supervised.adapted(task, policy, "resume")


def test_a_starting_policy_predicts_the_same_values_unless_the_unit_is_another():
    x = np.random.default_rng(0).random((20, 2))
    policy = relay(whole(ne.regression, x, x))
    start = warm_start.fit(policy, whole(ne.regression, x, 3 * x + 1), RELAY)
    np.testing.assert_allclose(start.predict(x), policy.predict(x), rtol=1e-5)
    with pytest.warns(UserWarning, match="another unit"):
        start = warm_start.fit(policy, whole(ne.regression, x, x * [1, 1000]), RELAY)
    np.testing.assert_allclose(start.predict(x), policy.predict(x) * [1, 1000], rtol=1e-5)


def test_what_the_user_has_replaced_in_a_task_stays():
    x, y = np.random.default_rng(0).random((41, 2)), np.arange(41) % 2
    first = ne.classification(train=(x[:40], y[:40]))
    own = dataclasses.replace(ne.classification(train=(x, y)), score=lambda net, key, data: data.x[:, 0, 0])
    score = ne.evaluate(trained(relay(first), first), own, backend="xla")
    assert score.name is None and score.count in (8, 9)
    assert score * score.count - first.data["test"].x[:, 0, 0].sum() == pytest.approx(
        x[40, 0] * (score.count - 8), abs=1e-5
    )


@pytest.mark.parametrize(
    ("counts", "class_weight", "name"),
    [
        ([300, 12], "auto", "balanced_accuracy"),
        ([300, 12], "none", "accuracy"),
        ([300, 12], None, "accuracy"),
        ([200, 50], "auto", "accuracy"),
        ([200, 50], "balanced", "balanced_accuracy"),
        ([100, 100, 2], "auto", "accuracy"),
    ],
)
def test_classes_are_weighted_where_one_is_rare(counts, class_weight, name):
    y = np.repeat(range(len(counts)), counts)
    task = ne.classification(train=(np.random.default_rng(0).random((len(y), 2)), y), class_weight=class_weight)
    assert data_set(task).score == name


@pytest.mark.parametrize("stepwise", [False, True])
def test_weighted_classes_count_alike_in_the_loss_and_the_score(stepwise):
    y, answers = np.repeat([0, 0, 1, 1], [30, 10, 1, 3]), np.repeat([0, 1, 1, 0], [30, 10, 1, 3])
    x = np.eye(2)[answers]
    data = (x.reshape(11, 4, 2), y.reshape(11, 4)) if stepwise else (x, y)
    task = whole(ne.classification, *data, class_weight="balanced", loss="cross_entropy")
    score = ne.evaluate(relay(task), task, backend="xla")
    assert (score, score.balanced_accuracy, score.metrics["accuracy"].mean()) == pytest.approx((0.5, 0.5, 31 / 44))
    assert score.metrics["loss"].mean() == pytest.approx(math.log(1 + math.e) - 0.5)
    if not stepwise:
        assert score.stderr == pytest.approx(math.sqrt((3 / 16 / 40 + 3 / 16 / 4) / 4 * 44 / 43))


def test_probabilities_go_with_the_labels():
    policy = relay(whole(ne.classification, np.eye(3), list("abc")))
    np.testing.assert_allclose(
        policy.predict_proba(np.log([[1, 2, 5], [4, 2, 2]])), [[1 / 8, 2 / 8, 5 / 8], [0.5, 0.25, 0.25]], 1e-6
    )
    steps = dataclasses.replace(policy, decoding=dataclasses.replace(policy.decoding, readout="steps"))
    assert [row.shape for row in steps.predict_proba([np.eye(3), np.eye(2, 3)])] == [(3, 3), (2, 3)]
    with pytest.raises(ne.UsageError, match="no classes"):
        relay(whole(ne.regression, np.eye(3), np.eye(3))).predict_proba(np.eye(3))


SHORT = ["--network.hidden", "8", "--strategy.population", "16", "--backend", "xla", "--quiet"]


@pytest.mark.slow
def test_a_rare_class_is_learnt_and_the_result_has_baselines(tmp_path):
    x = np.random.default_rng(0).normal(size=(1000, 2))
    y = x[:, 0] + np.random.default_rng(1).normal(size=1000) > 2.5  # nowhere the likelier class, or hardly
    table(tmp_path / "a.csv", {"a": x[:, 0], "b": x[:, 1], "label": y.astype(int)})
    printed(
        "run", "dataset", "--task.train", tmp_path / "a.csv", *SHORT, "--generations", 40, "--out", tmp_path / "run"
    )
    run = ne.load(tmp_path / "run")
    assert (run.config["task"]["class_weight"], run.result["score_name"]) == ("balanced", "balanced_accuracy")
    assert run.result["test_score"] == pytest.approx(run.result["test_balanced_accuracy"])
    assert (
        run.result["test_constant_score"] == 0.5
        and min(run.result["test_score"], run.result["test_linear_score"]) > 0.7
    )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*changed after the run began")
def test_after_a_row_is_added_every_command_tests_on_the_same_rows(tmp_path):
    rng = np.random.default_rng(0)
    columns = {"a": rng.normal(size=101), "b": rng.normal(size=101), "label": rng.choice(["cat", "dog"], 101)}
    path, first, second = tmp_path / "a.csv", tmp_path / "first", tmp_path / "second"

    def tested(run):
        seen = ne.load(run).policy.seen
        return set(seen.fingerprints[seen.places == TEST])

    table(path, columns, slice(100))
    printed("run", "dataset", "--task.train", path, *SHORT, "--generations", 2, "--out", first)
    result, before = ne.load(first).result, tested(first)
    table(path, dict(reversed(columns.items())))
    report = evaluated(first)
    added = report["test_count"] - 20
    assert added in (0, 1) and round(report["test_score"] * (20 + added) - result["test_score"] * 20) in (0, added)
    printed("run", "dataset", "--task.train", path, "--init", first, *SHORT, "--generations", 2, "--out", second)
    printed("resume", second, "--generations", 3, "--quiet")
    printed("resume", first, "--allow-changes", "--generations", 3, "--quiet")
    for run in (first, second):
        assert before <= tested(run) and len(tested(run)) == ne.load(run).result["test_count"] == 20 + added
