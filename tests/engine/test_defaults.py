"""Defaults follow the size of the network and the shape of the data, and give way to whatever was set."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import neuroevo as ne
from neuroevo.engine import trials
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


@pytest.mark.parametrize(
    ("shape", "given", "expected"),
    [
        ((60, 5), {}, ("lif", "none", [256], True)),
        ((60, 5), {"prune": 0.5}, ("lif", "none", [64], False)),
        ((60, 5), {"fit_readout": False}, ("lif", "none", [64], False)),
        ((60, 5), {"network": {"recurrence": "full"}}, ("lif", "full", [64], True)),
        ((60, 5), {"network": {"evolve": "input"}}, ("lif", "none", [64], False)),
        ((60, 100, 2), {}, ("rf", "none", [256], True)),
        ((60, 100, 2), {"network": {"neuron": "lif", "hidden": 9}}, ("lif", "full", [9], True)),
        ((60, 100, 2), {"network": {"chip": "xylo"}}, ("cuba", "full", [64], False)),
    ],
)
def test_a_network_is_wide_only_where_its_readout_is_fitted(shape, given, expected):
    found = settings(data(RNG.normal(size=shape)), **given)
    neuron, recurrence, hidden = (found["network"][name] for name in ("neuron", "recurrence", "hidden"))
    assert (neuron, recurrence, list(hidden), found["fit_readout"]) == expected


def test_only_a_layer_that_is_bred_takes_small_steps():
    task = data(RNG.normal(size=(60, 5)))
    assert [search(task, network=given)[2] for given in ({}, {"density": 0.5})] == [0.05, 0.15]


def test_a_fit_that_was_asked_for_and_cannot_be_made_is_refused():
    with pytest.raises(ne.UsageError, match="no classification or regression"):
        settings(free(), fit_readout=True)
    with pytest.raises(ne.UsageError, match="missing synapses"):
        settings(data(np.zeros((60, 2))), fit_readout=True, fan_in=3)


def test_resonators_keep_their_periods_in_steps():
    task = data(RNG.normal(size=(60, 100, 2)))
    assert settings(task)["network"]["period"] == 12
    assert settings(task, network={"ticks": 3, "dt": 0.5})["network"]["period"] == 18


@pytest.mark.parametrize(
    ("task", "layers", "expected"),
    [
        (free(), [], True),
        (free(), [{"generations": 500}], False),
        (free(generations=500), [], False),
        (free(), [{"patience": 50}], False),
        (free(), [{"prune": 0.5}], False),
        (free(), [{"generations": 500, "stop_early": True}], True),  # a run's own config
        (free(), [{"generations": 500, "stop_early": True}, {"generations": 900}], False),  # and a flag over it
    ],
)
def test_a_run_stops_early_only_if_nobody_has_set_its_length(task, layers, expected):
    assert resolve({"task": task, "backend": "xla"}, *layers).options.stop_early == expected


SMALL = {"network": ne.Network(hidden=4, ticks=1), "strategy": ne.strategy(population=8), "backend": "xla"}


def test_a_run_ends_when_it_stops_improving_and_goes_on_exactly_when_told(tmp_path, capsys):
    task = ne.Task(lambda net, key: jnp.minimum(net(jnp.ones((2, 1))).readout.sum(), 0.1), inputs=1, outputs=1)
    run = ne.evolve(task, **SMALL, out=tmp_path / "a")
    assert (run.result["stopped"], run.result["generations"]) == ("converged", 210)
    assert "stopped improving" in capsys.readouterr().out
    longer = ne.resume(tmp_path / "a", task=task, generations=450, quiet=True)
    assert (longer.result["stopped"], longer.result["generations"]) == ("generations", 450)


def test_a_run_that_was_still_improving_says_how_to_go_on(tmp_path, capsys):
    task = ne.Task(lambda net, key: net(jnp.ones((2, 1))).readout.sum(), inputs=1, outputs=1)
    ne.evolve(task, **SMALL, generations=40, stop_early=True, out=tmp_path / "a")
    assert f"ne.resume({str(tmp_path / 'a')!r}, task=..., generations=80)" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize(("best", "low", "high"), [(0.9, 2, 2), (0.01, 0.01, 0.3)])
def test_a_trial_finds_how_large_the_actions_should_be(best, low, high):
    def step(key, state, action):
        return state, state, -jnp.abs(action - best).sum(), False

    def reset(key):
        return (jax.random.normal(key, (2,)),) * 2

    task = ne.control(reset, step, actions=ne.Continuous(3), steps=5, episodes=1)
    assert low <= settings(task, generations=100)["network"]["readout_gain"] <= high
    assert settings(task, generations=100, network={"readout_gain": 1.5})["network"]["readout_gain"] == 1.5


def cued(shown_for):
    """Name a cue in the twelfth step. It is seen in the first `shown_for` steps."""

    def reset(key):
        cue = jax.random.randint(key, (), 0, 2)
        return (0, cue), 2.0 * cue[None] - 1

    def step(key, state, action):
        time, cue = state[0] + 1, state[1]
        return (time, cue), (2.0 * cue[None] - 1) * (time < shown_for), 1.0 * (time == 12) * (action == cue), False

    return ne.control(reset, step, actions=ne.Discrete(2), steps=12)


@pytest.mark.slow
def test_a_run_finds_that_its_task_needs_memory_and_its_config_says_so(tmp_path, capsys):
    task = cued(shown_for=1)
    run = ne.evolve(task, target=1.0, out=tmp_path / "run")
    assert run.result["test_score"] > 0.95 and run.config["network"]["neuron"] == "cuba"
    assert "trying first whether a long memory helps" in capsys.readouterr().out
    assert settings(task, network={"hidden": 8}, strategy="snes")["network"]["neuron"] == "cuba"
    for given in ({"network": {"ticks": 3}}, {"network": {"encoder": "latency"}}, {"generations": 200}):
        assert settings(task, **given)["network"]["neuron"] == "lif"


@pytest.mark.slow
def test_a_task_that_needs_no_memory_keeps_the_usual_network():
    network = settings(cued(shown_for=12), backend="auto")["network"]
    assert (network["neuron"], network["ticks"]) == ("lif", 4) and "readout.tau" in network["evolve"]


def curve(best, usual):
    return np.stack(np.broadcast_arrays(best, usual), 1)


def test_only_a_population_that_has_risen_to_one_score_has_solved_its_task():
    rising, luck = np.minimum(np.arange(60.0), 30), RNG.random(60)
    assert trials.is_solved(curve(30.0, rising))
    assert not trials.is_solved(curve(30.0, rising)[:25])  # most are still well under the best
    assert not trials.is_solved(curve(-200.0, np.full(60, -200.0)))  # no reward was ever found
    assert not trials.is_solved(curve(rising + luck, rising + luck))  # all tie, at whatever the episodes give


def test_a_lead_counts_if_it_is_large_and_no_luck():
    usual = np.minimum(np.arange(60.0), 30) + RNG.normal(0, 5, 60) * (np.arange(60) > 0)  # both have this luck
    assert trials.leads(curve(0, usual * 1.2), curve(0, usual))
    assert not trials.leads(curve(0, usual * 1.05), curve(0, usual))
    assert not trials.leads(curve(0, usual + 6 + 40 * (-1) ** np.arange(1, 61) * (np.arange(60) > 0)), curve(0, usual))
    assert not trials.leads(curve(0, usual), curve(0, usual))


@pytest.mark.slow
@pytest.mark.parametrize(("noise", "generations"), [(0.0, 210), (1.0, 310)])
def test_a_run_waits_longer_for_a_gain_where_scores_are_noisy(noise, generations, tmp_path):
    task = ne.Task(lambda net, key: noise * jax.random.normal(key), inputs=1, outputs=1)
    result = ne.evolve(task, **SMALL, generations=900, stop_early=True, quiet=True, out=tmp_path / "run").result
    assert (result["stopped"], result["generations"]) == ("converged", generations)


def test_the_offered_centre_is_an_average_and_the_search_is_unchanged():
    states, centres = [], []
    for average in (0.0, 1.0):
        strategy = ne.strategy("open_es", population=8, average=average)
        state, found = strategy.init(jax.random.key(0), {"x": jnp.zeros(3)}), []
        for i in range(4):
            members, state = strategy.ask(jax.random.key(i), state)
            state = strategy.tell(None, state, members, jnp.arange(8.0))
            found.append(strategy.mean(state)["x"])
        states.append(state.evosax.mean), centres.append(found)
    np.testing.assert_array_equal(*states)
    np.testing.assert_allclose(centres[1][-1], np.mean(centres[0], 0), rtol=1e-5)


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


@pytest.mark.parametrize(("lasts", "bred", "recurrent"), [(4, 2, 2), (40, 6, 19), (400, 20, 60)])
def test_time_constants_follow_how_long_a_class_lasts(lasts, bred, recurrent):
    for steps in (800, 2400):
        y = np.tile(np.arange(steps) // lasts % 2, (3, 1))
        task = data(RNG.normal(size=(3, steps, 2)), y[..., None])
        for fits, neuron, readout_tau in ((True, "rf", bred), (False, "alif", recurrent)):
            network = settings(task, fit_readout=fits)["network"]
            assert (network["neuron"], network["readout_tau"]) == (neuron, readout_tau)
            assert "tau" in network["evolve"]


@pytest.mark.parametrize(("series", "generations", "validate_every"), [(20, 100, 100), (60, 300, 100), (300, 700, 100)])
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


def test_pruning_may_end_anywhere_within_the_length_that_a_task_suggests():
    given = {"task": "maze", "prune": 0.5, "prune_until": 900, "backend": "xla"}
    assert resolve(given, trying=None).options.generations == 2000


def test_a_wild_cell_is_moved_in_and_rare_flags_and_pulses_stay():
    x = np.float32(np.c_[np.arange(200) % 2, np.arange(200) == 7, np.arange(200) % 5])
    x[3, 0], y = 1e9, np.arange(200) % 2
    held_out = {"validation": (x[20:40] + 0.5, y[:20]), "test": (x[:20] - 0.25, y[:20])}
    x[:, 2] += np.arange(200) / 1000  # so that no two rows are equal
    task = ne.classification(train=(x, y), **held_out)
    np.testing.assert_array_equal(np.sort(task.data["train"].x[:, 0], 0), np.sort(np.where(x == 1e9, 11, x), 0))
    assert task.data["test"].x.max() == 1e9
    series = ne.classification(train=(x[..., None], y), **{k: (a[..., None], b) for k, (a, b) in held_out.items()})
    assert series.data["train"].x.max() == 1e9


def test_luck_is_not_taken_for_learning():
    luck = np.random.default_rng(1).normal(0, 1, 200)
    assert not trials.has_learnt(curve(0.0, luck)) and not trials.has_learnt(curve(0.0, np.full(200, -200.0)))
    assert trials.has_learnt(curve(0.0, luck + np.linspace(0, 2, 200)))


@pytest.mark.parametrize(("fitness", "factor"), [(np.ones(8), 0.75), (np.arange(8.0), None)], ids=["tied", "ranked"])
def test_only_a_tie_shrinks_the_readout_and_nothing_else(fitness, factor):
    genome, centres = {"layer0.input": jnp.ones((2, 3)), "readout.weight": jnp.full((3, 2), 4.0)}, []
    for retreat in (0.0, 0.25):
        strategy = ne.strategy("open_es", population=8, retreat=retreat)
        members, state = strategy.ask(jax.random.key(1), strategy.init(jax.random.key(0), genome))
        centres.append(strategy.mean(strategy.tell(None, state, members, fitness)))
    np.testing.assert_array_equal(centres[1]["layer0.input"], centres[0]["layer0.input"])
    np.testing.assert_array_equal(centres[1]["readout.weight"], (factor or 1) * centres[0]["readout.weight"])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:for 10 generations")
def test_a_controller_that_always_makes_one_choice_recovers(tmp_path):
    task, network = cued(shown_for=12), ne.Network(hidden=8, recurrence="none", ticks=2)
    weights = {"layer0.input": np.linspace(-2, 2, 8)[None], "readout.weight": np.zeros((8, 2))}
    stuck = ne.Policy(network, weights | {"readout.bias": np.array([50.0, -50.0])}, decoding=task.decoding)
    scores = []
    for strategy in (ne.strategy("open_es", retreat=0), None):
        run = ne.evolve(task, None, strategy, init=stuck, generations=80, quiet=True, out=tmp_path / str(len(scores)))
        scores.append(run.result["test_score"])
    assert scores == [run.result["test_idle_score"], 1] and scores[0] == pytest.approx(0.5, abs=0.05)
