"""The constant answer and the linear model score what scikit-learn's do."""

import numpy as np
import pytest
from split_helpers import prepare_splits

from neuroevo.problems import baselines

pytest.importorskip("sklearn")
from sklearn import dummy, linear_model, metrics, pipeline, preprocessing

RNG = np.random.default_rng(0)
X = RNG.normal(size=(600, 4, 3)) * [1, 30, 0] + [0, 500, 7]
SIGNAL = X[:, 0, 0] + X[:, 2, 1] / 30 - 500 / 30 + RNG.normal(size=600)


def flat(examples):
    return examples.x.reshape(len(examples), -1).astype(float), examples.y


def theirs(constant, linear, metric, train, test):
    models = {"constant": constant, "linear": pipeline.make_pipeline(preprocessing.StandardScaler(), linear)}
    return {name: metric(test[1], model.fit(*train).predict(test[0])) for name, model in models.items()}


@pytest.mark.parametrize("cuts", [[1.5], [0, 2.5]])
@pytest.mark.parametrize("score", ["accuracy", "balanced_accuracy"])
def test_classes(score, cuts):
    sets, _ = prepare_splits((X, np.digitize(SIGNAL, cuts)), 0, 0.7, classes=True)
    logistic = linear_model.LogisticRegression(class_weight=None if score == "accuracy" else "balanced", tol=1e-6)
    expected = theirs(
        dummy.DummyClassifier(), logistic, getattr(metrics, f"{score}_score"), flat(sets["train"]), flat(sets["test"])
    )
    assert baselines.scores(sets["train"], sets["test"], score) == pytest.approx(expected, abs=1e-9)


def test_several_targets():
    sets, _ = prepare_splits((X, np.stack([SIGNAL, 9 + X[:, 1, 0] ** 2], 1)), 0, 0.9, classes=False)
    train, test = flat(sets["train"]), flat(sets["test"])
    expected = theirs(dummy.DummyRegressor(), linear_model.Ridge(), metrics.r2_score, train, test)
    assert baselines.scores(sets["train"], sets["test"], "r2") == pytest.approx(expected, abs=1e-3)


def test_a_class_for_each_step_of_spikes():
    spikes = RNG.random((40, 30, 9)) < 0.3
    y = np.where(spikes[..., 0], -1, spikes[..., 8])
    sets, _ = prepare_splits((spikes, y), 0, 0.5, classes=True)
    counted = sets["test"].y[sets["test"].y >= 0]
    assert baselines.scores(sets["train"], sets["test"], "accuracy") == {"constant": (counted == 0).mean(), "linear": 1}


def test_a_long_series_is_averaged_over_stretches(monkeypatch):
    monkeypatch.setattr(baselines, "FEATURES", 2)
    y = np.arange(60) % 2
    x = [np.append(RNG.normal(size=(6, 1)), np.full((3 + i % 4, 1), 2.0 * label - 1), 0) for i, label in enumerate(y)]
    sets, _ = prepare_splits((x, y), 0, 0.5, classes=True)
    assert baselines.scores(sets["train"], sets["test"], "accuracy") == {"constant": 0.5, "linear": 1}
