"""The champion is chosen on validation alone, and tested on what nothing was chosen on."""

import math
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import neuroevo as ne
from neuroevo.engine.experiment import Options
from neuroevo.engine.scoring import Score
from neuroevo.runs import champion

SMALL = {"network": ne.Network(hidden=4, ticks=1), "backend": "xla", "quiet": True, "validate_every": 2}


def scored(value, loss):
    score = Score(value)
    score._margin, score.firing_rate, score.metrics = 0.05, 0.1, {"loss": np.array([loss])}
    return champion.Entry(None, 0, score, value)


@pytest.mark.parametrize(
    ("later", "replaces", "own_readout"),
    [((0.9, 2.0), True, True), ((0.82, 2.0), True, False), ((0.82, 0.5), True, True), ((0.8, 2.0), False, False)],
)
def test_where_readouts_are_fitted_the_loss_settles_a_near_tie(later, replaces, own_readout):
    experiment, first, later = (
        SimpleNamespace(task=SimpleNamespace(data={}), options=Options(fit_readout=True)),
        scored(0.8, 1.0),
        scored(*later),
    )
    assert (champion.choose(experiment, champion.choose(experiment, None, first), later).entry is later) == replaces
    assert (champion.better_readout(later, first) is later) == own_readout


@pytest.mark.parametrize(
    ("values", "expected"), [([0, 90, 99.9, 99.95, 100], 2), ([1000, 1001, 1002, 999], 2), ([5, 5, 4], 0)]
)
def test_tiny_gains_are_no_progress(values, expected):
    experiment, chosen = SimpleNamespace(task=SimpleNamespace(data=None), options=Options()), None
    for generation, value in enumerate(values):
        chosen = champion.choose(experiment, chosen, scored(value, 0)._replace(generation=generation))
    assert champion.last_progress(chosen) == expected


def winner(entries, data=None, **options):
    """The index of the champion among (validation score, its standard error, firing rate)."""
    experiment = SimpleNamespace(
        task=SimpleNamespace(data=data), options=Options(**{"strict_firing": "firing_target" in options} | options)
    )
    chosen = None
    for generation, (value, stderr, rate) in enumerate(entries):
        score = Score(value)
        score._margin, score.firing_rate = stderr, rate
        chosen = champion.choose(experiment, chosen, champion.enter(experiment, None, generation, score))
    return chosen.entry.generation


@pytest.mark.parametrize(
    ("entries", "settings", "expected"),
    [
        ([(1, 9, 0), (3, 9, 0), (2.9, 9, 0)], {}, 1),  # episodes get no margin
        ([(3, 0, 0), (3, 0, 0)], {}, 1),  # the later of equals
        ([(math.nan, 0, 0), (-5, 0, 0), (math.nan, 0, 0), (math.inf, 0, 0)], {}, 1),
        ([(0.9, 0.02, 0), (0.89, 0.02, 0)], {"data": {}}, 1),
        ([(0.9, 0.02, 0), (0.87, 0.02, 0)], {"data": {}}, 0),
        ([(0.9, 0.02, 0), (0.885, 0.02, 0), (0.87, 0.02, 0)], {"data": {}}, 1),  # margins do not add up
        ([(10, 0, 0.5), (9, 0, 0.1)], {"spike_cost": 5.0}, 1),  # 7.5 against 8.5
        ([(10, 0, 0.5), (9, 0, 0.1)], {"spike_cost": 2.0}, 0),  # 9 against 8.8
        ([(10, 0, 0.5), (9, 0, 0.1), (9.5, 0, 0.1), (9.2, 0, 0.1)], {"firing_target": 0.1}, 2),
        ([(1, 0, 0.1), (9, 0, 0.2), (8, 0, 0.2)], {"firing_target": 0.1}, 1),  # where the target cannot be met
        ([(5, 0, 0.1), (9, 0, 0.2), (4, 0, 0.1)], {"firing_target": 0.1}, 1),  # never for a worse one than it had
        ([(5, 0, 0.1), (9, 0, 0.2), (6, 0, 0.1)], {"firing_target": 0.1}, 2),
        ([(10, 0, 0.5), (9, 0, 0.1)], {}, 0),  # the default target has no say
    ],
)
def test_the_rule(entries, settings, expected):
    assert winner(entries, **settings) == expected


@pytest.mark.slow
def test_the_test_split_has_no_say(tmp_path):
    rng = np.random.default_rng(0)
    x, other = rng.normal(size=(2, 60, 2))
    runs = [
        ne.evolve(
            ne.classification(train=(x, x[:, 0] > 0), test=test, validation=0.3),
            strategy=ne.strategy(population=16),
            generations=8,
            out=tmp_path / str(i),
            **SMALL,
        )
        for i, test in enumerate([(other, other[:, 0] > 0), (9 * other + 1, other[:, 0] < 0)])
    ]
    np.testing.assert_equal(*((dict(run.policy.params), run.policy.shift, run.policy.scale) for run in runs))
    assert runs[0].policy.decoding == runs[1].policy.decoding
    assert runs[0].result["test_score"] != runs[1].result["test_score"]


def test_training_validation_and_test_have_different_keys(tmp_path):
    seen = []

    def fitness(net, key):
        jax.debug.callback(lambda words: seen.append(tuple(words.tolist())), jax.random.key_data(key))
        return 0.0

    def keys_since_last():
        jax.effects_barrier()
        found = set(seen)
        seen.clear()
        return found

    stages, task = [], ne.Task(fitness, inputs=1, outputs=1)
    options = {"generations": 4, "test_episodes": 128, "out": tmp_path, **SMALL}
    ne.evolve(task, strategy=ne.strategy(population=4), callback=lambda _: stages.append(keys_since_last()), **options)
    first, second, third, fourth = stages
    validation, test = second & fourth, keys_since_last()
    training = [first, second - validation, third, fourth - validation]
    assert (len(validation), len(test)) == (128, 128)
    assert list(map(len, training)) == [2, 1, 1, 1]  # one key for all candidates; a trial generation comes first
    assert len(validation.union(test, *training)) == 128 + 128 + 5
