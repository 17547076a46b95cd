"""The generation step and the task constructors, through the public interface."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import neuroevo as ne
from neuroevo.base import plugins
from neuroevo.bench import workloads
from neuroevo.engine.evolution import Evolution
from neuroevo.engine.own_loop import OwnLoop

SMALL = ne.Network(hidden=12)
KEY = jax.random.key(0)


def evolve(evolution, generations, seed=0):
    init, step = evolution
    state, history = init(jax.random.key(seed)), []
    for generation in range(generations):
        state, info = step(jax.random.fold_in(jax.random.key(seed), generation), state)
        history.append({name: value.item() for name, value in info.items()})
    return state, history


def follow(scale=1.0, offset=0.0, channels=1, steps=6):
    """Reward is minus the distance from the action to half the sign of the first channel. The optimum is 0."""

    def reset(key):
        x = jax.random.normal(key, (channels,))
        return x, {"x": x * scale + offset}

    def step(key, x, action):
        return x, {"x": x * scale + offset}, -jnp.abs(action[0] - jnp.sign(x[0]) / 2), False

    return ne.control(reset, step, actions=ne.Continuous(1), steps=steps, episodes=16)


@pytest.mark.parametrize("strategy", ["open_es", "low_rank_es", "pgpe"])
def test_fitness_rises_towards_a_known_optimum_repeatably_with_one_compilation(strategy):
    task = follow()
    evolution = ne.evolution(task, SMALL, ne.strategy(strategy, population=30))
    state, history = evolve(evolution, 120)
    assert history[0]["fitness_mean"] < -2.5
    assert ne.evaluate(evolution.policy(state), task, episodes=128) > -1.6
    assert evolve(evolution, 5)[1] == history[:5] != evolve(evolution, 5, seed=1)[1]
    assert evolution._advance._cache_size() == 1


@pytest.mark.slow
@pytest.mark.parametrize("scale, offset, channels", [(1e-6, 0, 1), (1e4, 1e8, 300), (0, 5, 2)])
def test_a_fresh_network_fires_whatever_its_inputs(scale, offset, channels):
    network = ne.Network(hidden=(64, 32))
    _, (first,) = evolve(ne.evolution(follow(scale, offset, channels, 20), network, ne.strategy(population=2)), 1)
    assert 0.01 < first["layer0/firing_rate"] < 0.4
    assert 0.01 < first["layer1/firing_rate"] < 0.4


def test_relu_with_self_recurrence_stays_finite_on_long_sequences():
    network = ne.Network(hidden=16, neuron="relu", recurrence="self")
    _, (first,) = evolve(ne.evolution(ne.task("recall", batch=2), network, ne.strategy(population=8)), 1)
    assert first["non_finite"] == 0


def test_fitness_depends_on_neither_chunks_nor_devices():
    def first(**options):
        search = ne.strategy("open_es", population=14)
        return evolve(OwnLoop(Evolution(follow(), SMALL, search, backend="events", **options)), 1)[1][0]

    assert first(devices=jax.devices()[:1], chunk=3) == pytest.approx(first(devices=jax.devices()), rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["open_es", "low_rank_es"])
def test_a_generation_on_packed_spikes_is_alike_on_every_back_end(strategy):
    shape = workloads.Workload(population=4, batch=8, steps=12, ticks=1, inputs=21, hidden=17, outputs=3)
    task = workloads.task(shape)
    assert task.data["train"].x.shape == (512, 12, 3)
    results = {}
    for backend in ("xla", "events", "pallas"):
        evolution = ne.evolution(task, workloads.network(shape), ne.strategy(strategy, population=4), backend=backend)
        state, (results[backend],) = evolve(evolution, 1)
        if backend == "events":
            program = jax.jit(evolution.step).lower(KEY, state)
            assert "neuroevo_events" in program.as_text()
            assert "callback" not in program.as_text()
            assert (512, 12, 3) in [x.shape for x in jax.tree.leaves(program.args_info)]
    assert results["xla"]["firing_rate"] > 0.01
    assert results["events"] == pytest.approx(results["xla"], rel=1e-3)
    assert results["pallas"] == pytest.approx(results["xla"], rel=1e-3)


@pytest.mark.parametrize("rank", [None, 2])
def test_the_keyed_update_is_evosaxs_on_the_formed_population(rank):
    import optax
    from evosax.algorithms import Open_ES

    genome = {"b": jnp.arange(3.0), "w": jnp.ones((5, 4))}
    sigma, rate = ne.schedule(0.1, 1, 1), ne.schedule(0.05, 1, 1)
    ours = ne.mirrored_es(population=6, sigma=sigma, learning_rate=rate, rank=rank)
    theirs = Open_ES(6, genome, optimizer=optax.adam(0.05), std_schedule=sigma)

    def formed(state, key, sign):
        candidate = ours.decode(state, key, sign)
        w = candidate["w"]
        return candidate | {"w": w.base + w.left @ w.right if rank else w}

    @jax.jit
    def both(key, state, expected):
        keys, state = ours.ask(key, state)
        population = jax.vmap(formed, (None, 0, 0))(
            state, jnp.concatenate([keys, keys]), jnp.repeat(jnp.array([1.0, -1]), 3)
        )
        fitness = jax.random.normal(key, (6,))
        return ours.tell(key, state, keys, fitness), theirs.tell(key, population, -fitness, expected, None)[0]

    state, expected = ours.init(KEY, genome), theirs.init(KEY, genome, None)
    for key in jax.random.split(KEY, 3):
        state, expected = both(key, state, expected)
    np.testing.assert_allclose(state.evosax.mean, expected.mean, atol=1e-4)


def countdown(steps):
    """Ends after 3 to 10 steps with a return of that many, and gives NaN from then on."""

    def reset(key):
        left = jax.random.randint(key, (), 3, 11)
        return left, jnp.float32(1)

    def step(key, left, action):
        value = jnp.where(left > 0, 1.0, jnp.nan)
        return left - 1, jnp.where(left > 1, value, 1e9), value, left == 1, {"twice": 2 * value}

    return ne.control(reset, step, actions=ne.Discrete(2), steps=steps, episodes=8)


def test_nothing_after_done_counts_and_the_loop_ends_with_its_episodes():
    evolution = ne.evolution(countdown(10**9), SMALL, ne.strategy(population=4))
    state, (info,) = evolve(evolution, 1)
    assert 3 < info["fitness_mean"] == info["task/episode_length"] == info["task/twice"] / 2 < 10
    assert info["tied"]  # the whole population sees the same episodes
    assert evolution.policy(state).shift.tolist() == [1]
    episode = ne.rollout(evolution.policy(state), countdown(20), 1)
    assert episode.rewards.tolist() == [1] * episode.length == [1] * episode.states[0]
    assert episode.spikes[0].shape == (episode.length * evolution.policy(state).network.ticks, 12)


@pytest.mark.slow
def test_an_examples_result_does_not_depend_on_its_neighbours():
    rng = np.random.default_rng(0)
    x = [rng.normal(size=(rng.integers(3, 9), 2)) for _ in range(9)]
    task = ne.regression(train=(x, [100 + 5 * row.mean() for row in x]), validation=0, test=(x, np.zeros(9)))
    evolution = ne.evolution(task, SMALL, ne.strategy(population=32))
    state, history = evolve(evolution, 60)
    assert history[-1]["task/r2"] > 0.4 > history[0]["task/r2"]
    policy = evolution.policy(state)
    together = policy.predict(x)
    np.testing.assert_array_equal(together[[4, 0]], policy.predict([x[4], x[0]]))
    assert np.corrcoef(together[:, 0], [row.mean() for row in x])[0, 1] > 0.7
    assert abs(together.mean() - 100) < 2


@pytest.mark.slow
def test_classification_learns_labels_and_scores_accuracy():
    x = np.random.default_rng(0).normal(size=(200, 2))
    y = np.where(x[:, 0] > 0, "right", "left")
    task = ne.classification(train=(x[:150], y[:150]), test=(x[150:], y[150:]), batch=32)
    evolution = ne.evolution(task, SMALL, ne.strategy(population=32))
    policy = evolution.policy(evolve(evolution, 30)[0])
    score = ne.evaluate(policy, task)
    assert score == (policy.predict(x[150:]) == y[150:]).mean() > 0.85
    assert score.count == 50


def test_synaptic_operations_are_counted_by_hand():
    """Each tick neuron 0 fires into 1 recurrent and 1 readout weight; each step the input meets 1 weight."""
    params = {"layer0.input": [[2.0, 0]], "layer0.recurrent": [[0, -1.0], [1, 1]], "readout.weight": [[1.0], [1]]}
    policy = ne.Policy(ne.Network(hidden=2, ticks=3), params)
    task = ne.Task(lambda net, key: (0.0, {"activity": net(jnp.ones((5, 1))).activity}), inputs=1, outputs=1)
    score = ne.evaluate(policy, task, episodes=3)
    assert (score.firing_rate, score.synaptic_operations, score.count) == (0.5, 7, 3)


def test_gradients_flow_through_a_closed_loop():
    task = follow()
    policy = ne.Policy(
        SMALL, {"layer0.input": np.ones((1, 12)), "layer0.recurrent": 0.0, "readout.weight": np.zeros((12, 1))}
    )
    gradient = jax.jit(jax.grad(lambda params: task.fitness(policy.net(params), KEY)[0]))(policy.params)
    assert (gradient["readout.weight"] > 0).all()  # the neurons fire for positive inputs, whose target is positive


def test_cartpole_steps_like_gymnasium():
    ours, theirs = plugins.load(plugins.builtin("tasks")["cartpole"], "task"), gymnasium.make("CartPole-v1")
    step, rng = jax.jit(ours.step), np.random.default_rng(0)
    for seed in range(5):
        state, done = theirs.reset(seed=seed)[0], False
        while not done:
            action = int(rng.integers(2))
            state, observation, reward, done = step(KEY, state, action)
            expected = theirs.step(action)
            np.testing.assert_allclose(observation, expected[0], atol=1e-4)
            assert (reward, done) == expected[1:3]


def test_swingup_follows_the_equations_of_motion():
    """Against Lagrange's equations for a cart with a uniform rod, solved as a linear system."""
    params = {"layer0.input": np.ones((5, 12)), "layer0.recurrent": 0.0, "readout.weight": np.full((12, 1), 0.01)}
    episode = ne.rollout(ne.Policy(SMALL, params), ne.task("swingup", hard=True, steps=8), 4)
    x, speed, angle, spin = (np.float64(value) for value in episode.states[:4])
    for t in range(episode.length - 1):
        cos, sin = np.cos(angle[t]), np.sin(angle[t])
        force = 10 * episode.actions[t, 0] - 0.1 * speed[t] - 0.15 * spin[t] ** 2 * sin
        expected = np.linalg.solve([[1, -0.15 * cos], [-0.15 * cos, 0.06]], [force, 0.15 * 9.82 * sin])
        np.testing.assert_allclose(np.diff([speed[t : t + 2], spin[t : t + 2]])[:, 0] / 0.01, expected, atol=1e-3)
        reward = (np.cos(angle[t + 1]) + 1) / 2 * np.cos(x[t + 1] / 2.4 * np.pi / 2)
        assert episode.rewards[t] == pytest.approx(reward, abs=1e-5)
    assert episode.length > 2


def test_the_tasks_settings_fill_in_what_was_not_given():
    task = ne.Task(lambda net, key: 0.0, inputs=1, outputs=1, defaults={"network": {"ticks": 7, "hidden": [5]}})
    network = ne.evolution(task, ne.Network(hidden=(3,)))._generation.network
    assert (network.hidden, network.ticks) == ((3,), 7)


@pytest.mark.parametrize(
    "step, message",
    [
        (lambda key, x, action: (x, x, 0.0), "but returns 3 values"),
        (lambda key, x, action: (x, x, x, False), r"reward must be a scalar, but has shape \[2\]"),
        (lambda key, x, action: (x, x[0], 0.0, False), r"observation float32\[2\], but step gives float32\[\]"),
        (lambda key, x, action: (x, x, 0.0, False, False), "fifth value must be a dict"),
    ],
)
def test_a_wrong_step_is_named_at_once(step, message):
    with pytest.raises(ne.UsageError, match=message):
        ne.control(lambda key: (jnp.zeros(2), jnp.zeros(2)), step, actions=ne.Discrete(2))


@pytest.mark.parametrize(
    "fitness, options, message",
    [
        (lambda net, key: net(jnp.ones((4, 3))).readout.sum(), {}, r"shape \[T, 2\], but got \[4, 3\]"),
        (lambda net, key: net(jnp.ones((4, 2))).readout, {}, "must be a scalar"),
        (lambda net, key: None, {}, "must be a number"),
        (lambda net, key: 0.0, {"spike_cost": 1.0}, "needs the firing rate"),
    ],
)
def test_a_wrong_fitness_is_named_before_compiling(fitness, options, message, tmp_path):
    with pytest.raises(ne.UsageError, match=message):
        ne.evolve(ne.Task(fitness, inputs=2, outputs=1), out=tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()
