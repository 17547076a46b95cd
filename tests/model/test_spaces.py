"""Gymnasium's spaces as a policy reads and chooses them. Gymnasium itself is the judge."""

import dataclasses
import json

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import neuroevo as ne
from neuroevo.model.decoding import Decoding
from neuroevo.model.matching import decoding_on
from neuroevo.model.spaces import describe

BOX = spaces.Box(-1, 1, (2,))
MIXED = spaces.Dict(
    b=spaces.Discrete(3, start=-1),
    a=spaces.Tuple([spaces.Box(0.1, 0.7, (2, 1), np.float64), spaces.MultiBinary(2)]),
    c=spaces.MultiDiscrete([[2, 3]], start=[[4, -2]]),
    d=spaces.Box(np.float32([-np.inf, 5, -np.inf]), np.float32([np.inf, np.inf, -3])),
    e=spaces.Box(-2, 3, (1,), np.int64),
)


def decoding(observations=BOX, actions=BOX):
    return Decoding.for_spaces(describe(observations, "observation"), describe(actions, "action"))


ACT, FLATTEN = jax.jit(decoding(actions=MIXED).act), jax.jit(decoding(observations=MIXED).flatten)


@given(st.lists(st.floats(width=32), min_size=18, max_size=18))
def test_any_readout_gives_an_action_of_the_space(readout):
    assert MIXED.contains(jax.device_get(ACT(np.float32(readout))))


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(0.7, np.inf, (1,), np.float64),
        spaces.Box(-np.inf, -0.7, (1,), np.float64),
        spaces.Box(-np.inf, 0.1, (1, 1), np.float64),
        spaces.Box(1e-50, np.inf, (1,), np.float64),
        spaces.Box(0, 1e20, (1,), np.float64),
        spaces.Box(0.7, 0.9, (1,), np.float64),
        spaces.Box(0.1, 0.7, (1,), np.float16),
        spaces.Box(1, 2**31 - 1, (1,), np.int32),
        spaces.Box(-(2**24) - 3, 2**24 + 3, (1,), np.int64),
        spaces.Box(0, 2**40, (1,), np.int64),
    ],
    ids=str,
)
def test_an_action_stays_within_bounds_that_float32_cannot_hold(space):
    readouts = np.float32([-np.inf, -3e38, -200, -17, 0, 17, 200, 3e38, np.inf, np.nan])[:, None]
    for action in np.asarray(jax.jit(decoding(actions=space).act)(readouts)):
        assert space.contains(action) and space.contains(action.astype(np.float32).astype(space.dtype))


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(1.7e9, 1.7e9 + 1, (1,), np.float64),
        spaces.Box(1.7e9, np.inf, (1,), np.float64),
        spaces.Box(0.1, 0.1, (1,), np.float64),
        spaces.Box(2**40, 2**41, (1,), np.int64),
        spaces.Discrete(3, start=10**9),
    ],
    ids=str,
)
def test_actions_that_float32_cannot_name_are_refused(space):
    with pytest.raises(ne.UsageError, match="run from about 0"):
        describe(space, "action")


def test_each_part_of_the_readout_has_its_meaning():
    action = jax.device_get(ACT(np.float32([0, 99, 0, 1, 1, 0, 1, 0, 0, 0, 1, 0, 1, 0, -7, 0, 0, 99])))
    assert (action["b"], action["a"][1].tolist(), action["c"].tolist(), action["e"]) == (-1, [1, 0], [[5, -1]], 3)
    np.testing.assert_allclose(action["a"][0], [[0.4], [0.7]], rtol=1e-6)
    np.testing.assert_allclose(action["d"], [-7, 5 + np.log(2), -3 - np.log(2)], rtol=1e-6)


@given(st.integers(0, 2**31))
def test_an_observation_is_read_as_gymnasium_flattens_it(seed):
    ordered = spaces.Dict(sorted(MIXED.items()))
    ordered.seed(seed)
    observation = ordered.sample()
    np.testing.assert_allclose(FLATTEN(observation), gymnasium.spaces.flatten(ordered, observation), rtol=1e-6)


@pytest.mark.parametrize(
    ("space", "actions", "is_plain"),
    [
        (BOX, ne.Continuous(2, (-1, -1), (1, 1)), True),
        (spaces.Discrete(4), ne.Discrete(4), True),
        (spaces.MultiDiscrete([3, 2]), ne.Discrete((3, 2)), True),
        (spaces.Discrete(4, start=1), ne.Discrete(4), False),
        (spaces.MultiBinary(2), ne.Discrete((2, 2)), False),
        (MIXED, None, False),
    ],
)
def test_a_usual_space_needs_no_more_than_a_control_task_has(space, actions, is_plain):
    found = decoding(actions=space)
    assert (found.actions, found.action_space is None) == (actions, is_plain)
    assert actions is None or actions.outputs == describe(space, "action").outputs


def test_a_policy_keeps_the_origin_of_a_reading_that_float32_cannot_hold():
    box, actions = describe(spaces.Box(0, np.inf, (2,), np.float64), "observation"), spaces.Discrete(2)
    plain, own, other = (
        Decoding.for_spaces(box.counted_from(np.array([0.0, origin])), describe(actions, "action"))
        for origin in (0.0, 1.7e9, 1.8e9)
    )
    network = ne.Network(hidden=(1,), neuron="relu", recurrence="none", ticks=1, readout_tau=0)
    params = {"layer0.input": [[0.0], [1.0]], "readout.weight": [[0.0, 1.0]], "readout.bias": [0.5, 0.0]}
    policy = ne.Policy(network, params, decoding=own)
    assert [policy.step(policy.reset(), np.array([5, 1.7e9 + gap]))[1] for gap in (-1, 1)] == [0, 1]
    with pytest.raises(ne.UsageError, match="float64"):
        policy.step(policy.reset(), np.float32([5, 1.7e9]))
    assert (decoding_on(other, own).origin, decoding_on(own, plain).origin) == ((0, 1.7e9), None)


def test_choices_alone_are_spikes():
    assert decoding(spaces.Tuple([spaces.Discrete(3), spaces.MultiBinary(2)])).spikes
    assert not decoding(MIXED).spikes


def test_spaces_are_stored_as_strict_json():
    found = decoding(MIXED, MIXED)
    assert Decoding.from_json(json.loads(json.dumps(dataclasses.asdict(found), allow_nan=False))) == found


def test_an_observation_that_lacks_a_part_is_shown_the_whole():
    space = spaces.Dict(gear=spaces.Discrete(3), pair=spaces.Tuple([BOX, BOX]))
    with pytest.raises(ne.UsageError) as refusal:
        decoding(space).flatten({"gear": 1})
    assert "{'gear': number, 'pair': (array[2], array[2])}, but got {'gear': 1}" in str(refusal.value)
