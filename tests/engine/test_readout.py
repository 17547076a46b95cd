"""A fitted readout is the linear model of the last layer's spikes, as scikit-learn would fit it."""

import numpy as np
import pytest
from sklearn import linear_model

import neuroevo as ne
from neuroevo.engine.readout import ReadoutFit
from neuroevo.problems import linear

RNG = np.random.default_rng(0)


@pytest.mark.parametrize("rows", [15, 200])
def test_the_penalty_is_the_one_that_leaving_one_out_picks(rows):
    x = RNG.normal(size=(rows, 20)) * np.logspace(-1, 1, 20) + 3
    y = x[:, -3:] @ RNG.normal(size=(3, 2)) + 5 * RNG.normal(size=(rows, 2))
    theirs = linear_model.RidgeCV(linear.PENALTIES * x.var(0).sum()).fit(x, y)
    weights, bias = linear.fit(x, y, 2)
    np.testing.assert_allclose(x @ weights + bias, theirs.predict(x), atol=1e-6)


@pytest.mark.parametrize("readout", ["mean", "last", "steps"])
def test_a_readout_that_made_the_targets_is_found_again(readout):
    network = ne.Network(hidden=6, recurrence="none", ticks=2, readout_tau=3.0)
    params = {"layer0.input": RNG.normal(size=(2, 6)), "readout.weight": RNG.normal(size=(6, 1))}
    x = np.float32(RNG.normal(size=(80, 7, 2)))
    steps = np.asarray(ne.Policy(network, params).predict(x)) + 4
    y = {"mean": steps.mean(1), "last": steps[:, -1], "steps": steps}[readout]
    task = ne.regression(train=(x, y), **({} if readout == "steps" else {"readout": readout}))
    blank = ne.Policy(network, params | {"readout.weight": np.zeros((6, 1))}, decoding=task.decoding)
    np.testing.assert_allclose(ReadoutFit(task, network, "events")(blank).predict(x), y, atol=0.02)


@pytest.mark.slow
def test_a_default_run_tells_frequencies_apart_and_resumes_exactly(tmp_path):
    y = np.arange(150) % 3
    x = np.sin(np.arange(40) * (0.5 + 0.3 * y[:, None]) + RNG.uniform(0, 7, (150, 1))) + RNG.normal(0, 0.5, (150, 40))
    task = ne.classification(train=(x[..., None], y))
    settings = {"strategy": ne.strategy(population=8, horizon=6), "validate_every": 2, "quiet": True}
    whole = ne.evolve(task, generations=6, out=tmp_path / "whole", **settings)
    assert whole.result["test_score"] > 0.9
    assert (whole.policy.predict(x[..., None]) == y).mean() > 0.9
    ne.evolve(task, generations=3, out=tmp_path / "parts", **settings)
    resumed = ne.resume(tmp_path / "parts", task=task, generations=6, quiet=True)
    for name, values in whole.policy.params.items():
        np.testing.assert_array_equal(resumed.policy.params[name], values)
