"""A policy means the same in evaluation, in `step`, and after saving and loading."""

import copy
import dataclasses
import functools
import pickle
from collections import OrderedDict
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import neuroevo as ne
from neuroevo.formats import files
from neuroevo.model import matching
from neuroevo.model.decoding import Decoding
from neuroevo.model.parameters import Role, table

NETWORK = ne.Network(hidden=3)
BOUNDED = ne.Continuous(2, (0.6, -3), (0.8, 5))


class Sight(NamedTuple):
    speed: float
    angle: tuple[float, float]


def wander(actions, holder=dict):
    """Three steps, whose reward is the sum of the action."""

    def reset(key):
        x = jax.random.normal(key, (3,), jnp.float32)
        return x, holder(speed=x[0], angle=x[1:])

    return ne.control(reset, lambda key, x, action: (*reset(key), action.sum(), False), actions=actions, steps=3)


wander = functools.cache(wander)


def random_policy(task, seed=0, network=NETWORK):
    rng, rows = np.random.default_rng(seed), table(network, task.inputs, task.outputs)
    params = {name: rng.normal(0.3, 1, row.shape) for name, row in rows.items() if row.role in (Role.WEIGHT, Role.BIAS)}
    shift, scale = rng.normal(0, 0.3, task.inputs), rng.uniform(1, 2, task.inputs)
    return ne.Policy(network, params, shift=shift, scale=scale, decoding=task.decoding)


def act(policy, observations):
    state, actions = policy.reset(), []
    for t in range(3):
        state, action = policy.step(state, jax.tree.map(lambda x, t=t: x[t], observations))
        actions.append(np.asarray(action))
    return np.array(actions)


@pytest.mark.parametrize(
    "network, own, other",
    [
        (NETWORK, (BOUNDED, dict), (ne.Continuous(2), Sight)),
        pytest.param(
            ne.Network(hidden=(3, 2), encoder="delta"), (ne.Discrete((3, 2)), Sight), None, marks=pytest.mark.slow
        ),
        pytest.param(
            ne.Network(hidden=3, encoder="latency"),
            (ne.Discrete(3), OrderedDict),
            (ne.Discrete(3), dict),
            marks=pytest.mark.slow,
        ),
        pytest.param(
            ne.Network(hidden=4, neuron="alif", precision="bfloat16"), (BOUNDED, Sight), None, marks=pytest.mark.slow
        ),
    ],
)
@settings(max_examples=10)
@given(seed=st.integers(0, 2**31 - 1))
def test_the_same_actions_in_evaluation_in_step_and_from_a_file(tmp_path_factory, network, own, other, seed):
    policy, path = random_policy(wander(*own), seed, network), tmp_path_factory.getbasetemp() / "any.npz"
    ne.save_policy(policy, path)
    episode = ne.rollout(policy, wander(*(other or own)), seed)
    np.testing.assert_allclose(act(policy, episode.observations), episode.actions, atol=1e-5)
    np.testing.assert_array_equal(act(ne.load_policy(path), episode.observations), act(policy, episode.observations))


def constant(task, readout, **decoding):
    params = {"layer0.input": np.zeros((3, 3)), "layer0.recurrent": 0, "readout.weight": np.zeros((3, task.outputs))}
    return ne.Policy(NETWORK, params | {"readout.offset": readout}, **decoding)


def test_a_policy_without_a_decoding_is_scored_by_what_it_gives():
    task = wander(BOUNDED, dict)
    bare = constant(task, [7, 1])
    with pytest.warns(UserWarning, match="decoding=task.decoding"):
        assert ne.evaluate(bare, task, episodes=2, backend="xla") == 3 * 8


def test_a_changed_policy_keeps_its_meaning():
    observation = {"speed": 0.0, "angle": np.zeros(2)}
    policy = constant(wander(BOUNDED, dict), [0, 0], decoding=wander(BOUNDED, dict).decoding)
    np.testing.assert_allclose(policy.step(policy.reset(), observation)[1], [0.7, 1])
    changed = dataclasses.replace(policy, params=policy.params | {"readout.offset": 99.0})
    np.testing.assert_allclose(changed.step(changed.reset(), observation)[1], [0.8, 5], rtol=1e-6)
    policy.params["readout.offset"][1] = -99
    np.testing.assert_allclose(policy.step(policy.reset(), observation)[1], [0.7, -3])
    with pytest.raises(ne.UsageError, match=r"Did you mean 'layer0\.bias'"):
        policy.net({"layer0.bais": 0.0})


@pytest.mark.parametrize(
    "other, message",
    [
        ((ne.Discrete(2), dict), "gives 2 continuous actions, but the task needs a choice among 2"),
        ((BOUNDED, lambda speed, angle: {"pace": speed, "angle": angle}), r"got \(angle\[2\], pace\[\]\)"),
    ],
)
def test_a_task_of_another_kind_is_refused(other, message):
    with pytest.raises(ne.UsageError, match=message):
        ne.evaluate(random_policy(wander(BOUNDED, dict)), wander(*other))


@pytest.mark.parametrize("encoder", ["current", "delta"])
def test_a_starting_policy_finds_its_inputs_by_name(encoder):
    policy = random_policy(wander(BOUNDED, dict), network=ne.Network(hidden=3, encoder=encoder, max_delay=2))
    delays = np.arange(len(policy.params["layer0.input_delay"])) % 3
    policy = dataclasses.replace(policy, params=policy.params | {"layer0.input_delay": delays})
    other = wander(BOUNDED, Sight).decoding  # speed comes first here, and last in a dict
    start = dataclasses.replace(matching.translated(policy, other), decoding=other)
    observations = {"speed": np.float32([3, -2, 4]), "angle": np.float32([[1, -3], [5, 2], [0, 4]])}
    expected = act(policy, observations)
    assert np.ptp(expected, axis=0).all()
    np.testing.assert_allclose(act(start, observations), expected, atol=1e-5)


def test_a_starting_policy_with_other_names_is_refused():
    renamed = wander(BOUNDED, lambda speed, angle: {"pace": speed, "angle": angle})
    with pytest.raises(ne.UsageError, match=r"observes \(angle\[2\], pace.*by position"):
        matching.translated(random_policy(wander(BOUNDED, dict)), renamed.decoding)


def own_step(params, state, current, dt):
    return {"v": state["v"] + current}, jnp.tanh(state["v"])


@pytest.mark.parametrize("neuron", ["alif", ne.Neuron(own_step, state={"v": 0.0})])
def test_a_policy_that_has_run_can_be_pickled_and_copied(neuron):
    policy = random_policy(wander(BOUNDED, dict), network=ne.Network(hidden=3, neuron=neuron))
    observations = {"speed": np.float32([3, -2, 4]), "angle": np.ones((3, 2), "f")}
    expected = act(policy, observations)
    for again in (pickle.loads(pickle.dumps(policy)), copy.deepcopy(policy)):
        np.testing.assert_array_equal(act(again, observations), expected)
        again.params["readout.offset"][:] = 9
    np.testing.assert_array_equal(act(policy, observations), expected)


GRID = np.arange(6.0).reshape(2, 3)
NESTED = Decoding.for_control(BOUNDED, OrderedDict(view=GRID, body=Sight(0.0, np.zeros(2))))


@pytest.mark.parametrize(
    "observation",
    [
        {"body": {"angle": np.array([7, 8]), "speed": 6}, "view": GRID},
        OrderedDict(body=Sight(np.array([6.0]), (7.0, 8.0)), view=GRID.tolist()),
        (GRID, 6.0, np.array([7.0, 8])),
        np.arange(9),
        list(range(9)),
    ],
)
def test_an_observation_is_matched_by_name(observation):
    assert jax.jit(NESTED.flatten)(observation).tolist() == list(range(9))


@pytest.mark.parametrize(
    "observation",
    [
        {"body": {"angel": np.zeros(2), "speed": 0}, "view": GRID},
        {"body": {"angle": 0, "speed": np.zeros(2)}, "view": GRID},
        {"body": Sight(0, (0, 0)), "view": GRID.T},
        {"body": Sight(0, (0, 0)), "view": GRID, "more": 0},
        {"angle": np.zeros(2), "speed": 0, "view": GRID},
        {"view": GRID},
        np.zeros((3, 3)),
        np.zeros((2, 9)),
    ],
)
def test_other_names_and_shapes_are_refused(observation):
    with pytest.raises(ne.UsageError, match=r"as \(view\[2, 3\], body.speed\[\], body.angle\[2\]\), but got"):
        jax.eval_shape(NESTED.flatten, observation)


def test_a_policy_from_before_names_were_stored_reads_by_position(tmp_path):
    policy = random_policy(wander(BOUNDED, dict), network=ne.Network(hidden=3, encoder="rate"))
    ne.save_policy(dataclasses.replace(policy, shift=0.0, scale=3.0), tmp_path / "policy.npz")
    meta, arrays = files.read_archive(tmp_path / "policy.npz", "policy")
    meta |= {"format": 1, "decoding": {"actions": meta["decoding"]["actions"]}}
    (tmp_path / "policy.npz").write_bytes(files.archive("policy", meta, arrays))
    old = ne.load_policy(tmp_path)
    assert old.decoding.flatten(np.array([True, False])).dtype == np.float32  # as its encoder took booleans
    assert jax.jit(old.decoding.flatten)(OrderedDict(z=1, a=(2, 3))).tolist() == [1, 2, 3]


def test_continuous_actions_are_finite_and_inside_their_bounds():
    rng = np.random.default_rng(0)
    drawn = np.sort(rng.normal(size=(200, 2)) * 10.0 ** rng.integers(-30, 38, (200, 1)))
    chosen = [(0.6, 0.8), (-3e38, 3e38), (-1e308, 1e308), (1e38, 1e39), (1e-50, 1), (-1, -1e-50), (2, 2), (-0.0, 0.1)]
    low, high = np.concatenate([drawn, chosen]).T
    readout = np.float32([np.nan, np.inf, -np.inf, 0, 1e30, -1e30, 9, -9, 0.5])[:, None] * np.ones(len(low), "f")
    actions = np.asarray(jax.jit(Decoding(actions=ne.Continuous(len(low), low, high)).act)(readout), float)
    assert np.isfinite(actions).all() and (low <= actions).all() and (actions <= high).all()
    np.testing.assert_allclose(actions[:4, 200], [0.7, 0.8, 0.6, 0.7], rtol=1e-6)
    np.testing.assert_allclose(actions[-1, 201], 3e38 * np.tanh(0.5), rtol=1e-6)


def test_several_choices_in_one_step():
    decoding = Decoding(actions=ne.Discrete([3, 2]))
    assert jax.jit(decoding.act)(np.float32([[0, 1, 2, 9, 3], [5, 4, 3, 0, 1]])).tolist() == [[2, 0], [0, 1]]
    assert (decoding.actions.outputs, decoding.actions) == (5, ne.Discrete(np.array([3, 2])))
    for count in ((), (3, 0), (2, 1.5), [[2, 2]]):
        with pytest.raises(ne.UsageError, match="count of Discrete"):
            ne.Discrete(count)


def relay(encoder, channels=1):
    """Its readout is what reaches its first channel in a step's last tick."""
    network = ne.Network(hidden=1, neuron="relu", recurrence="none", ticks=4, encoder=encoder, readout_tau=0.0)
    rows = table(network, channels, 1)["layer0.input"].shape[0]
    return ne.Policy(network, {"layer0.input": np.eye(rows, 1), "readout.weight": [[1.0]]})


@pytest.mark.parametrize("encoder, true", [("rate", [1, 1, 1, 1]), ("latency", [1, 0, 0, 0])])
def test_encoders_are_silent_for_false(encoder, true):
    output = jax.jit(lambda x: relay(encoder).net(backend="xla")(x, record=True))(np.array([[False], [True], [False]]))
    assert output.spikes[0].reshape(3, 4).tolist() == [[0] * 4, true, [0] * 4]
    assert output.activity.input_events == sum(true)


def feeding(x, **more):
    task = ne.Task(lambda net, key: (0.0, {"activity": net(x, length=5).activity}), inputs=x.shape[1], outputs=1)
    return dataclasses.replace(task, **more)


@pytest.mark.parametrize(
    "encoder, x, operations",
    [
        pytest.param("delta", np.zeros((6, 1)), 0, marks=pytest.mark.slow),
        ("delta", np.arange(6.0)[:, None] / 2, 2 * 8 / 5),  # 8 spikes up, and each is relayed to the readout
        pytest.param("current", np.array([[False, True]] * 6), 0, marks=pytest.mark.slow),  # no weight meets a spike
    ],
)
def test_input_operations_are_counted(encoder, x, operations):
    score = ne.evaluate(relay(encoder, x.shape[1]), feeding(x), episodes=1, backend="xla")
    assert score.synaptic_operations == pytest.approx(operations)


def test_a_score_without_activity_takes_the_firing_rate_of_the_fitness():
    task = feeding(np.float32([[1], [0], [1], [0], [0]]), score=lambda net, key: 3.0)
    score = ne.evaluate(relay("current"), task, episodes=1, backend="xla")
    assert (score, score.firing_rate) == (3, 0.4)


@pytest.mark.slow
def test_the_fitness_may_suit_the_training_split_alone():
    def fitness(net, key, data):
        return 0.0, {"activity": net(data["x"]).activity}

    data = {"train": {"x": np.float32([[1], [0]])}, "validation": np.ones(3), "test": np.ones(3)}
    task = ne.Task(fitness, inputs=1, outputs=1, data=data, score=lambda net, key, data: data)
    assert ne.evaluate(relay("current"), task, backend="xla").firing_rate == 0.5
