"""Breeding keeps the neurons that a readout needs, and changes nothing that the user has fixed."""

import numpy as np
import pytest
from sklearn import linear_model

import neuroevo as ne
from neuroevo.engine import breeding
from neuroevo.engine.readout import ReadoutFit
from neuroevo.model.genome import Coding
from neuroevo.problems import linear


@pytest.mark.parametrize("rows", [25, 300])
def test_the_worth_of_a_feature_is_what_a_fit_without_it_loses(rows, monkeypatch):
    rng = np.random.default_rng(rows)
    x = rng.normal(size=(rows, 30)) @ (np.eye(30) + 0.2 * rng.normal(size=(30, 30)))
    y = x[:, :4] @ rng.normal(size=(4, 2)) + rng.normal(size=(rows, 2))
    monkeypatch.setattr(linear._Problem, "best_penalty", lambda _: 3.0 / linear.CAUTION)
    kept, worth = linear.most_useful(x, y, outputs=2, count=9)
    x = (x / linear.deviations(x))[:, kept]

    def loss(x):
        model = linear_model.Ridge(3.0).fit(x, y)
        return ((y - model.predict(x)) ** 2).sum() + 3.0 * (model.coef_**2).sum()

    np.testing.assert_allclose(worth, [loss(np.delete(x, i, 1)) - loss(x) for i in range(9)], 1e-5)


def test_of_two_equal_features_one_stays():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(400, 10))
    y = x[:, :3] @ np.array([[1.0], [0.2], [0.2]]) + 0.05 * rng.normal(size=(400, 1))
    kept, _ = linear.most_useful(x[:, [0, 0, 1, 2, 3, 4, 5, 6, 7]], y, outputs=1, count=3)
    assert sorted(np.maximum(kept, 1)) == [1, 2, 3]


def fresh(task, network):
    rng, coding = np.random.default_rng(1), Coding(network, task.inputs, task.outputs)
    names = ("layer0.input", "layer0.bias", "readout.weight")
    params = {name: coding.genes[name].scale * rng.normal(size=coding.genes[name].shape) for name in names}
    return ne.Policy(network, params, decoding=task.decoding), coding


def test_it_finds_the_two_columns_that_matter_and_keeps_what_does_not_evolve():
    x = np.float32(np.random.default_rng(0).normal(size=(900, 20)))
    y = (x[:, 3] * x[:, 11] > 0) * 1
    task = ne.classification(train=(x[:600], y[:600]))
    network = ne.Network(hidden=24, recurrence="none", ticks=8, tau=7.0, reset="subtract", readout_tau=4.0)
    (policy, coding), fit = fresh(task, network), ReadoutFit(task, network, "events")
    params = policy.params | breeding.bred(policy, fit, coding, 0.1, seed=0)
    after = ne.Policy(network, params, decoding=task.decoding)
    assert (fit(policy).predict(x[600:]) == y[600:]).mean() < 0.7
    assert (fit(after).predict(x[600:]) == y[600:]).mean() > 0.8
    assert set(np.argsort((after.params["layer0.input"] ** 2).sum(1))[-2:]) == {3, 11}
    assert set(after.params["layer0.tau"]) == {7.0}
    is_new = ~np.isin(after.params["layer0.bias"], policy.params["layer0.bias"])
    assert fit.responses(after).rates[is_new].max() <= 0.25


@pytest.mark.parametrize("settings", [{"recurrence": "full"}, {"density": 0.5}, {"evolve": ("readout", "bias")}])
def test_a_layer_that_is_not_free_is_left_alone(settings):
    assert breeding.is_possible(Coding(ne.Network(recurrence="none"), 3, 2))
    assert not breeding.is_possible(Coding(ne.Network(**{"recurrence": "none"} | settings), 3, 2))


@pytest.mark.slow
def test_a_run_on_series_finds_the_one_channel_and_period_that_matter(tmp_path):
    rng, y = np.random.default_rng(0), np.arange(240) % 2
    x = rng.normal(size=(240, 60, 6)).cumsum(1) / 4
    x[:, :, 2] = 0.6 * np.sin(np.arange(60) * (2.0 + 0.4 * y[:, None]) + rng.uniform(0, 7, (240, 1)))
    x += 0.4 * rng.normal(size=x.shape)
    network = ne.Network(hidden=(16,), max_delay=2, recurrence="self")
    run = ne.evolve(ne.classification(train=(x, y)), network, generations=1, out=tmp_path / "run", quiet=True)
    assert run.result["test_score"] > 0.9
