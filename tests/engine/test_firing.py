"""The firing target."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from run_helpers import TINY
from scipy.stats import norm

import neuroevo as ne
from neuroevo.engine import firing
from neuroevo.engine.resolution import resolve
from neuroevo.engine.summary import summarise


def penalty(fitness, rates, target):
    return firing.penalty(rates, target, *summarise(fitness, rates))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("missing", [0, 0.3, 0.9, 1])
def test_a_summary_skips_nans_as_numpy_does(missing):
    rng = np.random.default_rng(0)
    columns = np.where(rng.random((2, 13)) < missing, np.nan, rng.normal(5, 3, (2, 13))).astype(np.float32)
    for found, x in zip(jax.jit(summarise)(*columns), columns, strict=True):
        expected = [(~np.isnan(x)).sum(), np.nanmean(x), np.nanstd(x), *np.nanquantile(x, [0, 0.25, 0.5, 0.75, 1])]
        np.testing.assert_allclose(found, expected, rtol=1e-5)


@pytest.mark.parametrize("scale", [1e-6, 1.0, 1e6])
def test_the_penalty_follows_the_rewards_scale_and_spares_those_under_the_target(scale):
    # Both are evenly spaced, so each step of rate over the target costs as many steps of fitness as the pressure is.
    fitness, rates = scale * jnp.array([0.0, 1, 2, 3, 4, jnp.nan]), jnp.array([0.06, 0.08, 0.1, 0.12, 0.14, jnp.nan])
    for target, expected in ((0.12, [0, 0, 0, 0, 0.7]), (0.1, [0, 0, 0, 0.7, 1.4]), (0.08, [0, 0, 2.5, 5, 7.5])):
        np.testing.assert_allclose(penalty(fitness, rates, target)[:5] / scale, expected, atol=1e-4)


def test_a_population_that_ties_is_still_steered():
    fitness = jnp.full(3, 500.0)
    assert (np.diff(fitness - penalty(fitness, jnp.array([0.2, 0.21, 0.22]), 0.1)) < 0).all()


@pytest.mark.parametrize("slope", [0.05, 0.15, 0.6])
def test_the_start_is_near_the_target_and_never_raised(slope):
    def rates(shifts):
        return norm.cdf(norm.ppf([0.4, 0.01, 0.5]) + slope * shifts)

    network = ne.Network(hidden=(4, 4, 4), neuron=("lif", "lif", "relu"))
    busy, quiet, graded = rates(firing.starting_shifts(rates, network, 0.05))
    assert 0.03 <= busy <= 0.055 and (quiet, graded) == pytest.approx((0.01, 0.5))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*nearly every neuron fires")
def test_a_run_that_is_paid_for_spikes_stays_under_its_target(tmp_path):
    def fitness(net, key):
        output = net(ne.normal(key, (200, 3)))
        return 1e4 * output.counts[0].sum(), {"activity": output.activity}

    def rates(target):
        options = {"generations": 60, "validation_episodes": 8, "test_episodes": 8, "quiet": True, "backend": "xla"}
        task, network = ne.Task(fitness, inputs=3, outputs=1), ne.Network(hidden=16, gain=3.0)
        run = ne.evolve(task, network, firing_target=target, out=tmp_path / str(target), **options)
        return run.history[0]["firing_rate"], np.mean([line["firing_rate"] for line in run.history[-20:]])

    (first, last), (_, unsteered) = rates(0.05), rates(1.0)
    assert 0.025 < first < 0.07 and 0.025 < last < 0.055 and unsteered > 0.5


@pytest.mark.slow
def test_without_spikes_or_activity_there_is_no_target(tmp_path):
    tiny = ne.task(TINY)
    mute = dataclasses.replace(tiny, fitness=lambda net, key: tiny.fitness(net, key)[0])
    for name, task, network in (("relu", tiny, ne.Network(neuron="relu")), ("mute", mute, None)):
        runs = [
            ne.evolve(task, network, generations=2, firing_target=target, out=tmp_path / f"{name}{target}", quiet=True)
            for target in (0.01, None)
        ]
        assert runs[0].config["firing_target"] == "none"
        assert runs[0].history[-1]["fitness_mean"] == runs[1].history[-1]["fitness_mean"]


def test_the_default_target_on_spikes_falls_with_the_widest_layer_and_yields_to_any_other():
    def target(hidden, tuned=None, kind=bool, **given):
        task = ne.classification(train=((np.arange(120).reshape(20, 3, 2) % 7).astype(kind), np.arange(20) % 2))
        task = dataclasses.replace(task, defaults=tuned)
        return resolve({"task": task, "network": {"hidden": hidden}, "backend": "xla", **given}).options.firing_target

    assert [target(hidden) for hidden in ((8,), (64,), (80,), (16, 128), (512,))] == [0.1, 0.1, 0.08, 0.05, 0.05]
    assert target((128,), kind=float) == 0.2  # a wide layer whose readout is fitted
    assert target((128,), kind=float, fit_readout=False) == 0.1
    assert target((128,), firing_target=0.2) == 0.2
    assert target((128,), firing_target=None) is None
    assert [target((8,), strategy=name) for name in ("low_rank_es", "gradient", "snes")] == [0.1, 0.1, None]
    assert target((8,), strategy="snes", firing_target=0.2) == 0.2
    assert target((128,), {"firing_target": 0.15}) == 0.15


def test_a_gentle_target_gives_way_while_a_reward_is_rare():
    rates = jnp.linspace(0.05, 0.3, 8)

    def gentle(fitness):
        return firing.penalty(rates, 0.1, *summarise(jnp.array(fitness), rates), strict=False)

    assert not gentle([-200.0] * 7 + [-150.0]).any()
    assert gentle([500.0] * 7 + [150.0])[-1] > 0


@pytest.mark.slow
def test_a_run_says_so_if_its_champion_misses_a_strict_target(tmp_path):
    start = ne.Policy(
        ne.Network(hidden=2, recurrence="none"),
        {"layer0.input": np.zeros((3, 2)), "layer0.bias": 0.6, "readout.weight": np.ones((2, 1))},
    )

    def fitness(net, key):
        output = net(ne.normal(key, (20, 3)))
        return output.readout.sum(), {"activity": output.activity}

    task = ne.Task(fitness, inputs=3, outputs=1)
    with pytest.warns(UserWarning, match="over the target of 0.01"):
        ne.evolve(task, init=start, firing_target=0.01, generations=1, out=tmp_path / "run", quiet=True)
