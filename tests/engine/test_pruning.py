"""Pruning: which synapses go, and what a run that prunes ends with."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import neuroevo as ne
from neuroevo.engine.pruning import cuts_from
from neuroevo.model import synapses
from neuroevo.model.synapses import Limits

WEIGHTS = ("layer0.input", "layer0.recurrent", "readout.weight")
SMALL = ne.Network(hidden=(6,))  # 24 + 36 + 12 synapses on cartpole
QUICK = {"quiet": True, "validate_every": 2, "test_episodes": 8, "firing_target": None}


def nonzero(policy):
    return sum(np.count_nonzero(policy.params[name]) for name in WEIGHTS)


def cartpole():
    return ne.task("cartpole", steps=30, episodes=1)


def test_importance_follows_paths_and_activity_and_not_size_alone():
    params = {"layer0.input": [[1, 9, 9], [2, 9, 9]], "readout.weight": [[1], [0], [9]]}
    found = synapses.listed(ne.Policy(ne.Network(hidden=(3,), recurrence="none"), params))
    power = np.array([1, 1, 0.1, 0.1, 0])  # neuron 1 is a dead end, and neuron 2 is silent
    everything = np.ones(9, bool)
    np.testing.assert_allclose(
        synapses.importance(found, everything, power), [0.2, 0, 0, 0.8, 0, 0, 1, 0, 0], atol=1e-9
    )
    left = found.unflatten(synapses.cut(found, everything, power, Limits(2, 9, 9)))
    assert np.argwhere(left["layer0.input"]).tolist() == [[1, 0]]
    assert np.argwhere(left["readout.weight"]).tolist() == [[0, 0]]


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(0, 99), st.integers(3, 60), st.integers(1, 9), st.integers(1, 9))
def test_a_cut_keeps_every_limit_and_revives_nothing(seed, total, fan_in, fan_out):
    rng = np.random.default_rng(seed)
    shapes = {"layer0.input": (3, 4), "layer0.recurrent": (4,), "layer1.input": (4, 5), "layer1.recurrent": (5, 5)}
    params = {name: rng.normal(size=shape) for name, shape in (shapes | {"readout.weight": (5, 2)}).items()}
    found = synapses.listed(ne.Policy(ne.Network(hidden=(4, 5), recurrence=("self", "full")), params))
    before = rng.random(len(found.weight)) < 0.9
    after = synapses.cut(found, before, rng.random(12), Limits(total, fan_in, fan_out))
    assert 0 < after.sum() <= total and not (after & ~before).any()
    first, own, onward, loop, readout = found.unflatten(after).values()
    assert max(*first.sum(0) + own, *onward.sum(0) + loop.sum(0), *readout.sum(0)) <= fan_in
    assert max(*first.sum(1), *own + onward.sum(1), *loop.sum(1) + readout.sum(1)) <= fan_out


@pytest.mark.parametrize("last", [1, 2, 7, 600])
def test_cuts_count_down_to_the_last(last):
    cuts = cuts_from(1, last)
    assert cuts == sorted(set(cuts)) and (cuts[0], cuts[-1]) == (-(-last // 4), last) and len(cuts) <= 30
    assert cuts_from(last, last) == [last] and cuts_from(last + 1, last) == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prune": 0.99}, "leaves 0 of 72"),
        ({"prune": 90}, "prune must be"),
        ({"fan_in": 0}, "fan_in must be"),
        ({"prune": 0.5, "prune_until": 9, "generations": 8}, "pruning ends in generation 9"),
    ],
)
def test_refusals(options, message, tmp_path):
    with pytest.raises(ne.UsageError, match=message):
        ne.evolve(cartpole(), SMALL, out=tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_low_rank_run_is_pruned_gradually_and_resumes_exactly(tmp_path):
    def run(name, **more):
        strategy = ne.strategy("low_rank_es", population=8, horizon=10)
        options = {"generations": 10, "prune": 0.75, "fan_in": 4} | more
        return ne.evolve(cartpole(), SMALL, strategy, out=tmp_path / name, **QUICK, **options)

    whole = run("whole")
    counts = [line["synapses"] for line in whole.history]
    assert counts[0] == 72 and counts[5:] == [18] * 5 and len(set(counts)) == 6
    assert nonzero(whole.policy) == 18 and whole.result["champion_generation"] >= 6
    first, loop, readout = (whole.policy.params[name] != 0 for name in WEIGHTS)
    assert max(*first.sum(0) + loop.sum(0), *readout.sum(0)) <= 4

    with pytest.warns(UserWarning, match="not yet as sparse"):
        run("halves", callback=lambda report: report.generation == 3)
    resumed = ne.resume(tmp_path / "halves", quiet=True)
    for name, values in whole.policy.params.items():
        np.testing.assert_array_equal(resumed.policy.params[name], values)

    early = run("early", target=0.0)
    assert early.result["generations"] == 6 and nonzero(early.policy) == 18


@pytest.mark.slow
def test_the_zeros_of_a_start_stay_and_a_share_counts_from_the_density(tmp_path):
    rng = np.random.default_rng(0)
    params = {name: rng.normal(size=shape) for name, shape in zip(WEIGHTS, [(4, 6), (6, 6), (6, 2)], strict=True)}
    params["readout.weight"][:2] = 0
    start = ne.Policy(ne.Network(hidden=(6,), density=0.5), params)  # 12 + 18 + 12
    strategy = ne.strategy("ga", population=8)
    run = ne.evolve(cartpole(), None, strategy, init=start, prune=0.5, generations=8, out=tmp_path, **QUICK)
    assert run.history[0]["synapses"] == 38 and nonzero(run.policy) == 21
    assert not run.policy.params["readout.weight"][:2].any()
