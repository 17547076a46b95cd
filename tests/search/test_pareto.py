"""Sorting, crowding, hypervolume and thresholds against other libraries, and the parsing of goals."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import neuroevo as ne
from neuroevo.search import pareto, repertoire
from neuroevo.search.goals import Columns, Goals

SEEDS = st.integers(0, 2**32 - 1)
fronts = jax.jit(pareto.fronts)


def points(seed, objectives, count=30, levels=None):
    """With few `levels`, many values tie."""
    rng = np.random.default_rng(seed)
    return (rng.integers(levels, size=(count, objectives)) if levels else rng.normal(size=(count, objectives))).astype(
        "f"
    )


def test_a_front_by_hand():
    values = np.float32([[1, 4], [2, 3], [4, 0], [1, 3], [2, 3], [0, 0]])
    assert fronts(values).tolist() == [0, 0, 0, 1, 0, 2]
    assert pareto.on_front(values).tolist() == [True, True, True, False, False, False]
    assert pareto.crowding(values[:3], np.zeros(3)).tolist() == [np.inf, 2, np.inf]
    assert pareto.hypervolume(values, np.array([0, -1])) == 1 * 5 + 1 * 4 + 2 * 1


@given(SEEDS, st.integers(2, 4), st.sampled_from([None, 4]))
def test_sorting_is_pymoos(seed, objectives, levels):
    sorting = pytest.importorskip("pymoo.util.nds.non_dominated_sorting").NonDominatedSorting()
    values = points(seed, objectives, levels=levels)
    assert fronts(values).tolist() == sorting.do(-values.astype(float), return_rank=True)[1].tolist()


@given(SEEDS, st.integers(2, 4))
def test_crowding_is_pymoos(seed, objectives):
    theirs = pytest.importorskip("pymoo.operators.survival.rank_and_crowding.metrics").calc_crowding_distance
    values = points(seed, objectives)
    front = np.asarray(fronts(values))
    ours = pareto.crowding(values, front) / objectives  # pymoo takes the mean
    for rows in (front == number for number in set(front) if (front == number).sum() > 1):
        np.testing.assert_allclose(ours[rows], theirs(values[rows].astype(float)), rtol=1e-4)


@given(SEEDS, st.integers(2, 6), st.sampled_from([None, 4]))
def test_hypervolume_is_moocores(seed, objectives, levels):
    moocore = pytest.importorskip("moocore")
    values, reference = points(seed, objectives, levels=levels), np.full(objectives, -1.0)
    assert pareto.hypervolume(values, reference) == pytest.approx(moocore.hypervolume(values, reference, maximise=True))
    assert pareto.on_front(values).sum() == moocore.is_nondominated(values, maximise=True).sum()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_cells_and_thresholds_are_pyribs(seed):
    archives, rng, floor = pytest.importorskip("ribs.archives"), np.random.default_rng(seed), -3.0
    theirs = archives.GridArchive(
        solution_dim=1, dims=(3, 4), ranges=[(-1, 1), (0, 2)], learning_rate=repertoire.RATE, threshold_min=floor
    )
    goals, ours = Goals.parse(None, ["a:-1:1:3", "b:0:2:4"]), repertoire.Thresholds(jnp.ones(12), jnp.zeros(12))
    for _ in range(6):
        fitness, a, b = rng.normal(size=(3, 100)).astype("f") * np.float32([[3], [1], [1]])
        cell, measures = goals.cell({"a": a, "b": b}), np.stack([a, b], 1)
        assert cell.tolist() == theirs.index_of(measures).tolist()
        gain = fitness - ours.over(floor)[cell]
        np.testing.assert_allclose(gain, theirs.add(np.zeros((100, 1)), fitness, measures)["value"], atol=1e-4)
        ours = ours.raised(jnp.where(gain > 0, cell, 12), fitness)
    held = theirs.data()
    np.testing.assert_allclose(ours.over(floor)[held["index"]], held["threshold"], atol=1e-4)


def test_the_directions_and_bounds_of_objectives():
    goals = Goals.parse(["score:-5", "firing_rate", "max:synapses", "min:a:b", "activation_sparsity"], None)
    assert goals.objectives == (
        ("score", 1, -5),
        ("firing_rate", -1, None),
        ("synapses", 1, None),
        ("a:b", -1, None),
        ("activation_sparsity", 1, None),
    )


@pytest.mark.parametrize(
    ("objectives", "descriptors", "message"),
    [
        (["score"], None, "2 to 6 names"),
        (["score", "min:score"], None, "named twice"),
        *((["score", text], None, "or min:NAME") for text in ("min:", "energy:min", "-energy")),
        (["score", "x"], ["x:0:1:2"], "not both"),
        *((None, [text], "NAME:LOW:HIGH:CELLS") for text in ("x", "x:1:0:5", "x:0:1:2.5", "x:0:inf:3", "x:0:1:0")),
    ],
)
def test_bad_goals(objectives, descriptors, message):
    with pytest.raises(ne.UsageError, match=message):
        Goals.parse(objectives, descriptors)


def test_a_failed_candidate_is_last_and_has_no_cell():
    values = {"score": jnp.array([1.0, jnp.nan, 0.0, 9.0]), "x": jnp.array([0.9, -9.0, 0.1, -jnp.inf])}
    assert set(Columns(values, Goals.parse(["score", "min:x"], None)).ranking[2:].tolist()) == {1, 3}
    assert Columns(values, Goals.parse(None, ["x:0:1:2"])).cell.tolist() == [1, 2, 0, 2]
