"""The estimators, as scikit-learn and its users call them."""

import contextlib
import os
from unittest import SkipTest

import joblib
import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_wine
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import estimator_checks_generator

import neuroevo as ne
from neuroevo.sklearn import SpikingClassifier, SpikingRegressor

CHEAP = {"strategy.population": 4, "backend": "xla", "firing_target": None}


def cheap(kind, **settings):
    return kind(hidden=32, generations=1, settings=CHEAP | settings)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [SpikingClassifier, SpikingRegressor])
def test_the_checks_of_scikit_learn_pass_without_exception(kind):
    """Each shape of data compiles anew. So only the checks that need a good score get a fitted readout."""
    bare = {"fit_readout": False, "task.calibrate": False, "task.noise": 0, "network.ticks": 1}
    passed = 0
    for _, check in estimator_checks_generator(cheap(kind)):
        if check.keywords.get("readonly_memmap"):  # it repeats a check, and read-only input has one of its own
            continue
        needs_score = check.func.__name__.endswith(("_train", "_classes"))
        with contextlib.suppress(SkipTest):  # that of the array API, unless SciPy was told to support it
            check(cheap(kind, **{} if needs_score else bare))
            passed += 1
    assert passed > 40


@pytest.fixture(scope="module")
def wine():
    x, y = load_wine(return_X_y=True, as_frame=True)
    return x, np.array(["barolo", "grignolino", "barbera"])[y]


@pytest.mark.slow
def test_it_works_among_the_tools_of_scikit_learn_and_leaves_no_trace(wine, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    x, y = wine[0][:177], wine[1][:177]  # three folds of one size compile once
    pipeline = make_pipeline(StandardScaler().set_output(transform="pandas"), cheap(SpikingClassifier))
    search = GridSearchCV(pipeline, {"spikingclassifier__random_state": [0, 1]}, cv=3, refit=False).fit(x, y)
    assert search.cv_results_["mean_test_score"].min() > 0.8
    assert capfd.readouterr() == ("", "") and not list(tmp_path.iterdir())
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", os.environ["NEUROEVO_CACHE"])
    in_processes = cross_val_score(pipeline, x, y, cv=3, n_jobs=2)
    assert in_processes.min() > 0.75 and not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_fitted_classifier_keeps_its_names_when_it_is_stored_or_exported(wine, tmp_path):
    x, y = wine
    model = cheap(SpikingClassifier).fit(x, y)
    joblib.dump(model, tmp_path / "model")
    assert np.array_equal(joblib.load(tmp_path / "model").predict_proba(x), model.predict_proba(x))
    ne.save_policy(model.policy_, tmp_path / "policy.npz")
    assert np.array_equal(ne.load_policy(tmp_path / "policy.npz").predict(x.to_numpy()), model.predict(x))
    ne.to_c(model.policy_, tmp_path / "wine.c")
    assert "grignolino" in (tmp_path / "wine.c").read_text() + (tmp_path / "wine.h").read_text()
    with pytest.raises(ValueError, match="feature names"):
        model.predict(x[x.columns[::-1]])


@pytest.mark.slow
def test_series_may_have_any_lengths_and_all_of_them_are_learnt_from():
    rng = np.random.default_rng(0)
    levels = rng.uniform(-1, 1, (80, 2))
    x, y = levels[:, None] + 0.1 * rng.normal(size=(80, 12, 2)), pd.DataFrame(1000 + 50 * levels)
    uneven = [series[: 10 + i % 3] for i, series in enumerate(x[:60])]
    model = cheap(SpikingRegressor).fit(uneven, y[:60])
    # The residuals of least squares sum to zero over the rows that it was fitted to, and over no others.
    residuals = model.predict(uneven) - y[:60].to_numpy()
    assert (abs(residuals.mean(0)) < 1e-3 * residuals.std(0)).all()
    assert model.n_features_in_ == 2 and model.predict(x[60:]).shape == (20, 2)
    assert model.score(x[60:], y[60:]) > 0.8


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"settings": {"task.test": 0.2}}, "unknown setting of the task 'test'"),
        ({"settings": {"network.taux": 1}}, "tau"),
        ({"settings": {"generations": 1}, "generations": 2}, "Use the argument"),
        ({"settings": {"objectives": ["score", "firing_rate"]}}, "objectives"),
        ({"precision": "int7x"}, "precision"),
    ],
)
def test_bad_settings_are_refused(arguments, message, wine):
    with pytest.raises(ne.UsageError, match=message):
        SpikingClassifier(**arguments).fit(*wine)


@pytest.mark.slow
def test_the_policy_finds_a_frames_columns_by_name():
    x = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 3)), columns=["a", "B", "c"])
    model = cheap(SpikingClassifier).fit(x, x["a"] > 0)
    assert model.policy_.predict(x[["c", "B", "a"]]).tolist() == model.predict(x).tolist()
    assert model.score(x, x["a"] > 0) > 0.8
