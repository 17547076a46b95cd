"""Whole episodes in one kernel: returns that are known, and the choice of path. See test_contract.py too."""

import episode_cases as cases
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import neuroevo as ne
from neuroevo.model.net import build
from neuroevo.problems import environment, stepwise, whole

SMALL = ne.Network(hidden=(8,))


def net_for(task, network=SMALL, backend="events"):
    params = jax.tree.map(lambda x: x[0], cases.population(task, network))
    return jax.jit(lambda p: build(network, p, np.zeros(task.inputs), np.ones(task.inputs), backend=backend))(params)


@pytest.mark.slow
def test_a_generation_agrees_on_noise_that_only_xla_can_draw_and_on_a_key_in_the_state():
    def reset(key):
        x = jax.random.poisson(key, 3.0, (2,)).astype(jnp.float32)
        return (x, key), x

    def step(key, state, action):
        x, own = state
        own, fresh = jax.random.split(own)
        x = 0.8 * x + action + jax.random.poisson(key, 0.5) + jax.random.uniform(fresh)
        return (x, own), x, -jnp.abs(x).sum(), False

    task, found = ne.control(reset, step, actions=ne.Continuous(2), steps=12, episodes=2), {}
    assert task.why_stepwise(SMALL, "events") is None
    for backend in ("events", "xla"):
        init, generation = ne.evolution(task, SMALL, ne.strategy("open_es", population=8), backend=backend)
        _, found[backend] = generation(jax.random.key(1), init(jax.random.key(0)))
    assert found["xla"]["fitness_std"] > 0
    for name in ("fitness_mean", "fitness_max", "firing_rate"):
        np.testing.assert_allclose(found["events"][name], found["xla"][name], 1e-2)


def countdown(steps, noisy=True):
    """Episodes of 1 to 60 steps, whatever the net does. Each reward is the step's own random number."""

    def reset(key):
        left = jax.random.randint(key, (), 1, 61)
        return left, left

    def step(key, left, action):
        return left - 1, left, jax.random.uniform(key) if noisy else 0.5, left == 1

    return reset, step, ne.Continuous(1), steps


def test_a_high_limit_costs_nothing_and_noise_carries_on_across_windows(monkeypatch):
    monkeypatch.setattr(whole, "NOISE_AT_ONCE", 32)  # windows of at most that many steps
    keys = jax.random.split(jax.random.key(0), 37)

    @jax.jit
    @jax.vmap
    def truth(key):
        reset_key, _, step_key = jax.random.split(key, 3)
        rewards = jax.vmap(lambda t: jax.random.uniform(jax.random.fold_in(step_key, t)))(jnp.arange(60))
        return jax.random.randint(reset_key, (), 1, 61), jnp.cumsum(rewards)

    lengths, sums = jax.device_get(truth(keys))
    for steps in (10**9, 41):
        reset, step, actions, _ = countdown(steps)
        task = ne.control(reset, step, actions=actions, steps=steps)
        compiled = jax.jit(jax.vmap(task.score, (None, 0))).lower(net := net_for(task), keys).compile()
        assert compiled.memory_analysis().temp_size_in_bytes < 2**20
        returns, metrics = compiled(net, keys)
        np.testing.assert_array_equal(metrics["episode_length"], np.minimum(lengths, steps))
        np.testing.assert_allclose(returns, sums[np.arange(37), np.minimum(lengths, steps) - 1], 1e-5)


def test_asking_seldom_whether_all_have_ended_changes_nothing():
    reset, step, actions, steps = countdown(41, noisy=False)
    env = environment.checked(reset, step, actions, steps)
    net, keys = net_for(ne.control(reset, step, actions=actions), backend="xla"), jax.random.split(jax.random.key(0), 9)
    returns, _ = jax.jit(jax.vmap(lambda key: stepwise.run(env, net, key, stride=16)))(keys)
    lengths = jax.jit(jax.vmap(lambda key: reset(environment.episode_keys(key)[0])[0]))(keys)
    assert lengths.max() > steps > lengths.min()
    np.testing.assert_array_equal(returns, np.minimum(lengths, steps) / 2)


@pytest.mark.exact
@pytest.mark.parametrize("backend", ["events", pytest.param("xla", marks=pytest.mark.slow)])
def test_a_long_episode_is_summed_rightly_and_a_short_one_plainly(backend):
    def step(key, left, action):
        return left - 1, 0.0, 0.1, left == 1, {"thirds": 1 / 3, "endless": jnp.inf}

    lengths, network = np.int32([3000, 10**6]), ne.Network(hidden=(1,), ticks=1)
    task = ne.control(lambda key: (jax.random.choice(key, lengths), 0.0), step, actions=ne.Discrete(2), steps=10**9)
    keys = jax.random.split(jax.random.key(1), 4)
    returns, metrics = jax.jit(jax.vmap(task.score, (None, 0)))(net_for(task, network, backend), keys)
    is_long = np.asarray(metrics["episode_length"] == 10**6)
    assert is_long.any() and not is_long.all()
    np.testing.assert_allclose(returns[is_long], 100_000, 3e-7)
    np.testing.assert_allclose(metrics["thirds"][is_long], 10**6 / 3, 3e-7)
    np.testing.assert_array_equal(returns[~is_long], np.cumsum(np.full(3000, 0.1, np.float32))[-1])
    assert np.isposinf(metrics["endless"]).all()


@pytest.mark.slow
def test_a_nan_that_comes_with_done_or_after_it_leaves_the_gradient_as_it_is():
    def gradient(floor):
        def step(key, height, action):
            height = height - 0.3 + 0.05 * action[0]
            speed = jnp.sqrt(
                jnp.maximum(height, floor) if floor else height
            )  # NaN below the ground, and so is its slope
            return height + 0 * speed, speed, height * action[0], height < 0

        task = ne.control(lambda key: (jnp.float32(1),) * 2, step, actions=ne.Continuous(1), steps=8, episodes=1)
        network = ne.Network(hidden=(4,), neuron="li")

        def fitness(params):
            return task.fitness(build(network, params, np.zeros(1), np.ones(1), backend="xla"), jax.random.key(0))[0]

        return jax.jit(jax.grad(fitness))(jax.tree.map(lambda x: x[0], cases.population(task, network)))

    got, expected = gradient(None), gradient(1e-6)
    assert np.abs(expected["layer0.input"]).min() > 0
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-5, equal_nan=False), got, expected)


def test_an_episode_needs_no_loop_of_xla():
    task = ne.task("swingup")
    for function in (task.fitness, task.score):
        text = jax.jit(function).lower(net_for(task), jax.random.key(0)).as_text()
        assert text.count("custom_call @neuroevo_events") == 2  # its start, and all of its steps
        assert "while" not in text


def test_any_other_step_runs_step_by_step_and_says_why():
    def step(key, x, action):
        reward = jnp.linalg.eigvalsh(jnp.diag(x))[-1]
        return x, x, reward, False

    task = ne.control(lambda key: (jnp.array([1.0, 3.0]),) * 2, step, actions=ne.Continuous(1), steps=5)
    line = step.__code__.co_firstlineno + 1
    assert task.why_stepwise(SMALL, "events") == f"step uses `eigh` (test_episodes.py:{line})"
    wide = ne.control(lambda key: (jnp.ones(65),) * 2, lambda key, x, _: (x, x, 0, False), actions=ne.Discrete(2))
    assert "65 inputs" in wide.why_stepwise(SMALL, "events")
    assert "xla" in ne.task("cartpole").why_stepwise(SMALL, "xla")
    assert jax.jit(task.score)(net_for(task), jax.random.key(0))[0] == 15


@pytest.mark.slow
def test_gradients_are_those_of_the_reference():
    task = ne.task("swingup", steps=10)
    params = jax.tree.map(lambda x: x[0], cases.population(task, SMALL))

    def gradient(backend):
        def fitness(params):
            return task.fitness(build(SMALL, params, np.zeros(5), np.ones(5), backend=backend), jax.random.key(0))[0]

        return jax.jit(jax.grad(fitness))(params)["layer0.input"]

    expected = gradient("xla")
    assert np.abs(expected).max() > 0
    np.testing.assert_allclose(gradient("events"), expected, 1e-3, 1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_task_keeps_its_precision_with_64_bit_numbers(dtype):
    def step(key, x, action):
        return x + dtype(2**-30), x, (x - 1) * 2**30 + 1, False

    with jax.enable_x64(True):
        task = ne.control(lambda key: (jnp.ones((), dtype),) * 2, step, actions=ne.Discrete(2), steps=4)
        reason = task.why_stepwise(SMALL, "events")
        assert reason is None if dtype is np.float32 else "float64" in reason
        assert jax.jit(task.fitness)(net_for(task), jax.random.key(0))[0] == (4 if dtype is np.float32 else 10)
