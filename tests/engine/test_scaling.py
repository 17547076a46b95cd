"""Defaults follow the size of the network and the shape of the data, and give way to whatever was set."""

import jax
import numpy as np
import pytest

import neuroevo as ne
from neuroevo.engine.resolution import resolve
from neuroevo.model import inputs
from neuroevo.runs import config

RNG = np.random.default_rng(0)
LABELS = np.arange(60) % 3
PIXELS = RNG.integers(256, size=(60, 40)) * (RNG.random((60, 40)) < 0.5)
PIXELS[:, 0], PIXELS[7, 0] = 0, 3  # at the edge: faint, and seldom lit


def free(**defaults):
    return ne.Task(lambda net, key: 0.0, inputs=4, outputs=2, defaults=defaults)


def data(x, y=LABELS, **settings):
    return ne.classification(train=(x, y), validation=0, test=(x, y), **settings)


def settings(task, tuned=True, **layer):
    return config.describe(resolve({"task": task, "backend": "xla"} | layer, tuned=tuned))


def search(task, hidden=None, network=None, **layer):
    network = ({"hidden": hidden} if hidden else {}) | (network or {})
    found = settings(task, network=network, **layer)["strategy"]
    return tuple(found.get(name) for name in ("name", "population", "learning_rate", "weight_decay"))


@pytest.mark.parametrize(
    ("hidden", "generations", "expected"),
    [
        (64, 2000, ("open_es", 128, 0.2, 0.03)),  # 4,546 parameters
        (100, 2000, ("open_es", 128, 0.15, 0.039)),  # 10,702
        (256, 2000, ("low_rank_es", 256, 0.049, 0.12)),  # 67,330
        (256, 484, ("low_rank_es", 256, 0.1, 0.06)),
        (256, 50, ("low_rank_es", 256, 0.2, 0.03)),
        (1024, 2000, ("low_rank_es", 512, 0.049, 0.12)),
    ],
)
def test_the_search_follows_the_number_of_parameters(hidden, generations, expected):
    assert search(free(), hidden, generations=generations) == expected


@pytest.mark.parametrize("network", [{"recurrence": "none"}, {"density": 0.05}, {"evolve": "readout"}])
def test_only_parameters_that_evolve_count(network):
    assert search(free(), 256, network) == search(free())


def test_what_a_task_or_a_user_sets_is_kept():
    task = free(strategy={"name": "open_es", "learning_rate": 0.3}, generations=2000)
    assert search(task, 256) == ("open_es", 256, 0.3, 0.12)
    assert search(task, 256, strategy={"population": 6, "weight_decay": 0.0}) == ("open_es", 6, 0.3, 0.0)
    assert search(free(generations=2000), 256, strategy=ne.strategy("open_es", population=6))[:2] == ("open_es", 6)


def test_other_strategies_and_stored_runs_keep_their_own_defaults():
    assert search(free(), 256, strategy="pgpe") == search(free(), strategy="pgpe")
    assert search(free(), 256, tuned=False) == search(free(), tuned=False) == search(free())


def test_many_examples_decay_less_under_any_strategy():
    task = data(RNG.normal(size=(1200, 3)), np.arange(1200) % 2)
    assert search(task)[3] == search(task, strategy="pgpe")[3] == 0.005


@pytest.mark.parametrize(("rows", "columns", "decay"), [(60, 10, 0.3), (600, 10, 0.1), (600, 1, 0.03)])
def test_a_small_table_decays_by_its_columns_for_each_row(rows, columns, decay):
    task = data(RNG.normal(size=(rows, columns)), np.arange(rows) % 2)
    assert search(task)[3] == decay
    assert search(task, 256, generations=50)[3] == decay
    assert search(task, strategy="snes")[3] == 0


def test_a_wide_row_needs_no_recurrence_and_counts_as_large_sooner():
    task = data(RNG.normal(size=(60, 200)))
    assert settings(task)["network"]["recurrence"] == "none"
    assert search(task) == ("low_rank_es", 256, 0.049, 0.12)
    assert search(data(RNG.normal(size=(1000, 300)), np.arange(1000) % 2)) == ("low_rank_es", 512, 0.04, 0.05)
    assert settings(data(RNG.random((60, 200)) < 0.3))["network"]["recurrence"] == "none"


def test_channels_that_move_together_count_as_few():
    spectra = RNG.normal(size=(60, 3)) @ RNG.normal(size=(3, 1000)) + 0.1 * RNG.normal(size=(60, 1000))
    assert search(data(spectra)) == search(data(np.zeros((60, 1000)))) == search(free())


@pytest.mark.parametrize(
    ("x", "expected"),
    [
        (PIXELS, "shared"),
        (PIXELS[:, :20], "each"),
        (np.c_[PIXELS, RNG.random(60)], "each"),  # one column in another unit
        (np.c_[RNG.random((60, 40)) < 0.1, RNG.integers(90, size=60)], "each"),  # categories, and an age
    ],
)
def test_channels_share_a_scale_only_if_they_share_a_unit(x, expected):
    assert settings(data(x))["network"]["input_scale"] == expected


def test_a_shared_scale_by_hand():
    x = np.float32([[1, 0, 5], [-1, 14, 5]])  # deviations of 1, 7 and 0
    shift, scale = inputs.normalisation(inputs.observe(x, np.ones(2, bool)), "shared")
    np.testing.assert_allclose(shift, [0, 7, 5])
    np.testing.assert_allclose(scale, [np.sqrt(1.5) / 5, np.sqrt(1.5) / 5, 0], rtol=1e-6)


@pytest.mark.parametrize(("lasts", "readout_tau"), [(4, 2), (40, 19), (400, 60)])
def test_time_constants_follow_how_long_a_class_lasts(lasts, readout_tau):
    for steps in (800, 2400):
        y = np.tile(np.arange(steps) // lasts % 2, (3, 1))
        network = settings(data(RNG.normal(size=(3, steps, 2)), y[..., None]))["network"]
        assert network["readout_tau"] == readout_tau
        assert "tau" in network["evolve"]


@pytest.mark.parametrize(("series", "generations", "validate_every"), [(20, 700, 10), (60, 1400, 50), (300, 3500, 50)])
def test_more_stretches_of_a_class_earn_a_longer_run(series, generations, validate_every):
    found = settings(data(np.zeros((series, 1400, 1)), np.tile(np.arange(1400) // 14 % 3, (series, 1))))
    assert (found["generations"], found["validate_every"]) == (generations, validate_every)


@pytest.mark.parametrize(("given", "used"), [(None, 8), (5, 5)])
def test_a_batch_has_fewer_long_series_with_a_class_for_each_step(given, used):
    task = data(np.zeros((40, 1200, 1)), np.tile(np.arange(1200) // 50 % 3, (40, 1)), batch=given)
    net = ne.Policy(ne.Network(hidden=2, recurrence="none"), {"layer0.input": [[1, 1]], "readout.weight": np.eye(2, 3)})
    _, metrics = jax.eval_shape(task.fitness, net.net(backend="xla"), jax.random.key(0), task.data["train"])
    assert metrics["activity"].steps.shape == (used,)


def test_many_labels_lower_a_weight_decay_and_never_turn_one_on():
    task = ne.classification(train=(np.random.default_rng(0).normal(size=(1600, 2)), np.arange(1600) % 2))
    decays = {name: search(task, 8, strategy=name)[3] for name in ("pgpe", "snes", "sep_cma_es")}
    assert decays == {"pgpe": 0.005, "snes": 0, "sep_cma_es": 0}
